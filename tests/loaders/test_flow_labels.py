"""Tests of the occlusion mask and backward flow, against the ray-traced scene's exact motion."""

import os
import pickle

import numpy as np
import pytest
import torch
from helpers.motion import RoomMotion

from real4d_hf import Real4DDataset, Real4DError, load_frame, load_scene
from real4d_hf.generation.synthetic.scenes import Room
from real4d_hf.geometry.backward_flow import derive_backward_flow
from real4d_hf.geometry.cameras import (
    build_intrinsics,
    get_pixel_centers,
    is_in_view,
    project_points,
)
from real4d_hf.geometry.motion import PinholeCamera, SurfaceMap
from real4d_hf.geometry.occlusion import derive_occlusion
from real4d_hf.loaders import ClipDataset, Crop, FrameReader, Jitter, MultiViewDataset

SCENE, TRAJECTORY, SIZE = "custom/room", "cam00_01", (72, 96)
GROUND_TRUTH = RoomMotion(7, SIZE)
MODALITIES = ["depth", "flow_occluded", "backward_flow"]
OCCLUSION_KEYS = "flow_occluded", "flow_occluded_valid"
BACKWARD_KEYS = "backward_flow", "backward_flow_valid"
CAMERA = PinholeCamera(build_intrinsics(100, 100, 3, 0.5), np.eye(4))


def compute_true_flow(clip, source, target):
    """Return the (H, W, 2) flow between two views of `clip`, and (H, W) occlusion and motion."""
    size, indices = tuple(clip["depth"].shape[1:]), (clip["frame"] - 1).tolist()
    intrinsics, c2w = (clip[key].double().numpy() for key in ("intrinsics", "c2w"))
    start, end = indices[source], indices[target]
    points = GROUND_TRUTH.compute_surface_points(intrinsics[source], c2w[source], start, size)
    moved = GROUND_TRUTH.advect_points(points, start, end)
    pixels, z = project_points(moved, intrinsics[target], c2w[target])
    origin = c2w[target, :3, 3]
    is_occluded = ~is_in_view(pixels, z, size)
    solids, rays = Room(0).build_geometry(end / GROUND_TRUTH.fps), moved - origin
    for corners in solids.boxes[:, :6].reshape(-1, 2, 1, 3):
        with np.errstate(divide="ignore"):
            near, far = np.sort((corners - origin) / rays, 0)
        is_occluded |= (near.max(1) > 0) & (near.max(1) < far.min(1).clip(max=1 - 1e-4))
    for *center, radius in solids.spheres[:, :4]:
        to_center = center - origin
        closest = (rays @ to_center / (rays**2).sum(1)).clip(0, 1)
        is_occluded |= np.linalg.norm(closest[:, None] * rays - to_center, axis=1) < radius - 1e-4
    flow = pixels.reshape(*size, 2) - get_pixel_centers(size)
    return flow, is_occluded.reshape(size), (moved != points).any(1).reshape(size)


@pytest.mark.parametrize(
    ("name", "size", "crop", "stride"),
    [
        ("cam00_00", None, Crop(), 1),
        (TRAJECTORY, None, Crop(), 1),
        (TRAJECTORY, (48, 56), Crop(1.2, (0.5, -0.5)), 1),
        (TRAJECTORY, None, Crop(), 2),
    ],
)
def test_labels_match_ground_truth(shared_motion, name, size, crop, stride):
    frames = [(f"{SCENE}/{name}", frame) for frame in (3, 3 + stride)]
    clip = FrameReader(shared_motion, modalities=MODALITIES).load(frames, size, crop, stride)
    occluded, is_labeled = (clip[key][0].numpy() for key in OCCLUSION_KEYS)
    _, true_occluded, _ = compute_true_flow(clip, 0, 1)
    assert is_labeled.sum() > 0.95 * clip["flow_valid"][0].sum()
    assert occluded.sum() > 30
    # Resizing moves each depth edge by up to half a stored pixel.
    assert true_occluded[occluded].mean() > (0.8 if size else 0.99)
    assert occluded[is_labeled & true_occluded].mean() > 0.98

    flow, is_valid = (clip[key][1].numpy() for key in BACKWARD_KEYS)
    true_flow, was_occluded, is_dynamic = compute_true_flow(clip, 1, 0)
    assert is_valid[~was_occluded].mean() > 0.85
    assert is_valid[was_occluded].mean() < 0.1
    assert is_valid[is_dynamic].mean() > 0.4
    assert np.quantile(np.abs(flow - true_flow)[is_valid].max(1), 0.98 if size else 1) < 0.15
    assert not flow[~is_valid].any()
    assert name == TRAJECTORY or not flow[~is_dynamic].any()


def build_row(depths, shifts=0):
    """Return a surface of one row, whose `shifts` are in pixels to the right."""
    depth = np.float32([depths])
    return SurfaceMap(depth, np.float32(depth * shifts / 100)[..., None] * np.eye(3, 1).T, CAMERA)


