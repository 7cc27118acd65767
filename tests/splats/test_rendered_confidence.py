"""Tests of the confidence, image mask and depth threshold that splats render."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.splats import (
    build_full_verification,
    build_tiny_model,
    encode_model,
    remove_confidence,
)

from real4d_hf import Real4DDataset, Real4DError, load_scene
from real4d_hf.format.splat_file import (
    DEFAULT_MIN_CONFIDENCE,
    SplatFile,
    decode_splats,
    quantize_confidence,
)
from real4d_hf.release.writer import write_splats
from real4d_hf.splats.pixels import compute_pixel_confidence, dequantize_confidence, resolve_pixels

SCENE = "a/b"
BANDS = {8: 0.5, 24: 0.86, 40: 0.968, 56: 0.997}
"""The pixel confidence of each quarter of the middle camera's image, by its center column."""


def calibrate_confidence(blended, deviation=0.0, opacity=1.0):
    """Return the pixel confidence for a `blended` one and a relative depth `deviation`."""
    blended, variance = torch.tensor(np.float32(blended)), deviation**2
    moments = 2, 4 * (1 + variance), 8 * (1 + 3 * variance)
    opacity = torch.full_like(blended, opacity)
    powers = [opacity * moment for moment in moments]
    return compute_pixel_confidence(opacity * blended, opacity, powers).numpy()


