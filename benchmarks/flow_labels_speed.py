"""Time occlusion and backward flow: python benchmarks/flow_labels_speed.py DATASET_WITH_MOTION"""

import sys

import torch
from common import compare_times, print_row

from real4d_hf.loaders import ClipDataset

FRAME_COUNT = 8


def main(root):
    workloads = {}
    for name in ("motion", "flow_occluded", "backward_flow"):
        for length in (1, FRAME_COUNT):
            clips = ClipDataset(root, length=length, modalities=["image", name], split="all")
            indices = range(1, 1 + FRAME_COUNT // length)
            workloads[f"{name}, clips of {length}"] = lambda c=clips, i=indices: [c[k] for k in i]
    print_row("Modality", "ms a frame")
    for name, seconds in compare_times(workloads).items():
        print_row(name, 1000 * seconds / FRAME_COUNT)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1])
