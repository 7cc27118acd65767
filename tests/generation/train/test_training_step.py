"""The fused parts of a training step, compared with reference computations in plain PyTorch."""

import math
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers.devices import use_triton
from helpers.reference_losses import compute_geometry_loss, compute_photometric_loss
from helpers.splats import build_tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st

from real4d_hf.generation.synthetic.scenes import build_room_rig
from real4d_hf.generation.train import photometric_loss, photometric_loss_triton
from real4d_hf.generation.train.camera_correction import (
    CAMERA_SHAPES,
    LEARNED_CAMERA_SHAPES,
    CameraCorrections,
    select_camera,
    update_corrections,
)
from real4d_hf.generation.train.config import LossWeights
from real4d_hf.generation.train.densification import densify_gaussians
from real4d_hf.generation.train.gaussian_update import GaussianUpdate
from real4d_hf.generation.train.geometry_loss import GeometryLoss
from real4d_hf.generation.train.parameters import BETAS, EPSILON, GaussianTable
from real4d_hf.generation.train.step import (
    STATIC_LAYER_CUTOFF,
    CpuRasterizer,
    StepInputs,
    get_depth_sums,
)
from real4d_hf.generation.train.step_triton import TritonRasterizer
from real4d_hf.geometry.cameras import build_projection_matrix
from real4d_hf.kernels.fused import run_kernel
from real4d_hf.splats.model import get_image_constants, project_gaussians
from real4d_hf.splats.raster import blend_splats, cpu
from real4d_hf.splats.raster.formation import SplatLayer

CPU = torch.device("cpu")
both_backends = pytest.mark.parametrize("backend", ["cpu", "triton"])


def use_backend(backend):
    return use_triton() if backend == "triton" else nullcontext(CPU)


