"""Run PatchMatch from coarse to fine, with photometric and geometric consistency filters."""

import math
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, U8, Bool, Size
from real4d_hf.core.console import ProgressCallback
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.stage_checkpoint import NO_CHECKPOINT, StageCheckpoint
from real4d_hf.generation.stereo.image_motion import dilate_mask
from real4d_hf.generation.stereo.matching_cost import (
    INTENSITY_NOISE,
    PATCH_RADIUS,
    StereoInputs,
    pack_image,
)
from real4d_hf.generation.stereo.patchmatch import (
    MAX_SOURCE_VIEWS,
    PatchMatchOptions,
    optimize_planes,
)
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.kernels.jit import compile_kernel

DEPTH_TOLERANCE = 0.01  # Depths with a smaller relative difference are consistent.
_RGB_TO_GRAY = np.array([[0.3, 0.5, 0.2]])
_MAX_CONFIRMED_COST = 0.35
_MIN_MATCH_DENSITY = 0.3
_MIN_STEP = 0.05  # A larger relative step in depth is a discontinuity.
_COARSEST_PIXELS = 36_000
_SWEEP_COUNTS = (6, 3, 2, 1)  # From the coarsest level. A finer level only refines the last.
_EXPLORATION_LEVELS = 2
_MIN_DEPTH, _MAX_DEPTH = 0.5, 1000  # In median baselines.


@dataclass(frozen=True)
class StereoResult:
    views: StereoViews
    planes: F32  # (V, H, W, 3) inverse depth and its gradients, also where unconfirmed
    confirmed: Bool  # (V, H, W)

    @property
    def depth(self) -> F32:
        """Return the (V, H, W) depth, which is 0 where it is unconfirmed."""
        return compute_plane_depths(self.planes) * self.confirmed


def invert_depth(depth: F32) -> F32:
    """Return the reciprocal of `depth`, or 0 where it is not positive."""
    return np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)


def compute_plane_depths(planes: F32) -> F32:
    return invert_depth(planes[..., 0])


def estimate_planes(depth: F32, tolerance: float) -> F32:
    """Return the (H, W, 3) inverse of `depth` and its gradients, which are averaged over 5x5.

    Relative steps over `tolerance` are discontinuities, and are excluded from the average.
    """
    inverse_depth = invert_depth(depth)
    planes = [inverse_depth]
    for axis in (1, 0):
        step = np.diff(inverse_depth, axis=axis, append=np.float32(0))
        is_smooth = (np.abs(step) < tolerance * inverse_depth).astype(np.float32)
        planes.append(cv2.blur(step * is_smooth, (5, 5)) / (cv2.blur(is_smooth, (5, 5)) + 1e-6))
    return np.asarray(cv2.merge(planes), np.float32)


def resize_image(image: F32, size: Size, interpolation: int = cv2.INTER_AREA) -> F32:
    return np.asarray(cv2.resize(image, size[::-1], interpolation=interpolation), np.float32)


def build_stereo_inputs(
    views: StereoViews,
    images: F32 | U8,
    masks: Bool | None = None,
    source_count: int = MAX_SOURCE_VIEWS,
) -> list[StereoInputs]:
    """Return each view's inputs. The (V, h, w, 3) RGB `images` are resized to `views`."""
    packed = np.empty((len(views), *views.size), np.int32)
    masks = np.ones(packed.shape, bool) if masks is None else masks

    def build_view_inputs(view: int) -> StereoInputs:
        gray = np.asarray(cv2.transform(images[view].astype(np.float32), _RGB_TO_GRAY), np.float32)
        pack_image(resize_image(gray, views.size), packed[view])
        sources = views.select_source_views(view, source_count)
        warps, focal = views.warps[view, sources], float(views.intrinsics[view, 0, 0])
        return StereoInputs(packed, masks, *views.size, view, len(sources), sources, warps, focal)

    return list(map_in_threads(build_view_inputs, range(len(views))))


def run_patchmatch(
    views: StereoViews, inputs: list[StereoInputs], planes: F32, options: PatchMatchOptions
) -> list[tuple[F32, F32]]:
    """Optimize the (V, H, W, 3) `planes` in place, where 0 means no initial estimate.

    Return each view's (H, W) matching cost and patch variance.
    """
    if views.gpu:
        from real4d_hf.generation.stereo import patchmatch_triton

        costs, variances = patchmatch_triton.optimize_planes(inputs, planes, options, views.gpu)
        return list(zip(costs, variances, strict=True))
    indices = range(len(inputs))
    return list(map_in_threads(lambda i: optimize_planes(inputs[i], planes[i], options), indices))


def confirm_planes(
    views: StereoViews,
    planes: F32,
    statistics: list[tuple[F32, F32]],
    tolerance: float = DEPTH_TOLERANCE,
) -> StereoResult:
    """Apply both consistency filters to `planes`, given the `statistics` from `run_patchmatch`."""

    def filter_depth(view: int) -> F32:
        cost, variance = statistics[view]
        is_reliable = (cost < _MAX_CONFIRMED_COST) & (variance > (1.5 * INTENSITY_NOISE) ** 2)
        return np.asarray(compute_plane_depths(planes[view]) * is_reliable)

    depths = np.stack(list(map_in_threads(filter_depth, range(len(views)))))
    return StereoResult(views, planes, compute_consistency_mask(views, depths, tolerance))


