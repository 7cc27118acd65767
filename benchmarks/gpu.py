"""The CUDA path: python benchmarks/gpu.py [STAGE ...] [--capture DIR]

Without a GPU it prints the operation counts, from Triton's interpreter. `--device cpu --scale 16`
rehearses other stages there, and their times mean nothing.

It runs from a checkout, installed or not. Beyond PyTorch, Triton, Numba, OpenCV, SciPy, Pillow,
pyarrow, PyYAML, psutil, rich, pytest and Hypothesis, it needs av, deflate, filelock, isal, msgspec,
simplejpeg, threadpoolctl and tyro. The comparisons need gsplat 1.5.3.
"""

import argparse
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from common import compare_times, measure_seconds, print_row

REPOSITORY = Path(__file__).resolve().parents[1]
TEST_FILES = [
    "splats/test_raster.py",
    "splats/test_devices.py",
    "kernels/test_fused.py",
    "generation/stereo/test_stereo.py",
    "generation/verification/test_verification.py",
    "generation/train/test_trainer.py",
    "generation/train/test_training_step.py",
    "loaders/test_render_batch.py",
]
SANITIZED_FILES = [name for name in TEST_FILES if "raster" in name or "train" in name]
sys.path.insert(0, str(REPOSITORY / "tests"))


def add_to_import_path(directory):
    """Make `directory` importable in this process and in its children."""
    sys.path.append(str(directory))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(directory), os.environ.get("PYTHONPATH", "")])


def print_operation_counts(arguments, directory):
    """Count PyTorch operators and Triton launches, which do not depend on a scene's size."""
    from helpers.devices import count_operations, count_step_operations, use_triton
    from helpers.splats import build_tiny_model, encode_model
    from helpers.training import build_tiny_trainer

    from real4d_hf import load_scene
    from real4d_hf.release.writer import write_splats
    from real4d_hf.splats.model import Viewpoints

    print_row("Work", "Device operations", "Host reads")
    with use_triton() as device:
        trainer = build_tiny_trainer(directory, device)
        for name, first_step in [("Joint step", 2), ("Dynamic step", 8)]:
            list(trainer.run_steps(first_step))
            operations, reads, reads_after = count_step_operations(trainer, 4)
            print_row(name, operations, reads)
        print_row(f"After up to {trainer._stage_step.max_steps_in_flight} steps", "", reads_after)

        write_splats(
            directory / "tiny", "a/b", encode_model(build_tiny_model(16, (2, 3)), None, 16, (4, 6))
        )
        scene = load_scene(directory / "tiny", "a/b", device.type)
        intrinsics, c2w = (np.stack([each] * 16) for each in scene.cameras["cam00"])
        viewpoints = Viewpoints(intrinsics, c2w, range(16))
        for name, render in {
            "render_batch": partial(scene.render_batch, intrinsics, c2w, range(1, 17)),
            "The writer": partial(scene.splats.render_frames, viewpoints, scene.size),
        }.items():
            with count_operations() as (operations, reads):
                render()
            print_row(f"{name}: a frame of 16; the batch", operations.total() / 16, reads.total())


def run_tests(arguments, _):
    """Run the Triton tests, each file in a process, and then some under compute-sanitizer."""
    environment = os.environ | ({"REAL4D_TEST_GPU": "1"} if arguments.device == "cuda" else {})

    def run_file(name, *wrapper):
        pytest = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "-k"]
        pytest.append("triton and not graphs" if wrapper else "triton")
        # Without PyTorch's cache the sanitizer knows each tensor's bounds, but graphs cannot work.
        variables = environment | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if wrapper else {})
        start = time.perf_counter()
        command = [*wrapper, *pytest, f"tests/{name}"]
        result = subprocess.run(
            command, cwd=REPOSITORY, env=variables, capture_output=True, text=True
        )
        if result.returncode:
            print(result.stdout[-4000:], result.stderr[-1000:])
        label = " ".join([*wrapper[:1], name])
        print_row(label, "FAILED" if result.returncode else "passed", time.perf_counter() - start)

    print_row("Tests", "Result", "Seconds")
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_file, TEST_FILES))
        if arguments.device == "cuda" and shutil.which("compute-sanitizer"):
            sanitizer = "compute-sanitizer", "--error-exitcode=1"
            list(pool.map(lambda name: run_file(name, *sanitizer), SANITIZED_FILES))


