"""Flipping npz video frames on two DDP ranks. Torch refuses a numpy view that steps backwards."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from side_by_side import side_by_side
from torch.utils.data import DistributedSampler

RANKS = 2


class Clips:
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.npz"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with np.load(self.paths[index]) as clip:
            return clip["frames"][::-1, :, ::-1].transpose(0, 3, 1, 2)  # reversed and mirrored


def train(rank, loader_class, folder):
    dist.init_process_group("gloo", (folder / "meet").as_uri(), rank=rank, world_size=RANKS)
    clips = Clips(folder)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(3, 1, 1))
    sampler = DistributedSampler(clips)
    batches = iter(loader_class(clips, sampler=sampler, num_workers=2))
    for index, (frames,) in zip(sampler, batches, strict=True):
        assert np.array_equal(frames, clips[index])
        model(frames / 255).mean().backward()
    dist.destroy_process_group()


def scenario(loader_class):
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(8):
            np.savez(
                f"{folder}/{number}.npz", frames=rng.integers(0, 256, (3, 96, 128, 3), np.uint8)
            )
        method = "fork" if sys.platform == "linux" else "spawn"
        torch.multiprocessing.start_processes(
            train, (loader_class, Path(folder)), RANKS, start_method=method
        )
    return "trained on flipped clips"


if __name__ == "__main__":
    side_by_side(scenario)
