"""Scorers for each kind of prediction. Depth, images and flow share one pass over the frames."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from real4d_hf.core.arrays import F64, U8, Array, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.evaluation.ground_truth import EvaluationTask, FrameGroundTruth
from real4d_hf.evaluation.predictions import (
    CAMERA_TRACKS_KEY,
    VISIBILITY_KEY,
    PredictedArray,
    read_array_names,
)
from real4d_hf.evaluation.report import COVERAGE_NAMES
from real4d_hf.format.codecs import MILLIMETERS_PER_METER, to_meters
from real4d_hf.geometry.antialiasing import resample_into
from real4d_hf.geometry.cameras import (
    invert_pose,
    is_in_view,
    project_points,
    to_camera_coordinates,
)
from real4d_hf.geometry.motion import PinholeCamera, SurfaceMap, derive_motion, is_moving
from real4d_hf.geometry.windows import CropWindow, resample_nearest
from real4d_hf.metrics.cameras import STATIC_TOLERANCE, as_rigid_poses, camera_scores
from real4d_hf.metrics.depth import DepthFrame, score_depth_frames
from real4d_hf.metrics.flow import (
    FLOW_SUM_COUNT,
    average_flow_errors,
    check_flow_not_constant,
    sum_flow_errors,
)
from real4d_hf.metrics.images import check_color_range, picture_scores, quantize_image
from real4d_hf.metrics.scores import (
    Scores,
    Unusable,
    as_float32,
    average_scores,
    merge_dynamic_scores,
)
from real4d_hf.metrics.tracks import SHORTER_SIDE, track_scores

_INVERTED_POSE_RATIO = 5
"""Poses are reported as likely w2c if inverting them divides rpe_trans by more than this."""
_UNIFORM_TOLERANCE = 16
"""A ground-truth image is uniform if each channel's range is at most this many intensities."""


def _get_coverage(kind: str, total: int, count: int, dynamic_count: int = 0) -> Scores:
    """Return the fractions of `total` elements behind the overall and the dynamic scores."""
    name = COVERAGE_NAMES[kind]
    return merge_dynamic_scores(*({name: n / total} if n else {} for n in (count, dynamic_count)))


class FrameScorer[Result](ABC):
    """A map-reduce scorer: `process_frame` runs on any thread, and `reduce_results` runs once."""

    channel_shape: ClassVar[tuple[int, ...]] = ()
    optional_frame_count: ClassVar[int] = 0  # the trailing frames that a prediction can omit

    def __init__(self, task: EvaluationTask, array: PredictedArray) -> None:
        frame_count, shape = len(task.cameras), array.shape
        lengths = range(frame_count - self.optional_frame_count, frame_count + 1)
        if len(shape) < 3 or shape[0] not in lengths or shape[3:] != self.channel_shape:
            axes = " or ".join(map(str, lengths)), "H", "W", *map(str, self.channel_shape)
            raise array.build_shape_error(f"({', '.join(axes)})")
        self.task, self.array = task, array
        self.window = task.region.to_prediction_window(array.key, (shape[1], shape[2]))
        self._pixel_counts: list[tuple[int, int, int]] = []

    def record_coverage(self, valid: Bool, dynamic: Bool) -> None:
        """Record that a frame is scored on the pixels in `valid`."""
        count, dynamic_count = np.count_nonzero(valid), np.count_nonzero(valid & dynamic)
        self._pixel_counts.append((valid.size, int(count), int(dynamic_count)))

    def compute_scores(self, results: list[Result]) -> Scores:
        """Return the reduced `results`, with the fraction of pixels behind them."""
        if not (scores := self.reduce_results(results)):
            return {}
        return scores | _get_coverage(self.array.key, *np.sum(self._pixel_counts, 0).tolist())

    @abstractmethod
    def process_frame(self, predicted: Array, truth: FrameGroundTruth) -> Result: ...

    @abstractmethod
    def reduce_results(self, results: list[Result]) -> Scores: ...


