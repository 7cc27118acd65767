"""The views of a sample: their frames, crops, cameras and decoded arrays."""

import os
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from real4d_hf.core.arrays import Bool, Size
from real4d_hf.format.confidence import CONFIDENCE_KEY
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import CONFIDENCE, DEPTHS, MOTION
from real4d_hf.format.modality_spec import FrameModalitySpec
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.geometry.motion import PinholeCamera, SurfaceMap
from real4d_hf.geometry.windows import CropWindow
from real4d_hf.loaders.augmentation import Crop, get_common_size, validate_size
from real4d_hf.loaders.tracks import TrackObservations

type CameraProvider = Callable[[Trajectory, Sequence[int]], CameraTrack]
"""Returns the cameras of a trajectory at one-based frame numbers."""


class FrameSpan(NamedTuple):
    """A sample's one-based `frame`, and the range of frames around it that its motion needs."""

    trajectory: Trajectory
    frame: int
    frames: range


class FrameView(NamedTuple):
    """One frame of a trajectory, with the crop window that a sample takes from it."""

    trajectory: Trajectory
    frame: int
    stored_size: Size
    window: CropWindow
    camera: PinholeCamera  # after cropping, and before flipping
    time: float
    valid_depth: float
    valid_image: float


class ViewSpan(NamedTuple):
    """The views of a `FrameSpan`, in the order of their frames."""

    earlier: list[FrameView]
    view: FrameView
    later: list[FrameView]


class ViewArrays(NamedTuple):
    """The decoded or rendered data of S views."""

    arrays: dict[FrameModalitySpec, dict[str, Any]]  # (S, ...) arrays or tensors by sample key
    valid_depth: list[float]
    valid_image: list[float]
    observations: TrackObservations | None

    def invalidate_depth(self, is_kept: Bool) -> None:
        """Set depth, its mask and its confidence to 0 outside the (S, H, W) `is_kept`."""
        for array in self.arrays.get(DEPTHS, {}).values():
            array *= is_kept
        if CONFIDENCE in self.arrays:
            self.arrays[CONFIDENCE][CONFIDENCE_KEY] *= is_kept

    def get_surface(self, view_index: int, camera: PinholeCamera) -> SurfaceMap:
        depth, scene_flow = self.arrays[DEPTHS]["depth"], self.arrays[MOTION]["scene_flow"]
        return SurfaceMap(depth[view_index], scene_flow[view_index], camera)


def build_view_spans(
    spans: list[FrameSpan],
    get_cameras: CameraProvider,
    size: Size | None,
    crop: Crop,
    location: str | os.PathLike[str],  # for errors
) -> list[ViewSpan]:
    """Return the views of `spans`. Adjacent spans of a trajectory share one `get_cameras` call."""
    groups = []
    for trajectory, run in groupby(spans, lambda span: span.trajectory):
        group = list(run)
        frames = sorted({frame for span in group for frame in span.frames})
        groups.append((trajectory, group, frames, get_cameras(trajectory, frames)))
    stored_sizes = [cameras.size for *_, cameras in groups]
    size = validate_size(size) or get_common_size(stored_sizes, location)
    view_spans = []
    for trajectory, group, frames, cameras in groups:
        window, by_frame = crop.compute_window(cameras.size, size), {}
        intrinsics = window.transform_intrinsics(cameras.intrinsics)
        cropped = map(PinholeCamera, intrinsics, cameras.c2w)
        scalars = (
            each.tolist() for each in (cameras.time, cameras.valid_depth, cameras.valid_image)
        )
        for frame, camera, *row in zip(frames, cropped, *scalars, strict=True):
            by_frame[frame] = FrameView(trajectory, frame, cameras.size, window, camera, *row)
        for span in group:
            views, index = [by_frame[frame] for frame in span.frames], span.frames.index(span.frame)
            view_spans.append(ViewSpan(views[:index], views[index], views[index + 1 :]))
    return view_spans
