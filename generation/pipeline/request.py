"""The request of `real4d generate` for one scene, validated against its capture."""

import hashlib
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from real4d_hf.core.arrays import Array, Size
from real4d_hf.core.console import log_info, show_progress
from real4d_hf.core.errors import Real4DError
from real4d_hf.format import layout
from real4d_hf.format.camera_files import find_camera_errors
from real4d_hf.format.checksums import compute_digest
from real4d_hf.format.codecs.limits import MAX_PIXELS
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.format.modalities import get_default_modalities
from real4d_hf.format.sources import (
    CUSTOM_SUBSET,
    RELEASE_FPS,
    RELEASE_FRAMES,
    SourceDataset,
    find_source_by_scene,
)
from real4d_hf.format.splat_file import MAX_SIDE
from real4d_hf.generation.calibrate import client, read_capture, report
from real4d_hf.generation.capture.capture import Capture
from real4d_hf.generation.capture.discovery import open_frame_source
from real4d_hf.generation.capture.formats import rig_json
from real4d_hf.generation.capture.frame_cache import compute_output_intrinsics
from real4d_hf.generation.capture.reader import UncalibratedError
from real4d_hf.generation.capture.timeline import FramePairing, Timeline, is_present
from real4d_hf.generation.pipeline.options import (
    GenerateOptions,
    parse_modalities,
    parse_trajectories,
)
from real4d_hf.generation.pipeline.reconstruct import ReconstructionInputs
from real4d_hf.generation.rig_check import CoarseStereo, RigRejection, check_rig
from real4d_hf.generation.train.config import PRESETS
from real4d_hf.splats.paths import CHECKED_POSE_COUNT, build_pair_path

_MIN_SIDE = 32
_DIGEST_LENGTH = 16  # hexadecimal digits
_N3DV_SIZE = (2028, 2704)
"""Published results downscale this size by 2, and so does the release."""
_SETTINGS_ORDER = ("capture", "frames", "size", "fps", "holdout", "metres_per_unit")


