"""Regularize node motions with a robust as-rigid-as-possible term, in a Gauss-Newton step.

Lengths are in node spacings. A motion is six numbers: a translation, then a rotation vector.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from real4d_hf.core.arrays import F32, I64
from real4d_hf.kernels.jit import compile_inline, compile_kernel
from real4d_hf.splats.motion import compute_rotation_displacement_inline

MAX_EDGE_LENGTH = 1.6
_DAMPING = 4
_MAX_CG_ITERATIONS, _CG_TOLERANCE = 25, 0.01


class Stiffness(NamedTuple):
    weight: float
    cauchy_scale: float  # A residual of this norm halves an edge's weight.


class DeformationGraph:
    """Connects M nodes to their neighbors by E edges."""

    def __init__(
        self, positions: F32, edges: I64, weights: F32, stiffness: Stiffness, strains: F32
    ) -> None:
        """`weights` (E,) scale the `stiffness`, and `strains` (E, 6) are residuals at no motion."""
        self._node_count, self.edges = len(positions), edges
        self._half_edges = (positions[edges[:, 1]] - positions[edges[:, 0]]) / 2
        self._weights, self._stiffness, self._strains = weights, stiffness, strains

    def compute_residuals(self, motions: F32) -> F32:
        """Return the (E, 6) difference of the two `motions` of each edge, at its midpoint."""
        (i, j), offsets = self.edges.T, self._half_edges
        first, second = (
            transfer_motions(motions, i, offsets),
            transfer_motions(motions, j, -offsets),
        )
        return first - second + self._strains

    def _compute_robust_weights(self, residuals: F32) -> F32:
        squared_norms = np.einsum("ij,ij->i", residuals, residuals)
        scale = np.float32(self._stiffness.cauchy_scale)
        return np.asarray(self._weights / (1 + squared_norms / scale**2))

    def propagate_variances(self, variances: F32, edge_variances: F32) -> F32:
        """Return each node's least sum of one of (M,) `variances` and a path's `edge_variances`."""
        source, measured = self._node_count, np.flatnonzero(np.isfinite(variances))
        edges = np.vstack([self.edges, np.c_[np.full(len(measured), source), measured]])
        lengths = np.r_[edge_variances / self._weights, variances[measured]]
        graph = sparse.csr_array((lengths, edges.T), shape=(source + 1,) * 2)
        return np.asarray(dijkstra(graph, directed=False, indices=source)[:-1], np.float32)

    def sum_neighbors(self, values: F32, motions: F32 | None = None) -> F32:
        """Return the (M, ...) `values` plus their neighbors', weighted by similar `motions`."""
        weights = self._weights
        if motions is not None:
            weights = self._compute_robust_weights(self.compute_residuals(motions))
        adjacency = sparse.coo_array((weights, self.edges.T), shape=(self._node_count,) * 2)
        rows = values.reshape(self._node_count, -1)
        sums = rows + adjacency @ rows + adjacency.T @ rows
        return np.asarray(sums, np.float32).reshape(values.shape)

    def update_motions(self, motions: F32, equations: F32) -> F32:
        """Return `motions` after a Gauss-Newton step with the (M, 7, 7) photometric `equations`."""
        residuals = self.compute_residuals(motions)
        weights = np.float32(self._stiffness.weight) * self._compute_robust_weights(residuals)
        return motions + _solve_step(self.edges, self._half_edges, weights, residuals, equations).T


def transfer_motions(motions: F32, indices: I64, offsets: F32) -> F32:
    """Return the rigid `motions` at `indices`, expressed about points at the (N, 3) `offsets`."""
    return _transfer_motions(*map(np.ascontiguousarray, (motions, indices, offsets)))


@compile_kernel
def _transfer_motions(motions: F32, indices: I64, offsets: F32) -> F32:
    result = np.empty((len(indices), 6), np.float32)
    for k, i in enumerate(indices):
        x, y, z = offsets[k, 0], offsets[k, 1], offsets[k, 2]
        displacement = compute_rotation_displacement_inline(motions[i, 3:], x, y, z)
        for axis in range(3):
            result[k, axis] = motions[i, axis] + displacement[axis]
            result[k, 3 + axis] = motions[i, 3 + axis]
    return result


