"""The planner's output: the cleanup and the tasks that bring one scene to its requested state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from real4d_hf.format.layout import Trajectory
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.generation.pipeline.reconstruct import ReconstructTask, SplatMetadata
from real4d_hf.generation.pipeline.request import GenerateRequest
from real4d_hf.generation.pipeline.scene_state import CachedModel, SceneFiles
from real4d_hf.generation.render import RenderTask
from real4d_hf.release.manifest_merge import with_trajectories
from real4d_hf.splats.devices import DeviceName


@dataclass(frozen=True, kw_only=True, eq=False)
class ScenePlan:
    """The work on the scene at `scene_path`. The fields from `obsolete_paths` on are its steps."""

    scene_path: str
    entry: SceneInfo
    """The manifest entry to reach, without the results of reconstruction."""
    request: GenerateRequest | None
    """None for `real4d render`, which has the scene's splats but no capture."""
    model: CachedModel | None
    """A model that makes training unnecessary."""
    is_staged: bool
    """Whether the output is written to a staging root, and then replaces the scene."""
    output: SceneFiles
    """The output directory, as it is before any step."""
    test_scene: str | None
    """The scene whose test data this one shares, which puts this one in the test split."""
    provisional: frozenset[str]
    """The trajectories of `render_tasks` that are rendered only if the splats support them."""

    obsolete_paths: Sequence[Path]
    installs_model: bool
    """Whether `model` is copied to the output's cache, or migrated in place."""
    installs_model_splats: bool
    """Whether the splats of `model` are installed with it. Otherwise they are computed again."""
    reconstructs: bool
    photo_trajectories: Sequence[Trajectory]
    releases_splats: bool
    """Whether the cached splats are copied into the release."""
    pending_modalities: frozenset[str]
    """The modalities of `entry` that the manifest omits until the two steps above are done."""
    render_tasks: Sequence[RenderTask]

    @property
    def has_work(self) -> bool:
        return bool(self.render_tasks or self.photo_trajectories or self.releases_splats)

    def exclude_unsupported(self, reasons: Mapping[str, str]) -> Self:
        """Return this plan without the `provisional` trajectories that are in `reasons`."""
        left_out = {name: reasons[name] for name in sorted(self.provisional & reasons.keys())}
        entry = msgspec.structs.replace(self.entry, left_out=self.entry.left_out | left_out)
        return replace(
            self,
            entry=with_trajectories(entry, {*entry.trajectories} - {*left_out}, entry.complete),
            provisional=frozenset(),
            render_tasks=[t for t in self.render_tasks if t.trajectory.name not in left_out],
        )

    def build_reconstruct_task(self) -> ReconstructTask:
        """Return the task of a plan that `reconstructs`. This runs the rig check, if it is due."""
        request, entry = self.request, self.entry
        assert request is not None
        metadata = SplatMetadata(
            float(entry.fps), request.metres_per_unit, entry.is_metric, request.rig_check.left_out
        )
        return ReconstructTask(request.inputs, self.output.cache, metadata)


class PlanCallbacks(NamedTuple):
    """The functions that a `Runner` must call in the process that holds the dataset's locks."""

    on_reconstructed: Callable[[ScenePlan], ScenePlan]
    """It returns the plan to continue with, which may have fewer `render_tasks`."""
    on_rendered: Callable[[ScenePlan], None]


type Runner = Callable[[Sequence[ScenePlan], DeviceName, PlanCallbacks], dict[str, Exception]]
"""A runner returns the errors by scene path. One scene's failure does not stop the others."""
