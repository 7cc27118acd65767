"""Quality metrics of a reconstruction that need no ground truth, and its contact sheet."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, F64, U8, Bool
from real4d_hf.core.console import show_progress
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.format.codecs import MAX_DEPTH_MM, MILLIMETERS_PER_METER
from real4d_hf.format.images import colorize_depth
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.stereo.image_motion import (
    compute_change_mask,
    compute_optical_flow,
    dilate_mask,
)
from real4d_hf.generation.stereo.pyramid import DEPTH_TOLERANCE
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.geometry.cameras import get_pixel_centers
from real4d_hf.geometry.motion import PinholeCamera, PointTracks, SurfaceMap, derive_motion
from real4d_hf.metrics import psnr, ssim
from real4d_hf.splats.devices import disable_intra_op_threads
from real4d_hf.splats.model import RenderMaps, to_uint8
from real4d_hf.splats.scene import SplatScene

_HOLDOUT_FRAME_COUNT, _DEPTH_FRAME_COUNT = 10, 3
_DEPTH_SAMPLE_STRIDE = 4
_FLICKER_FRAME_GAP = 5
_CHANGE_MARGIN_PIXELS = 7
"""Depth may legitimately change within this distance of a change in the captured images."""
_MIN_FLOW_PIXELS = 50
_OCCLUSION_TOLERANCE = 0.04
"""A point is occluded by a surface that is nearer by this fraction of its depth."""
_INVALID_TINTS = np.array([[0, 0, 0], [170, 0, 170], [170, 170, 0], [170, 0, 0]], np.uint8)
"""No tint, magenta for invalid depth, yellow for unverified color, and red for both."""

type _Metrics = Iterator[tuple[str, float]]


class QualityReport(NamedTuple):
    metrics: dict[str, float]  # the manifest's `quality`
    depth_samples: F32  # (N,) valid depths, in capture units


def measure_quality(
    scene: SplatScene, views: Sequence[CachedView], holdout: Sequence[str]
) -> QualityReport:
    """Measure image and flow metrics at the `holdout` cameras, and depth metrics at all `views`."""
    frame_count = views[0].frame_count
    holdout_indices = _sample_frame_indices(frame_count, _HOLDOUT_FRAME_COUNT)
    holdout_frames = [
        (view, index)
        for view in views
        if view.name in holdout
        for index in sorted(set(map(view.find_nearest_present_index, holdout_indices)))
    ]
    depth_indices = _sample_frame_indices(frame_count, _DEPTH_FRAME_COUNT)
    measurements, depth_grids = list(_measure_tracks(scene.get_tracks())), []

    def measure_holdout_frame(frame: tuple[CachedView, int]) -> list[tuple[str, float]]:
        return [*_measure_flow(scene, *frame), *_measure_image(scene, *frame)]

    with (
        show_progress(
            "Measuring", len(holdout_frames) + len(depth_indices) * len(views)
        ) as advance,
        disable_intra_op_threads() as thread_count,
    ):
        for frame_metrics in map_in_threads(measure_holdout_frame, holdout_frames, thread_count):
            measurements += frame_metrics
            advance(1)
        for index in depth_indices:
            results = map_in_threads(partial(_measure_view, scene, index), views, thread_count)
            depth_maps, view_metrics = zip(*results, strict=True)
            depths = np.stack(depth_maps)
            depth_grids.append(depths[:, ::_DEPTH_SAMPLE_STRIDE, ::_DEPTH_SAMPLE_STRIDE].ravel())
            measurements += _measure_depth_consistency(views, depths)
            measurements += chain.from_iterable(view_metrics)
            advance(len(views))
    if not any(view.mask_file for view in views):
        measurements = [each for each in measurements if each[0] != "transparent_pct"]
    values_by_name = defaultdict(list)
    for name, value in measurements:
        values_by_name[name].append(value)
    metrics = {name: round(float(np.mean(values)), 3) for name, values in values_by_name.items()}
    depth_samples = np.concatenate(depth_grids)
    return QualityReport(metrics, depth_samples[depth_samples > 0])


def _sample_frame_indices(frame_count: int, sample_count: int) -> list[int]:
    return sorted({int((k + 0.5) * frame_count / sample_count) for k in range(sample_count)})


def _render_view(scene: SplatScene, view: CachedView, index: int) -> tuple[U8, F32]:
    """Return the (H, W, 3) image and the (H, W) depth of `view` at frame `index`; 0 is invalid."""
    maps = scene.render_maps(view.intrinsics, view.c2w, view.size, index)
    return to_uint8(maps.image), maps.depth.cpu().numpy()


def _get_image_mask(maps: RenderMaps) -> Bool:
    assert maps.image_mask is not None  # newly verified splats have confidence
    return maps.image_mask.cpu().numpy()


def _measure_image(scene: SplatScene, view: CachedView, index: int) -> _Metrics:
    image, _ = _render_view(scene, view, index)
    captured = view.composite_frame(index, image)
    is_opaque = ~view.read_transparency_mask(index)
    if is_opaque.any():
        yield "heldout_psnr", psnr(image, captured, is_opaque)
        yield "heldout_ssim", ssim(image, captured)


def _measure_depth_consistency(views: Sequence[CachedView], depths: F32) -> _Metrics:
    """Yield the validity and cross-view agreement of the (V, H, W) `depths` of one frame."""
    yield "valid_depth_pct", 100 * float((depths > 0).mean())
    stereo_views = StereoViews.from_cameras(views)
    for camera in range(len(views)):
        sources = stereo_views.select_source_views(camera, 2)
        counts = stereo_views.count_consistent_pixels(camera, depths, sources, DEPTH_TOLERANCE)
        if any(counts):
            yield "depth_agreement_pct", 100 * counts.consistent / sum(counts)


def _measure_view(
    scene: SplatScene, index: int, view: CachedView
) -> tuple[F32, list[tuple[str, float]]]:
    """Return the (H, W) depth of `view` at frame `index`, and the metrics of this view alone."""
    maps = scene.render_maps(view.intrinsics, view.c2w, view.size, index)
    assert maps.confidence is not None
    depth = maps.depth.cpu().numpy()
    metrics = [
        ("valid_image_pct", 100 * float(_get_image_mask(maps).mean())),
        ("transparent_pct", 100 * float(view.read_transparency_mask(index).mean())),
        *_measure_flicker(scene, view, index, depth),
    ]
    if depth.any():
        metrics.append(("mean_confidence", float(maps.confidence.cpu().numpy()[depth > 0].mean())))
    return depth, metrics


def _measure_flicker(scene: SplatScene, view: CachedView, index: int, depth: F32) -> _Metrics:
    """Yield the mean relative change of `depth`, which is that of `view` at frame `index`, at
    static pixels over `_FLICKER_FRAME_GAP` frames."""
    has_later_frame = index + _FLICKER_FRAME_GAP < view.frame_count
    other_index = index + (_FLICKER_FRAME_GAP if has_later_frame else -_FLICKER_FRAME_GAP)
    if other_index < 0:
        return
    has_changed = compute_change_mask(view.read_frame(index), view.read_frame(other_index))
    _, other_depth = _render_view(scene, view, other_index)
    is_static = ~dilate_mask(has_changed, _CHANGE_MARGIN_PIXELS) & (depth > 0) & (other_depth > 0)
    if is_static.any():
        changes = np.abs(other_depth[is_static] / depth[is_static] - 1)
        yield "flicker_pct", 100 * float(changes.mean())


def _measure_flow(scene: SplatScene, view: CachedView, index: int) -> _Metrics:
    """Yield the flow metrics of the held-out `view` from frame `index` to the next.

    Warp errors are in 8-bit intensities, over the dynamic pixels that stay visible. The DIS optical
    flow baseline is computed from the two captured images, and minimizes this error directly.
    """
    if view.present_mask[index : index + 2].sum() < 2:
        return
    camera = PinholeCamera(view.intrinsics, view.c2w)
    maps, next_maps = (scene.render_maps(*camera, view.size, k) for k in (index, index + 1))
    depth = maps.depth.cpu().numpy()
    scene_flow = scene.compute_scene_flow(depth, *camera, index)
    motion = derive_motion(SurfaceMap(depth, scene_flow, camera), camera)
    image, next_image = view.read_frame(index), view.read_frame(index + 1)
    if (has_changed := compute_change_mask(image, next_image)).sum() >= _MIN_FLOW_PIXELS:
        yield "heldout_flow_valid_pct", 100 * float(motion.flow_valid[has_changed].mean())

    advected_depth = depth + motion.scene_flow @ view.c2w[:3, 2]
    next_depth = _warp_image(next_maps.unmasked_depth.cpu().numpy(), motion.flow)
    is_visible = next_depth > (1 - _OCCLUSION_TOLERANCE) * advected_depth
    is_transparent = view.read_transparency_mask(index) | view.read_transparency_mask(index + 1)
    is_scored = motion.dynamic & is_visible & ~is_transparent
    if is_scored.sum() < _MIN_FLOW_PIXELS:
        return
    dis_flow = compute_optical_flow(image, next_image, cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    for name, flow in (
        ("heldout_warp_error", motion.flow),
        ("heldout_warp_error_dis", dis_flow),
        ("heldout_warp_error_still", np.zeros_like(motion.flow)),
    ):
        yield name, float(np.abs(_warp_image(next_image, flow) - image)[is_scored].mean())


def _warp_image(image: U8 | F32, flow: F32) -> F32:
    """Sample `image` bilinearly at each pixel plus its (H, W, 2) `flow`, with zero padding."""
    x, y = cv2.split((get_pixel_centers(flow.shape[:2]) - 0.5 + flow).astype(np.float32))
    return np.asarray(cv2.remap(image.astype(np.float32), x, y, cv2.INTER_LINEAR), np.float32)


def _measure_tracks(tracks: PointTracks) -> _Metrics:
    ends = np.cumsum(tracks.lengths)
    is_dynamic = (tracks.points[ends - 1] != tracks.points[ends - tracks.lengths]).any(1)
    if is_dynamic.any():
        yield "moving_tracks", float(is_dynamic.sum())
        yield "moving_track_frames", float(tracks.lengths[is_dynamic].mean())


def choose_scale(depths: F32 | F64) -> float:
    """Return the power of ten that puts the median of `depths` in [1, 10), or a smaller one if
    over 1 % of them would exceed `MAX_DEPTH_MM`."""
    median, far = np.percentile(depths, [50, 99])
    max_depth = MAX_DEPTH_MM / MILLIMETERS_PER_METER
    return 10.0 ** int(min(-np.floor(np.log10(median)), np.floor(np.log10(max_depth / far))))


def render_contact_sheet(
    scene: SplatScene, views: Sequence[CachedView], scale: float, range_mm: tuple[int, int]
) -> U8:
    """Return an image with a row for each of `views`, at evenly spaced frames. The columns are the
    captured image, the render, its depth, and the render with invalid pixels tinted."""
    rows = []
    for row_index, view in enumerate(views):
        index = int((row_index + 0.5) * view.frame_count / len(views))
        maps = scene.render_maps(view.intrinsics, view.c2w, view.size, index)
        image, depth = to_uint8(maps.image), maps.depth.cpu().numpy()
        depth_mm = (depth * scale * MILLIMETERS_PER_METER).clip(max=MAX_DEPTH_MM).astype(np.uint16)
        tint_indices = (depth == 0) + 2 * ~_get_image_mask(maps)
        tinted = np.where(tint_indices[..., None], image // 3 + _INVALID_TINTS[tint_indices], image)
        colorized = colorize_depth(depth_mm, range_mm)
        rows.append(np.hstack([view.read_frame(index), image, colorized, tinted]))
    return np.vstack(rows)
