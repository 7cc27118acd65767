"""Confidence and verified color in `generate` and `render`, with a model that needs no training."""

import re
import shlex
import shutil
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers.splats import (
    build_blob_motion,
    build_full_verification,
    build_tiny_model,
    encode_model,
    remove_confidence,
)
from helpers.synthetic import read_dataset_files, update_manifest_scene

from real4d_hf import load_frame
from real4d_hf.format.checksums import compute_digest
from real4d_hf.format.codecs import decode_jpeg
from real4d_hf.format.manifest import read_manifest
from real4d_hf.format.modalities import get_default_modalities
from real4d_hf.format.splat_file import SplatFile
from real4d_hf.generation.pipeline import reconstruct, runner
from real4d_hf.generation.pipeline.color_coverage import (
    REJECTION_REASON,
    estimate_valid_image,
    evaluate_color_coverage,
    meets_thresholds,
)
from real4d_hf.generation.pipeline.scene_cache import SceneCache
from real4d_hf.generation.synthetic.scenes import Room, render_synthetic_capture
from real4d_hf.release.writer import write_splats
from real4d_hf.splats.paths import build_pair_path
from real4d_hf.splats.scene import SplatScene
from real4d_hf.validate import validate_dataset

SCENE, SIZE, FRAME_COUNT = "custom/room", (48, 64), 4
DEFAULTS = get_default_modalities()
WITHOUT_CONFIDENCE = tuple(name for name in DEFAULTS if name != "confidence")
IDENTITIES = ["cam00_00", "cam01_01", "cam02_02"]
MAX_VERIFIED_X = 0.3
"""With no verified color beyond this x, in model units, one end of the rig fails the thresholds."""


def build_verification(model, max_verified_x):
    verification = build_full_verification(model)
    verification.color_verified[0] = model.static["means"].numpy()[:1] < max_verified_x
    return verification


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    directory = tmp_path_factory.mktemp("capture") / "room"
    render_synthetic_capture(directory, Room(0), (1, 3), SIZE, FRAME_COUNT, 10)
    return directory


@pytest.fixture
def root(tmp_path):
    return tmp_path / "Real4D"


@pytest.fixture
def generate(capture, root, cli, monkeypatch):
    """Return a function that runs `real4d generate`, with training and verification replaced."""

    def run_generate(*options, max_verified_x=np.inf, status=0):
        def verify_model(model, *_):
            return build_verification(model, max_verified_x), build_blob_motion(model, FRAME_COUNT)

        monkeypatch.setattr(reconstruct, "estimate_support_and_motion", verify_model)
        return cli("generate", capture, "--out", root, *options, status=status)

    results = {"corrections": {}, "camera_warnings": {}}
    monkeypatch.setattr(reconstruct, "_train_model", lambda *_: (build_tiny_model(), results))
    return run_generate


def read_entry(root):
    return read_manifest(root).scenes[SCENE]


def assert_valid(root):
    report = validate_dataset(root, full=True)
    assert report.ok, report.as_text()


def interrupt_at(monkeypatch, function_name, call_count):
    """Make call number `call_count` of the runner's `function_name` raise `KeyboardInterrupt`."""
    function, calls = getattr(runner, function_name), []

    def call_or_interrupt(*arguments):
        calls.append(arguments)
        if len(calls) == call_count:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(runner, function_name, call_or_interrupt)


# The modality and the reports


def test_new_scene_has_confidence_metrics_warnings_and_verdict(generate, root):
    output = generate("--trajectories", "identity", max_verified_x=MAX_VERIFIED_X)
    entry = read_entry(root)
    assert (entry.modalities, entry.trajectories) == (DEFAULTS, IDENTITIES)
    frames = [load_frame(root, SCENE, n, 3, modalities=["depth", "confidence"]) for n in IDENTITIES]
    valid_image = np.mean([frame.image_mask for frame in frames])
    confidence = np.mean([frame.confidence[frame.depth > 0].mean() for frame in frames])
    assert entry.quality["valid_image_pct"] == pytest.approx(100 * valid_image, abs=1)
    assert entry.quality["mean_confidence"] == pytest.approx(confidence, abs=0.02)
    assert "transparent_pct" not in entry.quality
    # The model has only what cam01 sees.
    assert entry.quality["unexplained_pct"] > 3
    percent = re.search(r"not explained .* (\d+) %", entry.camera_warnings["cam00"])[1]
    assert f"{percent} % of cam00" in output[output.index(f"{SCENE}: poor.") :]
    assert "valid_depth_pct" not in output
    assert_valid(root)


