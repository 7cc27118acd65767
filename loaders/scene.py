"""Rendering of a scene's Gaussian splats from any camera at any size."""

import math
import operator
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from real4d_hf.core.arrays import F32, F64, Array, Bool, Size
from real4d_hf.core.errors import Real4DError
from real4d_hf.format.camera_files import compute_valid_fraction
from real4d_hf.format.codecs import MILLIMETERS_PER_METER, to_meters
from real4d_hf.format.confidence import (
    CONFIDENCE_KEY,
    IMAGE_MASK_BIT,
    IMAGE_MASK_KEY,
    PERCENT_BITS,
    compute_image_fraction,
    validate_min_confidence,
)
from real4d_hf.format.manifest import check_no_edits
from real4d_hf.format.modalities import CONFIDENCE, DEPTHS, IMAGES, SPLATS
from real4d_hf.format.splat_file import MAX_SIDE, SplatHeader, is_valid_camera
from real4d_hf.geometry.motion import PinholeCamera, PointTracks, SurfaceMap
from real4d_hf.kernels.fused import upload_arrays
from real4d_hf.loaders.augmentation import validate_size
from real4d_hf.loaders.frame import Frame
from real4d_hf.loaders.frame_motion import FrameMotion
from real4d_hf.loaders.modalities import parse_modalities
from real4d_hf.splats.devices import DeviceName, choose_device
from real4d_hf.splats.model import Viewpoints
from real4d_hf.splats.scene import RenderedFrame, SplatScene
from real4d_hf.storage import Storage, open_storage
from real4d_hf.storage.integrity import (
    check_splats_have_confidence,
    check_splats_have_motion,
    read_splats,
)

_POSE_TOLERANCE = 1e-5
"""Poses whose elements differ by at most this much are the same camera, also in float32."""


