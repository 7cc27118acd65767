"""The state of one scene on disk, which is all that the planner knows of the dataset.

It is read under the scene's lock and before anything is written. Whatever is expensive to read, or
may be corrupt, is read on first use, so that a request pays and fails only for what it needs.
"""

import filecmp
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from real4d_hf.core.errors import Real4DError
from real4d_hf.core.files import read_bytes, read_json
from real4d_hf.format import modalities
from real4d_hf.format.checksums import compute_digest
from real4d_hf.format.layout import CACHE_DIRECTORY, Trajectory, is_system_file
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.format.modalities import SPLATS
from real4d_hf.format.splat_file import SplatFile
from real4d_hf.format.summary import format_recheck_remedy
from real4d_hf.generation.capture import frame_cache
from real4d_hf.generation.pipeline import migrations
from real4d_hf.generation.pipeline.reconstruct import ReconstructionInputs
from real4d_hf.generation.pipeline.scene_cache import (
    METHOD_VERSION,
    ReconstructionRecord,
    SceneCache,
)
from real4d_hf.generation.render import open_splats
from real4d_hf.release.transaction import STAGED_SCENE, DatasetTransaction
from real4d_hf.splats.model_file import load_model
from real4d_hf.splats.paths import CameraPath
from real4d_hf.storage import Storage, integrity
from real4d_hf.storage.splat_identity import check_splats_identity

STAGED_SETTINGS_NAME = "settings.json"
"""The file in a staging root that has the settings and modalities of the staged scene."""


@dataclass(frozen=True)
class SceneFiles:
    """The files of the scene at `root / scene_path`. The defaults describe an empty directory."""

    root: Path
    scene_path: str
    finished: frozenset[str] = frozenset()
    """The names of the finished trajectories."""
    scene_modalities: tuple[str, ...] = ()
    """The names of the per-scene modalities whose file exists."""
    has_model: bool = False
    has_cached_splats: bool = False

    @classmethod
    def from_storage(cls, storage: Storage, scene_path: str) -> Self:
        root, cache = storage.root, SceneCache(storage.root / scene_path / CACHE_DIRECTORY)
        finished = frozenset(t.name for t in storage.list_finished_trajectories(scene_path))
        specs = modalities.get_scene_specs()
        names = tuple(spec.name for spec in specs if (root / spec.get_path(scene_path)).exists())
        return cls(root, scene_path, finished, names, cache.has_model(), cache.splats_path.exists())

    @property
    def directory(self) -> Path:
        return self.root / self.scene_path

    @cached_property
    def cache(self) -> SceneCache:
        return SceneCache(self.directory / CACHE_DIRECTORY)

    @property
    def has_released_splats(self) -> bool:
        return SPLATS.name in self.scene_modalities

    @property
    def has_splats(self) -> bool:
        return self.has_released_splats or self.has_cached_splats

    @property
    def splats_path(self) -> Path:
        """The released splats, or the cached ones for a scene that does not release any."""
        released_path = self.root / SPLATS.get_path(self.scene_path)
        return released_path if self.has_released_splats else self.cache.splats_path

    def compute_splats_digest(self) -> str | None:
        """Return the SHA-256 of the file at `splats_path`, or None if the scene has no splats."""
        if not self.has_splats:
            return None
        return compute_digest(read_bytes(self.splats_path, SPLATS.max_bytes))

    @cached_property
    def unrenderable(self) -> frozenset[str]:
        """The modalities that the scene's splats are too old to render."""
        return migrations.list_unrenderable_modalities(self.splats_path)

    @cached_property
    def has_outdated_splats(self) -> bool:
        """Whether the scene's splats are `unrenderable`, or hold an earlier method's motion."""
        return migrations.are_splats_outdated(self.splats_path)

    @cached_property
    def left_out(self) -> dict[str, str]:
        """The pairs that the scene's splats do not support, with the reason."""
        return open_splats(self.splats_path).header.left_out

    @cached_property
    def method_version(self) -> int | None:
        """The `METHOD_VERSION` that trained the cached model, or None without a model."""
        record = migrations.read_versioned_record(self.cache.directory)
        return record.method if record else None

    @cached_property
    def decoded_frame_bytes(self) -> int:
        paths = self.cache.training_directory.glob(f"*{frame_cache.FRAME_FILE_SUFFIX}")
        return sum(path.stat().st_size for path in paths)

    def get_trajectory(self, name: str) -> Trajectory:
        return Trajectory.from_scene_path(self.scene_path, name)

    def format_upgrade_remedy(self, entry: SceneInfo) -> str:
        """Return how the scene `entry` gets the splats and frames of the current release."""
        if self.has_model:
            return format_recheck_remedy(self.scene_path, entry, self.root)
        remedy = format_recheck_remedy(self.scene_path, entry, None)
        return f"{remedy} If the model was deleted, pass --overwrite instead, which trains again."

    def has_same_splats(self, other: "SceneFiles") -> bool:
        return self.has_splats and filecmp.cmp(self.splats_path, other.splats_path, shallow=False)

    def has_same_model(self, cache: SceneCache) -> bool:
        return filecmp.cmp(self.cache.model_path, cache.model_path, shallow=False)