def assert_close_in_norm(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert (actual.cpu() - expected).norm() < tolerance * expected.norm()


def build_layer(splats, colors, depth):
    return SplatLayer(splats, torch.cat([colors, depth[None], depth.square()[None]]), depth)


def project_static_and_dynamic(model, size):
    intrinsics, poses = build_room_rig(1, 3, size)
    parts = replace(model, dynamic=[]), model.get_dynamic_part()
    layers = [p.project_time_slice(p.get_time_slice(1), intrinsics, poses[0], size) for p in parts]
    return [build_layer(*layer) for layer in layers]


@contextmanager
def open_rasterizer(backend, size, splat_count, static_layers=(), camera=0):
    """Yield a blending function with CPU inputs and outputs, and the rasterizer of `backend`."""
    with use_backend(backend) as device:

        def move_layer(layer):
            return SplatLayer(*(rows.to(device) for rows in layer))

        inputs = StepInputs(1, device)
        inputs.upload_values(0, {"splat_count": splat_count, "camera": camera})
        arguments = size, inputs, map(move_layer, static_layers)
        if backend == "cpu":
            rasterizer = CpuRasterizer(*arguments)
        else:
            rasterizer = TritonRasterizer(*arguments, splat_count)
            rasterizer.pair_capacity *= 4

        def blend_layer(layer):
            image, backward = rasterizer.blend_layer(move_layer(layer))
            return image.cpu(), lambda gradient: backward(gradient.to(device)).cpu()

        yield blend_layer, rasterizer


def build_pixel_layer(opacities, colors, depths):
    """Return splats with these `opacities`, `colors` and `depths`, centered on pixel (0, 0)."""
    shapes = torch.tensor([0.5, 0.5, 1, 0, 1])[:, None].expand(5, len(opacities))
    splats, depth = torch.cat([shapes, torch.tensor([opacities])]), torch.tensor(depths)
    return build_layer(splats, torch.tensor(colors).expand(3, -1), depth)


@both_backends
def test_joint_step_blending_has_no_transmittance_cutoff(backend):
    with open_rasterizer(backend, (1, 1), 2) as (blend_layer, _):
        image, _ = blend_layer(build_pixel_layer([0.985, 0.9], [1.0, 1], [1.0, 10]))
    assert get_depth_sums(image)[0].item() == pytest.approx(0.985 + 0.015 * 0.9 * 10, abs=1e-4)


@both_backends
def test_splat_at_cutoff_absorbs_remaining_transmittance(backend):
    layer = build_pixel_layer([0.5, 0.9, 0.7, 0.9], [1.0, 0.2, 0.6, 9], [1.0, 2, 3, 4])
    static = build_pixel_layer([0.9], [5.0], [7.0])
    with open_rasterizer(backend, (1, 1), 4, [static]) as (blend_layer, _):
        image, backward = blend_layer(layer)
        gradients = backward(torch.eye(6)[0].view(6, 1, 1))
    assert image[[0, -1], 0, 0].tolist() == pytest.approx([0.5 + 0.09 + 0.05 * 0.6, 1], abs=1e-5)
    assert gradients[6].tolist() == pytest.approx([0.5, 0.45, 0.05, 0], abs=1e-5)
    assert gradients[5].tolist() == pytest.approx([1 - 0.24, 0.5 * (0.2 - 0.6), 0, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("backend", "size", "channels", "stride"),
    [
        *(("cpu", size, channels, 1) for size in [(96, 128), (101, 131)] for channels in (3, 5)),
        ("triton", (45, 67), 5, 40),
    ],
)
def test_blending_over_static_layer_equals_full_blending(backend, size, channels, stride):
    model = build_tiny_model()
    model.static["log_scales"][:, ::200] += 2  # some splats span many tiles
    static, dynamic = project_static_and_dynamic(model, size)
    static = SplatLayer(*(rows[..., ::stride].contiguous() for rows in static))
    dynamic = SplatLayer(*(rows[..., :: math.isqrt(stride)].contiguous() for rows in dynamic))
    static.depth[::40] = dynamic.depth.median()  # some interleave with the dynamic splats
    other_camera = SplatLayer(*(rows[..., :3] for rows in static))
    count, dynamic = len(dynamic.depth), dynamic._replace(features=dynamic.features[:channels])
    combined = [
        torch.cat([first[: len(second)] if first.ndim > 1 else first, second], -1)
        for first, second in zip(static, dynamic, strict=True)
    ]
    band_lists, expected = cpu.blend_forward(*combined, size, STATIC_LAYER_CUTOFF)
    image_gradient = torch.randn(expected.shape, generator=torch.manual_seed(0))
    with open_rasterizer(backend, size, count, [other_camera, static], 1) as (
        blend_layer,
        rasterizer,
    ):
        image, backward = blend_layer(dynamic)
        gradients = backward(image_gradient)

    is_rendered = image[-1] > 0
    assert is_rendered[blend_splats(*dynamic, size)[-1] > 0].all()
    assert 0 < is_rendered.float().mean() < 0.5
    assert torch.allclose(image, expected * is_rendered, atol=1e-5 if backend == "cpu" else 1e-4)
    expected_gradients = cpu.blend_backward(
        band_lists, len(combined[2]), STATIC_LAYER_CUTOFF, expected, image_gradient
    ).split(6)
    for actual, reference in zip(gradients.split(6), expected_gradients, strict=True):
        assert_close_in_norm(actual, reference[:, -count:])
    if channels == 5:
        sums = get_depth_sums(image)
        completed = sums.where(sums[-1] > 0, rasterizer.static_sums[1].cpu())
        assert torch.allclose(completed, get_depth_sums(expected), atol=1e-4)


@pytest.mark.filterwarnings("error::numba.NumbaWarning")  # users would see it on first compilation
def test_blending_and_photometric_loss_are_independent_of_thread_count(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    size, results = (96, 128), []
    static, dynamic = project_static_and_dynamic(build_tiny_model(), size)
    photo, visible = torch.full((3, *size), 99).byte(), torch.ones(size).byte()
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        with open_rasterizer("cpu", size, len(dynamic.depth), [static]) as (blend_layer, _):
            image, backward = blend_layer(dynamic)
        gradient = torch.zeros_like(image)
        photometric_loss.compute_photometric_gradient(
            image, photo, visible, LossWeights(), gradient
        )
        results.append([image, gradient, *backward(gradient).split(6)])
    for single_threaded, multithreaded in zip(*results, strict=True):
        assert_close_in_norm(single_threaded, multithreaded)


@both_backends
@settings(max_examples=12)
@given(st.integers(0, 99), st.integers(6, 40), st.integers(6, 50), st.sampled_from([4, 6]))
def test_photometric_gradient_matches_autograd(backend, seed, height, width, channels):
    torch.manual_seed(seed)
    image = torch.rand(channels, height, width) * (torch.rand(height, width) > 0.2)
    photo = torch.randint(256, (3, height, width)).byte()
    visible = (torch.rand(height, width) > 0.1).byte()
    module = photometric_loss_triton if backend == "triton" else photometric_loss
    with use_backend(backend) as device:
        gradient = torch.zeros_like(image, device=device)
        inputs = (tensor.to(device) for tensor in (image, photo, visible))
        module.compute_photometric_gradient(*inputs, LossWeights(), gradient)
    loss = compute_photometric_loss(image.requires_grad_(), photo, visible, LossWeights())
    assert_close_in_norm(gradient, torch.autograd.grad(loss, image)[0])


@pytest.mark.parametrize(
    ("backend", "size"),
    [
        *(("cpu", size) for size in [(1, 1), (3, 50), (11, 13), (37, 41), (38, 70)]),
        ("triton", (12, 14)),
    ],
)
def test_geometry_gradient_matches_autograd(backend, size):
    torch.manual_seed(size[0])

    def sample_sums():
        depth, alpha = 1 + 0.3 * torch.rand(size), 0.3 + 0.7 * torch.rand(size)
        return alpha * torch.stack([depth, depth.square() + 0.1 * torch.rand(size), depth**0])

    sums = sample_sums() * (torch.rand(size) < 0.9)
    prior = torch.cat([1 + torch.rand(1, *size), torch.rand(1, *size), sample_sums()])
    supervision = torch.stack([torch.randint(high, size) for high in (2, 30, 2)]).byte()
    inputs = sums, prior, supervision, (torch.rand(size) < 0.8).byte()
    with use_backend(backend) as device:
        loss = GeometryLoss(size, LossWeights(), 2, device)
        gradient = torch.full((3, size[0], 2 * size[1]), math.nan, device=device)[..., ::2]
        for scale in (1.5, 1):  # the buffers must not carry state between calls
            loss.compute_gradient(*(t.to(device) for t in (scale * sums, *inputs[1:])), gradient)
    reference = 2 * compute_geometry_loss(sums.requires_grad_(), *inputs[1:], LossWeights())
    assert_close_in_norm(gradient, torch.autograd.grad(reference, sums)[0], 1e-3)


def build_adam(group):
    leaves = {name: rows.clone().requires_grad_() for name, rows in group.items()}
    return leaves, torch.optim.Adam(leaves.values(), 0.01, BETAS, EPSILON)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_fused_update_matches_autograd_and_adam(is_dynamic):
    torch.manual_seed(0)
    model, size = build_tiny_model(), (48, 64)
    group = model.groups[is_dynamic]
    group["log_scales"] += 0.3 * torch.randn_like(group["log_scales"]) - 1
    group["log_scales"].clamp_(max=-3.6)
    start = {name: rows.clone() for name, rows in group.items()}
    (leaves, adam), table = build_adam(group), GaussianTable([group])
    intrinsics, poses = build_room_rig(1, 3, size)
    projection = build_projection_matrix(intrinsics, model.to_model_pose(poses[0]))
    camera = {
        "to_pixels": torch.tensor(projection).float(),
        "center": torch.zeros(3),
        "time": torch.tensor(0.4),
    }
    camera["color_correction"] = 0.1 * torch.randn(3, 4)
    constants = get_image_constants(size)
    for _ in range(3):
        cotangents = torch.randn(11, table.column_count)
        camera_leaves = {name: value.clone().requires_grad_() for name, value in camera.items()}
        tensors = {name: torch.tensor(values) for name, values in constants.items()}
        splat, colors, (depth,) = project_gaussians(leaves, camera_leaves | tensors).values()
        opacity, is_rendered = leaves["opacity_logits"].sigmoid(), splat[5] > 0.05
        loss = (cotangents * torch.stack([*splat, *colors, depth, depth.square()])).sum()
        adam.zero_grad()
        (loss + 900 * (opacity * (1 - opacity))[is_rendered].mean()).backward()
        lengths = {n: leaves[n].detach().clone() for n in ("means", "velocities") if n in leaves}
        distances = (lengths["means"] - camera["center"][:, None]).norm(dim=0).clamp(min=0.25)
        adam.step()
        for name, previous in lengths.items():  # their learning rates scale with the distance
            leaves[name].data = previous + distances * (leaves[name].data - previous)

        rows = table.get_updated_rows()
        shared = camera | constants | {f"rate.{name}": torch.tensor(0.01) for name in group}
        shared |= {"rendered_count": is_rendered.sum().float(), "opacity_weight": (900.0,)}
        sums = {f"gradient.{n}": torch.zeros(shape) for n, shape in LEARNED_CAMERA_SHAPES.items()}
        inputs = rows | {"gradients": cotangents[:9], "depth_gradients": cotangents[9:]}
        inputs["group_indices"] = table.group_indices
        run_kernel(GaussianUpdate(3, True), (table.column_count,), inputs, shared, rows, sums)
        for name in ["to_pixels", "color_correction", *["time"] * is_dynamic]:
            assert_close_in_norm(sums[f"gradient.{name}"], camera_leaves[name].grad, 1e-2)
    for name, leaf in leaves.items():
        assert_close_in_norm(group[name] - start[name], leaf.detach() - start[name], 1e-2)
    assert (table.statistics[1] == 3).all()


def test_step_size_and_scale_limit_grow_with_distance_from_camera():
    distances, center = torch.tensor([0.1, 0.5, 1, 20]), torch.tensor([0, 0, -3.0])
    group = {name: rows[..., :4].clone() for name, rows in build_tiny_model().static.items()}
    group["means"] = center[:, None] + torch.eye(3)[:, 2:] * distances
    group["log_scales"].zero_()
    table = GaussianTable([group])
    shared = get_image_constants((48, 64)) | {f"rate.{name}": torch.tensor(0.01) for name in group}
    shared |= {
        "to_pixels": torch.tensor([[50.0, 0, 32, 96], [0, 50, 24, 72], [0, 0, 1, 3]]),
        "center": center,
        "time": torch.tensor(0.0),
        "rendered_count": torch.tensor(4.0),
        "opacity_weight": (0.0,),
    }
    rows, gradients = table.get_updated_rows(), torch.zeros(11, 4)
    gradients[:2] = -1  # the loss falls as each splat's x and y rise
    inputs = rows | {"gradients": gradients[:9], "depth_gradients": gradients[9:]}
    inputs["group_indices"] = table.group_indices
    run_kernel(GaussianUpdate(3, False), (4,), inputs, shared, rows)
    assert group["means"][0].tolist() == pytest.approx([0.0025, 0.005, 0.01, 0.2], rel=1e-3)
    for scales in group["log_scales"].exp():
        assert scales.tolist() == pytest.approx([0.03, 0.03, 0.03, 0.6], rel=1e-3)


def test_camera_correction_update_matches_autograd_and_adam():
    torch.manual_seed(0)
    corrections = CameraCorrections(3, CPU)
    values = corrections.table.values
    for rows in values.values():
        rows.normal_(0, 0.02)
    (leaves, adam), w2c = build_adam(values), torch.eye(4)[:3, :, None] + torch.rand(3, 4, 3)
    fixed = {"index": torch.arange(3.0), "intrinsics": torch.rand(3, 3, 3), "w2c": w2c}
    fixed["coarse_rotation"] = 0.02 * torch.randn(3, 3)
    for camera in (1, 2, 1):
        angles = (fixed["coarse_rotation"] + leaves["fine_rotation"])[:, camera]
        rotation = torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3), angles[None]))
        pose = rotation @ w2c[..., camera]
        expected = {
            "to_pixels": fixed["intrinsics"][..., camera] @ pose,
            "color_correction": leaves["color_transform"][..., camera]
            - leaves["color_transform"].mean(-1),
            "time": 7 + leaves["subframe_offset"][camera] - leaves["subframe_offset"].mean(),
            "center": -pose[:, :3].T @ pose[:, 3],
        }
        shared = {"camera": torch.tensor(camera), "capture_time": torch.tensor(7.0)}
        shared["camera_count"] = (3.0,)
        sums = {name: torch.zeros(shape) for name, shape in CAMERA_SHAPES.items()}
        run_kernel(select_camera, (3,), fixed | values, shared, sums=sums)
        for name, value in expected.items():
            assert_close_in_norm(sums[name], value.detach(), 1e-3)

        cotangents = {name: torch.randn(shape) for name, shape in LEARNED_CAMERA_SHAPES.items()}
        loss = sum((cotangent * expected[name]).sum() for name, cotangent in cotangents.items())
        adam.zero_grad()
        (loss + 0.5 * leaves["fine_rotation"][:, camera].abs().sum()).backward()
        adam.step()
        shared |= {f"gradient.{name}": cotangent for name, cotangent in cotangents.items()}
        shared |= {f"rate.{name}": torch.tensor(0.01) for name in values}
        rows = corrections.table.get_updated_rows()
        run_kernel(update_corrections, (3,), fixed | rows, shared, rows)
    for name, leaf in leaves.items():
        assert_close_in_norm(values[name], leaf.detach(), 2e-3)


