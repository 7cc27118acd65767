"""Fill textureless regions, where matching is ambiguous, with piecewise-planar depth.

Such regions are nearly always walls, floors and furniture. RANSAC finds planes among the confirmed
points, and among the boundary points of textureless regions. Each hole takes the plane that the
confirmed pixels around it lie on, unless another view's depth or image contradicts it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import binary_dilation, distance_transform_edt

from real4d_hf.core.arrays import F32, F64, I64, U8, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.stereo.domain_transform import smooth_values
from real4d_hf.generation.stereo.matching_cost import PATCH_RADIUS
from real4d_hf.generation.stereo.patchmatch import compute_cost_map
from real4d_hf.generation.stereo.plane_sweep import SWEEP_SOURCE_VIEWS, search_behind
from real4d_hf.generation.stereo.pyramid import (
    DEPTH_TOLERANCE,
    StereoResult,
    build_stereo_inputs,
    compute_consistency_mask,
    compute_plane_depths,
    invert_depth,
    remove_speckles,
    resize_image,
    resize_planes,
)
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.geometry.cameras import unproject_pixels

_MAX_TEXTURELESS_CONTRAST = 4  # of 255
_MIN_REGION_FRACTION = 0.02  # of an image
_BOUNDARY_PIXELS = 4
_EDGE_MARGIN_PIXELS = 2  # A textureless region ends this far before an image edge.
_ELEMENT_3X3, _ELEMENT_5X5 = np.ones((3, 3), np.uint8), np.ones((5, 5), np.uint8)
_PATCH_ELEMENT = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (round(2 * PATCH_RADIUS),) * 2)
_MAX_HALO_CONTRAST = 0.2  # relative to the highest in the patch
_TRIPLE_COUNT = 300  # RANSAC samples for each boundary
_MAX_BOUNDARY_PLANES, _MAX_DOMINANT_PLANES = 16, 64
_MIN_BOUNDARY_INLIER_FRACTION = 0.3
_MIN_VIEW_INLIER_FRACTION = 0.002
_POINT_SAMPLE_COUNT = 30_000
_FILL_PIXELS = 30_000
_SMALL_RADIUS, _MEDIUM_RADIUS, _LARGE_RADIUS = 0.015, 0.05, 0.5  # of the image width
_MAX_PLAUSIBLE_COST, _MAX_EXPLAINED_COST = 0.55, 0.45
_INTERPOLATION_SCORE = 0.08  # The local inlier fraction that a plane must exceed.
_MAX_VIOLATIONS = 3  # This many free-space violations weigh as much as the maximum cost.
_BOUNDARY_WEIGHT, _PENALTY_WEIGHT, _BEHIND_CAMERA_PENALTY = 4, 0.5, 10


class BoundaryPoints(NamedTuple):
    """Holds the confirmed 3D points around a textureless region."""

    points: F64  # (N, 3)
    camera_centers: F64  # (N, 3)
    tolerances: F64  # (N,) the largest distance of an inlier from its plane

    def find_inliers(self, planes: F64) -> Bool:
        """Return the (..., N) inlier masks of the (..., 4) `planes`."""
        return np.asarray(np.abs(_compute_signed_distances(planes, self.points)) < self.tolerances)

    def compute_residuals(self, plane: F64) -> F64:
        """Return each point's distance behind `plane`, relative to its camera's distance."""
        distances = _compute_signed_distances(plane, self.points)
        return distances / -_compute_signed_distances(plane, self.camera_centers)

    def score_planes(self, planes: F64) -> F64:
        """Return the inlier fraction of each of `planes`, minus the fraction of points behind it.

        Without the second term, two poles would outscore the corners of the wall behind them.
        """
        camera_side = np.sign(_compute_signed_distances(planes, self.camera_centers))
        behind = _compute_signed_distances(planes, self.points) * camera_side < -2 * self.tolerances
        return np.asarray(self.find_inliers(planes).mean(-1) - behind.mean(-1))


class TexturelessRegions:
    """Finds every large textureless region in the images of a rig, and its boundary points."""

    def __init__(self, views: StereoViews, planes: F32, images: Sequence[F32]) -> None:
        """Segment `images`. The (V, H, W, 3) `planes` are 0 where they are unconfirmed."""

        def list_regions(view: int) -> list[tuple[Bool, BoundaryPoints]]:
            return list(_segment_regions(views, view, planes[view], images[view]))

        self.by_view = list(map_in_threads(list_regions, range(len(images))))
        self._boundaries = [boundary for regions in self.by_view for _, boundary in regions]
        empty = BoundaryPoints(np.empty((0, 3)), np.empty((0, 3)), np.empty(0))
        fields = zip(empty, *self._boundaries, strict=True)
        self._all_points = BoundaryPoints(*map(np.concatenate, fields))

    def find_planes(self) -> list[F64]:
        """Return (4,) world planes, each of which fits much of some region's boundary."""
        rng, planes = np.random.default_rng(0), list[F64]()
        boundaries = sorted(self._boundaries, key=lambda boundary: -len(boundary.points))
        samples = ((b, rng.integers(len(b.points), size=(3, _TRIPLE_COUNT))) for b in boundaries)
        fits = map_in_threads(lambda args: _fit_boundary_plane(*args, self._all_points), samples)
        for boundary, plane in zip(boundaries, fits, strict=True):
            best_score = max((float(boundary.score_planes(other)) for other in planes), default=0)
            if boundary.score_planes(plane) > max(_MIN_BOUNDARY_INLIER_FRACTION, 1.1 * best_score):
                planes.append(plane)
            if len(planes) == _MAX_BOUNDARY_PLANES:
                break
        return planes

    def score_plane(self, plane: F64) -> float:
        """Return the score of `plane` on the boundaries in all views, from 0 to 1."""
        return max(float(self._all_points.score_planes(plane)), 0) if self._boundaries else 0


