"""Execution of the tasks of scene plans on a Ray cluster whose nodes share a file system."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from real4d_hf.core.console import show_progress
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.parallel import reserve_cores
from real4d_hf.generation.pipeline.cpu_sharing import limit_library_threads
from real4d_hf.generation.pipeline.plan import PlanCallbacks, Runner, ScenePlan
from real4d_hf.generation.pipeline.reconstruct import reconstruct_scene
from real4d_hf.generation.render import render_trajectory
from real4d_hf.splats.devices import DeviceName

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
import ray

_MAX_RETRIES = 5  # after a worker or its node dies
_MAX_TRAINING_CORES = 16
_CPU_RENDER_CORES = 2
"""One core renders while the other encodes. Further cores take further trajectories."""


@contextmanager
def connect_cluster(address: str, device: DeviceName) -> Iterator[Runner]:
    """Connect to the Ray cluster at `address`, and yield a runner that submits tasks to it."""
    try:
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        remedy = "Start one with `ray start --head`."
        raise Real4DError(address, f"no Ray cluster responds ({error})", remedy) from error
    try:
        if device == "cuda" and not ray.cluster_resources().get("GPU"):
            remedy = "Add a GPU node, or pass --device cpu."
            raise Real4DError(address, "the cluster has no GPU", remedy)
        yield _run_tasks
    finally:
        ray.shutdown()


def _run_on_worker(
    core_count: int, cache_directory: Path, function: Callable[..., None], *arguments: Any
) -> None:
    if not cache_directory.exists():
        remedy = "Put the dataset on a file system that all nodes share."
        raise Real4DError(cache_directory, "does not exist on a worker", remedy)
    reserve_cores(core_count)
    torch.set_num_threads(core_count)
    limit_library_threads()
    function(*arguments)


def _choose_training_resources(device: DeviceName) -> tuple[DeviceName, int]:
    """Return the device and core count that train one scene: a node, or one GPU's part of it."""
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [node for node in resources if node.get("CPU")]
    gpu_nodes = [node for node in nodes if node.get("GPU") and device != "cpu"]
    core_counts = [n["CPU"] / n["GPU"] for n in gpu_nodes] or [node["CPU"] for node in nodes]
    core_count = max(int(min(core_counts, default=1)), 1)
    return "cuda" if gpu_nodes else "cpu", min(core_count, _MAX_TRAINING_CORES)


def _run_tasks(
    plans: Sequence[ScenePlan], device: DeviceName, callbacks: PlanCallbacks
) -> dict[str, Exception]:
    """Reconstruct the scenes of `plans` concurrently, and render each once it is reconstructed."""
    device, training_cores = _choose_training_resources(device)
    uses_gpu = device == "cuda"
    render_cores = training_cores if uses_gpu else min(training_cores, _CPU_RENDER_CORES)
    # max_calls=0 keeps GPU workers, and the scene that they have loaded, alive between tasks.
    remote: Any = ray.remote(max_retries=_MAX_RETRIES, max_calls=0)(_run_on_worker)
    running: dict[Any, ScenePlan] = {}
    to_reconstruct = {plan for plan in plans if plan.reconstructs}
    to_render = set(plans)
    errors: dict[str, Exception] = {}

    def submit_task(plan: ScenePlan, cores: int, function: Callable[..., None], task: Any) -> None:
        submit = remote.options(num_cpus=cores, num_gpus=int(uses_gpu)).remote
        running[submit(cores, plan.output.cache.directory, function, task, device)] = plan

    def advance_plan(plan: ScenePlan) -> None:
        try:
            if plan in to_reconstruct:
                to_reconstruct.remove(plan)
                submit_task(plan, training_cores, reconstruct_scene, plan.build_reconstruct_task())
            elif plan in to_render:
                to_render.remove(plan)
                task_count = len(plan.render_tasks)
                plan = callbacks.on_reconstructed(plan)
                advance(task_count - len(plan.render_tasks))
                for task in plan.render_tasks:
                    submit_task(plan, render_cores, render_trajectory, task)
            if plan not in running.values() and plan.scene_path not in errors:
                callbacks.on_rendered(plan)
        except (Real4DError, OSError) as error:
            errors.setdefault(plan.scene_path, error)

    task_count = sum(plan.reconstructs + len(plan.render_tasks) for plan in plans)
    with show_progress("Tasks", task_count) as advance:
        for plan in plans:
            advance_plan(plan)
        while running:
            (result,), _ = ray.wait(list(running))
            plan = running.pop(result)
            advance(1)
            try:
                ray.get(result)
            except ray.exceptions.RayError as error:
                errors.setdefault(plan.scene_path, getattr(error, "cause", error))
            else:
                advance_plan(plan)
    return errors
