"""The street and the kitchen: their ground truth, their layout and their captures."""

import av
import numpy as np
import pytest

from real4d_hf.generation.capture.formats import rig_json
from real4d_hf.generation.synthetic.ground_truth import compute_edge_band
from real4d_hf.generation.synthetic.realistic_scenes import Kitchen, Street
from real4d_hf.generation.synthetic.scenes import render_realistic_capture
from real4d_hf.geometry.cameras import (
    get_pixel_centers,
    is_in_view,
    project_points,
    unproject_pixels,
)
from real4d_hf.geometry.motion import is_moving
from real4d_hf.metrics import psnr

SIZE = (144, 192)
with_each_scene = pytest.mark.parametrize("scene_type", [Street, Kitchen])


def render_camera(scene, camera_index, time=0.0, size=SIZE):
    """Return the image, the depth, and the (intrinsics, c2w) of one camera of the default rig."""
    intrinsics, poses = scene.build_rig(*scene.grid, size)
    camera = intrinsics, poses[camera_index]
    return *scene.render_view(*camera, size, time), camera


def unproject_depth(depth, camera):
    is_finite = np.isfinite(depth)
    return unproject_pixels(get_pixel_centers(SIZE)[is_finite], depth[is_finite], *camera)


def compute_depth_residuals(points, depth, camera):
    """Return the relative depth of the `points` in view. It is positive behind `depth`."""
    pixels, z = project_points(points, *camera)
    in_view = is_in_view(pixels, z, SIZE)
    x, y = pixels[in_view].astype(int).T
    return z[in_view] / depth[y, x] - 1


@with_each_scene
def test_depth_is_consistent_across_cameras(scene_type):
    scene = scene_type(1)
    points = unproject_depth(*render_camera(scene, 1)[1:])
    residuals = compute_depth_residuals(points, *render_camera(scene, -2)[1:])
    assert np.median(np.abs(residuals)) < 0.005
    assert (residuals < -0.05).mean() < 0.02  # Points may be occluded, but not in free space.


@with_each_scene
def test_advected_points_stay_on_the_figure(scene_type):
    scene, time = scene_type(2), 0.3
    points = unproject_depth(*render_camera(scene, 2)[1:])
    advected = scene.advect_points(points, 0, time)
    is_dynamic = is_moving(advected - points)
    assert 0.005 < is_dynamic.mean() < 0.15
    depth, camera = render_camera(scene, 2, time)[1:]
    assert (compute_depth_residuals(advected[is_dynamic], depth, camera) < -0.05).mean() < 0.08
    assert (compute_depth_residuals(points[is_dynamic], depth, camera) < -0.05).mean() > 0.08
    assert compute_depth_residuals(points[~is_dynamic], depth, camera).min() > -1e-5


@with_each_scene
def test_seed_determines_layout_and_texture(scene_type):
    first, repeated, other = (render_camera(scene_type(seed), 2)[:2] for seed in (1, 1, 2))
    assert all(map(np.array_equal, first, repeated))
    assert psnr(first[0], other[0]) < 22
    assert (~np.isclose(first[1], other[1], rtol=0.02)).mean() > 0.25


@pytest.mark.parametrize("seed", range(1, 8))
def test_street_has_sky_and_far_facades(seed):
    depth = render_camera(Street(seed), 2)[1]
    assert 0.02 < np.isinf(depth).mean() < 0.3
    assert ((depth > 18) & (depth < 38)).mean() > 0.2


@pytest.mark.parametrize("seed", range(1, 8))
def test_kitchen_window_shows_far_houses_beside_a_textureless_wall(seed):
    image, depth, _ = render_camera(Kitchen(seed), 3)
    assert np.isfinite(depth).all()
    assert (depth > 3.5 * np.median(depth)).mean() > 0.02
    is_wall = np.isclose(depth, np.median(depth), rtol=0.1) & ~compute_edge_band(depth)
    gradient = np.abs(np.gradient(image.mean(-1), axis=1))
    assert np.median(gradient[is_wall]) < 1 < gradient[depth > 10].mean()


@with_each_scene
def test_capture_is_readable_and_heavily_compressed(scene_type, tmp_path, monkeypatch):
    monkeypatch.setattr(scene_type, "grid", (1, 3))
    scene, size = scene_type(1), (288, 384)
    render_realistic_capture(tmp_path, scene, size, 2, 30)
    (capture,) = rig_json.read_captures(tmp_path)
    assert capture.is_metric
    gains = []
    for index, camera in enumerate(capture.cameras):
        clean = scene.render_view(camera.intrinsics, camera.c2w, size, 1 / 30)[0]
        with av.open(tmp_path / f"{camera.name}.mp4") as video:
            decoded = list(video.decode(video=0))[1].to_ndarray(format="rgb24")
        gains.append(decoded.mean((0, 1)) / clean.mean((0, 1)))
        assert 32 < psnr(decoded, (clean * gains[index]).round().clip(0, 255).astype("u1")) < 37
    assert 0.01 < np.ptp(gains, axis=0).max() < 0.13
