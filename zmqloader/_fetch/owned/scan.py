"""This module tells quickly whether a large amount of data holds any generator.

It looks at the types of many objects at once, which is much faster than the search that
names them.
"""

import gc
import types
from collections import deque
from collections.abc import Container, Iterable
from itertools import compress, islice
from typing import Any, NamedTuple

from zmqloader._fetch.generators import is_generator_type

MAX_OBJECTS = 4_000_000  # A scan ends here. It has then seen those nearest to its start.
_CHUNK = 1024
_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType, types.FrameType)


class Scan(NamedTuple):
    """What a scan has met."""

    has_generator: bool
    code: list[Any]  # The classes and functions, which may have generators that it does not see.
    size: int  # how many objects


def scan(items: Iterable[Any], known: Container[int], limit: int = MAX_OBJECTS) -> Scan:
    """Look through the items and all that they hold, other than the objects with `known` ids."""
    code: dict[int, Any] = {}
    met: set[int] = set()
    waiting, size, queued = deque([iter(items)]), 0, 0
    while waiting and size < limit:
        if not (chunk := list(islice(waiting[0], _CHUNK))):
            waiting.popleft()
            continue
        size += len(chunk)
        kinds = {at: kind for at, kind in _types_of(chunk).items() if not issubclass(kind, _LEAVES)}
        code.update(kinds)
        holders = []
        for value in compress(chunk, map(kinds.__contains__, map(id, map(type, chunk)))):
            if type(value) is not tuple:  # A cycle cannot be made of tuples alone.
                if id(value) in known or id(value) in met:
                    continue
                met.add(id(value))
            if type(value) is types.FunctionType:
                code[id(value.__code__)] = value
                value = value.__closure__, value.__defaults__, value.__kwdefaults__
            holders.append(value)
        if any(map(is_generator_type, _types_of(holders).values())):
            return Scan(True, [], size)
        if queued < limit and (held := gc.get_referents(*holders)):
            waiting.append(iter(held))
            queued += len(held)
    return Scan(False, sorted(code.values(), key=lambda one: one.__qualname__), size)


def _types_of(values: list[Any]) -> dict[int, type]:
    """Return the values' types by their ids, as a class need not be hashable."""
    kinds = list(map(type, values))
    return dict(zip(map(id, kinds), kinds, strict=True))
