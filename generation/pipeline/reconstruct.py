"""The task that trains a scene's model, verifies its depth, tracks motion and writes the splats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from real4d_hf.core.arrays import Size
from real4d_hf.core.console import log_info
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.files import read_optional_file
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.core.writing import write_atomic
from real4d_hf.format.codecs import encode_jpeg
from real4d_hf.format.images import DEPTH_RANGE_PERCENTILES
from real4d_hf.format.splat_file import (
    SplatCamera,
    SplatFile,
    SplatHeader,
    convert_depth_range_to_mm,
)
from real4d_hf.generation.capture.capture import Capture
from real4d_hf.generation.capture.frame_cache import (
    CachedView,
    cache_frames,
    compute_output_intrinsics,
)
from real4d_hf.generation.capture.timeline import FramePairing
from real4d_hf.generation.motion.tracker import estimate_support_and_motion
from real4d_hf.generation.pipeline.color_coverage import evaluate_color_coverage
from real4d_hf.generation.pipeline.cpu_sharing import limit_contention
from real4d_hf.generation.pipeline.scene_cache import (
    METHOD_VERSION,
    CameraOffset,
    ReconstructionRecord,
    SceneCache,
)
from real4d_hf.generation.quality import (
    QualityReport,
    choose_scale,
    measure_quality,
    render_contact_sheet,
)
from real4d_hf.generation.render import open_splats
from real4d_hf.generation.stage_checkpoint import StageCheckpoint
from real4d_hf.generation.stereo.background import InconsistentViewsError
from real4d_hf.generation.train.camera_correction import CameraCorrections
from real4d_hf.generation.train.camera_diagnostics import (
    correct_cameras,
    estimate_coarse_corrections,
    get_camera_warnings,
    measure_unexplained_fraction,
)
from real4d_hf.generation.train.config import PRESETS, TrainingConfig
from real4d_hf.generation.train.hidden_layer import add_hidden_layer
from real4d_hf.generation.train.runner import train_model
from real4d_hf.splats.compression import encode_scene
from real4d_hf.splats.devices import (
    DeviceName,
    choose_device,
    disable_intra_op_threads,
    guard_memory,
)
from real4d_hf.splats.model import GaussianModel
from real4d_hf.splats.model_file import load_model, save_model
from real4d_hf.splats.scene import SplatScene


@dataclass(frozen=True, kw_only=True)
class ReconstructionInputs:
    """Everything that determines a scene's model."""

    capture: Capture
    capture_digest: str
    frames: range  # time steps of the capture
    pairings: Sequence[FramePairing]  # one per camera
    size: Size
    holdout: tuple[str, ...]
    config: TrainingConfig

    def build_recipe(self) -> dict[str, Any]:
        """Return these inputs as they are stored in JSON. A scene never mixes two recipes."""
        preset = next((name for name, config in PRESETS.items() if config == self.config), "custom")
        recipe: dict[str, object] = {
            "capture": self.capture_digest,
            "frames": (self.frames.start, self.frames.stop),
            "size": self.size,
            "holdout": self.holdout,
            "preset": preset,
        }
        if preset == "custom":
            recipe["reconstruction"] = self.config
        if self.capture.origin.any():
            recipe["origin"] = self.capture.origin.tolist()
        return msgspec.json.decode(msgspec.json.encode(recipe), type=dict[str, Any])

    def build_rig(self) -> dict[str, SplatCamera]:
        """Return each camera's calibration at the output size, by name."""
        rig = {}
        for camera in self.capture.cameras:
            intrinsics = compute_output_intrinsics(self.capture, camera, self.size)
            rig[camera.name] = SplatCamera(intrinsics.tolist(), camera.c2w.tolist())
        return rig

    def build_record(self, **results: Any) -> ReconstructionRecord:
        """Return the record of a model with these inputs. `results` are its remaining fields."""
        recipe, rig = self.build_recipe(), self.build_rig()
        return ReconstructionRecord(
            recipe=recipe, frames=len(self.frames), size=self.size, rig=rig, **results
        )


