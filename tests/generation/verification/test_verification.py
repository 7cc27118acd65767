"""Test depth verification on exact depth with known errors, and Triton against Numba."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.layered_scene import WINDOW_SCENE, Layer, build_line_rig, render_layers
from helpers.splats import build_tiny_model
from helpers.stereo_views import TRITON_DEVICE, render_views
from scipy.ndimage import maximum_filter, minimum_filter

from real4d_hf.generation.model_renderer import ModelRenderer
from real4d_hf.generation.stereo import patchmatch_triton
from real4d_hf.generation.stereo.plane_fill import TexturelessRegions
from real4d_hf.generation.stereo.pyramid import build_stereo_inputs, estimate_planes
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.synthetic.scenes import Room, Studio, build_room_rig
from real4d_hf.generation.verification import triton_kernels
from real4d_hf.generation.verification.consistency import (
    LabeledDepthMaps,
    classify_depth_maps,
    find_occluders,
)
from real4d_hf.generation.verification.gaussian_support import smooth_votes
from real4d_hf.generation.verification.photometric import (
    CONFIRMED,
    CONTRADICTED,
    UNKNOWN,
    UNSEEN,
    classify_pixels,
)
from real4d_hf.generation.verification.planar_regions import (
    confirm_collinear_pixels,
    confirm_enclosed_planes,
    remove_spurious_components,
)
from real4d_hf.geometry.cameras import project_points
from real4d_hf.splats.model import add_batch_axis

STUDIO_SIZE, ROOM_SIZE = (150, 200), (45, 61)
INTRINSICS, RING_POSES = Studio.build_rig(2, 8, STUDIO_SIZE)


def classify_all_pixels(views, images, depths):
    return classify_depth_maps(views, images, depths, np.ones(depths.shape, bool)).labels


def find_occluder_centers(views, depths, labels):
    return find_occluders(LabeledDepthMaps(views, depths, labels, np.zeros_like(depths)))[:3].T


def find_textureless_regions(views, images, depths):
    planes = np.stack([estimate_planes(depth, 0.04) for depth in depths])
    return TexturelessRegions(views, planes, list(images.astype(np.float32)))


@pytest.fixture(scope="module")
def room():
    return render_views(Room(0), *build_room_rig(1, 4, ROOM_SIZE), ROOM_SIZE)


@pytest.fixture(scope="module")
def studio():
    return render_views(Studio(5), INTRINSICS, RING_POSES, STUDIO_SIZE)


@pytest.fixture(scope="module")
def studio_labels(studio):
    return classify_all_pixels(*studio)


@pytest.fixture(scope="module")
def wall_mask(studio):
    """Return the pixels of `studio` that show its textureless wall."""
    (views, _, depths), mask = studio, np.ones(STUDIO_SIZE, bool)
    z = [views.unproject_pixels(view, depth, mask)[:, 2] for view, depth in enumerate(depths)]
    return np.reshape(z, depths.shape) > 3.385


def test_exact_depth_is_confirmed(studio_labels):
    assert (studio_labels == CONFIRMED).mean() > 0.5
    assert (studio_labels == CONTRADICTED).mean() < 0.15


@pytest.mark.parametrize("factor", [0.85, 0.93, 1.07, 1.2])
def test_scaled_depth_is_not_confirmed(studio, factor):
    views, images, depths = studio
    labels = classify_all_pixels(views, images, depths * np.float32(factor))
    assert (labels == CONFIRMED).mean() < 0.03


@pytest.mark.parametrize("baseline", [0.0005, 0.005])
def test_pixels_without_enough_parallax_are_not_confirmed(baseline):
    """A view counts from a probe shift of 0.05 pixels, which only the wider `baseline` reaches."""
    poses = np.stack([RING_POSES[6]] * 4)
    poses[:, 0, 3] += np.arange(4) * baseline
    labels = classify_all_pixels(*render_views(Studio(5), INTRINSICS, poses, STUDIO_SIZE))
    assert (labels == UNSEEN).all() == (baseline < 0.001)
    assert not (labels == CONFIRMED).any()


def test_narrow_rig_confirms_far_texture_only_at_its_true_depth():
    views = build_line_rig(5, baseline=0.075, focal=600)  # at most 1.7 degrees of parallax
    images, depths = render_layers([Layer(10)], views)
    assert (classify_all_pixels(views, images, depths) == CONFIRMED).mean() > 0.7
    for factor in np.float32([0.85, 1.15]):
        assert (classify_all_pixels(views, images, depths * factor) == CONFIRMED).mean() < 0.03


def test_textureless_wall_is_confirmed_only_on_boundary_plane(studio, studio_labels, wall_mask):
    views, images, depths = studio
    assert (studio_labels[wall_mask] == CONFIRMED).mean() < 0.3
    labels = confirm_enclosed_planes(views, images, depths, studio_labels)
    assert (labels[wall_mask] == CONFIRMED).mean() > 0.8
    displaced = views, images, np.where(wall_mask, depths * np.float32(1.1), depths)
    labels = confirm_enclosed_planes(*displaced, classify_all_pixels(*displaced))
    assert (labels[wall_mask] == CONFIRMED).mean() < 0.03


def test_boundary_plane_fits_textureless_wall(studio, studio_labels):
    views, images, depths = studio
    regions = find_textureless_regions(views, images, depths * (studio_labels == CONFIRMED))
    plane = regions.find_planes()[0]
    assert plane * np.sign(plane[2]) == pytest.approx([0, 0, 1, -3.39], abs=0.06)


def test_floor_boundary_points_are_extrapolated_to_wall(studio, wall_mask):
    views, images, depths = studio
    by_view = find_textureless_regions(views, images, depths * ~wall_mask).by_view
    _, y, z = np.concatenate([boundary.points for regions in by_view for _, boundary in regions]).T
    assert np.median(z[(np.abs(y) < 0.02) & (z > 2.8)]) == pytest.approx(3.39, abs=0.05)


def test_hole_is_confirmed_only_if_planar_bright_observed_and_enclosed():
    depth = np.tile(1 / np.linspace(0.5, 0.25, 40, dtype=np.float32), (40, 1))
    image, labels = np.full((40, 40, 3), 128, np.uint8), np.full((40, 40), CONFIRMED, np.uint8)
    labels[10:30, 10:30] = labels[:5, :5] = UNKNOWN
    actual = confirm_collinear_pixels(image, depth, labels)
    assert actual[20, 20] == CONFIRMED
    assert actual[0, 0] == UNKNOWN
    assert confirm_collinear_pixels(image // 10, depth, labels)[20, 20] == UNKNOWN
    unseen_labels = np.where(labels == UNKNOWN, np.uint8(UNSEEN), labels)
    assert confirm_collinear_pixels(image, depth, unseen_labels)[20, 20] == UNSEEN
    depth[12:28, 12:28] *= 1.05
    assert confirm_collinear_pixels(image, depth, labels)[20, 20] == UNKNOWN


@pytest.mark.parametrize(
    ("side", "is_textured", "is_in_both_views", "is_kept"),
    [
        (3, True, True, False),
        (9, False, False, False),
        (9, True, False, True),
        (9, False, True, True),
    ],
)
def test_spurious_component_confirms_no_pixels(side, is_textured, is_in_both_views, is_kept):
    intrinsics, poses = Studio.build_rig(1, 1, (100, 100))
    views = StereoViews(np.stack([intrinsics] * 2), np.repeat(poses, 2, 0), (100, 100))
    labels = np.full((2, 100, 100), UNKNOWN, np.uint8)
    labels[:, 90:] = labels[: 1 + is_in_both_views, 10 : 10 + side, 50 : 50 + side] = CONFIRMED
    images, depths = np.full((*labels.shape, 3), 128, np.uint8), np.ones(labels.shape, np.float32)
    images[:, :20, ::2] += np.uint8(30 * is_textured)
    assert confirm_collinear_pixels(images[0], depths[0], labels[0])[50, 51] == CONFIRMED
    labels = remove_spurious_components(views, images, depths, labels)
    actual = confirm_collinear_pixels(images[0], depths[0], labels[0])
    assert (actual[90:] == CONFIRMED).all()
    assert (actual[:90] == CONFIRMED).any() == is_kept


def test_object_missing_from_depth_becomes_occluder(studio, studio_labels):
    class StudioWithoutBox(Studio):
        def build_geometry(self, time):
            geometry = super().build_geometry(time)
            return geometry._replace(boxes=np.delete(geometry.boxes, 6, 0))

    views, images, exact_depths = studio
    box = Studio(5).build_geometry(0).boxes[6]

    def count_occluders_in_box(depths, labels):
        centers = find_occluder_centers(views, depths, labels)
        return ((centers > box[:3]) & (centers < box[3:6])).all(1).sum()

    assert count_occluders_in_box(exact_depths, studio_labels) < 5
    depths = render_views(StudioWithoutBox(5), INTRINSICS, RING_POSES, STUDIO_SIZE)[2]
    assert count_occluders_in_box(depths, classify_all_pixels(views, images, depths)) > 100


def test_mismatch_along_depth_edge_creates_no_occluder():
    views = build_line_rig(3, baseline=0.1)
    _, depths = render_layers(WINDOW_SCENE, views)
    is_edge = maximum_filter(depths, (1, 5, 5)) > minimum_filter(depths, (1, 5, 5))
    labels = np.where(is_edge, np.uint8(CONTRADICTED), np.uint8(CONFIRMED))
    assert len(find_occluder_centers(views, depths, labels)) == 0
    assert len(find_occluder_centers(views, np.full_like(depths, depths.max()), labels)) > 100


def test_smooth_votes_fills_single_frame_dropout():
    votes = np.zeros((3, 9, 1), np.float32)
    votes[CONFIRMED, 4:] = [[4], [4], [0], [4], [4]]
    actual = smooth_votes(votes, range(-4, 5), range(30))
    assert actual[CONFIRMED, 4:, 0].tolist() == [4, 3, 2, 3, 4]


def test_triton_labels_match_numba(room, monkeypatch):
    if TRITON_DEVICE == "cpu":  # the interpreter is fastest with one program per view
        monkeypatch.setattr(patchmatch_triton, "PIXELS_PER_PROGRAM", 4096)
    views, images, depths = room
    depths = depths * np.where(np.arange(ROOM_SIZE[1]) < 20, np.float32(0.6), np.float32(1))
    masks = np.random.default_rng(0).random(depths.shape) < 0.9
    expected = classify_depth_maps(views, images, depths, masks)
    assert np.bincount(expected.labels[masks]).min() > 50
    assert expected.labels.max() == 3
    triton_views = replace(views, gpu=TRITON_DEVICE)
    actual = classify_depth_maps(triton_views, images, depths, masks)
    assert (actual.labels != expected.labels).mean() < 0.002
    for statistics, reference in zip(actual.statistics, expected.statistics, strict=True):
        assert (reference > 0.01).any((2, 3)).all()
        assert np.isclose(statistics, reference, rtol=1e-3, atol=1e-3).all(1).mean() > 0.998
    empty = classify_depth_maps(triton_views, images, depths, masks & False)
    assert not any(array.any() for array in (empty.labels, *empty.statistics))


def test_triton_labels_match_numba_with_one_pixel_per_program(room):
    views, images, depths = room
    planes = np.stack([estimate_planes(depth, 0.04) for depth in depths])
    inputs, masks = build_stereo_inputs(views, images), np.zeros(depths.shape, bool)
    masks[1, 30, 10::12] = masks[2, 10, 20::30] = True
    results = map(classify_pixels, inputs, [depths] * 4, planes, masks)
    expected_labels, expected_statistics = map(np.stack, zip(*results, strict=True))
    assert expected_labels.any()
    labels, statistics = triton_kernels.classify_pixels(
        inputs, depths, planes, masks, TRITON_DEVICE
    )
    assert (labels == expected_labels).all()
    np.testing.assert_allclose(statistics, expected_statistics, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding points are at a camera center
@pytest.mark.parametrize("device", [None, TRITON_DEVICE], ids=["numba", "triton"])
def test_count_votes_matches_numpy_reference(room, device):
    views, _, depths = room
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=depths.shape, dtype=np.uint8)
    points = rng.permutation(views.unproject_pixels(0, depths[0], depths[0] > 0))[:70]
    points += rng.normal(0, 0.1, points.shape)
    points[:10, 2] *= 1.3  # too far behind the surface to receive color votes
    color_votes = rng.uniform(-1, 1, depths.shape).astype(np.float32)
    references = [np.zeros((row_count, 70)) for row_count in (4, 4, 3, 1)]
    on_surface, in_front, ray_sums, color_sums = references
    for view, pose in enumerate(views.c2w):
        pixels, z = project_points(points, views.intrinsics[view], pose)
        for i in np.flatnonzero(((pixels >= 0) & (pixels < ROOM_SIZE[::-1])).all(1)):
            pixel, ray = (view, int(pixels[i, 1]), int(pixels[i, 0])), points[i] - pose[:3, 3]
            residual = depths[pixel] / z[i] - 1
            on_surface[labels[pixel], i] += abs(residual) < 0.04
            in_front[labels[pixel], i] += residual > 0.04
            ray_sums[:, i] += (abs(residual) < 0.04) * ray / np.linalg.norm(ray)
            color_sums[0, i] += (residual > -0.15) * color_votes[pixel]
    assert on_surface.sum() > 50
    assert in_front.sum() > 10
    maps = LabeledDepthMaps(replace(views, gpu=device), depths, labels, color_votes)
    votes = maps.count_votes(points.T)
    for actual, expected in zip(votes, references, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert maps.count_votes(points.T[:, :0]).on_surface.shape == (4, 0)


def test_cached_static_layer_matches_full_render(room):
    model = build_tiny_model(7)
    renderer = ModelRenderer(model, room[0])
    for index in (0, 4):
        groups = [add_batch_axis(group) for group in model.get_time_slice(index).groups]
        expected = renderer._render_groups(groups, index)
        assert not any(map(np.array_equal, expected, renderer.static))
        actual = renderer.render_frame(index)
        np.testing.assert_allclose(actual.depths, expected.depths, rtol=1e-5)
        np.testing.assert_allclose(actual.images, expected.images, atol=1)
    for group in model.dynamic:
        group["opacity_logits"][:] = -12
    assert all(map(np.array_equal, renderer.render_frame(4), renderer.static))
