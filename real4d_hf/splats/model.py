"""The 4D Gaussian model, and its projection into batches of cameras.

The model has static Gaussians and one group of short-lived dynamic Gaussians for each keyframe. A
dynamic Gaussian is at `mean + velocity * (t - time)`, with its opacity multiplied by
`exp(-((t - time) / duration)^2 / 2)`. Only the groups near t are active, so the cost of a frame
does not grow with the length of the capture. Time is in frames.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from real4d_hf.core.arrays import F64, U8, Size
from real4d_hf.format.splat_file import get_active_frames
from real4d_hf.geometry.cameras import build_projection_matrix
from real4d_hf.kernels.fused import is_triton_device, run_kernel, upload_arrays
from real4d_hf.kernels.tracing import ElementwiseFunction, NamedRows, Row, Rows
from real4d_hf.splats.harmonics import evaluate_sh
from real4d_hf.splats.raster import blend_splats, cpu, normalize_depth
from real4d_hf.splats.raster.formation import SPLAT_ROWS, SplatLayer
from real4d_hf.splats.raster.projection import compute_dot, get_filter_constants, project_splat

type GaussianGroup = dict[str, Tensor]
"""A group maps parameter names to tensors, with the Gaussians along the last axis."""

COMMON_PARAMETER_SHAPES = {
    "means": (3,),
    "quats": (4,),
    "log_scales": (3,),
    "opacity_logits": (),
    "colours": (3,),
}
DYNAMIC_PARAMETER_SHAPES = {"velocities": (3,), "times": (), "log_durations": ()}
PARAMETER_NAMES = (*COMMON_PARAMETER_SHAPES, *DYNAMIC_PARAMETER_SHAPES, "harmonics")

# The cameras of a surround rig are part of the scene. A Gaussian on or beside a camera would cover
# its whole image, so those before the near plane or outside the guard band are culled.
_NEAR_PLANE = 0.08  # in median depths
_GUARD_BAND = 0.3  # in image widths and heights
_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS = 16, 24_000_000
_TRANSPARENT_LOGIT = -30


class ImageFraming(NamedTuple):
    """The scale and extent of an image relative to the training images."""

    zoom: float  # its pixels per training pixel
    crop_factors: tuple[float, float]  # the zoomed training size over its size; over 1 for a crop


TRAINING_FRAMING = ImageFraming(1, (1, 1))


@dataclass(frozen=True)
class TimeSlice:
    """The Gaussians that are active at one time, with the static group first."""

    groups: Sequence[GaussianGroup]
    time: float  # in frames

    def get_parameter(self, name: str) -> Tensor:
        """Return the (..., N) parameter `name`, which must be in `COMMON_PARAMETER_SHAPES`."""
        return torch.cat([group[name] for group in self.groups], -1)

    @property
    def means(self) -> Tensor:
        """Return the (3, N) centers at this time."""
        return torch.cat([compute_positions(group, self.time) for group in self.groups], 1)

    @property
    def opacities(self) -> Tensor:
        """Return the (N,) opacities at this time."""
        return torch.cat([_compute_opacity(group, self.time) for group in self.groups])


class RenderMaps(NamedTuple):
    image: Tensor  # (3, H, W) RGB in [0, 1]
    depth: Tensor  # (H, W) z-depth in the capture's units
    opacity: Tensor  # (H, W)
    unmasked_depth: Tensor  # (H, W) expected z-depth, verified or not
    # These two are None unless they are rendered from splats with confidence.
    confidence: Tensor | None = None  # (H, W) probability that `depth` is within 5 %
    image_mask: Tensor | None = None  # (H, W) bool: the captured images verify the color


@dataclass
class GaussianModel:
    static: GaussianGroup  # COMMON_PARAMETER_SHAPES, and "harmonics" (K, 3, N)
    dynamic: Sequence[GaussianGroup]  # also DYNAMIC_PARAMETER_SHAPES; keyframe k is at k * stride
    stride: int
    origin: F64  # (3,) of the model's coordinates, in the capture's
    unit: float  # capture units in a model unit; the median depth is about 1

    @property
    def groups(self) -> list[GaussianGroup]:
        return [self.static, *self.dynamic]

    @property
    def device(self) -> torch.device:
        return self.static["means"].device

    def move_to_host(self) -> "GaussianModel":
        """Return this model with its tensors on the CPU."""
        static, *dynamic = ({n: rows.cpu() for n, rows in group.items()} for group in self.groups)
        return replace(self, static=static, dynamic=dynamic)

    def get_dynamic_part(self) -> "GaussianModel":
        empty_group = {name: rows[..., :0] for name, rows in self.static.items()}
        return replace(self, static=empty_group)

    def get_active_groups(self, index: int) -> list[int]:
        """Return the indices in `groups` of those that are active at frame `index`."""
        return [0, *(k for k in range(1, len(self.dynamic) + 1) if index in self.get_lifetime(k))]

    def get_lifetime(self, group_index: int) -> range:
        """Return the frames in which the dynamic group `groups[group_index]` is active."""
        return get_active_frames(group_index, self.stride)

    def to_model_pose(self, c2w: F64) -> F64:
        """Convert the (4, 4) `c2w` from capture coordinates to model coordinates."""
        pose = c2w.copy()
        pose[:3, 3] = (c2w[:3, 3] - self.origin) / self.unit
        return pose

    def get_time_slice(self, index: int, offset: float = 0.0) -> TimeSlice:
        """Return the groups that are active at frame `index`, at the time `index + offset`."""
        dynamic = [self.dynamic[k - 1] for k in self.get_active_groups(index)[1:]]
        return TimeSlice([self.static, *dynamic], index + offset)

    def project_time_slice(
        self, time_slice: TimeSlice, intrinsics: F64, c2w: F64, size: Size
    ) -> SplatLayer:
        """Project `time_slice`, with its colors as features. `c2w` is in the capture's units."""
        times: list[Any] = [time_slice.time]  # a fractional frame index
        cameras = build_cameras(self, Viewpoints(intrinsics[None], c2w[None], times), size)
        groups = [
            add_batch_axis({name: group[name] for name in PARAMETER_NAMES if name in group})
            for group in time_slice.groups
        ]
        splats, features, depth = project_batch(_project_colors, groups, cameras, 4).get_image(0)
        return SplatLayer(splats, features[1:], depth)

    def render_maps(self, intrinsics: F64, c2w: F64, size: Size, index: int) -> RenderMaps:
        """Render frame `index` without the validity mask that `SplatScene` applies to depth."""
        time_slice = self.get_time_slice(index)
        splats, colors, z = self.project_time_slice(time_slice, intrinsics, c2w, size)
        sums = blend_splats(splats, torch.cat([colors, z[None]]), z, size)
        depth = normalize_depth(sums[3], sums[4]) * self.unit
        return RenderMaps(sums[:3].clamp(0, 1), depth, sums[4], depth)


