"""Average the pixels of a rig's depth maps over the cells of a voxel grid."""

import math

import numpy as np

from real4d_hf.core.arrays import F32, F64, U8, Bool
from real4d_hf.kernels.jit import compile_kernel


@compile_kernel
def average_voxels(
    depths: F32, masks: Bool, features: U8, to_rays: F64, origins: F64, side: float
) -> F64:
    """Return a row for each voxel: its pixel count, mean position, and mean of each feature.

    `depths` and `masks` are (V, H, W), and `features` is (V, H, W, C). The pixel (x, y) of a view
    lies at `origins[view] + depth * to_rays[view] @ (x, y, 1)`.
    """
    view_count, height, width, feature_count = features.shape
    capacity = int(masks.sum())
    table_size = 2 * capacity + 1
    keys, rows = np.empty(table_size, np.int64), np.full(table_size, -1, np.int32)
    sums, row_count, point = np.empty((capacity, 4 + feature_count)), 0, np.empty(3)
    for view in range(view_count):
        for y in range(height):
            for x in range(width):
                if not masks[view, y, x]:
                    continue
                key = 0
                for axis in range(3):
                    ray = to_rays[view, axis, 0] * x + to_rays[view, axis, 1] * y
                    ray += to_rays[view, axis, 2]
                    point[axis] = origins[view, axis] + depths[view, y, x] * ray
                    key = key << 20 | math.floor(point[axis] / side) & 0xFFFFF
                slot = (key * 0x2545F4914F6CDD1D >> 24 & 0x7FFFFFFF) % table_size
                while rows[slot] >= 0 and keys[slot] != key:  # linear probing
                    slot = (slot + 1) % table_size
                if rows[slot] < 0:
                    keys[slot], rows[slot] = key, row_count
                    sums[row_count] = 0
                    row_count += 1
                row = rows[slot]
                sums[row, 0] += 1
                for axis in range(3):
                    sums[row, 1 + axis] += point[axis]
                for k in range(feature_count):
                    sums[row, 4 + k] += features[view, y, x, k]
    for row in range(row_count):
        for k in range(1, 4 + feature_count):
            sums[row, k] /= sums[row, 0]
    return sums[:row_count].copy()
