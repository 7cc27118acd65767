"""Describe the evidence for the depth of pixels in one training view, as input to `confidence`."""

from typing import NamedTuple

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, I64, U8, Bool
from real4d_hf.generation.stereo.domain_transform import smooth_values
from real4d_hf.generation.stereo.pixel_cost import PixelInputs
from real4d_hf.generation.stereo.plane_fill import compute_local_contrast
from real4d_hf.generation.stereo.pyramid import estimate_planes, invert_depth
from real4d_hf.generation.verification.consistency import PixelEvidence
from real4d_hf.generation.verification.neighbor_features import describe_neighbors
from real4d_hf.generation.verification.photometric import (
    CONFIRMED,
    CONTRADICTED,
    PROBE_FRACTION,
    SURFACE_TOLERANCE,
    UNSEEN,
)

FEATURE_COUNT, CONTRADICTED_FEATURE, WHITENESS_FEATURE = 55, 1, 28
DEPTH_ERROR_LIMIT = 0.05  # Confidence is the probability of a relative error below this.
_COST_NOISE = 0.02
_REGION_STRIDE, _REGION_RADIUS = 3, 0.2  # in pixels, and of the image width
_MAX_STEP = 0.3  # Larger relative steps in inverse depth are all alike.


class BackgroundView(NamedTuple):
    image: U8  # (H, W, 3) the temporal median
    depth: F32  # (H, W) of the static Gaussians
    frequently_occluded: Bool  # (H, W)


class ViewEvidence(NamedTuple):
    """Holds the (H, W) maps of one training view at one time."""

    rig: PixelInputs  # the captured images and the model's inverse depth in all views
    depth: F32  # of the model
    squared_errors: F32  # of the model's color
    tests: PixelEvidence  # before planar completion
    is_enclosed: Bool  # confirmed as part of a textureless plane
    is_confirmed: Bool  # by any rule
    background: BackgroundView
    focal: float  # in pixels

    @property
    def image(self) -> U8:
        return np.asarray(self.rig.images[self.rig.reference])


def compute_features(view: ViewEvidence, rows: I64, columns: I64) -> F32:
    """Return the (N, `FEATURE_COUNT`) features of N pixels of `view` that have depth."""
    pixels, planes = (rows, columns), estimate_planes(view.depth, SURFACE_TOLERANCE)
    neighbors = describe_neighbors(view.rig, planes, view.tests.labels == CONFIRMED, *pixels)
    features = [
        *_describe_labels(view, pixels),
        *_describe_matches(view, pixels),
        *_describe_shape(view, planes, pixels),
        *_describe_image(view, pixels),
        *_describe_region(view, pixels),
        *_describe_change(view, pixels),
    ]
    return np.vstack([*features, neighbors], dtype=np.float32).T


def _blur(values: F32 | Bool, radius: int) -> F32:
    """Return `values` under a triangular filter, which costs the same at any `radius`."""
    window = (2 * radius + 1,) * 2
    return np.asarray(cv2.blur(cv2.blur(values.astype(np.float32), window), window), np.float32)


def _describe_labels(view: ViewEvidence, pixels: tuple[I64, I64]) -> list[F32 | Bool]:
    """Return each pixel's labels, and the density of confirmed pixels around it."""
    labels = view.tests.labels
    return [
        *(labels[pixels] == label for label in (CONFIRMED, CONTRADICTED, UNSEEN)),
        view.is_enclosed[pixels],
        view.is_confirmed[pixels],
        _blur(labels == CONFIRMED, 12)[pixels],
        _blur(view.is_confirmed, 4)[pixels],
    ]


def compute_match_margin(view_count: F32, cost: F32, nearer: F32, farther: F32) -> F32:
    """Return the tanh of the standard deviations by which a depth is within `DEPTH_ERROR_LIMIT`.

    A parabola through the three costs gives the best depth. Its curvature, which grows with
    parallax and texture, gives the standard deviation.
    """
    curvature = np.maximum(nearer + farther - 2 * cost, 1e-4)
    error = np.minimum(np.abs(nearer - farther) / (2 * curvature), 1.25)
    precision = np.sqrt(curvature * view_count / (cost + _COST_NOISE))
    return np.asarray(np.tanh((DEPTH_ERROR_LIMIT / PROBE_FRACTION - error) * precision))