def compute_local_contrast(image: F32 | U8) -> F32:
    """Return the (H, W) intensity range over 3x3 of an RGB `image`, averaged over its channels."""
    ranges = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, _ELEMENT_3X3).astype(np.float32)
    return np.asarray(cv2.transform(ranges, np.ones((1, 3))) / 3, np.float32)


def is_textureless(image: F32) -> Bool:
    return compute_local_contrast(image) < _MAX_TEXTURELESS_CONTRAST


def _segment_regions(
    views: StereoViews, view: int, planes: F32, image: F32
) -> Iterator[tuple[Bool, BoundaryPoints]]:
    """Yield the (H, W) mask and the boundary points of each large textureless region of `image`."""
    mask = cv2.morphologyEx(is_textureless(image).view(np.uint8), cv2.MORPH_OPEN, _ELEMENT_3X3)
    count, labels = cv2.connectedComponents(mask, connectivity=4)
    unconfirmed_areas = np.bincount(labels[planes[..., 0] <= 0].astype(int), minlength=count)
    for label in np.flatnonzero(unconfirmed_areas[1:] > _MIN_REGION_FRACTION * labels.size) + 1:
        pixels, depth = _extrapolate_to_boundary(labels == label, planes)
        if len(depth) > 10:
            points = unproject_pixels(pixels, depth, views.intrinsics[view], views.c2w[view])
            centers = np.broadcast_to(views.c2w[view, :3, 3], points.shape)
            yield labels == label, BoundaryPoints(points, centers, 1.5 * DEPTH_TOLERANCE * depth)


def _extrapolate_to_boundary(region: Bool, planes: F32) -> tuple[F64, F64]:
    """Return the (N, 2) pixels and (N,) depths of the confirmed `planes` in and around `region`.

    Each is extrapolated to the region's edge, since a floor's depth changes by several percent
    per pixel.
    """
    distances, nearest = distance_transform_edt(~region, return_indices=True)
    mask = (distances <= _BOUNDARY_PIXELS) & (planes[..., 0] > 0)
    indices, planes = np.argwhere(mask), planes[mask]
    fractions = 1 - _EDGE_MARGIN_PIXELS / distances[mask].clip(1)
    offsets = ((nearest[:, mask].T - indices) * fractions[:, None])[:, ::-1]
    inverse_depth = planes[:, 0] + (planes[:, 1:] * offsets).sum(1)
    is_valid = inverse_depth > 0
    return (indices[:, ::-1] + 0.5 + offsets)[is_valid], 1 / inverse_depth[is_valid]


def _fit_boundary_plane(boundary: BoundaryPoints, triples: I64, all_points: BoundaryPoints) -> F64:
    """Return the best plane through one of the (3, K) index `triples`, refitted to `all_points`."""
    a, b, c = boundary.points[triples]
    normals = np.cross(b - a, c - a)
    with np.errstate(invalid="ignore"):  # a degenerate triple gives a plane without inliers
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    planes = np.c_[normals, -(normals * a).sum(1)]
    stride = len(all_points.points) // 2000 + 1
    subset = BoundaryPoints._make(field[::stride] for field in all_points)
    plane: F64 = planes[(boundary.score_planes(planes) + subset.score_planes(planes)).argmax()]
    for _ in range(3):
        if len(inliers := all_points.points[all_points.find_inliers(plane)]) >= 3:
            plane = _fit_plane(inliers)
    return plane


