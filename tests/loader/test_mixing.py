"""ShardSampler with weights and epoch_size."""

import bisect
import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import Computed
from torch.utils.data import ConcatDataset

from zmqloader import ShardSampler, ZmqLoader, ZmqLoaderError


def joined(*lengths):
    return ConcatDataset([range(length) for length in lengths])


def by_dataset(dataset, indices):
    parts = [[] for _ in dataset.datasets]
    for index in indices:
        parts[bisect.bisect_right(dataset.cumulative_sizes, index)].append(index)
    return parts


def by_position(ranks):
    return [one for step in itertools.zip_longest(*ranks) for one in step if one is not None]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 90), st.integers(0, 5)), min_size=1, max_size=6).filter(
        lambda parts: any(weight for _, weight in parts)
    ),
    st.integers(1, 300),
    st.integers(1, 5),
    st.fixed_dictionaries({"shuffle": st.booleans(), "block_size": st.none() | st.integers(1, 4)}),
)
def test_proportions_hold_and_no_sample_repeats_early(parts, size, world, order):
    lengths, weights = zip(*parts, strict=True)
    dataset = joined(*lengths)
    options = {"weights": weights, "epoch_size": size, "even": False, "open_blocks": 2, **order}
    whole = ShardSampler(dataset, **options)
    ranks = [ShardSampler(dataset, rank=r, world_size=world, **options) for r in range(world)]
    drawn = []
    for _ in range(3):
        alone, epoch = list(whole), by_position(ranks)
        assert len(epoch) == len(whole) == size == sum(map(len, ranks))
        # So the world size may change between epochs.
        assert sorted(epoch) == sorted(alone)
        assert epoch == alone or (order["shuffle"] and order["block_size"])
        drawn += epoch
        for part, weight in zip(by_dataset(dataset, drawn), weights, strict=True):
            error = abs(len(part) - len(drawn) * weight / sum(weights))
            assert error < 3 if weight and len(drawn) % sum(weights) else error < 1e-9
    for part, length in zip(by_dataset(dataset, drawn), lengths, strict=True):
        for cycle in (part[at : at + length] for at in range(0, len(part), length)):
            assert len(set(cycle)) == len(cycle)
            assert order["shuffle"] or cycle == sorted(cycle)


@pytest.mark.parametrize(
    "weights",
    [(7, 2, 1), (0.7, 0.2, 0.1), np.array([0.7, 0.2, 0.1]), torch.tensor([0.7, 0.2, 0.1])],
)
def test_each_epoch_is_in_exact_proportion(weights):
    dataset = joined(50, 1000, 3)
    sampler = ShardSampler(dataset, weights=weights, epoch_size=1000)
    for epoch in 0, 1, 10**6:
        sampler.set_epoch(epoch)
        assert list(map(len, by_dataset(dataset, sampler))) == [700, 200, 100]


def test_the_order_is_random_and_every_rank_gets_every_dataset():
    dataset = joined(40, 40)
    sampler = ShardSampler(dataset, weights=(1, 1), epoch_size=4000, rank=0, world_size=2)
    assert all(900 < len(part) < 1100 for part in by_dataset(dataset, sampler))
    orders = [ShardSampler(dataset, weights=(1, 1), seed=seed) for seed in (0, 1)]
    cycles = [part for one in orders * 2 for part in by_dataset(dataset, one)]
    assert len({tuple(index % 40 for index in cycle) for cycle in cycles}) == 8


