"""Seeds the global random generators, so that a batch is the same wherever it is made."""

import hashlib
import random
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.random  # loaded lazily otherwise, which every forked worker would pay for

T = TypeVar("T")

_INPUT = struct.Struct(">qqqq")
_SEEDS = struct.Struct(">QIQi")


class BatchSeed(NamedTuple):
    base_seed: int
    epoch: int
    rank: int
    number: int


def seed_generators(seed: BatchSeed) -> None:
    # One seed each, because numpy and torch turn the same seed into the same integers.
    digest = hashlib.blake2b(_INPUT.pack(*seed), digest_size=_SEEDS.size).digest()
    for_python, for_numpy, for_torch, for_opencv = _SEEDS.unpack(digest)
    random.seed(for_python)
    np.random.seed(for_numpy)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch)  # torch.manual_seed would reseed CUDA too
    if cv2 := sys.modules.get("cv2"):
        cv2.setRNGSeed(for_opencv)


def loaded_libraries() -> tuple[bool, bool]:
    """Torch and OpenCV are never imported here, only seeded if the dataset has imported them."""
    return "torch" in sys.modules, "cv2" in sys.modules


def run_seeded(seed: BatchSeed, make: Callable[[], T]) -> T:
    while True:
        libraries = loaded_libraries()
        seed_generators(seed)
        result = make()
        # A library that `make` imported has missed its seed, so then it all has to be done again.
        if loaded_libraries() == libraries:
            return result
