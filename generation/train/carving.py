"""Remove static Gaussians that hide a surface which explains the captured images better.

A false surface is several Gaussians thick, so fading any one of them gains nothing, and gradient
descent keeps it. Each camera therefore renders the model with and without its nearest surface.
"""

from collections.abc import Sequence

import cv2
import numpy as np
import torch

from real4d_hf.core.arrays import F32
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.color_fit import compute_squared_errors, fit_color_transform
from real4d_hf.geometry.windows import CropWindow, limit_pixel_count
from real4d_hf.splats.devices import disable_intra_op_threads
from real4d_hf.splats.model import GaussianModel, to_uint8
from real4d_hf.splats.raster import blend_splats, normalize_depth

_MAX_PIXELS = 130_000
_LAYER_DEPTH_RATIO = 1.2  # The nearest surface extends to this multiple of the rendered depth.
_ERROR_SIGMA_PIXELS = 1.5
_MIN_BACK_OPACITY = 0.7
_MIN_VIEWS, _MAX_ERROR_RATIO, _ERROR_MARGIN = 2, 0.9, 0.005
"""Removing a Gaussian's surface must lower the error in this many views, to this ratio and by this
margin, on average."""
_FREE_SLOT_LOGIT = -12


def carve_false_surfaces(model: GaussianModel, cameras: Sequence[CachedView]) -> None:
    """Turn the static Gaussians of false surfaces in `model` into free slots."""

    def compare_view(camera: int) -> F32:
        view = cameras[camera]
        index = view.find_nearest_present_index(camera * view.frame_count // len(cameras))
        return _compare_layers(model, view, index)

    with disable_intra_op_threads() as thread_count:
        comparisons = list(map_in_threads(compare_view, range(len(cameras)), thread_count))
    view_counts, front_errors, back_errors = np.sum(comparisons, 0)
    is_false = back_errors + _ERROR_MARGIN * view_counts < _MAX_ERROR_RATIO * front_errors
    is_false &= view_counts >= _MIN_VIEWS
    model.static["opacity_logits"][torch.from_numpy(is_false).to(model.device)] = _FREE_SLOT_LOGIT


def _compare_layers(model: GaussianModel, view: CachedView, index: int) -> F32:
    """Return (3, N) rows for the static Gaussians: 1, and the error of frame `index` with and
    without the nearest surface. They are 0 unless a Gaussian is on it and another lies behind."""
    size, time_slice = limit_pixel_count(view.size, _MAX_PIXELS), model.get_time_slice(index)
    intrinsics = CropWindow.from_full_image(view.size, size).transform_intrinsics(view.intrinsics)
    splats, colors, z = model.project_time_slice(time_slice, intrinsics, view.c2w, size)
    front = blend_splats(splats, torch.cat([colors, z.clamp(min=1e-3).reciprocal()[None]]), z, size)
    x, y = splats[:2].floor()
    is_inside = (x >= 0) & (x < size[1]) & (y >= 0) & (y < size[0]) & (splats[5] > 0)
    pixels = torch.where(is_inside, y * size[1] + x, 0).long()
    inverse_depth = normalize_depth(front[3], front[4]).flatten()[pixels]
    is_front = is_inside & (z * inverse_depth < _LAYER_DEPTH_RATIO)
    is_back = is_inside & ~is_front
    back = blend_splats(splats[:, is_back], colors[:, is_back], z[is_back], size)

    photo, is_opaque = view.read_frame(index, size), ~view.read_transparency_mask(index, size)
    renders = [to_uint8(normalize_depth(each[:3], each[-1]).clamp(0, 1)) for each in (front, back)]
    transform = fit_color_transform(renders[0], photo, is_opaque)
    maps = [np.ones(size, np.float32)]
    for render in renders:
        errors = np.sqrt(compute_squared_errors(render, photo, transform))
        maps.append(np.asarray(cv2.GaussianBlur(errors, (0, 0), _ERROR_SIGMA_PIXELS), np.float32))
    has_back = (back[-1] > _MIN_BACK_OPACITY).cpu().numpy() & is_opaque
    count = model.static["means"].shape[1]
    rows = (np.stack(maps) * has_back).reshape(3, -1)[:, pixels[:count].cpu().numpy()]
    return np.asarray(rows * is_front[:count].cpu().numpy())