class LoadedScene:
    """The renderable scene that `load_scene` returns."""

    def __init__(self, storage: Storage, scene_path: str, device: DeviceName) -> None:
        self._path = storage.get_absolute_path(SPLATS.get_path(scene_path))
        file = read_splats(storage, scene_path)
        header = file.header
        self._check_motion = partial(check_splats_have_motion, storage, scene_path, header)
        self._check_confidence = partial(check_splats_have_confidence, storage, scene_path, header)
        self.has_confidence: bool = header.has_confidence
        self.splats = SplatScene(file, choose_device(device))
        self.frames: int = header.frames
        self.size: Size = header.size
        """The (height, width) at which the scene was trained."""
        self.fps: float = header.fps
        self.is_metric: bool = is_metric_scene(storage, scene_path, header)
        info = storage.get_scene_info(scene_path)
        self._caption = (info and info.caption) or ""
        self.held_out_cameras: tuple[str, ...] = tuple(header.holdout)
        """The names of the `cameras` that were excluded from the reconstruction."""
        poses = [c2w for name, (_, c2w) in self.cameras.items() if name in header.holdout]
        self._held_out_poses = np.reshape(poses, (-1, 4, 4))

    @property
    def cameras(self) -> dict[str, tuple[F64, F64]]:
        """New copies of each rig camera's (3, 3) intrinsics at `size` and (4, 4) c2w, by name."""
        return self.splats.header.get_cameras()

    def render(
        self,
        intrinsics: ArrayLike,
        c2w: ArrayLike,
        size: Size | None = None,
        frame: int = 1,
        *,
        modalities: Collection[str] | None = None,
        next_camera: tuple[ArrayLike, ArrayLike] | None = None,
        previous_camera: tuple[ArrayLike, ArrayLike] | None = None,
        min_confidence: float | None = None,
    ) -> Frame:
        """Render the one-based `frame` with (3, 3) `intrinsics` and (4, 4) `c2w`.

        `intrinsics` is in pixels of `size`, which is (height, width) and defaults to the training
        size. Depth is 0 where its confidence is below `min_confidence`, which defaults to that of
        the stored frames; 0 gives dense depth. If `modalities` includes motion, flow points to the
        (intrinsics, c2w) of `next_camera`, and backward flow to that of `previous_camera`. Both
        default to the same camera. Occlusion and backward flow each render a frame on first use.
        """
        camera = _validate_camera(intrinsics, c2w)
        target, source = (
            _validate_camera(*(camera if each is None else each))
            for each in (next_camera, previous_camera)
        )
        specs = parse_modalities(modalities) or []
        if with_motion := any(spec.requires_motion for spec in specs):
            self._check_motion()
        if any(spec.requires_confidence for spec in specs):
            self._check_confidence()
        min_confidence = self._validate_min_confidence(min_confidence)
        size, index = self._resolve_size(size), self._get_frame_index(frame)
        rendered = self.splats.render_frame(*camera, size, index, with_motion, min_confidence)
        motion = None
        if rendered.scene_flow is not None:
            surface = SurfaceMap(to_meters(rendered.depth_mm), rendered.scene_flow, camera)
            options = size, min_confidence
            motion = FrameMotion(
                surface,
                target if frame < self.frames else None,
                partial(self._render_depth, index + 1, *options),
                partial(self._render_surface, index - 1, *options, source) if index else None,
            )
        arrays: dict[str, Array] = {IMAGES.column: rendered.image, DEPTHS.column: rendered.depth_mm}
        if rendered.packed_confidence is not None:
            arrays[CONFIDENCE.column] = rendered.packed_confidence
        return Frame(
            pictures=arrays,
            intrinsics=camera.intrinsics,
            c2w=camera.c2w,
            time=(frame - 1) / self.fps,
            valid_depth=compute_valid_fraction(rendered.depth_mm),
            valid_image=measure_valid_image(rendered),
            is_metric=self.is_metric,
            image_name=self.splats.find_nearest_camera(camera.c2w),
            motion=motion,
            text=self._caption,
            is_held_out=bool(self._match_held_out_poses(camera.c2w[None])[0]),
        )

    def _render_depth(
        self, index: int, size: Size, min_confidence: float | None, camera: PinholeCamera
    ) -> F32:
        rendered = self.splats.render_frame(*camera, size, index, min_confidence=min_confidence)
        return to_meters(rendered.depth_mm)

    def _render_surface(
        self, index: int, size: Size, min_confidence: float | None, camera: PinholeCamera
    ) -> SurfaceMap:
        depth = self._render_depth(index, size, min_confidence, camera)
        return SurfaceMap(depth, self.splats.compute_scene_flow(depth, *camera, index), camera)

    def render_batch(
        self,
        intrinsics: ArrayLike | Tensor,  # (B, 3, 3) in pixels of `size`
        c2w: ArrayLike | Tensor,  # (B, 4, 4)
        frames: ArrayLike | Tensor,  # (B,) one-based
        size: Size | None = None,
        *,
        uint8: bool = False,
        min_confidence: float | None = None,
    ) -> dict[str, Tensor]:
        """Render B cameras, each at its own frame, into tensors on the scene's device.

        The keys are a sample's: image (B, 3, H, W), in [0, 1] unless `uint8`; depth and mask
        (B, H, W); intrinsics; c2w; and time, frame, valid_depth, valid_image, is_metric and
        is_held_out (B,). A scene that `has_confidence` adds confidence and image_mask (B, H, W).
        """
        min_confidence = self._validate_min_confidence(min_confidence)
        intrinsics, c2w, frames = map(_to_numpy, (intrinsics, c2w, frames))
        shapes, count = (intrinsics.shape, c2w.shape, frames.shape), frames.size
        if not count or shapes != ((count, 3, 3), (count, 4, 4), (count,)):
            raise ValueError(
                "intrinsics, c2w and frames must have the shapes (B, 3, 3), (B, 4, 4) and (B,) "
                f"with B of at least 1, not {shapes}"
            )
        intrinsics, c2w = intrinsics.astype(np.float64), c2w.astype(np.float64)
        if not is_valid_camera(intrinsics, c2w):
            for camera in zip(intrinsics, c2w, strict=True):
                _validate_camera(*camera)
        indices = [self._get_frame_index(frame) for frame in frames.tolist()]
        viewpoints = Viewpoints(intrinsics, c2w, indices)
        tensors = render_tensors(
            self.splats, viewpoints, self._resolve_size(size), uint8, min_confidence
        )
        metadata: dict[str, Array] = {
            "intrinsics": intrinsics.astype(np.float32),
            "c2w": c2w.astype(np.float32),
            "time": np.divide(indices, self.fps),
            "frame": np.add(indices, 1, dtype=np.int64),
            "is_metric": np.full(count, self.is_metric),
            "is_held_out": self._match_held_out_poses(c2w),
        }
        return tensors | upload_arrays(metadata, self.splats.model.device)

    def tracks(self) -> PointTracks:
        """Return the scene's 3D point tracks, in the unit of `c2w`, as read-only arrays."""
        self._check_motion()
        return replace(self._read_only_tracks)

    @cached_property
    def _read_only_tracks(self) -> PointTracks:
        tracks = self.splats.get_tracks()  # The renderer computes visibility from these arrays.
        arrays: list[Array] = [tracks.start_frames, tracks.lengths, tracks.points]
        views = [array.view() for array in arrays]
        for view in views:
            view.flags.writeable = False
        return PointTracks(*views)

    def _match_held_out_poses(self, c2w: F64) -> Bool:
        """Return whether each of the (B, 4, 4) `c2w` is the pose of a held-out camera."""
        errors = np.abs(c2w[:, None] - self._held_out_poses).max((2, 3))
        return np.asarray((errors <= _POSE_TOLERANCE).any(1))

    def _validate_min_confidence(self, value: object) -> float | None:
        if min_confidence := validate_min_confidence(value):  # Dense depth needs no confidence.
            self._check_confidence()
        return min_confidence

    def _resolve_size(self, size: Size | None) -> Size:
        size = validate_size(size) or self.size
        if max(size) > MAX_SIDE:
            raise ValueError(f"size must be at most {MAX_SIDE} per side, not {size}")
        return size

    def _get_frame_index(self, frame: int) -> int:
        if not 1 <= operator.index(frame) <= self.frames:
            remedy = f"Frames are numbered 1 to {self.frames}."
            raise Real4DError(self._path, f"there is no frame {frame}", remedy)
        return int(frame) - 1


