"""This module tells which of a container's items the search for generators must visit.

Looking at an object writes its reference count, so a forked worker that read a long container would
copy its memory. The answers are therefore remembered, and workers inherit them.
"""

import types
from collections import deque
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from zmqloader._fetch.object_graph import LONGEST_FULLY_READ, items_of
from zmqloader._fetch.owned.scan import MAX_OBJECTS, scan

CONTAINERS = dict, list, tuple, deque, set, frozenset, np.ndarray
_CHEAP_OBJECTS = 100_000  # A container that holds fewer is scanned again for each epoch.
_MAX_REMEMBERED = 4096
# Up to this many datasets or transforms are all visited, as each may make a generator later.
_MOST_PARTS = 1000
_GROUP = 256


class Overview(NamedTuple):
    """What is worth visiting in a container."""

    positions: list[int] | None  # of the items, or None for all items and keys
    code: list[Any]  # The classes and functions of the other items, which may have generators.
    size: int = 0  # how many objects were looked at


_remembered: dict[tuple[int, int], Overview] = {}


def plain_type(container: Any) -> Any:
    """Return a container's built-in type, whose methods do not load data as a subclass's might."""
    return next(kind for kind in CONTAINERS if issubclass(type(container), kind))


def length_of(container: Any) -> int:
    plain = plain_type(container)
    return int(container.size if plain is np.ndarray else plain.__len__(container))


def values_of(container: Any) -> Iterator[Any]:
    if (plain := plain_type(container)) is dict:
        return iter(dict.values(container))
    values: Iterator[Any] = container.flat if plain is np.ndarray else plain.__iter__(container)
    return values


def labelled_items(container: Any, positions: list[int] | None) -> Iterable[tuple[Any, Any]]:
    """Return the items at these positions, each with its label in a path."""
    if (plain := plain_type(container)) in (list, tuple) and positions is not None:
        return [(at, plain.__getitem__(container, at)) for at in positions]
    items = enumerate(container.flat) if plain is np.ndarray else items_of(container)[1]
    if positions is None:
        return items
    wanted = set(positions)
    needed = islice(items, max(wanted, default=-1) + 1)
    return [item for at, item in enumerate(needed) if at in wanted]


def overview_of(container: Any, known: Container[int]) -> Overview:
    """Scan a long container, unless that has been done while it had the same length."""
    if (length := length_of(container)) <= LONGEST_FULLY_READ:
        return Overview(None, [])
    if (key := (id(container), length)) not in _remembered:
        _remembered[key] = _new_overview(container, length, known)
    return _remembered[key]


def forget_cheap_overviews() -> None:
    """Have small containers scanned again, as their items may have been replaced."""
    for key, overview in list(_remembered.items()):
        if overview.size < _CHEAP_OBJECTS or len(_remembered) > _MAX_REMEMBERED:
            _remembered.pop(key, None)


def _new_overview(container: Any, length: int, known: Container[int]) -> Overview:
    plain, whole = plain_type(container), scan(values_of(container), known)
    if plain is dict and scan(dict.keys(container), known).has_generator:
        return Overview(None, [])
    if length <= _MOST_PARTS and (whole.has_generator or any(map(_is_a_part, whole.code))):
        return Overview(None, [])
    if not whole.has_generator:
        return Overview([], whole.code, whole.size)
    if plain in (set, frozenset):
        return Overview(None, [])
    code: dict[str, Any] = {}
    positions, size, values = [], 0, values_of(container)
    limit = max(MAX_OBJECTS * _GROUP // length, 8 * _GROUP)
    for start in range(0, length, _GROUP):
        scans = [scan(group := list(islice(values, _GROUP)), known, limit)]
        if scans[0].has_generator:
            scans = [scan([value], known, limit) for value in group]
            positions += [start + at for at, one in enumerate(scans) if one.has_generator]
        code.update((one.__qualname__, one) for each in scans for one in each.code)
        size += sum(one.size for one in scans)
    return Overview(positions, [code[name] for name in sorted(code)], size)


def _is_a_part(code: Any) -> bool:
    """Return True for the class of a dataset or a transform."""
    return isinstance(code, type) and any(
        type(vars(base).get(name)) is types.FunctionType
        for base in code.__mro__
        for name in ("__call__", "__getitem__")
    )
