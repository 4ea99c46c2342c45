"""This module reads an object's attributes without running any of its code."""

import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def attribute_items(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the contents of an object's `__dict__` and slots, bypassing its `__getattr__`."""
    with suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(value, "__dict__")
        yield from ((str(name), item) for name, item in list(attributes.items()))
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType):
                    with suppress(AttributeError):
                        yield name, slot.__get__(value)
