"""Detection of frame lags, rotation errors and unexplained regions, by comparing each camera's
images with renders."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import torch

from real4d_hf.core.arrays import F32, F64, U8, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.color_fit import compute_squared_errors, fit_color_transform
from real4d_hf.generation.stereo.image_motion import estimate_rotation_error
from real4d_hf.generation.train.camera_correction import CameraCorrections
from real4d_hf.generation.train.trainer import Trainer
from real4d_hf.geometry.windows import CropWindow, limit_longer_side
from real4d_hf.splats.devices import disable_intra_op_threads
from real4d_hf.splats.model import GaussianModel, to_uint8
from real4d_hf.splats.raster import blend_splats

MAX_LAG = 6  # frames
_MAX_RENDER_SIDE = 400  # pixels
_SAMPLED_FRAME_COUNT = 5
_MAX_EXCESS_ERROR_DB = 9.0
_NOISE_VARIANCE = 4
"""The floor of a camera's mean squared error, in squared gray levels."""
_MIN_DYNAMIC_RANGE, _MIN_DYNAMIC_FRACTION = 25, 0.002
_MAX_ERROR_RATIO = 0.85
"""A correction must reduce the L1 error to this ratio: on dynamic pixels, if it is a lag."""
MAX_UNEXPLAINED_PERCENT = 3
"""A training view is reported if more of its tiles than this are unexplained."""
_TILE_SIZE, _MIN_TILE_PSNR = 16, 22
_UNEXPLAINED_FRAME_COUNT = 3
_UNEXPLAINED_WARNING = "is not explained by the model in {} % of its image"
_UNEXPLAINED_PATTERN = re.compile(f"(?:^|; ){_UNEXPLAINED_WARNING.format('([0-9]{1,3})')}$")


def estimate_coarse_corrections(
    model: GaussianModel, cameras: Sequence[CachedView], corrections: CameraCorrections
) -> None:
    """Update the frame lags and coarse rotations in `corrections`, which cover the errors that are
    too large for gradient descent."""
    views = _rotate_cameras(cameras, corrections)
    with disable_intra_op_threads() as thread_count:
        estimates = list(map_in_threads(partial(_estimate_errors, model), views, thread_count))
    rotations = corrections.coarse_rotation
    for camera, (lag, rotation) in enumerate(estimates):
        corrections.frame_lag[camera] = lag
        rotations[camera] += torch.from_numpy(rotation).to(rotations)


def correct_cameras(
    model: GaussianModel, cameras: Sequence[CachedView]
) -> tuple[list[CachedView], list[int]]:
    """Return `cameras` with their rotation errors corrected, and each one's lag in frames."""
    corrections = CameraCorrections(len(cameras), model.device)
    estimate_coarse_corrections(model, cameras, corrections)
    return _rotate_cameras(cameras, corrections), corrections.frame_lag.tolist()


