"""The random generators that a dataset or its transforms own.

Every worker starts with a copy of each, so without reseeding they would all draw the same numbers.
"""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from zmqloader._pool.job import Job
from zmqloader._pool.object_graph import find_objects
from zmqloader._pool.seeding import BatchSeed
from zmqloader._wire.pickling import global_generators


class OwnedGenerators:
    def __init__(self, job: Job) -> None:
        found = find_objects({"dataset": job.dataset, "collate_fn": job.collate_fn}, _is_generator)
        shared = global_generators().values()
        self._by_path = {
            path.encode(errors="backslashreplace"): generator
            for path, generator in found.items()
            if not any(generator is other for other in shared)
        }

    def seed(self, seed: BatchSeed) -> None:
        for path, generator in self._by_path.items():
            digest = hashlib.blake2b(seed.to_bytes() + path, digest_size=8).digest()
            _seed(generator, int.from_bytes(digest, "big"))

    @contextmanager
    def all_restored(self) -> Iterator[None]:
        """For the trainer's process, whose model uses these and the global ones too."""
        generators = [*self._by_path.values(), *global_generators().values()]
        states = [_get_state(generator) for generator in generators]
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                _set_state(generator, state)


def _is_generator(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, random.Random | np.random.Generator | np.random.RandomState):
        return not issubclass(kind, random.SystemRandom)
    return "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Generator)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        kind: Any = type(generator._bit_generator)
        if kind is np.random.MT19937:
            generator.seed(seed >> 32)
        else:
            generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))
    else:
        generator.manual_seed(seed)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
