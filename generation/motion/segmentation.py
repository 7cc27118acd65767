"""Decide which surfaces of a frame belong to moving objects, and sample nodes on them.

Most of a swaying, textureless body shows no change between any two frames. Its label diffuses from
its contour along the surface, as that of a textureless wall does from the static texture around it.
"""

from typing import NamedTuple

import cv2
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import cg
from scipy.spatial import KDTree

from real4d_hf.core.arrays import F32, F64, U8, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.motion.background import Background
from real4d_hf.generation.motion.neighbors import is_within_radius
from real4d_hf.generation.motion.patches import LOG_INTENSITIES
from real4d_hf.generation.motion.rigidity import MAX_EDGE_LENGTH
from real4d_hf.generation.motion.voxels import average_voxels
from real4d_hf.generation.stereo.image_motion import compute_color_difference, dilate_mask
from real4d_hf.generation.verification.verifier import DepthVerifier, VerifiedFrame
from real4d_hf.geometry.cameras import build_intrinsics

FOREGROUND_PROBABILITY, STATIC_PROBABILITY = 0.4, 0.2
"""A node is foreground above the first threshold, and may be labeled static below the second."""
_SPACING_PIXELS = 4
_MAX_CANDIDATES = 6000
_DEPTH_CHANGE_THRESHOLD = 0.015  # Depths with a larger relative difference are different surfaces.
_MIN_DISPLACED_DEPTH_RATIO = 1.05  # A model's shadows lie slightly in front of their surface.
_WEAK_COLOR_CHANGE, _STRONG_COLOR_CHANGE, _SURFACE_COLOR_CHANGE = 2, 6, 12  # of 255
_MAX_SHADOW_GAIN_RATIO = 1.15  # between the gains of the red, green and blue channels
_MIN_SHADOW_GAIN, _MAX_SHADOW_GAIN = 0.4, 1.25
_PIXEL_STRIDE = 2
_GRID = np.s_[::_PIXEL_STRIDE, ::_PIXEL_STRIDE]
_MIN_POINTS_PER_VOXEL = 2
_MARGIN, _DIFFUSION_MARGIN = 2, 16  # in node spacings, around changed and displaced pixels
_STATIC_MARGIN = 3.5  # in node spacings, around the nodes that may move
_CHANGED, _DISPLACED, _STATIC, _PLANAR, _COLOR = 0, 1, 2, 3, slice(4, 7)
"""These index the features of a pixel or a voxel."""
_MIN_CONTOUR_DEPTH_RATIO, _CONTOUR_WINDOW = 1.1, np.ones((5, 5), np.uint8)  # in `_GRID` pixels
_MIN_EVIDENCE_FRACTION = 0.25  # of a voxel's pixels
_EVIDENCE_WEIGHT, _STATIC_PRIOR_WEIGHT, _PLANE_PRIOR_WEIGHT = 4.0, 0.007, 1.0
"""These are relative to an edge between equal colors."""
_COLOR_SCALE = 12.0  # in log intensity
_MIN_EDGE_WEIGHT = 0.02


class NodeLayout(NamedTuple):
    """Describes M nodes, in the capture's coordinates."""

    positions: F64  # (M, 3)
    is_changed: Bool  # (M,) most of the node's pixels have changed
    colors: F32  # (M, 3) in log intensity
    probabilities: F64  # (M,) of belonging to a moving object
    spacing: float

    @property
    def is_candidate(self) -> Bool:
        """Return the (M,) mask of the nodes whose motion must be estimated."""
        return self.is_changed | (self.probabilities > FOREGROUND_PROBABILITY)


