"""Encodes `splats/scene.npz`: a zip archive of `header.json` and NumPy arrays of byte planes.

A group of Gaussians is decompressed only on request, and only up to the size that the header's
counts allow.
"""

import io
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, field

from real4d_hf.core.arrays import F32, F64, U8, Array
from real4d_hf.core.errors import Real4DError, build_version_error
from real4d_hf.core.npz import NPZ_READ_ERRORS, ZipMember
from real4d_hf.format.codecs import MAX_DEPTH_MM, MILLIMETERS_PER_METER
from real4d_hf.format.codecs.byte_planes import MAX_PLANES, decode_byte_planes, encode_byte_planes
from real4d_hf.format.layout import format_trajectory_name, is_trajectory_name, list_pair_names
from real4d_hf.format.manifest import Count, Positive
from real4d_hf.geometry.cameras import is_rigid

FORMAT_VERSION = 3
"""Version 2 has a mask of verified depth in place of confidence. Version 1 also lacks motion."""
MOTION_VERSION = 1
"""Increment this when one model yields better motion, so that `--recheck` estimates it again."""
DEFAULT_MIN_CONFIDENCE = 0.9
MAX_CONFIDENCE_LEVEL, EVEN_ODDS_LEVEL, LOGIT_PER_LEVEL = 31, 12, 0.3
"""A Gaussian's confidence is 0 at level 0, and else `sigmoid((level - 12) * 0.3)`."""
MAX_GAUSSIANS = 4_000_000
"""The limit on Gaussians per frame, and also on occluders."""
MAX_NODES = 100_000
"""The limit on deformation-graph nodes per frame."""
MAX_TRACKS, MAX_TRACK_POINTS = 4_000_000, 50_000_000
MAX_CAMERAS = 1000
MAX_SIDE = 16_384
ACTIVE_RADIUS_IN_STRIDES = 1.5
"""A dynamic group is rendered up to this many keyframe strides before and after its keyframe."""

_HEADER_NAME = "header.json"
_MAX_HEADER_BYTES = 64 << 20
_MAX_NPY_HEADER_BYTES = 1024

type SplatArrays = dict[str, Array]
"""Float32 attributes with elements along the last axis. A group of Gaussians also has (L, N)
rows over its lifetime: uint8 "confidence" levels and the bool "color_support", or before version
3 the bool "support" of verified depth."""
LIFETIME_ARRAYS = ("confidence", "color_support", "support")
_GaussianCount = Annotated[int, Meta(ge=0, le=MAX_GAUSSIANS)]
_TrackCount = Annotated[int, Meta(ge=0, le=MAX_TRACKS)]
_TrackPointCount = Annotated[int, Meta(ge=0, le=MAX_TRACK_POINTS)]
_NodeCount = Annotated[int, Meta(ge=0, le=MAX_NODES)]
_Side = Annotated[int, Meta(ge=1, le=MAX_SIDE)]
_Number = Annotated[float, Meta(ge=-1e15, le=1e15)]


class SplatCamera(msgspec.Struct):
    intrinsics: list[list[_Number]]  # (3, 3) at the scene's size
    c2w: list[list[_Number]]  # (4, 4) in capture units


