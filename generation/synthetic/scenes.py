"""Define two synthetic scenes, and export a scene as a multi-camera capture."""

import math
from pathlib import Path

import numpy as np

from real4d_hf.core.arrays import F64, U8, Size
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.core.writing import replace_atomically
from real4d_hf.format.codecs.mp4 import VideoWriter
from real4d_hf.format.layout import format_camera_name
from real4d_hf.generation.capture.formats import llff, rig_json
from real4d_hf.generation.synthetic.base import SyntheticScene
from real4d_hf.generation.synthetic.ray_tracer import (
    BOOKS,
    CLOTH,
    PAINTING,
    SPECULAR,
    TEXTURELESS,
    WOOD,
    TracedGeometry,
    TracedScene,
)
from real4d_hf.generation.synthetic.realistic_scenes import RealisticScene
from real4d_hf.geometry.cameras import build_intrinsics, build_look_at_pose

_LOW_LOSS_CRF = 10

_ROOM_LIGHT = (-0.9, -2.45, 0.6)
_ROOM_BOUNDS = (-2.6, -2.7, -1.5, 2.6, 0.0, 4.0)

# Each box is a lower corner, an upper corner, a material and a color.
_ROOM_BOXES = [
    (0.3, -0.42, 3.0, 2.3, -0.1, 3.9, CLOTH, 0.16, 0.42, 0.5),  # sofa
    (0.3, -0.95, 3.7, 2.3, -0.1, 3.98, CLOTH, 0.14, 0.38, 0.46),
    (0.1, -0.65, 3.0, 0.3, 0.0, 3.98, CLOTH, 0.14, 0.38, 0.46),
    (2.3, -0.65, 3.0, 2.5, 0.0, 3.98, CLOTH, 0.14, 0.38, 0.46),
    (0.55, -0.8, 3.52, 1.0, -0.42, 3.7, CLOTH, 0.92, 0.66, 0.2),  # cushion
    (-2.3, -1.9, 3.65, -0.9, 0.0, 4.0, BOOKS, 0.45, 0.29, 0.17),
    (0.4, -2.1, 3.95, 2.0, -1.2, 4.0, PAINTING, 0.2, 0.14, 0.1),
    (-1.5, -0.55, 2.1, -0.6, -0.47, 2.8, WOOD, 0.72, 0.5, 0.3),  # table
    (-1.35, -0.47, 2.25, -0.75, 0.0, 2.65, WOOD, 0.5, 0.33, 0.2),
    (-1.3, -0.75, 2.35, -1.08, -0.55, 2.57, CLOTH, 0.8, 0.28, 0.22),
]


def build_room_rig(rows: int, columns: int, size: Size) -> tuple[F64, F64]:
    """Return the shared (3, 3) intrinsics and the c2w poses of a `rows` x `columns` camera grid."""
    focal = 0.85 * size[1]
    poses = [
        build_look_at_pose((x, y, 0.15 * x * x - 0.5), (0.25 * x, -0.85, 3.0))
        for y in np.linspace(-1.5, -0.9, rows)
        for x in np.linspace(-0.8, 0.8, columns)
    ]
    return build_intrinsics(focal, focal, size[1] / 2, size[0] / 2), np.array(poses)


class Room(TracedScene):
    """Models a furnished room with moving spheres, in front of cameras that face +z."""

    build_rig = staticmethod(build_room_rig)

    def build_geometry(self, time: float) -> TracedGeometry:
        a, b, c = np.random.default_rng(self.seed).uniform(-0.4, 0.4, 3)
        bounce = 0.55 * abs(math.sin(3.2 * time + 0.8 + a))
        dx, dz = 0.35 * math.cos(2.2 * time + b), 0.35 * math.sin(2.2 * time + b)
        spheres = [
            (-0.2 + 0.7 * time + a, -0.26 - bounce, 2.1, 0.26, 0.9, 0.22, 0.18, 0),
            (dx - 0.5, -1.35, 2.7 + dz, 0.2, 0.2, 0.4, 0.9, 0),
            (1.25 - 0.8 * time + c, -0.17, 1.75, 0.17, 0.3, 0.7, 0.3, 0),
        ]
        return TracedGeometry(
            np.array(_ROOM_BOUNDS), _ROOM_LIGHT, np.array(_ROOM_BOXES), np.array(spheres), self.seed
        )


_STUDIO_BOUNDS = (-3.4, -3.0, -3.4, 3.4, 0.0, 3.4)
_STUDIO_LIGHT = (-0.6, -2.8, 0.4)
_RING_RADIUS = 2.6
_NOISE_STD, _MAX_GAIN_ERROR = 1.2, 0.06

_STUDIO_WALL_BOXES = [
    (-3.4, -3.0, 3.39, 3.4, 0.0, 3.4, TEXTURELESS, 0.82, 0.83, 0.8),
    (-3.4, -1.9, -1.2, -3.05, 0.0, 0.6, BOOKS, 0.45, 0.29, 0.17),
    (2.95, -0.8, -1.0, 3.4, 0.0, 1.1, CLOTH, 0.16, 0.42, 0.5),
]
# Each object is defined at the origin, and the seed determines its position.
_STUDIO_OBJECTS = [
    [
        (-0.45, -0.55, -0.3, 0.45, -0.48, 0.3, SPECULAR, 0.3, 0.2, 0.15),
        (-0.2, -0.48, -0.15, 0.2, 0.0, 0.15, WOOD, 0.5, 0.33, 0.2),
    ],
    [(-0.02, -1.9, -0.02, 0.02, 0.0, 0.02, WOOD, 0.2, 0.2, 0.25)],
    [(-0.22, -0.7, -0.22, 0.22, 0.0, 0.22, CLOTH, 0.92, 0.66, 0.2)],
    [(-0.012, -1.5, -0.012, 0.012, 0.0, 0.012, TEXTURELESS, 0.75, 0.15, 0.12)],
]


