"""The occlusion mask of forward flow, from the depth of the frame that the flow points to."""

from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, U8, Bool
from real4d_hf.geometry.motion import PinholeCamera, SurfaceMap
from real4d_hf.geometry.surface_sampling import (
    MAX_RELATIVE_DEPTH_ERROR,
    MIN_TAP_WEIGHT,
    Vector,
    build_transfer_matrix,
    get_bilinear_tap,
    get_vector,
    is_in_image,
    transfer_pixel,
)
from real4d_hf.kernels.jit import compile_inline, compile_kernel

_UNKNOWN, _VISIBLE, _OCCLUDED = range(3)
_MIN_OCCLUDER_DISTANCE = 0.04
"""An occluder is nearer than the point by this fraction of its depth, which noise rarely is."""
_MIN_OCCLUDER_WEIGHT = 0.9
"""A point is occluded if pixels with this total bilinear weight occlude it."""
_MIN_SURFACE_WEIGHT = 0.25
"""A point that no pixel occludes is visible if pixels with this weight show its surface."""


class OcclusionMaps(NamedTuple):
    flow_occluded: Bool  # (H, W) false where `flow_occluded_valid` is false
    flow_occluded_valid: Bool  # (H, W) a subset of `flow_valid`

    @classmethod
    def create_invalid(cls, shape: tuple[int, ...]) -> "OcclusionMaps":
        return cls(np.zeros(shape, bool), np.zeros(shape, bool))


def derive_occlusion(
    surface: SurfaceMap, flow_valid: Bool, next_depth: F32, next_camera: PinholeCamera
) -> OcclusionMaps:
    """Return which points of `surface`, after its scene flow, `next_camera` does not see.

    The label is invalid outside the (H, W) `flow_valid`, and where `next_depth` cannot decide it.
    """
    matrix = build_transfer_matrix(surface.camera, next_camera)
    labels = _classify_pixels(surface.depth, surface.scene_flow, flow_valid, matrix, next_depth)
    return OcclusionMaps(labels == _OCCLUDED, labels != _UNKNOWN)


@compile_inline
def _classify_point(point: Vector, depth: F32) -> int:
    """Return the label of the x, y and z-depth `point` in the view of the (H, W) `depth`."""
    if not is_in_image(point, depth):
        return _OCCLUDED
    valid_weight = surface_weight = nearer_weight = occluder_weight = mean_ratio = 0.0
    for tap in range(4):
        row, column, weight = get_bilinear_tap(point, tap, depth)
        if weight < MIN_TAP_WEIGHT or not depth[row, column] > 0:
            continue
        ratio = point[2] / depth[row, column]
        valid_weight += weight
        mean_ratio += weight * ratio  # exact on a plane, even at a grazing angle
        surface_weight += weight * (abs(ratio - 1) < MAX_RELATIVE_DEPTH_ERROR)
        nearer_weight += weight * (ratio >= 1 + MAX_RELATIVE_DEPTH_ERROR)
        occluder_weight += weight * (ratio > 1 + _MIN_OCCLUDER_DISTANCE)
    if occluder_weight >= _MIN_OCCLUDER_WEIGHT:
        return _OCCLUDED
    if nearer_weight == 0 and surface_weight >= _MIN_SURFACE_WEIGHT:
        return _VISIBLE
    is_on_surface = abs(mean_ratio / valid_weight - 1) < MAX_RELATIVE_DEPTH_ERROR
    return _VISIBLE if is_on_surface and valid_weight > 1 - 3 * MIN_TAP_WEIGHT else _UNKNOWN


@compile_kernel
def _classify_pixels(
    depth: F32, scene_flow: F32, flow_valid: Bool, matrix: F64, next_depth: F32
) -> U8:
    labels = np.full(depth.shape, _UNKNOWN, np.uint8)
    for row in range(depth.shape[0]):
        for column in range(depth.shape[1]):
            if flow_valid[row, column]:
                step = get_vector(scene_flow, row, column)
                point = transfer_pixel(matrix, column + 0.5, row + 0.5, depth[row, column], step)
                labels[row, column] = _classify_point(point, next_depth)
    return labels
