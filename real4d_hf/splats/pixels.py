"""Elementwise functions for released frames: features, surface depth, validity and quantization."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from real4d_hf.core.arrays import U8
from real4d_hf.format.codecs import MAX_DEPTH_MM, MILLIMETERS_PER_METER
from real4d_hf.format.confidence import IMAGE_MASK_BIT, PERCENT_LEVELS
from real4d_hf.format.splat_file import EVEN_ODDS_LEVEL, LOGIT_PER_LEVEL
from real4d_hf.kernels.fused import run_kernel
from real4d_hf.kernels.tracing import NamedRows, Row, Rows
from real4d_hf.splats.model import RenderMaps, get_center_rows, project_gaussians
from real4d_hf.splats.raster import normalize_depth
from real4d_hf.splats.raster.formation import BLUR_VARIANCE
from real4d_hf.splats.raster.projection import compute_dot, project_splat

MIN_OPACITY = 0.5
"""A pixel that is less opaque has no depth."""
MAX_RELATIVE_DEVIATION = 0.05
"""Blended depths are one surface if their standard deviation is below this fraction of the mean."""
SCENE_CHANNELS, OCCLUDER_CHANNELS = 8, 1
"""Splats without confidence lack the last scene channel, which is color verification."""
_MIN_VERIFIED_WEIGHT = 0.5
"""A pixel is verified only if verified Gaussians have over this fraction of its weight."""
_CONFIDENCE_TOLERANCE = 1e-5
"""A confidence passes a threshold that it misses by less, which covers float32 rounding."""
MIN_DOMINANCE = 0.8
"""Of two surfaces, a pixel takes the one that has this fraction of its weight."""
_LOGIT_GAIN, _LOGIT_BIAS, _SPREAD_WEIGHT = 1.47, 1.0, 0.13
"""These calibrate a pixel's confidence, by logistic regression on ray-traced scenes. The gain
exceeds 1 because blending averages the errors of several Gaussians."""
_SPREAD_SCALE, _MAX_SPREAD, _MIN_PROBABILITY = 0.01, 0.3, 1e-4
_OCCLUDER_OPACITY = 0.9
_OCCLUDER_MARGIN = 1.03
"""An occluder within this factor of a surface's depth would hardly change it."""


def get_depth_powers(depth: Row) -> list[Row]:
    """Return the three features to blend for Gaussians at the z-depth `depth`."""
    return [depth, depth.square(), depth.square() * depth]


def select_surface(sums: Rows, opacity: Row, dominance: Row) -> Row:
    """Return a pixel's depth from its three blended depth powers `sums` and its `opacity`.

    Of two surfaces, it takes the one with the fraction `dominance` of its weight, or else is 0.
    Two depths and their weights follow from three moments, as in Gaussian quadrature.
    """
    mean, second, third = (normalize_depth(each, opacity) for each in sums)
    variance = (second - mean.square()).clamp(min=1e-12)
    deviation = variance.sqrt()
    half_skew = (third - mean * (3 * variance + mean.square())) / (2 * variance * deviation)
    root = (1 + half_skew.square()).sqrt()
    # The dominant surface is `offset` standard deviations away. Its weight is 1 / (1 + offset^2).
    offset = -(half_skew + root.where(half_skew > 0, -root)).reciprocal()
    dominant = (mean + deviation * offset).clamp(min=0)
    dominant = dominant.where((1 + offset.square()) * dominance < 1, 0)
    depth = dominant.where(second > (1 + MAX_RELATIVE_DEVIATION**2) * mean.square(), mean)
    return depth * (1 - (opacity < MIN_OPACITY).float())


def compute_surface_depth(sums: Tensor, dominance: float, unit: float = 1) -> Tensor:
    """Return `unit` times `select_surface` of `sums`: three depth powers first, opacity last."""
    rows, shared = {"sums": sums.flatten(1)}, {"constants": (float(dominance), float(unit))}
    grid = (rows["sums"].shape[1],)
    return run_kernel(_select_scaled_surface, grid, rows, shared)["depth"].view(sums.shape[1:])


def _select_scaled_surface(rows: NamedRows, shared: NamedRows) -> NamedRows:
    (*sums, opacity), (dominance, unit) = rows["sums"], shared["constants"]
    return {"depth": select_surface(sums[:3], opacity, dominance) * unit}