def sample_nodes(
    verifier: DepthVerifier, background: Background, frame: VerifiedFrame, next_frame: VerifiedFrame
) -> NodeLayout:
    """Return nodes on the surfaces of `frame` that may move, and on the static ones around them."""
    views, depths = frame.maps.views, np.ascontiguousarray(frame.maps.depths[:, *_GRID])

    def describe_view(view: int) -> tuple[U8, Bool, Bool]:
        features = _compute_pixel_features(verifier, background, frame, next_frame, view)
        features[depths[view] <= 0] = 0
        changed, displaced = (features[..., k] > 0 for k in (_CHANGED, _DISPLACED))
        step = _SPACING_PIXELS // _PIXEL_STRIDE
        near_change = dilate_mask(changed, _MARGIN * step)
        # Only the border of a static region takes part in the diffusion.
        is_needed = dilate_mask((features[..., _STATIC] | features[..., _PLANAR]) == 0, step)
        return features, near_change, dilate_mask(displaced, _DIFFUSION_MARGIN * step) & is_needed

    results = map_in_threads(describe_view, range(len(views)))
    features, near_change, near_displaced = map(np.stack, zip(*results, strict=True))
    pixel_sizes, is_changed = depths / views.intrinsics[:, :1, :1], features[..., _CHANGED] > 0
    sizes = pixel_sizes[is_changed if is_changed.any() else depths > 0]
    spacing = _SPACING_PIXELS * float(np.median(sizes)) if len(sizes) else 1.0
    to_pixels = build_intrinsics(_PIXEL_STRIDE, _PIXEL_STRIDE, 0.5, 0.5)
    to_rays = views.c2w[:, :3, :3] @ np.linalg.inv(views.intrinsics) @ to_pixels
    while True:
        is_connected = _PIXEL_STRIDE * pixel_sizes < spacing
        masks = (near_change | (near_displaced & is_connected)) & (depths > 0)
        rows = average_voxels(depths, masks, features, to_rays, views.c2w[:, :3, 3].copy(), spacing)
        rows = rows[rows[:, 0] >= _MIN_POINTS_PER_VOXEL]
        positions, means = rows[:, 1:4], rows[:, 4:]
        colors, is_changed = means[:, _COLOR].astype(np.float32), means[:, _CHANGED] > 0.5
        evidence = _EVIDENCE_WEIGHT * (means[:, [_DISPLACED, _STATIC]] - _MIN_EVIDENCE_FRACTION)
        sources, sinks = evidence.clip(0).T
        sinks += _STATIC_PRIOR_WEIGHT + _PLANE_PRIOR_WEIGHT * means[:, _PLANAR]
        probabilities = diffuse_evidence(positions / spacing, colors, sources, sinks)
        layout = NodeLayout(positions, is_changed, colors, probabilities, spacing)
        if (excess_ratio := layout.is_candidate.sum() / _MAX_CANDIDATES) <= 1:
            break
        spacing *= 1.1 * excess_ratio**0.5
    may_move = layout.is_candidate | (probabilities > STATIC_PROBABILITY)
    mask = is_within_radius(positions, positions[may_move], _STATIC_MARGIN * spacing)
    return NodeLayout(positions[mask], is_changed[mask], colors[mask], probabilities[mask], spacing)


