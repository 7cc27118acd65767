"""Conversion between a model and the arrays of a splat file, which are quantized uniformly."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from real4d_hf.core.arrays import F32, F64, I64, Bool
from real4d_hf.format.splat_file import (
    MOTION_VERSION,
    SplatArrays,
    SplatHeader,
    StoredMotion,
    encode_splats,
    quantize_confidence,
)
from real4d_hf.geometry.motion import PointTracks
from real4d_hf.kernels.fused import upload_arrays
from real4d_hf.splats.harmonics import evaluate_sh
from real4d_hf.splats.model import GaussianGroup, GaussianModel
from real4d_hf.splats.motion import (
    DYNAMIC,
    DeformationNodes,
    SceneMotion,
    compute_rotation_displacement,
)

_PRUNE_LOGIT = -4.5
# The keys of the step tables are the array names in the file: see docs/rendering.md.
_STEPS = {
    "turns": 1 / 64,
    "log_scales": 1 / 24,
    "opacity_logits": 1 / 6,
    "colours": 1 / 255,
    "sightings": 1 / 10,
    "times": 1 / 8,
    "log_durations": 1 / 8,
    "spins": 1 / 128,
    "kinds": 1.0,
    "first": 1.0,
    "lengths": 1.0,
}
_PIXEL_STEPS = {
    "means": 1 / 12,
    "velocities": 1 / 12,
    "places": 2 / 3,
    "shifts": 1 / 24,
    "points": 1 / 8,
}
"""These steps are in pixels at the scene's resolution and median depth."""
_SPACING_STEPS = {"places": 1 / 4, "shifts": 1 / 64, "points": 1 / 20}
"""These limits are in node spacings. They apply if moving surfaces are near the cameras."""
_MORTON_BITS = 16
_MAX_VIEWPOINTS = 12
_HARMONIC_LEVELS = 300
"""Harmonics get this many levels per unit of color if viewing directions are isotropic."""

# A Gaussian is invariant under a 180-degree rotation about any of its axes. These are the products
# with those rotations, as signed permutations of (w, x, y, z). Row k moves component k to w.
_SYMMETRY_INDICES = np.array([[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]])
_SYMMETRY_SIGNS = np.array([[1, 1, 1, 1], [-1, 1, 1, -1], [-1, -1, 1, 1], [-1, 1, -1, 1]])


@dataclass(frozen=True)
class DepthVerification:
    """The result of verifying a model's depth and color against the captured images."""

    confidence: list[F32]  # per group: (1, N) if static, and (L, N) over its lifetime if dynamic
    color_verified: list[Bool]  # per group, shaped like `confidence`
    view_directions: list[F32]  # per group: (3, N) mean unit rays that observed each Gaussian
    occluders: F32  # (4, M) centers and radii, in model units, of spheres of unmodeled geometry


def _choose_steps(focal: float, rays: Tensor) -> dict[str, float]:
    """Return the quantization steps for `focal`, in pixels, and the (V, 3, N) viewing `rays`."""
    ray_variance = 1 - float(rays.mean(0).square().sum(0).mean())
    harmonics = 1 / np.clip(_HARMONIC_LEVELS * max(ray_variance, 0) ** 0.5, 48, 192)
    lengths = {name: min(step / focal, 1.0) for name, step in _PIXEL_STEPS.items()}
    return _STEPS | lengths | {"harmonics": float(harmonics)}


