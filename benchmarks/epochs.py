"""ZmqLoader against DataLoader on epochs so short that starting and ending them is most of it."""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from common import CASES, WORKERS, touch
from section import median_and_range, print_heading, print_table, print_targets, print_text
from torch.utils.data import DataLoader, Subset

from zmqloader import ZmqLoader

BATCHES = 8
EPOCHS_PER_TURN = 5
CASE = "8KB"
TARGET = 1.2
LOADERS = {"DataLoader": DataLoader, "ZmqLoader": ZmqLoader}
WHOLE = "the whole epoch"


def time_epoch(loader: Iterable[Any]) -> dict[str, float]:
    """Return the milliseconds that each part of one epoch takes."""
    started, arrivals = time.perf_counter(), []
    for batch in loader:
        touch(batch)
        arrivals.append(time.perf_counter())
    ended = time.perf_counter()
    assert len(arrivals) == BATCHES
    return {
        "until the first batch": 1000 * (arrivals[0] - started),
        "the other batches": 1000 * (arrivals[-1] - arrivals[0]),
        "after the last batch": 1000 * (ended - arrivals[-1]),
        WHOLE: 1000 * (ended - started),
    }


def measure(persistent: bool, turns: int) -> dict[str, dict[str, list[float]]]:
    case = CASES[CASE]
    dataset = Subset(case.dataset(), range(BATCHES * case.batch_size))
    loaders = {
        name: kind(dataset, case.batch_size, num_workers=WORKERS, persistent_workers=persistent)
        for name, kind in LOADERS.items()
    }
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(turns):
        for name, loader in loaders.items():
            time_epoch(loader)  # This one bears whatever the other loader has left running.
            for _ in range(EPOCHS_PER_TURN):
                for part, milliseconds in time_epoch(loader).items():
                    results[part][name].append(milliseconds)
    return results


def gain(times: dict[str, list[float]]) -> float:
    return statistics.median(times["DataLoader"]) / statistics.median(times["ZmqLoader"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=10, help="for each loader and table")
    options = parser.parse_args()
    new, persistent = measure(False, options.turns), measure(True, options.turns)

    print_heading("Short epochs")
    print_text(f"""
        A validation loop is often so short that starting and stopping the workers is most of it.
        Here an epoch has {BATCHES} batches of {CASE} that cost nothing to read, and each loader has
        {WORKERS} workers. Each loader has {options.turns} turns of {EPOCHS_PER_TURN} epochs in a
        row, after one that is not counted. Times are in milliseconds.

        Most of the time goes to forking and ending processes that have torch's memory. `ZmqLoader`
        has one more of them, the template, without which it could not replace a worker that dies.
    """)
    for title, results in ("Each epoch has new workers.", new), ("Workers persist.", persistent):
        rows = [
            [part, *(median_and_range(times[name]) for name in LOADERS), f"{gain(times):.2f}"]
            for part, times in results.items()
        ]
        print_table(title, ["part", *LOADERS, "DataLoader ÷ ZmqLoader"], rows)
    target = f"With new workers, epochs must run at {TARGET:g} times `DataLoader`'s rate."
    return print_targets({target: gain(new[WHOLE]) >= TARGET})


if __name__ == "__main__":
    sys.exit(main())