def compute_consistency_mask(
    views: StereoViews, depths: F32, tolerance: float = DEPTH_TOLERANCE
) -> Bool:
    """Return where enough views agree with the (V, H, W) `depths`, and at most half as many
    observe free space there."""
    min_views = 2 if len(views) > 4 else 1

    def compute_view_mask(view: int) -> Bool:
        counts = views.count_consistent_views(view, depths[view], depths, tolerance)
        consistent, violations, in_view = counts
        # In a wide-baseline rig, much of the background is in only one other image.
        return (consistent >= in_view.clip(1, min_views)) & (consistent // 2 + 1 > violations)

    return np.stack(list(map_in_threads(compute_view_mask, range(len(views)))))


def remove_speckles(masks: Bool) -> Bool:
    """Return the (V, H, W) `masks` without isolated pixels, which are mostly false matches."""
    density = np.stack([cv2.blur(mask.astype(np.float32), (5, 5)) for mask in masks])
    return np.asarray(masks & (density > _MIN_MATCH_DENSITY))


def find_discontinuities(views: StereoViews, inverse_depth: F32) -> Bool:
    """Return the pixels of (H, W) `inverse_depth` whose patches hold a step."""
    steps = np.abs(cv2.Laplacian(np.ascontiguousarray(inverse_depth), cv2.CV_32F))
    is_step = steps > np.maximum(_MIN_STEP * inverse_depth, 2 * views.inverse_depth_noise)
    return dilate_mask(is_step, math.ceil(PATCH_RADIUS))


def resize_planes(planes: F32, size: Size) -> F32:
    """Return the (V, h, w, 3) `planes` on a pixel grid of `size`, with the same 3D geometry."""
    result = np.empty((len(planes), *size, 3), np.float32)
    list(map_in_threads(lambda i: _resample_planes(planes[i], result[i]), range(len(planes))))
    return result


@compile_kernel
def _resample_planes(planes: F32, result: F32) -> None:
    scale_y, scale_x = planes.shape[0] / result.shape[0], planes.shape[1] / result.shape[1]
    for y in range(result.shape[0]):
        for x in range(result.shape[1]):
            u, v = (x + 0.5) * scale_x, (y + 0.5) * scale_y
            i, j = int(v), int(u)
            q, a, b = planes[i, j, 0], planes[i, j, 1], planes[i, j, 2]
            result[y, x, 0] = q + a * (u - j - 0.5) + b * (v - i - 0.5)
            result[y, x, 1], result[y, x, 2] = a * scale_x, b * scale_y


def match_pyramid(
    views: StereoViews,
    images: F32 | U8,
    transparent: Bool | None = None,
    report_progress: ProgressCallback = lambda _: None,
    checkpoint: StageCheckpoint = NO_CHECKPOINT,
) -> list[StereoResult]:
    """Match `images` at each pyramid level, coarsest first. Coarse levels resolve weak texture.

    The (V, H, W) `transparent` pixels are excluded. `report_progress` receives each level's
    fraction of the work.
    """
    levels = _list_levels(views)
    sweeps = [_SWEEP_COUNTS[min(index, len(_SWEEP_COUNTS) - 1)] for index in range(len(levels))]
    work = [count * math.prod(level.size) for count, level in zip(sweeps, levels, strict=True)]
    bounds = _get_depth_range(views)

    def match_level(coarser_planes: F32, index: int) -> tuple[F32, Bool]:
        level = levels[index]
        inputs = build_stereo_inputs(level, images, _compute_opaque_masks(transparent, level.size))
        options = PatchMatchOptions(*bounds, sweeps[index], explore=index < _EXPLORATION_LEVELS)
        planes = resize_planes(coarser_planes, level.size)
        statistics = run_patchmatch(level, inputs, planes, options)
        return planes, confirm_planes(level, planes, statistics).confirmed

    planes = np.zeros((len(views), *levels[0].size, 3), np.float32)
    results: list[StereoResult] = []
    for index, level in enumerate(levels):
        shape, compute = (len(level), *level.size), partial(match_level, planes, index)
        specs = (np.float32, (*shape, 3)), (bool, shape)
        planes, confirmed = checkpoint.load_or_compute(f"level{index}", compute, *specs)
        results.append(StereoResult(level, planes, confirmed))
        report_progress(work[index] / sum(work))
    return results


def _list_levels(views: StereoViews) -> list[StereoViews]:
    """Return the pyramid of `views`, coarsest first."""
    levels = [views]
    while math.prod(levels[0].size) > _COARSEST_PIXELS:
        levels.insert(0, views.with_max_pixels(math.prod(levels[0].size) / 4))
    return levels


def _get_depth_range(views: StereoViews) -> tuple[float, float]:
    return _MIN_DEPTH * views.median_baseline, _MAX_DEPTH * views.median_baseline


def _compute_opaque_masks(transparent: Bool | None, size: Size) -> Bool | None:
    if transparent is None or not transparent.any():
        return None
    return np.stack([resize_image(mask.astype(np.float32), size) == 0 for mask in transparent])
