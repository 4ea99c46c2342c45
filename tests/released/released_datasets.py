"""The datasets and samplers behind the fixtures of release 0.1.0.

The pickles name this module and its classes, and seeds hash the attribute names. So add to this
file, but rename and change nothing. Every draw is an integer from an algorithm that is stable.
"""

import random
import time
from collections import deque
from functools import partial

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

LIMIT = 1 << 16


def draw(generator):
    if isinstance(generator, random.Random):
        return generator.getrandbits(16)
    if isinstance(generator, np.random.Generator):
        # numpy promises the raw stream, but not what `integers` makes of it.
        return int(generator.bit_generator.random_raw()) % LIMIT
    if isinstance(generator, np.random.RandomState):
        return int(generator.randint(LIMIT))
    return int(torch.randint(LIMIT, (), generator=generator))


def global_draws():
    return [random.getrandbits(16), int(np.random.randint(LIMIT)), int(torch.randint(LIMIT, ()))]


class Draws:
    """Each sample is its index, and a draw from each global generator."""

    def __init__(self, length=12, failing=()):
        self.length = length
        self.failing = failing

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.failing:
            raise ValueError(f"sample {index} is bad")
        return np.array([index, *global_draws()])


class Noise:
    """A transform or a collate function that adds a draw from its own generator."""

    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self, value):
        return [value, draw(self.rng)]

    def method(self):
        return draw(self.rng)


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(0)


class Base:
    inherited = random.Random(0)


MODULE_RNG = random.Random(0)


def from_the_module():
    return draw(MODULE_RNG)


def with_a_closure(rng):
    return lambda: draw(rng)


def with_defaults(first, second):
    return lambda a=first, *, b=second: [draw(a), draw(b)]


class Owner(Base):
    """Owns each kind of generator, and one in each kind of place that the loader searches."""

    of_the_class = random.Random(0)
    computed = property(lambda self, rng=random.Random(0): draw(rng))  # noqa: B008

    def __init__(self):
        self.python = random.Random(0)
        self.numpy = np.random.Generator(np.random.PCG64(0))
        self.legacy = np.random.RandomState(0)
        self.legacy_pcg = np.random.RandomState(np.random.PCG64(0))
        self.torch = torch.Generator()
        self.listed = [random.Random(0), (random.Random(0),), deque([random.Random(0)])]
        self.keyed = {"name": random.Random(0), 7: random.Random(0)}
        self.slotted = Slotted()
        self.transform = Noise()
        self.twice_b = self.twice_a = random.Random(0)
        self.functions = [
            partial(draw, random.Random(0)),
            partial(draw, generator=random.Random(0)),
            partial(random.Random(0).getrandbits, 16),
            Noise().method,
            with_a_closure(random.Random(0)),
            with_defaults(random.Random(0), random.Random(0)),
            from_the_module,
        ]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        generators = [self.python, self.numpy, self.legacy, self.legacy_pcg, self.torch]
        generators += [self.listed[0], self.listed[1][0], self.listed[2][0], *self.keyed.values()]
        generators += [self.slotted.rng, self.twice_b, self.of_the_class, self.inherited]
        calls = [function() for function in self.functions]
        return [self.transform(index), list(map(draw, generators)), calls, self.computed]


def corners(sample):
    """Of an enlarged mask in which all pixels differ. They tell the box and the flip."""
    (mask,) = sample
    return [list(mask.shape), int(mask[0, 0]), int(mask[-1, -1])]


class Cursor:
    """A sampler with a state, which carries its order from one epoch to the next."""

    def __init__(self, length=12):
        self.order = list(range(length))
        self.at = 0

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        while self.at < len(self.order):
            self.at += 1
            yield self.order[self.at - 1]
        self.order, self.at = self.order[1::2] + self.order[::2], 0

    def state_dict(self):
        return {"order": list(self.order), "at": self.at}

    def load_state_dict(self, state):
        self.order, self.at = list(state["order"]), state["at"]


class CursorIterator:
    def __init__(self, length):
        self.left = list(range(length))[::-1]

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(len(self.left) // 2)

    def state_dict(self):
        return {"left": list(self.left)}

    def load_state_dict(self, state):
        self.left = list(state["left"])


class IteratorSampler:
    """A sampler whose iterator has the state."""

    def __len__(self):
        return 12

    def __iter__(self):
        return CursorIterator(12)


class IteratorStream(IterableDataset):
    """An iterable dataset whose iterator has the state."""

    def __iter__(self):
        return CursorIterator(12)


class Stream(IterableDataset):
    """An iterable dataset with a state. Worker 0 has 4 samples, and any other reader has 13."""

    def __init__(self, seconds_to_save=0):
        self.at = 0
        self.rng = np.random.Generator(np.random.PCG64(0))
        self.seconds_to_save = seconds_to_save

    def __iter__(self):
        info = get_worker_info()
        worker = info.id if info else -1
        while self.at < (13 if worker else 4):
            self.at += 1
            yield np.array([worker, self.at, draw(self.rng), *global_draws()])
        self.at = 0

    def __getstate__(self):
        """numpy 1 cannot read the pickle of a generator from numpy 2."""
        return {**vars(self), "rng": self.rng.bit_generator.state}

    def __setstate__(self, state):
        vars(self).update(state, rng=np.random.Generator(np.random.PCG64(0)))
        self.rng.bit_generator.state = state["rng"]

    def state_dict(self):
        busy_until = time.thread_time() + self.seconds_to_save
        while time.thread_time() < busy_until:
            pass
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]
