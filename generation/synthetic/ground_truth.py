"""Score a generated scene against the ray-traced scene that its capture showed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, F64, U8, Array, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.format.codecs import MILLIMETERS_PER_METER, to_meters
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import DEPTHS, IMAGES, MOTION
from real4d_hf.format.modality_spec import FrameModalitySpec
from real4d_hf.generation.stereo.image_motion import compute_optical_flow
from real4d_hf.generation.synthetic.base import SyntheticScene
from real4d_hf.generation.synthetic.realistic_scenes import RealisticScene
from real4d_hf.geometry.cameras import (
    get_pixel_centers,
    is_in_view,
    project_points,
    unproject_pixels,
)
from real4d_hf.geometry.motion import PinholeCamera, SurfaceMap, derive_motion, is_moving
from real4d_hf.metrics import psnr
from real4d_hf.storage import Storage

OUTLIER_THRESHOLD = 0.05  # of the relative depth error
EDGE_STEP = 0.1  # Adjacent pixels whose true depths differ by more than this fraction form an edge.
EDGE_RADIUS = 8  # in pixels
MIN_LEVEL_PCT = 0.5  # of all pixels; the observed rate of a rarer confidence level is too noisy
_SKY_DEPTH = 1e6  # in meters; replaces infinity where points are unprojected
_TRACK_FRAME_COUNT = 15
_OBJECT_MARGIN = 0.04  # A track that starts within this many meters of an object should follow it.


class ReconstructionScore(NamedTuple):
    psnr: float
    valid_pct: float
    error_pct: float  # the mean relative error of valid depth
    outlier_pct: float  # of the valid pixels


class MotionScore(NamedTuple):
    """Holds motion metrics. Flow errors are mean endpoint errors over valid pixels."""

    moving_error: float
    dis_error: float  # of OpenCV's DIS flow between the released images, on the same pixels
    moving_valid_pct: float
    false_static_pct: float  # of the moving pixels, those with valid flow that are not `dynamic`
    static_error: float
    mask_iou: float  # an invalid moving pixel counts as a false negative
    track_error_pct: float  # the median final error, relative to the true path length
    track_survival_pct: float  # of the tracks that start on a moving object in the first frame
    visibility_pct: float  # the accuracy for moving track points that are inside the image


class LongTrackScore(NamedTuple):
    """Scores the first frame's tracks on the figure whose true point two cameras always see."""

    track_count: int
    survival_pct: float  # those that last until the final frame
    median_error_pct: float  # of the survivors at the final frame, relative to the figure's height
    error_90th_percentile_pct: float


class FrameComparison(NamedTuple):
    """Holds the PSNR and the (H, W) maps of one frame against ground truth."""

    psnr: float
    is_valid: Bool
    is_outlier: Bool  # Valid depth on the sky is always an outlier.
    is_dynamic: Bool
    is_near_edge: Bool
    confidence: F32
    image_mask: Bool


class ConfidenceLevel(NamedTuple):
    confidence: float
    pixel_pct: float  # the valid pixels with this confidence, of all pixels
    inlier_rate: float  # the fraction of them within `OUTLIER_THRESHOLD`


class DepthScore(NamedTuple):
    """Holds metrics of depth and confidence. A percentage of no pixels is NaN."""

    valid_pct: float
    moving_valid_pct: float
    outlier_pct: float  # of the valid pixels
    edge_outlier_pct: float  # of the valid pixels within `EDGE_RADIUS` of a true edge
    psnr: float
    valid_image_pct: float
    calibration_gap: float  # the largest |inlier_rate - confidence| of levels of `MIN_LEVEL_PCT`
    levels: list[ConfidenceLevel]  # in ascending order of confidence


def compare_frame(
    scene: SyntheticScene,
    camera: PinholeCamera,
    time: float,
    image: U8,  # (H, W, 3)
    depth: F32,  # (H, W) in meters, with 0 for invalid pixels
    confidence: F32,  # (H, W)
    image_mask: Bool,  # (H, W)
) -> FrameComparison:
    """Compare a frame with the view of `scene` from `camera` at `time` seconds."""
    true_image, true_depth = scene.render_view(*camera, (depth.shape[0], depth.shape[1]), time)
    points = _unproject_depth(true_depth, camera)
    return FrameComparison(
        psnr=psnr(image, true_image),
        is_valid=depth > 0,
        is_outlier=(depth > 0) & (np.abs(depth / true_depth - 1) > OUTLIER_THRESHOLD),
        is_dynamic=is_moving(scene.advect_points(points, time, time + 1) - points),
        is_near_edge=compute_edge_band(true_depth),
        confidence=confidence,
        image_mask=image_mask,
    )