class Studio(TracedScene):
    """Models a studio inside a ring of cameras, with hard cases for reconstruction: a textureless
    wall, thin poles, a specular table, spinning spheres, sensor noise and exposure differences.
    """

    @staticmethod
    def build_rig(rows: int, columns: int, size: Size) -> tuple[F64, F64]:
        """Return one ring of `rows` * `columns` cameras, which alternate among `rows` heights."""
        count, focal = rows * columns, 0.8 * size[1]
        angles = 2 * np.pi * (np.arange(count) + 0.3) / count
        heights = np.resize(np.linspace(-1.75, -1.25, rows), count)
        x, z = _RING_RADIUS * np.sin(angles), -_RING_RADIUS * np.cos(angles)
        poses = [build_look_at_pose(center, (0, -0.75, 0)) for center in np.c_[x, heights, z]]
        return build_intrinsics(focal, focal, size[1] / 2, size[0] / 2), np.array(poses)

    def build_geometry(self, time: float) -> TracedGeometry:
        rng = np.random.default_rng(self.seed)
        start_angle, a, b = rng.uniform(0, 2 * np.pi, 3)
        boxes = [np.array(_STUDIO_WALL_BOXES)]
        for index, object_boxes in enumerate(_STUDIO_OBJECTS):
            angle = start_angle + 2 * np.pi * index / len(_STUDIO_OBJECTS)
            radius = rng.uniform(0.85, 1.15)
            offset = radius * math.cos(angle), 0, radius * math.sin(angle)
            boxes.append(np.add(object_boxes, [*offset, *offset, 0, 0, 0, 0]))
        bounce = 0.5 * abs(math.sin(3 * time + a))
        lower_angle, upper_angle = 1.5 * time + a, b - 2 * time
        lower_center = 0.25 * math.cos(lower_angle), -0.24 - bounce, 0.25 * math.sin(lower_angle)
        upper_center = 0.5 * math.cos(upper_angle), -1.3, 0.5 * math.sin(upper_angle)
        spheres = [
            (*lower_center, 0.24, 0.9, 0.22, 0.18, 3 * time),
            (*upper_center, 0.2, 0.2, 0.4, 0.9, -4 * time),
        ]
        return TracedGeometry(
            np.array(_STUDIO_BOUNDS), _STUDIO_LIGHT, np.vstack(boxes), np.array(spheres), self.seed
        )

    def apply_sensor_model(self, image: U8, camera: int, index: int) -> U8:
        gain = 1 + _MAX_GAIN_ERROR * np.random.default_rng([self.seed, camera]).uniform(-1, 1, 3)
        noise = np.random.default_rng([self.seed, camera, index]).normal(size=image.shape)
        return np.asarray((image * gain + _NOISE_STD * noise).round().clip(0, 255), np.uint8)


def render_synthetic_capture(
    directory: Path,
    scene: TracedScene,
    grid: tuple[int, int],
    size: Size,
    frame_count: int,
    fps: float,
) -> None:
    """Write a video of `scene` for each camera, and `poses_bounds.npy`, to `directory`.

    `grid` is the number of rows and columns of the rig.
    """
    intrinsics, poses = scene.build_rig(*grid, size)
    _write_videos(directory, scene, intrinsics, poses, size, frame_count, fps, _LOW_LOSS_CRF)
    llff.write_poses_bounds(directory, poses, size, intrinsics[0, 0], bounds=(1.0, 6.0))


def render_realistic_capture(
    directory: Path, scene: RealisticScene, size: Size, frame_count: int, fps: float
) -> None:
    """Write a heavily compressed video for each camera of `scene`, and a metric `rig.json`."""
    intrinsics, poses = scene.build_rig(*scene.grid, size)
    names = _write_videos(directory, scene, intrinsics, poses, size, frame_count, fps, scene.crf)
    cameras = [
        rig_json.RigCamera.from_matrices(name, size, intrinsics, [], c2w)
        for name, c2w in zip(names, poses, strict=True)
    ]
    rig_json.RigFile(is_metric=True, cameras=cameras).write_json(directory / rig_json.FILE_NAME)


def _write_videos(
    directory: Path,
    scene: SyntheticScene,
    intrinsics: F64,
    poses: F64,
    size: Size,
    frame_count: int,
    fps: float,
    crf: int,
) -> list[str]:
    """Write an H.264 video for each of the (N, 4, 4) `poses`, and return the file names."""

    def write_video(camera: int) -> str:
        name = f"{format_camera_name(camera)}.mp4"
        with (
            replace_atomically(directory / name) as path,
            VideoWriter(path, size, fps, {"preset": "veryfast", "crf": str(crf)}) as video,
        ):
            for index in range(frame_count):
                image = scene.render_view(intrinsics, poses[camera], size, index / fps)[0]
                video.write_frame(scene.apply_sensor_model(image, camera, index))
        return name

    return list(map_in_threads(write_video, range(len(poses))))