def compare_matching(arguments, _):
    """Compare stereo, consistency labels and votes between all CPU cores and the device.

    Rounding changes some PatchMatch decisions, so a few pixels differ. Two runs on the device give
    identical bytes unless there is a data race.
    """
    from real4d_hf.generation.stereo.pyramid import match_pyramid
    from real4d_hf.generation.stereo.views import StereoViews
    from real4d_hf.generation.synthetic.scenes import Studio
    from real4d_hf.generation.verification.consistency import LabeledDepthMaps, classify_depth_maps

    size = 480 // arguments.scale, 640 // arguments.scale
    intrinsics, poses = Studio.build_rig(2, 8, size)
    traced = (Studio(0).render_view(intrinsics, pose, size, 0) for pose in poses)
    images, depths = map(np.stack, zip(*traced, strict=True))
    cpu = StereoViews(np.stack([intrinsics] * len(poses)), poses, size)
    device = replace(cpu, gpu=None if arguments.device == "cpu" else arguments.device)
    labels = classify_depth_maps(cpu, images, depths, depths > 0).labels
    color_votes = np.random.default_rng(0).uniform(-1, 1, depths.shape).astype(np.float32)
    points = cpu.unproject_pixels(0, depths[0], depths[0] > 0).T

    def run_stereo(views):
        """Return a label for each pixel (1 inlier, 0 unconfirmed, -1 outlier), and the depth."""
        depth = match_pyramid(views, images)[-1].depth
        return np.where(depth > 0, np.where(np.abs(depth / depths - 1) < 0.02, 1, -1), 0), depth

    def classify_pixels(views):
        evidence = classify_depth_maps(views, images, depths, depths > 0)
        return evidence.labels, *evidence.statistics

    workloads = {  # each with the maximum fraction of differing results
        "stereo": (run_stereo, 0.05),
        "labels": (classify_pixels, 0.002),
        "votes": (
            lambda views: LabeledDepthMaps(views, depths, labels, color_votes).count_votes(points),
            0.002,
        ),
    }
    print_row("Work", "CPU (s)", "Device (s)", "CPU / device", "Differing (%)", "Repeats", "Result")
    for name, (workload, limit) in workloads.items():
        expected, actual, repeated = workload(cpu), workload(device), workload(device)
        differing = (expected[0] != actual[0]).mean()
        is_deterministic = all(map(np.array_equal, actual, repeated))
        cpu_seconds, device_seconds = (
            measure_seconds(partial(workload, views)) for views in (cpu, device)
        )
        result = "passed" if is_deterministic and differing <= limit else "FAILED"
        print_row(
            name,
            cpu_seconds,
            device_seconds,
            cpu_seconds / device_seconds,
            100 * differing,
            "yes" if is_deterministic else "no",
            result,
        )


