"""Tests of datasets with `render=True`, and of their scene cache."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.splats import build_blob_motion, build_tiny_model, build_tiny_splats, encode_model
from helpers.synthetic import edit_json, read_dataset_files, update_manifest_scene
from torch.testing import assert_close
from torch.utils.data import DataLoader

from real4d_hf import Real4DBuilder, Real4DDataset, Real4DError, load_frame, load_scene
from real4d_hf.format.camera_files import FRACTION_KEYS, compute_valid_fraction
from real4d_hf.format.layout import READY_DIRECTORY, STAGING_DIRECTORY
from real4d_hf.format.splat_file import SplatFile
from real4d_hf.loaders import (
    Augment,
    BatchSampler,
    ClipDataset,
    ClipPairDataset,
    FrameRenderer,
    Jitter,
    MultiViewDataset,
    has_frames,
    renderer,
    split_scenes,
)
from real4d_hf.release.pack import pack_dataset
from real4d_hf.release.writer import write_splats
from real4d_hf.storage.scene_ids import SCENE_ID_NAME

SCENE = "custom/room"
DATASETS = [
    (Real4DDataset, {}),
    (ClipDataset, {"length": 2}),
    (ClipPairDataset, {"length": 2}),
    (MultiViewDataset, {}),
]


@pytest.fixture
def tree_copy(splat_tree, tmp_path):
    return shutil.copytree(splat_tree, tmp_path / "Real4D")


@pytest.fixture
def opened_scenes(monkeypatch):
    """Install an empty scene cache, and return a list that records the scenes that it decodes."""
    names = []

    class RecordingScene(renderer.CachedScene):
        def __init__(self, data, path, *arguments):
            names.append(Path(path).parts[-3])
            super().__init__(data, path, *arguments)

    monkeypatch.setattr(renderer, "_scene_cache", renderer._SceneCache())
    monkeypatch.setattr(renderer, "CachedScene", RecordingScene)
    return names


def assert_same_except_pixels(actual, expected):
    """Compare two samples in everything except pixel values and valid fractions."""
    assert list(actual) == list(expected)
    for key, expected_value in expected.items():
        value = actual[key]
        assert type(value) is type(expected_value), key
        if isinstance(value, dict):
            assert_same_except_pixels(value, expected_value)
        elif key in ("image", "depth", "mask"):
            assert (value.shape, value.dtype) == (expected_value.shape, expected_value.dtype)
            assert value.is_contiguous()
        elif torch.is_tensor(value):
            is_fraction = key in FRACTION_KEYS
            assert_close(
                value,
                value.to(expected_value.dtype) if is_fraction else expected_value,
                equal_nan=True,
            )
        elif key not in FRACTION_KEYS:
            assert value == expected_value


@pytest.mark.parametrize(("dataset_class", "class_options"), DATASETS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": (20, 30), "uint8": True, "augment": Augment(1.5, True, 0.5)},
        {"modalities": ["depth"], "subsets": ["custom"], "cameras": ["cam00", "cam01"]},
        {"modalities": ["image"], "scenes": ["loft"], "frames": range(2, 4)},
    ],
)
def test_rendered_samples_match_stored_sample_structure(
    splat_tree, splats_only, dataset_class, class_options, options
):
    stored = dataset_class(splat_tree, **class_options, **options)
    stored.set_epoch(1)
    for root in (splat_tree, splats_only):
        rendered = dataset_class(root, render=True, **class_options, **options)
        rendered.set_epoch(1)
        assert len(rendered) == len(stored)
        for index in (0, len(stored) // 2, -1):
            assert_same_except_pixels(rendered[index], stored[index])


def test_rendered_frame_has_scene_caption(tree_copy, cli):
    cli("describe", tree_copy, "--scene", SCENE, "--caption", "A room")
    scene = load_scene(tree_copy, SCENE)
    assert scene.render(*scene.cameras["cam00"]).text == "A room"


@pytest.mark.parametrize(
    "open_scene",
    [
        lambda root, **options: load_scene(root, SCENE, **options),
        lambda root, **options: Real4DDataset(root, render=True, **options),
        lambda root, **options: MultiViewDataset(root, render=True, new_views=Jitter(), **options),
        lambda root, **options: FrameRenderer(root, **options).load([(f"{SCENE}/cam00_01", 1)]),
    ],
)
def test_rendering_rejects_edited_scene_and_foreign_splats(splats_only, open_scene):
    update_manifest_scene(splats_only, SCENE, edited=["cam00_00"])
    with pytest.raises(Real4DError, match=r"accepted edits in cam00_00.*ignore_edits=True"):
        open_scene(splats_only)
    open_scene(splats_only, ignore_edits=True)
    update_manifest_scene(splats_only, SCENE, edited=[], splats_sha256="0" * 64)
    with pytest.raises(Real4DError, match="does not belong to custom/room"):
        open_scene(splats_only)


def test_edit_stops_open_dataset_but_not_other_scenes_or_stored_frames(tree_copy):
    dataset = Real4DDataset(tree_copy, render=True)
    update_manifest_scene(tree_copy, SCENE, edited=["cam00_00"], scene_split="test")
    with pytest.raises(Real4DError, match="accepted edits"):
        dataset[0]
    assert Real4DDataset(tree_copy, render=True)[0]["scene"] == "loft"
    assert Real4DDataset(tree_copy, split="test")[0]["scene"] == "room"


def test_in_place_edits_do_not_change_loaded_scene(tmp_path):
    model = build_tiny_model()
    write_splats(tmp_path, SCENE, encode_model(model, motion=build_blob_motion(model, 4)))
    scene = load_scene(tmp_path, SCENE)
    for index in range(2):
        expected = scene.cameras["cam00"][index].copy()
        scene.cameras["cam00"][index][0, 2] += 0.1
        assert np.array_equal(scene.cameras["cam00"][index], expected)
    with pytest.raises(ValueError, match="read-only"):
        scene.tracks().points[0] = 0


def test_rendered_views_mark_held_out_camera(tmp_path):
    write_splats(tmp_path, SCENE, encode_model(build_tiny_model(), holdout=["cam01"]))
    scene = load_scene(tmp_path, SCENE)
    intrinsics, c2w = map(np.float32, zip(*scene.cameras.values(), strict=True))
    batch = scene.render_batch(intrinsics, c2w, [1, 1, 1])
    assert batch["is_held_out"].tolist() == [False, True, False]
    assert scene.held_out_cameras == ("cam01",)
    assert scene.render(*scene.cameras["cam01"]).is_held_out


def test_sample_at_stored_size_matches_scene_render(splat_tree, splats_only):
    frame = load_frame(splat_tree, SCENE, "cam00_02", 3)
    expected = load_scene(splat_tree, SCENE).render(frame.intrinsics, frame.c2w, frame=3)
    for root in (splat_tree, splats_only):
        sample = Real4DDataset(root, render=True, trajectories=["cam00_02"])[2]
        assert np.array_equal(sample["depth"], expected.depth)
        assert np.array_equal(sample["mask"], expected.depth_mm > 0)
        assert np.allclose(sample["image"].permute(1, 2, 0) * 255, expected.image, atol=1e-3)
        assert 0 < sample["valid_depth"] == expected.valid_depth < 1


def test_rendered_crop_matches_its_intrinsics_and_flip_mirrors_it(splats_only):
    def load_sample(flip_probability):
        augment = Augment(2, True, flip_probability)
        dataset = Real4DDataset(splats_only, (30, 22), render=True, uint8=True, augment=augment)
        dataset.set_epoch(0)
        return dataset[1]

    sample, flipped = load_sample(0), load_sample(1)
    camera = sample["intrinsics"].numpy(), sample["c2w"].numpy()
    expected = load_scene(splats_only, SCENE).render(*camera, (30, 22), 2)
    assert np.abs(sample["image"].permute(1, 2, 0).int().numpy() - expected.image).max() <= 1
    assert np.allclose(sample["depth"], expected.depth, atol=2e-3)
    assert sample["valid_depth"] == compute_valid_fraction(sample["mask"].numpy())
    for key in ("image", "depth", "mask"):
        assert torch.equal(flipped[key], sample[key].flip(-1))


def test_renderer_uses_finished_trajectories_or_supported_pairs(tree_copy):
    camera_directory = tree_copy / SCENE / "camera_params"
    data = encode_model(build_tiny_model(), left_out={"cam00_02": "crosses a gap"})
    write_splats(tree_copy, SCENE, data)
    (camera_directory / "cam02_00.json").rename(camera_directory / "path_back.json")
    for path in camera_directory.glob("cam0[12]*"):
        path.unlink()

    def load_trajectory_names():
        return {s["trajectory"] for s in Real4DDataset(tree_copy, render=True, scenes=["room"])}

    assert load_trajectory_names() == {"cam00_00", "cam00_01", "cam00_02", "path_back"}
    shutil.rmtree(camera_directory)
    assert load_trajectory_names() == {f"cam0{a}_0{b}" for a, b in np.ndindex(3, 3)} - {"cam00_02"}


def test_pack_renders_like_tree_without_writes(splat_tree, tmp_path):
    pack_dataset(splat_tree, pack := tmp_path / "pack")
    for path in (SCENE, "studio/loft"):
        write_splats(pack, path, (splat_tree / path / "splats/scene.npz").read_bytes())
    modification_times = {path: path.stat().st_mtime_ns for path in pack.rglob("*")}
    expected, actual = (Real4DDataset(root, render=True)[5] for root in (splat_tree, pack))
    assert torch.equal(actual["image"], expected["image"])
    assert {path: path.stat().st_mtime_ns for path in pack.rglob("*")} == modification_times


def test_renderer_works_without_manifest(splats_only):
    (splats_only / "dataset_manifest.json").unlink()
    sample = MultiViewDataset(splats_only, render=True)[-1]
    assert sample["is_metric"]
    assert sample["mask"].any()
    assert len(read_dataset_files(splats_only)) == 2


def test_rendered_datasets_support_sampler_and_concatenation(splat_tree, splats_only):
    train_scenes, test_scenes = split_scenes(splats_only, render=True)
    assert (train_scenes, test_scenes) == split_scenes(splat_tree)
    dataset = ClipDataset(splats_only, length=3, render=True, scenes=train_scenes)
    dataset += ClipDataset(splat_tree, length=3, scenes=test_scenes)
    sampler = BatchSampler(dataset, 2 * len(dataset), sizes=[(16, 24)], views=[2])
    (batch,) = DataLoader(dataset, batch_sampler=sampler)
    assert batch["image"].shape == (len(dataset), 2, 3, 16, 24)
    assert set(batch["scene"]) == {"room", "loft"}
    assert len(BatchSampler(Real4DDataset(splats_only, render=True), 4)) == 12


def test_unloadable_dataset_raises_on_construction(tree_copy, splats_only, shared_tree):
    assert has_frames(tree_copy)
    assert not has_frames(splats_only)
    with pytest.raises(Real4DError, match="render=True"):
        Real4DDataset(splats_only)
    with pytest.raises(Real4DError, match="no scene with splats"):
        split_scenes(shared_tree, render=True)
    with pytest.raises(Real4DError, match="contains no splats"):
        Real4DDataset(splats_only / SCENE, render=True)
    with pytest.raises(ValueError, match="cache_bytes requires render=True"):
        Real4DDataset(tree_copy, cache_bytes=0)
    with pytest.raises(ValueError, match="at least 0"):
        Real4DDataset(tree_copy, render=True, cache_bytes=-1)

    shutil.rmtree(tree_copy / "studio/loft/splats")
    with pytest.raises(Real4DError, match=r"loft/splats/scene\.npz.*has no splats"):
        Real4DDataset(tree_copy, render=True)
    assert len(Real4DDataset(tree_copy, render=True, scenes=["room"])) == 36
    write_splats(tree_copy, "studio/loft", build_tiny_splats())
    with pytest.raises(Real4DError, match="does not belong to studio/loft"):
        Real4DDataset(tree_copy, render=True)
    (tree_copy / "dataset_manifest.json").unlink()
    with pytest.raises(Real4DError, match=r"has 4 frames, but \w+ has 3"):
        Real4DDataset(tree_copy, render=True)


def test_rendered_min_valid_requires_camera_files(tree_copy, splats_only):
    camera_file = tree_copy / SCENE / "camera_params/cam00_00.json"
    edit_json(camera_file, lambda entries: entries[0].update(valid_depth=0.1))
    manifest_file = tree_copy / "dataset_manifest.json"
    edit_json(manifest_file, lambda content: content["scenes"][SCENE].update(modalities=["splats"]))
    dataset = Real4DDataset(tree_copy, render=True, min_valid=0.5)
    assert (len(dataset), dataset[0]["frame"]) == (47, 2)
    with pytest.raises(Real4DError, match=r"custom/room.*min_valid cannot filter"):
        Real4DDataset(splats_only, render=True, min_valid=0.5)


def test_scenes_open_lazily_and_are_not_pickled(splats_only, opened_scenes):
    dataset = MultiViewDataset(splats_only, render=True)
    assert not opened_scenes
    sample = dataset[0]
    assert opened_scenes == ["room"]
    pickled = pickle.dumps(dataset)
    assert len(pickled) < len(build_tiny_splats()) / 4
    assert torch.equal(pickle.loads(pickled)[0]["image"], sample["image"])


def test_scene_cache_evicts_least_recently_used(tmp_path, opened_scenes):
    data = build_tiny_splats()
    for name in "abc":
        write_splats(tmp_path, f"custom/{name}", data)
    scene = FrameRenderer(tmp_path).open_scene("custom/a")
    tensor_bytes = sum(t.nbytes for group in scene.splats.model.groups for t in group.values())
    assert scene.byte_count == pytest.approx(len(data) + tensor_bytes, rel=0.1)
    for name in "bacab":  # Separate datasets share one cache.
        Real4DDataset(tmp_path, render=True, scenes=[name], cache_bytes=2 * scene.byte_count)[0]
    assert opened_scenes == list("abcb")


def test_keyframe_cache_uses_only_spare_capacity(tmp_path, opened_scenes, monkeypatch):
    for seed, name in enumerate("ab"):
        write_splats(tmp_path, f"custom/{name}", build_tiny_splats(frames=36, seed=seed))
    decoded_groups, read_group = [], SplatFile.read_group

    def record_group(file, index):
        decoded_groups.append(index)
        return read_group(file, index)

    def render_images(**options):
        dataset = Real4DDataset(tmp_path, render=True, trajectories=["cam01_01"], **options)
        decoded_groups.clear()
        return torch.stack([dataset[index]["image"] for index in range(0, len(dataset), 3)])

    monkeypatch.setattr(SplatFile, "read_group", record_group)
    expected = render_images()
    assert torch.equal(render_images(), expected)
    assert not decoded_groups
    scenes, keyframes = renderer._scene_cache.scenes, renderer._scene_cache.keyframes
    max_bytes = scenes.total_bytes + keyframes.total_bytes // 4
    assert torch.equal(render_images(cache_bytes=max_bytes), expected)
    assert decoded_groups
    assert opened_scenes == ["a", "b"]
    assert 0 < keyframes.total_bytes <= max_bytes - scenes.total_bytes


def test_dataset_never_mixes_versions_of_replaced_files(tree_copy, opened_scenes):
    dataset = Real4DDataset(tree_copy, render=True, cache_bytes=0)
    original = dataset[0]["image"]
    write_splats(tree_copy, SCENE, build_tiny_splats(seed=5))
    assert torch.equal(dataset[0]["image"], original)
    assert not torch.equal(Real4DDataset(tree_copy, render=True)[0]["image"], original)
    dataset[-1]  # Loading the other scene evicts `SCENE`.
    with pytest.raises(Real4DError, match=r"room/splats/scene\.npz.*was replaced"):
        dataset[0]
    (tree_copy / "studio/loft/camera_params/cam01_01.json").unlink()
    with pytest.raises(Real4DError, match="was changed, moved or removed"):
        dataset[-1]


def test_readers_reject_interrupted_replacement(tree_copy):
    ready_directory = tree_copy / SCENE / STAGING_DIRECTORY / READY_DIRECTORY
    ready_directory.mkdir(parents=True)
    (ready_directory / SCENE_ID_NAME).touch()
    for open_reader in (Real4DDataset, split_scenes):
        for render in (False, True):
            with pytest.raises(Real4DError, match="replacement is unfinished"):
                open_reader(tree_copy, render=render)
    with pytest.raises(Real4DError, match="replacement is unfinished"):
        Real4DBuilder(tree_copy)
