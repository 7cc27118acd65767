"""Reconstruct the static background: each view's temporal median and its stereo depth."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, U8, Array, Bool, Size
from real4d_hf.core.console import ProgressCallback, show_progress
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.stage_checkpoint import NO_CHECKPOINT, StageCheckpoint
from real4d_hf.generation.stereo.edge_refinement import refine_edges
from real4d_hf.generation.stereo.image_motion import close_holes, compute_change_mask
from real4d_hf.generation.stereo.plane_fill import fill_planes, merge_levels
from real4d_hf.generation.stereo.pyramid import (
    StereoResult,
    compute_consistency_mask,
    compute_plane_depths,
    match_pyramid,
)
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.kernels.jit import compile_kernel

_MEDIAN_FRAME_COUNT = 21
_CHUNK_SIZE = 1024
_OCCLUDED_FRAME_FRACTION = 0.2
_MAX_OCCLUDED_PIXEL_FRACTION = 0.6
"""Above this fraction, frequently occluded pixels keep their matches: too few others remain."""
_MIN_CONFIRMED_FRACTION = 0.01
_DENOISING_PASSES, _DENOISING_RANGE, _DENOISING_PIXELS = 3, 1.5, 4
"""These are the passes of a bilateral filter, and its sigmas in matching noise and in pixels."""
_MEDIAN_TIME_FRACTION, _MATCHING_TIME_FRACTION = 0.05, 0.65  # of this stage


class InconsistentViewsError(Real4DError):
    """The images are inconsistent with the calibration."""


@dataclass(frozen=True)
class StaticBackground:
    views: StereoViews
    images: U8  # (V, H, W, 3) each camera's temporal median
    frequently_occluded: Bool  # (V, H, W) the median may show a dynamic object
    planes: F32  # (V, H, W, 3)
    confidence: F32  # (V, H, W) 1 where matched, less where filled, and 0 where views disagree

    @property
    def depth(self) -> F32:
        return compute_plane_depths(self.planes)


def reconstruct_background(
    cameras: Sequence[CachedView], views: StereoViews, checkpoint: StageCheckpoint = NO_CHECKPOINT
) -> StaticBackground:
    """Return the background of `cameras`, matched at the resolution of `views`."""
    shape = len(views), *views.size
    specs = (np.uint8, (*shape, 3)), (bool, shape), (np.float32, (*shape, 3)), (np.float32, shape)
    with show_progress("Matching the background", 1) as report:
        arrays = checkpoint.load_or_compute(
            "background", lambda: _match_background(cameras, views, checkpoint, report), *specs
        )
    return StaticBackground(views, *arrays)


def _match_background(
    cameras: Sequence[CachedView],
    views: StereoViews,
    checkpoint: StageCheckpoint,
    report_progress: ProgressCallback,
) -> tuple[U8, Bool, F32, F32]:
    """Return the array fields of a `StaticBackground`."""
    shape = len(views), *views.size
    specs = (np.uint8, (*shape, 3)), (bool, shape), (bool, shape)
    medians, frequently_occluded, transparent = checkpoint.load_or_compute(
        "medians", lambda: compute_temporal_medians(cameras, views.size), *specs
    )
    images = medians.astype(np.float32)
    report_progress(_MEDIAN_TIME_FRACTION)

    def report_level(fraction: float) -> None:
        report_progress(fraction * _MATCHING_TIME_FRACTION)

    levels = match_pyramid(views, images, transparent, report_level, checkpoint)
    stereo = merge_levels(levels, images)
    reliable = stereo.confirmed
    _check_confirmed_fraction(reliable, transparent)
    if frequently_occluded.mean() < _MAX_OCCLUDED_PIXEL_FRACTION:
        reliable = reliable & ~frequently_occluded
    planes, plausible = fill_planes(StereoResult(views, stereo.planes, reliable), images)
    _denoise_planes(views, planes)
    planes[transparent] = 0
    refined = refine_edges(views, medians, planes)
    is_changed, planes = refined[..., 0] != planes[..., 0], refined
    reliable, plausible = reliable & ~is_changed, plausible | is_changed
    consistent = compute_consistency_mask(views, compute_plane_depths(planes))
    confidence = np.where(reliable, 1, np.float32(0.5) * plausible) * consistent
    checkpoint.discard_pending()
    return medians, frequently_occluded, planes, confidence


def _denoise_planes(views: StereoViews, planes: F32) -> None:
    """Smooth the inverse depth of (V, H, W, 3) `planes` in place, within the noise of matching.

    The nearest of several noisy surfels hides the others, which would bias far surfaces.
    """
    for view_planes in planes:
        disparity = view_planes[..., 0] / np.float32(views.inverse_depth_noise)
        for _ in range(_DENOISING_PASSES):
            disparity = cv2.bilateralFilter(disparity, 9, _DENOISING_RANGE, _DENOISING_PIXELS)
        view_planes[..., 0] = disparity * np.float32(views.inverse_depth_noise)


def compute_temporal_medians(cameras: Sequence[CachedView], size: Size) -> list[Array]:
    """Return the (V, H, W, 3) median images of `cameras`, and two (V, H, W) masks: the frequently
    occluded pixels, and those that are transparent in most frames."""
    medians = map_in_threads(lambda camera: _compute_median(camera, size), cameras)
    return list(map(np.stack, zip(*medians, strict=True)))


def _compute_median(camera: CachedView, size: Size) -> tuple[U8, Bool, Bool]:
    times = np.linspace(0, camera.frame_count - 1, _MEDIAN_FRAME_COUNT)
    indices = np.unique(times.round()).astype(int)
    frames = np.stack([camera.read_frame(index, size) for index in indices])
    transparent = np.stack([camera.read_transparency_mask(index, size) for index in indices])
    # Transparent pixels are set to black, so they sort first, and the median's rank skips them.
    frames[transparent] = 0
    missing_count = transparent.sum(0)
    ranks = np.minimum(missing_count + (len(frames) - missing_count) // 2, len(frames) - 1)
    median = _select_ranks(frames.reshape(len(frames), -1), ranks.astype(np.uint8).repeat(3))
    median = median.reshape(*size, 3)
    changes = np.stack([compute_change_mask(frame, median) for frame in frames]) & ~transparent
    frequently_occluded = close_holes(changes.mean(0) > _OCCLUDED_FRAME_FRACTION)
    return median, frequently_occluded, missing_count > len(frames) / 2


@compile_kernel
def _select_ranks(values: U8, ranks: U8) -> U8:
    """Return the order statistic `ranks[i]` of each column i of `values`, by radix selection."""
    result, smaller_counts = np.zeros(len(ranks), np.uint8), np.empty(_CHUNK_SIZE, np.uint8)
    for start in range(0, len(ranks), _CHUNK_SIZE):
        stop = start + _CHUNK_SIZE
        chunk, chunk_ranks = result[start:stop], ranks[start:stop]
        for bit in (128, 64, 32, 16, 8, 4, 2, 1):
            smaller_counts[:] = 0
            for t in range(len(values)):
                row = values[t, start:stop]
                for i in range(len(chunk)):
                    smaller_counts[i] += row[i] < np.uint8(chunk[i] | bit)
            for i in range(len(chunk)):
                chunk[i] |= bit * (smaller_counts[i] <= chunk_ranks[i])
    return result


def _check_confirmed_fraction(confirmed: Bool, transparent: Bool) -> None:
    if confirmed.sum() > _MIN_CONFIRMED_FRACTION * np.count_nonzero(~transparent):
        return
    remedy = "Check that each pose belongs to its video or images, and that the views overlap."
    if transparent.mean() > 0.5:
        remedy = "Most pixels are transparent: use images that include their background."
    percent = 100 * _MIN_CONFIRMED_FRACTION
    cause = f"stereo found consistent depth for under {percent:g} % of the pixels"
    raise InconsistentViewsError("calibration", cause, remedy)
