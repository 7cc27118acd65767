"""Test that stereo keeps far surfaces and depth discontinuities, on scenes of textured layers."""

import numpy as np
import pytest
from helpers.layered_scene import (
    WALL,
    WINDOW_SCENE,
    Layer,
    build_line_rig,
    build_planes,
    render_layers,
)
from scipy.ndimage import binary_dilation, minimum_filter

from real4d_hf.generation.stereo import background
from real4d_hf.generation.stereo.edge_refinement import refine_edges
from real4d_hf.generation.stereo.plane_fill import fill_planes, merge_levels
from real4d_hf.generation.stereo.plane_sweep import SWEEP_SOURCE_VIEWS, search_behind
from real4d_hf.generation.stereo.pyramid import DEPTH_TOLERANCE, StereoResult, build_stereo_inputs

VIEWS, CENTER_VIEW = build_line_rig(5, baseline=0.2), 2
SHAPE, NOISE = (len(VIEWS), *VIEWS.size), np.float32(VIEWS.inverse_depth_noise)


@pytest.mark.parametrize(
    ("true_depth", "disparity_error", "consistent_count", "violation_count"),
    [(20, 0.1, 4, 0), (20, -0.1, 4, 0), (20, 0.4, 0, 0), (20, 3, 0, 4), (0.7, 0.5, 0, 0)],
)
def test_depths_are_consistent_within_disparity_noise(
    true_depth, disparity_error, consistent_count, violation_count
):
    """At a depth of 20, a `disparity_error` of 0.1 pixels is 10 % of the depth."""
    depths = np.full(SHAPE, true_depth, np.float32)
    focal_baseline = VIEWS.intrinsics[0, 0, 0] * VIEWS.median_baseline
    depth = 1 / (1 / depths[0] + disparity_error / focal_baseline)
    counts = VIEWS.count_consistent_views(CENTER_VIEW, depth, depths, DEPTH_TOLERANCE)
    assert counts.in_view[36, 48] >= 2
    assert counts.consistent[36, 48] == consistent_count
    assert counts.free_space_violations[36, 48] == violation_count


def search_behind_wall(true_depth):
    """Return the planes of a wall at depth 2 after a search within a mask, and that mask."""
    images, _ = render_layers([Layer(true_depth)], VIEWS)
    inputs = build_stereo_inputs(VIEWS, images, source_count=SWEEP_SOURCE_VIEWS)[CENTER_VIEW]
    planes, mask = build_planes(np.full(VIEWS.size, 2, np.float32)), np.zeros(VIEWS.size, bool)
    mask[15:55, 25:70] = True
    search_behind(VIEWS, inputs, planes, mask)
    return planes, mask


@pytest.mark.parametrize("true_depth", [4, 30])
def test_search_finds_textured_surface_behind_filled_plane(true_depth):
    planes, mask = search_behind_wall(true_depth)
    assert np.abs(planes[mask] - [1 / true_depth, 0, 0]).max() < 2 * NOISE
    assert (planes[~mask] == [0.5, 0, 0]).all()


def test_search_keeps_plane_that_explains_images():
    planes, _ = search_behind_wall(2)
    assert (planes == [0.5, 0, 0]).all()


def test_plane_fill_does_not_cover_unmatched_window():
    images, depths = render_layers([WALL, Layer(6, seed=1)], VIEWS)
    is_wall = depths == WALL.depth
    stereo = StereoResult(VIEWS, build_planes(depths) * is_wall[..., None], is_wall)
    planes, _ = fill_planes(stereo, images.astype(np.float32))
    errors = np.abs(planes[..., 0] - 1 / depths)
    assert (errors[is_wall] == 0).all()
    assert (errors[~is_wall] < 3 * NOISE).mean() > 0.6


@pytest.mark.parametrize("wall_contrast", [0, 30])
def test_halo_around_edge_is_unconfirmed_only_if_textureless(wall_contrast):
    """Matching has extended a pole by 4 pixels on each side, and confirmed none of the wall."""
    pole = Layer(2, lambda x, _: np.abs(x) < 0.3)
    images, depths = render_layers([pole, Layer(6, seed=1, contrast=wall_contrast)], VIEWS)
    is_pole, element = depths == pole.depth, np.ones((1, 1, 3), bool)
    confirmed = binary_dilation(is_pole, element, 4)
    is_halo = confirmed & ~binary_dilation(is_pole, element, 2)
    level = StereoResult(VIEWS, build_planes(np.full_like(depths, pole.depth)), confirmed)
    merged = merge_levels([level], images.astype(np.float32))
    assert merged.confirmed[is_pole].mean() > 0.98
    assert merged.confirmed[is_halo].mean() == pytest.approx(float(wall_contrast > 0), abs=0.15)


def render_window_scene(gains):
    """Return the images and depths of `WINDOW_SCENE`, with each view's colors times its gain."""
    images, depths = render_layers(WINDOW_SCENE, VIEWS)
    images[depths > WALL.depth, 0] //= 2  # The layers' textures have the same mean color.
    return np.rint(images * np.reshape(gains, (-1, 1, 1, 1))).astype(np.uint8), depths


@pytest.mark.parametrize("gains", [[1] * 5, [0.7, 0.9, 1, 0.8, 0.75]], ids=["equal", "unequal"])
def test_edge_refinement_returns_fattened_pixels_to_far_surface(gains):
    images, depths = render_window_scene(gains)
    fattened = minimum_filter(depths, (1, 9, 9))
    refined = refine_edges(VIEWS, images, build_planes(fattened))
    error_counts = [np.sum(np.abs(q * depths - 1) > 0.05) for q in (1 / fattened, refined[..., 0])]
    assert error_counts[1] < 0.4 * error_counts[0]


def test_edge_refinement_does_not_spread_hidden_outlier_over_specular_surface():
    """No depth matches the noise, and the wall hides the outlier from every other view."""
    images = np.random.default_rng(0).integers(100, 140, (*SHAPE, 3), np.uint8)
    depths = np.full(SHAPE, 2, np.float32)
    depths[CENTER_VIEW, 30:42, 44:50] = 20
    refined = refine_edges(VIEWS, images, build_planes(depths))
    assert np.sum(refined[..., 0] < 0.25) <= np.sum(depths == 20)


def test_edge_refinement_keeps_true_edges_and_missing_planes():
    images, depths = render_window_scene([1] * 5)
    planes = build_planes(depths)
    planes[:, 30:40, 20:35] = 0
    refined = refine_edges(VIEWS, images, planes)
    assert ((refined[..., 0] > 0) == (planes[..., 0] > 0)).all()
    assert (refined != planes).any(-1).mean() < 0.005


def test_denoising_removes_matching_noise_and_keeps_steps():
    expected = np.full(SHAPE, 10 * NOISE)
    expected[..., 48:] = 20 * NOISE
    noise = np.random.default_rng(0).normal(0, NOISE / 2, SHAPE).astype(np.float32)
    planes = build_planes(1 / (expected + noise))
    background._denoise_planes(VIEWS, planes)
    errors = planes[..., 0] - expected
    assert errors.std() < 0.3 * noise.std()
    assert np.abs(errors[..., 47:49]).max() < NOISE