class CachedModel(NamedTuple):
    """A valid model in the `cache` of some scene, with its `record` in the current format."""

    cache: SceneCache
    record: ReconstructionRecord
    is_migrated: bool
    """Whether the stored record has an earlier format."""
    has_splats: bool
    unrenderable: frozenset[str]
    """The modalities that the cached splats cannot render."""
    has_outdated_splats: bool


class StagedScene(NamedTuple):
    """The output of an interrupted replacement, which is empty if there was none."""

    files: SceneFiles
    settings: dict[str, Any]
    modalities: tuple[str, ...]


class SceneState:
    """A read-only snapshot of the scene at `scene_path`. The dataset need not exist yet."""

    def __init__(self, transaction: DatasetTransaction, scene_path: str) -> None:
        self._storage, self.entries = Storage(transaction.root), transaction.read_scenes()
        self._staging_root = transaction.get_staging_root(scene_path)
        self.scene_path = scene_path
        self.entry = entry = self.entries.get(scene_path)
        self.files = SceneFiles.from_storage(self._storage, scene_path)
        self.has_unverified_depth = bool(entry and entry.list_unverified_trajectories())
        self.migrated_modalities = migrations.migrate_modalities(entry) if entry else ()

    @cached_property
    def staged(self) -> StagedScene:
        path = self._staging_root / STAGED_SETTINGS_NAME
        settings = read_json(path, dict[str, Any]) if path.exists() else {}
        names = tuple(settings.pop("modalities", ()))
        files = SceneFiles.from_storage(Storage(self._staging_root), STAGED_SCENE)
        return StagedScene(files, settings, names)

    @cached_property
    def has_checkpoint(self) -> bool:
        return bool(self.files.cache.list_checkpoint_paths())

    @cached_property
    def has_release_files(self) -> bool:
        """Whether a release directory has any file, finished or not."""
        names = modalities.list_release_directories()
        return any(any((self.files.directory / name).glob("*")) for name in names)

    @cached_property
    def camera_paths(self) -> dict[str, CameraPath]:
        """The cameras of the finished `path_*` trajectories, by name."""
        paths = {}
        for trajectory in map(self.files.get_trajectory, sorted(self.files.finished)):
            if trajectory.endpoints is None:
                track = self._storage.read_cameras(trajectory)
                paths[trajectory.name] = CameraPath(track.intrinsics, track.c2w)
        return paths

    @cached_property
    def edited_path(self) -> str | None:
        """The first file that was edited or added manually, or None. It hashes every frame."""
        storage, entry, files = self._storage, self.entry, self.files
        assert entry is not None
        if edited_names := files.finished.intersection(entry.edited):
            return storage.get_absolute_path(f"{self.scene_path}/{min(edited_names)}")
        expected = {p for s in modalities.get_scene_specs() for p in s.list_paths(self.scene_path)}
        for trajectory in map(files.get_trajectory, entry.trajectories):
            specs = modalities.select_specs(entry.modalities, trajectory)
            expected.update(
                modalities.list_trajectory_files(trajectory, specs, entry.frames, is_pack=False),
                # The preview video of a deleted modality may remain.
                modalities.list_standalone_files(trajectory, modalities.get_trajectory_specs()),
            )
        for directory_name in modalities.list_release_directories():
            for parent, _, names in os.walk(files.directory / directory_name):
                for path in (Path(parent, name) for name in names if not is_system_file(name)):
                    if path.relative_to(files.root).as_posix() not in expected:
                        return str(path)
        for trajectory in map(files.get_trajectory, sorted(files.finished)):
            actual = integrity.compute_file_digests(storage, trajectory)
            recorded = integrity.read_recorded_digests(storage, trajectory)
            if mismatches := integrity.find_digest_mismatches(actual, recorded):
                return storage.get_absolute_path(mismatches[0])
        return None

    def find_unaccepted_edit(self) -> str | None:
        """Return the first file that was written after its checksum and differs from it.

        Unlike `edited_path`, it reads only the files that have a later modification time.
        """
        root = self.files.root
        for trajectory in map(self.files.get_trajectory, sorted(self.files.finished)):
            if recorded := integrity.read_recorded_digests(self._storage, trajectory):
                recorded_ns = (root / trajectory.checksums_path).stat().st_mtime_ns
                for name, digest in recorded.items():
                    path = root / name
                    is_newer = path.is_file() and path.stat().st_mtime_ns >= recorded_ns
                    if is_newer and compute_digest(read_bytes(path)) != digest:
                        return str(path)
        return None

    def check_released_splats(self) -> None:
        """Raise if the scene has released splats that are corrupt or belong to another scene."""
        if self.files.has_released_splats:
            integrity.read_splats(self._storage, self.scene_path)

    def find_model(self, inputs: ReconstructionInputs, is_replacing: bool) -> CachedModel | None:
        """Return a model trained from `inputs`, from this scene's cache or else any other's.

        A corrupt model in this scene's cache is an error. With `is_replacing` it is skipped, and so
        is any model of an earlier `METHOD_VERSION`.
        """
        root = self.files.root
        directories = root.glob(f"*/*/{CACHE_DIRECTORY}")
        other_paths = sorted(path.parent.relative_to(root).as_posix() for path in directories)
        for scene_path in dict.fromkeys([self.scene_path, *other_paths]):
            try:
                if model := self._read_model(scene_path, inputs, is_replacing):
                    return model
            except Real4DError:
                if scene_path == self.scene_path and not is_replacing:
                    raise
        return None

    def _read_model(
        self, scene_path: str, inputs: ReconstructionInputs, require_current_method: bool
    ) -> CachedModel | None:
        cache = SceneCache(self.files.root / scene_path / CACHE_DIRECTORY)
        if (stored_record := migrations.read_versioned_record(cache.directory)) is None:
            return None
        record = migrations.migrate_record(stored_record, self.entries.get(scene_path), inputs)
        if record is None or (require_current_method and record.method != METHOD_VERSION):
            return None
        load_model(cache.model_path, torch.device("cpu"))  # raises if it is corrupt
        if has_splats := cache.has_splats():
            open_splats(cache.splats_path).validate_arrays()
        unrenderable = migrations.list_unrenderable_modalities(cache.splats_path)
        is_migrated, is_outdated = (
            record is not stored_record,
            migrations.are_splats_outdated(cache.splats_path),
        )
        return CachedModel(cache, record, is_migrated, has_splats, unrenderable, is_outdated)


def read_scene_splats(storage: Storage, scene_path: str) -> SplatFile:
    """Return the scene's released splats, or else its cached ones. Both must belong to it."""
    files = SceneFiles.from_storage(storage, scene_path)
    if files.has_released_splats or not files.has_cached_splats:
        return integrity.read_splats(storage, scene_path)
    data = read_bytes(files.splats_path, SPLATS.max_bytes)
    splats = SplatFile(data, str(files.splats_path))
    check_splats_identity(storage, scene_path, splats, compute_digest(data))
    return splats
