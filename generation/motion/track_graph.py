"""Follow moving surfaces with a deformation graph whose nodes, the tracks, persist over time.

Each step combines four terms: the frame's scene flow, each track's earlier appearance, the model's
surface, and the graph's earlier shape. Only the last applies to a track that no camera sees.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from real4d_hf.core.arrays import F32, I64, Array, Bool
from real4d_hf.generation.motion.neighbors import estimate_normals, is_within_radius
from real4d_hf.generation.motion.nodes import compute_edge_weights
from real4d_hf.generation.motion.patches import (
    ImagePairs,
    compute_depth_residuals,
    extract_node_patches,
)
from real4d_hf.generation.motion.rest import STATIONARY
from real4d_hf.generation.motion.rigidity import (
    MAX_EDGE_LENGTH,
    DeformationGraph,
    Stiffness,
    transfer_motions,
)
from real4d_hf.generation.motion.surface_offsets import compute_camera_centers, normalize_vectors
from real4d_hf.generation.motion.templates import (
    TEMPLATE_SIZE,
    VIEWS_PER_KEYFRAME,
    TemplateMatches,
    TrackPoses,
    extract_templates,
    match_templates,
)
from real4d_hf.generation.stage_checkpoint import CheckpointReader
from real4d_hf.splats.motion import DYNAMIC, INFLUENCE_RADIUS, STATIC, WEIGHT_FALLOFF

# Lengths are in node spacings, and weights are inverse variances.
_MIN_START_DISTANCE, _MIN_TRACK_DISTANCE = 0.8, 0.2
_MIN_VIEWS = 2
_SURFACE_TOLERANCE, _FREE_SPACE_DISTANCE = 1.2, 1.5
_MIN_FACING_COSINE = -0.1
_NEAREST_NODE_COUNT = 8
_ACCELERATION_SCALE = 0.15
_STEP_COUNT = 2
_STIFFNESS = Stiffness(weight=1200, cauchy_scale=0.05)
_STRAIN_RETENTION, _MAX_STRAIN = 0.9, 0.8
_FLOW_STD, _RELATIVE_FLOW_STD = 0.04, 0.03
_MIN_DEPTH_INFORMATION = 0.02  # along the viewing direction, relative to across it
_ROTATION_WEIGHT = 0.3  # relative to that of the translation
_INERTIA_WEIGHT = 2.0
_TEMPLATE_WEIGHT = 0.8
_SURFACE_WEIGHT = 20.0
_MIN_SIMILAR_FRACTION, _MIN_MATCHED_FRACTION = 0.5, 0.25
_MAX_UNOBSERVED_FRAMES, _CONTRADICTION_COST = 40, 5
_MIN_SUPPORTS, _MAX_SUPPORT_STRAIN = 3, 0.1
_KEYFRAME_SLOTS = np.s_[VIEWS_PER_KEYFRAME:]


class MeasuredNodes(NamedTuple):
    """Holds M nodes on the true surface at one frame, with their motion to the next."""

    positions: F32  # (M, 3) in node spacings
    colors: F32  # (M, 3) in log intensity
    motions: F32  # (M, 6)
    variances: F32  # (M,) of the translation, infinite if it is unknown
    labels: Array  # (M,)
    spacing: float  # in model units


class TrackingImages(NamedTuple):
    pairs: ImagePairs
    depths: F32  # (V, H, W) at the first frame of `pairs`
    patch_depths: F32  # from `remove_occluded_contours`
    start_depths: F32  # also without the pixels that the verifier contradicts
    delays: F32  # (2, V) from the time of each frame to each camera's exposure, in frames


class TrackStep(NamedTuple):
    """Holds the motion of the N active tracks over one frame, in model coordinates."""

    ids: I64  # (N,)
    starts: F32  # (N, 3)
    ends: F32  # (N, 3)
    is_confirmed: Bool  # (N,) the end point is observed, or rigidly attached to observed ones


@dataclass
class _Tracks:
    """Holds a row for each active track, in order of age. Lengths are in model units."""

    ids: I64
    positions: F32
    rotations: F32  # from the local frame, which is the model's at the track's start
    motions: F32  # over the last frame
    colors: F32
    normals: F32  # in the local frame
    surface_depths: F32  # from the track to the model's surface, along the mean viewing ray
    template_views: I64  # of the first frame, then of the latest keyframe
    templates: F32
    needs_keyframe: Bool
    unobserved_counts: I64  # frames since the last observation, with a penalty for contradiction

    @classmethod
    def create_zeros(cls, count: int) -> "_Tracks":
        slot_count = 2 * VIEWS_PER_KEYFRAME
        return cls(
            ids=np.zeros(count, np.int64),
            positions=np.zeros((count, 3), np.float32),
            rotations=np.zeros((count, 3, 3), np.float32),
            motions=np.zeros((count, 6), np.float32),
            colors=np.zeros((count, 3), np.float32),
            normals=np.zeros((count, 3), np.float32),
            surface_depths=np.zeros(count, np.float32),
            template_views=np.zeros((count, slot_count), np.int64),
            templates=np.zeros((count, slot_count, TEMPLATE_SIZE), np.float32),
            needs_keyframe=np.zeros(count, bool),
            unobserved_counts=np.zeros(count, np.int64),
        )


class _Visibility(NamedTuple):
    """Relates N points to the depth maps of V views."""

    visible: Bool  # (N, V)
    rays: F32  # (N, V, 3) unit vectors toward the cameras, or 0 where not visible
    surface_depths: F32  # (N,) the mean distance back to the surface of the visible views
    in_free_space: Bool  # (N,)


class TrackGraph:
    """Starts, moves and ends the tracks of moving surfaces."""

    def __init__(self, read_saved: CheckpointReader | None = None) -> None:
        """Start without tracks, or from the state that `read_saved` provides."""
        self._tracks, self._track_count = _Tracks.create_zeros(0), 0
        self._edges, self._strains = np.empty((0, 2), np.int64), np.empty((0, 6), np.float32)
        if read_saved:
            self._restore_state(read_saved)

    def get_state(self) -> dict[str, Any]:
        """Return the arrays to save in a checkpoint."""
        state = vars(self._tracks) | {"edges": self._edges, "strains": self._strains}
        return {f"graph.{k}": value for k, value in (state | {"count": self._track_count}).items()}

    def _restore_state(self, read_saved: CheckpointReader) -> None:
        count = len(read_saved("graph.ids", np.int64, [None]))
        for name, empty in vars(self._tracks).items():
            shape = count, *empty.shape[1:]
            setattr(self._tracks, name, read_saved(f"graph.{name}", empty.dtype.type, shape))
        self._edges = read_saved("graph.edges", np.int64, [None, 2])
        self._strains = read_saved("graph.strains", np.float32, [len(self._edges), 6])
        self._track_count = int(read_saved("graph.count", np.int64, []))

    def advance_tracks(self, nodes: MeasuredNodes, images: TrackingImages) -> TrackStep:
        """Start tracks on `nodes`, and move all tracks to the second frame of `images`."""
        self._start_tracks(nodes, images)
        self._store_keyframes(nodes.spacing, images)
        tracks, spacing = self._tracks, np.float32(nodes.spacing)
        ids, starts = tracks.ids, tracks.positions
        if not len(ids):
            return TrackStep(ids, starts, starts, np.empty(0, bool))
        motions, visibility, matches = self._solve_motions(nodes, images)
        tracks.motions = motions * _get_motion_scale(spacing)
        tracks.positions = starts + tracks.motions[:, :3]
        tracks.rotations = _compose_rotations(motions, tracks.rotations)

        is_seen = visibility.visible.sum(1) >= _MIN_VIEWS
        is_different = matches.similar_counts < _MIN_SIMILAR_FRACTION * matches.tested_counts
        is_contradicted = visibility.in_free_space | (is_seen & is_different)
        is_observed = is_seen & ~is_contradicted
        is_unmatched = matches.matched_counts <= _MIN_MATCHED_FRACTION * matches.tested_counts
        tracks.needs_keyframe = is_observed & is_unmatched
        increments = np.where(is_contradicted, _CONTRADICTION_COST, 1)
        tracks.unobserved_counts = (tracks.unobserved_counts + increments) * ~is_observed
        is_carried = ~is_contradicted & (
            self._count_supports(is_observed, spacing) >= _MIN_SUPPORTS
        )
        step = TrackStep(ids, starts, tracks.positions, is_observed | is_carried)
        self._end_tracks(is_observed, spacing)
        return step

    def _count_supports(self, is_observed: Bool, spacing: np.float32) -> I64:
        """Return the number of observed neighbors that move rigidly with each track."""
        strains = np.linalg.norm(self._strains / _get_motion_scale(spacing), axis=1)
        i, j = self._edges[strains < _MAX_SUPPORT_STRAIN].T
        return np.bincount(np.r_[i[is_observed[j]], j[is_observed[i]]], minlength=len(is_observed))

    def _solve_motions(
        self, nodes: MeasuredNodes, images: TrackingImages
    ) -> tuple[F32, _Visibility, TemplateMatches]:
        """Return the (N, 6) motions in node spacings, and the evidence at their end points."""
        tracks, pairs, spacing = self._tracks, images.pairs, np.float32(nodes.spacing)
        positions, scale = tracks.positions / spacing, _get_motion_scale(spacing)
        normals = np.einsum("nij,nj->ni", tracks.rotations, tracks.normals)
        visibility = _compute_visibility(positions, normals, pairs, images.depths)
        is_observed = tracks.unobserved_counts == 0
        prior, weights, is_static = _interpolate_motions(
            nodes, positions, tracks.colors, tracks.motions / scale
        )
        weights *= is_observed
        prior = np.where(weights[:, None] > 0, prior, tracks.motions / scale)
        prior_hessians = _build_prior_hessians(visibility, weights)
        edge_weights = compute_edge_weights(*tracks.colors[self._edges.T])
        graph = DeformationGraph(
            positions, self._edges, edge_weights, _STIFFNESS, self._strains / scale
        )

        motions = prior
        for step in range(_STEP_COUNT + 1):
            ends, rotations = (
                positions + motions[:, :3],
                _compose_rotations(motions, tracks.rotations),
            )
            visibility = _compute_visibility(ends, normals, pairs, pairs.next_depths)
            poses = TrackPoses(ends, rotations / spacing, motions[:, :3].copy(), images.delays[1])
            matches = match_templates(
                tracks.template_views, tracks.templates, visibility.visible, pairs, poses
            )
            if step == _STEP_COUNT:
                break
            equations = matches.equations * np.float32(_TEMPLATE_WEIGHT)
            equations[:, :6, :6] += prior_hessians
            equations[:, 6, :6] += np.einsum("nij,nj->ni", prior_hessians, motions - prior)
            is_similar = matches.similar_counts >= _MIN_SIMILAR_FRACTION * matches.tested_counts
            _add_surface_term(equations, visibility, tracks.surface_depths / spacing, is_similar)
            motions = graph.update_motions(motions, equations)
        motions[is_static & is_observed] = 0

        strains = graph.compute_residuals(motions)
        is_intact = np.linalg.norm(strains, axis=1) < _MAX_STRAIN
        self._edges = self._edges[is_intact]
        self._strains = strains[is_intact] * (np.float32(_STRAIN_RETENTION) * scale)
        return motions, visibility, matches

    def _start_tracks(self, nodes: MeasuredNodes, images: TrackingImages) -> None:
        """Start a track at each dynamic one of `nodes` that has none nearby."""
        old, spacing = self._tracks, np.float32(nodes.spacing)
        indices = np.flatnonzero(np.isin(nodes.labels, (DYNAMIC, STATIONARY)))
        occupied = old.positions / spacing
        indices = indices[
            ~is_within_radius(nodes.positions[indices], occupied, _MIN_START_DISTANCE)
        ]
        points = nodes.positions[indices]
        visibility = _compute_visibility(
            points, np.zeros_like(points), images.pairs, images.start_depths
        )
        mask = (visibility.visible.sum(1) >= _MIN_VIEWS) & ~visibility.in_free_space
        if not mask.any():
            return
        points, directions = points[mask], normalize_vectors(visibility.rays[mask].sum(1))
        normals = estimate_normals(points, nodes.positions)
        normals *= np.sign((normals * directions).sum(1, keepdims=True))

        new = _Tracks.create_zeros(len(points))
        new.ids[:] = self._track_count + np.arange(len(points))
        new.positions[:], new.rotations[:] = points * spacing, np.eye(3)
        new.motions[:] = nodes.motions[indices[mask]] * _get_motion_scale(spacing)
        new.normals[:] = normalize_vectors(normals + directions)
        new.surface_depths[:] = visibility.surface_depths[mask] * spacing
        new.colors[:], new.template_views[:] = nodes.colors[indices[mask]], -1
        first_slots = np.s_[:, :VIEWS_PER_KEYFRAME]
        new.template_views[first_slots], new.templates[first_slots] = _extract_keyframe(
            new, np.arange(len(points)), spacing, images
        )
        self._track_count += len(points)
        self._tracks = tracks = _Tracks(
            *(np.concatenate([getattr(t, f.name) for t in (old, new)]) for f in fields(_Tracks))
        )
        # Only a new track gets edges, so limbs that touch later stay independent.
        tree = KDTree(tracks.positions / spacing)
        pairs = KDTree(points).sparse_distance_matrix(tree, MAX_EDGE_LENGTH, output_type="ndarray")
        edges = np.c_[pairs["j"], pairs["i"] + len(old.ids)]
        edges = edges[edges[:, 0] < edges[:, 1]]
        self._edges = np.vstack([self._edges, edges])
        self._strains = np.vstack([self._strains, np.zeros((len(edges), 6), np.float32)])

    def _store_keyframes(self, spacing: float, images: TrackingImages) -> None:
        """Replace the latest keyframe of each track whose appearance has changed."""
        tracks = self._tracks
        if len(indices := np.flatnonzero(tracks.needs_keyframe)):
            views, templates = _extract_keyframe(tracks, indices, np.float32(spacing), images)
            tracks.template_views[indices, _KEYFRAME_SLOTS] = views
            tracks.templates[indices, _KEYFRAME_SLOTS] = templates

    def _end_tracks(self, is_observed: Bool, spacing: np.float32) -> None:
        """Remove the tracks that are lost, and those that have converged onto an older one."""
        tracks = self._tracks
        is_kept = tracks.unobserved_counts <= _MAX_UNOBSERVED_FRAMES
        observed = np.flatnonzero(is_observed)
        tree = KDTree(tracks.positions[observed] / spacing)
        is_kept[observed[tree.query_pairs(_MIN_TRACK_DISTANCE, output_type="ndarray")[:, 1]]] = (
            False
        )
        self._tracks = _Tracks(*(rows[is_kept] for rows in vars(tracks).values()))
        has_edge = is_kept[self._edges].all(1)
        self._edges = (is_kept.cumsum() - 1)[self._edges[has_edge]]
        self._strains = self._strains[has_edge]


def _get_motion_scale(spacing: np.float32) -> F32:
    """Return the (6,) factors that convert a motion from node spacings to model units."""
    return np.array([spacing] * 3 + [1] * 3, np.float32)


def _compose_rotations(motions: F32, rotations: F32) -> F32:
    return np.asarray(Rotation.from_rotvec(motions[:, 3:]).as_matrix() @ rotations, np.float32)


def _compute_visibility(points: F32, normals: F32, pairs: ImagePairs, depths: F32) -> _Visibility:
    """Test the (N, 3) `points`, in node spacings, against the (V, H, W) `depths`."""
    residuals = compute_depth_residuals(points, pairs.matrices, depths, pairs.spacing)
    rays = compute_camera_centers(pairs.matrices).astype(np.float32) - points[:, None]
    rays /= np.sqrt(np.einsum("nvi,nvi->nv", rays, rays))[..., None]
    is_facing = np.einsum("nvi,ni->nv", rays, normals) > _MIN_FACING_COSINE
    on_surface = np.abs(residuals) < _SURFACE_TOLERANCE
    visible = on_surface & is_facing
    mean = np.where(visible, residuals, 0).sum(1) / visible.sum(1, dtype=np.float32).clip(1)
    in_free_space = (residuals > _FREE_SPACE_DISTANCE).sum(1) > 2 * on_surface.sum(1) + 1
    return _Visibility(visible, rays * visible[..., None], mean, in_free_space)


def _extract_keyframe(
    tracks: _Tracks, indices: I64, spacing: np.float32, images: TrackingImages
) -> tuple[I64, F32]:
    """Return the views and templates of `tracks` at `indices`, in the first frame of `images`."""
    pairs, rotations = images.pairs, tracks.rotations[indices]
    points, velocities = tracks.positions[indices] / spacing, tracks.motions[indices, :3] / spacing
    normals = np.einsum("nij,nj->ni", rotations, tracks.normals[indices])
    visible, rays, surface_depths, _ = _compute_visibility(points, normals, pairs, images.depths)
    # A patch takes its shape from the model's surface, and its depth from the track.
    on_model = points - normalize_vectors(rays.sum(1)).astype(np.float32) * surface_depths[:, None]
    patches = extract_node_patches(
        on_model, visible, pairs.matrices, images.patch_depths, pairs.spacing, VIEWS_PER_KEYFRAME
    )
    poses = TrackPoses(points, rotations / spacing, velocities, images.delays[0])
    inverse_rotations = np.ascontiguousarray(rotations.transpose(0, 2, 1) * spacing)
    return extract_templates(patches, pairs, poses, inverse_rotations)


def _interpolate_motions(
    nodes: MeasuredNodes, points: F32, colors: F32, previous: F32
) -> tuple[F32, F32, Bool]:
    """Return the (N, 6) motion of `nodes` at `points`, its (N,) weight, and where it is static.

    Between two limbs, the nodes whose motion is closer to the `previous` one dominate.
    """
    count, shape = len(nodes.labels), (len(points), _NEAREST_NODE_COUNT)
    if not count:
        return np.zeros_like(previous), np.ones(len(points), np.float32), np.ones(len(points), bool)
    tree = KDTree(nodes.positions)
    distances, nearest = tree.query(points, shape[1], distance_upper_bound=INFLUENCE_RADIUS)
    nearest = nearest.clip(0, count - 1)
    offsets = (points[:, None] - nodes.positions[nearest]).reshape(-1, 3)
    motions = transfer_motions(nodes.motions, nearest.ravel(), offsets).reshape(*shape, 6)
    proximities = np.exp(-WEIGHT_FALLOFF * distances**2)
    is_static = (proximities * (nodes.labels[nearest] != STATIC)).sum(1) <= 0.1 * proximities.sum(1)
    proximities *= compute_edge_weights(colors[:, None], nodes.colors[nearest])
    variances = nodes.variances[nearest] + _FLOW_STD**2
    changes = np.square(motions - previous[:, None])[..., :3].sum(2)
    weights = proximities / variances / (changes + _ACCELERATION_SCALE**2)
    weights /= weights.sum(1, keepdims=True) + 1e-12
    mean = np.einsum("nk,nki->ni", weights, motions)
    spread = (weights * np.square(motions - mean[:, None])[..., :3].sum(2)).sum(1)
    information = (proximities / variances).sum(1) / (proximities.sum(1) + 0.05)
    spread += _RELATIVE_FLOW_STD**2 * np.square(mean[:, :3]).sum(1)
    information = np.where(is_static, _FLOW_STD**-2, information / (1 + information * spread))
    return mean.astype(np.float32), information.astype(np.float32), is_static


def _build_prior_hessians(visibility: _Visibility, weights: F32) -> F32:
    """Return (N, 6, 6) inverse covariances of scene flow, which a view measures across its ray."""
    rays, counts = visibility.rays, visibility.visible.sum(1).clip(1)[:, None, None]
    hessians = np.zeros((len(weights), 6, 6), np.float32)
    along_rays = rays.transpose(0, 2, 1) @ rays / counts
    hessians[:, :3, :3] = (1 + _MIN_DEPTH_INFORMATION) * np.eye(3) - along_rays
    hessians[:, 3:, 3:] = _ROTATION_WEIGHT * np.eye(3)
    return hessians * weights[:, None, None] + np.float32(_INERTIA_WEIGHT) * np.eye(6, dtype="f")


def _add_surface_term(equations: F32, visibility: _Visibility, targets: F32, mask: Bool) -> None:
    """Add to `equations` a term that keeps the tracks in `mask` at `targets` from the surface."""
    directions = visibility.rays.sum(1)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + np.float32(1e-9)
    weighted = directions * (np.float32(_SURFACE_WEIGHT) * mask[:, None])
    equations[:, :3, :3] += weighted[:, :, None] * directions[:, None]
    equations[:, 6, :3] += weighted * (visibility.surface_depths - targets)[:, None]
