"""Feeds a loop from pools on a Ray cluster. Without $RAY_ADDRESS, Ray starts a local one."""

import numpy as np

from zmqloader import ZmqLoader
from zmqloader.ray import start_pools


class Noise:
    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.random.randint(0, 256, (64, 64, 3), np.uint8), index


with start_pools(2, workers=1) as pools, ZmqLoader(Noise(), 64, pools=pools) as loader:
    samples = sum(len(images) for images, _ in loader)
    print(f"{samples} samples from {pools.addresses()}")
