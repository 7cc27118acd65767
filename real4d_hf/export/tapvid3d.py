"""Export as one TAPVid-3D file per trajectory, with the dataset's camera axes and pixel centers.

The format cannot mark a point as unknown, and its metrics score every point in every frame. Only
tracks that are defined in all exported frames are therefore included, and by default the frames
are selected so that some of those tracks move.
"""

import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from real4d_hf.core.arrays import F64, I64, Array, Bool
from real4d_hf.core.console import log_info
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.core.writing import replace_atomically
from real4d_hf.export.output import ExportPlan, ExportWriter
from real4d_hf.export.resampling import make_intrinsics_constant
from real4d_hf.export.selection import ExportRequest, select_clips, select_first_moving
from real4d_hf.export.views import ExportClip, ExportView, count_stored_bytes, warn_if_not_metric
from real4d_hf.format.modalities import TRACKS
from real4d_hf.format.track_file import TrajectoryTracks
from real4d_hf.geometry.cameras import (
    get_pinhole_parameters,
    invert_pose,
    is_in_view,
    project_points,
    to_camera_coordinates,
)
from real4d_hf.geometry.motion import is_moving


def plan_export(request: ExportRequest) -> ExportPlan:
    """Plan a TAPVid-3D file for each trajectory of `request`."""
    clips = make_intrinsics_constant(select_clips(request, select_first_moving, TRACKS))
    clips = [_select_frames_with_motion(clip, request.frames is None) for clip in clips]
    file_names = {clip: f"{clip.trajectory.name}.npz" for clip in clips}
    byte_count = count_stored_bytes(clips, request.image_spec)
    for clip in clips:  # labels are rebuilt on writing, since all clips' might not fit in memory
        labels, moving_count = _build_labels(clip)
        byte_count += sum(array.nbytes for array in labels.values())
        counts = f"{len(labels['track_ids']):,} tracks, of which {moving_count:,} move"
        log_info(f"{clip.trajectory.name}: {counts}, are defined in all frames.")
    warn_if_not_metric(clips[0])

    def write_clips(writer: ExportWriter) -> None:
        def read_jpeg(view: ExportView) -> bytes:
            writer.advance_progress(1)
            return view.to_jpeg(view.read_image())

        for clip, name in file_names.items():
            with replace_atomically(writer.directory / name) as temporary_path:
                with temporary_path.open("wb") as file:
                    np.savez(file, **_build_labels(clip)[0])  # type: ignore[arg-type]
                _append_images(temporary_path, map_in_threads(read_jpeg, clip.views))

    return ExportPlan(
        data_files=list(file_names.values()),
        clips=clips,
        estimated_bytes=byte_count,
        step_count=sum(len(clip.indices) for clip in clips),
        write_data=write_clips,
    )


def _build_labels(clip: ExportClip) -> tuple[dict[str, Array], int]:
    """Return all the arrays of `clip` except its images, and how many of its tracks move."""
    stored, views = clip.storage.read_tracks(clip.trajectory), clip.views
    tracks, first, last = stored.tracks, clip.indices[0], clip.indices[-1]
    track_ids = np.flatnonzero(tracks.is_defined_at(first) & tracks.is_defined_at(last))
    points = np.empty((len(views), len(track_ids), 3), np.float32)
    visibility, has_moved = np.empty(points.shape[:2], bool), np.zeros(len(track_ids), bool)
    first_points, intrinsics = tracks.at(first, track_ids), views[0].intrinsics
    for row, view in enumerate(views):
        world_points, visibility[row] = _observe_tracks(stored, track_ids, view)
        points[row] = to_camera_coordinates(world_points, view.c2w)
        has_moved |= (world_points != first_points).any(1)
    is_ever_visible = visibility.any(0)
    if not is_ever_visible.any():
        raise Real4DError(
            clip.storage.get_absolute_path(TRACKS.get_path(clip.trajectory)),
            f"has no visible track that is defined in all of frames {_format_frames(clip)}",
            "Select fewer --frames, or another trajectory.",
        )
    points, visibility = points[:, is_ever_visible], visibility[:, is_ever_visible]
    query_frames = visibility.argmax(0)
    query_points = points[query_frames, np.arange(len(query_frames))].astype(np.float64)
    labels: dict[str, Array] = {
        "tracks_XYZ": np.ascontiguousarray(points),
        "visibility": np.ascontiguousarray(visibility),
        "queries_xyt": np.c_[project_points(query_points, intrinsics, np.eye(4))[0], query_frames],
        "fx_fy_cx_cy": get_pinhole_parameters(intrinsics),
        "extrinsics_w2c": invert_pose(clip.cameras.c2w[clip.indices]),
        "track_ids": track_ids[is_ever_visible],
        "frame_indices": np.array(clip.indices),
    }
    return labels, int(np.count_nonzero(has_moved & is_ever_visible))


