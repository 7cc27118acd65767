"""Defines the Parquet rows and YAML configs that `datasets` reads from indexes and packs."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from real4d_hf.core.arrays import F64
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.files import RESTORE_PACK_REMEDY
from real4d_hf.format.camera_files import VALID_DEPTH_KEY, VALID_IMAGE_KEY
from real4d_hf.format.layout import (
    PAIR_PREFIX,
    PATH_PREFIX,
    POSES_NAME,
    ROW_SPLITS,
    SHARD_DIRECTORY,
    TRAIN,
    RowSplit,
    Trajectory,
    get_frame_numbers,
)
from real4d_hf.format.manifest import Manifest, SceneInfo
from real4d_hf.format.modalities import (
    get_frame_specs,
    get_trajectory_file_specs,
    group_specs_by_shard,
    select_specs,
)
from real4d_hf.format.modality_spec import FrameModalitySpec, TrajectoryModalitySpec
from real4d_hf.geometry.cameras import CameraTrack

KEY_COLUMNS = ["subset", "scene", "trajectory", "frame"]
VALID_DEPTH_COLUMN, VALID_IMAGE_COLUMN, TEXT_COLUMN = VALID_DEPTH_KEY, VALID_IMAGE_KEY, "text"
OPTIONAL_COLUMN_DEFAULTS = {VALID_DEPTH_COLUMN: np.nan, TEXT_COLUMN: "", VALID_IMAGE_COLUMN: np.nan}
"""Tables from earlier releases lack these columns, and are read with these values."""

_MATRIX_TYPE = pa.list_(pa.list_(pa.float64()))
_IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
POSE_SCHEMA = pa.schema(
    {"intrinsics": _MATRIX_TYPE, "c2w": _MATRIX_TYPE, "time": pa.float64(), "is_metric": pa.bool_()}
    | dict.fromkeys(["subset", "scene", "trajectory"], pa.string())
    | {"frame": pa.int64(), "image_name": pa.string(), VALID_DEPTH_COLUMN: pa.float64()}
    | {VALID_IMAGE_COLUMN: pa.float64(), TEXT_COLUMN: pa.string()}
)
_POSES_CONFIG = "poses"
type _PatternsBySplit = dict[RowSplit, list[str]]


def get_image_column_specs(
    scenes: Iterable[Sequence[TrajectoryModalitySpec]],
) -> list[FrameModalitySpec]:
    """Return the default config's specs that any of `scenes` has. Other scenes get null values."""
    present = {spec for specs in scenes for spec in specs}
    return [spec for spec in get_frame_specs() if spec.is_in_default_config and spec in present]


def build_pose_table(
    trajectory: Trajectory, cameras: CameraTrack, is_metric: bool, text: str
) -> pa.Table:
    count = len(cameras)
    columns = [
        _build_matrix_column(cameras.intrinsics),
        _build_matrix_column(cameras.c2w),
        cameras.time,
        *(pa.repeat(value, count) for value in (is_metric, *trajectory)),
        np.array(get_frame_numbers(count)),
        list(cameras.image_names),
        cameras.valid_depth,
        cameras.valid_image,
        pa.repeat(text, count),
    ]
    return pa.table(columns, schema=POSE_SCHEMA)


def build_metadata_columns(
    modality: FrameModalitySpec, trajectory: Trajectory, poses: pa.Table
) -> pa.Table:
    """Return the non-image columns of the table for `modality`, from the pose table `poses`."""
    table = poses.select(KEY_COLUMNS) if modality.is_preview else poses
    for spec in get_trajectory_file_specs(select_specs([modality.name])):
        table = table.append_column(spec.column, pa.repeat(spec.get_path(trajectory), len(table)))
    return table


def get_metadata_schema(modality: FrameModalitySpec) -> pa.Schema:
    """Return the schema of `build_metadata_columns` for `modality`."""
    empty = POSE_SCHEMA.empty_table()
    return build_metadata_columns(modality, Trajectory("", "", ""), empty).schema


def _build_matrix_column(matrices: F64) -> pa.Array:
    nested = pa.array(matrices.ravel())
    for _ in range(2):
        offsets = np.arange(0, len(nested) + 1, matrices.shape[1], dtype=np.int32)
        nested = pa.ListArray.from_arrays(offsets, nested)
    return nested


def build_image_column(paths: Sequence[str], contents: Sequence[bytes] | None = None) -> pa.Array:
    """Return a column that `datasets` decodes as images, from `contents` or else from `paths`."""
    if contents is None:
        data = pa.nulls(len(paths), pa.binary())
    else:  # one copy, made without the GIL
        offsets = np.cumsum([0, *map(len, contents)], dtype=np.int64)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(contents))]
        data = pa.Array.from_buffers(pa.large_binary(), len(paths), buffers).cast(pa.binary())
    arrays = [data, pa.array(paths, pa.string())]
    return pa.StructArray.from_arrays(arrays, fields=list(_IMAGE_TYPE))


def build_null_image_column(count: int) -> pa.Array:
    return pa.nulls(count, _IMAGE_TYPE)


def build_row_schema(names: Sequence[str], metadata_schema: pa.Schema = POSE_SCHEMA) -> pa.Schema:
    """Return the image columns `names`, annotated for `datasets`, followed by `metadata_schema`."""
    features = {name: {"_type": "Image"} for name in names}
    metadata = {"huggingface": msgspec.json.encode({"info": {"features": features}})}
    return pa.schema([*(pa.field(name, _IMAGE_TYPE) for name in names), *metadata_schema], metadata)


