"""Move depth discontinuities onto image edges, by reassigning single pixels to nearby surfaces.

Patch matching gives a near surface's depth to the background around it. Each pixel therefore
chooses again among its neighbors' planes. It prefers the plane of the neighbors with its color, and
the one at which the views that see the point show its color.
"""

from functools import partial

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, I64, U8, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.stereo.pixel_cost import (
    PRIOR_COST,
    PixelInputs,
    build_pixel_inputs,
    compute_color_weight,
    compute_pixel_cost,
    get_spiral_offsets,
)
from real4d_hf.generation.stereo.pyramid import DEPTH_TOLERANCE, estimate_planes, invert_depth
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.kernels.jit import compile_inline, compile_kernel

_ROUND_COUNT = 3
_RADIUS, _NEIGHBOR_COUNT, _CANDIDATE_COUNT = 14, 40, 3
_SURFACE_TOLERANCE = 0.04  # Inverse depths with a smaller relative difference are one surface.
_MIN_DISSENT = 0.1  # A pixel keeps its plane if less of its neighbors' weight is off it.
_MIN_RELIABILITY = 0.03  # the weight of a neighbor whose depth no other view confirms
_SMOOTHNESS_WEIGHT, _UNSEEN_MARGIN = 0.3, 0.08


def refine_edges(views: StereoViews, images: U8, planes: F32) -> F32:
    """Return the (V, H, W, 3) `planes` with discontinuities on the edges of the RGB `images`.

    A plane of 0 is missing: it stays so, and is no candidate.
    """
    inverse_depths, indices = np.ascontiguousarray(planes[..., 0]), range(len(views))
    for round_index in range(_ROUND_COUNT):
        arguments = views, images, inverse_depths, invert_depth(inverse_depths), round_index
        inverse_depths = np.stack(list(map_in_threads(partial(_refine_view, *arguments), indices)))
    estimate = partial(estimate_planes, tolerance=_SURFACE_TOLERANCE)
    refined = np.stack(list(map_in_threads(estimate, invert_depth(inverse_depths))))
    is_changed = np.abs(inverse_depths - planes[..., 0]) > DEPTH_TOLERANCE * inverse_depths
    return np.where(is_changed[..., None], refined, planes)


def _refine_view(
    views: StereoViews, images: U8, inverse_depths: F32, depths: F32, round_index: int, view: int
) -> F32:
    """Return the (H, W) inverse depth of `view` after one round."""
    inputs, inverse_depth = (
        build_pixel_inputs(views, images, inverse_depths, view),
        inverse_depths[view],
    )
    planes = estimate_planes(depths[view], _SURFACE_TOLERANCE)
    planes[..., 1:] = cv2.medianBlur(planes, 5)[..., 1:]
    counts = views.count_consistent_views(view, depths[view], depths, 2 * DEPTH_TOLERANCE)
    support = counts.consistent / (counts.consistent + 2.0 * counts.free_space_violations + 1)
    reliability = (_MIN_RELIABILITY + (1 - _MIN_RELIABILITY) * support) * (inverse_depth > 0)
    window = np.ones((2 * _RADIUS + 1,) * 2, np.uint8)
    nearest, farthest = cv2.dilate(inverse_depth, window), cv2.erode(inverse_depth, window)
    mask = (nearest > (1 + 1.5 * _SURFACE_TOLERANCE) * farthest) & (inverse_depth > 0)

    offsets = get_spiral_offsets(_RADIUS, _NEIGHBOR_COUNT, round_index)
    chosen = _choose_planes(inputs, planes, reliability.astype(np.float32), mask, offsets)
    filtered = cv2.medianBlur(chosen, 3)
    return np.where(mask & (filtered > 0), filtered, chosen)


@compile_inline
def _sum_inliers(values: F32, weights: F32, center: float, tolerance: float) -> tuple[float, float]:
    """Return the weight and the weighted mean of the `values` within `tolerance` of `center`."""
    weight_sum, value_sum = np.float32(1e-9), np.float32(0)
    for k in range(len(values)):
        weight = weights[k] * np.float32(abs(values[k] - np.float32(center)) <= tolerance)
        weight_sum, value_sum = weight_sum + weight, value_sum + weight * values[k]
    return float(weight_sum), float(value_sum / weight_sum)


@compile_kernel
def _choose_planes(
    inputs: PixelInputs, planes: F32, reliability: F32, mask: Bool, offsets: I64
) -> F32:
    """Return the (H, W) inverse depth of the best plane for each pixel in `mask`."""
    (height, width), image = mask.shape, inputs.images[inputs.reference]
    result: F32 = inputs.inverse_depths[inputs.reference].copy()
    values, weights = np.zeros(_NEIGHBOR_COUNT, np.float32), np.zeros(_NEIGHBOR_COUNT, np.float32)
    for y, x in zip(*np.nonzero(mask)):  # noqa: B905  # Numba has no `strict`
        for k in range(_NEIGHBOR_COUNT):
            dx, dy, weights[k] = offsets[0, k], offsets[1, k], 0
            v, u = y + dy, x + dx
            if 0 <= v < height and 0 <= u < width:
                values[k] = planes[v, u, 0] - planes[v, u, 1] * dx - planes[v, u, 2] * dy
                weights[k] = reliability[v, u] * compute_color_weight(image, y, x, v, u)
        q, total = result[y, x], weights.sum()
        tolerance = max(_SURFACE_TOLERANCE * q, inputs.noise)
        dissent = total - _sum_inliers(values, weights, q, tolerance)[0]
        if dissent <= _MIN_DISSENT * total:
            continue
        scale = _SMOOTHNESS_WEIGHT / (total + 1)
        own_cost = compute_pixel_cost(inputs, y, x, q, tolerance, PRIOR_COST)
        # No depth matches on a specular surface, which must not favor one that no view sees.
        best, prior = scale * dissent + own_cost, max(PRIOR_COST, own_cost + _UNSEEN_MARGIN)
        cumulative = 0.5  # Candidates are a stratified sample of the dissenting neighbors.
        for k in range(_NEIGHBOR_COUNT):
            if abs(values[k] - q) > tolerance:
                cumulative += _CANDIDATE_COUNT * weights[k] / dissent
            if cumulative >= 1:
                cumulative %= 1
                spread = max(_SURFACE_TOLERANCE * values[k], inputs.noise)
                support, candidate = _sum_inliers(values, weights, values[k], spread)
                cost = scale * (total - support)
                if candidate > 0 and cost < best:
                    cost += compute_pixel_cost(inputs, y, x, candidate, spread, prior)
                    if cost < best:
                        best, result[y, x] = cost, candidate
    return result
