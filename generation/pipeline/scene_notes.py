"""The messages that `generate` and `render` print when a scene is complete."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from real4d_hf.core.errors import format_command
from real4d_hf.format.codecs import MAX_DEPTH_MM
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.format.modalities import CONFIDENCE, MOTION
from real4d_hf.generation.calibrate.report import get_camera_page_path
from real4d_hf.generation.pipeline.plan import ScenePlan
from real4d_hf.generation.pipeline.scene_state import SceneFiles
from real4d_hf.storage import Storage


def list_completion_notes(plan: ScenePlan, entry: SceneInfo, root: Path) -> Iterator[str]:
    """Yield the messages on the scene of `plan`, which is complete at `root` as `entry`."""
    files = SceneFiles.from_storage(Storage(root), plan.scene_path)
    yield f"{plan.scene_path} is complete."
    for reason, count in Counter(entry.left_out.values()).items():
        yield f"Excluded {count:,} of the trajectories: each {reason}."
    if entry.left_out and entry.quality.get("verified_pairs_pct") == 0:
        yield (
            "No trajectory has enough verified color, so `supported` selects only the training "
            "cameras' own views. Pass --trajectories all to render the others too."
        )
    yield from _list_upgrade_notes(entry, files)
    if plan.test_scene:
        options = "--scene", plan.scene_path, "--split", "train"
        yield (
            f"It is in the test split, since it shares test data with {plan.test_scene}. "
            f"To train on it, run {format_command('describe', root, *options)}."
        )
    if not entry.is_metric:
        yield f"Not metric: capture units were multiplied by {entry.metres_per_unit or 1:g}."
    elif plan.request and entry.depth_range_mm and entry.depth_range_mm[1] >= MAX_DEPTH_MM:
        yield "Some depth exceeds 65.535 m and is stored as invalid. Check --metres-per-unit."
    if origin := entry.settings.get("origin"):
        yield f"The capture's origin is far from the rig, so positions are relative to {origin}."
    if plan.request and plan.request.estimated_rig:
        yield f"Estimated cameras: {get_camera_page_path(files.cache.rig_path)}"
    if (path := files.cache.contact_sheet_path).exists():
        yield f"Captured image, render, depth and invalid pixels: {path}"


def _list_upgrade_notes(entry: SceneInfo, files: SceneFiles) -> Iterator[str]:
    """Yield at most one message on what a scene from an earlier release lacks."""
    remedy = files.format_upgrade_remedy(entry)
    if count := len(entry.list_unverified_trajectories()):
        yield f"{count:,} trajectories have unverified depth. {remedy}"
    elif CONFIDENCE.name in files.unrenderable:
        yield f"It has no confidence, since an earlier release wrote its splats. {remedy}"
    elif MOTION.name in entry.modalities and files.has_outdated_splats:
        yield f"Its motion is from an earlier, less complete method. {remedy}"
