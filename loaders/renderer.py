"""A frame reader that renders from splats, and the per-process LRU cache of its scenes."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from real4d_hf.core.arrays import Array, Size
from real4d_hf.core.cache import LruCache
from real4d_hf.core.errors import Real4DError
from real4d_hf.format.camera_files import FRACTION_KEYS, compute_valid_fraction, round_fraction
from real4d_hf.format.checksums import compute_digest
from real4d_hf.format.codecs import to_meters
from real4d_hf.format.confidence import CONFIDENCE_KEY, IMAGE_MASK_KEY, unpack_arrays
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import CONFIDENCE, DEPTHS, IMAGES, MOTION, SPLATS
from real4d_hf.format.modality_spec import FrameModalitySpec, TrajectoryModalitySpec
from real4d_hf.format.splat_file import SplatFile, SplatHeader, convert_depth_range_to_mm
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.geometry.motion import PinholeCamera
from real4d_hf.kernels.fused import is_triton_device
from real4d_hf.loaders.reader import FrameReader, Sample
from real4d_hf.loaders.scene import (
    check_scene_not_edited,
    concatenate_tensors,
    is_metric_scene,
    measure_valid_image,
    render_tensors,
)
from real4d_hf.loaders.tracks import TrackObservations
from real4d_hf.loaders.views import FrameView, ViewArrays
from real4d_hf.splats.devices import DeviceName, choose_device
from real4d_hf.splats.model import GaussianGroup, Viewpoints
from real4d_hf.splats.paths import PathSampler, build_pair_track
from real4d_hf.splats.scene import GroupProvider, SplatScene
from real4d_hf.storage import Storage
from real4d_hf.storage.integrity import (
    check_no_interrupted_replacement,
    check_splats_have_confidence,
    check_splats_have_motion,
    find_scenes_with_splats,
    read_verified_scene_file,
)
from real4d_hf.storage.selection import select_trajectories

DEFAULT_CACHE_BYTES = 1 << 30
"""This fits the ten published scenes. In a shuffled epoch, the miss rate equals the fraction of
scenes that do not fit."""
_MAX_KEYFRAME_BYTES = 256 << 20
"""Unused capacity up to this limit caches decoded keyframes, whose decoding otherwise takes a
fifth of a shuffled sample's time."""
_SAMPLE_KEYS = {
    IMAGES: ["image"],
    DEPTHS: ["depth", "mask"],
    CONFIDENCE: [CONFIDENCE_KEY, IMAGE_MASK_KEY],
}


class CachedScene:
    """A decoded splat scene and its approximate maximum memory use."""

    def __init__(self, data: bytes, path: str, device: torch.device, groups: GroupProvider) -> None:
        self.splats = SplatScene(SplatFile(data, path), device, groups)
        self.byte_count = len(data) + self.splats.max_bytes

    @cached_property
    def path_sampler(self) -> PathSampler:
        return PathSampler(self.splats)


class _SceneCache:
    """Caches scenes by (path, digest, device), and keyframes by (digest, device, group index)."""

    def __init__(self) -> None:
        self.scenes = LruCache[tuple[str, str, torch.device], CachedScene](
            lambda _, scene: scene.byte_count
        )
        self.keyframes = LruCache[tuple[str, torch.device, int], GaussianGroup](
            lambda _, group: sum(tensor.nbytes for tensor in group.values())
        )
        self._keyframe_budget = 0

    def open_scene(
        self, storage: Storage, scene_path: str, digest: str, device: torch.device, max_bytes: int
    ) -> CachedScene:
        """Return the version of the scene with `digest`, and shrink the cache to `max_bytes`."""
        path = storage.get_absolute_path(SPLATS.get_path(scene_path))

        def read_scene() -> CachedScene:
            data = storage.read_scene_file(scene_path)
            if compute_digest(data) != digest:
                cause = "was replaced after the dataset was opened"
                raise Real4DError(path, cause, "Open the dataset again.")
            return CachedScene(data, path, device, partial(self._get_keyframe, digest, device))

        scene = self.scenes.get_or_create((path, digest, device), read_scene, max_bytes)
        self._keyframe_budget = min(max_bytes - self.scenes.total_bytes, _MAX_KEYFRAME_BYTES)
        self.keyframes.evict_to_fit(self._keyframe_budget)
        return scene

    def _get_keyframe(
        self, digest: str, device: torch.device, index: int, factory: Callable[[], GaussianGroup]
    ) -> GaussianGroup:
        return self.keyframes.get_or_create((digest, device, index), factory, self._keyframe_budget)


