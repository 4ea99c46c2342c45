"""An IterableDataset resumes where each worker's copy of it had got to."""

import itertools
import random

import numpy as np
import pytest
import torch
from resuming import assert_resumes
from torch.utils.data import IterableDataset, get_worker_info

from zmqloader import ZmqLoader, ZmqLoaderError
from zmqloader._fetch import streams


def my_samples():
    """Return this worker's samples.

    The workers' lengths differ: one ends on a full batch of 2, and one has only a short batch.
    """
    info = get_worker_info()
    return range(7) if info is None else [range(4), range(10, 17), range(20, 21)][info.id]


class Rewinding(IterableDataset):
    """Has a state, and goes on to its next epoch by itself as it runs out."""

    def __init__(self):
        self.rounds = self.next = 0
        self.own = np.random.default_rng(0)

    def __iter__(self):
        for value in my_samples()[self.next :]:
            self.next += 1
            yield value, self.rounds, random.random(), torch.rand(()), self.own.random()
        self.rounds, self.next = self.rounds + 1, 0

    def state_dict(self):
        return {"rounds": self.rounds, "next": self.next}

    def load_state_dict(self, state):
        self.rounds, self.next = state["rounds"], state["next"]


class Reader:
    """An iterator that has a state."""

    position = 0

    def __next__(self):
        if self.position == len(my_samples()):
            raise StopIteration
        self.position += 1
        return my_samples()[self.position - 1], np.random.random()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class WithReader(IterableDataset):
    """Only its iterator has a state."""

    def __iter__(self):
        return Reader()


class Stateless(IterableDataset):
    """Neither it nor its iterator has a state."""

    def __iter__(self):
        return ((value, random.random()) for value in my_samples())


@pytest.mark.parametrize("kind", [Rewinding, WithReader])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"drop_last": True},
        {"num_workers": 3},
        {"num_workers": 3, "persistent_workers": True},
        {"num_workers": 2, "persistent_workers": True, "drop_last": True, "device": "cpu"},
    ],
    ids=str,
)
def test_from_every_position_the_rest_of_the_run_is_the_same(kind, arguments):
    assert len(assert_resumes(lambda: ZmqLoader(kind(), 2, **arguments), {}, {})) >= 6


def midway(loader):
    """Take two batches, and return the loader's state."""
    list(itertools.islice(loader, 2))
    return loader.state_dict()


def test_num_workers_must_not_change():
    state = midway(ZmqLoader(Rewinding(), 2, num_workers=2))
    with pytest.raises(ZmqLoaderError, match="num_workers was 2 and is now 3"):
        ZmqLoader(Rewinding(), 2, num_workers=3).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 2])
def test_without_a_state_it_resumes_only_between_epochs(workers):
    first, second = (ZmqLoader(Stateless(), 2, num_workers=workers) for _ in "12")
    with pytest.raises(ZmqLoaderError, match="neither the IterableDataset nor its iterator"):
        second.load_state_dict(midway(first))
    list(first)
    state, expected = first.state_dict(), [draws.tolist() for _, draws in first]
    second.load_state_dict(state)
    assert [draws.tolist() for _, draws in second] == expected


def test_a_state_dict_that_raises_does_not_stop_training():
    class Broken(Rewinding):
        def state_dict(self):
            raise NotImplementedError

    loader = ZmqLoader(Broken(), 2, num_workers=1)
    with pytest.warns(UserWarning, match="raised NotImplementedError"):
        state = midway(loader)
    with pytest.raises(ZmqLoaderError, match="raised NotImplementedError"):
        loader.load_state_dict(state)


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_state_that_is_slow_to_save_is_saved_less_often(monkeypatch, tmp_path, arguments):
    class Counted(Rewinding):
        def state_dict(self):
            with (tmp_path / "saves").open("a") as log:
                log.write(".")
            return super().state_dict()

    monkeypatch.setattr(streams, "_CHEAP_SECONDS", -1)
    monkeypatch.setattr(streams, "_MAX_TIME_FRACTION", 1e-12)
    assert len(list(ZmqLoader(Counted(), 1, **arguments))) >= 7
    assert len((tmp_path / "saves").read_text()) == arguments.get("num_workers", 1)
    assert_resumes(lambda: ZmqLoader(Rewinding(), 2, **arguments), {}, {})
