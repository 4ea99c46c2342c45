"""This module pickles the functions and classes in a job, and rebuilds them in another process.

Those that the other process cannot import are pickled by value, with their code. The bytes hold
nothing that differs between two processes which have run the same code.
"""

import ast
import builtins
import functools
import gc
import importlib
import itertools
import os
import pickle
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from zmqloader._codec import pickling
from zmqloader._ship import places
from zmqloader._ship.places import attributes_of
from zmqloader._ship.reach import (
    DEFAULTS,
    is_users_cache,
    is_users_function,
    made_by_import,
)
from zmqloader._ship.reducers import annotations
from zmqloader._ship.reducers.arrays import Call
from zmqloader._ship.values import ValueReducer

# This is offered each array's memory. It returns True to have the bytes copied into the pickle.
BufferCallback = Callable[[pickle.PickleBuffer], bool]

_FUNCTION_ATTRIBUTES = ("__module__", "__name__", "__qualname__", "__doc__")


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values and code, but not the user's globals. Used alone, it tries a value out."""

    def __init__(self, output: Any, buffer_callback: BufferCallback, values: ValueReducer) -> None:
        super().__init__(output, 5, buffer_callback)
        self.values = values
        self.classes: list[type] = []  # those that were pickled by value
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        generators = pickling.global_generators()
        self._global_names = {id(value): name for name, value in generators.items()}

    def reducer_override(self, value: Any) -> Any:
        # `from random import choice` gives a method of the global generator. A copy of that
        # generator would never be seeded, so the worker's own global one takes its place.
        if id(value) in self._global_names:
            return _global_generator, (self._global_names[id(value)],)
        if is_users_cache(value):
            return self._reduce_cache(value)
        if (reduced := self.values.reduce(value)) is not NotImplemented:
            return reduced
        kind: Any = type(value)
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if kind is types.CodeType:
            # As a str, the name is the module's own `__file__` unless the code came from a .pyc
            # file, and pickle would write those two cases differently.
            filename = os.fsencode(value.co_filename)
            nameless = value.replace(co_filename="")
            return _restore_code, (*self.dispatch_table[kind](nameless), filename)
        if kind is itertools.count:  # Python 3.14 cannot pickle it. Only its text tells its state.
            with suppress(ValueError):  # It counts in something other than plain numbers.
                return kind, tuple(ast.literal_eval(f"[{repr(value)[len('count(') : -1]}]"))
        if (reduced := annotations.reduce_hint(value)) is not NotImplemented:
            return reduced
        if place := places.place_of_singleton(value):
            return places.find_singleton, (place,)
        return _reduce_forwarder(value) if _forwards_attributes(kind) else NotImplemented

    def _reduce_class(self, kind: type) -> Any:
        reduced = super().reducer_override(kind)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced
        # Whatever differs between two processes is left out, such as cloudpickle's random id.
        make, (*arguments, _, extra), (attributes, slots), *others = reduced
        for name in "__slotnames__", "__annotations__", *annotations.CLASS_RECORDS:
            attributes.pop(name, None)
        if hints := annotations.annotations_of(kind):
            attributes["__annotations__"] = hints
        attributes.get("_abc_impl", []).sort(key=repr)
        self.classes.append(kind)
        arguments = make, (*arguments, None, extra), kind.__qualname__, len(self.classes) - 1
        return _restore_class, arguments, (attributes, slots), *others

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if annotations.is_annotator(function):
            return annotations.reduce_annotator(function)
        is_users = is_users_function(function)
        named = pickling.look_up(function.__module__, function.__qualname__)
        if named is function and not is_users and places.is_importable(function.__module__):
            return NotImplemented
        if place := made_by_import(function):
            return places.find, (place,)
        known, code = function.__globals__, function.__code__
        # A library's function that has lost its place, as to a patch, still has its globals there.
        had_place = "<" not in function.__qualname__ + code.co_filename
        if not is_users and not (had_place and places.is_importable(known.get("__name__"))):
            return super().reducer_override(annotations.with_computed_annotations(function))
        header = {k: known[k] for k in ("__name__", "__package__", "__file__") if k in known}
        namespace = self._stand_in(known, lambda: Call(_namespace, header, not is_users))
        cells = function.__closure__ or ()
        contents = {}
        for number, cell in enumerate(cells):
            with suppress(ValueError):  # the cell is empty
                contents[number] = cell.cell_contents
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES + DEFAULTS}
        attributes["__annotations__"] = annotations.annotations_of(function)
        own_globals, imports = self._globals_of(function) if is_users else ({}, [])
        closure = tuple(self._stand_in(cell, types.CellType) for cell in cells)
        state = imports, attributes, dict(vars(function)), contents, own_globals
        return _make_function, (code, namespace, closure), state, None, None, _fill_function

    def _reduce_cache(self, cached: Any) -> Any:
        # The result of a call without arguments, such as `get_settings()`, is in effect a global.
        # The cache's dict then has the key `()`. Only the garbage collector shows that dict.
        was_called = any(type(part) is dict and () in part for part in gc.get_referents(cached))
        results = [cached()] if was_called else []
        results = list(filter(self._can_travel, results))
        attributes = {n: value for n, value in vars(cached).items() if n != "cache_parameters"}
        return _restore_cache, (cached.__wrapped__, cached.cache_parameters(), results), attributes

    def _stand_in(self, value: Any, make: Callable[[], Any]) -> Any:
        """Return the one object that is pickled wherever `value` occurs."""
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value, make()
        return self._stand_ins[id(value)][1]

    def _globals_of(self, function: types.FunctionType) -> tuple[dict[str, Any], list[Any]]:
        return {}, []

    def _can_travel(self, value: Any) -> bool:
        return False


