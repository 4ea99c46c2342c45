"""Under seeding="sample", a sample depends only on the base seed, the epoch and its index."""

import dataclasses
import itertools
import random
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from samples import Computed
from support import DEADLINE, assert_same
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from zmqloader import ShardSampler, ZmqLoader, ZmqLoaderError


class Noisy:
    def __init__(self, length=22, failing=()):
        self.length, self.failing = length, failing
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        drawn = [random.random(), np.random.rand(), torch.rand(()).item(), self.rng.random()]
        if index in self.failing:
            raise OSError("a damaged file")
        return np.array([index, *drawn])


class Together(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Repeating:
    """Deals three copies of each index out to the ranks, for repeated augmentation."""

    def __init__(self, dataset, rank, num_replicas):
        self.length, self.rank, self.num_replicas = len(dataset), rank, num_replicas

    def __len__(self):
        return self.length * 3 // self.num_replicas

    def __iter__(self):
        order = torch.randperm(self.length).repeat_interleave(3).tolist()
        return iter(order[self.rank :: self.num_replicas])


class Slice:
    """Takes its rank's slice when it is made."""

    def __init__(self, dataset, rank, num_replicas):
        self.rank, self.num_replicas = rank, num_replicas
        self.indices = list(range(len(dataset)))[rank::num_replicas]

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self.indices)


class Cursor:
    """Has a state, and gives each index several times."""

    at = 0

    def __iter__(self):
        while self.at < 20:
            self.at += 1
            yield self.at % 3
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def make(dataset, batch_size=4, seed=0, **arguments):
    torch.manual_seed(seed)
    return ZmqLoader(dataset, batch_size, seeding="sample", **arguments)


def rows(batches):
    return [tuple(row) for batch in batches for row in batch.reshape(-1, 5).tolist()]


def two_epochs(loader):
    first = rows(loader)
    torch.rand(len(loader))  # The model uses more random numbers if it takes more steps.
    return first + rows(loader)


def by_position(ranks):
    return [row for step in itertools.zip_longest(*ranks) for row in step if row]


def sharded(dataset, rank, num_replicas):
    return ShardSampler(dataset, rank=rank, world_size=num_replicas)


def assert_no_draw_repeats(samples):
    drawn = [value for row in samples for value in row[1:]]
    assert len(set(drawn)) == len(drawn) > 0


def test_neither_batch_size_nor_workers_matter(anywhere):
    expected = two_epochs(make(Noisy()))
    assert_no_draw_repeats(expected + two_epochs(make(Noisy(), seed=1)))
    assert two_epochs(make(Noisy(), 7, **anywhere)) == expected


def test_nor_do_order_persistence_or_the_way_of_loading():
    expected = two_epochs(make(Noisy()))
    assert two_epochs(make(Noisy(), None)) == expected
    assert two_epochs(make(Together(), 5)) == expected
    assert two_epochs(make(Noisy(), 3, num_workers=2, persistent_workers=True)) == expected
    assert two_epochs(make(Noisy(), sampler=torch.arange(22))) == expected
    assert sorted(two_epochs(make(Noisy(), shuffle=True))) == sorted(expected)


@pytest.mark.parametrize("sampler", [sharded, DistributedSampler, Repeating, Slice])
def test_the_world_size_does_not_matter(sampler, monkeypatch):
    def epoch(world_size, batch_size):
        ranks = []
        for rank in range(world_size):
            monkeypatch.setenv("RANK", str(rank))
            order = sampler(Noisy(), rank=rank, num_replicas=world_size)
            ranks.append(rows(make(Noisy(), batch_size, sampler=order)))
        return by_position(ranks)

    expected = epoch(1, 4)
    for world_size, batch_size in (2, 5), (3, 2), (6, 1):
        samples = epoch(world_size, batch_size)
        assert samples[: len(expected)] == expected
        assert_no_draw_repeats(samples)  # The padding too has numbers of its own.


def test_ranks_that_read_one_shard_agree(monkeypatch):
    def on_rank(rank):
        monkeypatch.setenv("RANK", str(rank))
        return two_epochs(make(Noisy(), sampler=sharded(Noisy(), 1, 2), num_workers=rank))

    assert on_rank(0) == on_rank(1)


def test_a_sampler_that_cannot_be_run_for_other_ranks_gives_a_warning():
    sampler = Repeating(Noisy(), 0, 2)
    sampler.frame = sys._getframe()
    with pytest.warns(UserWarning, match="cannot run the Repeating for the other ranks"):
        assert len(rows(make(Noisy(), sampler=sampler))) == 33


def weighted():
    return WeightedRandomSampler([1, 1, 1], 20)


