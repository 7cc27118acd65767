"""Move nodes from the model's surface to the true one. Lengths are in node spacings."""

import numpy as np

from real4d_hf.core.arrays import F32, F64, I64
from real4d_hf.generation.motion.patches import (
    LOG_INTENSITY_NOISE,
    SCRATCH_SIZE,
    ImagePairs,
    NodePatches,
    decode_samples,
    project_samples,
    sample_patch,
)
from real4d_hf.generation.motion.rigidity import DeformationGraph
from real4d_hf.kernels.jit import compile_kernel
from real4d_hf.kernels.simd import allocate_scratch, sum_lanes

_OFFSETS = np.linspace(-0.5, 0.75, 6, dtype=np.float32)  # in node spacings
_OFFSET_PRIOR_WEIGHT = 0.3  # In mismatched patches. It keeps textureless surfaces at offset 0.


def estimate_surface_offsets(
    patches: NodePatches, pairs: ImagePairs, graph: DeformationGraph
) -> F32:
    """Return (M, 3) offsets, in node spacings, to where each node's `patches` match across views.

    A model's surface lies slightly inside a convex object. If the object rotates, a point that is
    tracked at that depth would rotate too fast.
    """
    node_count = len(patches.positions)
    nodes = np.arange(node_count).repeat(np.diff(patches.starts))
    camera_centers = compute_camera_centers(pairs.matrices)
    rays = normalize_vectors(camera_centers[patches.views] - patches.positions[nodes])
    ray_sums = np.stack([np.bincount(nodes, component, node_count) for component in rays.T], 1)
    directions = normalize_vectors(ray_sums)

    costs = _compute_offset_costs(patches, pairs, _pair_patches(patches.starts, rays), directions)
    costs = graph.sum_neighbors(graph.sum_neighbors(costs)) + _OFFSET_PRIOR_WEIGHT * _OFFSETS**2
    best = costs.argmin(1).clip(1, len(_OFFSETS) - 2)
    lower, middle, upper = np.take_along_axis(costs, best[:, None] + [-1, 0, 1], 1).T
    vertex = ((lower - upper) / (2 * (lower + upper - 2 * middle)).clip(1e-6)).clip(-1, 1)
    distances = _OFFSETS[best] + vertex * (_OFFSETS[1] - _OFFSETS[0])
    return np.asarray(distances[:, None] * directions, np.float32)


def compute_camera_centers(matrices: F32) -> F64:
    """Return the (V, 3) centers of projection of the (V, 12) `matrices`."""
    projections = matrices.reshape(-1, 3, 4).astype(np.float64)
    return np.asarray(-np.linalg.solve(projections[:, :, :3], projections[:, :, 3:])[..., 0])


def normalize_vectors(vectors: F32 | F64) -> F64:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9))


@compile_kernel
def _pair_patches(starts: I64, rays: F64) -> I64:
    """Return for each patch the other patch of its node whose direction in `rays` is closest."""
    nearest = np.arange(len(rays))
    for node in range(len(starts) - 1):
        for patch in range(starts[node], starts[node + 1]):
            best_cosine = -1.0
            for other in range(starts[node], starts[node + 1]):
                a, b = rays[patch], rays[other]
                cosine = a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
                if other != patch and cosine > best_cosine:
                    best_cosine, nearest[patch] = cosine, other
    return nearest


@compile_kernel
def _compute_offset_costs(
    patches: NodePatches, pairs: ImagePairs, nearest: I64, directions: F64
) -> F32:
    """Return each node's cost at `_OFFSETS` along `directions`. A patch adds from 0 to 0.7."""
    costs = np.zeros((len(directions), len(_OFFSETS)), np.float32)
    scratch = allocate_scratch(SCRATCH_SIZE)
    for node in range(len(directions)):
        position, direction = patches.positions[node], directions[node]
        for patch in range(patches.starts[node], patches.starts[node + 1]):
            view, other_view = patches.views[patch], patches.views[nearest[patch]]
            dx, dy, dz, valid = decode_samples(patches, patch)
            weights = valid / sum_lanes(valid)
            for k, offset in enumerate(_OFFSETS):
                x = dx + (position[0] + offset * direction[0])
                y = dy + (position[1] + offset * direction[1])
                z = dz + (position[2] + offset * direction[2])
                project_samples(pairs, view, x, y, z, scratch, 2 * k)
                project_samples(pairs, other_view, x, y, z, scratch, 2 * k + 1)
            for k in range(len(_OFFSETS)):
                a = sample_patch(pairs, pairs.current_images, view, scratch, 2 * k)[0]
                b = sample_patch(pairs, pairs.current_images, other_view, scratch, 2 * k + 1)[0]
                a, b = a - sum_lanes(weights * a), b - sum_lanes(weights * b)
                variance_sum = sum_lanes(weights * (a * a + b * b)) + 4 * LOG_INTENSITY_NOISE**2
                costs[node, k] += min(sum_lanes(weights * (a - b) * (a - b)) / variance_sum, 0.7)
    return costs
