"""Batch collation into reusable shared memory.

PyTorch's workers allocate new shared memory for every batch, which costs more than decoding the
batch. This module reuses a buffer once no process references the batch that it held.
"""

import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from real4d_hf.loaders.augmentation import get_common_size
from real4d_hf.loaders.reader import Sample

if sys.platform == "linux":
    import fcntl

_SPATIAL_KEYS = "image", "depth", "confidence", "photo", "flow_valid"  # They end in (H, W) axes.
_MIN_POOLED_BYTES = 1 << 18
_MAX_POOL_SIZE = 32
_MAX_OVERALLOCATION = 2
"""A buffer is reused for a tensor only if it is at most this many times as large."""


def prepare_batch(samples: list[Sample], location: str | os.PathLike[str]) -> list[Sample]:
    """Restrict `samples` to their common keys, so that default collation accepts them.

    Mixed image sizes raise an error for `location` that is more specific than PyTorch's.
    """
    if not all(isinstance(sample, dict) for sample in samples):
        return samples
    clips = [s["target"] if isinstance(s.get("target"), dict) else s for s in samples]
    for key in _SPATIAL_KEYS:
        values = [clip.get(key) for clip in clips]
        if sizes := [(v.shape[-2], v.shape[-1]) for v in values if isinstance(v, Tensor)]:
            get_common_size(sizes, location)
    samples = _unify_samples(samples)
    return list(map(_WorkerSample, samples)) if _is_pooling_supported() else samples


def _unify_samples(samples: list[Sample]) -> list[Sample]:
    """Return copies of `samples` that have the same keys, also in nested dicts such as clips."""
    common_keys = set.intersection(*map(set, samples))
    samples = [{key: s[key] for key in s if key in common_keys} for s in samples]
    for key in common_keys:
        values = [sample[key] for sample in samples]
        if all(isinstance(value, dict) for value in values):
            for sample, nested in zip(samples, _unify_samples(values), strict=True):
                sample[key] = nested
        elif key == "trajectory" and (lists := [v for v in values if isinstance(v, list)]):
            for sample in samples:  # A clip has one name, and a multi-view sample one per view.
                if isinstance(sample[key], str):
                    sample[key] = [sample[key]] * len(lists[0])
    return samples


def _is_pooling_supported() -> bool:
    uses_descriptors = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
    return sys.platform == "linux" and uses_descriptors and get_worker_info() is not None


class _WorkerSample(dict[str, Any]):
    """A sample that default collation dispatches to `_collate_samples`."""


def _collate_samples(samples: Sequence[Sample], *, collate_fn_map: dict[Any, Any]) -> Any:
    if _is_pooling_supported():
        collate_fn_map = collate_fn_map | {Tensor: _stack_tensors}
    return collate(list(map(dict, samples)), collate_fn_map=collate_fn_map)


default_collate_fn_map[_WorkerSample] = _collate_samples  # `default_collate` documents this hook.


def _stack_tensors(tensors: Sequence[Tensor], **options: Any) -> Any:
    """Stack `tensors` into a pooled buffer if they are large, dense CPU tensors of one dtype."""
    first = tensors[0]
    byte_count = len(tensors) * first.nbytes if first.layout == torch.strided else 0
    is_poolable = all(t.is_cpu and not t.requires_grad and t.dtype == first.dtype for t in tensors)
    if byte_count < _MIN_POOLED_BYTES or not is_poolable:
        return collate_tensor_fn(tensors, **options)
    buffer, shape = _find_free_buffer(byte_count), (len(tensors), *first.shape)
    torch.stack(list(tensors), out=buffer.data[:byte_count].view(first.dtype).view(shape))
    return first.new_empty(0).set_(buffer.acquire_storage(byte_count)).view(shape)


class _SharedBuffer:
    """A shared-memory file that is locked with `flock` while a batch uses it.

    Duplicates and mappings of the locked descriptor share the lock across processes, so the
    operating system releases it when the last one is closed.
    """

    def __init__(self, byte_count: int) -> None:
        self._file = tempfile.TemporaryFile(buffering=0, dir="/dev/shm")  # noqa: SIM115
        os.posix_fallocate(self._file.fileno(), 0, byte_count)
        mapping = mmap.mmap(self._file.fileno(), byte_count, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.data = torch.from_numpy(np.frombuffer(mapping, np.uint8))

    def is_free(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return True

    def acquire_storage(self, byte_count: int) -> torch.UntypedStorage:
        """Reopen and lock the file, and return a storage over its first `byte_count` bytes."""
        with open(f"/proc/self/fd/{self._file.fileno()}", "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            untyped: Any = torch.UntypedStorage
            storage: torch.UntypedStorage = untyped._new_shared_fd_cpu(file.fileno(), byte_count)
        return storage


_pool: list[_SharedBuffer] = []
"""This worker's buffers are in LRU order. An evicted buffer survives until its batch is freed."""


def _find_free_buffer(byte_count: int) -> _SharedBuffer:
    """Return the most recently used free buffer that fits `byte_count`, or allocate one."""
    max_bytes = _MAX_OVERALLOCATION * byte_count
    candidates = (each for each in reversed(_pool) if byte_count <= len(each.data) <= max_bytes)
    buffer = next(filter(_SharedBuffer.is_free, candidates), None) or _SharedBuffer(byte_count)
    _pool[:] = [*(other for other in _pool if other is not buffer), buffer][-_MAX_POOL_SIZE:]
    return buffer
