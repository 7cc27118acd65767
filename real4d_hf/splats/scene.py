"""A released scene, which renders the model of a splat file with its confidence and masks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch.nn.functional import avg_pool2d

from real4d_hf.core.arrays import F32, F64, U8, U16, Bool, Size
from real4d_hf.format.codecs import to_meters
from real4d_hf.format.confidence import round_up_to_level, unpack_confidence, unpack_image_mask
from real4d_hf.format.splat_file import (
    LIFETIME_ARRAYS,
    SplatFile,
    SplatHeader,
    get_group_attributes,
)
from real4d_hf.geometry.cameras import build_projection_matrix
from real4d_hf.geometry.motion import PointTracks
from real4d_hf.geometry.windows import CropWindow
from real4d_hf.kernels.fused import is_triton_device
from real4d_hf.splats.compression import (
    decode_group,
    decode_nodes,
    decode_occluders,
    decode_point_tracks,
)
from real4d_hf.splats.model import (
    GaussianGroup,
    GaussianModel,
    ImageFraming,
    RenderMaps,
    Viewpoints,
    add_batch_axis,
    blend_layers,
    build_cameras,
    get_batch_size,
    project_batch,
    stack_groups,
)
from real4d_hf.splats.motion import compute_pixel_scene_flow, is_visible
from real4d_hf.splats.pixels import (
    OCCLUDER_CHANNELS,
    SCENE_CHANNELS,
    InvalidPixelCounts,
    QuantizedFrames,
    dequantize_confidence,
    project_occluders,
    project_scene,
    quantize_frames,
    resolve_pixels,
)

_BLOCK_SIZE = 128
_EXTENT_SIGMAS = 3.5
"""Beyond this many standard deviations, a Gaussian's alpha is below `MIN_ALPHA`."""
_MARGIN_PIXELS = 4
_MAX_COPIED_FRACTION = 0.25
"""If a larger fraction is in view, projecting all Gaussians is faster than copying those."""
_CONE_MARGIN = math.radians(35)
"""A Gaussian's viewing cone extends this far beyond the outermost ray that observed it. A larger
angle would expose a back face or an unobserved side."""
_CONE_SIGMAS = 1.7
"""The outermost of uniformly spread rays lies this many standard deviations from their mean."""
_MIN_ZOOM = 0.35
"""Images with a smaller zoom are supersampled, since subpixel splats would lose opacity."""
_MIN_CACHED_GROUPS, _GPU_CACHE_BYTES = 8, 512 << 20
"""A scene caches this many decoded dynamic groups, or on a GPU all that fit these bytes."""

type GroupProvider = Callable[[int, Callable[[], GaussianGroup]], GaussianGroup]
"""This returns a keyframe's dynamic group from a cache, or else from the given factory."""


class FrustumCuller:
    """A culler that tests bounding boxes of consecutive Gaussians against the view frustum."""

    def __init__(self, group: GaussianGroup) -> None:
        self._group = group
        means, log_scales = (group[name].cpu().numpy() for name in ("means", "log_scales"))
        self._count = means.shape[1]
        starts = np.arange(0, self._count, _BLOCK_SIZE)
        radii = _EXTENT_SIGMAS * np.exp(log_scales.max(0))
        low = np.minimum.reduceat(means - radii, starts, 1) if self._count else means
        high = np.maximum.reduceat(means + radii, starts, 1) if self._count else means
        self._centers, self._half_extents = (low + high) / 2, (high - low) / 2

    def select_visible(self, to_pixels: F64, size: Size) -> GaussianGroup:
        """Return a superset of the Gaussians in view of the (3, 4) projection `to_pixels`."""
        x, y, z = to_pixels
        margin = _MARGIN_PIXELS * z
        planes = np.stack(
            [x + margin, size[1] * z - x + margin, y + margin, size[0] * z - y + margin]
        )
        normals, offsets = planes[:, :3], planes[:, 3:]
        farthest = normals @ self._centers + np.abs(normals) @ self._half_extents + offsets
        is_in_frustum = (farthest > 0).all(0)
        if is_in_frustum.sum() > _MAX_COPIED_FRACTION * len(is_in_frustum):
            return self._group
        edges = np.flatnonzero(np.diff(is_in_frustum, prepend=False, append=False)) * _BLOCK_SIZE
        boundaries = edges.clip(max=self._count).tolist()
        return {name: _concatenate_ranges(rows, boundaries) for name, rows in self._group.items()}