@pytest.mark.parametrize("sampler", [weighted, Cursor, lambda: Repeating(Noisy(), 1, 2)])
def test_repeats_differ_and_are_resumed_and_replayed(sampler):
    loader = make(Noisy(), sampler=sampler(), num_workers=1)
    batches = iter(loader)
    taken = [next(batches) for _ in range(3)]
    state = loader.state_dict()
    rest = list(batches)
    assert_same(loader.replay(4), rest[1])
    rest += loader
    assert max(Counter(row[0] for row in rows(taken)).values()) > 1
    assert_no_draw_repeats(rows(taken + rest))

    resumed = make(Noisy(), seed=5, sampler=sampler())
    resumed.load_state_dict(state)
    assert_same([*resumed, *resumed], rest)


def test_a_resume_on_another_world_size_is_exact():
    def loaders(world_size, batch_size, seed):
        for rank in range(world_size):
            yield make(Noisy(), batch_size, seed, sampler=sharded(Noisy(), rank, world_size))

    (whole,) = loaders(1, 4, seed=0)
    expected = [rows(whole), rows(whole), rows(whole)]
    first = next(loaders(2, 3, seed=0))
    list(first)
    next(batches := iter(first))
    next(batches)
    ranks = []
    for loader in loaders(3, 2, seed=9):
        loader.load_state_dict(first.state_dict())
        ranks.append([rows(loader), rows(loader)])
    rest, last = map(by_position, zip(*ranks, strict=True))
    assert (rest[:10], last[:22]) == (expected[1][12:], expected[2])
    assert_no_draw_repeats(expected[1] + rest[10:] + last)


def test_collate_fn_is_seeded_from_the_batchs_indices():
    def mixes(batches, **arguments):
        collate = lambda samples: random.random()  # noqa: E731
        return list(make(Noisy(), 1, batch_sampler=batches, collate_fn=collate, **arguments))

    a, b, again = mixes([[0, 1], [2, 3], [0, 1]])
    assert len({a, b, again}) == 3
    assert mixes([[2, 3], [0, 1]], num_workers=2) == [b, a]


@pytest.mark.parametrize("kind", [Noisy, Together])
def test_a_replacement_does_not_depend_on_the_batch(kind):
    expected = rows(make(Noisy(failing=(3, 4)), on_error="replace"))
    assert not {3, 4} & {row[0] for row in expected}
    assert_no_draw_repeats(expected)
    assert rows(make(kind(failing=(3, 4)), 7, on_error="replace", num_workers=2)) == expected


def test_an_error_gives_the_call_that_replays_a_repeat():
    def report(index):
        if index == 1:
            raise OSError(f"<{random.random()}>")
        return index

    batches = iter(make(Computed(2, report), 2, sampler=[1, 0, 0, 1], num_workers=1))
    for _ in range(2):
        with pytest.raises(OSError) as caught:
            next(batches)
    call = re.search(r"loader\.replay\(.*\)", str(caught.value))[0]
    with pytest.raises(OSError, match=re.search(r"<0\.\d+>", str(caught.value))[0]):
        eval(call, {"loader": make(Computed(2, report), 2, seed=7)})


@dataclasses.dataclass
class Clip:
    video: int


class Plain:
    def __init__(self, video):
        self.video = video


@pytest.mark.parametrize("index", [str, Clip, Plain, lambda n: (np.int64(n), {"size": n / 2})])
def test_an_index_may_be_of_any_type(index):
    dataset = Computed(3, lambda _: random.random())
    drawn = list(make(dataset, None, sampler=[index(n) for n in (0, 1, 2, 0)]))
    assert len(set(drawn)) == 4
    assert list(make(dataset, None, sampler=[index(2), index(0)], num_workers=1)) == drawn[2::-2]


def test_what_cannot_be_seeded_by_sample_is_refused():
    class Whole(Noisy):
        def __getitems__(self, indices):
            return torch.rand(len(indices))

    with pytest.raises(ZmqLoaderError, match=r"__getitems__ must return a list.*seeding='batch'"):
        list(make(Whole(), collate_fn=lambda batch: batch, on_error="replace"))
    with pytest.raises(TypeError, match="cannot tell what <object object"):
        list(make(Computed(1, lambda _: 0), sampler=[object()]))


def test_run_seeds_a_scripts_samples(tmp_path, pool):
    script = """
import random, torch
class Noise:
    __len__ = lambda self: 6
    __getitem__ = lambda self, index: random.random()
for size, workers in (2, 0), (3, 2):
    torch.manual_seed(0)
    print(torch.cat(list(torch.utils.data.DataLoader(Noise(), size, num_workers=workers))).tolist())
"""
    (tmp_path / "train.py").write_text(script)
    command = [sys.executable, "-m", "zmqloader", "run", "--seeding", "sample"]
    command += ["--pools", pool.address, tmp_path / "train.py"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=True)
    expected = torch.cat(list(make(Computed(6, lambda _: random.random())))).tolist()
    assert printed.stdout.splitlines() == [str(expected)] * 2
