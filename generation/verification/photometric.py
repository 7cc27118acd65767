"""Test each pixel of a depth map for photometric consistency, at its depth and at two probe depths.

A pixel is confirmed if the images match at its depth and not at the probes. It is contradicted if
they do not match at its depth.
"""

import math

import numpy as np

from real4d_hf.core.arrays import F32, I32, U8, Bool
from real4d_hf.generation.stereo.matching_cost import (
    SCRATCH_SIZE,
    Plane,
    ReferencePatches,
    StereoInputs,
    compute_source_cost,
    extract_patches,
    find_nearest_pixel,
    reproject_pixels,
)
from real4d_hf.generation.stereo.patchmatch import MAX_COST, gather_plane
from real4d_hf.kernels import simd
from real4d_hf.kernels.jit import compile_inline, compile_kernel
from real4d_hf.kernels.simd import WIDTH, Lanes, any_lane, gather_lanes, load_item, scatter_lanes

LABEL_COUNT = 4
UNKNOWN, CONFIRMED, CONTRADICTED, UNSEEN = range(LABEL_COUNT)
"""A pixel is UNSEEN if no other view sees its point with enough parallax."""

SURFACE_TOLERANCE = 0.04  # Depths with a smaller relative difference are on one surface.
_SUFFICIENT_PARALLAX = math.radians(2)
_MIN_RELATIVE_PARALLAX, _MIN_PROBE_PIXELS = 0.45, 0.05
"""A view with less parallax counts if it has this fraction of the best view's, and if a probe moves
the point by this many pixels. The sharpness of its match then shows whether that is enough."""
_MAX_VIEWS = 5  # A pixel is compared with up to this many of the nearest views that see its point.
_MIN_CONFIRMATIONS = 2
_MAX_CONFIRMED_COST = 0.2
PROBE_FRACTION, _MIN_COST_RATIO, _MIN_COST_MARGIN = 0.12, 2, 0.03
"""Changing the inverse depth by this fraction must raise the cost by this ratio plus margin."""
_SINGLE_VIEW_COST, _SINGLE_VIEW_MARGIN = 0.15, 0.4  # These apply if only one view sees the point.
_MAX_CENTROID_PIXELS = 2  # An off-center edge constrains its own depth, not the center's.
_MIN_CONTRADICTED_COST = 0.7
_MIN_CONTRAST = 1  # A patch with a lower standard deviation is never contradicted.
STATISTIC_COUNT = 5
"""A pixel's statistics are its number of source views; its mean cost at its depth, at the nearer
probe and at the farther probe; and the offset of its patch's contrast centroid, in pixels."""


@compile_inline
def _measure_probe_shift(
    inputs: StereoInputs, depths: F32, source: int, patches: ReferencePatches, inverse_depth: Lanes
) -> Lanes:
    """Return the pixels by which a probe moves each point in `source`, or 0 if it is hidden."""
    u, v, z = reproject_pixels(inputs, source, patches, inverse_depth)
    inside, index = find_nearest_pixel(inputs, u, v, z)
    offset = load_item(inputs.source_views, source) * inputs.height * inputs.width
    source_depth = gather_lanes(depths, offset, index)
    probe = reproject_pixels(inputs, source, patches, inverse_depth * (1 + PROBE_FRACTION))
    du, dv = probe[0] - u, probe[1] - v
    is_visible = inside & (source_depth * inverse_depth > z * (1 - SURFACE_TOLERANCE))
    return simd.where(is_visible, simd.sqrt(du * du + dv * dv), 0.0)


@compile_inline
def _find_min_shift(
    inputs: StereoInputs, depths: F32, patches: ReferencePatches, inverse_depth: Lanes
) -> Lanes:
    """Return the probe shift, in pixels, that a source view needs for each point."""
    shift = simd.zeros_like(inverse_depth) + _MIN_PROBE_PIXELS
    sufficient = _SUFFICIENT_PARALLAX * PROBE_FRACTION * inputs.focal
    for source in range(inputs.source_count):
        if any_lane(patches.valid & (shift < sufficient)):
            source_shift = _measure_probe_shift(inputs, depths, source, patches, inverse_depth)
            shift = simd.maximum(shift, _MIN_RELATIVE_PARALLAX * source_shift)
    return simd.minimum(shift, sufficient)


