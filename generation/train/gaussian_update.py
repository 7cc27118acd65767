"""A training step's elementwise functions of the Gaussians: projection, and the fused update."""

import math
from dataclasses import dataclass

from real4d_hf.generation.train.camera_correction import LEARNED_CAMERA_SHAPES
from real4d_hf.generation.train.parameters import apply_adam
from real4d_hf.kernels.tracing import (
    NamedRows,
    Row,
    Rows,
    compute_gradients,
    map_rows,
    sum_products,
)
from real4d_hf.splats.model import PARAMETER_NAMES, project_gaussians
from real4d_hf.splats.raster.formation import SPLAT_ROWS
from real4d_hf.splats.raster.projection import compute_dot

COLOR_CHANNELS, ALL_CHANNELS = 3, 5
"""The features are RGB, followed by z and z squared in steps with the geometry loss."""
DEPTH_ROW = SPLAT_ROWS + COLOR_CHANNELS
_MIN_RENDERED_OPACITY = 0.05
_MAX_SCALE = 0.03
"""Larger Gaussians would cause depth discontinuities, since depth is measured at their centers.
Beyond one model unit the limit grows with the distance, or far surfaces would have holes."""
_LENGTH_NAMES, _MIN_RATE_DISTANCE = ("means", "velocities"), 0.25
"""These learning rates are multiplied by the distance to the camera, so a step is equally many
pixels at any depth."""


def project_features(group: NamedRows, camera: NamedRows) -> dict[str, Rows]:
    """Return the splats and features of `group` for `camera`, and 1 for each rendered Gaussian."""
    splat, colors, (depth,) = project_gaussians(group, camera).values()
    return {
        "projected": [*splat, *colors, depth, depth.square()],
        "rendered_count": (splat[5] > _MIN_RENDERED_OPACITY).float(),
    }


@dataclass(frozen=True)
class GaussianUpdate:
    """Fuses back-propagation through `project_features`, the opacity regularizer, Adam, parameter
    clamping and gradient statistics into one elementwise function of a `GaussianTable`'s rows.
    """

    keyframe_stride: int
    with_camera_gradients: bool

    def __call__(self, rows: NamedRows, shared: NamedRows) -> dict[str, Rows]:
        """Return the updated `rows`, given their "gradients" and "depth_gradients"."""
        cotangents = [*rows["gradients"], *rows["depth_gradients"]]

        def compute_loss(leaves: NamedRows) -> Row:
            projected, is_rendered = project_features(leaves, {**shared, **leaves}).values()
            # The regularizer pushes the opacity of rendered Gaussians toward 0 or 1.
            opacity = leaves["opacity_logits"].sigmoid()
            weight = shared["opacity_weight"][0] / shared["rendered_count"].clamp(min=1)
            loss = sum_products(projected, cotangents)
            return loss + weight * is_rendered * opacity * (1 - opacity)

        values = {name: rows[name][0] for name in PARAMETER_NAMES if name in rows}
        camera = {n: shared[n] for n in LEARNED_CAMERA_SHAPES if self.with_camera_gradients}
        gradients = compute_gradients(compute_loss, values | camera)
        ray = [
            mean - center for mean, center in zip(values["means"], shared["center"], strict=True)
        ]
        distance = compute_dot(ray, ray).sqrt().clamp(min=_MIN_RATE_DISTANCE)
        rates = {f"rate.{n}": shared[f"rate.{n}"] * distance for n in _LENGTH_NAMES if n in values}
        results = apply_adam(rows, {name: gradients[name] for name in values}, {**shared, **rates})
        for name, (low, high) in self._get_limits(rows, distance).items():
            results[name][0] = _clamp_rows(results[name][0], low, high)

        width, (norm_sum, step_count) = shared["viewport"][1], rows["statistics"]
        norm = ((width * cotangents[0]).square() + (width * cotangents[1]).square()).sqrt()
        results["statistics"] = [norm_sum + norm, step_count + (norm > 0).float()]
        return results | {f"gradient.{name}": gradients[name] for name in camera}

    def _get_limits(self, rows: NamedRows, distance: Row) -> dict[str, tuple[Row, Row]]:
        max_log_scale = (_MAX_SCALE * distance.clamp(min=1)).log()
        limits = {"log_scales": (-12, max_log_scale), "opacity_logits": (-12, 6)}
        if "times" not in rows:
            return limits
        stride = self.keyframe_stride
        keyframe = rows["group_indices"] * stride
        return limits | {
            "times": (keyframe - stride, keyframe + stride),
            "log_durations": (math.log(0.3), math.log(2 * stride)),
        }


def _clamp_rows(rows: Rows, low: Row, high: Row) -> Rows:
    return map_rows(lambda value: value.clamp(low, high), rows)
