"""Ray-traced scenes with random rigs, clutter, gloss and sensor errors, to fit confidence to.

A network that is fitted to few layouts distrusts whatever they lack, and real video has all of it.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from real4d_hf.generation.synthetic import materials
from real4d_hf.generation.synthetic.realistic_scenes import Kitchen, RealisticScene, Street
from real4d_hf.generation.synthetic.solid_tracer import trace_solids
from real4d_hf.generation.synthetic.solids import (
    build_box,
    build_capsule,
    build_cylinder,
    build_rotation,
    build_sphere,
)
from real4d_hf.geometry.cameras import (
    build_intrinsics,
    build_look_at_pose,
    get_pixel_centers,
    unproject_pixels,
)

KITCHEN, STREET, RING = LAYOUTS = range(3)
TABLE_HEIGHT, RING_RADIUS = 0.88, 3.2  # in meters
MATERIALS = [
    getattr(materials, name)
    for name in ("PAINT", "FABRIC", "PRINT", "LAMINATE", "CONCRETE", "FOLIAGE", "GRASS")
]
RIG_STREAM, STYLE_STREAM, VIGNETTE_STREAM = range(10, 13)


def draw_surface(rng):
    """Return a material and a color."""
    return rng.choice(MATERIALS), rng.uniform(0.06, 0.85) * rng.uniform(0.7, 1.15, 3)


def build_object(rng, base, size):
    """Return a box, a cylinder or a sphere that stands on `base`."""
    radius, height = size * rng.uniform(0.2, 0.5), size * rng.uniform(0.4, 1.6)
    if (shape := rng.integers(4)) == 0:
        return build_cylinder(base, radius, height, *draw_surface(rng))
    if shape == 1:
        return build_sphere(np.subtract(base, (0, radius, 0)), radius, *draw_surface(rng))
    box = build_box((-radius, -height, -radius), (radius, 0, radius), *draw_surface(rng))
    return box.transform(build_rotation(1, rng.uniform(0, 3)), base)


def build_branches(rng, base, length, radius, count):
    """Return `count` thin capsules that branch upward from `base`."""
    solids, starts, surface = [], [np.asarray(base)], draw_surface(rng)
    for _ in range(count):
        rotation = build_rotation(1, rng.uniform(0, 6.3)) @ build_rotation(0, rng.uniform(1.7, 3.1))
        start = starts[rng.integers(len(starts))]
        solid, end = build_capsule(start, rotation, length, radius * rng.uniform(0.4, 1), *surface)
        solids.append(solid._replace(casts_shadow=False))
        starts.append(end)
    return solids


@dataclass(frozen=True)
class RandomizedScene(RealisticScene):
    """Varies `Kitchen`, `Street` or a furnished room inside a ring of cameras, by `seed`."""

    @property
    def layout(self):
        return self.seed % len(LAYOUTS)

    @property
    def base(self):
        return (Kitchen if self.layout == KITCHEN else Street)(self.seed)

    @property
    def lighting(self):
        return self.base.lighting

    @cached_property
    def style(self):
        """Return uniform random numbers, by the property that each sets."""
        names = "crf", "fps", "cameras", "highlights", "reflection", "vignetting"
        return dict(zip(names, self._create_rng(STYLE_STREAM).random(len(names)), strict=True))

    @property
    def crf(self):
        return round(16 + 12 * self.style["crf"])

    @property
    def fps(self):
        return round(6 * 8 ** self.style["fps"])

    @property
    def grid(self):
        return 2, 4 + int((2 if self.layout == STREET else 5) * self.style["cameras"])

    def build_rig(self, rows, columns, size):
        rng = self._create_rng(RIG_STREAM)
        focal, spread = rng.uniform(0.52, 0.8) * size[1], rng.uniform(0.7, 1.4)
        intrinsics = build_intrinsics(focal, focal, size[1] / 2, size[0] / 2)
        if self.layout != RING:
            poses = self.base.build_rig(rows, columns, size)[1]
            poses[:, 0, 3] *= spread
            poses[:, 1, 3] += rng.uniform(-0.1, 0.3) + rng.normal(0, 0.02, len(poses))
            pitch = rng.uniform(-0.15, 0.15 if self.layout == STREET else 0.05)
            poses[:, :3, :3] = poses[:, :3, :3] @ build_rotation(0, pitch)
            return intrinsics, poses
        angles = np.linspace(0, rng.uniform(1.5, 6.3), rows * columns, endpoint=False)
        heights = np.resize([-1.0, -1.9], len(angles)) + rng.normal(0, 0.2, len(angles))
        centers = np.c_[RING_RADIUS * np.sin(angles), heights, RING_RADIUS * np.cos(angles)]
        return intrinsics, np.array([build_look_at_pose(each, (0, -0.9, 0)) for each in centers])

    def build_static_solids(self, rng):
        if self.layout == RING:
            return self.build_room(rng)
        solids = [
            solid._replace(material=rng.choice(MATERIALS)) if rng.random() < 0.25 else solid
            for solid in self.base.build_static_solids(rng)
        ]
        if self.layout == KITCHEN:
            for x, z in rng.uniform((-0.9, 1.1), (0.9, 1.7), (rng.integers(4, 22), 2)):
                solids.append(build_object(rng, (x, -TABLE_HEIGHT, z), rng.uniform(0.06, 0.18)))
            for x, z in rng.uniform((-2.3, 1.9), (2.3, 2.6), (rng.integers(4), 2)):
                solids.append(build_object(rng, (x + np.sign(x), 0, z), rng.uniform(0.5, 1)))
            return solids
        for x, z in rng.uniform((-0.8, 2.5), (0.8, 16), (rng.integers(3, 10), 2)):
            solids.append(build_object(rng, (x * z, 0, z), z * rng.uniform(0.06, 0.18)))
        for x, z in rng.uniform((-0.7, 6), (0.7, 15), (rng.integers(4), 2)):
            solids += build_branches(rng, (x * z, 0, z), z * rng.uniform(0.05, 0.12), 0.004 * z, 14)
        return solids

    @staticmethod
    def build_room(rng):
        half, height = rng.uniform(3.6, 6), rng.uniform(2.8, 4.5)
        corners = [((-9, 0, -9), (9, 1, 9)), ((-9, -height - 1, -9), (9, -height, 9))]
        solids = [build_box(*each, *draw_surface(rng), False) for each in corners]
        for side in range(4):
            yaw, color = build_rotation(1, side * np.pi / 2), rng.uniform(0.4, 0.85)
            material = rng.choice([materials.PAINT, *MATERIALS])
            wall = build_box((-9, -height, half), (9, 0, 9), material, [color] * 3, False)
            solids.append(wall.transform(yaw, (0, 0, 0)))
            for x, y in rng.uniform((-half, -height), (half, -0.5), (rng.integers(5), 2)):
                width, side_length, thickness = rng.uniform((0.3, 0.3, 0.01), (1.5, 1.2, 0.35))
                lower, upper = (x, y, half - thickness), (x + width, y + side_length, half)
                solids.append(build_box(lower, upper, *draw_surface(rng)).transform(yaw, (0, 0, 0)))
        for angle, distance in rng.uniform((0, 1.1), (6.3, 2.3), (rng.integers(4, 12), 2)):
            base = distance * np.sin(angle), 0, distance * np.cos(angle)
            solids.append(build_object(rng, base, rng.uniform(0.25, 0.8)))
        return solids + build_branches(rng, (1.4, 0, 0.5), 0.6, 0.025, 6)

    def build_moving_solids(self, rng, time):
        solids = self.base.build_moving_solids(rng, time)
        if self.layout == KITCHEN:  # a tool in front of the figure
            phases = rng.uniform(0, 6.3, 3) + rng.uniform(2, 6, 3) * time
            tool = build_object(rng, (0, 0, 0), 0.12)
            return [*solids, tool.transform(np.eye(3), (-0.4, -1.05, 1.7) + 0.08 * np.sin(phases))]
        scale = 0.75 if self.layout == RING else rng.uniform(0.55, 0.85)
        offset = (0.5, 0, -3.7) if self.layout == RING else (0, 0, 0)
        return [solid.transform(np.eye(3), offset, scale) for solid in solids]

    def render_view(self, intrinsics, c2w, size, time):
        """Add view-dependent highlights, and a blurred reflection in the table or the floor."""
        image, depth = super().render_view(intrinsics, c2w, size, time)
        points = unproject_pixels(get_pixel_centers(size), depth.clip(max=1e3), intrinsics, c2w)
        normals = cv2.blur(np.cross(*np.gradient(points, axis=(0, 1))), (3, 3))
        rays = points - c2w[:3, 3]
        halfway = self.lighting.direction - rays / np.linalg.norm(rays, axis=-1, keepdims=True)
        lengths = np.linalg.norm(normals, axis=-1) * np.linalg.norm(halfway, axis=-1) + 1e-12
        cosines = np.abs((normals * halfway).sum(-1)) / lengths * np.isfinite(depth)
        result = image + 50 * self.style["highlights"] * cv2.blur(cosines**20, (3, 3))[..., None]
        if self.layout != STREET:
            y = -TABLE_HEIGHT if self.layout == KITCHEN else 0
            mirrored = np.diag([1.0, -1, 1, 1]) @ c2w
            mirrored[1, 3] += 2 * y
            solids = [s for s in self._static_solids + self._pose_figure(time) if s.center[1] < y]
            camera = np.diag([0.25, 0.25, 1]) @ intrinsics, mirrored, (size[0] // 4, size[1] // 4)
            reflection = trace_solids(solids, self.lighting, self.seed, *camera)[0]
            reflection = 255 * cv2.resize(reflection, size[::-1], interpolation=cv2.INTER_CUBIC)
            weight = 0.2 * self.style["reflection"] * (np.abs(points[..., 1:2] - y) < 1e-3)
            result += weight * (reflection - result)
        return result.round().clip(0, 255).astype(np.uint8), depth

    def apply_sensor_model(self, image, camera, index):
        """Add vignetting and a color gain, which differ between cameras."""
        rng, size = self._create_rng(VIGNETTE_STREAM, camera), image.shape[:2]
        offsets = get_pixel_centers(size) / size[::-1] - rng.uniform(0.45, 0.55, 2)
        falloff = 1 - 0.3 * self.style["vignetting"] * (offsets**2).sum(-1, keepdims=True)
        gain = 1 + 0.06 * self.style["vignetting"] * rng.uniform(-1, 1, 3)
        return super().apply_sensor_model(image * falloff * gain, camera, index)
