"""Checks every byte of the batches that reach a GPU whose streams are all far behind the host."""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from common import loopback_pool
from devices import add_device_option, describe_device
from section import print_heading, print_table, print_targets, print_text, progress

from zmqloader import ZmqLoader

BATCH_SIZE = 8
# The words in a sample. The smallest batches travel inside their descriptions, in bundles.
SIZES = {"8KB": 256, "0.4MB": 12_500, "10MB": 312_500}
STREAMS = 3
MOST_AHEAD = 32  # how many batches the host may be ahead of the GPU


def key_of(index: Any) -> Any:
    return index * 2654435761 % (1 << 31)


class Words:
    """Each sample is the same random words, mixed with a key of its own."""

    def __init__(self, length: int, words: np.ndarray) -> None:
        self.length, self.words = length, words

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.words ^ np.int32(key_of(index)), index


class Checker:
    """Compares batches on the device with what it works out there by itself."""

    def __init__(self, device: str, matrix_size: int, delay: float) -> None:
        self.device, self.module = device, torch.get_device_module(device)
        self.streams = [self.module.Stream() for _ in range(STREAMS)]
        self.noise = self.module.Stream()
        self.weights = torch.randn(matrix_size, matrix_size, device=device)
        self.products = 5
        self._time_load()  # The first product sets the library up.
        self.products = math.ceil(self.products * delay / self._time_load())

    def _load(self) -> None:
        for _ in range(self.products):
            torch.mm(self.weights, self.weights)

    def _time_load(self) -> float:
        started = time.perf_counter()
        self._load()
        self.module.synchronize()
        return time.perf_counter() - started

    def count(self, loader: Iterable[Any], dataset: Words) -> tuple[int, int]:
        """Return how many bytes were compared, and how many of those were wrong."""
        words = torch.from_numpy(dataset.words).to(self.device)
        self.module.synchronize()
        batches, compared, wrong = iter(loader), 0, []
        for number, first in enumerate(range(0, len(dataset), BATCH_SIZE)):
            with self.module.stream(self.streams[number % STREAMS]):
                indices = torch.arange(first, first + BATCH_SIZE, device=self.device)
                expected = words ^ key_of(indices).int()[:, None], indices
                batch = next(batches)
                self._load()
                wrong += map(self._differences, batch, expected)
                compared += sum(tensor.nbytes for tensor in expected)
                del batch
            self._overwrite_free_memory(expected[0].nbytes)
            if (number + 1) % MOST_AHEAD == 0:
                self.module.synchronize()
        self.module.synchronize()
        return compared, sum(map(int, wrong))

    def _differences(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        actual = actual.to(self.device, non_blocking=True)
        return (actual.view(torch.uint8) != expected.view(torch.uint8)).sum()

    def _overwrite_free_memory(self, size: int) -> None:
        """If a batch's pinned block has been given up too early, this is likely to get it."""
        with self.module.stream(self.noise):
            block = torch.empty(size, dtype=torch.uint8, pin_memory=self.device == "cuda")
            block.numpy().fill(255)
            block.to(self.device, non_blocking=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_device_option(parser)
    parser.add_argument("--batches", type=int, default=64, help="in each case")
    parser.add_argument("--matrix", type=int, default=2048, help="side of the load's matmul")
    parser.add_argument("--delay", type=float, default=0.008, help="seconds of load for a batch")
    options = parser.parse_args()

    checker, rng = Checker(options.device, options.matrix, options.delay), np.random.default_rng(0)
    modes = {"device": options.device, "pin_memory": True}
    rows, results = [], {}
    with loopback_pool() as pool:
        sources = {"no workers": {}, "2 local workers": {"num_workers": 2}, "a pool": pool}
        for size, source in itertools.product(SIZES, sources):
            cells = []
            for mode, value in modes.items():
                words = rng.integers(-(1 << 31), 1 << 31, SIZES[size], np.int32)
                dataset = Words(options.batches * BATCH_SIZE, words)
                with ZmqLoader(dataset, BATCH_SIZE, **{mode: value}, **sources[source]) as loader:
                    compared, wrong = checker.count(loader, dataset)
                results[f"{size} from {source} with `{mode}`"] = not wrong
                cells.append(f"{wrong:,} of {compared:,}")
            rows.append([size, source, *cells])
            progress(", ".join(rows[-1]))

    print_heading("Every byte under load")
    print_text(f"""
        {describe_device(options.device)}

        The loop takes {options.batches} batches in each case, on {STREAMS} streams in turn. Before
        a stream reads its batch, it multiplies matrices for about {1000 * options.delay:g} ms. The
        host drops the batch at once, and runs up to {MOST_AHEAD} batches ahead. After each batch it
        overwrites a free pinned block of that size, and copies it to the GPU on another stream. The
        GPU works out what each batch should hold, and compares every byte.
    """)
    header = ["batch", "source", *(f"with `{mode}`" for mode in modes)]
    print_table("The table shows how many bytes were wrong.", header, rows)
    return print_targets({"No byte may be wrong.": results})


if __name__ == "__main__":
    sys.exit(main())
