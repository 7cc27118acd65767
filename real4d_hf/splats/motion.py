"""Scene flow interpolated from the nodes of a deformation graph.

A Gaussian's velocity is fitted only to the images, so motion is stored separately from the model.
Nodes cover every surface that may move, each with a local rigid motion. A surface with no node
nearby is static.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, I64, U8, Bool
from real4d_hf.geometry.cameras import is_in_view, project_points
from real4d_hf.geometry.motion import PointTracks
from real4d_hf.kernels.jit import compile_inline, compile_kernel

STATIC, DYNAMIC, UNKNOWN = range(3)
INFLUENCE_RADIUS = 1.6
"""A node has no weight beyond this distance, in node spacings."""
_COVERAGE_RADIUS = 1.2
"""A point's motion is known only if a node lies within this distance, in node spacings."""
WEIGHT_FALLOFF = 3.0
"""A node's weight is exp(-WEIGHT_FALLOFF * (distance / spacing)^2)."""
_MIN_LABEL_WEIGHT = 0.75
"""A point takes a label if nodes with that label have this fraction of the weight."""
_MAX_DEVIATION, _MAX_RELATIVE_DEVIATION = 0.06, 0.12
"""The nodes' predictions may deviate by these spacings, plus this fraction of the displacement."""
_OCCLUSION_TOLERANCE = 0.02
"""A point is occluded if it lies behind a surface by more than this fraction of the depth."""
_HASH_PRIMES = np.array([73_856_093, 19_349_663, 83_492_791])
_BUCKET_COUNT = 1 << 16


class DeformationNodes(NamedTuple):
    """The deformation-graph nodes of one frame, in model coordinates."""

    positions: F32  # (M, 3)
    translations: F32  # (M, 3) to the next frame
    rotations: F32  # (M, 3) rotation vectors to the next frame, in radians about each position
    labels: U8  # (M,) STATIC, DYNAMIC or UNKNOWN
    spacing: float  # between neighbors


@dataclass(frozen=True)
class SceneMotion:
    """The deformation nodes and point tracks of a scene, in model coordinates."""

    nodes: Sequence[DeformationNodes]  # for each frame but the last
    tracks: PointTracks


def interpolate_scene_flow(nodes: DeformationNodes, points: F32 | F64) -> F32:
    """Return the (N, 3) displacement of (N, 3) `points`: 0 where static, and NaN where unknown."""
    cell_size = 2 * INFLUENCE_RADIUS * nodes.spacing
    # A spatial hash lists each node in the eight cells that its influence radius overlaps.
    corners = np.indices((2, 2, 2)).reshape(3, 8).T - 0.5
    cells = np.floor(nodes.positions[:, None] / cell_size + corners).astype(np.int64)
    count = max(len(cells), 1)
    buckets = (cells @ _HASH_PRIMES) % _BUCKET_COUNT
    keys = np.unique(buckets * count + np.arange(len(cells))[:, None])
    starts = np.searchsorted(keys, np.arange(_BUCKET_COUNT + 1) * count)
    queries = np.ascontiguousarray(points, np.float32)
    return _blend_node_motions(nodes, queries, cell_size, starts, keys % count)


def compute_pixel_scene_flow(nodes: DeformationNodes, depth: F32, intrinsics: F64, c2w: F64) -> F32:
    """Return the (H, W, 3) scene flow of the surface at each pixel of the (H, W) `depth`."""
    points = _unproject_depth(depth, c2w[:3, :3] @ np.linalg.inv(intrinsics), c2w[:3, 3].copy())
    flow = interpolate_scene_flow(nodes, points.reshape(-1, 3))
    flow[np.flatnonzero(depth == 0)] = np.nan
    return flow.reshape(points.shape)


