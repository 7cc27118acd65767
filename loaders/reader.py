"""The reader under every dataset, which loads any list of frames as stacked tensors."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import compress, product
from typing import Any

import numpy as np
import torch

from real4d_hf.core.arrays import Array, Size
from real4d_hf.core.errors import Real4DError
from real4d_hf.format.camera_files import CameraConvention
from real4d_hf.format.confidence import (
    validate_min_confidence,
)
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import (
    CONFIDENCE,
    DEPTHS,
    IMAGES,
    MOTION,
    get_frame_specs,
    get_modality_names,
    select_specs,
)
from real4d_hf.format.modality_spec import FrameModalitySpec, SampleField, TrajectoryModalitySpec
from real4d_hf.geometry.cameras import CameraTrack, mirror_intrinsics, mirror_poses
from real4d_hf.loaders.augmentation import CENTER_CROP, Crop
from real4d_hf.loaders.confidence_filter import apply_min_confidence
from real4d_hf.loaders.modalities import (
    BACKWARD_FLOW,
    add_dependencies,
    build_missing_modality_error,
    is_loaded_by_default,
    parse_derived_names,
    parse_modalities,
)
from real4d_hf.loaders.sample_motion import SampleMotion
from real4d_hf.loaders.tracks import TrackObservations, TrackSampler
from real4d_hf.loaders.views import (
    CameraProvider,
    FrameSpan,
    FrameView,
    ViewArrays,
    ViewSpan,
    build_view_spans,
)
from real4d_hf.storage import open_storage
from real4d_hf.storage.integrity import check_no_interrupted_replacement, find_scenes_with_splats

type Sample = dict[str, Any]
type PendingSample = Callable[[], Sample]
"""Completes a requested sample. A GPU renders all pending samples in one batch."""


class FrameReader:
    """Reads frames from a tree or a pack, and opens only the files of the selected `modalities`."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        modalities: Collection[str] | None = None,
        min_confidence: float | None = None,
        uint8: bool = False,
        camera_convention: CameraConvention | None = None,
    ) -> None:
        self.storage = open_storage(root, camera_convention)
        self.uint8 = uint8
        self.min_confidence = validate_min_confidence(min_confidence)
        self._uses_defaults = modalities is None
        # Readers are pickled, so they store modality names instead of specs.
        self._requested_names = get_modality_names(parse_modalities(modalities) or ())
        self._derived_names = parse_derived_names(modalities)
        self._pinned_fields: set[str] | None = None

    # Metadata

    def list_trajectories(
        self, subsets: Collection[str] | None = None, scenes: Collection[str] | None = None
    ) -> list[Trajectory]:
        """Return a sorted superset of the trajectories in `subsets` and `scenes`."""
        check_no_interrupted_replacement(self.storage)
        trajectories = self.storage.list_trajectories()
        if not trajectories and find_scenes_with_splats(self.storage):
            cause = "contains splats, but no finished trajectory"
            raise Real4DError(self.storage.root, cause, "Pass render=True.")
        return trajectories

    def filter_by_modalities(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        """Return the `trajectories` that every requested modality applies to."""
        for spec in select_specs(self._requested_names):
            if not any(map(spec.has_files_for, trajectories)):
                raise build_missing_modality_error(str(self.storage.root), spec, trajectories[0])
            trajectories = list(filter(spec.has_files_for, trajectories))
        return trajectories

    def has_unverified_depth(self, trajectory: Trajectory) -> bool:
        """Return whether samples of `trajectory` would have depth that was never verified."""
        scene = self.storage.get_scene_info(trajectory.scene_path)
        if not (scene and scene.is_unverified(trajectory.name) and DEPTHS.name in scene.modalities):
            return False
        requested = add_dependencies(get_frame_specs(select_specs(self._requested_names)))
        return self._uses_defaults or DEPTHS in requested

    def has_camera_file(self, trajectory: Trajectory) -> bool:
        return True

    def frame_count(self, trajectory: Trajectory) -> int:
        return self.storage.get_frame_count(trajectory)

    def get_cameras(self, trajectory: Trajectory, frames: Sequence[int]) -> CameraTrack:
        return self.storage.read_cameras(trajectory, frames)

    def get_available_specs(self, trajectory: Trajectory) -> Sequence[TrajectoryModalitySpec]:
        return self.storage.get_modality_specs(trajectory)

    def is_metric(self, trajectory: Trajectory) -> bool:
        return self.storage.is_metric(trajectory)

    def get_depth_range_mm(self, scene_path: str) -> tuple[int, int] | None:
        scene = self.storage.get_scene_info(scene_path)
        return scene.depth_range_mm if scene else None

    def check_unchanged(self, trajectories: Collection[Trajectory]) -> None:
        self.storage.check_unchanged(trajectories)

    def check_motion(self, trajectories: Iterable[Trajectory]) -> None:
        """Raise `Real4DError` unless all `trajectories` have motion."""
        self._check_modality(MOTION, trajectories)

    def check_confidence(self, trajectories: Iterable[Trajectory]) -> None:
        """Raise `Real4DError` unless all `trajectories` have confidence."""
        self._check_modality(CONFIDENCE, trajectories)

    def _check_modality(self, spec: FrameModalitySpec, trajectories: Iterable[Trajectory]) -> None:
        for trajectory in trajectories:
            if spec not in self.get_available_specs(trajectory):
                path = self.storage.get_absolute_path(trajectory.scene_path)
                raise build_missing_modality_error(path, spec)

    def get_frame_span(self, trajectory: Trajectory, frame: int, stride: int = 1) -> range:
        """Return the frames whose cameras `frame` needs for motion over `stride` frames."""
        has_flow = self._loads_motion and frame + stride <= self.frame_count(trajectory)
        has_backward_flow = BACKWARD_FLOW in self._derived_names and frame > stride
        return range(frame - stride * has_backward_flow, frame + 1 + stride * has_flow)

    @property
    def _loads_motion(self) -> bool:
        return MOTION.name in self._requested_names

    def pin_modalities(self, trajectories: Sequence[Trajectory]) -> None:
        """Resolve the modalities once for all `trajectories`, so that samples have equal keys."""
        self._pinned_fields = self.resolve_modalities(trajectories)
        self.check_unchanged(trajectories)

    def resolve_modalities(self, trajectories: Sequence[Trajectory]) -> set[str]:
        """Return the requested sample fields, or the default ones that any of `trajectories` has.

        A scene that lacks one raises an error, unless it is a default that can be marked invalid.
        """
        available = {t.scene_path: self.get_available_specs(t) for t in trajectories}
        requested, get_path = select_specs(self._requested_names), self.storage.get_absolute_path
        for modality, key in product(requested, trajectories):
            if not modality.has_files_for(key):
                raise build_missing_modality_error(get_path(key.scene_path), modality, key)
        if self._loads_motion:
            self.check_motion(trajectories)
        field_names, required = set(), add_dependencies(get_frame_specs(requested))
        is_filtered = bool(self.min_confidence) and (self._uses_defaults or DEPTHS in required)
        if is_filtered or CONFIDENCE in required:
            self.check_confidence(trajectories)
        for spec, field in _get_sample_fields().items():
            missing = [path for path, specs in available.items() if spec not in specs]
            is_default = is_loaded_by_default(spec) or (is_filtered and spec is CONFIDENCE)
            is_default = is_default and self._uses_defaults and len(missing) < len(available)
            if missing and (spec in required or (is_default and field.create_invalid is None)):
                raise build_missing_modality_error(get_path(missing[0]), spec)
            if is_default or spec.name in self._requested_names:
                field_names.add(field.name)
        return field_names

    # Loading

    def load(
        self,
        frames: Sequence[tuple[Trajectory | str, int]],
        size: Size | None = None,
        crop: Crop = CENTER_CROP,
        stride: int = 1,
    ) -> Sample:
        """Load S `frames`, each a trajectory ("subset/scene/name") and a one-based frame number.

        The result has image (S, 3, H, W); depth and mask (S, H, W); intrinsics (S, 3, 3); c2w
        (S, 4, 4); time, valid_depth, valid_image, frame, is_metric and is_held_out (S,); and lists
        for subset, scene, trajectory and text. Frames are resized to cover `size` and cropped, or
        keep their size if it is None. The valid fractions describe the uncropped frame, and are NaN
        if unrecorded. Confidence adds confidence and image_mask (S, H, W).

        Motion adds scene_flow (S, H, W, 3), flow (S, H, W, 2), and flow_valid and dynamic
        (S, H, W), from each frame to the frame `stride` later in its trajectory. The modality
        flow_occluded also adds that key and flow_occluded_valid (S, H, W). The modality
        backward_flow also adds that key (S, H, W, 2) and backward_flow_valid (S, H, W), to the
        frame `stride` earlier. Photos add photo (S, 3, H, W) and photo_mask (S, H, W), outside
        which depth is 0.
        """
        if stride < 1:
            raise ValueError(f"stride must be positive, not {stride}")
        pending = self.request_sample(self.get_cameras, frames, size, crop, stride)
        return self.move_to_device(pending())

    def move_to_device(self, sample: Sample) -> Sample:
        """Return `sample` with all its tensors on this reader's device."""
        return sample

    def request_sample(
        self,
        get_cameras: CameraProvider,
        frames: Sequence[tuple[Trajectory | str, int]],
        size: Size | None,
        crop: Crop,
        stride: int = 1,
        track_sampler: TrackSampler | None = None,
    ) -> PendingSample:
        """Validate the arguments of `load`, and return a callable that completes the sample.

        Only a renderer supports a `get_cameras` that differs from the stored cameras. With
        `track_sampler`, all `frames` must belong to one trajectory.
        """
        keys = [_as_trajectory(key) for key, _ in frames]
        self.check_unchanged(set(keys))
        pairs = zip(keys, (int(frame) for _, frame in frames), strict=True)
        frame_spans = [FrameSpan(t, f, self.get_frame_span(t, f, stride)) for t, f in pairs]
        spans = build_view_spans(frame_spans, get_cameras, size, crop, self.storage.root)
        if (names := self._pinned_fields) is None:
            names = self.resolve_modalities(keys)
        fields = {s: field for s, field in _get_sample_fields().items() if field.name in names}
        views, specs = [span.view for span in spans], add_dependencies(fields)
        pending = self._request_views(views, specs, track_sampler is not None)
        return lambda: self._build_sample(pending(), spans, fields, crop, track_sampler)

    def _request_views(
        self, views: list[FrameView], specs: list[FrameModalitySpec], with_tracks: bool
    ) -> Callable[[], ViewArrays]:
        return partial(self._load_views, views, specs, with_tracks)

    def _build_sample(
        self,
        loaded: ViewArrays,
        spans: list[ViewSpan],
        fields: dict[FrameModalitySpec, SampleField],
        crop: Crop,
        track_sampler: TrackSampler | None,
    ) -> Sample:
        views, size = [span.view for span in spans], spans[0].view.window.size
        keys = [view.trajectory for view in views]
        for spec in fields:
            if spec.mask_key:  # Invalidate depth at pixels that the camera did not record.
                loaded.invalidate_depth(loaded.arrays[spec][spec.mask_key])
        if MOTION in fields:
            motion = SampleMotion(spans, loaded, partial(self._load_views, with_tracks=False))
            loaded.arrays[MOTION] = motion.derive_arrays(self._derived_names)
        self.check_unchanged(set(keys))

        sample = {}
        for spec, field in fields.items():
            for name, array in loaded.arrays[spec].items():
                tensor = array if isinstance(array, torch.Tensor) else torch.from_numpy(array)
                sample[name] = field.flip(tensor) if crop.flip else tensor
        intrinsics, c2w = map(np.stack, zip(*(view.camera for view in views), strict=True))
        if crop.flip:
            intrinsics, c2w = mirror_intrinsics(intrinsics, size[1]), mirror_poses(c2w)
        if track_sampler and (observations := loaded.observations):
            tracks = track_sampler.sample_tracks(observations, intrinsics, c2w, size, crop.flip)
            sample |= {name: torch.from_numpy(array) for name, array in tracks.items()}
        return sample | {
            "intrinsics": torch.from_numpy(intrinsics.astype(np.float32)),
            "c2w": torch.from_numpy(c2w.astype(np.float32)),
            "time": torch.tensor([view.time for view in views], dtype=torch.float64),
            "valid_depth": torch.tensor(loaded.valid_depth, dtype=torch.float64),
            "valid_image": torch.tensor(loaded.valid_image, dtype=torch.float64),
            "is_metric": torch.tensor([self.is_metric(key) for key in keys]),
            "is_held_out": torch.tensor([self.storage.is_held_out(key) for key in keys]),
            "subset": [key.subset for key in keys],
            "scene": [key.scene for key in keys],
            "trajectory": [key.name for key in keys],
            "text": [self.storage.get_caption(key) for key in keys],
            "frame": torch.tensor([view.frame for view in views]),
        }

    def _load_views(
        self, views: list[FrameView], specs: list[FrameModalitySpec], with_tracks: bool
    ) -> ViewArrays:
        threshold = self.min_confidence if DEPTHS in specs else None
        specs = [s for s in specs if s.sample and not (threshold and s is CONFIDENCE)]
        arrays = {spec: self._load_modality(spec, views) for spec in specs}
        observations = None
        if with_tracks:
            stored = self.storage.read_tracks(views[0].trajectory)
            observations = TrackObservations.from_stored(stored, [v.frame - 1 for v in views])
        valid_depth, valid_image = [v.valid_depth for v in views], [v.valid_image for v in views]
        loaded = ViewArrays(arrays, valid_depth, valid_image, observations)
        return apply_min_confidence(self.storage, views, loaded, threshold) if threshold else loaded

    def _load_modality(self, spec: FrameModalitySpec, views: list[FrameView]) -> dict[str, Array]:
        """Return the (S, ...) arrays of `spec`, marked invalid in the `views` that lack it."""
        field, windows = spec.sample, [view.window for view in views]
        assert field is not None
        is_stored = [spec in self.get_available_specs(view.trajectory) for view in views]
        files = [
            self.storage.read_frame_file(view.trajectory, spec, view.frame - 1, view.stored_size)
            for view in compress(views, is_stored)
        ]
        if all(is_stored):
            return field.load(files, windows, self.uint8)
        if field.create_invalid is None:
            raise build_missing_modality_error(str(self.storage.root), spec)
        arrays = field.create_invalid(len(views), windows[0].size)
        if files:
            decoded = field.load(files, list(compress(windows, is_stored)), self.uint8)
            for key, array in decoded.items():
                arrays[key][is_stored] = array
        return arrays


def has_frames(root: str | os.PathLike[str]) -> bool:
    """Return whether any finished trajectory in `root` has stored images and depth."""
    storage = open_storage(root)
    modalities = map(storage.get_modality_specs, storage.list_trajectories())
    return any({IMAGES, DEPTHS} <= set(specs) for specs in modalities)


def _get_sample_fields() -> dict[FrameModalitySpec, SampleField]:
    return {spec: spec.sample for spec in get_frame_specs() if spec.sample}


def _as_trajectory(key: Trajectory | str) -> Trajectory:
    if isinstance(key, Trajectory):
        return key
    scene_path, _, name = key.rpartition("/")
    return Trajectory.from_scene_path(scene_path, name)
