"""Splat scenes that need no training, built from the depth map of the ray-traced room."""

from functools import cache

import numpy as np
import torch
from msgspec.structs import replace

from real4d_hf.format.layout import format_camera_name
from real4d_hf.format.splat_file import (
    EVEN_ODDS_LEVEL,
    SplatCamera,
    SplatFile,
    StoredMotion,
    encode_splats,
)
from real4d_hf.generation.synthetic.scenes import Room, build_room_rig
from real4d_hf.geometry.cameras import get_pixel_centers, unproject_pixels
from real4d_hf.geometry.motion import PointTracks
from real4d_hf.splats.compression import DepthVerification, encode_scene
from real4d_hf.splats.model import GaussianModel
from real4d_hf.splats.motion import DYNAMIC, DeformationNodes, SceneMotion


def build_tiny_model(frames=4, size=(48, 64), cameras=3, seed=0):
    """Return the room as the middle camera sees it, plus a Gaussian cluster that moves in +x."""
    intrinsics, poses = build_room_rig(1, cameras, size)
    pose, unit, rng = poses[cameras // 2], 3.0, np.random.default_rng(seed)
    image, depth = Room(seed).render_view(intrinsics, pose, size, 0)
    points = unproject_pixels(
        get_pixel_centers(size).reshape(-1, 2), depth.ravel(), intrinsics, pose
    )

    def build_group(points, colors, radii, **extra_rows):
        rows = {
            "means": points.T / unit,
            "quats": rng.normal(size=(4, len(points))),
            "log_scales": np.log(radii / unit) + rng.uniform(-0.2, 0.2, (3, len(points))),
            "opacity_logits": np.full(len(points), 3.0),
            "colours": colors.T,
        }
        return {
            name: torch.tensor(v, dtype=torch.float32) for name, v in (rows | extra_rows).items()
        }

    radii = 0.7 * depth.ravel() / intrinsics[0, 0]
    harmonics = rng.normal(0, 0.02, (3, 3, len(points)))
    static = build_group(points, image.reshape(-1, 3) / 255, radii, harmonics=harmonics)
    dynamic = [
        build_group(
            rng.normal([0.05 * keyframe - 0.6, -1, 1.6], 0.03, (40, 3)),
            np.tile([1.0, 0.9, 0], (40, 1)),
            np.full(40, 0.05),
            velocities=np.tile([[0.05 / unit], [0], [0]], 40),
            times=np.full(40, keyframe),
            log_durations=np.full(40, 0.7),
        )
        for keyframe in range(0, frames * (frames > 1), 3)
    ]
    return GaussianModel(static, dynamic, 3, np.zeros(3), unit)


def build_full_verification(model):
    rows = [1, *(len(model.get_lifetime(1)) for _ in model.dynamic)]
    counts = [group["means"].shape[1] for group in model.groups]
    shapes = zip(rows, counts, strict=True)
    rays = [group["means"].numpy() - np.float32([[0], [-0.5], [-0.17]]) for group in model.groups]
    view_directions = [0.97 * each / np.linalg.norm(each, axis=0) for each in rays]
    color_verified = [np.ones(shape, bool) for shape in shapes]
    confidence = [np.ones(each.shape, np.float32) for each in color_verified]
    occluders = np.zeros((4, 0), np.float32)
    return DepthVerification(confidence, color_verified, view_directions, occluders)


def remove_confidence(data):
    """Return the splat file `data` in version 2, with verified depth above even odds."""
    file = SplatFile(data, "scene.npz")
    header = replace(file.header, format_version=2)
    groups = [file.read_group(index) for index in range(len(header.group_counts))]
    groups = [group | {"support": group["confidence"] > EVEN_ODDS_LEVEL} for group in groups]
    nodes = [file.read_nodes(index) for index in range(len(header.node_counts))]
    motion = None if header.track_count is None else StoredMotion(nodes, file.read_tracks())
    return encode_splats(header, groups, file.read_occluders(), motion)


def build_blob_motion(model, frames):
    """Return nodes and tracks on the dynamic cluster of `model`, and some static tracks."""
    step = np.float32([0.05 / model.unit, 0, 0])
    room = model.static["means"].numpy().T[::97]
    blob = model.dynamic[0]["means"].numpy().T if model.dynamic else room[:0]
    labels, translations = np.full(len(blob), DYNAMIC, np.uint8), np.tile(step, (len(blob), 1))
    nodes = [
        DeformationNodes(
            blob + index * step, translations, 0 * translations, labels, 0.15 / model.unit
        )
        for index in range(frames - 1)
    ]
    paths = blob[:, None] + np.arange(frames)[:, None] * step
    points = np.vstack([room.repeat(frames, 0), paths.reshape(-1, 3)]).astype(np.float32)
    start_frames = np.zeros(len(room) + len(blob), np.int64)
    return SceneMotion(nodes, PointTracks(start_frames, start_frames + frames, points))


def encode_model(
    model, verification=None, frames=4, size=(48, 64), cameras=3, fps=10.0, motion=None, **header
):
    intrinsics, poses = build_room_rig(1, cameras, size)
    rig = {
        format_camera_name(k): SplatCamera(intrinsics.tolist(), p.tolist())
        for k, p in enumerate(poses)
    }
    header = {"metres_per_unit": 1.0, "is_metric": True, "depth_range": (1.5, 5.0)} | header
    verification = verification or build_full_verification(model)
    motion = motion or build_blob_motion(model, frames)
    return encode_scene(
        model, verification, motion, frames=frames, size=size, fps=fps, rig=rig, **header
    )


@cache
def build_tiny_splats(frames=4, size=(48, 64), fps=10.0, cameras=3, seed=0, **header):
    """Return a splat file with the rig of `write_scene`. `header` overrides its header fields."""
    return encode_model(
        build_tiny_model(frames, size, cameras, seed), None, frames, size, cameras, fps, **header
    )
