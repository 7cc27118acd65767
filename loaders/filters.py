"""The datasets' filters by split, by verified depth and by `min_valid`."""

from collections.abc import Collection

import numpy as np

from real4d_hf.core.arrays import Bool
from real4d_hf.core.errors import Real4DError, UsageError
from real4d_hf.format.layout import (
    SPLITS,
    TEST,
    TRAIN,
    Trajectory,
)
from real4d_hf.format.modalities import DEPTHS
from real4d_hf.format.summary import describe_unverified_depth
from real4d_hf.loaders.reader import FrameReader
from real4d_hf.storage import Storage
from real4d_hf.storage.selection import filter_by_split

_ALL_SPLITS = "all"


def select_split(
    storage: Storage, trajectories: list[Trajectory], split: str | None
) -> list[Trajectory]:
    """Return the `trajectories` in `split`, which is the train split if it is None."""
    if split not in (None, _ALL_SPLITS, *SPLITS):
        remedy = f"Pass one of {[*SPLITS, _ALL_SPLITS]}."
        raise UsageError("split", f"there is no split {split!r}", remedy)
    if split is None and all(storage.get_split(t) == TEST for t in trajectories):
        cause = "the selection has only test scenes or held-out cameras, and the default is train"
        raise Real4DError(storage.root, cause, 'Pass split="test" or split="all".')
    return filter_by_split(storage, trajectories, None if split == _ALL_SPLITS else split or TRAIN)


def exclude_unverified(reader: FrameReader, trajectories: list[Trajectory]) -> list[Trajectory]:
    """Return the `trajectories` without unverified depth. An empty result is an error."""
    if verified := [t for t in trajectories if not reader.has_unverified_depth(t)]:
        return verified
    storage, scene_path = reader.storage, trajectories[0].scene_path
    info = storage.get_scene_info(scene_path)
    warning = info and describe_unverified_depth(scene_path, info, storage.tree_root)
    cause = "the selection has only unverified depth, which is excluded by default"
    remedy = 'Pass include_unverified=True, or modalities=["image"].'
    if warning:
        cause, remedy = f"{cause}: {warning.cause}", f"{remedy} {warning.remedy}"
    raise Real4DError(storage.get_absolute_path(scene_path), cause, remedy)


def compute_frame_masks(
    reader: FrameReader, trajectories: Collection[Trajectory], min_valid: float
) -> dict[Trajectory, Bool]:
    """Return the mask of frames that pass `min_valid` for each of `trajectories`.

    A frame without a recorded valid_depth raises an error, because it can neither pass nor fail.
    """
    from real4d_hf.storage.tables import iterate_valid_fractions  # pyarrow is slow to load.

    storage, masks = reader.storage, {}
    loads_depth = "depth" in reader.resolve_modalities(list(trajectories))
    if without_cameras := [t for t in trajectories if not reader.has_camera_file(t)]:
        cause = "has no camera files with valid_depth, so min_valid cannot filter its frames"
        remedy = "Omit min_valid, and filter the rendered samples by their valid_depth."
        raise Real4DError(storage.get_absolute_path(min(without_cameras).scene_path), cause, remedy)
    for trajectory, fractions in iterate_valid_fractions(storage, trajectories):
        if loads_depth and DEPTHS not in reader.get_available_specs(trajectory):
            masks[trajectory] = np.zeros(len(fractions), bool)  # Its samples have no valid depth.
        elif np.isnan(fractions).any():
            raise _build_missing_fraction_error(storage, trajectory)
        else:
            masks[trajectory] = fractions >= min_valid
    return masks


def _build_missing_fraction_error(storage: Storage, trajectory: Trajectory) -> Real4DError:
    cause = "does not record valid_depth for every frame, so min_valid cannot filter them"
    remedy = "Select other scenes or trajectories, or omit min_valid."
    scene_path = trajectory.scene_path
    info = storage.get_scene_info(scene_path)
    if info and (warning := describe_unverified_depth(scene_path, info, storage.tree_root)):
        cause, remedy = f"{cause}: {warning.cause}", f"{remedy} {warning.remedy}"
    return Real4DError(storage.get_absolute_path(trajectory.cameras_path), cause, remedy)
