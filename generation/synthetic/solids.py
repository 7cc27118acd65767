"""Define the rigid primitives of `solid_tracer`, and an articulated figure made of them."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from real4d_hf.core.arrays import F64
from real4d_hf.generation.synthetic.materials import FABRIC, PAINT

BOX, CYLINDER, CAPSULE = range(3)
_CORNER_SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)))


class Solid(NamedTuple):
    """Describes a convex solid. The axis of a cylinder or capsule is its local y axis."""

    shape: int
    center: F64  # (3,)
    rotation: F64  # (3, 3) local to world
    half_size: F64  # (3,) in meters; a capsule's caps extend beyond it by the radius
    material: int
    color: F64  # (3,) RGB in [0, 1]
    casts_shadow: bool = True

    @property
    def bounding_radius(self) -> float:
        return float(np.linalg.norm(self._half_extent))

    @property
    def _half_extent(self) -> F64:
        return np.asarray(
            self.half_size + np.array([0, self.half_size[0] * (self.shape == CAPSULE), 0])
        )

    def compute_corners(self) -> F64:
        """Return the (8, 3) world corners of the oriented bounding box."""
        return np.asarray(self.center + (_CORNER_SIGNS * self._half_extent) @ self.rotation.T)

    def compute_distance(self, points: F64) -> F64:
        """Return the (...) signed distance of (..., 3) `points`, which is negative inside."""
        local = np.abs((points - self.center) @ self.rotation)
        excess = local - self.half_size
        if self.shape != BOX:
            radial = np.hypot(local[..., 0], local[..., 2])
            if self.shape == CAPSULE:
                return np.asarray(np.hypot(radial, excess[..., 1].clip(0)) - self.half_size[0])
            excess = np.stack([radial - self.half_size[0], excess[..., 1]], -1)
        return np.asarray(np.linalg.norm(excess.clip(0), axis=-1) + excess.max(-1).clip(None, 0))

    def transform(self, rotation: F64, translation: ArrayLike, scale: float = 1) -> "Solid":
        """Return the solid scaled and rotated about the world origin, and then translated."""
        return self._replace(
            center=scale * rotation @ self.center + np.asarray(translation),
            rotation=rotation @ self.rotation,
            half_size=scale * self.half_size,
        )


def build_rotation(axis: int, angle: float) -> F64:
    """Return the (3, 3) right-handed rotation by `angle` radians about the coordinate `axis`."""
    cos, sin = math.cos(angle), math.sin(angle)
    return np.roll(np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]), (axis, axis), (0, 1))


def build_box(
    lower: ArrayLike, upper: ArrayLike, material: int, color: ArrayLike, casts_shadow: bool = True
) -> Solid:
    """Return the axis-aligned box between the corners `lower` and `upper`."""
    center, half_size = np.add(upper, lower) / 2, np.subtract(upper, lower) / 2
    return Solid(BOX, center, np.eye(3), half_size, material, np.asarray(color), casts_shadow)


def build_cylinder(
    base: ArrayLike, radius: float, height: float, material: int, color: ArrayLike
) -> Solid:
    """Return a vertical cylinder whose bottom face is centered at `base`."""
    center, half_size = np.add(base, (0, -height / 2, 0)), np.array([radius, height / 2, radius])
    return Solid(CYLINDER, center, np.eye(3), half_size, material, np.asarray(color))


def build_capsule(
    start: ArrayLike, rotation: F64, length: float, radius: float, material: int, color: ArrayLike
) -> tuple[Solid, F64]:
    """Return a capsule from `start` along the y axis of `rotation`, and its (3,) end point."""
    half_axis, half_size = rotation[:, 1] * length / 2, np.array([radius, length / 2, radius])
    center = np.asarray(start) + half_axis
    solid = Solid(CAPSULE, center, rotation, half_size, material, np.asarray(color))
    return solid, center + half_axis


def build_sphere(center: ArrayLike, radius: float, material: int, color: ArrayLike) -> Solid:
    return build_capsule(center, np.eye(3), 0, radius, material, color)[0]


class FigurePose(NamedTuple):
    """Holds joint angles in radians. Each pair is for the limbs at -x and +x."""

    lean: float  # of the upper body, sideways
    head_yaw: float
    shoulders: tuple[float, float]  # forward
    elbows: tuple[float, float]
    hips: tuple[float, float] = (0, 0)
    knees: tuple[float, float] = (0, 0)


def build_figure(
    pose: FigurePose, shirt_color: ArrayLike, trouser_color: ArrayLike, skin_color: ArrayLike
) -> list[Solid]:
    """Return a figure 1.78 m tall that stands at the origin and faces -z."""
    upper_body, legs, identity = [], [], np.eye(3)  # The upper body is relative to the pelvis.
    for side, shoulder, elbow, hip, knee in zip((-1, 1), *pose[2:], strict=True):
        torso = build_capsule((0.06 * side, -0.42, 0), identity, 0.42, 0.125, FABRIC, shirt_color)
        rotation = build_rotation(2, -0.3 * side) @ build_rotation(0, -shoulder)
        arm = build_capsule((0.19 * side, -0.47, 0), rotation, 0.28, 0.055, FABRIC, shirt_color)
        rotation = rotation @ build_rotation(1, 0.7 * side) @ build_rotation(0, -elbow)
        forearm = build_capsule(arm[1], rotation, 0.26, 0.038, FABRIC, skin_color)
        hand = build_capsule(forearm[1], rotation, 0.06, 0.044, FABRIC, skin_color)
        upper_body += [part[0] for part in (torso, arm, forearm, hand)]
        rotation = build_rotation(0, -hip)
        thigh = build_capsule((0.09 * side, -0.92, 0), rotation, 0.44, 0.085, FABRIC, trouser_color)
        rotation = build_rotation(0, knee - hip)
        shin = build_capsule(thigh[1], rotation, 0.42, 0.06, FABRIC, trouser_color)
        rotation = rotation @ build_rotation(0, -math.pi / 2)
        shoe = build_capsule(shin[1], rotation, 0.15, 0.055, FABRIC, (0.8, 0.8, 0.76))
        legs += [part[0] for part in (thigh, shin, shoe)]
    dark = (0.13, 0.09, 0.07)
    head = [
        build_capsule((0, -0.6, 0), identity, 0.08, 0.048, PAINT, skin_color)[0],
        build_capsule((0, -0.72, 0), identity, 0.05, 0.092, FABRIC, skin_color)[0],
        build_sphere((0, -0.74, 0.018), 0.1, FABRIC, dark),
        build_sphere((0, -0.68, -0.088), 0.018, PAINT, skin_color),
        *(build_sphere((x, -0.705, -0.074), 0.016, PAINT, dark) for x in (-0.035, 0.035)),
    ]
    upper_body += [part.transform(build_rotation(1, pose.head_yaw), 0) for part in head]
    lean = build_rotation(2, pose.lean)
    return legs + [part.transform(lean, (0, -0.94, 0)) for part in upper_body]
