"""One epoch on a cold page cache: block shuffle, full shuffle, and DataLoader's full shuffle."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from common import WORKERS, describe_machine, median_and_range, print_table
from torch.utils.data import DataLoader

from zmqloader import ShardSampler, StoreDataset, ZmqLoader, pack

BATCH_SIZE = 256
# Bytes in a sample: the number of samples, and a block size that comes to 1 or 2 MB.
CASES = {3_000: (200_000, 256), 110_000: (20_000, 16)}


def only_a_little(sample: dict) -> np.ndarray:
    """The whole record is read and checked, but the transport is not what is measured."""
    return sample["data"][:16].copy()


def evict(store: Path) -> None:
    with open(store / "data.mdb", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rate(kind: type, store: Path, block_size: int | None, cold: bool) -> float:
    dataset = StoreDataset(store, transform=only_a_little)
    sampler = ShardSampler(dataset, block_size=block_size)
    if cold:
        evict(store)
    start = time.perf_counter()
    count = sum(map(len, kind(dataset, BATCH_SIZE, sampler=sampler, num_workers=WORKERS)))
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to measure; it needs 2.3 GB")
    parser.add_argument("--runs", type=int, default=5)
    options, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    for size, (count, block_size) in CASES.items():
        ways = {
            "DataLoader, full": (DataLoader, None, True),
            "full": (ZmqLoader, None, True),
            "blocks": (ZmqLoader, block_size, True),
            "full, warm": (ZmqLoader, None, False),
        }
        rates = {name: [] for name in ways}
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            store = Path(folder, "store")
            pack(({"data": np.frombuffer(rng.bytes(size), np.uint8)} for _ in range(count)), store)
            for _ in range(options.runs):
                for name, (kind, *how) in ways.items():
                    rates[name].append(rate(kind, store, *how))
        ratio = statistics.median(rates["blocks"]) / statistics.median(rates["full"])
        cells = map(median_and_range, rates.values())
        rows.append([f"{count:,} of {size // 1000} KB", str(block_size), *cells, f"{ratio:.2f}"])
    header = ["samples", "block", *ways, "blocks ÷ full"]
    print_table(f"Samples per second. {describe_machine()}", header, rows)


if __name__ == "__main__":
    main()
