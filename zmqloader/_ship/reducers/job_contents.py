"""This module lists the objects that a job holds, and names each by its attribute path.

It runs none of the user's code, and reads only as far as it is asked to.
"""

import dis
import gc
import itertools
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from zmqloader._ship.attributes import attribute_items
from zmqloader._ship.modules.user_code import is_library

_ATOMS = {str, bytes, int, float, bool, type(None), types.CodeType, types.FrameType}
_LONGEST_FULLY_READ = 256


class CannotTravel(Exception):
    """A value cannot be sent to a worker. The message says why, and what to do."""


class JobContents:
    """A breadth-first search of a job, so that each object gets its shortest path.

    Unless it is `thorough`, it skips a long container whose first item is only text and numbers.
    """

    def __init__(self, job: Any, thorough: bool = False) -> None:
        self._thorough = thorough
        # By id: each object, which this keeps alive, with its parent and the step from there.
        self._found: dict[int, tuple[Any, Any, str]] = {id(job): (job, None, "")}
        self._unread = deque([job])

    def objects(self) -> list[Any]:
        while self._unread:
            self._read_next()
        return [value for value, _, _ in self._found.values()]

    def path_of(self, value: Any) -> str:
        """Return a path such as `dataset.parts[1].file`, or "" if the value was not found."""
        while self._unread and id(value) not in self._found:
            self._read_next()
        path = ""
        _, parent, step = self._found.get(id(value), (None, None, ""))
        while parent is not None:
            path = step + path
            if step[:1] not in ".[":  # A global or a class attribute starts a path of its own.
                break
            _, parent, step = self._found[id(parent)]
        return path.removeprefix(".")

    def name_of(self, value: Any) -> str:
        return self.path_of(value) or f"an object of type {type(value).__name__}"

    def _read_next(self) -> None:
        parent = self._unread.popleft()
        for step, child in _children(parent, self._thorough):
            if type(child) not in _ATOMS and id(child) not in self._found:
                self._found[id(child)] = child, parent, step
                self._unread.append(child)


def _children(value: Any, thorough: bool) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is np.ndarray:
        if value.dtype == object:
            yield from _items(value.size, enumerate(value.flat), thorough)
    elif kind is types.FunctionType:
        yield from _function_children(value)
    elif issubclass(kind, type):
        if not is_library(getattr(value, "__module__", None)):
            yield from ((f"{value.__name__}.{name}", item) for name, item in vars(value).items())
            yield from (("", base) for base in value.__bases__)
    elif not issubclass(kind, types.ModuleType):
        yield from ((f".{name}", item) for name, item in attribute_items(value))
        if issubclass(kind, dict):
            yield from _items(dict.__len__(value), iter(dict.items(value)), thorough)
            return
        sequence: Any
        for sequence in list, tuple, set, frozenset, deque:
            if issubclass(kind, sequence):
                items = enumerate(sequence.__iter__(value))
                yield from _items(sequence.__len__(value), items, thorough)
                return
        # These are its class, and what a compiled class holds, such as a partial's arguments.
        yield from (("", child) for child in gc.get_referents(value))


def _items(
    count: int, items: Iterator[tuple[Any, Any]], thorough: bool
) -> Iterator[tuple[str, Any]]:
    for position, (key, item) in enumerate(items):
        if not (position or thorough) and count > _LONGEST_FULLY_READ and _is_plain(item):
            return
        if type(item) not in _ATOMS:
            yield f"[{key!r}]" if type(key) in _ATOMS else "[...]", item


def _is_plain(value: Any, depth: int = 4) -> bool:
    """Return True if a value is made only of text and numbers."""
    if type(value) in _ATOMS or issubclass(type(value), type | np.generic):
        return True
    if not depth or hasattr(type(value), "__array__") or not gc.get_referents(value):
        return type(value) in (list, tuple, dict) and not value
    children = itertools.islice(_children(value, False), _LONGEST_FULLY_READ)
    return all(_is_plain(child, depth - 1) for _, child in children)


def _function_children(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield a function's defaults and closure and, if it is the user's, the globals it reads."""
    code = function.__code__
    yield ".__defaults__", function.__defaults__
    yield ".__kwdefaults__", function.__kwdefaults__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            yield f".{name}", cell.cell_contents
    codes = [] if is_library(function.__module__, code.co_filename) else [code]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        for name in (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"):
            value = function.__globals__.get(name)
            yield f"{function.__module__}.{name}", value
            if type(value) is types.ModuleType and not is_library(value.__name__):
                yield from ((f"{value.__name__}.{n}", vars(value).get(n)) for n in code.co_names)
