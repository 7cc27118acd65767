"""Reads and writes `camera_params/<trajectory>.json`, including the forms of other tools."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
import numpy as np

from real4d_hf.core.arrays import F64, U16, Size
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.files import RESTORE_REMEDY, parse_json
from real4d_hf.format.codecs.limits import check_pixel_limit
from real4d_hf.format.sources import RELEASE_FPS
from real4d_hf.geometry.cameras import (
    CameraTrack,
    build_intrinsics,
    build_pose,
    invert_pose,
    is_rigid,
)

type CameraConvention = Literal["3dgs", "w2c", "c2w"]
"""The meaning of `R` and `T` in another tool's file. 3DGS stores w2c with `R` transposed."""

FRACTION_KEYS = VALID_DEPTH_KEY, VALID_IMAGE_KEY = "valid_depth", "valid_image"
"""Each is a key of a camera entry, an attribute of `CameraTrack` and a column of a row."""

_MIN_FOCAL, _MAX_FOCAL = 0.05, 500  # relative to the longer image side
_MAX_PIXEL_ASPECT = 3
_FRACTION_DIGITS = 4
_FRACTION_TOLERANCE = 1e-3
"""Another tool may store fewer digits."""
_ROW_MAJOR_REMEDY = "Store it in row-major order, not transposed."


def compute_valid_fraction(depth_mm: U16) -> float:
    """Return the rounded fraction of nonzero pixels in the (H, W) `depth_mm`."""
    return round_fraction(np.count_nonzero(depth_mm) / depth_mm.size)


def compute_mean_fraction(fractions: F64) -> float | None:
    """Return the rounded mean of the (N,) `fractions`, or None if any is NaN."""
    return None if np.isnan(fractions).any() else round_fraction(float(fractions.mean()))


def is_same_fraction(first: float | None, second: float | None) -> bool:
    """Return whether `first` and `second` are equal up to rounding. None equals only None."""
    if first is None or second is None:
        return first is second
    return abs(first - second) <= _FRACTION_TOLERANCE and bool(first) == bool(second)


def round_fraction(fraction: float) -> float:
    """Round `fraction` to four significant digits, so that only exact values become 0 or 1."""
    rounded = float(f"{fraction:.{_FRACTION_DIGITS}g}")
    return 1.0 if fraction == 1 else min(rounded, 1 - 10**-_FRACTION_DIGITS)


def encode_cameras(track: CameraTrack) -> bytes:
    """Encode `track` as a JSON list with one line per frame."""
    height, width = track.size
    columns = track.image_names, track.time.tolist(), track.intrinsics.tolist(), track.c2w.tolist()
    fractions = track.valid_depth.tolist(), track.valid_image.tolist()
    entries = (
        {"image_name": name, "time": time, "width": width, "height": height}
        | {"fx": k[0][0], "fy": k[1][1], "cx": k[0][2], "cy": k[1][2], "c2w": c2w}
        | {key: v for key, v in zip(FRACTION_KEYS, values, strict=True) if not math.isnan(v)}
        for name, time, k, c2w, *values in zip(*columns, *fractions, strict=True)
    )
    return _encode_entries(entries)


def replace_valid_fractions(
    data: bytes, key: str, fractions: Mapping[int, float], path: str
) -> bytes:
    """Return the camera file `data` with `key` set to `fractions`, by zero-based index."""
    entries = parse_json(data, list[dict[str, Any]], path)
    for index, fraction in fractions.items():
        entries[index][key] = fraction
    return _encode_entries(entries)


def _join_entries(entries: Sequence[msgspec.Raw]) -> bytes:
    return b"[" + b",".join(entries) + b"]"


def _encode_entries(entries: Iterable[Mapping[str, Any]]) -> bytes:
    return b"[\n" + b",\n".join(map(msgspec.json.encode, entries)) + b"\n]\n"


def split_camera_entries(data: bytes, path: str | Path) -> list[msgspec.Raw]:
    """Split `data` into undecoded entries, so that a reader decodes only the frames it needs."""
    entries = parse_json(data, list[msgspec.Raw], path)
    if not entries:
        raise Real4DError(path, "lists no frames", RESTORE_REMEDY)
    return entries


