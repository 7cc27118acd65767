"""Checks tracks against depth and poses, and scene flow against the tracks.

Estimated motion never fits exactly, so a common error is reported only if applying its correction
clearly improves the fit.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, I64, Array, Bool, Size
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.format.checksums import compute_digest
from real4d_hf.format.codecs import to_meters
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import DEPTHS, MOTION, TRACKS
from real4d_hf.format.modality_spec import FrameModalitySpec
from real4d_hf.geometry.cameras import is_in_view, project_points
from real4d_hf.geometry.motion import is_moving
from real4d_hf.storage import Storage
from real4d_hf.validate.report import ValidationReport

_SAMPLED_FRAMES = 8
_SURFACE_TOLERANCE = 0.04
"""A visible point lies within this relative distance of the depths around its pixel."""
_DEPTH_MARGIN, _PIXEL_MARGIN = 0.015, 1.0
"""Noise does not reduce a relative depth residual or a flow error in pixels by this much."""
_MIN_POINTS, _MIN_IMPROVEMENT_RATIO = 12, 4
"""A correction must improve `_MIN_POINTS` points, plus this many for each one that it worsens."""
_FRAME_OFFSETS = {"one frame late": 1, "one frame early": -1}
_REMEDY = (
    "Restore it, or delete the scene's motion/ directory, run `real4d index`, and render it again."
)


def _build_axis_corrections() -> dict[str, F64]:
    """Return (3, 3) axis swaps and negations by description. Each matrix is its own inverse."""
    corrections = {"the sign reversed": -np.eye(3)}
    for a, b in combinations(range(3), 2):
        order = np.arange(3)
        order[[a, b]] = b, a
        corrections[f"{'xyz'[a]} and {'xyz'[b]} swapped"] = np.eye(3)[order]
        signs = np.where(order == np.arange(3), 1.0, -1.0)
        corrections[f"{'xyz'[a]} and {'xyz'[b]} reversed"] = np.diag(signs)
        corrections[f"{'xyz'[3 - a - b]} reversed"] = np.diag(-signs)
    return corrections


_AXIS_CORRECTIONS = _build_axis_corrections()


class _MotionCheckResult(NamedTuple):
    errors: list[tuple[str, str]]  # paths and causes
    tracks_digest: str


def check_motion(
    storage: Storage, trajectories: list[Trajectory], report: ValidationReport
) -> None:
    """Check the motion of one scene's `trajectories`, and that they all hold the same tracks."""
    if MOTION not in storage.get_modality_specs(trajectories[0]):
        return
    outputs = map_in_threads(partial(_check_trajectory, storage), trajectories)
    results = {t: result for t, result in zip(trajectories, outputs, strict=True) if result}
    digest_counts = Counter(result.tracks_digest for result in results.values())
    for trajectory, result in results.items():
        for path, cause in result.errors:
            report.add_error("motion", path, cause, _REMEDY)
        if result.tracks_digest != digest_counts.most_common(1)[0][0]:
            cause = "its points are not those of the scene's other trajectories"
            report.add_error("motion", TRACKS.get_path(trajectory), cause, _REMEDY)


def _check_trajectory(storage: Storage, trajectory: Trajectory) -> _MotionCheckResult | None:
    with suppress(Real4DError, OSError), np.errstate(all="ignore"):  # `check_files` reports these
        checker = _MotionChecker(storage, trajectory)
        return _MotionCheckResult(list(checker.find_errors()), checker.compute_tracks_digest())
    return None


