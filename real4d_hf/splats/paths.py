"""Camera paths: interpolations between camera pairs, and sampled paths within the view coverage."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from real4d_hf.core.arrays import F64
from real4d_hf.core.errors import Real4DError
from real4d_hf.format.layout import list_pair_names, parse_endpoints
from real4d_hf.format.splat_file import SplatHeader
from real4d_hf.geometry.cameras import CameraTrack, build_pose
from real4d_hf.geometry.interpolation import (
    interpolate_intrinsics,
    interpolate_poses,
    to_rotation_matrices,
)
from real4d_hf.splats.coverage import MAX_DEGREES, ViewCoverage
from real4d_hf.splats.scene import SplatScene

CHECKED_POSE_COUNT = 9
"""A path's coverage is checked at this many poses or more."""
_SHRINK_STEPS, _SHRINK_FACTOR = 8, 0.7
_MAX_KEYFRAMES = 5
_SAMPLED_PATH_DEGREES, _MARGIN_DEGREES = 8, 3
"""A sampled path may leave the rig, so its ray angle limit is tighter than a pair's. It may still
exceed the angle of its start pose by the margin."""
_MAX_START_ATTEMPTS = 20
_POSES_PER_PAIR = 33

type PathKind = Literal["orbit", "dolly", "handheld"]


class CameraPath(NamedTuple):
    intrinsics: F64  # (T, 3, 3)
    c2w: F64  # (T, 4, 4)


def build_pair_path(name: str, rig: Mapping[str, tuple[F64, F64]], frames: int) -> CameraPath:
    """Return `frames` poses on the screw motion between the `rig` cameras of the pair `name`."""
    endpoints = parse_endpoints(name)
    if not (endpoints and set(endpoints) <= rig.keys()):
        raise Real4DError(name, "is not a pair of this scene's cameras", "Check their names.")
    (first_intrinsics, first), (last_intrinsics, last) = (rig[end] for end in endpoints)
    intrinsics = interpolate_intrinsics(first_intrinsics, last_intrinsics, frames)
    return CameraPath(intrinsics, interpolate_poses(first, last, frames))


def build_pair_track(name: str, header: SplatHeader) -> CameraTrack:
    """Return the cameras of the pair `name`, as its camera file would list them."""
    path = build_pair_path(name, header.get_cameras(), header.frames)
    image_names = (parse_endpoints(name) or ())[:1] * header.frames
    return CameraTrack(*path, np.arange(header.frames) / header.fps, image_names, header.size)


type PoseFunction = Callable[[F64, float], F64]
"""This maps (T,) times and an amplitude, all in [0, 1], to (T, 4, 4) poses in the start camera's
frame. Lengths are scaled so that the subject is at (0, 0, 1)."""


def _sample_orbit(rng: np.random.Generator, down: F64) -> PoseFunction:
    """Return a rotation about the axis `down` through the subject, in a random direction."""
    sweep = rng.choice([-1, 1]) * np.pi / 2

    def compute_poses(times: F64, amplitude: float) -> F64:
        rotations = to_rotation_matrices((times[:, None] - 0.5) * amplitude * sweep * down)
        return build_pose(rotations, [0, 0, 1] - rotations[:, :, 2])

    return compute_poses


def _sample_dolly(rng: np.random.Generator, down: F64) -> PoseFunction:
    """Return a translation toward or away from the subject, chosen by `rng`."""
    is_inward = rng.random() < 0.5

    def compute_poses(times: F64, amplitude: float) -> F64:
        distances = 0.5 * amplitude * (times if is_inward else 1 - times)
        return build_pose(np.eye(3), distances[:, None] * [0, 0, 1])

    return compute_poses


def _sample_handheld(rng: np.random.Generator, down: F64) -> PoseFunction:
    """Return a sum of random sinusoids in position and orientation, with a 1/f spectrum."""
    cycles = np.array([0.5, 1.3, 3.1, 7])[:, None]
    gains = rng.normal(size=(4, 6)) / cycles * [0.05, 0.02, 0.04, 0.02, 0.03, 0.01]
    phases = rng.uniform(0, 2 * np.pi, (4, 6))

    def compute_poses(times: F64, amplitude: float) -> F64:
        waves = gains * np.sin(2 * np.pi * cycles * times[:, None, None] + phases)
        offsets = amplitude * waves.sum(1)
        return build_pose(to_rotation_matrices(offsets[:, 3:]), offsets[:, :3])

    return compute_poses


PATH_KINDS: dict[PathKind, Callable[[np.random.Generator, F64], PoseFunction]] = {
    "orbit": _sample_orbit,
    "dolly": _sample_dolly,
    "handheld": _sample_handheld,
}
"""Each function samples a motion, given the (3,) down direction in the start camera's frame."""


