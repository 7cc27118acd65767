"""The planner, which turns a request and a `SceneState` into a `ScenePlan`, or rejects the request.

It accesses no file and changes nothing. It first resolves the request to a `_Target`, which defines
what the scene must become, and then lists the steps that the existing files leave to be done.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from real4d_hf.core.errors import Real4DError, UsageError, format_command
from real4d_hf.format.layout import CACHE_DIRECTORY, PATH_PREFIX, TEST, is_moving_trajectory
from real4d_hf.format.manifest import SceneInfo, check_no_edits
from real4d_hf.format.modalities import (
    CONFIDENCE,
    SPLATS,
    get_captured_specs,
    get_default_modalities,
    get_dependency_names,
    get_rendered_specs,
    get_scene_specs,
    list_possible_trajectory_paths,
    list_release_directories,
    select_specs,
)
from real4d_hf.format.splat_file import SplatHeader
from real4d_hf.generation.pipeline.options import parse_modalities, parse_trajectories
from real4d_hf.generation.pipeline.plan import ScenePlan
from real4d_hf.generation.pipeline.render_request import RenderRequest
from real4d_hf.generation.pipeline.request import GenerateRequest, LazyRigCheck
from real4d_hf.generation.pipeline.scene_cache import METHOD_VERSION, extract_recipe
from real4d_hf.generation.pipeline.scene_state import CachedModel, SceneFiles, SceneState
from real4d_hf.generation.render import RenderTask
from real4d_hf.release.manifest_merge import merge_regenerated_scene, with_trajectories
from real4d_hf.splats.paths import CameraPath

_OVERWRITE_REMEDY = "Pass --overwrite to replace it, or another --scene."
_IGNORE_EDITS_REMEDY = "Pass --ignore-edits, and repeat the edits in the new frames."
_MODALITY_CHANGE = "the modalities changed"


@dataclass(frozen=True)
class _Target:
    """The scene that a request resolves to. Fields of the same name are as in `ScenePlan`."""

    entry: SceneInfo
    request: GenerateRequest | None = None
    model: CachedModel | None = None
    is_staged: bool = False
    camera_paths: Mapping[str, CameraPath] = field(default_factory=dict)
    keeps_splats: bool = False
    """Whether an earlier release's splats are kept, since the scene's frames came from them."""
    added_captured_modalities: frozenset[str] = frozenset()
    """The captured modalities that finished trajectories gain in place."""
    test_scene: str | None = None


def plan_scene(request: GenerateRequest | RenderRequest, state: SceneState) -> ScenePlan:
    """Return the plan that fulfills `request` for a scene in `state`, or raise `Real4DError`."""
    if isinstance(request, RenderRequest):
        target, ignores_edits = _resolve_render(request, state), request.options.ignore_edits
    else:
        target, ignores_edits = _resolve_generate(request, state), request.ignore_edits
        entry = target.entry
        _check_modalities_have_files(entry.modalities, entry.trajectories)
        if not (entry.trajectories or get_scene_specs(entry.modalities)):
            cause = "is none and --modalities omits splats, so there is nothing to write"
            raise UsageError("--trajectories", cause, "Request either.")
        if test_scene := _find_test_scene(entry, state):
            entry = msgspec.structs.replace(entry, split=TEST)
            target = replace(target, entry=entry, test_scene=test_scene)
    plan = _plan_steps(target, state)
    if plan.has_work and not ignores_edits:
        is_replacing = isinstance(request, GenerateRequest) and request.overwrite
        _check_capture_unedited(plan.entry, state, is_replacing)
    return plan


# Targets of `real4d generate`


def _resolve_generate(request: GenerateRequest, state: SceneState) -> _Target:
    old, files = state.entry, state.files
    if old and request.recheck:  # the manifest records the size, but not the --downscale
        inputs = replace(request.inputs, size=(old.height, old.width))
        request = replace(request, inputs=inputs, rig_check=LazyRigCheck(inputs))
    is_same_recipe = bool(old and extract_recipe(old.settings) == request.inputs.build_recipe())
    if old and is_same_recipe and not request.overwrite:  # omitted options keep their values
        fps = request.fps_override or old.settings.get("fps")
        scale = request.metres_per_unit or old.settings.get("metres_per_unit")
        request = replace(request, fps_override=fps, metres_per_unit=scale)
    new = merge_regenerated_scene(old, request.build_scene_info())
    model = state.find_model(request.inputs, is_replacing=request.overwrite)

    if not (files.finished or files.scene_modalities):
        if request.recheck:
            remedy = "Pass the --subset and --scene that it was generated with."
            raise Real4DError(files.directory, "has no finished trajectory to recheck", remedy)
        if _can_start_in_place(state, is_same_recipe, model):
            return _Target(new, request, model)
    if request.overwrite:
        return _Target(new, request, model, is_staged=True)
    if old is None or not old.settings:
        cause = "contains a scene that has no settings in this dataset's manifest"
        raise Real4DError(files.directory, cause, _OVERWRITE_REMEDY)
    if not is_same_recipe:
        cause = f"was generated differently ({_format_changed_settings(old, new)})"
        raise Real4DError(files.directory, cause, _OVERWRITE_REMEDY)
    return _resolve_update(request, state, old, new, model)


def _find_test_scene(entry: SceneInfo, state: SceneState) -> str | None:
    """Return another scene whose test data `entry` would bring into the training split.

    A scene that already has this capture keeps its split, which is the user's decision.
    """
    if entry.split == TEST or (state.entry and state.entry.shares_capture(entry)):
        return None
    trained = {
        d for camera, d in entry.frame_source_digests.items() if not entry.is_held_out(camera)
    }
    for path, other in state.entries.items():
        held_out = {other.frame_source_digests.get(camera) for camera in other.held_out_cameras}
        is_test_data = other.split == TEST or not held_out.isdisjoint(trained)
        if is_test_data and other.shares_capture(entry):
            return path
    return None


def _can_start_in_place(state: SceneState, is_same_recipe: bool, model: CachedModel | None) -> bool:
    """Return whether writing over a scene without finished output loses no model, checkpoint or
    foreign file."""
    files = state.files
    if files.has_model and not (model and model.cache.directory == files.cache.directory):
        return False
    if is_same_recipe:
        return True
    is_generated = bool(state.entry and state.entry.settings)
    return not state.has_checkpoint and (is_generated or not state.has_release_files)


def _resolve_update(
    request: GenerateRequest,
    state: SceneState,
    old: SceneInfo,
    new: SceneInfo,
    model: CachedModel | None,
) -> _Target:
    """Extend the scene `old`, which has the recipe of `request`, or else render it again."""
    files, directory = state.files, state.files.directory
    modalities = _resolve_update_modalities(request, state, old, model)
    rejected = _list_provisional(request, modalities, files) & old.left_out.keys()
    trajectories = files.finished | (set(request.trajectories) - rejected)

    rerender_reason = _format_changed_settings(old, new)
    if request.recheck and (files.has_outdated_splats or state.has_unverified_depth):
        rerender_reason = rerender_reason or "--recheck"
    if _needs_rerendering(state, old, modalities):
        rerender_reason = rerender_reason or _MODALITY_CHANGE
        if not request.recheck:
            _check_depth_verified(state, "Add --recheck.")
    is_fulfilled = trajectories == files.finished and set(modalities) <= set(old.modalities)
    if model is None and (rerender_reason or not is_fulfilled):
        cause = f"has no model in {CACHE_DIRECTORY}, and a new one would not match its frames"
        remedy = _OVERWRITE_REMEDY
        if files.has_splats:
            command = format_command("render", files.root, state.scene_path)
            remedy += f" Or extend it with {command}."
        raise Real4DError(directory, cause, remedy)

    fields = {
        "edited": old.edited,
        "frame_source_digests": new.frame_source_digests,
        "license": new.license,
        "left_out": old.left_out | new.left_out,
        "modalities": modalities,
    }
    if not (rerender_reason and model):
        state.check_released_splats()
        entry = msgspec.structs.replace(old, **fields)
        entry = with_trajectories(entry, trajectories, old.complete and is_fulfilled)
        added = frozenset(s.name for s in get_captured_specs({*modalities} - {*old.modalities}))
        return _Target(entry, request, model, keeps_splats=True, added_captured_modalities=added)
    _check_unedited(state, rerender_reason, "Pass --overwrite --ignore-edits to discard it.")
    scale = request.metres_per_unit or model.record.natural_scale
    paths = _scale_camera_paths(state.camera_paths, scale / (old.metres_per_unit or scale))
    entry = with_trajectories(msgspec.structs.replace(new, **fields), trajectories, complete=False)
    keeps_splats = files.has_outdated_splats and not request.recheck
    return _Target(
        entry, request, model, is_staged=True, camera_paths=paths, keeps_splats=keeps_splats
    )


def _resolve_update_modalities(
    request: GenerateRequest, state: SceneState, old: SceneInfo, model: CachedModel | None
) -> tuple[str, ...]:
    """Return the modalities that the scene `old` has after `request`."""
    files = state.files
    if request.modalities:
        if not request.recheck:
            remedy = "Add --recheck to estimate it." if model else _OVERWRITE_REMEDY
            _check_renderable(files, request.modalities, remedy)
        existing = old.modalities if files.finished else [SPLATS.name]
        return _extend_modalities(files, existing, request.modalities)
    if not files.finished:
        return _list_renderable_defaults(() if request.recheck else files.unrenderable)
    names = {*(state.migrated_modalities if model else old.modalities)}
    if request.recheck and get_dependency_names([CONFIDENCE.name]) <= names:
        names.add(CONFIDENCE.name)
    return parse_modalities(names)


def _list_provisional(
    request: GenerateRequest, modalities: Collection[str], files: SceneFiles
) -> frozenset[str]:
    """Return the requested trajectories that the splats may reject. Those with captured images are
    exempt, since these do not depend on the rendered colors."""
    specs = get_captured_specs(modalities)
    return frozenset(
        name
        for name in request.provisional
        if not any(spec.has_files_for(files.get_trajectory(name)) for spec in specs)
    )


def _format_changed_settings(old: SceneInfo, new: SceneInfo) -> str:
    return "; ".join(
        f"{key} was {old.settings.get(key)}, now {new.settings.get(key)}"
        for key in new.settings | old.settings
        if new.settings.get(key) != old.settings.get(key)
    )


def _scale_camera_paths(paths: Mapping[str, CameraPath], factor: float) -> dict[str, CameraPath]:
    scaled = {name: CameraPath(path.intrinsics, path.c2w.copy()) for name, path in paths.items()}
    for path in scaled.values():
        path.c2w[:, :3, 3] *= factor
    return scaled


# Targets of `real4d render`


def _resolve_render(request: RenderRequest, state: SceneState) -> _Target:
    old, options, header = state.entry, request.options, request.splats.header
    finished, directory = state.files.finished, state.files.directory
    if old is None or not _is_entry_for_splats(old, header):
        cause = "its splats are not those that the manifest describes"
        raise Real4DError(directory, cause, "Copy or download both from the same dataset.")
    modalities = _resolve_render_modalities(options.modalities, state.files, old)
    _check_renderable(state.files, modalities, state.files.format_upgrade_remedy(old))
    old_paths, new_paths = state.camera_paths, request.camera_paths
    name = f"{PATH_PREFIX}{options.name}"
    old_path = old_paths.get(name) if options.name else None
    if old_path and not all(map(np.allclose, old_path, new_paths[name])):
        raise Real4DError(directory, f"has a {name} with other cameras", "Pass another --name.")

    arguments = options.trajectories
    if arguments is None:
        arguments = ["none"] if new_paths or (options.modalities and finished) else ["supported"]
    pairs = parse_trajectories(arguments, list(header.rig), header.frames, directory)
    left_out = {n: reason for n, reason in header.left_out.items() if n in pairs.candidates}
    trajectories = finished | ({*new_paths, *pairs.explicit, *pairs.candidates} - left_out.keys())
    _check_modalities_have_files(modalities, trajectories)
    for spec in get_captured_specs(modalities):
        added = map(state.files.get_trajectory, trajectories - finished)
        if spec.name not in old.modalities or any(map(spec.has_files_for, added)):
            cause = f"would need {spec.name} that it lacks, and only its capture has them"
            remedy = "Add them with its `real4d generate` command"
            remedy += ", or pass moving --trajectories." if spec.name in old.modalities else "."
            raise Real4DError(directory, cause, remedy)

    entry = msgspec.structs.replace(old, modalities=modalities, left_out=old.left_out | left_out)
    if not _needs_rerendering(state, old, modalities):
        is_complete = old.complete and trajectories == finished and modalities == old.modalities
        return _Target(with_trajectories(entry, trajectories, is_complete), camera_paths=new_paths)
    _check_depth_verified(state, state.files.format_upgrade_remedy(old))
    command = format_command("index", state.files.root)
    remedy = f"Omit --modalities, or remove that file or its trajectory and run {command}."
    _check_unedited(state, _MODALITY_CHANGE, remedy)
    entry = with_trajectories(entry, trajectories, complete=False)
    return _Target(entry, is_staged=True, camera_paths=new_paths | old_paths)


def _is_entry_for_splats(entry: SceneInfo, header: SplatHeader) -> bool:
    declared = entry.frames, (entry.height, entry.width), entry.fps, entry.metres_per_unit
    return declared == (header.frames, header.size, header.fps, header.metres_per_unit)


def _resolve_render_modalities(
    requested: Collection[str] | None, files: SceneFiles, old: SceneInfo
) -> tuple[str, ...]:
    """Return the `requested` modalities or their default, plus the per-scene ones that exist."""
    if requested is None:
        if not select_specs(old.modalities):
            return _list_renderable_defaults(files.unrenderable)
        return parse_modalities([*old.modalities, *files.scene_modalities])
    modalities = parse_modalities([*parse_modalities(requested), *files.scene_modalities])
    return _extend_modalities(files, old.modalities, modalities) if files.finished else modalities


# Checks that both commands share


def _list_renderable_defaults(unrenderable: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in get_default_modalities() if name not in unrenderable)


def _needs_rerendering(state: SceneState, old: SceneInfo, modalities: Collection[str]) -> bool:
    """Return whether finished trajectories must be rendered again to have `modalities`."""
    is_changed = get_rendered_specs(modalities) != get_rendered_specs(old.modalities)
    return is_changed and bool(state.files.finished)


def _check_modalities_have_files(modalities: Collection[str], names: Collection[str]) -> None:
    """Require that `modalities` and the trajectories `names` leave each other some files."""
    if names and not get_rendered_specs(modalities):
        remedy = "Add images or depths, or pass --trajectories none."
        raise UsageError("--modalities", "leaves the trajectories without any frames", remedy)
    for spec in select_specs(modalities):
        if spec.is_static_only and all(map(is_moving_trajectory, names)):
            cause = f"{spec.name} exist only for static cameras, and no trajectory has one"
            raise UsageError("--modalities", cause, "Add identity to --trajectories.")


def _extend_modalities(
    files: SceneFiles, old: Collection[str], new: Collection[str]
) -> tuple[str, ...]:
    """Return the union of `old` and `new`. Raise if `new` omits any of `old` but confidence, which
    annotates the depths and is kept with them."""
    if dropped := [name for name in old if name not in (*new, CONFIDENCE.name)]:
        cause = f"has {', '.join(dropped)}, which --modalities omits"
        command = format_command("index", files.root)
        remedy = f"List every modality. To remove one, delete its files and run {command}."
        raise Real4DError(files.directory, cause, remedy)
    return parse_modalities({*old, *new})


def _check_renderable(files: SceneFiles, modalities: Collection[str], remedy: str) -> None:
    if missing := [name for name in modalities if name in files.unrenderable]:
        cause = f"its splats hold no {' or '.join(missing)}, since an earlier release wrote them"
        raise Real4DError(files.directory, cause, remedy)


def _check_depth_verified(state: SceneState, remedy: str) -> None:
    if state.has_unverified_depth:
        cause = "gains modalities only by rendering again, which would change its unverified depth"
        raise Real4DError(state.files.directory, cause, remedy)


def _check_unedited(state: SceneState, rerender_reason: str, remedy: str) -> None:
    if path := state.edited_path:
        cause = (
            f"was edited or added manually, and rendering again ({rerender_reason}) discards that"
        )
        raise Real4DError(path, cause, remedy)


def _check_capture_unedited(entry: SceneInfo, state: SceneState, is_replacing: bool) -> None:
    """Raise if a scene with the capture of `entry` was edited, since new output lacks the edits.

    With `is_replacing`, a changed file that was never accepted counts as corrupt, and is replaced.
    """
    for path, other in state.entries.items():
        is_target = path == state.scene_path
        if other.shares_capture(entry) or (is_target and not entry.frame_source_digests):
            check_no_edits(other, state.files.root / path, _IGNORE_EDITS_REMEDY)
            if is_target and not is_replacing and (edited_path := state.find_unaccepted_edit()):
                cause = "was edited, and new frames would restore what was edited out"
                raise Real4DError(edited_path, cause, _IGNORE_EDITS_REMEDY)


# From a target to steps


def _plan_steps(target: _Target, state: SceneState) -> ScenePlan:
    entry, request, model = target.entry, target.request, target.model
    output = state.staged.files if target.is_staged else state.files
    if target.is_staged:
        obsolete_paths, kept = _plan_staged_cleanup(target, state)
    else:
        obsolete_paths, kept = _plan_in_place_cleanup(entry, state), output

    # A staged `render` copies the scene's released splats, since it cannot compute them.
    had_released_splats = (kept if request else state.files).has_released_splats
    releases_splats = SPLATS.name in entry.modalities and not had_released_splats
    has_cached_splats = kept.has_model and kept.has_cached_splats
    installs_model = False
    if model and (model.cache.directory == output.cache.directory or not has_cached_splats):
        installs_model = True
        is_renderable = model.unrenderable.isdisjoint(entry.modalities)
        is_reusable = is_renderable if target.keeps_splats else not model.has_outdated_splats
        has_cached_splats = model.has_splats and is_reusable
    is_released = had_released_splats or releases_splats
    splats_path = replace(output, scene_modalities=(SPLATS.name,) * is_released).splats_path

    unfinished = [name for name in entry.trajectories if name not in kept.finished]
    photo_names = entry.trajectories if target.added_captured_modalities else unfinished
    captured_specs = get_captured_specs(entry.modalities)
    provisional = frozenset[str]()
    if request:  # rendering a scene again never removes one of its trajectories
        retained = kept.finished | (frozenset() if request.overwrite else state.files.finished)
        provisional = _list_provisional(request, entry.modalities, output) - retained
    return ScenePlan(
        scene_path=state.scene_path,
        entry=entry,
        request=request,
        model=model,
        is_staged=target.is_staged,
        output=output,
        test_scene=target.test_scene,
        provisional=provisional.intersection(unfinished),
        obsolete_paths=obsolete_paths,
        installs_model=installs_model,
        installs_model_splats=installs_model and has_cached_splats,
        reconstructs=request is not None and not (had_released_splats and has_cached_splats),
        photo_trajectories=[
            trajectory
            for trajectory in map(output.get_trajectory, photo_names)
            if any(spec.has_files_for(trajectory) for spec in captured_specs)
        ],
        releases_splats=releases_splats,
        pending_modalities=target.added_captured_modalities | {*[SPLATS.name] * releases_splats},
        render_tasks=[
            RenderTask(
                root=output.root,
                trajectory=output.get_trajectory(name),
                modalities=entry.modalities,
                splats_path=splats_path,
                counts_path=output.cache.get_counts_path(name),
                camera_path=target.camera_paths.get(name),
            )
            for name in unfinished
        ],
    )


def _plan_in_place_cleanup(entry: SceneInfo, state: SceneState) -> list[Path]:
    """Return the paths of unfinished trajectories, and of checkpoints for another recipe."""
    old, files = state.entry, state.files
    paths = [
        files.root / path
        for name in (old.trajectories if old and not old.complete else ())
        if name not in files.finished
        for path in list_possible_trajectory_paths(files.get_trajectory(name))
    ]
    if old is None or extract_recipe(old.settings) != extract_recipe(entry.settings):
        paths.append(files.cache.training_directory)
    return paths


def _plan_staged_cleanup(target: _Target, state: SceneState) -> tuple[list[Path], SceneFiles]:
    """Return the staged paths that `target` would not reproduce, and the files that remain."""
    (files, settings, modalities), entry = state.staged, target.entry
    is_same_recipe = extract_recipe(settings) == extract_recipe(entry.settings)
    if not (is_same_recipe and _is_staged_model_reusable(target, state)):
        return [files.root], SceneFiles(files.root, files.scene_path)
    if (settings, modalities) != (entry.settings, entry.modalities):
        paths = [files.directory / name for name in list_release_directories()]
        return paths, replace(files, finished=frozenset(), scene_modalities=())
    return [], files


def _is_staged_model_reusable(target: _Target, state: SceneState) -> bool:
    """Return whether the staged model and splats, if any, are those that `target` would use."""
    files = state.staged.files
    if target.request is None:
        return files.has_same_splats(state.files)
    if not target.keeps_splats and files.has_outdated_splats:
        return False
    if files.method_version is None:
        return not files.has_splats
    if target.model:
        return files.has_same_model(target.model.cache)
    return files.method_version == METHOD_VERSION
