"""The loaders' `modalities` option. This module imports neither torch nor datasets."""

from collections.abc import Collection

from real4d_hf.core.errors import Real4DError
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import CONFIDENCE, DEPTHS, MOTION, get_frame_specs
from real4d_hf.format.modality_spec import FrameModalitySpec, TrajectoryModalitySpec

OCCLUSION, BACKWARD_FLOW = "flow_occluded", "backward_flow"
_DERIVED_NAMES = OCCLUSION, BACKWARD_FLOW
"""These imply motion. They read adjacent frames, so a sample has them only on request."""


def parse_derived_names(modalities: Collection[str] | None) -> set[str]:
    """Return those of `modalities` that are derived from the motion of adjacent frames."""
    return _to_name_set(modalities or ()).intersection(_DERIVED_NAMES)


def _to_name_set(modalities: Collection[str]) -> set[str]:
    return {modalities} if isinstance(modalities, str) else set(modalities)


def parse_modalities(modalities: Collection[str] | None) -> list[FrameModalitySpec] | None:
    """Return the specs for `modalities`, which are sample field names or directory names."""
    if modalities is None:
        return None
    names = {MOTION.name if name in _DERIVED_NAMES else name for name in _to_name_set(modalities)}
    specs = {spec.sample.name: spec for spec in get_frame_specs() if spec.sample}
    if not names <= {*specs, *(spec.name for spec in specs.values())}:
        raise ValueError(f"modalities must be among {[*specs, *_DERIVED_NAMES]}, not {modalities}")
    return [spec for name, spec in specs.items() if {name, spec.name} & names]


def is_loaded_by_default(spec: FrameModalitySpec) -> bool:
    return spec.is_default and spec.sample is not None and spec.sample.is_default


def add_confidence(
    specs: list[FrameModalitySpec], min_confidence: float | None
) -> list[FrameModalitySpec]:
    """Return `specs`, with the confidence if `min_confidence` is to filter their depth."""
    is_needed = min_confidence and DEPTHS in specs and CONFIDENCE not in specs
    return [*specs, CONFIDENCE] if is_needed else specs


def add_dependencies(specs: Collection[FrameModalitySpec]) -> list[FrameModalitySpec]:
    """Return `specs` and the modalities that they depend on, in registry order."""
    dependencies = {dependency for spec in specs for dependency in spec.dependencies}
    return [spec for spec in get_frame_specs() if spec in specs or spec in dependencies]


def build_missing_modality_error(
    location: str, spec: TrajectoryModalitySpec, trajectory: Trajectory | None = None
) -> Real4DError:
    """Return the error for a modality that `trajectory` cannot have, or that `location` lacks."""
    if trajectory and not spec.has_files_for(trajectory):
        cause = f"{trajectory.name} has a moving camera, so it has no {spec.name}"
        return Real4DError(location, cause, "Select an identity trajectory, such as cam00_00.")
    cause = f"this copy of the dataset has no {spec.name}"
    alternative = "" if spec.is_default else f" or `real4d {spec.source_command}` it"
    if spec.requires_confidence:
        alternative = ", add it to an earlier release's scene with `real4d generate --recheck`"
    remedy = f"Download that modality{alternative}, or select other scenes or modalities."
    return Real4DError(location, cause, remedy)
