"""Loading of one frame as NumPy arrays. This module imports neither torch nor datasets."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, U8, U16, Array, Bool, Size
from real4d_hf.core.errors import Real4DError
from real4d_hf.format.camera_files import CameraConvention, compute_valid_fraction
from real4d_hf.format.codecs import to_meters
from real4d_hf.format.confidence import (
    clear_confidence,
    select_confident_pixels,
    unpack_confidence,
    unpack_image_mask,
    validate_min_confidence,
)
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import CONFIDENCE, DEPTHS, IMAGES, MOTION, PHOTOS, get_frame_specs
from real4d_hf.format.modality_spec import FrameModalitySpec
from real4d_hf.geometry.cameras import invert_pose
from real4d_hf.geometry.motion import PinholeCamera, SurfaceMap
from real4d_hf.loaders.frame_motion import FrameMotion
from real4d_hf.loaders.modalities import (
    add_confidence,
    add_dependencies,
    build_missing_modality_error,
    is_loaded_by_default,
    parse_modalities,
)
from real4d_hf.storage import Storage, open_storage


@dataclass(frozen=True, eq=False)
class Frame:
    """One frame. A property raises `Real4DError` if its modality was not requested or stored."""

    pictures: Mapping[str, Array]  # keyed by column name
    intrinsics: F64  # (3, 3) in pixels; the center of the first pixel is (0.5, 0.5)
    c2w: F64  # (4, 4) with OpenCV axes
    time: float  # seconds since the first frame
    valid_depth: float  # the recorded fraction of pixels with valid depth, or NaN
    is_metric: bool
    image_name: str  # the reference camera at which the trajectory starts
    motion: FrameMotion | None = None
    text: str = ""  # the scene's caption
    is_held_out: bool = False  # whether the camera was excluded from the reconstruction
    valid_image: float = math.nan  # the recorded fraction of `image_mask`, or NaN

    @property
    def image(self) -> U8:
        """The rendered (H, W, 3) RGB image."""
        return self._get_array(IMAGES)

    @property
    def photo(self) -> U8:
        """The captured (H, W, 3) RGB image, aligned with `depth`."""
        return self._get_array(PHOTOS)

    @property
    def photo_mask(self) -> Bool:
        """The (H, W) mask of pixels that the camera recorded. Elsewhere `photo` is black."""
        return self._get_array(PHOTOS, PHOTOS.mask_key)

    @property
    def depth_mm(self) -> U16:
        """The (H, W) z-depth in thousandths of the unit of `c2w`, with 0 for invalid pixels."""
        return self._get_array(DEPTHS)

    @cached_property
    def depth(self) -> F32:
        """The (H, W) z-depth in the unit of `c2w`, which is meters if `is_metric`."""
        return to_meters(self.depth_mm)

    @cached_property
    def confidence(self) -> F32:
        """The (H, W) probability that `depth` is within 5 % of the truth, and 0 where it is 0."""
        return unpack_confidence(self._get_array(CONFIDENCE))

    @cached_property
    def image_mask(self) -> Bool:
        """The (H, W) mask of pixels of `image` whose color the captured images verify."""
        return unpack_image_mask(self._get_array(CONFIDENCE))

    @property
    def w2c(self) -> F64:
        return invert_pose(self.c2w)

    @property
    def scene_flow(self) -> F32:
        """The (H, W, 3) world-space displacement of each pixel's point to the next frame."""
        return self._get_motion().forward.scene_flow

    @property
    def flow(self) -> F32:
        """The (H, W, 2) forward optical flow (x, y) in pixels, including camera motion."""
        return self._get_motion().forward.flow

    @property
    def flow_valid(self) -> Bool:
        """The (H, W) mask of pixels with valid motion. Elsewhere the forward fields are 0."""
        return self._get_motion().forward.flow_valid

    @property
    def dynamic(self) -> Bool:
        """The (H, W) mask of pixels with valid, nonzero scene flow."""
        return self._get_motion().forward.dynamic

    @property
    def flow_occluded(self) -> Bool:
        """The (H, W) mask of points that the next frame hides, or that leave the image."""
        return self._get_motion().occlusion.flow_occluded

    @property
    def flow_occluded_valid(self) -> Bool:
        """The (H, W) mask of pixels where `flow_occluded` is known. Elsewhere that is false."""
        return self._get_motion().occlusion.flow_occluded_valid

    @property
    def backward_flow(self) -> F32:
        """The (H, W, 2) optical flow (x, y) in pixels to the previous frame."""
        return self._get_motion().backward.backward_flow

    @property
    def backward_flow_valid(self) -> Bool:
        """The (H, W) mask of pixels with valid `backward_flow`. Elsewhere that is 0."""
        return self._get_motion().backward.backward_flow_valid

    def _get_motion(self) -> FrameMotion:
        if self.motion is None:
            raise Real4DError(MOTION.name, "was not requested", 'Add "motion" to modalities=.')
        return self.motion

    def _get_array(self, spec: FrameModalitySpec, key: str | None = None) -> Array:
        if spec.column not in self.pictures:
            error = build_missing_modality_error(spec.column, spec)
            raise Real4DError(error.path, f"was not requested, or {error.cause}", error.remedy)
        return self.pictures[key or spec.column]

    def __str__(self) -> str:
        lines = []
        if IMAGES.column in self.pictures:
            lines.append(f"image: {self.image.shape} uint8")
        if DEPTHS.column in self.pictures:
            lines.append(self._describe_depth())
        if CONFIDENCE.column in self.pictures:
            lines.append(f"image_mask: {self.image_mask.mean():.1%} verified")
        if self.motion:
            fractions = f"{self.flow_valid.mean():.1%} valid, {self.dynamic.mean():.1%} moving"
            lines.append(f"flow: {self.flow.shape}, {fractions}")
        lines += [f"time: {self.time:g} s", f"image_name: {self.image_name!a}"]
        with np.printoptions(precision=4, suppress=True):
            return "\n".join([*lines, f"intrinsics:\n{self.intrinsics}", f"c2w:\n{self.c2w}"])

    def _describe_depth(self) -> str:
        valid = self.depth[self.depth_mm > 0]
        span = f", {valid.min():.3f} to {valid.max():.3f}" if valid.size else ""
        unit = "metres" if self.is_metric else "units (not metric)"
        return f"depth: {self.depth.shape}, {valid.size / self.depth.size:.1%} valid{span} {unit}"