@given(st.integers(0, 99), st.lists(st.integers(1, 60), min_size=1, max_size=4), st.floats(0, 1))
def test_densification_splits_highest_gradients_within_each_group(seed, counts, free_fraction):
    torch.manual_seed(seed)
    shapes = {"means": (3,), "quats": (4,), "log_scales": (3,), "opacity_logits": (), "times": ()}
    table = GaussianTable(
        [{n: torch.rand(*s, count) for n, s in shapes.items()} for count in counts]
    )
    origins = table.values["times"].copy_(torch.arange(sum(counts)))
    is_free = torch.rand(sum(counts)) < free_fraction
    table.values["opacity_logits"][is_free] = -4
    norms = table.statistics[0].copy_(torch.randn(sum(counts)).relu()) * ~is_free
    densify_gaussians(table)
    for columns, count in zip(table.group_columns, counts, strict=True):
        split_count = min(
            is_free[columns].sum(), (norms[columns] > 0).sum(), math.ceil(0.12 * count)
        )
        expected = torch.arange(count)
        expected[is_free[columns].nonzero()[:split_count, 0]] = (
            norms[columns].topk(split_count)[1].sort()[0]
        )
        assert origins[columns].tolist() == (expected + columns.start).tolist()
    assert not table.statistics.any()
