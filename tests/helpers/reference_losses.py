"""Reference training losses in plain PyTorch, whose gradients the fused kernels must match."""

import torch
from torch.nn.functional import avg_pool2d


def compute_photometric_loss(image, photo, visible, weights):
    expected = photo / 255
    error = (image[:3] - expected) * (image.detach()[-1] * visible > 0)
    squared = error * error
    error_variance = avg_pool2d(squared, 6) - avg_pool2d(error, 6).square()
    photo_variance = avg_pool2d(expected * expected, 6) - avg_pool2d(expected, 6).square()
    structure = error_variance / (2 * photo_variance + error_variance.detach() + 0.03**2)
    return (
        error.abs().mean() + weights.squared * squared.mean() + weights.structure * structure.mean()
    )


def compute_geometry_loss(sums, prior, supervision, visible, weights):
    depth_sum, square_sum, alpha = sums.where(sums[-1] > 0, prior[2:])
    stereo, confidence = prior[0], prior[1] * supervision[0]
    textureless = supervision[2] * (supervision[1] / -10).exp()
    depth = (depth_sum / alpha.clamp(min=1e-3)).clamp(min=1e-2)
    variance = (square_sum / alpha.clamp(min=1e-3) - depth.square()).clamp(min=0)
    deviation = (variance / depth.detach().square() + 1e-4).sqrt()
    spread = 0.1 * deviation / (0.1 + deviation)
    stereo_error = 0.05 * ((depth - stereo).abs() / stereo / 0.05).log1p()
    loss = (
        weights.stereo_depth * (confidence * stereo_error).mean()
        + weights.spread * ((1 + textureless) * spread).mean()
        + weights.coverage * torch.where(visible > 0, 1 - alpha, alpha).mean()
    )
    inverse, textureless = depth.reciprocal()[None], textureless[None]
    for _ in range(3):
        if min(inverse.shape[1:]) < 4:
            break
        center = inverse[:, 1:-1, 1:-1]
        horizontal = (inverse[:, 1:-1, 2:] + inverse[:, 1:-1, :-2] - 2 * center).abs()
        vertical = (inverse[:, 2:, 1:-1] + inverse[:, :-2, 1:-1] - 2 * center).abs()
        curvature = (horizontal + vertical) / center.detach()
        curvature = 0.03 * curvature / (0.03 + curvature)
        loss = loss + weights.planarity * (curvature * textureless[:, 1:-1, 1:-1]).mean()
        inverse, textureless = avg_pool2d(inverse, 3), avg_pool2d(textureless, 3).square()
    return loss
