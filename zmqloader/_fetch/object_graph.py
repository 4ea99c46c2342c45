"""This module finds objects inside a dataset and its transforms, without reading all of its data.

Each object is known by its path, such as `[dataset].transform.rng`. Seeds are hashed from these
paths, and saved states use them as keys. So the labels below, such as "self" and "partial", and the
order of the search must never change.
"""

import dis
import functools
import itertools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from zmqloader._ship.attributes import attribute_items
from zmqloader._ship.modules.user_code import is_library
from zmqloader._ship.reducers.annotations import FORWARD_REFERENCES, as_before_3_14

_ATOMS: tuple[type, ...] = (str, bytes, int, float, bool, type(None), types.ModuleType)
_ATOMS += FORWARD_REFERENCES
LONGEST_FULLY_READ = 64
_MAX_DEPTH = 32

Children = Iterable[tuple[str, Any]]


def find_objects(
    roots: dict[str, Any], wanted: Callable[[Any], bool], avoid: Any = None
) -> dict[str, Any]:
    """Return the `wanted` objects by path. A forked or unpickled copy gives the same paths.

    The search follows attributes, containers, partials and closures, and the globals that the
    user's own functions name. It reads a long container only if the first item holds something
    wanted, and it does not enter `avoid`. An object with several paths gets the first one found.
    """
    search = Search(wanted, avoid)
    search.visit("", roots, 0)
    return search.found


class Search:
    """One depth-first search, with the objects that it has found and those that it has visited."""

    def __init__(self, wanted: Callable[[Any], bool], avoid: Any = None) -> None:
        self.found: dict[str, Any] = {}
        self._wanted = wanted
        # This keeps each visited object alive, so that no other object can get its id.
        self._seen: dict[int, Any] = {id(avoid): avoid}

    def visit(self, path: str, value: Any, depth: int) -> None:
        if issubclass(type(value), _ATOMS) or id(value) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen[id(value)] = value
        if self._wanted(value):
            self.add(path, value)
            return
        self.entered(path, value, depth)
        count, items = items_of(value)
        found_before = len(self.found)
        for name, item in items:
            self.visit(f"{path}[{name}]", item, depth + 1)
            if count > LONGEST_FULLY_READ and len(self.found) == found_before:
                break
        for name, referenced in sorted(_references(value), key=lambda pair: pair[0]):
            self.visit(f"{path}.{name}", referenced, depth + 1)

    def add(self, path: str, value: Any) -> None:
        self.found[path] = value

    def entered(self, path: str, value: Any, depth: int) -> None:
        """Note an object that is being searched. A subclass may look further into it."""


def items_of(value: Any) -> tuple[int, Children]:
    """Return a container's length and its labelled items, or none for any other value.

    It calls the built-in types' own methods, because a subclass's methods might load data.
    """
    kind = type(value)
    if issubclass(kind, dict):
        return dict.__len__(value), (
            (key if isinstance(key, str) else str(position), item)
            for position, (key, item) in enumerate(dict.items(value))
        )
    sequence: Any
    for sequence in list, tuple, deque:
        if issubclass(kind, sequence):
            names = map(str, itertools.count())
            return sequence.__len__(value), zip(names, sequence.__iter__(value), strict=False)
    return 0, ()


def _references(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a value refers to other than its items, each with its label in a path."""
    kind = type(value)
    if kind is types.FunctionType:
        yield from _function_references(value)
    elif kind in (types.MethodType, staticmethod, classmethod):
        yield "function", value.__func__
        yield "self", getattr(value, "__self__", None)
    elif kind is types.BuiltinMethodType:
        yield "self", value.__self__
    elif kind is property:
        yield "getter", value.fget
    elif issubclass(kind, functools.partial):
        yield "partial", (value.func, value.args, value.keywords)
    elif issubclass(kind, type):
        if not is_library(value.__module__):
            yield from as_before_3_14(value, vars(value).items())
            yield "bases", value.__bases__
    else:
        yield "class", kind
        yield from as_before_3_14(value, attribute_items(value))


def _function_references(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield a function's defaults and closure and, if it is the user's, the globals it uses."""
    code = function.__code__
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents
    if not is_library(function.__module__, code.co_filename):
        global_names, all_names = names_in(code)
        for name in global_names & function.__globals__.keys():
            value = function.__globals__[name]
            if type(value) is types.ModuleType and not is_library(value.__name__):
                yield from ((f"{name}.{n}", vars(value)[n]) for n in all_names & vars(value).keys())
            else:
                yield name, value


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Return the globals that the code reads, and all the names that it uses.

    Only the globals that it reads are searched, because a pickled copy has no others.
    """
    global_names = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            global_names |= names_in(constant)[0]
            all_names |= names_in(constant)[1]
    return global_names, all_names
