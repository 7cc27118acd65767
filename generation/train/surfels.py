"""Sample pixels of depth maps, and turn them into flat Gaussians (surfels)."""

import numpy as np
import torch
from scipy.spatial import KDTree

from real4d_hf.core.arrays import F32, F64, U8, Bool
from real4d_hf.generation.stereo.pyramid import compute_plane_depths
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.splats.model import GaussianGroup

_MAX_RADIUS = 0.015  # relative to a surfel's depth
_THICKNESS = 0.15  # relative to its radius


def sample_pixels(weights: F32, count: int, seed: int) -> Bool:
    """Return a mask of up to `count` pixels, drawn in proportion to `weights`.

    Stratified sampling leaves fewer gaps than independent sampling.
    """
    cumulative = np.cumsum(weights, dtype=np.float64)
    count = count if cumulative[-1] > 0 else 0
    jitter = np.random.default_rng(seed).random(count)
    samples = (np.arange(count) + jitter) * cumulative[-1] / max(count, 1)
    mask = np.zeros(weights.shape, bool)
    mask.flat[np.searchsorted(cumulative, samples)] = True
    return mask


def build_surfels(
    views: StereoViews, images: U8, planes: F32, mask: Bool, radius: float
) -> GaussianGroup:
    """Return a surfel per pixel of the (V, H, W) `mask`, in the coordinates of `views`.

    `radius` is a multiple of the mean distance to the four nearest surfels.
    """
    depth, indices = compute_plane_depths(planes), range(len(views))
    points = np.concatenate([views.unproject_pixels(v, depth[v], mask[v]) for v in indices])
    normals = np.concatenate([views.compute_normals(v, planes[v], mask[v]) for v in indices])
    pixel_sizes = depth[mask] / views.intrinsics[:, 0, 0].mean()
    tree = KDTree(points)
    spacings = tree.query(points, k=[2, 3, 4, 5])[0].mean(1)
    radii = (radius * spacings).clip(pixel_sizes / 2, _MAX_RADIUS * depth[mask])
    parameters = {
        "means": points,
        "quats": _compute_surfel_quats(normals),
        "log_scales": np.log(radii[:, None] * [1, 1, _THICKNESS]),
        "opacity_logits": np.full(len(points), 1.0),
        "colours": images[mask] / 255,
    }
    # In k-d tree order, spatial neighbors are adjacent in memory.
    return {name: to_rows(values[tree.indices]) for name, values in parameters.items()}


def _compute_surfel_quats(normals: F64) -> F64:
    """Return (N, 4) wxyz quaternions that rotate z onto the (N, 3) `normals`, up to sign."""
    x, y, z = (normals * np.where(normals[:, 2:] < 0, -1, 1)).T
    return np.asarray(np.stack([1 + z, -y, x, 0 * z], -1) / np.sqrt(2 + 2 * z)[:, None])


def to_rows(values: F64) -> torch.Tensor:
    """Return the (N, ...) `values` in float32, with the Gaussians along the last axis."""
    return torch.from_numpy(np.ascontiguousarray(values.T, np.float32))