def read_rows(path: str, schema: pa.Schema, count: int) -> pa.Table:
    """Read the columns in `schema` from an untrusted Parquet file that must have `count` rows."""
    try:
        if not os.path.isfile(path):
            raise ValueError("it is missing")
        with pq.ParquetFile(path) as file:
            if file.metadata.num_rows != count:
                raise ValueError(f"it has {file.metadata.num_rows} rows, not {count}")
            rows = file.read(schema.names, use_threads=False)
        for name in OPTIONAL_COLUMN_DEFAULTS.keys() - rows.column_names:
            rows = rows.append_column(name, pa.repeat(OPTIONAL_COLUMN_DEFAULTS[name], count))
        return rows.select(schema.names).cast(schema)
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise Real4DError(path, f"is not a valid table ({error})", RESTORE_PACK_REMEDY) from error


def encode_poses(tables: Sequence[pa.Table]) -> bytes:
    """Encode the pose `tables` of a scene's trajectories as its `poses.parquet`."""
    rows = pa.concat_tables(tables).sort_by([("trajectory", "ascending"), ("frame", "ascending")])
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink)
    return bytes(sink.getvalue())


def build_config(name: str, patterns: Mapping[RowSplit, list[str]]) -> dict[str, Any]:
    """Return the YAML entry of the config `name`, whose splits have the file `patterns`."""
    files = [{"split": split, "path": patterns[split]} for split in ROW_SPLITS if split in patterns]
    return {"config_name": _sanitize_config_name(name), "data_files": files}


def build_pack_front_matter(manifest: Manifest) -> dict[str, Any]:
    """Return a pack's configs: `default`, each subset, `poses`, and each other shard directory."""
    main_configs: dict[str, _PatternsBySplit] = {}
    extra_configs: dict[str, _PatternsBySplit] = {}
    for path in sorted(manifest.scenes, key=lambda path: path.split("/")):
        scene, escaped = manifest.scenes[path], glob.escape(path)
        trajectories = [Trajectory.from_scene_path(path, name) for name in scene.trajectories]
        poses: _PatternsBySplit = {scene.split or TRAIN: [f"{escaped}/{POSES_NAME}"]}
        additions = [(extra_configs, _POSES_CONFIG, poses)] if trajectories else []
        for directory, (spec, *_) in group_specs_by_shard(select_specs(scene.modalities)).items():
            sharded = [t.name for t in trajectories if spec.has_files_for(t)]
            shards = _build_shard_patterns(f"{escaped}/{directory}", scene, sharded)
            if directory == SHARD_DIRECTORY:
                names = dict.fromkeys(["default", path.partition("/")[0]])
                additions += [(main_configs, name, shards) for name in names]
            else:
                additions.append((extra_configs, directory, shards))
        for configs, name, patterns_by_split in additions:
            for split, patterns in patterns_by_split.items():
                configs.setdefault(name, {}).setdefault(split, []).extend(patterns)
    extra_configs = {name: c for name, c in extra_configs.items() if name not in main_configs}
    # Shards of an earlier release have fewer columns, and `datasets` would use the first file's.
    shard_specs = group_specs_by_shard()
    infos = [_build_dataset_info(name, shard_specs[SHARD_DIRECTORY]) for name in main_configs]
    infos += [_build_dataset_info(name, shard_specs.get(name, [])) for name in extra_configs]
    entries = [build_config(*item) for item in (main_configs | extra_configs).items()]
    return {"configs": entries, "dataset_info": infos}


def _build_shard_patterns(directory: str, scene: SceneInfo, names: list[str]) -> _PatternsBySplit:
    """Return the patterns that select each split's shards among the trajectories `names`."""
    patterns: _PatternsBySplit = {}
    for split in ROW_SPLITS:
        included = {name for name in names if scene.get_row_split(name) == split}
        for prefix in (PAIR_PREFIX, PATH_PREFIX):
            for pattern in _iterate_name_patterns(prefix, included, set(names) - included):
                patterns.setdefault(split, []).append(f"{directory}/{pattern}.parquet")
    return patterns


def _iterate_name_patterns(prefix: str, included: set[str], excluded: set[str]) -> Iterator[str]:
    """Yield disjoint globs that match the `included` names with `prefix`, and none of `excluded`.

    They are few, since `datasets` lists a directory for each, and each matches at least one name.
    """
    included, excluded = ({n for n in s if n.startswith(prefix)} for s in (included, excluded))
    if included and not excluded:
        yield f"{prefix}*"
        return
    if prefix in included:
        yield prefix
    following, shared = ({n[len(prefix)] for n in s - {prefix}} for s in (included, excluded))
    if exclusive := "".join(sorted(following - shared)):  # "-" sorts first, so it is no range
        yield f"{prefix}[{exclusive}]*"
    for character in sorted(following & shared):
        yield from _iterate_name_patterns(prefix + character, included, excluded)


def _build_dataset_info(name: str, specs: list[FrameModalitySpec]) -> dict[str, Any]:
    features = [{"name": spec.column, "dtype": "image"} for spec in specs]
    schema = get_metadata_schema(specs[0]) if specs else POSE_SCHEMA
    features += [{"name": field.name} | _to_yaml_feature(field.type) for field in schema]
    return {"config_name": _sanitize_config_name(name), "features": features}


def _to_yaml_feature(data_type: pa.DataType) -> dict[str, Any]:
    if pa.types.is_list(data_type):
        inner = _to_yaml_feature(data_type.value_type)
        return {"sequence": inner.get("dtype", inner)}
    return {"dtype": "float64" if data_type == pa.float64() else str(data_type)}


def _sanitize_config_name(name: str) -> str:
    return re.sub(r"[<>:|?*]", "_", name)  # `datasets` rejects these characters
