"""Tests of the compression, rendering and validation of splat files."""

import io
import json
import tracemalloc
import zipfile
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.splats import (
    build_full_verification,
    build_tiny_model,
    build_tiny_splats,
    encode_model,
)
from hypothesis import given
from hypothesis.extra.numpy import arrays

from real4d_hf import Real4DError, load_scene
from real4d_hf.format.codecs.byte_planes import decode_byte_planes, encode_byte_planes
from real4d_hf.format.splat_file import SplatFile, decode_splats
from real4d_hf.generation import rasterize
from real4d_hf.geometry.cameras import build_look_at_pose
from real4d_hf.geometry.windows import CropWindow, resample_area
from real4d_hf.metrics import psnr
from real4d_hf.release.writer import write_splats
from real4d_hf.splats.harmonics import SH_C0, evaluate_sh, to_3dgs_basis
from real4d_hf.splats.model import to_uint8

SIZE = (96, 128)


def write_and_load_scene(root, data):
    write_splats(root, "a/b", data)
    return load_scene(root, "a/b")


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_and_load_scene(tmp_path_factory.mktemp("scene"), build_tiny_splats(7, SIZE))


@given(arrays(np.int32, (2, 5)))
def test_byte_planes_round_trip_any_int32(values):
    assert (decode_byte_planes(encode_byte_planes(values)) == values).all()


@pytest.mark.parametrize("frame", [1, 3, 7])
def test_compressed_scene_matches_the_uncompressed_model(scene, frame):
    view = scene.render(*scene.cameras["cam00"], frame=frame)
    expected = build_tiny_model(7, SIZE).render_maps(*scene.cameras["cam00"], SIZE, frame - 1)
    valid = view.depth > 0
    assert psnr(view.image, to_uint8(expected.image)) > 38
    assert valid.mean() > 0.7
    assert np.median(np.abs(view.depth / expected.depth.clamp(min=0.1).numpy() - 1)[valid]) < 0.002


def test_quantization_preserves_rotations_of_anisotropic_gaussians(tmp_path):
    model = build_tiny_model(1)
    model.static["log_scales"][0] += 1.2
    scene = write_and_load_scene(tmp_path, encode_model(model, frames=1))
    expected = model.render_maps(*scene.cameras["cam01"], (48, 64), 0)
    assert psnr(scene.render(*scene.cameras["cam01"]).image, to_uint8(expected.image)) > 33


@pytest.mark.parametrize("size", [(12, 16), (24, 32), (48, 64), (384, 512)])
def test_resized_render_matches_the_area_averaged_render(scene, size):
    intrinsics, c2w = scene.cameras["cam01"]
    native, window = scene.render(intrinsics, c2w), CropWindow.from_full_image(SIZE, size)
    resized = scene.render(window.transform_intrinsics(intrinsics), c2w, size)
    small, large = sorted((native, resized), key=lambda view: view.depth.size)
    downscale = CropWindow.from_full_image(large.depth.shape, small.depth.shape)
    assert psnr(small.image, resample_area(large.image, downscale)) > 32
    assert abs(small.image.mean() - large.image.mean()) < 1.5
    assert abs(resized.valid_depth - native.valid_depth) < 0.06


def test_cropped_render_matches_the_full_render(scene):
    intrinsics, c2w = scene.cameras["cam01"]
    full_image = scene.render(intrinsics, c2w).image
    crop = scene.render(intrinsics - [[0, 0, 50], [0, 0, 40], [0, 0, 0]], c2w, (4, 4)).image
    assert np.abs(crop.astype(int) - full_image[40:44, 50:54]).max() <= 2


def test_unobserved_viewing_directions_have_no_depth(scene):
    intrinsics, c2w = scene.cameras["cam01"]
    assert scene.render(intrinsics, c2w @ np.diag([-1, 1, -1, 1])).valid_depth == 0
    from_behind = scene.render(intrinsics, build_look_at_pose([0, -1.2, 7], [0, -1.2, 0]))
    assert from_behind.image.mean() > 50
    assert from_behind.valid_depth == 0


