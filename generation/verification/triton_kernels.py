"""Compute pixel labels and votes on a GPU. No program accesses memory that another one writes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from real4d_hf.core.arrays import F32, U8, Bool
from real4d_hf.generation.stereo import patchmatch_triton
from real4d_hf.generation.stereo.matching_cost import StereoInputs
from real4d_hf.generation.stereo.patchmatch_triton import (
    WARP_COUNT,
    DeviceStereoInputs,
    load_batch,
    upload_array,
)
from real4d_hf.generation.verification import photometric, voting
from real4d_hf.generation.verification.voting import VotingInputs
from real4d_hf.kernels.launch import launch_triton
from real4d_hf.kernels.numba_to_triton import WIDTH, translate_to_triton

_classify_batch = translate_to_triton(photometric.classify_batch)
_accumulate_batch = translate_to_triton(voting.accumulate_batch)
_STATISTIC_COUNT = tl.constexpr(photometric.STATISTIC_COUNT)


def classify_pixels(
    inputs: Sequence[StereoInputs], depths: F32, planes: F32, masks: Bool, device: str
) -> tuple[U8, F32]:
    """Return the stacked results of `photometric.classify_pixels` for all views, on `device`."""
    view_count, height, width = masks.shape
    view, pixel = upload_array(masks, device).flatten(1).nonzero().unbind(1)
    pixels, starts, batch_counts = patchmatch_triton.group_pixels(pixel, view, view_count)
    labels = torch.full(masks.shape, photometric.UNKNOWN, dtype=torch.uint8, device=device)
    statistics = torch.zeros(view_count, photometric.STATISTIC_COUNT, height, width, device=device)
    if len(pixels):
        device_inputs = patchmatch_triton.upload_inputs(inputs, device)
        batch = device_inputs, pixels, starts, height, width, inputs[0].source_count
        tensors = upload_array(depths, device), upload_array(planes, device), labels, statistics
        grid = int(batch_counts.max()), view_count
        args = *batch, *tensors, patchmatch_triton.PIXELS_PER_PROGRAM
        launch_triton(classify_pixels_kernel, grid, labels.device, *args, num_warps=WARP_COUNT)
    return labels.cpu().numpy(), statistics.cpu().numpy()


def sum_votes(inputs: VotingInputs, points: F32, device: str) -> F32:
    """Return the result of `voting.sum_votes`, computed on `device`."""
    count = points.shape[1]
    sums = torch.zeros((voting.ROW_COUNT, count), device=device)
    if count:
        tensors = [upload_array(array, device) for array in (*inputs[:5], points)]
        grid, args = (count // WIDTH.value,), (*tensors, sums, *inputs.depths.shape, count)
        launch_triton(count_votes_kernel, grid, sums.device, *args, num_warps=WARP_COUNT)
    return sums.cpu().numpy()


@triton.jit(do_not_specialize=patchmatch_triton.SIZE_PARAMETERS)
def classify_pixels_kernel(
    device_inputs: DeviceStereoInputs,
    pixels: tl.tensor,
    starts: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    source_count: tl.tensor,
    depths: tl.tensor,
    planes: tl.tensor,
    labels: tl.tensor,
    statistics: tl.tensor,
    BATCH_SIZE: tl.constexpr,
) -> None:
    inputs, patches = load_batch(
        device_inputs, pixels, starts, height, width, source_count, BATCH_SIZE
    )
    offset = inputs.reference_view * height * width
    statistics += _STATISTIC_COUNT * offset
    _classify_batch(inputs, depths, planes + 3 * offset, patches, labels + offset, statistics)


@triton.jit(do_not_specialize=["view_count", "height", "width", "count"])
def count_votes_kernel(
    depths: tl.tensor,
    labels: tl.tensor,
    color_votes: tl.tensor,
    matrices: tl.tensor,
    centers: tl.tensor,
    points: tl.tensor,
    sums: tl.tensor,
    view_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
) -> None:
    height = height.to(tl.int64)
    inputs = VotingInputs(
        depths,
        labels,
        color_votes,
        matrices,
        centers,
        view_count,
        height,
        width,
    )
    _accumulate_batch(inputs, points, sums, tl.program_id(0) * WIDTH, count.to(tl.int64))