class SplatHeader(msgspec.Struct, kw_only=True):
    """The contents of `header.json`. Multiply lengths by `metres_per_unit` for release units."""

    format: Literal["real4d-splats"] = "real4d-splats"
    format_version: int = FORMAT_VERSION
    frames: Count
    size: tuple[_Side, _Side]
    fps: Positive
    metres_per_unit: Positive
    is_metric: bool
    depth_range: tuple[Positive, Positive]
    """The limits of the depth color map."""
    rig: Annotated[dict[str, SplatCamera], Meta(min_length=1, max_length=MAX_CAMERAS)]
    holdout: list[str] = []
    """The cameras of `rig` that were excluded from training."""
    left_out: dict[str, str] = {}
    """The camera pairs that the capture cannot support, with the reason."""
    origin: tuple[_Number, _Number, _Number]
    unit: Positive
    """A stored point is at `origin + unit * point`."""
    stride: Annotated[int, Meta(ge=1, le=16)]
    """The number of frames between keyframes."""
    sh_coefficient_count: Literal[3, 8, 15] = field(name="harmonics")
    group_counts: Annotated[list[_GaussianCount], Meta(min_length=1)] = field(name="counts")
    """The Gaussian count of the static group, and then of each keyframe's group."""
    occluder_count: _GaussianCount = field(name="obstacles")
    track_count: _TrackCount | None = field(default=None, name="tracks")
    """None if the file stores no motion."""
    track_point_count: _TrackPointCount = field(default=0, name="track_points")
    node_counts: list[_NodeCount] = field(default_factory=list, name="markers")
    """The number of deformation-graph nodes in each frame but the last."""
    motion_version: Annotated[int, Meta(ge=0)] = 0
    """The `MOTION_VERSION` that estimated the motion, or 0 if that was not yet recorded."""
    quantization_steps: dict[str, Annotated[float, Meta(ge=1e-9, le=1)]] = field(name="steps")
    """Each attribute's stored integers are multiplied by its step."""
    min_confidence: Annotated[float, Meta(ge=0.1, le=0.99)] = DEFAULT_MIN_CONFIDENCE
    """By default, depth is 0 where its confidence is lower. It applies if `has_confidence`."""

    @property
    def has_confidence(self) -> bool:
        return self.format_version >= 3

    def __post_init__(self) -> None:
        for name, camera in self.rig.items():
            intrinsics, c2w = np.array(camera.intrinsics), np.array(camera.c2w)
            if not (is_trajectory_name(format_trajectory_name(name, name)) and name[:3] == "cam"):
                raise ValueError(f"{name!r} is not a camera's name")
            has_shapes = (intrinsics.shape, c2w.shape) == ((3, 3), (4, 4))
            if not (has_shapes and is_valid_camera(intrinsics, c2w)):
                raise ValueError(f"{name} is not a camera")
        if not self.rig.keys() - set(self.holdout):
            raise ValueError("every camera is held out")
        static, *dynamic = self.group_counts
        if len(dynamic) not in (0, -(-self.frames // self.stride)):
            raise ValueError("its keyframes do not span its frames")
        if self.track_count is not None and len(self.node_counts) != self.frames - 1:
            raise ValueError("its motion does not span its frames")
        if static + (2 * ACTIVE_RADIUS_IN_STRIDES + 1) * max(dynamic, default=0) > MAX_GAUSSIANS:
            raise ValueError(f"a frame may have over {MAX_GAUSSIANS:,} Gaussians")

    def get_cameras(self) -> dict[str, tuple[F64, F64]]:
        """Return each camera's (3, 3) intrinsics and its (4, 4) c2w in release units."""
        cameras = {}
        for name, camera in self.rig.items():
            c2w = np.array(camera.c2w)
            c2w[:3, 3] *= self.metres_per_unit
            cameras[name] = np.array(camera.intrinsics), c2w
        return cameras

    def list_supported_pairs(self) -> list[str]:
        """Return the names of the pair trajectories that the capture supports."""
        names = list_pair_names(self.rig, self.frames)
        return [name for name in names if name not in self.left_out]


def get_active_frames(group_index: int, stride: int) -> range:
    """Return the zero-based frames that render the dynamic group `group_index` (1 or greater)."""
    keyframe, radius = (group_index - 1) * stride, int(ACTIVE_RADIUS_IN_STRIDES * stride)
    return range(keyframe - radius, keyframe + radius + 1)


def is_valid_camera(intrinsics: F64, c2w: F64) -> bool:
    """Return whether all (..., 3, 3) `intrinsics` are finite pinhole matrices with positive focal
    lengths, and all (..., 4, 4) `c2w` are rigid."""
    is_pinhole = np.isfinite(intrinsics).all() and (intrinsics[..., [0, 1], [0, 1]] > 0).all()
    is_affine = (intrinsics[..., 2, :] == [0, 0, 1]).all() and not intrinsics[..., 1, 0].any()
    return bool(is_pinhole and is_affine and is_rigid(c2w).all())


def convert_depth_range_to_mm(
    depth_range: tuple[float, float], meters_per_unit: float
) -> tuple[int, int]:
    limits = np.array(depth_range) * meters_per_unit * MILLIMETERS_PER_METER
    near, far = limits.clip(1, MAX_DEPTH_MM).tolist()
    return round(near), round(far)


class SplatAttribute(NamedTuple):
    rows: int
    limit: float
    """The maximum absolute value, which keeps all rendered values finite."""
    is_delta: bool = False
    """If true, each value is stored as the difference from the previous, nearby element."""


# The keys are the stored array names.
COMMON_ATTRIBUTES = {
    "means": SplatAttribute(3, 16, is_delta=True),
    "turns": SplatAttribute(3, 1),  # rotations
    "log_scales": SplatAttribute(3, 16),
    "opacity_logits": SplatAttribute(1, 16),
    "colours": SplatAttribute(3, 64, is_delta=True),
    "sightings": SplatAttribute(3, 1, is_delta=True),  # viewing directions
}
DYNAMIC_ATTRIBUTES = {
    "velocities": SplatAttribute(3, 1e3, is_delta=True),
    "times": SplatAttribute(1, 64),
    "log_durations": SplatAttribute(1, 16),
}
_OCCLUDER_ATTRIBUTES = {"means": COMMON_ATTRIBUTES["means"], "log_scales": SplatAttribute(1, 16)}
_NODE_ATTRIBUTES = {
    "places": SplatAttribute(3, 16, is_delta=True),  # positions
    "shifts": SplatAttribute(3, 16, is_delta=True),  # translations
    "spins": SplatAttribute(3, 4, is_delta=True),  # rotations
    "kinds": SplatAttribute(1, 2),  # motion labels
    "log_scales": SplatAttribute(1, 16, is_delta=True),
}
_SPAN_ATTRIBUTES = {
    "first": SplatAttribute(1, 2**24, is_delta=True),
    "lengths": SplatAttribute(1, 2**24),
}
_POINT_ATTRIBUTES = {"points": SplatAttribute(3, 16, is_delta=True)}


class StoredMotion(NamedTuple):
    nodes: Sequence[SplatArrays]  # for each frame but the last
    tracks: SplatArrays


def get_group_attributes(header: SplatHeader, group_index: int) -> dict[str, SplatAttribute]:
    static = {"harmonics": SplatAttribute(3 * header.sh_coefficient_count, 64)}
    return COMMON_ATTRIBUTES | (DYNAMIC_ATTRIBUTES if group_index else static)


def encode_splats(
    header: SplatHeader,
    groups: Sequence[SplatArrays],
    occluders: SplatArrays,
    motion: StoredMotion | None,
) -> bytes:
    """Quantize and encode a scene. The archive has no timestamps, so its bytes are reproducible."""
    members: dict[str, U8] = {}

    def add_members(prefix: str, arrays: SplatArrays, table: Mapping[str, SplatAttribute]) -> None:
        for name, attribute in table.items():
            step = header.quantization_steps[name]
            limit = math.floor(attribute.limit / step)
            values = np.rint(arrays[name] / step).clip(-limit, limit).astype(np.int32)
            if attribute.is_delta:
                values = np.diff(values, prepend=np.int32(0))
            members[f"{prefix}.{name}"] = encode_byte_planes(values)

    add_members("obstacles", occluders, _OCCLUDER_ATTRIBUTES)
    if motion:
        add_members("tracks", motion.tracks, _SPAN_ATTRIBUTES | _POINT_ATTRIBUTES)
        for index, nodes in enumerate(motion.nodes):
            add_members(f"markers.{index}", nodes, _NODE_ATTRIBUTES)
    for index, group in enumerate(groups):
        add_members(str(index), group, get_group_attributes(header, index))
        if header.has_confidence:  # consecutive frames have similar levels
            differences = np.diff(group["confidence"].astype(np.int32), axis=0, prepend=np.int32(0))
            members[f"{index}.confidence"] = encode_byte_planes(np.asarray(differences, np.int32))
        mask_name = _get_mask_name(header)
        members[f"{index}.{mask_name}"] = np.packbits(group[mask_name], axis=1)
    files = {f"{name}.npy": _encode_npy(array) for name, array in members.items()}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in {_HEADER_NAME: msgspec.json.encode(header), **files}.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def _get_mask_name(header: SplatHeader) -> str:
    return "color_support" if header.has_confidence else "support"


def quantize_confidence(confidence: F32) -> U8:
    """Return the nearest level of each of `confidence`, in [0, 1]. NaN becomes level 0."""
    probability = np.nan_to_num(confidence.astype(np.float64)).clip(1e-6, 1 - 1e-6)
    levels = np.rint(np.log(probability / (1 - probability)) / LOGIT_PER_LEVEL) + EVEN_ODDS_LEVEL
    return np.asarray(levels.clip(0, MAX_CONFIDENCE_LEVEL), np.uint8)


def _encode_npy(array: U8) -> bytes:
    np.lib.format.write_array(file := io.BytesIO(), np.ascontiguousarray(array), (1, 0))
    return file.getvalue()


@lru_cache(maxsize=4096)
def _parse_npy_header(data: bytes) -> tuple[tuple[int, ...], bool, np.dtype[np.generic], int]:
    """Return the shape, Fortran flag, dtype and data offset in `data`. Parsing is slow."""
    np.lib.format.read_magic(file := io.BytesIO(data))
    return *np.lib.format.read_array_header_1_0(file, _MAX_NPY_HEADER_BYTES), file.tell()


class _SplatVersion(msgspec.Struct):
    format_version: int


class SplatFile:
    """A lazy reader of a splat file. The constructor decodes only the header."""

    def __init__(self, data: bytes, path: str) -> None:
        self.path = path
        with self._translate_errors():
            self._archive = zipfile.ZipFile(io.BytesIO(data))
            text = self._read_member(_HEADER_NAME, _MAX_HEADER_BYTES)
            if msgspec.json.decode(text, type=_SplatVersion).format_version > FORMAT_VERSION:
                raise build_version_error(path)
            self.header = msgspec.json.decode(text, type=SplatHeader)

    def read_group(self, group_index: int) -> SplatArrays:
        """Return the Gaussians of the group `group_index`. Group 0 is the static group."""
        header, count = self.header, self.header.group_counts[group_index]
        rows = len(get_active_frames(group_index, header.stride)) if group_index else 1
        attributes = get_group_attributes(header, group_index)
        with self._translate_errors():
            group = self._read_attributes(str(group_index), attributes, count)
            if header.has_confidence:
                group["confidence"] = self._read_levels(f"{group_index}.confidence", (rows, count))
            mask_name = _get_mask_name(header)
            packed = self._read_planes(f"{group_index}.{mask_name}", (rows, -(-count // 8)), 1)[0]
        return group | {mask_name: np.unpackbits(packed, axis=1, count=count).view(bool)}

    def read_occluders(self) -> SplatArrays:
        count = self.header.occluder_count
        with self._translate_errors():
            return self._read_attributes("obstacles", _OCCLUDER_ATTRIBUTES, count)

    def read_nodes(self, index: int) -> SplatArrays:
        """Return the deformation-graph nodes from the zero-based frame `index` to the next."""
        with self._translate_errors():
            count = self.header.node_counts[index]
            nodes = self._read_attributes(f"markers.{index}", _NODE_ATTRIBUTES, count)
            if (nodes["kinds"] < 0).any():
                raise ValueError(f"markers.{index}.kinds is out of range")
        return nodes

    def read_tracks(self) -> SplatArrays:
        header, point_count = self.header, self.header.track_point_count
        with self._translate_errors():
            spans = self._read_attributes("tracks", _SPAN_ATTRIBUTES, header.track_count or 0)
            starts, lengths = (spans[name].astype(np.int64) for name in _SPAN_ATTRIBUTES)
            is_inside = (starts >= 0) & (lengths > 0) & (starts + lengths <= header.frames)
            if not is_inside.all() or lengths.sum() != point_count:
                raise ValueError("its tracks do not fit its frames")
            return spans | self._read_attributes("tracks", _POINT_ATTRIBUTES, point_count)

    def validate_arrays(self) -> None:
        """Decode every array, one group at a time, and raise an error if one is invalid."""
        self.read_occluders()
        if self.header.track_count is not None:
            self.read_tracks()
        for index in range(len(self.header.node_counts)):
            self.read_nodes(index)
        for index in range(len(self.header.group_counts)):
            self.read_group(index)

    def encode_with_header(self, header: SplatHeader) -> bytes:
        """Encode this file's arrays with `header`, which must keep its version and counts."""
        groups = [self.read_group(index) for index in range(len(header.group_counts))]
        nodes = [self.read_nodes(index) for index in range(len(header.node_counts))]
        motion = None if header.track_count is None else StoredMotion(nodes, self.read_tracks())
        return encode_splats(header, groups, self.read_occluders(), motion)

    def _read_attributes(
        self, prefix: str, table: Mapping[str, SplatAttribute], count: int
    ) -> SplatArrays:
        return {name: self._read_attribute(prefix, name, table[name], count) for name in table}

    def _read_attribute(self, prefix: str, name: str, attribute: SplatAttribute, count: int) -> F32:
        planes = self._read_planes(f"{prefix}.{name}", (attribute.rows, count), MAX_PLANES)
        integers = decode_byte_planes(planes)
        if attribute.is_delta:
            integers.cumsum(1, out=integers)
        values = integers.astype(np.float32)
        values *= np.float32(self.header.quantization_steps[name])
        if max(values.max(initial=0), -values.min(initial=0)) > 1.001 * attribute.limit:
            raise ValueError(f"{prefix}.{name} is out of range")
        return values

    def _read_levels(self, name: str, shape: tuple[int, int]) -> U8:
        levels = decode_byte_planes(self._read_planes(name, shape, 1))
        for previous, row in pairwise(levels):  # `cumsum` is slow along columns
            row += previous
        if levels.min(initial=0) < 0 or levels.max(initial=0) > MAX_CONFIDENCE_LEVEL:
            raise ValueError(f"{name} is out of range")
        return levels.astype(np.uint8)

    def _read_planes(self, name: str, shape: tuple[int, int], max_planes: int) -> U8:
        """Return the array `name` as (P, *`shape`), with P at most `max_planes`."""
        max_bytes = max_planes * math.prod(shape) + _MAX_NPY_HEADER_BYTES
        data = self._read_member(f"{name}.npy", max_bytes)
        npy_header = bytes(data[: 10 + int.from_bytes(data[8:10], "little")])
        declared, is_fortran, dtype, offset = _parse_npy_header(npy_header)
        count = declared[0] if len(declared) == 3 else 1
        if (
            dtype != np.uint8
            or is_fortran
            or declared[-2:] != shape
            or not 1 <= count <= max_planes
        ):
            raise ValueError(f"{name} is not the bytes that the header describes")
        return np.frombuffer(data, np.uint8, offset=offset).reshape(count, *shape)

    def _read_member(self, name: str, max_bytes: int) -> bytes | bytearray:
        return ZipMember.from_archive(self._archive, name, max_bytes).read_bytes()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (*NPZ_READ_ERRORS, msgspec.DecodeError) as error:
            cause = f"is not a valid splat file ({error})"
            raise Real4DError(self.path, cause, "Download it again, or restore it.") from error


def decode_splats(data: bytes, path: str) -> SplatFile:
    """Return `data` as a `SplatFile` after validating all of its arrays."""
    file = SplatFile(data, path)
    file.validate_arrays()
    return file
