"""Define scenes with the properties that make real video hard to reconstruct.

They have weak texture, far backgrounds, optical blur, sensor noise and heavy compression.
"""

import math
from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, F64, U8, Array, Bool, Size
from real4d_hf.generation.synthetic.base import SyntheticScene
from real4d_hf.generation.synthetic.materials import (
    CONCRETE,
    FABRIC,
    FACADE,
    FOLIAGE,
    GRASS,
    LAMINATE,
    PAINT,
    PRINT,
    SIDING,
)
from real4d_hf.generation.synthetic.solid_tracer import Lighting, is_unoccluded, trace_solids
from real4d_hf.generation.synthetic.solids import (
    FigurePose,
    Solid,
    build_box,
    build_capsule,
    build_cylinder,
    build_figure,
    build_rotation,
    build_sphere,
)
from real4d_hf.geometry.cameras import build_intrinsics, build_look_at_pose

_BLUR_SIGMA = 0.5  # in pixels
_MAX_EXPOSURE_ERROR, _MAX_WHITE_BALANCE_ERROR = 0.04, 0.02
_NOISE_STD = 2.0  # in 8-bit levels
_FIGURE_HEIGHT = 1.78  # of `build_figure`, in meters
_SKIN_COLOR = (0.8, 0.58, 0.48)
_LAYOUT_STREAM, _FIGURE_STREAM, _GAIN_STREAM, _NOISE_STREAM = range(4)


class RealisticScene(SyntheticScene):
    """Models static solids and one moving figure, recorded by consumer cameras."""

    grid: ClassVar[tuple[int, int]]  # the default number of rows and columns of the rig
    crf: ClassVar[int]  # x264's constant rate factor for about 35 dB at 384x288
    lighting: ClassVar[Lighting]
    figure_height: ClassVar[float] = _FIGURE_HEIGHT  # in meters

    @abstractmethod
    def build_static_solids(self, rng: np.random.Generator) -> list[Solid]:
        """Return the layout that `rng` determines."""

    @abstractmethod
    def build_moving_solids(self, rng: np.random.Generator, time: float) -> list[Solid]:
        """Return the figure at `time` seconds. `rng` has the same state at every `time`."""

    def render_view(self, intrinsics: F64, c2w: F64, size: Size, time: float) -> tuple[U8, F32]:
        solids = self._static_solids + self._pose_figure(time)
        image, depth = trace_solids(solids, self.lighting, self.seed, intrinsics, c2w, size)
        return _quantize_image(255 * cv2.GaussianBlur(image, (5, 5), _BLUR_SIGMA)), depth

    def advect_points(
        self, points: F64, time: float, target_time: float, margin: float = 1e-3
    ) -> F64:
        result, min_distance = points.copy(), np.full(points.shape[:-1], margin)
        for start, end in zip(self._pose_figure(time), self._pose_figure(target_time), strict=True):
            distance = start.compute_distance(points)
            is_nearest = distance < min_distance
            local = (points[is_nearest] - start.center) @ start.rotation
            result[is_nearest] = end.center + local @ end.rotation.T
            min_distance[is_nearest] = distance[is_nearest]
        return result

    def is_unoccluded(self, points: F64, origins: F64, time: float) -> Bool:
        """Return the (N, V) mask of the (N, 3) surface `points` that the (V, 3) `origins` see."""
        return is_unoccluded(self._static_solids + self._pose_figure(time), points, origins)

    def project_to_figure(self, points: F64, time: float) -> F64:
        """Return the point of the figure's surface that is nearest to each of (N, 3) `points`."""
        step, solids = 1e-5, self._pose_figure(time)
        probes = points + step * np.vstack([np.zeros(3), np.eye(3)])[:, None]
        distances = np.min([solid.compute_distance(probes) for solid in solids], 0)
        return np.asarray(points - (distances[0] * (distances[1:] - distances[0]) / step).T)

    def apply_sensor_model(self, image: U8, camera: int, index: int) -> U8:
        errors = self._create_rng(_GAIN_STREAM, camera).uniform(-1, 1, 4)
        gain = 1 + _MAX_EXPOSURE_ERROR * errors[0] + _MAX_WHITE_BALANCE_ERROR * errors[1:]
        noise = self._create_rng(_NOISE_STREAM, camera, index).normal(0, _NOISE_STD, image.shape)
        ycrcb = cv2.cvtColor(_quantize_image(image * gain + noise), cv2.COLOR_RGB2YCrCb)
        # A camera averages chroma before 4:2:0 subsampling, which `VideoWriter` does not do.
        ycrcb[..., 1:] = cv2.blur(ycrcb[..., 1:], (2, 2), anchor=(0, 0))
        return np.asarray(cv2.cvtColor(ycrcb, cv2.COLOR_YCrCb2RGB), np.uint8)

    @cached_property
    def _static_solids(self) -> list[Solid]:
        return self.build_static_solids(self._create_rng(_LAYOUT_STREAM))

    def _pose_figure(self, time: float) -> list[Solid]:
        return self.build_moving_solids(self._create_rng(_FIGURE_STREAM), time)

    def _create_rng(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *keys])