_scene_cache = _SceneCache()  # All datasets of a process share this cache.


class _SceneSnapshot(NamedTuple):
    """A scene's metadata at the time when the renderer first accessed it."""

    digest: str  # of the splat file
    header: SplatHeader
    finished_trajectories: list[Trajectory]
    is_metric: bool


class _PendingBatch:
    """Frames of one scene and size, which are rendered together on first access."""

    def __init__(
        self, scene: SplatScene, size: Size, uint8: bool, min_confidence: float | None
    ) -> None:
        self._scene, self._size, self._uint8 = scene, size, uint8
        self._min_confidence = min_confidence
        self._cameras: list[PinholeCamera] = []
        self._indices: list[int] = []

    def add_frame(self, camera: PinholeCamera, index: int) -> int:
        """Queue the zero-based frame `index` from `camera`, and return its index in the batch."""
        self._cameras.append(camera)
        self._indices.append(index)
        return len(self._indices) - 1

    @cached_property
    def rendered(self) -> tuple[dict[str, Tensor], list[list[float]]]:
        """The result of `render_tensors`, with each frame's valid fractions apart, on the host."""
        intrinsics, c2w = map(np.stack, zip(*self._cameras, strict=True))
        viewpoints = Viewpoints(intrinsics, c2w, self._indices)
        tensors = render_tensors(
            self._scene, viewpoints, self._size, self._uint8, self._min_confidence
        )
        fractions = torch.stack([tensors.pop(key) for key in FRACTION_KEYS], 1).tolist()
        return tensors, [list(map(round_fraction, row)) for row in fractions]


def _gather_frames(
    frames: Sequence[tuple[_PendingBatch, int]], specs: list[FrameModalitySpec]
) -> ViewArrays:
    """Return the stacked tensors of `specs` for `frames`, each a batch and an index in it.

    Adjacent frames of one batch must have consecutive indices.
    """
    runs = [(batch, [i for _, i in run]) for batch, run in groupby(frames, lambda pair: pair[0])]
    slices = [(batch.rendered[0], slice(run[0], run[-1] + 1)) for batch, run in runs]
    arrays = {
        spec: {
            key: concatenate_tensors([source[key][rows] for source, rows in slices])
            for key in _SAMPLE_KEYS[spec]
        }
        for spec in specs
    }
    valid_depth, valid_image = zip(*(batch.rendered[1][i] for batch, i in frames), strict=True)
    return ViewArrays(arrays, list(valid_depth), list(valid_image), None)


