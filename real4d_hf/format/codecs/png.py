"""Encodes and decodes 16-bit depth and 4-bit maps as grayscale PNG, faster than libpng."""

import io
import itertools
import math
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import deflate
import numpy as np
from isal import isal_zlib

from real4d_hf.core.arrays import F32, U8, U16, Array, Size
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.files import RESTORE_REMEDY, reject_lfs_pointer
from real4d_hf.format.codecs.limits import check_pixel_limit
from real4d_hf.format.codecs.png_filter_types import PAETH, UP

MILLIMETERS_PER_METER = 1000
MAX_DEPTH_MM = 65_535

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_IHDR = struct.Struct(">IIBBBBB")
_GRAY4_COMPRESSION_LEVEL = 8
_decode_counter = itertools.count()
_DECODES_BEFORE_KERNEL = 16
"""Loading the Numba kernel costs as much as this many Pillow decodes, so short scripts skip it."""


def encode_depth(depth_mm: U16) -> bytes:
    """Encode the (H, W) `depth_mm`."""
    from real4d_hf.format.codecs.png_filters import filter_up

    (height, width), filtered = depth_mm.shape, filter_up(np.ascontiguousarray(depth_mm, np.uint16))
    return build_grayscale_png((height, width), 16, isal_zlib.compress(filtered.data, 1))


def encode_gray4(codes: U8) -> bytes:
    """Encode the (H, W) `codes`, from 0 to 15. Other decoders return them multiplied by 17."""
    height, width = codes.shape
    padded = np.pad(codes, ((0, 0), (0, width % 2)))
    differences = np.diff(padded[:, ::2] * 16 + padded[:, 1::2], axis=0, prepend=np.uint8(0))
    rows = np.pad(differences, ((0, 0), (1, 0)), constant_values=UP)
    stream = deflate.zlib_compress(rows.tobytes(), _GRAY4_COMPRESSION_LEVEL)
    return build_grayscale_png((height, width), 4, bytes(stream))


def build_grayscale_png(size: Size, bit_depth: int, stream: bytes, text: bytes = b"") -> bytes:
    """Return a PNG of the zlib `stream` of rows. `text` is a keyword, a zero byte and a value."""
    header = _build_chunk(b"IHDR", _IHDR.pack(size[1], size[0], bit_depth, 0, 0, 0, 0))
    header += _build_chunk(b"tEXt", text) if text else []
    body = _build_chunk(b"IDAT", stream) + _build_chunk(b"IEND", b"")
    return b"".join([_SIGNATURE, *header, *body])


def _build_chunk(chunk_type: bytes, body: bytes) -> list[bytes]:
    checksum = isal_zlib.crc32(body, isal_zlib.crc32(chunk_type))
    return [len(body).to_bytes(4), chunk_type, body, checksum.to_bytes(4)]


def read_depth_size(data: bytes, path: str | Path) -> Size:
    remedy = "Save it again from the source, as 16-bit millimeters."
    return _read_grayscale_size(data, path, (16,), "depth", remedy)


def read_gray4_size(data: bytes, path: str | Path) -> Size:
    """Return the size of a 4-bit PNG, or of the 8-bit one that an image editor saves it as."""
    return _read_grayscale_size(data, path, (4, 8), "it", "Save it again as 8-bit grayscale.")


def _read_grayscale_size(
    data: bytes, path: str | Path, bit_depths: tuple[int, ...], subject: str, remedy: str
) -> Size:
    reject_lfs_pointer(data, path)
    if len(data) < 33 or data[:8] != _SIGNATURE or data[12:16] != b"IHDR":
        raise Real4DError(path, "not a PNG, or a truncated one", RESTORE_REMEDY)
    width, height, bit_depth, color_type, *_ = _IHDR.unpack_from(data, 16)
    if color_type or bit_depth not in bit_depths:
        mode = "color" if color_type else "grayscale"
        cause = f"{subject} is {bit_depth}-bit {mode}, not {bit_depths[-1]}-bit grayscale"
        raise Real4DError(path, cause, remedy)
    return check_pixel_limit(height, width, path)


