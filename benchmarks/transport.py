"""ZmqLoader against DataLoader on a dataset that costs nothing, so only transport counts."""

import argparse
import os
import selectors
import socket
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from common import CASES, WORKERS, loopback_pool, touch
from section import (
    listed,
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    print_text,
    progress,
)
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

TARGETS = {"8KB": 6.0, "0.4MB": 4.0, "10MB": 2.0, "38MB": 1.5, "157MB": 1.5}
# Long enough for every loader to keep up, so that what is left is the cost of the handover.
STEP_SECONDS = {"8KB": 0.01, "0.4MB": 0.01, "10MB": 0.05, "38MB": 0.1, "157MB": 0.3}
WARM_UP_BATCHES = 10
STARTS_PER_RUN = 3
LOADERS = ("DataLoader", "local", "pool")
BARE = "bare sockets"
BARE_BUFFER = 1 << 20  # as zmqloader asks for

RATE = "Batches per second"
CPU = "Trainer CPU per batch, ms"
FIRST = "Time to first batch, ms"
WAIT = "Wait per batch of a busy loop, ms"

MakeLoader = Callable[[], Iterable[Any]]


def time_first_batch(make_loader: MakeLoader) -> float:
    started = time.perf_counter()
    batches = iter(make_loader())
    touch(next(batches))
    return 1000 * (time.perf_counter() - started)


