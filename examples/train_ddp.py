"""Trains a small image classifier with DDP, from a store made by `zmqloader pack`.

torchrun --nproc-per-node 2 examples/train_ddp.py train.lmdb --workers 4
torchrun --nproc-per-node 2 examples/train_ddp.py train.lmdb --pool tcp://cpu1:5555
"""

import argparse
import os
import random
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler

from zmqloader import StoreDataset, ZmqLoader

CROP = 32


def crop_and_flip(sample: tuple[np.ndarray, int]) -> tuple[np.ndarray, int]:
    """Runs in the workers, which seed `random` anew for every batch."""
    image, label = sample
    top, left = (random.randint(0, size - CROP) for size in image.shape[:2])
    image = image[top : top + CROP, left : left + CROP]
    return (image[:, ::-1] if random.random() < 0.5 else image), label


def make_model(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in (3, 16), (16, 32), (32, 64):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def join_ranks(init_method: str) -> torch.device:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpus = torch.cuda.device_count()
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    )
    if gpus:
        torch.cuda.set_device(device)
    # NCCL needs a GPU for each rank.
    backend = "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    dist.init_process_group(backend, init_method, rank=rank, world_size=world_size)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("--pool", action="append", help="an address or a folder; may be repeated")
    parser.add_argument("--pool-timeout", type=float, help="seconds to wait for a pool")
    parser.add_argument("--workers", type=int, default=0, help="local workers for each rank")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--init-method", default="env://")
    options = parser.parse_args()
    device = join_ranks(options.init_method)

    dataset = StoreDataset(options.store, fields=("image", "label"), transform=crop_and_flip)
    sampler = DistributedSampler(dataset)
    loader = ZmqLoader(
        dataset,
        batch_size=64,
        sampler=sampler,
        num_workers=options.workers,
        pools=options.pool,
        pool_timeout=options.pool_timeout,
        device=device,
    )
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(make_model(len(dataset.classes)).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        started = time.perf_counter()
        totals = torch.zeros(2, device=device)  # loss and samples
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals[0] += loss.detach() * len(labels)
            totals[1] += len(labels)
        dist.all_reduce(totals)
        total_loss, samples = totals.tolist()
        if dist.get_rank() == 0:
            rate = samples / (time.perf_counter() - started)
            print(
                f"epoch {epoch}  loss {total_loss / samples:.3f}  {rate:,.0f} samples/s", flush=True
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
