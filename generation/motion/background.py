"""Summarize a whole capture per pixel: the surface behind all motion, and evidence of rest."""

from typing import NamedTuple

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, U8, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.model_renderer import ModelRenderer
from real4d_hf.generation.motion.patches import compute_log_intensity
from real4d_hf.generation.verification.verifier import DepthVerifier

_SAMPLED_FRAME_COUNT = 8
_BLUR_SIGMA, _WINDOW = 1.0, (7, 7)  # in pixels
_MAX_STATIC_DISPLACEMENT = 0.2  # in pixels
_NOISE_VARIANCE, _MAX_NOISE_DISPLACEMENT = 0.5, 0.55
"""Noise may add this variance, if that resembles at most this displacement of the texture."""
_MIN_RESIDUAL_VARIANCE = 0.05  # A compressed video repeats textureless blocks exactly.
_MIN_STATIC_FRAME_FRACTION = 0.7
_OCCLUDER_WINDOW, _MAX_CONCAVITY = 11, 0.015
_PLANE_WINDOW, _MAX_PLANE_DEVIATION = 31, 0.8  # in pixels, and in pixel footprints


class Background(NamedTuple):
    depths: F32  # (V, H, W) the farthest depth over time. The static Gaussians may have holes.
    images: U8  # (V, H, W, 3) the captured color at the time of that depth
    is_static: Bool  # (V, H, W) textured, and at the same position in most frames
    is_planar: Bool  # (V, H, W) within a large plane, such as a floor or a wall


def estimate_background(renderer: ModelRenderer, verifier: DepthVerifier) -> Background:
    """Return the background of the verifier's cameras, from frames that span the capture."""
    medians, last_index = verifier.medians, verifier.cameras[0].frame_count - 1
    indices = np.unique(np.linspace(0, last_index, _SAMPLED_FRAME_COUNT).round()).astype(int)
    depths, images = np.zeros(medians.shape[:3], np.float32), medians.copy()
    match_counts = np.zeros(depths.shape, np.uint8)

    def add_view(arguments: tuple[int, int, F32]) -> None:
        view, index, depth = arguments
        index = min(max(index + verifier.lags[view], 0), last_index)
        image = verifier.cameras[view].read_frame(index, depth.shape)
        cv2.copyTo(image, (depth > depths[view]).view(np.uint8), images[view])
        np.maximum(depths[view], depth, out=depths[view])
        match_counts[view] += _is_aligned(image, medians[view])

    for index in indices.tolist():
        renders = renderer.render_frame(index).depths
        list(map_in_threads(add_view, [(view, index, d) for view, d in enumerate(renders)]))
    # The contour of a static occluder is no evidence about the surface behind it.
    is_static = match_counts > _MIN_STATIC_FRAME_FRACTION * len(indices)
    is_static &= [_compute_concavity(d, _OCCLUDER_WINDOW) < _MAX_CONCAVITY for d in depths]
    focals = verifier.background.views.intrinsics[:, 0, 0]
    return Background(depths, images, is_static, np.stack(list(map(_is_planar, depths, focals))))


def _compute_concavity(depth: F32, side: int) -> F32:
    """Return how far each pixel is behind its `side` x `side` window, relative to its `depth`.

    This is 0 on a plane, where inverse depth is linear.
    """
    return np.asarray(cv2.blur(1 / depth.clip(1e-6).astype(float), (side, side)) * depth - 1, "f4")


def _is_planar(depth: F32, focal: float) -> Bool:
    deviations = np.abs(_compute_concavity(depth, _PLANE_WINDOW)) * focal
    return np.asarray(cv2.blur(deviations, (_PLANE_WINDOW // 2,) * 2) < _MAX_PLANE_DEVIATION)


def _is_aligned(image: U8, median: U8) -> Bool:
    """Return where texture shows that `image` is within `_MAX_STATIC_DISPLACEMENT` of `median`."""
    current, reference = (compute_log_intensity(each, _BLUR_SIGMA) for each in (image, median))
    gy, gx = np.gradient(reference)
    xx, xy, yy = (cv2.blur(np.asarray(product), _WINDOW) for product in (gx * gx, gx * gy, gy * gy))
    # A straight edge may slide along itself, so it counts less than isotropic texture.
    gradient_energy = 0.4 * (xx + yy) + 1.2 * np.sqrt((xx * yy - xy * xy).clip(0))
    difference = current - reference
    variance = cv2.blur(difference**2, _WINDOW) - cv2.blur(difference, _WINDOW) ** 2
    max_variance = np.minimum(
        _MAX_STATIC_DISPLACEMENT**2 / 2 * gradient_energy + _NOISE_VARIANCE,
        _MAX_NOISE_DISPLACEMENT**2 / 2 * gradient_energy,
    )
    return np.asarray(variance + _MIN_RESIDUAL_VARIANCE < max_variance)
