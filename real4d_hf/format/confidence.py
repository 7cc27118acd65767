"""Depth confidence and the color verification mask, which share one byte per pixel.

In memory, the low seven bits are the confidence in percent, and the high bit is `image_mask`.
A file has four bits per pixel: `image_mask`, then an index into `STORED_PERCENTS`.
"""

from collections.abc import Sequence
from numbers import Real

import numpy as np

from real4d_hf.core.arrays import F32, U8, U16, Array, Bool
from real4d_hf.format.camera_files import round_fraction
from real4d_hf.format.codecs.png import decode_gray4, encode_gray4
from real4d_hf.format.modality_spec import FrameArrays, StoredFile
from real4d_hf.geometry.windows import CropWindow, resample_nearest

CONFIDENCE_KEY, IMAGE_MASK_KEY = "confidence", "image_mask"
IMAGE_MASK_BIT = 128
PERCENT_BITS = IMAGE_MASK_BIT - 1
PERCENT_LEVELS = (*range(10, 100, 10), 95, 98, 99)
"""A rendered confidence is rounded down to one of these, or to 0."""
STORED_PERCENTS = (0, 1, 70, 80, 90, 95, 98, 99)
"""The levels that a file can hold, which keep it within a tenth of a frame's bytes."""
_PACKED_BY_CODE = np.add.outer([0, IMAGE_MASK_BIT], STORED_PERCENTS).ravel().astype(np.uint8)
_CODE_BY_PACKED = (_PACKED_BY_CODE.searchsorted(np.arange(256), "right") - 1).astype(np.uint8)


def validate_min_confidence(value: object) -> float | None:
    """Return `value` as a probability, or None if it is None."""
    if value is None:
        return None
    if not isinstance(value, bool) and isinstance(value, Real) and 0 <= float(value) <= 1:
        return float(value)
    raise ValueError(f"min_confidence must be a probability from 0 to 1, not {value!r}")


def round_up_to_level(min_confidence: float) -> float:
    """Return the lowest level that passes `min_confidence`. 0 stays 0, and above 0.99 gives 1."""
    levels = (percent / 100 for percent in (0, *PERCENT_LEVELS, 100))
    return next(level for level in levels if np.float32(level) >= np.float32(min_confidence))


def pack_confidence(percent: Array, image_mask: Bool) -> U8:
    """Return the packed bytes of the whole numbers `percent`, from 0 to 100, and `image_mask`."""
    packed: U8 = percent.astype(np.uint8, copy=False) | image_mask * np.uint8(IMAGE_MASK_BIT)
    return packed


def unpack_confidence(packed: U8) -> F32:
    confidence: F32 = np.divide(packed & PERCENT_BITS, np.float32(100))
    return confidence


def unpack_image_mask(packed: U8) -> Bool:
    return packed >= IMAGE_MASK_BIT


def unpack_arrays(packed: U8) -> dict[str, Array]:
    """Return the confidence and image mask in `packed`, by sample key."""
    return {CONFIDENCE_KEY: unpack_confidence(packed), IMAGE_MASK_KEY: unpack_image_mask(packed)}


def clear_confidence(packed: U8, is_kept: Bool) -> U8:
    """Return `packed` with a confidence of 0 outside `is_kept`. The image mask is unchanged."""
    cleared: U8 = packed & (is_kept * np.uint8(PERCENT_BITS) | np.uint8(IMAGE_MASK_BIT))
    return cleared


def select_confident_pixels(packed: U8, min_confidence: float) -> Bool:
    """Return the mask of the pixels of `packed` whose confidence is at least `min_confidence`."""
    percents = np.arange(101, dtype=np.uint8)
    min_percent = np.count_nonzero(unpack_confidence(percents) < np.float32(min_confidence))
    return np.asarray(packed & PERCENT_BITS >= int(min_percent))


def reconcile_with_depth(packed: U8, depth_mm: U16) -> U8:
    """Return `packed` with a confidence of 0 exactly where `depth_mm` is 0.

    Depth without a confidence gets the lowest one, 1 %, since nothing verified it.
    """
    has_depth = depth_mm > 0
    is_added = has_depth & (packed & PERCENT_BITS == 0)
    return np.asarray(clear_confidence(packed, has_depth) | is_added, np.uint8)


def compute_image_fraction(packed: U8) -> float:
    """Return `valid_image`: the rounded fraction of `packed` whose image mask is true."""
    return round_fraction(np.count_nonzero(unpack_image_mask(packed)) / packed.size)


def derive_confidence(frame: FrameArrays) -> U8:
    if frame.packed_confidence is None:
        raise ValueError("the confidence modality requires frames with packed_confidence")
    return frame.packed_confidence


def encode_confidence(packed: U8) -> bytes:
    """Encode the (H, W) `packed` bytes, with each confidence rounded down to a stored level."""
    return encode_gray4(_CODE_BY_PACKED.take(packed))


def decode_confidence(data: bytes, path: str) -> U8:
    """Decode the PNG `data` to (H, W) packed bytes."""
    return decode_gray4(data, path, _PACKED_BY_CODE)


def resize_confidence(file: StoredFile, window: CropWindow) -> U8:
    """Return `window` of `file` as packed bytes, sampled at the same pixels as depth."""
    return resample_nearest(decode_confidence(file.data, file.path), window)


def load_confidences(
    files: Sequence[StoredFile], windows: Sequence[CropWindow], _: bool
) -> dict[str, Array]:
    return unpack_arrays(np.stack(list(map(resize_confidence, files, windows))))