@functools.lru_cache(maxsize=1024)
def _forwards_attributes(kind: type) -> bool:
    """Return True if pickle would ask the `__getattr__` of an empty instance for `__setstate__`."""
    return hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__")


def _reduce_forwarder(value: Any) -> Any:
    if type(value) in cloudpickle.Pickler.dispatch_table:
        return NotImplemented
    if sys.version_info < (3, 11) and _is_plain(type(value)):
        # There, `__reduce_ex__` would ask `__getattr__` for `__getstate__`.
        return object.__new__, (type(value),), dict(vars(value)), None, None, _set_attributes
    reduced = value.__reduce_ex__(5)
    if isinstance(reduced, tuple) and 2 < len(reduced) < 6 and type(reduced[2]) is dict:
        return *(*reduced, None, None)[:5], _set_attributes
    return reduced


def _is_plain(kind: type) -> bool:
    """Return True if an instance is only its `__dict__`, and has no pickling of its own."""
    added = {name for base in kind.__mro__[:-1] for name in vars(base)}
    own_ways = pickling.PICKLING_METHODS | {"__new__"}
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return "__dict__" in added and added.isdisjoint(own_ways) and not has_slots


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    attributes_of(value).update(attributes)


def _global_generator(name: str) -> Any:
    importlib.import_module(name)
    return pickling.global_generators()[name]


def _restore_code(make: Any, arguments: tuple[Any, ...], filename: bytes) -> Any:
    return make(*arguments).replace(co_filename=os.fsdecode(filename))


def _restore_class(make: Any, arguments: tuple[Any, ...], name: str, number: int) -> type:
    """Rebuild a class that came with a job, and note its number in the pickle."""
    restored: type = make(*arguments)
    restored.__qualname__ = name
    pickling.job_classes[number] = restored
    return restored


def _restore_cache(function: Any, options: dict[str, Any], results: list[Any]) -> Any:
    """Cache a function again. If it is given a result, that is the one for no arguments."""
    if not results:
        return functools.lru_cache(**options)(function)
    cached = functools.lru_cache(**options)(
        lambda *args, **kwargs: results.pop() if results else function(*args, **kwargs)
    )
    cached()
    return functools.update_wrapper(cached, function)


def _namespace(header: dict[str, Any], must_import: bool) -> dict[str, Any]:
    """Return the globals for the functions of a module. They are its own if it is imported."""
    if must_import:
        importlib.import_module(header["__name__"])
    if places.is_importable(header.get("__name__")):
        return vars(sys.modules[header["__name__"]])
    return {**header, "__builtins__": builtins}


def _make_function(code: types.CodeType, namespace: dict[str, Any], closure: Any) -> Any:
    return types.FunctionType(code, namespace, closure=closure)


def _fill_function(function: Any, state: Any) -> None:
    _, attributes, own, contents, known = state
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(own)  # `functools.wraps` of a class puts even "__dict__" in here.
    for number, value in contents.items():
        function.__closure__[number].cell_contents = value
    for name, value in known.items():
        places.assign(function.__globals__, name, value, function.__globals__.get("__name__"))