def compute_positions(group: GaussianGroup, time: Tensor | float) -> Tensor:
    """Return the (3, N) centers of the Gaussians of `group` at `time`, in frames."""
    return torch.stack(get_center_rows(group, time))


def get_center_rows(group: Mapping[str, Rows], time: Row) -> list[Row]:
    if "times" not in group:
        return list(group["means"])
    age = time - group["times"]
    return [group["means"][k] + group["velocities"][k] * age for k in range(3)]


def _compute_opacity(group: Mapping[str, Rows], time: Row) -> Row:
    peak_opacity = group["opacity_logits"].sigmoid()
    if "times" not in group:
        return peak_opacity
    age = (time - group["times"]) * (-group["log_durations"]).exp()
    return peak_opacity * (-0.5 * age * age).exp()


def to_uint8(image: Tensor) -> U8:
    """Convert a (3, H, W) `image` in [0, 1] to (H, W, 3), quantizing it before the host copy."""
    planes = (image * 255).round().to(torch.uint8).cpu().numpy()
    return np.asarray(cv2.merge(list(planes)), np.uint8)


def get_image_constants(
    size: Size, framing: ImageFraming = TRAINING_FRAMING
) -> dict[str, tuple[float, ...]]:
    """Return the inputs of `project_gaussians` that depend only on `size` and `framing`."""
    return {
        "viewport": get_filter_constants(size, framing.zoom),
        "margins": tuple(float(_GUARD_BAND * max(1, factor)) for factor in framing.crop_factors),
    }


def project_gaussians(group: NamedRows, camera: NamedRows) -> dict[str, Rows]:
    """Return the splats, colors and depth of `group` for `camera`, as an elementwise function.

    `camera` has `to_pixels` (3, 4), its `center`, the `time` in frames and `get_image_constants`.
    It may have `color_correction`, a (3, 4) affine map whose result is added to the colors.
    """
    means = get_center_rows(group, camera["time"])
    scales = [log_scale.exp() for log_scale in group["log_scales"]]
    opacity = _compute_opacity(group, camera["time"])
    splat, depth = project_splat(means, group["quats"], scales, opacity, camera)
    is_visible = depth > _NEAR_PLANE
    for axis in range(2):
        coordinate, extent = splat[1 - axis], camera["viewport"][axis]
        margin = camera["margins"][axis] * extent
        is_visible = is_visible & (coordinate > -margin) & (coordinate < extent + margin)
    colors = list(group["colours"])
    if "harmonics" in group:
        ray = [means[k].detach() - camera["center"][k] for k in range(3)]
        inverse_length = (compute_dot(ray, ray) + 1e-12).rsqrt()
        view_colors = evaluate_sh(group["harmonics"], [each * inverse_length for each in ray])
        colors = [colors[k] + view_colors[k] for k in range(3)]
    if "color_correction" in camera:
        affine = camera["color_correction"]
        colors = [colors[k] + compute_dot(affine[k], colors) + affine[k][3] for k in range(3)]
    splat[5] = splat[5].where(is_visible, 0)
    return {"splats": splat, "colors": colors, "depth": [depth]}


