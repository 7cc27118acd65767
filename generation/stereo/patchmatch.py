"""Run PatchMatch stereo over slanted planes. `update_batch` runs on the CPU and on a GPU.

Planes propagate from the horizontal and the vertical neighbor, so the pixels of a diagonal are
independent. A sweep restarts at every `STRIPE_WIDTH`th diagonal. This gives a GPU few, large
launches, and the CPU follows the same order to get the same result.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, I32, I64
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
from real4d_hf.kernels import simd
from real4d_hf.kernels.jit import compile_inline, compile_kernel
from real4d_hf.kernels.simd import (
    WIDTH,
    Lanes,
    absolute,
    any_lane,
    gather_lanes,
    load_item,
    scatter_lanes,
)

STRIPE_WIDTH = 256
MAX_COST = 1.0
MAX_SOURCE_VIEWS = 8  # The aggregated cost keeps at most the four best.
_NOISE_PADDING = 1 << 16  # The noise table has this many more entries than an image has pixels.
# The plane hypotheses, in the order in which they are tested.
_CURRENT, _HORIZONTAL, _VERTICAL, _PERTURB_DEPTH, _PERTURB_SLANT, _DISTANT, _RANDOM = range(7)
OUTSIDE_COST = 0.6  # The neutral cost of a view that does not contain the point.
_MAX_PROPAGATION_PIXELS = 12
_MAX_SLANT = 8  # The tangent of the angle between a plane and the image plane.
_DUPLICATE_TOLERANCE = 1e-5


class PatchMatchOptions(NamedTuple):
    min_depth: float
    max_depth: float
    sweep_count: int
    explore: bool  # also test distant pixels' planes and random planes
    seed: int = 0

    def get_parameters(self, sweep: int) -> tuple[int, int, int, int, float, float, float, float]:
        """Return the fields of `SweepState` that follow its seed, for the index `sweep`."""
        first = _HORIZONTAL if sweep else _CURRENT
        stop, perturbation = (_RANDOM + 1, 0.1) if self.explore else (_DISTANT, 0.02)
        near, far = float(self.min_depth), float(self.max_depth)
        depth_range = 1 / near, 1 / far, math.log2(near / far)
        return *_get_direction(sweep), first, stop, perturbation, *depth_range

    def generate_seeds(self, sweep: int, view_count: int) -> I64:
        """Return each view's offset into the noise table for `sweep`."""
        return np.random.default_rng([self.seed, sweep]).integers(_NOISE_PADDING, size=view_count)

    def compute_diagonals(self, sweep: int, x: Any, y: Any) -> Any:
        """Return the diagonal index of the integer arrays or tensors `x`, `y`.

        The stripe boundaries shift with `sweep`.
        """
        step_x, step_y = _get_direction(sweep)
        return x * step_x + y * step_y + 99 * (self.seed * self.sweep_count + sweep) % STRIPE_WIDTH


class SweepState(NamedTuple):
    """Holds the flat arrays and the parameters of one sweep over one view."""

    planes: F32  # (H * W * 3), updated in place
    costs: F32  # (H * W)
    variances: F32  # (H * W) of the reference patches
    previous_planes: F32  # a copy from before the sweep
    previous_costs: F32
    noise: F32  # (H * W + _NOISE_PADDING) uniform in [-1, 1)
    seed: int
    step_x: int  # 1 or -1
    step_y: int
    first_hypothesis: int
    stop_hypothesis: int
    max_perturbation: float  # relative to the inverse depth
    max_inverse_depth: float
    min_inverse_depth: float
    log2_depth_ratio: float  # of the minimum to the maximum depth, so negative


