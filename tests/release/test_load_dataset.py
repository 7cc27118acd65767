"""Tests of plain `load_dataset`, the dataset builder and the card."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from datasets import load_dataset
from datasets.distributed import split_dataset_by_node
from helpers.release_fixtures import LOFT_ROWS, TOTAL_ROWS
from helpers.rows import ROW_COLUMNS, assert_rows_match_frames, get_row_key
from helpers.synthetic import edit_json, read_dataset_files, write_scene
from huggingface_hub import DatasetCard
from torch.utils.data import DataLoader

from real4d_hf import Real4DBuilder, load_frame, load_tracks
from real4d_hf.format.codecs import encode_depth
from real4d_hf.format.manifest import SceneInfo

CAMERAS_PATH = "custom/room/camera_params/cam00_00.json"


@pytest.mark.parametrize("form", ["tree", "pack"])
def test_rows_match_frames(tree, cli, monkeypatch, form):
    extreme_depths = np.resize(np.uint16([0, 255, 256, 32768, 65535]), (48, 64))
    path = tree / "studio/loft/depths/cam00_01/cam00_01_000002.jpg.geometric.png"
    path.write_bytes(encode_depth(extreme_depths))
    cli("index", root := tree, "--accept-edits")
    if form == "pack":
        cli("pack", tree, root := tree.parent / "pack")
    for streaming in (False, True):
        monkeypatch.chdir(tree.parent)
        rows = load_dataset(root.name, streaming=streaming)["train"]
        assert_rows_match_frames(rows, tree, TOTAL_ROWS)
        monkeypatch.chdir("/")
        rows = load_dataset(str(root), "studio", split="train", streaming=streaming)
        assert_rows_match_frames(rows, tree, LOFT_ROWS)


def test_load_dataset_needs_no_toolkit_and_copies_no_images(tree, cli, tmp_path):
    cli("index", tree)
    moved = shutil.move(tree, tmp_path / "moved")  # with a new cache, as on another machine
    program = (
        "import sys, datasets; sys.modules['real4d_hf'] = None;"
        "rows = datasets.load_dataset(sys.argv[1], split='train', cache_dir=sys.argv[2]);"
        f"assert rows[{TOTAL_ROWS - 1}]['image'].size == (64, 48);"
        "assert rows.data['image'][0]['bytes'].as_py() is None"
    )
    subprocess.run([sys.executable, "-c", program, moved, tmp_path / "cache"], check=True)


def test_cached_rows_are_invalidated_by_edits_and_moves(tree, cli, tmp_path):
    def read_first_time(root):
        builder = Real4DBuilder(root)
        builder.download_and_prepare()
        time = load_dataset(str(root))["train"][0]["time"]
        assert builder.as_dataset("train")[0]["time"] == time
        return time

    cli("index", tree)
    assert read_first_time(tree) == 0
    copy = shutil.copytree(tree, tmp_path / "other/Real4D")
    edit_json(tree / CAMERAS_PATH, lambda entries: entries[0].update(time=-1))
    assert "stale" in cli("validate", tree, status=1)
    cli("index", tree)
    assert read_first_time(tree) == -1
    shutil.rmtree(tree)
    assert "another path" in cli("validate", copy)
    cli("index", copy)
    assert read_first_time(copy) == 0
    assert "another path" not in cli("validate", copy)


def test_index_preserves_third_party_files(tree_without_manifest, cli):
    root = tree_without_manifest
    foreign_files = {"README.md": b"# Mine\n", "dataset_manifest.json": b'{"scenes": 2}'}
    for name, data in foreign_files.items():
        (root / name).write_bytes(data)
    cli("index", root, "--checksums")
    assert foreign_files.items() <= read_dataset_files(root).items()
    assert_rows_match_frames(load_dataset(str(root))["train"], root, TOTAL_ROWS)
    assert "warning" not in cli("validate", root, "--full")


def test_names_with_glob_characters_and_split_keywords_load(tmp_path, cli):
    tree = tmp_path / "mes données"
    write_scene(tree, "test/train [1] é", cameras=1, frames=2)
    cli("index", tree)
    cli("pack", tree, tmp_path / "pack")
    for root in (tree, tmp_path / "pack"):
        assert_rows_match_frames(load_dataset(str(root), "test")["train"], tree, 2)


def test_builder_filters_and_prepares_in_parallel(tree_or_pack):
    builder = Real4DBuilder(tree_or_pack, scenes=["room"], trajectories=["cam00_01", "cam01_00"])
    builder.download_and_prepare(num_proc=2)
    assert_rows_match_frames(builder.as_dataset("train"), tree_or_pack, 8)
    assert_rows_match_frames(builder.as_streaming_dataset("train"), tree_or_pack, 8)


def test_builder_stream_splits_across_ranks_and_workers(tree_or_pack):
    stream = Real4DBuilder(tree_or_pack, subsets=["studio"]).as_streaming_dataset("train")
    assert stream.num_shards == 4
    keys = []
    for rank in range(2):
        loader = DataLoader(split_dataset_by_node(stream, rank, 2), num_workers=2, collate_fn=list)
        keys.append([get_row_key(row) for (row,) in loader])
    assert len(keys[0]) == len(keys[1]) == 6
    assert len({*keys[0], *keys[1]}) == 12


def test_ranks_get_equal_row_counts_for_unequal_scenes(tmp_path):
    write_scene(tmp_path, "a/long", cameras=1, frames=6)
    write_scene(tmp_path, "a/short", cameras=1, frames=2)
    stream = Real4DBuilder(tmp_path).as_streaming_dataset("train")
    keys = [set(map(get_row_key, split_dataset_by_node(stream, rank, 2))) for rank in range(2)]
    assert len(keys[0]) == len(keys[1]) == 4
    assert not keys[0] & keys[1]


def test_card_matches_dataset(tree, cli):
    source = {"source": "n3dv", "license": "cc-by-nc-4.0"}
    write_scene(tree, "dynerf/flame_steak", cameras=1, frames=2, **source)
    write_scene(tree, "custom/<b>|x", cameras=1, frames=1, quality={"heldout_psnr": 31.5})
    cli("index", tree)
    card = DatasetCard.load(tree / "README.md")
    assert card.data.license == "other"
    config_names = [config["config_name"] for config in card.data.configs]
    assert config_names == ["default", "custom", "dynerf", "studio"]
    assert "| Total | 4 | 1--2 | 10 | 1--4 | 31 | 64 x 48 |" in card.text
    for text in ("li2022neural3dvideo", "cc-by-nc-4.0", "may not be metric", "31.5"):
        assert text in card.text
    assert "li2022streaming" not in card.text
    assert "<b>" not in card.text


def test_format_doc_defines_every_field_and_its_examples_run(motion_tree, cli, monkeypatch):
    (motion_tree / CAMERAS_PATH).unlink()  # so that the first trajectory is a moving one
    cli("index", motion_tree, "--drop-unfinished")
    doc, scope = (motion_tree / "docs/DATA_FORMAT.md").read_text(), {}
    frame = load_frame(motion_tree, "custom/room", "cam00_01", 1, modalities=["depth", "motion"])
    tracks = load_tracks(motion_tree, "custom/room", "cam00_01")
    names = [*filter(None, SceneInfo.__struct_encode_fields__), *ROW_COLUMNS]
    names += [*frame.motion.forward._fields, *frame.motion.occlusion._fields]
    names += [*frame.motion.backward._fields, *vars(tracks)]
    assert [name for name in names if f"`{name}`" not in doc] == []
    monkeypatch.chdir(motion_tree.parent)
    for example in re.findall(r"```python\n(.*?)```", doc, re.DOTALL):
        exec(example, scope)
        assert np.allclose(scope["depth"], frame.depth)
    assert scope["points"].shape == (frame.depth.size, 3)
    assert scope["dynamic"].any()
    for name, expected in frame.motion.forward._asdict().items():
        assert np.allclose(scope[name], expected, 0, 1e-3)
    assert np.array_equal(scope["tracks"], tracks.points)
    assert np.array_equal(scope["valid"], tracks.valid)
    assert np.array_equal(scope["visible"], tracks.visible)
