"""This module tells quickly whether a large amount of data holds any generator.

It looks at the types of many objects at once, which is about 50 times faster than the search that
names them. Looking at an object writes its reference count, so a forked worker would copy the
memory. The results are therefore remembered, and workers inherit them from whoever forks them.
"""

import gc
import types
from collections import deque
from collections.abc import Container, Iterable
from itertools import compress, islice
from typing import Any, NamedTuple

from zmqloader._fetch.generators import is_generator_type

_MAX_OBJECTS = 4_000_000  # A scan ends here. It has then seen those nearest to its start.
_CHEAP_OBJECTS = 100_000  # A scan of fewer is repeated for each epoch.
_CHUNK = 1024
_MAX_REMEMBERED = 4096
_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType, types.FrameType)


class Scan(NamedTuple):
    """What a scan has met."""

    has_generator: bool
    code: list[Any]  # The classes and functions, which may have generators that it does not see.
    size: int  # how many objects


_remembered: dict[tuple[int, int], Scan] = {}


def scan_container(container: Any, items: Iterable[Any], size: int, known: Container[int]) -> Scan:
    """Scan a container's items, unless that has been done while it had the same `size`."""
    key = id(container), size
    if key not in _remembered:
        _remembered[key] = scan(items, known)
    return _remembered[key]


def forget_cheap_scans() -> None:
    """Have small containers scanned again, as their items may have been replaced."""
    for key, result in list(_remembered.items()):
        if result.size < _CHEAP_OBJECTS or len(_remembered) > _MAX_REMEMBERED:
            _remembered.pop(key, None)


def scan(items: Iterable[Any], known: Container[int], limit: int = _MAX_OBJECTS) -> Scan:
    """Look through the items and all that they hold, other than the objects with `known` ids."""
    code: dict[int, Any] = {}
    met: set[int] = set()
    waiting, size, queued = deque([iter(items)]), 0, 0
    while waiting and size < limit:
        if not (chunk := list(islice(waiting[0], _CHUNK))):
            waiting.popleft()
            continue
        size += len(chunk)
        kinds = {kind for kind in set(map(type, chunk)) if not issubclass(kind, _LEAVES)}
        code.update((id(kind), kind) for kind in kinds)
        holders = []
        for value in compress(chunk, map(kinds.__contains__, map(type, chunk))):
            if type(value) is not tuple:  # A cycle cannot be made of tuples alone.
                if id(value) in known or id(value) in met:
                    continue
                met.add(id(value))
            if type(value) is types.FunctionType:
                code[id(value.__code__)] = value
                value = value.__closure__, value.__defaults__, value.__kwdefaults__
            holders.append(value)
        if any(map(is_generator_type, set(map(type, holders)))):
            return Scan(True, [], size)
        if queued < limit and (held := gc.get_referents(*holders)):
            waiting.append(iter(held))
            queued += len(held)
    return Scan(False, sorted(code.values(), key=lambda one: one.__qualname__), size)
