"""Tests of stored confidence in every reader and command, in a dataset with a scene without it."""

import io
import shutil

import cv2
import numpy as np
import pytest
import torch
from datasets import load_dataset
from helpers.motion import RoomMotion
from helpers.release_fixtures import REPO_ID
from helpers.synthetic import (
    build_confidence_maps,
    edit_json,
    read_dataset_files,
    update_manifest_scene,
    write_scene,
)
from PIL import Image
from torch.utils.data import DataLoader

from real4d_hf import Real4DBuilder, Real4DDataset, Real4DError, evaluate, load_frame
from real4d_hf.format.confidence import STORED_PERCENTS, decode_confidence, pack_confidence
from real4d_hf.format.modalities import CONFIDENCE
from real4d_hf.format.splat_file import DEFAULT_MIN_CONFIDENCE
from real4d_hf.loaders import (
    Augment,
    ClipDataset,
    ClipPairDataset,
    MultiViewDataset,
    to_camera_video,
    to_dust3r,
    to_vggt,
)
from real4d_hf.release.pack import pack_dataset
from real4d_hf.release.reindex import index_dataset
from real4d_hf.viewer.panel import format_images, format_pixel_info
from real4d_hf.viewer.scenes import open_scene_source

SCENE, OLD_SCENE, NAME, SIZE = "custom/room", "custom/attic", "cam00_01", (48, 64)
CONFIDENCE_FILE = f"{SCENE}/confidence/{NAME}/{NAME}_000002.png"
DEPTH_FILE = f"{SCENE}/depths/{NAME}/{NAME}_000002.jpg.geometric.png"
HAS_DEPTH = np.indices(SIZE)[0] < 44
PERCENT, IMAGE_MASK = build_confidence_maps(SIZE, 1)
PERCENT = PERCENT * HAS_DEPTH
WITH_CONFIDENCE = {"scenes": ["room"], "modalities": ["image", "depth", "confidence"]}


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("confidence")
    options = {"cameras": 2, "frames": 3, "mask": lambda *_: HAS_DEPTH}
    write_scene(directory / "tree", SCENE, confidence=True, motion=RoomMotion, **options)
    write_scene(directory / "tree", OLD_SCENE, **options)
    index_dataset(directory / "tree")
    pack_dataset(directory / "tree", directory / "pack")
    return directory


@pytest.fixture(params=["tree", "pack"])
def root(shared_directory, request):
    return shared_directory / request.param


@pytest.fixture
def shared_root(shared_directory):
    return shared_directory / "tree"


@pytest.fixture
def tree_copy(shared_root, tmp_path):
    return shutil.copytree(shared_root, tmp_path / "tree")


def load_confidence_frame(root, **options):
    return load_frame(root, SCENE, NAME, 2, modalities=["confidence", "motion"], **options)


def edit_png(path, rows, value):
    pixels = np.array(Image.open(path))
    pixels[rows] = value
    Image.fromarray(pixels).save(path)