def _describe_matches(view: ViewEvidence, pixels: tuple[I64, I64]) -> list[F32]:
    """Return the cost and sharpness of each pixel's match, at the coarsest and the finest level."""
    features, statistics = [], view.tests.statistics
    for level in (statistics[0], statistics[-1]):
        sides = zip(pixels, level.shape[1:], view.depth.shape, strict=True)
        rows, columns = ((2 * index + 1) * side // (2 * full) for index, side, full in sides)
        view_count, cost, nearer, farther, centroid_offset = level[:, rows, columns]
        gap = np.minimum(nearer, farther) - cost
        features += [compute_match_margin(view_count, cost, nearer, farther), cost]
        features.append(np.sign(gap) * np.sqrt(np.abs(gap)))
    coverage = _blur(level[0] > 0, 4)[pixels] + 1e-3
    pooled = (_blur(values, 4)[pixels] / coverage for values in level[:4])
    return [*features, compute_match_margin(*pooled), view_count, np.minimum(centroid_offset, 4)]


def _describe_shape(view: ViewEvidence, planes: F32, pixels: tuple[I64, I64]) -> list[F32]:
    """Return each pixel's disparity noise, slant, relief at three scales, and nearby steps."""
    inverse_depth = invert_depth(view.depth)
    own = inverse_depth[pixels]
    slant = np.linalg.norm(planes[pixels][:, 1:], axis=1) * view.focal / own
    features = [np.log1p(view.rig.noise / (0.012 * own)), np.log1p(slant.clip(max=20))]
    for radius in (2, 5, 12):
        relief = np.abs(_blur(inverse_depth, radius)[pixels] / own - 1)
        features.append(np.log1p(relief.clip(max=_MAX_STEP) / 0.005))
    for side in (3, 5, 11):
        for select_extreme in (cv2.dilate, cv2.erode):
            extreme = select_extreme(inverse_depth, np.ones((side, side), np.uint8))[pixels]
            features.append(np.log1p(np.abs(extreme / own - 1).clip(max=_MAX_STEP) / 0.03))
    return features


def _describe_image(view: ViewEvidence, pixels: tuple[I64, I64]) -> list[F32]:
    """Return each pixel's darkness, whiteness, absolute and relative contrast, and color error."""
    contrast = compute_local_contrast(view.image) + 2
    return [
        np.exp(view.image[pixels].max(1) / np.float32(-30)),
        np.exp((view.image[pixels].min(1) - np.float32(255)) / 60),
        np.log(contrast[pixels]),
        contrast[pixels] / cv2.dilate(contrast, np.ones((7, 7), np.uint8))[pixels],
        np.log1p(_blur(view.squared_errors, 2)[pixels] / 1e-3),
    ]


def _describe_region(view: ViewEvidence, pixels: tuple[I64, I64]) -> list[F32]:
    """Return each pixel's distance from a match, and the confirmed and the curved fraction of its
    region of similar color. A wall is flat and confirmed from its edges, and the sky is neither."""
    distances = cv2.distanceTransform(
        (view.tests.labels != CONFIRMED).view(np.uint8), cv2.DIST_L1, 3
    )
    grid = (slice(None, None, _REGION_STRIDE),) * 2
    inverse_depth = invert_depth(view.depth[grid])
    curvature = np.abs(cv2.Laplacian(inverse_depth, cv2.CV_32F)) * view.depth[grid]
    values = np.dstack([view.is_confirmed[grid], (curvature / SURFACE_TOLERANCE).clip(max=1)])
    smoothed = smooth_values(values, view.image[grid].astype(np.float32), _REGION_RADIUS)
    fractions = smoothed[pixels[0] // _REGION_STRIDE, pixels[1] // _REGION_STRIDE]
    return [np.log1p(distances[pixels].clip(max=100)), *np.sqrt(fractions.clip(0)).T]


def _describe_change(view: ViewEvidence, pixels: tuple[I64, I64]) -> list[F32 | Bool]:
    """Return how each pixel differs from the background. A moving object changes the color, and
    background that has taken its depth does not."""
    image, depth, frequently_occluded = view.background
    difference = np.abs(view.image[pixels] - image[pixels].astype(np.float32)).max(1)
    step = np.abs(view.depth[pixels] * invert_depth(depth[pixels]) - 1).clip(max=_MAX_STEP)
    return [
        np.log1p(difference.clip(max=60) / 5),
        np.log1p(step / 0.03),
        frequently_occluded[pixels],
    ]