def _project_colors(group: NamedRows, camera: NamedRows) -> NamedRows:
    splat, colors, depth = project_gaussians(group, camera).values()
    return {"projected": [*splat, *depth, *colors]}


class Viewpoints(NamedTuple):
    """A batch of B cameras, each at its own frame."""

    intrinsics: F64  # (B, 3, 3)
    c2w: F64  # (B, 4, 4)
    indices: Sequence[int]  # zero-based frames

    def get_slice(self, start: int, stop: int) -> "Viewpoints":
        return Viewpoints._make(field[start:stop] for field in self)


def get_batch_size(device: torch.device, size: Size) -> int:
    """Return how many images of `size` to render together. One at a time fits a CPU's caches."""
    if not is_triton_device(device):
        return 1
    return min(max(_MAX_BATCH_PIXELS // (size[0] * size[1]), 1), _MAX_BATCH_SIZE)


def build_cameras(
    model: GaussianModel,
    viewpoints: Viewpoints,
    size: Size,
    framings: Sequence[ImageFraming] = (TRAINING_FRAMING,),
) -> dict[str, Tensor]:
    """Return the (..., B) camera inputs of `project_gaussians`. A single framing is shared."""
    c2w = np.stack(list(map(model.to_model_pose, viewpoints.c2w)))
    constants = [get_image_constants(size, framing) for framing in framings]
    arrays = {
        "to_pixels": build_projection_matrix(viewpoints.intrinsics, c2w),
        "center": c2w[:, :3, 3],
        "time": np.array(viewpoints.indices),
        **{name: np.array([each[name] for each in constants]) for name in constants[0]},
    }
    rows = {name: np.moveaxis(array, 0, -1).astype(np.float32) for name, array in arrays.items()}
    return upload_arrays(rows, model.device)


def stack_groups(frames: Sequence[Sequence[GaussianGroup]]) -> GaussianGroup:
    """Return the groups of each of B `frames` as (..., B, N) rows, padded with transparent ones."""
    counts = [sum(group["means"].shape[-1] for group in groups) for groups in frames]
    width, stacked = max(counts), {}
    for name, first in frames[0][0].items():
        padding, parts = None, []
        if min(counts) < width:
            fill = _TRANSPARENT_LOGIT if name == "opacity_logits" else 0
            padding = first.new_full((*first.shape[:-1], width - min(counts)), fill)
        for groups, count in zip(frames, counts, strict=True):
            parts += [group[name] for group in groups]
            parts += [] if padding is None else [padding[..., : width - count]]
        stacked[name] = torch.cat(parts, -1).unflatten(-1, (len(frames), width))
    return stacked


def project_batch(
    function: ElementwiseFunction,
    groups: Sequence[GaussianGroup],  # each row (..., B, N) or (..., 1, N)
    cameras: Mapping[str, Tensor],  # from `build_cameras`
    channels: int,
) -> SplatLayer:
    """Project all `groups` with `function` into one layer.

    Its "projected" result is the splat, then `channels` features of which the first is depth.
    """
    batch_size, counts = len(cameras["time"]), [group["means"].shape[-1] for group in groups]
    projected = cameras["time"].new_empty(SPLAT_ROWS + channels, batch_size, sum(counts))
    for group, output in zip(groups, projected.split(counts, -1), strict=True):
        run_kernel(function, (batch_size, output.shape[-1]), group, cameras, {"projected": output})
    return SplatLayer(projected[:SPLAT_ROWS], projected[SPLAT_ROWS:], projected[SPLAT_ROWS])


def add_batch_axis(group: GaussianGroup) -> GaussianGroup:
    """Return `group` as rows that every image of a batch shares."""
    return {name: rows[..., None, :] for name, rows in group.items()}


def blend_layers(layers: Sequence[SplatLayer], size: Size) -> list[Tensor]:
    """Return a (C + 1, B, H, W) image for each of `layers`, of `get_batch_size` images or fewer."""
    if is_triton_device(layers[0].depth.device):
        from real4d_hf.splats.raster.triton import blend_batches

        return blend_batches(layers, size)
    return [cpu.blend_forward(*layer.get_image(0), size, 0)[1][:, None] for layer in layers]
