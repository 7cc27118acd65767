"""The depth and confidence metrics, on ground truth with injected errors."""

import numpy as np
import pytest

from real4d_hf.generation.synthetic.ground_truth import (
    compare_frame,
    compute_edge_band,
    compute_outlier_curve,
    score_depth,
)
from real4d_hf.generation.synthetic.realistic_scenes import Street
from real4d_hf.geometry.motion import PinholeCamera

SIZE, SCENE = (100, 140), Street(1)
INTRINSICS, POSES = SCENE.build_rig(*SCENE.grid, SIZE)
CAMERA = PinholeCamera(INTRINSICS, POSES[2])


@pytest.fixture
def true_depth():
    return SCENE.render_view(*CAMERA, SIZE, 0)[1]


def compare_depth(depth, confidence=0.99, image_mask=True):
    """Compare the true image, and `depth` with its infinite values made invalid."""
    image, depth = SCENE.render_view(*CAMERA, SIZE, 0)[0], np.where(np.isinf(depth), 0, depth)
    confidence = np.full(SIZE, confidence, np.float32)
    return compare_frame(SCENE, CAMERA, 0, image, depth, confidence, np.full(SIZE, image_mask))


def test_depth_within_the_threshold_has_no_outliers(true_depth):
    score = score_depth([compare_depth(1.04 * true_depth, image_mask=np.arange(140) < 35)])
    assert score.valid_pct == pytest.approx(100 * np.isfinite(true_depth).mean())
    assert (score.moving_valid_pct, score.outlier_pct, score.edge_outlier_pct) == (100, 0, 0)
    assert (score.valid_image_pct, score.calibration_gap) == pytest.approx((25, 0.01))


def test_valid_depth_on_the_sky_is_an_outlier(true_depth):
    score = score_depth([compare_depth(true_depth.clip(0, 65))])
    assert score.valid_pct == 100
    assert score.outlier_pct == pytest.approx(100 * np.isinf(true_depth).mean())


def test_edge_and_moving_metrics_count_only_their_pixels(true_depth):
    exact = compare_depth(true_depth)
    near, far = (
        score_depth([compare_depth(true_depth * np.where(mask, 1.06, 1))])
        for mask in (exact.is_near_edge, ~exact.is_near_edge)
    )
    assert (near.edge_outlier_pct, far.edge_outlier_pct) == (100, 0)
    assert near.outlier_pct + far.outlier_pct == pytest.approx(100)
    without_figure = compare_depth(np.where(exact.is_dynamic, 0, true_depth))
    score = score_depth([exact, without_figure])
    assert score.moving_valid_pct == 50
    assert score.valid_pct > 65


def test_edge_band_extends_8_pixels_from_steps_over_10_percent():
    row = np.repeat(np.array([1, 1.09, 1.21, np.inf], np.float32), 30)
    depth, expected = np.tile(row, (4, 1)), [*range(51, 69), *range(81, 99)]
    assert np.flatnonzero(compute_edge_band(depth)[0]).tolist() == expected
    assert np.flatnonzero(compute_edge_band(depth.T)[:, 0]).tolist() == expected


def test_calibration_gap_ignores_rare_levels(true_depth):
    depth, confidence = np.zeros(SIZE), np.zeros(SIZE)
    depth[60:] = true_depth[60:]
    confidence[60:80], confidence[80:], confidence[99, :56] = 0.5, 0.9, 0.99
    depth[60:75] *= 1.1
    depth[99, :56] *= 1.1
    score = score_depth([compare_depth(depth, confidence)])
    assert np.allclose(score.levels, [(0.5, 20, 0.25), (0.9, 19.6, 1), (0.99, 0.4, 0)])
    assert score.calibration_gap == pytest.approx(0.25)
    assert np.allclose(compute_outlier_curve(score.levels), [(40, 38.5), (20, 2), (0.4, 100)])


def test_frame_without_valid_depth_has_undefined_rates():
    score = score_depth([compare_depth(np.zeros(SIZE))])
    assert (score.valid_pct, score.moving_valid_pct, score.levels) == (0, 0, [])
    assert np.isnan([score.outlier_pct, score.edge_outlier_pct, score.calibration_gap]).all()
    assert compute_outlier_curve(score.levels).shape == (0, 2)
