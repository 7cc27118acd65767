"""Label a rig's depth maps at several scales, and count their votes on 3D points."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, U8, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.stereo.pyramid import (
    build_stereo_inputs,
    estimate_planes,
    find_discontinuities,
    invert_depth,
    remove_speckles,
)
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.verification.photometric import (
    CONFIRMED,
    CONTRADICTED,
    LABEL_COUNT,
    SURFACE_TOLERANCE,
    UNKNOWN,
    UNSEEN,
    classify_pixels,
)
from real4d_hf.generation.verification.voting import VotingInputs, sum_votes
from real4d_hf.geometry.cameras import build_projection_matrix
from real4d_hf.geometry.windows import CropWindow, resample_nearest
from real4d_hf.kernels.simd import WIDTH

_COARSEST_PIXELS = 10_000
_OCCLUDER_GRID_SIZE = 100  # rays along the longer side of an image
_OCCLUDER_DEPTH_FRACTIONS = np.geomspace(0.25, 0.9, 32)
_OCCLUDER_RADIUS = 0.8  # in ray spacings
_OCCLUDER_VOTE_RATIO = 2  # of contradicted pixels to unknown and unseen ones, or to 1


class PixelEvidence(NamedTuple):
    """Holds the photometric test of (V, H, W) depth maps."""

    labels: U8
    statistics: list[F32]  # (V, `STATISTIC_COUNT`, h, w) for each pyramid level, coarsest first

    def get_view(self, view: int) -> "PixelEvidence":
        """Return the evidence of `view`, without the first axis."""
        return PixelEvidence(self.labels[view], [level[view] for level in self.statistics])

    def update_pixels(self, other: "PixelEvidence", mask: Bool) -> "PixelEvidence":
        """Return this evidence of one view, replaced by `other` within the (H, W) `mask`."""
        statistics = []
        for old, new in zip(self.statistics, other.statistics, strict=True):
            window = CropWindow.from_full_image(mask.shape, old.shape[1:])
            statistics.append(np.where(resample_nearest(mask, window), new, old))
        return PixelEvidence(np.where(mask, other.labels, self.labels), statistics)


def classify_depth_maps(views: StereoViews, images: U8, depths: F32, masks: Bool) -> PixelEvidence:
    """Test the (V, H, W) `depths` within `masks`, given the (V, H, W, 3) `images`.

    Coarse pyramid levels resolve weak texture and tolerate blur. One level suffices to confirm a
    pixel, and all are needed to contradict it.
    """
    levels = [views]
    while (pixel_count := math.prod(levels[0].size) / 4) >= _COARSEST_PIXELS:
        levels.insert(0, views.with_max_pixels(pixel_count))
    confirmed, contradicted, statistics = np.zeros_like(masks), masks.copy(), []
    for level in levels:
        labels, level_statistics = _classify_level(level, images, depths, masks)
        statistics.append(level_statistics)
        confirmed |= masks & (labels == CONFIRMED)
        contradicted &= labels == CONTRADICTED
    result = np.where(masks & (labels == UNSEEN), np.uint8(UNSEEN), np.uint8(UNKNOWN))
    result[contradicted] = CONTRADICTED
    result[remove_speckles(confirmed) & (depths > 0)] = CONFIRMED
    return PixelEvidence(result, statistics)


def _classify_level(level: StereoViews, images: U8, depths: F32, masks: Bool) -> tuple[U8, F32]:
    """Return the statistics at the resolution of `level`, after its labels resized to `depths`."""
    size, indices = (depths.shape[1], depths.shape[2]), range(len(level))
    downsampling = CropWindow.from_full_image(size, level.size)
    depths = np.stack([resample_nearest(depth, downsampling) for depth in depths], dtype=np.float32)
    tolerance = SURFACE_TOLERANCE * size[1] / level.size[1]
    inputs = build_stereo_inputs(level, images, source_count=len(level))

    def prepare_view(view: int) -> tuple[F32, Bool]:
        mask = resample_nearest(masks[view], downsampling) & (depths[view] > 0)
        if not mask.any():
            return np.zeros((*mask.shape, 3), np.float32), mask
        return estimate_planes(depths[view], tolerance), mask

    def classify_view(view: int) -> tuple[U8, F32]:
        return classify_pixels(inputs[view], depths, *prepare_view(view))

    if level.gpu:
        from real4d_hf.generation.verification import triton_kernels

        planes, active = map(np.stack, zip(*map_in_threads(prepare_view, indices), strict=True))
        labels, statistics = triton_kernels.classify_pixels(
            inputs, depths, planes, active, level.gpu
        )
    else:
        labels, statistics = map(
            np.stack, zip(*map_in_threads(classify_view, indices), strict=True)
        )
    upsampling = CropWindow.from_full_image(level.size, size)
    return np.stack([resample_nearest(each, upsampling) for each in labels]), statistics


class PointVotes(NamedTuple):
    """Counts views by the label of the pixel that each of N points projects to."""

    on_surface: F32  # (4, N) the point is on that pixel's surface
    in_front: F32  # (4, N) the point is in front of that surface
    ray_sums: F32  # (3, N) unit rays to the point, summed over the views of `on_surface`
    color_votes: F32  # (1, N) summed over the views in which the point is not hidden


@dataclass(frozen=True)
class LabeledDepthMaps:
    """Holds a model's depth in all training cameras at one time, with a label for each pixel."""

    views: StereoViews
    depths: F32  # (V, H, W) in the capture's units; 0 where a view does not vote
    labels: U8  # (V, H, W)
    color_votes: F32  # (V, H, W) positive where the render matches the image, negative where not

    @cached_property
    def uncontradicted_depths(self) -> F32:
        return np.asarray(self.depths * (self.labels != CONTRADICTED))

    def count_votes(self, points: F64) -> PointVotes:
        """Return the votes of all views on the (3, N) world `points`."""
        views, count = self.views, points.shape[1]
        origin, c2w = views.c2w[0, :3, 3], views.c2w.copy()
        c2w[:, :3, 3] -= origin
        matrices = build_projection_matrix(views.intrinsics, c2w).reshape(-1, 12).astype(np.float32)
        depths = np.ascontiguousarray(self.depths, np.float32)
        centers = c2w[:, :3, 3].astype(np.float32).ravel()
        labels, color_votes = map(np.ascontiguousarray, (self.labels, self.color_votes))
        inputs = VotingInputs(depths, labels, color_votes, matrices, centers, *depths.shape)

        padded = np.zeros((3, count + -count % WIDTH), np.float32)
        padded[:, :count] = points - origin[:, None]
        if views.gpu:
            from real4d_hf.generation.verification import triton_kernels

            sums = triton_kernels.sum_votes(inputs, padded, views.gpu)
        else:
            sums = sum_votes(inputs, padded)
        starts = [LABEL_COUNT, 2 * LABEL_COUNT, 2 * LABEL_COUNT + 3]
        return PointVotes(*np.split(sums[:, :count], starts))


