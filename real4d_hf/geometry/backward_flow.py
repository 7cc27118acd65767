"""Backward optical flow, by inverting the scene flow of the previous frame."""

from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, Bool
from real4d_hf.geometry.motion import PinholeCamera, SurfaceMap, derive_motion
from real4d_hf.geometry.surface_sampling import (
    MAX_RELATIVE_DEPTH_ERROR,
    MIN_TAP_WEIGHT,
    build_transfer_matrix,
    get_bilinear_tap,
    get_vector,
    is_in_image,
    sample_step,
    transfer_pixel,
)
from real4d_hf.kernels.jit import compile_kernel


class BackwardFlowMaps(NamedTuple):
    backward_flow: F32  # (H, W, 2) x and y in pixels; 0 where invalid
    backward_flow_valid: Bool  # (H, W)

    @classmethod
    def create_invalid(cls, shape: tuple[int, ...]) -> "BackwardFlowMaps":
        return cls(np.zeros((*shape, 2), np.float32), np.zeros(shape, bool))


def derive_backward_flow(
    depth: F32, camera: PinholeCamera, previous: SurfaceMap
) -> BackwardFlowMaps:
    """Return the flow from the (H, W) `depth` to `previous`, whose scene flow leads to that frame.

    A pixel is valid if `previous` shows its point, and has scene flow for it.
    """
    forward = build_transfer_matrix(previous.camera, camera)
    backward = build_transfer_matrix(camera, previous.camera)
    steps = _warp_dynamic_steps(previous.depth, previous.scene_flow, forward, depth)
    pixel_size = 1 / previous.camera.intrinsics[0, 0]
    _invert_steps(steps, depth, backward, previous.depth, previous.scene_flow, pixel_size)
    motion = derive_motion(SurfaceMap(depth, steps, camera), previous.camera)
    return BackwardFlowMaps(motion.flow, motion.flow_valid)


@compile_kernel
def _warp_dynamic_steps(depth: F32, scene_flow: F32, matrix: F64, next_depth: F32) -> F32:
    """Return for each pixel of `next_depth` the (H, W, 3) `scene_flow` of the nearest dynamic
    point that arrives on its surface, or 0."""
    steps = np.zeros((next_depth.shape[0], next_depth.shape[1], 3), np.float32)
    z_buffer = np.full(next_depth.shape, np.inf, np.float32)
    for row in range(depth.shape[0]):
        for column in range(depth.shape[1]):
            step = get_vector(scene_flow, row, column)
            if not (abs(step[0]) + abs(step[1]) + abs(step[2]) > 0 and depth[row, column] > 0):
                continue
            point = transfer_pixel(matrix, column + 0.5, row + 0.5, depth[row, column], step)
            if not is_in_image(point, next_depth):
                continue
            for tap in range(4):
                y, x, _ = get_bilinear_tap(point, tap, next_depth)
                is_on_surface = abs(point[2] / next_depth[y, x] - 1) < MAX_RELATIVE_DEPTH_ERROR
                if is_on_surface and point[2] < z_buffer[y, x]:
                    z_buffer[y, x] = point[2]
                    steps[y, x, 0], steps[y, x, 1], steps[y, x, 2] = step
    return steps


@compile_kernel
def _invert_steps(
    steps: F32,  # (H, W, 3) from `_warp_dynamic_steps`
    depth: F32,  # (H, W)
    matrix: F64,  # (3, 7) to the previous frame
    previous_depth: F32,
    previous_flow: F32,  # scene flow
    pixel_size: float,  # the width of a previous pixel at unit depth
) -> None:
    """Replace `steps` with the scene flow to the previous frame, or NaN if it is unknown.

    A pixel's point was either static or moved by its warped step. Exactly one of these two origins
    must lie on a surface of the previous frame that has that motion.
    """
    for row in range(depth.shape[0]):
        for column in range(depth.shape[1]):
            x, y, z = column + 0.5, row + 0.5, depth[row, column]
            a, b, c = get_vector(steps, row, column)
            result, match_count = (np.nan, np.nan, np.nan), 0
            hypothesis_count = (z > 0) * (2 if a != 0 or b != 0 or c != 0 else 1)
            for scale in range(hypothesis_count):
                expected = scale * a, scale * b, scale * c
                origin = transfer_pixel(matrix, x, y, z, (-scale * a, -scale * b, -scale * c))
                is_match, step = sample_step(
                    origin, expected, previous_depth, previous_flow, pixel_size, MIN_TAP_WEIGHT
                )
                if is_match:
                    result, match_count = step, match_count + 1
            for axis in range(3):
                steps[row, column, axis] = -result[axis] if match_count == 1 else np.nan
