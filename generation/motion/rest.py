"""Decide over a window of frames whether a slow surface sways or rests.

Within one frame, slow sway is indistinguishable from noise. Its tracks accumulate it.
"""

import numpy as np
from scipy.spatial import KDTree

from real4d_hf.core.arrays import F32, Bool
from real4d_hf.geometry.motion import PointTracks
from real4d_hf.splats.motion import DYNAMIC, INFLUENCE_RADIUS, STATIC, UNKNOWN, DeformationNodes

STATIONARY = 3
"""The provisional label of a foreground node whose texture shows no motion in one frame."""
_WINDOW_RADIUS = 12  # in frames
_MAX_REST_SPEED, _MAX_REST_DISPLACEMENT = 0.02, 0.1  # in node spacings
_NEAREST_TRACK_COUNT = 4
_MAX_SPURIOUS_EXTENT, _MIN_SPURIOUS_STATIC_FRACTION = 2.0, 0.3  # in node spacings; of its steps


def resolve_labels(nodes: DeformationNodes, tracks: PointTracks, index: int) -> DeformationNodes:
    """Return the `nodes` of the frame `index` with final labels, given the `tracks` around them.

    A slow node whose tracks rest is static if it is `STATIONARY`, and otherwise unknown.
    """
    is_stationary = nodes.labels == STATIONARY
    labels = np.where(is_stationary, DYNAMIC, nodes.labels).astype(np.uint8)
    speeds = np.linalg.norm(nodes.translations, axis=1) / nodes.spacing
    slow = np.flatnonzero((labels == DYNAMIC) & (speeds < 2 * _MAX_REST_SPEED))
    if len(slow):
        points, is_resting = _test_tracks(tracks, index, nodes.spacing)
        radius = INFLUENCE_RADIUS * nodes.spacing
        nearest = KDTree(points).query(
            nodes.positions[slow], _NEAREST_TRACK_COUNT, distance_upper_bound=radius
        )[1]
        votes = np.r_[np.where(is_resting, 1, -1), 0][nearest].sum(1)
        resting = slow[votes > 0]
        labels[resting] = np.where(is_stationary[resting], STATIC, UNKNOWN)
    return nodes._replace(labels=labels)


def remove_spurious_tracks(tracks: PointTracks, spacing: float) -> PointTracks:
    """Return `tracks` without those that noise started on a static surface.

    Such a track is labeled static in many of its steps, and barely moves in the others.
    """
    is_kept = np.ones(len(tracks), bool)
    for index, path in enumerate(np.split(tracks.points, tracks.lengths.cumsum())[:-1]):
        extent = np.ptp(path, axis=0).max() / spacing
        if 0 < extent < _MAX_SPURIOUS_EXTENT:
            is_kept[index] = (path[1:] == path[:-1]).all(1).mean() < _MIN_SPURIOUS_STATIC_FRACTION
    points = tracks.points[is_kept.repeat(tracks.lengths)]
    return PointTracks(tracks.start_frames[is_kept], tracks.lengths[is_kept], points)


def _test_tracks(tracks: PointTracks, index: int, spacing: float) -> tuple[F32, Bool]:
    """Return the points of `tracks` at the frame `index`, and which rest during its window."""
    ids = np.flatnonzero(tracks.is_defined_at(index))
    first = tracks.start_frames[ids, None]
    window = index + np.arange(-_WINDOW_RADIUS, _WINDOW_RADIUS + 1)
    frames = window.clip(first, first + tracks.lengths[ids, None] - 1)
    paths = tracks.points[tracks.offsets[ids, None] + frames]
    points = paths[:, _WINDOW_RADIUS]
    displacements = np.linalg.norm(paths - points[:, None], axis=2).max(1) / spacing
    limits = np.minimum(_MAX_REST_SPEED * np.abs(frames - index).max(1), _MAX_REST_DISPLACEMENT)
    return points, displacements < limits
