"""Tests the discovery and decoding of frame sources, and the rejection of invalid captures."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from helpers.captures import (
    build_generate_request,
    decode_time_steps,
    encode_time_step,
    get_x_positions,
    write_image,
    write_llff_capture,
    write_llff_poses,
    write_video,
)
from PIL import Image

from real4d_hf import Real4DError
from real4d_hf.generation.calibrate import read_capture
from real4d_hf.generation.capture.video import VideoSource
from real4d_hf.geometry.cameras import project_points


def test_llff_rows_are_assigned_to_existing_files_in_order(tmp_path):
    write_llff_capture(tmp_path, ["cam00.mp4", "cam01.mp4", "cam02.mp4", "cam04.mp4"])
    expected = {"cam00": 0, "cam01": 1, "cam02": 2, "cam04": 3}
    assert get_x_positions(read_capture(tmp_path)) == expected


def test_camera_names_sort_numerically(tmp_path):
    write_llff_capture(tmp_path, [f"cam_{i}.mp4" for i in range(13)], frames=1)
    assert get_x_positions(read_capture(tmp_path)) == {f"cam{i:02d}": i for i in range(13)}


def test_cameras_without_numbers_are_numbered_in_sorted_order(tmp_path):
    request = build_generate_request(write_llff_capture(tmp_path / "c", ["left.mp4", "right.mp4"]))
    assert request.build_scene_info().cameras == {"cam00": "left.mp4", "cam01": "right.mp4"}


def test_discovery_ignores_system_files_and_accepts_non_ascii_paths(tmp_path):
    directory = write_llff_capture(tmp_path / "mon café 1", ["cam00.MP4", "cam01.mp4"])
    for name in (".DS_Store", "._cam00.mp4", "Thumbs.db"):
        (directory / name).write_bytes(b"\0\5\26\7")
    assert get_x_positions(read_capture(directory)) == {"cam00": 0, "cam01": 1}


def test_intrinsics_are_scaled_to_each_video_size(tmp_path):
    write_llff_capture(tmp_path, ["cam00.mp4", "cam01.mp4"], calibrated_size=(2028, 2704))
    write_video(tmp_path / "cam01.mp4", size=(96, 128))
    small, large = (camera.intrinsics for camera in read_capture(tmp_path).cameras)
    assert np.allclose(small, [[51.2, 0, 32], [0, 51.2, 24], [0, 0, 1]])
    assert np.allclose(large[:2], 2 * small[:2])
    write_video(tmp_path / "cam01.mp4", size=(36, 64))
    with pytest.raises(Real4DError, match=r"cam01\.mp4.*aspect ratio"):
        read_capture(tmp_path)


def test_llff_rotation_columns_are_down_right_back(tmp_path):
    write_llff_capture(tmp_path, ["cam00.mp4", "cam01.mp4"])
    row = np.array([[0, 1, 0, 0, 48], [-1, 0, 0, 0, 64], [0, 0, 1, 0, 50.0]])  # y up, facing -z.
    np.save(tmp_path / "poses_bounds.npy", [[*row.ravel(), 1, 9]] * 2)
    camera = read_capture(tmp_path).cameras[0]
    pixels, depths = project_points(np.array([[1.0, 0.5, -5]]), camera.intrinsics, camera.c2w)
    assert np.allclose([*pixels[0], *depths], [42, 19, 5])


LFS_POINTER = "version https://git-lfs.github.com/spec/v1"


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("cam01.mp4", lambda f: write_video(f, frames=3), r"3 frames: cam01\.mp4.*--frames 0:3"),
        ("cam01.mp4", lambda f: write_video(f, fps=25), r"25 fps: cam01\.mp4"),
        ("cam07.mp4", write_video, r"3 poses for 4 cameras.*cam07"),
        ("cam01.mp4", lambda f: f.write_bytes(f.read_bytes()[:500]), r"cam01\.mp4.*decoded"),
        ("cam01.mp4", lambda f: f.write_text(LFS_POINTER), "git lfs pull"),
        ("poses_bounds.npy", lambda f: np.save(f, np.array([{}])), r"poses_bounds\.npy"),
        ("poses_bounds.npy", lambda f: np.save(f, np.ones((3, 17))), "not a rotation"),
        ("poses_bounds.npy", lambda f: f.unlink(), "do not seem to show the same scene"),
    ],
)
def test_invalid_capture_is_rejected_before_any_output(tmp_path, cli, name, corrupt, message):
    directory = write_llff_capture(tmp_path / "capture", ["cam00.mp4", "cam01.mp4", "cam02.mp4"])
    corrupt(directory / name)
    output = cli("generate", directory, "--out", tmp_path / "out", status=1)
    assert re.search(message, output, re.DOTALL)
    assert "Traceback" not in output
    assert not (tmp_path / "out").exists()


def test_long_n3dv_scene_is_truncated_to_300_frames(tmp_path):
    directory = tmp_path / "flame_salmon_1"
    write_llff_capture(directory, ["cam00.mp4", "cam01.mp4"], focal=0.54, frames=310)
    request = build_generate_request(directory, subset="mine")
    assert request.inputs.frames == range(300)
    assert request.license == "cc-by-nc-4.0"
    assert request.scene_path == "mine/flame_salmon_1"


@pytest.mark.parametrize("indices", [[0], [39], [5, 6, 7], [3, 9, 10, 11, 12, 31], range(40)])
@pytest.mark.parametrize("open_gop", ["0", "1"])
def test_video_random_access_returns_requested_frames(tmp_path, indices, open_gop):
    parameters = f"keyint=10:bframes=3:b-adapt=0:scenecut=0:open-gop={open_gop}"
    write_video(tmp_path / "a.mp4", 40, **{"x264-params": parameters})
    actual = [image.mean() for image in VideoSource(tmp_path / "a.mp4").read_frames(indices)]
    assert actual == pytest.approx([10 + 3 * index for index in indices], abs=1.4)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_video_random_access_seeks_to_keyframes(tmp_path, monkeypatch, suffix):
    write_video(tmp_path / f"a.{suffix}", frames=80, g="8")
    video = VideoSource(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(VideoSource, "_decode_from_start", lambda *_: iter(()))
    assert decode_time_steps(video.read_frames([3, 41, 42, 79])) == [3, 41, 42, 79]


def test_rotated_distorted_phone_video_matches_its_colmap_model(tmp_path):
    """Check portrait videos with a rotation tag, radial distortion and unequal lengths."""
    directory, point, k1 = tmp_path / "fête à 3", np.array([0.9, -1.5, 3]), -0.15
    (model := directory / "sparse/0").mkdir(parents=True)
    (model / "cameras.txt").write_text(f"1 SIMPLE_RADIAL 180 320 200 90 160 {k1}\r\n")
    images = "1 1 0 0 0 0 0 0 1 IMG_1.jpg\n\n2 1 0 0 0 -0.2 0 0 1 IMG_2.jpg\n\n"
    (model / "images.txt").write_text(images)
    (model / "points3D.txt").write_text("")
    for number, x in ((1, 0), (2, 0.2)):
        ray = (point[:2] - [x, 0]) / point[2]
        pixel = 200 * ray * (1 + k1 * ray @ ray) + [90, 160]
        distance = np.linalg.norm(np.indices((320, 180))[::-1].T + 0.5 - pixel, axis=-1).T
        image = np.rot90(np.dstack([255 * np.exp(-((distance / 3) ** 2))] * 3).astype(np.uint8))
        path = directory / f"IMG_{number}.MOV"
        write_video(path, 3 + number, (180, 320), rotation=-90, image=image)
    inputs = build_generate_request(directory, frames=(0, 4)).inputs
    assert inputs.size == (320, 180)
    for camera in inputs.capture.cameras:
        moments = cv2.moments(np.maximum(next(camera.read_frames([2]))[..., 1], 20) - 20)
        actual = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
        expected = project_points(point[None], camera.intrinsics, camera.c2w)[0][0]
        assert actual == pytest.approx(expected, abs=0.15)

    # pycolmap can corrupt Pillow's heap, so the calling process must not import it.
    script = (
        "import sys, real4d_hf.generation.calibrate as c; c.read_capture(sys.argv[1]);"
        "assert 'pycolmap' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, directory], check=True)
    shutil.copy(directory / "IMG_1.MOV", directory / "IMG_3.MOV")
    with pytest.raises(Real4DError, match=r"no pose for IMG_3\.MOV"):
        read_capture(directory)


def test_real_captures_have_expected_cameras_and_frames(real_data):
    dome, kitchen = read_capture(real_data / "basketball"), read_capture(real_data / "flame_steak")
    assert (len(dome.cameras), dome.size) == (31, (360, 640))
    assert dome.build_timeline().select_frames() == range(150)
    assert (len(kitchen.cameras), kitchen.size) == (21, (1008, 1345))
    assert kitchen.build_timeline().select_frames() == range(1)
    assert kitchen.cameras[0].intrinsics[:2, 2] == pytest.approx([672.5, 504])


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        (".avi", "mjpeg"),
        (".avi", "libx264"),
        (".MTS", "libx264"),
        (".h264", "libx264"),
        (".flv", "libx264"),
        (".mkv", "libx265"),
        (".mp4", "libsvtav1"),
        (".webm", "libvpx-vp9"),
        (".mpg", "mpeg2video"),
        (".wmv", "wmv2"),
        (".y4m", "rawvideo"),
    ],
)
def test_ffmpeg_containers_and_codecs_are_decoded_in_sync(tmp_path, suffix, codec):
    # As root, SVT-AV1 gives the calling thread real-time priority, which starves later tests.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(
            write_video, tmp_path / f"cam00{suffix}", 12, codec=codec, fps=25, g="5"
        ).result()
    write_video(tmp_path / "cam01.mp4", 12, fps=25)
    capture = read_capture(write_llff_poses(tmp_path, 2))
    pairing = capture.build_timeline().pair_frames(0, range(3, 12, 2))
    assert capture.build_timeline().select_frames() == range(12)
    assert not pairing.delays.any()
    assert decode_time_steps(capture.cameras[0].read_frames(pairing.indices)) == [3, 5, 7, 9, 11]


def test_animated_gif_is_read_as_video(tmp_path):
    for name in ("a.gif", "b.gif"):
        first, *others = (Image.fromarray(encode_time_step(step)) for step in range(3))
        write_image(tmp_path / name, first, save_all=True, append_images=others, duration=100)
    capture = read_capture(write_llff_poses(tmp_path, 2))
    assert capture.build_timeline().fps == 10
    assert decode_time_steps(capture.cameras[1].read_frames([0, 1, 2])) == [0, 1, 2]


def test_discovery_ignores_proxies_thumbnails_and_sidecar_files(tmp_path):
    write_llff_capture(tmp_path, ["GX010001.MP4", "GX010002.MP4"])
    for number in (1, 2):
        write_video(tmp_path / "proxy.mp4", size=(24, 32))
        (tmp_path / "proxy.mp4").rename(tmp_path / f"GL01000{number}.LRV")
        write_image(tmp_path / f"GX01000{number}.THM", encode_time_step(0), format="jpeg")
    (tmp_path / "notes.txt").write_text("Take two, with the window shut.\n" * 200)
    (tmp_path / "cameras.bin").write_bytes(bytes(8000))
    write_image(tmp_path / "rig.jpg", encode_time_step(5))
    actual = [camera.frame_source.path.name for camera in read_capture(tmp_path).cameras]
    assert actual == ["GX010001.MP4", "GX010002.MP4"]


def test_two_different_video_series_are_rejected_as_ambiguous(tmp_path):
    write_llff_capture(tmp_path, ["cam00.mp4", "cam01.mp4"])
    write_llff_capture(tmp_path, ["cam00_mask.mp4", "cam01_mask.mp4"], image=encode_time_step(80))
    with pytest.raises(Real4DError, match="could both be the first camera"):
        read_capture(tmp_path)


def test_discovery_uses_largest_downscaled_llff_images(tmp_path):
    for name in ("a.png", "b.png"):
        write_image(tmp_path / "images_4" / name, encode_time_step(0))
        write_image(tmp_path / "images_8" / name, encode_time_step(0, (24, 32)))
    assert build_generate_request(write_llff_poses(tmp_path, 2, (192, 256))).inputs.size == (48, 64)
