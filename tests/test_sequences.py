"""Random sequences of commands, manual edits, moves and interruptions, with the invariants that
must hold after each step. REAL4D_TEST_SEQUENCES sets the number of sequences, of which all but two
are marked slow."""

import contextlib
import io
import itertools
import json
import os
import random
import re
import shlex
import shutil
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import Enum

import msgspec
import pytest
import yaml
from datasets import load_dataset
from helpers.rows import assert_rows_match_frames
from helpers.synthetic import (
    insert_card_text,
    read_dataset_files,
    read_manifest_scenes,
    redact_image,
    update_manifest_scene,
    write_scene,
)
from helpers.tiny_run import OPTIONS

from real4d_hf import Real4DDataset, Real4DError
from real4d_hf.cli import main
from real4d_hf.format.modalities import IMAGES, get_default_modalities
from real4d_hf.generation.pipeline import reconstruct
from real4d_hf.generation.pipeline.generate import generate_scenes
from real4d_hf.generation.synthetic.scenes import Room, render_synthetic_capture
from real4d_hf.storage import open_storage
from real4d_hf.storage.integrity import compute_file_digests, find_interrupted_replacements
from real4d_hf.validate import validate_dataset

REPO, SECRET, STEP_COUNT = "org/Real4D", b"a private address", 18
REMEDY_OPTIONS = [("--overwrite",), ("--prune",), ("--history", "keep"), ("--ignore-edits",)]
THREE_STEP_OPTIONS = replace(OPTIONS, preset=msgspec.structs.replace(OPTIONS.preset, steps=3))
SEEDS = [
    pytest.param(seed, marks=() if seed in (3, 5) else pytest.mark.slow)
    for seed in range(int(os.environ.get("REAL4D_TEST_SEQUENCES", "6")))
]

Outcome = Enum("Outcome", "SUCCEEDED REJECTED INTERRUPTED")


class SimulatedKill(BaseException):
    """Unlike `KeyboardInterrupt`, it is raised again by every later rename, so no cleanup runs."""


@dataclass
class ExpectedScene:
    """The manual edits to one scene that commands must preserve."""

    manifest_fields: dict = field(default_factory=dict)
    redacted_images: dict = field(default_factory=dict)  # bytes, by path in the scene


def compute_digests(root, with_photos=True):
    storage = open_storage(root)
    return {
        path: digest
        for trajectory in storage.list_trajectories()
        for path, digest in compute_file_digests(storage, trajectory).items()
        if with_photos or "/photos/" not in path
    }


def read_release(root):
    """Return the files of `root` except the cache and the index, which any run may change."""
    ignored, files = re.compile(r"_scene_cache|metadata\.parquet"), read_dataset_files(root)
    return {path: data for path, data in files.items() if not ignored.search(path)}


def is_swapping(root):
    return bool(find_interrupted_replacements(root))


def is_valid_dataset(root):
    return root is not None and root.exists() and validate_dataset(root).ok