class LazyRigCheck:
    """The coarse stereo check of the rig of `inputs`. It reads no image until it is queried."""

    def __init__(self, inputs: ReconstructionInputs) -> None:
        self._inputs = inputs

    def validate_rig(self) -> None:
        if rejection := self._result[1]:
            raise Real4DError(self._inputs.capture.directory, rejection.cause, rejection.remedy)

    @cached_property
    def left_out(self) -> dict[str, str]:
        """The reason for each pair trajectory that the capture does not support, by name."""
        inputs, stereo = self._inputs, self._result[0]
        rig = {
            name: (np.array(camera.intrinsics), np.array(camera.c2w))
            for name, camera in inputs.build_rig().items()
        }

        @cache
        def find_rejection_reason(first: str, last: str) -> str | None:
            if first == last and first in stereo.names:
                return None
            name = layout.format_trajectory_name(first, last)
            path = build_pair_path(name, rig, CHECKED_POSE_COUNT)
            return stereo.coverage.find_rejection_reason(*path, inputs.size)

        # The endpoints are sorted because a trajectory and its reverse have the same poses.
        return {
            name: reason
            for name in layout.list_pair_names(rig, len(inputs.frames))
            if (reason := find_rejection_reason(*sorted(layout.parse_endpoints(name) or ())))
        }

    @cached_property
    def _result(self) -> tuple[CoarseStereo, RigRejection | None]:
        """The check of the first frame, which is fastest to decode. That frame may be dark or
        occluded, so the middle frame decides if it fails."""
        indices = dict.fromkeys([0, len(self._inputs.frames) // 2])
        with show_progress("Checking the rig", len(indices)) as advance:
            for index in indices:
                stereo = self._run_coarse_stereo(index)
                if not (rejection := check_rig(stereo)):
                    break
                advance(1)
        return stereo, rejection

    def _run_coarse_stereo(self, index: int) -> CoarseStereo:
        inputs = self._inputs
        training_frames = [
            (camera, int(pairing.indices[index]))
            for camera, pairing in zip(inputs.capture.cameras, inputs.pairings, strict=True)
            if camera.name not in inputs.holdout
        ]
        return CoarseStereo.from_capture(inputs.capture, *zip(*training_frames, strict=True))


@dataclass(frozen=True, kw_only=True)
class GenerateRequest:
    """The scene that `real4d generate` is asked for, independent of the dataset's contents."""

    scene_path: str
    inputs: ReconstructionInputs
    rig_check: LazyRigCheck
    trajectories: tuple[str, ...]
    candidates: tuple[str, ...]
    """The further trajectories that are requested if the capture supports them."""
    provisional: frozenset[str] = frozenset()
    """The candidates in `trajectories`. The splats may still reject them, once they exist."""
    left_out: dict[str, str] = field(default_factory=dict)
    modalities: tuple[str, ...] | None
    """None if `--modalities` was omitted."""
    capture_fps: float
    fps_override: float | None
    metres_per_unit: float | None
    source: SourceDataset | None
    license: str | None
    estimated_rig: rig_json.RigFile | None
    """The calibration that was estimated for an uncalibrated capture."""
    overwrite: bool = False
    recheck: bool = False
    ignore_edits: bool = False

    def resolve_candidates(self) -> Self:
        """Return this request with each of `candidates` in either `trajectories` or `left_out`."""
        reasons = self.rig_check.left_out if self.candidates else {}
        left_out = {name: reasons[name] for name in self.candidates if name in reasons}
        names = sorted({*self.trajectories, *self.candidates} - left_out.keys())
        return replace(
            self,
            trajectories=tuple(names),
            candidates=(),
            provisional=frozenset(self.candidates).difference(left_out),
            left_out=left_out,
        )

    def build_scene_info(self) -> SceneInfo:
        """Return the scene's manifest entry as it is before reconstruction."""
        capture, fps = self.inputs.capture, self.fps_override or self.capture_fps
        render_settings = {"fps": fps, "metres_per_unit": self.metres_per_unit}
        return SceneInfo(
            frames=len(self.inputs.frames),
            height=self.inputs.size[0],
            width=self.inputs.size[1],
            fps=fps,
            trajectories=list(self.trajectories),
            left_out=self.left_out,
            modalities=self.modalities or get_default_modalities(),
            complete=False,
            is_metric=self.metres_per_unit is not None,
            source=self.source.name if self.source else None,
            license=self.license,
            cameras={c.name: capture.get_relative_path(c.frame_source) for c in capture.cameras},
            frame_source_digests={
                camera.name: compute_digest(camera.frame_source.file_digests)[:_DIGEST_LENGTH]
                for camera in capture.cameras
            },
            settings=dict.fromkeys(_SETTINGS_ORDER) | self.inputs.build_recipe() | render_settings,
        )


def build_request(capture_directory: Path, root: Path, options: GenerateOptions) -> GenerateRequest:
    """Read the capture in `capture_directory`, and reject any input that would fail later."""
    directory, estimated_rig = Path(os.path.abspath(capture_directory)), None
    scene = options.scene or directory.name
    if error := layout.find_name_error(scene, is_subset=False):
        raise Real4DError(
            directory, f"{scene!r} is not a valid scene name: {error}", "Pass --scene."
        )
    try:
        capture = read_capture(directory, options.rig)
    except UncalibratedError:
        estimated_rig, capture = _calibrate_capture(directory, root, options)
    source = capture.identify_source(scene)
    if source is None and (source_by_name := find_source_by_scene(scene)):
        log_info(
            f"{scene}: the cameras differ from {source_by_name.title}'s, so it is a custom scene."
        )
    license = source.resolve_license(options.license) if source else options.license
    scene_path = f"{options.subset or (source.subset if source else CUSTOM_SUBSET)}/{scene}"
    if capture.directory.resolve().is_relative_to((root / scene_path).resolve()):
        cause = "is inside the scene's output directory"
        raise Real4DError(directory, cause, "Pass another --out or --scene.")

    timeline = capture.build_timeline(
        start_together=options.start_together, ignore_frame_rates=options.fps is not None
    )
    frames = _select_frames(timeline, options, source)
    camera_names = [camera.name for camera in capture.cameras]
    pairs = parse_trajectories(options.trajectories, camera_names, len(frames), capture.directory)
    inputs = _build_inputs(capture, timeline, frames, options)
    return GenerateRequest(
        scene_path=scene_path,
        inputs=inputs,
        rig_check=LazyRigCheck(inputs),
        trajectories=pairs.explicit,
        candidates=pairs.candidates,
        modalities=None if options.modalities is None else parse_modalities(options.modalities),
        capture_fps=timeline.fps or RELEASE_FPS,
        fps_override=options.fps,
        metres_per_unit=_get_metric_scale(capture, options),
        source=source,
        license=license,
        estimated_rig=estimated_rig,
    )


def _calibrate_capture(
    directory: Path, root: Path, options: GenerateOptions
) -> tuple[rig_json.RigFile, Capture]:
    """Return the rig that a scene under `root` has cached for these videos, or estimate one."""
    request = client.build_uncalibrated_request(directory, options.start_together)
    if options.distance:
        options.distance.check_camera_names(directory, request.source_paths)
    sources = {name: open_frame_source(directory, name) for name in request.source_paths}
    hasher = hashlib.sha256(repr((list(sources), options.start_together)).encode())
    for source in sources.values():
        hasher.update(source.digest)
    digest = hasher.hexdigest()[:_DIGEST_LENGTH]
    for rig_path in sorted(root.glob(f"*/*/{layout.CACHE_DIRECTORY}/{rig_json.FILE_NAME}")):
        with suppress(Real4DError):  # a corrupt rig file is estimated again
            if (rig := rig_json.load_rig(rig_path)).footage_digest == digest:
                return rig, rig.to_capture(directory, rig_path, sources)
    log_info(f"{directory.name} has no calibration, so it is calibrated first.")
    rig = msgspec.structs.replace(client.run_calibration(request), footage_digest=digest)
    capture = rig.to_capture(directory, directory, sources)
    log_info(report.format_report(rig, capture))
    return rig, capture


def _get_metric_scale(capture: Capture, options: GenerateOptions) -> float | None:
    if options.distance:
        return options.distance.compute_meters_per_unit(capture)
    return options.metres_per_unit or (1.0 if capture.is_metric else None)


def _select_frames(
    timeline: Timeline, options: GenerateOptions, source: SourceDataset | None
) -> range:
    if options.frames:
        return timeline.select_frames(*options.frames)
    # The release uses the first 300 of flame_salmon_1's 1,200 frames.
    if source and len(timeline.common_range) > RELEASE_FRAMES:
        log_info(f"{timeline.directory.name}: the release uses its first {RELEASE_FRAMES} frames.")
        return timeline.select_frames(stop=timeline.common_range.start + RELEASE_FRAMES)
    return timeline.select_frames()


def _build_inputs(
    capture: Capture, timeline: Timeline, frames: range, options: GenerateOptions
) -> ReconstructionInputs:
    size = _compute_output_size(capture, options.downscale)
    _check_output_cameras(capture, size)
    _check_baseline(capture, options.holdout)
    if len(frames) > layout.MAX_FRAMES:
        remedy = f"Pass --frames that span at most {layout.MAX_FRAMES:,}."
        raise Real4DError(capture.directory, f"has {len(frames):,} frames", remedy)
    pairings = [timeline.pair_frames(camera, frames) for camera in range(len(capture.cameras))]
    _check_frame_coverage(capture, pairings, frames, options.holdout)
    return ReconstructionInputs(
        capture=capture,
        capture_digest=_compute_capture_digest(capture, pairings, frames),
        frames=frames,
        pairings=pairings,
        size=size,
        holdout=tuple(sorted(set(options.holdout))),
        config=PRESETS[options.preset] if isinstance(options.preset, str) else options.preset,
    )


def _compute_output_size(capture: Capture, downscale: float | None) -> Size:
    downscale = downscale or (2 if capture.size == _N3DV_SIZE else 1)
    height, width = (math.floor(side / downscale) for side in capture.size)
    if (
        min(height, width) < _MIN_SIDE
        or max(height, width) > MAX_SIDE
        or height * width > MAX_PIXELS
    ):
        limits = f"sides of {_MIN_SIDE} to {MAX_SIDE} pixels, and at most {MAX_PIXELS:,} in total"
        remedy = f"Choose a --downscale that gives {limits}."
        raise Real4DError(capture.directory, f"frames would be {width}x{height}", remedy)
    return height, width


def _check_output_cameras(capture: Capture, size: Size) -> None:
    """Reject a camera that `real4d validate` would reject in the output of `size`."""
    intrinsics = np.stack([compute_output_intrinsics(capture, c, size) for c in capture.cameras])
    c2w = np.stack([camera.c2w for camera in capture.cameras])
    for index, cause in find_camera_errors(intrinsics, c2w, size):
        name = capture.cameras[index].frame_source.path.name
        remedy = "Correct its calibration, or remove that camera."
        raise Real4DError(capture.file, f"for {name}, {cause}", remedy)


def _check_baseline(capture: Capture, holdout: Sequence[str]) -> None:
    names = [camera.name for camera in capture.cameras]
    if unknown := sorted(set(holdout) - set(names)):
        cause = f"has no camera {', '.join(unknown)}"
        raise Real4DError(capture.directory, cause, f"Choose --holdout from {', '.join(names)}.")
    centers = np.array([c.c2w[:3, 3] for c in capture.cameras if c.name not in holdout])
    if len(centers) < 2 or not np.ptp(centers, axis=0).any():
        cause = "training needs two cameras with a nonzero baseline"
        raise Real4DError(capture.directory, cause, "Hold out fewer cameras, or check the poses.")


def _check_frame_coverage(
    capture: Capture, pairings: list[FramePairing], frames: range, holdout: Sequence[str]
) -> None:
    """Require each of `frames` in at least two training cameras, and in at least half of them."""
    present = np.stack([is_present(pairing.delays) for pairing in pairings])
    names = np.array([camera.frame_source.path.name for camera in capture.cameras])
    for name, row in zip(names, present, strict=True):
        if not row.any():
            cause = f"frames {frames.start}:{frames.stop} are all missing in {name}"
            raise Real4DError(capture.directory, cause, "Choose other --frames.")
    is_training = np.array([camera.name not in holdout for camera in capture.cameras])
    is_covered = present[is_training].sum(0) >= max(2, is_training.sum() / 2)
    if not is_covered.all():
        index = int(is_covered.argmin())
        missing_names = ", ".join(names[is_training & ~present[:, index]])
        cause = (
            f"by timestamps or file numbers, frame {frames[index]} is missing in {missing_names}"
        )
        remedy = "Restore it, or pass --frames that end before the gap or start after it."
        raise Real4DError(capture.directory, f"{cause}, which leaves too few cameras", remedy)
    for name, missing_count in zip(names, (~present).sum(1), strict=True):
        if missing_count:
            log_info(f"{name} lacks {missing_count} of the frames. The other cameras cover them.")


def _compute_capture_digest(capture: Capture, pairings: list[FramePairing], frames: range) -> str:
    """Hash the calibration and image content of `capture`, so that a copy has the same digest."""
    hasher = hashlib.sha256()
    with show_progress(f"Reading {capture.name}", len(pairings)) as advance:
        for camera, pairing in zip(capture.cameras, pairings, strict=True):
            hasher.update(camera.name.encode())
            arrays: list[Array] = [camera.intrinsics, camera.c2w]
            if camera.distortion_map:
                arrays.append(np.nan_to_num(camera.distortion_map.pixels[::16, ::16]).round(1))
            if pairing.delays.any() or pairing.indices.tolist() != list(frames):
                arrays.append(np.append(pairing.indices, pairing.delays))
            for array in arrays:  # rounded, since the last bits differ between machines
                hasher.update((array.round(5) + 0.0).tobytes())
            hasher.update(camera.digest)
            advance(1)
    return hasher.hexdigest()[:_DIGEST_LENGTH]
