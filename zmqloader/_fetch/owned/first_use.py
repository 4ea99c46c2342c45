"""This module puts off a generator's seeding until it is used, so that thousands cost little.

`arm` changes a generator in place so that any use of it first calls the listener. That use also
changes it back, so the later ones run at full speed. A generator that stays armed behaves as usual.
Torch's generators cannot be armed, because torch reads them without running any Python code.
"""

import random
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

Listener = Callable[[Any], None] | None


class _Uses:
    """The process's one record of first uses, as loaders may share generators."""

    listener: Listener = None
    disarmed: list[Any] = []  # noqa: RUF012


def can_arm(generator: Any) -> bool:
    """Return True for the kinds of generator that can be armed. A subclass may work otherwise."""
    return type(generator) in (
        random.Random,
        _ArmedRandom,
        np.random.Generator,
        np.random.RandomState,
    )


def arm(generator: Any) -> None:
    """Have the generator's next use call the listener."""
    if type(generator) in (random.Random, _ArmedRandom):
        generator.__class__ = _ArmedRandom
    elif type(bits := generator._bit_generator) is not _ArmedBits:
        # A numpy generator takes its bit generator's lock for each draw.
        _replace_bits(generator, armed := _ArmedBits(bits))
        _parts(armed)[1] = generator


def listen(listener: Listener) -> Listener:
    """Arm the used generators again, and give each to `listener` just before its next use.

    Return the previous listener.
    """
    while listener is not None and _Uses.disarmed:
        arm(_Uses.disarmed.pop())
    previous, _Uses.listener = _Uses.listener, listener
    return previous


def bits_of(generator: Any) -> Any:
    """Return a numpy generator's bit generator, or None for any other generator."""
    if not issubclass(type(generator), np.random.Generator | np.random.RandomState):
        return None
    bits = generator._bit_generator
    return _parts(bits)[0] if type(bits) is _ArmedBits else bits


def _on_use(generator: Any) -> None:
    _Uses.disarmed.append(generator)
    if _Uses.listener is not None:
        _Uses.listener(generator)


class _ArmedRandom(random.Random):
    """The class that an armed `random.Random` has."""

    def __getattribute__(self, name: str) -> Any:
        self.__class__ = random.Random  # type: ignore[assignment]
        _on_use(self)
        return getattr(self, name)


class _ArmedBits:
    """Stands in for the bit generator of an armed numpy generator, and for its lock."""

    def __init__(self, bits: Any) -> None:
        # The generator is filled in once it is armed.
        object.__setattr__(self, "parts", [bits, None])

    def __getattribute__(self, name: str) -> Any:
        return self if name == "lock" else getattr(_disarm(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_disarm(self), name, value)

    def __enter__(self) -> None:
        _disarm(self)

    def __exit__(self, *_: object) -> None:
        pass


def _parts(armed: _ArmedBits) -> list[Any]:
    parts: list[Any] = object.__getattribute__(armed, "parts")
    return parts


def _disarm(armed: _ArmedBits) -> Any:
    """Give the generator its own bit generator back, and return that."""
    bits, generator = _parts(armed)
    if generator is not None:
        _parts(armed)[1] = None
        _replace_bits(generator, bits)
        _on_use(generator)
    return bits


def _replace_bits(generator: Any, bits: Any) -> None:
    """Give a numpy generator another object for the same bits, and keep its state."""
    # A RandomState would forget the spare normal number that it may hold.
    has_spare = type(generator) is np.random.RandomState and _has_spare(generator)
    state = generator.get_state(legacy=False) if has_spare else None
    generator.__init__(bits)
    if state is not None:
        generator.set_state(state)


def _has_spare(generator: Any) -> bool:
    """Ask a RandomState for its state without that of its bits, which is slow to copy."""
    bits = generator._bit_generator
    generator._bit_generator = SimpleNamespace(state={"bit_generator": ""})
    try:
        return bool(generator.get_state(legacy=False)["has_gauss"])
    finally:
        generator._bit_generator = bits
