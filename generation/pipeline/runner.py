"""Execution of scene plans, in this process or on Ray."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from real4d_hf.core.console import log_info, show_progress
from real4d_hf.core.errors import Real4DError, format_command
from real4d_hf.format.layout import PACK_MARKER
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.generation.pipeline.commit import begin_scene, commit_reconstruction, commit_scene
from real4d_hf.generation.pipeline.cpu_sharing import limit_library_threads
from real4d_hf.generation.pipeline.disk_space import check_disk_space, format_plan_summary
from real4d_hf.generation.pipeline.plan import PlanCallbacks, Runner, ScenePlan
from real4d_hf.generation.pipeline.reconstruct import reconstruct_scene
from real4d_hf.generation.pipeline.scene_notes import list_completion_notes
from real4d_hf.generation.pipeline.verdict import format_verdict
from real4d_hf.generation.render import render_trajectory
from real4d_hf.release.transaction import DatasetTransaction, recover_dataset
from real4d_hf.splats.devices import DeviceName, choose_device


def prepare_process(root: Path, device: DeviceName, ray_address: str | None) -> None:
    """Size the thread pools, reject an unusable `device` or `root`, and recover `root`."""
    limit_library_threads()
    if ray_address is None:
        choose_device(device)
    if (root / PACK_MARKER).exists():
        remedy = f"Create a tree with {format_command('unpack', root, 'TREE')}, and use that."
        raise Real4DError(root, "is a pack", remedy)
    recover_dataset(root)


def check_feasibility(plans: Sequence[ScenePlan], root: Path, is_concurrent: bool) -> None:
    """Raise unless `plans` fit on the disk and each rig that needs training passes its check."""
    check_disk_space(plans, root, is_concurrent)
    for plan in plans:
        if plan.request and plan.model is None and plan.has_work:
            plan.request.rig_check.validate_rig()


def execute_plans(
    build_plans: Callable[[], Sequence[ScenePlan]],
    transaction: DatasetTransaction,
    device: DeviceName,
    ray_address: str | None,
) -> None:
    """Enter `transaction`, and execute the plans that `build_plans` returns under its locks."""
    verdicts = []

    def report_scene(plan: ScenePlan, entry: SceneInfo) -> None:
        for note in list_completion_notes(plan, entry, transaction.root):
            log_info(note)
        if plan.request:
            verdicts.append(format_verdict(plan.scene_path, entry))

    callbacks = PlanCallbacks(
        on_reconstructed=lambda plan: commit_reconstruction(plan, transaction),
        on_rendered=lambda plan: report_scene(plan, commit_scene(plan, transaction)),
    )
    with _open_runner(ray_address, device) as run_tasks, transaction:
        plans = build_plans()
        for plan in plans:
            log_info(format_plan_summary(plan))
        check_feasibility(plans, transaction.root, is_concurrent=ray_address is not None)
        transaction.rebuild_index()  # an error in another scene surfaces now, not after training
        for plan in plans:
            begin_scene(plan, transaction)
        for plan in plans:
            if not (plan.has_work or plan.entry.complete):
                callbacks.on_rendered(plan)
            elif not plan.has_work:
                report_scene(plan, plan.entry)
        errors = run_tasks([plan for plan in plans if plan.has_work], device, callbacks)
        for verdict in verdicts:
            log_info(verdict)
        if errors:
            details = "".join(f"\n  {scene_path}: {error}" for scene_path, error in errors.items())
            remedy = f"Fix the cause and run the same command.{details}"
            raise Real4DError(
                transaction.root, f"{len(errors)} of {len(plans)} scene(s) failed", remedy
            )
    log_info(f"The dataset is in {transaction.root}")


def _open_runner(ray_address: str | None, device: DeviceName) -> AbstractContextManager[Runner]:
    if ray_address is None:
        return nullcontext(_run_tasks_locally)
    from real4d_hf.generation.pipeline.ray_runner import connect_cluster  # Ray is optional

    return connect_cluster(ray_address, device)


def _run_tasks_locally(
    plans: Sequence[ScenePlan], device: DeviceName, callbacks: PlanCallbacks
) -> dict[str, Exception]:
    errors: dict[str, Exception] = {}
    for plan in plans:
        try:
            if plan.reconstructs:
                reconstruct_scene(plan.build_reconstruct_task(), device)
            final_plan = callbacks.on_reconstructed(plan)
            frame_count = len(final_plan.render_tasks) * plan.entry.frames
            with show_progress(f"Rendering {plan.scene_path}", frame_count) as advance:
                for task in final_plan.render_tasks:
                    render_trajectory(task, device, advance)
            callbacks.on_rendered(final_plan)
        except (Real4DError, OSError) as error:
            errors[plan.scene_path] = error
    return errors
