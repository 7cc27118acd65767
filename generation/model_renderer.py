"""Render the depth and color of a model into its training cameras."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from torch import Tensor

from real4d_hf.core.arrays import F32, U8
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.kernels.fused import is_triton_device
from real4d_hf.kernels.tracing import NamedRows
from real4d_hf.splats.model import (
    GaussianGroup,
    GaussianModel,
    Viewpoints,
    add_batch_axis,
    blend_layers,
    build_cameras,
    get_batch_size,
    project_batch,
    project_gaussians,
    stack_groups,
    to_uint8,
)
from real4d_hf.splats.pixels import compute_surface_depth, get_depth_powers
from real4d_hf.splats.raster import cpu
from real4d_hf.splats.raster.formation import SplatLayer

_MIN_DOMINANCE = 0.6
"""This is lower than for released depth, so surfaces behind translucent Gaussians are verified."""
_CHANNEL_COUNT = 6  # three powers of depth, then RGB


class ModelRenders(NamedTuple):
    depths: F32  # (..., H, W) in the capture's units
    images: U8  # (..., H, W, 3)


class ModelRenderer:
    """Renders the depth and color of a model in V fixed cameras.

    On the CPU, the static Gaussians are projected once, and blended again only around the dynamic
    ones. The result equals that of a full render.
    """

    def __init__(self, model: GaussianModel, views: StereoViews) -> None:
        self._model, self.views = model, views
        self._lock = threading.Lock()
        self._static_group = add_batch_axis(model.static)
        self._static_lists: list[cpu.BandLists] = []
        if model.dynamic and not is_triton_device(model.device):

            def cache_layer(_: int, layer: SplatLayer) -> tuple[cpu.BandLists, ModelRenders]:
                band_lists, sums = cpu.build_static_layer(*layer.get_image(0), views.size, 0)
                return band_lists, self._resolve_pixels(sums[:, None])

            cached = self._map_batches([self._static_group], 0, cache_layer)
            self._static_lists = [band_lists for band_lists, _ in cached]
            self.static = _concatenate_renders([renders for _, renders in cached])
        else:
            self.static = self._render_groups([self._static_group], 0)

    def render_frame(self, index: int) -> ModelRenders:
        """Return the renders of the whole model at the frame `index`."""
        if not self._model.dynamic:
            return self.static
        dynamic = stack_groups([self._model.get_time_slice(index).groups[1:]])
        if not self._static_lists:
            return self._render_groups([self._static_group, dynamic], index)

        def render_over_static(view: int, layer: SplatLayer) -> ModelRenders:
            static = self._static_lists[view]
            _, sums = cpu.blend_forward(*layer.get_image(0), self.views.size, 0, static)
            renders, is_static = self._resolve_pixels(sums[:, None]), sums[-1].numpy() == 0
            cv2.copyTo(self.static.depths[view], is_static.view(np.uint8), renders.depths[0])
            cv2.copyTo(self.static.images[view], is_static.view(np.uint8), renders.images[0])
            return renders

        return _concatenate_renders(self._map_batches([dynamic], index, render_over_static))

    def _render_groups(self, groups: list[GaussianGroup], index: int) -> ModelRenders:
        def render_batch(_: int, layer: SplatLayer) -> ModelRenders:
            return self._resolve_pixels(*blend_layers([layer], self.views.size))

        with self._lock:  # a batch takes much of a GPU's memory, and frames run on many threads
            return _concatenate_renders(self._map_batches(groups, index, render_batch))

    def _map_batches[Result](
        self, groups: list[GaussianGroup], index: int, function: Callable[[int, SplatLayer], Result]
    ) -> list[Result]:
        """Apply `function` to each batch's first view and its layer of `groups` at `index`."""
        views, batch_size = self.views, get_batch_size(self._model.device, self.views.size)
        viewpoints = Viewpoints(views.intrinsics, views.c2w, [index] * len(views))

        def process_batch(start: int) -> Result:
            batch = viewpoints.get_slice(start, start + batch_size)
            cameras = build_cameras(self._model, batch, views.size)
            layer = project_batch(_project_features, groups, cameras, _CHANNEL_COUNT)
            return function(start, layer)

        return list(map_in_threads(process_batch, range(0, len(views), batch_size)))

    def _resolve_pixels(self, sums: Tensor) -> ModelRenders:
        """Return the renders for the (`_CHANNEL_COUNT` + 1, B, H, W) blended `sums`."""
        depths = compute_surface_depth(sums, _MIN_DOMINANCE, self._model.unit)
        images = [to_uint8(image) for image in sums[3:6].clamp(0, 1).unbind(1)]
        return ModelRenders(depths.cpu().numpy(), np.stack(images))


def _concatenate_renders(batches: Sequence[ModelRenders]) -> ModelRenders:
    return ModelRenders._make(map(np.concatenate, zip(*batches, strict=True)))


def _project_features(group: NamedRows, camera: NamedRows) -> NamedRows:
    splat, colors, (depth,) = project_gaussians(group, camera).values()
    return {"projected": [*splat, *get_depth_powers(depth), *colors]}
