"""Ray-trace rigidly posed boxes, cylinders and capsules under a sky, with exact depth."""

import math
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, Array, Bool, Size
from real4d_hf.generation.synthetic.materials import compute_albedo
from real4d_hf.generation.synthetic.ray_tracer import (
    SUBPIXEL_OFFSETS,
    Vector,
    add_vectors,
    compute_dot,
    compute_ray,
    intersect_slab,
    scale_vector,
)
from real4d_hf.generation.synthetic.solids import BOX, CAPSULE, Solid
from real4d_hf.kernels.jit import compile_inline, compile_kernel

_TILE_SIZE = 8
_HIT_TOLERANCE = 1e-3  # of a ray's length, so that a point is not occluded by its own surface
_LIGHT_RADIUS = 0.08  # in radians; each subpixel sample uses another point of the light
_INDOOR_FALLOFF = 0.2  # per squared meter
_SKY_HORIZON_COLOR, _SKY_ZENITH_SHIFT = (0.86, 0.89, 0.93), (-0.16, -0.09, 0.0)

# The columns of the packed (N, 22) solids. The world-to-local rotation is in columns 0 to 8.
_CENTER, _HALF_SIZE, _COLOR = 9, 12, 15
_SHAPE, _MATERIAL, _BOUNDING_RADIUS, _CASTS_SHADOW = range(18, 22)


class Lighting(NamedTuple):
    direction: Vector  # the unit vector toward the light
    ambient: float
    diffuse: float
    center: Vector = (0.0, 0.0, 0.0)  # of an indoor light
    radius: float = 0.0  # Within this many meters of `center`, intensity decreases with distance.


def trace_solids(
    solids: list[Solid], lighting: Lighting, seed: int, intrinsics: F64, c2w: F64, size: Size
) -> tuple[F32, F32]:
    """Return the (H, W, 3) image with white at 1, and the (H, W) z-depth, infinite for the sky."""
    packed = np.array([_pack_solid(solid) for solid in solids])
    bounds = np.array([_compute_screen_bounds(solid, intrinsics, c2w) for solid in solids])
    image, depth = np.empty((*size, 3), np.float32), np.empty(size, np.float32)
    pixel_to_world = c2w[:3, :3] @ np.linalg.inv(intrinsics)
    origin = (float(c2w[0, 3]), float(c2w[1, 3]), float(c2w[2, 3]))
    _render_tiles(origin, pixel_to_world, packed, bounds, lighting, seed, image, depth)
    return image, depth


def is_unoccluded(solids: list[Solid], points: F64, origins: F64) -> Bool:
    """Return the (N, V) mask of the rays from (V, 3) `origins` that reach the (N, 3) `points`."""
    return _test_rays(np.array([_pack_solid(solid) for solid in solids]), points, origins)


def _pack_solid(solid: Solid) -> F64:
    scalars = solid.shape, solid.material, solid.bounding_radius, solid.casts_shadow
    vectors = *solid.rotation.T, solid.center, solid.half_size, solid.color
    return np.concatenate([*vectors, np.array(scalars)])


def _compute_screen_bounds(solid: Solid, intrinsics: F64, c2w: F64) -> F64:
    """Return (4,) minimum x, y and maximum x, y, in pixels, that contain the image of `solid`."""
    corners = (solid.compute_corners() - c2w[:3, 3]) @ c2w[:3, :3] @ intrinsics.T
    if corners[:, 2].min() <= 0:
        return np.array([-np.inf, -np.inf, np.inf, np.inf])
    pixels = corners[:, :2] / corners[:, 2:]
    return np.concatenate([pixels.min(0), pixels.max(0)])


@compile_inline
def _get_vector(solids: F64, index: int, column: int) -> Vector:
    return solids[index, column], solids[index, column + 1], solids[index, column + 2]


@compile_inline
def _rotate_to_local(solids: F64, index: int, vector: Vector) -> Vector:
    return (
        compute_dot(_get_vector(solids, index, 0), vector),
        compute_dot(_get_vector(solids, index, 3), vector),
        compute_dot(_get_vector(solids, index, 6), vector),
    )


