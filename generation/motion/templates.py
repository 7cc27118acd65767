"""Store the earlier appearance of tracks, and match it in a later frame.

As in frame-to-frame alignment, a camera is compared only with itself.
"""

from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, I64, Bool
from real4d_hf.generation.motion.alignment import (
    COLUMNS_SIZE,
    PRODUCTS_SIZE,
    accumulate_products,
    flush_products,
)
from real4d_hf.generation.motion.patches import (
    LOG_INTENSITY_NOISE,
    SCRATCH_SIZE,
    ImagePairs,
    NodePatches,
    decode_samples,
    project_samples,
    sample_patch,
)
from real4d_hf.generation.stereo.matching_cost import PackedImages
from real4d_hf.kernels import simd
from real4d_hf.kernels.jit import compile_inline, compile_kernel
from real4d_hf.kernels.simd import WIDTH, Lanes, load, store, sum_lanes

VIEWS_PER_KEYFRAME = 6
TEMPLATE_SIZE = 4 * WIDTH
"""A template is the x, y and z offsets of its samples in the track's local frame, in model units,
and then their log intensities, which are negative for invalid samples."""
_NOISE_VARIANCE = LOG_INTENSITY_NOISE**2
_MAX_UNEXPLAINED_FRACTION = 0.35  # of the template's variance
_MAX_INTENSITY_CHANGE = 25  # in log intensity; a larger change indicates another surface


class TrackPoses(NamedTuple):
    """Locates N tracks at one frame. Lengths are in node spacings."""

    positions: F32  # (N, 3)
    rotations: F32  # (N, 3, 3) from local offsets in model units to offsets in node spacings
    velocities: F32  # (N, 3) per frame
    delays: F32  # (V,) from the frame's time to each camera's exposure, in frames


class TemplateMatches(NamedTuple):
    equations: F32  # (N, 7, 7) the Hessian, with the gradient in the last row
    tested_counts: F32  # (N,) the templates whose view sees the track
    matched_counts: F32  # (N,) those whose texture is explained
    similar_counts: F32  # (N,) the sum of their fractions of samples with a similar intensity


@compile_inline
def _apply_rotation(r: F32, x: Lanes, y: Lanes, z: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    return (
        r[0, 0] * x + r[0, 1] * y + r[0, 2] * z,
        r[1, 0] * x + r[1, 1] * y + r[1, 2] * z,
        r[2, 0] * x + r[2, 1] * y + r[2, 2] * z,
    )


@compile_inline
def _sample_offsets(
    pairs: ImagePairs,
    images: PackedImages,
    poses: TrackPoses,
    track: int,
    view: int,
    offsets: tuple[Lanes, Lanes, Lanes],
    scratch: F32,
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return the intensity of `images` and its 3D gradient, at `offsets` from `track`."""
    p, v, delay = poses.positions[track], poses.velocities[track], poses.delays[view]
    x, y = offsets[0] + (p[0] + delay * v[0]), offsets[1] + (p[1] + delay * v[1])
    project_samples(pairs, view, x, y, offsets[2] + (p[2] + delay * v[2]), scratch, 0)
    return sample_patch(pairs, images, view, scratch, 0)


@compile_kernel
def extract_templates(
    patches: NodePatches, pairs: ImagePairs, poses: TrackPoses, inverse_rotations: F32
) -> tuple[I64, F32]:
    """Return the (N, K) views and (N, K, `TEMPLATE_SIZE`) templates in `pairs.current_images`.

    K is `VIEWS_PER_KEYFRAME`, and the view of an unused template is -1.
    """
    count = len(poses.positions)
    views = np.full((count, VIEWS_PER_KEYFRAME), -1)
    templates = np.zeros((count, VIEWS_PER_KEYFRAME, TEMPLATE_SIZE), np.float32)
    scratch, images = simd.allocate_scratch(SCRATCH_SIZE), pairs.current_images
    for track in range(count):
        start = patches.starts[track]
        for k in range(min(patches.starts[track + 1] - start, VIEWS_PER_KEYFRAME)):
            view, template = patches.views[start + k], templates[track, k]
            x, y, z, valid = decode_samples(patches, start + k)
            intensity = _sample_offsets(pairs, images, poses, track, view, (x, y, z), scratch)[0]
            x, y, z = _apply_rotation(inverse_rotations[track], x, y, z)
            views[track, k] = view
            store(template, 0, x)
            store(template, WIDTH, y)
            store(template, 2 * WIDTH, z)
            store(template, 3 * WIDTH, simd.where(valid > 0, intensity, -1))
    return views, templates


@compile_kernel
def match_templates(
    views: I64, templates: F32, visible: Bool, pairs: ImagePairs, poses: TrackPoses
) -> TemplateMatches:
    """Compare `templates` with `pairs.next_images`, in the (N, K) `views` that are `visible`."""
    count, images = len(views), pairs.next_images
    equations, counts = np.empty((count, 7, 7), np.float32), np.zeros((3, count), np.float32)
    scratch, centered = simd.allocate_scratch(SCRATCH_SIZE), simd.allocate_scratch(COLUMNS_SIZE)
    products = simd.allocate_scratch(PRODUCTS_SIZE)
    for track in range(count):
        for k, view in enumerate(views[track]):
            if view < 0 or not visible[track, view]:
                continue
            template = templates[track, k]
            x, y, z = load(template, 0), load(template, WIDTH), load(template, 2 * WIDTH)
            x, y, z = _apply_rotation(poses.rotations[track], x, y, z)
            after, gx, gy, gz = _sample_offsets(
                pairs, images, poses, track, view, (x, y, z), scratch
            )
            before = load(template, 3 * WIDTH)
            valid = simd.where(before >= 0, 1, 0)
            weights, change = valid / sum_lanes(valid), after - before
            is_similar = simd.absolute(change) < _MAX_INTENSITY_CHANGE
            counts[0, track] += 1
            counts[2, track] += sum_lanes(simd.where(is_similar, weights, 0))
            residual = change - sum_lanes(weights * change)
            before = before - sum_lanes(weights * before)
            squared = residual * residual
            error, variance = sum_lanes(weights * squared), sum_lanes(weights * before * before)
            max_error = _MAX_UNEXPLAINED_FRACTION * variance + 2 * _NOISE_VARIANCE
            if error < max_error:
                counts[1, track] += 1
                columns = gx, gy, gz, y * gz - z * gy, z * gx - x * gz, x * gy - y * gx, residual
                robust_weights = valid / (squared * 0.5 + (_NOISE_VARIANCE + error))
                accumulate_products(columns, robust_weights, centered, products)
        flush_products(products, equations[track])
    return TemplateMatches(equations, counts[0], counts[1], counts[2])
