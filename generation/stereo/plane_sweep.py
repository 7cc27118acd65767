"""Search behind a filled surface that does not explain the images, by a plane sweep.

What lies behind a window or a gap is hidden in most views, so PatchMatch confirms little of it, and
the plane around the opening would cover it. Training can remove a false surface only if there are
Gaussians behind it.
"""

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, Bool
from real4d_hf.generation.stereo.matching_cost import StereoInputs
from real4d_hf.generation.stereo.patchmatch import OUTSIDE_COST, compute_cost_map
from real4d_hf.generation.stereo.views import StereoViews

SWEEP_SOURCE_VIEWS = 4  # The cost is that of the best two.
_STEP_IN_NOISE, _MAX_PLANE_COUNT = 2, 48
_MAX_INVERSE_DEPTH_RATIO = 0.85  # of a hypothesis to the filled surface
_AGGREGATION_SIGMA = 0.02  # of the image width
_COST_MARGIN, _MIN_CONTRADICTED_COST = 0.07, OUTSIDE_COST + 0.02
"""A farther plane must cost this margin less than the filled surface. If the images contradict that
surface, it may cost this much more. A surface that too few views contain is not contradicted."""
_MIN_REGION = np.ones((5, 5), np.uint8)  # Thinner regions are occlusions along an outline.


def search_behind(views: StereoViews, inputs: StereoInputs, planes: F32, mask: Bool) -> None:
    """Replace the (H, W, 3) `planes` within `mask` by fronto-parallel ones behind them, where those
    have a lower matching cost. Costs are averaged over the nearby pixels of `mask`."""
    mask = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, _MIN_REGION) > 0
    if not mask.any():
        return
    sigma, weights = _AGGREGATION_SIGMA * inputs.width, mask.astype(np.float32)
    weight_sums = cv2.GaussianBlur(weights, (0, 0), sigma) + 1e-6

    def aggregate_costs(hypotheses: F32) -> F32:
        costs = compute_cost_map(inputs, hypotheses * weights[..., None])
        return np.asarray(cv2.GaussianBlur(costs * weights, (0, 0), sigma) / weight_sums)

    best_costs = aggregate_costs(planes)
    best_costs += np.where(best_costs > _MIN_CONTRADICTED_COST, _COST_MARGIN, -_COST_MARGIN)
    limits = _MAX_INVERSE_DEPTH_RATIO * planes[..., 0] * mask
    nearest = float(np.percentile(limits[mask], 95))
    step = max(_STEP_IN_NOISE * views.inverse_depth_noise, nearest / _MAX_PLANE_COUNT)
    hypotheses = np.zeros_like(planes)
    for inverse_depth in np.arange(step / 2, nearest, step):
        hypotheses[..., 0] = inverse_depth
        costs = aggregate_costs(hypotheses)
        is_better = (costs < best_costs) & (inverse_depth < limits)
        planes[is_better], best_costs[is_better] = hypotheses[is_better], costs[is_better]
