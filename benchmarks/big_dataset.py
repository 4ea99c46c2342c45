"""What a large in-memory dataset costs a pool and its trainers, in memory and time. Linux only."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import xxhash
from common import loopback_pool
from section import (
    figure,
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    print_text,
    progress,
)
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

SAMPLE_BYTES, BATCH_SIZE = 10_000, 16
POOL_COPIES, TRAINER_COPIES, SLOWDOWN = 1.5, 0.25, 1.5
RUN = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}  # as from torchrun. Nothing listens.
SETTLE_SECONDS = 1.2  # for the window to fill, and the pool to free what an upload has used
CHANGES = {"nothing": False, "an attribute": True}


def one_array(count: int) -> np.ndarray:
    """Return random rows, so that no two parts of the dataset are equal."""
    words = np.random.default_rng(0).bit_generator.random_raw((count, SAMPLE_BYTES // 8))
    return words.view(np.uint8)


KINDS: dict[str, Callable[[int], Any]] = {
    "array": one_array,
    "tensor": lambda count: torch.from_numpy(one_array(count)),
    "arrays": lambda count: [row.copy() for row in one_array(count)],
    "bytes": lambda count: [row.tobytes() for row in one_array(count)],
}
NAMES = {
    "array": "one array",
    "tensor": "one tensor",
    "arrays": "a list of arrays",
    "bytes": "a list of bytes",
}


class Rows:
    def __init__(self, rows: Any) -> None:
        self.rows, self.epoch = rows, 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[int, int]:
        row = self.rows[index]
        whole = np.frombuffer(row, np.uint8) if isinstance(row, bytes) else np.asarray(row)
        return int(whole.max()), self.epoch  # so small that batches in flight do not count


def own_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


class Rank:
    """One trainer. The benchmark calls its methods through stdin and stdout."""

    def __init__(self, kind: str, count: int, rank: int, ranks: int, pool: dict[str, Any]) -> None:
        self.dataset = Rows(KINDS[kind](count))
        sampler = np.random.default_rng(0).permutation(count)[rank::ranks].tolist()
        self.arguments = {"batch_size": BATCH_SIZE, "sampler": sampler}
        self.loader = ZmqLoader(self.dataset, **self.arguments, **pool)
        Path("/proc/self/clear_refs").write_text("5")  # This forgets the peak so far.
        self.before = own_bytes("VmRSS")

    def start(self, change: bool) -> None:
        self.dataset.epoch += change
        self.batches = iter(self.loader)
        for _ in range(len(self.loader) // 2):
            next(self.batches)

    def finish(self) -> int:
        """End the epoch, and return how far the peak of resident memory has risen."""
        assert all((epochs == self.dataset.epoch).all() for _, epochs in self.batches)
        return own_bytes("VmHWM") - self.before

    def first_batch(self, change: bool, workers: int | None) -> float:
        """Time the pool, or DataLoader with that many workers."""
        self.dataset.epoch += change
        loader = self.loader
        if workers:
            where = {"num_workers": workers, "multiprocessing_context": "fork"}
            loader = DataLoader(self.dataset, **self.arguments, **where)
        started = time.perf_counter()
        next(batches := iter(loader))
        seconds = time.perf_counter() - started
        for _ in batches:
            pass
        return seconds

    def hashing_pass(self) -> float:
        rows, hasher = self.dataset.rows, xxhash.xxh3_128()
        started = time.perf_counter()
        for part in rows if isinstance(rows, list) else [np.asarray(rows)]:
            hasher.update(part)
        return time.perf_counter() - started


def call(ranks: list[subprocess.Popen], *request: Any) -> list[Any]:
    """Call a method of Rank in each of the processes at once."""
    for rank in ranks:
        print(json.dumps(request), file=rank.stdin, flush=True)
    return [json.loads(rank.stdout.readline()) for rank in ranks]


def pss(server: psutil.Process) -> int:
    total = 0
    for process in server, *server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def measure(kind: str, options: argparse.Namespace) -> dict[str, Any]:
    count = round(options.megabytes * 1e6 / SAMPLE_BYTES)
    with ExitStack() as stack:
        pool = stack.enter_context(loopback_pool(f"--workers={options.workers}"))
        (server,) = psutil.Process().children()
        ranks = []
        for rank in range(options.ranks):
            arguments = json.dumps([kind, count, rank, options.ranks, pool])
            command = [
                sys.executable,
                "-W",
                "ignore:This DataLoader",
                __file__,
                "--rank",
                arguments,
            ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            variables = {**os.environ, **RUN, "RANK": str(rank), "WORLD_SIZE": str(options.ranks)}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=variables, **pipes)))
        call(ranks, "hashing_pass")  # It returns when every rank has its dataset.
        idle, held = pss(server), []
        for change in False, False, True:
            call(ranks, "start", change)
            time.sleep(SETTLE_SECONDS)
            held.append(pss(server))
            trainer = max(call(ranks, "finish"))

        times: dict[str, list[float]] = {}
        for _ in range(options.runs):
            requests = {name: ("first_batch", change, None) for name, change in CHANGES.items()}
            requests["DataLoader"] = "first_batch", False, options.workers
            requests["one worker"] = "first_batch", False, 1
            for name, request in {**requests, "hashing": ("hashing_pass",)}.items():
                times.setdefault(name, []).append(1000 * call(ranks[:1], *request)[0])
    return {"idle": idle, "pool": max(held), "trainer": trainer, "times": times}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rank", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        rank = Rank(*options.rank)
        for method, *arguments in map(json.loads, sys.stdin):
            print(json.dumps(getattr(rank, method)(*arguments)), flush=True)
        return 0

    memory, waits, pool_met, growth_met, trainer_met, time_met = [], [], {}, {}, {}, {}
    for kind in options.kinds:
        progress(name := NAMES[kind])
        result = measure(kind, options)
        sizes = result["pool"], result["pool"] - result["idle"], result["trainer"]
        total, growth, trainer = (size / (options.megabytes * 1e6) for size in sizes)
        cells = (f"{copies:.2f}" for copies in (total, growth, trainer))
        memory.append([name, f"{result['idle'] / 1e6:.0f}", *cells])
        pool_met[name], trainer_met[name] = total <= POOL_COPIES, trainer < TRAINER_COPIES
        growth_met[name] = growth <= POOL_COPIES

        times = result["times"]
        medians = {key: statistics.median(values) for key, values in times.items()}
        limit = SLOWDOWN * medians["DataLoader"] + medians["hashing"]
        waits.append([name, *map(median_and_range, times.values()), figure(limit)])
        time_met |= {f"{name} ({key} changed)": medians[key] <= limit for key in CHANGES}

    print_heading("A large dataset on a pool")
    print_text(f"""
        In this benchmark {options.ranks} ranks each hold the same dataset in memory, and share one
        pool of {options.workers} workers. A *copy* is the dataset's size, {options.megabytes} MB.
        Its samples have {SAMPLE_BYTES // 1000} KB each, and a worker reads every byte of a sample
        but returns only two numbers. Workers are not persistent.

        The ranks run three epochs together, and change one small attribute of the dataset before
        the last. In the middle of each epoch they all pause for a second, and the benchmark adds up
        the proportional memory (PSS) of the pool's processes. The table gives the highest of the
        three sums, in all and as growth over the idle pool. Library files that the trainers also
        map count only in part. The idle pool is mostly torch, which it imports as it starts.

        A trainer's extra peak is how far its resident memory ever rose from just before its first
        `iter()`, in the rank where it rose most.
    """)
    header = ["dataset", "idle pool, MB", "pool", "pool's growth", "trainer's extra peak"]
    print_table("Cells are in copies, except for the idle pool.", header, memory)
    print_text(f"""
        Then one rank runs further epochs while the others wait, and times each from `iter()` to the
        first batch. `DataLoader` has {options.workers} forked workers in the same process, and the
        next column shows it with one. A loader with a pool must find out whether the dataset has
        changed, so the limit allows for one pass of XXH3 over the samples' bytes. Each row has
        {options.runs} alternating runs.
    """)
    header = [
        "dataset",
        *(f"{key} changed" for key in CHANGES),
        "DataLoader",
        "with one worker",
        "hashing",
        "limit",
    ]
    print_table("Cells are in ms.", header, waits)
    return print_targets(
        {
            f"The pool must hold at most {POOL_COPIES} copies in all.": pool_met,
            f"The pool must grow by at most {POOL_COPIES} copies.": growth_met,
            f"A trainer's extra peak must be under {TRAINER_COPIES} copies.": trainer_met,
            f"A later epoch's first batch must take at most {SLOWDOWN} times as long as "
            "`DataLoader`'s, plus one hashing pass.": time_met,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