def _fit_plane(points: F64) -> F64:
    """Return the least-squares plane (n, d) of (N, 3) `points`, with n . x + d = 0 and |n| = 1."""
    centroid = points.mean(0)
    normal = np.linalg.eigh((points - centroid).T @ (points - centroid))[1][:, 0]
    return np.append(normal, -normal @ centroid)


def _compute_signed_distances(planes: F64, points: F64) -> F64:
    return planes[..., :3] @ points.T + planes[..., 3:]


def _remove_edge_halos(level: StereoResult, images: F32) -> StereoResult:
    """Grow the holes of `level` over textureless pixels whose patches hold an edge of `images`.

    Such a patch matches at the depth of the edge, which belongs to the nearer of two surfaces.
    """

    def grow_holes(image: F32, confirmed: Bool) -> Bool:
        contrast = compute_local_contrast(resize_image(image, level.views.size))
        is_halo = contrast < _MAX_HALO_CONTRAST * cv2.dilate(contrast, _PATCH_ELEMENT)
        holes = cv2.morphologyEx((~confirmed).view(np.uint8), cv2.MORPH_OPEN, _ELEMENT_5X5) > 0
        holes = binary_dilation(holes, _ELEMENT_3X3, len(_PATCH_ELEMENT) // 2 + 1, is_halo)
        return np.asarray(confirmed & ~holes)

    return replace(level, confirmed=np.stack(list(map(grow_holes, images, level.confirmed))))


def merge_levels(levels: list[StereoResult], images: F32) -> StereoResult:
    """Return each pixel's finest confirmed plane among `levels`, at the resolution of `images`."""
    views, levels = levels[-1].views, [_remove_edge_halos(level, images) for level in levels]
    planes, confirmed = levels[-1].planes.copy(), levels[-1].confirmed.copy()
    for level in levels[-2::-1]:
        masks = level.confirmed.astype(np.float32)
        is_interior = [resize_image(mask, views.size, cv2.INTER_LINEAR) > 0.9 for mask in masks]
        is_added = ~confirmed & np.stack(is_interior)
        planes[is_added] = resize_planes(level.planes, views.size)[is_added]
        confirmed |= is_added
    confirmed &= compute_consistency_mask(views, compute_plane_depths(planes) * confirmed)
    return StereoResult(views, planes, remove_speckles(confirmed))


def fill_planes(stereo: StereoResult, images: F32) -> tuple[F32, Bool]:
    """Return dense (V, H, W, 3) planes for `stereo`, and where they are plausible in `images`."""
    views, full_size = stereo.views.with_max_pixels(_FILL_PIXELS), stereo.views.size
    confirmed_planes = resize_planes(stereo.planes * stereo.confirmed[..., None], views.size)
    depths = compute_plane_depths(confirmed_planes)
    inputs = build_stereo_inputs(views, images)
    nearest_inputs = build_stereo_inputs(views, images, source_count=SWEEP_SOURCE_VIEWS)
    guides = [resize_image(image, views.size) for image in images]
    regions = TexturelessRegions(views, confirmed_planes, guides)
    world_planes = _find_dominant_planes(stereo) + regions.find_planes()

    def fill_view(view: int) -> tuple[F32, Bool]:
        guide, depth = guides[view], depths[view]
        candidates, scores = _score_candidates(world_planes, views, view, depth, guide, regions)
        is_hole, penalties = depth == 0, np.empty_like(scores)
        for k, planes in enumerate(candidates):
            hole_planes = planes * is_hole[..., None]
            hole_depth = compute_plane_depths(hole_planes)
            counts = views.count_consistent_views(view, hole_depth, depths, DEPTH_TOLERANCE)
            violations = counts.free_space_violations.clip(max=_MAX_VIOLATIONS) / _MAX_VIOLATIONS
            penalties[..., k] = (compute_cost_map(inputs[view], hole_planes) + violations) * is_hole
            scores[..., k] -= _BEHIND_CAMERA_PENALTY * (planes[..., 0] <= 0)
        scores -= _PENALTY_WEIGHT * smooth_values(penalties, guide, _MEDIUM_RADIUS)
        best = np.take_along_axis(np.stack(candidates), scores.argmax(-1)[None, ..., None], 0)
        cost = compute_cost_map(inputs[view], best[0])[..., None]
        cost = smooth_values(cost, guide, _SMALL_RADIUS)
        is_textured = cv2.medianBlur(compute_local_contrast(guide), 5) > _MAX_TEXTURELESS_CONTRAST
        is_unexplained = is_hole & is_textured & (cost[..., 0] > _MAX_EXPLAINED_COST)
        search_behind(views, nearest_inputs[view], best[0], is_unexplained)
        filled: F32 = resize_planes(best, full_size)[0]
        np.copyto(filled, stereo.planes[view], where=stereo.confirmed[view, ..., None])
        return filled, resize_image(cost, full_size, cv2.INTER_LINEAR) < _MAX_PLAUSIBLE_COST

    planes, plausible = zip(*map_in_threads(fill_view, range(len(views))), strict=True)
    return np.stack(planes), np.stack(plausible)


def _score_candidates(
    world_planes: list[F64],
    views: StereoViews,
    view: int,
    depth: F32,
    guide: F32,
    regions: TexturelessRegions,
) -> tuple[list[F32], F32]:
    """Return L (H, W, 3) candidate planes for `view`, and their (H, W, L) local inlier scores."""
    confirmed = depth > 0
    # The first candidate is interpolated depth, for pixels that no plane fits.
    inverse_depth = invert_depth(depth)[..., None]
    interpolated = _interpolate_values(inverse_depth, confirmed, guide, _MEDIUM_RADIUS)
    candidates = [np.pad(interpolated, [(0, 0), (0, 0), (0, 2)])]
    segments, inlier_masks = regions.by_view[view], [np.zeros_like(confirmed)]
    boundary_scores = [np.zeros(len(segments))]
    tolerances = depth * views.compute_tolerances(depth, 1.5 * DEPTH_TOLERANCE)
    for world_plane in world_planes:
        planes = views.project_plane(view, world_plane)
        plane_depth = compute_plane_depths(planes)
        inliers = confirmed & (np.abs(plane_depth - depth) < tolerances)
        fractions = np.array([points.find_inliers(world_plane).mean() for _, points in segments])
        fits_boundary = (fractions > _MIN_BOUNDARY_INLIER_FRACTION).any()
        if inliers.mean() > _MIN_VIEW_INLIER_FRACTION or fits_boundary:
            candidates.append(planes)
            inlier_masks.append(inliers)
            # A plane that fits only one side of a region belongs to an adjacent surface.
            boundary_scores.append(_BOUNDARY_WEIGHT * fractions * regions.score_plane(world_plane))
    indicators = np.stack(inlier_masks, -1).astype(np.float32)
    scores = _interpolate_values(indicators, confirmed, guide, _LARGE_RADIUS)
    for (mask, _), score in zip(segments, np.transpose(boundary_scores), strict=True):
        scores[mask] += score
    scores[..., 0] = _INTERPOLATION_SCORE
    return candidates, scores


def _find_dominant_planes(stereo: StereoResult) -> list[F64]:
    """Return (4,) world planes of the points of `stereo`, largest first, by sequential RANSAC."""
    rng, views, depths = np.random.default_rng(0), stereo.views, stereo.depth
    fraction = _POINT_SAMPLE_COUNT / max(int(stereo.confirmed.sum()), 1)
    masks: Bool = stereo.confirmed & (rng.random(depths.shape, np.float32) < fraction)
    indices = range(len(views))
    points = np.concatenate(list(map(views.unproject_pixels, indices, depths, masks)))
    normals = np.concatenate(list(map(views.compute_normals, indices, stereo.planes, masks)))
    depth, planes = depths[masks].astype(np.float64), list[F64]()
    tolerances = 0.6 * depth * views.compute_tolerances(depth, DEPTH_TOLERANCE)
    while len(planes) < _MAX_DOMINANT_PLANES and len(points) > 200:
        seeds = rng.integers(len(points), size=24)
        fits = map_in_threads(partial(_grow_plane, points, normals, tolerances), seeds)
        plane, inliers = max(fits, key=lambda fit: int(fit[1].sum()))
        if inliers.sum() < 0.003 * _POINT_SAMPLE_COUNT:
            break
        planes.append(plane)
        outliers = ~(inliers | (np.abs(points @ plane[:3] + plane[3]) < tolerances))
        points, normals, tolerances = points[outliers], normals[outliers], tolerances[outliers]
    return planes


def _grow_plane(points: F64, normals: F64, tolerances: F64, seed: np.int64) -> tuple[F64, Bool]:
    """Return a plane and its inliers, refined from the tangent plane of the point at `seed`."""
    plane = np.append(normals[seed], -normals[seed] @ points[seed])
    for factor in (3, 1.5, 1, 1):
        is_near = np.abs(points @ plane[:3] + plane[3]) < factor * tolerances
        inliers = is_near & (np.abs(normals @ plane[:3]) > 0.85)
        if inliers.sum() < 10:
            break
        plane = _fit_plane(points[inliers])
    return plane, inliers


def _interpolate_values(values: F32, mask: Bool, guide: F32, radius: float) -> F32:
    """Return the edge-aware local mean of the (H, W, C) `values` that `mask` selects."""
    weights = mask[..., None].astype(np.float32)
    weight_sums = smooth_values(weights, guide, radius) + np.float32(1e-30)
    return smooth_values(values * weights, guide, radius) / weight_sums
