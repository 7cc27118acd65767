"""PyTorch datasets of single frames, clips and synchronized clip pairs, and their base class."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Unpack

import numpy as np
import torch
from numpy.random import Generator

from real4d_hf.core.arrays import I64, Bool, Size
from real4d_hf.core.errors import Real4DError
from real4d_hf.format.camera_files import FRACTION_KEYS
from real4d_hf.format.layout import (
    Trajectory,
    format_trajectory_name,
    get_frame_numbers,
)
from real4d_hf.loaders.augmentation import CENTER_CROP, validate_size
from real4d_hf.loaders.collate import prepare_batch
from real4d_hf.loaders.filters import compute_frame_masks, exclude_unverified, select_split
from real4d_hf.loaders.mixture import EpochDataset, ResampledDataset, SampleRequest
from real4d_hf.loaders.options import (
    DatasetOptions,
    open_reader,
    validate_fraction,
    validate_frames,
)
from real4d_hf.loaders.reader import PendingSample, Sample
from real4d_hf.loaders.tracks import TrackSampler
from real4d_hf.loaders.views import CameraProvider
from real4d_hf.storage.selection import select_trajectories


class BaseDataset(EpochDataset, ABC):
    """Filters trajectories and indexes their items in order. A subclass defines the items."""

    step = 1  # the number of selected frames between the starts of consecutive items

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: Size | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        if unknown := options.keys() - DatasetOptions.__optional_keys__:
            raise TypeError(f"unknown options {sorted(unknown)}; see DatasetOptions")
        reader = self.reader = open_reader(root, options)
        self.size = validate_size(size)
        self.augment = options.get("augment")
        self.new_views = options.get("new_views")
        self.seed = options.get("seed", 0)
        self.min_valid = validate_fraction("min_valid", options.get("min_valid"))
        self._frame_filter = validate_frames(options.get("frames"))
        super().__init__()

        subsets, scenes = options.get("subsets"), options.get("scenes")
        names, cameras = options.get("trajectories"), options.get("cameras")
        available = reader.list_trajectories(subsets, scenes)
        selected = select_trajectories(
            available, root, subsets=subsets, scenes=scenes, names=names, cameras=cameras
        )
        selected = select_split(reader.storage, selected, options.get("split"))
        available = select_split(reader.storage, available, options.get("split"))
        selected = reader.filter_by_modalities(selected)
        if not options.get("include_unverified"):
            selected = exclude_unverified(reader, selected)
            available = exclude_unverified(reader, available)
        self.trajectories = self._filter_trajectories(selected, available)
        self._frame_counts = np.array(list(map(reader.frame_count, self.trajectories)), np.int64)
        item_counts = (self._count_items(frames) for _, frames in self._iterate_frame_ranges())
        self._item_offsets = np.cumsum([0, *item_counts])
        if not self._item_offsets[-1]:
            remedy = "Relax the filters, or use shorter clips."
            raise Real4DError(root, "has no samples that match the options", remedy)
        reader.pin_modalities(self.trajectories)
        self._prepare_trajectories()
        self._frame_masks: dict[Trajectory, Bool] = {}  # of the frames that pass `min_valid`
        self._valid_items: I64 | None = None  # the indices of the items that pass `min_valid`
        if self.min_valid:
            self._apply_min_valid()

    def _apply_min_valid(self) -> None:
        trajectories = self._get_loaded_trajectories()
        self._frame_masks = compute_frame_masks(self.reader, trajectories, self.min_valid)
        self._valid_items = np.flatnonzero(np.concatenate(list(self._iterate_item_masks())))
        if not len(self._valid_items):
            cause = f"has no sample whose frames all pass min_valid={self.min_valid:g}"
            remedy = "Lower min_valid, or use fewer frames per sample."
            raise Real4DError(self.reader.storage.root, cause, remedy)

    # Hooks for subclasses

    def _filter_trajectories(
        self, selected: list[Trajectory], available: list[Trajectory]
    ) -> list[Trajectory]:
        """Return the `selected` trajectories that have items. Only `available` may be loaded."""
        return selected

    def _count_items(self, frames: range) -> int:
        return len(frames)

    def _prepare_trajectories(self) -> None:
        """Validate or index `self.trajectories`, before `min_valid` is applied."""

    def _get_loaded_trajectories(self) -> Collection[Trajectory]:
        """Return every trajectory that a sample can load frames from."""
        return self.trajectories

    def _iterate_item_masks(self) -> Iterator[Bool]:
        """Yield, for each trajectory, the mask of its items that pass `min_valid`."""
        for trajectory, frames in self._iterate_frame_ranges():
            yield self._get_frame_mask(trajectory, frames)

    def _get_frame_mask(self, trajectory: Trajectory, frames: range) -> Bool:
        """Return the (F,) mask of the one-based `frames` that pass `min_valid`."""
        if not self.min_valid:
            return np.ones(len(frames), bool)
        return self._frame_masks[trajectory][frames.start - 1 :: frames.step][: len(frames)]

    @abstractmethod
    def _request_item(
        self, trajectory: Trajectory, frames: range, request: SampleRequest, rng: Generator
    ) -> PendingSample:
        """Request the item of `trajectory` that starts at the first of the selected `frames`."""

    def check_view_count(self, count: int) -> None:
        """Raise an error unless every sample can have `count` views."""
        if count != 1:
            raise ValueError("views requires a clip dataset or a MultiViewDataset")

    # Indexing

    def with_equal_scenes(self) -> ResampledDataset:
        """Return a resampling of equal length in which all scenes have equal weight."""
        paths = [trajectory.scene_path for trajectory in self.trajectories]
        scene_ends = [i + 1 for i, (a, b) in enumerate(pairwise([*paths, ""])) if a != b]
        ends = self._item_offsets[scene_ends]
        ends = ends if self._valid_items is None else self._valid_items.searchsorted(ends)
        return ResampledDataset(self, len(self), ends=ends.tolist())

    def get_stored_sizes(self) -> set[Size]:
        scenes = {trajectory.scene_path: trajectory for trajectory in self.trajectories}
        return {self.reader.get_cameras(t, [1]).size for t in scenes.values()}

    def __len__(self) -> int:
        return int(self._item_offsets[-1]) if self._valid_items is None else len(self._valid_items)

    def __getitem__(self, index: int) -> Sample:
        return self.reader.move_to_device(self._request_sample(index)())

    def __getitems__(self, indices: list[int]) -> list[Sample]:
        if type(self).__getitem__ is BaseDataset.__getitem__:
            pending_samples = list(map(self._request_sample, indices))
            samples = [self.reader.move_to_device(pending()) for pending in pending_samples]
        else:  # An overriding `__getitem__` must process every sample.
            samples = [self[index] for index in indices]
        return prepare_batch(samples, self.reader.storage.root)

    def _request_sample(self, index: int) -> PendingSample:
        request = self._resolve_request(index)
        item = int(request) if self._valid_items is None else int(self._valid_items[request])
        trajectory_index = int(self._item_offsets.searchsorted(item, "right")) - 1
        offset = (item - int(self._item_offsets[trajectory_index])) * self.step
        frames = self._get_frames(trajectory_index)[offset:]
        seeds = [self.seed, self._get_epoch_seed(request), item, *request.repeat_indices]
        rng = np.random.default_rng(seeds)
        return self._request_item(self.trajectories[trajectory_index], frames, request, rng)

    def _get_epoch_seed(self, request: SampleRequest) -> int:
        """Return the epoch, or a draw from PyTorch's generator if it is unset and randomness is on.

        A DataLoader seeds that generator in each worker, and `torch.manual_seed` reproduces it.
        """
        if request.epoch is not None:
            return request.epoch
        return int(torch.randint(1 << 62, ())) if self.augment or self.new_views else 0

    def _get_frames(self, trajectory_index: int) -> range:
        """Return the one-based frame numbers of a trajectory that pass the `frames` option."""
        frames = get_frame_numbers(int(self._frame_counts[trajectory_index]))
        if (selection := self._frame_filter) is None:
            return frames
        return range(selection.start, min(selection.stop, frames.stop), selection.step)

    def _iterate_frame_ranges(self) -> Iterator[tuple[Trajectory, range]]:
        return ((t, self._get_frames(index)) for index, t in enumerate(self.trajectories))

    def _create_camera_provider(self, rng: Generator) -> CameraProvider:
        if self.new_views:
            return self.new_views.create_camera_provider(self.reader, rng)
        return self.reader.get_cameras

    def _request_frames(
        self,
        frames: Sequence[tuple[Trajectory, int]],
        request: SampleRequest,
        rng: Generator,
        get_cameras: CameraProvider | None = None,
        stride: int = 1,
        track_sampler: TrackSampler | None = None,
    ) -> PendingSample:
        """Request `frames` of one scene, with one augmentation drawn from `rng`."""
        crop = self.augment.sample_crop(rng) if self.augment else CENTER_CROP
        get_cameras = get_cameras or self._create_camera_provider(rng)
        size = request.size or self.size
        pending = self.reader.request_sample(get_cameras, frames, size, crop, stride, track_sampler)
        return lambda: _collapse_scene_fields(pending())


class Real4DDataset(BaseDataset):
    """Single frames, ordered by subset, scene, trajectory and frame.

    A sample has image (3, H, W) in [0, 1], depth (H, W) in the unit of c2w, mask (H, W),
    intrinsics (3, 3), c2w (4, 4), time, valid_depth, valid_image, is_metric, is_held_out, subset,
    scene, trajectory, frame, and the scene's caption as text.
    """

    def _request_item(
        self, trajectory: Trajectory, frames: range, request: SampleRequest, rng: Generator
    ) -> PendingSample:
        pending = self._request_frames([(trajectory, frames[0])], request, rng)
        identifiers = {"trajectory": trajectory.name, "frame": frames[0]}
        return lambda: _remove_view_axis(pending()) | identifiers


class ClipDataset(BaseDataset):
    """Clips of `length` frames, `stride` apart, that start every `step` frames of a trajectory.

    Tensors have a leading frame axis, and a sampler's view count truncates the clip. Motion spans
    one `stride`, also from the last frame. `tracks` is the number of visible tracks to sample.
    Moving tracks that span the clip are drawn first, up to `moving_track_fraction` of them.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: Size | None = None,
        *,
        length: int,
        stride: int = 1,
        step: int = 1,
        tracks: int = 0,
        moving_track_fraction: float = 0.5,
        **options: Unpack[DatasetOptions],
    ) -> None:
        if min(length, stride, step) < 1:
            raise ValueError(
                f"length, stride and step must be positive, not {length}, {stride} and {step}"
            )
        if tracks < 0:
            raise ValueError(f"tracks must be at least 0, not {tracks}")
        self.length, self.stride, self.step, self.tracks = length, stride, step, tracks
        self.moving_track_fraction = validate_fraction(
            "moving_track_fraction", moving_track_fraction
        )
        super().__init__(root, size, **options)

    def _prepare_trajectories(self) -> None:
        if self.tracks:
            self.reader.check_motion(self.trajectories)

    def _count_items(self, frames: range) -> int:
        return len(range(0, len(frames) - (self.length - 1) * self.stride, self.step))

    def _iterate_item_masks(self) -> Iterator[Bool]:
        for trajectory, frames in self._iterate_frame_ranges():
            starts = np.arange(self._count_items(frames)) * self.step
            clip_indices = starts[:, None] + np.arange(self.length) * self.stride
            yield np.asarray(self._get_frame_mask(trajectory, frames)[clip_indices].all(1))

    def check_view_count(self, count: int) -> None:
        if count > self.length:
            raise ValueError(f"the sampler requests {count} frames, but length is {self.length}")

    def _request_item(
        self, trajectory: Trajectory, frames: range, request: SampleRequest, rng: Generator
    ) -> PendingSample:
        return self._request_clip(trajectory, frames, request, rng)

    def _request_clip(
        self,
        trajectory: Trajectory,
        frames: range,
        request: SampleRequest,
        rng: Generator,
        get_cameras: CameraProvider | None = None,
    ) -> PendingSample:
        clip = frames[:: self.stride][: request.views or self.length]
        keys = [(trajectory, frame) for frame in clip]
        sampler = (
            TrackSampler(self.tracks, self.moving_track_fraction, rng) if self.tracks else None
        )
        pending = self._request_frames(keys, request, rng, get_cameras, clip.step, sampler)
        return lambda: pending() | {"trajectory": trajectory.name}


