"""Query the neighborhoods of a point set. Lengths are in node spacings."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from real4d_hf.core.arrays import F32, F64, Bool

_NORMAL_RADIUS = 2.0


def is_within_radius(queries: F32 | F64, points: F32 | F64, radius: float) -> Bool:
    """Return which of the (M, 3) `queries` have one of `points` within `radius`."""
    tree = KDTree(points, compact_nodes=False, balanced_tree=False)
    return np.asarray(np.isfinite(tree.query(queries, distance_upper_bound=radius)[0]))


def estimate_normals(queries: F32, surface: F32) -> F64:
    """Return the (K, 3) normals at `queries`, by local PCA of the (M, 3) points of `surface`."""
    neighbors, points = build_adjacency(queries, surface, _NORMAL_RADIUS), surface.astype(float)
    counts = neighbors.sum(1)[:, None]
    means = neighbors @ points / counts
    moments = neighbors @ (points[:, :, None] * points[:, None]).reshape(-1, 9) / counts
    covariances = moments.reshape(-1, 3, 3) - means[:, :, None] * means[:, None]
    return np.asarray(np.linalg.eigh(covariances)[1][..., 0], np.float64)


def build_adjacency(queries: F32, points: F32, radius: float) -> sparse.csr_array:
    """Return a (K, M) matrix that is 1 where one of `points` is within `radius` of a query."""
    pairs = KDTree(queries).sparse_distance_matrix(KDTree(points), radius, output_type="ndarray")
    entries = np.ones(len(pairs)), (pairs["i"], pairs["j"])
    return sparse.csr_array(entries, shape=(len(queries), len(points)))
