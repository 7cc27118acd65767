"""Adapters from collated clips or views to the input formats of other projects' models.

Each adapter is a pure function of a batch with leading axes (B, S), on any device. Only images,
cameras and, for point maps, depth are required, because a mixture's batch may have no other key.
A batch's `confidence` and `image_mask` are passed on under those names, aligned with the images.
So are its motion and tracks, in the pixels and the world frame of the result.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from real4d_hf.format.confidence import CONFIDENCE_KEY, IMAGE_MASK_KEY
from real4d_hf.loaders import batch_motion, geometry
from real4d_hf.loaders.reader import Sample

_CUT3R_FALSE_FLAGS = ["ray_mask", "camera_only", "depth_only", "single_view", "reset"]
_RECAMMASTER_POSE_STRIDE = 4
"""ReCamMaster has one pose per latent frame, and its video encoder compresses time this much."""


def _check_keys(batch: Sample, *keys: str) -> None:
    if missing := [key for key in keys if key not in batch]:
        raise ValueError(
            f"the adapter requires {missing}, but the batch has only {sorted(batch)}. Add them to "
            "`modalities`, or to the samples of every dataset in the mixture."
        )


def _get_images(batch: Sample) -> Tensor:
    """Return (B, S, 3, H, W) renders, or else photos, in [0, 1]."""
    key = "photo" if "photo" in batch and "image" not in batch else "image"
    _check_keys(batch, key)
    images: Tensor = batch[key]
    if images.ndim != 5:
        raise ValueError(
            f"expected collated clips or views (B, S, 3, H, W), not {tuple(images.shape)}"
        )
    return images / 255 if images.dtype == torch.uint8 else images


def _get_verification_maps(batch: Sample) -> dict[str, Tensor]:
    return {key: batch[key] for key in (CONFIDENCE_KEY, IMAGE_MASK_KEY) if key in batch}


class _CenteredViews(NamedTuple):
    images: Tensor
    depth: Tensor
    intrinsics: Tensor
    verification: dict[str, Tensor]
    motion: batch_motion.MotionLabels


def _get_centered_views(batch: Sample) -> _CenteredViews:
    """Return the views of `batch`, cropped about their principal points."""
    _check_keys(batch, "depth", "intrinsics", "c2w")
    images, depth, intrinsics = _get_images(batch), batch["depth"], batch["intrinsics"]
    is_valid = (depth > 0) & depth.isfinite()  # An external dataset may mark invalid depth by inf.
    if "mask" in batch:
        is_valid &= batch["mask"].bool()
    depth, verification = depth.where(is_valid, 0), _get_verification_maps(batch)
    if CONFIDENCE_KEY in verification:
        verification[CONFIDENCE_KEY] = verification[CONFIDENCE_KEY].where(is_valid, 0)
    motion, size = batch_motion.get_motion_labels(batch), (depth.shape[2], depth.shape[3])
    if not geometry.find_off_center_views(intrinsics, size).any():
        return _CenteredViews(images, depth, intrinsics, verification, motion)

    maps = {"depth": depth, **verification}
    maps |= {key: motion[key] for key in batch_motion.MOTION_MAP_KEYS if key in motion}
    channels = [each.reshape(*depth.shape, -1).movedim(-1, 2) for each in maps.values()]
    images, stacked, centered = geometry.center_principal_points(
        images, torch.cat(channels, 2), intrinsics
    )
    parts = stacked.split([each.shape[2] for each in channels], 2)
    for (key, source), part in zip(maps.items(), parts, strict=True):
        maps[key] = part.movedim(2, -1).reshape(source.shape).to(source.dtype).contiguous()
    if motion := {key: maps.get(key, label) for key, label in motion.items()}:
        motion = batch_motion.convert_to_cropped_pixels(
            motion, intrinsics, centered, size, _find_clips(batch)
        )
    verification = {key: maps[key] for key in verification}
    return _CenteredViews(images, maps["depth"], centered, verification, motion)


def _find_clips(batch: Sample) -> Tensor:
    """Return the (B,) mask of the samples that are successive frames of one trajectory."""
    is_clip = (_get_frame_numbers(batch).diff() > 0).all(1)
    if (names := batch.get("trajectory")) and not isinstance(names[0], str):
        is_clip &= is_clip.new_tensor([len(set(row)) == 1 for row in zip(*names, strict=True)])
    return is_clip


def _get_scene_paths(batch: Sample) -> list[str]:
    """Return each sample's "subset/scene", omitting the parts that `batch` lacks."""
    columns = [batch[key] for key in ("subset", "scene") if key in batch]
    return ["/".join(str(column[b]) for column in columns) for b in range(len(batch["c2w"]))]


