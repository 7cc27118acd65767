"""`real4d generate`: its output, its updates of an existing scene, and its resumption."""

import errno
import json
import re
import shlex
import shutil
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from datasets import load_dataset
from helpers.synthetic import (
    read_dataset_files,
    read_manifest_scenes,
    redact_image,
    update_manifest_scene,
)
from helpers.tiny_run import OPTIONS, join_process, start_process

from real4d_hf import Real4DDataset, Real4DError, load_frame, load_scene, load_tracks
from real4d_hf.format.checksums import compute_digest
from real4d_hf.format.codecs import decode_depth, decode_jpeg, encode_depth, encode_jpeg
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.manifest import read_manifest
from real4d_hf.format.modalities import get_base_modalities, get_default_modalities
from real4d_hf.generation.pipeline import reconstruct, runner
from real4d_hf.generation.pipeline.generate import generate_scenes
from real4d_hf.generation.pipeline.migrations import list_unrenderable_modalities
from real4d_hf.generation.pipeline.planner import plan_scene
from real4d_hf.generation.pipeline.request import build_request
from real4d_hf.generation.pipeline.scene_state import SceneState
from real4d_hf.generation.render import RenderTask, open_splats, render_trajectory
from real4d_hf.generation.synthetic.scenes import Room, build_room_rig, render_synthetic_capture
from real4d_hf.generation.train import runner as training_runner
from real4d_hf.release.transaction import DatasetTransaction
from real4d_hf.release.writer import write_splats
from real4d_hf.validate import validate_dataset

SCENE, SIZE = "custom/room", (48, 64)
WITH_MOTION = [*get_default_modalities(), "motion"]


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    directory = tmp_path_factory.mktemp("capture") / "room"
    render_synthetic_capture(directory, Room(2), (2, 2), SIZE, 5, 12)
    return directory


@pytest.fixture(scope="module")
def generated(capture, tmp_path_factory):
    """A dataset of `capture` generated with `OPTIONS`. Tests must not change it."""
    run_generate(capture, root := tmp_path_factory.mktemp("generated") / "Real4D")
    return root


@pytest.fixture
def root(generated, tmp_path):
    return shutil.copytree(generated, tmp_path / "Real4D")


@pytest.fixture
def cached_model_root(generated, tmp_path):
    """A root without any scene, from which `generate` reuses the model of `generated`."""
    cache = Path("lab/source/_scene_cache")
    shutil.copytree(generated / SCENE / cache.name, tmp_path / "output" / cache)
    return tmp_path / "output"


@pytest.fixture
def no_training(generated, monkeypatch):
    monkeypatch.delattr(reconstruct, "train_model")


def run_generate(capture, root, *, overwrite=False, recheck=False, ignore_edits=False, **changes):
    """Generate `capture` into `root`, with `changes` to `OPTIONS`."""
    flags = {"overwrite": overwrite, "recheck": recheck, "ignore_edits": ignore_edits}
    generate_scenes([capture], root, replace(OPTIONS, **changes), **flags)


def plan_entry(capture, root, *, overwrite=False, **changes):
    """Return the manifest entry that `run_generate` would write, without running its tasks."""
    request = build_request(capture, root, replace(OPTIONS, **changes))
    state = SceneState(DatasetTransaction(root, [request.scene_path]), request.scene_path)
    return plan_scene(replace(request, overwrite=overwrite), state).entry


def copy_with_new_digests(capture, directory):
    """Return a copy of `capture` in `directory` that shares no video with it."""
    for path in shutil.copytree(capture, directory).glob("*.mp4"):
        path.write_bytes(path.read_bytes() + b"\0\0\0\x08free")  # an empty MP4 box
    return directory


def read_release(directory):
    files = read_dataset_files(directory)
    return {path: data for path, data in files.items() if "_scene_cache" not in path}


def read_modality(root, name):
    return read_dataset_files(root / SCENE / name)


def assert_valid(root):
    report = validate_dataset(root, full=True)
    assert report.ok, report.as_text()


def record_rendered_names(monkeypatch, interrupt_at=None):
    """Return a list of the trajectories that get rendered. Raise at the name `interrupt_at`."""
    names = []

    def render_and_record(task, *arguments):
        if task.trajectory.name == interrupt_at:
            raise KeyboardInterrupt
        names.append(task.trajectory.name)
        render_trajectory(task, *arguments)

    monkeypatch.setattr(runner, "render_trajectory", render_and_record)
    return names


