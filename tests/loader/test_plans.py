"""What is fetched ahead, and the advice on orders. tests/cloud/test_training.py has a server."""

import re

import humanfriendly
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset

from zmqloader import ShardSampler, StoreDataset, pack
from zmqloader._fetch.stores import StoreMap
from zmqloader._store.folders import DEFAULT_CACHE
from zmqloader._store.read_ahead import RemoteStore
from zmqloader._trainer.ahead.advice import advise
from zmqloader._trainer.ahead.footprint import Footprint
from zmqloader._trainer.ahead.plan import Plan


def flat(runs):
    return [index for start, stop in runs for index in range(start, stop)]


def footprint_of(count, sample_bytes):
    store = RemoteStore("s3://bucket/a", count * sample_bytes, count, DEFAULT_CACHE)
    return Footprint(store, store.size, sample_bytes, sample_bytes, False, True)


def route_of(dataset, world=1, **options):
    return ShardSampler(dataset, rank=0, world_size=world, **options)._route(0, 0, world)


@settings(max_examples=40)
@given(st.integers(4, 300), st.integers(1, 4), st.integers(1, 20), st.integers(1, 4))
def test_a_route_has_the_samples_of_each_window(length, world, block_size, open_blocks):
    options = {"block_size": block_size, "open_blocks": open_blocks, "even": False}
    sampler = ShardSampler(range(length), rank=world - 1, world_size=world, **options)
    route, order = sampler._route(0, 0, world), list(sampler)
    assert route.end == len(order)
    for start in range(0, route.end, route.window):
        stop = start + route.window
        assert sorted(flat(route.runs(start, stop))) == sorted(order[start:stop])


@pytest.mark.parametrize("epoch", [0, 1, 2])
def test_a_mixtures_route_is_never_more_than_a_window_late(epoch):
    dataset = ConcatDataset([range(9000), range(2500)])
    options = {"weights": (3, 1), "epoch_size": 8000, "block_size": 50, "open_blocks": 8}
    sampler = ShardSampler(dataset, rank=1, world_size=2, **options)
    sampler.set_epoch(epoch)
    route, order = sampler._route(epoch, 0, 2), list(sampler)
    told = []
    for start in range(0, route.end, 100):
        told += flat(route.runs(start, start + 100))
        assert set(order[: max(0, start - route.window)]) <= set(told)
    assert sorted(told) == sorted(order)


def test_each_host_is_told_its_own_turns_once_and_no_more_than_fits():
    route = route_of(range(100_000), block_size=500, open_blocks=8)
    plan, room = Plan(footprint_of(100_000, 4000), route, 50, 0, 1), 60e6
    told = {0: [], 1: []}
    for batch in range(2000):
        for host, indices in told.items():
            runs = plan.due(host, room, range(batch, batch + 4), lambda turn: [turn % 2])
            indices += flat(zip(runs[::2], runs[1::2], strict=True))
        ahead = sum(map(len, told.values())) - batch * 50
        assert min(route.window, 100_000 - batch * 50) <= ahead <= room / 2 / 4000
    assert sorted(told[0] + told[1]) == list(range(100_000))
    order = np.reshape(list(ShardSampler(range(100_000), block_size=500, open_blocks=8)), (-1, 50))
    own = [set(told[0]), set(told[1])]
    strays = sum(len(set(batch) - own[plan.turn_of(n) % 2]) for n, batch in enumerate(order))
    assert strays < 200


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner, self.itself, self.other = inner, self, Subset(inner, [0])

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def test_stores_are_found_behind_other_datasets(tmp_path):
    pack(list(range(10)), tmp_path / "store")
    a, b = StoreDataset(tmp_path / "store"), StoreDataset(tmp_path / "store")
    parts = [Subset(a, torch.tensor([7, 3])), range(5), Wrapper(Subset(b, range(4, 10)))]
    dataset = Subset(ConcatDataset(parts), [12, 0, 3, 7, 1])
    found = [(store, own.tolist()) for store, own in StoreMap(dataset).locate(range(5))]
    assert found == [(a, [7, 3]), (b, [9, 4])]
    assert [store for store, _ in StoreMap(StackDataset(x=a, y=b)).locate([1])] == [a, b]
    assert not StoreMap(ConcatDataset([range(3)])).has_stores


@settings(max_examples=200)
@given(
    st.sampled_from([100, 2048, 110_000, 3_000_000]),
    st.sampled_from([10**7, 10**9, 10**11]),
    st.sampled_from([1, 8]),
    st.none() | st.sampled_from([1, 64, 10**6]),
)
def test_following_the_advice_ends_the_warning(sample_bytes, limit, ranks, block_size):
    count = 10**13 // sample_bytes
    footprint = footprint_of(count, sample_bytes)
    text = advise(footprint, route_of(range(count), ranks, block_size=block_size), limit, ranks)
    if block_size is None:
        assert ("a full shuffle" in text) == (sample_bytes < 10**6)
    if text:
        size, open_blocks = map(int, re.search(r"size=(\d+), open_blocks=(\d+)", text).groups())
        *larger, whole = map(humanfriendly.parse_size, re.findall(r'cache_limit="(.*?)"', text))
        route = route_of(range(count), ranks, block_size=size, open_blocks=open_blocks)
        assert not advise(footprint, route, larger[0] if larger else limit, ranks)
        assert not advise(footprint, None, whole, ranks)