def _get_frame_numbers(batch: Sample) -> Tensor:
    """Return the (B, S) frame numbers, or 1 to S if `batch` lacks them."""
    c2w = batch["c2w"]
    default = torch.arange(1, c2w.shape[1] + 1, device=c2w.device).repeat(len(c2w), 1)
    frames: Tensor = batch.get("frame", default)
    return frames


def to_vggt(batch: Sample, normalise: bool = True) -> dict[str, Any]:
    """Convert `batch` to VGGT's training batch, with 3x4 w2c and integer pixel centers.

    Views are cropped about their principal points, which VGGT's pose encoding cannot represent.
    `normalise` makes poses relative to the first camera, at unit mean point distance. It is
    idempotent, so VGGT's trainer can repeat it. Tracks also get VGGT's keys.
    """
    images, depth, intrinsics, verification, motion = _get_centered_views(batch)
    c2w = batch["c2w"]
    if normalise:
        depth, c2w, scale = geometry.normalise_scale(depth, intrinsics, c2w)
        motion = batch_motion.transform_world(motion, batch["c2w"], scale)
    motion = batch_motion.shift_to_integer_centers(motion)
    if {"track_pixels", "track_visible", "track_valid"} <= motion.keys():
        visible = motion["track_visible"]
        motion |= {"tracks": motion["track_pixels"], "track_vis_mask": visible}
        # VGGT queries tracks in the first view, and cannot mark a point as unknown.
        motion["track_positive_mask"] = visible[:, 0] & motion["track_valid"].all(1)
    camera_points = geometry.point_maps(depth, intrinsics)
    return {
        "seq_name": _get_scene_paths(batch),
        "ids": _get_frame_numbers(batch),
        "images": images,
        "depths": depth,
        "extrinsics": geometry.invert_poses(c2w)[..., :3, :],
        "intrinsics": geometry.to_integer_centres(intrinsics),
        "cam_points": camera_points,
        "world_points": geometry.transform_points(camera_points, c2w),
        "point_masks": depth > 0,
        **verification,
        **motion,
    }


