"""Tests that data of every released format version still opens. Each version has an archive."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from helpers.synthetic import read_dataset_files, read_manifest_scenes

from real4d_hf import Neural3DVideoDataset, Real4DDataset, load_frame, load_scene, load_tracks
from real4d_hf.format.manifest import read_manifest
from real4d_hf.format.photos import decode_photo_mask
from real4d_hf.generation.pipeline.migrations import read_versioned_record
from real4d_hf.generation.render import open_splats
from real4d_hf.release.card import read_card
from real4d_hf.splats.model_file import load_model

ARCHIVES = sorted(Path(__file__).with_name("stored").glob("*.zip"))
UNVERIFIED_VERSIONS = "version_1", "version_2"


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_stored_data_validates_and_loads(archive, tmp_path, cli):
    shutil.unpack_archive(archive, tmp_path)
    for name in ("tree", "pack", "processed"):
        cli("validate", tmp_path / name, "--full")
    cli("unpack", tmp_path / "pack", tmp_path / "unpacked")
    unpacked, tree = tmp_path / "unpacked/custom", tmp_path / "tree/custom"
    assert read_dataset_files(unpacked / "room").items() < read_dataset_files(tree / "room").items()
    # The index is rewritten: its bytes depend on pyarrow's version, and its name on the split.
    stored_tables, actual_tables = (sorted(each.glob("*.parquet")) for each in (tree, unpacked))
    for stored_table, actual_table in zip(stored_tables, actual_tables, strict=True):
        stored = pq.read_table(stored_table)
        assert pq.read_table(actual_table, columns=stored.column_names) == stored
        assert ("unverified" in actual_table.name) == (archive.stem in UNVERIFIED_VERSIONS)
    assert Neural3DVideoDataset(tmp_path / "processed/room_processed/16")[1]["timestamp"] == 1

    frame = load_frame(tmp_path / "pack", "custom/room", "cam00_03", 2)
    model = load_model(tmp_path / "tree/custom/room/_scene_cache/model.npz", torch.device("cpu"))
    depth, valid = (
        model.render_maps(frame.intrinsics, frame.c2w, frame.depth.shape, 1)[1].numpy(),
        frame.depth > 0,
    )
    assert valid.mean() > 0.2
    assert np.median(np.abs(depth - frame.depth)[valid]) < 0.002


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_stored_data_survives_index_pack_and_upload(archive, tmp_path, cli, hub):
    shutil.unpack_archive(archive, tmp_path)
    scenes = read_manifest_scenes(tmp_path / "tree")
    for name in ("tree", "pack"):
        cli("index", tmp_path / name)
        assert read_manifest_scenes(tmp_path / name) == scenes
        assert not read_card(tmp_path / name / "README.md").has_user_text
        options = ["--include", "unverified"] if archive.stem in UNVERIFIED_VERSIONS else []
        cli("upload", tmp_path / name, "org/Real4D", *options)
    cli("pack", tmp_path / "tree", tmp_path / "pack")
    record = read_versioned_record(tmp_path / "tree/custom/room/_scene_cache")
    assert record.quality == scenes["custom/room"]["quality"]


def test_stored_splats_reproduce_stored_frames(tmp_path, cli):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version_3.zip", tmp_path)
    for form, name in (("tree", "cam00_03"), ("pack", "path_dolly_0_000")):
        stored = load_frame(tmp_path / form, "custom/room", name, 2)
        view = load_scene(tmp_path / form, "custom/room").render(
            stored.intrinsics, stored.c2w, frame=2
        )
        assert (np.abs(view.depth - stored.depth) < 0.0015).mean() > 0.99
        assert view.valid_depth > 0.2
        assert np.abs(view.image.astype(int) - stored.image).mean() < 6
    cli("render", tmp_path / "tree", "custom/room", "--trajectories", "cam01_01")
    cli("validate", tmp_path / "tree", "--full")


def test_stored_motion_matches_splats(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version_4.zip", tmp_path)
    for form in ("tree", "pack"):
        location = tmp_path / form, "custom/room"
        stored, scene = (
            load_frame(*location, "cam00_03", 2, modalities=["motion"]),
            load_scene(*location),
        )
        view = scene.render(stored.intrinsics, stored.c2w, frame=2, modalities=["motion"])
        assert stored.dynamic.any()
        assert (view.dynamic == stored.dynamic).mean() > 0.99
        assert (
            np.abs(view.scene_flow - stored.scene_flow)[view.dynamic & stored.dynamic].max() < 0.003
        )
        tracks = load_tracks(*location, "cam00_03")
        assert tracks.visible.any()
        assert np.allclose(tracks.points[1], np.nan_to_num(scene.tracks().at(1)), 0, 1e-4)


def test_stored_caption_split_and_photos_load(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version_5.zip", tmp_path)
    for form in (tmp_path / "tree", tmp_path / "pack"):
        assert len(Real4DDataset(form, split="test")) == 6
        frame = load_frame(form, "custom/room", "cam00_00", 2, modalities=["image", "photo"])
        assert frame.text == "Balls roll through a study"
        assert frame.photo_mask.all()
        assert 0 < np.abs(frame.photo.astype(int) - frame.image).mean() < 20


def test_stored_holdout_and_splat_digest_are_applied(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version_6.zip", tmp_path)
    for root in (tmp_path / "tree", tmp_path / "pack"):
        assert [t.name for t in Real4DDataset(root).trajectories] == ["cam00_03"]
        assert [t.name for t in Real4DDataset(root, split="test").trajectories] == ["cam04_04"]
        assert load_scene(root, "custom/room").held_out_cameras == ("cam04",)
        splats = (root / "custom/room/splats/scene.npz").read_bytes()
        scene = read_manifest(root).scenes["custom/room"]
        assert scene.splats_sha256 == hashlib.sha256(splats).hexdigest()
        assert scene.frame_source_digests.keys() == scene.cameras.keys()


def test_stored_confidence_matches_splats(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version_7.zip", tmp_path)
    for root in (tmp_path / "tree", tmp_path / "pack"):
        stored = load_frame(root, "custom/room", "cam00_03", 2, modalities=["confidence"])
        view = load_scene(root, "custom/room").render(stored.intrinsics, stored.c2w, frame=2)
        assert len(np.unique(stored.confidence)) > 2
        assert 0 < stored.valid_image < 1
        assert (view.confidence == stored.confidence).mean() > 0.99
        assert (view.image_mask == stored.image_mask).mean() > 0.99


@pytest.mark.parametrize(("version", "motion_version"), [("version_7", 0), ("version_8", 1)])
def test_stored_motion_version_is_read(tmp_path, version, motion_version):
    shutil.unpack_archive(Path(__file__).with_name("stored") / f"{version}.zip", tmp_path)
    header = open_splats(tmp_path / "tree/custom/room/splats/scene.npz").header
    assert header.motion_version == motion_version


def test_stored_photo_mask_decodes():
    expected = np.zeros((21, 30), bool)
    expected[3:, :25] = True
    data = (Path(__file__).with_name("stored") / "photo_1.jpg").read_bytes()
    assert np.array_equal(decode_photo_mask(data, ""), expected)