@pytest.fixture(scope="module")
def data():
    """Return splats with the confidence of `BANDS`, and no verified color in the top 12 rows."""
    model = build_tiny_model()
    verification = build_full_verification(model)
    rows, columns = np.indices((48, 64)).reshape(2, 1, -1)
    blended = np.linspace(0.01, 0.999, 1000)
    band_values = np.interp([*BANDS.values()], calibrate_confidence(blended, 0.005), blended)
    verification.confidence[0][:] = band_values[columns // 16]
    verification.color_verified[0][:] = rows >= 12
    model.dynamic = [group | {"opacity_logits": 0 * group["times"] - 9} for group in model.dynamic]
    return encode_model(model, verification)


@pytest.fixture(scope="module")
def root(data, tmp_path_factory):
    """Return a tree with `data` as `SCENE`, and as the version 2 scene a/old."""
    write_splats(directory := tmp_path_factory.mktemp("confidence"), SCENE, data)
    write_splats(directory, "a/old", remove_confidence(data))
    return directory


def render_view(root, scene_path=SCENE, **options):
    scene = load_scene(root, scene_path)
    return scene.render(*scene.cameras["cam01"], **options)


def test_gaussian_confidence_is_finer_near_one_and_keeps_zero():
    exact = np.float32([0, np.nan, *np.linspace(0.05, 0.995, 200), 1])
    actual = dequantize_confidence(torch.from_numpy(quantize_confidence(exact)).float()).numpy()
    assert actual[:2].tolist() == [0, 0]
    assert (np.abs(actual - exact)[2:-1] < 0.17 * (1 - exact[2:-1])).all()
    assert actual[-1] > 0.995


def test_confidence_varies_over_the_lifetime_of_a_dynamic_gaussian():
    model, rng = build_tiny_model(), np.random.default_rng(0)
    verification = build_full_verification(model)
    rows = rng.random((len(verification.confidence[1]), 1), np.float32).repeat(40, 1)
    confidence = [verification.confidence[0], rows, rows]
    file = SplatFile(encode_model(model, replace(verification, confidence=confidence)), "")
    assert np.array_equal(file.read_group(1)["confidence"], quantize_confidence(rows))


def test_out_of_range_level_is_rejected(data):
    file = SplatFile(data, "")
    group = file.read_group(0)
    file.read_group = lambda index, read=file.read_group: (
        read(index) if index else group | {"confidence": group["confidence"] + 40}
    )
    with pytest.raises(Real4DError, match=r"0\.confidence is out of range"):
        decode_splats(file.encode_with_header(file.header), "scene.npz")


def test_pixel_confidence_rises_with_gaussian_confidence_and_falls_with_depth_spread():
    blended = np.linspace(0, 1, 21)
    confidence = calibrate_confidence(blended)
    assert (np.diff(confidence) > 0).all()
    assert confidence[[0, -1]] == pytest.approx([0, 1], abs=1e-3)
    assert (calibrate_confidence(blended, deviation=0.04) < confidence)[1:-1].all()
    assert calibrate_confidence(blended, opacity=0.5) == pytest.approx(confidence, abs=1e-3)


def test_rendered_confidence_is_rounded_down_to_a_level(root):
    medians = np.median(render_view(root, min_confidence=0).confidence[:, list(BANDS)], axis=0)
    assert medians[0] == pytest.approx(0.45, abs=0.051)  # `BANDS` has it between two levels
    assert medians[1:] == pytest.approx([0.8, 0.95, 0.99])


@pytest.mark.parametrize(
    ("min_confidence", "valid_band_count"),
    [
        (None, sum(level >= DEFAULT_MIN_CONFIDENCE for level in (0.8, 0.95, 0.99))),
        (0.3, 4),
        (0.95, 2),
        (0.96, 1),  # The threshold applies after rounding down.
        (1, 0),
    ],
)
def test_depth_is_valid_exactly_where_confidence_passes(root, min_confidence, valid_band_count):
    view, dense = (render_view(root, min_confidence=each) for each in (min_confidence, 0))
    is_kept = dense.confidence >= (min_confidence or DEFAULT_MIN_CONFIDENCE)
    assert np.array_equal(view.confidence, dense.confidence * is_kept)
    assert np.count_nonzero(np.median(view.confidence[:, list(BANDS)], axis=0)) == valid_band_count
    assert np.array_equal(view.confidence > 0, view.depth > 0)
    assert np.array_equal(view.image_mask, render_view(root).image_mask)


def test_image_mask_follows_color_verification(root):
    view = render_view(root)
    assert not view.image_mask[:10].any()
    assert view.image_mask[14:].mean() > 0.98
    assert view.valid_image == pytest.approx(view.image_mask.mean(), abs=1e-3)


@pytest.mark.parametrize("scene_path", [SCENE, "a/old"])
def test_zero_threshold_gives_dense_depth(root, scene_path):
    default, dense = (render_view(root, scene_path, min_confidence=m) for m in (None, 0))
    assert default.valid_depth < 0.8 < 0.99 < dense.valid_depth
    assert np.array_equal(dense.depth * (default.depth > 0), default.depth)


def test_each_gate_clears_confidence():
    """The pixels are: plain, transparent, mixed, occluded, and with little verified color."""
    near_weight, opacity = torch.tensor([[1, 1, 0.6, 1, 1], [1, 0.4, 1, 1, 1]])
    powers = [(near_weight * 2**k + (1 - near_weight) * 4**k) * opacity for k in (1, 2, 3)]
    color_flags = torch.tensor([1, 1, 1, 1, 0.45]) * opacity
    scene = torch.stack([*powers, *[opacity] * 3, 0.9 * opacity, color_flags, opacity])
    occluders = torch.tensor([[0, 0, 0, 0.9, 0]] * 2)
    expected = float(calibrate_confidence(0.9))
    default, dense = (
        resolve_pixels(scene[:, None, None], occluders[:, None, None], 1, threshold)
        for threshold in (expected, 0)
    )
    assert default.depth.flatten().tolist() == pytest.approx([2, 0, 0, 0, 2])
    assert dense.depth.flatten().tolist() == pytest.approx([2, 0, 2, 2, 2], abs=1e-3)
    for maps in (default, dense):
        assert maps.confidence.flatten().tolist() == pytest.approx(
            [expected, 0, 0, 0, expected], abs=1e-5
        )
        assert maps.image_mask.flatten().tolist() == [True, False, True, False, False]


def test_rendered_samples_match_scene_renders(root):
    options = {"scenes": ["b"], "trajectories": ["cam01_01"], "render": True}
    sample = Real4DDataset(root, min_confidence=0.95, **options)[0]
    view = render_view(root, min_confidence=0.95)
    for key in ("depth", "confidence", "image_mask", "valid_depth", "valid_image"):
        assert np.array_equal(sample[key], getattr(view, key)), key
    assert Real4DDataset(root, min_confidence=0, **options)[0]["mask"].float().mean() > 0.99


def test_splats_without_confidence_reject_requests_for_it(root, data):
    for options in ({"min_confidence": 0.9}, {"modalities": ["confidence"]}):
        with pytest.raises(Real4DError, match=r"a/old.*no confidence.*--recheck"):
            render_view(root, "a/old", **options)
        with pytest.raises(Real4DError, match=r"a/old.*no confidence.*--recheck"):
            Real4DDataset(root, render=True, **options)
    dataset = Real4DDataset(root, render=True)
    assert 0 < dataset[0]["valid_image"] < 1
    assert np.isnan(dataset[len(dataset) - 1]["valid_image"])
    file = SplatFile(remove_confidence(data), "")
    assert "0.support" in np.load(io.BytesIO(file.encode_with_header(file.header)))