class SplatMetadata(NamedTuple):
    """The fields of a splat header that do not depend on the model."""

    fps: float
    metres_per_unit: float | None
    """None selects the model's `natural_scale`."""
    is_metric: bool
    left_out: dict[str, str]
    """The pairs that the rig check rejects, which are added to those that the header lists."""

    def build_header(self, header: SplatHeader, record: ReconstructionRecord) -> SplatHeader:
        """Return `header` with this metadata and the depth range of `record`."""
        scale = self.metres_per_unit or record.natural_scale
        left_out = header.left_out | self.left_out
        fields = self._replace(metres_per_unit=scale, left_out=left_out)._asdict()
        return msgspec.structs.replace(header, depth_range=record.depth_range, **fields)


class ReconstructTask(NamedTuple):
    inputs: ReconstructionInputs
    cache: SceneCache
    metadata: SplatMetadata


def reconstruct_scene(task: ReconstructTask, device_name: DeviceName) -> None:
    """Complete `task.cache` with a model, and with splats that have `task.metadata`.

    A killed task resumes from its checkpoints. Cached splats are reused, with their header updated.
    """
    inputs, cache, metadata = task
    if cache.has_splats():
        splats = open_splats(cache.splats_path)
        header = metadata.build_header(splats.header, cache.read_record())
        if header != splats.header:
            write_atomic(cache.splats_path, splats.encode_with_header(header))
        return
    with guard_memory(str(inputs.capture.directory)), limit_contention():
        _build_splats(task, choose_device(device_name))


def _build_splats(task: ReconstructTask, device: torch.device) -> None:
    inputs, cache, metadata = task
    cache.splats_path.unlink(missing_ok=True)  # any that exist belong to another model
    views = cache_frames(inputs.capture, inputs.pairings, inputs.size, cache.training_directory)
    training_views = [view for view in views if view.name not in inputs.holdout]
    cached_record = cache.read_record() if cache.has_model() else None
    if cached_record:
        model = load_model(cache.model_path, device)
    else:
        model, camera_results = _train_model(task, training_views, device)
    splats = _verify_and_quantize(task, model, training_views)
    scene = SplatScene(splats, device)
    report = measure_quality(scene, views, inputs.holdout)
    if cached_record:  # released frames depend on its scale and depth range, so those are kept
        record = cached_record
    else:
        record = _build_record(inputs, report, camera_results)
        save_model(cache.model_path, model)
    unexplained = _measure_unexplained(model, training_views, record.corrections)
    has_alpha = any(view.mask_file for view in training_views)
    coverage = evaluate_color_coverage(scene, metadata.left_out, ignores_transparent=has_alpha)
    quality = report.metrics | {
        "unexplained_pct": round(100 * float(np.mean([*unexplained.values()])), 3),
        "verified_pairs_pct": round(100 * coverage.verified_fraction, 3),
    }
    record = msgspec.structs.replace(record, quality=quality, unexplained=unexplained)
    range_mm = convert_depth_range_to_mm(record.depth_range, record.natural_scale)
    sheet_views = _select_sheet_views(views, inputs.holdout)
    sheet = render_contact_sheet(scene, sheet_views, record.natural_scale, range_mm)
    write_atomic(cache.contact_sheet_path, encode_jpeg(sheet))
    cache.write_record(record)
    header = msgspec.structs.replace(splats.header, left_out=coverage.left_out)
    header = metadata.build_header(header, record)
    write_atomic(cache.splats_path, splats.encode_with_header(header))


def _measure_unexplained(
    model: GaussianModel, views: Sequence[CachedView], offsets: dict[str, CameraOffset]
) -> dict[str, float]:
    """Return the fraction of each of `views` that `model` does not explain, by camera name."""

    def measure_view(view: CachedView) -> tuple[str, float]:
        offset = msgspec.structs.asdict(offsets[view.name])
        return view.name, round(measure_unexplained_fraction(model, view, **offset), 5)

    offsets = offsets or estimate_camera_offsets(model, views)
    with disable_intra_op_threads() as thread_count:
        return dict(map_in_threads(measure_view, views, thread_count))