def _concatenate_ranges(values: torch.Tensor, edges: list[int]) -> torch.Tensor:
    """Concatenate the ranges `edges[2k]:edges[2k + 1]` along the last axis of `values`."""
    if not edges:
        return values[..., :0]
    return torch.cat(values.tensor_split(edges, -1)[1::2], -1)


class RenderedFrame(NamedTuple):
    """A quantized frame on the host, as it is released."""

    image: U8  # (H, W, 3)
    depth_mm: U16  # (H, W)
    invalid: InvalidPixelCounts
    unmasked_depth: F32  # (H, W) expected z-depth, verified or not
    scene_flow: F32 | None = None  # (H, W, 3) to the next frame; 0 is static, and NaN unknown
    visible: Bool | None = None  # (N,) for each of the scene's tracks
    packed_confidence: U8 | None = None  # (H, W) as in `format.confidence`, if the splats have it

    @property
    def confidence(self) -> F32 | None:
        return None if self.packed_confidence is None else unpack_confidence(self.packed_confidence)

    @property
    def image_mask(self) -> Bool | None:
        return None if self.packed_confidence is None else unpack_image_mask(self.packed_confidence)


def _select_lifetime_row(group: GaussianGroup, row: int) -> GaussianGroup:
    return group | {name: group[name][row] for name in LIFETIME_ARRAYS if name in group}


def _get_group_bytes(header: SplatHeader, group_index: int) -> int:
    attributes = get_group_attributes(header, group_index).values()
    return 4 * header.group_counts[group_index] * sum(each.rows for each in attributes)


def _load_group(file: SplatFile, group_index: int, device: torch.device) -> GaussianGroup:
    """Decode a group of `file`, with "sightings" as (4, N) cones: unit axis and cos(half-angle)."""
    arrays = file.read_group(group_index)
    rays = arrays["sightings"].astype(np.float64)
    length = np.linalg.norm(rays, axis=0)
    angle = np.minimum(_CONE_SIGMAS * np.arccos(length.clip(max=1)) + _CONE_MARGIN, np.pi)
    arrays["sightings"] = np.vstack([rays / length.clip(1e-9), np.cos(angle)]).astype(np.float32)
    return decode_group(arrays, (group_index - 1) * file.header.stride, device)