class DepthScorer(FrameScorer[DepthFrame]):
    def __init__(self, task: EvaluationTask, array: PredictedArray) -> None:
        super().__init__(task, array)
        if array.dtype.kind != "f" and task.align == "none":
            remedy = "Use floats in the unit of c2w: millimeters / 1000."
            raise Unusable(array.key, f'has the dtype {array.dtype}, and align is "none"', remedy)

    def process_frame(self, predicted: Array, truth: FrameGroundTruth) -> DepthFrame:
        assert truth.depth_mm is not None
        depth = resample_nearest(as_float32(predicted), self.window)
        true_depth_mm = self.task.region.crop_frame(truth.depth_mm)
        self.record_coverage(truth.has_depth, truth.dynamic)
        return DepthFrame.from_arrays(depth, true_depth_mm, truth.dynamic)

    def reduce_results(self, results: list[DepthFrame]) -> Scores:
        scores = score_depth_frames(results, self.task.align, 1 / MILLIMETERS_PER_METER)
        if self.task.align != "scale-shift" and any(frame.nonpositive_count for frame in results):
            self.task.notes.append("depth is 0 or less at valid pixels, which count as errors")
        return scores


class ImageScorer(FrameScorer[Scores]):
    channel_shape = (3,)

    def process_frame(self, predicted: Array, truth: FrameGroundTruth) -> Scores:
        spec, region = self.task.image_spec, self.task.region
        file = self.task.read_frame_file(spec, truth.frame_index)
        # A captured image is ground truth wherever it was recorded, a render where it is verified.
        if spec.is_captured:
            valid = region.crop_frame(spec.decode_mask(file))
        else:
            valid = truth.has_depth & self.task.read_image_mask(truth.frame_index)
        image, out_of_range = quantize_image(predicted)
        if out_of_range.any():
            check_color_range(resample_nearest(out_of_range, self.window), valid)
        if self.window != CropWindow.from_full_image(out_of_range.shape, out_of_range.shape):
            planes = np.empty((3, *self.window.size), np.uint8)
            resample_into(planes, image, self.window)
            image = np.stack(list(planes), -1)
        true_image = region.crop_frame(spec.decode_file(file))
        _check_image_not_blank(image, true_image, valid)
        self.record_coverage(valid, truth.dynamic)
        return picture_scores(image, true_image, valid, moving=truth.dynamic)

    def reduce_results(self, results: list[Scores]) -> Scores:
        return average_scores(results)


