import itertools
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

from zmqloader import ShardSampler, ZmqLoader, ZmqLoaderError
from zmqloader._trainer.sampler.order import permute

lengths = st.integers(0, 8) | st.integers(0, 200)
worlds = st.integers(1, 9)
orders = st.fixed_dictionaries(
    {
        "shuffle": st.booleans(),
        "seed": st.integers(-5, 2**70),
        "even": st.booleans(),
        "block_size": st.none() | st.integers(1, 20),
        "open_blocks": st.integers(1, 4),
    }
)


def samplers(length, world, **order):
    return [ShardSampler(range(length), rank=r, world_size=world, **order) for r in range(world)]


def assert_covers(seen, length, padding):
    assert set(seen) == set(range(length))
    assert len(seen) == length + padding


@settings(max_examples=200)
@given(lengths, worlds, orders)
def test_the_ranks_cover_each_sample_once_but_for_padding(length, world, order):
    ranks = samplers(length, world, **order)
    shares = list(map(list, ranks))
    assert list(map(len, shares)) == list(map(len, ranks))
    assert max(map(len, shares)) - min(map(len, shares)) <= (not order["even"])
    assert_covers(list(itertools.chain(*shares)), length, -length % world * order["even"])


@settings(max_examples=120)
@given(
    lengths,
    orders,
    st.lists(st.tuples(worlds, st.integers(1, 7)), min_size=2, max_size=4),
    st.data(),
)
def test_any_ranks_state_resumes_on_any_world_size(length, order, restarts, data):
    seen, state, left = [], None, length
    for number, (world, batch_size) in enumerate(restarts, 1):
        loaders = [
            ZmqLoader(range(length), batch_size, sampler=s)
            for s in samplers(length, world, **order)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        most = -(-left // (world * batch_size))
        steps = most if number == len(restarts) else data.draw(st.integers(0, most))
        taken = [list(itertools.islice(loader, steps)) for loader in loaders]
        seen += [index for batches in taken for batch in batches for index in batch.tolist()]
        if order["even"]:
            assert set(map(len, taken)) == {steps}
        if steps == most:
            return assert_covers(seen, length, -left % world * order["even"])
        left -= steps * world * batch_size
        state = data.draw(st.sampled_from(loaders)).state_dict()


@settings(max_examples=60)
@given(lengths, worlds, orders, st.integers(1, 7), st.integers(0, 30), st.data())
def test_on_the_same_world_size_the_batches_are_the_same(length, world, order, size, steps, data):
    def loader(rank):
        return ZmqLoader(range(length), size, sampler=samplers(length, world, **order)[rank])

    saver, other = (data.draw(st.integers(0, world - 1)) for _ in "12")
    first, whole, resumed = loader(saver), loader(other), loader(other)
    expected = [[batch.tolist() for batch in whole] for _ in range(3)]
    list(first)
    steps = len(list(itertools.islice(first, min(steps, len(first)))))
    resumed.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in resumed] == expected[1][steps:]
    assert [batch.tolist() for batch in resumed] == expected[2]


def test_the_epoch_advances_by_itself_until_it_is_set():
    sampler = ShardSampler(range(50))
    epochs = [list(sampler) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    sampler.set_epoch(1)
    assert list(sampler) == list(sampler) == epochs[1]
    for kind, workers in (DataLoader, 1), (ZmqLoader, 1), (ZmqLoader, 0):
        loader = kind(range(50), None, sampler=ShardSampler(range(50)), num_workers=workers)
        assert [list(loader) for _ in range(3)] == epochs


def test_the_rank_is_looked_up_when_it_is_needed(monkeypatch):
    sampler = ShardSampler(range(10), shuffle=False)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert (list(sampler), len(sampler), sampler.num_replicas) == ([2, 5, 8, 1], 4, 3)
    with pytest.raises(ValueError, match="no rank 3 in a world of size 3"):
        ShardSampler(range(10), rank=3, world_size=3)
    with pytest.raises(ValueError, match="block_size must be at least 1"):
        ShardSampler(range(10), block_size=0)


@pytest.mark.parametrize("block_size", [None, 1000])
def test_a_trillion_samples_need_no_list(block_size):
    def loader():
        sampler = ShardSampler(range(10**12), rank=5, world_size=8, block_size=block_size)
        return ZmqLoader(range(10**12), 4096, sampler=sampler)

    first, resumed = loader(), loader()
    batches = iter(first)
    indices = next(batches).numpy()
    assert len(set(indices)) == 4096
    assert 0.4e12 < indices.mean() < 0.6e12
    resumed.load_state_dict(first.state_dict())
    assert next(iter(resumed)).tolist() == next(batches).tolist()


@pytest.mark.parametrize("length", [3, 5, 17])
def test_each_sample_is_as_likely_in_each_place(length):
    sampler = ShardSampler(range(length))
    counts = Counter(pair for _ in range(60 * length) for pair in enumerate(sampler))
    observed = np.array(
        [counts[place, index] for place in range(length) for index in range(length)]
    )
    freedom = (length - 1) ** 2
    assert ((observed - 60) ** 2 / 60).sum() < freedom + 6 * (2 * freedom) ** 0.5


def test_neighbours_do_not_stay_together():
    order = np.array(list(ShardSampler(range(100_000))))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.02
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.02


def test_block_shuffle_keeps_each_rank_to_few_blocks_of_its_own():
    ranks = samplers(40_050, 4, block_size=100, open_blocks=8)
    blocks = [np.array(list(sampler)) // 100 for sampler in ranks]
    owners = Counter(block for share in blocks for block in set(share))
    assert sum(count > 1 for count in owners.values()) <= 6  # where two ranks meet, and padding
    for share in blocks:
        in_use = [len(set(share[start : start + 200])) for start in range(0, 9800, 200)]
        assert min(in_use) >= 7
        assert max(in_use) <= 18  # where two windows meet
    assert set(np.array(list(ranks[0])) // 100) != set(blocks[0])


def test_the_order_never_changes():
    """Saved states count positions in it."""
    assert list(ShardSampler(range(10), seed=3)) == [3, 6, 8, 0, 5, 9, 1, 7, 2, 4]
    assert list(samplers(23, 2, block_size=3, open_blocks=2)[1]) == [
        6,
        7,
        8,
        3,
        5,
        4,
        22,
        11,
        21,
        10,
        9,
        20,
    ]
    assert next(iter(ShardSampler(range(10**10), seed=1))) == 794_443_069


def test_another_order_is_refused():
    first = ZmqLoader(range(9), 2, sampler=ShardSampler(range(9), seed=1))
    next(iter(first))
    second = ZmqLoader(range(9), 2, sampler=ShardSampler(range(9), seed=2))
    with pytest.raises(ZmqLoaderError, match="seed was 1 and is now 2"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("workers", [0, 1])
def test_forgetting_set_epoch_warns_once(workers):
    def warnings_of(sampler, set_epoch):
        loader = ZmqLoader(range(20), 4, sampler=sampler, num_workers=workers)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            next(iter(loader))  # a look at one batch is no epoch
            for epoch in range(3):
                if set_epoch:
                    sampler.set_epoch(epoch)
                for _ in loader:
                    pass
        return [warning for warning in caught if "set_epoch" in str(warning.message)]

    (warning,) = warnings_of(DistributedSampler(range(20), 2, 0), False)
    assert warning.filename == __file__
    assert not warnings_of(DistributedSampler(range(20), 2, 0), True)
    assert not warnings_of(DistributedSampler(range(20), 2, 0, shuffle=False), False)
    assert not warnings_of(ShardSampler(range(20)), False)


@pytest.mark.parametrize("length", [1, 2, 16, 17, 4097, 10**7, 2**28])
@pytest.mark.parametrize("key", [0, 2**64 - 1])
def test_the_tables_give_the_order_that_the_arithmetic_does(length, key):
    positions = np.arange(max(0, length - 500), length)
    expected = permute(positions, np.full(len(positions), length), np.uint64(key))
    assert np.array_equal(permute(positions, length, key), expected)