def decode_depth(data: bytes, path: str | Path) -> U16:
    """Decode `data` to (H, W) millimeters."""
    height, width = read_depth_size(data, path)
    is_interlaced = data[28] != 0
    with _translate_errors(path):
        stream = read_idat_stream(memoryview(data))
        if is_interlaced:
            return _decode_with_pillow(data)
        inflated = deflate.zlib_decompress(stream, height * (1 + 2 * width))
        rows: U8 = np.frombuffer(inflated, np.uint8).reshape(height, 1 + 2 * width)
        if rows[:, 0].max() > PAETH:
            raise ValueError("unknown filter")
        is_all_up = (rows[:, 0] == UP).all()
        if "numba" not in sys.modules:
            if is_all_up:
                return unfilter_up_numpy(rows)
            if next(_decode_counter) < _DECODES_BEFORE_KERNEL:
                return _decode_with_pillow(data)
    from real4d_hf.format.codecs.png_filters import unfilter_rows, unfilter_up

    if is_all_up:
        return unfilter_up(rows)
    depth_mm = np.empty((height, width), np.uint16)
    unfilter_rows(rows, depth_mm)
    return depth_mm


def decode_gray4(data: bytes, path: str | Path, values: U8) -> U8:
    """Decode `data` to (H, W), with the entry of the (16,) `values` for each code."""
    height, width = read_gray4_size(data, path)
    bit_depth, is_interlaced, row_bytes = data[24], data[28] != 0, 1 + (width + 1) // 2
    with _translate_errors(path):
        stream = read_idat_stream(memoryview(data))
        if bit_depth == 4 and not is_interlaced:
            inflated = deflate.zlib_decompress(stream, height * row_bytes)
            rows: U8 = np.frombuffer(inflated, np.uint8).reshape(height, row_bytes)
            if (rows[:, 0] == UP).all():
                pairs = np.stack([values.repeat(16), np.tile(values, 16)], 1).view(np.uint16)[:, 0]
                pixels = pairs.take(_sum_rows(rows[:, 1:])).view(np.uint8)
                return np.ascontiguousarray(pixels[:, :width])
        return np.asarray(values.take(_decode_with_pillow(data, np.uint8) >> 4))


@contextmanager
def _translate_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, SyntaxError, deflate.DeflateError) as error:
        raise Real4DError(path, f"a truncated or damaged PNG ({error})", RESTORE_REMEDY) from error


def unfilter_up_numpy(rows: U8) -> U16:
    """Decode (H, 1 + 2 W) Up-filtered `rows` to (H, W) without the one-second import of Numba."""
    return _sum_rows(rows[:, 1:]).view(">u2").astype(np.uint16)


def _sum_rows(differences: U8) -> U8:
    """Return the cumulative sum of the rows of `differences`, modulo 256.

    `cumsum` is slow along columns, so this is a blocked prefix sum: within blocks, then across.
    """
    block = math.isqrt(len(differences))
    sums = np.empty(differences.shape, np.uint8)
    sums[::block] = differences[::block]
    for k in range(1, block):
        np.add(sums[k - 1 : -1 : block], differences[k::block], out=sums[k::block])
    for top in range(block, len(differences), block):
        sums[top : top + block] += sums[top - 1]
    return sums


def _decode_with_pillow(data: bytes, dtype: type[np.generic] = np.uint16) -> Array:
    from PIL import PngImagePlugin

    return np.array(PngImagePlugin.PngImageFile(io.BytesIO(data)), dtype)


def read_idat_stream(data: memoryview) -> bytes | memoryview:
    """Return the concatenated IDAT chunks of `data` after verifying the CRC of every chunk."""
    parts, start = list[memoryview](), len(_SIGNATURE)
    while True:
        end = start + 8 + int.from_bytes(data[start : start + 4])
        if end + 4 > len(data):
            raise ValueError("unexpected end of file")
        if deflate.crc32(data[start + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise ValueError("wrong checksum")
        chunk_type = bytes(data[start + 4 : start + 8])
        if chunk_type == b"IEND":
            return parts[0] if len(parts) == 1 else b"".join(parts)
        if chunk_type == b"IDAT":
            parts.append(data[start + 8 : end])
        start = end + 4


def to_meters(depth_mm: U16, out: F32 | None = None) -> F32:
    meters: F32 = np.divide(depth_mm, np.float32(MILLIMETERS_PER_METER), out=out)
    return meters
