"""The formats of earlier releases, and their conversion. Only `scene_state` uses this module."""

from pathlib import Path

import msgspec
import numpy as np

from real4d_hf.core.errors import build_version_error
from real4d_hf.core.files import read_json
from real4d_hf.format.codecs import MILLIMETERS_PER_METER
from real4d_hf.format.manifest import Positive, SceneInfo
from real4d_hf.format.modalities import MODALITIES, SPLATS, needs_confidence, needs_motion
from real4d_hf.format.splat_file import MOTION_VERSION
from real4d_hf.generation.pipeline.reconstruct import ReconstructionInputs
from real4d_hf.generation.pipeline.scene_cache import (
    FORMAT_VERSION,
    ReconstructionRecord,
    SceneCache,
    extract_recipe,
)
from real4d_hf.generation.quality import choose_scale
from real4d_hf.generation.render import open_splats


class RecordVersion1(msgspec.Struct):
    """A record of format version 1, whose rig is the capture's and recipe the manifest's."""

    metres_per_unit: Positive
    depth_range_mm: tuple[int, int]
    quality: dict[str, float]
    camera_warnings: dict[str, str]
    method: int = 0


class _RecordHeader(msgspec.Struct):
    format_version: int


def read_versioned_record(cache_directory: Path) -> ReconstructionRecord | RecordVersion1 | None:
    """Return the record in `cache_directory` as stored, or None if it has no finished model."""
    cache = SceneCache(cache_directory)
    if not cache.has_model():
        return None
    version = read_json(cache.record_path, _RecordHeader).format_version
    if version > FORMAT_VERSION:
        raise build_version_error(cache.record_path)
    return read_json(cache.record_path, RecordVersion1) if version == 1 else cache.read_record()


def migrate_record(
    record: ReconstructionRecord | RecordVersion1,
    entry: SceneInfo | None,
    inputs: ReconstructionInputs,
) -> ReconstructionRecord | None:
    """Return `record` in the current format, or None if its model was not trained from `inputs`.

    `entry` is the manifest entry of the scene that has the record.
    """
    recipe = inputs.build_recipe()
    if isinstance(record, ReconstructionRecord):
        return record if record.recipe == recipe else None
    if entry is None or extract_recipe(entry.settings) != recipe:
        return None
    near, far = np.divide(record.depth_range_mm, record.metres_per_unit * MILLIMETERS_PER_METER)
    was_metric = entry.settings.get("metres_per_unit")
    scale = choose_scale(np.geomspace(near, far)) if was_metric else record.metres_per_unit
    return inputs.build_record(
        method=record.method,
        depth_range=(float(near), float(far)),
        natural_scale=scale,
        quality=record.quality,
        camera_warnings=record.camera_warnings,
    )


def migrate_modalities(entry: SceneInfo) -> tuple[str, ...]:
    """Return the modalities of `entry`, plus splats if the scene predates them.

    The release that did not verify depth had no splats, so their absence was not a choice.
    """
    predates_splats = entry.list_unverified_trajectories()
    return (*entry.modalities, SPLATS.name) if predates_splats else entry.modalities


def are_splats_outdated(splats_path: Path) -> bool:
    """Return whether the splats at `splats_path` would gain from verifying their model again."""
    if list_unrenderable_modalities(splats_path):
        return True
    return splats_path.exists() and open_splats(splats_path).header.motion_version < MOTION_VERSION


def list_unrenderable_modalities(splats_path: Path) -> frozenset[str]:
    """Return the modalities that need more than an earlier release stored at `splats_path`."""
    if not splats_path.exists():
        return frozenset()
    header = open_splats(splats_path).header
    return frozenset(
        name
        for name in MODALITIES
        if (needs_motion([name]) and header.track_count is None)
        or (needs_confidence([name]) and not header.has_confidence)
    )