@compile_inline
def _get_center_offset(solids: F64, index: int, point: Vector) -> Vector:
    return add_vectors(point, scale_vector(_get_vector(solids, index, _CENTER), -1.0))


@compile_inline
def _intersect_sphere(origin: Vector, ray: Vector, radius: float) -> tuple[float, float]:
    """Return the entry and exit parameters for a sphere at zero. The interval may be empty."""
    a, b = compute_dot(ray, ray), -compute_dot(origin, ray)
    discriminant = b * b - a * (compute_dot(origin, origin) - radius * radius)
    if discriminant <= 0:
        return np.inf, -np.inf
    return (b - math.sqrt(discriminant)) / a, (b + math.sqrt(discriminant)) / a


@compile_inline
def _intersect_solid(solids: F64, index: int, origin: Vector, ray: Vector) -> float:
    """Return the parameter at which `ray` enters the solid `index`, or infinity."""
    start = _rotate_to_local(solids, index, _get_center_offset(solids, index, origin))
    ray, half = _rotate_to_local(solids, index, ray), _get_vector(solids, index, _HALF_SIZE)
    near, far = intersect_slab(start[1], ray[1], -half[1], half[1])
    if solids[index, _SHAPE] == BOX:
        near_x, far_x = intersect_slab(start[0], ray[0], -half[0], half[0])
        near_z, far_z = intersect_slab(start[2], ray[2], -half[2], half[2])
        near, far = max(near, near_x, near_z), min(far, far_x, far_z)
    else:
        side = _intersect_sphere((start[0], 0.0, start[2]), (ray[0], 0.0, ray[2]), half[0])
        near, far = max(near, side[0]), min(far, side[1])
    t_hit = near if 0 < near < far else np.inf
    if solids[index, _SHAPE] == CAPSULE:
        for y in (-half[1], half[1]):
            near = _intersect_sphere((start[0], start[1] - y, start[2]), ray, half[0])[0]
            if 0 < near < t_hit:
                t_hit = near
    return t_hit


@compile_inline
def _find_first_hit(solids: F64, indices: Array, origin: Vector, ray: Vector) -> tuple[float, int]:
    t_hit, hit_index = np.inf, -1
    for index in indices:
        t = _intersect_solid(solids, index, origin, ray)
        if t < t_hit:
            t_hit, hit_index = t, index
    return t_hit, hit_index


@compile_kernel
def _test_rays(solids: F64, points: F64, origins: F64) -> Bool:
    result, indices = np.empty((len(points), len(origins)), np.bool_), np.arange(len(solids))
    for i in range(len(points)):
        for view in range(len(origins)):
            origin = _get_vector(origins, view, 0)
            ray = add_vectors(_get_vector(points, i, 0), scale_vector(origin, -1.0))
            result[i, view] = _find_first_hit(solids, indices, origin, ray)[0] > 1 - _HIT_TOLERANCE
    return result


@compile_inline
def _is_shadowed(solids: F64, point: Vector, to_light: Vector) -> bool:
    squared_length = compute_dot(to_light, to_light)
    for index in range(len(solids)):
        if solids[index, _CASTS_SHADOW]:
            offset = _get_center_offset(solids, index, point)
            excess = compute_dot(offset, offset) - solids[index, _BOUNDING_RADIUS] ** 2
            may_hit = excess * squared_length < min(compute_dot(offset, to_light), 0.0) ** 2
            if may_hit and _intersect_solid(solids, index, point, to_light) < np.inf:
                return True
    return False


