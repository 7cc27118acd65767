"""Classify nodes as static, dynamic or unknown. Lengths are in node spacings.

The edges of shadows and reflections move across the background, and they align as well as texture
does. A background node is therefore dynamic only if the motion around it is out of plane (swaying),
or if most background nodes around it have significant motion (spinning).
"""

import numpy as np

from real4d_hf.core.arrays import F32, F64, U8, Bool
from real4d_hf.generation.motion.alignment import AlignmentResult
from real4d_hf.generation.motion.neighbors import (
    build_adjacency,
    estimate_normals,
    is_within_radius,
)
from real4d_hf.generation.motion.rest import STATIONARY
from real4d_hf.generation.motion.segmentation import (
    FOREGROUND_PROBABILITY,
    STATIC_PROBABILITY,
)
from real4d_hf.splats.motion import DYNAMIC, STATIC, UNKNOWN

_NEIGHBORHOOD_RADIUS = 3.5
_UNKNOWN_FRACTION, _DYNAMIC_FRACTION = 0.4, 0.7
"""These are thresholds on the significant fraction of a neighborhood's background nodes."""
_MIN_OUT_OF_PLANE_COUNT, _MIN_OUT_OF_PLANE_FRACTION = 6, 0.45  # of those significant nodes
_MIN_NORMAL_COSINE = 0.4  # between an out-of-plane translation and the surface normal
_CONTACT_RADIUS = 2.0  # Changed background this close to a dynamic node may belong to it.


def classify_nodes(
    positions: F32,
    probabilities: F64,
    is_candidate: Bool,
    on_background: Bool,
    alignment: AlignmentResult,
) -> U8:
    """Return a label for each of `positions`. `alignment` covers only the candidate nodes.

    `probabilities` are those of belonging to a moving object.
    """
    masks = np.zeros((4, len(positions)), bool)
    masks[:, is_candidate] = alignment[2:]
    known, reliable, significant, stationary = masks
    foreground, moving_background = is_candidate & ~on_background, significant & on_background

    def is_near(mask: Bool, radius: float = _NEIGHBORHOOD_RADIUS) -> Bool:
        return is_within_radius(positions, positions[mask], radius)

    plausible, certain = np.zeros((2, len(positions)), bool)
    translations = alignment.motions[moving_background[is_candidate], :3]
    plausible[moving_background], certain[moving_background] = _verify_background_motion(
        positions[moving_background], translations, positions[on_background]
    )
    dynamic = (moving_background & is_near(certain)) | (foreground & reliable & ~stationary)
    may_move = foreground | is_near(plausible) | (is_candidate & is_near(dynamic, _CONTACT_RADIUS))
    # One frame without motion does not show that a part of a moving object is static.
    dynamic |= known & (probabilities > FOREGROUND_PROBABILITY)
    may_move = (may_move & ~stationary) | (probabilities > STATIC_PROBABILITY)
    labels = np.where(may_move, UNKNOWN, STATIC)
    labels[dynamic] = np.where(stationary[dynamic], STATIONARY, DYNAMIC)
    return labels.astype(np.uint8)


def _verify_background_motion(
    positions: F32, translations: F32, background: F32
) -> tuple[Bool, Bool]:
    """Return where the `translations` of these `background` nodes are plausible, and certain."""
    neighbors = build_adjacency(positions, positions, _NEIGHBORHOOD_RADIUS)
    counts = neighbors.sum(1)
    fractions = counts / build_adjacency(positions, background, _NEIGHBORHOOD_RADIUS).sum(1)
    normal_speeds = np.abs((estimate_normals(positions, background) * translations).sum(1))
    votes = neighbors @ (normal_speeds > _MIN_NORMAL_COSINE * np.linalg.norm(translations, axis=1))
    out_of_plane = votes >= _MIN_OUT_OF_PLANE_COUNT
    out_of_plane &= votes > _MIN_OUT_OF_PLANE_FRACTION * counts
    plausible = out_of_plane | (fractions > _UNKNOWN_FRACTION)
    return plausible, out_of_plane | (fractions > _DYNAMIC_FRACTION)
