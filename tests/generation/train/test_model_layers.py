"""Test initialization, carving and the hidden layer on scenes of textured layers, untrained."""

import numpy as np
import pytest
import torch
from helpers.layered_scene import (
    FACADE,
    WALL,
    WINDOW_SCENE,
    Layer,
    build_layered_model,
    build_line_rig,
    build_planes,
    build_square_predicate,
    render_layers,
    write_cameras,
)
from helpers.synthetic import TINY_CONFIG

from real4d_hf.generation.stereo.background import StaticBackground
from real4d_hf.generation.train.carving import carve_false_surfaces
from real4d_hf.generation.train.hidden_layer import add_hidden_layer
from real4d_hf.generation.train.initialization import initialize_model

VIEWS = build_line_rig(3, baseline=0.1)
VISIBLE_FACADE = FACADE._replace(contains=lambda x, y: (np.abs(x) < 2.55) & (np.abs(y) < 2.15))
"""The part of `FACADE` that `VIEWS` see through the window, with a margin of 1.5 pixels."""


def write_capture(directory, layers):
    """Return the cameras of `VIEWS`. Pixels outside all `layers` are transparent."""
    images, depths = render_layers(layers, VIEWS)
    return write_cameras(directory, VIEWS, images, None if depths.all() else depths == 0)


def render_model(model, c2w):
    return model.render_maps(VIEWS.intrinsics[0], c2w, VIEWS.size, 0)


@pytest.mark.parametrize(("far_depth", "expected_unit"), [(4, 4), (200, 5)])
def test_model_unit_keeps_foreground_beyond_near_plane(tmp_path, far_depth, expected_unit):
    layers = [Layer(2, build_square_predicate(0.4)), Layer(far_depth, seed=1)]
    images, depths = render_layers(layers, VIEWS)
    assert np.median(depths) == far_depth
    background = StaticBackground(
        VIEWS, images, np.zeros(depths.shape, bool), build_planes(depths), np.ones_like(depths)
    )
    model = initialize_model(write_cameras(tmp_path, VIEWS, images), background, TINY_CONFIG)
    assert model.unit == pytest.approx(expected_unit)
    assert render_model(model, VIEWS.c2w[1]).depth[26:46, 38:58].median() < 0.2 * far_depth + 2


def test_carving_removes_false_sheet_and_keeps_true_surfaces(tmp_path):
    """The wall also has a surface behind it, but explains the images better than that surface."""
    sheet = Layer(1.5, lambda x, y: (np.abs(x - 0.45) < 0.15) & (np.abs(y) < 0.3), seed=2)
    true_count = build_layered_model(WINDOW_SCENE).static["means"].shape[1]
    model = build_layered_model([*WINDOW_SCENE, sheet])
    carve_false_surfaces(model, write_capture(tmp_path, WINDOW_SCENE))
    is_removed = (model.static["opacity_logits"].sigmoid() < 0.01).float()
    assert is_removed[true_count:].mean() > 0.9
    assert is_removed[:true_count].mean() < 0.002


def test_carving_keeps_mismatching_surface_with_nothing_behind_it(tmp_path):
    model = build_layered_model([Layer(2, seed=2)])
    expected = model.static["opacity_logits"].clone()
    carve_false_surfaces(model, write_capture(tmp_path, WINDOW_SCENE))
    assert torch.equal(model.static["opacity_logits"], expected)


@pytest.fixture(scope="module")
def window_models(tmp_path_factory):
    """Return a model of what `VIEWS` see of `WINDOW_SCENE`, without and with its hidden layer."""
    cameras = write_capture(tmp_path_factory.mktemp("window"), WINDOW_SCENE)
    model = build_layered_model([WALL, VISIBLE_FACADE])
    return model, add_hidden_layer(model, cameras)


def test_hidden_layer_fills_hole_behind_window(window_models):
    novel_pose = build_line_rig(2, baseline=0.54).c2w[0]
    before, after = (render_model(model, novel_pose) for model in window_models)
    is_hole = before.opacity < 0.1
    assert is_hole.sum() > 30
    assert after.opacity[is_hole].mean() > 0.8
    assert after.depth[is_hole].min() > 0.8 * FACADE.depth
    assert after.image[:, is_hole].mean().item() == pytest.approx(0.5, abs=0.1)


def test_hidden_layer_changes_no_training_view(window_models):
    for pose in VIEWS.c2w:
        before, after = (render_model(model, pose) for model in window_models)
        assert (after.image - before.image).abs().max() < 1 / 255
        assert (after.depth / before.depth - 1).abs().max() < 0.01


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("layers", "opacity_logit"),
    [
        ([Layer(2)], 5),
        ([WALL, Layer(3, seed=1)], 5),
        ([Layer(2, build_square_predicate(0.4))], 5),
        (WINDOW_SCENE, -12),
    ],
    ids=["plane", "small_step", "alpha_masks", "zero_depth"],
)
def test_hidden_layer_is_empty_without_discontinuity(tmp_path, layers, opacity_logit):
    model = build_layered_model(layers)
    model.static["opacity_logits"][:] = opacity_logit
    actual = add_hidden_layer(model, write_capture(tmp_path, layers))
    torch.testing.assert_close(actual.static, model.static, rtol=0, atol=0)


def test_hidden_layer_stays_out_of_transparent_pixels(tmp_path):
    layers = [Layer(2, build_square_predicate(0.2)), Layer(8, build_square_predicate(1.4), seed=1)]
    model, cameras = build_layered_model(layers), write_capture(tmp_path, layers)
    extended = add_hidden_layer(model, cameras)
    for pose in VIEWS.c2w:
        is_transparent = render_model(model, pose).opacity < 0.01
        assert render_model(extended, pose).opacity[is_transparent].max() < 0.5
