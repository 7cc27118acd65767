"""Estimate each node's rigid motion and its reliability by direct photometric alignment.

Each camera compares its own two images, so color calibration and small depth errors cancel.
Lengths are in node spacings. A motion is six numbers: a translation, then a rotation vector.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, I64, Bool
from real4d_hf.core.parallel import get_core_count, map_in_threads
from real4d_hf.generation.motion.patches import (
    LOG_INTENSITY_NOISE,
    SCRATCH_SIZE,
    ImagePairs,
    NodePatches,
    decode_samples,
    project_samples,
    sample_patch,
)
from real4d_hf.generation.motion.rigidity import DeformationGraph, transfer_motions
from real4d_hf.generation.stereo.matching_cost import apply_matrix
from real4d_hf.kernels import simd
from real4d_hf.kernels.jit import compile_inline, compile_kernel
from real4d_hf.kernels.simd import WIDTH, Lanes, load, store, sum_lanes
from real4d_hf.splats.motion import compute_rotation_displacement_inline

_NOISE_VARIANCE = LOG_INTENSITY_NOISE**2
_OCCLUSION_MARGIN = 1.5  # A node that moves this far behind a view's surface is occluded in it.
_OCCLUSION_COST = 0.6
COLUMNS_SIZE, PRODUCTS_SIZE = 7 * WIDTH, 28 * WIDTH  # Jacobian and residual, and their products
_COST, _RESIDUAL_VARIANCE, _PATCH_VARIANCE, _VIEW_COUNT = range(4)
"""These index the statistics of a node. The robust cost ranges from 0 to 1."""

_ROUND_COUNT = 2  # of propagation at each level
_STEP_COUNTS = 1, 2  # Gauss-Newton steps per round, at the coarse and the fine level
_PROPAGATION_COST_RATIO = 0.9
_MIN_HYPOTHESIS_DIFFERENCE = 0.1  # A motion that is closer to the node's own is not tested.
_MAX_UNEXPLAINED_FRACTION = 0.3  # of the patch variance
_MAX_TRANSLATION_STD = 0.02  # along the least constrained direction
_MAX_CONTRADICTED_FRACTION = 1.0  # Above this unexplained fraction, the motion is unknown.
_EDGE_STD, _RELATIVE_EDGE_STD = 0.015, 0.03  # of the motion across an edge; relative to its speed
_MAX_STD, _MAX_RELATIVE_STD = 0.06, 0.1  # of a known motion
_MAX_STATIONARY_SPEED = 0.02
_SIGNIFICANT_COST_RATIO = 0.75  # relative to the cost of zero motion
_MIN_VIEWS = 2
_MIN_NODES_PER_THREAD = 200


class AlignmentResult(NamedTuple):
    motions: F32  # (M, 6)
    variances: F32  # (M,) of the translation, infinite if the images contradict it
    is_known: Bool  # (M,) the variance is small
    is_reliable: Bool  # (M,) the images fit this motion, and no other one near it
    is_significant: Bool  # (M,) reliable, and clearly better than zero motion in its own patches
    is_stationary: Bool  # (M,) reliable, slow and not significant


class NodeAligner:
    """Estimates node motions by alternating propagation and regularized Gauss-Newton steps."""

    def __init__(self, patches: NodePatches, graph: DeformationGraph) -> None:
        self._patches, self._graph = patches, graph
        self._nodes = np.arange(len(patches.positions))
        self._motions = np.zeros((len(self._nodes), 6), np.float32)
        self._rng = np.random.default_rng(0)

    def solve_motions(
        self, levels: Sequence[ImagePairs], guesses: Sequence[F32]
    ) -> AlignmentResult:
        """Align `levels` from blurred to sharp, starting from the best of the (M, 6) `guesses`."""
        self._test_hypotheses(levels[0], np.tile(self._nodes, len(guesses)), np.vstack(guesses), 1)
        for pairs, step_count in zip(levels, _STEP_COUNTS, strict=True):
            for _ in range(_ROUND_COUNT):
                self._propagate_motions(pairs)
                for _ in range(step_count):
                    equations = self._evaluate_motions(pairs, self._nodes, self._motions, True)[1]
                    self._motions = self._graph.update_motions(self._motions, equations)
        return self._build_result(levels[-1])

    def _evaluate_motions(
        self, pairs: ImagePairs, nodes: I64, motions: F32, linearize: bool
    ) -> tuple[F32, F32]:
        """Run `_evaluate_nodes` on all cores."""
        count = min(get_core_count(), len(nodes) // _MIN_NODES_PER_THREAD + 1)
        chunks = zip(np.array_split(nodes, count), np.array_split(motions, count), strict=True)
        results = map_in_threads(
            lambda chunk: _evaluate_nodes(self._patches, pairs, *chunk, linearize), chunks
        )
        statistics, equations = map(np.concatenate, zip(*results, strict=True))
        return statistics, equations

    def _compute_costs(self, pairs: ImagePairs, nodes: I64, motions: F32) -> F32:
        return self._evaluate_motions(pairs, nodes, motions, False)[0][:, _COST]

    def _test_hypotheses(self, pairs: ImagePairs, nodes: I64, motions: F32, ratio: float) -> None:
        """Give each of `nodes` the best of its `motions`, if that beats `ratio` times its cost."""
        targets = np.unique(nodes)
        nodes, motions = np.r_[targets, nodes], np.vstack([self._motions[targets], motions])
        order = np.argsort(nodes, kind="stable")  # keeps a node's pixels in the CPU cache
        nodes, motions = nodes[order], motions[order]
        costs, starts = self._compute_costs(pairs, nodes, motions), np.searchsorted(nodes, targets)
        costs[starts] *= ratio
        self._motions[targets] = motions[np.lexsort((costs, nodes))[starts]]

    def _propagate_motions(self, pairs: ImagePairs) -> None:
        """Test each node on about three of the neighboring motions that differ from its own."""
        positions, edges = self._patches.positions, self._graph.edges
        targets, sources = np.vstack([edges, edges[:, ::-1]]).T
        motions = transfer_motions(self._motions, sources, positions[targets] - positions[sources])
        differences = np.abs(motions - self._motions.take(targets, 0))
        is_distinct = (differences > _MIN_HYPOTHESIS_DIFFERENCE) @ np.ones(6, bool)
        counts = np.bincount(targets, is_distinct, len(positions))
        mask = is_distinct & (self._rng.random(len(targets)) * counts[targets] < 3)
        self._test_hypotheses(pairs, targets[mask], motions[mask], _PROPAGATION_COST_RATIO)

    def _build_result(self, pairs: ImagePairs) -> AlignmentResult:
        motions, graph = self._motions, self._graph
        statistics, equations = self._evaluate_motions(pairs, self._nodes, motions, True)
        costs, residual_variances, patch_variances, view_counts = statistics.T
        zero_motion_costs = self._compute_costs(pairs, self._nodes, np.zeros_like(motions))
        information = graph.sum_neighbors(equations[:, :3, :3], motions)
        information = graph.sum_neighbors(information, motions)
        eigenvalues = np.linalg.eigvalsh(information)
        is_constrained = eigenvalues[:, 0] > _MAX_TRANSLATION_STD**-2
        max_variances = _MAX_UNEXPLAINED_FRACTION * patch_variances + 2 * _NOISE_VARIANCE
        is_explained = residual_variances < max_variances
        reliable = is_explained & is_constrained & (view_counts >= _MIN_VIEWS)
        significant = reliable & (costs < _SIGNIFICANT_COST_RATIO * zero_motion_costs)
        speeds = np.linalg.norm(motions[:, :3], axis=1)
        stationary = reliable & (speeds < _MAX_STATIONARY_SPEED) & ~significant

        # Two directions determine the optical flow. A narrow rig barely measures the third.
        is_measured = is_explained & (view_counts >= _MIN_VIEWS)
        variances = np.where(is_measured, 1 / eigenvalues[:, 1].clip(1e-6), np.inf)
        deformations = np.square(graph.compute_residuals(motions)[:, :3]).sum(1)
        edge_stds = _EDGE_STD + _RELATIVE_EDGE_STD * speeds[graph.edges].max(1, initial=0)
        variances = graph.propagate_variances(variances, edge_stds**2 + deformations)
        max_variances = _MAX_CONTRADICTED_FRACTION * patch_variances + 4 * _NOISE_VARIANCE
        variances[residual_variances > max_variances] = np.inf
        known = reliable | (variances < (_MAX_STD + _MAX_RELATIVE_STD * speeds) ** 2)
        return AlignmentResult(motions, variances, known, reliable, significant, stationary)


@compile_inline
def _is_visible(pairs: ImagePairs, view: int, px: float, py: float, pz: float) -> bool:
    """Return whether `view` may see the point (`px`, `py`, `pz`) in the next frame.

    No branch depends on the loaded depth, so a cache miss does not stall the CPU.
    """
    _, height, width = pairs.next_depths.shape
    x, y, z = apply_matrix(simd.load_matrix(pairs.matrices, view), px, py, pz, np.float32(1))
    if not (z > 0 and 0 <= x / z < width and 0 <= y / z < height):
        return False
    depth = pairs.next_depths[view, min(int(y / z), height - 1), min(int(x / z), width - 1)]
    return bool((depth <= 0) | (depth >= (z - _OCCLUSION_MARGIN) * pairs.spacing))


@compile_inline
def _project_patches(
    patches: NodePatches, pairs: ImagePairs, node: int, motion: F32, scratch: F32
) -> int:
    """Project each patch of `node` before and after `motion`. Return a bitmask of visible ones."""
    position, start, visible_bits = patches.positions[node], patches.starts[node], 0
    px, py, pz = position[0], position[1], position[2]
    for n in range(patches.starts[node + 1] - start):
        view = patches.views[start + n]
        is_visible = _is_visible(pairs, view, px + motion[0], py + motion[1], pz + motion[2])
        visible_bits |= is_visible << n
    for n in range(patches.starts[node + 1] - start):
        view = patches.views[start + n]
        x, y, z, _ = decode_samples(patches, start + n)
        dt = pairs.intervals[view]
        dx, dy, dz = compute_rotation_displacement_inline(motion[3:], x, y, z)
        dx, dy, dz = (dx + motion[0]) * dt, (dy + motion[1]) * dt, (dz + motion[2]) * dt
        project_samples(pairs, view, x + px, y + py, z + pz, scratch, 2 * n)
        project_samples(pairs, view, x + px + dx, y + py + dy, z + pz + dz, scratch, 2 * n + 1)
    return visible_bits


@compile_inline
def accumulate_products(columns: Lanes, weights: Lanes, centered: F32, products: F32) -> None:
    """Add the weighted product of each pair of the seven mean-centered `columns` to `products`."""
    normalized_weights = weights / sum_lanes(weights)
    for i in range(7):
        store(centered, i * WIDTH, columns[i] - sum_lanes(normalized_weights * columns[i]))
    offset = 0
    for i in range(7):
        weighted = weights * load(centered, i * WIDTH)
        for j in range(i + 1):
            store(products, offset, load(products, offset) + weighted * load(centered, j * WIDTH))
            offset += WIDTH


@compile_inline
def flush_products(products: F32, equations: F32) -> None:
    """Write the sums of `products` to the symmetric (7, 7) `equations`, and reset `products`."""
    offset = 0
    for i in range(7):
        for j in range(i + 1):
            equations[i, j] = equations[j, i] = sum_lanes(load(products, offset))
            store(products, offset, simd.fill_lanes(0))
            offset += WIDTH


@compile_kernel
def _evaluate_nodes(
    patches: NodePatches, pairs: ImagePairs, nodes: I64, motions: F32, linearize: bool
) -> tuple[F32, F32]:
    """Return (K, 4) statistics and (K, 7, 7) normal equations for `nodes` under `motions`.

    The equations are the Hessian, with the gradient in the last row. Without `linearize` they are
    empty, and the only statistic is the Geman-McClure cost.
    """
    statistics = np.zeros((len(nodes), 4), np.float32)
    equations = np.empty((len(nodes) * linearize, 7, 7), np.float32)
    scratch, centered = simd.allocate_scratch(SCRATCH_SIZE), simd.allocate_scratch(COLUMNS_SIZE)
    products = simd.allocate_scratch(PRODUCTS_SIZE)
    for k, node in enumerate(nodes):
        start, count = patches.starts[node], patches.starts[node + 1] - patches.starts[node]
        visible_bits = _project_patches(patches, pairs, node, motions[k], scratch)
        costs, weight_sum = simd.fill_lanes(0), 0.0
        for n in range(count):
            if not visible_bits >> n & 1:
                statistics[k, _COST] += _OCCLUSION_COST
                continue
            view = patches.views[start + n]
            x, y, z, valid = decode_samples(patches, start + n)
            before, gx, gy, gz = sample_patch(pairs, pairs.current_images, view, scratch, 2 * n)
            after, hx, hy, hz = sample_patch(pairs, pairs.next_images, view, scratch, 2 * n + 1)
            weights = valid / sum_lanes(valid)
            residual = after - before - sum_lanes(weights * (after - before))
            squared = residual * residual
            costs += weights * squared / (squared + 4 * _NOISE_VARIANCE)
            if not linearize:
                continue
            before = before - sum_lanes(weights * before)
            error, variance = sum_lanes(weights * squared), sum_lanes(weights * before * before)
            # An outlier view gets little weight, provided that other views are inliers.
            view_weight = (variance + _NOISE_VARIANCE) / (variance + _NOISE_VARIANCE + 4 * error)
            statistics[k, _RESIDUAL_VARIANCE] += view_weight * error
            statistics[k, _PATCH_VARIANCE] += view_weight * variance
            statistics[k, _VIEW_COUNT] += 1
            weight_sum += view_weight
            half_dt = pairs.intervals[view] / 2
            gx, gy, gz = (gx + hx) * half_dt, (gy + hy) * half_dt, (gz + hz) * half_dt
            columns = gx, gy, gz, y * gz - z * gy, z * gx - x * gz, x * gy - y * gx, residual
            robust_weights = valid / (squared * 0.5 + (_NOISE_VARIANCE + 0.5 * error))
            accumulate_products(columns, robust_weights, centered, products)
        statistics[k, _COST] = (statistics[k, _COST] + sum_lanes(costs)) / max(count, 1)
        statistics[k, _RESIDUAL_VARIANCE] /= weight_sum + 1e-9
        statistics[k, _PATCH_VARIANCE] /= weight_sum + 1e-9
        if linearize:
            flush_products(products, equations[k])
    return statistics, equations
