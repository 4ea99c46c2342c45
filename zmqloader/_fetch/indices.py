"""This module turns a sampler's index into a key that is the same in every process."""

import operator
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, cast


def key_of(index: Any) -> Hashable:
    """Return built-in values that stand for an index. Equal numbers of any type give one key."""
    if type(index) in (int, str, bytes, float, type(None)):
        return cast(Hashable, index)
    if hasattr(index, "tolist"):
        return key_of(index.tolist())
    if isinstance(index, list | tuple | range):
        return tuple(map(key_of, index))
    if isinstance(index, Mapping):
        return key_of(list(index.items()))
    if isinstance(index, set | frozenset):
        return tuple(sorted(map(key_of, index), key=ascii))
    with suppress(TypeError):
        return operator.index(index)
    if " at 0x" not in (text := repr(index)):
        return text
    if hasattr(index, "__dict__"):
        return key_of(vars(index))
    raise TypeError(
        f"seeding='sample' computes a seed from each index, and cannot tell what {text} holds. "
        "Give its class a __repr__ that says so, or use seeding='batch'."
    )
