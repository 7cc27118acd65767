"""Blur values within the regions of an image, without crossing its edges."""

import numpy as np

from real4d_hf.core.arrays import F32
from real4d_hf.kernels.jit import compile_kernel


def smooth_values(values: F32, guide: F32, radius: float) -> F32:
    """Blur the (H, W, C) `values` over `radius` image widths, preserving the edges of `guide`."""
    result = values.copy()
    _apply_recursive_filter(result, guide, radius * guide.shape[1])
    return result


@compile_kernel
def _apply_recursive_filter(values: F32, guide: F32, radius: float) -> None:
    """Filter `values` in place with the domain transform (Gastal and Oliveira) of `guide`."""
    height, width, channel_count = values.shape
    for scale in (1.0, 0.5, 0.25):
        for dy, dx in ((0, 1), (0, -1), (1, 0), (-1, 0)):
            for y in range(max(dy, 0), height) if dy >= 0 else range(height - 2, -1, -1):
                for x in range(max(dx, 0), width) if dx >= 0 else range(width - 2, -1, -1):
                    gradient = 0.0
                    for c in range(3):
                        gradient += abs(guide[y, x, c] - guide[y - dy, x - dx, c]) / 3
                    weight = np.exp(-(1 / radius + min(max(gradient - 1, 0), 30) / 15) / scale)
                    for c in range(channel_count):
                        values[y, x, c] += weight * (values[y - dy, x - dx, c] - values[y, x, c])
