"""Accumulate the training cameras' votes into each Gaussian's confidence and color flag."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from real4d_hf.core.arrays import F32, F64, I64, Array
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.stage_checkpoint import CheckpointReader
from real4d_hf.generation.verification.confidence import GaussianEvidence, estimate_confidence
from real4d_hf.generation.verification.consistency import find_occluders
from real4d_hf.generation.verification.features import FEATURE_COUNT, ViewEvidence, compute_features
from real4d_hf.generation.verification.photometric import SURFACE_TOLERANCE
from real4d_hf.generation.verification.verifier import VerifiedFrame
from real4d_hf.geometry.cameras import build_projection_matrix
from real4d_hf.geometry.inline_projection import project_point
from real4d_hf.kernels.jit import compile_kernel
from real4d_hf.splats.compression import DepthVerification
from real4d_hf.splats.model import GaussianModel

_TEMPORAL_WEIGHTS = (1, 2, 1)  # of the previous, the current and the next frame
_FRAMES_PER_STATIC_STRIDE, _MAX_STATIC_STRIDE = 15, 8
"""A static Gaussian's features are a mean over frames, which a sample of them estimates."""
_FRAME_COLOR_WEIGHT = 2
"""The frames outvote the median image, which the static Gaussians alone may not explain."""
_FREE_SPACE_COLOR_VOTE = -5
"""A view that sees through a Gaussian votes against its color, which a novel view may show."""
_MIN_COLOR_VOTES = 1.01  # One view alone verifies nothing, since any depth explains it.


class FrameVotes(NamedTuple):
    """Holds one frame's votes on the N Gaussians that are active in it, the static ones first."""

    evidence: GaussianEvidence
    color_votes: F32  # (N,)
    ray_sums: F32  # (4, N) the unit rays of the views that see it, and their count


def count_frame_votes(
    points: F64, static_count: int, frame: VerifiedFrame, static_stride: int = 1
) -> FrameVotes:
    """Return the votes of `frame` on the (3, N) world `points`. This is thread-safe.

    Only changed pixels vote on the first `static_count` points. Of those, every `static_stride`-th
    gets features, round-robin. Sums are scaled to stand for all views and frames.
    """
    maps, views = frame.maps, frame.maps.views
    changed_maps = replace(maps, depths=maps.depths * frame.is_changed)
    parts = [(changed_maps, slice(static_count)), (maps, slice(static_count, None))]
    votes = (each.count_votes(points[:, columns]) for each, columns in parts)
    on_surface, in_front, ray_sums, color_votes = map(np.hstack, zip(*votes, strict=True))
    matrices = build_projection_matrix(views.intrinsics, views.c2w)
    # The phase advances after each cycle through the views.
    phase = frame.frame_index // round(len(views) / len(frame.evidence)) % static_stride
    candidates = (
        np.arange(phase, static_count, static_stride),
        np.arange(static_count, points.shape[1]),
    )

    def describe_view(evidence: ViewEvidence) -> tuple[I64, F32]:
        view = evidence.rig.reference
        found = (
            _find_surface_pixels(points, indices, matrices[view], each.depths[view])
            for (each, _), indices in zip(parts, candidates, strict=True)
        )
        indices, rows, columns = np.ascontiguousarray(np.concatenate(list(found)).T)
        return indices, compute_features(evidence, rows, columns)

    view_counts = np.zeros(points.shape[1], np.float32)
    feature_sums = np.zeros((points.shape[1], FEATURE_COUNT), np.float32)
    for indices, features in map_in_threads(describe_view, frame.evidence):
        weights = (
            np.where(indices < static_count, static_stride, 1) * len(views) / len(frame.evidence)
        )
        view_counts[indices] += weights
        feature_sums[indices] += weights.astype(np.float32)[:, None] * features
    evidence = GaussianEvidence(view_counts, in_front.sum(0), feature_sums)
    color_votes = color_votes[0] + _FREE_SPACE_COLOR_VOTE * evidence.free_space_counts
    return FrameVotes(evidence, color_votes, np.vstack([ray_sums, on_surface.sum(0)]))


@compile_kernel
def _find_surface_pixels(points: F64, indices: I64, matrix: F64, depth: F32) -> I64:
    """Return the (M, 3) index, row and column of those of `points[:, indices]` that lie on the
    surface in the (H, W) `depth`, which the (3, 4) `matrix` projects to."""
    found, count = np.empty((len(indices), 3), np.int64), 0
    for i in indices:
        x, y, z = project_point(matrix, points[0, i], points[1, i], points[2, i])
        is_inside = z > 0 and 0 <= x < depth.shape[1] and 0 <= y < depth.shape[0]
        if is_inside and abs(depth[int(y), int(x)] - z) < SURFACE_TOLERANCE * z:
            found[count, 0], found[count, 1], found[count, 2] = i, int(y), int(x)
            count += 1
    return found[:count]