def _quantize_image(image: Array) -> U8:
    return np.asarray(image.round().clip(0, 255), np.uint8)


def _build_rig_intrinsics(relative_focal: float, size: Size) -> F64:
    focal = relative_focal * size[1]
    return build_intrinsics(focal, focal, size[1] / 2, size[0] / 2)


def _build_shrub(rng: np.random.Generator, center: F64, radius: float) -> list[Solid]:
    color = np.array([0.3, 0.38, 0.14]) * rng.uniform(0.8, 1.25, 3)
    offsets = radius * rng.uniform(-1, 1, (4, 3)) * (0.9, 0.35, 0.5)
    return [
        build_sphere(center + offset, radius * rng.uniform(0.55, 0.9), FOLIAGE, color)
        for offset in offsets
    ]


class Street(RealisticScene):
    """Models a figure 5 m from a rig 0.8 m wide, with facades at 20 to 35 m under a plain sky."""

    grid, crf = (2, 5), 25
    # This makes the figure cover as much of the image as the subject of a real capture.
    figure_height = 1.3 * _FIGURE_HEIGHT
    lighting = Lighting((0.48, -0.64, -0.6), ambient=0.72, diffuse=0.22)

    @staticmethod
    def build_rig(rows: int, columns: int, size: Size) -> tuple[F64, F64]:
        """Return nearly parallel cameras in a vertical plane."""
        rng = np.random.default_rng(0)
        poses = [
            build_look_at_pose((x, y, 0), np.array([x, y, 1]) + rng.normal(0, 0.015, 3))
            for y in np.linspace(-1.85, -1.45, rows)
            for x in np.linspace(-0.4, 0.4, columns)
        ]
        return _build_rig_intrinsics(0.62, size), np.array(poses)

    def build_static_solids(self, rng: np.random.Generator) -> list[Solid]:
        side = rng.choice([-1, 1])  # of the sidewalk
        sidewalk = build_box((-1.3, -0.03, -4), (1.3, 0.1, 30), CONCRETE, (0.62, 0.6, 0.56), False)
        solids = [
            build_box((-45, 0, -5), (45, 1, 42), GRASS, (0.33, 0.43, 0.13), False),
            sidewalk.transform(build_rotation(1, side * rng.uniform(0, 0.2)), (1.9 * side, 0, 0)),
        ]
        depths = rng.permutation([21.0, 24.0, 28.0, 33.0]) + rng.uniform(-1, 1, 4)
        edges = np.array([-0.95, -0.42, 0, 0.42, 0.95]) + rng.uniform(-0.08, 0.08, 5)  # of x / z
        colors = [(0.86, 0.83, 0.77), (0.8, 0.79, 0.77), (0.62, 0.4, 0.3), (0.76, 0.7, 0.6)]
        for index, color in enumerate(rng.permutation(colors)):
            z = depths[index]
            left, right = z * edges[index : index + 2]
            half_width, height = (right - left) / 2 + 1.5, 2.9 * round(z * rng.uniform(0.13, 0.21))
            box = build_box((-half_width, -height, 0), (half_width, 0, 9), FACADE, color, False)
            yaw = build_rotation(1, rng.uniform(-0.3, 0.3))
            solids.append(box.transform(yaw, ((left + right) / 2, 0, z)))
        for x, z in rng.uniform((-0.75, 11), (0.75, 18), (3, 2)):
            solids += _build_shrub(rng, np.array([x * z, -0.35, z]), rng.uniform(0.5, 0.9))
        x, z = -side * rng.uniform(2, 7), rng.uniform(11, 15)  # a tree
        solids.append(build_cylinder((x, 0, z), 0.13, 3.6, FOLIAGE, (0.36, 0.28, 0.2)))
        solids += _build_shrub(rng, np.array([x, -4.0, z]), 1.2)
        for x, z in zip(rng.permutation([-0.55, -0.15, 0.25, 0.6]), (7, 9, 11, 14), strict=True):
            x, height = z * (x + rng.uniform(-0.1, 0.1)), rng.uniform(2.6, 4.5)
            gray = np.full(3, rng.uniform(0.15, 0.5))
            solids.append(build_cylinder((x, 0, z), rng.uniform(0.03, 0.05), height, PAINT, gray))
            if z < 10:  # a sign
                corner = np.array([x - 0.25, -height, z - 0.08])
                color = rng.uniform(0.2, 0.9, 3)
                solids.append(build_box(corner, np.add(corner, (0.5, 0.6, 0.02)), PRINT, color))
        x, z = side * rng.uniform(3.4, 4.5), rng.uniform(7, 9)  # a trash can
        solids.append(build_cylinder((x, 0, z), 0.33, 1.0, FABRIC, (0.2, 0.3, 0.45)))
        wall = build_box((-1.2, -0.55, 0), (1.2, 0, 0.4), CONCRETE, (0.7, 0.68, 0.64))
        position = (-side * rng.uniform(2.8, 4), 0, rng.uniform(6.5, 8))
        return [*solids, wall.transform(build_rotation(1, rng.uniform(-0.5, 0.5)), position)]

    def build_moving_solids(self, rng: np.random.Generator, time: float) -> list[Solid]:
        direction, z = rng.choice([-1, 1]), rng.uniform(4.5, 5.3)
        x = direction * (1.3 * time - rng.uniform(0.6, 1.8))
        phase = 6 * time + rng.uniform(0, 2 * math.pi)
        swing, lift = 0.45 * math.sin(phase), 0.35 * math.cos(phase)
        pose = FigurePose(
            lean=0.03 * math.sin(phase),
            head_yaw=0.3 * math.sin(2 * time),
            shoulders=(-swing, swing),
            elbows=(0.6 - swing, 0.6 + swing),
            hips=(swing + 0.1, 0.1 - swing),
            knees=(0.4 + lift, 0.4 - lift),
        )
        shirt_color = rng.uniform(0.45, 0.75) * rng.uniform(0.85, 1.15, 3)
        figure = build_figure(pose, shirt_color, (0.13, 0.12, 0.16), _SKIN_COLOR)
        yaw, y = build_rotation(1, -direction * 1.15), -0.02 * math.cos(2 * phase) - 0.02
        scale = self.figure_height / _FIGURE_HEIGHT
        return [part.transform(yaw, (x, y, z + 0.3 * time), scale) for part in figure]