def _compute_view_rays(model: GaussianModel, viewpoints: F64) -> Tensor:
    """Return (V, 3, N) unit rays to the static Gaussians from a subset of (C, 3) `viewpoints`."""
    subset = (viewpoints[:: -(-len(viewpoints) // _MAX_VIEWPOINTS)] - model.origin) / model.unit
    means = model.static["means"].cpu()
    return normalize(means - torch.tensor(subset, dtype=torch.float32)[..., None], dim=1)


def _encode_groups(
    model: GaussianModel, verification: DepthVerification, step: float, rays: Tensor
) -> list[SplatArrays]:
    """Return the arrays of each group of `model` in Morton order, without low-opacity Gaussians."""
    groups = []
    for group_index, group in enumerate(model.groups):
        arrays = _reparameterize_group({name: rows.cpu().numpy() for name, rows in group.items()})
        if group_index:
            arrays["times"] = arrays["times"] - (group_index - 1) * model.stride
        else:
            arrays["colours"] += _compute_sh_rounding_bias(arrays["harmonics"], step, rays)
        arrays["confidence"] = quantize_confidence(verification.confidence[group_index])
        arrays["color_support"] = verification.color_verified[group_index]
        arrays["sightings"] = verification.view_directions[group_index]
        order = _compute_morton_order(arrays["means"])
        kept = order[arrays["opacity_logits"][0, order] > _PRUNE_LOGIT]
        groups.append({name: values[:, kept] for name, values in arrays.items()})
    return groups


def _compute_sh_rounding_bias(harmonics: F32, step: float, rays: Tensor) -> F32:
    """Return the (3, N) mean color along `rays` that rounding `harmonics` to `step` removes.

    Adding it to the base color allows a coarser `step`.
    """
    residual = torch.from_numpy(harmonics - np.rint(harmonics / step) * step).unflatten(0, (-1, 3))
    return torch.stack([torch.stack(evaluate_sh(residual, each)) for each in rays]).mean(0).numpy()


def _encode_occluders(verification: DepthVerification) -> SplatArrays:
    spheres = verification.occluders[:, _compute_morton_order(verification.occluders[:3])]
    return {"means": np.arcsinh(spheres[:3]), "log_scales": np.log(spheres[3:])}


def _encode_motion(motion: SceneMotion, step: float) -> StoredMotion:
    tracks = motion.tracks
    spans = {"first": tracks.start_frames[None], "lengths": tracks.lengths[None]}
    nodes = [_encode_nodes(each, step) for each in motion.nodes]
    return StoredMotion(nodes, spans | {"points": np.arcsinh(tracks.points.T)})


def _encode_nodes(nodes: DeformationNodes, step: float) -> SplatArrays:
    """Return the arrays of `nodes`, sorted by label, since only dynamic nodes store a motion.

    Positions are rounded to a coarse `step`, and translations are corrected for that rounding.
    """
    order = _compute_morton_order(nodes.positions.T)
    order = order[np.argsort(nodes.labels[order], kind="stable")]
    exact, translations, rotations = (rows[order].T for rows in nodes[:3])
    positions = np.rint(np.arcsinh(exact) / step) * step
    is_dynamic = nodes.labels[order] == DYNAMIC
    correction = np.stack(compute_rotation_displacement(rotations, *(np.sinh(positions) - exact)))
    return {
        "places": positions,
        "shifts": (translations + correction) * is_dynamic,
        "spins": rotations * is_dynamic,
        "kinds": nodes.labels[None, order],
        "log_scales": np.full((1, len(order)), np.log(nodes.spacing)),
    }


def _reparameterize_group(group: SplatArrays) -> SplatArrays:
    quats = group.pop("quats")
    largest = np.abs(quats).argmax(0)
    quats = np.take_along_axis(quats, _SYMMETRY_INDICES[largest].T, 0) * _SYMMETRY_SIGNS[largest].T
    group["turns"] = quats[1:] / np.where(quats[0], quats[0], 1)
    group["means"] = np.arcsinh(group["means"])  # distant points need less precision
    for name in group.keys() & {"colours", "harmonics"}:  # decorrelate the color channels
        red, green, blue = np.moveaxis(group[name], -2, 0)
        group[name] = np.stack([red - green, green, blue - green], -2)
    if "harmonics" in group:
        group["harmonics"] = np.concatenate(group["harmonics"])
    return {name: np.atleast_2d(values) for name, values in group.items()}


def decode_group(arrays: SplatArrays, keyframe: int, device: torch.device) -> GaussianGroup:
    """Invert `_encode_groups` for the `arrays` of one group, which keeps its `LIFETIME_ARRAYS`."""
    group = dict(arrays)
    vector_parts = group.pop("turns")
    group["quats"] = np.vstack([np.ones_like(vector_parts[:1]), vector_parts])
    group["means"] = _compute_sinh(group["means"])
    if "harmonics" in group:
        group["harmonics"] = np.stack(np.split(group["harmonics"], len(group["harmonics"]) // 3))
    for name in group.keys() & {"colours", "harmonics"}:
        group[name][..., ::2, :] += group[name][..., 1:2, :]
    for name in group.keys() & {"opacity_logits", "times", "log_durations"}:
        group[name] = group[name][0]
    if "times" in group:
        group["times"] += keyframe
    return upload_arrays(group, device)


def decode_occluders(arrays: SplatArrays, device: torch.device) -> Tensor:
    """Return the (4, M) centers and radii of the occluder spheres in `arrays`, on `device`."""
    spheres = np.vstack([_compute_sinh(arrays["means"]), np.exp(arrays["log_scales"])])
    return torch.from_numpy(spheres).to(device)


def decode_nodes(arrays: SplatArrays) -> DeformationNodes:
    rows = _compute_sinh(arrays["places"]), arrays["shifts"], arrays["spins"]
    positions, translations, rotations = (np.ascontiguousarray(each.T) for each in rows)
    spacing = float(np.exp(arrays["log_scales"].max(initial=-16)))
    labels = arrays["kinds"][0].astype(np.uint8)
    return DeformationNodes(positions, translations, rotations, labels, spacing)


def decode_point_tracks(arrays: SplatArrays) -> PointTracks:
    start_frames, lengths = (arrays[name][0].astype(np.int64) for name in ("first", "lengths"))
    points = np.ascontiguousarray(_compute_sinh(arrays["points"]).T)
    return PointTracks(start_frames, lengths, points)


def _compute_sinh(values: F32) -> F32:
    """Return the sinh of `values`, computed in float64 so that all processors round it equally."""
    return np.asarray(np.sinh(values, dtype=np.float64), np.float32)


def _compute_morton_order(points: F32) -> I64:
    """Return the indices that sort (3, N) `points` along a Morton (Z-order) curve."""
    points = points - points.min(1, keepdims=True, initial=0)
    cells = (points * ((2**_MORTON_BITS - 1) / points.max(initial=1))).astype(np.int64)
    keys = np.zeros(points.shape[1], np.int64)
    for bit, axis in np.ndindex(_MORTON_BITS, 3):
        keys |= (cells[axis] >> bit & 1) << 3 * bit + axis
    return np.argsort(keys, kind="stable")


def encode_scene(
    model: GaussianModel, verification: DepthVerification, motion: SceneMotion, **header_fields: Any
) -> bytes:
    """Return the splat file of `model`. `header_fields` are those that the model does not hold."""
    cameras = header_fields["rig"].values()
    rays = _compute_view_rays(model, np.array([camera.c2w for camera in cameras])[:, :3, 3])
    steps = _choose_steps(max(camera.intrinsics[0][0] for camera in cameras), rays)
    if spacings := [nodes.spacing for nodes in motion.nodes if len(nodes.labels)]:
        spacing = float(np.median(spacings))
        steps |= {name: min(steps[name], step * spacing) for name, step in _SPACING_STEPS.items()}
    groups = _encode_groups(model, verification, steps["harmonics"], rays)
    header = SplatHeader(
        origin=tuple(model.origin.tolist()),
        unit=model.unit,
        stride=model.stride,
        sh_coefficient_count=cast(Any, len(groups[0]["harmonics"]) // 3),
        group_counts=[group["means"].shape[1] for group in groups],
        occluder_count=verification.occluders.shape[1],
        track_count=len(motion.tracks),
        track_point_count=len(motion.tracks.points),
        node_counts=[len(nodes.labels) for nodes in motion.nodes],
        motion_version=MOTION_VERSION,
        quantization_steps=steps,
        **header_fields,
    )
    return encode_splats(
        header, groups, _encode_occluders(verification), _encode_motion(motion, steps["places"])
    )
