"""Fit the depth confidence network to ray-traced scenes, and overwrite its weights file.

python benchmarks/confidence.py OUTPUT_DIRECTORY [--scene-count N]

A scene takes about 100 seconds of one core, and more of them still improve the network. An
interrupted run resumes. Score the result with `depth.py`, whose seeds are others.
"""

import argparse
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from depth import STUDIO_FPS
from randomized_scenes import RandomizedScene
from torch.nn.functional import binary_cross_entropy_with_logits

from real4d_hf.generation.calibrate import read_capture
from real4d_hf.generation.capture.frame_cache import cache_frames
from real4d_hf.generation.model_renderer import ModelRenderer
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.synthetic import ground_truth
from real4d_hf.generation.synthetic.scenes import (
    Studio,
    render_realistic_capture,
    render_synthetic_capture,
)
from real4d_hf.generation.train.config import PRESETS
from real4d_hf.generation.train.runner import train_model
from real4d_hf.generation.verification.confidence import WEIGHTS_FILE, GaussianEvidence
from real4d_hf.generation.verification.features import DEPTH_ERROR_LIMIT
from real4d_hf.generation.verification.gaussian_support import VoteAccumulator
from real4d_hf.generation.verification.verifier import DepthVerifier
from real4d_hf.geometry.interpolation import interpolate_poses
from real4d_hf.splats.pixels import MIN_DOMINANCE, compute_surface_depth, get_depth_powers
from real4d_hf.splats.raster import blend_splats

FIRST_SEED, SCENE_COUNT = 100, 16
SIZE, FRAME_COUNT, FRAME_INDICES = (216, 288), 7, (2, 4)
JOINT_STEP_COUNTS, STUDIO_INTERVAL = (500, 500, 1000, 500), 7
NOVEL_VIEW_COUNT = 4  # per frame
CALIBRATION_ERRORS = (0, 0.1, 0.2, 0.3)
"""A model is verified with one of these principal point errors, in pixels, as on real rigs."""
SCALE_ERRORS, SCALED_INTERVAL, SCALED_WEIGHT = (0.85, 1.17), 4, 0.08
"""Every fourth is also scaled by one factor, at this weight. Training rarely leaves a smooth
surface at the wrong depth, so the network would not learn to reject one."""
EDGE_OUTLIER_WEIGHT = 2
"""An outlier near a true edge counts this many times, since outliers are densest there."""
HIDDEN_UNITS, STEP_COUNT, BATCH_SIZE = (64, 32), 4000, 1024
INPUT_NOISE = 0.3  # in standard deviations of each input


class Samples(NamedTuple):
    inputs: np.ndarray  # (N, F) for N Gaussians
    weights: np.ndarray  # (N, 3) what each blends into inliers, outliers, and outliers near edges


def measure_pixel_weights(model, index, scene, time, views, rng):
    """Return the (N, 3) `Samples.weights` of frame `index`, between adjacent `views`."""
    time_slice, weights = model.get_time_slice(index), 0
    for view in rng.choice(len(views), NOVEL_VIEW_COUNT):
        other = rng.choice(views.select_source_views(view, 3))
        pose = interpolate_poses(views.c2w[view], views.c2w[other], 4)[1]
        camera = views.intrinsics[view], pose, views.size
        splats, _, z = model.project_time_slice(time_slice, *camera)
        sums = blend_splats(splats, torch.stack(get_depth_powers(z)), z, views.size)
        depth = compute_surface_depth(sums, MIN_DOMINANCE, model.unit).numpy()
        true_depth = scene.render_view(*camera, time)[1]
        is_inlier = np.abs(depth / true_depth - 1) <= DEPTH_ERROR_LIMIT
        is_outlier, is_near = ~is_inlier & (depth > 0), ground_truth.compute_edge_band(true_depth)
        targets = np.stack([is_inlier, is_outlier & ~is_near, is_outlier & is_near], dtype="f4")
        features = torch.zeros(3, len(z), requires_grad=True)
        blend_splats(splats, features, z, views.size)[:3].backward(torch.from_numpy(targets))
        weights = weights + features.grad.numpy().T
    return weights


def collect_samples(model, cameras, scene, fps, calibration_error, indices=FRAME_INDICES):
    """Yield the `Samples` of each of the frame `indices` of `model`, which shows `scene`."""
    rng, true_views = np.random.default_rng(0), StereoViews.from_cameras(cameras)
    intrinsics = true_views.intrinsics.copy()
    intrinsics[:, :2, 2] += rng.normal(0, calibration_error, (len(cameras), 2))
    views = replace(true_views, intrinsics=intrinsics)
    renderer = ModelRenderer(model, views.with_max_pixels(PRESETS["standard"].motion_pixels))
    verifier = DepthVerifier(renderer, cameras, [0] * len(cameras))
    accumulator = VoteAccumulator(model, verifier.background_frame, range(len(indices)))
    votes = [accumulator.count_votes(verifier.verify_frame(index)) for index in indices]
    for frame_votes in votes:
        accumulator.add_static_votes(frame_votes, 1 / len(votes))
    for index, frame_votes in zip(indices, votes, strict=True):
        pairs = zip(accumulator.static_evidence, frame_votes.evidence, strict=True)
        evidence = GaussianEvidence._make(np.concatenate([s, f[len(s) :]]) for s, f in pairs)
        weights = measure_pixel_weights(model, index, scene, index / fps, true_views, rng)
        is_used = (evidence.view_counts > 0) & (weights.sum(1) > 0.1)
        yield Samples(evidence.build_inputs()[is_used], weights[is_used])


