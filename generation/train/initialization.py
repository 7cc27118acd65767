"""Initialization of the Gaussians as surfels on the surfaces that stereo reconstructed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import torch
from torch.nn.functional import pad

from real4d_hf.core.arrays import F32, U8, Bool
from real4d_hf.core.console import show_progress
from real4d_hf.core.parallel import map_in_threads, map_pipeline_stage
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.stage_checkpoint import NO_CHECKPOINT, CheckpointReader, StageCheckpoint
from real4d_hf.generation.stereo.background import StaticBackground
from real4d_hf.generation.stereo.keyframes import StereoKeyframe, reconstruct_keyframes
from real4d_hf.generation.stereo.pyramid import DEPTH_TOLERANCE
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.train.config import TrainingConfig
from real4d_hf.generation.train.surfels import build_surfels, sample_pixels, to_rows
from real4d_hf.geometry.cameras import build_pose
from real4d_hf.splats.harmonics import count_sh_coefficients
from real4d_hf.splats.model import (
    COMMON_PARAMETER_SHAPES,
    DYNAMIC_PARAMETER_SHAPES,
    GaussianGroup,
    GaussianModel,
)

_FREE_SLOT_FRACTION = 0.3
"""This fraction of each group starts transparent, as free slots for densification."""
_FREE_SLOT_VALUES = {"quats": 0.5, "log_scales": -8.0, "opacity_logits": -12.0}
_MIN_GROUP_SIZE = 16
_OCCLUDED_DENSITY, _SHADOW_DENSITY = 0.3, 0.15
"""The relative densities on frequently occluded background, and on changes at background depth."""
_DURATION_IN_STRIDES = 0.6
_STATIC_RADIUS, _DYNAMIC_RADIUS = 0.75, 0.5
"""Radii are in surfel spacings. Dynamic surfels also overlap those of adjacent keyframes."""
_MAX_UNIT_RATIO = 2.5
"""A model unit is the median depth, or this multiple of the 10th percentile if that is less. A far
background would otherwise put the foreground before the near plane."""


def initialize_model(
    cameras: Sequence[CachedView],
    background: StaticBackground,
    config: TrainingConfig,
    stage_checkpoint: StageCheckpoint = NO_CHECKPOINT,
) -> GaussianModel:
    """Return a model with static surfels on `background`, and dynamic ones at each keyframe of
    `cameras`. Completed keyframes are saved to, and resumed from, `stage_checkpoint`."""
    builder = _GroupBuilder(cameras, background, config)
    static = builder.build_static_group()
    dynamic = builder.build_dynamic_groups(stage_checkpoint) if cameras[0].frame_count > 1 else []
    return GaussianModel(static, dynamic, config.keyframe_stride, builder.origin, builder.unit)


class _GroupBuilder:
    """Builds groups in model coordinates: the rig's centroid is 0 and the median depth is 1."""

    def __init__(
        self, cameras: Sequence[CachedView], background: StaticBackground, config: TrainingConfig
    ) -> None:
        self._cameras, self._background, self._config = cameras, background, config
        c2w, depth = background.views.c2w, background.depth
        self.origin = c2w[:, :3, 3].mean(0)
        near, median = np.percentile(depth[depth > 0], [10, 50])
        self.unit = float(min(median, _MAX_UNIT_RATIO * near))
        self._model_c2w = build_pose(c2w[:, :3, :3], (c2w[:, :3, 3] - self.origin) / self.unit)

    def build_static_group(self) -> GaussianGroup:
        background, views = self._background, self._background.views
        weights = _compute_pixel_weights(views, background.depth)
        weights[background.frequently_occluded] *= np.float32(_OCCLUDED_DENSITY)
        count = self._compute_group_size(views, weights, self._config.max_static, density=1)
        mask = _sample_textured_pixels(background.images, weights, count, seed=0)
        group = self._build_surfels(
            views, background.images, background.planes, mask, count, _STATIC_RADIUS
        )

        coefficient_count = count_sh_coefficients(self._config.sh_degree)
        group["harmonics"] = torch.zeros(coefficient_count, *group["colours"].shape)
        return group

    def build_dynamic_groups(self, checkpoint: StageCheckpoint) -> list[GaussianGroup]:
        indices = range(0, self._cameras[0].frame_count, self._config.keyframe_stride)
        views = self._background.views.with_max_pixels(self._config.motion_pixels)
        saved_state = checkpoint.load_entry("keyframes", partial(_read_keyframe_groups, views))
        groups, last_planes = saved_state or ([], None)
        pending = indices[len(groups) :]
        keyframes = reconstruct_keyframes(
            self._cameras, self._background, views, pending, last_planes
        )
        results = map_pipeline_stage(
            lambda pair: (self._build_keyframe_group(*pair), pair[1].stereo.planes),
            zip(pending, keyframes, strict=True),
        )
        with show_progress("Tracking motion", len(indices), completed=len(groups)) as advance:
            for group, planes in results:
                groups.append(group)
                arrays = {f"{k}.{name}": t for k, g in enumerate(groups) for name, t in g.items()}
                checkpoint.save_entry("keyframes", arrays | {"count": len(groups), "last": planes})
                advance(1)
        return groups

    def _build_keyframe_group(self, index: int, keyframe: StereoKeyframe) -> GaussianGroup:
        stereo, images = keyframe.stereo, keyframe.images
        weights = _compute_pixel_weights(stereo.views, stereo.depth)
        weights[keyframe.on_background] *= np.float32(_SHADOW_DENSITY)
        count = self._compute_group_size(stereo.views, weights, self._config.max_moving, density=2)
        mask = _sample_textured_pixels(images, weights, count, seed=1 + index)
        group = self._build_surfels(
            stereo.views, images, stereo.planes, mask, count, _DYNAMIC_RADIUS
        )
        points = group["means"].numpy().T * self.unit + self.origin
        group["velocities"] = to_rows(keyframe.estimate_velocities(points) / self.unit)
        group["times"] = torch.full_like(group["opacity_logits"], index)
        duration = _DURATION_IN_STRIDES * self._config.keyframe_stride
        group["log_durations"] = torch.full_like(group["times"], np.log(duration))
        return group

    def _compute_group_size(
        self, views: StereoViews, weights: F32, limit: int, density: int
    ) -> int:
        area_ratio = np.prod(self._cameras[0].size) / np.prod(views.size)
        target_size = weights.sum() * area_ratio * density / self._config.pixels_per_gaussian
        return int(min(limit, _MIN_GROUP_SIZE + target_size))

    def _build_surfels(
        self, views: StereoViews, images: U8, planes: F32, mask: Bool, count: int, radius: float
    ) -> GaussianGroup:
        """Return `build_surfels` in model coordinates, padded with free slots to `count`."""
        views, planes = replace(views, c2w=self._model_c2w), planes * np.float32(self.unit)
        padding = 0, count - int(mask.sum())
        return {
            name: pad(rows, padding, value=_FREE_SLOT_VALUES.get(name, 0))
            for name, rows in build_surfels(views, images, planes, mask, radius).items()
        }


