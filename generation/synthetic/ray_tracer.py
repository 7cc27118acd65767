"""Ray-trace boxes and spheres in a room, with exact depth.

The world is in meters with y down, and the floor is at y = 0.
"""

import math
from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, U8, Size
from real4d_hf.generation.synthetic.base import SyntheticScene
from real4d_hf.kernels.jit import compile_inline, compile_kernel

Vector = tuple[float, float, float]

FLOOR, WALL, WOOD, CLOTH, BOOKS, PAINTING, SPHERE, TEXTURELESS, SPECULAR = range(9)
SUBPIXEL_OFFSETS = ((0.375, 0.125), (0.875, 0.375), (0.625, 0.875), (0.125, 0.625))
_REFLECTANCE = 0.45  # of the SPECULAR material


class TracedGeometry(NamedTuple):
    """Describes a scene at one time."""

    bounds: F64  # (6,) the room's lower and upper corners
    light_position: Vector
    boxes: F64  # (N, 10) lower corner, upper corner, material, color
    spheres: F64  # (M, 8) center, radius, color, rotation about the vertical axis in radians
    seed: int


class TracedScene(SyntheticScene):
    """Models a closed room with static boxes and moving spheres."""

    @abstractmethod
    def build_geometry(self, time: float) -> TracedGeometry:
        """Return the geometry at `time` seconds."""

    def render_view(self, intrinsics: F64, c2w: F64, size: Size, time: float) -> tuple[U8, F32]:
        image, depth = np.empty((*size, 3), np.uint8), np.empty(size, np.float32)
        pixel_to_world = c2w[:3, :3] @ np.linalg.inv(intrinsics)
        origin = (float(c2w[0, 3]), float(c2w[1, 3]), float(c2w[2, 3]))
        _render_image(origin, pixel_to_world, self.build_geometry(time), image, depth)
        return image, depth

    def advect_points(
        self, points: F64, time: float, target_time: float, margin: float = 1e-3
    ) -> F64:
        result = points.copy()
        spheres = (self.build_geometry(t).spheres for t in (time, target_time))
        for start, end in zip(*spheres, strict=True):
            on_sphere = np.linalg.norm(points - start[:3], axis=-1) < start[3] + margin
            cos, sin = math.cos(end[7] - start[7]), math.sin(end[7] - start[7])
            rotation = np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])
            result[on_sphere] = end[:3] + (points[on_sphere] - start[:3]) @ rotation.T
        return result


@compile_inline
def hash_cell(x: int, y: int, seed: int) -> float:
    bits = (x * 374761393 + y * 668265263 + seed * 2147483647) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 13)) * 1274126177) & 0xFFFFFFFF
    return ((bits ^ (bits >> 16)) & 0xFFFF) / 65535


@compile_kernel
def sample_noise(x: float, y: float, seed: int) -> float:
    """Return smooth value noise in [0, 1] at `x`, `y`."""
    i, j = math.floor(x), math.floor(y)
    u, v = x - i, y - j
    u, v = u * u * (3 - 2 * u), v * v * (3 - 2 * v)
    low = hash_cell(i, j, seed) * (1 - u) + hash_cell(i + 1, j, seed) * u
    high = hash_cell(i, j + 1, seed) * (1 - u) + hash_cell(i + 1, j + 1, seed) * u
    return low * (1 - v) + high * v


@compile_inline
def scale_vector(vector: Vector, factor: float) -> Vector:
    return vector[0] * factor, vector[1] * factor, vector[2] * factor


@compile_inline
def get_hue_color(hue: float) -> Vector:
    hue *= 2 * math.pi
    red, green = 0.55 + 0.35 * math.cos(hue), 0.48 + 0.28 * math.cos(hue - 1.3)
    return red, green, 0.45 + 0.3 * math.cos(hue - 2.8)