def compute_edge_band(depth: F32) -> Bool:
    """Return the (H, W) mask within `EDGE_RADIUS` pixels of either side of an edge in `depth`."""
    is_edge = np.zeros(depth.shape, bool)
    for values, mask in ((depth, is_edge), (depth.T, is_edge.T)):
        first, second = values[:-1], values[1:]
        is_step = np.maximum(first, second) > (1 + EDGE_STEP) * np.minimum(first, second)
        mask[:-1] |= is_step
        mask[1:] |= is_step
    offsets = np.arange(-EDGE_RADIUS, EDGE_RADIUS + 1)
    disk = np.hypot(offsets[:, None], offsets) <= EDGE_RADIUS
    return np.asarray(cv2.dilate(is_edge.astype(np.uint8), disk.astype(np.uint8)), bool)


def score_depth(comparisons: Sequence[FrameComparison]) -> DepthScore:
    """Pool the pixels of `comparisons`, which have one size. PSNR is the mean over frames."""
    psnrs, valid, outlier, dynamic, near_edge, confidence, image_mask = map(
        np.stack, zip(*comparisons, strict=True)
    )
    values, indices, counts = np.unique(confidence[valid], return_inverse=True, return_counts=True)
    inlier_rates = np.bincount(indices, ~outlier[valid]) / counts
    columns = values.astype(np.float64).round(6), 100 * counts / valid.size, inlier_rates
    levels = [ConfidenceLevel(*row) for row in np.column_stack(columns).tolist()]
    gaps = [abs(rate - value) for value, pixel_pct, rate in levels if pixel_pct >= MIN_LEVEL_PCT]
    return DepthScore(
        valid_pct=_compute_percentage(valid),
        moving_valid_pct=_compute_percentage(valid[dynamic]),
        outlier_pct=_compute_percentage(outlier[valid]),
        edge_outlier_pct=_compute_percentage(outlier[valid & near_edge]),
        psnr=float(psnrs.mean()),
        valid_image_pct=_compute_percentage(image_mask),
        calibration_gap=max(gaps, default=math.nan),
        levels=levels,
    )


def compute_outlier_curve(levels: Sequence[ConfidenceLevel]) -> F64:
    """Return (N, 2) valid and outlier percentages with each of `levels` as `min_confidence`."""
    _, pixel_pct, inlier_rates = np.reshape(levels, (-1, 3))[::-1].T
    valid_pct = pixel_pct.cumsum()
    outlier_pct = 100 * (pixel_pct * (1 - inlier_rates)).cumsum() / valid_pct
    return np.column_stack([valid_pct, outlier_pct])[::-1]


def _compute_percentage(mask: Bool) -> float:
    return 100 * float(mask.mean()) if mask.size else math.nan


def _unproject_depth(depth: F32, camera: PinholeCamera) -> F64:
    """Return the (H, W, 3) world points of the true (H, W) `depth`, which may be infinite."""
    pixels = get_pixel_centers((depth.shape[0], depth.shape[1]))
    return unproject_pixels(pixels, np.minimum(depth, _SKY_DEPTH), *camera)


def score_reconstruction(
    storage: Storage, trajectories: list[Trajectory], scene: SyntheticScene
) -> ReconstructionScore:
    """Compare the images and depth of every second frame of `trajectories` with `scene`."""

    def score_frame(trajectory: Trajectory, index: int) -> tuple[float, ...]:
        camera = storage.read_cameras(trajectory, [index + 1])
        size, time = camera.size, camera.time[0]
        true_image, true_depth = scene.render_view(camera.intrinsics[0], camera.c2w[0], size, time)
        image, depth_mm = (
            spec.decode_file(storage.read_frame_file(trajectory, spec, index, size))
            for spec in (IMAGES, DEPTHS)
        )
        errors = np.abs(depth_mm / MILLIMETERS_PER_METER / true_depth - 1)[depth_mm > 0]
        totals = np.array([len(errors), errors.sum(), (errors > OUTLIER_THRESHOLD).sum()])
        return psnr(image, true_image), *(totals / true_depth.size)

    frames = [(t, i) for t in trajectories for i in range(0, storage.get_frame_count(t), 2)]
    scores = list(map_in_threads(lambda frame: score_frame(*frame), frames))
    mean_psnr, valid, error, outliers = np.mean(scores, 0).tolist()
    error_pct, outlier_pct = (100 * total / (valid or 1) for total in (error, outliers))
    return ReconstructionScore(mean_psnr, 100 * valid, error_pct, outlier_pct)


def score_motion(
    storage: Storage, trajectories: list[Trajectory], scene: SyntheticScene
) -> MotionScore:
    """Compare the tracks of `trajectories`, and the flow of every second frame, with `scene`."""
    frames = [(t, i) for t in trajectories for i in range(0, storage.get_frame_count(t) - 1, 2)]
    results = map_in_threads(lambda frame: _compute_flow_errors(storage, *frame, scene), frames)
    error, dis_error, moving, valid, dynamic = map(np.stack, zip(*results, strict=True))
    track_errors = _compute_track_errors(storage, trajectories[0], scene)
    return MotionScore(
        float(error[moving & valid].mean()),
        float(dis_error[moving & valid].mean()),
        100 * float(valid[moving].mean()),
        100 * float((valid & ~dynamic)[moving].mean()),
        float(error[~moving & valid].mean()),
        float((moving & dynamic).sum() / (moving | dynamic).sum()),
        100 * float(np.nanmedian(track_errors)),
        100 * float(np.isfinite(track_errors).mean()),
        100 * float(np.mean([_score_visibility(storage, t, scene) for t in trajectories])),
    )


