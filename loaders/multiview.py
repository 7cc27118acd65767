"""A PyTorch dataset of multiple views of one time step."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import compress, product
from typing import Unpack

import numpy as np
from numpy.random import Generator

from real4d_hf.core.arrays import F64, I64, U16, Bool, Size
from real4d_hf.core.errors import Real4DError
from real4d_hf.format.codecs import MILLIMETERS_PER_METER
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import DEPTHS
from real4d_hf.geometry.cameras import (
    CameraTrack,
    get_pixel_centers,
    is_in_view,
    project_points,
    unproject_pixels,
)
from real4d_hf.loaders.datasets import BaseDataset
from real4d_hf.loaders.mixture import SampleRequest
from real4d_hf.loaders.options import DatasetOptions
from real4d_hf.loaders.reader import PendingSample
from real4d_hf.storage.selection import group_by_scene

type _CameraLookup = Callable[[Trajectory], CameraTrack]
"""Returns the cameras of a trajectory at a fixed range of frames."""

_OVERLAP_GRID = (6, 8)
"""Overlap is measured on this pixel grid of the anchor view, unprojected to three depths."""
_MAX_DEPTH_PROBES = 4
"""Without a recorded depth range, this many frames of this many trajectories estimate it."""
_NOVEL_CANDIDATES_PER_VIEW = 4
"""Sampling a novel camera is slow, so further candidates keep their original cameras."""


class MultiViewDataset(BaseDataset):
    """`views` images of one time step: the indexed frame (the anchor), and randomly chosen others.

    All pairs are at least `min_baseline` apart in the unit of c2w, which excludes duplicates such
    as all `cam{a}_*` at frame 1. Each view covers at least `min_overlap` of the anchor's frustum
    at typical scene depths. Tensors have a leading view axis, and `trajectory` is a list.

    With `min_valid`, only passing views are used, and anchors with too few of them are excluded.
    With `new_views`, baseline and overlap are measured on the new cameras.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: Size | None = None,
        *,
        views: int = 2,
        min_baseline: float = 0.05,
        min_overlap: float = 0.2,
        **options: Unpack[DatasetOptions],
    ) -> None:
        if views < 1 or min_baseline < 0 or not 0 <= min_overlap <= 1:
            raise ValueError(
                "views must be positive, min_baseline at least 0 and min_overlap in [0, 1], "
                f"not {views}, {min_baseline} and {min_overlap}"
            )
        self.views, self.min_baseline, self.min_overlap = views, min_baseline, min_overlap
        super().__init__(root, size, **options)
        self._verified_view_count = views if self.min_valid else 1
        self.check_view_count(views)

    def _filter_trajectories(
        self, selected: list[Trajectory], available: list[Trajectory]
    ) -> list[Trajectory]:
        """Omit each scene that is represented only by fewer than `views` held-out cameras."""
        groups, is_held_out = group_by_scene(selected).values(), self.reader.storage.is_held_out
        usable = (g for g in groups if len(g) >= self.views or not all(map(is_held_out, g)))
        return [trajectory for group in usable for trajectory in group]

    def _prepare_trajectories(self) -> None:
        self._scenes = group_by_scene(self.trajectories)
        self._overlap_depths = {
            path: self._estimate_overlap_depths(group) for path, group in self._scenes.items()
        }
        # Static cameras have a baseline at every time step, so they end a search soonest.
        self._fallback_orders = {
            path: sorted(group, key=lambda t: t.is_moving) for path, group in self._scenes.items()
        }

    def _iterate_item_masks(self) -> Iterator[Bool]:
        for anchor, frames, view_counts in self._count_views(self.views):
            yield self._get_frame_mask(anchor, frames) & (view_counts == self.views)

    def check_view_count(self, count: int) -> None:
        """Raise an error unless the fallback candidate order gives every sample `count` views."""
        if count <= self._verified_view_count:
            return
        for anchor, frames, view_counts in self._count_views(count):
            has_too_few = view_counts < count
            if self.min_valid:  # Frames that `min_valid` excludes are not samples.
                has_too_few &= self._get_frame_mask(anchor, frames) & (view_counts >= self.views)
            if has_too_few.any():
                index = has_too_few.argmax()
                raise self._build_view_count_error(anchor, frames[index], view_counts[index], count)
        self._verified_view_count = count

    def _count_views(self, max_count: int) -> Iterator[tuple[Trajectory, range, I64]]:
        """Yield each anchor with frames, those F frames and their (F,) fallback view counts."""
        indices = {trajectory: index for index, trajectory in enumerate(self.trajectories)}
        for group in self._scenes.values():
            frames = self._get_frames(indices[group[0]])
            get_cameras = cache(partial(self.reader.get_cameras, frames=frames))
            for anchor in group if frames else []:
                candidates = self._list_fallback_candidates(anchor)
                is_selected = self._select_views(anchor, candidates, frames, get_cameras, max_count)
                yield anchor, frames, is_selected.sum(0) + 1

    def _estimate_overlap_depths(self, trajectories: list[Trajectory]) -> F64:
        """Return three log-spaced depths inside the depth range of the scene of `trajectories`."""
        scene_path = trajectories[0].scene_path
        if depth_range_mm := self.reader.get_depth_range_mm(scene_path):
            near, far = depth_range_mm
        elif not self.min_overlap:
            near = far = MILLIMETERS_PER_METER
        elif "depth" in self.reader.resolve_modalities(trajectories):
            near, far = np.percentile(self._read_depth_samples(trajectories), [1, 99])
        else:
            cause = "has no depth range in a manifest, which measuring overlap requires"
            remedy = "Select the depth modality, or pass min_overlap=0."
            raise Real4DError(scene_path, cause, remedy)
        return np.geomspace(max(near, 1), max(far, 1), 5)[1:-1] / MILLIMETERS_PER_METER

    def _read_depth_samples(self, trajectories: list[Trajectory]) -> U16:
        """Return (N,) valid depths in millimeters, reading until N is half a frame's size."""
        storage, first, samples = self.reader.storage, trajectories[0], np.empty(0, np.uint16)
        size, indices = storage.read_cameras(first, [1]).size, range(storage.get_frame_count(first))
        for index, trajectory in product(_select_probes(indices), _select_probes(trajectories)):
            depth_mm = DEPTHS.decode_file(storage.read_frame_file(trajectory, DEPTHS, index, size))
            samples = np.append(samples, depth_mm[depth_mm > 0])
            if len(samples) >= depth_mm.size / 2:
                break
        if not len(samples):
            cause = "has no valid depth, which measuring overlap requires"
            raise Real4DError(first.scene_path, cause, "Exclude the scene, or pass min_overlap=0.")
        return samples

    def _request_item(
        self, trajectory: Trajectory, frames: range, request: SampleRequest, rng: Generator
    ) -> PendingSample:
        anchor, frame, count = trajectory, frames[0], request.views or self.views
        span = self.reader.get_frame_span(anchor, frame)
        column = span.index(frame)  # The other frames of the span do not select views.
        others = [t for t in self._scenes[anchor.scene_path] if t != anchor]
        shuffled = [others[index] for index in rng.permutation(len(others))]
        get_stored: _CameraLookup = partial(self.reader.get_cameras, frames=span)
        attempts = [(shuffled, get_stored), (self._list_fallback_candidates(anchor), get_stored)]
        if self.new_views:
            replaced = {anchor, *shuffled[: _NOVEL_CANDIDATES_PER_VIEW * count]}
            attempts.insert(0, (shuffled, self._create_novel_lookup(replaced, span, rng)))
        for candidates, get_cameras in attempts:
            is_selected = self._select_views(anchor, candidates, span, get_cameras, count)[
                :, column
            ]
            selected = [anchor, *compress(candidates, is_selected)]
            if len(selected) == count:
                break
        else:
            raise self._build_view_count_error(anchor, frame, len(selected), count)
        keys = [(key, frame) for key in selected]
        return self._request_frames(keys, request, rng, lambda key, _: get_cameras(key))

    def _create_novel_lookup(
        self, replaced: set[Trajectory], frames: range, rng: Generator
    ) -> _CameraLookup:
        """Return novel cameras for `replaced`, cached so that selection and rendering agree."""
        get_novel = self._create_camera_provider(rng.spawn(1)[0])
        return cache(lambda t: (get_novel if t in replaced else self.reader.get_cameras)(t, frames))

    def _list_fallback_candidates(self, anchor: Trajectory) -> list[Trajectory]:
        """Return the deterministic order that is used if a random order gives too few views."""
        return [t for t in self._fallback_orders[anchor.scene_path] if t != anchor]

    def _select_views(
        self,
        anchor: Trajectory,
        candidates: list[Trajectory],
        frames: range,  # the F one-based frames that `get_cameras` returns
        get_cameras: _CameraLookup,
        max_count: int,  # including the anchor
    ) -> Bool:
        """Select `candidates` greedily at each of `frames`, and return a (candidates, F) mask."""
        cameras, depths = get_cameras(anchor), self._overlap_depths[anchor.scene_path]
        cell_size = np.divide(cameras.size, _OVERLAP_GRID)[::-1]
        grid = (get_pixel_centers(_OVERLAP_GRID) * cell_size).reshape(-1, 2)
        pixels = np.tile(grid, (len(depths), 1))
        points = unproject_pixels(pixels, depths.repeat(len(grid)), cameras.intrinsics, cameras.c2w)
        centers = np.full((max_count, len(cameras), 3), np.inf)
        centers[0] = cameras.c2w[:, :3, 3]
        counts = np.ones(len(cameras), int)
        is_selected = np.zeros((len(candidates), len(cameras)), bool)
        for candidate_index, candidate in enumerate(candidates):
            if counts.min() == max_count:
                break
            is_eligible = (counts < max_count) & self._get_frame_mask(candidate, frames)
            if not is_eligible.any():
                continue
            track = get_cameras(candidate)
            baselines = np.linalg.norm(centers - track.c2w[:, :3, 3], axis=-1).min(0)
            indices = np.flatnonzero(is_eligible & (baselines >= self.min_baseline))
            indices = indices[_compute_overlap(points, track, indices) >= self.min_overlap]
            is_selected[candidate_index, indices] = True
            centers[counts[indices], indices] = track.c2w[indices, :3, 3]
            counts[indices] += 1
        return is_selected

    def _build_view_count_error(
        self, anchor: Trajectory, frame: int, actual: int, expected: int
    ) -> Real4DError:
        cause = f"frame {frame} has {actual} of {expected} views with the baseline and overlap"
        remedy = "Request fewer views or other frames, or lower min_baseline or min_overlap."
        if self.min_valid:
            cause = f"{cause} that pass min_valid"
            remedy = f"Pass views={expected} to the dataset, which then excludes such frames."
        return Real4DError(str(anchor), cause, remedy)


def _select_probes[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return up to `_MAX_DEPTH_PROBES` evenly spaced `items`."""
    return items[:: math.ceil(len(items) / _MAX_DEPTH_PROBES)]


def _compute_overlap(points: F64, cameras: CameraTrack, indices: I64) -> F64:
    """Return the fraction of the (F, N, 3) `points` in view of `cameras`, at each of `indices`."""
    intrinsics, c2w = cameras.intrinsics[indices], cameras.c2w[indices]
    pixels, depth = project_points(points[indices], intrinsics, c2w)
    return np.asarray(is_in_view(pixels, depth, cameras.size).mean(-1))
