"""The same seeds give the batches that they gave in release 0.1.0."""

import pytest
from released_scenarios import SEEDED, SEEDED_BY_WORKER, orders, recorded, run, seed_all

BATCHES = recorded("batches.json")


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("name", BATCHES["seeded"])
def test_batches_seeded_one_by_one(name, num_workers):
    seed_all(0)
    assert run(SEEDED[name](num_workers=num_workers)) == BATCHES["seeded"][name]


@pytest.mark.parametrize("name", BATCHES["by_worker"])
def test_batches_seeded_by_worker(name):
    seed_all(0)
    assert run(SEEDED_BY_WORKER[name]()) == BATCHES["by_worker"][name]


def test_rank_and_world_size_choose_the_shard_and_the_seeds(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    seed_all(0)
    assert run(SEEDED["shard"]()) == BATCHES["rank_1_of_2"]


@pytest.mark.parametrize("name", BATCHES["orders"])
def test_shard_sampler_orders(name):
    assert orders(name) == BATCHES["orders"][name]