def decode_cameras(
    entries: Sequence[msgspec.Raw],
    indices: Sequence[int],
    path: str | Path,
    convention: CameraConvention | None,
    read_image_size: Callable[[], Size],
) -> CameraTrack:
    """Decode the `entries` at the zero-based `indices`. An unknown form raises an error.

    `read_image_size` is called only if the entries have no width and height.
    """
    selected = _join_entries([entries[index] for index in indices])
    table = _CameraTable(parse_json(selected, list[dict[str, Any]], path), path)
    if table.has_keys("width", "height"):
        sizes = np.stack([table.read_column("height"), table.read_column("width")], -1)
        if (sizes != sizes[0].round()).any() or not 1 <= sizes.min() <= sizes.max() < 1e6:
            cause = "width and height are not the same positive integers in every entry"
            raise Real4DError(path, cause, RESTORE_REMEDY)
        size = check_pixel_limit(int(sizes[0, 0]), int(sizes[0, 1]), path)
    else:
        size = read_image_size()
    with np.errstate(all="ignore"):
        c2w, intrinsics = _decode_poses(table, convention), _decode_intrinsics(table, size)
    if not (np.isfinite(c2w).all() and np.isfinite(intrinsics).all()):
        raise Real4DError(path, "its poses or intrinsics are not finite", RESTORE_REMEDY)
    time = table.read_column("time") if table.has_keys("time") else np.array(indices) / RELEASE_FPS
    return CameraTrack(
        intrinsics=intrinsics,
        c2w=c2w,
        time=time,
        image_names=tuple(str(e.get("image_name", e.get("img_name", ""))) for e in table.entries),
        size=size,
        valid_depth=table.read_fractions(VALID_DEPTH_KEY),
        valid_image=table.read_fractions(VALID_IMAGE_KEY),
    )


class _ValidDepthEntry(msgspec.Struct):
    valid_depth: Any = None


def decode_valid_fractions(entries: Sequence[msgspec.Raw], path: str | Path) -> F64:
    """Decode only the (N,) `valid_depth` of `entries`, much faster than `decode_cameras`."""
    decoded = parse_json(_join_entries(entries), list[_ValidDepthEntry], path)
    return _parse_fractions([entry.valid_depth for entry in decoded], VALID_DEPTH_KEY, path)


def _parse_fractions(values: list[Any], key: str, path: str | Path) -> F64:
    """Return `values` as an (N,) array in [0, 1], with NaN for None."""
    if not all(v is None or (type(v) in (int, float) and 0 <= v <= 1) for v in values):
        raise Real4DError(path, f"{key!r} is not always a number from 0 to 1", RESTORE_REMEDY)
    return np.array(values, np.float64)


class _CameraTable:
    def __init__(self, entries: list[dict[str, Any]], path: str | Path) -> None:
        self.entries, self.path = entries, path
        self._keys = set[str]().union(*entries)

    def has_keys(self, *keys: str) -> bool:
        return self._keys.issuperset(keys)

    def read_fractions(self, key: str) -> F64:
        return _parse_fractions([entry.get(key) for entry in self.entries], key, self.path)

    def read_column(self, key: str, *shapes: tuple[int, ...]) -> F64:
        """Return the values of `key` as (N, *shape), for the first of `shapes` that matches them,
        nested or flattened. Without `shapes`, each value must be a scalar."""
        try:
            values = np.array([entry[key] for entry in self.entries], np.float64)
        except (KeyError, TypeError, ValueError, OverflowError):
            values = np.array(np.nan)
        for shape in shapes or [()]:
            if np.isfinite(values).all() and values.shape[1:] in (shape, (math.prod(shape),)):
                return values.reshape(-1, *shape)
        expected = " or ".join("x".join(map(str, shape)) for shape in shapes) or "one"
        cause = f"{key!r} is not {expected} finite number(s) in every entry"
        raise Real4DError(self.path, cause, RESTORE_REMEDY)

    def build_missing_error(self, quantity: str, forms: str) -> Real4DError:
        cause = f"has no {quantity} in a known form; its keys are {sorted(self._keys)}"
        return Real4DError(self.path, cause, f"Give each entry {forms}.")