@compile_kernel
def _unproject_depth(depth: F32, to_rays: F64, origin: F64) -> F32:
    points = np.empty((depth.shape[0], depth.shape[1], 3), np.float32)
    for y in range(depth.shape[0]):
        for x in range(depth.shape[1]):
            for axis in range(3):
                ray = to_rays[axis, 0] * (x + 0.5) + to_rays[axis, 1] * (y + 0.5) + to_rays[axis, 2]
                points[y, x, axis] = origin[axis] + ray * depth[y, x]
    return points


def is_visible(points: F32, depth: F32, intrinsics: F64, c2w: F64) -> Bool:
    """Return whether each of (N, 3) `points` is in view, and not occluded by the (H, W) `depth`."""
    pixels, z = project_points(points.astype(np.float64), intrinsics, c2w)
    visible = is_in_view(pixels, z, (depth.shape[0], depth.shape[1]))
    x, y = pixels[visible].astype(np.int64).T
    surface = depth[y, x]
    visible[visible] = (z[visible] < surface * (1 + _OCCLUSION_TOLERANCE)) | (surface == 0)
    return visible


def compute_rotation_displacement(rotation: F32, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any]:
    """Return R p - p for the offset p = (x, y, z) and the (3, ...) vectors `rotation`.

    This is Rodrigues' formula, as a Taylor series in the angle.
    """
    a, b, c = rotation[0], rotation[1], rotation[2]
    squared = a * a + b * b + c * c
    sine, versine = 1 - squared / 6 * (1 - squared / 20), 0.5 - squared / 24
    u, v, w = b * z - c * y, c * x - a * z, a * y - b * x
    return (
        sine * u + versine * (b * w - c * v),
        sine * v + versine * (c * u - a * w),
        sine * w + versine * (a * v - b * u),
    )


compute_rotation_displacement_inline = compile_inline(compute_rotation_displacement)


@compile_kernel
def _blend_node_motions(
    nodes: DeformationNodes, points: F32, cell_size: float, starts: I64, members: I64
) -> F32:
    positions, translations, rotations, labels, spacing = nodes
    flow = np.zeros_like(points)
    weights, mean = np.empty(3), np.empty(3)
    for i in range(len(points)):
        bucket = 0
        for axis in range(3):
            bucket += math.floor(points[i, axis] / cell_size) * _HASH_PRIMES[axis]
        bucket %= _BUCKET_COUNT
        if starts[bucket] == starts[bucket + 1]:
            continue
        weights[:] = mean[:] = 0
        min_squared, second_moment = np.inf, 0.0
        for k in members[starts[bucket] : starts[bucket + 1]]:
            x, y = points[i, 0] - positions[k, 0], points[i, 1] - positions[k, 1]
            z = points[i, 2] - positions[k, 2]
            squared = (x * x + y * y + z * z) / spacing**2
            if not squared < INFLUENCE_RADIUS**2:
                continue
            min_squared, weight = min(min_squared, squared), math.exp(-WEIGHT_FALLOFF * squared)
            weights[labels[k]] += weight
            if labels[k] == DYNAMIC:
                rotated = compute_rotation_displacement_inline(rotations[k], x, y, z)
                for axis in range(3):
                    displacement = translations[k, axis] + rotated[axis]
                    mean[axis] += weight * displacement
                    second_moment += weight * displacement * displacement
        min_weight = _MIN_LABEL_WEIGHT * weights.sum()
        if weights[STATIC] >= min_weight:
            continue
        mean /= weights[DYNAMIC]
        speed = math.sqrt(mean[0] ** 2 + mean[1] ** 2 + mean[2] ** 2)
        tolerance = _MAX_DEVIATION * spacing + _MAX_RELATIVE_DEVIATION * speed
        is_consistent = second_moment / weights[DYNAMIC] - speed**2 < tolerance**2
        is_covered = min_squared < _COVERAGE_RADIUS**2
        is_known = weights[DYNAMIC] >= min_weight and is_consistent and is_covered
        for axis in range(3):
            flow[i, axis] = mean[axis] if is_known else np.nan
    return flow