class Kitchen(RealisticScene):
    """Models a figure in dark clothes between a table and a textureless wall about 3 m away.

    A window in the wall shows houses that are 4 to 10 times as far.
    """

    grid, crf = (2, 8), 26
    lighting = Lighting((0.6, -0.48, -0.64), 0.8, 0.16, center=(0.9, -1.3, 1.8), radius=7.0)

    @staticmethod
    def build_rig(rows: int, columns: int, size: Size) -> tuple[F64, F64]:
        """Return `rows` horizontal arcs of cameras that converge on the figure."""
        poses = [
            build_look_at_pose((x, y, 0.3 * x * x), (0.1 * x, -1.3, 2.6))
            for y in np.linspace(-1.65, -1.25, rows)
            for x in np.linspace(-0.9, 0.9, columns)
        ]
        return _build_rig_intrinsics(0.66, size), np.array(poses)

    def build_static_solids(self, rng: np.random.Generator) -> list[Solid]:
        wall_z, side = rng.uniform(2.7, 3.1), rng.choice([-1, 1])
        solids = [
            *self._build_room(rng, wall_z),
            *self._build_table(rng),
            *self._build_exterior(rng, wall_z),
        ]
        x, white = rng.uniform(1.3, 1.5), (0.85, 0.85, 0.86)  # a shelf unit and a poster
        if side < 0:
            x = -x - 0.6
        for left in (x, x + 0.57):
            solids.append(
                build_box((left, -1.6, wall_z - 0.3), (left + 0.03, 0, wall_z), PAINT, white)
            )
        for y in (-1.63, -1.2, -0.8):
            solids.append(
                build_box((x, y, wall_z - 0.3), (x + 0.6, y + 0.03, wall_z), PAINT, white)
            )
            for left in x + np.array([0.06, 0.32]):
                lower = (left, y - rng.uniform(0.15, 0.3), wall_z - 0.24)
                upper = (left + rng.uniform(0.1, 0.2), y, wall_z - 0.06)
                solids.append(build_box(lower, upper, PRINT, rng.uniform(0.1, 0.8, 3)))
        x = -side * rng.uniform(1.5, 1.8)
        lower, upper = (x - 0.18, -2.0, wall_z - 0.015), (x + 0.18, -1.45, wall_z)
        return [*solids, build_box(lower, upper, PRINT, (0.1, 0.11, 0.18))]

    def build_moving_solids(self, rng: np.random.Generator, time: float) -> list[Solid]:
        a, b, c = rng.uniform(0, 2 * math.pi, 3)
        pose = FigurePose(
            lean=0.07 * math.sin(2.5 * time + a),
            head_yaw=0.4 * math.sin(2 * time + b),
            shoulders=(0.35 + 0.2 * math.sin(3 * time + b), 0.3 + 0.15 * math.sin(2 * time + c)),
            elbows=(1.4 + 0.45 * math.sin(4 * time + c), 1.2 + 0.3 * math.sin(3 * time + a)),
        )
        shirt_color = rng.uniform(0.1, 0.15) * np.array([0.95, 1, 1.15])
        figure = build_figure(pose, shirt_color, (0.08, 0.08, 0.09), _SKIN_COLOR)
        x = rng.uniform(-0.55, -0.3) + 0.04 * math.sin(2.5 * time + a)
        yaw = build_rotation(1, rng.uniform(-0.3, 0.3))
        position = (x, 0, rng.uniform(2.0, 2.15))
        return [part.transform(yaw, position) for part in figure]

    @staticmethod
    def _build_room(rng: np.random.Generator, wall_z: float) -> list[Solid]:
        """Return the floor, ceiling and walls, with a window in the wall at `wall_z`."""
        left, right, top, bottom = rng.uniform((-0.4, 0.95, -2.2, -1.15), (-0.1, 1.2, -1.9, -1.0))
        color, back = rng.uniform(0.68, 0.76) * np.array([1, 0.97, 0.94]), wall_z + 0.15
        walls = [
            ((-2.6, -2.8, wall_z), (left, 0, back)),
            ((right, -2.8, wall_z), (2.6, 0, back)),
            ((left, -2.8, wall_z), (right, top, back)),
            ((left, bottom, wall_z), (right, 0, back)),
            ((-2.6, -2.8, -1), (-2.5, 0, wall_z)),
            ((2.5, -2.8, -1), (2.6, 0, wall_z)),
            ((-2.6, -2.9, -1), (2.6, -2.8, back)),
        ]
        middle, front = (top + bottom) / 2, back - 0.04
        frame = [((left - 0.05, bottom - 0.02, wall_z - 0.05), (right + 0.05, bottom + 0.02, back))]
        for x in (left, (left + right) / 2, right):
            frame.append(((x - 0.025, top, front), (x + 0.025, bottom, back)))
        for y, half in ((top, 0.03), (middle, 0.008)):
            frame.append(((left, y - half, front), (right, y + half, back)))
        return [
            build_box((-2.6, 0, -1), (2.6, 0.1, back), LAMINATE, (0.5, 0.38, 0.27), False),
            *(build_box(*corners, PAINT, color, False) for corners in walls),
            *(build_box(*corners, PAINT, (0.92, 0.92, 0.92)) for corners in frame),
        ]

    @staticmethod
    def _build_table(rng: np.random.Generator) -> list[Solid]:
        """Return a table with bottles, cans, boxes and fruit."""
        y, color = -0.88, (0.84, 0.83, 0.82)
        solids = [build_box((-0.95, y, 1.05), (0.95, y + 0.04, 1.75), LAMINATE, color)]
        for x in (-0.88, 0.88):
            solids += [build_cylinder((x, 0, z), 0.025, 0.85, PAINT, color) for z in (1.12, 1.68)]
        for index, x in enumerate(rng.permutation(np.linspace(-0.82, 0.82, 11))):
            base, tint = np.array([x, y, rng.uniform(1.15, 1.65)]), rng.uniform(0.05, 0.85, 3)
            radius, height = rng.uniform(0.03, 0.05), rng.uniform(0.08, 0.2)
            if index < 7:
                solids.append(build_cylinder(base, radius, height, PRINT, tint))
            elif index < 9:
                lower, upper = base - (0.05, height, 0.03), np.add(base, (0.05, 0, 0.03))
                solids.append(build_box(lower, upper, PRINT, tint))
            else:
                solids.append(build_sphere(base - (0, radius, 0), radius, FABRIC, (0.95, 0.5, 0.1)))
            if index < 4:  # the neck of a bottle
                top = base - (0, height + 0.08, 0)
                solids.append(build_capsule(top, np.eye(3), 0.08, 0.014, PAINT, 0.6 * tint)[0])
        return solids

    @staticmethod
    def _build_exterior(rng: np.random.Generator, wall_z: float) -> list[Solid]:
        """Return houses that fill the window from every camera, and trees in front of them."""
        solids = [build_box((-40, 3, 4), (40, 4, 40), GRASS, (0.4, 0.5, 0.22), False)]
        split, ratios = rng.uniform(0, 0.3), rng.uniform((4, 7), (6, 9.5))
        near_range = (-1.0, split) if rng.random() < 0.5 else (split, 1.2)  # of x / z
        for z, (left, right) in zip(wall_z * ratios, (near_range, (-1.0, 1.2)), strict=True):
            color = rng.uniform(0.62, 0.8) * np.array([1, 0.96, 0.88]) * rng.uniform(0.92, 1.08, 3)
            solids.append(
                build_box((left * z, -14.4, z), (right * z, 3, z + 3), SIDING, color, False)
            )
        center = np.array([rng.uniform(0, 5), rng.uniform(-0.8, 0), 3.8 * wall_z])
        return solids + _build_shrub(rng, center, 0.8)


