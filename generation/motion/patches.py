"""Extract each node's surface patch in each view, and sample it in a pair of frames.

Lengths are in node spacings unless stated otherwise.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, I64, U8, Bool
from real4d_hf.generation.stereo.matching_cost import (
    COORDINATES_SIZE,
    LANE_INDICES,
    PATCH_RADIUS,
    PATCH_X,
    PATCH_Y,
    PackedImages,
    apply_matrix,
    sample_image,
    store_coordinates,
)
from real4d_hf.generation.stereo.views import StereoViews, locate_pixel
from real4d_hf.geometry.cameras import invert_pose
from real4d_hf.kernels import simd
from real4d_hf.kernels.jit import compile_inline, compile_kernel
from real4d_hf.kernels.simd import WIDTH, Lanes, gather_lanes, load, load_matrix, store
from real4d_hf.splats.model import GaussianModel

LOG_INTENSITY_NOISE = 1.5  # The expected difference between two images of one patch.
LOG_INTENSITIES = (95 * np.log1p(np.arange(256) / 20)).astype(np.float32)
"""On this scale an illumination change is an offset, which mean subtraction removes."""
_MAX_VIEWS = 8
_SURFACE_RADIUS = 1.1
_MAX_OFFSET = 1.5  # A sample that is farther from its node is on another surface.
_ZERO_POINT, _QUANTIZATION_STEP = 128, _MAX_OFFSET / 127
_MIN_VALID_SAMPLES = 10
_SLOT_SIZE = COORDINATES_SIZE + 3 * WIDTH  # A patch's coordinates, pixels and inverse depths.
SCRATCH_SIZE = 2 * _MAX_VIEWS * _SLOT_SIZE


class NodePatches(NamedTuple):
    """Lists the P patches of M nodes. Node m has the patches `starts[m]` to `starts[m + 1]`.

    Memory bandwidth limits the speed, so a sample is one number whose three bytes are its offsets
    from the node. An invalid sample is negative.
    """

    positions: F32  # (M, 3)
    starts: I64  # (M + 1,)
    views: I64  # (P,)
    samples: F32  # (P * WIDTH,)


class ImagePairs(NamedTuple):
    """Holds the images of all cameras at two consecutive frames."""

    current_images: PackedImages  # (V, h, w) of `compute_log_intensity`
    next_images: PackedImages
    scale: tuple[float, float]  # their width and height, relative to `next_depths`
    matrices: F32  # (V, 12) projections to the pixels of `next_depths`
    next_depths: F32  # (V, H, W)
    spacing: float  # in the units of `next_depths`
    intervals: F32  # (V,) between each camera's two images, in frames


def build_model_projections(model: GaussianModel, views: StereoViews, unit: float = 1) -> F32:
    """Return the (V, 12) projection matrices of `views` for model coordinates divided by `unit`."""
    w2c = invert_pose(np.stack(list(map(model.to_model_pose, views.c2w))))
    return np.asarray(views.intrinsics @ w2c[:, :3] / [1, 1, 1, unit], np.float32).reshape(-1, 12)


def compute_depth_residuals(points: F32, matrices: F32, depths: F32, unit: float = 1) -> F32:
    """Return (N, V) distances from the (N, 3) `points` back to each view's surface, or NaN.

    `unit` is the length of one unit of `points` in the units of the (V, H, W) `depths`.
    """
    residuals = np.full((len(points), len(depths)), np.nan, np.float32)
    points, depths = (np.ascontiguousarray(array, np.float32) for array in (points, depths))
    _fill_depth_residuals(points, matrices, depths, float(unit), residuals.ravel())
    return residuals


@compile_kernel
def _fill_depth_residuals(
    points: F32, matrices: F32, depths: F32, unit: float, result: F32
) -> None:
    view_count, height, width = depths.shape
    for start in range(0, len(points), WIDTH):
        i = simd.minimum(load(LANE_INDICES, 0), len(points) - 1 - start)
        px, py = gather_lanes(points, 3 * start, 3 * i), gather_lanes(points, 3 * start + 1, 3 * i)
        pz = gather_lanes(points, 3 * start + 2, 3 * i)
        for view in range(view_count):
            x, y, z = apply_matrix(load_matrix(matrices, view), px, py, pz, 1)
            inside, pixel = locate_pixel(x, y, z, height, width)
            depth = gather_lanes(depths, view * height * width, pixel)
            valid, offset = inside & (depth > 0), start * view_count + view
            simd.scatter_lanes(result, offset, i * view_count, depth / unit - z, valid)


def extract_node_patches(
    positions: F32,
    visible: Bool,
    matrices: F32,
    depths: F32,
    spacing: float,
    max_views: int = _MAX_VIEWS,
) -> NodePatches:
    """Return patches on the (V, H, W) `depths`, where the (M, V) `visible` is true for a node.

    `spacing` is in the units of `depths`.
    """
    # Each node draws its own subset of the views, so that neighbors complement each other.
    keys = np.where(visible, np.random.default_rng(0).random(visible.shape), 2)
    nodes, views = np.nonzero(visible & (keys.argsort(1).argsort(1) < max_views))
    inverses = np.linalg.inv(matrices.reshape(-1, 3, 4)[:, :, :3]).astype(np.float32)
    samples = np.empty(len(views) * WIDTH, np.float32)
    is_kept = _fill_samples(positions[nodes], views, matrices, inverses, depths, spacing, samples)
    starts = np.searchsorted(nodes[is_kept], np.arange(len(positions) + 1))
    return NodePatches(positions, starts, views[is_kept], samples[: starts[-1] * WIDTH])


@compile_kernel
def _fill_samples(
    centers: F32,
    views: I64,
    matrices: F32,
    inverses: F32,
    depths: F32,
    spacing: float,
    samples: F32,
) -> Bool:
    """Write the patches that have enough valid samples to `samples`, and return their mask."""
    _, height, width = depths.shape
    is_kept, offset = np.zeros(len(views), np.bool_), 0
    for patch, view in enumerate(views):
        center, inverse = centers[patch], inverses[view]
        x, y, z = apply_matrix(load_matrix(matrices, view), center[0], center[1], center[2], 1)
        pixel_size = z * math.sqrt(inverse[0, 0] ** 2 + inverse[1, 0] ** 2 + inverse[2, 0] ** 2)
        scale = _SURFACE_RADIUS / pixel_size / PATCH_RADIUS
        u, v = x / z + scale * load(PATCH_X, 0), y / z + scale * load(PATCH_Y, 0)
        inside, index = locate_pixel(u, v, simd.fill_lanes(1), height, width)
        depth = gather_lanes(depths, view * height * width, index) / spacing
        du, dv, dw = u * depth - x, v * depth - y, depth - z
        dx = inverse[0, 0] * du + inverse[0, 1] * dv + inverse[0, 2] * dw
        dy = inverse[1, 0] * du + inverse[1, 1] * dv + inverse[1, 2] * dw
        dz = inverse[2, 0] * du + inverse[2, 1] * dv + inverse[2, 2] * dw
        valid = inside & (dx * dx + dy * dy + dz * dz < _MAX_OFFSET**2)
        if simd.sum_lanes(simd.where(valid, 1, 0)) >= _MIN_VALID_SAMPLES:
            code = _quantize_offset(dx) + 256 * (_quantize_offset(dy) + 256 * _quantize_offset(dz))
            store(samples, offset, simd.where(valid, code, -(_ZERO_POINT * (1 + 256 + 256**2))))
            is_kept[patch], offset = True, offset + WIDTH
    return is_kept


@compile_inline
def _quantize_offset(offset: Lanes) -> Lanes:
    return simd.floor(offset / _QUANTIZATION_STEP + (_ZERO_POINT + 0.5))


@compile_inline
def decode_samples(patches: NodePatches, patch: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return the x, y and z offsets of the samples of `patch`, and 1 where a sample is valid."""
    code = load(patches.samples, patch * WIDTH)
    xyz = simd.absolute(code)
    yz, z = simd.floor(xyz * (1 / 256)), simd.floor(xyz * (1 / 256**2))
    x, y = xyz - 256 * yz, yz - 256 * z
    valid, step = simd.where(code > 0, 1, 0), _QUANTIZATION_STEP
    return (x - _ZERO_POINT) * step, (y - _ZERO_POINT) * step, (z - _ZERO_POINT) * step, valid