class FrameRenderer(FrameReader):
    """Renders frames directly at a sample's size and crop. Valid fractions describe that render.

    A scene provides its finished trajectories, or its supported camera pairs if it has none.
    A scene with accepted edits is rejected unless `ignore_edits`. `options` go to `FrameReader`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        cache_bytes: int | None = None,
        device: DeviceName = "cpu",
        ignore_edits: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(root, **options)
        self._cache_bytes = DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes
        if self._cache_bytes < 0:
            raise ValueError(f"cache_bytes must be at least 0, not {cache_bytes}")
        self._snapshots: dict[str, _SceneSnapshot] = {}
        self._device = choose_device(device)
        self._ignore_edits = ignore_edits
        self._pending_batches: dict[tuple[str, Size], _PendingBatch] = {}

    def list_trajectories(
        self, subsets: Collection[str] | None = None, scenes: Collection[str] | None = None
    ) -> list[Trajectory]:
        """Return the trajectories in `subsets` and `scenes`. Other scenes need no splats."""
        storage = self.storage
        check_no_interrupted_replacement(storage)
        paths = find_scenes_with_splats(storage)
        paths = paths | {trajectory.scene_path for trajectory in storage.list_trajectories()}
        if not paths:
            remedy = f"Pass the directory that contains {SPLATS.get_path('<subset>/<scene>')}."
            raise Real4DError(storage.root, "contains no splats to render", remedy)
        placeholders = [Trajectory.from_scene_path(path, "path_any") for path in sorted(paths)]
        selected = select_trajectories(placeholders, storage.root, subsets=subsets, scenes=scenes)
        return sorted(t for key in selected for t in self._list_scene_trajectories(key.scene_path))

    def _list_scene_trajectories(self, scene_path: str) -> list[Trajectory]:
        snapshot = self._get_snapshot(scene_path)
        return snapshot.finished_trajectories or [
            Trajectory.from_scene_path(scene_path, name)
            for name in snapshot.header.list_supported_pairs()
        ]

    def _get_snapshot(self, scene_path: str) -> _SceneSnapshot:
        if scene_path not in self._snapshots:
            storage = self.storage
            data = read_verified_scene_file(storage, scene_path)
            path = storage.get_absolute_path(SPLATS.get_path(scene_path))
            header = SplatFile(data, path).header
            finished = storage.list_finished_trajectories(scene_path)

            is_metric = is_metric_scene(storage, scene_path, header)
            info = storage.get_scene_info(scene_path)
            digest = (info and info.splats_sha256) or compute_digest(data)
            self._snapshots[scene_path] = _SceneSnapshot(digest, header, finished, is_metric)
        return self._snapshots[scene_path]

    def has_unverified_depth(self, trajectory: Trajectory) -> bool:
        return False  # Splats verify the depth that they render.

    def has_camera_file(self, trajectory: Trajectory) -> bool:
        return bool(self._get_snapshot(trajectory.scene_path).finished_trajectories)

    def frame_count(self, trajectory: Trajectory) -> int:
        return self._get_snapshot(trajectory.scene_path).header.frames

    def get_cameras(self, trajectory: Trajectory, frames: Sequence[int]) -> CameraTrack:
        if self.has_camera_file(trajectory):
            return super().get_cameras(trajectory, frames)
        header = self._get_snapshot(trajectory.scene_path).header
        indices = np.array([trajectory.get_frame_index(f, header.frames) for f in frames], int)
        track = build_pair_track(trajectory.name, header)
        names = tuple(track.image_names[index] for index in indices)
        return CameraTrack(
            track.intrinsics[indices], track.c2w[indices], track.time[indices], names, track.size
        )

    def get_available_specs(self, trajectory: Trajectory) -> Sequence[TrajectoryModalitySpec]:
        if self._get_snapshot(trajectory.scene_path).header.has_confidence:
            return IMAGES, DEPTHS, CONFIDENCE, MOTION
        return IMAGES, DEPTHS, MOTION

    def check_confidence(self, trajectories: Iterable[Trajectory]) -> None:
        for path in sorted({trajectory.scene_path for trajectory in trajectories}):
            check_splats_have_confidence(self.storage, path, self._get_snapshot(path).header)

    def check_motion(self, trajectories: Iterable[Trajectory]) -> None:
        for path in sorted({trajectory.scene_path for trajectory in trajectories}):
            check_splats_have_motion(self.storage, path, self._get_snapshot(path).header)

    def is_metric(self, trajectory: Trajectory) -> bool:
        return self._get_snapshot(trajectory.scene_path).is_metric

    def get_depth_range_mm(self, scene_path: str) -> tuple[int, int]:
        header = self._get_snapshot(scene_path).header
        recorded = super().get_depth_range_mm(scene_path)
        return recorded or convert_depth_range_to_mm(header.depth_range, header.metres_per_unit)

    def check_unchanged(self, trajectories: Collection[Trajectory]) -> None:
        """Check the camera files of `trajectories`, and that their scenes have no accepted edits.

        Splats are checked whenever they are opened.
        """
        super().check_unchanged(list(filter(self.has_camera_file, trajectories)))
        if not self._ignore_edits:
            for scene_path in sorted({trajectory.scene_path for trajectory in trajectories}):
                check_scene_not_edited(self.storage, scene_path)

    def open_scene(self, scene_path: str) -> CachedScene:
        if self._device.type == "cuda" and get_worker_info():
            raise ValueError('device="cuda" renders in the training process: pass num_workers=0')
        digest, max_bytes = self._get_snapshot(scene_path).digest, self._cache_bytes
        return _scene_cache.open_scene(self.storage, scene_path, digest, self._device, max_bytes)

    def move_to_device(self, sample: Sample) -> Sample:
        if self._device.type == "cpu":
            return sample
        moved = dict(sample)
        for key, value in sample.items():
            if isinstance(value, dict):
                moved[key] = self.move_to_device(value)
            elif isinstance(value, Tensor):
                moved[key] = value.to(self._device, non_blocking=True)
        return moved

    def _request_views(
        self, views: list[FrameView], specs: list[FrameModalitySpec], with_tracks: bool
    ) -> Callable[[], ViewArrays]:
        """Queue `views` for batched GPU rendering, unless motion needs their depth on the host."""
        if not is_triton_device(self._device) or with_tracks or MOTION in specs:
            return super()._request_views(views, specs, with_tracks)
        frames = []
        for view in views:
            key = view.trajectory.scene_path, view.window.size
            if key not in self._pending_batches:
                scene = self.open_scene(view.trajectory.scene_path).splats
                self._pending_batches[key] = _PendingBatch(
                    scene, view.window.size, self.uint8, self.min_confidence
                )
            batch = self._pending_batches[key]
            frames.append((batch, batch.add_frame(view.camera, view.frame - 1)))

        def collect_views() -> ViewArrays:
            self._pending_batches = {}
            return _gather_frames(frames, specs)

        return collect_views

    def _load_views(
        self, views: list[FrameView], specs: list[FrameModalitySpec], with_tracks: bool
    ) -> ViewArrays:
        with_motion = with_tracks or MOTION in specs
        frames = [
            self.open_scene(view.trajectory.scene_path).splats.render_frame(
                *view.camera, view.window.size, view.frame - 1, with_motion, self.min_confidence
            )
            for view in views
        ]
        arrays: dict[FrameModalitySpec, dict[str, Array]] = {}
        if IMAGES in specs:
            images = np.array([frame.image.transpose(2, 0, 1) for frame in frames], order="C")
            arrays[IMAGES] = {"image": images if self.uint8 else images / np.float32(255)}
        if DEPTHS in specs:
            depths_mm = np.stack([frame.depth_mm for frame in frames])
            arrays[DEPTHS] = {"depth": to_meters(depths_mm), "mask": depths_mm > 0}
        if CONFIDENCE in specs:
            arrays[CONFIDENCE] = unpack_arrays(np.array([f.packed_confidence for f in frames]))
        if MOTION in specs:
            arrays[MOTION] = {"scene_flow": np.array([frame.scene_flow for frame in frames])}
        observations = None
        if with_tracks:
            tracks = self.open_scene(views[0].trajectory.scene_path).splats.get_tracks()
            visible = np.array([frame.visible for frame in frames])
            observations = TrackObservations(tracks, [view.frame - 1 for view in views], visible)
        valid_depth = [compute_valid_fraction(frame.depth_mm) for frame in frames]
        return ViewArrays(arrays, valid_depth, list(map(measure_valid_image, frames)), observations)
