"""The steps of a `ScenePlan` that run under the dataset's locks, before and after its tasks."""

import shutil
from collections.abc import Iterable

from msgspec.structs import replace

from real4d_hf.core.files import format_json, read_json
from real4d_hf.core.writing import (
    remove_partial_files,
    remove_path,
    replace_atomically,
    write_atomic,
)
from real4d_hf.format.layout import CACHE_DIRECTORY
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.format.modalities import SPLATS, get_captured_specs, list_possible_trajectory_paths
from real4d_hf.format.splat_file import convert_depth_range_to_mm
from real4d_hf.generation.calibrate.report import save_rig
from real4d_hf.generation.pipeline.photos import write_photos
from real4d_hf.generation.pipeline.plan import ScenePlan
from real4d_hf.generation.pipeline.scene_cache import SceneCache
from real4d_hf.generation.pipeline.scene_state import STAGED_SETTINGS_NAME, CachedModel, SceneFiles
from real4d_hf.generation.train.camera_diagnostics import add_unexplained_warnings
from real4d_hf.release.manifest_merge import with_declared_fractions, with_trajectories
from real4d_hf.release.transaction import DatasetTransaction
from real4d_hf.release.writer import write_splats
from real4d_hf.splats.pixels import InvalidPixelCounts
from real4d_hf.storage import Storage
from real4d_hf.storage.integrity import read_verified_scene_file


def begin_scene(plan: ScenePlan, transaction: DatasetTransaction) -> None:
    """Delete the obsolete files of `plan`, record its start, and populate the output's cache."""
    for path in plan.obsolete_paths:
        remove_path(path)
    if plan.is_staged:
        _begin_staged(plan, transaction)
    else:
        _begin_in_place(plan, transaction)
    cache, request = plan.output.cache, plan.request
    cache.directory.mkdir(parents=True, exist_ok=True)
    remove_partial_files(cache.training_directory)
    if (
        request
        and request.estimated_rig
        and request.inputs.capture.file.absolute() != cache.rig_path
    ):
        save_rig(request.estimated_rig, request.inputs.capture, cache.rig_path)
    if plan.model and plan.installs_model:
        _install_model(plan.model, cache, plan.installs_model_splats)


def _begin_in_place(plan: ScenePlan, transaction: DatasetTransaction) -> None:
    transaction.clean_scene(plan.scene_path)
    fractions = plan.entry.valid_depth | dict.fromkeys(t.trajectory.name for t in plan.render_tasks)
    modalities = tuple(m for m in plan.entry.modalities if m not in plan.pending_modalities)
    entry = replace(plan.entry, valid_depth=fractions, modalities=modalities)
    if plan.has_work and plan.reconstructs and not plan.output.has_released_splats:
        entry.splats_sha256 = None  # the splats may be written again
    transaction.update_scenes({plan.scene_path: entry})


def _begin_staged(plan: ScenePlan, transaction: DatasetTransaction) -> None:
    output, entry = plan.output, plan.entry
    settings = entry.settings | {"modalities": entry.modalities}
    write_atomic(output.root / STAGED_SETTINGS_NAME, format_json(settings))
    if plan.request is None:
        _copy_captured_files(plan, transaction)
    started = Storage(output.root).find_started_trajectories(output.scene_path)
    _remove_trajectories(output, started - set(entry.trajectories))


def _remove_trajectories(files: SceneFiles, names: Iterable[str]) -> None:
    for name in names:
        for path in list_possible_trajectory_paths(files.get_trajectory(name)):
            remove_path(files.root / path)


def _copy_captured_files(plan: ScenePlan, transaction: DatasetTransaction) -> None:
    """Stage the files that only the capture could reproduce: the cache, photos and splats."""
    source, output = transaction.root / plan.scene_path, plan.output
    for name in (CACHE_DIRECTORY, *(s.name for s in get_captured_specs(plan.entry.modalities))):
        if (source / name).exists():
            shutil.copytree(source / name, output.directory / name, dirs_exist_ok=True)
    if SPLATS.name in plan.entry.modalities and not plan.releases_splats:
        splats = read_verified_scene_file(transaction.open_storage(), plan.scene_path)
        write_splats(output.root, output.scene_path, splats)


