"""Estimates of the disk space that a `ScenePlan` requires."""

import math
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from real4d_hf.core.errors import Real4DError
from real4d_hf.core.writing import get_free_bytes
from real4d_hf.format.modalities import needs_motion
from real4d_hf.generation.capture import frame_cache
from real4d_hf.generation.pipeline.plan import ScenePlan

_BYTES_PER_PIXEL = 1.3
"""This covers a frame's four files and its part of the two videos. Large frames take less."""
_BYTES_PER_FRAME = 4 * 4096
"""Each file occupies at least one file system block."""
_MOTION_SIZE_FACTOR = 1.3
_PHOTO_BYTES_PER_PIXEL = 0.5


def format_plan_summary(plan: ScenePlan) -> str:
    entry, count, source = plan.entry, len(plan.render_tasks), ""
    if plan.request:
        cameras, frames = plan.request.inputs.capture.cameras, plan.request.inputs.frames
        source = f"{len(cameras)} cameras, source frames {frames.start}:{frames.stop}, "
    return (
        f"{plan.scene_path}: {source}{entry.width}x{entry.height}. "
        f"To write: {count:,} trajectories, {count * entry.frames:,} frames, "
        f"about {decimal(_estimate_output_bytes(plan))}."
    )


def check_disk_space(plans: Sequence[ScenePlan], root: Path, is_concurrent: bool) -> None:
    """Raise unless `plans` fit at `root`. A scene keeps its space until it has been replaced."""
    scratch_bytes = (sum if is_concurrent else max)(map(_estimate_scratch_bytes, plans))
    required = sum(map(_estimate_output_bytes, plans)) + scratch_bytes
    if required > (free := get_free_bytes(root)):
        cause = f"needs about {decimal(required)} with temporary files, but {decimal(free)} is free"
        remedy = "Free space, or request fewer trajectories."
        if plans[0].request:
            remedy = "Free space, or use fewer --trajectories or --frames, or a larger --downscale."
        raise Real4DError(root.absolute(), cause, remedy)


def _estimate_output_bytes(plan: ScenePlan) -> int:
    """Return the growth of the output, to which an overwritten staged trajectory adds nothing."""
    entry, pixel_count = plan.entry, plan.entry.height * plan.entry.width
    frame_bytes = pixel_count * _BYTES_PER_PIXEL + _BYTES_PER_FRAME
    frame_bytes *= _MOTION_SIZE_FACTOR if needs_motion(entry.modalities) else 1
    photo_bytes = len(plan.photo_trajectories) * pixel_count * _PHOTO_BYTES_PER_PIXEL
    trajectory_count = len(set(entry.trajectories) - plan.output.finished)
    return int(entry.frames * (trajectory_count * frame_bytes + photo_bytes))


def _estimate_scratch_bytes(plan: ScenePlan) -> int:
    """Return the size of the captured frames that remain to be decoded into the cache."""
    if not (plan.request and plan.has_work) or (plan.model and plan.model.has_splats):
        return 0
    inputs = plan.request.inputs
    pixel_count = math.prod(inputs.size) * len(inputs.frames) * len(inputs.capture.cameras)
    return max(int(frame_cache.BYTES_PER_PIXEL * pixel_count) - plan.output.decoded_frame_bytes, 0)