def test_contact_sheet_tints_unverified_color(generate, root):
    generate("--trajectories", "cam01_01", max_verified_x=MAX_VERIFIED_X)
    sheet = decode_jpeg((root / SCENE / "_scene_cache/contact_sheet.jpg").read_bytes(), "")
    tinted = sheet[48:96, -64:].astype(int)
    frame = load_frame(root, SCENE, "cam01_01", 3, modalities=["image", "depth", "confidence"])
    differences, has_depth = (tinted - frame.image // 3), frame.depth > 0
    assert np.allclose(
        np.median(differences[has_depth & ~frame.image_mask], 0), [170, 170, 0], 0, 9
    )
    assert np.median(np.abs(tinted - frame.image)[has_depth & frame.image_mask]) < 9


def test_explicit_modalities_are_written_exactly(generate, root):
    generate("--trajectories", "cam00_00", "--modalities", "images", "depths", "splats", "motion")
    assert "--recheck" not in generate("--trajectories", "cam01_01")
    assert set(read_entry(root).modalities) == {"images", "depths", "splats", "motion"}
    assert not (root / SCENE / "confidence").exists()


def test_existing_confidence_is_kept_if_modalities_omit_it(generate, root, cli):
    generate("--trajectories", "cam00_00")
    cli("render", root, SCENE, "--modalities", *WITHOUT_CONFIDENCE, "motion")
    generate("--trajectories", "cam00_01", "--modalities", *WITHOUT_CONFIDENCE, "motion")
    assert set(read_entry(root).modalities) == {*DEFAULTS, "motion"}
    assert_valid(root)


# Trajectories with too little verified color


@pytest.mark.parametrize(
    ("fractions", "expected"),
    [([0.5, 1, 1], True), ([0.49, 1, 1], False), ([0.71] * 3, True), ([0.69] * 3, False)],
)
def test_mean_and_worst_frame_have_thresholds(fractions, expected):
    assert meets_thresholds(fractions) == expected


def test_large_rig_is_estimated_from_few_renders(monkeypatch):
    model, camera_count = build_tiny_model(cameras=12), 12
    data = encode_model(model, build_verification(model, MAX_VERIFIED_X), cameras=camera_count)
    scene = SplatScene(SplatFile(data, ""), torch.device("cpu"))
    monkeypatch.setattr(scene, "render_maps", render_maps := Mock(wraps=scene.render_maps))
    fractions = estimate_valid_image(scene, scene.header.list_supported_pairs())
    assert (len(fractions), render_maps.call_count) == (camera_count**2, 6 * camera_count)
    assert np.ptp(fractions["cam00_11"]) > 0.1
    for name in ("cam00_11", "cam03_08"):
        cameras = zip(*build_pair_path(name, scene.cameras, 5), strict=True)
        expected = [scene.render_frame(*camera, SIZE, 0).image_mask.mean() for camera in cameras]
        assert fractions[name] == pytest.approx(expected, abs=0.03)


def test_transparent_pixels_are_ignored_on_request():
    model = build_tiny_model()
    model.static["opacity_logits"][model.static["means"][0] > 0] = -15
    scene = SplatScene(SplatFile(encode_model(model), ""), torch.device("cpu"))
    assert evaluate_color_coverage(scene, ()).left_out
    assert evaluate_color_coverage(scene, (), ignores_transparent=True) == ({}, 1)


def test_supported_omits_pairs_with_unverified_color(generate, root, cli):
    assert REJECTION_REASON in generate(max_verified_x=MAX_VERIFIED_X)
    entry = read_entry(root)
    assert set(entry.left_out.values()) == {REJECTION_REASON}
    assert len({*entry.trajectories, *entry.left_out}) == 9
    assert 0 < entry.quality["verified_pairs_pct"] < 100
    assert_valid(root)
    before = read_dataset_files(root)
    assert "To write: 0 trajectories" in generate()
    assert read_dataset_files(root) == before

    generate("--trajectories", "none", "--scene", "again", "--fps", 5)
    cli("render", root, "custom/again")
    rendered = read_manifest(root).scenes["custom/again"]
    assert (rendered.trajectories, rendered.left_out) == (entry.trajectories, entry.left_out)

    generate("--trajectories", "supported", *entry.left_out)
    generate("--fps", 5)
    assert (len(read_entry(root).trajectories), read_entry(root).left_out) == (9, {})
    for name in IDENTITIES:
        image_mask = load_frame(root, SCENE, name, 2, modalities=["confidence"]).image_mask
        assert (image_mask.mean() < 0.7) == (name in entry.left_out)
    generate("--overwrite")
    assert read_entry(root).trajectories == entry.trajectories
    assert_valid(root)


@pytest.mark.parametrize("function_name", ["commit_reconstruction", "render_trajectory"])
def test_interrupted_run_omits_same_pairs(generate, root, monkeypatch, function_name):
    generate(max_verified_x=MAX_VERIFIED_X)
    expected = read_dataset_files(root)
    shutil.rmtree(root)
    interrupt_at(monkeypatch, function_name, 1)
    generate(max_verified_x=MAX_VERIFIED_X, status=1)
    generate()
    assert read_dataset_files(root) == expected


def test_ray_runner_omits_same_pairs(generate, root, monkeypatch):
    """A mock of Ray runs each task in this process, when its result is requested."""
    ray_runner = pytest.importorskip("real4d_hf.generation.pipeline.ray_runner")
    generate(max_verified_x=MAX_VERIFIED_X)
    expected = read_dataset_files(root)
    shutil.rmtree(root)
    ray = Mock(get=lambda task: task(), wait=lambda tasks: (tasks[:1], tasks[1:]))
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 1}}]
    options = ray.remote.return_value.return_value.options.return_value
    options.remote = lambda _cores, _directory, *call: partial(*call)
    monkeypatch.setattr(ray_runner, "ray", ray)
    monkeypatch.setattr(runner, "_open_runner", lambda *_: nullcontext(ray_runner._run_tasks))
    generate(max_verified_x=MAX_VERIFIED_X)
    assert read_dataset_files(root) == expected


