"""What one worker's death or freezing costs an epoch, with default settings."""

import os
import signal
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
from common import WORKERS, describe_machine, loopback_pool, median_and_range, print_table
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

BATCHES, BATCH_SIZE, SAMPLE_SECONDS = 200, 16, 0.002
RUNS = 5
LIMITS = {"SIGKILL": 1, "SIGSTOP": 10, "deadlock": 10}


class Stumbles:
    """The first worker to reach the middle of the epoch meets the fault."""

    def __init__(self, fault: str | None, marker: str) -> None:
        self.fault, self.marker = fault, marker

    def __len__(self) -> int:
        return BATCHES * BATCH_SIZE

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.fault and index == len(self) // 2 and not os.path.exists(self.marker):
            os.mkdir(self.marker)
            if self.fault == "deadlock":
                time.sleep(3600)
            os.kill(os.getpid(), getattr(signal, self.fault))
        time.sleep(SAMPLE_SECONDS)
        return torch.full((3, 64, 64), index % 256, dtype=torch.uint8)


def run(kind: type, fault: str | None, where: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds from the tenth batch to the last, and the longest wait among them."""
    with tempfile.TemporaryDirectory() as folder:
        loader = kind(Stumbles(fault, os.path.join(folder, "met")), BATCH_SIZE, **where)
        times = [time.perf_counter() for _ in loader][10:]
    return times[-1] - times[0], max(map(float.__sub__, times[1:], times))


def measure(name: str, where: dict[str, Any]) -> tuple[list[list[str]], bool]:
    runs: dict[str | None, list[tuple[float, float]]] = {f: [] for f in (None, *LIMITS)}
    peer = []
    for _ in range(RUNS):
        peer.append(run(DataLoader, None, {"num_workers": WORKERS})[0])
        for fault, results in runs.items():
            if "pools" in where:  # so that every worker has imported torch
                run(ZmqLoader, None, where)
            results.append(run(ZmqLoader, fault, where))
    quiet = statistics.median(seconds for seconds, _ in runs[None])
    rows, passed = [], True
    for fault, results in runs.items():
        seconds, waits = zip(*results, strict=True)
        costs = [round(each - quiet, 2) for each in seconds]
        ratio = statistics.median(seconds) / statistics.median(peer)
        cells = median_and_range(costs) if fault else "", median_and_range(waits), f"{ratio:.2f}"
        rows.append([name, fault or "none", *cells])
        passed &= fault is None or statistics.median(costs) < LIMITS[fault]
    return rows, passed


def main() -> None:
    print(describe_machine())
    local, local_passed = measure("local", {"num_workers": WORKERS})
    with loopback_pool() as where:
        remote, remote_passed = measure("pool", where)
    header = ["workers", "fault", "epoch longer by", "longest wait", "epoch ÷ quiet DataLoader"]
    print_table("Seconds", header, local + remote)
    sys.exit(0 if local_passed and remote_passed else "A fault cost more than its limit.")


if __name__ == "__main__":
    main()
