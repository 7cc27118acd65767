"""The writer of one trajectory's Parquet shards in a pack."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from real4d_hf.core.arrays import F64, Size
from real4d_hf.core.files import read_bytes
from real4d_hf.core.writing import replace_atomically, write_atomic
from real4d_hf.format.camera_files import compute_valid_fraction, encode_cameras
from real4d_hf.format.checksums import compute_digest
from real4d_hf.format.confidence import compute_image_fraction
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import (
    CONFIDENCE,
    DEPTHS,
    get_frame_specs,
    get_trajectory_file_specs,
    group_specs_by_shard,
)
from real4d_hf.format.modality_spec import FrameModalitySpec, TrajectoryModalitySpec
from real4d_hf.format.tables import (
    KEY_COLUMNS,
    VALID_DEPTH_COLUMN,
    build_image_column,
    build_metadata_columns,
    build_null_image_column,
    build_row_schema,
)
from real4d_hf.geometry.windows import CropWindow
from real4d_hf.release.finalize import finalize_copy, finalize_trajectory
from real4d_hf.storage import Storage
from real4d_hf.storage.integrity import check_digests
from real4d_hf.storage.pack import ShardOffsets
from real4d_hf.storage.tables import build_pose_rows

_ROWS_PER_GROUP = 32
_LENGTH_BYTES = 4
"""Parquet's plain encoding prefixes each value with its length, in this many bytes."""
_SIGNATURE_BYTES = 32
"""A file is located in a shard by its length and this many leading bytes."""
_LEAVES_PER_IMAGE_COLUMN = 2  # bytes, then path


def select_resizable_specs(specs: Sequence[TrajectoryModalitySpec]) -> list[TrajectoryModalitySpec]:
    """Return the `specs` that a resized pack contains. It is for training, and has no previews."""
    frame_specs = (spec for spec in get_frame_specs(specs) if spec.resize)
    return [*frame_specs, *get_trajectory_file_specs(specs)]


def compute_source_digest(storage: Storage, trajectory: Trajectory, digests: dict[str, str]) -> str:
    """Return one digest of all inputs of a resized `trajectory`, from the source file `digests`."""
    paths = [
        path
        for spec in select_resizable_specs(storage.get_modality_specs(trajectory))
        for path in spec.list_paths(trajectory, storage.get_frame_count(trajectory))
    ]
    input_digests = [digests[path] for path in (*paths, trajectory.cameras_path)]
    return compute_digest(msgspec.json.encode(input_digests))[:16]


def pack_trajectory(
    storage: Storage, trajectory: Trajectory, output_root: Path, size: Size | None = None
) -> None:
    """Write `trajectory` to the pack at `output_root`, byte for byte or center-cropped to `size`.

    If the files read do not match the source checksums, the trajectory is left unfinished.
    """
    source = storage.read_cameras(trajectory)
    window = CropWindow.from_center_crop(source.size, size or source.size)
    intrinsics = window.transform_intrinsics(source.intrinsics)
    fractions, image_fractions = source.valid_depth.copy(), source.valid_image.copy()
    cameras = replace(source, intrinsics=intrinsics, size=window.size)
    cameras = replace(cameras, valid_depth=fractions, valid_image=image_fractions)
    resized_confidence: list[bytes] = []
    source_digests: dict[str, str] = {}
    output_digests: dict[str, str] = {}

    def read_frame(spec: FrameModalitySpec, index: int) -> bytes:
        if spec is CONFIDENCE and index < len(resized_confidence):
            return resized_confidence[index]
        path, data = spec.get_path(trajectory, index), storage.read_file(trajectory, spec, index)
        source_digests[path] = compute_digest(data)
        if size is not None and spec.resize:
            file = spec.check_file(data, storage.get_absolute_path(path), source.size)
            resized = spec.resize(file, window)
            data = spec.codec.encode(resized)
            output_digests[path] = compute_digest(data)
            if spec is DEPTHS and not np.isnan(fractions[index]):
                fractions[index] = compute_valid_fraction(resized)
            elif spec is CONFIDENCE:
                image_fractions[index] = compute_image_fraction(resized)
        return data

    specs = storage.get_modality_specs(trajectory)
    if size is not None and CONFIDENCE in specs:  # Every shard's rows need the new valid_image.
        resized_confidence += [read_frame(CONFIDENCE, index) for index in range(len(source))]
    poses = build_pose_rows(storage, trajectory, cameras)
    offsets = ShardOffsets(shard_bytes={}, spans={})
    for group in group_specs_by_shard(select_resizable_specs(specs) if size else specs).values():
        with replace_atomically(output_root / group[0].get_shard_path(trajectory)) as shard:
            offsets.spans |= _write_shard(shard, trajectory, group, poses, fractions, read_frame)
            offsets.shard_bytes |= {spec.name: shard.stat().st_size for spec in group}
    if size is None:
        write_atomic(output_root / trajectory.offsets_path, msgspec.json.encode(offsets))
        finalize_copy(storage, trajectory, output_root, source_digests)
        return
    for spec in get_trajectory_file_specs(specs):
        path, original = spec.get_path(trajectory), storage.read_file(trajectory, spec, 0)
        data = spec.resize(original, storage.get_absolute_path(path), cameras)
        source_digests[path], output_digests[path] = compute_digest(original), compute_digest(data)
        write_atomic(output_root / path, data)
    camera_data = read_bytes(storage.root / trajectory.cameras_path)
    source_digests[trajectory.cameras_path] = compute_digest(camera_data)
    check_digests(storage, trajectory, source_digests)
    offsets.source = compute_source_digest(storage, trajectory, source_digests)
    write_atomic(output_root / trajectory.offsets_path, msgspec.json.encode(offsets))
    finalize_trajectory(output_root, trajectory, encode_cameras(cameras), output_digests)