class DatasetStateMachine:
    """A dataset and a model of its expected state. Each command step returns its `Outcome`."""

    def __init__(self, seed, directory, capture, hub, monkeypatch):
        self.rng, self.directory, self.capture, self.hub = (
            random.Random(seed),
            directory,
            capture,
            hub,
        )
        self.monkeypatch, self.counter, self.log = monkeypatch, itertools.count(), []
        self.tree, self.scenes, self.card_sentences = directory / "Real4D", {}, []
        self.open_dataset, self.training_count, self.interrupt_probability = None, 0, 0.3
        self.has_included_photos = False

        write_scene(self.tree, "lab/first", cameras=2, frames=2, size=(24, 32))
        self.scenes["lab/first"] = ExpectedScene()
        if seed % 4 == 3:
            (self.tree / "README.md").write_bytes(SECRET)
        self.run_cli("index", self.tree)
        write_scene(directory / "inner", "lab/inner", cameras=1, frames=1, size=(24, 32))
        self.run_cli("index", directory / "inner")
        self.nested_files = read_dataset_files((directory / "inner").rename(self.tree / "inner"))
        train_model = reconstruct.train_model

        def count_training(*arguments):
            self.training_count += 1
            return train_model(*arguments)

        monkeypatch.setattr(reconstruct, "train_model", count_training)

    # Running commands

    def run_cli(self, *arguments):
        """Run a command, keep its `stderr`, and return whether it succeeded."""
        self.log.append(shlex.join(map(str, arguments)))
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            status = main(list(map(str, arguments)))
        self.stderr = stderr.getvalue()
        return status == 0

    def run_interruptibly(self, action, *arguments, kills_swap=False):
        """Call `action`, which returns whether it succeeded, and maybe interrupt one rename.

        With `kills_swap`, kill it at one of the renames that swap a scene's directories.
        """
        is_interrupted = kills_swap or self.rng.random() < self.interrupt_probability
        interrupt_index = self.rng.randrange(8 if kills_swap else 60) if is_interrupted else -1
        exception = self.rng.choice([SimulatedKill] + [KeyboardInterrupt] * (not kills_swap))
        counter, raised = itertools.count(), []

        def wrap_rename(rename):
            def rename_or_raise(*paths):
                is_counted = not kills_swap or is_swapping(self.tree)
                if SimulatedKill in raised or (is_counted and next(counter) == interrupt_index):
                    raised.append(exception)
                    raise exception
                return rename(*paths)

            return rename_or_raise

        with self.monkeypatch.context() as patch, contextlib.suppress(exception):
            for name in ("replace", "rename"):
                patch.setattr(os, name, wrap_rename(getattr(os, name)))
            succeeded = action(*arguments)
        if raised:
            self.log.append(f"  interrupted by {exception.__name__} at rename {interrupt_index}")
            return Outcome.INTERRUPTED
        return Outcome.SUCCEEDED if succeeded else Outcome.REJECTED

    def run_with_remedies(self, *arguments, output):
        """Run a command, and apply the remedy of each rejection. None may alter `output`."""
        for _ in range(len(REMEDY_OPTIONS) + 2):
            before = compute_digests(output) if is_valid_dataset(output) else {}
            outcome = self.run_interruptibly(self.run_cli, *arguments)
            if outcome is not Outcome.REJECTED:
                return outcome
            self.log.append(f"  {self.stderr.strip()}")
            assert not before or before.items() <= compute_digests(output).items()
            options = [o for o in REMEDY_OPTIONS if o[0] in self.stderr and o[0] not in arguments]
            remedy = re.search(r"`real4d (index [^`]*)`", self.stderr)
            if remedy and "--ignore-edits" not in self.stderr:
                assert self.run_cli(*shlex.split(remedy[1])), self.stderr
                if "--drop-unfinished" in remedy[1]:
                    for path in self.scenes.keys() - read_manifest_scenes(self.tree).keys():
                        self.scenes[path].manifest_fields.clear()  # dropped with the scene
            elif options:
                arguments = (*arguments, *itertools.chain(*options))
            else:
                break
        return Outcome.REJECTED

    # Commands

    def generate_scene(self, name=None, kills_swap=False):
        trajectories = self.rng.sample(["cam00_00", "cam00_01", "cam01_03", "cam03_03"], 2)
        metadata = {"fps": self.rng.choice([None, 8]), "metres_per_unit": self.rng.choice([1, 2])}
        if self.rng.random() < 0.3:
            trajectories[0] = "cam02_02"
            metadata["modalities"] = [*get_default_modalities(), "photos"]
        name = name or self.rng.choice(["room", "hall"])
        overwrite = kills_swap or self.rng.random() < 0.3
        options = replace(THREE_STEP_OPTIONS, scene=name, trajectories=trajectories, **metadata)
        self.log.append(f"generate {name} {trajectories} {metadata} {overwrite=} {kills_swap=}")
        path, training_count = f"custom/{name}", self.training_count
        had_model = any(self.tree.glob("*/*/_scene_cache/reconstruction.json"))
        before, entries = read_release(self.tree / path), read_manifest_scenes(self.tree)

        def run_generate(ignore_edits=False):
            flags = {"overwrite": overwrite, "ignore_edits": ignore_edits}
            try:
                generate_scenes([self.capture], self.tree, options, **flags)
            except Real4DError as error:
                self.log.append(f"  {error}")
                assert read_release(self.tree / path) == before
                can_retry = "Pass --ignore-edits" in error.remedy and not ignore_edits
                return can_retry and run_generate(ignore_edits=True)
            if not ignore_edits:
                self.assert_no_frames_added_to_redacted_scene(path, before)
            return True

        outcome = self.run_interruptibly(run_generate, kills_swap=kills_swap)
        if had_model:
            assert self.training_count == training_count, "a cached model was not reused"
        if outcome is Outcome.REJECTED:
            return outcome
        is_new = path not in self.scenes
        expected = self.scenes.setdefault(path, ExpectedScene())
        if is_swapping(self.tree):  # any command completes the swap
            assert self.run_cli(*self.rng.choice(self.list_recovery_commands(path))), self.stderr
            assert not is_swapping(self.tree)
            assert validate_dataset(self.tree, scenes=[path]).ok
        elif overwrite and outcome is Outcome.INTERRUPTED:
            self.run_cli("index", self.tree)
            is_unchanged = not before or read_release(self.tree / path) == before
            assert is_unchanged or validate_dataset(self.tree, scenes=[path]).ok
        if overwrite:
            expected.redacted_images.clear()
            expected.manifest_fields.pop("license", None)
        if outcome is Outcome.SUCCEEDED:
            entry = read_manifest_scenes(self.tree)[path]
            assert entry["metres_per_unit"] == metadata["metres_per_unit"]
            assert set(trajectories) <= set(entry["trajectories"])
            assert set(metadata.get("modalities", ())) <= set(entry["modalities"])
            splits = [e.get("scene_split") for p, e in entries.items() if self.is_generated(p)]
            if is_new and "test" in splits:  # all generated scenes have one capture
                assert entry["scene_split"] == "test"
        return outcome

    def is_generated(self, path):
        return path in self.scenes and path.startswith("custom/")

    def list_recovery_commands(self, path):
        return [("index", self.tree), ("describe", self.tree, "--scene", path, "--license", "mit")]

    def kill_replacement(self, name=None):
        directories = sorted(self.tree.glob("custom/*/splats"))
        if not directories:
            return None
        name = name or self.rng.choice(directories).parent.name
        return self.generate_scene(name, kills_swap=True)

    def describe_scene(self, path=None):
        paths = sorted({trajectory.scene_path for trajectory in self.list_trajectories()})
        if not paths:
            return None
        path, split = path or self.rng.choice(paths), self.rng.choice(["train", "test"])
        caption = f"Caption {next(self.counter)}"
        arguments = "describe", self.tree, "--scene", path, "--split", split, "--caption", caption
        outcome = self.run_with_remedies(*arguments, output=None)
        fields, expected = {"scene_split": split, "scene_caption": caption}, self.scenes[path]
        if outcome is Outcome.SUCCEEDED:
            expected.manifest_fields |= fields
        elif outcome is Outcome.INTERRUPTED:  # either value is correct
            for name in fields:
                expected.manifest_fields.pop(name, None)
        return outcome

    def export_trajectory(self):
        if not (trajectories := self.list_trajectories()):
            return None
        trajectory, output = self.rng.choice(trajectories), self.directory / "export"
        options = "--format", "nerfstudio", "--trajectories", trajectory.name, "--frames", "0:1"
        arguments = "export", self.tree, trajectory.scene_path, output, *options
        outcome = self.run_with_remedies(*arguments, output=None)
        if outcome is Outcome.SUCCEEDED:
            (frame,) = json.loads((output / "transforms.json").read_text())["frames"]
            expected = (self.tree / IMAGES.get_path(trajectory, 0)).read_bytes()
            assert (output / frame["file_path"]).read_bytes() == expected
        return outcome

    def render_path(self):
        paths = sorted(path for path in self.scenes if (self.tree / path / "splats").exists())
        if not paths:
            return None
        path, seed = self.rng.choice(paths), self.rng.randrange(2)
        arguments = "render", self.tree, path, "--path", "handheld", "--seed", seed
        if self.scenes[path].redacted_images:
            before = read_release(self.tree / path)
            self.run_cli(*arguments)
            self.assert_no_frames_added_to_redacted_scene(path, before)
        outcome = self.run_with_remedies(*arguments, output=self.tree)
        if outcome is Outcome.SUCCEEDED:
            entry = read_manifest_scenes(self.tree)[path]
            assert f"path_handheld_{seed}_000" in entry["trajectories"]
        return outcome

    def pack_tree(self):
        pack = self.directory / "pack"
        outcome = self.run_with_remedies("pack", self.tree, pack, output=pack)
        if outcome is Outcome.SUCCEEDED:
            assert compute_digests(pack) == compute_digests(self.tree)
            assert validate_dataset(pack).ok
            self.assert_card_has_sentences((pack / "README.md").read_text())
        return outcome

    def unpack_tree(self):
        pack, output = self.directory / "pack", self.directory / "unpacked"
        if not is_valid_dataset(pack):
            return None
        outcome = self.run_with_remedies("unpack", pack, output, output=output)
        if outcome is Outcome.SUCCEEDED:
            assert compute_digests(pack).items() <= compute_digests(output).items()
        return outcome

    def upload_tree(self):
        include = self.rng.choice([(), ("--include", "splats"), ("--include", "splats", "photos")])
        self.has_included_photos |= "photos" in include
        outcome = self.run_with_remedies("upload", self.tree, REPO, *include, output=None)
        if outcome is Outcome.SUCCEEDED:
            shutil.rmtree(download := self.directory / "uploaded", ignore_errors=True)
            assert self.run_cli("download", REPO, download), self.stderr
            expected_digests = compute_digests(self.tree, with_photos="photos" in include)
            assert expected_digests.items() <= compute_digests(download).items()
            assert validate_dataset(download).ok
            card = self.hub.repos[REPO].files["README.md"].decode()
            self.assert_card_has_sentences(card)
            licenses = {e["license"] or "other" for e in read_manifest_scenes(download).values()}
            expected = licenses.pop() if len(licenses) == 1 else "other"
            assert yaml.safe_load(card.split("---\n")[1])["license"] == expected
        return outcome

    def download_repository(self):
        if REPO not in self.hub.repos:
            return None
        output = self.directory / "download"
        outcome = self.run_with_remedies("download", REPO, output, output=output)
        if outcome is Outcome.SUCCEEDED:
            assert validate_dataset(output, full=True).ok
            if "Run it again" in self.stderr:  # it completed a download of an older revision
                outcome = self.run_with_remedies("download", REPO, output, output=output)
        if outcome is Outcome.SUCCEEDED:
            for path, data in read_dataset_files(output).items():
                assert "/shards/" not in path or data == self.hub.repos[REPO].files[path]
        return outcome

    def repair_tree(self):
        """Apply the remedies that `validate` prints, which must make any tree valid."""
        for _ in range(4):
            report = validate_dataset(self.tree, full=True)
            quality_kinds = "geometry", "camera"  # the tiny models barely train
            findings = [f for f in report.errors + report.warnings if f.kind not in quality_kinds]
            commands = {m for f in findings for m in re.findall(r"`real4d ([^`]+)`", f.remedy)}
            for command in sorted(commands):
                assert self.run_cli(*shlex.split(command)), self.stderr
            if not commands:
                break
        assert not findings, report.as_text()
        entries = read_manifest_scenes(self.tree)
        row_counts, splits = Counter(), load_dataset(str(self.tree))
        for entry in entries.values():
            split = entry.get("scene_split", "train")
            row_counts[split] += len(entry["trajectories"]) * entry["frames"]
        assert splits.keys() == (+row_counts).keys()
        for split, rows in splits.items():
            assert_rows_match_frames(rows, self.tree, row_counts[split])
        self.scenes = {path: self.scenes[path] for path in entries}
        for path, expected in self.scenes.items():
            assert expected.manifest_fields.items() <= entries[path].items()
        dataset = Real4DDataset(self.tree, (12, 16), split="all")
        self.open_dataset = dataset, dataset[0]

    # Manual edits

    def list_trajectories(self):
        return open_storage(self.tree).list_trajectories()

    def add_scene(self):
        path, source = f"lab/added {next(self.counter)}", self.directory / "new"
        write_scene(source, path, cameras=1, frames=2, size=(24, 32), seed=len(self.log))
        (self.tree / "lab").mkdir(exist_ok=True)
        shutil.move(source / path, self.tree / path)
        self.scenes[path] = ExpectedScene()
        self.log.append(f"add {path}")

    def redact_frame(self):
        if trajectories := self.list_trajectories():
            trajectory = self.rng.choice(trajectories)
            path = IMAGES.get_path(trajectory, 0)
            key = path.removeprefix(f"{trajectory.scene_path}/")
            self.scenes[trajectory.scene_path].redacted_images[key] = redact_image(self.tree / path)
            self.log.append(f"redact {path}")

    def edit_manifest(self):
        if paths := sorted(self.scenes.keys() & read_manifest_scenes(self.tree).keys()):
            path = self.rng.choice(paths)
            fields = {"license": self.rng.choice(["mit", "cc-by-nc-4.0"]), "note": SECRET.decode()}
            update_manifest_scene(self.tree, path, **fields)
            self.scenes[path].manifest_fields |= fields
            self.log.append(f"set {fields} for {path}")

    def edit_card(self):
        if b"# Real4D" in (self.tree / "README.md").read_bytes():
            self.card_sentences.append(f"Sentence {next(self.counter)}.")
            insert_card_text(self.tree, self.card_sentences[-1])
            self.log.append("edit the card")

    def rename_scene(self):
        if paths := sorted({trajectory.scene_path for trajectory in self.list_trajectories()}):
            old_path = self.rng.choice(paths)
            new_path = f"{old_path.partition('/')[0]}/renamed {next(self.counter)}"
            (self.tree / old_path).rename(self.tree / new_path)
            self.scenes[new_path] = self.scenes.pop(old_path)
            self.log.append(f"rename {old_path} to {new_path}")

    def delete_trajectory(self):
        if len(trajectories := self.list_trajectories()) < 2:
            return
        trajectory = self.rng.choice(trajectories)
        scene_path, name = trajectory.scene_path, trajectory.name
        self.log.append(f"delete {trajectory}")
        if sum(other.scene_path == scene_path for other in trajectories) == 1:
            shutil.rmtree(self.tree / scene_path)
            del self.scenes[scene_path]
            return
        for path in list((self.tree / scene_path).glob(f"*/{name}*")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        expected = self.scenes[scene_path]
        expected.redacted_images = {
            p: d for p, d in expected.redacted_images.items() if name not in p
        }

    def move_tree(self):
        (parent := self.directory / f"parent {next(self.counter)}").mkdir()
        self.tree = self.tree.rename(parent / "Real4D")
        self.log.append("move the tree")

    # Invariants

    def assert_card_has_sentences(self, card):
        assert [sentence for sentence in self.card_sentences if sentence not in card] == []

    def assert_no_frames_added_to_redacted_scene(self, path, before):
        if path in self.scenes and self.scenes[path].redacted_images:
            assert read_release(self.tree / path) == before

    def check_invariants(self):
        assert read_dataset_files(self.tree / "inner") == self.nested_files
        for repository in self.hub.repos.values():
            assert not any(SECRET in data for data in repository.files.values())
            assert self.has_included_photos or not any("/photos/" in p for p in repository.files)
        self.assert_card_has_sentences((self.tree / "README.md").read_text())
        for path, expected in self.scenes.items():
            for name, data in expected.redacted_images.items():
                assert (self.tree / path / name).read_bytes() == data
        if self.open_dataset:
            dataset, expected_sample = self.open_dataset
            with contextlib.suppress(Real4DError):  # an open dataset may fail, but never changes
                sample = dataset[0]
                assert (sample["depth"] == expected_sample["depth"]).all()
                assert (sample["c2w"] == expected_sample["c2w"]).all()


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    directory = tmp_path_factory.mktemp("capture")
    render_synthetic_capture(directory, Room(2), (2, 2), (36, 48), 2, 12)
    return directory


@pytest.mark.parametrize("seed", SEEDS)
def test_invariants_hold_and_commands_succeed_after_any_sequence(
    seed, tmp_path, capture, hub, monkeypatch
):
    machine = DatasetStateMachine(seed, tmp_path, capture, hub, monkeypatch)
    steps = [
        *(machine.generate_scene, machine.upload_tree, machine.pack_tree, machine.repair_tree) * 2,
        *(machine.add_scene, machine.redact_frame, machine.edit_manifest, machine.edit_card),
        *(machine.rename_scene, machine.delete_trajectory, machine.move_tree),
        *(machine.unpack_tree, machine.download_repository, machine.render_path),
        *(machine.describe_scene, machine.export_trajectory, machine.kill_replacement),
    ]
    try:
        for step in [*machine.rng.choices(steps, k=STEP_COUNT), machine.repair_tree]:
            step()
            machine.check_invariants()
        # A command that always rejects keeps every invariant, so each must now succeed.
        machine.interrupt_probability = 0
        shutil.rmtree(tmp_path / "unpacked", ignore_errors=True)  # `unpack` never mixes versions
        assert machine.generate_scene("final") is Outcome.SUCCEEDED
        assert machine.describe_scene("custom/final") is Outcome.SUCCEEDED
        assert machine.kill_replacement("final") is Outcome.INTERRUPTED
        entry = read_manifest_scenes(machine.tree)["custom/final"]
        assert machine.scenes["custom/final"].manifest_fields.items() <= entry.items()
        for step in (
            *(machine.render_path, machine.export_trajectory, machine.pack_tree),
            *(machine.unpack_tree, machine.upload_tree, machine.download_repository),
        ):
            assert step() is Outcome.SUCCEEDED
            machine.check_invariants()
    except BaseException as error:
        error.add_note("\n".join(machine.log).replace(f"{tmp_path}/", ""))
        raise