def load_frame(
    root: str | os.PathLike[str],
    scene: str,
    trajectory: str,
    frame: int,
    *,
    modalities: Collection[str] | None = None,
    min_confidence: float | None = None,
    camera_convention: CameraConvention | None = None,
) -> Frame:
    """Load the one-based `frame` from the tree or pack at `root`. `scene` is "subset/scene".

    `modalities` selects from image, depth, confidence, motion and photo. The default is image and
    depth. `min_confidence` invalidates depth of lower confidence, and also loads the confidence.
    """
    min_confidence = validate_min_confidence(min_confidence) or 0
    storage = open_storage(root, camera_convention)
    key = Trajectory.from_scene_path(scene, trajectory)
    cameras = storage.read_cameras(key, [frame])
    camera = PinholeCamera(cameras.intrinsics[0], cameras.c2w[0])
    available, specs = storage.get_modality_specs(key), parse_modalities(modalities)
    if specs is None:
        specs = [spec for spec in get_frame_specs(available) if is_loaded_by_default(spec)]
    specs = add_confidence(add_dependencies(specs), min_confidence)
    for spec in specs:
        if spec not in available:
            raise build_missing_modality_error(storage.get_absolute_path(scene), spec, key)
    source = _TrajectoryReader(storage, key, cameras.size, min_confidence)
    if MOTION in specs:
        storage.check_unchanged([key])  # the baseline for adjacent frames, which are read later
    arrays, valid_depth = source.read_arrays(frame, specs), float(cameras.valid_depth[0])
    if min_confidence and CONFIDENCE in specs:
        valid_depth = compute_valid_fraction(arrays[DEPTHS.column])
    motion = None
    if MOTION in specs:
        surface = SurfaceMap(to_meters(arrays[DEPTHS.column]), arrays.pop(MOTION.column), camera)
        motion = source.derive_motion(frame, surface)
    return Frame(
        pictures=arrays,
        intrinsics=camera.intrinsics,
        c2w=camera.c2w,
        time=float(cameras.time[0]),
        valid_depth=valid_depth,
        valid_image=float(cameras.valid_image[0]),
        is_metric=storage.is_metric(key),
        image_name=cameras.image_names[0],
        motion=motion,
        text=storage.get_caption(key),
        is_held_out=storage.is_held_out(key),
    )


class _TrajectoryReader(NamedTuple):
    """Reads the frames of one trajectory, by one-based number, at their stored `size`."""

    storage: Storage
    trajectory: Trajectory
    size: Size
    min_confidence: float

    def read_arrays(self, frame: int, specs: list[FrameModalitySpec]) -> dict[str, Array]:
        """Return the arrays of `specs` by column name, without depth below `min_confidence`."""
        arrays = {}
        for spec in specs:
            file = self.storage.read_frame_file(self.trajectory, spec, frame - 1, self.size)
            arrays[spec.column] = spec.decode_file(file)
            if spec.mask_key:
                arrays[spec.mask_key] = spec.decode_mask(file)
        if self.min_confidence and CONFIDENCE in specs:
            is_kept = select_confident_pixels(arrays[CONFIDENCE.column], self.min_confidence)
            arrays[CONFIDENCE.column] = clear_confidence(arrays[CONFIDENCE.column], is_kept)
            arrays[DEPTHS.column] = arrays[DEPTHS.column] * is_kept
        return arrays

    def derive_motion(self, frame: int, surface: SurfaceMap) -> FrameMotion:
        is_last = frame == self.storage.get_frame_count(self.trajectory)
        return FrameMotion(
            surface,
            None if is_last else self._read_camera(frame + 1),
            lambda _: to_meters(self._read_adjacent_arrays(frame + 1, [DEPTHS])[DEPTHS.column]),
            partial(self._read_adjacent_surface, frame - 1) if frame > 1 else None,
        )

    def _read_camera(self, frame: int) -> PinholeCamera:
        cameras = self.storage.read_cameras(self.trajectory, [frame])
        return PinholeCamera(cameras.intrinsics[0], cameras.c2w[0])

    def _read_adjacent_arrays(self, frame: int, specs: list[FrameModalitySpec]) -> dict[str, Array]:
        arrays = self.read_arrays(frame, add_confidence(specs, self.min_confidence))
        self.storage.check_unchanged([self.trajectory])
        return arrays

    def _read_adjacent_surface(self, frame: int) -> SurfaceMap:
        camera = self._read_camera(frame)
        arrays = self._read_adjacent_arrays(frame, [DEPTHS, MOTION])
        return SurfaceMap(to_meters(arrays[DEPTHS.column]), arrays[MOTION.column], camera)
