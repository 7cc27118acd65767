"""Collect the steps of moving tracks, and the spans of static ones, into `PointTracks`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from real4d_hf.core.arrays import F32, I64, Bool
from real4d_hf.format.splat_file import MAX_TRACK_POINTS, MAX_TRACKS
from real4d_hf.generation.motion.patches import build_model_projections, compute_depth_residuals
from real4d_hf.generation.motion.track_graph import TrackStep
from real4d_hf.generation.stage_checkpoint import CheckpointReader
from real4d_hf.generation.verification.consistency import LabeledDepthMaps
from real4d_hf.generation.verification.photometric import CONFIRMED
from real4d_hf.generation.verification.verifier import DepthVerifier
from real4d_hf.geometry.motion import PointTracks
from real4d_hf.splats.model import GaussianModel
from real4d_hf.splats.motion import DeformationNodes, interpolate_scene_flow

_STATIC_TRACK_COUNT = 1000
_SURFACE_TOLERANCE = 0.01  # of the median depth
_MAX_PENETRATION = 0.6  # Of the tolerance. Deeper points would seem occluded by their own surface.
_MIN_TRACK_LENGTH = 4  # in frames, unless the scene is shorter


class TrackRecorder:
    """Records tracks in model coordinates. A moving track ends at its last confirmed point."""

    def __init__(
        self, model: GaussianModel, verifier: DepthVerifier, read_saved: CheckpointReader | None
    ) -> None:
        """Start without tracks, or from the state that `read_saved` provides."""
        self._model = model
        self._matrices = build_model_projections(model, verifier.background.views)
        self._static_points = self._sample_static_points(verifier)
        self._static_masks: list[Bool] = []  # the static points that have a track, for each step
        self._steps: list[TrackStep] = []
        if read_saved:
            self._restore_state(read_saved)

    def get_state(self) -> dict[str, Any]:
        """Return the arrays to save in a checkpoint."""
        state: dict[str, Any] = {f"static.{k}": mask for k, mask in enumerate(self._static_masks)}
        state |= {f"step.{k}.{n}": step[n] for k, step in enumerate(self._steps) for n in range(4)}
        return state | {"steps": len(self._steps)}

    def _restore_state(self, read_saved: CheckpointReader) -> None:
        for k in range(int(read_saved("steps", np.int64, []))):
            ids = read_saved(f"step.{k}.0", np.int64, [None])
            starts, ends = (read_saved(f"step.{k}.{n}", np.float32, (len(ids), 3)) for n in (1, 2))
            is_confirmed = read_saved(f"step.{k}.3", bool, [len(ids)])
            self._steps.append(TrackStep(ids, starts, ends, is_confirmed))
            self._static_masks.append(read_saved(f"static.{k}", bool, [len(self._static_points)]))

    def record_step(self, step: TrackStep, nodes: DeformationNodes, maps: LabeledDepthMaps) -> None:
        """Append `step`, which starts at the frame of `nodes` and `maps`."""
        is_active = self._is_on_surface(self._static_points, maps)
        if self._static_masks:
            is_active |= self._static_masks[-1]
        is_static = ~interpolate_scene_flow(nodes, self._static_points).any(1)
        self._static_masks.append(is_active & is_static)
        self._steps.append(step)

    def build_tracks(self) -> PointTracks:
        if not self._steps:
            lengths = np.ones(len(self._static_points), np.int64)
            return PointTracks(np.zeros_like(lengths), lengths, self._static_points)
        steps = list(zip(self._steps, self._list_static_steps(), strict=True))
        first_frames, last_frames = _find_confirmed_spans(steps)
        lengths = last_frames - first_frames + 1
        min_length = min(_MIN_TRACK_LENGTH, len(steps) + 1)
        is_kept = lengths >= max(min_length, _compute_min_stored_length(lengths.clip(0)))
        order = np.flatnonzero(is_kept)[np.argsort(first_frames[is_kept], kind="stable")]
        points = np.empty((lengths[order].sum(), 3), np.float32)
        tracks, offsets = PointTracks(first_frames[order], lengths[order], points), lengths.copy()
        offsets[order] = tracks.offsets
        for index, parts in enumerate(steps):
            for ids, starts, ends, _ in parts:
                mask = is_kept[ids] & (index < last_frames[ids])
                rows = offsets[ids[mask]] + index
                points[rows], points[rows + 1] = starts[mask], ends[mask]
        return tracks

    def _list_static_steps(self) -> Iterator[TrackStep]:
        """Yield the static tracks of each step. Their IDs follow those of the moving tracks."""
        next_id = max(step.ids.max(initial=-1) for step in self._steps) + 1
        ids = np.full(len(self._static_points), -1)
        for mask in self._static_masks:
            ids[~mask] = -1
            is_new = mask & (ids < 0)
            ids[is_new] = next_id + np.arange(is_new.sum())
            next_id += is_new.sum()
            points = self._static_points[mask]
            yield TrackStep(ids[mask], points, points, mask[mask])

    def _is_on_surface(self, points: F32, maps: LabeledDepthMaps) -> Bool:
        """Return which `points` are on the surface in two or more views, and in front in fewer."""
        depths, unit = maps.uncontradicted_depths, self._model.unit
        residuals = compute_depth_residuals(points, self._matrices, depths, unit)
        residuals /= _SURFACE_TOLERANCE
        surface_counts = ((residuals > -_MAX_PENETRATION) & (residuals < 1)).sum(1)
        return np.asarray((surface_counts >= 2) & (surface_counts > (residuals > 2).sum(1)))

    def _sample_static_points(self, verifier: DepthVerifier) -> F32:
        """Return (N, 3) points, sampled uniformly from the confirmed background pixels."""
        maps, model = verifier.background, self._model
        pixels = np.flatnonzero((maps.labels == CONFIRMED) & ~verifier.frequently_occluded)
        count = min(_STATIC_TRACK_COUNT, len(pixels))
        masks = np.zeros(maps.depths.shape, bool)
        masks.flat[np.random.default_rng(0).choice(pixels, count, replace=False)] = True
        per_view = map(maps.views.unproject_pixels, range(len(masks)), maps.depths, masks)
        points = ((np.vstack(list(per_view)) - model.origin) / model.unit).astype(np.float32)
        return points[self._is_on_surface(points, maps)]


def _find_confirmed_spans(steps: Sequence[Sequence[TrackStep]]) -> tuple[I64, I64]:
    """Return the first frame and the last confirmed frame, or 0, of each track ID in `steps`."""
    count = max(part.ids.max(initial=-1) for parts in steps for part in parts) + 1
    first_frames, last_frames = np.full(count, len(steps)), np.zeros(count, np.int64)
    for index, parts in enumerate(steps):
        for ids, _, _, is_confirmed in parts:
            first_frames[ids] = np.minimum(first_frames[ids], index)
            last_frames[ids[is_confirmed]] = index + 1
    return first_frames, last_frames


def _compute_min_stored_length(lengths: I64) -> int:
    """Return the least length such that all tracks with at least those `lengths` fit in a file."""
    descending = np.sort(lengths)[::-1]
    capacity = min(int(np.searchsorted(descending.cumsum(), MAX_TRACK_POINTS)), MAX_TRACKS)
    return int(descending[capacity]) + 1 if capacity < len(descending) else 0