def find_occluders(maps: LabeledDepthMaps) -> F64:
    """Return the (4, N) centers and radii of spheres that may contain an unmodeled object.

    They lie where the rays of contradicted pixels of `maps` intersect, and no confirmed pixel
    observes free space. The object may be specular or very thin. The surface behind it may be
    correct, and still not be what a novel view would see.
    """
    views = maps.views
    # A patch across a depth discontinuity mismatches even if nothing is missing from the model.
    steps = [find_discontinuities(views, invert_depth(depth)) for depth in maps.depths]
    is_excused = np.stack(steps) & (maps.labels == CONTRADICTED)
    maps = replace(maps, labels=np.where(is_excused, np.uint8(UNKNOWN), maps.labels))
    stride = max(round(max(views.size) / _OCCLUDER_GRID_SIZE), 1)
    on_grid = np.zeros(views.size, bool)
    on_grid[stride // 2 :: stride, stride // 2 :: stride] = True
    spheres = []
    for view, depth in enumerate(maps.depths):
        mask = on_grid & (maps.labels[view] == CONTRADICTED)
        origin = np.append(views.c2w[view, :3, 3], 0)
        radii = _OCCLUDER_RADIUS * stride * depth[mask] / views.intrinsics[view, 0, 0]
        rays = np.c_[views.unproject_pixels(view, depth, mask), radii] - origin
        spheres.append((origin + rays[:, None] * _OCCLUDER_DEPTH_FRACTIONS[:, None]).reshape(-1, 4))
    candidates = np.concatenate(spheres).T
    on_surface, in_front, *_ = maps.count_votes(candidates[:3])
    min_votes = _OCCLUDER_VOTE_RATIO * np.maximum(in_front[UNKNOWN] + in_front[UNSEEN], 1)
    is_excluded = in_front[CONFIRMED] + on_surface[CONFIRMED] > 0
    return np.asarray(candidates[:, (in_front[CONTRADICTED] >= min_votes) & ~is_excluded])