class PathSampler:
    """A sampler of camera poses whose views the training cameras of `scene` cover."""

    def __init__(self, scene: SplatScene) -> None:
        self._scene, self._size = scene, scene.header.size
        cameras = [each for name, each in scene.cameras.items() if name not in scene.header.holdout]
        intrinsics, c2w = map(np.stack, zip(*cameras, strict=True))
        model, keyframe_count = scene.model, len(scene.model.dynamic)
        keyframes = range(0, keyframe_count, keyframe_count // _MAX_KEYFRAMES + 1)
        groups = [model.static, *(model.dynamic[k] for k in keyframes)]
        means = [scene.select_verified_means(group).cpu().numpy() for group in groups]
        points = np.hstack(means).T * model.unit + model.origin
        self._coverage = ViewCoverage(points, intrinsics, c2w, self._size)
        self._down = c2w[:, :3, 1].mean(0)

    def find_rejection_reason(
        self, path: CameraPath, max_degrees: float = MAX_DEGREES
    ) -> str | None:
        """Return why `path` is unsupported, if it is. Its intrinsics are for the scene's size."""
        step = max(len(path.c2w) // (2 * CHECKED_POSE_COUNT), 1)
        indices = [*range(0, len(path.c2w), step), -1]
        return self._coverage.find_rejection_reason(
            path.intrinsics[indices], path.c2w[indices], self._size, max_degrees
        )

    def sample_path(self, kind: PathKind, rng: np.random.Generator) -> CameraPath | None:
        """Return a path of this `kind` with the largest supported amplitude, or None."""
        times = np.linspace(0, 1, self._scene.header.frames)
        for _ in range(_MAX_START_ATTEMPTS):
            intrinsics, start = self._sample_start_camera(rng)
            down = self._down @ start[:3, :3]
            compute_poses = PATH_KINDS[kind](rng, down / max(np.linalg.norm(down), 1e-9))
            if path := self._shrink_to_coverage(intrinsics, start, partial(compute_poses, times)):
                return path
        return None

    def jitter_poses(
        self, intrinsics: F64, c2w: F64, amount: float, rng: np.random.Generator
    ) -> F64:
        """Apply one random rigid motion to all (S, 4, 4) `c2w`, each in its own camera frame.

        The RMS motion is `amount` radians and `amount` times the subject's depth. It is reduced, to
        zero if necessary, until the poses are supported.
        """
        translation, rotation = rng.normal(0, amount / np.sqrt(3), (2, 1, 3))
        translation *= self._coverage.estimate_subject_depth(intrinsics[0], c2w[0], self._size)
        max_degrees = self._get_max_degrees(intrinsics[0], c2w[0])
        for amplitude in _SHRINK_FACTOR ** np.arange(_SHRINK_STEPS):
            delta = build_pose(to_rotation_matrices(amplitude * rotation), amplitude * translation)
            jittered = c2w @ delta
            if not self.find_rejection_reason(CameraPath(intrinsics, jittered), max_degrees):
                return jittered
        return c2w

    def _shrink_to_coverage(
        self, intrinsics: F64, start: F64, compute_poses: Callable[[float], F64]
    ) -> CameraPath | None:
        subject_depth = self._coverage.estimate_subject_depth(intrinsics, start, self._size)
        max_degrees = self._get_max_degrees(intrinsics, start)
        for amplitude in _SHRINK_FACTOR ** np.arange(_SHRINK_STEPS):
            poses = compute_poses(amplitude)
            poses[:, :3, 3] *= subject_depth
            path = CameraPath(np.stack([intrinsics] * len(poses)), start @ poses)
            if not self.find_rejection_reason(path, max_degrees):
                return path
        return None

    def _get_max_degrees(self, intrinsics: F64, start: F64) -> float:
        degrees = self._coverage.measure_coverage(intrinsics, start, self._size).ray_angle_degrees
        return float(np.clip(degrees + _MARGIN_DEGREES, _SAMPLED_PATH_DEGREES, MAX_DEGREES))

    def _sample_start_camera(self, rng: np.random.Generator) -> tuple[F64, F64]:
        pair = build_pair_path(rng.choice(self._pairs), self._scene.cameras, _POSES_PER_PAIR)
        index = rng.integers(_POSES_PER_PAIR)
        return pair.intrinsics[index], pair.c2w[index]

    @cached_property
    def _pairs(self) -> list[str]:
        return self._scene.header.list_supported_pairs() or list_pair_names(self._scene.cameras, 1)