class InvalidPixelCounts(NamedTuple):
    transparent: int
    overflowing: int
    unsupported: int = 0

    @classmethod
    def count_causes(cls, causes: U8) -> "InvalidPixelCounts":
        """Count each nonzero value in the `causes` of a `QuantizedFrames`."""
        return cls._make(int(np.count_nonzero(causes == k + 1)) for k in range(len(cls._fields)))


class QuantizedFrames(NamedTuple):
    image: Tensor  # (B, 3, H, W) uint8
    depth_mm: Tensor  # (B, H, W) whole numbers in float32; 0 is invalid
    causes: Tensor  # (B, H, W) uint8: 0, or the one-based field of `InvalidPixelCounts`
    unmasked_depth: Tensor  # (B, H, W) expected z-depth, verified or not
    packed_confidence: Tensor | None  # (B, H, W) uint8, as in `format.confidence`


def dequantize_confidence(level: Row) -> Row:
    """Return the confidence of a Gaussian with the stored, floating-point `level`."""
    return ((level - EVEN_ODDS_LEVEL) * LOGIT_PER_LEVEL).sigmoid().where(level > 0, 0)


def project_scene(group: NamedRows, camera: NamedRows) -> NamedRows:
    """Return the splats of `group` with their depth powers, colors and verification features.

    Those are the confidence and the color flag, or only the depth flag in splats without
    confidence. They are 0 unless `camera` lies within the Gaussian's viewing cone.
    """
    splat, colors, (depth,) = project_gaussians(group, camera).values()
    centers, cone = get_center_rows(group, camera["time"]), group["sightings"]
    ray = [center - origin for center, origin in zip(centers, camera["center"], strict=True)]
    is_in_cone = compute_dot(cone, ray) > cone[3] * compute_dot(ray, ray).sqrt()
    if "confidence" in group:
        features = [dequantize_confidence(group["confidence"]), group["color_support"]]
    else:
        features = [group["support"]]
    verification = [feature.where(is_in_cone, 0) for feature in features]
    return {"projected": [*splat, *get_depth_powers(depth), *colors, *verification]}


def project_occluders(group: NamedRows, camera: NamedRows) -> NamedRows:
    """Return the splats and depth of the spheres of `group`, which have `means` and `radii`."""
    radius = group["radii"]
    zero = 0 * radius
    unfiltered_camera = {**camera, "viewport": [*camera["viewport"][:2], BLUR_VARIANCE, 0.0]}
    quat, opacity = [zero + 1, zero, zero, zero], zero + _OCCLUDER_OPACITY
    splat, depth = project_splat(group["means"], quat, [radius] * 3, opacity, unfiltered_camera)
    return {"projected": [*splat, depth]}


def resolve_pixels(
    scene: Tensor, occluders: Tensor, unit: float, min_confidence: float
) -> RenderMaps:
    """Return a batch from the (C + 1, B, H, W) blends of `project_scene` and `project_occluders`.

    Depth and confidence are 0 where the confidence is below `min_confidence`. At 0, every opaque
    pixel has the depth of its heavier surface. `unit` is the length of a model unit.
    """
    rows = {"scene": scene.flatten(1), "occluders": occluders.flatten(1)}
    shared = {"constants": (float(unit), min_confidence - _CONFIDENCE_TOLERANCE)}
    results = run_kernel(_resolve_pixel, (scene[0].numel(),), rows, shared)
    image, depth, unmasked, *rest = (t.unflatten(-1, scene.shape[1:]) for t in results.values())
    maps = RenderMaps(image.transpose(0, 1), depth, scene[-1], unmasked)
    return maps._replace(confidence=rest[0], image_mask=rest[1].bool()) if rest else maps