def to_dust3r(
    batch: Sample, signed: bool = True, *, landscape_only: bool = False
) -> list[dict[str, Any]]:
    """Convert `batch` to the S views of DUSt3R, MonST3R and CUT3R. Pi3 needs `signed=False`.

    Views are cropped about their principal points, as in DUSt3R's own datasets. `landscape_only`
    transposes portrait views, for a model that has the option of that name.
    """
    images, depth, intrinsics, verification, motion = _get_centered_views(batch)
    images, c2w = images * 2 - 1 if signed else images, batch["c2w"]
    batch_size, view_count, _, height, width = images.shape
    pixel_maps = {
        "depthmap": depth,
        "pts3d": geometry.point_maps(depth, intrinsics, c2w),
        "valid_mask": depth > 0,
        "ray_map": _compute_cut3r_ray_maps(depth, intrinsics, c2w),
        "sky_mask": torch.zeros_like(depth, dtype=torch.bool),
        **verification,
    }
    intrinsics = geometry.to_integer_centres(intrinsics)
    motion = batch_motion.shift_to_integer_centers(motion)
    if "track_ids" in motion:
        motion["track_ids"] = motion["track_ids"][:, None].expand(-1, view_count, -1)
    if landscape_only and height > width:
        images, intrinsics = images.mT, intrinsics[..., [1, 0, 2], :]
        pixel_maps = {key: tensor.transpose(2, 3) for key, tensor in pixel_maps.items()}
        motion = batch_motion.swap_pixel_axes(motion)
    tensors = {"img": images, "camera_intrinsics": intrinsics, "camera_pose": c2w}
    tensors |= pixel_maps | motion

    names = batch.get("trajectory", [[f"view{s}"] * batch_size for s in range(view_count)])
    is_clip = isinstance(names[0], str)
    names, frames = [names] * view_count if is_clip else names, _get_frame_numbers(batch).tolist()
    is_video = [is_clip or len(set(row)) < view_count for row in zip(*names, strict=True)]
    flags = {"is_video": is_video, "img_mask": [True] * batch_size}
    flags |= {name: [False] * batch_size for name in _CUT3R_FALSE_FLAGS}
    return [
        {key: tensor[:, s] for key, tensor in tensors.items()}
        | {name: images.new_tensor(values, dtype=torch.bool) for name, values in flags.items()}
        | {
            "true_shape": images.new_tensor([[height, width]] * batch_size, dtype=torch.int32),
            "dataset": ["Real4D"] * batch_size,
            "label": _get_scene_paths(batch),
            # DUSt3R encodes views with equal instances only once, so each has its sample's index.
            "instance": [f"{names[s][b]}_{frames[b][s]:06d}_{b}" for b in range(batch_size)],
            "is_metric": batch.get("is_metric", images.new_zeros(batch_size, dtype=torch.bool)),
            "quantile": images.new_ones(batch_size),
        }
        for s in range(view_count)
    ]


def _compute_cut3r_ray_maps(depth: Tensor, intrinsics: Tensor, c2w: Tensor) -> Tensor:
    """Return (B, S, H, W, 6) ray origins and directions in the first camera's coordinates.

    As CUT3R's weights expect, a direction points from the first camera to the pixel's point at
    unit depth, and so is not the direction of the pixel's ray.
    """
    relative = geometry.relative_poses(c2w)
    points = geometry.point_maps(torch.ones_like(depth), intrinsics, relative)
    origins = relative[..., None, None, :3, 3].expand_as(points)
    return torch.cat([origins, torch.nn.functional.normalize(points, dim=-1)], -1)


def to_camera_video(batch: Sample) -> dict[str, Any]:
    """Convert clips to the inputs of CameraCtrl, and clip pairs to those of ReCamMaster.

    Clips give `pixel_values` and `plucker_embedding` (B, S, C, H, W), `text`, and `camera`
    (B, S, 12), the top three rows of c2w relative to the first frame.

    For clip pairs, these describe the target relative to the source's first frame, and
    `source_pixel_values` is added. Videos are (B, C, S, H, W), and `camera` has every fourth pose.
    """
    source, target = batch.get("source", batch), batch.get("target", batch)
    _check_keys(source, "c2w")
    _check_keys(target, "intrinsics", "c2w")
    images = _get_images(target)

    def get_labels(clip: Sample) -> dict[str, Tensor]:
        motion, scale = batch_motion.get_motion_labels(clip), source["c2w"].new_ones(len(images))
        motion = batch_motion.transform_world(motion, source["c2w"], scale)
        return _get_verification_maps(clip) | motion

    c2w = geometry.relative_poses(target["c2w"], source["c2w"][:, 0])
    size = images.shape[3], images.shape[4]
    result: dict[str, Any] = {
        "pixel_values": images * 2 - 1,
        "plucker_embedding": geometry.plucker_coordinates(target["intrinsics"], c2w, size),
    }
    if source is not target:
        result["source_pixel_values"] = _get_images(source) * 2 - 1
        result = {key: video.transpose(1, 2) for key, video in result.items()}
        c2w = c2w[:, ::_RECAMMASTER_POSE_STRIDE]
        result |= {f"source_{key}": each for key, each in get_labels(source).items()}
    result |= get_labels(target)
    result["camera"] = c2w[..., :3, :].flatten(-2)
    if "text" in target:
        result["text"] = target["text"]
    return result
