"""The `photos` modality: each camera's captured images, aligned with its released depth."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np
import torch

from real4d_hf.core.arrays import F32, F64, U8, Bool
from real4d_hf.core.console import log_info, show_progress
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.core.writing import fsync_tree, remove_path, write_new_file
from real4d_hf.format.checksums import compute_digest
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import PHOTOS
from real4d_hf.format.photos import encode_photo
from real4d_hf.generation.capture import frame_cache
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.pipeline.plan import ScenePlan
from real4d_hf.generation.pipeline.reconstruct import ReconstructionInputs, estimate_camera_offsets
from real4d_hf.generation.pipeline.scene_cache import CameraOffset
from real4d_hf.generation.stereo.image_motion import dilate_mask
from real4d_hf.release.finalize import write_checksums
from real4d_hf.splats.devices import disable_intra_op_threads
from real4d_hf.splats.model import GaussianModel
from real4d_hf.splats.model_file import load_model
from real4d_hf.splats.raster import blend_splats, normalize_depth
from real4d_hf.storage import Storage
from real4d_hf.storage.integrity import read_recorded_digests

_CPU = torch.device("cpu")
_MIN_WARP_PIXELS = 0.2
"""For a smaller displacement, resampling blurs the image more than it improves the alignment."""
_MIN_DELAY_FRAMES = 0.1
_MAX_RELATIVE_DEPTH_CHANGE = 0.05
"""A larger change of depth at a pixel means that it shows another surface."""


def write_photos(plan: ScenePlan, inputs: ReconstructionInputs) -> None:
    """Write the photos of `plan.photo_trajectories` from the capture of `inputs`."""
    if not (trajectories := plan.photo_trajectories):
        return
    cache, capture = plan.output.cache, inputs.capture
    model, offsets = load_model(cache.model_path, _CPU), cache.read_record().corrections
    camera_names = [camera.name for camera in capture.cameras]
    with show_progress("Writing photos", len(trajectories)) as advance, disable_intra_op_threads():
        for trajectory in trajectories:
            assert trajectory.endpoints
            index = camera_names.index(name := trajectory.endpoints[0])
            source = capture, capture.cameras[index], inputs.pairings[index], inputs.size
            view = frame_cache.open_cached_view(*source, cache.training_directory)
            if (offset := offsets.get(name)) is None:
                cached_view = frame_cache.cache_camera_frames(*source, cache.training_directory)
                offset = estimate_camera_offsets(model, [cached_view])[name]
            remove_path(cache.training_directory)
            images = frame_cache.read_output_frames(*source)
            _write_files(plan, trajectory, encode_aligned_photos(view, images, offset, model))
            lag = offset.frame_lag
            is_present = view.present_mask[max(lag, 0) : view.frame_count + min(lag, 0)]
            if missing_count := view.frame_count - int(is_present.sum()):
                log_info(
                    f"{name} has no image for {missing_count} frame(s): those photos are masked."
                )
            advance(1)


def _write_files(plan: ScenePlan, trajectory: Trajectory, photos: Iterable[bytes]) -> None:
    """Write `photos`, and add them to the checksums of a `trajectory` that is already finished."""
    root, digests = plan.output.root, {}
    (root / PHOTOS.get_directory(trajectory)).mkdir(parents=True, exist_ok=True)
    for path, data in zip(PHOTOS.list_paths(trajectory, plan.entry.frames), photos, strict=True):
        write_new_file(root / path, data)
        digests[path] = compute_digest(data)
    fsync_tree(root, digests)
    if all(task.trajectory != trajectory for task in plan.render_tasks):
        write_checksums(
            root, trajectory, read_recorded_digests(Storage(root), trajectory) | digests
        )


def encode_aligned_photos(
    view: CachedView, images: Iterator[U8], offset: CameraOffset, model: GaussianModel
) -> Iterator[bytes]:
    """Yield the photo file of each frame of `view`, compensated for the camera's `offset`.

    `images` are the camera's RGB or RGBA frames at `view.size`.
    """
    homography = _compute_homography(view, offset)
    frame_count, lag = view.frame_count, offset.frame_lag

    def encode_frame(item: tuple[int, U8 | None]) -> bytes:
        index, image = item
        if image is None or not view.present_mask[index + lag]:
            return encode_photo(np.zeros((*view.size, 4), np.uint8))
        colors, is_masked = frame_cache.split_alpha(image)
        if homography is not None:
            colors, is_masked = _warp_image(colors, is_masked, homography)
        if abs(delay := offset.subframe_delay + view.delays[index + lag]) > _MIN_DELAY_FRAMES:
            is_masked = is_masked | _compute_swept_mask(model, view, index, float(delay))
        return encode_photo(np.dstack([colors, ~is_masked]))

    def enumerate_frames() -> Iterator[tuple[int, U8 | None]]:
        yield from ((index, None) for index in range(min(-lag, frame_count)))
        yield from (item for item in enumerate(images, -lag) if 0 <= item[0] < frame_count)
        yield from ((index, None) for index in range(max(frame_count - lag, 0), frame_count))

    return map_in_threads(encode_frame, enumerate_frames())


def _compute_homography(view: CachedView, offset: CameraOffset) -> F64 | None:
    """Return the (3, 3) homography from calibrated to true pixel coordinates, with OpenCV's pixel
    centers, or None if it is negligible."""
    intrinsics = view.intrinsics - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
    rotation = cv2.Rodrigues(np.array(offset.rotation, float))[0]
    homography = intrinsics @ rotation @ np.linalg.inv(intrinsics)
    corners = np.array([[(0, 0), (1, 0), (0, 1), (1, 1)]], float) * view.size[::-1]
    displacement = np.abs(cv2.perspectiveTransform(corners, homography) - corners).max()
    return np.asarray(homography, np.float64) if displacement > _MIN_WARP_PIXELS else None


def _warp_image(colors: U8, is_masked: Bool, homography: F64) -> tuple[U8, Bool]:
    size, inverse = is_masked.shape[::-1], cv2.WARP_INVERSE_MAP
    warped = cv2.warpPerspective(
        colors,
        homography,
        size,
        flags=cv2.INTER_LANCZOS4 | inverse,
        borderMode=cv2.BORDER_REPLICATE,
    )
    valid = (~dilate_mask(is_masked, 2)).view(np.uint8)  # Lanczos mixes in masked, black pixels
    warped_valid = cv2.warpPerspective(valid, homography, size, flags=cv2.INTER_NEAREST | inverse)
    return np.asarray(warped, np.uint8), np.asarray(warped_valid == 0)


def _compute_swept_mask(model: GaussianModel, view: CachedView, index: int, delay: float) -> Bool:
    """Return the (H, W) pixels that a depth edge crosses within `delay` frames of frame `index`."""
    depth, delayed = (_render_depth(model, view, index, offset) for offset in (0, delay))
    tolerance = _MAX_RELATIVE_DEPTH_CHANGE * np.minimum(depth, delayed)
    return np.asarray(np.abs(depth - delayed) > tolerance)


def _render_depth(model: GaussianModel, view: CachedView, index: int, time_offset: float) -> F32:
    time_slice = model.get_time_slice(index, time_offset)
    layer = model.project_time_slice(time_slice, view.intrinsics, view.c2w, view.size)
    blended = blend_splats(layer.splats, layer.depth[None], layer.depth, view.size)
    return normalize_depth(*blended).cpu().numpy()
