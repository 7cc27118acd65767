"""The training configuration and its presets. Field names are stored in a scene's `recipe`."""

from typing import Literal

import msgspec

type PresetName = Literal["draft", "standard", "full"]
_DYNAMIC_STEP_FACTOR = 0.2


class LossWeights(msgspec.Struct, frozen=True):
    """The weights of the loss terms, relative to the L1 photometric error. See docs/method.md."""

    structure: float = 0.25
    squared: float = 8.0
    stereo_depth: float = 0.2
    spread: float = 0.1
    planarity: float = 0.8
    coverage: float = 0.05
    opaqueness: float = 0.006

    def scale_for_dynamic_steps(self) -> "LossWeights":
        """Return the weights of dynamic steps, in which the full weights would blur outlines."""
        weights = msgspec.structs.asdict(self)
        scaled = {name: _DYNAMIC_STEP_FACTOR * weight for name, weight in weights.items()}
        return LossWeights(**scaled | {"squared": self.squared})


class TrainingConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The step counts, Gaussian budgets and stereo resolutions of one reconstruction."""

    steps: int  # joint steps, which train static and dynamic Gaussians
    steps_per_frame: int  # dynamic steps for each frame after the first
    max_static: int  # static Gaussians
    max_moving: int  # dynamic Gaussians per keyframe
    pixels_per_gaussian: float
    keyframe_stride: int
    sh_degree: int
    stereo_pixels: int  # maximum pixels per image, for background stereo
    motion_pixels: int  # maximum pixels per image, for keyframe stereo and motion tracking
    weights: LossWeights = LossWeights()

    def get_step_count(self, frame_count: int) -> int:
        return self.steps + self.steps_per_frame * (frame_count - 1)


PRESETS: dict[PresetName, TrainingConfig] = {
    "draft": TrainingConfig(
        steps=1500,
        steps_per_frame=50,
        max_static=70_000,
        max_moving=8_000,
        pixels_per_gaussian=3,
        keyframe_stride=3,
        sh_degree=1,
        stereo_pixels=130_000,
        motion_pixels=60_000,
    ),
    "standard": TrainingConfig(
        steps=6000,
        steps_per_frame=110,
        max_static=200_000,
        max_moving=15_000,
        pixels_per_gaussian=5,
        keyframe_stride=3,
        sh_degree=2,
        stereo_pixels=350_000,
        motion_pixels=100_000,
    ),
    "full": TrainingConfig(
        steps=20_000,
        steps_per_frame=500,
        max_static=600_000,
        max_moving=30_000,
        pixels_per_gaussian=4,
        keyframe_stride=3,
        sh_degree=3,
        stereo_pixels=1_400_000,
        motion_pixels=350_000,
    ),
}
