"""The verdict on a generated scene: its grade, and the cause and remedy of each limitation."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from real4d_hf.core.console import escape_unprintable
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.generation.train.camera_diagnostics import (
    MAX_UNEXPLAINED_PERCENT,
    split_unexplained_warning,
)

_MAX_LISTED_CAMERAS = 5


class Grade(IntEnum):
    GOOD, LIMITED, POOR = range(3)


_GRADE_LABELS = ("good", "usable, with limits", "poor")


class _Criterion(NamedTuple):
    """Two thresholds on the quality `metric`. If `poor` exceeds `limited`, lower is better."""

    metric: str
    limited: float
    poor: float
    summary: str
    """The format of a value that is good."""
    cause: str
    remedy: str

    def grade_value(self, value: float) -> Grade:
        sign = 1 if self.poor > self.limited else -1
        return Grade(sum(sign * value > sign * limit for limit in (self.limited, self.poor)))


_UNEXPLAINED = _Criterion(
    "unexplained_pct",
    limited=MAX_UNEXPLAINED_PERCENT,
    poor=15,
    summary="",
    cause="The model does not explain {:.0f} % of the training images",
    remedy="Check the calibration and synchronization, or try a larger --preset.",
)
_CRITERIA = (
    _UNEXPLAINED,
    _Criterion(
        "valid_image_pct",
        limited=90,
        poor=70,
        summary="{:.0f} % verified color",
        cause="The captured images verify the color of only {:.0f} % of the pixels",
        remedy="Apply image_mask in training, or add cameras.",
    ),
    _Criterion(
        "valid_depth_pct",
        limited=70,
        poor=30,
        summary="{:.0f} % valid depth",
        cause="Only {:.0f} % of the pixels have valid depth",
        remedy="The rest lacks texture or parallax: add cameras, or widen the rig.",
    ),
    _Criterion(
        "heldout_psnr",
        limited=27,
        poor=22,
        summary="{:.1f} dB on held-out cameras",
        cause="Renders match the held-out cameras at only {:.1f} dB",
        remedy="Check their calibration and exposure, or add cameras near them.",
    ),
)
_COVERAGE_METRICS = ("valid_image_pct", "valid_depth_pct")


class Limitation(NamedTuple):
    grade: Grade
    text: str


def format_verdict(scene_path: str, entry: SceneInfo) -> str:
    """Return a line with the grade of `entry`, and then a line for each limitation, worst first."""
    metrics = _normalize_metrics(entry.quality)
    limitations = sorted(_find_limitations(entry, metrics), key=lambda each: -each.grade)
    headline = f"{scene_path}: {_GRADE_LABELS[limitations[0].grade if limitations else Grade.GOOD]}"
    summaries = [
        criterion.summary.format(value)
        for criterion in _CRITERIA
        if criterion.summary and (value := metrics.get(criterion.metric)) is not None
        if criterion.grade_value(value) is Grade.GOOD
    ]
    headline += f" ({', '.join(summaries)})." if summaries and not limitations else "."
    return "\n  ".join([headline, *(escape_unprintable(each.text) for each in limitations)])


def _normalize_metrics(quality: dict[str, float]) -> dict[str, float]:
    """Return `quality` with its coverage relative to the opaque pixels of the captured images."""
    opaque_fraction = max(1 - quality.get("transparent_pct", 0) / 100, 0.01)
    names = quality.keys() & _COVERAGE_METRICS
    return quality | {name: min(quality[name] / opaque_fraction, 100) for name in names}


def _find_limitations(entry: SceneInfo, metrics: dict[str, float]) -> Iterator[Limitation]:
    warnings = {c: split_unexplained_warning(text) for c, text in entry.camera_warnings.items()}
    unexplained = {camera: percent for camera, (_, percent) in warnings.items() if percent}
    for criterion in _CRITERIA:
        if (value := metrics.get(criterion.metric)) is None:
            continue
        grade, cause = criterion.grade_value(value), criterion.cause.format(value)
        if criterion is _UNEXPLAINED and unexplained:
            cause = cause if grade else "The model does not explain every training image"
            grade, cause = max(grade, Grade.LIMITED), f"{cause}: {_format_cameras(unexplained)}"
        if grade:
            yield Limitation(grade, f"{cause}. {criterion.remedy}")
    if "valid_image_pct" not in metrics:
        yield Limitation(Grade.LIMITED, "An earlier release generated it, and verified no colors.")
    for camera, (warning, _) in warnings.items():
        if warning:
            is_corrected = all(part.endswith("(corrected)") for part in warning.split("; "))
            yield Limitation(
                Grade.GOOD if is_corrected else Grade.LIMITED, f"Camera {camera} {warning}."
            )


def _format_cameras(percents: dict[str, int]) -> str:
    """List the cameras with the largest `percents`."""
    names = sorted(percents, key=lambda name: -percents[name])
    listed = ", ".join(f"{percents[name]} % of {name}" for name in names[:_MAX_LISTED_CAMERAS])
    omitted_count = len(names) - _MAX_LISTED_CAMERAS
    return listed + (f", and {omitted_count} more in camera_warnings" if omitted_count > 0 else "")