class _LazyGroups(Sequence[GaussianGroup]):
    """The dynamic groups of a file, decoded on demand so that memory is independent of duration."""

    def __init__(self, file: SplatFile, device: torch.device, get_group: GroupProvider) -> None:
        self._count = len(file.header.group_counts) - 1
        sizes = [_get_group_bytes(file.header, 1 + k) for k in range(self._count)]
        capacity = _MIN_CACHED_GROUPS
        if device.type == "cuda":
            capacity = max(capacity, _GPU_CACHE_BYTES // max([1, *sizes]))
        self.max_bytes = sum(sorted(sizes)[-capacity:])
        self._load_cached = lru_cache(capacity)(
            lambda k: get_group(k, partial(_load_group, file, k + 1, device))
        )

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> GaussianGroup:  # type: ignore[override]
        return self._load_cached(range(self._count)[index])


class SplatScene:
    """A renderer of a splat `file` on `device`. Cameras and depth are in the release's units.

    A `min_confidence` of None is the header's threshold, and 0 gives dense depth. Splats without
    confidence give their verified depth for any other value, so callers check `has_confidence`.
    """

    def __init__(
        self,
        file: SplatFile,
        device: torch.device,
        get_group: GroupProvider = lambda _, load: load(),
    ) -> None:
        self._file = file
        self.header = header = file.header
        dynamic_groups = _LazyGroups(file, device, get_group)
        self.max_bytes = _get_group_bytes(header, 0) + dynamic_groups.max_bytes
        """This is the approximate maximum size of the decoded groups."""
        self.model = GaussianModel(
            _load_group(file, 0, device),
            dynamic_groups,
            header.stride,
            np.array(header.origin) * header.metres_per_unit,
            header.unit * header.metres_per_unit,
        )
        # On a GPU, projecting all static Gaussians is faster than culling.
        self._culler = None if is_triton_device(device) else FrustumCuller(self.model.static)
        spheres = decode_occluders(file.read_occluders(), device)
        self._occluders = add_batch_axis({"means": spheres[:3], "radii": spheres[3]})
        self.cameras = header.get_cameras()
        focals = [_get_mean_focal(intrinsics) for intrinsics, _ in self.cameras.values()]
        self._focal_range = min(focals), max(focals)

    def find_nearest_camera(self, c2w: F64) -> str:
        distances = {
            n: np.linalg.norm(pose[:3, 3] - c2w[:3, 3]) for n, (_, pose) in self.cameras.items()
        }
        return min(distances, key=distances.__getitem__)

    def select_verified_means(self, group: GaussianGroup) -> torch.Tensor:
        """Return the (3, M) means of the Gaussians of `group` whose depth is probably right."""
        if self.header.has_confidence:
            confidence = dequantize_confidence(group["confidence"].amax(0).float())
            return group["means"][:, confidence >= 0.5]
        return group["means"][:, group["support"].any(0)]

    def get_tracks(self) -> PointTracks:
        """Return the scene's point tracks in the world frame. They are decoded on first use."""
        return self._tracks

    @cached_property
    def _tracks(self) -> PointTracks:
        stored = decode_point_tracks(self._file.read_tracks())
        points = stored.points * self.model.unit + self.model.origin
        return replace(stored, points=points.astype(np.float32))

    def compute_scene_flow(self, depth: F32, intrinsics: F64, c2w: F64, index: int) -> F32:
        """Return the (H, W, 3) scene flow of `depth` at the zero-based `index`, NaN if unknown."""
        if index == self.header.frames - 1:
            return np.full((*depth.shape, 3), np.nan, np.float32)
        nodes, unit = decode_nodes(self._file.read_nodes(index)), np.float32(self.model.unit)
        pose = self.model.to_model_pose(c2w)
        return compute_pixel_scene_flow(nodes, depth / unit, intrinsics, pose) * unit

    def render_frame(
        self,
        intrinsics: F64,
        c2w: F64,
        size: Size,
        index: int,
        motion: bool = False,
        min_confidence: float | None = None,
    ) -> RenderedFrame:
        """Render the zero-based frame `index` with (3, 3) `intrinsics` and a (4, 4) `c2w`."""
        viewpoints = Viewpoints(intrinsics[None], c2w[None], [index])
        (frame,) = self.render_frames(viewpoints, size, min_confidence)
        return self.add_motion(frame, intrinsics, c2w, index) if motion else frame

    def render_frames(
        self, viewpoints: Viewpoints, size: Size, min_confidence: float | None = None
    ) -> list[RenderedFrame]:
        """Return the frame of each of `viewpoints` at `size`, on the host and without motion."""
        frames = []
        for batch in self.render_quantized(viewpoints, size, min_confidence):
            absent = [None] * len(batch.image)
            arrays = (absent if tensor is None else tensor.cpu().numpy() for tensor in batch)
            for planes, depth_mm, causes, unmasked, packed in zip(*arrays, strict=True):
                image = np.asarray(cv2.merge(list(planes)), np.uint8)
                invalid = InvalidPixelCounts.count_causes(causes)
                frame = RenderedFrame(image, depth_mm.astype(np.uint16), invalid, unmasked)
                frames.append(frame._replace(packed_confidence=packed))
        return frames

    def add_motion(
        self, frame: RenderedFrame, intrinsics: F64, c2w: F64, index: int
    ) -> RenderedFrame:
        """Return `frame`, rendered by this camera at `index`, with scene flow and visibility."""
        depth = to_meters(frame.depth_mm)
        # A pixel without valid depth still occludes the points behind it.
        occluding_depth = np.where(depth > 0, depth, frame.unmasked_depth)
        return frame._replace(
            scene_flow=self.compute_scene_flow(depth, intrinsics, c2w, index),
            visible=is_visible(self.get_tracks().at(index), occluding_depth, intrinsics, c2w),
        )

    def render_quantized(
        self, viewpoints: Viewpoints, size: Size, min_confidence: float | None = None
    ) -> Iterator[QuantizedFrames]:
        """Yield the released frames of `viewpoints` at `size`, in batches on the device.

        The threshold applies to the quantized confidence, as it does when stored frames are loaded.
        """
        stop, threshold = 0, round_up_to_level(self._resolve_threshold(min_confidence))
        for factor, run in groupby(self._get_supersampling(k, size) for k in viewpoints.intrinsics):
            first, stop = stop, stop + len(list(run))
            render_size = size[0] * factor, size[1] * factor
            batch_size = get_batch_size(self.model.device, render_size)
            for start in range(first, stop, batch_size):
                batch = viewpoints.get_slice(start, min(start + batch_size, stop))
                if factor == 1:
                    yield quantize_frames(self._render_batch(batch, size, threshold))
                    continue
                window = CropWindow.from_full_image(size, render_size)
                batch = batch._replace(intrinsics=window.transform_intrinsics(batch.intrinsics))
                maps = self._render_batch(batch, render_size, threshold)
                centers = slice(factor // 2, None, factor)
                sampled = _index_maps(maps, (..., centers, centers))
                yield quantize_frames(sampled._replace(image=avg_pool2d(maps.image, factor)))

    def render_maps(
        self, intrinsics: F64, c2w: F64, size: Size, index: int, min_confidence: float | None = None
    ) -> RenderMaps:
        """Render the unquantized maps of frame `index`, with a depth of 0 at invalid pixels."""
        viewpoints = Viewpoints(intrinsics[None], c2w[None], [index])
        threshold = self._resolve_threshold(min_confidence)
        return _index_maps(self._render_batch(viewpoints, size, threshold), 0)

    def _resolve_threshold(self, min_confidence: float | None) -> float:
        return self.header.min_confidence if min_confidence is None else min_confidence

    def _get_supersampling(self, intrinsics: F64, size: Size) -> int:
        """Return the supersampling factor for `size`. It is odd, so that pixel centers coincide."""
        factor = math.ceil(_MIN_ZOOM / self._get_zoom(intrinsics))
        return min(factor, max(self.header.size) // max(size)) | 1

    def _render_batch(self, viewpoints: Viewpoints, size: Size, threshold: float) -> RenderMaps:
        """Return images with a leading batch axis, for `get_batch_size` `viewpoints` or fewer."""
        model, (height, width) = self.model, self.header.size
        zooms = map(self._get_zoom, viewpoints.intrinsics)
        framings = [ImageFraming(z, (height * z / size[0], width * z / size[1])) for z in zooms]
        cameras, static = build_cameras(model, viewpoints, size, framings), model.static
        if self._culler:
            pose = model.to_model_pose(viewpoints.c2w[0])
            to_pixels = build_projection_matrix(viewpoints.intrinsics[0], pose)
            static = self._culler.select_visible(to_pixels, size)
        groups = [add_batch_axis(_select_lifetime_row(static, 0))]
        if model.dynamic:
            groups.append(stack_groups(list(map(self._get_dynamic_groups, viewpoints.indices))))
        channels = SCENE_CHANNELS if self.header.has_confidence else SCENE_CHANNELS - 1
        layers = [
            project_batch(project_scene, groups, cameras, channels),
            project_batch(project_occluders, [self._occluders], cameras, OCCLUDER_CHANNELS),
        ]
        scene, occluders = blend_layers(layers, size)
        return resolve_pixels(scene, occluders, model.unit, threshold)

    def _get_dynamic_groups(self, index: int) -> list[GaussianGroup]:
        """Return the groups that are active at frame `index`, with that frame's verification."""
        model = self.model
        groups = {k: model.dynamic[k - 1] for k in model.get_active_groups(index)[1:]}
        return [
            _select_lifetime_row(group, model.get_lifetime(k).index(index))
            for k, group in groups.items()
        ]

    def _get_zoom(self, intrinsics: F64) -> float:
        """Return the magnification of `intrinsics`, which is exactly 1 in the rig's focal range."""
        focal, (shortest, longest) = _get_mean_focal(intrinsics), self._focal_range
        return focal / min(max(focal, shortest), longest)


def _index_maps(maps: RenderMaps, index: Any) -> RenderMaps:
    return RenderMaps._make(None if each is None else each[index] for each in maps)


def _get_mean_focal(intrinsics: F64) -> float:
    return math.sqrt(intrinsics[0, 0] * intrinsics[1, 1])
