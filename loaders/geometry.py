"""Batched, side-effect-free camera geometry for collated samples, on any device.

Leading axes broadcast. Pixel centers are at 0.5, axes are OpenCV's, and depth is z-depth.
Matrix products are computed elementwise, so autocast and TF32 cannot lower their precision.
"""

from functools import partial

import torch
from torch import Tensor

from real4d_hf.core.arrays import Size

_MAX_CENTER_OFFSET = 0.25
"""A principal point within this many pixels of the image center counts as centered."""
_MAX_CENTERING_ZOOM = 2
"""Without a limit, the crop about a principal point near the border would be a few pixels."""


def _multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    return (a[..., None] * b[..., None, :, :]).sum(-2)


def invert_poses(poses: Tensor) -> Tensor:
    """Invert rigid (..., 4, 4) `poses`, converting c2w to w2c or the reverse."""
    rotation = poses[..., :3, :3].mT
    top_rows = torch.cat([rotation, -_multiply_matrices(rotation, poses[..., :3, 3:])], -1)
    return torch.cat([top_rows, poses[..., 3:, :]], -2)


def relative_poses(c2w: Tensor, reference: Tensor | None = None) -> Tensor:
    """Express (..., S, 4, 4) `c2w` relative to (..., 4, 4) `reference`, by default the first."""
    return _multiply_matrices(
        invert_poses(c2w[..., 0, :, :] if reference is None else reference)[..., None, :, :], c2w
    )


def _rotate_vectors(vectors: Tensor, pose: Tensor) -> Tensor:
    """Rotate (..., H, W, 3) `vectors` by the rotation of the (..., 4, 4) `pose`."""
    columns = pose[..., None, None, :3, :3].unbind(-1)
    return (
        vectors[..., :1] * columns[0]
        + vectors[..., 1:2] * columns[1]
        + vectors[..., 2:] * columns[2]
    )


def transform_points(points: Tensor, pose: Tensor) -> Tensor:
    """Apply the (..., 4, 4) `pose` to (..., H, W, 3) `points`."""
    return _rotate_vectors(points, pose) + pose[..., None, None, :3, 3]


def camera_rays(intrinsics: Tensor, size: Size) -> Tensor:
    """Return (..., H, W, 3) rays with z = 1 through pixel centers, for (..., 3, 3) `intrinsics`."""
    k = intrinsics[..., None, None, :, :]
    y, x = (torch.arange(count, device=k.device, dtype=k.dtype) + 0.5 for count in size)
    x, y = torch.broadcast_tensors(
        (x - k[..., 0, 2]) / k[..., 0, 0], (y[:, None] - k[..., 1, 2]) / k[..., 1, 1]
    )
    return torch.stack([x, y, torch.ones_like(x)], -1)


def point_maps(depth: Tensor, intrinsics: Tensor, c2w: Tensor | None = None) -> Tensor:
    """Unproject (..., H, W) `depth` to (..., H, W, 3) points, in world coordinates if `c2w`."""
    points = camera_rays(intrinsics, (depth.shape[-2], depth.shape[-1])) * depth[..., None]
    return points if c2w is None else transform_points(points, c2w)


