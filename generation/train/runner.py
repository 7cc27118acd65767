"""The entry point of training: stereo, initialization, and optimization with checkpoints."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from real4d_hf.core.console import log_info, show_progress
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.stage_checkpoint import NO_CHECKPOINT, StageCheckpoint
from real4d_hf.generation.stereo.background import reconstruct_background
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.train import checkpoint
from real4d_hf.generation.train.camera_diagnostics import estimate_coarse_corrections
from real4d_hf.generation.train.carving import carve_false_surfaces
from real4d_hf.generation.train.config import TrainingConfig
from real4d_hf.generation.train.initialization import initialize_model
from real4d_hf.generation.train.targets import StereoPrior
from real4d_hf.generation.train.trainer import Trainer
from real4d_hf.splats.model_file import load_model

CHECKPOINT_INTERVAL_SECONDS = 60
_COARSE_CORRECTION_FRACTIONS = (0.08, 0.25)
"""Coarse camera corrections are estimated after these fractions of the joint steps."""


def train_model(
    cameras: Sequence[CachedView],
    config: TrainingConfig,
    device: torch.device,
    work_directory: Path,
    stage_checkpoint: StageCheckpoint = NO_CHECKPOINT,
) -> Trainer:
    """Train a model of `cameras` to the last step, resuming from a checkpoint in `work_directory`.

    `stage_checkpoint` stores the progress of stereo and initialization, until step 0 is saved.
    """
    prior_path, checkpoint_path = work_directory / "stereo.npz", work_directory / "checkpoint.npz"
    if not checkpoint_path.exists():
        trainer = _initialize_trainer(cameras, config, device, stage_checkpoint)
        checkpoint.save_prior(prior_path, trainer.prior)
        checkpoint.save_checkpoint(checkpoint_path, trainer)
        stage_checkpoint.delete_entries()
        del trainer  # frees its Adam state before the next one is allocated
    model = load_model(checkpoint_path, device)
    trainer = Trainer(model, cameras, checkpoint.load_prior(prior_path), config)
    checkpoint.restore_checkpoint(checkpoint_path, trainer)
    if trainer.step:
        log_info(f"Resuming at step {trainer.step:,}")
    _run_remaining_steps(trainer, checkpoint_path)
    return trainer


def _initialize_trainer(
    cameras: Sequence[CachedView],
    config: TrainingConfig,
    device: torch.device,
    stage_checkpoint: StageCheckpoint,
) -> Trainer:
    """Run stereo on `device`, and return a trainer at step 0 whose model is on the CPU."""
    views = StereoViews.from_cameras(cameras, device.type).with_max_pixels(config.stereo_pixels)
    background = reconstruct_background(cameras, views, stage_checkpoint)
    model = initialize_model(cameras, background, config, stage_checkpoint)
    depth = background.depth / np.float32(model.unit)
    confidence = background.confidence * ~background.frequently_occluded
    return Trainer(model, cameras, StereoPrior(background.images, depth, confidence), config)


def _run_remaining_steps(trainer: Trainer, checkpoint_path: Path) -> None:
    correction_steps = [int(f * trainer.config.steps) for f in _COARSE_CORRECTION_FRACTIONS]
    last_save_time = time.monotonic()
    with show_progress("Training", trainer.step_count, completed=trainer.step) as advance:
        for stop in (*correction_steps, trainer.step_count):
            for completed_steps in trainer.run_steps(stop):
                advance(completed_steps)
                if completed_steps and trainer.step in correction_steps:
                    estimate_coarse_corrections(trainer.model, trainer.cameras, trainer.corrections)
                    carve_false_surfaces(trainer.model, trainer.cameras)
                is_save_due = time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS
                if is_save_due or trainer.step == trainer.step_count:
                    checkpoint.save_checkpoint(checkpoint_path, trainer)
                    last_save_time = time.monotonic()
