"""Verify a model's depth and estimate its motion, in one pass over the training images."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, F64, Bool
from real4d_hf.core.console import show_progress
from real4d_hf.core.parallel import map_in_threads, map_pipeline_stage
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.model_renderer import ModelRenderer
from real4d_hf.generation.motion.alignment import NodeAligner
from real4d_hf.generation.motion.background import Background, estimate_background
from real4d_hf.generation.motion.classification import classify_nodes
from real4d_hf.generation.motion.neighbors import is_within_radius
from real4d_hf.generation.motion.nodes import (
    average_gaussian_motion,
    connect_nodes,
    extrapolate_motion,
    remove_occluded_contours,
)
from real4d_hf.generation.motion.patches import (
    ImagePairs,
    build_model_projections,
    compute_depth_residuals,
    compute_log_intensity,
    extract_node_patches,
)
from real4d_hf.generation.motion.rest import remove_spurious_tracks, resolve_labels
from real4d_hf.generation.motion.segmentation import (
    FOREGROUND_PROBABILITY,
    NodeLayout,
    sample_nodes,
)
from real4d_hf.generation.motion.surface_offsets import estimate_surface_offsets
from real4d_hf.generation.motion.track_graph import MeasuredNodes, TrackGraph, TrackingImages
from real4d_hf.generation.motion.tracks import TrackRecorder
from real4d_hf.generation.stage_checkpoint import NO_CHECKPOINT, CheckpointReader, StageCheckpoint
from real4d_hf.generation.stereo.keyframes import MIN_FRAME_INTERVAL
from real4d_hf.generation.stereo.matching_cost import PackedImages, pack_image
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.verification.gaussian_support import FrameVotes, VoteAccumulator
from real4d_hf.generation.verification.verifier import DepthVerifier, VerifiedFrame
from real4d_hf.geometry.windows import limit_pixel_count
from real4d_hf.splats.compression import DepthVerification
from real4d_hf.splats.devices import disable_intra_op_threads
from real4d_hf.splats.model import GaussianModel
from real4d_hf.splats.motion import INFLUENCE_RADIUS, STATIC, DeformationNodes, SceneMotion

_COARSE_SIGMA, _FINE_SIGMA = 1.8, 0.6  # of the blur at each level, in its pixels
_FINE_PIXEL_RATIO = 6  # The fine level has up to this many times the verifier's pixels.
_MIN_BACKGROUND_VIEW_FRACTION = 0.2  # At a grazing angle, a small offset is a large depth residual.
_NODE_KEYS = "places", "shifts", "spins", "kinds", "spacing"  # `DeformationNodes` in a checkpoint


class TrackerFrame(NamedTuple):
    verified: VerifiedFrame
    levels: list[PackedImages]  # (V, h, w) coarse, then fine
    times: F64  # (V,) when each image was captured, in frames


class _AlignmentInputs(NamedTuple):
    aligner: NodeAligner
    levels: list[ImagePairs]
    gaussian_motion: F32  # (C, 6) at the candidate nodes, in model coordinates
    on_background: Bool  # (M,)


class _FramePair(NamedTuple):
    """Holds the part of a tracking step that does not depend on the previous step."""

    frame: VerifiedFrame
    images: TrackingImages
    layout: NodeLayout
    positions: F32  # (M, 3) in model coordinates divided by `spacing`
    spacing: float  # in model units
    surface_offsets: F32  # (M, 3) from each node to the true surface, in node spacings
    inputs: _AlignmentInputs | None  # None if there are no candidates


class MotionTracker:
    """Estimates a scene's deformation nodes and tracks, one frame after another."""

    def __init__(
        self,
        model: GaussianModel,
        verifier: DepthVerifier,
        background: Background,
        read_saved: CheckpointReader | None = None,
    ) -> None:
        """Track `model`, which is on the CPU, from frame 0 or from the state in `read_saved`."""
        self._model, self._verifier, self._background = model, verifier, background
        self._graph = TrackGraph(read_saved)
        self._recorder = TrackRecorder(model, verifier, read_saved)
        self._nodes: list[DeformationNodes] = []
        if read_saved:
            frame_count = int(read_saved("frames", np.int64, []))
            self._nodes = [_restore_nodes(read_saved, index) for index in range(frame_count - 1)]

    @property
    def frame_index(self) -> int:
        """Return the zero-based frame that tracking has reached."""
        return len(self._nodes)

    def get_state(self) -> dict[str, Any]:
        """Return the arrays to save in a checkpoint."""
        state = {
            f"{key}.{index}": value
            for index, nodes in enumerate(self._nodes)
            for key, value in zip(_NODE_KEYS, nodes, strict=True)
        }
        state |= self._graph.get_state() | self._recorder.get_state()
        return state | {"frames": self.frame_index + 1}

    def track_frames(self, frames: Iterable[TrackerFrame]) -> Iterator[int]:
        """Track through `frames`, which begin at `frame_index`. Yield each index that is reached.

        Only the alignment and the tracks are sequential, since they need the previous step.
        """
        for pair in map_pipeline_stage(lambda args: self._prepare_pair(*args), pairwise(frames)):
            nodes, measured = self._estimate_nodes(pair)
            step = self._graph.advance_tracks(measured, pair.images)
            self._recorder.record_step(step, nodes, pair.frame.maps)
            self._nodes.append(nodes)
            yield pair.frame.frame_index + 1

    def build_motion(self) -> SceneMotion:
        tracks = self._recorder.build_tracks()
        nodes = [resolve_labels(each, tracks, index) for index, each in enumerate(self._nodes)]
        if nodes:
            tracks = remove_spurious_tracks(tracks, float(np.median([n.spacing for n in nodes])))
        return SceneMotion(nodes, tracks)

    def prepare_frame(self, frame: VerifiedFrame) -> TrackerFrame:
        """Return `frame` with its coarse and fine log-intensity images. This is thread-safe."""
        cameras, size = self._verifier.cameras, frame.images.shape[1:3]
        fine_size = limit_pixel_count(cameras[0].size, _FINE_PIXEL_RATIO * size[0] * size[1])
        coarse, fine = (np.empty((len(cameras), *shape), np.int32) for shape in (size, fine_size))

        def pack_view(view: int) -> float:
            camera, lag = cameras[view], self._verifier.lags[view]
            index = min(max(frame.frame_index + lag, 0), camera.frame_count - 1)
            pack_image(compute_log_intensity(frame.images[view], _COARSE_SIGMA), coarse[view])
            image = camera.read_frame(index, fine_size)
            pack_image(compute_log_intensity(image, _FINE_SIGMA), fine[view])
            return float(index + camera.delays[index])

        times = np.array(list(map_in_threads(pack_view, range(len(cameras)))))
        return TrackerFrame(frame, [coarse, fine], times)

    def _prepare_pair(self, first: TrackerFrame, second: TrackerFrame) -> _FramePair:
        model, frame = self._model, first.verified
        layout = sample_nodes(self._verifier, self._background, frame, second.verified)
        positions = ((layout.positions - model.origin) / layout.spacing).astype(np.float32)
        is_candidate, spacing = layout.is_candidate, layout.spacing / model.unit
        levels = self._build_levels(spacing, first, second)
        depths = remove_occluded_contours(frame.maps.depths, layout.spacing)
        offsets, inputs = np.zeros_like(positions), None
        if is_candidate.any():
            candidates, colors = positions[is_candidate], layout.colors[is_candidate]
            on_background = self._is_on_background(positions, levels[0])
            on_background &= layout.probabilities <= FOREGROUND_PROBABILITY
            aligner, offsets[is_candidate] = _build_aligner(
                candidates, colors, on_background[is_candidate], depths, levels[-1]
            )
            points = candidates * np.float32(spacing)
            guess = average_gaussian_motion(model, frame.frame_index, points)
            inputs = _AlignmentInputs(aligner, levels, guess, on_background)
        times = np.array([first.times, second.times]) - self._verifier.lags
        delays = (times - frame.frame_index - [[0], [1]]).astype(np.float32)
        start_depths = frame.maps.uncontradicted_depths * (depths > 0)
        images = TrackingImages(levels[-1], frame.maps.depths, depths, start_depths, delays)
        return _FramePair(frame, images, layout, positions, spacing, offsets, inputs)

    def _estimate_nodes(self, pair: _FramePair) -> tuple[DeformationNodes, MeasuredNodes]:
        """Return the nodes of `pair` on the model's surface, and those on the true surface."""
        _, _, layout, positions, spacing, offsets, inputs = pair
        colors, probabilities, is_candidate = (
            layout.colors,
            layout.probabilities,
            layout.is_candidate,
        )
        motions, unit = np.zeros((len(positions), 6), np.float32), np.float32(spacing)
        labels = np.full(len(positions), STATIC, np.uint8)
        variances = np.full(len(positions), np.inf, np.float32)
        if inputs:
            candidates = positions[is_candidate] * unit
            scale = np.array([unit] * 3 + [1] * 3, np.float32)
            previous = extrapolate_motion(self._nodes[-1], candidates) if self._nodes else None
            guesses = [g / scale for g in (inputs.gaussian_motion, previous) if g is not None]
            alignment = inputs.aligner.solve_motions(inputs.levels, guesses)
            motions[is_candidate], variances[is_candidate] = alignment[:2]
            labels = classify_nodes(
                positions, probabilities, is_candidate, inputs.on_background, alignment
            )
        motions[labels == STATIC] = 0
        measured = MeasuredNodes(positions + offsets, colors, motions, variances, labels, spacing)
        # A static node matters only where it limits the influence of a node with another label.
        mask = is_within_radius(positions, positions[labels != STATIC], INFLUENCE_RADIUS + 1)
        fields = positions[mask] * unit, motions[mask, :3] * unit, motions[mask, 3:].copy()
        return DeformationNodes(*fields, labels[mask], spacing), measured

    def _is_on_background(self, positions: F32, pairs: ImagePairs) -> Bool:
        """Return which of the (M, 3) `positions`, in node spacings, are at the farthest depth."""
        depths = self._background.depths
        residuals = compute_depth_residuals(positions, pairs.matrices, depths, pairs.spacing)
        surface_counts, front_counts = (np.abs(residuals) < 1).sum(1), (residuals > 0).sum(1)
        return np.asarray(surface_counts > _MIN_BACKGROUND_VIEW_FRACTION * front_counts)

    def _build_levels(
        self, spacing: float, first: TrackerFrame, second: TrackerFrame
    ) -> list[ImagePairs]:
        """Return the coarse and the fine images, for points in units of `spacing`."""
        views, unit = first.verified.maps.views, spacing * self._model.unit
        matrices = build_model_projections(self._model, views, spacing)
        next_depths = second.verified.maps.depths
        intervals, levels = (second.times - first.times).astype(np.float32), []
        for before, after in zip(first.levels, second.levels, strict=True):
            scale = before.shape[2] / views.size[1], before.shape[1] / views.size[0]
            levels.append(ImagePairs(before, after, scale, matrices, next_depths, unit, intervals))
        return levels