def _check_image_not_blank(image: U8, truth: U8, valid: Bool) -> None:
    """Raise `Unusable` if `image` has a single color, unless `truth` is uniform where `valid`."""
    if any((rows != image[0, 0]).any() for rows in (image[len(image) // 2], image)):
        return
    if valid.any() and np.ptp(truth[valid], axis=0).max() > _UNIFORM_TOLERANCE:
        raise Unusable("image", "has a single color", "Predict every frame.")


class FlowScorer(FrameScorer[F64]):
    channel_shape = (2,)
    optional_frame_count = 1

    def process_frame(self, predicted: Array, truth: FrameGroundTruth) -> F64:
        assert truth.depth_mm is not None and truth.motion is not None
        cameras, index, window = self.task.cameras, truth.frame_index, self.window
        if index + 1 == len(cameras):
            return np.zeros(FLOW_SUM_COUNT)
        camera = PinholeCamera(cameras.intrinsics[index], cameras.c2w[index])
        next_camera = PinholeCamera(cameras.intrinsics[index + 1], cameras.c2w[index + 1])
        scene_flow = truth.motion.to_dense(np.zeros((*cameras.size, 3), np.float32))
        surface = SurfaceMap(to_meters(truth.depth_mm), scene_flow, camera)
        motion = derive_motion(surface, next_camera)
        flow = as_float32(predicted)
        if (window.height, window.width) != window.size:  # Rescale the vectors to stored pixels.
            scale_x, scale_y = window.size[1] / window.width, window.size[0] / window.height
            flow = as_float32(flow * np.tile([scale_x, scale_y], (flow.shape[1], 1)))
        true_flow, valid = map(self.task.region.crop_frame, (motion.flow, motion.flow_valid))
        self.record_coverage(valid, truth.dynamic)
        return sum_flow_errors(resample_nearest(flow, window), true_flow, valid, truth.dynamic)

    def reduce_results(self, results: list[F64]) -> Scores:
        check_flow_not_constant(sums := sum(results, np.zeros(FLOW_SUM_COUNT)))
        return average_flow_errors(sums)


FRAME_SCORERS: dict[str, type[FrameScorer[Any]]]
FRAME_SCORERS = {"depth": DepthScorer, "image": ImageScorer, "flow": FlowScorer}
type _ByScorer[Value] = dict[FrameScorer[Any], Value]


def score_frames(
    task: EvaluationTask, scorers: Sequence[FrameScorer[Any]]
) -> Iterator[Scores | Unusable]:
    """Yield the scores or the error of each of `scorers`. An error stops only its own scorer."""
    errors: _ByScorer[Unusable] = {}
    results: _ByScorer[list[Any]] = {scorer: [] for scorer in scorers}

    def read_predictions() -> Iterator[tuple[int, _ByScorer[Array]]]:
        streams = {scorer: scorer.array.iterate_frames() for scorer in scorers}
        for index in range(len(task.cameras)):
            predictions = {}
            for scorer, stream in streams.items():
                try:
                    if scorer not in errors and index < scorer.array.shape[0]:
                        predictions[scorer] = next(stream)
                except Unusable as error:
                    errors[scorer] = error
            if predictions:
                yield index, predictions

    def process_predictions(item: tuple[int, _ByScorer[Array]]) -> _ByScorer[Any]:
        index, predictions = item
        truth, frame_results = task.read_ground_truth(index), {}
        for scorer, predicted in predictions.items():
            try:
                frame_results[scorer] = scorer.process_frame(predicted, truth)
            except Unusable as error:
                cause = f"{error.cause}, first in frame {index + 1}"
                frame_results[scorer] = Unusable(error.path, cause, error.remedy)
        return frame_results

    for frame_results in map_in_threads(process_predictions, read_predictions()):
        for scorer, result in frame_results.items():
            if isinstance(result, Unusable):
                errors.setdefault(scorer, result)
            results[scorer].append(result)
    for scorer in scorers:
        try:
            yield errors.get(scorer) or scorer.compute_scores(results[scorer])
        except Unusable as error:
            yield error
    results.clear()  # An error's traceback would otherwise keep the results in memory.


def score_cameras(task: EvaluationTask, path: Path) -> Scores:
    """Score the c2w array in `path`, and add a note if it is likely world-to-camera."""
    c2w = _read_poses(task, path)
    scores = camera_scores(c2w, task.cameras.c2w)
    if "ate" not in scores:
        task.notes.append("`ate` and `rpe_trans` are not scored where the true camera is static")
        return scores
    with suppress(Unusable):  # An orbit has constant positions when inverted.
        inverted_error = camera_scores(invert_pose(c2w), task.cameras.c2w)["rpe_trans"]
        if scores["rpe_trans"] > max(_INVERTED_POSE_RATIO * inverted_error, STATIC_TOLERANCE):
            task.notes.append("c2w fits far better inverted, so it may be world-to-camera")
    return scores | _get_coverage("c2w", 1, 1)


def _read_poses(task: EvaluationTask, path: Path) -> F64:
    return as_rigid_poses(list(_iterate_frames(path, "c2w", (len(task.cameras), 4, 4))))


def _iterate_frames(path: Path, key: str, shape: tuple[int, ...]) -> Iterator[Array]:
    array = PredictedArray.from_file(path, key)
    if array.shape != shape:
        raise array.build_shape_error(str(shape))
    return array.iterate_frames()


def score_tracks(task: EvaluationTask, path: Path, kinds: Collection[str]) -> Scores:
    """Score the tracks that are ever visible in `task.region`, in the frames that define them."""
    stored, window = task.storage.read_tracks(task.trajectory), task.region.window
    tracks, cameras = stored.tracks, task.cameras
    intrinsics, shape = window.transform_intrinsics(cameras.intrinsics), (len(cameras), len(tracks))
    point_frames = _iterate_predicted_points(task, path, kinds, shape)
    has_visibility = VISIBILITY_KEY in kinds
    flag_frames: Iterator[Array] = repeat(np.ones(len(tracks)))
    if has_visibility:
        flag_frames = _iterate_frames(path, VISIBILITY_KEY, shape)

    rows = []
    is_ever_visible, is_dynamic = np.zeros(len(tracks), bool), np.zeros(len(tracks), bool)
    previous_points = tracks.at(0)
    for index, ((predicted, c2w), flags) in enumerate(zip(point_frames, flag_frames, strict=False)):
        track_ids, points = np.flatnonzero(tracks.is_defined_at(index)), tracks.at(index)
        truth, true_c2w = points[track_ids].astype(np.float64), cameras.c2w[index]
        is_in_region = is_in_view(*project_points(truth, intrinsics[index], true_c2w), window.size)
        visible = stored.get_visibility(index)[track_ids] & is_in_region
        is_ever_visible[track_ids[visible]] = True
        is_dynamic |= is_moving(np.nan_to_num(points - previous_points))
        previous_points = points
        pair = _to_camera_points(predicted[track_ids], c2w), _to_camera_points(truth, true_c2w)
        rows.append((track_ids, np.full(len(track_ids), index), *pair, visible, flags[track_ids]))

    filtered_rows = ([column[is_ever_visible[row[0]]] for column in row] for row in rows)
    columns = map(np.concatenate, zip(*filtered_rows, strict=True))
    track_ids, frame_indices, predicted, truth, visible, flags = columns
    focals = np.sqrt(intrinsics[:, 0, 0] * intrinsics[:, 1, 1]) * SHORTER_SIDE / min(window.size)
    counts = int(visible.sum()), int(is_dynamic[track_ids[visible]].sum())
    return _get_coverage("tracks", shape[0] * shape[1], *counts) | track_scores(
        predicted,
        truth,
        visible,
        focals[frame_indices],
        predicted_visible=_as_visibility_mask(flags) if has_visibility else None,
        align=task.align,
        moving=is_dynamic[track_ids],
    )


def _iterate_predicted_points(
    task: EvaluationTask, path: Path, kinds: Collection[str], shape: tuple[int, int]
) -> Iterator[tuple[Array, F64]]:
    """Return an iterator over each frame's (N, 3) points and (4, 4) c2w, in one world frame."""
    if CAMERA_TRACKS_KEY not in (keys := read_array_names(path)):
        poses = _read_poses(task, path) if "c2w" in kinds else task.cameras.c2w
        return zip(_iterate_frames(path, "tracks", (*shape, 3)), poses, strict=True)
    if "tracks" in keys:
        raise Unusable("tracks", f"is also present as {CAMERA_TRACKS_KEY}", "Remove one of them.")
    return zip(_iterate_frames(path, CAMERA_TRACKS_KEY, (*shape, 3)), repeat(np.eye(4)))


def _to_camera_points(points: Array, c2w: F64) -> Array:
    with np.errstate(all="ignore"):
        return as_float32(to_camera_coordinates(points, c2w))


def _as_visibility_mask(values: Array) -> Bool:
    if not ((values == 0) | (values == 1)).all():
        remedy = "Use booleans, such as probability > 0.5."
        raise Unusable(VISIBILITY_KEY, "contains values other than 0 and 1", remedy)
    return np.asarray(values == 1)
