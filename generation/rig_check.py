"""Reject an unusable rig before training, from its poses and from coarse stereo on one frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from real4d_hf.core.arrays import F32, F64, U8, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.capture.capture import Capture, CaptureCamera
from real4d_hf.generation.capture.frame_cache import get_output_window, split_alpha
from real4d_hf.generation.stereo.image_motion import estimate_rotation_error
from real4d_hf.generation.stereo.plane_fill import compute_local_contrast
from real4d_hf.generation.stereo.pyramid import StereoResult, match_pyramid, resize_image
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.verification.consistency import classify_depth_maps
from real4d_hf.generation.verification.photometric import CONFIRMED
from real4d_hf.geometry.cameras import is_in_view, project_points
from real4d_hf.geometry.windows import CropWindow, limit_pixel_count, resample_area
from real4d_hf.splats.coverage import ViewCoverage

_IMAGE_PIXELS, _MATCHING_PIXELS = 48_000, 12_000  # Enough to test a calibration in seconds.
_OUTLIER_MATCH_RATIO, _INLIER_MATCH_RATIO = 0.35, 0.55  # before and after rotation correction
_MIN_PREDICTED_FRACTION = 0.15  # With less overlap, a camera may merely face another way.
_MIN_CORRELATION = 0.3
_SOURCE_VIEW_COUNT = 4
_ROTATION_ITERATIONS = 2
_MIN_TEXTURE_CONTRAST = 12  # of 255
_MIN_TEXTURED_FRACTION = 0.05
_MIN_VERIFIED_FRACTION, _MIN_NARROW_VERIFIED_FRACTION = 0.06, 0.004
"""These are fractions of the textured pixels. Small images show little parallax in a
narrow-baseline rig, so 1 % here can become a third of all pixels at full resolution."""
_WIDE_BASELINE_DEGREES = 30
_MIN_BASELINE_RATIO = 0.05  # of the rig's width to the scene's depth


class RigRejection(NamedTuple):
    cause: str
    remedy: str


@dataclass(frozen=True)
class CoarseStereo:
    """Matches one low-resolution image from each camera, on first use."""

    names: tuple[str, ...]
    views: StereoViews
    images: U8  # (V, H, W, 3)
    transparent: Bool  # (V, H, W)

    @classmethod
    def from_capture(
        cls, capture: Capture, cameras: Sequence[CaptureCamera], indices: Sequence[int]
    ) -> "CoarseStereo":
        """Read each of `cameras` at its own source frame index in `indices`."""
        size, views = limit_pixel_count(capture.size, _IMAGE_PIXELS), range(len(cameras))
        windows = [get_output_window(capture, camera, size) for camera in cameras]

        def read_image(view: int) -> tuple[U8, Bool]:
            image = next(cameras[view].read_frames([indices[view]]))
            return split_alpha(resample_area(image, windows[view]))

        images, transparent = map(np.stack, zip(*map_in_threads(read_image, views), strict=True))
        intrinsics = [windows[i].transform_intrinsics(cameras[i].intrinsics) for i in views]
        rig = StereoViews(np.stack(intrinsics), np.stack([camera.c2w for camera in cameras]), size)
        return cls(tuple(camera.name for camera in cameras), rig, images, transparent)

    @cached_property
    def result(self) -> StereoResult:
        views = self.views.with_max_pixels(_MATCHING_PIXELS)
        return match_pyramid(views, self.images.astype(np.float32), self.transparent)[-1]

    @cached_property
    def matching_images(self) -> U8:
        """Return the (V, h, w, 3) images at the resolution of `result`."""
        window = CropWindow.from_full_image(self.views.size, self.result.views.size)
        return np.stack([resample_area(image, window) for image in self.images])

    @cached_property
    def verified(self) -> Bool:
        """Return the (V, h, w) mask of the matches that pass depth verification."""
        result, images = self.result, self.matching_images
        labels, _ = classify_depth_maps(result.views, images, result.depth, result.confirmed)
        return np.asarray(labels == CONFIRMED)

    @cached_property
    def coverage(self) -> ViewCoverage:
        views, depths = self.result.views, self.result.depth
        points = list(map(views.unproject_pixels, range(len(views)), depths, depths > 0))
        return ViewCoverage(np.concatenate(points), views.intrinsics, views.c2w, views.size)


def check_rig(stereo: CoarseStereo) -> RigRejection | None:
    """Return why the rig of `stereo` is miscalibrated or yields too little depth, or None."""
    if names := [stereo.names[view] for view in _find_miscalibrated_views(stereo)]:
        return RigRejection(
            f"the images contradict the calibration of {', '.join(names)}",
            "Check that each pose and its intrinsics belong to that camera, and calibrate again. "
            f"Or train without these cameras: --holdout {' '.join(names)}.",
        )
    contrast = np.stack(list(map(compute_local_contrast, stereo.matching_images)))
    textured_fraction = (contrast > _MIN_TEXTURE_CONTRAST).mean()
    fraction = float(stereo.verified.mean() / max(textured_fraction, _MIN_TEXTURED_FRACTION))
    if fraction >= _MIN_VERIFIED_FRACTION:
        return None
    if textured_fraction < _MIN_TEXTURED_FRACTION:
        cause = "its images are too textureless, dark or transparent to match"
        return RigRejection(cause, "Light the scene, keep its background, or add textured objects.")
    axes = stereo.views.c2w[:, :3, 2]
    nearest_cosines = (axes @ axes.T - 2 * np.eye(len(axes))).max(1)
    degrees = float(np.degrees(np.median(np.arccos(nearest_cosines.clip(-1, 1)))))
    is_wide = degrees > _WIDE_BASELINE_DEGREES
    minimum = _MIN_VERIFIED_FRACTION if is_wide else _MIN_NARROW_VERIFIED_FRACTION
    if fraction >= minimum:
        return None

    cause = (
        f"stereo matched {100 * fraction:.1f} % of the textured pixels in {len(axes)} cameras "
        f"(minimum {100 * minimum:g} %)"
    )
    depths = stereo.result.depth[stereo.result.confirmed]
    if depths.size and stereo.views.distances.max() < _MIN_BASELINE_RATIO * np.median(depths):
        remedy = "Increase the baseline to a tenth of the scene's depth or more."
        return RigRejection(f"{cause}: the cameras are too close together", remedy)
    if is_wide:
        remedy = (
            "Add cameras or move them to one side, about 20 degrees apart as seen from the "
            "subject. If they are already spaced like that, check the calibration."
        )
        return RigRejection(f"{cause}: adjacent views are {degrees:.0f} degrees apart", remedy)
    return RigRejection(
        f"{cause}: the images contradict the calibration of {', '.join(stereo.names)}",
        "Check each camera's pose and axis convention, and that the views overlap.",
    )


def _find_miscalibrated_views(stereo: CoarseStereo) -> list[int]:
    """Return the views of `stereo` whose image differs from what the other views predict.

    A blurred view does not qualify. Nor does a small rotation error, which training corrects.
    """
    low_match_views = np.flatnonzero(_compute_match_ratios(stereo) < _OUTLIER_MATCH_RATIO).tolist()
    outliers = [view for view in low_match_views if _is_mispredicted(stereo, view)]
    if not outliers:
        return []
    intrinsics, c2w = stereo.views.intrinsics, stereo.views.c2w.copy()
    for view in outliers * _ROTATION_ITERATIONS:
        predicted, _ = _predict_image(stereo, view, c2w[view])
        error = estimate_rotation_error(intrinsics[view], predicted, stereo.images[view])
        c2w[view, :3, :3] = c2w[view, :3, :3] @ Rotation.from_rotvec(-error).as_matrix()
    ratios = _compute_match_ratios(replace(stereo, views=replace(stereo.views, c2w=c2w)))
    return [view for view in outliers if ratios[view] < _INLIER_MATCH_RATIO]


def _compute_match_ratios(stereo: CoarseStereo) -> F64:
    """Return each view's confirmed fraction, relative to the 75th percentile over the views."""
    fractions = stereo.result.confirmed.mean((1, 2))
    return np.asarray((fractions + 1e-9) / (np.percentile(fractions, 75) + 1e-9))


