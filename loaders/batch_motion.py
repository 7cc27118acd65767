"""The motion labels of a collated batch, transformed as an adapter transforms its views.

All functions take and return a dict of those labels that the batch has, with leading axes (B, S).
"""

import torch
from torch import Tensor

from real4d_hf.core.arrays import Size
from real4d_hf.loaders import geometry
from real4d_hf.loaders.reader import Sample

type MotionLabels = dict[str, Tensor]

MOTION_MAP_KEYS = (
    "scene_flow",
    "flow",
    "flow_valid",
    "dynamic",
    "flow_occluded",
    "flow_occluded_valid",
    "backward_flow",
    "backward_flow_valid",
)
"""These are (B, S, H, W) masks, and (B, S, H, W, C) vectors."""
_TRACK_KEYS = "track_points", "track_pixels", "track_visible", "track_valid", "track_ids"
_PIXEL_VECTOR_KEYS = "flow", "backward_flow", "track_pixels"


def get_motion_labels(batch: Sample) -> MotionLabels:
    return {key: batch[key] for key in (*MOTION_MAP_KEYS, *_TRACK_KEYS) if key in batch}


def transform_world(labels: MotionLabels, c2w: Tensor, scale: Tensor) -> MotionLabels:
    """Express `labels` relative to the first of the (B, S, 4, 4) `c2w`, divided by (B,) `scale`."""
    result = dict(labels)
    if "scene_flow" in labels:
        result["scene_flow"] = geometry.normalise_vectors(labels["scene_flow"], c2w, scale)
    if "track_points" in labels:
        points = geometry.normalise_points(labels["track_points"], c2w, scale)
        result["track_points"] = _mask_vectors(points, labels.get("track_valid"))
    return result


def shift_to_integer_centers(labels: MotionLabels) -> MotionLabels:
    """Convert the track pixels of `labels` to a first pixel center at (0, 0)."""
    if (pixels := labels.get("track_pixels")) is None:
        return labels
    return labels | {"track_pixels": _mask_vectors(pixels - 0.5, pixels.any(-1))}


def swap_pixel_axes(labels: MotionLabels) -> MotionLabels:
    """Return `labels` for transposed images."""
    maps = {key: labels[key].transpose(2, 3) for key in MOTION_MAP_KEYS if key in labels}
    result = labels | maps
    return result | {key: result[key].flip(-1) for key in _PIXEL_VECTOR_KEYS if key in result}


def convert_to_cropped_pixels(
    labels: MotionLabels,  # whose maps are already resampled
    old_intrinsics: Tensor,  # (B, S, 3, 3)
    intrinsics: Tensor,  # (B, S, 3, 3) of the cropped views
    size: Size,
    is_clip: Tensor,  # (B,) whether each view's flow points to the next view
) -> MotionLabels:
    """Convert the flow and track pixels of `labels` to the cropped views.

    Flow to a frame that is not in the batch assumes that it is cropped like the flow's own view.
    """
    zoom = (intrinsics.diagonal(0, -2, -1) / old_intrinsics.diagonal(0, -2, -1))[..., :2]
    shift = intrinsics[..., :2, 2] - zoom * old_intrinsics[..., :2, 2]
    result, crops = dict(labels), torch.stack([zoom, shift])[:, :, :, None, None]
    view_indices = torch.arange(zoom.shape[1], device=zoom.device)
    pixels = geometry.camera_rays(torch.eye(3).to(zoom), size)[..., :2]

    def convert_flow(key: str, view_offset: int) -> Tensor:
        """Update the flow `key` in `result`, and return whether it ends inside the image."""
        adjacent = crops[:, :, (view_indices + view_offset).clamp(0, len(view_indices) - 1)]
        target_zoom, target_shift = adjacent.where(is_clip[:, None, None, None, None], crops)
        crop_flow = (target_zoom / crops[0] - 1) * (pixels - crops[1]) + (target_shift - crops[1])
        flow = target_zoom * labels[key] + crop_flow
        result[key] = _mask_vectors(flow, labels.get(f"{key}_valid"))
        return _is_inside(pixels + flow, size)

    if "flow" in labels:
        is_outside = ~convert_flow("flow", 1) & labels.get("flow_valid", True)
        for key in labels.keys() & {"flow_occluded", "flow_occluded_valid"}:
            result[key] = labels[key] | is_outside
    if "backward_flow" in labels:
        is_inside = convert_flow("backward_flow", -1)
        if "backward_flow_valid" in labels:
            result["backward_flow_valid"] = labels["backward_flow_valid"] & is_inside
            result["backward_flow"] = _mask_vectors(result["backward_flow"], is_inside)
    if (old_pixels := labels.get("track_pixels")) is not None:
        new_pixels = old_pixels * zoom[:, :, None] + shift[:, :, None]
        result["track_pixels"] = _mask_vectors(new_pixels, old_pixels.any(-1))
        if "track_visible" in labels:
            result["track_visible"] = labels["track_visible"] & _is_inside(new_pixels, size)
    return result


def _mask_vectors(vectors: Tensor, is_valid: Tensor | None) -> Tensor:
    return vectors if is_valid is None else vectors.where(is_valid[..., None].bool(), 0)


def _is_inside(pixels: Tensor, size: Size) -> Tensor:
    return ((pixels >= 0) & (pixels < pixels.new_tensor(size[::-1]))).all(-1)