def measure_stream(make_loader: MakeLoader, seconds: float, step: float) -> dict[str, float]:
    batches = iter(make_loader())
    for _ in range(WARM_UP_BATCHES):
        batch = next(batches)
        touch(batch)

    count, started, cpu_started = 0, time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - started) < seconds:
        batch = next(batches)
        touch(batch)
        count += 1
    cpu = time.process_time() - cpu_started

    waits = []
    for _ in range(WARM_UP_BATCHES // 2 + max(5, round(seconds / 2 / step))):
        busy_until = time.perf_counter() + step
        while (asked := time.perf_counter()) < busy_until:  # never lets go of the GIL by itself
            pass
        batch = next(batches)
        touch(batch)
        waits.append(time.perf_counter() - asked)
    wait = statistics.mean(waits[WARM_UP_BATCHES // 2 :])
    return {RATE: count / elapsed, CPU: 1000 * cpu / count, WAIT: 1000 * wait}


def measure_bare(size: int, seconds: float) -> float:
    """Return the batches per second that plain socket pairs carry, one from each worker."""
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(WORKERS):
            ours, theirs = socket.socketpair()
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BARE_BUFFER)
            if (pid := os.fork()) == 0:
                with suppress(BaseException):
                    ours.close()
                    ready_made = b"\1" * size
                    while True:
                        theirs.sendall(ready_made)
                os._exit(0)
            theirs.close()
            stack.callback(os.waitpid, pid, 0)
            stack.enter_context(ours)
            selector.register(ours, selectors.EVENT_READ, torch.empty(size, dtype=torch.uint8))
        filled = dict.fromkeys(selector.get_map(), 0)

        def receive_batch() -> None:
            while True:
                for key, _ in selector.select():
                    filled[key.fd] += key.fileobj.recv_into(key.data.numpy()[filled[key.fd] :])
                    if filled[key.fd] == size:
                        filled[key.fd] = 0
                        return touch([key.data])

        for _ in range(WARM_UP_BATCHES):
            receive_batch()
        count, started = -sum(filled.values()) / size, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            receive_batch()
            count += 1
        return (count + sum(filled.values()) / size) / elapsed


def measure_case(
    name: str, pool: dict[str, Any], runs: int, seconds: float
) -> dict[Any, list[float]]:
    arguments = CASES[name].dataset(), CASES[name].batch_size
    makers = {
        "DataLoader": partial(DataLoader, *arguments, num_workers=WORKERS),
        "local": partial(ZmqLoader, *arguments, num_workers=WORKERS),
        "pool": partial(ZmqLoader, *arguments, **pool),
    }
    for make_loader in makers.values():  # one-off imports, in the pool too
        time_first_batch(make_loader)
    results = defaultdict(list)
    for run in range(runs):
        progress(f"{name}: run {run + 1} of {runs}")
        order = LOADERS[run % 3 :] + LOADERS[: run % 3]
        for loader in order:
            for metric, value in measure_stream(
                makers[loader], seconds, STEP_SECONDS[name]
            ).items():
                results[metric, loader].append(value)
        results[RATE, BARE].append(measure_bare(CASES[name].batch_bytes, seconds / 4))
        for loader in order * STARTS_PER_RUN:
            results[FIRST, loader].append(time_first_batch(makers[loader]))
            time.sleep(0.3)  # for the pool to finish the batches that were abandoned
    return results


def print_method(options: argparse.Namespace) -> None:
    print_heading("Transport")
    print_text(f"""
        This benchmark measures only the cost of making a batch and moving it to the trainer. The
        dataset returns one ready-made tensor, and the loop reads a byte of every memory page of a
        batch. If your workers spend most of their time decoding, expect a smaller difference
        between the loaders.

        Each loader has {WORKERS} workers, and zmqloader keeps its statistics, as it always does.
        "local" is `ZmqLoader(num_workers={WORKERS})`. "pool" is `zmqloader serve` over loopback
        TCP, on the same cores as the trainer. A pool's batch crosses two sockets, from the worker
        to the pool and from the pool to the trainer. A real network is not measured. Each loader
        has {options.runs} alternating runs of {options.seconds:g} s, and each run first takes
        {WARM_UP_BATCHES} batches to warm up.
    """)


def captions(options: argparse.Namespace) -> dict[str, str]:
    steps = listed(f"{1000 * STEP_SECONDS[name]:g}" for name in options.sizes)
    return {
        RATE: f"""
            The loop takes batches as fast as it can. "{BARE}" is no loader, but the limit for any
            that uses sockets: {WORKERS} processes each write the same bytes again and again to a
            Unix socket pair, and the loop reads them straight into a tensor. Nothing is asked for,
            collated or described. Its runs take {options.seconds / 4:g} s.
        """,
        CPU: """
            All of the trainer's threads count, and so does reading the memory pages. zmqloader
            copies a batch out of a socket, whereas `DataLoader` maps it from shared memory.
        """,
        FIRST: f"""
            The time runs from making the loader to having read the first batch, and each loader
            starts {options.runs * STARTS_PER_RUN} times. For `DataLoader` and local workers it
            includes forking. The pool forks its workers too, and still holds the dataset from an
            earlier loader.
        """,
        WAIT: f"""
            Between batches the loop runs pure Python and holds the GIL, for {steps} ms in the order
            of the rows. The wait runs from asking for a batch to having read it.
        """,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="length of one run")
    options = parser.parse_args()

    with loopback_pool() as pool:
        results = {
            name: measure_case(name, pool, options.runs, options.seconds) for name in options.sizes
        }

    def ratio(name: str, metric: str, loader: str) -> float:
        ours, theirs = results[name][metric, loader], results[name][metric, "DataLoader"]
        return statistics.median(ours) / statistics.median(theirs)

    print_method(options)
    for metric, caption in captions(options).items():
        columns = [*LOADERS, BARE] if metric == RATE else LOADERS
        rows = [
            [
                name,
                *(median_and_range(results[name][metric, loader]) for loader in columns),
                *(f"{ratio(name, metric, loader):.2f}" for loader in columns[1:]),
            ]
            for name in results
        ]
        print(f"\n### {metric}")
        ratios = (f"{loader} ÷ DataLoader" for loader in columns[1:])
        print_table(caption, ["batch", *columns, *ratios], rows)

    print("\n### Transport targets")
    gains = listed(f"{TARGETS[name]:g}" for name in results)
    local = f"Local workers must reach {gains} times `DataLoader`'s rate, in the order of the rows."
    first = "Local workers must deliver the first batch no later than `DataLoader` does."
    return print_targets(
        {
            local: {n: ratio(n, RATE, "local") >= TARGETS[n] for n in results},
            "A pool must reach `DataLoader`'s rate.": {
                n: ratio(n, RATE, "pool") >= 1 for n in results
            },
            first: {n: ratio(n, FIRST, "local") <= 1 for n in results},
        }
    )


if __name__ == "__main__":
    sys.exit(main())