def compare_with_gsplat(arguments, _):
    """Time the same step in both: activations, RGB and depth, loss, backward and fused Adam."""
    from rasterizer import build_random_scene

    from real4d_hf.generation import rasterize

    def render_with_toolkit(*inputs):
        return rasterize(*inputs)[:2]

    def render_with_gsplat(*inputs):
        from gsplat import rasterization

        *gaussians, intrinsics, w2c, width, height = inputs
        image = rasterization(
            *gaussians,
            w2c[None],
            intrinsics[None],
            width,
            height,
            render_mode="RGB+ED",
            packed=False,
        )[0][0]
        return image[..., :3], image[..., 3]

    renderers = {"Real4D": render_with_toolkit} | (
        {"gsplat": render_with_gsplat} if arguments.device == "cuda" and find_spec("gsplat") else {}
    )
    print_row(
        "Gaussians",
        "Work",
        *(f"{name} (ms)" for name in renderers),
        "gsplat / Real4D",
        "Mean difference",
    )
    for count in (300_000 // arguments.scale**2, 1_000_000 // arguments.scale**2):
        inputs = build_random_scene(
            count, 3.0, 1352 // arguments.scale, 1014 // arguments.scale, arguments.device
        )
        with torch.no_grad():
            images = [render(*inputs)[0] for render in renderers.values()]
        for name, prepare in (
            ("render", build_render_step),
            ("training step", build_training_step),
        ):
            workloads = {
                label: build_timed_loop(prepare(render, inputs), arguments.device)
                for label, render in renderers.items()
            }
            times = [50 * elapsed for elapsed in compare_times(workloads).values()]
            comparison = (
                [times[1] / times[0], (images[0] - images[1]).abs().mean().item()]
                if len(times) > 1
                else ["no gsplat", ""]
            )
            print_row(f"{count:,}", name, *times, *comparison)


def build_timed_loop(workload, device):
    def run_twenty_times():
        for _ in range(20):
            workload()
        if device == "cuda":
            torch.cuda.synchronize()

    return run_twenty_times


def build_render_step(render, arguments):
    return torch.no_grad()(lambda: render(*arguments))


def build_training_step(render, arguments):
    means, quats, scales, opacities, colors, *camera = arguments
    raw = [
        t.detach().clone().requires_grad_()
        for t in (means, quats, scales.log(), opacities.logit(), colors)
    ]
    optimizer, target = (
        torch.optim.Adam(raw, 1e-5, fused=True),
        means.new_full((camera[3], camera[2], 3), 0.5),
    )

    def run_step():
        image, depth = render(raw[0], raw[1], raw[2].exp(), raw[3].sigmoid(), raw[4], *camera)
        ((image - target).abs().mean() + 0.1 * (depth - 4).abs().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def time_generation(arguments, capture, output_directory, *options):
    """Run `real4d generate`. Return its seconds, those of training, and the GPU's busy percentage
    in training, which is the time in which a kernel ran as `nvidia-smi` samples it."""
    holdout = arguments.holdout
    command = [sys.executable, "-P", "-m", "real4d_hf", "generate", capture, "--out"]
    command += [output_directory, "--holdout", holdout, "--device", arguments.device, *options]
    command += ["--trajectories", f"{holdout}_{holdout[3:]}", arguments.trajectory, "--modalities"]
    command += ["images", "depths", "depth_vis", "video", "splats", "motion"]
    command += ["--downscale", min(arguments.scale, 4)]
    monitor = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    monitor = [*monitor, "--id=0", "--loop-ms=200"] if arguments.device == "cuda" else ["true"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    start, training = time.perf_counter(), (0, 0)
    with subprocess.Popen(monitor, **pipes) as gpu, ThreadPoolExecutor(1) as pool:
        samples = pool.submit(lambda: [(time.perf_counter(), float(line)) for line in gpu.stdout])
        with subprocess.Popen(list(map(str, command)), **pipes) as process:
            for line in process.stdout:
                now = time.perf_counter()
                if "%" not in line:
                    print(f"{now - start:6.1f} s  {line}", end="", flush=True)
                if line.startswith("Training: done in"):
                    clock = map(int, line.split()[-1].split(":"))
                    training = now - np.dot(list(clock), [3600, 60, 1]), now
        gpu.terminate()
    if process.returncode:
        sys.exit("real4d generate failed.")
    busy = [percent for at, percent in samples.result() if training[0] < at < training[1]]
    total = time.perf_counter() - start
    return total, training[1] - training[0], float(np.mean(busy)) if busy else "not sampled"


def get_generation_options(arguments):
    return "--preset", arguments.preset, "--frames", f":{arguments.frames or ''}"


def generate_scene(arguments, directory):
    """Generate the whole capture, after a run on four frames that compiles the kernels."""
    warm_up = "--preset", arguments.preset, "--frames", "0:4"
    first_run, _, _ = time_generation(arguments, arguments.capture, directory / "warm-up", *warm_up)
    options = get_generation_options(arguments)
    timings = time_generation(arguments, arguments.capture, directory / "scene", *options)
    print_row("Warm-up (s)", "Whole (s)", "Training (s)", "GPU busy in training (%)")
    print_row(first_run, *timings)


def generate_enlarged_scene(arguments, directory):
    """Generate a capture of videos and a rig.json from frames that are enlarged to 1352x1014."""
    import av
    import cv2

    from real4d_hf.format.codecs.mp4 import VideoWriter

    rig = json.loads((arguments.capture / "rig.json").read_text())
    (capture := directory / "enlarged" / arguments.capture.name).mkdir(parents=True)
    width, height = 1352, 1014

    def enlarge_camera(camera):
        with av.open(arguments.capture / camera["footage"]) as video:
            fps, options = video.streams.video[0].average_rate, {"preset": "ultrafast", "crf": "14"}
            with VideoWriter(capture / camera["footage"], (height, width), fps, options) as writer:
                for frame in islice(video.decode(video=0), arguments.frames):
                    image = frame.to_ndarray(format="rgb24")
                    writer.write_frame(
                        cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC)
                    )
        camera |= {name: camera[name] * width / camera["width"] for name in ("fx", "cx")}
        camera |= {name: camera[name] * height / camera["height"] for name in ("fy", "cy")}
        camera |= {"width": width, "height": height}

    with ThreadPoolExecutor() as pool:
        list(pool.map(enlarge_camera, rig["cameras"]))
    (capture / "rig.json").write_text(json.dumps(rig))
    options = get_generation_options(arguments)
    timings = time_generation(arguments, capture, directory / "enlarged-scene", *options)
    print_row("Whole at 1352x1014 (s)", "Training (s)", "GPU busy in training (%)")
    print_row(*timings)


def time_rendered_samples(arguments, directory):
    """Time a shuffled DataLoader of rendered samples, and `render_batch`, at 392x518."""
    from torch.utils.data import DataLoader, RandomSampler

    from real4d_hf import Real4DDataset, load_scene

    root, size, count = directory / "scene", (392, 518), max(3200 // arguments.scale**2, 16)
    dataset = Real4DDataset(root, size, split="all", render=True, device=arguments.device)
    loader = DataLoader(dataset, 16, sampler=RandomSampler(dataset, True, count))
    scene = load_scene(root, dataset.trajectories[0].scene_path, arguments.device)
    intrinsics, c2w = (next(iter(loader))[trajectory].cpu() for trajectory in ("intrinsics", "c2w"))
    frames = np.random.default_rng(0).integers(1, scene.frames + 1, (count // 16, 16))

    def consume_batches(batches):
        float(sum(batch["depth"].sum() for batch in batches))  # waits for the device

    workloads = {
        "DataLoader": lambda: consume_batches(loader),
        "render_batch": lambda: consume_batches(
            scene.render_batch(intrinsics, c2w, each, size) for each in frames
        ),
    }
    print_row("Interface", "Samples a second")
    for name, elapsed in compare_times(workloads, rounds=1).items():
        print_row(name, round(count / elapsed))


STAGES = {
    "tests": run_tests,
    "counts": print_operation_counts,
    "matching": compare_matching,
    "gsplat": compare_with_gsplat,
    "generate": generate_scene,
    "samples": time_rendered_samples,
    "enlarged": generate_enlarged_scene,
}


if __name__ == "__main__":
    data, has_gpu = os.environ.get("REAL4D_TEST_DATA", "data"), torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; samples needs generate")
    parser.add_argument("--capture", type=Path, default=f"{data}/n3dv_small/cook_spinach")
    parser.add_argument("--holdout", default="cam00")
    parser.add_argument("--trajectory", default="cam01_10")
    parser.add_argument("--frames", type=int, help="how many; all by default")
    parser.add_argument("--preset", default="standard")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--out", type=Path, help="keeps the datasets, which are otherwise deleted")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    add_to_import_path(REPOSITORY)
    if sys.version_info < (3, 14):
        add_to_import_path(backports := REPOSITORY / "benchmarks/python312")
        runpy.run_path(str(backports / "sitecustomize.py"))
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "No GPU")
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := arguments.out or Path(temporary_directory)).mkdir(parents=True, exist_ok=True)
        for name in arguments.stages or (STAGES if arguments.device == "cuda" else ["counts"]):
            STAGES[name](arguments, directory)
