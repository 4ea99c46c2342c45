"""How a pool's and a rank's CPU time is spread over their threads. It needs Linux."""

import argparse
import multiprocessing
import statistics
import sys
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from common import CASES, loopback_pool, touch
from section import (
    figure,
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    print_text,
    progress,
)

from zmqloader import ZmqLoader

WORKERS, TRAINERS, POOLS = 8, 4, 4
TARGET = 15  # per cent
TARGET_SIZE = "10MB"
WARM_UP_BATCHES = 20

POOL = f"a pool of {WORKERS} workers, with {TRAINERS} trainers"
LOCAL_RANK = f"a rank with {WORKERS} local workers"
POOLED_RANK = f"a rank with {POOLS} pools"
NAMES = {"pool": POOL, "local-rank": LOCAL_RANK, "pooled-rank": POOLED_RANK}


class Use(NamedTuple):
    """CPU seconds for each GB of batches."""

    total: float
    busiest: float  # of any thread
    busiest_io: float  # of libzmq's I/O threads


def train(size: str, options: dict[str, Any], pipe: Any) -> None:
    """Take batches without a pause. Answer each True with their number so far, and end at False."""
    loader = ZmqLoader(CASES[size].dataset(), CASES[size].batch_size, **options)
    for count, batch in enumerate(loader):
        touch(batch)
        if count >= WARM_UP_BATCHES and pipe.poll():
            if not pipe.recv():
                break
            pipe.send(count)
    loader.close()


def thread_seconds(processes: list[psutil.Process]) -> dict[tuple[Path, bool], float]:
    """Return each thread's CPU time, by its folder and whether it is an I/O thread of libzmq."""
    seconds = {}
    for process in processes:
        # The idle processes of the last run's job may end at any moment.
        with suppress(FileNotFoundError, ProcessLookupError):
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                is_io = (thread / "comm").read_text().startswith("ZMQbg/IO")
                seconds[thread, is_io] = int((thread / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def count_batches(pipes: list[Any]) -> int:
    for pipe in pipes:
        pipe.send(True)
    return sum(pipe.recv() for pipe in pipes)


def measure(
    size: str, options: dict[str, Any], trainers: int, seconds: float, pool: psutil.Process | None
) -> Use:
    """Run the trainers, and measure the pool's processes, or else the trainers' own."""
    pipes, children = [], []
    for _ in range(trainers):
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(
            target=train, args=(size, options, theirs)
        )
        child.start()
        theirs.close()
        pipes.append(ours)
        children.append(child)
    try:
        count_batches(pipes)
        if pool:
            processes = [pool, *pool.children(recursive=True)]
        else:
            processes = [psutil.Process(child.pid) for child in children]
        first, before = count_batches(pipes), thread_seconds(processes)
        time.sleep(seconds)
        last, after = count_batches(pipes), thread_seconds(processes)
        for pipe in pipes:
            pipe.send(False)
        for child in children:
            child.join()
    finally:
        for child in children:
            child.kill()
    gigabytes = (last - first) * CASES[size].batch_bytes / 1e9
    used = {thread: (after[thread] - before.get(thread, 0)) / gigabytes for thread in after}
    io = [value for (_, is_io), value in used.items() if is_io]
    return Use(sum(used.values()), max(used.values()), max(io))


def measure_all(options: argparse.Namespace) -> dict[tuple[str, str], list[Use]]:
    results = defaultdict(list)
    list(ZmqLoader(range(1), num_workers=1))  # Each trainer would otherwise import the same again.
    with ExitStack() as stack:
        large = stack.enter_context(loopback_pool(f"--workers={WORKERS}"))
        server = next(p for p in psutil.Process().children() if "serve" in p.cmdline())
        pools = list(large["pools"])
        for _ in range(POOLS - 1 if POOLED_RANK in options.cases else 0):
            other = loopback_pool(f"--workers={WORKERS}", f"--key-file={large['key_file']}")
            pools += stack.enter_context(other)["pools"]
        setups = {
            POOL: (large, TRAINERS, server),
            LOCAL_RANK: ({"num_workers": WORKERS}, 1, None),
            POOLED_RANK: ({**large, "pools": pools}, 1, None),
        }
        for name in options.cases:
            arguments, trainers, pool = setups[name]
            for size in options.sizes:
                for run in range(options.runs):
                    progress(f"{name}, {size}: run {run + 1} of {options.runs}")
                    use = measure(size, arguments, trainers, options.seconds, pool)
                    results[name, size].append(use)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=CASES, default=["0.4MB", TARGET_SIZE])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="length of one run")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=list(NAMES))
    options = parser.parse_args()
    options.cases = [NAMES[name] for name in options.only]
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)  # A forked trainer would wait for ever for this process's threads.
    results = measure_all(options)
    shares = {key: [100 * use.busiest / use.total for use in uses] for key, uses in results.items()}

    print_heading("The busiest thread")
    print_text(f"""
        However many cores a machine has, a pool or a rank can go only as fast as its busiest
        thread. This benchmark reads each thread's CPU time, so it needs few cores itself. The
        dataset returns one ready-made tensor, and each loop takes batches as fast as it can and
        reads a byte of every memory page. Any real dataset adds to the workers' time, and so lowers
        the share of a pool's busiest thread.

        A pool's time is that of its server and all its workers. A rank's is that of its own process
        alone, whose busiest thread is the loop's. The pools are on loopback TCP, and do not
        encrypt. Each row has {options.runs} runs of {options.seconds:g} s, with new trainers.
    """)
    rows = [
        [
            *key,
            *(figure(statistics.median(column)) for column in zip(*uses, strict=True)),
            median_and_range(shares[key]),
        ]
        for key, uses in results.items()
    ]
    print_table(
        "The times are CPU seconds for each GB. A thread that takes 0.1 s can pass on 10 GB/s.",
        ["", "batch", "all threads", "busiest", "busiest I/O thread", "busiest, % of all"],
        rows,
    )
    if (POOL, TARGET_SIZE) not in results:
        return print_targets({})
    target = (
        f"With batches of {TARGET_SIZE}, a pool's busiest thread must use at most {TARGET}% of the "
        "pool's CPU time."
    )
    return print_targets({target: statistics.median(shares[POOL, TARGET_SIZE]) <= TARGET})


if __name__ == "__main__":
    sys.exit(main())
