"""Reading of the frames that an export includes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F64, U8, U16, Bool, Size
from real4d_hf.core.console import log_info
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.files import RESTORE_REMEDY
from real4d_hf.format.confidence import unpack_image_mask
from real4d_hf.format.images import resize_image
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import CONFIDENCE, DEPTHS, IMAGES
from real4d_hf.format.modality_spec import FrameModalitySpec, StoredFile, TrajectoryModalitySpec
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.geometry.windows import (
    CropWindow,
    compute_crop_window,
    resample_depth,
    resample_nearest,
)
from real4d_hf.storage import Storage


@dataclass(frozen=True, eq=False)
class ExportClip:
    """The selected frames of one trajectory."""

    storage: Storage
    trajectory: Trajectory
    cameras: CameraTrack  # of all the trajectory's frames
    indices: Sequence[int]  # zero-based
    image_spec: FrameModalitySpec  # the rendered or the captured images
    stored_intrinsics: F64 | None = None
    """The intrinsics of the stored frames, if they are resampled to those of `cameras`."""

    @property
    def is_held_out(self) -> bool:
        return self.storage.is_held_out(self.trajectory)

    @property
    def has_color_verification(self) -> bool:
        """Whether the exported images are renders that have an `image_mask`."""
        specs = self.storage.get_modality_specs(self.trajectory)
        return CONFIDENCE in specs and not self.image_spec.is_captured

    @property
    def views(self) -> list["ExportView"]:
        return [ExportView(self, index) for index in self.indices]

    @property
    def cameras_path(self) -> str:
        return self.storage.get_absolute_path(self.trajectory.cameras_path)

    def has_modality(self, spec: TrajectoryModalitySpec) -> bool:
        """Return whether `spec` has files. A tree without a manifest may list absent modalities."""
        is_listed = spec in self.storage.get_modality_specs(self.trajectory)
        return is_listed and bool(self.storage.read_file_sizes(self.trajectory, spec))

    def check_modality(self, spec: TrajectoryModalitySpec) -> None:
        """Raise `Real4DError` unless `spec` has a nonempty file for every selected frame."""
        if not self.has_modality(spec):
            raise Real4DError(
                self.storage.get_absolute_path(self.trajectory.scene_path),
                f"has no {spec.name} for {self.trajectory.name}, which this export requires",
                "Download or generate that modality, or select other trajectories.",
            )
        if isinstance(spec, FrameModalitySpec) and 0 in (sizes := self.read_file_sizes(spec)):
            path = spec.get_path(self.trajectory, self.indices[sizes.index(0)])
            cause = "is missing or empty"
            raise Real4DError(self.storage.get_absolute_path(path), cause, RESTORE_REMEDY)

    def read_file_sizes(self, spec: FrameModalitySpec) -> list[int]:
        """Return the size in bytes of each selected frame's file of `spec`, or 0 if missing."""
        sizes = self.storage.read_file_sizes(self.trajectory, spec)
        names = spec.list_file_names(self.trajectory, len(self.cameras))
        return [sizes.get(names[index], 0) for index in self.indices]


class ExportView(NamedTuple):
    """One frame of one trajectory."""

    clip: ExportClip
    frame_index: int  # zero-based

    @property
    def name(self) -> str:
        return f"{self.clip.trajectory.name}_{self.frame_index + 1:06d}"

    @property
    def intrinsics(self) -> F64:
        return np.asarray(self.clip.cameras.intrinsics[self.frame_index])

    @property
    def c2w(self) -> F64:
        return np.asarray(self.clip.cameras.c2w[self.frame_index])

    @property
    def time(self) -> float:
        return float(self.clip.cameras.time[self.frame_index])

    @property
    def size(self) -> Size:
        return self.clip.cameras.size

    @property
    def window(self) -> CropWindow | None:
        """The exported region of the stored frame, or None if the frame is not resampled."""
        if (stored := self.clip.stored_intrinsics) is None:
            return None
        return compute_crop_window(stored[self.frame_index], self.intrinsics, self.size)

    def read_file(self, spec: FrameModalitySpec) -> StoredFile:
        clip = self.clip
        return clip.storage.read_frame_file(clip.trajectory, spec, self.frame_index, self.size)

    def read_image(self) -> U8:
        """Return the (H, W, 3) RGB image."""
        spec, window = self.clip.image_spec, self.window
        file = self.read_file(spec)
        return resize_image(file, window) if window else spec.decode_file(file)

    def to_jpeg(self, image: U8) -> bytes:
        """Return the result `image` of `read_image` as JPEG: the stored file, unless resampled."""
        if self.window:
            return IMAGES.codec.encode(image)
        return self.read_file(self.clip.image_spec).data

    def read_image_mask(self) -> Bool:
        """Return the (H, W) mask of recorded pixels. Undistorted photos can have gaps."""
        spec, window = self.clip.image_spec, self.window
        if not spec.mask_key:
            return np.ones(self.size, bool)
        mask = spec.decode_mask(self.read_file(spec))
        return resample_nearest(mask, window) if window else mask

    def read_color_mask(self) -> Bool:
        """Return the (H, W) mask of true colors: recorded, or rendered and verified."""
        if not self.clip.has_color_verification:
            return self.read_image_mask()
        mask = unpack_image_mask(CONFIDENCE.decode_file(self.read_file(CONFIDENCE)))
        return resample_nearest(mask, window) if (window := self.window) else mask

    def read_depth_mm(self) -> U16:
        """Return the (H, W) depth in millimeters, which is 0 outside the image mask."""
        depth_mm, window = DEPTHS.decode_file(self.read_file(DEPTHS)), self.window
        depth_mm = resample_depth(depth_mm, window) if window else depth_mm
        return np.asarray(depth_mm * self.read_image_mask())


def count_stored_bytes(clips: Iterable[ExportClip], spec: FrameModalitySpec) -> int:
    return sum(sum(clip.read_file_sizes(spec)) for clip in clips)


def list_views(clips: Iterable[ExportClip]) -> list[ExportView]:
    return [view for clip in clips for view in clip.views]


def has_masked_pixels(views: Iterable[ExportView]) -> bool:
    maskable = (v for v in views if v.clip.image_spec.mask_key or v.clip.has_color_verification)
    return any(not view.read_color_mask().all() for view in maskable)


def group_by_frame(views: Iterable[ExportView]) -> dict[int, list[ExportView]]:
    """Return `views` grouped by their zero-based frame index, in ascending order."""
    groups: dict[int, list[ExportView]] = {}
    for view in sorted(views, key=lambda view: view.frame_index):
        groups.setdefault(view.frame_index, []).append(view)
    return groups


def warn_if_not_metric(clip: ExportClip) -> None:
    """Log a warning if `clip` is not metric, for formats whose readers assume meters."""
    if not clip.storage.is_metric(clip.trajectory):
        log_info("The scene's scale is unknown, so its lengths are not meters.")