def score_long_tracks(
    storage: Storage, trajectory: Trajectory, scene: RealisticScene
) -> LongTrackScore:
    """Compare the tracks of `trajectory` with `scene`, over all of its frames."""
    tracks, cameras = storage.read_tracks(trajectory).tracks, storage.read_cameras(trajectory)
    intrinsics, poses = scene.build_rig(*scene.grid, cameras.size)
    ids = np.flatnonzero(tracks.is_defined_at(0))
    starts = tracks.at(0, ids).astype(np.float64)
    on_surface = scene.project_to_figure(starts, 0)
    mask = np.linalg.norm(on_surface - starts, axis=1) < _OBJECT_MARGIN
    for time in cameras.time:
        points = scene.advect_points(on_surface, 0, time)
        in_view = [is_in_view(*project_points(points, intrinsics, p), cameras.size) for p in poses]
        mask &= (scene.is_unoccluded(points, poses[:, :3, 3], time).T & in_view).sum(0) >= 2
    expected = scene.advect_points(starts[mask], 0, cameras.time[-1], _OBJECT_MARGIN)
    errors = np.linalg.norm(tracks.at(len(cameras) - 1, ids[mask]) - expected, axis=1)
    survives = np.isfinite(errors)
    percentiles = np.percentile(errors[survives] if survives.any() else math.nan, [50, 90])
    median, tail = (100 * percentiles / scene.figure_height).tolist()
    return LongTrackScore(len(errors), _compute_percentage(survives), median, tail)


def _compute_flow_errors(
    storage: Storage, trajectory: Trajectory, index: int, scene: SyntheticScene
) -> list[Array]:
    """Return (H, W) maps at `index`: flow error, DIS error, true motion, validity, `dynamic`."""
    cameras = storage.read_cameras(trajectory, [index + 1, index + 2])
    size, (camera, next_camera) = cameras.size, map(PinholeCamera, cameras.intrinsics, cameras.c2w)

    def read_frame(spec: FrameModalitySpec, offset: int = 0) -> Array:
        return spec.decode_file(storage.read_frame_file(trajectory, spec, index + offset, size))

    surface = SurfaceMap(to_meters(read_frame(DEPTHS)), read_frame(MOTION), camera)
    motion = derive_motion(surface, next_camera)
    images = read_frame(IMAGES), read_frame(IMAGES, 1)
    dis_flow = compute_optical_flow(*images, cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    pixels, (time, next_time) = get_pixel_centers(size), cameras.time
    points = _unproject_depth(scene.render_view(*camera, size, time)[1], camera)
    advected = scene.advect_points(points, time, next_time)
    true_flow = project_points(advected, *next_camera)[0] - pixels
    errors = [np.linalg.norm(flow - true_flow, axis=-1) for flow in (motion.flow, dis_flow)]
    return [*errors, is_moving(advected - points), motion.flow_valid, motion.dynamic]


def _compute_track_errors(storage: Storage, trajectory: Trajectory, scene: SyntheticScene) -> F64:
    """Return each moving track's final error over its path length, or NaN if it ends early."""
    tracks = storage.read_tracks(trajectory).tracks
    times = storage.read_cameras(trajectory).time[: _TRACK_FRAME_COUNT + 1]
    starts = tracks.at(0).astype(np.float64)
    paths = np.stack([scene.advect_points(starts, 0, time, _OBJECT_MARGIN) for time in times])
    path_lengths = np.linalg.norm(np.diff(paths, axis=0), axis=-1).sum(0)
    errors = np.linalg.norm(tracks.at(len(times) - 1) - paths[-1], axis=-1)
    return np.asarray(errors[path_lengths > 0] / path_lengths[path_lengths > 0])


def _score_visibility(storage: Storage, trajectory: Trajectory, scene: SyntheticScene) -> float:
    stored, cameras = storage.read_tracks(trajectory), storage.read_cameras(trajectory)
    is_correct = []
    for index, camera in enumerate(map(PinholeCamera, cameras.intrinsics, cameras.c2w)):
        points, time = stored.tracks.at(index).astype(np.float64), cameras.time[index]
        pixels, z = project_points(points, *camera)
        moving = is_moving(scene.advect_points(points, time, time + 1, _OBJECT_MARGIN) - points)
        mask = moving & is_in_view(pixels, z, cameras.size)
        x, y = pixels[mask].astype(np.int64).T
        depth = scene.render_view(*camera, cameras.size, time)[1][y, x]
        is_correct.append((z[mask] < depth + _OBJECT_MARGIN) == stored.get_visibility(index)[mask])
    return float(np.concatenate(is_correct).mean())
