"""Tests of `scene.render_batch`, and of datasets that render on a GPU."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.devices import count_operations, use_meta_device, use_triton
from helpers.splats import build_full_verification, build_tiny_model, encode_model
from torch.utils.data import DataLoader

from real4d_hf import Real4DDataset, Real4DError, load_scene
from real4d_hf.format.splat_file import SplatFile
from real4d_hf.loaders import Augment, ClipPairDataset, renderer
from real4d_hf.release.writer import write_splats
from real4d_hf.splats.scene import SplatScene

SIZE, FRAME_COUNT, SCENE = (8, 12), 7, "a/b"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Return a tree whose scene has unequal groups, an occluder and unverified Gaussians."""
    model = build_tiny_model(FRAME_COUNT, (5, 8))
    groups = zip(model.dynamic, (5, 9, 3), strict=True)
    model.dynamic = [{name: rows[..., :n] for name, rows in group.items()} for group, n in groups]
    occluders = np.float32([[0.2], [-0.3], [0.4], [0.05]])
    verification = replace(build_full_verification(model), occluders=occluders)
    verification.confidence[0][:, :8] = verification.confidence[2][3] = 0
    directory = tmp_path_factory.mktemp("batch")
    write_splats(directory, SCENE, encode_model(model, verification, FRAME_COUNT, SIZE))
    return directory


def build_views(scene, count):
    cameras = list(scene.cameras.values())
    intrinsics, c2w = map(np.stack, zip(*(cameras[k % 3] for k in range(count)), strict=True))
    return intrinsics, c2w, 1 + 3 * np.arange(count) % FRAME_COUNT


def assert_samples_match(actual, expected):
    """Compare samples, allowing rounding to change a quantization step or a pixel's validity."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_samples_match(actual[key], value)
        elif torch.is_tensor(value):
            assert (actual[key].shape, actual[key].dtype) == (value.shape, value.dtype)
            is_close = torch.isclose(actual[key].cpu().double(), value.double(), 0, 0.011, True)
            assert is_close.double().mean() > 0.99, key
        else:
            assert actual[key] == value


@pytest.mark.parametrize("size", [None, (3, 4)])
def test_render_batch_matches_individual_renders(root, size):
    scene = load_scene(root, SCENE)
    intrinsics, c2w, frames = build_views(scene, 5)
    intrinsics[2:4, :2] /= 4  # These views are supersampled at the small size.
    batch = scene.render_batch(torch.from_numpy(intrinsics), c2w, frames.tolist(), size, uint8=True)
    for index, frame in enumerate(frames):
        expected = scene.render(intrinsics[index], c2w[index], size, frame)
        assert np.array_equal(batch["image"][index].permute(1, 2, 0), expected.image)
        assert np.array_equal(batch["depth"][index], expected.depth)
        assert np.array_equal(batch["mask"][index], expected.depth > 0)
        assert np.array_equal(batch["confidence"][index], expected.confidence)
        assert np.array_equal(batch["image_mask"][index], expected.image_mask)
        assert batch["valid_image"][index] == pytest.approx(expected.valid_image, abs=1e-3)
        assert batch["valid_depth"][index] == pytest.approx(expected.valid_depth, abs=1e-3)
        assert (batch["time"][index], batch["frame"][index]) == (expected.time, frame)
    assert 0 < batch["mask"].float().mean() < 1
    sample = next(iter(DataLoader(Real4DDataset(root, render=True, min_confidence=0.8))))
    dtypes = {key: value.dtype for key, value in sample.items() if torch.is_tensor(value)}
    assert {k: v.dtype for k, v in scene.render_batch(intrinsics, c2w, frames).items()} == dtypes


def test_render_batch_rejects_invalid_arguments(root):
    scene = load_scene(root, SCENE)
    intrinsics, c2w, frames = build_views(scene, 2)
    for arguments in [(intrinsics[0], c2w[0], 1), (intrinsics, c2w, [1]), ([], [], [])]:
        with pytest.raises(ValueError, match="shapes"):
            scene.render_batch(*arguments)
    with pytest.raises(ValueError, match="rotation and translation"):
        scene.render_batch(intrinsics, c2w * [[[1]], [[2]]], frames)
    with pytest.raises(Real4DError, match="no frame 8"):
        scene.render_batch(intrinsics, c2w, [1, 8])
    with pytest.raises(TypeError):
        scene.render_batch(intrinsics, c2w, [1, 1.5])


def test_triton_batch_matches_cpu_with_one_host_read(root):
    cpu_scene = load_scene(root, SCENE)
    views = build_views(cpu_scene, 4)
    expected = cpu_scene.render_batch(*views)
    with use_triton() as device:
        scene = load_scene(root, SCENE, device.type)
        with count_operations() as (operations, reads):
            actual = scene.render_batch(*views)
    assert {tensor.device.type for tensor in actual.values()} == {device.type}
    assert_samples_match(actual, expected)
    assert reads.total() == 1
    assert operations["blend_forward"] == 2  # One launch blends the scene, and one its occluders.
    assert operations.total() <= 4 * 16  # The count is independent of the batch size.


def test_rendering_allocates_only_on_scene_device(root):
    scene = load_scene(root, SCENE)
    with use_meta_device() as device:
        file = SplatFile((root / SCENE / "splats/scene.npz").read_bytes(), SCENE)
        scene.splats = SplatScene(file, device)
        assert all(
            tensor.is_meta for tensor in scene.render_batch(*build_views(scene, 20)).values()
        )
        assert scene.render(*scene.cameras["cam00"], (3, 4)).image.shape == (3, 4, 3)


@contextmanager
def use_triton_scenes():
    """Use Triton with a separate scene cache, because a cached scene is bound to its backend."""
    with pytest.MonkeyPatch.context() as patch, use_triton() as device:
        patch.setattr(renderer, "_scene_cache", renderer._SceneCache())
        yield device


@pytest.mark.parametrize(
    ("dataset_class", "options", "batch_count"),
    [
        (Real4DDataset, {"augment": Augment(1.5, flip_probability=0.5)}, 1),
        (ClipPairDataset, {"length": 1, "modalities": ["depth"]}, 1),
        (Real4DDataset, {"modalities": ["image", "motion"], "uint8": True}, 2),
    ],
)
def test_triton_dataset_renders_loader_batch_in_one_launch(
    root, dataset_class, options, batch_count
):
    def load_batch(device):
        dataset = dataset_class(root, render=True, device=device, **options)
        dataset.set_epoch(1)
        return next(iter(DataLoader(dataset, batch_sampler=[[3, 8]])))

    expected = load_batch("cpu")
    with use_triton_scenes() as device, count_operations() as (operations, _):
        actual = load_batch(device.type)
    assert_samples_match(actual, expected)
    assert actual.get("target", actual)["c2w"].device.type == device.type
    assert operations["blend_forward"] == 2 * batch_count


def test_gpu_dataset_requires_render_and_no_workers(root, monkeypatch):
    with pytest.raises(ValueError, match="device requires render=True"):
        Real4DDataset(root, device="cuda")
    monkeypatch.setattr(renderer, "choose_device", torch.device)
    monkeypatch.setattr(renderer, "get_worker_info", lambda: SimpleNamespace(id=0))
    with pytest.raises(ValueError, match="num_workers=0"):
        Real4DDataset(root, render=True, device="cuda")[0]


def test_overridden_getitem_processes_every_sample(root):
    class LabeledDataset(Real4DDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"label": index}

    assert next(iter(DataLoader(LabeledDataset(root, render=True), 2)))["label"].tolist() == [0, 1]