@compile_inline
def _compute_probe_costs(
    inputs: StereoInputs, source: int, patches: ReferencePatches, plane: Plane, active: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Return the costs in `source` of `plane`, and of a nearer and a farther one."""
    zero = simd.zeros_like(patches.x)
    cost, nearer, farther = zero, zero, zero
    for probe in range(3):
        scale = 1 + PROBE_FRACTION * probe * (2.5 - 1.5 * probe)  # 0, +1 and -1 times the fraction
        scaled = plane[0] * scale, plane[1] * scale, plane[2] * scale
        cost, nearer = nearer, farther
        farther = compute_source_cost(inputs, source, patches, scaled, active)
    return cost, nearer, farther


@compile_inline
def classify_batch(
    inputs: StereoInputs,
    depths: F32,
    planes: F32,
    patches: ReferencePatches,
    labels: U8,
    statistics: F32,
) -> None:
    """Write the view's flat `labels` and `statistics` of `patches`, on the CPU or on a GPU."""
    plane, moment = gather_plane(planes, patches.pixel), patches.contrast_moment
    offset = simd.sqrt(moment[0] * moment[0] + moment[1] * moment[1]) / (patches.variance + 1e-6)
    is_centered = offset < _MAX_CENTROID_PIXELS
    zero, min_shift = simd.zeros_like(offset), _find_min_shift(inputs, depths, patches, plane[0])
    view_count, confirmations, contradictions, strong_matches = zero, zero, zero, zero
    cost_sum, nearer_sum, farther_sum = zero, zero, zero
    for source in range(inputs.source_count):
        active = patches.valid & (view_count < _MAX_VIEWS)
        if any_lane(active):
            shift = _measure_probe_shift(inputs, depths, source, patches, plane[0])
            seen = active & (shift > min_shift)
            if any_lane(seen):
                cost, nearer, farther = _compute_probe_costs(inputs, source, patches, plane, seen)
                probe_cost = simd.minimum(nearer, farther)
                matched = seen & is_centered & (cost < _MAX_CONFIRMED_COST)
                matched = matched & (probe_cost > _MIN_COST_RATIO * cost + _MIN_COST_MARGIN)
                is_strong = matched & (cost < _SINGLE_VIEW_COST)
                is_strong = is_strong & (probe_cost > cost + _SINGLE_VIEW_MARGIN)
                view_count += simd.where(seen, 1.0, 0.0)
                confirmations += simd.where(matched, 1.0, 0.0)
                contradictions += simd.where(seen & (cost > _MIN_CONTRADICTED_COST), 1.0, 0.0)
                strong_matches += simd.where(is_strong, 1.0, 0.0)
                cost_sum += simd.where(seen, simd.minimum(cost, MAX_COST), 0.0)
                nearer_sum += simd.where(seen, simd.minimum(nearer, MAX_COST), 0.0)
                farther_sum += simd.where(seen, simd.minimum(farther, MAX_COST), 0.0)
    required = simd.minimum(zero + _MIN_CONFIRMATIONS, inputs.source_count)
    is_confirmed = (confirmations >= required) | ((strong_matches > 0) & (view_count == 1))
    is_textured = patches.variance > _MIN_CONTRAST * _MIN_CONTRAST
    label = simd.where(is_textured & (2 * contradictions > view_count), CONTRADICTED, UNKNOWN)
    label = simd.where(view_count > 0, simd.where(is_confirmed, CONFIRMED, label), UNSEEN)
    scatter_lanes(labels, 0, patches.pixel, label, patches.valid)
    scale, plane_size = 1.0 / simd.maximum(view_count, 1.0), inputs.height * inputs.width
    scatter_lanes(statistics, 0, patches.pixel, view_count, patches.valid)
    scatter_lanes(statistics, plane_size, patches.pixel, cost_sum * scale, patches.valid)
    scatter_lanes(statistics, 2 * plane_size, patches.pixel, nearer_sum * scale, patches.valid)
    scatter_lanes(statistics, 3 * plane_size, patches.pixel, farther_sum * scale, patches.valid)
    scatter_lanes(statistics, 4 * plane_size, patches.pixel, offset, patches.valid)


def classify_pixels(inputs: StereoInputs, depths: F32, planes: F32, mask: Bool) -> tuple[U8, F32]:
    """Return the (H, W) labels and (`STATISTIC_COUNT`, H, W) statistics of one view's `planes`
    within `mask`, given all (V, H, W) `depths`."""
    labels, pixels = np.full(mask.shape, UNKNOWN, np.uint8), np.flatnonzero(mask).astype(np.int32)
    statistics = np.zeros((STATISTIC_COUNT, *mask.shape), np.float32)
    _fill_labels(inputs, depths, planes.ravel(), pixels, labels.ravel(), statistics.ravel())
    return labels, statistics


@compile_kernel
def _fill_labels(
    inputs: StereoInputs, depths: F32, planes: F32, pixels: I32, labels: U8, statistics: F32
) -> None:
    scratch = simd.allocate_scratch(SCRATCH_SIZE)
    for start in range(0, len(pixels), WIDTH):
        patches = extract_patches(inputs, pixels[start : start + WIDTH], scratch)
        classify_batch(inputs, depths, planes, patches, labels, statistics)
