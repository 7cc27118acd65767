"""Execution of an export plan. The output directory is checked before any file is written."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from rich.filesize import decimal

from real4d_hf.core.arrays import U8
from real4d_hf.core.console import ProgressCallback, escape_unprintable, log_info, show_progress
from real4d_hf.core.errors import Real4DError, UsageError
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.core.writing import fsync_tree, get_free_bytes, write_atomic, write_new_file
from real4d_hf.export.selection import ExportRequest
from real4d_hf.export.views import ExportClip, ExportView
from real4d_hf.format.layout import is_system_file
from real4d_hf.release.path_checks import check_no_symlink, check_not_dataset, check_outside_dataset


@dataclass(frozen=True)
class ExportWriter:
    """Writes files under `directory`, and reports completed steps to `advance_progress`."""

    directory: Path
    advance_progress: ProgressCallback

    def write_file(self, name: str, data: bytes) -> None:
        """Write `data` non-atomically to `name`, which readers must find only through an index."""
        write_new_file(self.directory / name, data)

    def write_png(self, name: str, image: U8) -> None:
        """Write the grayscale or BGR `image` to `name`."""
        import cv2  # slow to import

        self.write_file(name, cv2.imencode(".png", image)[1].tobytes())

    def write_image(self, view: ExportView, name: str, mask_names: Iterable[str]) -> U8:
        """Write the JPEG of `view` to `name` and its mask to `mask_names`, and return its RGB."""
        image = view.read_image()
        self.write_file(name, view.to_jpeg(image))
        for mask_name in mask_names:
            self.write_png(mask_name, view.read_color_mask() * np.uint8(255))
        return image

    def map_steps[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Apply `function` to `items` in threads, and count each item as one step of the plan."""
        results = []
        for result in map_in_threads(function, items):
            results.append(result)
            self.advance_progress(1)
        return results


@dataclass(frozen=True, kw_only=True)
class ExportPlan:
    """The files of an export, by their paths relative to the output directory."""

    data_files: Sequence[str]
    index_files: Sequence[str] = ()
    """Readers find the data files through these. They are deleted first and written last, so that
    an interrupted export cannot be opened."""
    conflict_patterns: Sequence[str] = ()
    """Readers would load files that match these glob patterns as part of the export."""
    clips: Sequence[ExportClip] = ()  # the input
    estimated_bytes: float
    step_count: int
    write_data: Callable[[ExportWriter], Mapping[str, bytes] | None]
    """This function writes `data_files`, and returns the content of `index_files`."""


def check_output_directory(directory: Path, request: ExportRequest) -> None:
    """Raise an error if `directory` is inside the dataset of `request`, or inside any other."""
    root = request.storage.root
    sources = root, root / request.scene  # the scene may be a symlink to another disk
    if any(directory.resolve().is_relative_to(source.resolve()) for source in sources):
        raise UsageError(directory, "is inside the source dataset", "Use a directory outside it.")
    check_not_dataset(directory)
    check_outside_dataset(directory)


def execute_plan(
    plan: ExportPlan, directory: Path, request: ExportRequest, overwrite: bool
) -> list[Path]:
    """Write the files of `plan` under `directory`, and return their paths.

    On failure or Ctrl-C, remove the files that did not exist before, so that a retry can succeed.
    """
    names = [*plan.data_files, *plan.index_files]
    subdirectories = sorted({str(PurePosixPath(name).parent) for name in names})
    for subdirectory in subdirectories:
        check_no_symlink(directory, subdirectory)
        check_output_directory(directory / subdirectory, request)
    paths = [directory / name for name in names]
    existing = set(filter(os.path.lexists, paths))
    _check_conflicts_and_space(plan, directory, existing)
    if existing and not overwrite:
        raise Real4DError(min(existing), "exists", "Use --overwrite, or another output directory.")
    log_info(f"To write: {len(names):,} file(s), about {decimal(round(plan.estimated_bytes))}.")

    for subdirectory in subdirectories:
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    try:
        _write_files(plan, directory, request)
    except BaseException:
        for path in set(paths) - existing:
            path.unlink(missing_ok=True)
        raise
    return paths


def _write_files(plan: ExportPlan, directory: Path, request: ExportRequest) -> None:
    for name in plan.index_files:
        (directory / name).unlink(missing_ok=True)
    with show_progress("Exporting", plan.step_count) as advance:
        index_contents = plan.write_data(ExportWriter(directory, advance)) or {}
    request.storage.check_unchanged(clip.trajectory for clip in plan.clips)
    fsync_tree(directory, plan.data_files)
    for name in plan.index_files:
        write_atomic(directory / name, index_contents[name])


def _check_conflicts_and_space(plan: ExportPlan, directory: Path, existing: set[Path]) -> None:
    matches = {path for pattern in plan.conflict_patterns for path in directory.glob(pattern)}
    if conflicts := [path for path in matches - existing if not is_system_file(path.name)]:
        others = f", with {len(conflicts) - 1:,} more file(s)" if len(conflicts) > 1 else ""
        cause = f"is not part of this export, but readers would load it{others}"
        remedy = "Remove it, or use another output directory."
        raise Real4DError(escape_unprintable(str(min(conflicts))), cause, remedy)
    free_bytes = get_free_bytes(directory) + sum(path.lstat().st_size for path in existing)
    if plan.estimated_bytes > free_bytes:
        required = decimal(round(plan.estimated_bytes))
        cause = f"the export needs about {required}, and {decimal(free_bytes)} is free"
        raise Real4DError(directory, cause, "Free space, or select fewer --frames.")
