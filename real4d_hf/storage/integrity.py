"""Verifies files against their checksums, and computes fingerprints for cache invalidation."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from real4d_hf.core.errors import Real4DError, format_command
from real4d_hf.core.files import MAX_JSON_BYTES, RESTORE_REMEDY, read_bytes, read_optional_file
from real4d_hf.format.checksums import compute_digest, decode_checksums
from real4d_hf.format.layout import READY_DIRECTORY, STAGING_DIRECTORY, TRAIN, Trajectory
from real4d_hf.format.modalities import SPLATS, get_modality_names
from real4d_hf.format.modality_spec import SceneModalitySpec
from real4d_hf.format.splat_file import SplatFile, SplatHeader
from real4d_hf.format.summary import format_recheck_remedy
from real4d_hf.storage.scene_ids import SCENE_ID_NAME
from real4d_hf.storage.splat_identity import check_splats_identity
from real4d_hf.storage.tree import Storage


def compute_file_digests(storage: Storage, trajectory: Trajectory) -> dict[str, str]:
    """Return the SHA-256 of each released file of `trajectory`, by its path in a tree."""
    frame_count, cameras_path = storage.get_frame_count(trajectory), trajectory.cameras_path
    digests = {
        path: compute_digest(storage.read_file(trajectory, spec, index))
        for spec in storage.get_modality_specs(trajectory)
        for index, path in enumerate(spec.list_paths(trajectory, frame_count))
    }
    return digests | {cameras_path: compute_digest(read_bytes(storage.root / cameras_path))}


def read_recorded_digests(storage: Storage, trajectory: Trajectory) -> dict[str, str]:
    """Return the digests in the checksum file of `trajectory`, or none if that file is absent."""
    path = trajectory.checksums_path
    data = read_optional_file(storage.root / path) or b""
    return decode_checksums(trajectory.scene_path, data, path)


def find_digest_mismatches(actual: Mapping[str, str], expected: Mapping[str, str]) -> list[str]:
    """Return the paths that `actual` and `expected` both list with different digests."""
    return [path for path, digest in actual.items() if expected.get(path, digest) != digest]


def check_digests(storage: Storage, trajectory: Trajectory, actual: Mapping[str, str]) -> None:
    """Raise an error if a digest in `actual` differs from the checksum file of `trajectory`."""
    if mismatches := find_digest_mismatches(actual, read_recorded_digests(storage, trajectory)):
        path = storage.get_absolute_path(mismatches[0])
        raise Real4DError(path, "does not match its checksum", format_mismatch_remedy(storage))


def compute_verified_digests(storage: Storage, trajectory: Trajectory) -> dict[str, str]:
    digests = compute_file_digests(storage, trajectory)
    check_digests(storage, trajectory, digests)
    return digests


def format_mismatch_remedy(storage: Storage) -> str:
    if storage.is_pack:
        return "Download or pack it again, with --overwrite. To edit a frame, unpack first."
    command = format_command("index", storage.root, "--accept-edits")
    return f"If you edited it on purpose, run {command}; if not, restore it."


def compute_fingerprint(storage: Storage, trajectories: Sequence[Trajectory]) -> str:
    """Hash all inputs of the `load_dataset` rows of `trajectories`. Indexes store the result."""
    hasher = hashlib.sha256(str(storage.camera_convention).encode())
    for trajectory in trajectories:
        names = get_modality_names(storage.get_modality_specs(trajectory))
        hasher.update(msgspec.json.encode((trajectory, storage.is_metric(trajectory), names)))
        scene = storage.get_scene_info(trajectory.scene_path)
        labels = (scene and scene.split) or TRAIN, storage.get_caption(trajectory)
        if labels != (TRAIN, ""):
            hasher.update(msgspec.json.encode(labels))
        hasher.update(read_bytes(storage.root / trajectory.cameras_path, MAX_JSON_BYTES))
        if storage.is_pack:
            hasher.update(read_bytes(storage.root / trajectory.offsets_path, MAX_JSON_BYTES))
    return hasher.hexdigest()[:16]


def compute_content_token(storage: Storage, trajectories: Sequence[Trajectory]) -> str:
    """Return a hash that distinguishes datasets with the same cameras but different images."""
    hasher = hashlib.sha256(msgspec.json.encode(storage.known_scene_ids))
    for trajectory in trajectories:
        hasher.update(read_optional_file(storage.root / trajectory.checksums_path) or b"")
    return hasher.hexdigest()[:16]


def find_interrupted_replacements(root: Path) -> list[str]:
    """Return the paths of the scenes in `root` whose directory swap has begun but not ended."""
    records = root.glob(f"*/*/{STAGING_DIRECTORY}/{READY_DIRECTORY}/{SCENE_ID_NAME}")
    return sorted(path.parents[2].relative_to(root).as_posix() for path in records)


def check_no_interrupted_replacement(storage: Storage) -> None:
    """Raise if a scene is partly replaced, since a reader would omit it without an error."""
    for path in filter(storage.is_scene_directory, find_interrupted_replacements(storage.root)):
        remedy = f"Unless a command is running, run {format_command('index', storage.root)}."
        raise Real4DError(storage.root / path, "its replacement is unfinished", remedy)


def find_scenes_with_splats(storage: Storage) -> set[str]:
    """Return the paths of the scenes that have a splat file, regardless of the manifest."""
    files = storage.root.glob(SPLATS.get_path("*/*"))
    return set(filter(storage.is_scene_directory, ("/".join(file.parts[-4:-2]) for file in files)))


def read_verified_scene_file(
    storage: Storage, scene_path: str, spec: SceneModalitySpec = SPLATS
) -> bytes:
    """Return the per-scene file of `spec`. Raise if it fails its checksum or is another scene's."""
    path, checksums_path = spec.get_path(scene_path), spec.get_checksums_path(scene_path)
    data = storage.read_scene_file(scene_path, spec)
    digest, location = compute_digest(data), storage.get_absolute_path(path)
    if (checksums := read_optional_file(storage.root / checksums_path)) is not None:
        checksums_path = storage.get_absolute_path(checksums_path)
        digests = decode_checksums(scene_path, checksums, checksums_path)
        if path not in digests:
            raise Real4DError(checksums_path, f"does not list the {spec.name}", RESTORE_REMEDY)
        if digests[path] != digest:
            raise Real4DError(location, "does not match its checksum", RESTORE_REMEDY)
    if spec is SPLATS:
        check_splats_identity(storage, scene_path, SplatFile(data, location), digest)
    return data


def read_splats(storage: Storage, scene_path: str) -> SplatFile:
    """Return the verified splats of `scene_path`. Only their header is decoded."""
    path = storage.get_absolute_path(SPLATS.get_path(scene_path))
    return SplatFile(read_verified_scene_file(storage, scene_path), path)


def check_splats_have_motion(storage: Storage, scene_path: str, header: SplatHeader) -> None:
    if header.track_count is None:
        raise _build_outdated_splats_error(storage, scene_path, "motion")


def check_splats_have_confidence(storage: Storage, scene_path: str, header: SplatHeader) -> None:
    if not header.has_confidence:
        raise _build_outdated_splats_error(storage, scene_path, "confidence")


def _build_outdated_splats_error(storage: Storage, scene_path: str, missing: str) -> Real4DError:
    cause = f"its splats hold no {missing}, since an earlier release wrote them"
    scene = storage.get_scene_info(scene_path)
    remedy = format_recheck_remedy(scene_path, scene, storage.tree_root)
    return Real4DError(storage.get_absolute_path(scene_path), cause, remedy)
