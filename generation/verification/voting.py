"""Let each view vote on 3D points with the labels of the pixels that they project to."""

from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, U8
from real4d_hf.generation.stereo.matching_cost import apply_matrix
from real4d_hf.generation.stereo.views import locate_pixel
from real4d_hf.generation.verification.photometric import LABEL_COUNT, SURFACE_TOLERANCE
from real4d_hf.kernels import simd
from real4d_hf.kernels.jit import compile_inline, compile_kernel
from real4d_hf.kernels.simd import (
    WIDTH,
    absolute,
    any_lane,
    gather_lanes,
    load,
    load_item,
    load_matrix,
    store,
)

ROW_COUNT = 2 * LABEL_COUNT + 4  # The fields of `PointVotes`, stacked.
_COLOR_TOLERANCE = 0.15  # A point this far behind a pixel's surface may still contribute its color.


class VotingInputs(NamedTuple):
    """Holds `LabeledDepthMaps` in the kernels' layout, with the origin at the first camera."""

    depths: F32  # (V, H, W)
    labels: U8  # (V, H, W)
    color_votes: F32  # (V, H, W)
    matrices: F32  # (V, 12) projection matrices
    centers: F32  # (V * 3)
    view_count: int
    height: int
    width: int


@compile_inline
def accumulate_batch(inputs: VotingInputs, points: F32, sums: F32, start: int, count: int) -> None:
    """Add the votes on `WIDTH` `points` from index `start` to the (`ROW_COUNT`, `count`) `sums`."""
    px, py = load(points, start), load(points, count + start)
    pz = load(points, 2 * count + start)
    rx, ry, rz = simd.zeros_like(px), simd.zeros_like(px), simd.zeros_like(px)
    color = simd.zeros_like(px)
    for view in range(inputs.view_count):
        x, y, z = apply_matrix(load_matrix(inputs.matrices, view), px, py, pz, 1)
        inside, pixel = locate_pixel(x, y, z, inputs.height, inputs.width)
        if any_lane(inside):
            offset = view * inputs.height * inputs.width
            residual = gather_lanes(inputs.depths, offset, pixel) / z - 1
            on_surface = inside & (absolute(residual) < SURFACE_TOLERANCE)
            in_front = inside & (residual > SURFACE_TOLERANCE)
            label = gather_lanes(inputs.labels, offset, pixel)
            row = simd.where(on_surface, label, simd.where(in_front, label + LABEL_COUNT, -1.0))
            for k in range(2 * LABEL_COUNT):
                vote = simd.where(row == k, 1.0, 0.0)
                store(sums, k * count + start, load(sums, k * count + start) + vote)
            is_exposed = inside & (residual > -_COLOR_TOLERANCE)
            color += simd.where(is_exposed, gather_lanes(inputs.color_votes, offset, pixel), 0.0)
            x = px - load_item(inputs.centers, 3 * view)
            y = py - load_item(inputs.centers, 3 * view + 1)
            z = pz - load_item(inputs.centers, 3 * view + 2)
            scale = simd.where(on_surface, 1.0 / simd.sqrt(x * x + y * y + z * z), 0.0)
            rx, ry, rz = rx + x * scale, ry + y * scale, rz + z * scale
    store(sums, 2 * LABEL_COUNT * count + start, rx)
    store(sums, (2 * LABEL_COUNT + 1) * count + start, ry)
    store(sums, (2 * LABEL_COUNT + 2) * count + start, rz)
    store(sums, (2 * LABEL_COUNT + 3) * count + start, color)


@compile_kernel
def sum_votes(inputs: VotingInputs, points: F32) -> F32:
    """Return the (`ROW_COUNT`, N) votes on the (3, N) `points`. N is a multiple of `WIDTH`."""
    sums = np.zeros((ROW_COUNT, points.shape[1]), np.float32)
    for start in range(0, points.shape[1], WIDTH):
        accumulate_batch(inputs, points, sums, start, points.shape[1])
    return sums