def _read_keyframe_groups(
    views: StereoViews, read_array: CheckpointReader
) -> tuple[list[GaussianGroup], F32]:
    """Return the groups of the completed keyframes, and the last one's planes in `views`."""

    def read_group(index: int) -> GaussianGroup:
        count = len(read_array(f"{index}.times", np.float32, [None]))
        return {
            name: torch.from_numpy(read_array(f"{index}.{name}", np.float32, (*shape, count)))
            for name, shape in (COMMON_PARAMETER_SHAPES | DYNAMIC_PARAMETER_SHAPES).items()
        }

    groups = list(map(read_group, range(int(read_array("count", np.int64, [])))))
    return groups, read_array("last", np.float32, (len(views), *views.size, 3))


def _compute_pixel_weights(views: StereoViews, depth: F32) -> F32:
    """Return, for each pixel of the (V, H, W) `depth`, 1 over the number of views of its point.

    The weight is 0 if the depth is invalid, or if more views see through the point than agree.
    """

    def compute_view_weights(view: int) -> F32:
        counts = views.count_consistent_views(view, depth[view], depth, 2 * DEPTH_TOLERANCE)
        agreements, free_space_violations, _ = counts
        is_valid = (depth[view] > 0) & (free_space_violations <= agreements)
        return np.asarray(is_valid / (agreements + 1.0), np.float32)

    return np.stack(list(map_in_threads(compute_view_weights, range(len(views)))))


def _sample_textured_pixels(images: U8, weights: F32, group_size: int, seed: int) -> Bool:
    """Return the (V, H, W) mask of a group's surfels, which are denser on texture in `images`."""
    texture_weights = np.stack([_compute_texture_weights(image) for image in images])
    count = int(group_size * (1 - _FREE_SLOT_FRACTION))
    return sample_pixels(weights * texture_weights, count, seed)


def _compute_texture_weights(image: U8) -> F32:
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    contrast = cv2.blur(np.abs(gray - cv2.blur(gray, (5, 5))), (3, 3))
    return np.asarray(1 + np.minimum(contrast, 6), np.float32)
