"""Transfer of pixels between views, and sampling of depth and scene flow, for Numba kernels."""

import numpy as np

from real4d_hf.core.arrays import F32, F64
from real4d_hf.geometry.motion import PinholeCamera, compute_view_transfer
from real4d_hf.kernels.jit import compile_inline

type Vector = tuple[float, float, float]

MAX_RELATIVE_DEPTH_ERROR = 0.02
"""A point is on a frame's surface if their relative depth difference is less than this."""
MIN_TAP_WEIGHT = 0.01
"""A lower bilinear weight is negligible, as in a static view of a static point."""
_MAX_STEP_CHANGE, _MAX_STEP_CHANGE_PIXELS = 0.5, 1.0
"""A step that changes by more than this fraction, plus these pixels, belongs to another surface."""


def build_transfer_matrix(source: PinholeCamera, target: PinholeCamera) -> F64:
    """Return the (3, 7) matrix with which `transfer_pixel` maps `source` to `target`."""
    return np.column_stack(compute_view_transfer(source, target))


@compile_inline
def _compute_norm(x: float, y: float, z: float) -> float:
    return float(np.sqrt(x * x + y * y + z * z))


@compile_inline
def transfer_pixel(matrix: F64, x: float, y: float, depth: float, step: Vector) -> Vector:
    """Return the x, y and z-depth in the target view of pixel (x, y), displaced by `step`."""
    u = _transfer_coordinate(matrix, 0, x, y, depth, step)
    v = _transfer_coordinate(matrix, 1, x, y, depth, step)
    z = _transfer_coordinate(matrix, 2, x, y, depth, step)
    return u / z, v / z, z


@compile_inline
def _transfer_coordinate(m: F64, k: int, x: float, y: float, depth: float, step: Vector) -> float:
    static_term = (m[k, 0] * x + m[k, 1] * y + m[k, 2]) * depth + m[k, 3]
    return float(static_term + m[k, 4] * step[0] + m[k, 5] * step[1] + m[k, 6] * step[2])


@compile_inline
def get_vector(vectors: F32, row: int, column: int) -> Vector:
    return vectors[row, column, 0], vectors[row, column, 1], vectors[row, column, 2]


@compile_inline
def is_in_image(point: Vector, depth: F32) -> bool:
    """Return whether the x, y and z-depth `point` is in the view of the (H, W) `depth`."""
    x, y, z = point
    return bool(z > 0 and 0 <= x < depth.shape[1] and 0 <= y < depth.shape[0])


@compile_inline
def get_bilinear_tap(point: Vector, tap: int, depth: F32) -> tuple[int, int, float]:
    """Return the row, column and weight of the pixel `tap`, from 0 to 3, around `point`."""
    x, y = max(point[0] - 0.5, 0.0), max(point[1] - 0.5, 0.0)
    row, column = int(y) + tap // 2, int(x) + tap % 2
    weight = (1 - abs(y - row)) * (1 - abs(x - column))
    return min(row, depth.shape[0] - 1), min(column, depth.shape[1] - 1), weight


@compile_inline
def sample_step(
    point: Vector,  # x, y and z-depth
    expected: Vector,  # the approximate scene flow of `point`
    depth: F32,  # (H, W)
    flow: F32,  # (H, W, 3) scene flow
    pixel_size: float,  # the width of a pixel at unit depth
    min_weight: float,  # pixels with a lower bilinear weight are ignored
) -> tuple[bool, Vector]:
    """Return whether `point` is on a surface that moves as `expected`, and its bilinear `flow`."""
    failure = False, (np.nan, np.nan, np.nan)
    if not is_in_image(point, depth):
        return failure
    speed = _compute_norm(expected[0], expected[1], expected[2])
    max_change = _MAX_STEP_CHANGE * speed + _MAX_STEP_CHANGE_PIXELS * pixel_size * point[2]
    total = inverse_depth = x = y = z = 0.0
    for tap in range(4):
        row, column, weight = get_bilinear_tap(point, tap, depth)
        if weight < min_weight:
            continue
        a, b, c = get_vector(flow, row, column)
        if not depth[row, column] > 0 or (a != 0 or b != 0 or c != 0) != (speed > 0):
            return failure
        change = a - expected[0], b - expected[1], c - expected[2]
        if speed > 0 and not _compute_norm(change[0], change[1], change[2]) < max_change:
            return failure
        total += weight
        inverse_depth += weight / depth[row, column]  # exact on a plane
        x, y, z = x + weight * a, y + weight * b, z + weight * c
    if not abs(point[2] * inverse_depth / total - 1) < MAX_RELATIVE_DEPTH_ERROR:
        return failure
    return True, (x / total, y / total, z / total)
