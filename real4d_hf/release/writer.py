"""Writers of every released file of one trajectory, and of a scene's splats."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import Array, Size
from real4d_hf.core.files import read_bytes
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.core.writing import fsync_in_background, fsync_tree, write_new_file
from real4d_hf.format.camera_files import compute_valid_fraction, encode_cameras
from real4d_hf.format.checksums import compute_digest
from real4d_hf.format.codecs.mp4 import X264_OPTIONS, VideoWriter
from real4d_hf.format.confidence import compute_image_fraction
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import (
    CONFIDENCE,
    SPLATS,
    get_base_modalities,
    get_frame_specs,
    get_trajectory_file_specs,
    get_video_specs,
    select_specs,
)
from real4d_hf.format.modality_spec import FrameArrays, FrameModalitySpec, TrajectoryModalitySpec
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.geometry.motion import PinholeCamera, PointTracks
from real4d_hf.release.finalize import SceneFile, finalize_trajectory

_MAX_PENDING_VIDEO_FRAMES = 8


class PreviewVideo(NamedTuple):
    source: FrameModalitySpec  # the modality that supplies its frames
    x264_options: dict[str, str]


def write_trajectory(
    root: Path,
    trajectory: Trajectory,
    cameras: CameraTrack,
    frames: Iterable[FrameArrays],  # one for each camera
    fps: float,
    modalities: Sequence[TrajectoryModalitySpec] | None = None,  # None selects the base ones
    tracks: PointTracks | None = None,  # the scene's point tracks, required for motion
) -> None:
    """Write `trajectory`, encoding on all cores while `frames` produces the next frames.

    The camera file declares the measured `valid_depth` and `valid_image`, not those of `cameras`.
    """
    modalities = select_specs(get_base_modalities()) if modalities is None else modalities
    frame_specs, videos = get_frame_specs(modalities), list_videos(trajectory, modalities)
    video_sources = [video.source for video in videos.values()]
    (root / trajectory.cameras_path).unlink(missing_ok=True)
    for spec in modalities:
        (root / spec.get_directory(trajectory)).mkdir(parents=True, exist_ok=True)
    digests: dict[str, str] = {}
    valid_depth, valid_image = np.full((2, len(cameras)), np.nan)
    visibility = np.zeros((len(cameras), len(tracks or ())), bool)

    def write_frame(indexed_frame: tuple[int, FrameArrays]) -> list[Array]:
        index, frame = indexed_frame
        frame = frame._replace(camera=PinholeCamera(cameras.intrinsics[index], cameras.c2w[index]))
        valid_depth[index] = compute_valid_fraction(frame.depth_mm)
        if tracks is not None:
            visibility[index] = frame.visible
        arrays = {s: s.derive(frame) for s in {*frame_specs, *video_sources} if s.derive}
        if CONFIDENCE in arrays:
            valid_image[index] = compute_image_fraction(arrays[CONFIDENCE])
        for spec in frame_specs:
            path = spec.get_path(trajectory, index)
            if spec.is_captured:  # the caller has already written it
                data = read_bytes(root / path)
            else:
                write_new_file(root / path, data := spec.codec.encode(arrays[spec]))
                schedule_fsync(root / path)
            digests[path] = compute_digest(data)
        return [arrays[spec] for spec in video_sources]

    with fsync_in_background() as schedule_fsync:
        images = map_in_threads(write_frame, zip(range(len(cameras)), frames, strict=True))
        write_videos({root / p: video for p, video in videos.items()}, images, cameras.size, fps)
    digests |= {path: compute_digest((root / path).read_bytes()) for path in videos}
    for spec in get_trajectory_file_specs(modalities):
        assert tracks is not None
        path, data = spec.get_path(trajectory), spec.encode(tracks, visibility)
        write_new_file(root / path, data)
        digests[path] = compute_digest(data)
    fsync_tree(root, digests)
    camera_data = encode_cameras(replace(cameras, valid_depth=valid_depth, valid_image=valid_image))
    finalize_trajectory(root, trajectory, camera_data, digests)


def write_splats(root: Path, scene_path: str, data: bytes) -> None:
    """Write the splats file `data` idempotently. The caller then lists it in the manifest."""
    SceneFile(scene_path, SPLATS).write_with_checksum(root, data)


def list_videos(
    trajectory: Trajectory, modalities: Sequence[TrajectoryModalitySpec]
) -> dict[str, PreviewVideo]:
    """Return the videos of `trajectory` among `modalities`, by path."""
    return {
        spec.get_path(trajectory, index): PreviewVideo(source, X264_OPTIONS | dict(spec.options))
        for spec in get_video_specs(modalities)
        for index, source in enumerate(spec.sources.values())
    }


def write_videos(
    videos: Mapping[Path, PreviewVideo], frames: Iterable[Sequence[Array]], size: Size, fps: float
) -> None:
    """Encode `videos` concurrently. Each item of `frames` has one (H, W, 3) image per video."""
    with ExitStack() as stack:
        for path in videos:
            path.unlink(missing_ok=True)  # do not write through a hard link or symlink
        writers = [
            stack.enter_context(VideoWriter(path, size, fps, video.x264_options))
            for path, video in videos.items()
        ]
        # One thread for each video preserves its frame order.
        executors = [stack.enter_context(ThreadPoolExecutor(1)) for _ in writers]
        pending: deque[Future[None]] = deque()
        for images in frames:
            for executor, writer, image in zip(executors, writers, images, strict=True):
                pending.append(executor.submit(writer.write_frame, image))
            while len(pending) > _MAX_PENDING_VIDEO_FRAMES:
                pending.popleft().result()
        for future in pending:
            future.result()