def test_verification_and_occluders_mask_depth_but_not_color(tmp_path):
    model = build_tiny_model()
    verified = build_full_verification(model).confidence
    verified[0][0] = model.static["means"][0] < 0.3
    for rows in verified[1:]:
        rows[:] = False
    verified[1][4 + 1] = verified[2][4 - 2] = True  # frame 2 alone
    sphere = np.float32([[-0.3], [-0.5], [0.6], [0.05]])
    verification = replace(build_full_verification(model), confidence=verified, occluders=sphere)
    scene = write_and_load_scene(tmp_path / "a", encode_model(model, verification))
    baseline = write_and_load_scene(tmp_path / "b", build_tiny_splats())
    intrinsics, c2w = scene.cameras["cam01"]

    def has_depth(point, frame):
        x, y, z = intrinsics @ (np.linalg.inv(c2w) @ [*point, 1])[:3]
        views = [each.render(intrinsics, c2w, frame=frame) for each in (scene, baseline)]
        assert (views[0].image == views[1].image).all()
        return [bool(view.depth[int(y / z), int(x / z)]) for view in views]

    assert has_depth((0, -2, 4), 1) == [True, True]
    assert has_depth((1.7, -1.7, 4), 1) == has_depth(3 * sphere[:3, 0], 1) == [False, True]
    assert has_depth((-0.55, -1, 1.6), 2) == [True, True]
    assert has_depth((-0.5, -1, 1.6), 3) == [False, True]


def test_invalid_render_arguments_raise_descriptive_errors(scene):
    intrinsics, c2w = scene.cameras["cam00"]
    for frame in (0, 8):
        with pytest.raises(Real4DError, match="numbered 1 to 7"):
            scene.render(intrinsics, c2w, frame=frame)
    for camera in ((intrinsics.T, c2w), (intrinsics, 2 * c2w), (c2w, intrinsics)):
        with pytest.raises(ValueError, match="pinhole"):
            scene.render(*camera)
    with pytest.raises(ValueError, match="16384"):
        scene.render(intrinsics, c2w, (10, 10**6))


def rebuild_archive(method=zipfile.ZIP_DEFLATED, header=None, **members):
    source = zipfile.ZipFile(io.BytesIO(build_tiny_splats()))
    content = {name: source.read(name) for name in source.namelist()}
    content["header.json"] = json.dumps(json.loads(content["header.json"]) | (header or {}))
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in (content | members).items():
            archive.writestr(name, data)
    return file.getvalue()


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


INVALID_FILES = {
    "truncated": lambda: build_tiny_splats()[:-30],
    "LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "zip bomb": lambda: rebuild_archive(**{"0.means.npy": bytes(50 << 20)}),
    "bzip2 compression": lambda: rebuild_archive(zipfile.ZIP_BZIP2),
    "pickled array": lambda: rebuild_archive(**{"0.turns.npy": as_npy(np.array([print], object))}),
    "value out of range": lambda: rebuild_archive(
        **{"1.log_scales.npy": as_npy(np.full((3, 3, 40), 254, np.uint8))}
    ),
    "count over the limit": lambda: rebuild_archive(header={"counts": [10**12, 40, 40]}),
    "count over the array size": lambda: rebuild_archive(header={"counts": [3_000_000, 40, 40]}),
    "too few keyframes": lambda: rebuild_archive(header={"frames": 300}),
    "missing steps": lambda: rebuild_archive(header={"steps": {}}),
    "zero unit": lambda: rebuild_archive(header={"unit": 0}),
    "malformed camera": lambda: rebuild_archive(
        header={"rig": {"cam00": {"intrinsics": [[1]], "c2w": []}}}
    ),
    "newer version": lambda: rebuild_archive(header={"format_version": 4}),
    "too many nodes": lambda: rebuild_archive(header={"markers": [10**9, 40, 40]}),
    "too few frames of motion": lambda: rebuild_archive(header={"markers": [40]}),
    "tracks past the end": lambda: rebuild_archive(
        header={"frames": 3, "counts": [0], "markers": [40] * 2}
    ),
    "negative node label": lambda: rebuild_archive(
        **{"markers.0.kinds.npy": as_npy(np.ones((1, 1, 40), np.uint8))}
    ),
}


@pytest.mark.parametrize("kind", INVALID_FILES)
def test_invalid_file_is_rejected_with_its_path_in_bounded_memory(kind):
    data = INVALID_FILES[kind]()
    tracemalloc.start()
    try:
        with pytest.raises(Real4DError, match=r"^some/scene\.npz: "):
            decode_splats(data, "some/scene.npz")
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def test_bit_flip_is_rejected_or_has_no_effect():
    original, rng = build_tiny_splats(), np.random.default_rng(0)
    header = SplatFile(original, "").header
    for offset in [*rng.integers(len(original), size=60), *rng.integers(-1800, 0, size=140)]:
        data = bytearray(original)
        data[offset] ^= 1 << rng.integers(8)
        with suppress(Real4DError):
            assert decode_splats(bytes(data), "").encode_with_header(header) == original


