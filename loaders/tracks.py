"""A scene's 3D tracks, projected into one trajectory. This module does not import torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, I64, Array, Bool, Size
from real4d_hf.core.errors import Real4DError
from real4d_hf.format.camera_files import CameraConvention
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import MOTION, TRACKS
from real4d_hf.format.track_file import TrajectoryTracks
from real4d_hf.geometry.cameras import is_in_view, project_points
from real4d_hf.geometry.motion import ALL_TRACKS, PointTracks, is_moving
from real4d_hf.loaders.modalities import build_missing_modality_error
from real4d_hf.storage import open_storage

MAX_DENSE_POINTS = 1 << 28
"""This limit on frame count times track count corresponds to 6 GB of arrays."""
PADDING_TRACK_ID = -1


@dataclass(frozen=True, eq=False)
class Tracks:
    """N tracks in T frames. A track has the same index in all trajectories of a scene."""

    points: F32  # (T, N, 3) in world coordinates; 0 where invalid
    pixels: F32  # (T, N, 2) x and y, also outside the image; 0 if invalid or behind the camera
    visible: Bool  # (T, N) the point is in the image and unoccluded
    valid: Bool  # (T, N) the track is defined in the frame


class TrackObservations(NamedTuple):
    """A scene's N tracks, with their visibility in S frames."""

    tracks: PointTracks
    frame_indices: Sequence[int]  # (S,) zero-based
    visible: Bool  # (S, N)
    is_mirrored: bool = False  # whether the output points have the world's x axis negated

    @classmethod
    def from_stored(cls, stored: TrajectoryTracks, indices: Sequence[int]) -> "TrackObservations":
        return cls(stored.tracks, indices, np.stack([stored.get_visibility(i) for i in indices]))

    def project_tracks(
        self, intrinsics: F64, c2w: F64, size: Size, track_ids: I64 | slice = ALL_TRACKS
    ) -> Tracks:
        """Project the tracks `track_ids` into S cameras with images of `size`."""
        visible = self.visible[:, track_ids].copy()
        signs = np.array([-1 if self.is_mirrored else 1, 1, 1], np.float32)
        shape, valid = visible.shape, np.zeros_like(visible)
        points, pixels = np.zeros((*shape, 3), np.float32), np.zeros((*shape, 2), np.float32)
        for row, index in enumerate(self.frame_indices):
            valid[row] = self.tracks.is_defined_at(index, track_ids)
            columns = np.flatnonzero(valid[row])
            points[row, columns] = world = self.tracks.at(index, track_ids)[columns] * signs
            projected, depth = project_points(world.astype(np.float64), intrinsics[row], c2w[row])
            pixels[row, columns] = np.where(depth[:, None] > 0, projected, 0)
            visible[row, columns] &= is_in_view(projected, depth, size)
        return Tracks(points, pixels, visible, valid)


class TrackSampler(NamedTuple):
    """Samples K of the tracks visible in a clip, and pads with invalid tracks if needed.

    Moving tracks that span the clip are drawn first, up to `moving_fraction` of K. The rest are
    drawn uniformly from all other visible tracks.
    """

    track_count: int
    moving_fraction: float
    rng: np.random.Generator

    def sample_tracks(
        self, observations: TrackObservations, intrinsics: F64, c2w: F64, size: Size, flip: bool
    ) -> dict[str, Array]:
        """Return track_ids (K,) and each field of `Tracks` as track_<field> (S, K, ...).

        `intrinsics` and `c2w` are the sample's S cameras, after cropping and flipping.
        """
        observations = observations._replace(is_mirrored=flip)
        track_ids = np.flatnonzero(observations.visible.any(0))
        candidates = observations.project_tracks(intrinsics, c2w, size, track_ids)
        columns = self._select_columns(candidates)
        padding = 0, self.track_count - len(columns)
        padded_ids = np.pad(track_ids[columns], padding, constant_values=PADDING_TRACK_ID)
        return {"track_ids": padded_ids} | {
            f"track_{name}": np.pad(array.take(columns, 1), [(0, 0), padding, (0, 0)][: array.ndim])
            for name, array in vars(candidates).items()
        }

    def _select_columns(self, tracks: Tracks) -> I64:
        """Return the indices of up to K of the `tracks` that are ever visible, in random order."""
        columns = self.rng.permutation(np.flatnonzero(tracks.visible.any(0)))
        has_moved = is_moving(tracks.points - tracks.points[0]).any(0)
        preferred = np.flatnonzero((has_moved & tracks.valid.all(0))[columns])
        is_other = np.ones(len(columns), bool)
        is_other[preferred[: round(self.moving_fraction * self.track_count)]] = False
        # The first others in `columns` would be biased against the preferred kind.
        others = self.rng.permutation(columns[is_other])
        return self.rng.permutation(np.r_[columns[~is_other], others][: self.track_count])


def load_tracks(
    root: str | os.PathLike[str],
    scene: str,
    trajectory: str,
    *,
    frames: Sequence[int] | None = None,
    camera_convention: CameraConvention | None = None,
) -> Tracks:
    """Load the tracks in the one-based `frames`, by default all. `scene` is "subset/scene"."""
    storage = open_storage(root, camera_convention)
    key = Trajectory.from_scene_path(scene, trajectory)
    if frames is not None and not len(frames):
        raise ValueError("frames must contain at least one frame number")
    cameras = storage.read_cameras(key, frames)
    if TRACKS not in storage.get_modality_specs(key):
        raise build_missing_modality_error(storage.get_absolute_path(scene), MOTION)
    stored = storage.read_tracks(key)
    if len(cameras) * len(stored.tracks) > MAX_DENSE_POINTS:
        counts = f"{len(stored.tracks):,} tracks in {len(cameras):,} frames"
        cause = f"{counts} exceed the limit of {MAX_DENSE_POINTS:,} points"
        path = storage.get_absolute_path(TRACKS.get_path(key))
        raise Real4DError(path, cause, "Pass fewer frames=.")
    indices = range(len(cameras)) if frames is None else [frame - 1 for frame in frames]
    observations = TrackObservations.from_stored(stored, indices)
    return observations.project_tracks(cameras.intrinsics, cameras.c2w, cameras.size)