def collect_scaled_samples(model, cameras, scene, fps, factor):
    """Yield the `Samples` of one frame of `model`, scaled by `factor` about the first camera."""
    center = cameras[0].c2w[:3, 3]
    scaled = replace(
        model, origin=center + factor * (model.origin - center), unit=factor * model.unit
    )
    for inputs, weights in collect_samples(scaled, cameras, scene, fps, 0, FRAME_INDICES[1:2]):
        yield Samples(inputs, SCALED_WEIGHT * weights)


def fit_layers(samples):
    """Return the weights and biases of a network that predicts the inlier rate of `samples`."""
    torch.manual_seed(0)
    inputs, weights = (torch.from_numpy(np.concatenate(a)) for a in zip(*samples, strict=True))
    totals = weights @ torch.tensor([1.0, 1, EDGE_OUTLIER_WEIGHT])
    mean, deviation = inputs.mean(0), inputs.std(0)
    inputs, targets = (inputs - mean) / deviation, weights[:, 0] / totals
    layers = [torch.nn.Linear(*sizes) for sizes in pairwise([len(mean), *HIDDEN_UNITS, 1])]
    network = torch.nn.Sequential(*[m for layer in layers for m in (layer, torch.nn.ReLU())][:-1])
    optimizer = torch.optim.AdamW(network.parameters(), 1e-2, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, STEP_COUNT)
    for batch in torch.multinomial(totals, STEP_COUNT * BATCH_SIZE, True).view(STEP_COUNT, -1):
        noisy = inputs[batch] + INPUT_NOISE * torch.randn(BATCH_SIZE, len(mean))
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(network(noisy)[:, 0], targets[batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():  # The first layer takes over the normalization.
        layers[0].weight /= deviation
        layers[0].bias -= layers[0].weight @ mean
    parameters = ((layer.weight.T, layer.bias) for layer in layers)
    return [[tensor.double().round(decimals=4).tolist() for tensor in each] for each in parameters]


def write_capture(directory, seed):
    """Write the capture of `seed` if it is missing. Return its scene and frame rate."""
    if seed % STUDIO_INTERVAL:
        scene = RandomizedScene(seed)
        fps, write = scene.fps, partial(render_realistic_capture, directory, scene)
    else:
        scene, grid = Studio(seed), (2, 4 + 2 * (seed % 3))
        fps, write = STUDIO_FPS, partial(render_synthetic_capture, directory, scene, grid)
    if not any(directory.glob("[pr]*")):  # poses_bounds.npy or rig.json, which is written last
        directory.mkdir(parents=True, exist_ok=True)
        write(SIZE, FRAME_COUNT, fps)
    return scene, fps


def train_scene(directory, seed):
    """Return the model, cameras, scene and frame rate of `seed`."""
    capture_directory, work_directory = directory / f"capture{seed}", directory / f"model{seed}"
    scene, fps = write_capture(capture_directory, seed)
    capture = read_capture(capture_directory)
    timeline = capture.build_timeline()
    frames = timeline.select_frames()
    pairings = [timeline.pair_frames(k, frames) for k in range(len(capture.cameras))]
    work_directory.mkdir(exist_ok=True)
    cameras = cache_frames(capture, pairings, capture.size, work_directory)
    preset = PRESETS["draft" if seed % 2 else "standard"]
    config = msgspec.structs.replace(preset, steps=JOINT_STEP_COUNTS[seed % 4], steps_per_frame=30)
    model = train_model(cameras, config, torch.device("cpu"), work_directory).model
    return model, cameras, scene, fps


def collect_seed_samples(directory, seed):
    """Return the `Samples` of the scene of `seed`, which is trained if that has not been done."""
    case = train_scene(directory, seed)
    calibration_error = CALIBRATION_ERRORS[seed // 3 % len(CALIBRATION_ERRORS)]
    samples = [*collect_samples(*case, calibration_error)]
    if seed % SCALED_INTERVAL == 0:
        samples += collect_scaled_samples(*case, SCALE_ERRORS[seed // SCALED_INTERVAL % 2])
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--scene-count", type=int, default=SCENE_COUNT)
    arguments = parser.parse_args()
    samples = []
    for seed in range(FIRST_SEED, FIRST_SEED + arguments.scene_count):
        samples += collect_seed_samples(arguments.output_directory, seed)
    Path(str(WEIGHTS_FILE)).write_bytes(msgspec.json.encode(fit_layers(samples)) + b"\n")


if __name__ == "__main__":
    main()
