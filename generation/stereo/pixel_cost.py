"""Compare single pixels: with the views that see their point, and with their neighbors.

Unlike a patch, a pixel has one depth even beside a discontinuity.
"""

from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, I64, U8
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.kernels.jit import compile_inline

_SOURCE_COUNT = 8
_NOISE_FACTOR = 0.4  # of the matching noise, which is an upper bound
_MAX_COLOR_ERROR, _GRADIENT_FACTOR = 7, 0.4
"""A view's cost is 1 from this error, of 255, plus this multiple of the pixel's gradient."""
PRIOR_COST, _PRIOR_VIEW_COUNT = 0.55, 1.5
_FREE_SPACE_COST = 0.3
_GAIN_STRIDE, _GAIN_OFFSET = 6, 5  # in pixels, and of 255
_COLOR_WEIGHTS = np.asarray(1 / (1 + (np.arange(3 * 256) / 30) ** 2) ** 2, np.float32)
"""By the summed difference of two colors. A difference of 10 per channel gives a quarter."""


class PixelInputs(NamedTuple):
    """Holds what `compute_pixel_cost` needs for the pixels of the view `reference`."""

    images: U8  # (V, H, W, 3)
    inverse_depths: F32  # (V, H, W), which determine occlusion; 0 where a view is masked
    reference: int
    sources: I64  # (S,)
    warps: F32  # (S, 12)
    gains: F32  # (S, 3) from each source's colors to those of `reference`
    noise: float  # of inverse depth


def build_pixel_inputs(
    views: StereoViews, images: U8, inverse_depths: F32, view: int
) -> PixelInputs:
    sources = views.select_source_views(view, _SOURCE_COUNT)
    warps, noise = views.warps[view, sources], _NOISE_FACTOR * views.inverse_depth_noise
    gains = _estimate_gains(images[view], inverse_depths[view], images[sources], warps)
    return PixelInputs(images, inverse_depths, view, sources, warps, gains, noise)


def get_spiral_offsets(radius: float, count: int, angle: float = 0) -> I64:
    """Return the (2, `count`) x and y of pixels that cover a disk, on a Fibonacci spiral."""
    steps = np.arange(count)
    distances, angles = radius * np.sqrt((steps + 0.5) / count), 2.39996 * steps + angle
    return np.asarray(np.rint(distances * [np.cos(angles), np.sin(angles)]), np.int64)


def _estimate_gains(image: U8, inverse_depth: F32, source_images: U8, warps: F32) -> F32:
    """Return the (S, 3) median ratios of `image` to each of `source_images`, at shared points."""
    height, width = inverse_depth.shape
    ys, xs = np.mgrid[:height:_GAIN_STRIDE, :width:_GAIN_STRIDE].reshape(2, -1)
    points = np.stack([xs, ys, np.ones_like(xs), inverse_depth[ys, xs]])
    gains = np.ones((len(warps), 3), np.float32)
    for gain, source, warp in zip(gains, source_images, warps, strict=True):
        u, v, w = warp.reshape(3, 4) @ points
        shared = (u > 0) & (u < (width - 1) * w) & (v > 0) & (v < (height - 1) * w)
        shared &= points[3] > 0
        if shared.any():
            columns, rows = np.rint(np.stack([u, v])[:, shared] / w[shared]).astype(int)
            own = image[ys[shared], xs[shared]] + np.float32(_GAIN_OFFSET)
            gain[:] = np.median(own / (source[rows, columns] + np.float32(_GAIN_OFFSET)), 0)
    return gains


@compile_inline
def compute_color_weight(image: U8, y: int, x: int, other_y: int, other_x: int) -> float:
    """Return the similarity of two pixels of the RGB `image`, from 0 to 1."""
    difference = np.int64(0)
    for c in range(3):
        difference += abs(np.int64(image[y, x, c]) - np.int64(image[other_y, other_x, c]))
    return float(_COLOR_WEIGHTS[difference])


@compile_inline
def compute_pixel_cost(
    inputs: PixelInputs, y: int, x: int, q: float, tolerance: float, prior: float
) -> float:
    """Return the mean cost of the inverse depth `q` at a pixel, over the views that see it.

    The mean of few views tends toward `prior`.
    """
    images, view = inputs.images, inputs.reference
    _, height, width, _ = images.shape
    left, right = max(x - 1, 0), min(x + 1, width - 1)
    top, bottom = max(y - 1, 0), min(y + 1, height - 1)
    max_error = 3.0 * _MAX_COLOR_ERROR
    for c in range(3):
        gradient = abs(float(images[view, y, right, c]) - float(images[view, y, left, c]))
        gradient += abs(float(images[view, bottom, x, c]) - float(images[view, top, x, c]))
        max_error += _GRADIENT_FACTOR * gradient
    cost_sum, view_count = prior * _PRIOR_VIEW_COUNT, _PRIOR_VIEW_COUNT
    for k in range(len(inputs.sources)):
        source, m = inputs.sources[k], inputs.warps
        w = m[k, 8] * x + m[k, 9] * y + m[k, 10] + m[k, 11] * q
        u = (m[k, 0] * x + m[k, 1] * y + m[k, 2] + m[k, 3] * q) / w
        v = (m[k, 4] * x + m[k, 5] * y + m[k, 6] + m[k, 7] * q) / w
        if not (w > 0 and 0 <= u < width - 1 and 0 <= v < height - 1):
            continue
        source_q = inputs.inverse_depths[source, int(v + 0.5), int(u + 0.5)] * w
        if source_q <= 0 or source_q > q + tolerance:  # masked, or occluded
            continue
        i, j, error = int(v), int(u), 0.0
        a, b = u - j, v - i
        for c in range(3):
            upper = images[source, i, j, c] * (1 - a) + images[source, i, j + 1, c] * a
            lower = images[source, i + 1, j, c] * (1 - a) + images[source, i + 1, j + 1, c] * a
            color = upper * (1 - b) + lower * b
            error += abs(color * inputs.gains[k, c] - images[view, y, x, c])
        cost_sum += min(error / max_error, 1.0) + _FREE_SPACE_COST * (source_q < q - tolerance)
        view_count += 1
    return cost_sum / view_count
