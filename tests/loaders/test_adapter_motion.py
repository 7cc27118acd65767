"""Tests that each adapter's motion agrees with the cameras and points that it returns."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import default_collate

from real4d_hf.loaders import (
    ClipDataset,
    ClipPairDataset,
    geometry,
    to_camera_video,
    to_dust3r,
    to_vggt,
)
from real4d_hf.loaders.batch_motion import MOTION_MAP_KEYS

SIZE = (56, 48)
MODALITIES = ["image", "depth", "flow_occluded", "backward_flow"]


@pytest.fixture(scope="module", params=["centered", "off center"])
def batch(request, shared_motion):
    """Return two clips. If off center, each frame has another principal point."""
    options = {"length": 3, "tracks": 64, "modalities": MODALITIES, "trajectories": ["cam00_01"]}
    clips = ClipDataset(shared_motion, SIZE, **options)
    if request.param == "off center":
        get_cameras = clips.reader.get_cameras

        def get_shifted_cameras(trajectory, frames):
            cameras = get_cameras(trajectory, frames)
            cameras.intrinsics[:, 0, 2] += [0.3 * frame + 2 for frame in frames]
            return cameras

        clips.reader.get_cameras = get_shifted_cameras
    return default_collate([clips[0], clips[2]])


def project_points(points, intrinsics, w2c):
    """Return the pixels of (B, ..., 3) world `points` in B cameras."""
    local = torch.einsum(
        "bij,b...j->b...i", w2c[:, :3], torch.nn.functional.pad(points, (0, 1), value=1)
    )
    pixels = torch.einsum("bij,b...j->b...i", intrinsics, local)
    return pixels[..., :2] / pixels[..., 2:]


def assert_motion_reprojects(view, next_view):
    """Check views that have points, intrinsics with integer pixel centers, w2c and motion."""
    camera, next_camera = ((each["intrinsics"], each["w2c"]) for each in (view, next_view))
    pixels = project_points(view["points"], *camera)
    targets = project_points(view["points"] + view["scene_flow"], *next_camera)
    assert view["dynamic"].any()
    assert (targets - pixels - view["flow"])[view["flow_valid"]].abs().max() < 0.1
    limits = torch.tensor(pixels.shape[2:0:-1]) - 0.4
    is_outside = ((targets < -0.6) | (targets > limits)).any(-1) & view["flow_valid"]
    assert is_outside.any()
    assert view["flow_occluded"][is_outside].all()

    origins, next_pixels = (project_points(next_view["points"], *c) for c in (camera, next_camera))
    is_static = next_view["backward_flow_valid"] & next_view["flow_valid"] & ~next_view["dynamic"]
    assert is_static.float().mean() > 0.4
    assert (origins - next_pixels - next_view["backward_flow"])[is_static].abs().max() < 0.1

    is_valid = view["track_valid"]
    expected = project_points(view["track_points"], *camera)
    assert_close(view["track_pixels"][is_valid], expected[is_valid], atol=1e-3, rtol=0)
    assert (view["track_pixels"][view["track_visible"]] >= -0.5).all()
    assert not view["track_points"][~is_valid].any()
    assert not view["track_pixels"][~is_valid].any()


def test_to_vggt_normalizes_motion_with_the_world(batch):
    actual = to_vggt(batch)
    actual |= {"points": actual["world_points"], "w2c": actual["extrinsics"]}
    keys = actual.keys() - {"seq_name"}
    assert_motion_reprojects(*({key: actual[key][:, s] for key in keys} for s in (0, 1)))
    assert torch.equal(actual["tracks"], actual["track_pixels"])
    assert torch.equal(actual["track_vis_mask"], actual["track_visible"])
    is_positive = actual["track_positive_mask"]
    assert is_positive.any()
    assert actual["track_valid"].all(1)[is_positive].all()


@pytest.mark.parametrize("landscape_only", [False, True])
def test_to_dust3r_passes_motion_in_each_view(batch, landscape_only):
    views = to_dust3r(batch, landscape_only=landscape_only)
    for view in views:
        view |= {"points": view["pts3d"], "intrinsics": view["camera_intrinsics"]}
        view["w2c"] = view["camera_pose"].inverse()
    assert_motion_reprojects(*views[1:])
    assert torch.equal(views[2]["track_ids"], batch["track_ids"])


def test_to_camera_video_gives_motion_relative_to_the_first_source_frame(shared_motion):
    pairs = ClipPairDataset(shared_motion, SIZE, length=2, tracks=8, modalities=MODALITIES)
    pair = default_collate([pairs[2]])
    actual, reference = to_camera_video(pair), pair["source"]["c2w"][:, 0]
    for prefix, clip in (("", pair["target"]), ("source_", pair["source"])):
        for key in (*MOTION_MAP_KEYS[1:], "track_pixels"):
            assert torch.equal(actual[prefix + key], clip[key])
        assert_close(actual[f"{prefix}scene_flow"], clip["scene_flow"] @ reference[0, :3, :3])
        w2c = geometry.relative_poses(clip["c2w"], reference)[0].inverse()
        pixels = project_points(actual[f"{prefix}track_points"][0], clip["intrinsics"][0], w2c)
        is_valid = clip["track_valid"][0]
        assert_close(pixels[is_valid], clip["track_pixels"][0][is_valid], atol=1e-3, rtol=0)