def rays(intrinsics: Tensor, c2w: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """Return world-space ray origins and unit directions, both (..., H, W, 3)."""
    directions = torch.nn.functional.normalize(
        _rotate_vectors(camera_rays(intrinsics, size), c2w), dim=-1
    )
    return c2w[..., None, None, :3, 3].expand_as(directions), directions


def plucker_coordinates(intrinsics: Tensor, c2w: Tensor, size: Size) -> Tensor:
    """Return (..., 6, H, W) Plücker rays: the moment (origin x direction), then the direction."""
    origins, directions = rays(intrinsics, c2w, size)
    return torch.cat([torch.linalg.cross(origins, directions), directions], -1).movedim(-1, -3)


def normalise_scale(
    depth: Tensor, intrinsics: Tensor, c2w: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Move the first of S cameras to the origin, and scale the mean valid point distance to 1.

    `depth` is (..., S, H, W). Return the new depth, the new c2w and the (...) scale divisor.
    """
    c2w, valid, axes = relative_poses(c2w), depth > 0, (-3, -2, -1)
    distance_sum = (point_maps(depth, intrinsics, c2w).norm(dim=-1) * valid).sum(axes)
    scale = torch.where(distance_sum > 0, distance_sum / valid.sum(axes).clamp(min=1), 1)
    divisor = scale[..., None, None, None]
    top_rows = torch.cat([c2w[..., :3, :3], c2w[..., :3, 3:] / divisor], -1)
    return depth / divisor, torch.cat([top_rows, c2w[..., 3:, :]], -2), scale


def normalise_vectors(vectors: Tensor, c2w: Tensor, scale: Tensor) -> Tensor:
    """Transform (..., S, H, W, 3) scene flow `vectors` to the world frame of `normalise_scale`.

    `c2w` is that function's (..., S, 4, 4) argument, and `scale` is its (...) result.
    """
    return (
        _rotate_vectors(vectors, invert_poses(c2w[..., :1, :, :]))
        / scale[..., None, None, None, None]
    )


def normalise_points(points: Tensor, c2w: Tensor, scale: Tensor) -> Tensor:
    """Transform (..., S, N, 3) track `points` to the world frame of `normalise_scale`."""
    return transform_points(points, invert_poses(c2w[..., 0, :, :])) / scale[..., None, None, None]


def to_integer_centres(intrinsics: Tensor) -> Tensor:
    """Convert (..., 3, 3) `intrinsics` to the convention with the first pixel center at (0, 0)."""
    shifted = intrinsics.clone()
    shifted[..., :2, 2] -= 0.5
    return shifted


def find_off_center_views(intrinsics: Tensor, size: Size) -> Tensor:
    """Return whether `center_principal_points` crops each of the (..., 3, 3) `intrinsics`."""
    offsets = intrinsics[..., :2, 2] - intrinsics.new_tensor(size[::-1]) / 2
    return offsets.abs().amax(-1) > _MAX_CENTER_OFFSET


def center_principal_points(
    images: Tensor, depth: Tensor, intrinsics: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Crop each view about its principal point, and resize the crop to the original size.

    `images` are (..., 3, H, W) in [0, 1], and `depth` is (..., H, W), or (..., C, H, W) with
    further maps. Return them with the new intrinsics. Poses remain valid. A crop that would need
    more than `_MAX_CENTERING_ZOOM` is padded with black pixels without depth.
    """
    half_size = intrinsics.new_tensor([depth.shape[-1], depth.shape[-2]]) / 2
    offsets = intrinsics[..., :2, 2] - half_size
    is_off_center = find_off_center_views(intrinsics, (depth.shape[-2], depth.shape[-1]))
    if not is_off_center.any():
        return images, depth, intrinsics
    centers = offsets[is_off_center] / half_size  # in the [-1, 1] coordinates of `grid_sample`
    extents = (1 - centers.abs().amax(-1, keepdim=True)).clamp(min=1 / _MAX_CENTERING_ZOOM)
    y, x = ((torch.arange(n, device=depth.device) + 0.5) * 2 / n - 1 for n in depth.shape[-2:])
    pixels = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
    grid = (pixels * extents[:, None, None] + centers[:, None, None]).float()
    resample = partial(torch.nn.functional.grid_sample, grid=grid, align_corners=False)
    colors = resample(images[is_off_center].float(), mode="bicubic", padding_mode="border")
    colors = colors.clamp(0, 1) * (grid.abs().amax(-1) <= 1)[:, None]
    maps = depth[is_off_center].float()
    nearest = resample(maps.reshape(len(maps), -1, *maps.shape[-2:]), mode="nearest").view_as(maps)
    cameras = intrinsics[is_off_center]
    cameras[:, :2, :2] /= extents[..., None]
    cameras[:, :2, 2] = half_size
    return (
        images.index_put((is_off_center,), colors.to(images.dtype)),
        depth.index_put((is_off_center,), nearest.to(depth.dtype)),
        intrinsics.index_put((is_off_center,), cameras),
    )
