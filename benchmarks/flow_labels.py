"""Score the occlusion mask and backward flow against ground truth in ray-traced scenes.

python benchmarks/flow_labels.py OUTPUT_DIRECTORY/Real4D

The dataset is the one that benchmarks/depth.py generates. Every third frame is scored.
"""

import sys
from collections import defaultdict

import numpy as np
from common import print_row

from real4d_hf import load_frame
from real4d_hf.generation.synthetic.realistic_scenes import Kitchen, Street
from real4d_hf.generation.synthetic.scenes import Studio
from real4d_hf.geometry.cameras import (
    get_pixel_centers,
    is_in_view,
    project_points,
    unproject_pixels,
)
from real4d_hf.geometry.motion import is_moving
from real4d_hf.storage import open_storage

SKY_DEPTH = 1e6  # in meters
SUPERSAMPLING = 3  # of the depth that decides true occlusion
DEPTH_TOLERANCE = 0.005  # relative


def create_scene(name):
    kind, _, seed = name.rpartition("_")
    return {"street": Street, "kitchen": Kitchen}.get(kind, Studio)(int(seed))


def compute_ground_truth(scene, previous, frame, following):
    """Return (H, W) occlusion, (H, W, 2) backward flow, and the (H, W) mask of moving pixels."""
    size, camera = frame.depth.shape, (frame.intrinsics, frame.c2w)
    pixels, depth = get_pixel_centers(size), scene.render_view(*camera, size, frame.time)[1]
    points = unproject_pixels(pixels, np.minimum(depth, SKY_DEPTH), *camera)
    origins = scene.advect_points(points, frame.time, previous.time)
    backward_flow = project_points(origins, previous.intrinsics, previous.c2w)[0] - pixels

    fine_size = size[0] * SUPERSAMPLING, size[1] * SUPERSAMPLING
    fine_camera = np.diag([SUPERSAMPLING, SUPERSAMPLING, 1]) @ following.intrinsics, following.c2w
    next_depth = scene.render_view(*fine_camera, fine_size, following.time)[1]
    moved = scene.advect_points(points, frame.time, following.time)
    targets, z = project_points(moved, *fine_camera)
    is_visible = is_in_view(targets, z, fine_size)
    x, y = (targets[is_visible] - 0.5).clip(0, np.subtract(fine_size[::-1], 2)).astype(int).T
    farthest = np.max([next_depth[y + dy, x + dx] for dy in (0, 1) for dx in (0, 1)], 0)
    is_visible[is_visible] = z[is_visible] < farthest * (1 + DEPTH_TOLERANCE)
    return ~is_visible, backward_flow, is_moving(origins - points)


def compare_frame(frame, truth):
    """Return the per-pixel values whose means are the scores."""
    is_occluded, backward_flow, is_dynamic = truth
    is_labeled, is_valid = frame.flow_occluded_valid, frame.backward_flow_valid
    error = np.linalg.norm(frame.backward_flow - backward_flow, axis=-1)
    return {
        "Occlusion: valid, % of flow_valid": 100 * is_labeled[frame.flow_valid],
        "Occlusion: valid, % of occluded": 100 * is_labeled[frame.flow_valid & is_occluded],
        "Occlusion: accuracy, %": 100 * (frame.flow_occluded == is_occluded)[is_labeled],
        "Occlusion: precision, %": 100 * is_occluded[frame.flow_occluded],
        "Occlusion: recall, %": 100 * frame.flow_occluded[is_labeled & is_occluded],
        "Backward: valid, % of depth": 100 * is_valid[frame.depth > 0],
        "Backward: valid, % of moving depth": 100 * is_valid[is_dynamic & (frame.depth > 0)],
        "Backward: static error, px": error[is_valid & ~is_dynamic],
        "Backward: moving error, px": error[is_valid & is_dynamic],
        "Backward: error over 1 px, %": 100 * (error[is_valid] > 1),
    }


def main(root):
    storage, values = open_storage(root), defaultdict(lambda: defaultdict(list))
    for key in storage.list_trajectories():
        for number in range(2, storage.get_frame_count(key), 3):
            frames = [
                load_frame(root, key.scene_path, key.name, number + offset, modalities=["motion"])
                for offset in (-1, 0, 1)
            ]
            truth = compute_ground_truth(create_scene(key.scene), *frames)
            for name, samples in compare_frame(frames[1], truth).items():
                values[name][key.scene].append(samples)
    print_row("", *next(iter(values.values())))
    for name, by_scene in values.items():
        print_row(name, *(f"{np.concatenate(each).mean():.3f}" for each in by_scene.values()))


if __name__ == "__main__":
    main(sys.argv[1])