class Walk(Kitchen):
    """Models a figure in dark clothes that walks through the kitchen, whose table is removed.

    Its legs cross in profile. Within 1.6 s it stops, turns toward the rig and folds its arms in
    front of its torso. It sways throughout.
    """

    grid, crf = (2, 6), 24

    @staticmethod
    def build_rig(rows: int, columns: int, size: Size) -> tuple[F64, F64]:
        """Return `rows` horizontal arcs of cameras that see the whole figure."""
        poses = [
            build_look_at_pose((x, y, 0.3 * x * x - 0.7), (0.1 * x, -1.0, 2.2))
            for y in np.linspace(-1.7, -1.1, rows)
            for x in np.linspace(-1.2, 1.2, columns)
        ]
        return _build_rig_intrinsics(0.8, size), np.array(poses)

    @staticmethod
    def _build_table(rng: np.random.Generator) -> list[Solid]:
        return []

    def build_moving_solids(self, rng: np.random.Generator, time: float) -> list[Solid]:
        direction, (a, b, c) = rng.choice([-1, 1]), rng.uniform(0, 2 * math.pi, 3)
        duration, max_speed = 1.6, 1.1  # in seconds, and meters per second
        angle = math.pi * min(time / duration, 1)
        gait = (1 + math.cos(angle)) / 2  # the speed, relative to `max_speed`
        distance = max_speed * duration * (angle + math.sin(angle)) / (2 * math.pi)
        swing, lift = 0.42 * gait * math.sin(6 * time + a), 0.3 * gait * math.cos(6 * time + a)
        fold, sway = 1 - gait, math.sin(2.5 * time + b)
        pose = FigurePose(
            lean=0.04 * sway,
            head_yaw=0.3 * math.sin(2 * time + c),
            shoulders=(0.5 * fold - swing, 0.3 * fold + swing),
            elbows=(0.6 + 1.1 * fold - swing, 0.6 + 0.8 * fold + swing),
            hips=(swing + 0.1, 0.1 - swing),
            knees=(0.2 + 0.2 * gait + lift, 0.2 + 0.2 * gait - lift),
        )
        shirt_color = rng.uniform(0.1, 0.15) * np.array([0.95, 1, 1.15])
        figure = build_figure(pose, shirt_color, (0.08, 0.08, 0.09), _SKIN_COLOR)
        yaw = build_rotation(1, -direction * (0.5 + 0.65 * gait))
        x = direction * (distance - rng.uniform(0.4, 0.6)) + 0.015 * sway
        position = (x, -0.02, rng.uniform(1.9, 2.1) - 0.3 * distance)
        return [part.transform(yaw, position) for part in figure]
