"""How the cost of scheduling grows with ranks and pools, in the tests' simulation."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from common import describe_machine, figure, print_table
from simulation import FAULTS, World, strike

SIZES = [(8, 1), (32, 4), (128, 16), (512, 64)]
WORKERS_PER_POOL = 32
BATCH_SECONDS = 0.25
SECONDS = 10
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


def measure(ranks: int, pools: int, faults: bool) -> list[float]:
    world, scheduling, dispatching = World(seed=0), Stopwatch(), Stopwatch()
    for _ in range(pools):
        pool = world.add_pool(WORKERS_PER_POOL)
        dispatching.wrap(pool.dispatcher, "submit assign hear finish drop stuck_workers")
        dispatching.wrap(pool.shares, "next_round hear of")
    for _ in range(ranks):
        rank = world.add_rank(10**9, BATCH_SECONDS)
        scheduling.wrap(rank.scheduler, "set_source add assign finish retry take")
    for _ in range(FAULTS_PER_SECOND * SECONDS * faults):
        world.after(world.rng.uniform(0, SECONDS), strike, world, world.rng.choice(FAULTS))
    world.run(until=SECONDS)
    for rank in world.ranks:
        assert rank.taken == [(rank.number, n) for n in range(len(rank.taken))]
    batches = sum(len(rank.taken) for rank in world.ranks)
    return [
        1e6 * scheduling.seconds / batches,
        1e6 * dispatching.seconds / batches,
        100 * batches * BATCH_SECONDS / (SECONDS * pools * WORKERS_PER_POOL),
        sum(rank.scheduler.window for rank in world.ranks) / ranks,
        max(rank.most_held for rank in world.ranks),
        100 * world.counts["duplicates"] / batches,
    ]


def main() -> None:
    print(describe_machine())
    cases = [(*size, False) for size in SIZES] + [(*SIZES[-1], True)]
    results = [measure(*case) for case in cases]
    rows = [
        [
            f"{ranks} x {pools}" + ", faults" * faults,
            *map(figure, result),
            figure(sum(result[:2]) / sum(results[0][:2])),
        ]
        for (ranks, pools, faults), result in zip(cases, results, strict=True)
    ]
    header = [
        "ranks x pools", "scheduler µs", "dispatcher µs", "workers' use %", "mean window",
        "most held", "duplicates %", "cost ÷ first row",
    ]  # fmt: skip
    print_table("Per batch", header, rows)


if __name__ == "__main__":
    main()
