"""A Hugging Face `datasets` builder for trees and packs. It needs no index or manifest."""

import math
import os
from collections.abc import Collection, Iterator
from itertools import compress, groupby
from typing import Any, NamedTuple

import datasets
import pyarrow as pa

from real4d_hf.format.camera_files import CameraConvention
from real4d_hf.format.checksums import compute_digest
from real4d_hf.format.layout import ROW_SPLITS, Trajectory
from real4d_hf.format.modalities import (
    CONFIDENCE,
    MOTION,
    PHOTOS,
    get_frame_specs,
    get_modality_names,
    select_specs,
)
from real4d_hf.format.modality_spec import FrameModalitySpec
from real4d_hf.format.tables import (
    build_image_column,
    build_null_image_column,
    build_row_schema,
    get_image_column_specs,
)
from real4d_hf.loaders.modalities import build_missing_modality_error
from real4d_hf.storage import Storage, open_storage
from real4d_hf.storage.integrity import (
    check_no_interrupted_replacement,
    compute_content_token,
    compute_fingerprint,
)
from real4d_hf.storage.selection import select_trajectories
from real4d_hf.storage.tables import build_pose_rows

_PACK_BATCH_ROWS = 16  # A pack's rows contain image bytes, so few are in memory at a time.


class _RowShard(NamedTuple):
    trajectory: Trajectory
    indices: range


class Real4DBuilder(datasets.ArrowBasedBuilder):  # type: ignore[misc]
    """Builds the rows of `load_dataset`, with filters, sharded across workers and ranks.

    Use `download_and_prepare(num_proc=...)` and `as_dataset`, or `as_streaming_dataset`. The rows
    of a tree reference its files, while preparing a pack copies its images into the cache.
    `confidence`, `motion` and `photos` add the columns confidence, scene_flow and photo.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        subsets: Collection[str] | None = None,
        scenes: Collection[str] | None = None,
        trajectories: Collection[str] | None = None,
        confidence: bool = False,
        motion: bool = False,
        photos: bool = False,
        camera_convention: CameraConvention | None = None,
        **builder_options: Any,
    ) -> None:
        storage = self._storage = open_storage(os.path.realpath(root), camera_convention)
        check_no_interrupted_replacement(storage)
        selected = select_trajectories(
            storage.list_trajectories(), root, subsets=subsets, scenes=scenes, names=trajectories
        )
        storage.check_unchanged(selected)
        self._shards = {
            split: _split_into_shards(storage, group)
            for split in ROW_SPLITS
            if (group := [t for t in selected if storage.get_row_split(t) == split])
        }
        specs = get_image_column_specs(map(storage.get_modality_specs, selected))
        for spec in compress([CONFIDENCE, MOTION, PHOTOS], [confidence, motion, photos]):
            if not any(spec in storage.get_modality_specs(t) for t in selected):
                raise build_missing_modality_error(str(root), spec)
            specs.append(spec)
        self._modalities = get_modality_names(specs)  # Builders are pickled, and specs cannot be.
        self._schema = build_row_schema([spec.column for spec in specs])
        # This hash is the only cache key, so it covers both the rows and their path.
        parts = [str(storage.root), compute_fingerprint(storage, selected)]
        parts += [compute_content_token(storage, selected), *self._schema.names]
        parts += map(storage.get_row_split, selected)
        cache_key = compute_digest(b"/".join(map(os.fsencode, parts)))[:16]
        super().__init__(dataset_name="real4d", hash=cache_key, **builder_options)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(features=datasets.Features.from_arrow_schema(self._schema))

    def _split_generators(self, dl_manager: object) -> list[datasets.SplitGenerator]:
        items = self._shards.items()
        return [datasets.SplitGenerator(split, {"shards": shards}) for split, shards in items]

    def _generate_tables(self, shards: list[_RowShard]) -> Iterator[tuple[str, pa.Table]]:
        storage, specs = self._storage, get_frame_specs(select_specs(self._modalities))
        for trajectory, group in groupby(shards, lambda shard: shard.trajectory):
            poses = build_pose_rows(storage, trajectory)
            indices = [index for shard in group for index in shard.indices]
            batch_size = _PACK_BATCH_ROWS if storage.is_pack else len(indices)
            for start in range(0, len(indices), batch_size):
                batch = indices[start : start + batch_size]
                columns = [_read_image_column(storage, trajectory, spec, batch) for spec in specs]
                storage.check_unchanged([trajectory])
                table = pa.table([*columns, *poses.take(batch).columns], schema=self._schema)
                yield f"{trajectory}/{batch[0]}", table


def _read_image_column(
    storage: Storage, trajectory: Trajectory, spec: FrameModalitySpec, indices: list[int]
) -> pa.Array:
    """Return the files of `spec` at `indices`: bytes from a pack, and paths from a tree."""
    if spec not in storage.get_modality_specs(trajectory):
        return build_null_image_column(len(indices))
    all_names = spec.list_file_names(trajectory, storage.get_frame_count(trajectory))
    names = [all_names[index] for index in indices]
    if storage.is_pack:
        return build_image_column(names, [storage.read_file(trajectory, spec, i) for i in indices])
    directory = storage.get_absolute_path(spec.get_directory(trajectory))
    return build_image_column([f"{directory}/{name}" for name in names])


def _split_into_shards(storage: Storage, trajectories: list[Trajectory]) -> list[_RowShard]:
    """Return shards of equal length, because `datasets` balances ranks by shard count."""
    frame_counts = [storage.get_frame_count(trajectory) for trajectory in trajectories]
    length = math.gcd(*frame_counts)
    return [
        _RowShard(trajectory, range(start, start + length))
        for trajectory, frame_count in zip(trajectories, frame_counts, strict=True)
        for start in range(0, frame_count, length)
    ]