class ClipPairDataset(ClipDataset):
    """Synchronized pairs of a "source" clip from `camA_A` and a "target" clip from `camA_B`."""

    clips = 2
    """Both clips count toward a sampler's `images_per_batch`."""

    def _filter_trajectories(
        self, selected: list[Trajectory], available: list[Trajectory]
    ) -> list[Trajectory]:
        sources = set(available)
        targets = [t for t in selected if t != _get_source(t) and _get_source(t) in sources]
        self.reader.check_unchanged(set(map(_get_source, targets)))
        return targets

    def _get_loaded_trajectories(self) -> Collection[Trajectory]:
        return {*self.trajectories, *map(_get_source, self.trajectories)}

    def _get_frame_mask(self, trajectory: Trajectory, frames: range) -> Bool:
        source_mask = super()._get_frame_mask(_get_source(trajectory), frames)
        return super()._get_frame_mask(trajectory, frames) & source_mask

    def _request_item(
        self, trajectory: Trajectory, frames: range, request: SampleRequest, rng: Generator
    ) -> PendingSample:
        seed = rng.integers(1 << 62)  # A shared seed gives both clips the same crop and flip.
        pair = {}
        for role, key, provider in (
            ("source", _get_source(trajectory), self.reader.get_cameras),
            ("target", trajectory, self._create_camera_provider(rng)),
        ):
            clip_rng = np.random.default_rng(seed)
            pair[role] = self._request_clip(key, frames, request, clip_rng, provider)
        return lambda: {role: pending() for role, pending in pair.items()}


def _get_source(target: Trajectory) -> Trajectory:
    """Return `camA_A` for `camA_B`. A `path_*` trajectory has no source and maps to itself."""
    if target.endpoints is None:
        return target
    start = target.endpoints[0]
    return target._replace(name=format_trajectory_name(start, start))


def _collapse_scene_fields(sample: Sample) -> Sample:
    """Replace the per-view lists of scene-level values with scalars, for default collation."""
    scene_fields = {key: sample[key][0] for key in ("subset", "scene", "text")}
    return sample | scene_fields | {"is_metric": bool(sample["is_metric"][0])}


def _remove_view_axis(sample: Sample) -> Sample:
    tensors = {key: value[0] for key, value in sample.items() if isinstance(value, torch.Tensor)}
    scalars = {key: sample[key].item() for key in ("time", *FRACTION_KEYS, "is_held_out")}
    return sample | tensors | scalars