def _write_shard(
    path: Path,
    trajectory: Trajectory,
    specs: list[FrameModalitySpec],
    poses: pa.Table,
    valid_fractions: F64,  # (N,); each is final once `read_frame` has read its depth
    read_frame: Callable[[FrameModalitySpec, int], bytes],
) -> dict[str, list[tuple[int, int]]]:
    """Write the shard of `specs` to `path`, and return each file's offset and length by modality.

    Absent modalities get null columns, because `datasets` requires one schema for all scenes.
    """
    column_specs = group_specs_by_shard()[specs[0].shard_directory]
    metadata = build_metadata_columns(specs[0], trajectory, poses)
    schema = build_row_schema([spec.column for spec in column_specs], metadata.schema)
    signatures: dict[FrameModalitySpec, list[bytes]] = {spec: [] for spec in specs}

    def build_column(spec: FrameModalitySpec, start: int, stop: int) -> pa.Array:
        if spec not in specs:
            return build_null_image_column(stop - start)
        files = [read_frame(spec, index) for index in range(start, stop)]
        signatures[spec] += map(_get_signature, files)
        names = spec.list_file_names(trajectory, len(metadata))
        return build_image_column(names[start:stop], files)

    # With plain encoding and no compression, each file is one contiguous byte range.
    plain_encoding = {"compression": "none", "use_dictionary": False, "write_batch_size": 1}
    with pq.ParquetWriter(
        path, schema, write_statistics=KEY_COLUMNS, write_page_index=True, **plain_encoding
    ) as writer:
        for start in range(0, len(metadata), _ROWS_PER_GROUP):
            stop = min(start + _ROWS_PER_GROUP, len(metadata))
            columns = [build_column(spec, start, stop) for spec in column_specs]
            columns += [
                (valid_fractions if name == VALID_DEPTH_COLUMN else metadata[name])[start:stop]
                for name in metadata.column_names
            ]
            writer.write_table(pa.table(columns, schema=schema))
    return {s.name: _find_spans(path, column_specs.index(s), signatures[s]) for s in specs}


def _get_signature(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data[:_SIGNATURE_BYTES]


def _find_spans(path: Path, column_index: int, signatures: list[bytes]) -> list[tuple[int, int]]:
    """Return the offset and length of each file in one image column of the shard at `path`."""
    metadata, spans, cursor = pq.read_metadata(path), [], 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for index, signature in enumerate(signatures):
            if index % _ROWS_PER_GROUP == 0:
                group = metadata.row_group(index // _ROWS_PER_GROUP)
                cursor = group.column(_LEAVES_PER_IMAGE_COLUMN * column_index).data_page_offset
            offset = content.find(signature, cursor)
            assert offset >= 0, "pyarrow did not use plain encoding"
            length = int.from_bytes(signature[:_LENGTH_BYTES], "little")
            spans.append((offset + _LENGTH_BYTES, length))
            cursor = offset + _LENGTH_BYTES + length
    return spans