@compile_kernel
def _solve_step(edges: I64, half_edges: F32, weights: F32, residuals: F32, equations: F32) -> F32:
    """Return the (6, M) step by conjugate gradients, with a 6x6 block Jacobi preconditioner."""
    count = len(equations)
    hessians, residual = np.empty((6, 6, count), np.float32), np.empty((6, count), np.float32)
    for m in range(count):
        for i in range(6):
            residual[i, m] = -equations[m, 6, i]
            for j in range(6):
                hessians[i, j, m] = equations[m, i, j] + _DAMPING * (i == j)
    preconditioner = hessians.copy()
    for e in range(len(edges)):
        r, h = residuals[e], half_edges[e]
        _add_edge_gradient(edges[e], h, -weights[e], (r[0], r[1], r[2], r[3], r[4], r[5]), residual)
        for i in range(3):
            rotation_term = 1 + h[0] * h[0] + h[1] * h[1] + h[2] * h[2] - h[i] * h[i]
            for m in edges[e]:
                preconditioner[i, i, m] += weights[e]
                preconditioner[3 + i, 3 + i, m] += weights[e] * rotation_term
    _invert_blocks(preconditioner)

    step, direction = np.zeros((6, count), np.float32), np.zeros((6, count), np.float32)
    threshold, previous_rho = _CG_TOLERANCE**2 * _compute_dot(residual, residual), np.float32(1)
    for _ in range(_MAX_CG_ITERATIONS):
        if not _compute_dot(residual, residual) > threshold:
            break
        preconditioned = _multiply_blocks(preconditioner, residual)
        rho = _compute_dot(residual, preconditioned)
        _add_scaled_vectors(preconditioned, rho / previous_rho, direction)
        direction, previous_rho = preconditioned, rho
        product = _multiply_blocks(hessians, direction)
        for e in range(len(edges)):
            edge_residual = _compute_linear_residual(edges[e], half_edges[e], direction)
            _add_edge_gradient(edges[e], half_edges[e], weights[e], edge_residual, product)
        step_length = rho / _compute_dot(direction, product)
        _add_scaled_vectors(step, step_length, direction)
        _add_scaled_vectors(residual, -step_length, product)
    return step


@compile_inline
def _compute_linear_residual(edge: I64, half_edge: F32, motions: F32) -> tuple[float, ...]:
    """Return the rigidity residual of `edge`, linearized for the small (6, M) `motions`."""
    i, j, m = np.uint64(edge[0]), np.uint64(edge[1]), motions
    wx, wy, wz = m[3, i] + m[3, j], m[4, i] + m[4, j], m[5, i] + m[5, j]
    x = m[0, i] - m[0, j] + wy * half_edge[2] - wz * half_edge[1]
    y = m[1, i] - m[1, j] + wz * half_edge[0] - wx * half_edge[2]
    z = m[2, i] - m[2, j] + wx * half_edge[1] - wy * half_edge[0]
    return x, y, z, m[3, i] - m[3, j], m[4, i] - m[4, j], m[5, i] - m[5, j]


@compile_inline
def _add_edge_gradient(
    edge: I64, half_edge: F32, weight: float, residual: tuple[float, ...], gradient: F32
) -> None:
    """Add the transposed Jacobian of `edge` times `weight` * `residual` to `gradient` (6, M)."""
    i, j, h = np.uint64(edge[0]), np.uint64(edge[1]), half_edge
    x, y, z = weight * residual[0], weight * residual[1], weight * residual[2]
    linear, angular = (x, y, z), (h[1] * z - h[2] * y, h[2] * x - h[0] * z, h[0] * y - h[1] * x)
    for axis in range(3):
        gradient[axis, i] += linear[axis]
        gradient[axis, j] -= linear[axis]
        gradient[3 + axis, i] += angular[axis] + weight * residual[3 + axis]
        gradient[3 + axis, j] += angular[axis] - weight * residual[3 + axis]


@compile_inline
def _invert_blocks(blocks: F32) -> None:
    """Invert the (6, 6, M) positive definite `blocks` in place, by Gauss-Jordan elimination."""
    for m in range(blocks.shape[2]):
        for k in range(6):
            inverse_pivot, blocks[k, k, m] = 1 / blocks[k, k, m], 1
            for j in range(6):
                blocks[k, j, m] *= inverse_pivot
            for i in range(6):
                if i != k:
                    factor, blocks[i, k, m] = blocks[i, k, m], 0
                    for j in range(6):
                        blocks[i, j, m] -= factor * blocks[k, j, m]


@compile_kernel
def _multiply_blocks(blocks: F32, vectors: F32) -> F32:
    """Return the products of the (6, 6, M) `blocks` and the (6, M) `vectors`."""
    result = np.zeros(vectors.shape, np.float32)
    for i in range(6):
        for j in range(6):
            for m in range(vectors.shape[1]):
                result[i, m] += blocks[i, j, m] * vectors[j, m]
    return result


@compile_inline
def _compute_dot(first: F32, second: F32) -> np.float32:
    result = np.float32(0)
    for i in range(6):
        for m in range(first.shape[1]):
            result += first[i, m] * second[i, m]
    return result


@compile_inline
def _add_scaled_vectors(target: F32, factor: np.float32, vectors: F32) -> None:
    for i in range(6):
        for m in range(target.shape[1]):
            target[i, m] += factor * vectors[i, m]
