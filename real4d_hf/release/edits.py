"""Acceptance of manually edited files, and regeneration of the files derived from them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np

from real4d_hf.core.arrays import Array
from real4d_hf.core.console import log_info
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.files import MAX_JSON_BYTES, read_bytes
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.core.writing import replace_atomically, write_atomic
from real4d_hf.format.camera_files import (
    VALID_DEPTH_KEY,
    VALID_IMAGE_KEY,
    compute_valid_fraction,
    replace_valid_fractions,
)
from real4d_hf.format.confidence import compute_image_fraction, reconcile_with_depth
from real4d_hf.format.images import estimate_depth_range
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.format.modalities import (
    CONFIDENCE,
    DEPTHS,
    IMAGES,
    get_frame_specs,
    get_trajectory_file_specs,
)
from real4d_hf.format.modality_spec import FrameArrays, FrameModalitySpec
from real4d_hf.geometry.motion import PinholeCamera
from real4d_hf.release.finalize import find_scene_files, write_checksums
from real4d_hf.release.photo_masks import find_lost_masks, restore_masks
from real4d_hf.release.progress import map_with_progress
from real4d_hf.release.transaction import DatasetTransaction
from real4d_hf.release.writer import list_videos, write_videos
from real4d_hf.storage import Storage
from real4d_hf.storage.integrity import (
    compute_file_digests,
    find_digest_mismatches,
    read_recorded_digests,
)

_MAX_LOGGED_PATHS = 10


def accept_edited_files(transaction: DatasetTransaction) -> None:
    """Update the previews, confidence, valid fractions and checksums of each edited trajectory."""
    storage = transaction.open_storage()
    if storage.is_pack:
        raise Real4DError(storage.root, "is a pack, whose files cannot be edited", "Unpack it.")

    def find_edited_paths(trajectory: Trajectory) -> list[str]:
        """Return the files that differ from their checksums, or all files if there are none."""
        actual = compute_file_digests(storage, trajectory)
        recorded = read_recorded_digests(storage, trajectory)
        return find_digest_mismatches(actual, recorded) if recorded else list(actual)

    edited_paths = map_with_progress("Hashing", find_edited_paths, storage.list_trajectories())
    edits = [_TrajectoryEdit(storage, t, paths) for t, paths in edited_paths.items() if paths]
    for edit in edits:
        edit.check_decodable()
    masks = {edit: find_lost_masks(storage, edit.trajectory, edit.paths) for edit in edits}
    for edit in edits:
        transaction.mark_frames_changed()
        trajectory = edit.trajectory
        scene = transaction.read_scenes()[trajectory.scene_path]
        scene.edited = sorted({*scene.edited, trajectory.name})
        transaction.update_scenes({trajectory.scene_path: scene})
        restore_masks(storage, masks[edit])
        edit.regenerate_previews()
        edit.reconcile_confidence()
        edit.update_fractions(DEPTHS, VALID_DEPTH_KEY, compute_valid_fraction)
        edit.update_fractions(CONFIDENCE, VALID_IMAGE_KEY, compute_image_fraction)
        write_checksums(storage.root, trajectory, compute_file_digests(storage, trajectory))
        if len(edit.paths) > _MAX_LOGGED_PATHS:
            log_info(f"Accepted {len(edit.paths):,} files of {trajectory}")
        else:
            for path in edit.paths:
                log_info(f"Accepted {path}")
    for scene_path in sorted({edit.trajectory.scene_path for edit in edits}):
        for file in find_scene_files(storage, scene_path):
            log_info(
                f"{file.path} still shows the scene as it was before these edits, "
                "so it is no longer rendered, packed or uploaded by default."
            )


class _TrajectoryEdit:
    """The edited files, `paths`, of one trajectory."""

    def __init__(self, storage: Storage, trajectory: Trajectory, paths: list[str]) -> None:
        self.trajectory, self.paths = trajectory, paths
        self._storage, self._specs = storage, storage.get_modality_specs(trajectory)
        scene = storage.get_scene_info(trajectory.scene_path)
        assert scene is not None
        self._scene: SceneInfo = scene
        self._size, self._cameras = (scene.height, scene.width), storage.read_cameras(trajectory)
        # Every stored per-frame modality has a key, even if none of its frames was edited.
        self._edited_indices = {s: self._find_indices(s) for s in get_frame_specs(self._specs)}

    def check_decodable(self) -> None:
        """Raise if an edited file cannot be decoded, so that corruption is never accepted."""
        for spec in get_trajectory_file_specs(self._specs):
            path = self._storage.get_absolute_path(spec.get_path(self.trajectory))
            spec.check(self._storage.read_file(self.trajectory, spec, 0), path, self._scene.frames)
        for frame_spec, indices in self._edited_indices.items():
            for index in indices:
                self._decode_frame(frame_spec, index)

    def regenerate_previews(self) -> None:
        """Regenerate each preview of an edited frame, even one that was edited too."""
        root = self._storage.root
        for spec in self._edited_indices:
            if spec.preview_source:
                for index in self._edited_indices.get(spec.preview_source, []):
                    data = spec.codec.encode(self._derive_frame(spec, index))
                    write_atomic(root / spec.get_path(self.trajectory, index), data)
        with ExitStack() as stack:
            videos = {
                stack.enter_context(replace_atomically(root / path)): video
                for path, video in list_videos(self.trajectory, self._specs).items()
                if self._is_affected(video.source)
            }
            frames = self._iterate_frames([video.source for video in videos.values()])
            write_videos(videos, frames, self._size, self._scene.fps)

    def reconcile_confidence(self) -> None:
        """Make the confidence of each edited frame 0 exactly where its depth is 0."""
        if not {CONFIDENCE, DEPTHS} <= self._edited_indices.keys():
            return
        for index in sorted({*self._edited_indices[DEPTHS], *self._edited_indices[CONFIDENCE]}):
            stored = self._decode_frame(CONFIDENCE, index)
            packed = reconcile_with_depth(stored, self._decode_frame(DEPTHS, index))
            if not np.array_equal(packed, stored):
                path = self._storage.root / CONFIDENCE.get_path(self.trajectory, index)
                write_atomic(path, CONFIDENCE.codec.encode(packed))

    def update_fractions(
        self, spec: FrameModalitySpec, key: str, compute_fraction: Callable[[Array], float]
    ) -> None:
        """Recompute the camera file's `key` from the files of `spec` that may have changed.

        An undeclared fraction stays undeclared, because adding one marks the depth as verified.
        """
        if spec not in self._specs:
            return
        storage, trajectory, cameras = self._storage, self.trajectory, self._cameras
        declared = getattr(cameras, key)

        def measure_fraction(index: int) -> float:
            file = storage.read_frame_file(trajectory, spec, index, cameras.size)
            return compute_fraction(spec.decode_file(file))

        is_camera_edit = trajectory.cameras_path in self.paths
        candidates = range(self._scene.frames) if is_camera_edit else self._edited_indices[spec]
        indices = [index for index in candidates if not np.isnan(declared[index])]
        measured = zip(indices, map_in_threads(measure_fraction, indices), strict=True)
        if changed := {i: value for i, value in measured if value != declared[i]}:
            data = read_bytes(path := storage.root / trajectory.cameras_path, MAX_JSON_BYTES)
            write_atomic(path, replace_valid_fractions(data, key, changed, str(path)))

    def _find_indices(self, spec: FrameModalitySpec) -> list[int]:
        paths, edited = spec.list_paths(self.trajectory, self._scene.frames), set(self.paths)
        return [index for index, path in enumerate(paths) if path in edited]

    def _is_affected(self, spec: FrameModalitySpec | None) -> bool:
        if spec is None:
            return False
        return bool(self._edited_indices.get(spec)) or self._is_affected(spec.preview_source)

    def _iterate_frames(self, specs: list[FrameModalitySpec]) -> Iterator[list[Array]]:
        for index in range(self._scene.frames):
            yield [
                self._decode_frame(spec, index)
                if spec in self._edited_indices
                else self._derive_frame(spec, index)
                for spec in specs
            ]

    def _decode_frame(self, spec: FrameModalitySpec, index: int) -> Array:
        file = self._storage.read_frame_file(self.trajectory, spec, index, self._size)
        return spec.decode_file(file)

    def _derive_frame(self, spec: FrameModalitySpec, index: int) -> Array:
        """Compute frame `index` of `spec` from stored files. Absent images and depth are zero."""
        arrays: dict[str, Array] = {
            IMAGES.column: np.zeros((*self._size, 3), np.uint8),
            DEPTHS.column: np.zeros(self._size, np.uint16),
        }
        for source in self._edited_indices:
            if source in (IMAGES, DEPTHS, spec.preview_source):
                arrays[source.column] = self._decode_frame(source, index)
        depth_range_mm = self._scene.depth_range_mm or estimate_depth_range(arrays[DEPTHS.column])
        camera = PinholeCamera(self._cameras.intrinsics[index], self._cameras.c2w[index])
        assert spec.derive
        return spec.derive(FrameArrays(**arrays, depth_range_mm=depth_range_mm, camera=camera))
