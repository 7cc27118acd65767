"""Tests that workers reuse shared memory, but never while its batch is referenced."""

import os

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, default_collate

from real4d_hf.loaders import ClipPairDataset, Real4DDataset

SIZE = (192, 256)


def get_storage_inode(tensor):
    return os.fstat(tensor.untyped_storage()._get_shared_fd()).st_ino


def test_buffer_reuse_never_modifies_referenced_tensors(shared_tree):
    dataset = Real4DDataset(shared_tree, SIZE)
    expected, retained, inodes = list(DataLoader(dataset, 2)), {}, []
    loader = DataLoader(dataset, 2, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        for step, batch in enumerate(loader):
            assert type(batch) is dict
            assert batch["text"] == ["", ""]
            for key in ("image", "depth", "mask"):
                assert torch.equal(batch[key], expected[step][key])
            inodes.append(get_storage_inode(batch["image"]))
            if step % 5 == epoch:
                retained[step] = batch["image"][1, 2].numpy(), batch["depth"].detach()[:1]
            else:
                batch["image"].zero_()
    del loader
    for step, (blue_channel, depth) in retained.items():
        assert (blue_channel == expected[step]["image"][1, 2].numpy()).all()
        assert torch.equal(depth, expected[step]["depth"][:1])
    assert len(set(inodes)) < len(inodes) / 2


def collate_twice(samples):
    first, second = default_collate(samples), default_collate(samples[::-1])
    return first["target"]["image"].mul_(2), second["source"]["image"], samples[0]


@pytest.mark.parametrize("collate_fn", [None, collate_twice])
def test_worker_batches_match_main_process_batches(shared_tree, collate_fn):
    dataset = ClipPairDataset(shared_tree, SIZE, length=2, scenes=["room"])

    def load_leaves(worker_count):
        batches = list(DataLoader(dataset, 2, num_workers=worker_count, collate_fn=collate_fn))
        if collate_fn:
            batches = [(*batch[:2], batch[2]["target"]["depth"]) for batch in batches]
        return tree_leaves(batches)

    for expected, actual in zip(load_leaves(0), load_leaves(2), strict=True):
        if torch.is_tensor(expected):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        else:
            assert actual == expected
