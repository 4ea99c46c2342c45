"""The trainer's memory with a stalled consumer, and over a long run. Linux only.

Each figure is the growth since before iter(), in a fresh process: RSS, plus what /dev/shm holds
beyond that, which is where DataLoader keeps its window. Exits with 1 if a target is missed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from typing import Any

import psutil
from common import CASES, WORKERS, describe_machine, loopback_pool, print_table, touch
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

PREFETCH_FACTOR = 2
ALLOWANCE_MB = 100
STALL_SECONDS = 5
# About as many batches as one run of transport.py takes.
USUAL_BATCHES = {"8KB": 10_000, "0.4MB": 5_000, "10MB": 500, "38MB": 120, "157MB": 30}


def megabytes_in_use() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared + shutil.disk_usage("/dev/shm").used) / 1e6


def measure(name: str, ours: bool, arguments: dict[str, Any]) -> dict[str, float]:
    case = CASES[name]
    loader = (ZmqLoader if ours else DataLoader)(case.dataset(), case.batch_size, **arguments)
    before = megabytes_in_use()
    batches = iter(loader)

    def peak_over(count: int) -> float:
        peak = 0.0
        for number in range(count):
            touch(next(batches))
            if number % max(1, USUAL_BATCHES[name] // 100) == 0:
                peak = max(peak, megabytes_in_use() - before)
        return peak

    figures = {"usual": peak_over(USUAL_BATCHES[name])}
    time.sleep(STALL_SECONDS)
    figures["stalled"] = megabytes_in_use() - before
    if ours:
        peak_over(8 * USUAL_BATCHES[name])
        figures["tenth"] = peak_over(USUAL_BATCHES[name])
        time.sleep(STALL_SECONDS)
        figures["stalled again"] = megabytes_in_use() - before
    return figures


def in_fresh_process(*arguments: Any) -> dict[str, float]:
    command = [sys.executable, __file__, "--measure", json.dumps(arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=CASES, default=["0.4MB", "38MB", "157MB"])
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*options.measure)))
        return 0

    print(f"{describe_machine()}. {WORKERS} workers, prefetch_factor={PREFETCH_FACTOR}.")
    rows, missed = [], []
    local = {"num_workers": WORKERS, "prefetch_factor": PREFETCH_FACTOR}
    with loopback_pool() as pool:
        for name in options.sizes:
            window = WORKERS * PREFETCH_FACTOR * CASES[name].batch_bytes / 1e6
            theirs = in_fresh_process(name, False, local)["stalled"]
            for where, arguments in ("local", local), ("pool", pool):
                ours = in_fresh_process(name, True, arguments)
                figures = (
                    window,
                    ours["stalled"],
                    ours["stalled again"],
                    ours["usual"],
                    ours["tenth"],
                )
                ratio = f"{ours['stalled'] / theirs:.2f}"
                rows.append([name, where, *(f"{figure:.0f}" for figure in figures), ratio])
                if max(ours["stalled"], ours["stalled again"]) > window + ALLOWANCE_MB:
                    missed.append(f"{name} {where}")
    header = ["batch", "workers", "window", "stalled", "stalled after 10 runs"]
    header += ["peak in run 1", "peak in run 10", "stalled ÷ DataLoader"]
    print_table("Growth of the trainer's memory, MB", header, rows)
    print(f"\nOver the window plus {ALLOWANCE_MB} MB: {', '.join(missed) or 'none'}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
