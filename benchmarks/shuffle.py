"""One epoch on a cold page cache: block shuffle, full shuffle, and DataLoader's full shuffle."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import WORKERS
from section import (
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    print_text,
)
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to measure; it needs 2.3 GB")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--share", type=float, default=1, help="of the usual number of samples")
    options, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    for size, (usual_count, block_size) in CASES.items():
        count = round(usual_count * options.share)
        ways = {
            "DataLoader, full shuffle": (DataLoader, None, True),
            "full shuffle": (ZmqLoader, None, True),
            "block shuffle": (ZmqLoader, block_size, True),
            "full shuffle, warm": (ZmqLoader, None, False),
        }
        rates = {name: [] for name in ways}
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            store = Path(folder, "store")
            pack(({"data": np.frombuffer(rng.bytes(size), np.uint8)} for _ in range(count)), store)
            for _ in range(options.runs):
                for name, (kind, *how) in ways.items():
                    rates[name].append(rate(kind, store, *how))
        ratio = statistics.median(rates["block shuffle"]) / statistics.median(rates["full shuffle"])
        cells = map(median_and_range, rates.values())
        rows.append([f"{count:,} of {size // 1000} KB", str(block_size), *cells, f"{ratio:.2f}"])
    print_heading("A cold cache")
    print_text(f"""
        This benchmark drops a store from the page cache, and then reads one epoch with {WORKERS}
        workers, in batches of {BATCH_SIZE}. A full shuffle reads the samples in any order. A block
        shuffle, `ShardSampler(block_size=...)`, reads neighbouring samples together, as many as the
        "block" column says. The "warm" column does not drop the store first. A worker reads and
        checks the whole sample but sends only a few bytes of it, so that sending does not count.
        Each loader has {options.runs} alternating runs.

        The figures hold only for this machine's disk. On a virtual machine, the host may keep a
        cache of its own that the benchmark cannot drop. The benchmark does not compare kinds of
        storage, such as hard disks and network file systems, and it does not try a store that is
        larger than memory.
    """)
    caption = (
        "Cells show samples per second. Columns that do not name `DataLoader` use `ZmqLoader`."
    )
    print_table(caption, ["samples", "block", *ways, "block ÷ full"], rows)
    return print_targets({})


if __name__ == "__main__":
    sys.exit(main())