def test_training_views_remain_if_no_pair_passes(generate, root):
    output = generate("--holdout", "cam01", max_verified_x=-np.inf)
    assert read_entry(root).trajectories == ["cam00_00", "cam02_02"]
    assert "No trajectory has enough verified color" in output
    assert f"{SCENE}: poor." in output


def test_trajectories_with_photos_are_not_omitted(generate, root):
    generate("--modalities", *DEFAULTS, "photos", max_verified_x=MAX_VERIFIED_X)
    assert set(IDENTITIES) <= set(read_entry(root).trajectories)
    assert read_entry(root).left_out
    assert_valid(root)


# Scenes from earlier releases


def downgrade_splats(root):
    """Rewrite the scene's splats as release 0.7.0 stored them, and return their bytes."""
    path = root / SCENE / "_scene_cache/scene.npz"
    path.write_bytes(data := remove_confidence(path.read_bytes()))
    write_splats(root, SCENE, data)
    update_manifest_scene(root, SCENE, splats_sha256=compute_digest(data))
    return data


@pytest.fixture
def earlier_splats(generate, root, monkeypatch):
    """Generate a scene as an earlier release did, forbid training, and return its splats."""
    with monkeypatch.context() as patch:
        patch.setattr(reconstruct, "METHOD_VERSION", 7)
        generate("--trajectories", "cam00_00", "--modalities", *WITHOUT_CONFIDENCE)
    monkeypatch.delattr(reconstruct, "_train_model")
    return downgrade_splats(root)


