"""Tests of flow and tracks from stored frames, against the ray-traced scene's exact motion."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers.motion import RoomMotion, assert_flow_matches_geometry
from helpers.synthetic import write_scene
from torch.utils.data import DataLoader, default_collate

from real4d_hf import Real4DDataset, Real4DError, load_frame, load_tracks
from real4d_hf.geometry.cameras import (
    build_intrinsics,
    build_pose,
    get_pixel_centers,
    project_points,
    unproject_pixels,
)
from real4d_hf.geometry.flow_composition import compose_scene_flow
from real4d_hf.geometry.motion import PinholeCamera, SurfaceMap, derive_motion
from real4d_hf.loaders import (
    Augment,
    ClipDataset,
    ClipPairDataset,
    Crop,
    FrameReader,
    MultiViewDataset,
    geometry,
)
from real4d_hf.validate import validate_dataset

SCENE, TRAJECTORY, SIZE = "custom/room", "cam00_01", (72, 96)
GROUND_TRUTH = RoomMotion(7, SIZE)
MODALITIES = ["image", "depth", "motion"]
CLIP_OPTIONS = {"length": 2, "trajectories": [TRAJECTORY], "modalities": MODALITIES}
MOTION_FIELDS = "scene_flow", "flow", "flow_valid", "dynamic"


def compute_true_motion(root, start_frame, end_frame):
    """Return the exact (H, W, 3) scene flow and (H, W, 2) optical flow between two frames."""
    start, end = (load_frame(root, SCENE, TRAJECTORY, frame) for frame in (start_frame, end_frame))
    points = GROUND_TRUTH.compute_surface_points(start.intrinsics, start.c2w, start_frame - 1)
    advected = GROUND_TRUTH.advect_points(points, start_frame - 1, end_frame - 1)
    pixels = project_points(advected, end.intrinsics, end.c2w)[0].reshape(*SIZE, 2)
    return (advected - points).reshape(*SIZE, 3), pixels - get_pixel_centers(SIZE)


def test_frame_motion_matches_ground_truth(shared_motion):
    frame = load_frame(shared_motion, SCENE, TRAJECTORY, 3, modalities=MODALITIES)
    scene_flow, flow = compute_true_motion(shared_motion, 3, 4)
    assert frame.flow_valid.all()
    assert (frame.dynamic == scene_flow.any(-1)).all()
    assert 0.02 < frame.dynamic.mean() < 0.2
    assert "moving" in str(frame)
    assert np.abs(frame.scene_flow - scene_flow).max() < 5e-4
    assert np.abs(frame.flow - flow).max() < 0.02
    static_view = load_frame(shared_motion, SCENE, "cam00_00", 3, modalities="motion")
    assert (static_view.flow.any(-1) == static_view.dynamic).all()


def test_motion_is_invalid_in_last_frame_and_without_depth(shared_motion, tmp_path):
    options = {"cameras": 1, "motion": RoomMotion, "mask": lambda *_: np.arange(64) < 32}
    write_scene(tmp_path, "a/one", frames=1, **options)
    write_scene(tmp_path, "a/two", frames=2, **options)
    for arguments in ((shared_motion, SCENE, TRAJECTORY, 7), (tmp_path, "a/one", "cam00_00", 1)):
        frame = load_frame(*arguments, modalities=MODALITIES)
        assert not any(getattr(frame, name).any() for name in MOTION_FIELDS)
    masked = load_frame(tmp_path, "a/two", "cam00_00", 1, modalities=MODALITIES)
    assert (masked.flow_valid == (masked.depth > 0)).all()
    assert not masked.flow[:, 32:].any()
    assert load_tracks(tmp_path, "a/one", "cam00_00").valid.all()
    assert validate_dataset(tmp_path, full=True).ok


def test_flow_includes_zoom_and_is_invalid_behind_next_camera():
    camera = PinholeCamera(build_intrinsics(10, 10, 1.5, 0.5), np.eye(4))
    next_c2w = build_pose(np.eye(3), [0, 0, 1])
    next_camera = PinholeCamera(build_intrinsics(20, 20, 1.5, 0.5), next_c2w)
    scene_flow = np.float32([[[0, 0, 0], [0, 0, -1.5], [0.2, 0, 0]]])
    motion = derive_motion(SurfaceMap(np.float32([[2, 2, 2]]), scene_flow, camera), next_camera)
    assert motion.flow_valid.tolist() == [[True, False, True]]
    assert motion.dynamic.tolist() == [[False, False, True]]
    assert not motion.scene_flow[0, 1].any()
    assert np.allclose(motion.flow, [[[-3, 0], [0, 0], [7, 0]]])


def test_composed_scene_flow_is_invalid_at_possible_occlusions():
    camera = PinholeCamera(build_intrinsics(100, 100, 4, 0.5), np.eye(4))

    def build_plane(shift_x, depth=2):
        scene_flow = np.tile(np.float32([shift_x, 0, 0]), (1, 8, 1))
        return SurfaceMap(np.full((1, 8), depth, np.float32), scene_flow, camera)

    composed = compose_scene_flow(build_plane(0.02), [build_plane(0.03)])
    assert np.allclose(composed[0, :7], [0.05, 0, 0])
    assert np.isnan(composed[0, 7]).all()  # This point leaves the image.
    for first, intermediate in [
        (build_plane(0.02), build_plane(0.02, depth=1.9)),
        (build_plane(0.02), build_plane(0.02, depth=0)),
        (build_plane(0.02), build_plane(np.nan)),
        (build_plane(0.02), build_plane(-0.03)),
        (build_plane(0.002), build_plane(0)),
        (build_plane(0), build_plane(0.002)),
    ]:
        assert np.isnan(compose_scene_flow(first, [intermediate])).all()


def test_motion_files_are_not_read_unless_requested(motion_tree):
    shutil.rmtree(motion_tree / SCENE / "motion")
    assert not set(MOTION_FIELDS) & Real4DDataset(motion_tree)[0].keys()
    with pytest.raises(Real4DError, match="was not requested"):
        load_frame(motion_tree, SCENE, TRAJECTORY, 1).flow  # noqa: B018


def test_readers_reject_scene_without_motion(shared_tree):
    for load_motion in (
        lambda: load_frame(shared_tree, SCENE, TRAJECTORY, 1, modalities=MODALITIES),
        lambda: load_tracks(shared_tree, SCENE, TRAJECTORY),
        lambda: Real4DDataset(shared_tree, modalities=MODALITIES),
        lambda: ClipDataset(shared_tree, length=2, tracks=4),
    ):
        with pytest.raises(Real4DError, match="has no motion"):
            load_motion()


def test_numpy_readers_do_not_import_torch(shared_motion):
    program = (
        "import sys, real4d_hf as r; arguments = sys.argv[1], 'custom/room', 'cam00_01';"
        "r.load_tracks(*arguments); r.load_frame(*arguments, 1, modalities=['motion']);"
        "assert not {'torch', 'datasets', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, shared_motion], check=True)


def test_sample_motion_matches_load_frame(shared_motion):
    frame = load_frame(shared_motion, SCENE, TRAJECTORY, 2, modalities=MODALITIES)
    options = {"modalities": ["motion"], "frames": range(2, 8, 5)}
    sample = Real4DDataset(shared_motion, trajectories=[TRAJECTORY], **options)[0]
    multiview = MultiViewDataset(shared_motion, **options)
    assert "depth" not in sample
    assert multiview[2]["trajectory"][0] == TRAJECTORY
    for name in MOTION_FIELDS:
        assert np.array_equal(sample[name], getattr(frame, name))
        assert torch.equal(multiview[2][name][0], sample[name])
        assert not multiview[3][name].any()


@pytest.mark.parametrize("size", [(40, 40), (100, 150)])
@pytest.mark.parametrize("stride", [1, 2])
def test_flow_is_consistent_with_resize_crop_and_flip(shared_motion, size, stride):
    reader = FrameReader(shared_motion, modalities=MODALITIES)
    frames = [(f"{SCENE}/{TRAJECTORY}", frame) for frame in (2, 2 + stride)]
    crops = (Crop(1.2, (0.5, -0.5), flip) for flip in (False, True))
    original, flipped = (reader.load(frames, size, crop, stride) for crop in crops)
    assert_flow_matches_geometry(original)
    assert_flow_matches_geometry(flipped)
    assert torch.equal(flipped["flow"].flip(2) * torch.tensor([-1, 1]), original["flow"])
    assert torch.equal(flipped["dynamic"].flip(2), original["dynamic"])


@pytest.mark.parametrize("stride", [2, 3])
def test_strided_flow_is_accurate_or_marked_invalid(shared_motion, stride):
    clips = ClipDataset(shared_motion, stride=stride, **CLIP_OPTIONS)
    for index, frame in enumerate(clips[0]["frame"].tolist()):
        flow, valid, dynamic = (clips[0][name][index].numpy() for name in MOTION_FIELDS[1:])
        true_scene_flow, true_flow = compute_true_motion(shared_motion, frame, frame + stride)
        true_dynamic = true_scene_flow.any(-1)
        assert valid.mean() > 0.7
        assert valid[true_dynamic].mean() > 0.3
        assert (dynamic == true_dynamic & valid).all()
        assert np.abs(flow - true_flow)[valid].max() < 0.15
        assert not flow[~valid].any()
    assert clips[-1]["flow_valid"][0].any()
    assert not clips[-1]["flow_valid"][1].any()


def test_frame_range_step_multiplies_flow_stride(shared_motion):
    actual = ClipDataset(shared_motion, frames=range(1, 4, 2), **CLIP_OPTIONS)[0]
    expected = ClipDataset(shared_motion, stride=2, **CLIP_OPTIONS)[0]
    assert torch.equal(actual["flow"], expected["flow"])


def test_load_tracks_matches_ground_truth_and_depth(shared_motion):
    tracks, expected = load_tracks(shared_motion, SCENE, TRAJECTORY), GROUND_TRUTH.build_tracks()
    assert not tracks.valid.all()
    assert not tracks.points[~tracks.valid].any()
    for index, visible in enumerate(tracks.visible):
        frame = load_frame(shared_motion, SCENE, TRAJECTORY, index + 1)
        assert (tracks.valid[index] == expected.is_defined_at(index)).all()
        assert np.allclose(tracks.points[index], np.nan_to_num(expected.at(index)), 0, 1e-4)
        assert 0.3 < visible.mean() < 0.95
        pixels = tracks.pixels[index, visible]
        x, y = pixels.astype(int).T
        unprojected = unproject_pixels(pixels, frame.depth[y, x], frame.intrinsics, frame.c2w)
        assert np.abs(unprojected - tracks.points[index, visible]).max() < 0.1
    assert len(tracks.visible) == 7
    selected = load_tracks(shared_motion, SCENE, TRAJECTORY, frames=[5, 2])
    assert np.array_equal(selected.pixels, tracks.pixels[[4, 1]])


def test_clip_tracks_collate_and_are_consistent_with_crop_and_flip(shared_motion):
    options = {"trajectories": [TRAJECTORY], "augment": Augment(1.5, True, 1)}
    clips = ClipDataset(shared_motion, (60, 60), length=3, stride=2, tracks=32, **options)
    clips.set_epoch(0)
    batch, clip = next(iter(DataLoader(clips, 2))), clips[1]
    assert batch["track_pixels"].shape == (2, 3, 32, 2)
    assert "flow" not in batch
    assert torch.equal(clip["track_ids"], batch["track_ids"][1])
    assert len(set(clip["track_ids"].tolist())) == 32

    points, pixels, visible = (clip[f"track_{k}"].numpy() for k in ("points", "pixels", "visible"))
    stored = load_tracks(shared_motion, SCENE, TRAJECTORY)
    assert np.array_equal(points * [-1, 1, 1], stored.points[1:6:2][:, clip["track_ids"]])
    projected, depth = project_points(points, clip["intrinsics"].numpy(), clip["c2w"].numpy())
    assert visible.any(0).all()
    assert np.allclose(projected[visible], pixels[visible], 0, 1e-3)
    x, y = pixels[visible].astype(int).T
    ratios = clip["depth"].numpy()[visible.nonzero()[0], y, x] / depth[visible]
    assert np.median(np.abs(ratios - 1)) < 0.01
    clips.set_epoch(1)
    assert not torch.equal(clips[1]["track_ids"], clip["track_ids"])


def test_moving_tracks_that_span_the_clip_are_drawn_first(shared_motion):
    stored = load_tracks(shared_motion, SCENE, TRAJECTORY)
    is_spanning = stored.valid.all(0) & (stored.points[0] != stored.points[-1]).any(1)

    def sample_ids(count, **options):
        options |= {"trajectories": [TRAJECTORY], "modalities": []}
        track_ids = ClipDataset(shared_motion, length=7, tracks=count, **options)[0]["track_ids"]
        assert len(set(track_ids.tolist())) == count
        return track_ids.numpy()

    assert is_spanning[sample_ids(40, moving_track_fraction=0)].sum() < 20
    assert 20 <= is_spanning[sample_ids(40)].sum() < 40
    assert is_spanning[sample_ids(40, moving_track_fraction=1)].all()
    track_ids = sample_ids(int(is_spanning.sum()) + 5, moving_track_fraction=1)
    assert (~is_spanning[track_ids]).sum() == 5
    with pytest.raises(ValueError, match="moving_track_fraction must be a fraction"):
        sample_ids(4, moving_track_fraction=1.5)


def test_clip_tracks_are_padded_to_requested_count(shared_motion):
    clip = ClipPairDataset(shared_motion, length=2, tracks=5000, modalities=MODALITIES)[0]["target"]
    is_track = clip["track_ids"] >= 0
    assert 0 < is_track.sum() < 5000
    assert torch.equal(clip["track_valid"].any(0), is_track)
    assert_flow_matches_geometry(clip)


def test_normalized_motion_is_consistent_with_normalized_poses(shared_motion):
    clips = ClipDataset(shared_motion, tracks=8, **CLIP_OPTIONS)
    batch = default_collate([clips[0], clips[3]])
    depth, c2w, scale = geometry.normalise_scale(batch["depth"], batch["intrinsics"], batch["c2w"])
    scene_flow = geometry.normalise_vectors(batch["scene_flow"], batch["c2w"], scale)
    points = geometry.normalise_points(batch["track_points"], batch["c2w"], scale)
    normalized = {"depth": depth[1], "c2w": c2w[1], "scene_flow": scene_flow[1]}
    assert_flow_matches_geometry(clips[3] | normalized)
    pixels, _ = project_points(points.numpy(), batch["intrinsics"].numpy(), c2w.numpy())
    valid = batch["track_valid"]
    assert np.allclose(pixels[valid], batch["track_pixels"][valid], 0, 1e-3)
