"""Score 60-frame tracks and scene flow against a ray-traced walking figure.

python benchmarks/motion_accuracy.py OUTPUT_DIRECTORY [--seed 11] [--preset draft]

An interrupted run resumes. A scene from an earlier release is rechecked without training.
"""

import argparse
from pathlib import Path

from depth import print_score

from real4d_hf.format.layout import Trajectory
from real4d_hf.generation.pipeline.generate import generate_scenes
from real4d_hf.generation.pipeline.options import GenerateOptions
from real4d_hf.generation.synthetic import ground_truth
from real4d_hf.generation.synthetic.realistic_scenes import Walk
from real4d_hf.generation.synthetic.scenes import render_realistic_capture
from real4d_hf.storage import open_storage

SIZE, FRAME_COUNT, FPS = (240, 320), 61, 30
TRAJECTORY_NAME = "cam01_10"  # a diagonal between the rig's rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--preset", default="draft")
    arguments = parser.parse_args()
    scene, root = Walk(arguments.seed), arguments.output_directory / "Real4D"
    capture = arguments.output_directory / "captures" / f"walk_{arguments.seed}"
    if not (capture / "rig.json").exists():
        capture.mkdir(parents=True, exist_ok=True)
        render_realistic_capture(capture, scene, SIZE, FRAME_COUNT, FPS)
    options = GenerateOptions(
        preset=arguments.preset,
        trajectories=[TRAJECTORY_NAME],
        metres_per_unit=1,
        modalities=["images", "depths", "confidence", "splats", "motion"],
    )
    for recheck in (False, True):
        generate_scenes([capture], root, options, recheck=recheck)
    storage, trajectory = open_storage(root), Trajectory("custom", capture.name, TRAJECTORY_NAME)
    print_score("motion", ground_truth.score_motion(storage, [trajectory], scene))
    print_score("tracks", ground_truth.score_long_tracks(storage, trajectory, scene))


if __name__ == "__main__":
    main()
