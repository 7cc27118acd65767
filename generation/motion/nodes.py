"""Connect a frame's deformation nodes, and guess their motion."""

import cv2
import numpy as np
from scipy.spatial import KDTree

from real4d_hf.core.arrays import F32, Bool
from real4d_hf.generation.motion.rigidity import (
    MAX_EDGE_LENGTH,
    DeformationGraph,
    Stiffness,
    transfer_motions,
)
from real4d_hf.generation.motion.segmentation import compute_color_similarity
from real4d_hf.splats.model import GaussianModel
from real4d_hf.splats.motion import DYNAMIC, DeformationNodes

_STIFFNESS = Stiffness(weight=12_000, cauchy_scale=0.03)
_CROSS_LAYER_WEIGHT = 0.05  # for an edge between the background and the foreground
_CROSS_COLOR_WEIGHT = 0.1
_CONTOUR_WINDOW, _MIN_CONTOUR_STEP = np.ones((5, 5), np.uint8), 1.5  # in pixels; in node spacings
_NEAREST_GAUSSIAN_COUNT = 24


def connect_nodes(positions: F32, colors: F32, on_background: Bool) -> DeformationGraph:
    """Return the graph of one frame. An edge is weaker where two objects are likely to touch."""
    edges = KDTree(positions).query_pairs(MAX_EDGE_LENGTH, output_type="ndarray")
    i, j = edges.T
    weights = compute_edge_weights(colors[i], colors[j])
    weights[on_background[i] != on_background[j]] *= _CROSS_LAYER_WEIGHT
    strains = np.zeros((len(edges), 6), np.float32)
    return DeformationGraph(positions, edges, weights, _STIFFNESS, strains)


def compute_edge_weights(first_colors: F32, second_colors: F32) -> F32:
    """Return the rigidity, up to 1, between nodes of these (..., 3) log-intensity colors."""
    similarities = compute_color_similarity(first_colors, second_colors)
    return np.asarray(_CROSS_COLOR_WEIGHT + (1 - _CROSS_COLOR_WEIGHT) * similarities, np.float32)


def remove_occluded_contours(depths: F32, spacing: float) -> F32:
    """Return the (V, H, W) `depths`, with 0 on the far side of each discontinuity.

    A contour moves with the nearer surface, and would drag a textureless one behind it.
    """

    def process_view(depth: F32) -> F32:
        nearest = cv2.erode(np.where(depth > 0, depth, np.float32(np.inf)), _CONTOUR_WINDOW)
        return np.asarray(depth * (depth < nearest + np.float32(_MIN_CONTOUR_STEP * spacing)))

    return np.stack(list(map(process_view, depths)))


def extrapolate_motion(previous: DeformationNodes, positions: F32) -> F32 | None:
    """Return the (M, 6) motion of the `previous` frame at the model `positions`, if any moved."""
    if not (is_dynamic := previous.labels == DYNAMIC).any():
        return None
    advected = (previous.positions + previous.translations)[is_dynamic]
    nearest = KDTree(advected).query(positions)[1]
    motions = np.hstack([previous.translations, previous.rotations])[is_dynamic]
    return transfer_motions(motions, nearest, positions - advected[nearest])


def average_gaussian_motion(model: GaussianModel, index: int, positions: F32) -> F32:
    """Return the (M, 6) mean motion of the dynamic Gaussians near the model `positions`."""
    start, end = (model.get_dynamic_part().get_time_slice(index, offset) for offset in (0, 1))
    means, opacities = start.means.T.numpy(), start.opacities.numpy()
    displacements = end.means.T.numpy() - means
    tree = KDTree(means, leafsize=32, compact_nodes=False, balanced_tree=False)
    neighbors = tree.query(positions, range(1, min(_NEAREST_GAUSSIAN_COUNT, len(means)) + 1))[1]
    weights = opacities[neighbors, None] + 1e-6
    translations = (weights * displacements[neighbors]).sum(1) / weights.sum(1)
    return np.hstack([translations, np.zeros_like(translations)])
