"""A scene's `_scene_cache` directory: the trained model, its splats and its record."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from real4d_hf.core.arrays import Size
from real4d_hf.core.files import format_json, read_json
from real4d_hf.core.writing import write_atomic
from real4d_hf.format.layout import TRAINING_DIRECTORY
from real4d_hf.format.manifest import Count, Positive
from real4d_hf.format.splat_file import SplatCamera
from real4d_hf.generation.capture.formats import rig_json

FORMAT_VERSION = 2
METHOD_VERSION = 9
"""Increment this when the same recipe yields a different model, so that `--overwrite` retrains."""
_RENDER_SETTINGS = ("fps", "metres_per_unit")


class CameraOffset(msgspec.Struct, frozen=True):
    """The estimated deviation of one camera from its calibration and synchronization."""

    rotation: tuple[float, float, float] = msgspec.field(name="turn")
    """The rotation vector in radians from the calibrated camera frame to the true one."""
    frame_lag: int = msgspec.field(name="lag")
    """Time step `k` appears in the camera's frame `k + frame_lag`."""
    subframe_delay: float = msgspec.field(name="delay")
    """That frame was exposed this fraction of a frame interval after the time step."""


class ReconstructionRecord(msgspec.Struct, kw_only=True):
    """`reconstruction.json`, which marks the model as finished.

    It omits the frame rate and the scale, so that correcting either requires no training.
    """

    format_version: int = FORMAT_VERSION
    recipe: dict[str, Any]
    """The settings that determine the model."""
    method: int
    """The `METHOD_VERSION` that trained the model, or 0 if that was not yet recorded."""
    frames: Count
    size: Size
    rig: dict[str, SplatCamera]
    depth_range: tuple[float, float]
    """The limits of the depth color map, in capture units."""
    natural_scale: Positive
    """The factor from capture units to release units, if no metric scale is known."""
    quality: dict[str, float]
    camera_warnings: dict[str, str]
    corrections: dict[str, CameraOffset] = {}
    """The offset of each training camera. It is empty for models from before 0.5.0."""
    unexplained: dict[str, float] = {}
    """The fraction of each training view that the model does not explain. Unlike `camera_warnings`,
    it is measured whenever the model is verified."""


class SceneCache:
    """The paths in the cache `directory`, and access to its record."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.record_path = directory / "reconstruction.json"
        self.model_path = directory / "model.npz"
        self.splats_path = directory / "scene.npz"
        self.contact_sheet_path = directory / "contact_sheet.jpg"
        self.rig_path = directory / rig_json.FILE_NAME
        self.training_directory = directory / TRAINING_DIRECTORY
        self.training_method_path = self.training_directory / "method.txt"

    def get_counts_path(self, trajectory_name: str) -> Path:
        """Return the file of invalid pixel counts, which only a locally rendered trajectory has."""
        return self.directory / "invalid_depth" / f"{trajectory_name}.json"

    def has_model(self) -> bool:
        return self.record_path.exists() and self.model_path.exists()

    def has_splats(self) -> bool:
        """Return whether the cache has a model and its splats, which are written last."""
        return self.has_model() and self.splats_path.exists()

    def list_checkpoint_paths(self) -> list[Path]:
        return sorted(self.training_directory.glob("*.npz"))

    def read_record(self) -> ReconstructionRecord:
        return read_json(self.record_path, ReconstructionRecord)

    def write_record(self, record: ReconstructionRecord) -> None:
        write_atomic(self.record_path, format_json(record))


def extract_recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the manifest's `settings` without those that affect only rendering."""
    return {key: value for key, value in settings.items() if key not in _RENDER_SETTINGS}
