"""Composition of scene flow over several frames, by advecting each point through them."""

from collections.abc import Iterable

import numpy as np

from real4d_hf.core.arrays import F32, F64
from real4d_hf.geometry.motion import SurfaceMap
from real4d_hf.geometry.surface_sampling import (
    build_transfer_matrix,
    get_vector,
    sample_step,
    transfer_pixel,
)
from real4d_hf.kernels.jit import compile_kernel


def compose_scene_flow(first: SurfaceMap, intermediates: Iterable[SurfaceMap]) -> F32:
    """Return the (H, W, 3) scene flow from `first` to the frame after the last of `intermediates`.

    A point becomes NaN when an intermediate frame occludes it, has no motion for it, or changes its
    step so much that another surface may have replaced it.
    """
    displacement, step = first.scene_flow.copy(), first.scene_flow.copy()
    for depth, scene_flow, camera in intermediates:
        pixel_size = 1 / camera.intrinsics[0, 0]
        matrix = build_transfer_matrix(first.camera, camera)
        _advect_points(first.depth, displacement, step, matrix, depth, scene_flow, pixel_size)
    return displacement


@compile_kernel
def _advect_points(
    source_depth: F32,  # (H, W) the first frame's depth
    displacements: F32,  # (H, W, 3) accumulated since the first frame
    steps: F32,  # (H, W, 3) each point's last step
    matrix: F64,  # (3, 7)
    depth: F32,  # (H, W) of the current frame
    flow: F32,  # (H, W, 3) its scene flow
    pixel_size: float,  # the width of one of its pixels at unit depth
) -> None:
    for row in range(source_depth.shape[0]):
        for column in range(source_depth.shape[1]):
            start, displacement = source_depth[row, column], get_vector(displacements, row, column)
            point = transfer_pixel(matrix, column + 0.5, row + 0.5, start, displacement)
            step = np.nan, np.nan, np.nan
            if start > 0:
                last_step = get_vector(steps, row, column)
                step = sample_step(point, last_step, depth, flow, pixel_size, 0.0)[1]
            for axis in range(3):
                steps[row, column, axis] = step[axis]
                displacements[row, column, axis] += step[axis]
