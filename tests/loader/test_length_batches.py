"""These tests check LengthBatchSampler's batches, and resume a loader that uses it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from zmqloader import LengthBatchSampler, ZmqLoader, ZmqLoaderError

LENGTHS = np.random.default_rng(0).lognormal(1.5, 0.5, 2000).clip(0, 20)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.floats(0, 10), max_size=60), st.integers(10, 50), st.integers(1, 7))
def test_ranks_take_equal_steps_through_every_sample_within_the_limit(lengths, most, ranks):
    samplers = [LengthBatchSampler(lengths, most, rank=r, world_size=ranks) for r in range(ranks)]
    for _ in range(2):
        by_rank = list(map(list, samplers))
        assert {len(batches) for batches in by_rank} == set(map(len, samplers))
        assert len(set(map(len, samplers))) == 1
        batches = [batch for own in by_rank for batch in own]
        assert all(len(b) * max(lengths[i] for i in b) <= most + 1e-9 for b in batches)
        taken = sorted(index for batch in batches for index in batch)
        assert set(taken) == set(range(len(lengths)))
        assert len(taken) == max(len(lengths), len(batches))


def test_batches_are_full_need_little_padding_and_differ_between_epochs():
    sampler = LengthBatchSampler(LENGTHS, 100)
    first, second = list(sampler), list(sampler)
    padded = sum(len(batch) * LENGTHS[batch].max() for batch in first)
    assert LENGTHS.sum() > 0.93 * padded > 0.85 * 100 * len(first)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 3
    assert abs(np.corrcoef(range(len(first)), list(map(len, first)))[0, 1]) < 0.3
    sampler.set_epoch(0)
    assert list(sampler) == list(sampler) == first
    assert list(LengthBatchSampler(LENGTHS, 100, seed=1)) != first


def test_without_shuffling_the_longest_come_first():
    assert list(LengthBatchSampler([1, 4, 2, 4, 2], 8, shuffle=False)) == [[1, 3], [2, 4, 0]]


def loader(kind=ZmqLoader, most=60, **options):
    sampler = LengthBatchSampler(LENGTHS[:200], most, rank=1, world_size=2)
    return kind(range(200), batch_sampler=sampler, collate_fn=list, **options)


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("stop", [3, None])
def test_a_loader_resumes_and_goes_on_to_the_next_epoch(sets_epoch, stop):
    def epoch(loader, number):
        if sets_epoch:
            loader.batch_sampler.set_epoch(number)
        return iter(loader)

    plain = loader(DataLoader, num_workers=1)
    expected = [list(epoch(plain, number)) for number in range(4)]
    first = loader(num_workers=2)
    assert list(epoch(first, 0)) == expected[0]
    batches = epoch(first, 1)
    taken = [next(batches) for _ in range(stop)] if stop else list(batches)
    second = loader(num_workers=1)
    second.load_state_dict(first.state_dict())
    assert taken + (list(epoch(second, 1)) if stop else []) == expected[1]
    assert [list(epoch(second, number)) for number in (2, 3)] == expected[2:]


def test_a_state_is_refused_with_another_limit():
    first, second = loader(), loader(most=70)
    next(batches := iter(first))
    with pytest.raises((ZmqLoaderError, ValueError), match="sampler"):
        second.load_state_dict(first.state_dict())
        next(iter(second))
    del batches


@pytest.mark.parametrize(
    ("lengths", "most", "message"),
    [([1, 9, 7], 5, "2 samples.*sample 1"), ([1, np.nan], 5, "one number"), ([1], 0, "above 0")],
)
def test_mistakes_are_named(lengths, most, message):
    with pytest.raises(ValueError, match=message):
        LengthBatchSampler(lengths, most)