# New scenes


def test_output_is_valid_and_loadable(generated):
    assert_valid(generated)
    assert len(load_dataset(str(generated))["train"]) == 15
    intrinsics, poses = build_room_rig(2, 2, SIZE)
    first, last = (load_frame(generated, SCENE, "cam02_01", frame) for frame in (1, 5))
    assert np.allclose([first.c2w, last.c2w], poses[[2, 1]])
    assert np.allclose(last.intrinsics, intrinsics)
    assert (last.time, last.image_name, last.is_metric) == (4 / 12, "cam02", True)
    expected_depth = Room(2).render_view(intrinsics, poses[1], SIZE, last.time)[1]
    is_valid = last.depth > 0
    assert is_valid.mean() > 0.2
    assert np.median(np.abs(last.depth / expected_depth - 1)[is_valid]) < 0.05
    assert last.valid_depth == pytest.approx(is_valid.mean(), abs=1e-3)
    assert (generated / SCENE / "_scene_cache/contact_sheet.jpg").exists()


def test_manifest_contains_no_local_path(capture, generated):
    manifest = (generated / "dataset_manifest.json").read_text()
    assert str(capture.parent) not in manifest
    assert json.loads(manifest)["format_version"] == 1


def test_splats_reproduce_released_frames(generated):
    scene = load_scene(generated, SCENE)
    for name, frame in (("cam00_00", 1), ("cam02_01", 3), ("cam00_03", 5)):
        expected = load_frame(generated, SCENE, name, frame)
        actual = scene.render(expected.intrinsics, expected.c2w, frame=frame)
        assert (actual.depth_mm == expected.depth_mm).all()
        assert (decode_jpeg(encode_jpeg(actual.image), "") == expected.image).all()
        assert (actual.time, actual.valid_depth) == (expected.time, expected.valid_depth)


def test_unknown_scale_applies_to_depth_and_poses(capture, generated, tmp_path):
    capture, output = shutil.copytree(capture, tmp_path / "room"), tmp_path / "output"
    poses_bounds = np.load(capture / "poses_bounds.npy")
    poses_bounds[:, [3, 8, 13]] *= 100
    np.save(capture / "poses_bounds.npy", poses_bounds)
    run_generate(
        capture,
        output,
        metres_per_unit=None,
        frames=(2, 3),
        trajectories=["all"],
        holdout=["cam03"],
    )
    entry = read_manifest(output).scenes[SCENE]
    assert (entry.metres_per_unit, entry.is_metric, len(entry.trajectories)) == (0.01, False, 4)
    metric_names = {"heldout_psnr", "heldout_ssim", "depth_agreement_pct", "valid_depth_pct"}
    assert metric_names <= entry.quality.keys()
    actual = load_frame(output, SCENE, "cam00_00", 1)
    expected = load_frame(generated, SCENE, "cam00_00", 3)
    is_valid = (actual.depth > 0) & (expected.depth > 0)
    assert np.allclose(actual.c2w, expected.c2w)
    assert np.median(actual.depth[is_valid] / expected.depth[is_valid]) == pytest.approx(
        1, abs=0.05
    )


def test_two_threads_reproduce_output_regardless_of_holdout_images(capture, tmp_path, request):
    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(2)
    capture, outputs = shutil.copytree(capture, tmp_path / "room"), [tmp_path / "a", tmp_path / "b"]
    config = msgspec.structs.replace(OPTIONS.preset, steps=10)
    for output in outputs:
        run_generate(capture, output, preset=config, holdout=["cam03"], trajectories=["cam03_03"])
        shutil.copy(capture / "cam00.mp4", capture / "cam03.mp4")
    assert_valid(outputs[0])
    assert read_modality(outputs[0], "images") == read_modality(outputs[1], "images")


