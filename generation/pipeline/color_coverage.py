"""Selection of the pair trajectories in which too few pixels have a verified color."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from real4d_hf.core.arrays import F64
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.format.layout import format_trajectory_name, list_pair_names, parse_endpoints
from real4d_hf.geometry.windows import CropWindow, limit_longer_side
from real4d_hf.splats.devices import disable_intra_op_threads
from real4d_hf.splats.paths import build_pair_path
from real4d_hf.splats.pixels import MIN_OPACITY
from real4d_hf.splats.scene import SplatScene

MIN_MEAN_VALID_IMAGE, MIN_FRAME_VALID_IMAGE = 0.7, 0.5
"""A supported pair has this `valid_image` on average, and in each sampled frame."""
REJECTION_REASON = "shows too much that the captured images do not verify"
_POSE_COUNT = 5  # of a moving pair
_IDENTITY_TIMES = (0, 0.5, 1)  # fractions of the duration
_INTERIOR_RENDERS_PER_CAMERA = 3
"""This bounds the renders between cameras, since the pair count is quadratic."""
_MAX_RENDER_SIDE = 128  # pixels


class ColorCoverage(NamedTuple):
    left_out: dict[str, str]
    """The reason for each rejected pair, by name."""
    verified_fraction: float
    """The fraction of the evaluated pairs that meet both thresholds."""


class _Sample(NamedTuple):
    intrinsics: F64  # (3, 3)
    c2w: F64  # (4, 4)
    time: float  # as a fraction of the duration


def evaluate_color_coverage(
    scene: SplatScene, excluded: Collection[str], ignores_transparent: bool = False
) -> ColorCoverage:
    """Evaluate the `image_mask` of each pair of `scene` that is not in `excluded`.

    If no pair passes, the training cameras' identity trajectories are not rejected.
    `ignores_transparent` omits the pixels without a surface, for a capture with an alpha channel.
    """
    header = scene.header
    names = [name for name in list_pair_names(header.rig, header.frames) if name not in excluded]
    fractions = estimate_valid_image(scene, names, ignores_transparent)
    rejected = [name for name in names if not meets_thresholds(fractions[name])]
    verified_fraction = 1 - len(rejected) / max(len(names), 1)
    if not verified_fraction:
        retained = {format_trajectory_name(c, c) for c in header.rig if c not in header.holdout}
        rejected = [name for name in rejected if name not in retained]
    return ColorCoverage(dict.fromkeys(rejected, REJECTION_REASON), verified_fraction)


def meets_thresholds(fractions: Collection[float]) -> bool:
    """Return whether a trajectory whose frames have these `valid_image` values is supported."""
    mean = sum(fractions) / len(fractions)
    return mean >= MIN_MEAN_VALID_IMAGE and min(fractions) >= MIN_FRAME_VALID_IMAGE


def estimate_valid_image(
    scene: SplatScene, names: Collection[str], ignores_transparent: bool = False
) -> dict[str, list[float]]:
    """Return the `valid_image` of a few frames of each pair in `names`, and of its reverse alike.

    Every camera is rendered. A pose between cameras takes the value of the nearest rendered pose.
    """
    samples, indices = list[_Sample](), dict[tuple[str, ...], list[int]]()

    def add_samples(new_samples: Iterable[_Sample]) -> list[int]:
        start = len(samples)
        samples.extend(new_samples)
        return list(range(start, len(samples)))

    for name, camera in scene.cameras.items():
        times = _IDENTITY_TIMES[: scene.header.frames]
        indices[name, name] = add_samples(_Sample(*camera, time) for time in times)
    identity_count = len(samples)
    endpoints = {name: tuple(sorted(parse_endpoints(name) or ())) for name in names}
    for first, last in sorted(set(endpoints.values()) - indices.keys()):
        path = build_pair_path(format_trajectory_name(first, last), scene.cameras, _POSE_COUNT)
        poses = list(zip(*path, np.linspace(0, 1, _POSE_COUNT).tolist(), strict=True))
        interior = add_samples(map(_Sample._make, poses[1:-1]))
        indices[first, last] = [indices[first, first][0], *interior, indices[last, last][-1]]

    nearest = _select_representatives(scene, samples, identity_count)
    rendered = {index: samples[index] for index in sorted(set(nearest))}
    fractions = _render_samples(scene, rendered, ignores_transparent)
    return {n: [fractions[nearest[k]] for k in indices[pair]] for n, pair in endpoints.items()}


def _select_representatives(
    scene: SplatScene, samples: list[_Sample], required_count: int
) -> list[int]:
    """Return, for each of `samples`, the index of the one to render in its place.

    The first `required_count` represent themselves, and farthest point sampling selects the others.
    """
    intrinsics, c2w = np.stack([s.intrinsics for s in samples]), np.stack([s.c2w for s in samples])
    # A distance between these features approximates the image displacement, in radians.
    positions, axes = c2w[:, :3, 3] / scene.model.unit, c2w[:, :3, 1:3].reshape(-1, 6)
    features = np.c_[positions, axes, np.log(intrinsics[:, 0, 0])]
    nearest, distances = np.arange(len(samples)), np.full(len(samples), np.inf)
    distances[:required_count] = 0
    for step in range(required_count + _INTERIOR_RENDERS_PER_CAMERA * len(scene.cameras)):
        index = step if step < required_count else int(distances.argmax())
        new_distances = np.linalg.norm(features - features[index], axis=1)
        nearest[new_distances < distances] = index
        distances = np.minimum(distances, new_distances)
    return list(map(int, nearest))


def _render_samples(
    scene: SplatScene, samples: dict[int, _Sample], ignores_transparent: bool
) -> dict[int, float]:
    """Return the `valid_image` of each of `samples`, under the same key."""
    size = limit_longer_side(scene.header.size, _MAX_RENDER_SIDE)
    window = CropWindow.from_full_image(scene.header.size, size)

    def measure_sample(key: int) -> tuple[int, float]:
        intrinsics, c2w, time = samples[key]
        frame_index = round(time * (scene.header.frames - 1))
        maps = scene.render_maps(window.transform_intrinsics(intrinsics), c2w, size, frame_index)
        assert maps.image_mask is not None
        is_valid = maps.image_mask.cpu().numpy()
        if ignores_transparent:
            is_valid = is_valid[maps.opacity.cpu().numpy() >= MIN_OPACITY]
        return key, float(is_valid.mean()) if is_valid.size else 0.0

    keys = sorted(samples, key=lambda key: samples[key].time)  # decodes each dynamic group once
    with disable_intra_op_threads() as thread_count:
        return dict(map_in_threads(measure_sample, keys, thread_count))