def test_under_block_shuffle_each_rank_has_its_own_blocks_and_few_are_open():
    dataset = joined(40_000, 9_600)
    options = {"weights": (3, 1), "epoch_size": 30_001, "block_size": 100, "open_blocks": 8}
    samplers = [ShardSampler(dataset, rank=r, world_size=3, **options) for r in range(3)]
    for _ in range(3):
        ranks = np.array([list(sampler)[:10_000] for sampler in samplers])
        # An epoch has 300 blocks' worth. Only those at the ends of a lane are shared.
        assert sum(len(set(rank // 100)) for rank in ranks) < 330
        assert all(4 < len(set(batch // 100)) < 24 for batch in ranks.reshape(-1, 100))
        from_first = (ranks < 40_000).sum(axis=0)
        assert np.isin(from_first, (1, 2)).mean() > 0.5  # The ranks do not move in step.


def test_epoch_size_alone_goes_through_any_dataset_in_pieces():
    sampler = ShardSampler(range(30), epoch_size=10)
    assert sorted([*sampler, *sampler, *sampler]) == list(range(30))


def test_a_huge_epoch_starts_at_once():
    sampler = ShardSampler(joined(10**11, 10), weights=(1e-3, 3e-9), epoch_size=10**12)
    sampler.set_epoch(1000)
    assert len(set(itertools.islice(sampler, 1000))) == 1000


def noisy(start, length):
    return Computed(length, lambda index: np.array([start + index, random.random()]))


def loader_of(batch_size, weights=(3, 1), **place):
    torch.manual_seed(0)
    dataset = ConcatDataset([noisy(0, 7), noisy(7, 50)])
    sampler = ShardSampler(dataset, weights=weights, epoch_size=40, **place)
    return ZmqLoader(dataset, batch_size, sampler=sampler, seeding="sample")


def rows(batches):
    return [tuple(row) for batch in batches for row in batch.tolist()]


def test_a_block_shuffled_mixture_resumes_on_another_world_size():
    first, second = (loader_of(5, rank=rank, world_size=2, block_size=3) for rank in range(2))
    next(batches := iter(first))
    ranks = [loader_of(2, rank=rank, world_size=3, block_size=3) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(first.state_dict())
    expected = by_position([rows(batches), rows(second)[5:]])
    assert by_position(list(map(rows, ranks))) == expected


def test_a_mixture_resumes_on_another_world_size_with_the_same_samples():
    whole = loader_of(4)
    expected = [rows(whole) for _ in range(3)]
    assert max(Counter(index for index, _ in expected[1]).values()) > 3
    assert len({noise for epoch in expected for _, noise in epoch}) == 120

    first = loader_of(5, rank=0, world_size=2)
    list(first)
    next(batches := iter(first))
    next(batches)
    ranks = [loader_of(2, rank=rank, world_size=3) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(first.state_dict())
    rest, last = (by_position(list(map(rows, ranks))) for _ in range(2))
    assert (rest[:20], last[:40]) == (expected[1][20:], expected[2])
    assert len(set(expected[1] + rest[20:])) == 41  # The padding has numbers of its own.

    with pytest.raises(ZmqLoaderError, match="weights was '3:1' and is now '1:1'"):
        loader_of(5, weights=(1, 1), rank=0, world_size=2).load_state_dict(first.state_dict())


def test_a_dataset_of_weight_0_gives_no_replacement():
    dataset = ConcatDataset([Computed(8, lambda index: 1 // (index % 4) * 0), range(1, 100)])
    sampler = ShardSampler(dataset, weights=(1, 0), epoch_size=8)
    assert (
        next(iter(ZmqLoader(dataset, 8, sampler=sampler, on_error="replace"))).tolist() == [0] * 8
    )


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(4), {"weights": (1, 1)}, "datasets of a ConcatDataset, and this is a range"),
        (joined(2, 2), {"weights": [1] * 4}, "4 weights for the 2 datasets"),
        (joined(2, 2), {"weights": (0, 0)}, "not all 0"),
        (joined(2, 2), {"weights": (2, -1)}, "not negative"),
        (joined(2, 2), {"weights": (1, float("nan"))}, "finite"),
        (joined(2, 0), {"weights": (1, 1)}, "dataset 1 of the ConcatDataset is empty"),
        (range(4), {"epoch_size": 0}, "epoch_size must be at least 1"),
        (range(0), {"epoch_size": 3}, "dataset is empty"),
    ],
)
def test_wrong_arguments_are_refused(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ShardSampler(dataset, **options)


@pytest.mark.parametrize("weights", [{0: 1, 1: 2}, {1, 2}, "12"])
def test_weights_must_be_numbers_in_order(weights):
    with pytest.raises(TypeError, match="in the order of the datasets"):
        ShardSampler(ConcatDataset([range(3), range(4)]), weights=weights)
