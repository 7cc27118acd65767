"""Training images with their depth supervision. A GPU caches as many as its memory allows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from real4d_hf.core.arrays import F32, U8, Bool, Size
from real4d_hf.core.parallel import get_core_count, map_in_threads
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.stereo.image_motion import compute_change_mask, dilate_mask
from real4d_hf.generation.train.schedule import TrainingSample

_CACHE_FRACTION = 0.5
"""The cache takes this fraction of the GPU memory that is free when a stage begins."""


@dataclass(frozen=True)
class StereoPrior:
    """The background images and stereo depth of V cameras, which supervise the rendered depth."""

    images: U8  # (V, h, w, 3)
    depth: F32  # (V, h, w) in model units
    confidence: F32  # (V, h, w)


class TrainingTarget(NamedTuple):
    """One training image, as uint8 views of one buffer."""

    photo: Tensor  # (3, H, W)
    supervision: Tensor
    """These (3, h, w) maps cover every second pixel: the static mask, where stereo depth applies;
    the local contrast in gray levels; and the eroded `visible` mask."""
    visible: Tensor  # (H, W) 0 where the image is transparent


def get_cache_bytes(device: torch.device) -> int:
    """Return the cache's size on `device` in bytes. It is 0 on a CPU, which decodes each target."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    return int(_CACHE_FRACTION * torch.cuda.mem_get_info(device)[0])


class TargetCache:
    """Loads the training targets of all cameras at one size into `current`.

    The cache never evicts: epochs are shuffled, so no eviction policy would raise the hit rate.
    """

    def __init__(
        self, cameras: Sequence[CachedView], prior: StereoPrior, size: Size, device: torch.device
    ) -> None:
        self.size, self._cameras, self._is_cuda = size, cameras, device.type == "cuda"
        rows, columns = (
            ((np.arange(0, count, 2) + 0.5) * source / count).astype(int)
            for count, source in zip(size, prior.depth.shape[1:], strict=True)
        )
        self.supervision_size = len(rows), len(columns)
        stereo = np.stack([prior.depth.clip(1e-2), prior.confidence], 1, dtype=np.float32)
        self.stereo_priors = torch.from_numpy(stereo[:, :, rows][..., columns]).to(device)
        """This (V, 2, h, w) tensor holds the stereo depth and its confidence."""
        self._backgrounds = [self._halve_image(image) for image in prior.images]

        self._shapes = [(3, *size), (3, *self.supervision_size), size]
        buffer = torch.ones(sum(map(math.prod, self._shapes)), dtype=torch.uint8, device=device)
        self.current = TrainingTarget(*self._split_buffer(buffer))
        if all(view.mask_file is None for view in cameras):  # `visible` stays 1
            self._shapes.pop()
        self._buffer = buffer[: sum(map(math.prod, self._shapes))]
        frame_count = sum(view.frame_count for view in cameras)
        slot_count = min(get_cache_bytes(device) // len(self._buffer), frame_count)
        self._slots = buffer.new_empty(slot_count, len(self._buffer))
        self._cached: dict[tuple[int, int], Tensor] = {}

    def load_targets(self, samples: Sequence[TrainingSample]) -> Iterator[TrainingSample]:
        """Yield each of `samples` after its target is written to, or queued for, `current`."""
        missing = {
            index: sample
            for index, sample in enumerate(samples)
            if (sample.camera, sample.source_frame) not in self._cached
        }
        # Decoder threads prefetch for a GPU. On a CPU they would compete with the kernels.
        decoded: Iterator[Tensor] = map(self._decode_target, missing.values())
        if self._is_cuda:
            decoded = map_in_threads(
                self._decode_target, missing.values(), get_core_count(), prefetch_factor=4
            )
        for index, sample in enumerate(samples):
            key = sample.camera, sample.source_frame
            source = next(decoded) if index in missing else self._cached[key]
            if source is not self._buffer:
                self._buffer.copy_(source, non_blocking=True)
            if key not in self._cached and len(self._cached) < len(self._slots):
                self._cached[key] = self._slots[len(self._cached)].copy_(self._buffer)
            yield sample

    def _split_buffer(self, buffer: Tensor) -> list[Tensor]:
        parts = buffer.split(list(map(math.prod, self._shapes)))
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _halve_image(self, image: U8) -> U8:
        halved = cv2.resize(image, self.supervision_size[::-1], interpolation=cv2.INTER_AREA)
        return np.asarray(halved, np.uint8)

    def _decode_target(self, sample: TrainingSample) -> Tensor:
        """Return a host buffer with the target of `sample`. On a CPU, it is that of `current`."""
        view, buffer = self._cameras[sample.camera], self._buffer
        if not buffer.is_cpu:
            buffer = torch.empty(len(buffer), dtype=torch.uint8, pin_memory=self._is_cuda)
        planes, supervision, *mask = (part.numpy() for part in self._split_buffer(buffer))
        photo, transparent = view.read_frame(sample.source_frame, self.size), None
        cv2.split(photo, list(planes))
        if mask:
            transparent = view.read_transparency_mask(sample.source_frame, self.size)
            mask[0][:] = ~transparent
        if sample.with_geometry or len(self._slots):
            self._write_supervision(sample.camera, photo, transparent, supervision)
        return buffer

    def _write_supervision(
        self, camera: int, photo: U8, transparent: Bool | None, maps: U8
    ) -> None:
        halved = self._halve_image(photo)
        maps[0] = maps[2] = 1 if transparent is None else ~dilate_mask(transparent[::2, ::2], 1)
        if self._cameras[camera].frame_count > 1:
            maps[0] &= ~dilate_mask(compute_change_mask(halved, self._backgrounds[camera]), 1)
        gray = cv2.cvtColor(halved, cv2.COLOR_RGB2GRAY)
        maps[1] = cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