@compile_kernel
def _compute_albedo(material: int, base_color: Vector, u: float, v: float, seed: int) -> Vector:
    """Return the color of `material` at the texture coordinates `u`, `v`, in meters."""
    if material == TEXTURELESS:
        return base_color
    gain = 0.8 + 0.22 * sample_noise(9 * u, 9 * v, seed)
    gain += 0.14 * sample_noise(23 * u, 23 * v, seed)
    if material == FLOOR:
        radius = math.hypot((u - 0.4) / 1.3, v - 2.0)
        if radius < 0.85:  # the rug
            return scale_vector(get_hue_color(0.13 * math.floor(radius * 8) + 0.1 * seed), gain)
        plank = math.floor(u / 0.2)
        shade = hash_cell(plank, math.floor(v / 0.9 + hash_cell(plank, 0, seed)), seed)
        wood_gain = 0.7 + 0.2 * shade + 0.25 * sample_noise(28 * u, 5 * v, seed)
        return scale_vector((0.7, 0.5, 0.32), wood_gain * gain)
    if material == WALL:
        if v > -0.12:
            return scale_vector((0.92, 0.9, 0.86), gain)
        row = math.floor(v / 0.15)
        shade = hash_cell(math.floor(u / 0.36 + 0.5 * row), row, seed)
        brick_color = 0.88, 0.76 + 0.05 * shade, 0.64 + 0.1 * shade
        return scale_vector(brick_color, (0.84 + 0.14 * shade) * gain)
    if material == BOOKS:
        shelf, book = math.floor(v / 0.38), math.floor(u / 0.08)
        height = -v % 0.38
        if height < 0.05:
            return scale_vector(base_color, gain)
        if height < 0.22 + 0.13 * hash_cell(book, shelf, seed + 1):
            return scale_vector(get_hue_color(hash_cell(book, shelf, seed)), gain)
        return scale_vector(base_color, 0.4 * gain)
    if material == PAINTING and abs(u - 1.2) < 0.74 and abs(v + 1.65) < 0.39:
        hue = 1.2 * sample_noise(2.5 * u, 3.5 * v, seed) + 0.3 * sample_noise(8 * u, 8 * v, seed)
        return get_hue_color(hue)
    if material == SPHERE and (math.floor(u * 3) + math.floor(v * 3)) % 2:
        return scale_vector((0.95, 0.93, 0.88), gain)
    return scale_vector(base_color, gain)


@compile_inline
def intersect_slab(origin: float, ray: float, low: float, high: float) -> tuple[float, float]:
    a, b = (low - origin) / ray, (high - origin) / ray
    return min(a, b), max(a, b)


@compile_kernel
def _intersect_scene(origin: Vector, ray: Vector, scene: TracedGeometry) -> tuple[float, int, int]:
    """Return the ray parameter, the object index and the face axis of the first hit of `ray`.

    Index -1 is the room. The boxes follow, and then the spheres.
    """
    boxes, spheres = scene.boxes, scene.spheres
    t_hit, index, axis = np.inf, -1, 0
    for k in range(3):
        far = intersect_slab(origin[k], ray[k], scene.bounds[k], scene.bounds[k + 3])[1]
        if far < t_hit:
            t_hit, axis = far, k
    for i in range(len(boxes)):
        t_enter, t_exit, face = 0.0, t_hit, -1
        for k in range(3):
            near, far = intersect_slab(origin[k], ray[k], boxes[i, k], boxes[i, k + 3])
            if near > t_enter:
                t_enter, face = near, k
            t_exit = min(t_exit, far)
        if face >= 0 and t_enter < t_exit:
            t_hit, index, axis = t_enter, i, face
    a = ray[0] ** 2 + ray[1] ** 2 + ray[2] ** 2
    for i in range(len(spheres)):
        x, y, z = spheres[i, 0] - origin[0], spheres[i, 1] - origin[1], spheres[i, 2] - origin[2]
        b = x * ray[0] + y * ray[1] + z * ray[2]
        discriminant = b**2 - a * (x * x + y * y + z * z - spheres[i, 3] ** 2)
        if discriminant > 0 and 0 < (b - math.sqrt(discriminant)) / a < t_hit:
            t_hit, index = (b - math.sqrt(discriminant)) / a, len(boxes) + i
    return t_hit, index, axis