def _decode_poses(table: _CameraTable, convention: CameraConvention | None) -> F64:
    for key in ("c2w", "w2c"):
        if table.has_keys(key):
            pose = table.read_column(key, (4, 4), (3, 4))
            if pose.shape[1] == 3:
                pose = build_pose(pose[..., :3], pose[..., 3])
            if np.abs(pose[:, 3] - [0, 0, 0, 1]).max() > 1e-4:
                cause = f"the last row of {key!r} is not 0, 0, 0, 1"
                raise Real4DError(table.path, cause, _ROW_MAJOR_REMEDY)
            return pose if key == "c2w" else invert_pose(pose)
    if table.has_keys("position", "rotation"):
        rotation = table.read_column("rotation", (3, 3))
        return build_pose(rotation, table.read_column("position", (3,)))
    if not table.has_keys("R", "T"):
        raise table.build_missing_error("pose", "c2w, w2c, position and rotation, or R and T")
    if convention not in get_args(CameraConvention.__value__):
        raise Real4DError(
            table.path,
            "R and T are ambiguous",
            "Set camera_convention (--camera-convention): '3dgs' if R is stored transposed as "
            "3DGS does, 'w2c' if camera = R world + T, or 'c2w' if world = R camera + T.",
        )
    rotation = table.read_column("R", (3, 3))
    if convention == "3dgs":
        rotation = rotation.swapaxes(1, 2)
    pose = build_pose(rotation, table.read_column("T", (3,)))
    return pose if convention == "c2w" else invert_pose(pose)


def _decode_intrinsics(table: _CameraTable, size: Size) -> F64:
    height, width = size
    for key in ("K", "intrinsics"):
        if table.has_keys(key):
            matrix = table.read_column(key, (3, 3))
            if np.abs(matrix[:, 2] - [0, 0, 1]).max() > 1e-6:
                cause = f"the last row of {key!r} is not 0, 0, 1"
                raise Real4DError(table.path, cause, _ROW_MAJOR_REMEDY)
            return matrix
    if table.has_keys("fx", "fy"):
        focals = table.read_column("fx"), table.read_column("fy")
    elif table.has_keys("FoVx", "FoVy"):
        fov_x, fov_y = table.read_column("FoVx"), table.read_column("FoVy")
        if not 0 < min(fov_x.min(), fov_y.min()) <= max(fov_x.max(), fov_y.max()) < math.pi:
            cause = "FoVx and FoVy are not in (0, pi)"
            raise Real4DError(table.path, cause, "Give them in radians.")
        focals = width / 2 / np.tan(fov_x / 2), height / 2 / np.tan(fov_y / 2)
    else:
        forms = "fx, fy, cx and cy, a 3x3 K, or FoVx and FoVy"
        raise table.build_missing_error("intrinsics", forms)
    if table.has_keys("cx", "cy"):
        return build_intrinsics(*focals, table.read_column("cx"), table.read_column("cy"))
    if table.has_keys("position") or table.has_keys("R"):  # 3DGS centers the principal point
        return build_intrinsics(*focals, width / 2, height / 2)
    raise table.build_missing_error("principal point", "cx and cy")


def find_camera_errors(intrinsics: F64, c2w: F64, size: Size) -> Iterator[tuple[int, str]]:
    """Yield the zero-based index of the first camera that fails each check, with the cause.

    `intrinsics` is (N, 3, 3) in pixels of `size`, and `c2w` is (N, 4, 4).
    """
    (height, width), side = size, max(size)
    fx, fy, cx, cy = intrinsics[:, [0, 1, 0, 1], [0, 1, 2, 2]].T
    min_focal, max_focal = np.minimum(fx, fy), np.maximum(fx, fy)
    is_plausible = (min_focal > _MIN_FOCAL * side) & (max_focal / _MAX_FOCAL < side)
    is_plausible &= max_focal / _MAX_PIXEL_ASPECT < min_focal
    is_inside = (cx > 0) & (cx < width) & (cy > 0) & (cy < height)
    checks = {
        "the pose is not a rotation and a translation": is_rigid(c2w),
        "the focal lengths are not plausible values in pixels": is_plausible,
        "the principal point lies outside the image": is_inside,
    }
    for cause, is_valid in checks.items():
        if not is_valid.all():
            yield int(is_valid.argmin()), cause
