"""Paired super-resolution, from folders like DIV2K's to a few training steps on a pool.

python examples/super_resolution.py [FOLDER [OPTIONS OF PACK]]
"""

from pathlib import Path

import torch
from made_up import scene, store_and_pool, train
from torch import nn

from zmqloader import StoreDataset, ZmqLoader, vision


def write_pairs(folder: Path) -> None:
    for name in "HR", "LR/X2":
        (folder / name).mkdir(parents=True)
    for number in range(32):
        large = scene(128, 96, number)
        large.save(folder / f"HR/{number:04}.png")
        large.reduce(2).save(folder / f"LR/X2/{number:04}x2.png")


def main() -> None:
    torch.manual_seed(0)
    with store_and_pool(write_pairs) as (store, pool):
        # The size is that of the first field. The second keeps its scale.
        fields, crop = ("input", "target"), vision.RandomCrop(24, hflip=0.5, keep_scale=True)
        pairs = StoreDataset(store, fields=fields, decoders={fields: crop})
        scale = len(pairs[0][1]) // 24
        layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 3 * scale**2, 1)
        model = nn.Sequential(*layers, nn.PixelShuffle(scale))

        def loss_of(small: torch.Tensor, large: torch.Tensor) -> torch.Tensor:
            return (model(vision.normalize(small)) - vision.normalize(large)).abs().mean()

        with ZmqLoader(pairs, batch_size=8, shuffle=True, pools=pool) as loader:
            train(model, loader, loss_of)


if __name__ == "__main__":
    main()
