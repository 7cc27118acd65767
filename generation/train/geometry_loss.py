"""The geometry loss: stereo depth, depth spread, coverage and planarity, at every second pixel."""

from itertools import pairwise

import torch
from torch import Tensor

from real4d_hf.core.arrays import Size
from real4d_hf.generation.train.config import LossWeights
from real4d_hf.kernels.fused import run_kernel
from real4d_hf.kernels.tracing import NamedRows, Row, Rows, compute_gradients
from real4d_hf.splats.raster import normalize_depth

PRIOR_ROWS = 5
"""A prior holds stereo depth, its confidence, and the static layer's z, z squared and alpha."""
_STEREO_TOLERANCE, _CURVATURE_TOLERANCE, _SPREAD_TOLERANCE = 0.05, 0.03, 0.1
"""The loss grows logarithmically past these relative errors, which indicate outliers or edges."""
_CONTRAST_SCALE = 10
"""A pixel's textureless weight is `exp(-contrast / _CONTRAST_SCALE)`, in gray levels."""
_PYRAMID_LEVELS, _POOLING, _MIN_LEVEL_SIDE = 3, 3, 4


class GeometryLoss:
    """Computes the geometry loss's gradient in preallocated buffers. The levels of the planarity
    term's pyramid are stacked vertically in one atlas, so that one kernel launch covers them all.
    """

    def __init__(
        self, size: Size, weights: LossWeights, factor: float, device: torch.device
    ) -> None:
        """Allocate buffers for subsampled images of `size`. `factor` multiplies all `weights`."""
        self._size, (height, width) = size, size
        terms = weights.stereo_depth, weights.spread, weights.coverage
        self._weights = tuple(factor * weight / (height * width) for weight in terms)
        sizes = [(height // _POOLING**k, width // _POOLING**k) for k in range(_PYRAMID_LEVELS)]
        sizes = [size, *(each for each in sizes[1:] if min(each) >= _MIN_LEVEL_SIDE)]
        self._grid = sum(level_height for level_height, _ in sizes), width
        # The atlas holds inverse depth, textureless weight and term weight, with a 1-pixel border.
        self._atlas = torch.zeros(3, self._grid[0] + 2, width + 2, device=device)
        self._atlas[0] = 1
        self._stencil_gradients = torch.zeros_like(self._atlas)
        self._inverse_gradient = torch.zeros(self._grid, device=device)
        self._levels, top = [], 0
        for level_height, level_width in sizes:
            region = slice(top, top + level_height), slice(level_width)
            level = _get_shifted_view(self._atlas)[:, *region]
            if min(level_height, level_width) >= _MIN_LEVEL_SIDE:
                interior = level[2, 1:-1, 1:-1]
                interior.fill_(factor * weights.planarity / interior.numel())
            self._levels.append((level[:2], self._inverse_gradient[region]))
            top += level_height

    def compute_gradient(
        self,
        sums: Tensor,  # (3, h, w) blended z, z squared and alpha; 0 where nothing was blended
        prior: Tensor,  # (PRIOR_ROWS, h, w)
        supervision: Tensor,  # (3, h, w) uint8, as in `TrainingTarget`
        visible: Tensor,  # (h, w) uint8
        gradient: Tensor,  # (3, h, w)
    ) -> None:
        """Write the gradient of the loss with respect to `sums` into `gradient`."""
        rows, levels = {"sums": sums, "prior": prior, "supervision": supervision}, self._levels
        run_kernel(_get_finest_level, self._size, rows, {}, {"level": levels[0][0]})
        for (fine, _), (coarse, _) in pairwise(levels):
            grid = coarse.shape[1], coarse.shape[2]
            run_kernel(_pool_level, grid, {"fine": _split_blocks(fine)}, {}, {"level": coarse})

        outputs = {"gradients": _get_shifted_view(self._stencil_gradients)}
        run_kernel(_differentiate_planarity, self._grid, _get_stencil(self._atlas), {}, outputs)
        stencil, outputs = _get_stencil(self._stencil_gradients), {"sum": self._inverse_gradient}
        run_kernel(_transpose_stencil, self._grid, stencil, {}, outputs)
        for (_, coarse), (_, fine) in pairwise(reversed(levels)):
            _split_blocks(fine).add_(coarse, alpha=_POOLING**-2)

        rows |= {"visible": visible, "inverse_gradient": levels[0][1]}
        shared = {"weights": self._weights}
        run_kernel(_differentiate_pixel_terms, self._size, rows, shared, {"sums": gradient})


def _get_shifted_view(padded: Tensor, down: int = 0, right: int = 0) -> Tensor:
    """Return the interior of the (..., H + 2, W + 2) `padded`, shifted `down` and `right`."""
    height, width = padded.shape[-2:]
    return padded[..., 1 + down : height - 1 + down, 1 + right : width - 1 + right]


def _get_stencil(padded: Tensor) -> dict[str, Tensor]:
    offsets = {"center": (0, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
    return {name: _get_shifted_view(padded, *offset) for name, offset in offsets.items()}


def _split_blocks(image: Tensor) -> Tensor:
    """Return a (..., 3, 3, H // 3, W // 3) view of the (..., H, W) `image`."""
    blocks = image.unfold(-2, _POOLING, _POOLING).unfold(-2, _POOLING, _POOLING)
    return blocks.movedim((-2, -1), (-4, -3))


def _complete_sums(sums: Rows, prior: Rows) -> Rows:
    """Return `sums`, or the static layer's where no dynamic Gaussian caused blending."""
    return [
        blended.where(sums[2] > 0, static) for blended, static in zip(sums, prior[2:], strict=True)
    ]


def _get_depth(sums: Rows) -> Row:
    return normalize_depth(sums[0], sums[2]).clamp(min=1e-2)


def _get_textureless_weight(supervision: Rows) -> Row:
    return supervision[2] * (supervision[1] / -_CONTRAST_SCALE).exp()


def _apply_robust_loss(error: Row, tolerance: float) -> Row:
    return tolerance * (1 + error / tolerance).log()


def _apply_bounded_loss(error: Row, tolerance: float) -> Row:
    """Return a loss under `tolerance`. An unbounded one would shorten each depth discontinuity,
    rounding off corners and closing gaps."""
    return error / (1 + error / tolerance)


def _get_finest_level(rows: NamedRows, _: NamedRows) -> NamedRows:
    depth = _get_depth(_complete_sums(rows["sums"], rows["prior"]))
    return {"level": [depth.reciprocal(), _get_textureless_weight(rows["supervision"])]}


def _pool_level(rows: NamedRows, _: NamedRows) -> NamedRows:
    inverse, textureless = (sum(map(sum, block)) / _POOLING**2 for block in rows["fine"])
    return {"level": [inverse, textureless * textureless]}


def _differentiate_planarity(rows: NamedRows, _: NamedRows) -> NamedRows:
    """Return the gradients of the planarity term for the center pixel, a horizontal neighbor and
    a vertical neighbor. The term penalizes the second derivative of inverse depth, 0 on a plane.
    """
    _, textureless, weight = rows["center"]

    def compute_loss(inverse: NamedRows) -> Row:
        center = inverse["center"]
        horizontal = (inverse["left"] + inverse["right"] - 2 * center).abs()
        vertical = (inverse["up"] + inverse["down"] - 2 * center).abs()
        curvature = (horizontal + vertical) / center.detach()
        return weight * textureless * _apply_bounded_loss(curvature, _CURVATURE_TOLERANCE)

    gradients = compute_gradients(compute_loss, {name: pixel[0] for name, pixel in rows.items()})
    return {"gradients": [gradients[name] for name in ("center", "left", "up")]}


def _transpose_stencil(rows: NamedRows, _: NamedRows) -> NamedRows:
    horizontal, vertical = rows["left"][1] + rows["right"][1], rows["up"][2] + rows["down"][2]
    return {"sum": rows["center"][0] + horizontal + vertical}


def _differentiate_pixel_terms(rows: NamedRows, shared: NamedRows) -> NamedRows:
    (stereo_depth, confidence, *_), supervision = rows["prior"], rows["supervision"]
    stereo_weight, spread_weight, coverage_weight = shared["weights"]

    def compute_loss(leaves: NamedRows) -> Row:
        _, square_sum, alpha = sums = _complete_sums(leaves["sums"], rows["prior"])
        depth = _get_depth(sums)
        stereo = _apply_robust_loss((depth - stereo_depth).abs() / stereo_depth, _STEREO_TOLERANCE)
        variance = (normalize_depth(square_sum, alpha) - depth.square()).clamp(min=0)
        deviation = (variance / depth.detach().square() + 1e-4).sqrt()
        spread = _apply_bounded_loss(deviation, _SPREAD_TOLERANCE)
        # Opacity is penalized in masked pixels, where no captured image constrains the Gaussians.
        coverage = (1 - alpha).where(rows["visible"] > 0, alpha)
        return (
            stereo_weight * confidence * supervision[0] * stereo
            + spread_weight * (1 + _get_textureless_weight(supervision)) * spread
            + coverage_weight * coverage
            + rows["inverse_gradient"] / depth
        )

    return compute_gradients(compute_loss, {"sums": rows["sums"]})
