"""Datasets for the tests. Pools import this module, so it imports torch only where it is used."""

import os
import random
import time
from pathlib import Path

import numpy as np

GENERATOR = np.random.default_rng(0)


class Computed:
    """`function(index)` as a dataset. The function may be a lambda, as a user's might be."""

    def __init__(self, length, function):
        self.length = length
        self.function = function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def filled(length, size):
    """Sample i is `size` int32s that all say which sample and which element they are."""
    return Computed(length, lambda index: np.arange(size, dtype=np.int32) + index * 7919)


def draws(length):
    def draw(index):
        import cv2
        import torch

        noise = np.zeros(1, np.float64)
        cv2.randu(noise, 0, 1)
        return {
            "index": index,
            "python": random.random(),
            "numpy": np.random.random(),
            "torch": torch.rand((), dtype=torch.float64),
            "opencv": noise[0],
        }

    return Computed(length, draw)


def noisy(length, size=50_000, seconds=0.0):
    """Random, and free of torch, so that a new pool serves it at once."""

    def draw(index):
        time.sleep(seconds)
        return index, random.random(), np.random.randint(0, 256, size, np.uint8)

    return Computed(length, draw)


def recorded(length, folder):
    """Leaves a file for each sample that is read."""

    def read(index):
        Path(folder, str(index)).touch()
        return index

    return Computed(length, read)


def first_time(marker):
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def block_until(path, seconds=60):
    deadline = time.monotonic() + seconds
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.005)