def assert_documented_encoding(pixels):
    pixels = np.asarray(pixels)
    assert np.array_equal(np.take([0, 1, 70, 80, 90, 95, 98, 99], pixels // 16 % 8), PERCENT)
    assert np.array_equal(pixels >= 128, IMAGE_MASK)


def test_file_decodes_with_pillow_and_opencv(shared_root):
    assert_documented_encoding(Image.open(shared_root / CONFIDENCE_FILE))
    assert_documented_encoding(cv2.imread(str(shared_root / CONFIDENCE_FILE), cv2.IMREAD_UNCHANGED))


@pytest.mark.parametrize("size", [(1, 1), (37, 51), (20, 64)])
def test_codec_rounds_down_to_stored_levels(size):
    rng = np.random.default_rng(0)
    percent, image_mask = rng.integers(101, size=size), rng.random(size) < 0.5
    expected = np.max([level * (percent >= level) for level in STORED_PERCENTS], 0)
    data = CONFIDENCE.codec.encode(pack_confidence(percent, image_mask))
    Image.open(io.BytesIO(data)).save(saved_again := io.BytesIO(), "PNG")
    for each in (data, saved_again.getvalue()):
        assert np.array_equal(decode_confidence(each, ""), pack_confidence(expected, image_mask))
    assert round(100 * DEFAULT_MIN_CONFIDENCE) in STORED_PERCENTS


def test_invalid_files_are_rejected(shared_root):
    truncated = (shared_root / CONFIDENCE_FILE).read_bytes()[:-20]
    for data, cause in (
        (truncated, "truncated"),
        ((shared_root / DEPTH_FILE).read_bytes(), "16-bit"),
    ):
        with pytest.raises(Real4DError, match=rf"^file\.png: .*{cause}"):
            decode_confidence(data, "file.png")


def test_frame_has_confidence_and_image_mask(root):
    frame = load_confidence_frame(root)
    assert np.array_equal(frame.confidence, (PERCENT / 100).astype(np.float32))
    assert (frame.confidence.dtype, frame.image_mask.dtype) == (np.float32, bool)
    assert np.array_equal(frame.image_mask, IMAGE_MASK)
    assert frame.valid_image == pytest.approx(IMAGE_MASK.mean(), abs=1e-4)
    assert np.isnan(load_frame(root, OLD_SCENE, NAME, 2).valid_image)


@pytest.mark.parametrize(
    ("threshold", "min_percent"),
    [(0.5, 80), (0.9, 90), (0.91, 95), (0.95, 95), (0.99, 99), (1, 100)],
)
def test_min_confidence_invalidates_depth_and_motion(root, threshold, min_percent):
    is_kept, stored = min_percent <= PERCENT, load_confidence_frame(root)
    frame = load_confidence_frame(root, min_confidence=threshold)
    options = {"trajectories": [NAME], "modalities": ["depth", "confidence", "motion"]}
    sample = Real4DDataset(root, scenes=["room"], min_confidence=threshold, **options)[1]
    for key in ("depth", "confidence", "flow_valid"):
        assert np.array_equal(getattr(frame, key), getattr(stored, key) * is_kept), key
        assert np.array_equal(sample[key], getattr(frame, key)), key
    assert np.array_equal(sample["mask"], is_kept)
    assert np.array_equal(sample["image_mask"], IMAGE_MASK)
    assert sample["valid_depth"] == frame.valid_depth == pytest.approx(is_kept.mean(), abs=1e-4)


@pytest.mark.parametrize("value", [-0.1, 95, float("nan"), True, "0.9"])
def test_invalid_min_confidence_is_rejected(shared_root, value):
    with pytest.raises(ValueError, match="min_confidence"):
        Real4DDataset(shared_root, min_confidence=value)


def test_scene_without_confidence_loads_unless_it_is_required(root):
    (batch,) = DataLoader(Real4DDataset(root), batch_size=24)
    assert "confidence" not in batch
    assert batch["valid_image"].isnan().tolist() == [True] * 12 + [False] * 12
    assert Real4DDataset(root, modalities=["image"], min_confidence=0.9)[0]["image"].any()
    for options in ({"min_confidence": 0.9}, {"modalities": ["confidence"]}):
        with pytest.raises(Real4DError, match=r"attic.*no confidence.*--recheck"):
            Real4DDataset(root, **options)
        with pytest.raises(Real4DError, match=r"attic.*no confidence.*--recheck"):
            load_frame(root, OLD_SCENE, NAME, 1, **options)


def test_augmented_maps_stay_aligned_with_depth(shared_root):
    augment = Augment(max_zoom=1.2, shift=True, flip_probability=1)
    options = {"scenes": ["room"], "augment": augment, "min_confidence": 0.9}
    dataset = MultiViewDataset(shared_root, (30, 41), views=2, min_overlap=0, **options)
    dataset.set_epoch(0)
    sample = dataset[0]
    assert torch.equal(sample["confidence"] >= 0.9, sample["depth"] > 0)
    assert (sample["confidence"][:, 0, 0] == 0.99).all()
    assert sample["image_mask"][:, 0, 0].all()
    assert not sample["image_mask"][:, 0, -1].any()


@pytest.mark.parametrize("augment", [None, Augment(max_zoom=1.5, shift=True)])
def test_adapters_pass_on_aligned_maps(shared_root, augment):
    dataset = ClipDataset(
        shared_root, length=2, augment=augment, min_confidence=0.9, scenes=["room"]
    )
    dataset.set_epoch(0)
    batch = next(iter(DataLoader(dataset, batch_size=2)))
    vggt, views = to_vggt(batch), to_dust3r(batch)
    assert torch.equal(vggt["confidence"] > 0, vggt["point_masks"])
    assert vggt["image_mask"].dtype == torch.bool
    for key in ("confidence", "image_mask"):
        assert torch.equal(vggt[key], batch[key]) == (augment is None)
        assert torch.equal(views[1][key], vggt[key][:, 1])
        assert torch.equal(to_camera_video(batch)[key], batch[key])


def test_clip_pair_adapter_passes_on_both_masks(shared_root):
    batch = next(iter(DataLoader(ClipPairDataset(shared_root, length=2, **WITH_CONFIDENCE))))
    inputs = to_camera_video(batch)
    assert inputs["source_image_mask"] is batch["source"]["image_mask"]
    assert inputs["image_mask"] is batch["target"]["image_mask"]


def test_rows_have_valid_image_and_a_confidence_config(root):
    frame = load_confidence_frame(root)
    fractions = list(load_dataset(str(root), split="train")["valid_image"])
    assert np.isnan(fractions[:12]).all()
    assert fractions[16] == frame.valid_image
    rows = load_dataset(str(root), "confidence", split="train")
    assert len(rows) == 12
    assert_documented_encoding(rows[4]["confidence"])
    built = list(Real4DBuilder(root, confidence=True).as_streaming_dataset("train"))
    assert built[0]["confidence"] is None
    assert_documented_encoding(built[16]["confidence"])


def test_resized_pack_declares_its_own_valid_image(shared_root, tmp_path, cli):
    pack_dataset(shared_root, tmp_path / "pack", size=(24, 24))
    cli("validate", tmp_path / "pack", "--full")
    frame = load_confidence_frame(tmp_path / "pack")
    assert frame.valid_image == pytest.approx(frame.image_mask.mean(), abs=1e-4)
    assert frame.valid_image != load_confidence_frame(shared_root).valid_image


def test_confidence_is_uploaded_and_downloaded_by_default(shared_root, tmp_path, hub, cli):
    cli("upload", shared_root, REPO_ID)
    cli("download", REPO_ID, tmp_path / "all")
    cli("validate", tmp_path / "all", "--full")
    cli("unpack", tmp_path / "all", tmp_path / "tree")
    assert read_dataset_files(tmp_path / "tree" / SCENE) == read_dataset_files(shared_root / SCENE)
    cli("download", REPO_ID, tmp_path / "part", "--modalities", "images")
    cli("validate", tmp_path / "part", "--full")
    assert not (tmp_path / "part" / SCENE / "confidence").exists()


def test_validation_finds_inconsistent_confidence(tree_copy, cli):
    edit_png(tree_copy / CONFIDENCE_FILE, slice(40, None), 0)
    Image.new("L", (8, 8)).save(tree_copy / CONFIDENCE_FILE.replace("000002", "000001"))
    output = " ".join(cli("validate", tree_copy, "--full", status=1).split())
    for cause in ("is not 0 exactly where depth is 0", "states a valid_image", "is 8x8"):
        assert output.count(cause) == 1
    (tree_copy / CONFIDENCE_FILE).unlink()
    assert "is missing" in cli("validate", tree_copy, status=1)


def test_invalid_valid_image_is_rejected(tree_copy):
    path = tree_copy / SCENE / f"camera_params/{NAME}.json"
    edit_json(path, lambda entries: entries[1].update(valid_image=93))
    with pytest.raises(Real4DError, match=r"'valid_image'.*0 to 1"):
        load_confidence_frame(tree_copy)


def test_camera_warnings_are_reported(tree_copy, cli):
    update_manifest_scene(tree_copy, SCENE, camera_warnings={"cam01": "lags"})
    assert "cam01 lags" in " ".join(cli("validate", tree_copy).split())


def test_accepted_edits_keep_confidence_consistent(tree_copy, cli):
    edit_png(tree_copy / DEPTH_FILE, slice(0, 4), 0)
    edit_png(tree_copy / DEPTH_FILE, 47, 2000)
    edit_png(tree_copy / CONFIDENCE_FILE, slice(20, 24), 4 * 17)
    cli("index", tree_copy, "--accept-edits")
    cli("validate", tree_copy, "--full")
    frame = load_confidence_frame(tree_copy)
    assert not frame.confidence[:4].any()
    assert (frame.confidence[47] == np.float32(0.01)).all()
    assert frame.valid_image == pytest.approx(IMAGE_MASK.mean() - 4 / 48, abs=1e-4)


def test_image_scores_ignore_unverified_colors(shared_root, tmp_path):
    def measure_psnr(corrupted_rows):
        images = np.stack([load_frame(shared_root, SCENE, NAME, k).image for k in (1, 2, 3)])
        images[:, 30, 50] ^= 1  # keeps the PSNR finite
        images[:, corrupted_rows, :20] ^= 128
        (tmp_path / SCENE).mkdir(parents=True, exist_ok=True)
        np.savez(tmp_path / SCENE / f"{NAME}.npz", image=images)
        result = evaluate(shared_root, tmp_path, scenes=["room"], trajectories=[NAME])
        return result.means["psnr"]

    assert measure_psnr(slice(0)) == measure_psnr(slice(7)) > measure_psnr(slice(8)) + 10


def test_export_masks_unverified_colors(shared_root, tmp_path, cli):
    for scene in (SCENE, OLD_SCENE):
        options = "--format", "nerfstudio", "--trajectories", NAME, "--frames", "1:2"
        cli("export", shared_root, scene, tmp_path / scene, *options)
    mask = np.asarray(Image.open(tmp_path / SCENE / f"masks/{NAME}_000002.png"))
    assert np.array_equal(mask > 0, IMAGE_MASK)
    assert not (tmp_path / OLD_SCENE / "masks").exists()


def test_viewer_shows_confidence(shared_root):
    source = open_scene_source(shared_root)
    frame = source.load_frame(SCENE, NAME, source.get_cameras(SCENE, NAME), 1)
    assert f"{IMAGE_MASK.mean():.1%} verified color" in format_images(frame, (1, 9), True, False)
    assert "confidence 95 %" in format_pixel_info(frame, "40, 20", True)
