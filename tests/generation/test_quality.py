"""The accuracy of reconstructions of scenes with known geometry, also from defective captures."""

import re

import numpy as np
import pytest
import torch
from helpers.captures import write_image
from msgspec.structs import replace
from scipy.spatial.transform import Rotation

from real4d_hf import load_frame
from real4d_hf.generation.capture.formats import llff
from real4d_hf.generation.pipeline.generate import generate_scenes
from real4d_hf.generation.pipeline.options import GenerateOptions
from real4d_hf.generation.quality import choose_scale
from real4d_hf.generation.synthetic.ground_truth import score_motion, score_reconstruction
from real4d_hf.generation.synthetic.scenes import (
    Room,
    Studio,
    build_room_rig,
    render_synthetic_capture,
)
from real4d_hf.generation.train.camera_diagnostics import is_rotation_supported
from real4d_hf.generation.train.config import PRESETS
from real4d_hf.splats.model import RenderMaps
from real4d_hf.splats.pixels import InvalidPixelCounts, quantize_frames
from real4d_hf.storage import open_storage
from real4d_hf.validate import validate_dataset

SCENE, FPS = "custom/rig", 15
CONFIG = replace(PRESETS["draft"], steps=900, steps_per_frame=0, max_static=15_000, max_moving=2000)


def write_capture(directory, rig_shape, size, frame_count, render_image):
    """Write `directory / "rig"`, and return its intrinsics and poses.

    `render_image(camera, index, intrinsics, c2w)` returns a frame, or None to drop it.
    """
    intrinsics, poses = build_room_rig(rig_shape[0], rig_shape[1], size)
    for camera, index in np.ndindex(len(poses), frame_count):
        if (image := render_image(camera, index, intrinsics, poses[camera].copy())) is not None:
            write_image(directory / f"rig/cam{camera:02d}/{index}.png", image)
    llff.write_poses_bounds(directory / "rig", poses, size, intrinsics[0, 0], (1, 6))
    return intrinsics, poses


def reconstruct_capture(directory, config, trajectories, **options):
    """Generate a dataset from `directory / "rig"`, and return its storage."""
    options = GenerateOptions(
        preset=config, fps=FPS, metres_per_unit=1, trajectories=trajectories, **options
    )
    generate_scenes([directory / "rig"], directory / "output", options)
    return open_storage(directory / "output")


def test_depth_overflow_is_invalid_instead_of_wrapped_or_clamped():
    depth = torch.tensor([[[1.2344, 65.535, 65.536, 344, 2, 0]]])
    opacity = torch.tensor([[[0.5, 1, 1, 1, 0.49, 1]]])
    frames = quantize_frames(RenderMaps(torch.zeros(1, 3, 1, 6), depth, opacity, depth))
    assert frames.depth_mm.tolist() == [[[1234, 65535, 0, 0, 0, 0]]]
    assert InvalidPixelCounts.count_causes(frames.causes.numpy()) == (1, 2, 1)


@pytest.mark.parametrize("median", [20.0, 5.0])
def test_automatic_scale_avoids_depth_overflow(median):
    assert choose_scale(np.r_[[median] * 95, [344] * 5]) == pytest.approx(0.1)


def test_miscalibrated_cameras_are_reported_and_compensated(tmp_path):
    """cam02 lags by three frames, cam07 is rotated by 1 degree, and cam04 has a color cast."""
    room, size = Room(5), (90, 120)

    def render_image(camera, index, intrinsics, c2w):
        if camera == 7:
            c2w[:3, :3] = c2w[:3, :3] @ Rotation.from_euler("y", 1, degrees=True).as_matrix()
        image = room.render_view(intrinsics, c2w, size, (index - 3 * (camera == 2)) / FPS)[0]
        return (image * ([1, 0.9, 0.75] if camera == 4 else 1)).astype(np.uint8)

    write_capture(tmp_path, (3, 3), size, 12, render_image)
    storage = reconstruct_capture(tmp_path, replace(CONFIG, steps=600), ["cam02_04", "cam07_00"])
    warnings = storage.manifest.scenes[SCENE].camera_warnings
    assert list(warnings) == ["cam02", "cam07"]
    assert "3 frame(s) late" in warnings["cam02"]
    assert float(re.search(r"([\d.]+) degrees", warnings["cam07"])[1]) == pytest.approx(1, abs=0.25)
    score = score_reconstruction(storage, storage.list_trajectories(), room)
    assert score.psnr > 26
    assert score.error_pct < 2
    assert score.valid_pct > 70


