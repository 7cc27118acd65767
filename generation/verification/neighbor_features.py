"""Compare pixels with the surfaces around them, as features for `confidence`.

Background that has taken an object's depth has the color of the surface behind it, and the other
views match as well at that surface's depth.
"""

import numpy as np

from real4d_hf.core.arrays import F32, I64, Bool
from real4d_hf.generation.stereo.pixel_cost import (
    PRIOR_COST,
    PixelInputs,
    compute_color_weight,
    compute_pixel_cost,
    get_spiral_offsets,
)
from real4d_hf.generation.verification.photometric import SURFACE_TOLERANCE
from real4d_hf.kernels.jit import compile_kernel

_NEAR_OFFSETS, _FAR_OFFSETS = get_spiral_offsets(7, 24), get_spiral_offsets(20, 24)
_FRACTION_COUNT = 7
_OTHER_SURFACE, _SAME_SURFACE = 0.08, 0.025  # relative differences in inverse depth
_MAX_MARGIN = 0.6  # This is also the margin of a pixel without a second surface nearby.


def describe_neighbors(
    rig: PixelInputs, planes: F32, is_matched: Bool, rows: I64, columns: I64
) -> F32:
    """Return (17, N) features for N pixels of the reference view, which has (H, W, 3) `planes`."""
    fractions = [
        _count_neighbors(rig, planes, is_matched, rows, columns, offsets)
        for offsets in (_NEAR_OFFSETS, _FAR_OFFSETS)
    ]
    return np.hstack([*fractions, _compare_surfaces(rig, planes, rows, columns, _NEAR_OFFSETS)]).T


@compile_kernel
def _count_neighbors(
    rig: PixelInputs, planes: F32, is_matched: Bool, rows: I64, columns: I64, offsets: I64
) -> F32:
    """Return (N, 7) square roots of fractions of each pixel's neighbors at the (2, K) `offsets`.

    Of those with a similar color: behind its tangent plane, in front of it, off both that plane and
    its depth, behind its depth, and matched on its plane. Of all: matched on it, and similar.
    """
    image, (height, width) = rig.images[rig.reference], is_matched.shape
    features, count = np.empty((len(rows), _FRACTION_COUNT), np.float32), offsets.shape[1]
    for i in range(len(rows)):
        y, x = rows[i], columns[i]
        scale = 1 / (_OTHER_SURFACE * planes[y, x, 0])
        q, a, b = scale * planes[y, x, 0], scale * planes[y, x, 1], scale * planes[y, x, 2]
        behind = in_front = apart = deeper = similar_matches = matches = total = 0.0
        for k in range(count):
            dx, dy = offsets[0, k], offsets[1, k]
            v, u = y + dy, x + dx
            if 0 <= v < height and 0 <= u < width:
                weight = compute_color_weight(image, y, x, v, u)
                step = scale * planes[v, u, 0] - q
                residual = step - a * dx - b * dy
                match = is_matched[v, u] * max(
                    1 - abs(residual) * _OTHER_SURFACE / _SAME_SURFACE, 0
                )
                behind += weight * min(max(-residual, 0.0), 1.0)
                in_front += weight * min(max(residual, 0.0), 1.0)
                apart += weight * min(abs(step), abs(residual), 1.0)
                deeper += weight * min(max(-step, 0.0), 1.0)
                similar_matches += weight * match
                matches, total = matches + match, total + weight
        for k, value in enumerate((behind, in_front, apart, deeper, similar_matches)):
            features[i, k] = value / (total + 0.3)
        features[i, 5], features[i, 6] = matches / count, total / count
    return np.sqrt(features)


@compile_kernel
def _compare_surfaces(rig: PixelInputs, planes: F32, rows: I64, columns: I64, offsets: I64) -> F32:
    """Return (N, 3): each pixel's cost at its depth, and how much more it costs on the surfaces
    behind and in front of it, among its neighbors at the (2, K) `offsets`."""
    features, (height, width, _) = np.full((len(rows), 3), _MAX_MARGIN, np.float32), planes.shape
    for i in range(len(rows)):
        y, x = rows[i], columns[i]
        q = planes[y, x, 0]
        tolerance = max(SURFACE_TOLERANCE * q, rig.noise)
        farthest = nearest = np.float64(q)
        for k in range(offsets.shape[1]):
            dx, dy = offsets[0, k], offsets[1, k]
            v, u = y + dy, x + dx
            if 0 <= v < height and 0 <= u < width and planes[v, u, 0] > 0:
                other = planes[v, u, 0] - planes[v, u, 1] * dx - planes[v, u, 2] * dy
                farthest, nearest = min(farthest, other), max(nearest, other)
        features[i, 0] = cost = compute_pixel_cost(rig, y, x, q, tolerance, PRIOR_COST)
        for k, other in enumerate((farthest, nearest)):
            if abs(other - q) > _OTHER_SURFACE * q:
                margin = (
                    compute_pixel_cost(rig, y, x, max(other, 0.0), tolerance, PRIOR_COST) - cost
                )
                features[i, 1 + k] = min(margin, _MAX_MARGIN)
    return features