def _build_aligner(
    positions: F32, colors: F32, on_background: Bool, depths: F32, pairs: ImagePairs
) -> tuple[NodeAligner, F32]:
    """Return the aligner and the surface offsets for `positions` on the first frame's `depths`."""
    has_pair = (pairs.intervals > MIN_FRAME_INTERVAL) & (pairs.next_depths.max((1, 2)) > 0)
    residuals = compute_depth_residuals(positions, pairs.matrices, depths, pairs.spacing)
    visible = (np.abs(residuals) < 1) & has_pair
    patches = extract_node_patches(positions, visible, pairs.matrices, depths, pairs.spacing)
    graph = connect_nodes(positions, colors, on_background)
    offsets = estimate_surface_offsets(patches, pairs, graph)
    patches = patches._replace(positions=positions + offsets)
    graph = connect_nodes(patches.positions, colors, on_background)
    return NodeAligner(patches, graph), offsets


def _restore_nodes(read_saved: CheckpointReader, index: int) -> DeformationNodes:
    *vector_keys, label_key, spacing_key = (f"{key}.{index}" for key in _NODE_KEYS)
    labels = read_saved(label_key, np.uint8, [None])
    vectors = (read_saved(key, np.float32, (len(labels), 3)) for key in vector_keys)
    spacing = float(read_saved(spacing_key, np.float64, []))
    return DeformationNodes._make([*vectors, labels, spacing])


