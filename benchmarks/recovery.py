"""What one worker's death or freezing costs an epoch, with default settings."""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
from common import WORKERS, loopback_pool
from section import (
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    print_text,
    progress,
)
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

BATCH_SIZE, SAMPLE_SECONDS = 16, 0.002
WARM_UP_BATCHES = 10
LIMITS = {"SIGKILL": 1, "SIGSTOP": 10, "deadlock": 10}


class Stumbles:
    """The first worker to reach the middle of the epoch meets the fault."""

    def __init__(self, fault: str | None, marker: str, batches: int) -> None:
        self.fault, self.marker, self.batches = fault, marker, batches

    def __len__(self) -> int:
        return self.batches * BATCH_SIZE

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.fault and index == len(self) // 2 and not os.path.exists(self.marker):
            os.mkdir(self.marker)
            if self.fault == "deadlock":
                time.sleep(3600)
            os.kill(os.getpid(), getattr(signal, self.fault))
        time.sleep(SAMPLE_SECONDS)
        return torch.full((3, 64, 64), index % 256, dtype=torch.uint8)


def run(kind: type, fault: str | None, where: dict[str, Any], batches: int) -> tuple[float, float]:
    """Return the seconds from the end of the warm-up to the last batch, and the longest wait."""
    with tempfile.TemporaryDirectory() as folder:
        loader = kind(Stumbles(fault, os.path.join(folder, "met"), batches), BATCH_SIZE, **where)
        times = [time.perf_counter() for _ in loader][WARM_UP_BATCHES:]
    return times[-1] - times[0], max(map(float.__sub__, times[1:], times))


def measure(
    name: str, where: dict[str, Any], count: int, batches: int
) -> tuple[list[list[str]], dict[str, bool]]:
    runs: dict[str | None, list[tuple[float, float]]] = {f: [] for f in (None, *LIMITS)}
    peer = []
    for number in range(count):
        progress(f"{name}: run {number + 1} of {count}")
        peer.append(run(DataLoader, None, {"num_workers": WORKERS}, batches)[0])
        for fault, results in runs.items():
            results.append(run(ZmqLoader, fault, where, batches))
    quiet = statistics.median(seconds for seconds, _ in runs[None])
    rows, met = [], {}
    for fault, results in runs.items():
        seconds, waits = zip(*results, strict=True)
        costs = [round(each - quiet, 2) for each in seconds]
        ratio = statistics.median(seconds) / statistics.median(peer)
        cells = median_and_range(costs) if fault else "", median_and_range(waits), f"{ratio:.2f}"
        rows.append([name, fault or "none", *cells])
        if fault:
            met[fault] = statistics.median(costs) < LIMITS[fault]
    return rows, met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--batches", type=int, default=200, help="in an epoch")
    options = parser.parse_args()
    local, local_met = measure("local", {"num_workers": WORKERS}, options.runs, options.batches)
    with loopback_pool() as where:
        pool, pool_met = measure("pool", where, options.runs, options.batches)

    print_heading("Recovery")
    print_text(f"""
        In this benchmark one of {WORKERS} workers fails in the middle of an epoch, and the loader
        has its default settings. The worker is killed (SIGKILL), is stopped (SIGSTOP), or never
        returns from the dataset (deadlock). The epoch has {options.batches} batches of {BATCH_SIZE}
        samples, and the dataset sleeps for {1000 * SAMPLE_SECONDS:g} ms in each sample, so the work
        takes {options.batches * BATCH_SIZE * SAMPLE_SECONDS / WORKERS:.1f} s without a fault. The
        first {WARM_UP_BATCHES} batches are not timed. Each row has {options.runs} alternating runs.

        The longest wait is the longest time between two batches. The last column compares the epoch
        with one of `DataLoader` that has no fault.
    """)
    header = ["workers", "fault", "epoch longer by", "longest wait", "epoch ÷ DataLoader"]
    print_table("Cells are in seconds, except for the ratio.", header, local + pool)
    return print_targets(
        {
            f"A {fault} must make the epoch less than {limit} s longer.": {
                "local workers": local_met[fault],
                "the pool": pool_met[fault],
            }
            for fault, limit in LIMITS.items()
        }
    )


if __name__ == "__main__":
    sys.exit(main())
