"""The decisions behind num_workers="auto", on simulated jobs."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, replace

import pytest

from zmqloader._trainer.auto.policy import Period, Policy

MOST = 64


@dataclass(frozen=True)
class Job:
    """Times are in seconds, for one batch."""

    step: float
    computing: float = 0.0
    waiting: float = 0.0
    cpus: float = 8
    server: float = math.inf  # how many workers it serves at full speed
    fits: float = math.inf  # how many workers fit in memory
    overhead: float = 0.0  # the loop's time in the loader, even for a batch that is ready
    noise: float = 0.2

    def making(self, count):
        """Return a worker's time for a batch, if `count` of them are at work."""
        alone = self.computing + self.waiting
        return max(alone, count * self.computing / self.cpus, count * self.waiting / self.server)


class Run:
    """A loop that takes batches in order, from a window of two for each worker."""

    def __init__(self, seed=0, count=2):
        self.policy, self.rng = Policy(count, MOST), random.Random(seed)
        self.now, self.free_at, self.window = 0.0, [], deque()
        self.history = []  # the count and the seconds of each period

    def take(self, job, count):
        """Return the loop's wait for the next batch, and a worker's time for it."""
        self.free_at = heapq.nsmallest(
            count, self.free_at + [self.now] * (count - len(self.free_at))
        )
        while len(self.window) < 2 * count:
            at_work = 1 + sum(at > self.now for at in self.free_at[1:])
            making = job.making(at_work) * self.rng.uniform(1 - job.noise, 1 + job.noise)
            done = max(self.now, self.free_at[0]) + making
            heapq.heapreplace(self.free_at, done)
            self.window.append((done, making))
        done, making = self.window.popleft()
        wait = max(0, done - self.now) + job.overhead
        self.now += wait + job.step
        return wait, making

    def go(self, job, seconds, is_fixed=False):
        """Return the batches a second."""
        started, batches, before = self.now, 0, 1
        while self.now < started + seconds:
            count, begun, taken = self.policy.count, self.now, []
            for _ in range(max(2 * before, count) * (count != before)):
                self.take(job, count)
                batches += 1
            (least, fewest), measured_from = self.policy.period_length(), self.now
            while len(taken) < fewest or len(taken) % count or self.now < measured_from + least:
                taken.append(self.take(job, count))
            wait, making = (sum(column) / len(taken) for column in zip(*taken, strict=True))
            use = job.computing / (job.computing + job.waiting)
            period = Period(len(taken), job.step, wait, making, 1, use, job.cpus, job.fits - count)
            if not is_fixed:
                self.policy.decide(period)
            batches, before = batches + len(taken), count
            self.history.append((count, self.now - begun))
        return batches / (self.now - started)

    def mean_count(self, periods=20):
        last = self.history[-periods:]
        return sum(count * seconds for count, seconds in last) / sum(seconds for _, seconds in last)

    @property
    def highest(self):
        return max(count for count, _ in self.history)


# Each job, with the fewest workers that give its full rate, and the most that may stay.
JOBS = {
    "CPU-bound": (Job(0.005, computing=0.2), 8, 8),
    "half a CPU": (Job(0.005, computing=0.1, cpus=0.5), 1, 1),
    "I/O-bound": (Job(0.01, computing=0.002, waiting=0.2, cpus=2), 21, 32),
    "I/O and CPU": (Job(0.005, computing=0.05, waiting=0.15, cpus=2), 8, 12),
    "model-bound": (Job(0.1, computing=0.02), 1, 1),
    "model-bound with a heavy dataset": (Job(0.05, computing=0.22), 5, 7),
    "a server at its limit": (Job(0.002, waiting=0.2, server=10), 10, 18),
    "a trainer at its limit": (Job(0.002, computing=0.01, overhead=0.02), 1, 2),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("job", "fewest", "most"), JOBS.values(), ids=JOBS)
def test_it_finds_the_fewest_workers_that_give_the_full_rate(job, fewest, most, seed):
    run, best = Run(seed), Run(seed, most).go(job, 10, is_fixed=True)
    assert run.go(job, 60) > 0.9 * best
    run.go(job, 60)
    assert 0.9 * fewest <= run.mean_count() <= 1.1 * most


def test_workers_that_compute_never_outnumber_the_cpus():
    run = Run()
    run.go(Job(0.001, computing=0.1, cpus=6), 60)
    assert (run.highest, run.policy.limit) == (6, "cpus")


def test_it_stays_within_memory_and_gives_way_when_that_runs_short():
    run, job = Run(), Job(0.001, waiting=0.2, fits=12)
    run.go(job, 30)
    assert (run.highest, run.policy.limit) == (12, "memory")
    run.go(replace(job, fits=5), 4)
    assert run.policy.count == 5
    run.go(replace(job, fits=-3), 10)
    assert run.policy.count == 1


def test_there_is_a_highest_count():
    run = Run()
    run.go(Job(0.001, waiting=1), 30)
    assert (run.highest, run.policy.limit) == (MOST, "most")


def test_it_follows_a_job_that_changes():
    run, light = Run(), Job(0.05, computing=0.02)
    run.go(light, 30)
    assert run.policy.count == 1
    run.go(replace(light, computing=0.25), 10)
    assert 5 <= run.policy.count <= 8
    run.go(light, 15)
    assert run.policy.count == 1


def test_failed_trials_become_rare_until_the_job_changes():
    run, job = Run(), Job(0.01, waiting=0.2, server=4, noise=0)
    run.go(job, 300)
    counts = [count for count, _ in run.history[-100:]]
    assert sum(a != b for a, b in itertools.pairwise(counts)) <= 4
    assert run.policy.limit == "no gain"
    run.go(replace(job, waiting=0.5, server=100), 30)
    assert run.policy.count >= 50


def test_one_pause_of_the_loop_costs_no_worker():
    policy, usual = Policy(6, MOST), Period(20, 0.05, 0, 0.24, 1, 1, 8, math.inf)
    periods = [usual] * 5 + [usual._replace(step=3)] + [usual] * 5
    assert {policy.decide(period) for period in periods} == {6}


def test_batches_that_piled_up_while_workers_started_do_not_hide_the_wait():
    policy, period = Policy(8, MOST), Period(16, 0.006, 0.001, 0.09, 1, 0.01, 2, math.inf)
    count = policy.decide(period)
    assert policy.decide(period._replace(batches=140, wait=0.002)) >= count > 15


def test_other_programs_on_the_cpus_cost_no_worker():
    policy, period = Policy(2, MOST), Period(60, 0.002, 0.014, 0.032, 1, 1, 2, math.inf)
    periods = [period] * 3 + [period._replace(wait=0.021, making=0.046)] * 9
    assert {policy.decide(period) for period in periods} == {2}


def test_local_workers_add_only_what_the_pools_leave():
    # The pools give 15 of the 20 batches a second that the loop could take, and 2 workers 2.
    period = Period(17, 0.05, 1 / 17 - 0.05, 1.0, 2 / 17, 1, 32, math.inf)
    assert Policy(2, MOST).decide(period) in (6, 7)
    policy, fed = Policy(4, MOST), period._replace(wait=0, making=0, local=0)
    assert [policy.decide(fed) for _ in range(4)][-1] == 1
