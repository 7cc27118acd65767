"""Test the rigs and camera paths that are rejected before training."""

import numpy as np
import pytest
from helpers.captures import write_image
from helpers.synthetic import TINY_CONFIG
from scipy.spatial.transform import Rotation

from real4d_hf import Real4DError
from real4d_hf.format.manifest import read_manifest
from real4d_hf.generation.capture.formats import llff
from real4d_hf.generation.pipeline import color_coverage, reconstruct
from real4d_hf.generation.pipeline.generate import generate_scenes
from real4d_hf.generation.pipeline.options import GenerateOptions
from real4d_hf.generation.pipeline.request import build_request
from real4d_hf.generation.synthetic.scenes import Room, Studio
from real4d_hf.geometry.cameras import build_look_at_pose

SIZE, STUDIO = (90, 120), Studio(6)
INTRINSICS, RING = Studio.build_rig(2, 8, SIZE)
OUTWARD_POSES = [build_look_at_pose(center * [0.3, 1, 0.3], center) for center in RING[::4, :3, 3]]


def write_capture(root, poses, declared_poses=None, scene=STUDIO, gains=(1, 1)):
    """Write a capture of `scene` under `root`, with one frame for each intensity in `gains`."""
    directory = root / "rig"
    for camera, pose in enumerate(poses):
        image = scene.render_view(INTRINSICS, pose, SIZE, 0)[0]
        for index, gain in enumerate(gains):
            write_image(directory / f"cam{camera:02d}/{index}.png", (image * gain).astype(np.uint8))
    poses = np.array(poses if declared_poses is None else declared_poses)
    llff.write_poses_bounds(directory, poses, SIZE, INTRINSICS[0, 0], (1, 6))
    return directory


def build_capture_request(directory, **options):
    return build_request(directory, directory.parent / "out", GenerateOptions(**options))


def build_square_rig(baseline):
    poses = np.stack([RING[6]] * 4)
    poses[:, :2, 3] += [(0, 0), (baseline, 0), (0, baseline), (baseline, baseline)]
    return poses


@pytest.fixture(scope="module")
def ring_coverage(tmp_path_factory):
    directory = write_capture(tmp_path_factory.mktemp("ring"), RING)
    return build_capture_request(directory).rig_check._result[0].coverage


def test_rig_check_names_miscalibrated_cameras(tmp_path, monkeypatch):
    declared = RING.copy()
    declared[[5, 9]] = declared[[9, 5]]
    declared[12, :3, :3] @= Rotation.from_euler("y", 2, degrees=True).as_matrix()
    directory = write_capture(tmp_path, RING, declared)
    monkeypatch.delattr(reconstruct, "train_model")
    with pytest.raises(Real4DError, match=r"calibration of cam05, cam09\..*--holdout cam05 cam09"):
        generate_scenes([directory], tmp_path / "out", GenerateOptions())
    assert not (tmp_path / "out").exists()
    build_capture_request(directory, holdout=["cam05", "cam09"]).rig_check.validate_rig()


@pytest.mark.parametrize(
    ("poses", "options", "message"),
    [
        (OUTWARD_POSES, {}, "90 degrees apart.*Add cameras"),
        (build_square_rig(0.02), {}, "too close together"),
        (RING[4:10], {"declared_poses": RING[[7, 4, 9, 5, 8, 6]]}, "contradict the calibration"),
        (RING[4:8], {"gains": (1 / 64, 1 / 64)}, "too textureless, dark"),
    ],
    ids=["no_overlap", "no_baseline", "permuted_poses", "dark_images"],
)
def test_rig_check_rejects_rig_with_too_few_matches(tmp_path, poses, options, message):
    with pytest.raises(Real4DError, match=message):
        build_capture_request(write_capture(tmp_path, poses, **options)).rig_check.validate_rig()


def test_rig_check_accepts_narrow_baseline_with_few_coarse_matches(tmp_path):
    rig_check = build_capture_request(write_capture(tmp_path, build_square_rig(0.08))).rig_check
    assert rig_check._result[0].verified.mean() < 0.045
    rig_check.validate_rig()


def test_rig_check_accepts_black_first_frame(tmp_path):
    directory = write_capture(tmp_path, RING[4:10], gains=(0, 1))
    build_capture_request(directory).rig_check.validate_rig()


def test_forward_facing_rig_supports_all_pairs(tmp_path):
    directory = write_capture(tmp_path, Room.build_rig(2, 3, SIZE)[1], scene=Room(1))
    request = build_capture_request(directory).resolve_candidates()
    assert len(request.trajectories) == 36
    assert not request.left_out


def test_paths_across_rig_gap_are_excluded_unless_requested(tmp_path, monkeypatch):
    # `TINY_CONFIG` verifies too little color for any moving trajectory to be supported.
    monkeypatch.setattr(color_coverage, "meets_thresholds", lambda _: True)
    directory, root = write_capture(tmp_path, RING[[2, 3, 4, 10, 11, 12]]), tmp_path / "out"
    generate_scenes([directory], root, GenerateOptions(preset=TINY_CONFIG))
    scene = read_manifest(root).scenes["custom/rig"]
    assert {"cam00_00", "cam00_02", "cam05_03"} <= set(scene.trajectories)
    assert {"cam01_04", "cam04_01"} <= scene.left_out.keys()
    assert len({*scene.trajectories, *scene.left_out}) == 36
    options = GenerateOptions(preset=TINY_CONFIG, trajectories=["cam01_04"])
    generate_scenes([directory], root, options)
    updated = read_manifest(root).scenes["custom/rig"]
    assert scene.left_out.keys() - updated.left_out.keys() == {"cam01_04"}


def test_coverage_rejects_pose_near_object(ring_coverage):
    box = STUDIO.build_geometry(0).boxes[6]
    center = (box[:3] + box[3:6]) / 2
    pose = build_look_at_pose(center + (RING[0, :3, 3] - center) * 0.2, center)
    assert ring_coverage.find_rejection_reason(INTRINSICS[None], RING[:1], SIZE) is None
    assert "through" in ring_coverage.find_rejection_reason(INTRINSICS[None], pose[None], SIZE)


def test_coverage_rejects_pose_behind_wall(ring_coverage):
    pose = build_look_at_pose([0, -1.2, -3.9], [0, -0.75, 0])
    assert "through" in ring_coverage.find_rejection_reason(INTRINSICS[None], pose[None], SIZE)
