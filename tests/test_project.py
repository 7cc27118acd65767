"""Tests of the scripts, the version, and the examples in the docs."""

import functools
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import tyro

from real4d_hf.cli import COMMANDS
from real4d_hf.release.writer import write_splats

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def test_release_scripts_run_and_report_missing_package(tree, cli):
    cli("index", tree)
    run_process = functools.partial(subprocess.run, cwd=tree, capture_output=True, text=True)
    load_command = [sys.executable, "scripts/load_frame.py", ".", "custom/room", "cam00_01", "4"]
    assert "100.0% valid" in run_process(load_command, check=True).stdout
    validate_command = [sys.executable, "scripts/validate_dataset.py", ".", "--full"]
    assert "OK: 48 frames" in run_process(validate_command, check=True).stdout
    for result in (
        run_process([sys.executable, "-ES", "scripts/load_frame.py"]),
        run_process([sys.executable, "-ES", "scripts/validate_dataset.py"]),
        run_process(["/bin/bash", "scripts/upload_to_hf.sh"], env={"PATH": ""}),
    ):
        assert result.returncode == 1
        assert "pip install" in result.stderr
        assert "Traceback" not in result.stderr


def test_version_matches_latest_changelog_entry(cli):
    latest_version = re.search(
        r"^## (.*)", (REPOSITORY / "CHANGELOG.md").read_text(), re.MULTILINE
    )[1]
    assert cli("--version") == f"real4d {latest_version}\n"


def test_help_joins_docstring_lines(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    assert "at most four for points" in cli("export", "--help")


def test_missing_extra_reports_install_command(shared_tree):
    program = (
        "import sys; sys.modules['viser'] = None; from real4d_hf.cli import main;"
        "sys.exit(main(['view', sys.argv[1]]))"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, shared_tree], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "pip install '.[viewer]'" in result.stderr


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "CHANGELOG.md"], ids=lambda page: page.name)
def test_doc_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_doc_examples_run_and_commands_parse(page, tmp_path, cli, hub, monkeypatch):
    from helpers.captures import write_llff_capture
    from helpers.motion import RoomMotion
    from helpers.splats import build_tiny_splats
    from helpers.synthetic import write_scene

    text, scope = page.read_text(), {"__name__": "__main__"}

    for line in re.findall(r"^real4d (.*)", text.replace("\\\n", " "), re.MULTILINE):
        command, *arguments = shlex.split(line, comments=True)
        assert command in COMMANDS
        tyro.cli(
            build_no_op(import_module(f"real4d_hf.cli.{command.replace('-', '_')}").run_command),
            args=arguments,
        )

    monkeypatch.chdir(tmp_path)
    if examples := re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        motion = RoomMotion if page.stem == "motion" else None
        for seed, path in enumerate(("demo/room", "demo/hall")):
            write_scene(
                tmp_path / "Real4D",
                path,
                frames=8,
                size=(24, 32),
                seed=seed,
                motion=motion,
                confidence=True,
            )
            write_splats(tmp_path / "Real4D", path, build_tiny_splats(8, (24, 32), seed=seed))
        cli("index", "Real4D")
        if "org/Real4D" in "".join(examples):
            cli("upload", "Real4D", "org/Real4D")
        if "_processed" in text:
            cli(
                "process-n3dv",
                write_llff_capture(tmp_path / "coffee_martini", ["1.mp4", "2.mp4"]),
                "--out",
                "processed",
                "--count",
                2,
            )
    for example in examples:
        exec(example, scope)


def build_no_op(function):
    return functools.wraps(function)(lambda *arguments, **options: None)
