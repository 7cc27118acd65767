"""The ground truth of one trajectory, and the image region that is evaluated."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import U16, Array, Bool, Size
from real4d_hf.format.codecs.scene_flow import DYNAMIC, SparseSceneFlow, decode_sparse_scene_flow
from real4d_hf.format.confidence import unpack_image_mask
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import CONFIDENCE, DEPTHS, MOTION
from real4d_hf.format.modality_spec import FrameModalitySpec, StoredFile
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.geometry.windows import CropWindow, get_integer_center_crop
from real4d_hf.metrics.scores import Alignment, Unusable
from real4d_hf.storage import Storage

MAX_PIXELS = 4096 * 4096
"""A predicted frame can have this many pixels, or as many as the stored frame if that is more."""


@dataclass(frozen=True)
class EvaluationRegion:
    """The center crop that the loaders return at `crop_size`.

    The caller of `evaluate` selects it, so a prediction cannot gain by omitting pixels.
    """

    stored_size: Size
    crop_size: Size

    @property
    def window(self) -> CropWindow:
        """The region in integer stored pixels, so that the ground truth is never resampled."""
        box = get_integer_center_crop(self.stored_size, self.crop_size)
        size = int(box.height), int(box.width)
        return CropWindow(box.top, box.left, box.height, box.width, size)

    def crop_frame(self, frame: Array) -> Array:
        """Return the region of a stored (H, W, ...) `frame`."""
        window = self.window
        return frame[int(window.top) :, int(window.left) :][: window.size[0], : window.size[1]]

    def to_prediction_window(self, key: str, size: Size) -> CropWindow:
        """Return the region in a prediction of `size`, which covers the crop or the full frame."""
        (height, width), stored_size = size, self.stored_size
        if min(size) < 1 or height * width > max(MAX_PIXELS, stored_size[0] * stored_size[1]):
            cause = f"has frames of height {height} and width {width}"
            raise Unusable(key, cause, f"Use from 1 to {MAX_PIXELS:,} pixels.")
        center_crop = CropWindow.from_center_crop(stored_size, self.crop_size)
        candidates = center_crop, CropWindow.from_full_image(stored_size, size)
        extent = min(candidates, key=lambda window: _measure_aspect_error(size, window))
        if _measure_aspect_error(size, extent) >= 1:
            raise Unusable(
                key,
                f"has frames of {size}, whose aspect ratio differs from {self.window.size}",
                f"If they are center crops from the loaders, add `--crop {height} {width}`. "
                "If they are stretched, restore their aspect ratio.",
            )
        region, scale_y, scale_x = self.window, height / extent.height, width / extent.width
        top, left = (region.top - extent.top) * scale_y, (region.left - extent.left) * scale_x
        return CropWindow(top, left, region.height * scale_y, region.width * scale_x, region.size)


def _measure_aspect_error(size: Size, window: CropWindow) -> float:
    """Return the error in pixels per side between `size` and the closest scaling of `window`."""
    return abs(size[0] * window.width - size[1] * window.height) / (window.height + window.width)


class FrameGroundTruth(NamedTuple):
    """The ground truth that all scorers share for one frame."""

    frame_index: int  # zero-based
    depth_mm: U16 | None  # (H, W) in the full frame
    motion: SparseSceneFlow | None  # in the full frame
    has_depth: Bool  # (h, w) in the evaluated region, all true if the scene has no depth
    dynamic: Bool  # (h, w) in the evaluated region


@dataclass(frozen=True)
class EvaluationTask:
    """The ground truth and the settings for evaluating one trajectory."""

    storage: Storage
    trajectory: Trajectory
    cameras: CameraTrack
    region: EvaluationRegion
    align: Alignment
    image_spec: FrameModalitySpec  # the modality of the ground-truth images
    notes: list[str] = field(default_factory=list)  # warnings about usable predictions

    def has_modality(self, spec: FrameModalitySpec) -> bool:
        return spec in self.storage.get_modality_specs(self.trajectory)

    @property
    def has_unverified_depth(self) -> bool:
        scene = self.storage.get_scene_info(self.trajectory.scene_path)
        is_unverified = scene is not None and scene.is_unverified(self.trajectory.name)
        return is_unverified and self.has_modality(DEPTHS)

    def read_frame_file(self, spec: FrameModalitySpec, index: int) -> StoredFile:
        return self.storage.read_frame_file(self.trajectory, spec, index, self.cameras.size)

    def read_image_mask(self, index: int) -> Bool:
        """Return the (h, w) `image_mask` in the region, or all true if the scene has none."""
        if not self.has_modality(CONFIDENCE):
            return np.ones(self.region.window.size, bool)
        packed = CONFIDENCE.decode_file(self.read_frame_file(CONFIDENCE, index))
        return unpack_image_mask(self.region.crop_frame(packed))

    def read_ground_truth(self, index: int) -> FrameGroundTruth:
        depth_mm, motion, size = None, None, self.region.window.size
        has_depth, dynamic = np.ones(size, bool), np.zeros(size, bool)
        if self.has_modality(DEPTHS):
            depth_mm = DEPTHS.decode_file(self.read_frame_file(DEPTHS, index))
            has_depth = self.region.crop_frame(depth_mm) > 0
        if self.has_modality(MOTION):
            file = self.read_frame_file(MOTION, index)
            motion = decode_sparse_scene_flow(file.data, file.path)
            dynamic = self.region.crop_frame(motion.states) == DYNAMIC
        return FrameGroundTruth(index, depth_mm, motion, has_depth, dynamic)
