"""100,000 batches under random kills. Descriptors, threads and memory must stay flat."""

import logging
import random
import signal
import sys
from contextlib import suppress

import numpy as np
import psutil
from common import WORKERS, describe_machine, loopback_pool, print_table

from zmqloader import ZmqLoader

BATCHES, BATCH_SIZE, WIDTH = 100_000, 4, 8192
KILL_CHANCE = 1 / 200
CHECKPOINTS = 10_000, 50_000, 99_000
MOST_GROWTH_MB = 10


class Numbered:
    def __len__(self) -> int:
        return BATCHES * BATCH_SIZE

    def __getitem__(self, index: int) -> np.ndarray:
        return np.full(WIDTH, index, np.int32)


def holdings(process: psutil.Process) -> tuple[int, int, int]:
    return process.num_fds(), process.num_threads(), round(process.memory_info().rss / 1e6)


def main() -> None:
    print(describe_machine())
    logging.getLogger("zmqloader").setLevel(logging.ERROR)
    rng, trainer, kills, readings = random.Random(0), psutil.Process(), 0, []
    with (
        loopback_pool() as where,
        ZmqLoader(Numbered(), BATCH_SIZE, num_workers=WORKERS, **where) as loader,
    ):
        (server,) = trainer.children()
        batches = iter(loader)
        (ours,), (theirs,) = set(trainer.children()) - {server}, server.children()
        watched = {
            "trainer": trainer, "its supervisor": ours, "pool": server, "pool's supervisor": theirs
        }  # fmt: skip
        for number, batch in enumerate(batches):
            expected = np.arange(BATCH_SIZE)[:, None] + number * BATCH_SIZE
            assert (batch.numpy() == expected).all(), f"batch {number} is wrong"
            # Not just before a reading, which would catch a worker being replaced.
            if rng.random() < KILL_CHANCE and number % 1000 < 900:
                with suppress(psutil.NoSuchProcess, IndexError):
                    rng.choice(rng.choice([ours, theirs]).children()).send_signal(signal.SIGKILL)
                    kills += 1
            if number + 1 in CHECKPOINTS:
                readings.append([holdings(process) for process in watched.values()])
    assert number + 1 == BATCHES
    by_process = dict(zip(watched, zip(*readings, strict=True), strict=True))
    rows = [
        [name, *(" / ".join(map(str, series)) for series in zip(*held, strict=True))]
        for name, held in by_process.items()
    ]
    moments = " / ".join(f"{checkpoint:,}" for checkpoint in CHECKPOINTS)
    title = f"{BATCHES:,} correct batches, {kills} workers killed. After {moments} batches:"
    print_table(title, ["process", "descriptors", "threads", "RSS, MB"], rows)
    for name, (first, *_, last) in by_process.items():
        if last[0] > first[0] or last[1] > first[1] or last[2] > first[2] + MOST_GROWTH_MB:
            sys.exit(f"The {name} has grown.")


if __name__ == "__main__":
    main()