def test_earlier_scene_is_extended_without_confidence(generate, root, cli, earlier_splats):
    for output in (
        generate("--trajectories", "cam00_00"),
        generate("--trajectories", "cam00_01"),
        cli("render", root, SCENE, "--trajectories", "cam01_01"),
    ):
        assert output.count("--recheck") == 1
    assert (root / SCENE / "splats/scene.npz").read_bytes() == earlier_splats
    assert "no confidence" in generate("--trajectories", "cam00_00", "--fps", 5)
    assert read_entry(root).modalities == WITHOUT_CONFIDENCE
    assert_valid(root)


@pytest.mark.parametrize("command", ["generate", "render"])
def test_earlier_splats_only_scene_renders_by_default(generate, root, cli, command):
    generate("--trajectories", "none", "--modalities", "splats")
    downgrade_splats(root)
    output = generate() if command == "generate" else cli("render", root, SCENE)
    assert "no confidence" in output
    assert read_entry(root).modalities == WITHOUT_CONFIDENCE
    assert_valid(root)


@pytest.mark.usefixtures("earlier_splats")
@pytest.mark.parametrize("command", ["generate", "render"])
def test_remedy_for_missing_confidence_works(generate, capture, root, cli, command):
    before, options = read_dataset_files(root), ("--modalities", *DEFAULTS)
    if command == "generate":
        assert re.search("no confidence.*Add --recheck", generate(*options, status=1))
        assert read_dataset_files(root) == before
        output = generate(*options, "--recheck")
    else:
        remedy = re.search("`real4d (.*)`", cli("render", root, SCENE, *options, status=1))[1]
        assert read_dataset_files(root) == before
        output = cli(*shlex.split(remedy.replace("CAPTURE", str(capture))))
    assert "--recheck" not in output
    assert (read_entry(root).modalities, read_entry(root).trajectories) == (DEFAULTS, ["cam00_00"])
    assert load_frame(root, SCENE, "cam00_00", 1, modalities=["confidence"]).confidence.any()
    assert_valid(root)


@pytest.mark.usefixtures("earlier_splats")
def test_interrupted_recheck_keeps_trajectories_and_warnings(generate, root, monkeypatch):
    old_files, old_entry = read_dataset_files(root / SCENE), read_entry(root)
    interrupt_at(monkeypatch, "render_trajectory", 1)
    generate("--recheck", max_verified_x=-np.inf, status=1)
    assert (read_dataset_files(root / SCENE), read_entry(root)) == (old_files, old_entry)
    generate("--recheck")
    entry = read_entry(root)
    assert (entry.trajectories, entry.camera_warnings) == (["cam00_00"], old_entry.camera_warnings)
    assert entry.quality["valid_image_pct"] < 5  # only the dynamic Gaussians
    assert "To write: 0 trajectories" in generate("--recheck")


@pytest.mark.usefixtures("earlier_splats")
def test_earlier_scene_without_model_is_told_to_overwrite(generate, root, cli):
    shutil.rmtree(root / SCENE / "_scene_cache")
    assert "--overwrite" in generate("--modalities", *DEFAULTS, status=1)
    assert "--overwrite" in cli("render", root, SCENE, "--trajectories", "cam01_01")


@pytest.mark.usefixtures("earlier_splats")
def test_new_scene_from_earlier_model_has_confidence(generate, root):
    generate("--trajectories", "cam00_00", "--scene", "again")
    assert read_manifest(root).scenes["custom/again"].modalities == DEFAULTS
    assert_valid(root)


@pytest.mark.parametrize("stored_version", [None, 7, reconstruct.METHOD_VERSION])
def test_only_checkpoint_of_current_method_is_resumed(tmp_path, monkeypatch, stored_version):
    cache = SceneCache(tmp_path)
    cache.training_directory.mkdir()
    if stored_version:
        with monkeypatch.context() as patch:
            patch.setattr(reconstruct, "METHOD_VERSION", stored_version)
            reconstruct.discard_outdated_checkpoints(cache)
    for name in ("checkpoint.npz", "cam00.frames"):
        (cache.training_directory / name).touch()
    reconstruct.discard_outdated_checkpoints(cache)
    assert bool(cache.list_checkpoint_paths()) == (stored_version == reconstruct.METHOD_VERSION)
    assert (cache.training_directory / "cam00.frames").exists()