def compute_log_intensity(image: U8, sigma: float) -> F32:
    """Return the (H, W) log intensity of the RGB `image`, blurred by `sigma` pixels."""
    gray = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), LOG_INTENSITIES)
    return np.asarray(cv2.GaussianBlur(gray, (0, 0), sigma), np.float32)


@compile_inline
def project_samples(
    pairs: ImagePairs, view: int, x: Lanes, y: Lanes, z: Lanes, scratch: F32, slot: int
) -> None:
    """Project the points `x`, `y`, `z` into `slot` of `scratch`, for a later `sample_patch`."""
    offset, (scale_x, scale_y) = slot * _SLOT_SIZE, pairs.scale
    u, v, depth = apply_matrix(load_matrix(pairs.matrices, view), x, y, z, 1)
    inverse_depth = 1 / depth
    u, v = u * inverse_depth, v * inverse_depth
    store_coordinates(pairs.current_images, u * scale_x - 0.5, v * scale_y - 0.5, scratch, offset)
    store(scratch, offset + COORDINATES_SIZE, u)
    store(scratch, offset + COORDINATES_SIZE + WIDTH, v)
    store(scratch, offset + COORDINATES_SIZE + 2 * WIDTH, inverse_depth)


@compile_inline
def sample_patch(
    pairs: ImagePairs, images: PackedImages, view: int, scratch: F32, slot: int
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return the intensity at the points in `slot`, and its derivatives by their x, y and z."""
    offset, (scale_x, scale_y) = slot * _SLOT_SIZE, pairs.scale
    m, pixel_offset = load_matrix(pairs.matrices, view), offset + COORDINATES_SIZE
    intensity, du, dv = sample_image(images, view, scratch, offset)
    inverse_depth = load(scratch, pixel_offset + 2 * WIDTH)
    du, dv = du * scale_x * inverse_depth, dv * scale_y * inverse_depth
    dw = du * load(scratch, pixel_offset) + dv * load(scratch, pixel_offset + WIDTH)
    dx, dy = du * m[0] + dv * m[4] - dw * m[8], du * m[1] + dv * m[5] - dw * m[9]
    return intensity, dx, dy, du * m[2] + dv * m[6] - dw * m[10]
