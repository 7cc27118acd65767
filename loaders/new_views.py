"""Random novel cameras for rendered samples, inside the region that a scene's capture covers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from real4d_hf.format.layout import Trajectory
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.geometry.windows import CropWindow
from real4d_hf.loaders.reader import FrameReader
from real4d_hf.loaders.renderer import CachedScene, FrameRenderer
from real4d_hf.loaders.views import CameraProvider
from real4d_hf.splats.paths import PATH_KINDS, PathKind


class NewViews(ABC):
    """A strategy that replaces a trajectory's cameras with random ones."""

    def create_camera_provider(self, reader: FrameReader, rng: Generator) -> CameraProvider:
        """Return a provider that samples new cameras from `rng` on every call."""
        assert isinstance(reader, FrameRenderer)

        def get_cameras(trajectory: Trajectory, frames: Sequence[int]) -> CameraTrack:
            cameras = reader.get_cameras(trajectory, frames)
            scene = reader.open_scene(trajectory.scene_path)
            return self._sample_cameras(cameras, frames, scene, rng)

        return get_cameras

    @abstractmethod
    def _sample_cameras(
        self, cameras: CameraTrack, frames: Sequence[int], scene: CachedScene, rng: Generator
    ) -> CameraTrack:
        """Return new cameras for the one-based `frames`, or `cameras` if none fits `scene`."""


@dataclass(frozen=True)
class Jitter(NewViews):
    """Applies one random rigid perturbation to all cameras of a trajectory."""

    amount: float = 0.05
    """The approximate translation, relative to the subject's distance, and rotation in radians."""

    def __post_init__(self) -> None:
        if not 0 < self.amount < math.inf:
            raise ValueError(f"amount must be positive, not {self.amount}")

    def _sample_cameras(
        self, cameras: CameraTrack, frames: Sequence[int], scene: CachedScene, rng: Generator
    ) -> CameraTrack:
        window = CropWindow.from_full_image(cameras.size, scene.splats.header.size)
        intrinsics = window.transform_intrinsics(cameras.intrinsics)
        c2w = scene.path_sampler.jitter_poses(intrinsics, cameras.c2w, self.amount, rng)
        return replace(cameras, c2w=c2w)


@dataclass(frozen=True)
class DrawnPaths(NewViews):
    """Samples a camera path of one of `kinds` over all frames, and selects a sample's frames."""

    kinds: Sequence[PathKind] = tuple(PATH_KINDS)

    def __post_init__(self) -> None:
        if not self.kinds or not set(self.kinds) <= PATH_KINDS.keys():
            choices = list(PATH_KINDS)
            raise ValueError(f"kinds must be a nonempty subset of {choices}, not {self.kinds!r}")

    def _sample_cameras(
        self, cameras: CameraTrack, frames: Sequence[int], scene: CachedScene, rng: Generator
    ) -> CameraTrack:
        indices = np.subtract(frames, 1)
        window = CropWindow.from_center_crop(scene.splats.header.size, cameras.size)
        for kind_index in rng.permutation(len(self.kinds)):
            if path := scene.path_sampler.sample_path(self.kinds[kind_index], rng):
                intrinsics = window.transform_intrinsics(path.intrinsics[indices])
                return replace(cameras, intrinsics=intrinsics, c2w=path.c2w[indices])
        return cameras


def check_new_views(new_views: object, min_valid: float | None) -> None:
    if new_views is not None and not isinstance(new_views, NewViews):
        raise TypeError(f"new_views must be Jitter(...) or DrawnPaths(...), not {new_views!r}")
    if new_views and min_valid:
        raise ValueError(
            "min_valid cannot filter new_views before they are rendered: omit it, and filter "
            "the samples by their valid_depth"
        )