def test_occlusion_is_invalid_without_evidence():
    surface, flow_valid = build_row([2] * 7, np.array([0] * 6 + [1])), np.arange(7)[None] != 5
    next_depth = np.float32([[2.02, 1.8, 0, 1.94, 2.5, 1, 0]])
    occluded, is_valid = derive_occlusion(surface, flow_valid, next_depth, CAMERA)
    assert occluded[0].tolist() == [False, True, False, False, False, False, True]
    assert is_valid[0].tolist() == [True, True, False, False, False, False, True]


def test_backward_flow_is_invalid_without_evidence_or_with_two_origins():
    # The first point moves in front of the second, and the fifth onto the static sixth.
    previous = build_row([1, 2, 0, 2, 2, 2, 2], np.array([1, 0, 0, np.nan, 1, 0, 0]))
    flow, is_valid = derive_backward_flow(np.float32([[2, 1, 2, 2, 2, 2, 2]]), CAMERA, previous)
    assert np.flatnonzero(is_valid).tolist() == [1, 6]
    assert np.allclose(flow[0, :, 0], [0, -1, 0, 0, 0, 0, 0], 0, 1e-4)


def test_frames_clips_and_views_have_equal_labels(shared_motion):
    options = {"modalities": MODALITIES, "trajectories": [TRAJECTORY]}
    clip = ClipDataset(shared_motion, length=7, **options)[0]
    samples = Real4DDataset(shared_motion, **options)
    for index in (0, 3, 6):
        frame = load_frame(shared_motion, SCENE, TRAJECTORY, index + 1, modalities=["motion"])
        sample, unpickled = samples[index], pickle.loads(pickle.dumps(frame))
        for key in (*OCCLUSION_KEYS, *BACKWARD_KEYS):
            expected = getattr(frame, key)
            assert expected.any() == (index != (6 if key in OCCLUSION_KEYS else 0))
            for actual in (clip[key][index], sample[key], getattr(unpickled, key)):
                assert np.array_equal(actual, expected)
    views = MultiViewDataset(shared_motion, modalities=MODALITIES, frames=range(4, 5))[1]
    assert (
        views["trajectory"] == MultiViewDataset(shared_motion, frames=range(4, 5))[1]["trajectory"]
    )
    assert torch.equal(views["backward_flow"][0], clip["backward_flow"][3])


def test_strided_labels_do_not_depend_on_position_in_clip(shared_motion):
    options = {"modalities": MODALITIES, "trajectories": [TRAJECTORY]}
    clips = ClipDataset(shared_motion, length=2, stride=2, **options)
    first, second = clips[1], clips[3]
    assert not first["backward_flow_valid"][0].any()  # No frame is two before frame 2.
    for key in (*OCCLUSION_KEYS, *BACKWARD_KEYS):
        assert torch.equal(first[key][1], second[key][0])


def test_flip_mirrors_labels(shared_motion):
    reader, frames = FrameReader(shared_motion, modalities=MODALITIES), [(f"{SCENE}/cam00_01", 2)]
    original, flipped = (reader.load(frames, None, Crop(flip=flip)) for flip in (False, True))
    unflipped = flipped["backward_flow"].flip(2) * torch.tensor([-1, 1])
    assert torch.equal(unflipped, original["backward_flow"])
    assert torch.equal(flipped["flow_occluded"].flip(2), original["flow_occluded"])


def test_adjacent_frames_are_read_only_on_use(motion_tree):
    frame = load_frame(motion_tree, SCENE, TRAJECTORY, 2, modalities=["motion"])
    os.utime(motion_tree / SCENE / f"camera_params/{TRAJECTORY}.json", (0, 0))
    with pytest.raises(Real4DError, match="was changed"):
        frame.backward_flow  # noqa: B018
    for number in (1, 3):
        next(motion_tree.glob(f"{SCENE}/depths/{TRAJECTORY}/*_{number:06d}.*")).unlink()
    assert load_frame(motion_tree, SCENE, TRAJECTORY, 2, modalities=["motion"]).flow.any()
    sample = Real4DDataset(motion_tree, modalities=["motion"], trajectories=[TRAJECTORY])[1]
    assert not {*OCCLUSION_KEYS, *BACKWARD_KEYS} & sample.keys()


def test_rendered_labels_match_scene_render(splat_tree):
    options = {"render": True, "modalities": MODALITIES, "trajectories": ["cam00_02"]}
    sample = Real4DDataset(splat_tree, **options)[1]
    frames = [load_frame(splat_tree, SCENE, "cam00_02", number) for number in (1, 2, 3)]
    previous, camera, following = ((frame.intrinsics, frame.c2w) for frame in frames)
    scene = load_scene(splat_tree, SCENE)
    view = scene.render(
        *camera, frame=2, modalities=["motion"], next_camera=following, previous_camera=previous
    )
    for key in (*OCCLUSION_KEYS, *BACKWARD_KEYS):
        assert sample[key].any()
        assert np.array_equal(sample[key], getattr(pickle.loads(pickle.dumps(view)), key))
    assert not scene.render(*camera, frame=1, modalities=["motion"]).backward_flow_valid.any()
    assert not scene.render(*camera, frame=4, modalities=["motion"]).flow_occluded_valid.any()
    assert Real4DDataset(splat_tree, new_views=Jitter(), **options)[1]["backward_flow"].any()