def _install_model(model: CachedModel, cache: SceneCache, with_splats: bool) -> None:
    """Put `model` into `cache`. The record is written last, since it marks the model finished."""
    is_copied = model.cache.directory != cache.directory
    if is_copied or not with_splats:
        remove_path(cache.splats_path)
    if is_copied:
        sources = [model.cache.model_path, model.cache.contact_sheet_path]
        for source in sources + [model.cache.splats_path] * with_splats:
            if source.exists():
                with replace_atomically(cache.directory / source.name) as partial_path:
                    shutil.copyfile(source, partial_path)
    if is_copied or model.is_migrated:
        cache.write_record(model.record)


def commit_reconstruction(plan: ScenePlan, transaction: DatasetTransaction) -> ScenePlan:
    """Write the photos and splats of `plan`, and return it without the trajectories they reject.

    The manifest gets the scale before rendering, since a finished trajectory is readable at once.
    """
    output = plan.output
    if provisional := plan.provisional:
        files = SceneFiles.from_storage(Storage(output.root), output.scene_path)
        plan = plan.exclude_unsupported(files.left_out)
        _remove_trajectories(output, provisional.difference(plan.entry.trajectories))
    if plan.request:
        shutil.rmtree(output.cache.training_directory, ignore_errors=True)
        write_photos(plan, plan.request.inputs)
    if plan.releases_splats:
        write_splats(output.root, output.scene_path, output.cache.splats_path.read_bytes())
    if not plan.is_staged:
        transaction.update_scenes({plan.scene_path: _build_entry(plan, transaction)})
    return plan


def commit_scene(plan: ScenePlan, transaction: DatasetTransaction) -> SceneInfo:
    """Mark the scene of `plan` complete, swap in its staged files, and return its entry."""
    output, entry = plan.output, _build_entry(plan, transaction)
    entry = with_declared_fractions(Storage(output.root), output.scene_path, entry)
    entry = replace(entry, complete=True)
    counts_paths = list(map(output.cache.get_counts_path, entry.trajectories))
    if counts_paths and all(path.exists() for path in counts_paths):  # a download omits them
        counts = (read_json(path, InvalidPixelCounts) for path in counts_paths)
        totals = map(sum, zip(*counts, strict=True))
        entry.transparent_pixels, entry.overflow_pixels, entry.unsupported_pixels = totals
    if plan.is_staged:
        transaction.replace_scene(plan.scene_path, entry)
    else:
        transaction.update_scenes({plan.scene_path: entry})
    transaction.rebuild_index()
    return entry


def _build_entry(plan: ScenePlan, transaction: DatasetTransaction) -> SceneInfo:
    """Return the entry of `plan` with the results of reconstruction.

    The manifest is read again, because the user may have edited it during training.
    """
    current = transaction.read_scenes().get(plan.scene_path, plan.entry)
    entry = replace(plan.entry, extra_fields=current.extra_fields) if plan.is_staged else current
    files = SceneFiles.from_storage(Storage(plan.output.root), plan.output.scene_path)
    digest = files.compute_splats_digest()
    entry = replace(
        entry, modalities=plan.entry.modalities, left_out=plan.entry.left_out, splats_sha256=digest
    )
    entry = with_trajectories(entry, plan.entry.trajectories, entry.complete)
    if not (plan.request and plan.output.cache.has_model()):
        return entry
    record = plan.output.cache.read_record()
    scale = plan.request.metres_per_unit or record.natural_scale
    return replace(
        entry,
        metres_per_unit=scale,
        depth_range_mm=convert_depth_range_to_mm(record.depth_range, scale),
        quality=record.quality,
        camera_warnings=add_unexplained_warnings(record.camera_warnings, record.unexplained),
    )
