"""Define the procedural materials of `solid_tracer`, band-limited to the pixel footprint."""

import math

from real4d_hf.generation.synthetic.ray_tracer import (
    Vector,
    get_hue_color,
    hash_cell,
    sample_noise,
    scale_vector,
)
from real4d_hf.kernels.jit import compile_inline, compile_kernel

PAINT, FABRIC, GRASS, CONCRETE, FOLIAGE, FACADE, SIDING, PRINT, LAMINATE = range(9)


@compile_kernel
def _sample_fractal_noise(
    u: float, v: float, frequency: float, octave_count: int, footprint: float, seed: int
) -> float:
    """Return zero-mean noise from `frequency` cycles per meter up, without octaves that alias."""
    total, amplitude = 0.0, 1.0
    for octave in range(octave_count):
        weight = min(1.0, 2 - 2 * frequency * footprint)
        if weight <= 0:
            break
        noise = sample_noise(frequency * u, frequency * v, seed + octave)
        total += weight * amplitude * (noise - 0.5)
        u, v = 0.8 * u + 0.6 * v, 0.8 * v - 0.6 * u  # Rotation decorrelates the octaves' grids.
        frequency, amplitude = 2.3 * frequency, 0.85 * amplitude
    return total


@compile_inline
def _shade_window_grid(
    wall_color: Vector, u: float, v: float, period: float, story_height: float, seed: int
) -> Vector:
    """Return `wall_color`, or the color of a window that repeats every `period` meters."""
    column, row = math.floor(u / period), math.floor(v / story_height)
    x, y = abs(u - (column + 0.5) * period), v - (row + 0.5) * story_height
    if x > 0.62 or abs(y) > 0.78 or hash_cell(column, row, seed + 3) < 0.1:
        return wall_color
    if x > 0.52 or abs(y) > 0.68 or x < 0.035:
        return 0.84, 0.84, 0.82  # the frame
    if y < 1.6 * hash_cell(column, row, seed + 1) - 1.4:
        return 0.7, 0.69, 0.64  # a blind
    reflection = sample_noise(1.5 * u, 1.5 * v, seed)
    gain = 0.7 + 0.35 * hash_cell(column, row, seed + 2) + 0.2 * reflection
    return scale_vector((0.45, 0.5, 0.57), gain)


@compile_kernel
def compute_albedo(
    material: int, color: Vector, u: float, v: float, footprint: float, seed: int
) -> Vector:
    """Return the color of `material` at `u`, `v`. These and the pixel `footprint` are in meters."""
    if material == PAINT:
        return color
    if material == FABRIC:  # Folds are elongated along v.
        folds = _sample_fractal_noise(u, 0.4 * v, 14.0, 2, footprint, seed)
        return scale_vector(color, 1 + 0.2 * folds)
    if material == GRASS:
        gain = 1 + 0.3 * _sample_fractal_noise(u, v, 0.7, 6, footprint, seed)
        dryness = 1 + 0.4 * (sample_noise(0.9 * u, 0.9 * v, seed + 9) - 0.5)
        return scale_vector((color[0] * dryness, color[1], color[2]), gain)
    if material == CONCRETE:
        gain = 1 + 0.055 * _sample_fractal_noise(u, v, 0.8, 5, footprint, seed)
        is_joint = u % 1.8 < 0.02 or v % 1.8 < 0.02
        return scale_vector(color, gain * (0.86 if is_joint else 1.0))
    if material == FOLIAGE:
        return scale_vector(color, 1 + 0.7 * _sample_fractal_noise(u, v, 3.0, 3, footprint, seed))
    if material == PRINT:
        if sample_noise(17 * u, 24 * v, seed + 1) > 0.62:
            return get_hue_color(hash_cell(0, 0, seed) + 0.4 * sample_noise(6 * u, 6 * v, seed))
        return color
    if material == LAMINATE:
        grain = _sample_fractal_noise(0.15 * u, v, 12.0, 3, footprint, seed)
        return scale_vector(color, 1 + 0.05 * grain)
    gain = 1 + 0.06 * _sample_fractal_noise(u, v, 0.4, 4, footprint, seed)
    period = 2.1 + 0.9 * hash_cell(0, 0, seed)
    if material == SIDING:
        gain *= 0.92 + 0.16 * (v / 0.24 % 1)
    elif v % 2.9 < 0.12:  # the joint between two stories of a FACADE
        gain *= 0.9
    return _shade_window_grid(scale_vector(color, gain), u, v, period, 2.9, seed)
