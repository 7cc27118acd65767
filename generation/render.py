"""Rendering of one trajectory from a splat file to released frames, without the capture."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from real4d_hf.core.console import ProgressCallback
from real4d_hf.core.files import format_json, read_bytes
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.core.writing import write_atomic
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import SPLATS, needs_motion, select_specs
from real4d_hf.format.modality_spec import FrameArrays
from real4d_hf.format.splat_file import SplatFile, convert_depth_range_to_mm
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.release.writer import write_trajectory
from real4d_hf.splats import devices
from real4d_hf.splats.model import Viewpoints, get_batch_size
from real4d_hf.splats.paths import CameraPath, build_pair_track
from real4d_hf.splats.pixels import InvalidPixelCounts
from real4d_hf.splats.scene import RenderedFrame, SplatScene


@dataclass(frozen=True, kw_only=True)
class RenderTask:
    """The rendering of one `trajectory` into the dataset at `root`."""

    root: Path
    trajectory: Trajectory
    modalities: tuple[str, ...]
    splats_path: Path
    counts_path: Path
    """The JSON file that receives the trajectory's `InvalidPixelCounts`."""
    camera_path: CameraPath | None = None
    """The cameras of a `path_*` trajectory, in release units. A pair's name defines its cameras."""


def open_splats(path: Path) -> SplatFile:
    return SplatFile(read_bytes(path, SPLATS.max_bytes), str(path))


def render_trajectory(
    task: RenderTask, device_name: devices.DeviceName, advance: ProgressCallback = lambda _: None
) -> None:
    """Render and write `task.trajectory`, unless it is finished. A killed task can be retried."""
    if (task.root / task.trajectory.cameras_path).exists():
        return
    device, path = devices.choose_device(device_name), task.splats_path
    with devices.guard_memory(str(path)), devices.disable_intra_op_threads() as thread_count:
        scene = _load_scene(path, path.stat().st_mtime_ns, device)
        cameras, with_motion = _build_camera_track(scene, task), needs_motion(task.modalities)
        frames = _render_frames(scene, cameras, with_motion, thread_count)
        write_trajectory(
            task.root,
            task.trajectory,
            cameras,
            _count_invalid_pixels(frames, scene, task.counts_path, advance),
            scene.header.fps,
            select_specs(task.modalities, task.trajectory),
            scene.get_tracks() if with_motion else None,
        )


@lru_cache(maxsize=1)
def _load_scene(path: Path, _mtime_ns: int, device: torch.device) -> SplatScene:
    """Load the scene at `path`. The cache lets a worker reuse it for the next trajectory."""
    return SplatScene(open_splats(path), device)


def _build_camera_track(scene: SplatScene, task: RenderTask) -> CameraTrack:
    header, path = scene.header, task.camera_path
    if path is None:
        return build_pair_track(task.trajectory.name, header)
    camera_names = tuple(map(scene.find_nearest_camera, path.c2w))
    times = np.arange(header.frames) / header.fps
    return CameraTrack(path.intrinsics, path.c2w, times, camera_names, header.size)


def _render_frames(
    scene: SplatScene, cameras: CameraTrack, with_motion: bool, thread_count: int
) -> Iterator[RenderedFrame]:
    """Yield a frame for each of `cameras`. One thread drives a GPU, and all compute motion."""
    viewpoints = Viewpoints(cameras.intrinsics, cameras.c2w, range(len(cameras)))
    batch_size = get_batch_size(scene.model.device, cameras.size)

    def render_batch(start: int) -> list[RenderedFrame]:
        return scene.render_frames(viewpoints.get_slice(start, start + batch_size), cameras.size)

    starts = range(0, len(cameras), batch_size)
    batches = map_in_threads(render_batch, starts, max(thread_count // batch_size, 1))
    frames = chain.from_iterable(batches)
    if not with_motion:
        return frames
    frames_with_cameras = zip(frames, *viewpoints, strict=True)
    return map_in_threads(lambda arguments: scene.add_motion(*arguments), frames_with_cameras)


def _count_invalid_pixels(
    frames: Iterator[RenderedFrame], scene: SplatScene, counts_path: Path, advance: ProgressCallback
) -> Iterator[FrameArrays]:
    """Yield the arrays of `frames`, then write their invalid pixel totals to `counts_path`."""
    range_mm = convert_depth_range_to_mm(scene.header.depth_range, scene.header.metres_per_unit)
    totals = np.zeros(len(InvalidPixelCounts._fields), np.int64)
    for frame in frames:
        totals += frame.invalid
        advance(1)
        arrays = FrameArrays(frame.image, frame.depth_mm, range_mm, frame.scene_flow, frame.visible)
        yield arrays._replace(packed_confidence=frame.packed_confidence)
    write_atomic(counts_path, format_json(totals.tolist()))
