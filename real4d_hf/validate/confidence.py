"""Compares decoded confidence with the depth and the declared `valid_image` of its frame."""

import zlib
from dataclasses import dataclass, field

import numpy as np

from real4d_hf.core.arrays import F64, U8, U16, Bool
from real4d_hf.format.camera_files import is_same_fraction
from real4d_hf.format.confidence import PERCENT_BITS, compute_image_fraction
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import CONFIDENCE
from real4d_hf.storage import Storage
from real4d_hf.storage.integrity import format_mismatch_remedy
from real4d_hf.validate.report import ValidationReport

type _FrameKey = tuple[Trajectory, int]  # with a zero-based index


@dataclass
class ConfidenceStatistics:
    """Measurements by frame. Separate tasks decode depth and confidence, so masks are hashed."""

    depth_hashes: dict[_FrameKey, int] = field(default_factory=dict)
    confidence_hashes: dict[_FrameKey, int] = field(default_factory=dict)
    measured: dict[_FrameKey, float] = field(default_factory=dict)
    declared: dict[Trajectory, F64] = field(default_factory=dict)
    """The (N,) `valid_image` of each readable camera file."""

    def add_depth(self, key: _FrameKey, depth_mm: U16) -> None:
        self.depth_hashes[key] = _hash_mask(depth_mm > 0)

    def add_confidence(self, key: _FrameKey, packed: U8) -> None:
        self.confidence_hashes[key] = _hash_mask(packed & PERCENT_BITS > 0)
        self.measured[key] = compute_image_fraction(packed)

    def merge_statistics(self, other: "ConfidenceStatistics") -> None:
        self.depth_hashes |= other.depth_hashes
        self.confidence_hashes |= other.confidence_hashes
        self.measured |= other.measured
        self.declared |= other.declared

    def report_findings(self, storage: Storage, report: ValidationReport) -> None:
        remedy = format_mismatch_remedy(storage)
        for key, fraction in sorted(self.measured.items()):
            (trajectory, index), mask_hash = key, self.confidence_hashes[key]
            path = CONFIDENCE.get_path(trajectory, index)
            if self.depth_hashes.get(key, mask_hash) != mask_hash:
                report.add_error("confidence", path, "is not 0 exactly where depth is 0", remedy)
            declared = self.declared[trajectory][index] if trajectory in self.declared else np.nan
            if not (np.isnan(declared) or is_same_fraction(fraction, declared)):
                cause = (
                    f"has an image_mask of {100 * fraction:.4g} %, "
                    f"but its camera states a valid_image of {100 * declared:.4g} %"
                )
                report.add_error("valid image", path, cause, remedy)


def _hash_mask(mask: Bool) -> int:
    return zlib.crc32(np.packbits(mask).tobytes())
