"""Writes and edits datasets of the ray-traced room, with exact depth and no training."""

import json
from functools import lru_cache

import numpy as np
from PIL import Image

from real4d_hf.format.confidence import pack_confidence
from real4d_hf.format.layout import Trajectory, format_camera_name, format_trajectory_name
from real4d_hf.format.manifest import (
    MANIFEST_NAME,
    Manifest,
    SceneInfo,
    encode_manifest,
    read_manifest,
)
from real4d_hf.format.modalities import get_base_modalities, select_specs
from real4d_hf.format.modality_spec import FrameArrays
from real4d_hf.generation.synthetic.scenes import Room, build_room_rig
from real4d_hf.generation.train.config import TrainingConfig
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.geometry.interpolation import interpolate_intrinsics, interpolate_poses
from real4d_hf.release.manifest_merge import with_declared_fractions
from real4d_hf.release.writer import write_trajectory
from real4d_hf.storage import Storage

TINY_CONFIG = TrainingConfig(
    steps=60,
    steps_per_frame=0,
    max_static=1500,
    max_moving=150,
    pixels_per_gaussian=4,
    keyframe_stride=3,
    sh_degree=1,
    stereo_pixels=5000,
    motion_pixels=3000,
)
"""A configuration that trains in one or two seconds."""
_DEPTH_RANGE_MM = 1500, 5000


@lru_cache(maxsize=256)
def _render_room(seed, intrinsics, c2w, size, time):
    """Render the room from matrices given as bytes. Many tests write the same frames."""
    intrinsics, c2w = np.frombuffer(intrinsics).reshape(3, 3), np.frombuffer(c2w).reshape(4, 4)
    return Room(seed).render_view(intrinsics.copy(), c2w.copy(), size, time)


def build_confidence_maps(size, index):
    """Return a confidence in percent that rises by column, and a mask without a top-left corner."""
    rows, columns = np.indices(size)
    percent = np.uint8([80, 90, 95, 99])[4 * columns // size[1]]
    return percent, (rows >= 7 + 4 * index) | (columns >= size[1] // 2)


def write_scene(
    root,
    scene_path,
    *,
    cameras=3,
    frames=4,
    size=(48, 64),
    fps=10.0,
    seed=0,
    mask=None,
    motion=None,
    confidence=False,
    **info,
):
    """Write a scene with all pair trajectories to the tree at `root`, and add it to the manifest.

    `mask(name, index)` returns the pixels of a frame that keep their depth. `motion` is a class
    like `RoomMotion`, and adds that modality. `confidence` adds that modality, with the maps of
    `build_confidence_maps`. `info` holds further fields of `SceneInfo`.
    """
    ground_truth = motion(frames, size, fps, seed) if motion else None
    tracks = ground_truth and ground_truth.build_tracks()
    modalities = (*get_base_modalities(), *["confidence"] * confidence, *["motion"] * bool(motion))
    intrinsics, poses = build_room_rig(1, cameras, size)
    times, names = np.arange(frames) / fps, []

    def render_frames(name, track):
        for index, (c2w, time) in enumerate(zip(track.c2w, times, strict=True)):
            image, depth = _render_room(seed, intrinsics.tobytes(), c2w.tobytes(), (*size,), time)
            is_valid = mask(name, index) if mask else True
            depth_mm = np.rint(depth * is_valid * 1000).astype(np.uint16)
            frame = FrameArrays(image, depth_mm, _DEPTH_RANGE_MM)
            if confidence:
                percent, image_mask = build_confidence_maps(size, index)
                packed = pack_confidence(percent * (depth_mm > 0), image_mask)
                frame = frame._replace(packed_confidence=packed)
            if ground_truth:
                camera = track.intrinsics[index], c2w
                scene_flow = ground_truth.compute_scene_flow(*camera, index)
                visible = ground_truth.compute_visibility(tracks, *camera, depth_mm / 1000, index)
                frame = frame._replace(scene_flow=scene_flow, visible=visible)
            yield frame

    for start, end in np.ndindex(cameras, cameras):
        names.append(format_trajectory_name(format_camera_name(start), format_camera_name(end)))
        track = CameraTrack(
            interpolate_intrinsics(intrinsics, intrinsics, frames),
            interpolate_poses(poses[start], poses[end], frames),
            times,
            (format_camera_name(start),) * frames,
            size,
        )
        trajectory = Trajectory.from_scene_path(scene_path, names[-1])
        rendered = render_frames(names[-1], track)
        write_trajectory(root, trajectory, track, rendered, fps, select_specs(modalities), tracks)
    manifest = read_manifest(root) or Manifest()
    scene = SceneInfo(
        frames=frames,
        height=size[0],
        width=size[1],
        fps=fps,
        trajectories=names,
        modalities=modalities,
        depth_range_mm=_DEPTH_RANGE_MM,
        **info,
    )
    manifest.scenes[scene_path] = with_declared_fractions(Storage(root), scene_path, scene)
    (root / MANIFEST_NAME).write_bytes(encode_manifest(manifest))


def edit_json(path, transform):
    """Rewrite the JSON at `path`. `transform` mutates the content or returns a replacement."""
    content = json.loads(path.read_bytes())
    path.write_text(json.dumps(content if (result := transform(content)) is None else result))


def read_dataset_files(root):
    """Return the bytes of every non-hidden file, by its path relative to `root`."""
    paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    visible = (path for path in paths if not any(part[0] == "." for part in path.parts))
    return {str(path): (root / path).read_bytes() for path in visible}


def redact_image(path):
    """Paint a solid rectangle into the image at `path`, and return the file's new bytes."""
    with Image.open(path) as image:
        box = image.width // 4, image.height // 4, image.width // 2, image.height // 2
        image.paste((255, 0, 255) if image.getpixel(box[:2])[1] > 60 else (0, 255, 0), box)
        image.save(path, quality=95)
    return path.read_bytes()


def update_manifest_scene(root, scene_path, **fields):
    edit_json(root / MANIFEST_NAME, lambda manifest: manifest["scenes"][scene_path].update(fields))


def read_manifest_scenes(root):
    return json.loads((root / MANIFEST_NAME).read_bytes())["scenes"]


def insert_card_text(root, text):
    card = root / "README.md"
    card.write_text(card.read_text().replace("\n# Real4D\n", f"\n# Real4D\n\n{text}\n"))
