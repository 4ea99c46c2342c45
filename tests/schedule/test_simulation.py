"""Scheduling under faults, in simulated time."""

import itertools
import random
from collections import Counter

import pytest
from simulation import FAULTS, HANG_SECONDS, PREFETCH, World, strike

from zmqloader._schedule.scheduler import MAX_CRASHES, PendingBatch

SCHEDULES = 1200


def longest_wait(rank):
    return max(later - earlier for earlier, later in itertools.pairwise(rank.times))


def run_schedule(seed):
    world = World(seed)
    rng, in_order = world.rng, seed % 5 > 0
    world.echo_rate = rng.choice([0, 0.2])
    for _ in range(rng.randint(1, 3)):
        world.add_pool(rng.randint(1, 4), rng.choice([1, 1, 4]))
    for _ in range(rng.randint(1, 3)):
        rank = world.add_rank(40, rng.choice([0.01, 0.2]), rng.choice([0, 0.05]), in_order)
        rank.fatal = rng.randrange(400)
        if seed % 3 == 0:
            rank.read_in_turns(1 + seed % 17, ranks=3)
    for _ in range(rng.randint(1, 8)):
        world.after(rng.uniform(0, 3), strike, world, rng.choice(FAULTS))
    world.run()

    for rank in world.ranks:
        taken = [batch.number if isinstance(batch, PendingBatch) else batch for batch in rank.taken]
        expected = [n if n == rank.fatal else (rank.number, n) for n in range(40)]
        assert (taken == expected) if in_order else (Counter(taken) == Counter(expected)), seed
        assert rank.widest_window <= PREFETCH * sum(pool.size for pool in world.pools), seed
        assert rank.most_held <= rank.widest_window + max(2, rank.widest_window // 2), seed
    return world.counts


def test_every_batch_comes_once_in_order_and_within_the_memory_bound():
    counts = sum(map(run_schedule, range(SCHEDULES)), Counter())
    assert min(counts[what] for what in (*FAULTS, "duplicates", "echoes", "losses")) > 100


def test_a_quiet_run_makes_each_batch_once():
    world = World(0)
    pools, rank = [world.add_pool(4), world.add_pool(2, slowness=3)], world.add_rank(2000)
    world.run()
    assert rank.sent == sum(pool.made[rank] for pool in pools) == 2000


@pytest.mark.parametrize("moment", [0.5, 1, 2.4])  # the last is at the end of the epoch
def test_a_frozen_worker_costs_a_few_seconds_once(moment):
    world = World(0)
    pool, rank = world.add_pool(2), world.add_rank(100)
    world.after(moment, lambda: setattr(next(iter(pool.workers.values())), "frozen", True))
    world.run()
    assert world.counts["duplicates"] in (1, 2)
    assert longest_wait(rank) < 3.5
    assert rank.ended < 100 * 0.05 + 5


def test_a_partitioned_pool_costs_a_few_seconds():
    world = World(0)
    pools, rank = [world.add_pool(16), world.add_pool(16)], world.add_rank(20_000)
    world.after(1, lambda: setattr(rank.links[pools[0]], "blocked_until", 1e9))
    world.run(until=30)
    assert longest_wait(rank) < 3.5
    assert len(rank.taken) > 0.5 * 30 * 16 / 0.05


@pytest.mark.parametrize("seconds", [3, 10, 30])
def test_there_is_no_storm_of_duplicates_when_everything_slows_down(seconds):
    world = World(0, jitter=0.3)
    pools, rank = [world.add_pool(8), world.add_pool(8)], world.add_rank(900)
    for pool in pools:
        world.after(1, setattr, pool, "slowness", seconds / 0.05)
    world.run()
    assert rank.ended
    assert world.counts["duplicates"] <= 16  # half a window


def test_batches_that_are_slow_anywhere_soon_cease_to_be_duplicated():
    world = World(0)
    world.add_pool(4)
    world.add_rank(1000, cost=lambda number: 5 if number % 20 == 19 else 0.05)
    world.run()
    assert world.counts["duplicates"] <= 5


@pytest.mark.parametrize(("slowness", "prefetch"), [(1, 2), (2, 2), (3, 2), (6, 4)])
def test_work_goes_to_pools_in_proportion_to_their_speed(slowness, prefetch):
    world = World(0, prefetch=prefetch)
    fast, slow, rank = world.add_pool(4), world.add_pool(4, slowness), world.add_rank(4000)
    world.run()
    assert slow.made[rank] / 4000 == pytest.approx(1 / (1 + slowness), rel=0.35)
    assert 4000 / rank.ended > 0.8 * (4 + 4 / slowness) / 0.05
    assert fast.made[rank] + slow.made[rank] == 4000


@pytest.mark.parametrize("slowness", [10, 100])
def test_a_very_slow_pool_hardly_slows_the_loop_and_is_used_again_when_it_recovers(slowness):
    world = World(0)
    _, slow, rank = world.add_pool(4), world.add_pool(4, slowness), world.add_rank(10**6)
    world.run(until=300)
    assert len(rank.taken) > 0.9 * 300 * 4 / 0.05
    slow.slowness = 1
    world.run(until=500)
    before = len(rank.taken)
    world.run(until=520)
    assert len(rank.taken) - before > 0.9 * 20 * 8 / 0.05


@pytest.mark.parametrize("other_cost", [0.05, 0.5, 2])
def test_jobs_get_like_parts_of_the_workers_time(other_cost):
    world = World(0)
    pool = world.add_pool(8)
    light, heavy = world.add_rank(10**6, 0.05), world.add_rank(10**6, other_cost)
    world.run(until=100)
    assert pool.busy_seconds[light] == pytest.approx(pool.busy_seconds[heavy], rel=0.35)
    assert pool.busy_seconds.total() > 0.9 * 8 * 100


def test_stalled_ranks_delay_no_other_and_hold_little():
    world = World(0)
    pool = world.add_pool(8)
    busy, *stalled = (world.add_rank(10**6) for _ in range(8))
    for rank in stalled:
        rank.paused_until = 3600
    world.run(until=100)
    assert len(busy.taken) > 0.9 * 8 * 100 / 0.05
    assert all(pool.made[rank] <= 1 + PREFETCH * 8 for rank in stalled)


def test_many_ranks_together_ask_for_about_one_window():
    world = World(0)
    for _ in range(4):
        world.add_pool(16)
    ranks = [world.add_rank(10**6, 0.2) for _ in range(16)]
    world.run(until=20)
    assert sum(rank.scheduler.window for rank in ranks) == PREFETCH * 64
    assert min(len(rank.taken) for rank in ranks) > 0.75 * 20 * 4 / 0.2


@pytest.mark.parametrize("workers", [1, 2, 8])
def test_a_batch_that_hangs_every_worker_is_given_up(workers):
    world = World(0)
    world.add_pool(workers)
    rank = world.add_rank(30, cost=lambda number: 1e9 if number == 9 else 0.05)
    world.run()
    assert [(b.number, b.crashes) for b in rank.taken if isinstance(b, PendingBatch)] == [
        (9, MAX_CRASHES)
    ]
    assert rank.ended < MAX_CRASHES * (HANG_SECONDS + 3)


def test_a_schedule_depends_on_its_seed_alone():
    first = run_schedule(7)
    random.seed(1)
    assert run_schedule(7) == first