def _is_mispredicted(stereo: CoarseStereo, view: int) -> bool:
    predicted, mask = _predict_image(stereo, view, stereo.views.c2w[view])
    mask &= ~stereo.transparent[view]
    if mask.mean() < _MIN_PREDICTED_FRACTION:
        return False
    return _correlate_images(predicted, stereo.images[view], mask) < _MIN_CORRELATION


def _predict_image(stereo: CoarseStereo, view: int, c2w: F64) -> tuple[U8, Bool]:
    """Forward-warp the source views of `view` to the pose `c2w`. Return the image and its mask."""
    views = stereo.views
    sums = np.zeros((*views.size, 4), np.float32)
    for source in views.select_source_views(view, _SOURCE_VIEW_COUNT).tolist():
        depth = resize_image(stereo.result.depth[source], views.size, cv2.INTER_NEAREST_EXACT)
        points = views.unproject_pixels(source, depth, depth > 0)
        pixels, z = project_points(points, views.intrinsics[view], c2w)
        inside = is_in_view(pixels, z, views.size)
        x, y = pixels[inside].astype(int).T
        sums[y, x] += np.c_[stereo.images[source, depth > 0][inside], np.ones(len(x))]
    blurred = _blur_image(sums, 1)
    filled = sums + 0.1 * blurred + 0.001 * _blur_image(sums, 8)
    return (filled[..., :3] / filled[..., 3:].clip(1e-12)).astype(np.uint8), blurred[..., 3] > 0.3


def _correlate_images(predicted: U8, captured: U8, mask: Bool) -> float:
    """Return the NCC of `predicted` and `captured` within `mask`, after a difference of Gaussians.

    That filter makes the result insensitive to blur and exposure.
    """
    responses = []
    for image in (predicted, captured):
        weighted = np.dstack([image.mean(-1) * mask, mask]).astype(np.float32)
        fine, coarse = (_blur_image(weighted, sigma)[mask] for sigma in (1, 4))
        response = fine[:, 0] / fine[:, 1] - coarse[:, 0] / coarse[:, 1]
        responses.append(np.sign(response) * np.sqrt(np.abs(response)))  # compresses highlights
    a, b = responses
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))


def _blur_image(image: F32, sigma: float) -> F32:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma), np.float32)
