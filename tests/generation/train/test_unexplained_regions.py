"""The measurement of the regions of a training view that the model does not explain."""

import numpy as np
import pytest
from helpers.splats import build_tiny_model
from scipy.spatial.transform import Rotation

from real4d_hf.generation.capture.frame_cache import CachedView, write_frame_file
from real4d_hf.generation.synthetic.scenes import build_room_rig
from real4d_hf.generation.train.camera_diagnostics import (
    find_unexplained_tiles,
    measure_unexplained_fraction,
)
from real4d_hf.splats.model import to_uint8

SIZE = (48, 96)
PHOTO = np.random.default_rng(0).integers(60, 190, (*SIZE, 3), np.uint8)
OPAQUE = np.ones(SIZE, bool)


def test_textureless_render_of_textured_region_is_unexplained():
    render = PHOTO.copy()
    render[:, :32] = 125
    tiles = find_unexplained_tiles(render, PHOTO, OPAQUE).reshape(3, 6)
    assert (tiles == [True, True, False, False, False, False]).all()
    is_opaque = OPAQUE & (np.arange(96) >= 30)
    assert find_unexplained_tiles(render, PHOTO, is_opaque).tolist() == [False] * 12
    assert not len(find_unexplained_tiles(render, PHOTO, ~OPAQUE))


def test_affine_color_difference_is_explained():
    render = (PHOTO[..., ::-1] * [0.5, 0.7, 1] + 40).astype(np.uint8)
    assert not find_unexplained_tiles(render, PHOTO, OPAQUE).any()


@pytest.mark.parametrize(("psnr", "expected"), [(21, True), (23, False)])
def test_tile_threshold_is_absolute(psnr, expected):
    noise = np.random.default_rng(1).choice([-1, 1], PHOTO.shape) * 255 * 10 ** (-psnr / 20)
    photo = (PHOTO + noise).round().astype(np.uint8)
    assert (find_unexplained_tiles(PHOTO, photo, OPAQUE) == expected).all()


def test_camera_corrections_are_applied(tmp_path):
    size, frame_count, lag, rotation = (48, 64), 12, 4, (0.0, 0.06, 0.0)
    model, (intrinsics, poses) = build_tiny_model(frame_count), build_room_rig(1, 3, size)
    true_pose = poses[1].copy()
    true_pose[:3, :3] = true_pose[:3, :3] @ Rotation.from_rotvec(rotation).as_matrix().T
    images = [
        to_uint8(model.render_maps(intrinsics, true_pose, size, max(index - lag, 0)).image)
        for index in range(frame_count)
    ]
    write_frame_file(path := tmp_path / "cam01.frames", images, frame_count)
    view = CachedView("cam01", intrinsics, poses[1], size, np.zeros(frame_count), path, None)
    assert measure_unexplained_fraction(model, view, rotation, lag, 0) == 0
    assert measure_unexplained_fraction(model, view, (0, 0, 0), lag, 0) > 0.3
    assert measure_unexplained_fraction(model, view, rotation, 0, 0) > 0
    assert measure_unexplained_fraction(model, view, rotation, lag, 2) > 0
