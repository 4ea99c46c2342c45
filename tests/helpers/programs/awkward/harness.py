"""Runs the cases that stdin names, and prints the digests of their batches.

A case is a generator. For each of the numbers that it is given, it makes a change that depends on
that number, runs an epoch, and yields the list of that epoch's batches.
"""

import hashlib
import json
import multiprocessing
import random
import sys
import traceback
from collections.abc import Mapping

import numpy as np
import torch

CASES = {}


def case(function):
    assert function.__name__ not in CASES
    CASES[function.__name__] = function
    return function


def describe(value):
    """Return plain data that is equal only for values of the same types and bits."""
    kind = f"{type(value).__module__}.{type(value).__qualname__}"
    if isinstance(value, torch.Tensor):
        bits = value.reshape(-1).contiguous().view(torch.uint8).tolist()
        return kind, str(value.dtype), value.shape, bits
    if isinstance(value, np.ndarray | np.generic):
        return kind, str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return kind, describe(list(value.items()))
    if isinstance(value, list | tuple):
        return kind, list(map(describe, value))
    return kind, describe(vars(value)) if hasattr(value, "__dict__") else repr(value)


def digest(batch):
    return hashlib.sha256(repr(describe(batch)).encode()).hexdigest()[:12]


def answer(value):
    print("answer", json.dumps(value), flush=True)


def main(epochs):
    if sys.version_info >= (3, 14):  # The batches to match are those of a DataLoader that forks.
        multiprocessing.set_start_method("fork", force=True)
    answer(list(CASES))
    for line in sys.stdin:
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(0)
        try:
            answer([list(map(digest, batches)) for batches in CASES[line.strip()](epochs)])
        except Exception:
            answer(traceback.format_exc())
