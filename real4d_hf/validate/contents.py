"""Decodes and hashes the files of a trajectory."""

import io
from collections.abc import Container
from functools import lru_cache

import av
import numpy as np

from real4d_hf.core.errors import Real4DError
from real4d_hf.core.files import MAX_JSON_BYTES, RESTORE_REMEDY, read_bytes, reject_lfs_pointer
from real4d_hf.format.checksums import compute_digest, decode_checksums
from real4d_hf.format.codecs.limits import MAX_PIXELS, check_image_size
from real4d_hf.format.codecs.mp4 import get_video_size
from real4d_hf.format.layout import CHECKSUM_DIRECTORY, Trajectory
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.format.modalities import CONFIDENCE, DEPTHS
from real4d_hf.format.modality_spec import (
    FrameModalitySpec,
    TrajectoryFileSpec,
    TrajectoryModalitySpec,
)
from real4d_hf.storage import Storage
from real4d_hf.storage.integrity import format_mismatch_remedy
from real4d_hf.validate.confidence import ConfidenceStatistics
from real4d_hf.validate.depth import DepthStatistics
from real4d_hf.validate.report import ValidationReport, format_index_remedy

_FPS_TOLERANCE = 0.002
_DECODER_OPTIONS = {
    "err_detect": "explode",
    "max_pixels": str(MAX_PIXELS),
    "skip_loop_filter": "all",
}
_decode_checksums = lru_cache(maxsize=1)(decode_checksums)  # a trajectory's tasks are consecutive


def check_camera_file(
    storage: Storage, trajectory: Trajectory, scene: SceneInfo, report: ValidationReport
) -> DepthStatistics:
    """Verify the camera file of `trajectory`, and return the valid fractions that it declares."""
    verifier, path = _ChecksumVerifier(storage, trajectory, scene, report), trajectory.cameras_path
    if verifier.digests is not None:
        with report.catch_errors("checksums"):
            verifier.verify_file(path, read_bytes(storage.root / path, MAX_JSON_BYTES))
    with report.catch_errors("cameras"):
        if len(track := storage.read_cameras(trajectory)) == scene.frames:
            confidence = ConfidenceStatistics(declared={trajectory: track.valid_image})
            return DepthStatistics(declared={trajectory: track.valid_depth}, confidence=confidence)
    return DepthStatistics()


def check_files(
    storage: Storage,
    trajectory: Trajectory,
    scene: SceneInfo,
    spec: TrajectoryModalitySpec,
    files: slice,
    sampled: Container[tuple[Trajectory, int]],
    report: ValidationReport,
) -> DepthStatistics:
    """Verify and decode the slice `files` of the nonempty files of the modality `spec`. Flying
    pixels are counted only in the `sampled` frames."""
    verifier = _ChecksumVerifier(storage, trajectory, scene, report)
    statistics, sizes = DepthStatistics(), {}
    with report.catch_errors("files"):
        sizes = storage.read_file_sizes(trajectory, spec)
    names = spec.list_file_names(trajectory, scene.frames)
    for index in [index for index, name in enumerate(names) if sizes.get(name)][files]:
        with report.catch_errors("damaged files"):
            path = spec.get_path(trajectory, index)
            reject_lfs_pointer(data := storage.read_file(trajectory, spec, index), path)
            verifier.verify_file(path, data)
            if isinstance(spec, TrajectoryFileSpec):
                spec.check(data, path, scene.frames)
            elif isinstance(spec, FrameModalitySpec):
                file = spec.check_file(data, path, (scene.height, scene.width))
                if spec is DEPTHS:  # the statistics need the full resolution
                    array = spec.decode_file(file)
                    statistics.add_frame(trajectory, index, array, (trajectory, index) in sampled)
                    if CONFIDENCE.name in scene.modalities:
                        statistics.confidence.add_depth((trajectory, index), array)
                elif spec is CONFIDENCE:
                    array = spec.decode_file(file)
                    statistics.confidence.add_confidence((trajectory, index), array)
                else:
                    array = spec.codec.decode_fast(data, path)
                if cause := spec.describe_blank(array):
                    report.add_error("blank frames", path, cause, RESTORE_REMEDY)
            else:
                _check_video(data, path, scene)
    return statistics


class _ChecksumVerifier:
    """A verifier of one trajectory's files. It only reports an unreadable checksum file."""

    def __init__(
        self, storage: Storage, trajectory: Trajectory, scene: SceneInfo, report: ValidationReport
    ) -> None:
        self._storage, self._path, self._report = storage, trajectory.checksums_path, report
        self.digests: dict[str, str] | None = None
        file = storage.root / self._path
        if scene.inferred and not file.exists():
            directory = f"{trajectory.scene_path}/{CHECKSUM_DIRECTORY}"
            remedy = format_index_remedy(storage.root, "--checksums")
            report.add_warning("checksums", directory, "some or all are absent", remedy)
            return
        with report.catch_errors("checksums"):
            data = read_bytes(file, MAX_JSON_BYTES)
            self.digests = _decode_checksums(trajectory.scene_path, data, str(file))

    def verify_file(self, path: str, data: bytes) -> None:
        if self.digests is None:
            return
        if path not in self.digests:
            cause = "does not list every file"
            self._report.add_error("checksums", self._path, cause, RESTORE_REMEDY)
        elif self.digests[path] != compute_digest(data):
            remedy = format_mismatch_remedy(self._storage)
            self._report.add_error("checksums", path, "does not match its checksum", remedy)


def _check_video(data: bytes, path: str, scene: SceneInfo) -> None:
    try:
        frame_count, fps = _decode_video(data, path, scene)
    except (av.FFmpegError, UnicodeDecodeError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Real4DError(path, f"a truncated or damaged MP4 ({reason})", RESTORE_REMEDY) from error
    if frame_count != scene.frames:
        raise Real4DError(path, f"has {frame_count} frames, not {scene.frames}", RESTORE_REMEDY)
    # An inferred frame rate comes from camera timestamps, which may be off by one frame.
    tolerance = _FPS_TOLERANCE + (1 / frame_count if scene.inferred else 0)
    if frame_count > 1 and not np.isclose(fps, scene.fps, rtol=tolerance):
        cause = f"plays at {fps:g} fps, but the scene is at {scene.fps:g}"
        raise Real4DError(path, cause, RESTORE_REMEDY)


def _decode_video(data: bytes, path: str, scene: SceneInfo) -> tuple[int, float]:
    """Decode every frame of the MP4 `data`, and return the frame count and the frame rate."""
    size, frame_count = (scene.height, scene.width), 0
    # The explicit format prevents FFmpeg from opening other files through a renamed playlist.
    with av.open(io.BytesIO(data), "r", "mp4", options=dict(_DECODER_OPTIONS)) as container:
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise Real4DError(path, "holds no video that can be decoded", RESTORE_REMEDY)
        stream = container.streams.video[0]
        context = stream.codec_context
        context.options, context.thread_count = dict(_DECODER_OPTIONS), 1
        if (context.height, context.width) != get_video_size(size):
            check_image_size((context.height, context.width), size, path)
        for frame_count, frame in enumerate(container.decode(stream), 1):
            if frame.is_corrupt:
                raise Real4DError(path, f"frame {frame_count} is damaged", RESTORE_REMEDY)
            if frame_count > scene.frames:
                cause = f"has more than the scene's {scene.frames} frames"
                raise Real4DError(path, cause, RESTORE_REMEDY)
        return frame_count, float(stream.average_rate or 0)
