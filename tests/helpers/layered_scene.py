"""Ray-trace textured fronto-parallel layers from a line of cameras, and model them as Gaussians."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from real4d_hf.generation.capture.frame_cache import CachedView, write_frame_file
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.geometry.cameras import build_intrinsics, build_pose
from real4d_hf.splats.model import GaussianModel

SIZE, FOCAL = (72, 96), 96
_MODEL_ORIGIN, _MODEL_UNIT = np.array([0.3, -0.2, 0.1]), 3.0


def build_square_predicate(half_side, is_inside=True):
    """Return a function of world x and y that selects a centered square, or its complement."""
    return lambda x, y: (np.maximum(np.abs(x), np.abs(y)) < half_side) == is_inside


class Layer(NamedTuple):
    """The part of the plane z = `depth` that `contains(x, y)` selects."""

    depth: float
    contains: Callable = build_square_predicate(np.inf)
    seed: int = 0
    contrast: float = 30  # the texture's standard deviation, of 255

    def compute_colors(self, points, focal):
        """Return the colors of (..., 3) `points`, with periods of 7 to 20 pixels at `focal`."""
        rng = np.random.default_rng(self.seed)
        angles, phases = rng.uniform(0, 2 * np.pi, (2, 24))
        frequencies = 2 * np.pi / rng.uniform(7, 20, 24) * [np.cos(angles), np.sin(angles)]
        waves = np.sin(points[..., :2] * (focal / self.depth) @ frequencies + phases)
        colors = 128 + self.contrast * waves @ rng.normal(1, 0.3, (24, 3)) / np.sqrt(12)
        return colors.clip(0, 255).round().astype(np.uint8)


WALL, FACADE = Layer(2, build_square_predicate(0.4, is_inside=False)), Layer(10, seed=1)
WINDOW_SCENE = [WALL, FACADE]


def build_line_rig(camera_count, baseline, focal=FOCAL):
    """Return cameras that face +z, centered on the origin and `baseline` apart along x."""
    centers = np.outer(np.arange(camera_count) - (camera_count - 1) / 2, [baseline, 0, 0])
    intrinsics = build_intrinsics([focal] * camera_count, focal, SIZE[1] / 2, SIZE[0] / 2)
    return StereoViews(intrinsics, build_pose(np.stack([np.eye(3)] * camera_count), centers), SIZE)


def render_layers(layers, views):
    """Return the (V, H, W, 3) images and (V, H, W) depths of `layers`, 0 where there is none."""
    shape = len(views), *views.size
    images, depths = np.zeros((*shape, 3), np.uint8), np.zeros(shape, np.float32)
    for layer in sorted(layers, key=lambda layer: -layer.depth):
        depth = np.full(views.size, layer.depth, np.float32)
        points = [views.unproject_pixels(view, depth, depth > 0) for view in range(len(views))]
        points = np.reshape(points, images.shape)
        mask = layer.contains(points[..., 0], points[..., 1])
        images[mask] = layer.compute_colors(points[mask], views.intrinsics[0, 0, 0])
        depths[mask] = layer.depth
    return images, depths


def build_planes(depths):
    """Return the (..., 3) fronto-parallel planes at the positive `depths`."""
    return np.float32([1, 0, 0]) / depths[..., None]


def write_cameras(directory, views, images, transparent=None):
    """Return single-frame cameras with `images`, and optional (V, H, W) `transparent` masks."""
    cameras = []
    for view, image in enumerate(images):
        file, mask_file = directory / f"{view}.frames", None
        write_frame_file(file, [image], 1)
        if transparent is not None:
            np.packbits(transparent[view]).tofile(mask_file := directory / f"{view}.hidden")
        geometry = views.intrinsics[view], views.c2w[view], views.size
        cameras.append(CachedView(f"cam{view:02d}", *geometry, np.zeros(1), file, mask_file))
    return cameras


def build_layered_model(layers):
    """Return a static model with one opaque surfel per pixel of each of `layers`, in that order."""
    rows, columns = np.mgrid[-44:44, -72:72].reshape(2, -1) + 0.5
    rays = np.column_stack([columns / FOCAL, rows / FOCAL, np.ones(len(rows))])
    points = [layer.depth * rays[layer.contains(*layer.depth * rays.T[:2])] for layer in layers]
    colors = np.vstack(
        [each.compute_colors(p, FOCAL) for each, p in zip(layers, points, strict=True)]
    )
    points = np.vstack(points)
    parameters = {
        "means": (points - _MODEL_ORIGIN) / _MODEL_UNIT,
        "quats": np.tile([1, 0, 0, 0], (len(points), 1)),
        "log_scales": np.log(points[:, 2:] * [0.8, 0.8, 0.1] / (FOCAL * _MODEL_UNIT)),
        "opacity_logits": np.full(len(points), 5),
        "colours": colors / 255,
        "harmonics": np.zeros((len(points), 3, 3)),
    }
    static = {
        name: torch.tensor(values.T).float().contiguous() for name, values in parameters.items()
    }
    return GaussianModel(static, [], 3, _MODEL_ORIGIN, _MODEL_UNIT)
