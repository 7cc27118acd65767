"""Extend far surfaces behind the near ones that hide them, as in a layered depth image.

A novel view sees parts of a far surface that no camera saw, which would otherwise be black holes.
The layer is added after training, whose depth terms fade any Gaussian behind a surface.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from scipy.ndimage import distance_transform_edt

from real4d_hf.core.arrays import F32, U8, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.model_renderer import ModelRenderer
from real4d_hf.generation.stereo.pyramid import DEPTH_TOLERANCE, resize_image
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.train.surfels import build_surfels, sample_pixels
from real4d_hf.splats.devices import disable_intra_op_threads
from real4d_hf.splats.model import GaussianModel

_RENDER_PIXELS = 100_000
_LAYER_PIXELS = 7000  # The layer has one surfel per pixel of images of this size.

_MIN_DEPTH_RATIO = 2.5  # across a discontinuity
_EXTENT = 0.1  # of the image width
_OFFSET, _FAR_PERCENTILE = 2, 99.9
"""The layer lies at this multiple of this percentile of depth, so that it hides nothing."""


def add_hidden_layer(model: GaussianModel, cameras: Sequence[CachedView]) -> GaussianModel:
    """Return `model` with more static Gaussians, behind its depth discontinuities in `cameras`."""
    if any(view.mask_file for view in cameras):  # transparent pixels must stay empty
        return model
    views = StereoViews.from_cameras(cameras).with_max_pixels(_RENDER_PIXELS)
    with disable_intra_op_threads():
        renders = ModelRenderer(replace(model, dynamic=[]), views).static
    views = views.with_max_pixels(_LAYER_PIXELS)
    views = replace(views, c2w=np.stack(list(map(model.to_model_pose, views.c2w))))
    depths = renders.depths / np.float32(model.unit)
    depths = np.stack([resize_image(depth, views.size, cv2.INTER_NEAREST) for depth in depths])
    layer_depth = np.float32(_OFFSET * max(float(np.percentile(depths, _FAR_PERCENTILE)), 1))

    def extend_view(view: int) -> tuple[U8, F32]:
        image = resize_image(renders.images[view].astype(np.float32), views.size)
        colors, is_hidden = _extend_far_surfaces(image, depths[view])
        depth = is_hidden * layer_depth
        in_view = views.count_consistent_views(view, depth, depths, DEPTH_TOLERANCE).in_view
        return colors, is_hidden / (in_view + np.float32(1))

    results = map_in_threads(extend_view, range(len(views)))
    colors, weights = map(np.stack, zip(*results, strict=True))
    planes = np.broadcast_to(np.array([1 / layer_depth, 0, 0], np.float32), colors.shape)
    mask = sample_pixels(weights, int(weights.sum()), seed=0)
    layer = build_surfels(views, colors, planes, mask, radius=1)
    layer["harmonics"] = torch.zeros(len(model.static["harmonics"]), *layer["colours"].shape)
    static = {n: torch.cat([rows, layer[n].to(rows)], -1) for n, rows in model.static.items()}
    return replace(model, static=static)


def _extend_far_surfaces(image: F32, depth: F32) -> tuple[U8, Bool]:
    """Return the blurred color of each pixel's nearest far surface, and where that continues."""
    radius = max(round(_EXTENT * depth.shape[1]), 1)
    depth = np.asarray(cv2.medianBlur(depth, 5), np.float32)
    nearest = cv2.erode(np.where(depth > 0, depth, np.inf), np.ones((radius | 1,) * 2, np.uint8))
    is_far = depth / _MIN_DEPTH_RATIO > nearest
    if not is_far.any():
        return np.zeros(image.shape, np.uint8), is_far
    distances, indices = distance_transform_edt(~is_far, return_indices=True)
    weights = is_far[..., None].astype(np.float32)
    sums = cv2.GaussianBlur(np.dstack([image * weights, weights]), (0, 0), radius / 4)
    colors = (sums[..., :3] / (sums[..., 3:] + 1e-12))[*indices]
    return colors.round().astype(np.uint8), (distances < radius) & (depth > 0)
