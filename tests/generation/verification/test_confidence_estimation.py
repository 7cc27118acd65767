"""Test the depth confidence and the color votes, with ray-traced renders in place of a model."""

import json
import tomllib
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.layered_scene import build_line_rig, write_cameras
from helpers.stereo_views import render_views
from scipy.stats import mannwhitneyu

from real4d_hf.generation.model_renderer import ModelRenders
from real4d_hf.generation.stereo.pixel_cost import build_pixel_inputs
from real4d_hf.generation.stereo.pyramid import invert_depth
from real4d_hf.generation.synthetic.scenes import Room, build_room_rig
from real4d_hf.generation.verification.confidence import (
    WEIGHTS_FILE,
    GaussianEvidence,
    estimate_confidence,
)
from real4d_hf.generation.verification.consistency import PixelEvidence
from real4d_hf.generation.verification.features import (
    FEATURE_COUNT,
    WHITENESS_FEATURE,
    BackgroundView,
    ViewEvidence,
    compute_features,
)
from real4d_hf.generation.verification.gaussian_support import count_frame_votes
from real4d_hf.generation.verification.photometric import LABEL_COUNT, STATISTIC_COUNT
from real4d_hf.generation.verification.verifier import DepthVerifier

SIZE = (96, 128)


@pytest.fixture(scope="module")
def room():
    return render_views(Room(0), *build_room_rig(2, 3, SIZE), SIZE)


def verify_renders(directory, views, photos, renders):
    """Return the `VerifiedFrame` of a static model with `renders`, given the captured `photos`."""
    renderer = SimpleNamespace(views=views, static=renders)
    cameras = write_cameras(directory, views, photos)
    return DepthVerifier(renderer, cameras, [0] * len(views)).background_frame


def count_surfel_votes(frame, mask):
    """Return the votes on surfels at the pixels of view 1 within `mask`."""
    points = frame.maps.views.unproject_pixels(1, frame.maps.depths[1], mask)
    return count_frame_votes(np.ascontiguousarray(points.T), len(points), frame)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (1, 40), (33, 47)])
@pytest.mark.parametrize("scale", [0, 1], ids=["black_unseen", "random"])
def test_features_are_finite_for_any_image_size_and_pixel_count(size, scale):
    rng = np.random.default_rng(0)
    depth = (10 ** rng.uniform(-1, 3, size) * (rng.random(size) < 0.8)).astype(np.float32)
    depth[0, 0] = 1
    level_sizes = [(-(-size[0] // 2), -(-size[1] // 2)), size]
    statistics = [scale * rng.random((STATISTIC_COUNT, *each), np.float32) for each in level_sizes]
    tests = PixelEvidence(scale * rng.integers(LABEL_COUNT, size=size, dtype=np.uint8), statistics)
    image = scale * rng.integers(256, size=(*size, 3), dtype=np.uint8)
    errors, masks = scale * rng.random(size, np.float32), rng.random((2, *size)) < 0.5
    views = build_line_rig(2, baseline=0.2).with_size(size)
    rig = build_pixel_inputs(views, np.stack([image] * 2), invert_depth(np.stack([depth] * 2)), 0)
    background = BackgroundView(image[::-1], depth[::-1], masks[0])
    view = ViewEvidence(rig, depth, errors, tests, *masks, background, 100.0)
    for pixels in (np.argwhere(depth), np.zeros((0, 2), np.int64)):
        features = compute_features(view, *np.ascontiguousarray(pixels.T))
        assert (features.shape, features.dtype) == ((len(pixels), FEATURE_COUNT), np.float32)
        assert np.isfinite(features).all()


def test_true_depth_has_higher_confidence_than_displaced_depth(room, tmp_path):
    views, images, depths = room

    def estimate_surfel_confidence(factor):
        frame = verify_renders(tmp_path, views, images, ModelRenders(depths * factor, images))
        return estimate_confidence(count_surfel_votes(frame, depths[1] > 0).evidence)

    exact, *displaced = map(estimate_surfel_confidence, np.float32([1, 0.85, 1.15]))
    assert np.median(exact) > 0.8
    for confidence in displaced:
        area_under_roc = mannwhitneyu(exact, confidence).statistic / len(exact) ** 2
        assert area_under_roc > 0.85
        assert np.median(confidence) < 0.5


def test_sampled_views_and_static_gaussians_estimate_full_evidence(room, tmp_path):
    """Over six frames, each view meets each Gaussian once, at six times the weight."""
    views, images, depths = room
    frame = verify_renders(tmp_path, views, images, ModelRenders(depths, images))
    points = np.ascontiguousarray(views.unproject_pixels(1, depths[1], depths[1] > 0)[::7].T)
    count = points.shape[1]
    frames = (frame._replace(frame_index=k, evidence=frame.evidence[k % 2 :: 2]) for k in range(6))
    samples = [count_frame_votes(points, count, each, static_stride=3).evidence for each in frames]
    expected = count_frame_votes(points, count, frame).evidence
    for arrays, expected_array in zip(zip(*samples, strict=True), expected, strict=True):
        np.testing.assert_allclose(np.mean(arrays, 0), expected_array, atol=1e-4)


def test_clipped_white_region_has_low_confidence(room, tmp_path):
    views, images, depths = room
    white = np.full_like(images, 255)
    frame = verify_renders(tmp_path, views, white, ModelRenders(depths, white))
    evidence = count_surfel_votes(frame, depths[1] > 0).evidence
    assert evidence.build_inputs()[evidence.view_counts > 0, WHITENESS_FEATURE] == pytest.approx(1)
    assert estimate_confidence(evidence).max() <= 0.5


def test_gaussian_that_views_see_through_loses_color_votes(room, tmp_path):
    views, images, depths = room
    frame = verify_renders(tmp_path, views, images, ModelRenders(depths, images))
    for factor, expected_sign in ((1, 1), (0.8, -1)):
        points = views.unproject_pixels(1, depths[1] * np.float32(factor), depths[1] > 0)
        votes = count_frame_votes(np.ascontiguousarray(points.T), len(points), frame)
        assert np.sign(np.median(votes.color_votes)) == expected_sign


def test_gaussian_on_no_surface_has_zero_confidence():
    counts, features = np.zeros(2, np.float32), np.zeros((2, FEATURE_COUNT), np.float32)
    evidence = GaussianEvidence(counts, np.float32([0, 3]), features)
    assert estimate_confidence(evidence).tolist() == [0, 0]


@pytest.mark.parametrize("gain", [1, 0.6])
def test_color_votes_are_negative_only_where_render_is_wrong(room, tmp_path, gain):
    """Camera 1 has `gain` in red, a different one in the other channels, and a wrong region."""
    views, images, depths = room
    photos, renders = images.copy(), images.copy()
    photos[1] = np.rint(images[1] * gain ** np.array([1, 0.5, 1.5]))
    renders[1, 40:50, 60:70] ^= 128
    votes = verify_renders(tmp_path, views, photos, ModelRenders(depths, renders)).maps.color_votes
    assert (votes[1, 42:48, 62:68] < 0).all()
    votes[1, 36:54, 56:74] = 1
    assert (votes > 0.9).all()


def test_weights_file_matches_feature_count_and_is_package_data():
    input_count = FEATURE_COUNT + 2
    for weights, bias in json.loads(WEIGHTS_FILE.read_bytes()):
        assert np.shape(weights) == (input_count, len(bias))
        assert np.isfinite([*weights, bias]).all()
        input_count = len(bias)
    assert input_count == 1
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["package-data"]["*"]
    assert any(fnmatch(WEIGHTS_FILE.name, pattern) for pattern in patterns)
