"""The `real4d generate` command."""

from pathlib import Path
from typing import Literal

from real4d_hf.cli.arguments import Captures, DistanceArgument, parse_frame_range
from real4d_hf.core.errors import UsageError


def run_command(
    captures: Captures,
    out: Path,
    rig: Path | None = None,
    subset: str | None = None,
    scene: str | None = None,
    preset: Literal["draft", "standard", "full"] = "standard",
    downscale: float | None = None,
    frames: str | None = None,
    start_together: bool = False,
    holdout: tuple[str, ...] = (),
    trajectories: tuple[str, ...] = ("supported",),
    modalities: tuple[str, ...] | None = None,
    metres_per_unit: float | None = None,
    distance: DistanceArgument = None,
    fps: float | None = None,
    license: str | None = None,
    overwrite: bool = False,
    recheck: bool = False,
    ignore_edits: bool = False,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    ray: str | None = None,
) -> None:
    """Reconstruct each capture and render it as a scene of a dataset. Run it again to resume.

    Args:
        captures: Capture directories. One without a calibration is calibrated first.
        out: The dataset directory.
        rig: A calibration file outside the capture: rig.json, transforms.json, TOML or extri.yml.
        subset: The default is dynerf or meetroom for those datasets' scenes, and otherwise custom.
        scene: The scene name. The default is the name of the capture directory.
        preset: The trade-off between training time and quality.
        downscale: The divisor of the image size. The default is 2 for 2704x2028, and otherwise 1.
        frames: START:STOP, zero-based and half-open. The default is what all cameras cover.
        start_together: Treat all first frames as simultaneous, ignoring file numbers and
            timestamps. The offsets in a rig.json still apply.
        holdout: Cameras to exclude from training and evaluate on, such as cam00.
        trajectories: supported, all, identity, none, or names such as cam00_01.
        modalities: Any of images, depths, depth_vis, video, confidence, splats, motion and photos.
            The default is all but the last two.
        metres_per_unit: The capture's scale. Without it the scene is marked as not metric.
        distance: Two cameras and their distance in meters, as an alternative way to set the scale.
        fps: The frame rate. The default is that of the videos, or 30 for image sequences.
        license: The license of your own capture, such as cc-by-4.0.
        overwrite: Replace an existing scene instead of resuming or extending it.
        recheck: Verify and render a scene from an earlier release again, without training. It
            gains confidence, and its motion is estimated by the current method.
        ignore_edits: Generate although frames of this capture were edited. New frames show what
            was edited out.
        device: auto uses a GPU if there is one.
        ray: The address of a Ray cluster to run on.
    """
    if not captures:
        raise UsageError("CAPTURES", "is empty", "Pass at least one capture directory.")
    if overwrite and recheck:
        raise UsageError("--recheck", "keeps the model that --overwrite replaces", "Pass only one.")
    frame_range = None if frames is None else parse_frame_range(frames)

    from real4d_hf.generation.calibrate.scale import CameraDistance
    from real4d_hf.generation.pipeline.generate import generate_scenes
    from real4d_hf.generation.pipeline.options import GenerateOptions

    options = GenerateOptions(
        rig=rig,
        subset=subset,
        scene=scene,
        preset=preset,
        downscale=downscale,
        frames=frame_range,
        start_together=start_together,
        holdout=holdout,
        trajectories=trajectories,
        modalities=modalities,
        metres_per_unit=metres_per_unit,
        distance=CameraDistance(*distance) if distance else None,
        fps=fps,
        license=license,
    )
    generate_scenes(
        captures,
        out,
        options,
        overwrite=overwrite,
        recheck=recheck,
        ignore_edits=ignore_edits,
        device=device,
        ray_address=ray,
    )