@compile_kernel
def _shade_surface(
    origin: Vector, ray: Vector, scene: TracedGeometry
) -> tuple[Vector, Vector, Vector, int]:
    """Return the shaded color, position, normal and material of the first hit of `ray`."""
    boxes, light = scene.boxes, scene.light_position
    t, index, axis = _intersect_scene(origin, ray, scene)
    t -= 1e-6
    point = (origin[0] + t * ray[0], origin[1] + t * ray[1], origin[2] + t * ray[2])
    if index >= len(boxes):
        x, y, z, radius, red, green, blue, angle = scene.spheres[index - len(boxes)]
        normal = scale_vector((point[0] - x, point[1] - y, point[2] - z), 1 / radius)
        longitude = (math.atan2(normal[0], -normal[2]) + angle + math.pi) % (2 * math.pi) - math.pi
        material, color, u, v = SPHERE, (red, green, blue), longitude / 2, normal[1] * 0.7
    else:
        unit_axis = 1.0 * (axis == 0), 1.0 * (axis == 1), 1.0 * (axis == 2)
        normal = scale_vector(unit_axis, -np.sign(ray[axis]))
        u, v = point[2 if axis == 0 else 0], point[2 if axis == 1 else 1]
        box = boxes[index]
        material = int(box[6]) if index >= 0 else FLOOR if axis == 1 else WALL
        color = box[7], box[8], box[9]
    to_light = light[0] - point[0], light[1] - point[1], light[2] - point[2]
    distance = math.sqrt(compute_dot(to_light, to_light))
    cosine = compute_dot(normal, to_light) / distance
    is_lit = cosine > 0 and _intersect_scene(point, to_light, scene)[0] > 1
    gain = 0.6 - 0.08 * normal[1] + is_lit * 0.55 * cosine / (0.7 + 0.04 * distance**2)
    albedo = _compute_albedo(material, color, u, v, scene.seed)
    return scale_vector(albedo, gain), point, normal, material


@compile_inline
def compute_dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compile_inline
def add_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@compile_kernel
def _trace_ray(origin: Vector, ray: Vector, scene: TracedGeometry) -> Vector:
    color, point, normal, material = _shade_surface(origin, ray, scene)
    if material != SPECULAR:
        return color
    reflected_ray = add_vectors(ray, scale_vector(normal, -2 * compute_dot(ray, normal)))
    reflection = scale_vector(_shade_surface(point, reflected_ray, scene)[0], _REFLECTANCE)
    return add_vectors(scale_vector(color, 1 - _REFLECTANCE), reflection)


@compile_inline
def compute_ray(matrix: F64, x: float, y: float) -> Vector:
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2],
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2],
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2],
    )


@compile_kernel
def _render_image(
    origin: Vector, pixel_to_world: F64, scene: TracedGeometry, image: U8, depth: F32
) -> None:
    for y in range(depth.shape[0]):
        for x in range(depth.shape[1]):
            # Rays have unit z in the camera, so the ray parameter is z-depth.
            ray = compute_ray(pixel_to_world, x + 0.5, y + 0.5)
            depth[y, x] = _intersect_scene(origin, ray, scene)[0]
            red = green = blue = 0.0
            for dx, dy in SUBPIXEL_OFFSETS:
                color = _trace_ray(origin, compute_ray(pixel_to_world, x + dx, y + dy), scene)
                red, green, blue = red + color[0], green + color[1], blue + color[2]
            for channel, total in enumerate((red, green, blue)):
                image[y, x, channel] = min(255, round(total * 255 / 4))
