"""The trainer's memory while its loop is stalled, and over a long run. Linux only."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from typing import Any

import psutil
from common import CASES, WORKERS, loopback_pool, touch
from section import (
    listed,
    print_heading,
    print_table,
    print_targets,
    print_text,
)
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

PREFETCH_FACTOR = 2
ALLOWANCE_MB = 100
# About as many batches as one run of transport.py takes.
USUAL_BATCHES = {"8KB": 10_000, "0.4MB": 5_000, "10MB": 500, "38MB": 120, "157MB": 30}


def megabytes_in_use() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared + shutil.disk_usage("/dev/shm").used) / 1e6


def measure(
    name: str, ours: bool, arguments: dict[str, Any], usual: int, stall: float
) -> dict[str, float]:
    case = CASES[name]
    loader = (ZmqLoader if ours else DataLoader)(case.dataset(), case.batch_size, **arguments)
    before = megabytes_in_use()
    batches = iter(loader)

    def peak_over(count: int) -> float:
        peak = 0.0
        for number in range(count):
            touch(next(batches))
            if number % max(1, usual // 100) == 0:
                peak = max(peak, megabytes_in_use() - before)
        return peak

    figures = {"usual": peak_over(usual)}
    time.sleep(stall)
    figures["stalled"] = megabytes_in_use() - before
    if ours:
        peak_over(8 * usual)
        figures["tenth"] = peak_over(usual)
        time.sleep(stall)
        figures["stalled again"] = megabytes_in_use() - before
    return figures


def in_fresh_process(*arguments: Any) -> dict[str, float]:
    command = [sys.executable, __file__, "--measure", json.dumps(arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=CASES, default=["0.4MB", "38MB", "157MB"])
    parser.add_argument("--batches", type=int, help="in a run; by default it depends on the size")
    parser.add_argument("--stall", type=float, default=5, help="in seconds")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*options.measure)))
        return 0

    lengths = {name: options.batches or USUAL_BATCHES[name] for name in options.sizes}
    rows, met = [], {}
    local = {"num_workers": WORKERS, "prefetch_factor": PREFETCH_FACTOR}
    with loopback_pool() as pool:
        for name in options.sizes:
            window = WORKERS * PREFETCH_FACTOR * CASES[name].batch_bytes / 1e6
            run = lengths[name], options.stall
            theirs = in_fresh_process(name, False, local, *run)["stalled"]
            for where, arguments in ("local", local), ("pool", pool):
                ours = in_fresh_process(name, True, arguments, *run)
                figures = (
                    window,
                    ours["stalled"],
                    ours["stalled again"],
                    ours["usual"],
                    ours["tenth"],
                )
                ratio = f"{ours['stalled'] / theirs:.2f}"
                rows.append([name, where, *(f"{figure:.0f}" for figure in figures), ratio])
                most = max(ours["stalled"], ours["stalled again"])
                met[f"{name} ({where})"] = most <= window + ALLOWANCE_MB

    run_lengths = listed((f"{n:,} batches of {name}" for name, n in lengths.items()), "or")
    print_heading("The trainer's memory")
    print_text(f"""
        This benchmark measures how much the trainer's memory grows from just before `iter()`. It
        counts the trainer's resident memory that is not shared, plus `/dev/shm`, where `DataLoader`
        keeps its batches. Each row is measured once, in a new process, with {WORKERS} workers and
        `prefetch_factor={PREFETCH_FACTOR}`, so the window is {WORKERS * PREFETCH_FACTOR} batches.

        The loop makes 10 runs. A run is {run_lengths}. After the first run and after the last, the
        loop stalls: it takes no batch for {options.stall:g} s, so that the window fills. While the
        loop runs, the batch that it is using comes on top of the window.
    """)
    header = ["batch", "workers", "window", "stalled", "stalled after 10 runs"]
    header += ["peak in run 1", "peak in run 10", "stalled ÷ DataLoader"]
    print_table("Cells are in MB, except for the ratio.", header, rows)
    target = f"A stalled trainer must hold no more than the window plus {ALLOWANCE_MB} MB."
    return print_targets({target: met})


if __name__ == "__main__":
    sys.exit(main())