def load_scene(
    root: str | os.PathLike[str],
    scene: str,
    device: DeviceName = "cpu",
    *,
    ignore_edits: bool = False,
) -> LoadedScene:
    """Load the splats of `scene` ("subset/scene") from a tree or a pack.

    A scene with accepted edits is rejected unless `ignore_edits`, because its splats lack them.
    """
    storage = open_storage(root)
    storage.get_scene_file_path(scene)  # This validates `scene` before it is used in a path.
    if not ignore_edits:
        check_scene_not_edited(storage, scene)
    return LoadedScene(storage, scene, device)


def check_scene_not_edited(storage: Storage, scene_path: str) -> None:
    """Raise `Real4DError` if rendering `scene_path` would undo its accepted edits."""
    remedy = "Load its stored frames, select other scenes, or pass ignore_edits=True."
    info = storage.get_scene_info(scene_path)
    check_no_edits(info, storage.get_absolute_path(scene_path), remedy)


def render_tensors(
    scene: SplatScene, viewpoints: Viewpoints, size: Size, uint8: bool, min_confidence: float | None
) -> dict[str, Tensor]:
    """Return the stacked pixel maps and valid fractions of `viewpoints`, on the device."""
    batches = [
        [
            each
            for each in (batch.image, batch.depth_mm, batch.packed_confidence)
            if each is not None
        ]
        for batch in scene.render_quantized(viewpoints, size, min_confidence)
    ]
    image, depth_mm, *packed = map(concatenate_tensors, zip(*batches, strict=True))
    mask = depth_mm > 0
    tensors = {
        "image": image if uint8 else image / 255,
        "depth": depth_mm / MILLIMETERS_PER_METER,
        "mask": mask,
        "valid_depth": _compute_fractions(mask),
    }
    if not packed:
        return tensors | {"valid_image": torch.full_like(tensors["valid_depth"], math.nan)}
    image_mask = packed[0] >= IMAGE_MASK_BIT
    # CUDA divides by a scalar through its reciprocal, so a level would fail its own threshold.
    confidence = (packed[0] & PERCENT_BITS) / depth_mm.new_full((1,), 100)
    maps = {CONFIDENCE_KEY: confidence, IMAGE_MASK_KEY: image_mask}
    return tensors | maps | {"valid_image": _compute_fractions(image_mask)}


def _compute_fractions(masks: Tensor) -> Tensor:
    return masks.sum((1, 2), dtype=torch.float64) / masks[0].numel()


def measure_valid_image(frame: RenderedFrame) -> float:
    """Return the fraction of the image mask of `frame`, or NaN if it has none."""
    packed = frame.packed_confidence
    return math.nan if packed is None else compute_image_fraction(packed)


def concatenate_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` along the first axis, without copying a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def is_metric_scene(storage: Storage, scene_path: str, header: SplatHeader) -> bool:
    """Return whether the scene is in meters. The manifest takes precedence over `header`."""
    info = storage.get_scene_info(scene_path)
    return info.is_metric if info else header.is_metric


def _to_numpy(values: ArrayLike | Tensor) -> Array:
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)


def _validate_camera(intrinsics: ArrayLike, c2w: ArrayLike) -> PinholeCamera:
    intrinsics, c2w = np.array(intrinsics, np.float64), np.array(c2w, np.float64)
    if (intrinsics.shape, c2w.shape) != ((3, 3), (4, 4)) or not is_valid_camera(intrinsics, c2w):
        raise ValueError(
            "intrinsics must be a 3x3 pinhole matrix with a last row of 0, 0, 1, and c2w a "
            f"4x4 rotation and translation, not\n{intrinsics}\nand\n{c2w}"
        )
    return PinholeCamera(intrinsics, c2w)
