"""A long run under random kills. Descriptors, threads and memory must stay flat."""

import argparse
import logging
import random
import signal
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
from common import WORKERS, loopback_pool
from section import (
    listed,
    print_heading,
    print_table,
    print_targets,
    print_text,
)

from zmqloader import ZmqLoader

BATCH_SIZE, WIDTH = 4, 8192
KILL_CHANCE = 1 / 200
CHECKPOINTS = 10, 50, 99  # per cent of the run
MOST_GROWTH_MB = 10


class Numbered:
    def __init__(self, batches: int) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return self.batches * BATCH_SIZE

    def __getitem__(self, index: int) -> np.ndarray:
        return np.full(WIDTH, index, np.int32)


def holdings(process: psutil.Process) -> tuple[int, int, int]:
    return process.num_fds(), process.num_threads(), round(process.memory_info().rss / 1e6)


def template_of(server: psutil.Process) -> psutil.Process:
    """Wait for the template of the pool's only job. It is below a blank and a program process."""
    deadline = time.monotonic() + 60
    while len(family := server.children(recursive=True)) < 3:
        assert time.monotonic() < deadline, "the pool did not load the job"
        time.sleep(0.1)
    return family[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100_000, help="at least 100")
    total = parser.parse_args().batches
    per_cent = total // 100
    checkpoints = [share * per_cent for share in CHECKPOINTS]
    logging.getLogger("zmqloader").setLevel(logging.ERROR)
    rng, trainer, kills, readings = random.Random(0), psutil.Process(), 0, []
    with (
        loopback_pool() as where,
        ZmqLoader(Numbered(total), BATCH_SIZE, num_workers=WORKERS, **where) as loader,
    ):
        (server,) = trainer.children()
        batches = iter(loader)
        (ours,), theirs = set(trainer.children()) - {server}, template_of(server)
        watched = {
            "trainer": trainer, "trainer's template": ours,
            "pool": server, "pool's template": theirs,
        }  # fmt: skip
        for number, batch in enumerate(batches):
            expected = np.arange(BATCH_SIZE)[:, None] + number * BATCH_SIZE
            assert (batch.numpy() == expected).all(), f"batch {number} is wrong"
            # Not just before a reading, which would catch a worker being replaced.
            if rng.random() < KILL_CHANCE and number % per_cent < 0.9 * per_cent:
                with suppress(psutil.NoSuchProcess, IndexError):
                    rng.choice(rng.choice([ours, theirs]).children()).send_signal(signal.SIGKILL)
                    kills += 1
            if number + 1 in checkpoints:
                readings.append([holdings(process) for process in watched.values()])
    assert number + 1 == total
    by_process = dict(zip(watched, zip(*readings, strict=True), strict=True))
    rows = [
        [name, *(" / ".join(map(str, series)) for series in zip(*held, strict=True))]
        for name, held in by_process.items()
    ]
    print_heading("A long run with random kills")
    print_text(f"""
        This benchmark looks for leaks. The trainer takes {total:,} batches from {WORKERS} local
        workers and a pool of {WORKERS}, and checks the contents and the order of every batch. After
        a batch it kills a random worker with a chance of 1 in {1 / KILL_CHANCE:.0f}, except shortly
        before a reading. This run killed {kills:,} workers, and every batch was correct.
    """)
    caption = f"Cells show the readings after {listed(f'{n:,}' for n in checkpoints)} batches."
    print_table(caption, ["process", "file descriptors", "threads", "resident memory, MB"], rows)
    target = f"""
        From the first reading to the last, no process may gain a file descriptor, a thread, or
        more than {MOST_GROWTH_MB} MB.
    """
    met = {
        f"the {name}": last[0] <= first[0]
        and last[1] <= first[1]
        and last[2] <= first[2] + MOST_GROWTH_MB
        for name, (first, *_, last) in by_process.items()
    }
    return print_targets({target: met})


if __name__ == "__main__":
    sys.exit(main())
