"""Compares the valid fraction of decoded depth with the declared one, and counts flying pixels."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from real4d_hf.core.arrays import F64, U16
from real4d_hf.core.files import RESTORE_REMEDY
from real4d_hf.format.camera_files import compute_valid_fraction, is_same_fraction
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import DEPTHS
from real4d_hf.storage import Storage
from real4d_hf.storage.integrity import format_mismatch_remedy
from real4d_hf.validate.confidence import ConfidenceStatistics
from real4d_hf.validate.report import ValidationReport

_DENSE_FRACTION = 0.5
"""A valid fraction this large is not expected to drop to zero in an adjacent frame."""
_FLYING_WINDOW = np.ones((7, 7), np.uint8)
_DISCONTINUITY_SHIFT = 2
"""A window has a discontinuity if its depth range exceeds `near >> 2`, a quarter of its minimum."""
_FLYING_RATIO = 1.07
"""A flying pixel differs from both extremes of its window by more than this factor."""
_SAMPLING_INTERVAL, _MIN_SAMPLED_FRAMES, _MAX_SAMPLED_FRAMES = 16, 8, 128


@dataclass
class DepthStatistics:
    """Depth measurements accumulated over a scene or a part of it."""

    measured: dict[Trajectory, dict[int, float]] = field(default_factory=dict)
    """The valid fraction of each decoded frame, by zero-based index."""
    declared: dict[Trajectory, F64] = field(default_factory=dict)
    """The (N,) valid fractions of each readable camera file."""
    flying_count: int = 0
    valid_count: int = 0
    """Both pixel counts cover only the sampled frames."""
    confidence: ConfidenceStatistics = field(default_factory=ConfidenceStatistics)

    def add_frame(
        self, trajectory: Trajectory, index: int, depth_mm: U16, is_sampled: bool
    ) -> None:
        self.measured.setdefault(trajectory, {})[index] = compute_valid_fraction(depth_mm)
        if is_sampled:
            self.flying_count += count_flying_pixels(depth_mm)
            self.valid_count += int(np.count_nonzero(depth_mm))

    def merge_statistics(self, other: "DepthStatistics") -> None:
        for trajectory, fractions in other.measured.items():
            self.measured.setdefault(trajectory, {}).update(fractions)
        self.declared |= other.declared
        self.confidence.merge_statistics(other.confidence)
        self.flying_count += other.flying_count
        self.valid_count += other.valid_count

    def report_findings(self, storage: Storage, scene_path: str, report: ValidationReport) -> None:
        for trajectory, declared in self.declared.items():
            measured = self.measured.get(trajectory, {})
            _check_declared_fractions(storage, trajectory, measured, declared, report)
            _check_empty_frames(trajectory, measured, declared, report)
        self.confidence.report_findings(storage, report)
        if self.valid_count:
            report.flying_pct[scene_path] = round(100 * self.flying_count / self.valid_count, 3)


def _check_declared_fractions(
    storage: Storage,
    trajectory: Trajectory,
    measured: dict[int, float],
    declared: F64,
    report: ValidationReport,
) -> None:
    for index, fraction in measured.items():
        if not (np.isnan(declared[index]) or is_same_fraction(fraction, declared[index])):
            actual = f"{100 * fraction:.4g} %" if fraction else "no"
            cause = f"has {actual} valid depth, but its camera states {100 * declared[index]:.4g} %"
            path = DEPTHS.get_path(trajectory, index)
            report.add_error("valid depth", path, cause, format_mismatch_remedy(storage))


def _check_empty_frames(
    trajectory: Trajectory, measured: dict[int, float], declared: F64, report: ValidationReport
) -> None:
    """Report empty frames that have no `declared` fraction: as errors if an adjacent frame is
    dense, and otherwise as a warning."""
    empty = [i for i, fraction in measured.items() if not fraction and np.isnan(declared[i])]
    abrupt = [i for i in empty if max(measured.get(i + k, 0) for k in (-1, 1)) >= _DENSE_FRACTION]
    for index in abrupt:
        cause = "has no valid depth, though an adjacent frame is at least half valid"
        report.add_error("blank frames", DEPTHS.get_path(trajectory, index), cause, RESTORE_REMEDY)
    if len(empty) > len(abrupt):
        cause = f"{len(empty):,} of its frames have no valid depth"
        remedy = "If that is not intended, restore them."
        report.add_warning("blank frames", DEPTHS.get_directory(trajectory), cause, remedy)


def count_flying_pixels(depth_mm: U16) -> int:
    """Count the pixels of the (H, W) `depth_mm` that lie between the sides of a discontinuity."""
    one = np.uint16(1)  # subtracting it wraps invalid pixels to the maximum, so erosion skips them
    minima = np.asarray(cv2.erode(depth_mm - one, _FLYING_WINDOW), np.uint16) + one
    maxima = np.asarray(cv2.dilate(depth_mm, _FLYING_WINDOW), np.uint16)
    candidates = np.flatnonzero(maxima - minima > minima >> _DISCONTINUITY_SHIFT)
    depth, near, far = (array.take(candidates) for array in (depth_mm, minima, maxima))
    return int(np.count_nonzero((depth > _FLYING_RATIO * near) & (depth < far / _FLYING_RATIO)))


def sample_frames(trajectories: list[Trajectory], frame_count: int) -> set[tuple[Trajectory, int]]:
    """Return a seeded sample of (trajectory, zero-based index) pairs for counting flying pixels."""
    total = len(trajectories) * frame_count
    count = min(max(total // _SAMPLING_INTERVAL, _MIN_SAMPLED_FRAMES), _MAX_SAMPLED_FRAMES, total)
    indices = np.random.default_rng(0).choice(total, count, replace=False).tolist()
    return {(trajectories[index // frame_count], index % frame_count) for index in indices}
