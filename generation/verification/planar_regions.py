"""Confirm textureless planes where confirmed points enclose them (planar completion)."""

import cv2
import numpy as np
from scipy.linalg import null_space
from scipy.spatial import ConvexHull, QhullError

from real4d_hf.core.arrays import F32, F64, I64, U8, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.stereo.plane_fill import TexturelessRegions, is_textureless
from real4d_hf.generation.stereo.pyramid import estimate_planes
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.verification.photometric import (
    CONFIRMED,
    SURFACE_TOLERANCE,
    UNKNOWN,
)
from real4d_hf.kernels.jit import compile_inline, compile_kernel

_PLANE_TOLERANCE = 0.02  # of the depth
_DIRECTIONS = ((1, 0), (0, 1), (1, 1), (-1, 1))
_LINE_ITERATIONS = 3
_MIN_INTENSITY = 20  # A dark region also looks textureless, but may have any geometry.
_MIN_INLIER_FRACTION = 0.7  # of a region's boundary points
_MIN_COMPONENT_FRACTION = 0.001  # of an image
_MIN_RELIABLE_FRACTION = 0.25  # of a connected component


def remove_spurious_components(views: StereoViews, images: U8, depths: F32, labels: U8) -> U8:
    """Return the (V, H, W) `labels` without the confirmed components that may be false matches.

    Those are tiny, or textureless and confirmed by no other view. One false match on a textureless
    wall would otherwise confirm everything between itself and the wall's edge.
    """
    is_confirmed = labels == CONFIRMED
    depths = depths * is_confirmed

    def find_spurious_pixels(view: int) -> Bool:
        counts = views.count_consistent_views(view, depths[view], depths, SURFACE_TOLERANCE)
        is_reliable = (counts.consistent > 0) | ~is_textureless(images[view].astype(np.float32))
        _, components = cv2.connectedComponents(is_confirmed[view].view(np.uint8))
        areas = np.bincount(components.ravel())
        reliable_areas = np.bincount(components.ravel(), is_reliable.ravel())
        is_tiny = areas < _MIN_COMPONENT_FRACTION * components.size
        return np.asarray((is_tiny | (reliable_areas < _MIN_RELIABLE_FRACTION * areas))[components])

    is_spurious = np.stack(list(map_in_threads(find_spurious_pixels, range(len(views)))))
    return np.where(is_confirmed & is_spurious, np.uint8(UNKNOWN), labels)


def confirm_collinear_pixels(image: U8, depth: F32, labels: U8) -> U8:
    """Return one view's `labels`, confirmed also on 3D lines between two confirmed points."""
    eligible = _find_eligible_pixels(image, labels)
    confirmed = _fill_line_segments(depth, labels == CONFIRMED, eligible, np.flatnonzero(eligible))
    return np.where(confirmed, np.uint8(CONFIRMED), labels)


def confirm_enclosed_planes(views: StereoViews, images: U8, depths: F32, labels: U8) -> U8:
    """Return the (V, H, W) `labels`, confirmed also in large, planar, textureless regions.

    A region's confirmed boundary must lie on its plane, and only the boundary's convex hull is
    confirmed. Each view may show only a part of the boundary.
    """
    planes = [estimate_planes(depth, SURFACE_TOLERANCE) for depth in depths * (labels == CONFIRMED)]
    regions = TexturelessRegions(views, np.stack(planes), list(images.astype(np.float32)))
    enclosed = np.zeros(labels.shape, bool)
    for plane in regions.find_planes():
        inlier_points, masks = [], np.zeros_like(enclosed)
        for view, view_regions in enumerate(regions.by_view):
            depth_residuals = depths[view] * views.project_plane(view, plane)[..., 0] - 1
            for mask, boundary in view_regions:
                residuals = boundary.compute_residuals(plane)
                inliers = np.abs(residuals) < _PLANE_TOLERANCE
                # Points in front of the plane may occlude it, so they are not outliers.
                if inliers.sum() > _MIN_INLIER_FRACTION * (residuals > -_PLANE_TOLERANCE).sum():
                    inlier_points.append(boundary.points[inliers])
                    masks[view] |= mask & (np.abs(depth_residuals) < _PLANE_TOLERANCE)
        if inlier_points:
            enclosed |= _clip_to_hull(views, depths, masks, plane, np.concatenate(inlier_points))
    return np.where(enclosed & _find_eligible_pixels(images, labels), np.uint8(CONFIRMED), labels)


def _find_eligible_pixels(images: U8, labels: U8) -> Bool:
    """Return where `labels` is unknown and `images` is not dark."""
    rows = images.reshape(-1, *images.shape[-2:])
    dark = cv2.inRange(rows, np.zeros(3), np.full(3, _MIN_INTENSITY - 1.0)).reshape(labels.shape)
    return np.asarray((labels == UNKNOWN) & (dark == 0))


def _clip_to_hull(views: StereoViews, depths: F32, masks: Bool, plane: F64, boundary: F64) -> Bool:
    """Return the (V, H, W) `masks` within the convex hull of the (N, 3) `boundary` on `plane`."""
    axes, result = null_space(plane[None, :3]), np.zeros_like(masks)
    try:
        edges = ConvexHull(boundary @ axes).equations
    except QhullError:  # the points are collinear
        return result
    for view, mask in enumerate(masks):
        points = views.unproject_pixels(view, depths[view], mask) @ axes
        result[view, mask] = (points @ edges[:, :2].T + edges[:, 2] < 0).all(1)
    return result


@compile_kernel
def _fill_line_segments(depth: F32, confirmed: Bool, eligible: Bool, eligible_pixels: I64) -> Bool:
    """Return `confirmed` plus the runs of `eligible` pixels collinear with their confirmed ends."""
    height, width = depth.shape
    for _ in range(_LINE_ITERATIONS):
        result = confirmed.copy()
        for pixel in eligible_pixels:
            row, column = divmod(int(pixel), width)
            for dx, dy in _DIRECTIONS:
                x, y, length, u, v = column - dx, row - dy, 1, column, row
                if confirmed[v, u] or not (0 <= x < width and y >= 0 and confirmed[y, x]):
                    continue
                while 0 <= u < width and v < height and eligible[v, u] and not confirmed[v, u]:
                    length, u, v = length + 1, u + dx, v + dy
                has_confirmed_end = 0 <= u < width and v < height and confirmed[v, u]
                if has_confirmed_end and _is_collinear(depth, x, y, dx, dy, length):
                    for k in range(1, length):
                        result[y + k * dy, x + k * dx] = depth[y + k * dy, x + k * dx] > 0
        confirmed = result
    return confirmed


@compile_inline
def _is_collinear(depth: F32, x: int, y: int, dx: int, dy: int, length: int) -> bool:
    """Return whether inverse `depth` is linear over `length` steps from `x`, `y`, as on a line."""
    start = 1 / depth[y, x]
    slope = (1 / depth[y + length * dy, x + length * dx] - start) / length
    for k in range(1, length):
        z = depth[y + k * dy, x + k * dx]
        if z > 0 and abs((start + slope * k) * z - 1) > _PLANE_TOLERANCE:
            return False
    return True
