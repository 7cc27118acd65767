"""Runs the quick checks of a scene: which files exist, and whether its cameras are plausible."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import compress

import msgspec
import numpy as np

from real4d_hf.core.arrays import F64
from real4d_hf.core.errors import Real4DError, format_command
from real4d_hf.core.files import RESTORE_REMEDY
from real4d_hf.format.camera_files import (
    compute_mean_fraction,
    find_camera_errors,
    is_same_fraction,
)
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.format.modalities import SPLATS, get_scene_specs, select_specs
from real4d_hf.format.modality_spec import (
    FrameModalitySpec,
    SceneModalitySpec,
    TrajectoryModalitySpec,
)
from real4d_hf.format.splat_file import decode_splats
from real4d_hf.format.summary import describe_unverified_depth
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.storage import Storage
from real4d_hf.storage.integrity import read_verified_scene_file
from real4d_hf.storage.inventory import infer_scene_info
from real4d_hf.validate.report import ValidationReport, format_deletion_remedy, format_index_remedy

_MAX_LISTED_MISSING = 1000
"""The limit per directory, so that a wrong frame count cannot flood the report."""
_EMPTY_FILE_CAUSE = "is empty, or not a file"


def check_structure(
    storage: Storage, trajectories: list[Trajectory], report: ValidationReport
) -> SceneInfo | None:
    """Check the files and cameras of one scene's `trajectories`. Return the scene's declared or
    inferred metadata, or None if no camera file is readable."""
    tracks = {}
    for trajectory in trajectories:
        with report.catch_errors("cameras"):
            tracks[trajectory] = storage.read_cameras(trajectory)
    if not tracks:
        return None
    shapes = {trajectory: (len(track), track.size) for trajectory, track in tracks.items()}
    shape_counts = Counter(shapes.values())
    typical = max(shapes, key=lambda trajectory: shape_counts[shapes[trajectory]])
    scene = storage.get_scene_info(typical.scene_path) or infer_scene_info(typical, tracks[typical])

    for trajectory in trajectories:
        with report.catch_errors("files"):
            for spec in select_specs(scene.modalities, trajectory):
                _check_file_names(storage, trajectory, spec, scene.frames, report)
        if track := tracks.get(trajectory):
            for cause in _find_track_errors(track, scene):
                report.add_error("cameras", trajectory.cameras_path, cause, RESTORE_REMEDY)
    if storage.is_pack:
        is_complete = scene.complete and len(tracks) == len(trajectories)
        _check_pack_tables(storage, tracks, is_complete, report)
    full_tracks = {t: track for t, track in tracks.items() if len(track) == scene.frames}
    _check_camera_consistency(full_tracks, report)
    scene = msgspec.structs.replace(scene, trajectories=[t.name for t in trajectories])
    _check_mean_fractions(storage, full_tracks, scene, report)
    if warning := describe_unverified_depth(typical.scene_path, scene, storage.tree_root):
        report.add_warning("unchecked depth", typical.scene_path, *warning)
    for camera, text in scene.camera_warnings.items():
        remedy = "Inspect that camera's frames."
        report.add_warning("camera", typical.scene_path, f"{camera} {text}", remedy)
    return scene


def _check_pack_tables(
    storage: Storage,
    tracks: dict[Trajectory, CameraTrack],
    is_complete: bool,
    report: ValidationReport,
) -> None:
    from real4d_hf.storage.tables import check_pose_table, check_shards  # imports PyArrow

    for trajectory, track in tracks.items():
        with report.catch_errors("pack"):
            check_shards(storage, trajectory, track)
    if is_complete:
        with report.catch_errors("pack"):
            check_pose_table(storage, tracks)


def _check_mean_fractions(
    storage: Storage,
    tracks: Mapping[Trajectory, CameraTrack],
    scene: SceneInfo,
    report: ValidationReport,
) -> None:
    for trajectory, track in tracks.items():
        declared = scene.valid_depth.get(trajectory.name)
        if declared is None or is_same_fraction(declared, compute_mean_fraction(track.valid_depth)):
            continue
        cause = f"its mean valid_depth differs from the manifest's {declared:g}"
        command = format_command("index", storage.root)
        remedy = f"If you changed it, run {command}; if not, restore it."
        report.add_error("manifest", trajectory.cameras_path, cause, remedy)


def _check_file_names(
    storage: Storage,
    trajectory: Trajectory,
    spec: TrajectoryModalitySpec,
    frame_count: int,
    report: ValidationReport,
) -> None:
    """Report the missing, empty and unexpected files of the modality `spec` in `trajectory`."""
    sizes = storage.read_file_sizes(trajectory, spec)
    expected = spec.list_file_names(trajectory, frame_count)
    if len(sizes) == len(expected) and all(map(sizes.get, expected)):
        return
    directory, parent = spec.get_directory(trajectory), f"{trajectory.scene_path}/{spec.name}"
    if not (storage.is_pack or (storage.root / parent).exists()):
        remedy = format_deletion_remedy(storage.root)
        report.add_error("missing files", parent, "is missing", remedy)
        return
    if not sizes and isinstance(spec, FrameModalitySpec):
        report.add_error("missing files", directory, "is missing or empty", RESTORE_REMEDY)
        return
    missing = [name for name in expected if name not in sizes]
    for name in missing[:_MAX_LISTED_MISSING]:
        report.add_error("missing files", f"{directory}/{name}", "is missing", RESTORE_REMEDY)
    if len(missing) > _MAX_LISTED_MISSING:
        cause = f"lacks {len(missing):,} frames in total"
        report.add_error("missing files", directory, cause, RESTORE_REMEDY)
    for name in (name for name in expected if sizes.get(name) == 0):
        report.add_error("empty files", f"{directory}/{name}", _EMPTY_FILE_CAUSE, RESTORE_REMEDY)
    for name in sizes.keys() - set(expected):
        cause = f"is not one of the frames {expected[0]} to {expected[-1]}"
        report.add_error("layout", f"{directory}/{name}", cause, "Rename it, or move it away.")


def _find_track_errors(track: CameraTrack, scene: SceneInfo) -> Iterator[str]:
    height, width = track.size
    if len(track) != scene.frames:
        yield f"lists {len(track)} frames, but the scene has {scene.frames}"
    if track.size != (scene.height, scene.width):
        yield f"is for {width}x{height}, but the scene is {scene.width}x{scene.height}"
    for index, cause in find_camera_errors(track.intrinsics, track.c2w, track.size):
        yield f"in frame {index + 1}, {cause}"
    if not (is_later := track.time[1:] > track.time[:-1]).all():
        yield f"in frame {is_later.argmin() + 2}, time does not increase"


def _check_camera_consistency(
    tracks: Mapping[Trajectory, CameraTrack], report: ValidationReport
) -> None:
    """Report the `tracks` whose timestamps or endpoint cameras differ from the median."""
    groups: dict[str, dict[Trajectory, F64]] = defaultdict(dict)
    for trajectory, track in tracks.items():
        cause = "its times differ from those of the scene's other trajectories"
        groups[cause][trajectory] = track.time
        if not (endpoints := trajectory.endpoints):
            continue
        for verb, camera, index in zip(("start", "end"), endpoints, (0, -1), strict=True):
            cause = f"its camera differs from those of the others that {verb} at {camera}"
            groups[cause][trajectory] = np.append(track.c2w[index], track.intrinsics[index])
    for cause, members in groups.items():
        values = np.stack(list(members.values()))
        with np.errstate(all="ignore"):
            is_inlier = np.isclose(values, np.median(values, 0), rtol=1e-4, atol=1e-4).all(1)
        for trajectory in compress(members, np.ravel(~is_inlier)):
            report.add_error("cameras", trajectory.cameras_path, cause, RESTORE_REMEDY)


def check_scene_files(
    storage: Storage, scene_path: str, full: bool, report: ValidationReport
) -> None:
    """Check that the listed per-scene files are this scene's. `full` also decodes them."""
    if not (scene := storage.get_scene_info(scene_path)):
        return
    for spec in get_scene_specs():
        path, is_present = spec.get_path(scene_path), storage.has_scene_file(scene_path, spec)
        if spec.name not in scene.modalities:
            if is_present:
                _report_unlisted_file(storage, scene_path, spec, report)
        elif not is_present:
            remedy = format_deletion_remedy(storage.root)
            report.add_error("missing files", path, "is missing", remedy)
        else:
            with report.catch_errors(spec.name):
                file = storage.get_scene_file_path(scene_path, spec)
                if not (file.is_file() and file.stat().st_size):
                    report.add_error("empty files", path, _EMPTY_FILE_CAUSE, RESTORE_REMEDY)
                elif full:
                    _verify_scene_file(storage, scene_path, spec, report)
                else:
                    read_verified_scene_file(storage, scene_path, spec)


def _report_unlisted_file(
    storage: Storage, scene_path: str, spec: SceneModalitySpec, report: ValidationReport
) -> None:
    cause = "is not in the manifest, so it is not copied"
    remedy = f"Run {format_command('index', storage.root)}, or move it away."
    try:
        read_verified_scene_file(storage, scene_path, spec)
    except Real4DError as error:  # `index` would not list it
        cause, remedy = f"is not in the manifest, and {error.cause}", "Move it away."
    report.add_warning(spec.name, spec.get_path(scene_path), cause, remedy)


def _verify_scene_file(
    storage: Storage, scene_path: str, spec: SceneModalitySpec, report: ValidationReport
) -> None:
    # A missing checksum is only a warning: `splats/` may be copied alone, and its zip has CRCs.
    checksums_path = spec.get_checksums_path(scene_path)
    if not (storage.root / checksums_path).exists():
        remedy = format_index_remedy(storage.root, "--checksums")
        report.add_warning("checksums", checksums_path, "is absent", remedy)
    data = read_verified_scene_file(storage, scene_path, spec)
    if spec is SPLATS:
        decode_splats(data, storage.get_absolute_path(spec.get_path(scene_path)))