class _MotionChecker:
    """The checks of one trajectory, at the frames with the most visible dynamic tracks."""

    def __init__(self, storage: Storage, trajectory: Trajectory) -> None:
        self._storage, self._trajectory = storage, trajectory
        self._cameras, content = storage.read_cameras(trajectory), storage.read_tracks(trajectory)
        self._tracks, self._get_visibility = content.tracks, content.get_visibility
        count = len(self._cameras)
        interior = np.arange(1, count - 2) if count > 3 else np.arange(count)
        segments = np.array_split(interior, min(_SAMPLED_FRAMES, len(interior)))
        candidates = (segment[:: -(-len(segment) // 8)] for segment in segments)
        self._indices = [int(max(group, key=self._count_dynamic_tracks)) for group in candidates]

    def compute_tracks_digest(self) -> str:
        arrays = self._tracks.start_frames, self._tracks.lengths, self._tracks.points
        return compute_digest(b"".join(array.tobytes() for array in arrays))

    def find_errors(self) -> Iterator[tuple[str, str]]:
        """Yield the path and the cause of each error."""
        trajectory, last = self._trajectory, len(self._cameras) - 1
        if not np.isnan(self._read_frame(MOTION, last)).all():
            yield MOTION.get_path(trajectory, last), "has scene flow, though no frame follows it"
        has_depth = DEPTHS in self._storage.get_modality_specs(trajectory)
        if has_depth and (cause := self._diagnose_tracks()):
            yield TRACKS.get_path(trajectory), cause
        elif cause := self._diagnose_scene_flow():
            yield MOTION.get_directory(trajectory), cause

    def _read_frame(self, spec: FrameModalitySpec, index: int) -> Array:
        file = self._storage.read_frame_file(self._trajectory, spec, index, self._cameras.size)
        return spec.decode_file(file)

    def _compute_displacements(self, index: int) -> F32:
        """Return the (N, 3) displacements from frame `index` to the next, with NaN if unknown."""
        return self._tracks.at(index + 1) - self._tracks.at(index)

    def _is_dynamic(self, index: int) -> Bool:
        return np.asarray(np.abs(self._compute_displacements(index)).sum(1) > 0)

    def _count_dynamic_tracks(self, index: int) -> int:
        return int((self._is_dynamic(index) & self._get_visibility(index)).sum())

    def _project_points(self, points: Array, index: int) -> tuple[F64, F64]:
        return project_points(points, self._cameras.intrinsics[index], self._cameras.c2w[index])

    def _diagnose_tracks(self) -> str | None:
        """Return the cause of an error if the tracks do not lie on the depth maps."""
        depths = {index: to_meters(self._read_frame(DEPTHS, index)) for index in self._indices}

        def stack_residuals(offset: int = 0, axes: F64 | None = None) -> F64:
            return np.stack(
                [self._compute_residuals(*item, offset, axes) for item in depths.items()]
            )

        residuals = stack_residuals()
        if _is_mostly_above(residuals, _SURFACE_TOLERANCE):
            for name, axes in _AXIS_CORRECTIONS.items():
                corrected = stack_residuals(axes=axes)
                is_improved = _is_significant_gain(residuals - corrected, _SURFACE_TOLERANCE)
                if is_improved and not _is_mostly_above(corrected, _SURFACE_TOLERANCE):
                    return f"its points have {name}, and so do not lie on the depth"
            return "most of its visible points do not lie on the depth"
        for name, offset in _FRAME_OFFSETS.items():
            if _is_significant_gain(residuals - stack_residuals(offset), _DEPTH_MARGIN):
                return f"its points are {name}, and so do not lie on the depth"
        is_dynamic = np.stack(list(map(self._is_dynamic, self._indices)))
        if _is_mostly_above(residuals[is_dynamic], _SURFACE_TOLERANCE):
            return "most of its visible dynamic points do not lie on the depth"
        return None

    def _compute_residuals(self, index: int, depth: F32, offset: int, axes: F64 | None) -> F64:
        """Return the (N,) relative distance of each point at frame `index + offset`, transformed by
        `axes`, from the range of `depth` around its pixel. The value is 1 outside the image, and
        NaN for a point that is not marked visible or has no valid depth."""
        visible = self._get_visibility(index + offset)
        points = self._tracks.at(index + offset)[visible]
        pixels, z = self._project_points(points if axes is None else points @ axes, index)
        neighborhood = depth.ravel()[_get_bilinear_taps(pixels, self._cameras.size)[0]]
        near, far = neighborhood.min(0), neighborhood.max(0)
        distance = np.where(near > 0, np.abs(z / np.clip(z, near, far) - 1), np.nan)
        residuals = np.full(len(self._tracks), np.nan)
        residuals[visible] = np.where(is_in_view(pixels, z, self._cameras.size), distance, 1)
        return residuals

    def _diagnose_scene_flow(self) -> str | None:
        """Return the cause of an error if the scene flow differs from the tracks' displacements."""
        samples = [self._sample_vectors(index) for index in self._indices]
        expected, stored, *adjacent = map(np.concatenate, zip(*samples, strict=True))
        speed, error = np.linalg.norm(expected, axis=1), np.linalg.norm(stored - expected, axis=1)
        dynamic = (speed > 0) & is_moving(stored) & ~np.isnan(error)
        hypotheses = {f"has {name}": stored @ axes for name, axes in _AXIS_CORRECTIONS.items()}
        hypotheses |= {
            f"is {name}": flow for name, flow in zip(_FRAME_OFFSETS, adjacent, strict=True)
        }

        # The error of slow motion never reaches a pixel, so the relative error is tested too.
        is_large = dynamic.sum() >= _MIN_POINTS and np.median(error[dynamic] / speed[dynamic]) > 0.5
        gains, is_inconsistent = {}, _is_mostly_wrong(error, speed)
        for name, corrected in hypotheses.items():
            corrected_error = np.linalg.norm(corrected - expected, axis=1)
            if is_inconsistent and _is_mostly_wrong(corrected_error, speed):
                continue
            gain = error - corrected_error
            is_halved = is_large and np.mean(gain[dynamic] > error[dynamic] / 2) > 0.75
            if is_halved or _is_significant_gain(gain, _PIXEL_MARGIN):
                gains[name] = np.nansum(gain)
        if gains:
            return f"its scene flow {max(gains, key=gains.__getitem__)}, compared with the tracks"
        return "its scene flow does not agree with the tracks" if is_inconsistent else None

    def _sample_vectors(self, index: int) -> list[F64]:
        """Return (M, 3) vectors, scaled to pixels, for the M tracks visible in frame `index`:
        their displacements, then the scene flow there at offset 0 and each of `_FRAME_OFFSETS`.
        """
        visible = self._get_visibility(index)
        pixels, depth = self._project_points(self._tracks.at(index)[visible], index)
        taps, weights = _get_bilinear_taps(pixels, self._cameras.size)
        nearest = np.take_along_axis(taps, weights.argmax(0)[None], 0)[0]
        vectors = [self._compute_displacements(index)[visible]]
        for offset in (0, *_FRAME_OFFSETS.values()):
            if 0 <= index + offset < len(self._cameras):
                vectors.append(self._read_frame(MOTION, index + offset).reshape(-1, 3)[nearest])
            else:
                vectors.append(np.full_like(vectors[0], np.nan))
        return [array * self._cameras.intrinsics[index, 0, 0] / depth[:, None] for array in vectors]


def _get_bilinear_taps(pixels: Array, size: Size) -> tuple[I64, F32]:
    """Return the (4, N) flat indices and (4, N) bilinear weights for the (N, 2) `pixels`."""
    height, width = size
    x = np.fmin(np.fmax(pixels[:, 0] - 0.5, 0), width - 1).astype(np.float32)  # NaN becomes 0
    y = np.fmin(np.fmax(pixels[:, 1] - 0.5, 0), height - 1).astype(np.float32)
    left, top = x.astype(np.int64), y.astype(np.int64)
    right, bottom = np.minimum(left + 1, width - 1), np.minimum(top + 1, height - 1)
    dx, dy = x - np.floor(x), y - np.floor(y)
    indices = [row * width + column for row in (top, bottom) for column in (left, right)]
    weights = [wy * wx for wy in (1 - dy, dy) for wx in (1 - dx, dx)]
    return np.stack(indices), np.stack(weights)


def _is_significant_gain(gains: Array, margin: float) -> bool:
    """Return whether far more `gains` exceed `margin` than fall below its negative, which noise
    would do equally often. NaN is ignored."""
    improved_count, worsened_count = (gains > margin).sum(), (gains < -margin).sum()
    return bool(improved_count >= _MIN_POINTS + _MIN_IMPROVEMENT_RATIO * worsened_count)


def _is_mostly_wrong(errors: Array, speeds: Array) -> bool:
    """Return whether the `errors` of most points, or most fast ones, exceed half their `speeds`."""
    excess, is_fast = errors - speeds / 2, speeds > 2 * _PIXEL_MARGIN
    return any(_is_mostly_above(values, _PIXEL_MARGIN) for values in (excess, excess[is_fast]))


def _is_mostly_above(errors: Array, limit: float) -> bool:
    return bool((errors > limit).sum() >= max(_MIN_POINTS, int((errors <= limit).sum())))
