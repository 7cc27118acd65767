"""Score depth, confidence and motion against ground truth in ray-traced scenes.

python benchmarks/depth.py OUTPUT_DIRECTORY [--scenes studio street kitchen] [--cameras 16 8 5]
    [--seed 7] [--plot docs/depth.png]

`--cameras` gives the sizes of the studio's ring. An interrupted run resumes. `--plot` needs
matplotlib.
"""

import argparse
import importlib.util
from pathlib import Path

import numpy as np

from real4d_hf import load_frame, load_scene
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.modalities import get_default_modalities
from real4d_hf.generation.pipeline.generate import generate_scenes
from real4d_hf.generation.pipeline.options import GenerateOptions
from real4d_hf.generation.synthetic import ground_truth
from real4d_hf.generation.synthetic.realistic_scenes import Kitchen, Street
from real4d_hf.generation.synthetic.scenes import (
    Studio,
    render_realistic_capture,
    render_synthetic_capture,
)
from real4d_hf.geometry.motion import PinholeCamera
from real4d_hf.storage import open_storage

FRAME_COUNT = 16
STUDIO_SIZE, STUDIO_FPS = (240, 320), 15
REALISTIC_SIZE, REALISTIC_FPS = (288, 384), 30
REALISTIC_SCENES = {"street": Street, "kitchen": Kitchen}
SCORED_MODALITIES = ["image", "depth", "confidence"]


def write_ring_capture(directory, studio, camera_count):
    """Write the capture if it is missing. Return trajectories that span a fifth of the ring."""
    if not (directory / "poses_bounds.npy").exists():
        directory.mkdir(parents=True, exist_ok=True)
        grid = (1, camera_count) if camera_count % 2 else (2, camera_count // 2)
        render_synthetic_capture(directory, studio, grid, STUDIO_SIZE, FRAME_COUNT, STUDIO_FPS)
    starts, step = np.arange(4) * camera_count // 4, max(camera_count // 5, 1)
    return [f"cam{start:02d}_{(start + step) % camera_count:02d}" for start in starts]


def write_realistic_capture(directory, scene):
    """Write the capture if it is missing. Return diagonal trajectories between the rig's rows."""
    if not (directory / "rig.json").exists():
        directory.mkdir(parents=True, exist_ok=True)
        render_realistic_capture(directory, scene, REALISTIC_SIZE, FRAME_COUNT, REALISTIC_FPS)
    column_count = scene.grid[1]
    starts = np.linspace(0, column_count - 2, 4).round().astype(int)
    return [f"cam{start:02d}_{start + column_count + 1:02d}" for start in starts]


def write_captures(directory, scene_names, camera_counts, seed):
    """Yield the label, scene, capture directory and trajectory names of each benchmark case."""
    for name in scene_names:
        if name in REALISTIC_SCENES:
            scene, capture = REALISTIC_SCENES[name](seed), directory / f"{name}_{seed}"
            yield name, scene, capture, write_realistic_capture(capture, scene)
            continue
        for count in camera_counts:
            scene, capture = Studio(seed), directory / f"ring{count}_{seed}"
            names = write_ring_capture(capture, scene, count)
            yield f"studio, {count} cameras", scene, capture, names


def generate_scene(root, capture, trajectory_names, preset):
    options = GenerateOptions(
        preset=preset,
        trajectories=trajectory_names,
        metres_per_unit=1,
        modalities=[*get_default_modalities(), "motion"],
    )
    generate_scenes([capture], root, options)
    return [Trajectory("custom", capture.name, name) for name in trajectory_names]


def score_confidence(root, trajectories, scene):
    """Return the `DepthScore` of the released files, and that of dense renders of the same views.

    Every second frame is scored, without the first and the last, which are at training cameras.
    """
    loaded, released, dense = load_scene(root, trajectories[0].scene_path), [], []
    for trajectory in trajectories:
        for number in range(2, loaded.frames, 2):
            stored = load_frame(
                root, trajectory.scene_path, trajectory.name, number, modalities=SCORED_MODALITIES
            )
            camera = PinholeCamera(stored.intrinsics, stored.c2w)
            rendered = loaded.render(*camera, stored.depth.shape, number, min_confidence=0)
            for comparisons, frame in ((released, stored), (dense, rendered)):
                maps = frame.image, frame.depth, frame.confidence, frame.image_mask
                comparisons.append(ground_truth.compare_frame(scene, camera, stored.time, *maps))
    return ground_truth.score_depth(released), ground_truth.score_depth(dense)


def print_score(title, score):
    metrics = {name: value for name, value in score._asdict().items() if name != "levels"}
    print(f"{title}:", ", ".join(f"{name} {value:.3f}" for name, value in metrics.items()))
    for confidence, pixel_pct, inlier_rate in getattr(score, "levels", ()):
        print(f"  confidence {confidence:.2f}: observed {inlier_rate:.3f} on {pixel_pct:5.2f} %")


def plot_scores(scores, file):
    """Plot a reliability diagram and outlier curves. `scores` maps labels to (released, dense)."""
    from matplotlib.figure import Figure

    figure = Figure((9, 3.8), layout="constrained")
    reliability_axes, curve_axes = figure.subplots(1, 2)
    reliability_axes.fill_between([0, 1], [-0.1, 0.9], [0.1, 1.1], color="0.92")
    reliability_axes.plot([0, 1], [0, 1], color="0.6", linewidth=1)
    for label, (released, dense) in scores.items():
        confidence, pixel_pct, inlier_rate = np.reshape(dense.levels, (-1, 3)).T
        is_frequent = pixel_pct >= ground_truth.MIN_LEVEL_PCT
        reliability_axes.plot(confidence[is_frequent], inlier_rate[is_frequent], ".-")
        curve = ground_truth.compute_outlier_curve(dense.levels)
        (line,) = curve_axes.plot(*curve.T, ".-", label=label)
        marker_style = {"color": line.get_color(), "fillstyle": "none", "markersize": 10}
        curve_axes.plot(released.valid_pct, released.outlier_pct, "o", **marker_style)
    reliability_axes.set(
        xlabel="Confidence", ylabel="Fraction within 5 %", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02)
    )
    curve_axes.set_yscale("symlog", linthresh=0.1)  # A curve can reach 0.
    curve_axes.set(xlabel="Valid pixels (%)", ylabel="Of those, over 5 % off (%)", ylim=(0, None))
    curve_axes.yaxis.set_major_formatter("{x:g}")
    curve_axes.legend(loc="upper left")
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.savefig(file, dpi=100)


def main():
    scene_names = ["studio", *REALISTIC_SCENES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--scenes", nargs="+", choices=scene_names, default=scene_names)
    parser.add_argument("--cameras", nargs="+", type=int, default=[16, 8, 5])
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--preset", default="standard")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    root, scores = arguments.output_directory / "Real4D", {}
    for label, scene, capture, names in write_captures(
        arguments.output_directory / "captures", arguments.scenes, arguments.cameras, arguments.seed
    ):
        trajectories = generate_scene(root, capture, names, arguments.preset)
        storage = open_storage(root)
        print_score(label, ground_truth.score_reconstruction(storage, trajectories, scene))
        print_score(f"{label}, motion", ground_truth.score_motion(storage, trajectories, scene))
        released, dense = scores[label] = score_confidence(root, trajectories, scene)
        print_score(f"{label}, released", released)
        print_score(f"{label}, min_confidence=0", dense)
    if arguments.plot:
        plot_scores(scores, arguments.plot)


if __name__ == "__main__":
    main()