class VoteAccumulator:
    """Sums the votes on a model's Gaussians: per frame if they are dynamic, and else overall."""

    def __init__(
        self,
        model: GaussianModel,
        background: VerifiedFrame,
        frames: range,
        read_saved: CheckpointReader | None = None,
    ) -> None:
        """Start from the votes of `background`, or from the state that `read_saved` provides."""
        self._model, self._background, self._frames = model, background.maps, frames
        self._counts = [group["means"].shape[1] for group in model.groups]
        # The static group is the first, and has a single time step.
        self._lifetimes = [range(1), *map(model.get_lifetime, range(1, len(self._counts)))]
        self._votes = [  # the view count, the color votes, and the confidence times the view count
            np.zeros((3, len(lifetime), count), np.float32)
            for lifetime, count in zip(self._lifetimes, self._counts, strict=True)
        ]
        self._ray_sums = [np.zeros((4, count), np.float32) for count in self._counts]
        count = self._counts[0]
        shapes = (count,), (count,), (count, FEATURE_COUNT)
        self.static_evidence = GaussianEvidence._make(np.zeros(s, np.float32) for s in shapes)
        if read_saved:
            for name, array in self.get_state().items():
                array[:] = read_saved(name, np.float32, array.shape)
        else:
            votes = count_frame_votes(self._to_world(model.static["means"]), count, background)
            self.add_static_votes(votes, 1)

    def get_state(self) -> dict[str, Array]:
        """Return the arrays to save in a checkpoint."""
        votes = {f"votes.{k}": array for k, array in enumerate(self._votes)}
        rays = {f"rays.{k}": array for k, array in enumerate(self._ray_sums)}
        return votes | rays | self.static_evidence._asdict()

    def count_votes(self, frame: VerifiedFrame) -> FrameVotes:
        """Return the votes on the Gaussians that are active at `frame`. This is thread-safe."""
        points = self._to_world(self._model.get_time_slice(frame.frame_index).means)
        stride = min(1 + len(self._frames) // _FRAMES_PER_STATIC_STRIDE, _MAX_STATIC_STRIDE)
        return count_frame_votes(points, self._counts[0], frame, stride)

    def add_votes(self, votes: FrameVotes, index: int) -> None:
        """Add the `votes` that `count_votes` returned for the frame at `index`."""
        weighted = votes._replace(color_votes=_FRAME_COLOR_WEIGHT * votes.color_votes)
        self.add_static_votes(weighted, 1 / len(self._frames))
        stop = self._counts[0]
        for k in self._model.get_active_groups(index)[1:]:
            columns = slice(stop, stop := stop + self._counts[k])
            evidence = GaussianEvidence._make(array[columns] for array in votes.evidence)
            counts, confidence = evidence.view_counts, estimate_confidence(evidence)
            step = self._lifetimes[k].index(index)
            self._votes[k][:, step] = counts, votes.color_votes[columns], confidence * counts
            self._ray_sums[k] += votes.ray_sums[:, columns]

    def build_verification(self) -> DepthVerification:
        model, confidence, color_verified, directions = self._model, [], [], []
        static = self.static_evidence
        self._votes[0][::2, 0] = (
            static.view_counts,
            static.view_counts * estimate_confidence(static),
        )
        for k, (votes, ray_sums) in enumerate(zip(self._votes, self._ray_sums, strict=True)):
            directions.append(ray_sums[:3] / ray_sums[3].clip(1e-6))
            votes = smooth_votes(votes, self._lifetimes[k], self._frames) if k else votes
            confidence.append(votes[2] / votes[0].clip(1e-6))
            color_verified.append(votes[1] > _MIN_COLOR_VOTES)
        spheres = find_occluders(self._background) - np.append(model.origin, 0)[:, None]
        occluders = (spheres / model.unit).astype(np.float32)
        return DepthVerification(confidence, color_verified, directions, occluders)

    def _to_world(self, means: Tensor) -> F64:
        return np.asarray(means.numpy() * self._model.unit + self._model.origin[:, None])

    def add_static_votes(self, votes: FrameVotes, weight: float) -> None:
        """Add `weight` times the part of `votes` that is on the static Gaussians."""
        count = self._counts[0]
        for total, array in zip(self.static_evidence, votes.evidence, strict=True):
            total += weight * array[:count]
        self._votes[0][1, 0] += weight * votes.color_votes[:count]
        self._ray_sums[0] += weight * votes.ray_sums[:, :count]


def smooth_votes(votes: F32, lifetime: range, frames: range) -> F32:
    """Average the (R, L, N) `votes` over adjacent `frames` of `lifetime`, to reduce flicker."""
    offsets = np.subtract.outer(lifetime, lifetime)
    weights = np.interp(offsets, [-1, 0, 1], _TEMPORAL_WEIGHTS, left=0, right=0)
    weights *= np.isin(lifetime, frames)
    return np.asarray(weights / weights.sum(1, keepdims=True).clip(1) @ votes, np.float32)