def estimate_support_and_motion(
    model: GaussianModel,
    cameras: Sequence[CachedView],
    lags: Sequence[int],
    max_pixels: int,
    checkpoint: StageCheckpoint = NO_CHECKPOINT,
) -> tuple[DepthVerification, SceneMotion]:
    """Verify and track `model` in the images of `cameras`, downscaled to `max_pixels`.

    `lags` gives the number of frames by which each camera is late.
    """
    frames = range(cameras[0].frame_count if model.dynamic else 0)
    views = StereoViews.from_cameras(cameras, model.device.type).with_max_pixels(max_pixels)
    host_model = model.move_to_host()
    parameters = [tensor.numpy() for group in host_model.groups for tensor in group.values()]
    checkpoint = checkpoint.with_inputs(parameters)
    with (
        show_progress("Checking depth and motion", 1 + len(frames)) as report_progress,
        disable_intra_op_threads(),
    ):
        renderer = ModelRenderer(model, views)
        verifier = DepthVerifier(renderer, cameras, lags)
        background = estimate_background(renderer, verifier)

        def build_state(
            read_saved: CheckpointReader | None,
        ) -> tuple[VoteAccumulator, MotionTracker]:
            accumulator = VoteAccumulator(host_model, verifier.background_frame, frames, read_saved)
            return accumulator, MotionTracker(host_model, verifier, background, read_saved)

        accumulator, tracker = checkpoint.load_entry("check", build_state) or build_state(None)
        start, pending_votes = tracker.frame_index, dict[int, FrameVotes]()

        def process_frame(index: int) -> TrackerFrame:
            frame = verifier.verify_frame(index)
            pending_votes[index] = accumulator.count_votes(frame)
            return tracker.prepare_frame(frame)

        report_progress(1 + min(start + 1, len(frames)))
        for reached in tracker.track_frames(map_pipeline_stage(process_frame, frames[start:])):
            for index in (0, 1) if reached == 1 else (reached,):
                accumulator.add_votes(pending_votes.pop(index), index)
            checkpoint.save_entry("check", accumulator.get_state() | tracker.get_state())
            report_progress(1)
    return accumulator.build_verification(), tracker.build_motion()
