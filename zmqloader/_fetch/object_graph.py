"""Finds objects within a dataset and its transforms, without touching the bulk of its data."""

import dis
import functools
import itertools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from zmqloader._ship.user_code import is_library

_ATOMS = (str, bytes, int, float, bool, type(None), types.ModuleType)
_LONGEST_FULLY_READ = 64
_MAX_DEPTH = 32

Children = Iterable[tuple[str, Any]]


def find_objects(
    roots: dict[str, Any], wanted: Callable[[Any], bool], avoid: Any = None
) -> dict[str, Any]:
    """Return them by path. The paths are the same in a forked or unpickled copy.

    It follows attributes, containers, partials and closures, and the globals that the user's own
    functions name. A long container is read only if its first item holds something wanted.
    """
    search = _Search(wanted, avoid)
    search.visit("", roots, 0)
    return search.found


class _Search:
    def __init__(self, wanted: Callable[[Any], bool], avoid: Any) -> None:
        self.found: dict[str, Any] = {}
        self._wanted = wanted
        self._seen: dict[int, Any] = {id(avoid): avoid}  # kept, so that no id is used twice

    def visit(self, path: str, value: Any, depth: int) -> None:
        if issubclass(type(value), _ATOMS) or id(value) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen[id(value)] = value
        if self._wanted(value):
            self.found[path] = value
            return
        count, items = _items(value)
        found_before = len(self.found)
        for name, item in items:
            self.visit(f"{path}[{name}]", item, depth + 1)
            if count > _LONGEST_FULLY_READ and len(self.found) == found_before:
                break
        for name, referenced in sorted(_references(value), key=lambda pair: pair[0]):
            self.visit(f"{path}.{name}", referenced, depth + 1)


def _items(value: Any) -> tuple[int, Children]:
    """By the built-in types' own methods, as a subclass's might load data."""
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
            yield from vars(value).items()
            yield "bases", value.__bases__
    else:
        yield "class", kind
        yield from _attributes(value)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    with suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(value, "__dict__")
        yield from ((str(name), item) for name, item in list(attributes.items()))
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType):
                    with suppress(AttributeError):
                        yield name, slot.__get__(value)


def _function_references(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents
    if not is_library(function.__module__, code.co_filename):
        global_names, all_names = _names(code)
        for name in global_names & function.__globals__.keys():
            value = function.__globals__[name]
            if type(value) is types.ModuleType and not is_library(value.__name__):
                yield from ((f"{name}.{n}", vars(value)[n]) for n in all_names & vars(value).keys())
            else:
                yield name, value


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The globals that it reads, which are all that a pickled copy has, and all its names."""
    global_names = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            global_names |= _names(constant)[0]
            all_names |= _names(constant)[1]
    return global_names, all_names