def get_camera_warnings(trainer: Trainer) -> dict[str, str]:
    """Return, by camera name, the manifest's warning for each of `trainer`'s cameras that needed a
    coarse correction or has an outlying photometric error."""
    corrections = trainer.corrections
    views, lags = _rotate_cameras(trainer.cameras, corrections), corrections.frame_lag.tolist()

    def compute_error_db(camera: int) -> float:
        view = views[camera]
        index = view.find_nearest_present_index(view.frame_count // 2)
        render = _render_view(trainer.model, view, index)
        photo = _read_photo(view, index + lags[camera], render)
        squared_error = np.square(_normalize_gains(render) - _normalize_gains(photo)).mean()
        return float(10 * np.log10(squared_error + _NOISE_VARIANCE))

    with disable_intra_op_threads() as thread_count:
        errors_db = list(map_in_threads(compute_error_db, range(len(views)), thread_count))
    warnings = {}
    for camera, view in enumerate(views):
        messages = []
        if lag := lags[camera]:
            direction = "late" if lag > 0 else "early"
            outcome = "corrected" if abs(lag) < MAX_LAG else "or more, which is not corrected"
            messages.append(f"is out of sync: {abs(lag)} frame(s) {direction} ({outcome})")
        if angle := float(corrections.coarse_rotation[camera].norm()):
            messages.append(f"is badly calibrated: {np.degrees(angle):.2f} degrees off (corrected)")
        if (excess_db := errors_db[camera] - np.median(errors_db)) > _MAX_EXCESS_ERROR_DB:
            remedy = "check its calibration, or hold it out"
            messages.append(f"fits {excess_db:.0f} dB worse than the others: {remedy}")
        if messages:
            warnings[view.name] = "; ".join(messages)
    return warnings


def measure_unexplained_fraction(
    model: GaussianModel,
    view: CachedView,
    rotation: Sequence[float],
    frame_lag: int,
    subframe_delay: float,
) -> float:
    """Return the fraction of unexplained tiles in `view`, over a few frames.

    `rotation`, `frame_lag` and `subframe_delay` are the camera's corrections from training.
    """
    c2w = view.c2w.copy()
    c2w[:3, :3] = c2w[:3, :3] @ cv2.Rodrigues(np.array(rotation, float))[0].T
    time_steps = np.flatnonzero(view.present_mask) - frame_lag
    time_steps = time_steps[(time_steps >= 0) & (time_steps < view.frame_count)]
    tiles = [np.zeros(0, bool)]
    for part in filter(len, np.array_split(time_steps, _UNEXPLAINED_FRAME_COUNT)):
        index = int(part[len(part) // 2])
        frame_index = index + frame_lag
        time_slice = model.get_time_slice(index, subframe_delay + float(view.delays[frame_index]))
        splats, colors, depth = model.project_time_slice(
            time_slice, view.intrinsics, c2w, view.size
        )
        render = to_uint8(blend_splats(splats, colors, depth, view.size)[:3].clamp(0, 1))
        is_opaque = ~view.read_transparency_mask(frame_index)
        tiles.append(find_unexplained_tiles(render, view.read_frame(frame_index), is_opaque))
    is_unexplained = np.concatenate(tiles)
    return float(is_unexplained.mean()) if len(is_unexplained) else 0.0


def find_unexplained_tiles(render: U8, photo: U8, is_opaque: Bool) -> Bool:
    """Return, for each tile that is mostly within the (H, W) `is_opaque`, whether its PSNR stays
    under `_MIN_TILE_PSNR` after one affine color fit of the (H, W, 3) `render` to `photo`."""
    transform = fit_color_transform(render, photo, is_opaque)
    squared_errors = compute_squared_errors(render, photo, transform) * is_opaque
    grid = [max(side // _TILE_SIZE, 1) for side in is_opaque.shape[::-1]]
    tile_errors, weights = (
        cv2.resize(values, grid, interpolation=cv2.INTER_AREA)
        for values in (squared_errors, is_opaque.astype(np.float32))
    )
    max_error = 10 ** (-_MIN_TILE_PSNR / 10)
    return np.asarray(tile_errors > max_error * weights)[weights >= 0.5]


def add_unexplained_warnings(
    warnings: Mapping[str, str], unexplained: Mapping[str, float]
) -> dict[str, str]:
    """Return the camera `warnings`, with one for each excessive fraction in `unexplained`."""
    merged = dict(warnings)
    for camera, fraction in unexplained.items():
        if 100 * fraction > MAX_UNEXPLAINED_PERCENT:
            message = _UNEXPLAINED_WARNING.format(round(100 * fraction))
            merged[camera] = f"{warnings[camera]}; {message}" if camera in warnings else message
    return dict(sorted(merged.items()))


def split_unexplained_warning(warning: str) -> tuple[str, int]:
    """Return a camera's `warning` without its unexplained percentage, and that percentage or 0."""
    match = _UNEXPLAINED_PATTERN.search(warning)
    return (warning[: match.start()], int(match[1])) if match else (warning, 0)


def is_rotation_supported(intrinsics: F64, rotation: F64, render: U8, photo: U8) -> bool:
    """Return whether warping `render` by the (3,) `rotation` clearly reduces its error to `photo`.

    Optical flow also yields a rotation where the camera is correct and the model has not converged.
    """
    warp = intrinsics @ cv2.Rodrigues(rotation)[0] @ np.linalg.inv(intrinsics)
    source, target = _normalize_gains(render), _normalize_gains(photo)
    warped = cv2.warpPerspective(source, warp, render.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    return bool(np.abs(warped - target).mean() < _MAX_ERROR_RATIO * np.abs(source - target).mean())


def _estimate_errors(model: GaussianModel, view: CachedView) -> tuple[int, F64]:
    """Return the lag of `view` in frames and its (3,) rotation error, each 0 if insignificant."""
    samples = np.linspace(0, view.frame_count - 1, _SAMPLED_FRAME_COUNT + 2)[1:-1].round()
    indices = sorted({view.find_nearest_present_index(int(index)) for index in samples})
    renders = [_render_view(model, view, index) for index in indices]
    lag, intrinsics = _estimate_lag(view, indices, renders), _get_render_intrinsics(view)
    images = renders[0], _read_photo(view, indices[0] + lag, renders[0])
    rotation = estimate_rotation_error(intrinsics, *images)
    return lag, rotation * (rotation.any() and is_rotation_supported(intrinsics, rotation, *images))


def _estimate_lag(view: CachedView, indices: list[int], renders: list[U8]) -> int:
    """Return the lag that best matches `view` to the `renders` of frames `indices`, or 0."""
    lags = range(-MAX_LAG, MAX_LAG + 1)
    frame_errors = []
    for index, render in zip(indices, renders, strict=True):
        photos = np.stack([_normalize_gains(_read_photo(view, index + k, render)) for k in lags])
        is_dynamic = np.maximum.reduce(cv2.split(np.ptp(photos, axis=0))) > _MIN_DYNAMIC_RANGE
        if is_dynamic.mean() > _MIN_DYNAMIC_FRACTION:
            residuals = photos[:, is_dynamic] - _normalize_gains(render)[is_dynamic]
            frame_errors.append(np.abs(residuals).mean((1, 2)))
    if not frame_errors:
        return 0
    errors = dict(zip(lags, np.mean(frame_errors, 0), strict=True))
    best_lag = min(lags, key=lambda lag: (errors[lag], abs(lag)))
    is_significant = errors[best_lag] < _MAX_ERROR_RATIO * errors[0]
    keeps_most_frames = abs(best_lag) < view.present_mask.sum() // 2
    return best_lag if is_significant and keeps_most_frames else 0


def _rotate_cameras(
    views: Sequence[CachedView], corrections: CameraCorrections
) -> list[CachedView]:
    rotated_views = []
    for camera, view in enumerate(views):
        c2w = view.c2w.copy()
        c2w[:3, :3] = c2w[:3, :3] @ corrections.get_rotation_matrix(camera).numpy().T
        rotated_views.append(replace(view, c2w=c2w))
    return rotated_views


def _read_photo(view: CachedView, index: int, render: U8) -> U8:
    """Return the existing frame nearest to `index`, composited over `render` at its size."""
    return view.composite_frame(min(max(index, 0), view.frame_count - 1), render)


def _get_render_intrinsics(view: CachedView) -> F64:
    size = limit_longer_side(view.size, _MAX_RENDER_SIDE)
    return CropWindow.from_full_image(view.size, size).transform_intrinsics(view.intrinsics)


def _render_view(model: GaussianModel, view: CachedView, index: int) -> U8:
    size = limit_longer_side(view.size, _MAX_RENDER_SIDE)
    return to_uint8(model.render_maps(_get_render_intrinsics(view), view.c2w, size, index).image)


def _normalize_gains(image: U8) -> F32:
    """Return `image` with each channel's mean scaled to 128, which removes the white balance."""
    gains = 128 / (np.array(cv2.mean(image)[:3]) + 1)
    return np.asarray(cv2.transform(image.astype(np.float32), np.diag(gains)), np.float32)
