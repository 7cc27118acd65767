"""Estimate the probability that a Gaussian's depth is within 5 % of the truth.

A small network maps the Gaussian's features, averaged over the training views that see it, to that
probability. `benchmarks/confidence.py` fits its weights to ray-traced scenes.
"""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.special import expit

from real4d_hf.core.arrays import F32
from real4d_hf.generation.verification.features import CONTRADICTED_FEATURE, WHITENESS_FEATURE

WEIGHTS_FILE = files(__package__) / "confidence_weights.json"
_CONTRADICTED_FRACTIONS = (0.25, 0.75)
"""The limit on confidence falls from 1 to 0 between these fractions of contradicting views. Trained
models rarely show such a surface, so the network cannot be relied on to reject it."""
_CLIPPED_WHITENESS, _CLIPPED_CONFIDENCE = (0.75, 0.85), 0.5
"""The limit falls to this as all channels go from 238 to 245. Clipped white may be a wall or the
sky in a window, and the network's scenes have none."""


class GaussianEvidence(NamedTuple):
    """Holds sums over the training views for N Gaussians."""

    view_counts: F32  # (N,) views with the Gaussian on their surface
    free_space_counts: F32  # (N,) views whose surface is behind it
    feature_sums: F32  # (N, F) over the views of `view_counts`

    def build_inputs(self) -> F32:
        """Return the (N, F + 2) inputs of the network."""
        counts = self.view_counts.clip(1e-6)
        free_space_fractions = self.free_space_counts / (self.free_space_counts + counts)
        means = self.feature_sums / counts[:, None]
        return np.column_stack([means, counts.clip(1) ** -0.5, free_space_fractions])


@cache
def _load_layers() -> list[tuple[F32, F32]]:
    """Return the (inputs, outputs) weights and the biases of each linear layer."""
    layers = msgspec.json.decode(WEIGHTS_FILE.read_bytes())
    return [(np.array(weights, np.float32), np.array(bias, np.float32)) for weights, bias in layers]


def estimate_confidence(evidence: GaussianEvidence) -> F32:
    """Return the (N,) confidence of each Gaussian, which is 0 if no view has it on its surface."""
    *hidden_layers, (output_weights, output_bias) = _load_layers()
    activations = inputs = evidence.build_inputs()
    for weights, bias in hidden_layers:
        activations = np.maximum(activations @ weights + bias, 0)
    estimate = expit(activations @ output_weights + output_bias)[:, 0]
    limit = np.interp(inputs[:, CONTRADICTED_FEATURE], _CONTRADICTED_FRACTIONS, [1, 0])
    limit *= np.interp(inputs[:, WHITENESS_FEATURE], _CLIPPED_WHITENESS, [1, _CLIPPED_CONFIDENCE])
    return np.asarray(np.minimum(estimate, limit) * (evidence.view_counts > 0), np.float32)