def _open_checkpoint(task: ReconstructTask) -> StageCheckpoint:
    fingerprint = msgspec.json.encode([METHOD_VERSION, task.inputs.build_recipe()])
    return StageCheckpoint(task.cache.training_directory / "notes", fingerprint)


def _train_model(
    task: ReconstructTask, views: Sequence[CachedView], device: torch.device
) -> tuple[GaussianModel, dict[str, Any]]:
    """Return the model trained on `views`, and the record's fields about those cameras."""
    inputs, directory = task.inputs, task.cache.training_directory
    discard_outdated_checkpoints(task.cache)
    try:
        trainer = train_model(views, inputs.config, device, directory, _open_checkpoint(task))
    except InconsistentViewsError as error:
        raise Real4DError(inputs.capture.directory, error.cause, error.remedy) from error
    offsets = get_camera_offsets(trainer.corrections, views)
    results = {"corrections": offsets, "camera_warnings": get_camera_warnings(trainer)}
    return add_hidden_layer(trainer.model, views), results


def discard_outdated_checkpoints(cache: SceneCache) -> None:
    """Delete the training checkpoints that another `METHOD_VERSION` wrote, and record this one."""
    version = str(METHOD_VERSION).encode()
    if read_optional_file(cache.training_method_path) == version:
        return
    if paths := cache.list_checkpoint_paths():
        log_info("Training restarts, because its checkpoint is from another release's method.")
    for path in paths:
        path.unlink()
    write_atomic(cache.training_method_path, version)


def estimate_camera_offsets(
    model: GaussianModel, views: Sequence[CachedView]
) -> dict[str, CameraOffset]:
    """Align `views` with `model`, for cameras whose offsets are not in the model's record."""
    corrections = CameraCorrections(len(views), model.device)
    estimate_coarse_corrections(model, views, corrections)
    return get_camera_offsets(corrections, views)


def get_camera_offsets(
    corrections: CameraCorrections, views: Sequence[CachedView]
) -> dict[str, CameraOffset]:
    """Return the `corrections` of each of `views` in their stored form, by camera name."""
    rotations = (corrections.coarse_rotation + corrections.fine_rotation).tolist()
    return {
        view.name: CameraOffset(
            tuple(rotations[index]),
            int(corrections.frame_lag[index]),
            float(corrections.get_time_offset(index)),
        )
        for index, view in enumerate(views)
    }


def _verify_and_quantize(
    task: ReconstructTask, model: GaussianModel, views: Sequence[CachedView]
) -> SplatFile:
    """Verify `model` against `views`, and return its splats in memory, in capture units.

    The scale and depth range of the file on disk are measured from these splats.
    """
    inputs = task.inputs
    verification, motion = estimate_support_and_motion(
        model, *correct_cameras(model, views), inputs.config.motion_pixels, _open_checkpoint(task)
    )
    data = encode_scene(
        model,
        verification,
        motion,
        frames=len(inputs.frames),
        size=inputs.size,
        rig=inputs.build_rig(),
        holdout=list(inputs.holdout),
        fps=task.metadata.fps,
        metres_per_unit=1,
        is_metric=False,
        depth_range=(model.unit, model.unit),
    )
    return SplatFile(data, str(task.cache.splats_path))


def _build_record(
    inputs: ReconstructionInputs, report: QualityReport, camera_results: dict[str, Any]
) -> ReconstructionRecord:
    if not len(report.depth_samples):
        cause = "its images verify none of the reconstructed depth"
        raise Real4DError(inputs.capture.directory, cause, "Check the calibration, or add cameras.")
    near, far = np.percentile(report.depth_samples, DEPTH_RANGE_PERCENTILES).tolist()
    return inputs.build_record(
        method=METHOD_VERSION,
        depth_range=(near, far),
        natural_scale=choose_scale(report.depth_samples),
        quality=report.metrics,
        **camera_results,
    )


def _select_sheet_views(views: list[CachedView], holdout: Sequence[str]) -> list[CachedView]:
    """Return up to four `holdout` views, or else three of `views` spaced evenly over the rig."""
    holdout_views = [view for view in views if view.name in holdout]
    return holdout_views[:4] or views[:: max(len(views) // 3, 1)][:3]
