"""ZmqLoader against DataLoader on a dataset that costs nothing to read, so only transport counts.

Prints medians of alternating runs, and exits with 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from common import (
    CASES,
    WORKERS,
    describe_machine,
    loopback_pool,
    median_and_range,
    print_table,
    touch,
)
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

TARGETS = {"8KB": 3.0, "0.4MB": 2.5, "10MB": 1.5, "38MB": 1.5, "157MB": 1.3}
# Long enough for every loader to keep up, so that what is left is the cost of the handover.
STEP_SECONDS = {"8KB": 0.01, "0.4MB": 0.01, "10MB": 0.05, "38MB": 0.1, "157MB": 0.3}
WARM_UP_BATCHES = 10
LOADERS = ("DataLoader", "local", "pool")

RATE = "Batches per second"
CPU = "Trainer CPU per batch, ms (all its threads)"
FIRST = "Time to first batch, ms"
WAIT = "Wait per batch of a loop that is busy in Python, ms"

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


def measure_case(
    name: str, pool: dict[str, Any], runs: int, seconds: float
) -> dict[Any, list[float]]:
    arguments = CASES[name].dataset(), CASES[name].batch_size
    makers = {
        "DataLoader": partial(DataLoader, *arguments, num_workers=WORKERS),
        "local": partial(ZmqLoader, *arguments, num_workers=WORKERS),
        "pool": partial(ZmqLoader, *arguments, **pool),
    }
    for make_loader in makers.values():  # one-off imports, in the pool's workers too
        time_first_batch(make_loader)
    results = defaultdict(list)
    for run in range(runs):
        order = LOADERS[run % 3 :] + LOADERS[: run % 3]
        for loader in order:
            for metric, value in measure_stream(
                makers[loader], seconds, STEP_SECONDS[name]
            ).items():
                results[metric, loader].append(value)
        for loader in order * 3:
            results[FIRST, loader].append(time_first_batch(makers[loader]))
            time.sleep(0.3)  # for the pool to finish the batches that were abandoned
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="length of one run")
    options = parser.parse_args()

    print(f"{describe_machine()}. {WORKERS} workers each; median (range) of {options.runs} runs.")
    with loopback_pool() as pool:
        results = {
            name: measure_case(name, pool, options.runs, options.seconds) for name in options.sizes
        }

    def ratio(name: str, metric: str, loader: str) -> float:
        ours, theirs = results[name][metric, loader], results[name][metric, "DataLoader"]
        return statistics.median(ours) / statistics.median(theirs)

    for metric in (RATE, CPU, FIRST, WAIT):
        rows = [
            [
                name,
                *(median_and_range(results[name][metric, loader]) for loader in LOADERS),
                *(f"{ratio(name, metric, loader):.2f}" for loader in LOADERS[1:]),
            ]
            for name in results
        ]
        print_table(metric, ["batch", *LOADERS, "local ÷ DataLoader", "pool ÷ DataLoader"], rows)

    missed = [f"{n} rate" for n in results if ratio(n, RATE, "local") < TARGETS[n]]
    missed += [f"{n} first batch" for n in results if ratio(n, FIRST, "local") > 1]
    print(f"\nTargets missed: {', '.join(missed) or 'none'}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
