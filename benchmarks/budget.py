"""Fits a benchmark into the time that gpu_report.py gives it, by making fewer runs.

A run is never shortened, and all loaders get the same runs. Without a deadline every run is made.
"""

import os
import time
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

from section import listed

# Variables of the environment, which hold values of time.time(). The first is for each row's first
# run, and the second for its other runs.
DEADLINE, REPEATS_DEADLINE = "BENCHMARK_DEADLINE", "BENCHMARK_REPEATS_DEADLINE"
Row = TypeVar("Row")


def turns(rows: Sequence[Row], runs: int) -> Iterator[Row]:
    """Yield each of a table's rows in turn, `runs` times over, if it is likely to fit.

    The first is always yielded. The caller may append to `rows` meanwhile.
    """
    costs: dict[Row, float] = {}
    for _ in range(runs):
        for row in rows:
            started = time.time()
            deadline = float(os.environ.get(REPEATS_DEADLINE if row in costs else DEADLINE, "inf"))
            if costs and started + costs.get(row, max(costs.values())) > deadline:
                continue
            yield row
            costs[row] = time.time() - started


def describe_left_out(rows: Sequence[Row], measured: Collection[Row], unit: str = "") -> str:
    missing = [f"{row}{unit}" for row in rows if row not in measured]
    return f"There was no time to measure {listed(missing, 'or')}." if missing else ""
