"""The training schedule. A step depends only on its index, so that training resumes exactly.

Joint steps train all parameters. The dynamic steps after them train only the dynamic Gaussians,
over a cached static layer, and take under half as long.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import I64, Size
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.train.config import TrainingConfig

# Initial and final learning rates, before the cooldown. Units are median depths and frames.
JOINT_RATES = {
    "means": (4e-4, 6e-6),
    "quats": (4e-3, 1e-3),
    "log_scales": (1e-2, 3e-3),
    "opacity_logits": (5e-2, 2e-2),
    "colours": (6e-3, 6e-4),
    "harmonics": (2e-4, 5e-5),
    "color_transform": (2e-3, 1e-4),
    "fine_rotation": (2e-5, 1e-6),
    "subframe_offset": (1e-2, 1e-3),
}
DYNAMIC_RATES = {
    "means": (1.6e-4, 1.2e-5),
    "quats": (1e-2, 2.5e-3),
    "log_scales": (3e-2, 8e-3),
    "opacity_logits": (7e-2, 3e-2),
    "colours": (4e-3, 1e-3),
    "velocities": (1.8e-4, 1.8e-5),
    "times": (1.5e-2, 4e-3),
    "log_durations": (1.5e-2, 6e-3),
}
_COOLDOWN_FRACTION = 0.2
"""`JOINT_RATES` fall linearly to 0 over this final fraction of the joint steps, or the static
Gaussians would overfit the last images. Dynamic Gaussians do not benefit from a cooldown."""
_JOINT_HALF_SIZE_FRACTION, _DYNAMIC_HALF_SIZE_FRACTION = 0.5, 0.4
_MIN_HALVED_SIDE = 500
"""Images whose longer side is shorter are never trained on at half size."""
_DENSIFICATION_FRACTION, _DENSIFICATION_INTERVAL_COUNT, _MIN_DENSIFICATION_INTERVAL = 0.75, 20, 50
_JOINT_GEOMETRY_INTERVAL, _DYNAMIC_GEOMETRY_INTERVAL = 2, 4
"""The geometry loss is applied once per interval, with its weights multiplied by the interval."""


class TrainingStage(NamedTuple):
    """A run of consecutive steps, up to `stop`, whose tensors have the same shapes."""

    stop: int
    size: Size
    is_joint: bool

    @property
    def geometry_interval(self) -> int:
        return _JOINT_GEOMETRY_INTERVAL if self.is_joint else _DYNAMIC_GEOMETRY_INTERVAL


class TrainingSample(NamedTuple):
    camera: int
    frame: int  # zero-based, in the scene
    source_frame: int  # zero-based, in this camera's frames
    time: float  # in frames
    with_geometry: bool


class TrainingSchedule:
    """Maps each step index to its stage, training image and learning rates."""

    def __init__(self, cameras: Sequence[CachedView], config: TrainingConfig) -> None:
        self._cameras = cameras
        self._present_frames = [np.flatnonzero(view.present_mask) for view in cameras]
        self.joint_steps = joint = config.steps
        self.step_count = total = config.get_step_count(cameras[0].frame_count)
        full = cameras[0].size
        self.stages = [TrainingStage(joint, full, True), TrainingStage(total, full, False)]
        if max(full) >= _MIN_HALVED_SIDE:
            half = full[0] // 2, full[1] // 2
            dynamic_stop = joint + int(_DYNAMIC_HALF_SIZE_FRACTION * (total - joint))
            self.stages.insert(1, TrainingStage(dynamic_stop, half, False))
            self.stages.insert(0, TrainingStage(int(_JOINT_HALF_SIZE_FRACTION * joint), half, True))
        self.densification_steps = _get_densification_steps(joint), _get_densification_steps(total)
        """The static and the dynamic Gaussians, respectively, are densified after these steps."""

    def get_stage(self, step: int) -> TrainingStage:
        return next(stage for stage in self.stages if step < stage.stop)

    def get_next_event(self, step: int) -> int:
        """Return the first step count after `step` that ends a stage or triggers densification."""
        later_steps = (due for steps in self.densification_steps for due in steps if due > step)
        return min([self.get_stage(step).stop, *later_steps])

    def get_learning_rates(self, step: int) -> tuple[list[float], list[float]]:
        """Return `JOINT_RATES` and `DYNAMIC_RATES` as they have decayed by `step`."""
        progress = min(step / max(self.joint_steps, 1), 1)
        cooldown = min((1 - progress) / _COOLDOWN_FRACTION, 1)
        joint = [cooldown * rate for rate in _decay_rates(JOINT_RATES, progress)]
        return joint, _decay_rates(DYNAMIC_RATES, step / self.step_count)

    def get_sample(self, step: int, lags: Sequence[int]) -> TrainingSample:
        """Return the training image of `step`, given each camera's lag in frames in `lags`. Each
        epoch shuffles the cameras, and each camera uses all its frames before it repeats one."""
        epoch, camera = step // len(self._cameras), get_shuffled_index(len(self._cameras), step)
        view, lag, present = self._cameras[camera], lags[camera], self._present_frames[camera]
        start, stop = present.searchsorted([lag, view.frame_count + lag]).tolist()
        source = int(present[start + get_shuffled_index(stop - start, epoch, 1 + camera)])
        frame, with_geometry = source - lag, step % self.get_stage(step).geometry_interval == 0
        time = float(frame + view.delays[source])
        return TrainingSample(camera, frame, source, time, with_geometry)


def _get_densification_steps(step_count: int) -> range:
    interval = max(step_count // _DENSIFICATION_INTERVAL_COUNT, _MIN_DENSIFICATION_INTERVAL)
    return range(interval, int(_DENSIFICATION_FRACTION * step_count) + 1, interval)


def _decay_rates(rates: dict[str, tuple[float, float]], progress: float) -> list[float]:
    return [first * (last / first) ** (progress**2) for first, last in rates.values()]


def get_shuffled_index(count: int, step: int, *seeds: int) -> int:
    """Return the index for `step` from a permutation of `range(count)`, redrawn each epoch."""
    epoch, index = divmod(step, count)
    return int(_draw_permutation(count, epoch, *seeds)[index])


@lru_cache(256)
def _draw_permutation(count: int, *seeds: int) -> I64:
    return np.random.default_rng(list(seeds)).permutation(count)