def test_splat_file_opens_with_numpy():
    stored = np.load(io.BytesIO(build_tiny_splats()), allow_pickle=False)
    count = json.loads(stored["header.json"])["counts"][0]
    assert stored["0.means"].shape[1:] == (3, count)
    assert stored["0.means"].dtype == np.uint8


def test_harmonics_convert_to_the_3dgs_basis():
    from scipy.special import factorial, lpmv

    rng = np.random.default_rng(0)
    rays = torch.nn.functional.normalize(torch.tensor(rng.normal(size=(3, 50))), dim=0)
    coefficients, (x, y, z) = torch.tensor(rng.normal(size=(15, 3, 50))), rays.numpy()
    basis = []
    for degree in (1, 2, 3):
        for order in range(-degree, degree + 1):
            m = abs(order)
            norm = (2 * degree + 1) * factorial(degree - m) / factorial(degree + m) * (1 + (m > 0))
            azimuthal = (np.sin if order < 0 else np.cos)(m * np.arctan2(y, x))
            basis.append(SH_C0 * np.sqrt(norm) * lpmv(m, degree, z) * azimuthal)
    actual = (to_3dgs_basis(coefficients).numpy() * np.array(basis)[:, None]).sum(0)
    assert np.allclose(actual, torch.stack(evaluate_sh(coefficients, rays)), atol=0.01)


def test_exported_ply_renders_like_the_scene(tmp_path, cli):
    root, ply_directory = tmp_path / "Real4D", tmp_path / "ply"
    scene = write_and_load_scene(root, build_tiny_splats(metres_per_unit=2.0))
    cli("export", root, "a/b", ply_directory, "--format", "ply", "--frames", "1:3")
    assert sorted(path.name for path in ply_directory.iterdir()) == [
        "frame_000002.ply",
        "frame_000003.ply",
    ]
    header, _, body = (ply_directory / "frame_000003.ply").read_bytes().partition(b"end_header\n")
    names = [line.split()[-1] for line in header.decode().splitlines()[3:]]
    table = dict(zip(names, np.frombuffer(body, "<f4").reshape(-1, len(names)).T, strict=True))

    def get_columns(*column_names):
        return torch.tensor(np.stack([table[name] for name in column_names], 1))

    intrinsics, c2w = scene.cameras["cam00"]
    rendering = rasterize(
        get_columns(*"xyz"),
        get_columns(*(f"rot_{k}" for k in range(4))),
        get_columns(*(f"scale_{k}" for k in range(3))).exp(),
        get_columns("opacity")[:, 0].sigmoid(),
        get_columns(*(f"f_dc_{k}" for k in range(3))) * 0.2820948 + 0.5,
        *(torch.tensor(m, dtype=torch.float32) for m in (intrinsics, np.linalg.inv(c2w))),
        64,
        48,
    )
    image = to_uint8(rendering.color.permute(2, 0, 1).clamp(0, 1))
    assert psnr(image, scene.render(intrinsics, c2w, frame=3).image) > 36
    assert "f_rest_8" in table
    assert "exists" in cli("export", root, "a/b", ply_directory, "--format", "ply", status=1)
    assert "0:4" in cli(
        "export", root, "a/b", ply_directory, "--format", "ply", "--frames", "3:9", status=1
    )


def test_depth_is_independent_of_the_thread_count(scene):
    views, initial_threads = [], torch.get_num_threads()
    for threads in (2, 1):
        torch.set_num_threads(threads)
        views.append(scene.render(*scene.cameras["cam00"], frame=2))
    torch.set_num_threads(initial_threads)
    assert (views[0].depth_mm == views[1].depth_mm).all()


@pytest.mark.parametrize("seed", range(4))
def test_frustum_culling_preserves_the_image(scene, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    intrinsics, c2w = scene.cameras["cam01"]
    c2w = build_look_at_pose(
        c2w[:3, 3] + rng.uniform(0, 0.5, 3), rng.uniform([-3, -3, 2], [3, 0, 3])
    )
    monkeypatch.setattr("real4d_hf.splats.scene._MAX_COPIED_FRACTION", 1)
    view = scene.render(intrinsics, c2w, (60, 70))
    monkeypatch.setattr("real4d_hf.splats.scene._MAX_COPIED_FRACTION", -1)
    assert np.abs(scene.render(intrinsics, c2w, (60, 70)).image.astype(int) - view.image).max() <= 1