def test_insufficient_disk_space_is_rejected(capture, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(Real4DError, match=r"1\.0 kB is free"):
        run_generate(capture, tmp_path / "output")
    assert not (tmp_path / "output").exists()


def test_camera_that_would_fail_validation_is_rejected(capture, tmp_path):
    capture = shutil.copytree(capture, tmp_path / "room")
    poses_bounds = np.load(capture / "poses_bounds.npy")
    poses_bounds[1, 14] = 0.9  # a normalized focal length
    np.save(capture / "poses_bounds.npy", poses_bounds)
    with pytest.raises(Real4DError, match=r"cam01\.mp4, the focal lengths"):
        run_generate(capture, tmp_path / "output")
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(
    "option",
    [
        ["--frames", "9:3"],
        ["--downscale", "0"],
        ["--scene", "../x"],
        ["--preset", "best"],
        ["--license", ""],
    ],
)
def test_invalid_option_exits_with_status_2(capture, cli, tmp_path, option):
    assert option[0] in cli("generate", capture, "--out", tmp_path, *option, status=2)


def test_render_task_needs_only_intact_splats(root):
    def render_pair(name):
        task = RenderTask(
            root=root,
            trajectory=Trajectory.from_scene_path(SCENE, name),
            modalities=("images",),
            splats_path=splats_path,
            counts_path=root / "counts.json",
        )
        render_trajectory(task, "cpu")

    splats_path, images = root / SCENE / "splats/scene.npz", root / SCENE / "images"
    render_pair("cam00_01")
    expected = (images / "cam00_00/cam00_00_000001.jpg").read_bytes()
    assert (images / "cam00_01/cam00_01_000001.jpg").read_bytes() == expected
    splats_path.write_bytes(splats_path.read_bytes()[:-99])
    with pytest.raises(Real4DError, match=r"splats/scene\.npz: is not a"):
        render_pair("cam00_02")


# Failures, kills and concurrent runs


@pytest.mark.usefixtures("no_training")
def test_full_disk_fails_one_scene_and_rerun_completes_it(
    capture, generated, cached_model_root, tmp_path, monkeypatch
):
    captures, output = [capture, shutil.copytree(capture, tmp_path / "copy")], cached_model_root
    write_bytes = Path.write_bytes

    def write_until_full(path, data):
        if "room/depths/cam00_03/cam00_03_000004" in str(path):
            write_bytes(path, data[:99])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        with pytest.raises(Real4DError, match=r"(?s)1 of 2 .*custom/room.*No space"):
            generate_scenes(captures, output, OPTIONS)
    assert validate_dataset(output, scenes=["copy"]).ok
    assert "unfinished" in validate_dataset(output).as_text()
    rendered_names = record_rendered_names(monkeypatch)
    generate_scenes(captures, output, OPTIONS)
    assert rendered_names == ["cam00_03", "cam02_01"]
    assert read_release(output / SCENE) == read_release(generated / SCENE)


def test_concurrent_runs_add_different_scenes_but_lock_each(capture, cached_model_root, tmp_path):
    output = cached_model_root
    captures = [shutil.copytree(capture, tmp_path / name) for name in "ab"]
    processes = [start_process(run_generate, directory, output) for directory in captures]
    assert list(map(join_process, processes)) == [0, 0]
    assert list(read_manifest(output).scenes) == ["custom/a", "custom/b"]
    assert_valid(output)
    with DatasetTransaction(output, ["custom/a"]), pytest.raises(Real4DError, match="another"):
        run_generate(captures[0], output, overwrite=True)
    assert validate_dataset(output).ok


@pytest.mark.usefixtures("generated")
@pytest.mark.parametrize("kill_count", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_killed_run_resumes_to_identical_release(capture, tmp_path, monkeypatch, kill_count):
    monkeypatch.setattr(training_runner, "CHECKPOINT_INTERVAL_SECONDS", 0.1)
    start = time.monotonic()
    assert (
        join_process(start_process(run_generate, capture, expected := tmp_path / "expected")) == 0
    )
    duration, rng, unfinished_count = time.monotonic() - start, np.random.default_rng(0), 0
    for index in range(kill_count):
        output, timeout = tmp_path / str(index), duration * (index + rng.random()) / kill_count
        join_process(start_process(run_generate, capture, output), timeout)
        if validate_dataset(output).ok:
            assert read_release(output / SCENE) == read_release(expected / SCENE)
        else:
            unfinished_count += 1
        run_generate(capture, output)
        assert_valid(output)
        assert read_release(output) == read_release(expected)
    assert unfinished_count >= 0.3 * kill_count


def test_splats_have_final_metadata_when_first_written(capture, tmp_path, monkeypatch):
    def interrupt_run(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "commit_reconstruction", interrupt_run)
    with pytest.raises(KeyboardInterrupt):
        run_generate(capture, tmp_path, frames=(0, 1), trajectories=["none"], metres_per_unit=3)
    cache = tmp_path / SCENE / "_scene_cache"
    header = open_splats(cache / "scene.npz").header
    assert (header.fps, header.metres_per_unit, header.is_metric) == (12, 3, True)
    assert [*header.depth_range] == json.loads((cache / "reconstruction.json").read_text())[
        "depth_range"
    ]


def test_failed_replacement_leaves_old_scene_intact(capture, root, monkeypatch):
    def inject_nan(model, *_):
        model.static["means"].data[0, 0] = np.nan

    before = read_dataset_files(root)
    monkeypatch.setattr(training_runner, "estimate_coarse_corrections", inject_nan)
    with pytest.raises(Real4DError, match="not finite"):
        run_generate(capture, root, frames=(0, 1), trajectories=["cam00_00"], overwrite=True)
    assert read_dataset_files(root) == before
    assert_valid(root)


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(("fps", "first_rendered"), [(8, "cam00_03"), (6, "cam00_00")])
def test_interrupted_replacement_keeps_only_frames_with_same_settings(
    capture, root, monkeypatch, fps, first_rendered
):
    before = read_dataset_files(root)
    record_rendered_names(monkeypatch, interrupt_at="cam00_03")
    with pytest.raises(KeyboardInterrupt):
        run_generate(capture, root, fps=8)
    assert read_dataset_files(root) == before
    rendered_names = record_rendered_names(monkeypatch)
    run_generate(capture, root, fps=fps)
    assert rendered_names[0] == first_rendered
    assert load_frame(root, SCENE, "cam00_00", 2).time == pytest.approx(1 / fps)
    assert_valid(root)


@pytest.mark.parametrize("name", ["model.npz", "scene.npz"])
def test_corrupt_cache_file_is_reported(capture, root, name):
    np.savez(root / SCENE / "_scene_cache" / name, format_version=1)
    with pytest.raises(Real4DError, match=name):
        run_generate(capture, root, trajectories=["cam01_01"])


# Updates of an existing scene


@pytest.mark.usefixtures("no_training")
def test_trajectories_are_added_without_training(capture, root):
    before = read_modality(root, "images")
    run_generate(capture, root, trajectories=["cam01_01", "cam00_00"])
    assert before.items() < read_modality(root, "images").items()
    assert_valid(root)
    assert len(load_dataset(str(root))["train"]) == 20


def test_different_recipe_requires_overwrite(capture, root, tmp_path):
    before, other_capture = read_dataset_files(root), shutil.copytree(capture, tmp_path / "room")
    shutil.copy(other_capture / "cam00.mp4", other_capture / "cam01.mp4")
    with pytest.raises(Real4DError, match=r"frames was.*--overwrite"):
        run_generate(capture, root, frames=(0, 3))
    with pytest.raises(Real4DError, match=r"capture was.*--overwrite"):
        run_generate(other_capture, root)
    assert read_dataset_files(root) == before
    run_generate(capture, root, frames=(0, 3), trajectories=["cam01_02"], overwrite=True)
    assert_valid(root)
    assert len(list(root.rglob("*.png"))) == 6  # depth and confidence


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("overwrite", [False, True])
def test_metadata_change_reuses_model(capture, root, overwrite):
    before = load_frame(root, SCENE, "cam00_03", 5)
    update_manifest_scene(root, SCENE, filmed_by="our lab")
    run_generate(capture, root, fps=8, metres_per_unit=2, license="mit", overwrite=overwrite)
    run_generate(capture, root, metres_per_unit=None, trajectories=["cam01_01"])
    run_generate(capture, root, scene="kitchen", trajectories=["cam00_00"])
    after, entry = load_frame(root, SCENE, "cam00_03", 5), read_manifest_scenes(root)[SCENE]
    assert (after.time, after.is_metric) == (0.5, True)
    assert (after.image == before.image).all()
    assert np.abs(after.depth - 2 * before.depth).max() < 0.002
    assert np.allclose(after.c2w[:3, 3], 2 * before.c2w[:3, 3])
    assert (entry["license"], entry["filmed_by"]) == ("mit", "our lab")
    assert_valid(root)


@pytest.mark.parametrize("edit", ["edited", "accepted", "added"])
def test_metadata_change_is_rejected_after_manual_edit(capture, root, cli, edit):
    if edit == "added":
        (root / SCENE / "video/cam00_00_normals.mp4").write_bytes(b"user data")
    else:
        redact_image(root / SCENE / "images/cam00_00/cam00_00_000002.jpg")
    if edit == "accepted":
        cli("index", root, "--accept-edits")
    before = read_dataset_files(root)
    with pytest.raises(Real4DError, match=r"cam00_00.*manually"):
        run_generate(capture, root, fps=8)
    assert read_dataset_files(root) == before


@pytest.mark.usefixtures("no_training")
def test_edited_capture_is_written_again_only_with_ignore_edits(capture, root, cli, tmp_path):
    redact_image(root / SCENE / "images/cam00_00/cam00_00_000002.jpg")
    cli("index", root, "--accept-edits")
    before = read_dataset_files(root)
    for changes in (
        {"trajectories": ["cam00_01"]},
        {"modalities": [*get_default_modalities(), "photos"]},
        {"overwrite": True},
        {"scene": "again", "frames": (1, 3)},
    ):
        with pytest.raises(Real4DError, match=r"custom/room.*cam00_00.*--ignore-edits"):
            run_generate(capture, root, **changes)
    assert read_dataset_files(root) == before
    other_capture = copy_with_new_digests(capture, tmp_path / "room")
    assert not plan_entry(other_capture, root, overwrite=True).edited
    run_generate(capture, root, trajectories=["cam00_01"], ignore_edits=True)
    assert read_manifest(root).scenes[SCENE].edited == ["cam00_00"]


@pytest.mark.usefixtures("no_training")
def test_unaccepted_change_blocks_extension_but_not_overwrite(capture, root):
    path = root / SCENE / "images/cam00_00/cam00_00_000002.jpg"
    expected = path.read_bytes()
    redact_image(path)
    with pytest.raises(Real4DError, match=r"cam00_00_000002.*--ignore-edits"):
        run_generate(capture, root, trajectories=["cam00_01"])
    run_generate(capture, root, overwrite=True)
    assert path.read_bytes() == expected


@pytest.mark.usefixtures("no_training")
def test_capture_of_test_scene_stays_out_of_train(capture, root, cli, tmp_path, capsys):
    assert plan_entry(capture, root, scene="again").split is None
    cli("describe", root, "--scene", SCENE, "--split", "test")
    recalibrated = shutil.copytree(capture, tmp_path / "recalibrated")
    poses_bounds = np.load(capture / "poses_bounds.npy")
    poses_bounds[:, [3, 8, 13]] *= 2
    np.save(recalibrated / "poses_bounds.npy", poses_bounds)
    changes = {"frames": (1, 3), "downscale": 1.2, "preset": "draft"}
    assert plan_entry(recalibrated, root, **changes).split == "test"
    other_capture = copy_with_new_digests(capture, tmp_path / "other")
    assert plan_entry(other_capture, root).split is None
    assert plan_entry(other_capture, root, scene="room", overwrite=True).split == "test"

    run_generate(capture, root, scene="again", trajectories=["none"])
    assert read_manifest(root).scenes["custom/again"].split == "test"
    cli(*shlex.split(re.search(r"`real4d\s([^`]*)`", capsys.readouterr().err)[1]))
    run_generate(capture, root, scene="again", trajectories=["none"], overwrite=True)
    assert read_manifest(root).scenes["custom/again"].split == "train"


def test_scene_that_trains_on_held_out_camera_is_in_test(capture, root):
    settings = read_manifest_scenes(root)[SCENE]["settings"]
    update_manifest_scene(root, SCENE, settings=settings | {"holdout": ["cam03"]})
    assert plan_entry(capture, root, scene="again").split == "test"
    assert plan_entry(capture, root, scene="again", holdout=["cam03"]).split is None


@pytest.mark.parametrize("directory_name", ["splats", "_scene_cache"])
def test_splats_with_another_digest_are_rejected(capture, root, cli, directory_name):
    splats = open_splats(path := root / SCENE / directory_name / "scene.npz")
    assert read_manifest(root).scenes[SCENE].splats_sha256 == compute_digest(path.read_bytes())
    data = splats.encode_with_header(msgspec.structs.replace(splats.header, is_metric=False))
    if directory_name == "splats":
        write_splats(root, SCENE, data)
        with pytest.raises(Real4DError, match="splats_sha256"):
            run_generate(capture, root, trajectories=["cam01_01"])
    else:
        shutil.rmtree(root / SCENE / "splats")
        path.write_bytes(data)
    assert "splats_sha256" in cli("render", root, SCENE, status=1)


@pytest.mark.usefixtures("no_training")
def test_splats_only_scene_is_protected_and_extended(capture, generated, cached_model_root):
    run_generate(capture, output := cached_model_root, trajectories=["none"])
    assert_valid(output)
    assert not list(output.rglob("*.png"))
    assert read_modality(output, "splats") == read_modality(generated, "splats")
    with pytest.raises(Real4DError, match="generated differently"):
        run_generate(capture, output, frames=(0, 3))
    run_generate(capture, output)
    assert read_release(output / SCENE) == read_release(generated / SCENE)


@pytest.mark.usefixtures("no_training")
def test_modalities_are_added_but_never_dropped(capture, generated, cached_model_root):
    run_generate(capture, output := cached_model_root, modalities=["depths"])
    run_generate(capture, output, trajectories=["cam00_00"])
    assert read_manifest_scenes(output)[SCENE]["modalities"] == ["depths"]
    assert_valid(output)
    assert not (output / SCENE / "splats").exists()
    with pytest.raises(Real4DError, match="has depths, which --modalities omits"):
        run_generate(capture, output, modalities=["images"])
    run_generate(capture, output, modalities=get_default_modalities())
    assert read_release(output / SCENE) == read_release(generated / SCENE)
    assert read_manifest_scenes(output) == read_manifest_scenes(generated)


def test_scale_change_applies_to_camera_paths(capture, root, cli):
    cli("render", root, SCENE, "--path", "dolly")
    before = load_frame(root, SCENE, "path_dolly_0_000", 5)
    run_generate(capture, root, metres_per_unit=2)
    after = load_frame(root, SCENE, "path_dolly_0_000", 5)
    assert np.allclose(after.c2w[:3, 3], 2 * before.c2w[:3, 3])
    assert np.abs(after.image - before.image.astype(int)).mean() < 0.1


def test_motion_is_added_and_follows_scale_change(capture, root, monkeypatch):
    def generate_and_load(**changes):
        run_generate(capture, root, **changes)
        assert_valid(root)
        frame = load_frame(root, SCENE, "cam02_01", 2, modalities=["motion"])
        return frame, load_tracks(root, SCENE, "cam02_01")

    monkeypatch.delattr(reconstruct, "estimate_support_and_motion")
    frame, tracks = generate_and_load(modalities=WITH_MOTION)
    scaled_frame, scaled_tracks = generate_and_load(metres_per_unit=2)
    assert tracks.visible.any()
    assert np.allclose(scaled_tracks.points, 2 * tracks.points, 0, 1e-3)
    is_valid = frame.flow_valid & scaled_frame.flow_valid
    assert is_valid.mean() > 0.2
    assert np.abs(scaled_frame.flow - frame.flow)[is_valid].max() < 0.05


# Scenes from earlier releases


@pytest.mark.usefixtures("no_training")
def test_version_1_record_is_migrated_without_training(capture, root, generated):
    entry = read_manifest_scenes(root)[SCENE]
    fields = ("metres_per_unit", "depth_range_mm", "quality", "camera_warnings")
    record = {"format_version": 1} | {name: entry[name] for name in fields}
    (root / SCENE / "_scene_cache/reconstruction.json").write_text(json.dumps(record))
    (root / SCENE / "camera_params/cam00_03.json").unlink()
    run_generate(capture, root)
    assert read_release(root / SCENE) == read_release(generated / SCENE)
    assert read_manifest_scenes(root)[SCENE] == entry


def downgrade_to_unverified(root):
    """Rewrite the scene as the first release did: dense depth, no splats, no valid fractions."""
    scene = root / SCENE
    (scene / "_scene_cache/scene.npz").unlink()
    shutil.rmtree(scene / "splats")
    shutil.rmtree(scene / "checksums")
    shutil.rmtree(scene / "confidence")
    for path in scene.glob("camera_params/*.json"):
        entries = json.loads(path.read_text())
        entries = [{k: e[k] for k in e if not k.startswith("valid_")} for e in entries]
        path.write_text(json.dumps(entries))
    for path in scene.glob("depths/*/*.png"):
        path.write_bytes(encode_depth(decode_depth(path.read_bytes(), "").clip(min=2000)))
    manifest = json.loads((root / "dataset_manifest.json").read_text())
    del manifest["scenes"][SCENE]["valid_depth"], manifest["scenes"][SCENE]["splats_sha256"]
    manifest["scenes"][SCENE]["modalities"] = get_base_modalities()
    (root / "dataset_manifest.json").write_text(json.dumps(manifest))


@pytest.mark.usefixtures("no_training")
def test_unverified_scene_is_extended_and_then_rechecked(capture, root, generated, cli):
    downgrade_to_unverified(root)
    cli("index", root)
    model_path = root / SCENE / "_scene_cache/model.npz"
    old_depths, old_model = read_modality(root, "depths"), model_path.read_bytes()
    run_generate(capture, root, trajectories=["cam01_01"])
    assert old_depths.items() < read_modality(root, "depths").items()
    assert 0.3 < (load_frame(root, SCENE, "cam01_01", 1).depth > 0).mean() < 1
    assert read_manifest(root).scenes[SCENE].list_unverified_trajectories() == OPTIONS.trajectories
    assert read_modality(root, "splats") == read_modality(generated, "splats")
    assert "--recheck" in cli("info", root)
    assert "--recheck" in cli("validate", root)

    run_generate(capture, root, trajectories=["supported"], downscale=1.2, recheck=True)
    entry = read_manifest(root).scenes[SCENE]
    assert not entry.list_unverified_trajectories()
    assert len(entry.trajectories) == 4
    assert model_path.read_bytes() == old_model
    assert read_modality(generated, "depths").items() < read_modality(root, "depths").items()
    assert_valid(root)
    assert "--recheck" not in cli("info", root)


def test_recheck_requires_existing_scene(capture, root, tmp_path):
    with pytest.raises(Real4DError, match="does not exist"):
        run_generate(capture, tmp_path / "missing", recheck=True)
    with pytest.raises(Real4DError, match="no finished trajectory"):
        run_generate(capture, root, scene="other", recheck=True)
    assert not (tmp_path / "missing").exists()
    assert list(read_manifest_scenes(root)) == [SCENE]


def remove_motion_from_splats(root):
    """Rewrite the scene's splats as release 0.3.0 stored them."""
    edit_splat_header(root, track_count=None, node_counts=[], motion_version=0)


def edit_splat_header(root, **changes):
    splats = open_splats(path := root / SCENE / "_scene_cache/scene.npz")
    header = msgspec.structs.replace(splats.header, **changes)
    path.write_bytes(splats.encode_with_header(header))
    write_splats(root, SCENE, path.read_bytes())
    update_manifest_scene(root, SCENE, splats_sha256=None)


@pytest.mark.usefixtures("no_training")
def test_splats_without_motion_require_recheck(capture, root, generated, cli):
    remove_motion_from_splats(root)
    before = read_dataset_files(root)
    render_arguments = "render", root, SCENE, "--modalities", *WITH_MOTION
    assert "--recheck" in cli(*render_arguments, status=1)
    for request_motion in (
        lambda: run_generate(capture, root, modalities=WITH_MOTION),
        lambda: load_scene(root, SCENE).tracks(),
        lambda: load_scene(root, SCENE).render(np.eye(3), np.eye(4), modalities="motion"),
        lambda: Real4DDataset(root, render=True, modalities=["motion"]),
    ):
        with pytest.raises(Real4DError, match=r"no motion.*--recheck"):
            request_motion()
    assert read_dataset_files(root) == before
    run_generate(capture, root, trajectories=["cam01_01"])
    assert list_unrenderable_modalities(root / SCENE / "splats/scene.npz") == {"motion"}

    run_generate(capture, root, recheck=True)
    assert read_modality(root, "splats") == read_modality(generated, "splats")
    cli(*render_arguments)
    assert_valid(root)
    assert len(list(root.rglob("*_tracks.npz"))) == 4


@pytest.mark.usefixtures("no_training")
def test_only_recheck_replaces_motion_of_earlier_method(capture, root, generated):
    edit_splat_header(root, motion_version=0)
    run_generate(capture, root, trajectories=["cam01_01"])
    assert open_splats(root / SCENE / "splats/scene.npz").header.motion_version == 0
    run_generate(capture, root, recheck=True)
    assert read_modality(root, "splats") == read_modality(generated, "splats")


@pytest.mark.usefixtures("no_training")
def test_overwrite_estimates_missing_motion(capture, root):
    remove_motion_from_splats(root)
    run_generate(capture, root, modalities=WITH_MOTION, overwrite=True)
    assert load_tracks(root, SCENE, "cam00_03").visible.any()