def _select_frames_with_motion(clip: ExportClip, may_shorten: bool) -> ExportClip:
    """Return `clip`, or a part of it if it shows moving tracks of which none spans it.

    Unless `may_shorten`, raise an error that names the frames of that part.
    """
    if (indices := _find_frames_with_motion(clip)) == clip.indices:
        return clip
    cause = f"has moving tracks, but none that is defined in all of frames {_format_frames(clip)}"
    shortened = replace(clip, indices=indices)
    if not may_shorten:
        path = clip.storage.get_absolute_path(TRACKS.get_path(clip.trajectory))
        remedy = f"Use --frames {_format_frames(shortened)}, which has the most moving points."
        raise Real4DError(path, cause, remedy)
    log_info(
        f"{clip.trajectory.name} {cause}. Exporting frames {_format_frames(shortened)}, which "
        "have the most moving points. --frames selects others."
    )
    return shortened


def _format_frames(clip: ExportClip) -> str:
    """Return the frames of `clip` as a value of `--frames`."""
    indices = clip.indices
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    return f"{indices[0]}:{indices[-1] + 1}" + (f":{step}" if step > 1 else "")


def _find_frames_with_motion(clip: ExportClip) -> Sequence[int]:
    """Return the consecutive frames of `clip` whose moving tracks have the most points in all.

    A track counts if it is defined in all those frames, and is visible in one that it moved to.
    The result is the whole clip if any track counts for that, or none for any part.
    """
    stored = clip.storage.read_tracks(clip.trajectory)
    tracks = stored.tracks
    # A track defined at `row` counts for rows `start` to `row` if first_rows <= start < last_moves.
    first_rows = np.searchsorted(clip.indices, tracks.start_frames)
    last_moves = np.zeros(len(tracks), np.int64)
    previous_points = tracks.at(clip.indices[0])
    best_rows, best_count, counts = slice(None), 0, np.zeros(1, np.int64)
    for row, view in enumerate(clip.views):
        points, is_defined = tracks.at(view.frame_index), tracks.is_defined_at(view.frame_index)
        moved_ids = np.flatnonzero(is_moving(np.nan_to_num(points - previous_points)))
        last_moves[moved_ids[_observe_tracks(stored, moved_ids, view)[1]]] = row
        previous_points, is_counted = points, is_defined & (first_rows < last_moves)
        added, removed = (
            np.bincount(rows[is_counted], minlength=row + 1) for rows in (first_rows, last_moves)
        )
        counts = np.cumsum(added - removed) * np.arange(row + 1, 0, -1)  # of points, by `start`
        if counts.max() > best_count:
            best_rows, best_count = slice(counts.argmax(), row + 1), counts.max()
    return clip.indices if counts[0] else clip.indices[best_rows]


def _observe_tracks(stored: TrajectoryTracks, track_ids: I64, view: ExportView) -> tuple[F64, Bool]:
    """Return the (N, 3) world points of `track_ids`, and which the exported `view` shows."""
    points = stored.tracks.at(view.frame_index, track_ids).astype(np.float64)
    pixels, z = project_points(points, view.intrinsics, view.c2w)
    is_visible = stored.get_visibility(view.frame_index)[track_ids] & is_in_view(
        pixels, z, view.size
    )
    x, y = pixels[is_visible].astype(np.int64).T
    is_visible[is_visible] = view.read_image_mask().take(y * view.size[1] + x, mode="clip")
    return points, is_visible


def _append_images(path: Path, images: Iterable[bytes]) -> None:
    """Append `images` to the npz file at `path` as fixed-length strings, which need no pickle.

    They are spooled to disk until the maximum length is known.
    """
    with tempfile.TemporaryFile(dir=path.parent) as spool, zipfile.ZipFile(path, "a") as archive:
        lengths = list(map(spool.write, images))
        max_length = max(lengths)
        spool.seek(0)
        with archive.open("images_jpeg_bytes.npy", "w", force_zip64=True) as member:
            header = {"descr": f"|S{max_length}", "fortran_order": False, "shape": (len(lengths),)}
            np.lib.format.write_array_header_1_0(member, header)
            for length in lengths:
                member.write(spool.read(length).ljust(max_length, b"\0"))
