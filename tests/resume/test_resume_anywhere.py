"""A run that is stopped and resumed at random points gets each sample exactly once in an epoch."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resuming import seed_all, through_a_file
from support import DEADLINE
from torch.utils.data import IterableDataset, get_worker_info

from zmqloader import ZmqLoader

EPOCHS = 3

pytestmark = pytest.mark.filterwarnings("ignore:under seeding='worker'", "ignore:This DataLoader")


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def share(self):
        """Return this worker's samples. The first worker has the most."""
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return [n for n in range(self.length) if n % (workers + 1) % workers == worker]


class Buffered(Stream):
    """Has no state, and shuffles through a buffer with a global generator."""

    def __iter__(self):
        buffer = []
        for value in self.share():
            buffer.append(value)
            if len(buffer) == 3:
                yield buffer.pop(random.randrange(3))
        yield from buffer


class Counting(Stream):
    """Has no state, and shuffles by the number of epochs that it has begun."""

    def __init__(self, length):
        self.length, self.epoch = length, 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(self.share(), len(self.share())))


class Continuing(Stream):
    """Has a state, and goes on from it until it runs out."""

    rounds = given = 0

    def __iter__(self):
        order = random.Random(self.rounds).sample(self.share(), len(self.share()))
        for value in order[self.given :]:
            self.given += 1
            yield value
        self.rounds, self.given = self.rounds + 1, 0

    def state_dict(self):
        return {"rounds": self.rounds, "given": self.given}

    def load_state_dict(self, state):
        self.rounds, self.given = state["rounds"], state["given"]


class Restarting(Stream):
    """Has a state, which applies only to the next iter()."""

    given = start = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        for value in self.share()[self.given :]:
            self.given += 1
            yield value

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


KINDS = {
    "batch": lambda length: {"dataset": range(length), "shuffle": True},
    "sample": lambda length: {"dataset": range(length), "shuffle": True, "seeding": "sample"},
    "worker": lambda length: {"dataset": range(length), "shuffle": True, "seeding": "worker"},
    "buffered": lambda length: {"dataset": Buffered(length)},
    "counting": lambda length: {"dataset": Counting(length)},
    "continuing": lambda length: {"dataset": Continuing(length)},
    "restarting": lambda length: {"dataset": Restarting(length)},
}


def moments(loader, epochs):
    """Add each batch's samples to `epochs`, and yield whenever a checkpoint might be saved."""
    yield
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        batches = iter(loader)
        yield
        for batch in batches:
            epochs[epoch] += batch.tolist()
            yield
        yield


def run(make, stops):
    """Return each epoch's samples. Each stop is the number of moments that one loader lasts."""
    epochs, state = [[] for _ in range(EPOCHS)], None
    for number, stop in enumerate([*stops, None]):
        seed_all(number)
        with make() as loader:
            if state is not None:
                loader.load_state_dict(state)
            for moment, _ in enumerate(moments(loader, epochs)):
                if moment == stop:
                    break
            state = through_a_file(loader.state_dict())
    return epochs


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(
    length=st.integers(1, 14),
    batch_size=st.integers(1, 4),
    workers=st.integers(0, 3),
    in_order=st.booleans(),
    persistent=st.booleans(),
    stops=st.lists(st.integers(0, 7), min_size=2, max_size=5),
)
def test_each_sample_comes_once(kind, length, batch_size, workers, in_order, persistent, stops):
    def make():
        return ZmqLoader(
            **KINDS[kind](length),
            batch_size=batch_size,
            num_workers=workers,
            in_order=in_order,
            persistent_workers=persistent and workers > 0,
            timeout=DEADLINE if workers else 0,
        )

    epochs = run(make, stops)
    assert list(map(sorted, epochs)) == [list(range(length))] * EPOCHS
    if in_order or not workers:
        assert epochs == run(make, [])
