"""This module finds, seeds, saves and restores the random generators of Python, numpy and torch.

The functions serve the `owned` package, and also save and restore generators for resuming.
seeding.py seeds the global generators.
"""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.object_graph import find_objects


def find_generators(roots: dict[str, Any], avoid: Any = None) -> dict[str, Any]:
    """Return the generators inside `roots`, by attribute path, leaving out the global ones.

    The search does not enter the object `avoid`.
    """
    shared = global_generators().values()
    return {
        path: generator
        for path, generator in find_objects(roots, is_generator, avoid).items()
        if not any(generator is other for other in shared)
    }


def states_of(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Return each generator's state, in a form that `serialize` can write."""
    states = {name: get_state(generator) for name, generator in generators.items()}
    for name, generator in generators.items():
        if isinstance(generator, random.Random):
            version, words, gauss = states[name]
            states[name] = version, np.array(words, "<u4").tobytes(), gauss
        elif hasattr(states[name], "numpy"):
            states[name] = states[name].numpy().tobytes()
    return states


def set_states(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Load the result of `states_of`, for the names that both mappings have."""
    for name in states.keys() & generators.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, random.Random):
            state = state[0], tuple(np.frombuffer(state[1], "<u4").tolist()), state[2]
        elif isinstance(state, bytes):
            state = sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy())
        set_state(generator, state)


@contextmanager
def restored(generators: Iterable[Any]) -> Iterator[None]:
    """Put the generators back as they were when the block ends."""
    saved = [(generator, get_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in saved:
            set_state(generator, state)


def is_generator(value: Any) -> bool:
    return is_generator_type(type(value))


def is_generator_type(kind: type) -> bool:
    if issubclass(kind, random.Random | np.random.Generator | np.random.RandomState):
        return not issubclass(kind, random.SystemRandom)
    return "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Generator)


def seed_generator(generator: Any, seed: int) -> None:
    """Seed a generator of any kind in place, from a 64-bit seed."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.__init__(seed)  # type: ignore[misc]  # This also seeds `spawn`.
    elif isinstance(generator, np.random.SeedSequence):
        generator.__init__(seed)  # type: ignore[misc]
    elif isinstance(generator, np.random.RandomState):
        kind: Any = generator._bit_generator.__class__
        if kind is np.random.MT19937:
            generator.seed(seed >> 32)
        else:
            generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))
    else:
        generator.manual_seed(seed)


def get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