@compile_inline
def _compute_surface(solids: F64, index: int, point: Vector) -> tuple[Vector, float, float]:
    """Return the local unit normal and the texture coordinates, in meters, at the world `point`."""
    x, y, z = _rotate_to_local(solids, index, _get_center_offset(solids, index, point))
    half, shape = _get_vector(solids, index, _HALF_SIZE), solids[index, _SHAPE]
    gap_x, gap_y, gap_z = half[0] - abs(x), half[1] - abs(y), half[2] - abs(z)
    if shape != BOX:
        gap_x = gap_z = half[0] - math.hypot(x, z)
    if shape != CAPSULE and gap_y < min(gap_x, gap_z):
        return (0.0, np.sign(y), 0.0), x, z
    if shape != BOX:
        cap_y = y - min(max(y, -half[1]), half[1])
        return scale_vector((x, cap_y, z), 1 / half[0]), half[0] * math.atan2(x, -z), y
    if gap_x < gap_z:
        return (np.sign(x), 0.0, 0.0), z + half[2], y + half[1]
    return (0.0, 0.0, np.sign(z)), x + half[0], y + half[1]


@compile_inline
def _shade_hit(
    solids: F64,
    index: int,
    point: Vector,
    footprint: float,
    lighting: Lighting,
    to_light: Vector,
    seed: int,
) -> Vector:
    normal, u, v = _compute_surface(solids, index, point)
    cosine = compute_dot(normal, _rotate_to_local(solids, index, lighting.direction))
    upward = compute_dot(normal, _rotate_to_local(solids, index, (0.0, -1.0, 0.0)))
    gain = lighting.ambient * (1 + 0.15 * upward + 0.15 * cosine)
    if cosine > 0 and not _is_shadowed(solids, point, to_light):
        gain += lighting.diffuse * cosine
    offset = add_vectors(point, scale_vector(lighting.center, -1.0))
    if compute_dot(offset, offset) < lighting.radius**2:
        gain *= 0.5 + 0.5 / (1 + _INDOOR_FALLOFF * compute_dot(offset, offset))
    material, color = int(solids[index, _MATERIAL]), _get_vector(solids, index, _COLOR)
    return scale_vector(compute_albedo(material, color, u, v, footprint, 997 * seed + index), gain)


@compile_inline
def _shade_sky(ray: Vector) -> Vector:
    elevation = -ray[1] / math.sqrt(compute_dot(ray, ray))
    return add_vectors(_SKY_HORIZON_COLOR, scale_vector(_SKY_ZENITH_SHIFT, elevation))


@compile_kernel
def _render_tiles(
    origin: Vector,
    pixel_to_world: F64,
    solids: F64,
    bounds: F64,
    lighting: Lighting,
    seed: int,
    image: F32,
    depth: F32,
) -> None:
    height, width = depth.shape
    pixel_angle = math.sqrt((pixel_to_world[:, 0] ** 2).sum())
    candidates = np.empty(len(solids), np.int64)
    for top in range(0, height, _TILE_SIZE):
        for left in range(0, width, _TILE_SIZE):
            bottom, right, count = min(top + _TILE_SIZE, height), min(left + _TILE_SIZE, width), 0
            for i in range(len(solids)):
                candidates[count] = i
                overlaps_x = bounds[i, 0] <= right and bounds[i, 2] >= left
                count += overlaps_x and bounds[i, 1] <= bottom and bounds[i, 3] >= top
            indices = candidates[:count]
            for y in range(top, bottom):
                for x in range(left, right):
                    # Rays have unit z in the camera, so the ray parameter is z-depth.
                    ray = compute_ray(pixel_to_world, x + 0.5, y + 0.5)
                    depth[y, x] = _find_first_hit(solids, indices, origin, ray)[0]
                    total = (0.0, 0.0, 0.0)
                    for dx, dy in SUBPIXEL_OFFSETS:
                        ray = compute_ray(pixel_to_world, x + dx, y + dy)
                        t, index = _find_first_hit(solids, indices, origin, ray)
                        if index < 0:
                            total = add_vectors(total, _shade_sky(ray))
                            continue
                        point = add_vectors(origin, scale_vector(ray, t - 1e-6))
                        jitter = scale_vector((dx - 0.5, dy - 0.5, 0.0), 2 * _LIGHT_RADIUS)
                        to_light = add_vectors(lighting.direction, jitter)
                        color = _shade_hit(
                            solids, index, point, t * pixel_angle, lighting, to_light, seed
                        )
                        total = add_vectors(total, color)
                    for channel in range(3):
                        image[y, x, channel] = total[channel] / len(SUBPIXEL_OFFSETS)
