"""Describe a rig's cameras at one resolution, and test their depth maps for consistency."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, I64, U8, Bool, Size
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.stereo.matching_cost import LANE_INDICES, apply_matrix
from real4d_hf.geometry.cameras import (
    build_intrinsics,
    build_projection_matrix,
    get_pixel_centers,
    unproject_pixels,
)
from real4d_hf.geometry.windows import CropWindow, limit_pixel_count
from real4d_hf.kernels import simd
from real4d_hf.kernels.jit import compile_inline, compile_kernel
from real4d_hf.kernels.simd import WIDTH, Lanes, gather_lanes, scatter_lanes

# Kernels use array coordinates, in which pixel centers are integers.
_PIXEL_TO_ARRAY = build_intrinsics(1, 1, -0.5, -0.5)
_DISPARITY_NOISE_PIXELS = 0.2
"""Two matches of one point may differ by this disparity between adjacent cameras."""


class ConsistencyTotals(NamedTuple):
    consistent: int
    free_space_violations: int


class ConsistencyCounts(NamedTuple):
    """Holds (H, W) counts of other views for the 3D point of each pixel."""

    consistent: U8
    free_space_violations: U8  # the view's surface is behind the point
    in_view: U8  # the point projects into the image, even if it is occluded


@dataclass(frozen=True)
class StereoViews:
    """Describes V pinhole cameras whose images have the same `size`."""

    intrinsics: F64  # (V, 3, 3)
    c2w: F64  # (V, 4, 4)
    size: Size
    gpu: str | None = None  # The matching device. With None, Triton is never imported.

    @classmethod
    def from_cameras(cls, cameras: Sequence[CachedView], device: str = "cpu") -> "StereoViews":
        intrinsics = np.stack([camera.intrinsics for camera in cameras])
        c2w = np.stack([camera.c2w for camera in cameras])
        return cls(intrinsics, c2w, cameras[0].size, None if device == "cpu" else device)

    def __len__(self) -> int:
        return len(self.c2w)

    def with_size(self, size: Size) -> "StereoViews":
        window = CropWindow.from_full_image(self.size, size)
        return StereoViews(window.transform_intrinsics(self.intrinsics), self.c2w, size, self.gpu)

    def with_max_pixels(self, max_pixels: float) -> "StereoViews":
        """Return the same cameras with at most about `max_pixels` pixels per image."""
        return self.with_size(limit_pixel_count(self.size, max_pixels))

    @cached_property
    def warps(self) -> F32:
        """Return (V, V, 12) matrices: [i, j] maps (x, y, 1, inverse depth) in view i to view j."""
        intrinsics = _PIXEL_TO_ARRAY @ self.intrinsics
        unprojection = np.tile(np.eye(4), (len(self), 1, 1))
        unprojection[:, :3, :3] = np.linalg.inv(intrinsics)
        projection = build_projection_matrix(intrinsics, self.c2w)
        warps = projection[None] @ (self.c2w @ unprojection)[:, None]
        return np.ascontiguousarray(warps.reshape(len(self), len(self), 12), np.float32)

    @cached_property
    def distances(self) -> F64:
        """Return the (V, V) distances between the camera centers."""
        return np.asarray(np.linalg.norm(self.c2w[:, None, :3, 3] - self.c2w[:, :3, 3], axis=-1))

    @cached_property
    def median_baseline(self) -> float:
        """Return the median distance from a camera to the nearest one at another position."""
        is_distinct = self.distances > 1e-3 * self.distances.max()
        return float(np.median(np.where(is_distinct, self.distances, np.inf).min(1)))

    @cached_property
    def inverse_depth_noise(self) -> float:
        """Return the change of inverse depth that matching cannot resolve."""
        focal = float(self.intrinsics[:, [0, 1], [0, 1]].mean())
        return _DISPARITY_NOISE_PIXELS / (focal * self.median_baseline)

    def compute_tolerances[T: (F32, F64)](self, depth: T, tolerance: float) -> T:
        """Return the relative `tolerance` at each `depth`, widened where disparity limits it."""
        return np.asarray(np.maximum(depth * self.inverse_depth_noise, tolerance))

    def select_source_views(self, view: int, count: int) -> I64:
        """Return the `count` views closest to `view` in pose. Those without a baseline are last."""
        angles = np.arccos((self.c2w[:, :3, 2] @ self.c2w[view, :3, 2]).clip(-1, 1))
        costs = self.distances[view] / self.median_baseline + 2 * angles
        costs += 100 * (self.distances[view] < 0.2 * self.median_baseline)
        order = np.argsort(costs)
        return np.asarray(order[order != view][:count], np.int64)

    def unproject_pixels(self, view: int, depth: F32, mask: Bool) -> F64:
        """Return the (N, 3) world points of the pixels of `depth` that `mask` selects."""
        pixels = np.argwhere(mask)[:, ::-1].astype(np.float64) + 0.5
        return unproject_pixels(pixels, depth[mask], self.intrinsics[view], self.c2w[view])

    def compute_normals(self, view: int, planes: F32, mask: Bool) -> F64:
        """Return the (N, 3) world unit normals of the `planes` that `mask` selects."""
        rows, columns = np.nonzero(mask)
        q, a, b = planes[mask].T
        coefficients = np.stack([a, b, q - a * (columns + 0.5) - b * (rows + 0.5)], -1)
        normals = coefficients @ self.intrinsics[view] @ self.c2w[view, :3, :3].T
        return np.asarray(normals / np.linalg.norm(normals, axis=-1, keepdims=True).clip(1e-12))

    def project_plane(self, view: int, world_plane: F64) -> F32:
        """Return (H, W, 3) inverse depth and gradients for `world_plane` (n, d): n . x + d = 0."""
        local = world_plane @ self.c2w[view]
        a, b, c = -local[:3] @ np.linalg.inv(self.intrinsics[view]) / (local[3] or 1e-9)
        planes = np.empty((*self.size, 3), np.float32)
        planes[..., 0], planes[..., 1:] = get_pixel_centers(self.size) @ [a, b] + c, (a, b)
        return planes

    def count_consistent_views(
        self, view: int, depth: F32, depths: F32, tolerance: float
    ) -> ConsistencyCounts:
        """Compare the (H, W) `depth` of `view` with the other views of the (V, H, W) `depths`."""
        depth, depths = (np.ascontiguousarray(array, np.float32) for array in (depth, depths))
        noise = self.inverse_depth_noise
        counts = _compare_depths(self.warps[view], view, depth, depths, tolerance, noise, 3)
        return ConsistencyCounts(*counts)

    def count_consistent_pixels(
        self, view: int, depths: F32, source_views: I64, tolerance: float
    ) -> ConsistencyTotals:
        """Compare `depths` between `view` and `source_views`, summed over pixels and sources."""
        warps, depths = self.warps[view, source_views], np.ascontiguousarray(depths, np.float32)
        counts = _compare_depths(warps, -1, depths[view], depths[source_views], tolerance, 0.0, 1)
        return ConsistencyTotals(int(counts[0].sum()), int(counts[1].sum()))


@compile_inline
def locate_pixel(x: Lanes, y: Lanes, z: Lanes, height: int, width: int) -> tuple[Lanes, Lanes]:
    """Return whether the homogeneous `x`, `y`, `z` is in the image, and its flat index or 0."""
    x, y = x / z, y / z
    inside = (z > 0) & (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return inside, simd.where(inside, simd.floor(y) * width + simd.floor(x), 0.0)


@compile_kernel
def _compare_depths(
    warps: F32,
    view: int,
    depth: F32,
    source_depths: F32,
    min_tolerance: float,
    inverse_depth_noise: float,
    margin: int,
) -> U8:
    """Return the stacked `ConsistencyCounts`. A violation exceeds `margin` times the tolerance."""
    height, width = depth.shape
    counts = np.zeros(3 * depth.size, np.uint8)
    max_index = depth.size - 1 - (depth.size >> 23)  # a float32 index rounds in a huge image
    for y in range(height):
        for left in range(0, width, WIDTH):
            x = simd.minimum(simd.load(LANE_INDICES, 0) + left, width - 1)
            z = gather_lanes(depth, y * width, x)
            if not simd.any_lane(z > 0):
                continue
            consistent = violations = in_view = simd.fill_lanes(0)
            tolerance = simd.maximum(z * inverse_depth_noise, min_tolerance)
            for source in range(len(source_depths)):
                u, v, w = apply_matrix(warps[source], x * z, y * z, z, 1)
                inside, pixel = locate_pixel(u + w / 2, v + w / 2, w, height, width)
                if source == view or not simd.any_lane(inside):
                    continue
                index = simd.minimum(pixel, max_index)
                residual = gather_lanes(source_depths, source * depth.size, index) / w - 1
                consistent += simd.where(inside & (simd.absolute(residual) < tolerance), 1, 0)
                violations += simd.where(inside & (residual > margin * tolerance), 1, 0)
                in_view += simd.where(inside, 1, 0)
            for k, count in enumerate((consistent, violations, in_view)):
                offset = k * depth.size + y * width
                scatter_lanes(counts, offset, x, simd.minimum(count, 255), z > 0)
    return counts.reshape(3, height, width)