def compute_pixel_confidence(confidence_sum: Row, opacity: Row, depth_powers: Rows) -> Row:
    """Return the confidence of an opaque, unoccluded pixel that one surface dominates.

    `confidence_sum` and the three `depth_powers` are blended, and not yet divided by `opacity`.
    """
    blended = normalize_depth(confidence_sum, opacity).clamp(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    mean, second = (normalize_depth(each, opacity).clamp(min=1e-6) for each in depth_powers[:2])
    deviation = (second / mean.square() - 1).clamp(0, _MAX_SPREAD**2).sqrt()
    logit = _LOGIT_GAIN * (blended / (1 - blended)).log() + _LOGIT_BIAS
    return (logit - _SPREAD_WEIGHT * (1 + deviation / _SPREAD_SCALE).log()).sigmoid()


def _resolve_pixel(rows: NamedRows, shared: NamedRows) -> NamedRows:
    powers, colors, (*verification, opacity) = (
        rows["scene"][:3],
        rows["scene"][3:6],
        rows["scene"][6:],
    )
    (occluder_depth, occluder_opacity), (unit, threshold) = rows["occluders"], shared["constants"]
    mean_depth, is_opaque = normalize_depth(powers[0], opacity), 1 - (opacity < MIN_OPACITY).float()
    depth = select_surface(powers, opacity, 0)
    depth = depth.where(depth > 0, mean_depth * is_opaque)  # rounding can make a surface negative
    is_in_front = occluder_depth * _OCCLUDER_MARGIN < depth * occluder_opacity
    is_occluded = (occluder_opacity > MIN_OPACITY) & is_in_front
    is_visible = is_opaque * (1 - is_occluded.float())
    is_verified = is_visible.where(verification[-1] > _MIN_VERIFIED_WEIGHT * opacity, 0)
    has_confidence = len(verification) > 1
    if has_confidence:
        confidence = compute_pixel_confidence(verification[0], opacity, powers) * is_visible
    else:
        confidence = is_verified
    confidence = confidence.where(select_surface(powers, opacity, MIN_DOMINANCE) > 0, 0)
    is_kept = confidence > threshold
    results = {
        "image": [channel.clamp(0, 1) for channel in colors],
        "depth": depth.where(is_kept, 0) * unit,
        "unmasked_depth": mean_depth * unit,
    }
    if has_confidence:
        results |= {"confidence": confidence.where(is_kept, 0), "image_mask": is_verified}
    return results


def quantize_frames(batch: RenderMaps) -> QuantizedFrames:
    """Return the 8-bit images, millimeter depth and packed confidence of a `batch` in meters."""
    shape = batch.depth.shape
    image = batch.image.new_empty(batch.image.shape, dtype=torch.uint8)
    causes = image.new_empty(shape)
    rows = {"image": batch.image.transpose(0, 1), "depth": batch.depth, "opacity": batch.opacity}
    outputs = {"image": image.transpose(0, 1), "causes": causes}
    packed = None
    if batch.confidence is not None and batch.image_mask is not None:
        rows |= {"confidence": batch.confidence, "image_mask": batch.image_mask}
        outputs["packed_confidence"] = packed = image.new_empty(shape)
    rows, outputs = ({name: t.flatten(-2) for name, t in each.items()} for each in (rows, outputs))
    results = run_kernel(_quantize_pixel, (shape[0], shape[1] * shape[2]), rows, {}, outputs)
    depth_mm = results["depth_mm"].view(shape)
    return QuantizedFrames(image, depth_mm, causes, batch.unmasked_depth, packed)


def _round_to_integer(value: Row) -> Row:
    return (value + 0.5).floor()


def _quantize_pixel(rows: NamedRows, _: NamedRows) -> NamedRows:
    depth_mm = _round_to_integer(rows["depth"] * MILLIMETERS_PER_METER)
    transparent = (rows["opacity"] < MIN_OPACITY).float()
    overflowing, unsupported = (depth_mm > MAX_DEPTH_MM).float(), 1 - (rows["depth"] > 0).float()
    cause = transparent + (1 - transparent) * (2 * overflowing + 3 * unsupported)
    depth_mm = depth_mm.where(cause < 1, 0)
    results = {
        "image": [_round_to_integer(255 * channel) for channel in rows["image"]],
        "depth_mm": depth_mm,
        "causes": cause,
    }
    if "confidence" in rows:
        percent = _round_down_to_level(rows["confidence"]).where(depth_mm > 0, 0)
        results["packed_confidence"] = percent + IMAGE_MASK_BIT * rows["image_mask"]
    return results


def _round_down_to_level(confidence: Row) -> Row:
    """Return the highest of `PERCENT_LEVELS` that `confidence` reaches, or 0."""
    percent = zero = 0 * confidence
    for level in PERCENT_LEVELS:
        percent = (zero + level).where(confidence > level / 100 - _CONFIDENCE_TOLERANCE, percent)
    return percent