def _compute_pixel_features(
    verifier: DepthVerifier,
    background: Background,
    frame: VerifiedFrame,
    next_frame: VerifiedFrame,
    view: int,
) -> U8:
    """Return the (h, w, 7) features of the `_GRID` pixels of `view`.

    A changed pixel may show motion. A displaced one proves it: at another time, the camera sees a
    surface of another color through that point.
    """
    image, depth = frame.images[view], frame.maps.depths[view][_GRID]

    def is_different_surface(depths: F32) -> Bool:
        return np.asarray(np.abs(depths[view][_GRID] - depth) > _DEPTH_CHANGE_THRESHOLD * depth)

    def compute_difference(images: U8) -> U8:
        return compute_color_difference(image, images[view])[_GRID]

    def is_shadow(mask: Bool, images: U8) -> Bool:
        return _is_shadow(image[_GRID][mask], images[view][_GRID][mask])

    change = compute_difference(next_frame.images) * ~is_different_surface(next_frame.maps.depths)
    # The median may show a long-lasting occluder, so a difference from it is not sufficient.
    median_difference = compute_difference(verifier.medians)
    differs_from_median = median_difference > _STRONG_COLOR_CHANGE
    changed = differs_from_median & (change > _WEAK_COLOR_CHANGE) | (change > _STRONG_COLOR_CHANGE)
    may_be_shadow = changed & ~verifier.frequently_occluded[view][_GRID]
    changed[may_be_shadow] = ~is_shadow(may_be_shadow, verifier.medians)

    off_background = is_different_surface(background.depths)
    displaced = background.depths[view][_GRID] > _MIN_DISPLACED_DEPTH_RATIO * depth
    displaced &= compute_difference(background.images) > _SURFACE_COLOR_CHANGE
    displaced[displaced.copy()] = ~is_shadow(displaced, background.images)
    # A contour that sways by a pixel or two changes the image, but often not the model's depth.
    max_depth = _MIN_CONTOUR_DEPTH_RATIO * depth
    is_contour = cv2.dilate(depth * ~off_background, _CONTOUR_WINDOW) > max_depth
    is_contour &= cv2.dilate(depth * off_background, _CONTOUR_WINDOW) <= max_depth
    is_contour &= (median_difference > _SURFACE_COLOR_CHANGE) | (change > _STRONG_COLOR_CHANGE)
    displaced |= is_contour & (changed | (median_difference > 2 * _SURFACE_COLOR_CHANGE))
    static = background.is_static[view][_GRID] & ~off_background & ~differs_from_median
    planar = background.is_planar[view][_GRID] & ~off_background
    colors = cv2.LUT(np.ascontiguousarray(image[_GRID]), LOG_INTENSITIES.astype(np.uint8))
    return np.dstack([changed | off_background, displaced, static, planar, colors])


def _is_shadow(colors: U8, reference_colors: U8) -> Bool:
    """Return whether the (N, 3) `colors` are `reference_colors` under another illumination."""
    red, green, blue = ((colors + np.float32(10)) / (reference_colors + np.float32(10))).T
    low, high = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    is_achromatic = high < low * _MAX_SHADOW_GAIN_RATIO
    return np.asarray(is_achromatic & (low > _MIN_SHADOW_GAIN) & (high < _MAX_SHADOW_GAIN))


def compute_color_similarity(first: F32, second: F32) -> F32:
    """Return weights from 0 to 1 for the (..., 3) log-intensity colors `first` and `second`."""
    differences = (first - second) / np.float32(_COLOR_SCALE)
    return np.asarray(np.exp(np.einsum("...i,...i->...", differences, differences) / -3))


def diffuse_evidence(positions: F64, colors: F32, sources: F64, sinks: F64) -> F64:
    """Return the probability that a random walk from each node ends at a source, not a sink.

    `positions` (M, 3) are in node spacings, and `colors` (M, 3) in log intensity. `sources` and the
    positive `sinks` are the (M,) weights of evidence for and against motion.
    """
    probabilities = np.zeros(len(positions))
    if not sources.any():
        return probabilities
    tree = KDTree(positions, compact_nodes=False, balanced_tree=False)
    i, j = tree.query_pairs(MAX_EDGE_LENGTH, output_type="ndarray").T
    weights = compute_color_similarity(colors[i], colors[j]) + _MIN_EDGE_WEIGHT
    adjacency = sparse.csr_array((weights, (i, j)), shape=(len(positions),) * 2)
    components = connected_components(adjacency, directed=False)[1]
    mask = np.bincount(components, sources)[components] > 0
    adjacency = adjacency[mask][:, mask]
    adjacency = adjacency + adjacency.T
    diagonal = adjacency.sum(1) + (sources + sinks)[mask]
    system, jacobi = sparse.diags_array(diagonal) - adjacency, sparse.diags_array(1 / diagonal)
    probabilities[mask] = cg(system, sources[mask], rtol=1e-3, M=jacobi)[0]
    return probabilities
