"""Batches that read the same blocks stay on one pool, unless that would slow the loop down."""

import itertools

import pytest
from simulation import World


def run(pools, ranks, batches, turn, step=0.0, store_share=0.0, trouble=None):
    """Return how often each turn is fetched on average, and the ranks. No `turn` means no homes."""
    world = World(0)
    for _ in range(pools):
        world.add_pool(8)
    for _ in range(ranks):
        rank = world.add_rank(batches, step=step)
        if turn:
            rank.read_in_turns(turn, ranks, store_share)
    if trouble:
        trouble(world)
    world.run()
    assert all(len(rank.taken) == batches for rank in world.ranks)
    fetches = turn and sum(len(rank.fetches) for rank in world.ranks) / (ranks * batches / turn)
    return fetches, world.ranks


def seconds_of(ranks):
    return max(rank.ended for rank in ranks)


@pytest.mark.parametrize(
    ("pools", "ranks", "turn", "step"),
    [(2, 2, 100, 0), (2, 4, 100, 0), (4, 2, 4, 0), (3, 1, 4, 0), (3, 1, 100, 0.01)],
    ids=[
        "a pool for each rank",
        "two ranks on each",
        "two for each",
        "short turns",
        "one pool is enough",
    ],
)
def test_each_turn_is_fetched_once_at_no_cost(pools, ranks, turn, step):
    fetches, with_homes = run(pools, ranks, 2000, turn, step)
    assert fetches == 1
    assert seconds_of(with_homes) < 1.15 * seconds_of(run(pools, ranks, 2000, 0, step)[1])


def test_idle_pools_join_in_while_the_loop_waits_for_workers():
    _, ranks = run(4, 1, 12_000, 500)
    assert ranks[0].homes.width == 4
    assert seconds_of(ranks) < seconds_of(run(4, 1, 12_000, 0)[1]) + 10


def test_they_leave_again_once_it_does_not():
    def slow_down_the_loop(world):
        world.after(10, setattr, world.ranks[0], "step", 0.1)

    _, (rank,) = run(2, 1, 3500, 100, trouble=slow_down_the_loop)
    assert len(rank.fetches) > 35
    assert rank.homes.width == 1


def test_they_do_not_join_in_while_it_waits_for_the_server():
    assert run(2, 1, 3000, 500, store_share=0.9)[0] == 1


@pytest.mark.parametrize("moment", [0, 1])
@pytest.mark.parametrize("fault", ["partition", "slowness", "death"])
def test_a_home_that_fails_costs_a_few_seconds(fault, moment):
    def strike(world):
        pool, rank = world.pools[0], world.ranks[0]
        action = {
            "partition": lambda: setattr(rank.links[pool], "blocked_until", 1e9),
            "slowness": lambda: setattr(pool, "slowness", 1000),
            "death": pool.kill,
        }[fault]
        rank.homes.of = lambda _: [link for link in rank.scheduler.sources if link.pool is pool]
        world.after(moment + 0.01, action)

    _, (rank,) = run(2, 1, 1000, 1000, trouble=strike)
    assert max(b - a for a, b in itertools.pairwise([0, *rank.times])) < 9
    assert rank.ended < 1000 * 0.05 / 8 + 15