@pytest.mark.parametrize(("true_degrees", "expected"), [(1.5, True), (0, False), (-1.5, False)])
def test_rotation_is_accepted_only_if_it_improves_alignment(true_degrees, expected):
    size, axis = (60, 80), np.radians([0.6, 0.8, 0])
    intrinsics, (c2w,) = build_room_rig(1, 1, size)
    render = Room(1).render_view(intrinsics, c2w, size, 0)[0]
    c2w[:3, :3] = c2w[:3, :3] @ Rotation.from_rotvec(-true_degrees * axis).as_matrix()
    captured = (Room(1).render_view(intrinsics, c2w, size, 0)[0] * [1, 0.9, 0.7]).astype(np.uint8)
    assert is_rotation_supported(intrinsics, 1.5 * axis, render, captured) == expected


@pytest.mark.slow
def test_ring_rig_depth_and_motion_are_accurate_or_invalid(tmp_path):
    """The model is opaque everywhere, but wrong on the specular table and beside the poles."""
    render_synthetic_capture(tmp_path / "rig", studio := Studio(4), (2, 8), (120, 160), 4, FPS)
    config, modalities = replace(CONFIG, steps_per_frame=80), ["images", "depths", "motion"]
    storage = reconstruct_capture(tmp_path, config, ["cam00_03", "cam08_11"], modalities=modalities)
    assert not storage.manifest.scenes[SCENE].camera_warnings
    score = score_reconstruction(storage, storage.list_trajectories(), studio)
    assert score.outlier_pct < 1.5
    assert score.valid_pct > 45  # 49 to 61 over seeds
    motion = score_motion(storage, storage.list_trajectories(), studio)
    assert motion.moving_error < 0.7 * motion.dis_error
    assert motion.moving_valid_pct > 25
    assert 100 * motion.mask_iou > 0.85 * motion.moving_valid_pct
    assert motion.track_error_pct < 6
    assert motion.visibility_pct > 85


def test_dropped_frames_do_not_degrade_reconstruction(tmp_path):
    room, size = Room(4), (72, 96)

    def render_image(camera, index, intrinsics, c2w):
        is_dropped = camera in (1, 4) and 2 <= index <= 5
        return None if is_dropped else room.render_view(intrinsics, c2w, size, index / FPS)[0]

    write_capture(tmp_path, (2, 3), size, 9, render_image)
    storage = reconstruct_capture(tmp_path, CONFIG, ["cam01_01"])
    assert storage.manifest.scenes[SCENE].camera_warnings == {}
    assert score_reconstruction(storage, storage.list_trajectories(), room).psnr > 26


def test_transparent_pixels_are_neither_trained_on_nor_released(tmp_path):
    """Pixels beyond 3.6 m are transparent, and their RGB values must not affect the output."""
    room, size, frames = Room(4), (72, 96), []
    for color in ((255, 0, 255), (0, 255, 0)):

        def render_image(camera, index, intrinsics, c2w, color=color):
            image, depth = room.render_view(intrinsics, c2w, size, 0)
            rgba = np.dstack([image, np.full(size, 255, np.uint8)])
            return np.where(depth[..., None] < 3.6, rgba, np.uint8([*color, 0]))

        directory = tmp_path / str(color)
        intrinsics, poses = write_capture(directory, (2, 3), size, 1, render_image)
        storage = reconstruct_capture(directory, replace(CONFIG, steps=400), ["cam01_01"])
        frames.append(load_frame(storage.root, SCENE, "cam01_01", 1))
    assert (frames[0].image == frames[1].image).all()
    actual, expected = frames[0].depth, room.render_view(intrinsics, poses[1], size, 0)[1]
    assert (actual[expected > 4] > 0).mean() < 0.02
    assert (actual[expected < 3.4] > 0).mean() > 0.65
    assert np.median(np.abs(actual / expected - 1)[actual > 0]) < 0.02


@pytest.mark.slow
def test_real_capture_meets_holdout_thresholds(real_data, tmp_path):
    options = GenerateOptions(
        preset=CONFIG,
        downscale=4,
        frames=(90, 96),
        holdout=["cam10"],
        trajectories=["cam10_10", "cam00_10", "cam15_30"],
    )
    generate_scenes([real_data / "basketball"], tmp_path, options)
    quality = open_storage(tmp_path).manifest.scenes["custom/basketball"].quality
    assert quality["heldout_psnr"] > 26
    assert quality["heldout_warp_error"] < 0.7 * quality["heldout_warp_error_still"]
    assert validate_dataset(tmp_path, full=True).ok


@pytest.mark.slow
def test_demo_meets_thresholds_and_suggests_working_command(cli, tmp_path):
    output = cli("demo", "--out", tmp_path)
    psnr, depth_error = re.search(r"PSNR ([\d.]+) dB, depth error ([\d.]+) %", output).groups()
    assert float(psnr) > 28
    assert float(depth_error) < 1.5
    cli(*re.search(r"Next:.*real4d (render .*?)\n", output, re.DOTALL)[1].split())
