"""How the cost of scheduling grows with ranks and pools, in the tests' simulation."""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/helpers"))

from section import figure, print_heading, print_table, print_targets, print_text
from simulation import FAULTS, World, strike

SIZES = [(8, 1), (32, 4), (128, 16), (512, 64)]
WORKERS_PER_POOL = 32
BATCH_SECONDS = 0.25
FAULTS_PER_SECOND = 2


class Stopwatch:
    """The time spent inside the methods of the objects that it wraps."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def wrap(self, machine: object, names: str) -> None:
        for name in names.split():
            setattr(machine, name, self._timed(getattr(machine, name)))

    def _timed(self, method):
        def timed(*arguments):
            start = time.perf_counter()
            result = method(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def measure(ranks: int, pools: int, faults: bool, seconds: int) -> list[float]:
    world, scheduling, dispatching = World(seed=0), Stopwatch(), Stopwatch()
    for _ in range(pools):
        pool = world.add_pool(WORKERS_PER_POOL)
        dispatching.wrap(pool.dispatcher, "submit assign hear finish drop stuck_workers")
        dispatching.wrap(pool.shares, "tick set_active of")
    for _ in range(ranks):
        rank = world.add_rank(10**9, BATCH_SECONDS)
        scheduling.wrap(rank.scheduler, "set_source add assign finish retry take")
    for _ in range(FAULTS_PER_SECOND * seconds * faults):
        world.after(world.rng.uniform(0, seconds), strike, world, world.rng.choice(FAULTS))
    world.run(until=seconds)
    for rank in world.ranks:
        assert rank.taken == [(rank.number, n) for n in range(len(rank.taken))]
    batches = sum(len(rank.taken) for rank in world.ranks)
    return [
        1e6 * scheduling.seconds / batches,
        1e6 * dispatching.seconds / batches,
        100 * batches * BATCH_SECONDS / (seconds * pools * WORKERS_PER_POOL),
        sum(rank.scheduler.window for rank in world.ranks) / ranks,
        max(rank.most_held for rank in world.ranks),
        100 * world.counts["duplicates"] / batches,
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, help="of simulated time")
    seconds = parser.parse_args().seconds
    cases = [(*size, False) for size in SIZES] + [(*SIZES[-1], True)]
    results = [measure(*case, seconds) for case in cases]
    rows = [
        [
            f"{ranks} x {pools}" + ", faults" * faults,
            *map(figure, result),
            figure(sum(result[:2]) / sum(results[0][:2])),
        ]
        for (ranks, pools, faults), result in zip(cases, results, strict=True)
    ]
    header = [
        "ranks x pools", "trainer µs", "pool µs", "workers' use %", "mean window",
        "most held", "duplicates %", "cost ÷ first row",
    ]  # fmt: skip
    print_heading("Many ranks and pools")
    print_text(f"""
        This benchmark is a **simulation**, and no cluster of this size is measured. It runs
        zmqloader's real code for scheduling batches, in the trainer and in the pool, with simulated
        workers, links and time. Each rank is one trainer, whose loop takes batches as fast as it
        can. Each pool has {WORKERS_PER_POOL} workers, and a worker needs {BATCH_SECONDS:g} s for a
        batch. Each row is one run of {seconds} simulated seconds. The last row adds
        {FAULTS_PER_SECOND * seconds} random faults, such as crashed workers and broken links.

        The cost of a batch depends on the size of the cluster, because a trainer looks at every
        pool for each batch, and a pool pings every trainer each second.
    """)
    caption = """
        The times are real time for each batch in the scheduling code, without any sockets, and the
        cost is their sum. "Workers' use" is the share of the workers' time that went into batches
        that a loop took. The window and the most that was held are batches for one trainer. A
        duplicate is a batch that a trainer asked for again while it still waited for an answer.
    """
    print_table(caption, header, rows)
    return print_targets({})


if __name__ == "__main__":
    sys.exit(main())