def _get_direction(sweep: int) -> tuple[int, int]:
    return 1 - 2 * (sweep % 2), 1 - 2 * ((sweep + sweep // 2) % 2)


@lru_cache(1)
def get_noise_table(pixel_count: int) -> F32:
    return 2 * np.random.default_rng(0).random(pixel_count + _NOISE_PADDING, np.float32) - 1


def optimize_planes(
    inputs: StereoInputs, planes: F32, options: PatchMatchOptions
) -> tuple[F32, F32]:
    """Optimize the masked (H, W, 3) `planes` in place. Return their costs and patch variances."""
    size, flat_planes = planes.shape[:2], planes.reshape(-1)
    costs, variances = np.full(size, MAX_COST, np.float32), np.zeros(size, np.float32)
    noise = get_noise_table(costs.size)
    for sweep, order in enumerate(_iterate_pixel_orders(inputs, options)):
        arrays = flat_planes, costs.ravel(), variances.ravel(), flat_planes.copy(), costs.flatten()
        seed = int(options.generate_seeds(sweep, len(inputs.images))[inputs.reference_view])
        state = SweepState._make([*arrays, noise, seed, *options.get_parameters(sweep)])
        _run_sweep(inputs, state, *order)
    return costs, variances


def _iterate_pixel_orders(
    inputs: StereoInputs, options: PatchMatchOptions
) -> Iterator[tuple[I32, I32, I64]]:
    """Yield for each sweep the sorted pixels, their offsets in a stripe and the diagonal starts."""
    pixels = np.flatnonzero(inputs.masks[inputs.reference_view]).astype(np.int32)
    y, x = np.divmod(pixels, inputs.width)
    for sweep in range(options.sweep_count):
        diagonals = options.compute_diagonals(sweep, x, y)
        stripe_offsets = diagonals % STRIPE_WIDTH
        # The last stripe comes first, so that each starts from the previous planes, as on a GPU.
        sort_keys = (2 * stripe_offsets - diagonals).astype(np.int16)
        order = np.argsort(sort_keys, kind="stable")
        ends = np.flatnonzero(np.diff(sort_keys[order])) + 1
        yield pixels[order], stripe_offsets[order], np.r_[0, ends, len(pixels)]


@compile_kernel
def _run_sweep(
    inputs: StereoInputs, state: SweepState, pixels: I32, stripe_offsets: I32, starts: I64
) -> None:
    scratch = simd.allocate_scratch(SCRATCH_SIZE)
    for k in range(len(starts) - 1):
        diagonal = pixels[starts[k] : starts[k + 1]]
        for start in range(0, len(diagonal), WIDTH):
            patches = extract_patches(inputs, diagonal[start : start + WIDTH], scratch)
            update_batch(inputs, state, patches, stripe_offsets[starts[k]])


def compute_cost_map(inputs: StereoInputs, planes: F32) -> F32:
    """Return the (H, W) aggregated matching cost of the (H, W, 3) `planes`."""
    costs = np.full(planes.shape[:2], MAX_COST, np.float32)
    pixels = np.flatnonzero(planes[..., 0] > 0).astype(np.int32)
    _fill_costs(inputs, planes.ravel(), pixels, costs.ravel())
    return costs


@compile_kernel
def _fill_costs(inputs: StereoInputs, planes: F32, pixels: I32, costs: F32) -> None:
    scratch = simd.allocate_scratch(SCRATCH_SIZE)
    for start in range(0, len(pixels), WIDTH):
        patches = extract_patches(inputs, pixels[start : start + WIDTH], scratch)
        plane = gather_plane(planes, patches.pixel)
        cost = _aggregate_costs(inputs, patches, plane, patches.valid, simd.fill_lanes(MAX_COST))
        scatter_lanes(costs, 0, patches.pixel, cost, patches.valid)


@compile_inline
def gather_plane(planes: F32, pixel: Lanes) -> Plane:
    i = 3 * pixel
    return gather_lanes(planes, 0, i), gather_lanes(planes, 1, i), gather_lanes(planes, 2, i)


@compile_inline
def _aggregate_costs(
    inputs: StereoInputs, patches: ReferencePatches, plane: Plane, active: Lanes, bound: Lanes
) -> Lanes:
    """Return the mean cost of `plane` in the best half of the views, as the rest may be occluded.

    A lane terminates early, with `MAX_COST`, once it is unlikely to fall below its `bound`.
    """
    view_count, failure_count = simd.zeros_like(patches.x), simd.zeros_like(patches.x)
    max_cost = view_count + MAX_COST
    first, second, third, fourth = max_cost, max_cost, max_cost, max_cost
    for source in range(inputs.source_count):
        if any_lane(active):
            u, v, z = reproject_pixels(inputs, source, patches, plane[0])
            inside, index = find_nearest_pixel(inputs, u, v, z)
            offset = load_item(inputs.source_views, source) * inputs.height * inputs.width
            mask = active & inside & (gather_lanes(inputs.masks, offset, index) > 0)
            cost = simd.minimum(compute_source_cost(inputs, source, patches, plane, mask), MAX_COST)
            cost = simd.where(mask, cost, simd.where(inside, max_cost, OUTSIDE_COST))
            view_count = simd.where(inside, view_count + 1, view_count)
            has_failed = inside & (cost > 2 * bound)
            failure_count = simd.where(has_failed, failure_count + 1, failure_count)
            active = active & (2 * failure_count <= inputs.source_count)
            first, cost = simd.minimum(first, cost), simd.maximum(first, cost)
            second, cost = simd.minimum(second, cost), simd.maximum(second, cost)
            third, cost = simd.minimum(third, cost), simd.maximum(third, cost)
            fourth = simd.minimum(fourth, cost)
    k = simd.minimum(simd.maximum(simd.floor(0.5 * view_count + 0.5), 2.0), inputs.source_count)
    tail = simd.where(k > 2, third, 0.0) + simd.where(k > 3, fourth, 0.0)
    return simd.where(active, (first + simd.where(k > 1, second, 0.0) + tail) / k, max_cost)


@compile_inline
def update_batch(
    inputs: StereoInputs, state: SweepState, patches: ReferencePatches, stripe_offset: int
) -> None:
    """Store the best hypothesis for `patches`, on the diagonal `stripe_offset` of a stripe."""
    q, a, b = gather_plane(state.previous_planes, patches.pixel)
    best_cost = gather_lanes(state.previous_costs, 0, patches.pixel)
    for hypothesis in range(state.first_hypothesis, state.stop_hypothesis):
        plane = _propose_plane(inputs, state, patches, stripe_offset, hypothesis, (q, a, b))
        active = patches.valid & _is_in_search_range(inputs, state, plane)
        if hypothesis != _CURRENT:
            change = absolute(plane[0] - q) + absolute(plane[1] - a) + absolute(plane[2] - b)
            active = active & (change > _DUPLICATE_TOLERANCE * q)
        cost = _aggregate_costs(inputs, patches, plane, active, best_cost)
        is_better = cost < best_cost
        q, best_cost = simd.where(is_better, plane[0], q), simd.where(is_better, cost, best_cost)
        a, b = simd.where(is_better, plane[1], a), simd.where(is_better, plane[2], b)
    scatter_lanes(state.planes, 0, 3 * patches.pixel, q, patches.valid)
    scatter_lanes(state.planes, 1, 3 * patches.pixel, a, patches.valid)
    scatter_lanes(state.planes, 2, 3 * patches.pixel, b, patches.valid)
    scatter_lanes(state.costs, 0, patches.pixel, best_cost, patches.valid)
    scatter_lanes(state.variances, 0, patches.pixel, patches.variance, patches.valid)


@compile_inline
def _propose_plane(
    inputs: StereoInputs,
    state: SweepState,
    patches: ReferencePatches,
    stripe_offset: int,
    hypothesis: int,
    plane: Plane,
) -> Plane:
    q, a, b = plane
    r1, r2 = simd.zeros_like(q), simd.zeros_like(q)
    if hypothesis >= _PERTURB_DEPTH:
        r1 = _sample_noise(state, patches, 2 * hypothesis)
        r2 = _sample_noise(state, patches, 2 * hypothesis + 1)
    if hypothesis == _PERTURB_DEPTH:
        q = q + q * state.max_perturbation * r1 * r1 * r1
    elif hypothesis == _PERTURB_SLANT:
        a, b = a + q / inputs.focal * r1 * r1 * r1, b + q / inputs.focal * r2 * r2 * r2
    elif hypothesis == _RANDOM:
        exponent = (0.5 * _sample_noise(state, patches, 0) + 0.5) * state.log2_depth_ratio
        q = state.max_inverse_depth * simd.exp2(exponent)
        a, b = q / inputs.focal * r1, q / inputs.focal * r2
    elif hypothesis == _DISTANT:
        dx = simd.floor((_MAX_PROPAGATION_PIXELS + 0.5) * r1 + 0.5)
        dy = simd.floor((_MAX_PROPAGATION_PIXELS + 0.5) * r2 + 0.5)
        diagonal_distance = dx * state.step_x + dy * state.step_y
        # Reading the updated plane of any other pixel would be a data race.
        is_updated = (diagonal_distance > 0) & (diagonal_distance <= stripe_offset)
        old = _propagate_plane(inputs, state.previous_planes, patches, dx, dy)
        dx, dy = simd.where(is_updated, dx, 0.0), simd.where(is_updated, dy, 0.0)
        new = _propagate_plane(inputs, state.planes, patches, dx, dy)
        q = simd.where(is_updated, new[0], old[0])
        a, b = simd.where(is_updated, new[1], old[1]), simd.where(is_updated, new[2], old[2])
    elif hypothesis != _CURRENT:
        dx = r1 + state.step_x * (_VERTICAL - hypothesis)
        dy = r2 + state.step_y * (hypothesis - _HORIZONTAL)
        q, a, b = _propagate_plane(inputs, state.planes, patches, dx, dy)
    return q, a, b


@compile_inline
def _sample_noise(state: SweepState, patches: ReferencePatches, stream: int) -> Lanes:
    return gather_lanes(state.noise, (state.seed + 4099 * stream) % _NOISE_PADDING, patches.pixel)


@compile_inline
def _propagate_plane(
    inputs: StereoInputs, planes: F32, patches: ReferencePatches, dx: Lanes, dy: Lanes
) -> Plane:
    """Extrapolate the plane at the offset (-`dx`, -`dy`). Outside the image, inverse depth is 0."""
    inside, pixel = find_nearest_pixel(inputs, patches.x - dx, patches.y - dy, 1 + 0 * dx)
    q, a, b = gather_plane(planes, pixel)
    return simd.where(inside, q + a * dx + b * dy, 0.0), a, b


@compile_inline
def _is_in_search_range(inputs: StereoInputs, state: SweepState, plane: Plane) -> Lanes:
    q, a, b = plane
    has_valid_slant = simd.sqrt(a * a + b * b) * inputs.focal < _MAX_SLANT * q
    return (q >= state.min_inverse_depth) & (q <= state.max_inverse_depth) & has_valid_slant
