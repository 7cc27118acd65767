"""Test the stereo kernels against NumPy and ground truth, and Triton against Numba."""

import numpy as np
import pytest
from helpers.stereo_views import TRITON_DEVICE, render_views
from scipy.ndimage import map_coordinates

from real4d_hf.generation.stereo import background, patchmatch, patchmatch_triton
from real4d_hf.generation.stereo.keyframes import StereoKeyframe
from real4d_hf.generation.stereo.matching_cost import PATCH_X, PATCH_Y
from real4d_hf.generation.stereo.plane_fill import BoundaryPoints
from real4d_hf.generation.stereo.pyramid import (
    StereoResult,
    build_stereo_inputs,
    compute_plane_depths,
    estimate_planes,
    match_pyramid,
)
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.synthetic.scenes import Room, build_room_rig
from real4d_hf.geometry.cameras import get_pixel_centers, project_points, unproject_pixels

SIZE = (45, 61)


@pytest.fixture(scope="module")
def room():
    return render_views(Room(0), *build_room_rig(1, 4, SIZE), SIZE)


def test_matching_cost_equals_reference_formula(room):
    views, images, depths = room
    planes = estimate_planes(depths[1], 0.04)
    inputs = build_stereo_inputs(views, images, source_count=1)[1]
    (source,), grays = inputs.source_views, images @ [0.3, 0.5, 0.2]
    y, x = np.indices(SIZE)[..., None]
    q, a, b = np.moveaxis(planes, -1, 0)[..., None]
    pixels, depth = (
        np.stack([x + PATCH_X, y + PATCH_Y], -1) + 0.5,
        1 / (q + a * PATCH_X + b * PATCH_Y),
    )
    points = unproject_pixels(pixels, depth, views.intrinsics[1], views.c2w[1])
    reprojected = project_points(points, views.intrinsics[source], views.c2w[source])[0]
    reference, warped = (
        map_coordinates(gray, np.moveaxis(xy[..., ::-1] - 0.5, -1, 0), order=1, mode="nearest")
        for gray, xy in ((grays[1], pixels), (grays[source], reprojected))
    )
    weights = 2 ** (-np.abs(reference - reference[..., :1]) / 20)

    def compute_mean(values):
        return np.average(values, -1, weights, keepdims=True)

    reference_mean, warped_mean = compute_mean(reference), compute_mean(warped)
    reference, warped = reference - reference_mean, warped - warped_mean
    cost = compute_mean((reference - warped) ** 2) / (compute_mean(reference**2 + warped**2) + 0.5)
    cost += ((warped_mean - reference_mean) / (reference_mean + 20)) ** 2 / 2
    centers = reprojected[:, :, 0]
    inside = ((centers > 0.51) & (centers < np.array(SIZE[::-1]) - 0.51)).all(-1)
    assert inside.mean() > 0.5
    actual = patchmatch.compute_cost_map(inputs, planes)[inside]
    assert actual == pytest.approx(cost[inside, 0].clip(max=1), abs=2e-3)


def test_match_pyramid_recovers_true_depth(room):
    views, images, depths = room
    result = match_pyramid(views, images)[-1]
    assert result.confirmed.mean() > 0.5
    errors = np.abs(result.depth / depths - 1) / views.compute_tolerances(depths, 0.01)
    assert np.median(errors[result.confirmed]) < 0.5


@pytest.mark.parametrize("explore", [False, True])
def test_triton_patchmatch_matches_numba(room, monkeypatch, explore):
    if TRITON_DEVICE == "cpu":  # the interpreter is fastest with one program per diagonal
        monkeypatch.setattr(patchmatch_triton, "PIXELS_PER_PROGRAM", 1024)
    monkeypatch.setattr(patchmatch, "STRIPE_WIDTH", 3)  # each diagonal is a launch
    views, images, depths = room
    rng = np.random.default_rng(0)
    masks = rng.random(depths.shape)[:3] < 0.9
    views = StereoViews(views.intrinsics[:3], views.c2w[:3], SIZE)
    inputs = build_stereo_inputs(views, images[:3], masks)
    initial = np.stack([estimate_planes(depth, 0.04) for depth in depths[:3]])
    initial *= rng.uniform(0.9, 1.1, (3, *SIZE, 1)).astype(np.float32)
    masks[0] &= explore  # a view's mask may be empty
    options = patchmatch.PatchMatchOptions(0.5, 30, 1 + explore, explore, seed=3)
    expected, actual = initial.copy(), initial.copy()
    results = map(patchmatch.optimize_planes, inputs, expected, [options] * 3)
    expected_costs, expected_variances = zip(*results, strict=True)
    costs, variances = patchmatch_triton.optimize_planes(inputs, actual, options, TRITON_DEVICE)
    assert (expected != initial).any(-1)[masks].mean() > 0.5
    assert (actual == initial)[~masks].all()
    assert np.isclose(actual, expected, rtol=1e-4, atol=1e-6).all(-1).mean() > 0.99
    assert np.isclose(costs, expected_costs, atol=1e-3).mean() > 0.99
    np.testing.assert_allclose(variances, expected_variances, rtol=1e-2, atol=1e-2)


def test_select_ranks_matches_sort():
    rng = np.random.default_rng(0)
    values, ranks = rng.integers(256, size=(21, 2500)), rng.integers(21, size=2500)
    actual = background._select_ranks(values.astype(np.uint8), ranks.astype(np.uint8))
    assert (actual == np.sort(values, 0)[ranks, range(2500)]).all()


def test_plane_score_penalizes_points_behind_plane():
    points = np.c_[np.arange(10), np.zeros(10), [2] * 6 + [5] * 4]
    boundary = BoundaryPoints(points, np.zeros((10, 3)), np.full(10, 0.1))
    scores = boundary.score_planes(np.array([[0, 0, 1, -2], [0, 0, -1, 5]]))
    assert scores == pytest.approx([0.2, 0.4])


def test_keyframe_recovers_velocity_from_optical_flow(room):
    views, images, depths = room
    expected, pixels, flow = np.array([0.02, -0.01, 0]), get_pixel_centers(SIZE), []
    for depth, *camera in zip(depths, views.intrinsics, views.c2w, strict=True):
        points = unproject_pixels(pixels, depth, *camera)
        flow.append(project_points(points + expected, *camera)[0] - pixels)
    flow[3][:] = np.nan
    planes = np.stack([estimate_planes(depth, 0.04) for depth in depths])
    stereo = StereoResult(views, planes, depths > 0)
    keyframe = StereoKeyframe(images, stereo, None, np.float32(flow))
    points = views.unproject_pixels(1, compute_plane_depths(planes[1]), depths[1] > 0)
    assert np.median(keyframe.estimate_velocities(points), 0) == pytest.approx(expected, abs=1e-3)
