"""Tests that validation diagnoses common motion errors, and accepts noisy estimated motion."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers.motion import RoomMotion
from helpers.synthetic import write_scene

from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import MOTION, TRACKS
from real4d_hf.geometry.motion import PointTracks
from real4d_hf.storage import open_storage
from real4d_hf.validate import ValidationReport, validate_dataset
from real4d_hf.validate.motion import check_motion

MOVING = Trajectory("custom", "room", "cam00_01")
STATIC = MOVING._replace(name="cam01_01")
FRAME_COUNT = 7


class NoisyRoomMotion(RoomMotion):
    """Motion with tracks up to 2 % of depth off the surface, and noisy scene flow with holes."""

    def build_tracks(self):
        tracks, rng = super().build_tracks(), np.random.default_rng(0)
        offsets = rng.uniform(-0.05, 0.05, (len(tracks), 1)) * [0.1, 0.1, 1]
        return replace(tracks, points=np.float32(tracks.points + offsets.repeat(tracks.lengths, 0)))

    def compute_scene_flow(self, intrinsics, c2w, index):
        flow, rng = super().compute_scene_flow(intrinsics, c2w, index), np.random.default_rng(index)
        noise = rng.normal(0, 0.2, flow.shape) + rng.normal(0, 0.1, 3)
        noise[rng.random(self.size) < 0.2] = np.nan
        return np.where(flow.any(-1, keepdims=True), flow + noise * 2.6 / intrinsics[0, 0], 0)


@pytest.fixture(scope="module")
def noisy_motion(tmp_path_factory):
    root, options = tmp_path_factory.mktemp("noisy"), {"size": (120, 160), "fps": 20}
    write_scene(
        root, "custom/room", cameras=2, frames=FRAME_COUNT, motion=NoisyRoomMotion, **options
    )
    return root


@pytest.fixture(params=["shared_motion", "noisy_motion"])
def root(request, tmp_path):
    return shutil.copytree(request.getfixturevalue(request.param), tmp_path / "Real4D")


def format_motion_errors(root, trajectory):
    check_motion(open_storage(root), [trajectory], report := ValidationReport(root))
    return "".join(f"{error.path}: {error.cause}" for error in report.errors)


def edit_scene_flow(root, trajectory, transform):
    files = [root / path for path in MOTION.list_paths(trajectory, FRAME_COUNT)]
    flows = transform(np.stack([MOTION.codec.decode(file.read_bytes(), "") for file in files]))
    flows[-1] = np.nan
    for file, scene_flow in zip(files, flows, strict=True):
        file.write_bytes(MOTION.codec.encode(scene_flow))


def edit_tracks(root, trajectory, transform=lambda points: points, delay=0):
    stored = open_storage(root).read_tracks(trajectory)
    indices = np.clip(np.arange(FRAME_COUNT) - delay, 0, FRAME_COUNT - 1)
    points = transform(np.stack([stored.tracks.at(index) for index in indices])).swapaxes(0, 1)
    is_defined = ~np.isnan(points[..., 0])
    tracks = PointTracks(is_defined.argmax(1), is_defined.sum(1), points[is_defined])
    visible = np.stack([stored.get_visibility(index) for index in indices])
    (root / TRACKS.get_path(trajectory)).write_bytes(TRACKS.encode(tracks, visible))


def test_correct_motion_passes(root):
    assert validate_dataset(root, full=True).errors == []


def test_slow_noisy_motion_passes(tmp_path):
    write_scene(
        tmp_path, "a/b", cameras=2, frames=5, size=(96, 128), fps=120, motion=NoisyRoomMotion
    )
    assert validate_dataset(tmp_path, full=True).errors == []


@pytest.mark.parametrize("trajectory", [MOVING, STATIC], ids=["moving", "static"])
@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (np.negative, "has the sign reversed"),
        (lambda flows: flows[..., [1, 0, 2]], "has x and y swapped"),
        (lambda flows: flows[..., [0, 2, 1]], "has y and z swapped"),
        (lambda flows: np.roll(flows, 1, 0), "is one frame late"),
        (lambda flows: np.roll(flows, -1, 0), "is one frame early"),
        (lambda flows: flows * 3, "does not agree"),
        (lambda flows: flows * 100, "does not agree"),
    ],
)
def test_scene_flow_error_is_diagnosed(root, trajectory, transform, cause):
    edit_scene_flow(root, trajectory, transform)
    expected = f"motion/{trajectory.name}: its scene flow {cause}"
    assert expected in format_motion_errors(root, trajectory)


@pytest.mark.parametrize("trajectory", [MOVING, STATIC], ids=["moving", "static"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"transform": np.negative}, "the sign reversed"),
        ({"transform": lambda points: points[..., [1, 0, 2]]}, "x and y swapped"),
        ({"transform": lambda points: points * 2}, "do not lie on the depth"),
        ({"delay": 1}, "one frame late"),
        ({"delay": -1}, "one frame early"),
    ],
)
def test_track_error_is_diagnosed(root, trajectory, options, cause):
    edit_tracks(root, trajectory, **options)
    errors = format_motion_errors(root, trajectory)
    assert f"{trajectory.name}_tracks.npz" in errors
    assert cause in errors


def test_missing_corrupt_and_mismatched_motion_files_are_reported(motion_tree, cli):
    edit_tracks(motion_tree, MOVING, lambda points: points + 0.001)
    shutil.copy(motion_tree / MOTION.get_path(MOVING, 0), motion_tree / MOTION.get_path(MOVING, 6))
    (motion_tree / TRACKS.get_path(MOVING._replace(name="cam00_00"))).write_bytes(b"PK")
    output = cli("validate", motion_tree, "--full", status=1)
    for cause in ("not those of the scene's other", "no frame follows", "not a valid track file"):
        assert cause in output
    (motion_tree / TRACKS.get_path(MOVING)).unlink()
    assert "cam00_01_tracks.npz: is missing" in cli("validate", motion_tree, status=1)
