"""This module finds and names a job's generators, including those that are made later.

The search of object_graph.py comes first, because its names must not change. Each object that it
has visited is then looked at again, for what that search leaves out.
"""

import hashlib
import pickle
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import is_generator, states_of
from zmqloader._fetch.job import Job
from zmqloader._fetch.object_graph import LONGEST_FULLY_READ, Search, items_of, names_in
from zmqloader._fetch.owned.first_use import bits_of
from zmqloader._fetch.owned.libraries import package_of, places_in
from zmqloader._fetch.owned.scan import forget_cheap_scans, scan, scan_container
from zmqloader._fetch.owned.watchlist import CACHED_FUNCTION, Added, Watchlist
from zmqloader._ship.modules.user_code import is_library

_MAX_MADE_LATER = 20_000
# A thread or a logger that a batch has started leads to all of the program, and not to its data.
_PLUMBING = {"_io", "asyncio", "concurrent", "logging", "multiprocessing", "threading"}
_NONE: dict[str, Any] = {}

# The generators that were made during a batch, with their names, by id. A trainer without workers
# still has them in the next epoch, when the search might come to them by another path.
_made_later: dict[int, tuple[Any, str]] = {}


def prepare_search(job: Job) -> None:
    """Do the slow part of the search, before workers that would each repeat it are forked."""
    if job.seeding != "worker":
        GeneratorSearch(job, rescans=True)


class GeneratorSearch(Search):
    """Finds the generators that a job's dataset and `collate_fn` may draw from.

    `found` has them by name. `reached_inside` has the ids of those that can be used without the
    generator itself, through a bound method or its bit generator.
    """

    def __init__(self, job: Job, rescans: bool) -> None:
        """`rescans` is False in a worker, which can rely on the scans that it has inherited."""
        super().__init__(is_generator)
        if rescans:
            forget_cheap_scans()
        self.reached_inside: set[int] = set()
        self._seen.update((id(one), one) for one in global_generators().values())
        self._waiting: deque[tuple[str, Any, int]] = deque()  # visited, but not yet a second time
        self._bit_generators: dict[str, Any] = {}
        self._functions: list[types.FunctionType] = []  # the user's own
        self._packages: set[str] = set()
        self._watchlist = Watchlist()
        self._is_late = False  # the first search is over
        # Seeds and saved states depend on these two names, so they must not change.
        self.visit("", {"dataset": job.dataset, "collate_fn": job.collate_fn}, 0)
        self._finish(reads_modules=True)
        self._is_late = True

    def find_new(self, imported: list[str]) -> bool:
        """Look for generators that were made since the last call. Return True if there are any.

        `imported` has the names of the modules that the job has imported since then.
        """
        if not (added := self._watchlist.added()) and not imported:
            return False
        before = len(self.found)
        self._visit_added(added)
        self._packages.update(map(package_of, imported))
        self._finish(reads_modules=bool(imported))
        for path, generator in islice(self.found.items(), before, None):
            if len(_made_later) < _MAX_MADE_LATER:
                _made_later[id(generator)] = generator, path
        return len(self.found) > before

    def visit(self, path: str, value: Any, depth: int) -> None:
        if issubclass(type(value), types.ModuleType):
            self._packages.add(package_of(_namespace_of(value).get("__name__")))
        elif self._is_late and package_of(type(value).__module__) in _PLUMBING:
            return
        elif id(value) in _made_later and id(value) not in self._seen:
            path = _made_later[id(value)][1]
        super().visit(path, value, depth)

    def add(self, path: str, value: Any) -> None:
        while path in self.found:  # Two keys of a dict may print alike.
            path += "'"
        self.found[path] = value

    def entered(self, path: str, value: Any, depth: int) -> None:
        self._waiting.append((path, value, depth))

    def _finish(self, reads_modules: bool) -> None:
        """Look again at what has been visited, and then at the modules that it refers to."""
        read: set[str] = set() if reads_modules else set(self._packages)
        functions_read = 0 if reads_modules else len(self._functions)
        while self._waiting or functions_read < len(self._functions) or self._packages - read:
            if self._waiting:
                self._look_again(*self._waiting.popleft())
            elif functions_read < len(self._functions):
                self._visit_modules_of(self._functions[functions_read])
                functions_read += 1
            else:
                read |= self._packages
                for path, namespace, name in places_in(read):
                    if (value := namespace.get(name)) is not None:
                        self.visit(f"{path}.{name}", value, 1)
                    else:
                        self._watchlist.watch_name(path, namespace, name)
        self._add_bit_generators()

    def _look_again(self, path: str, value: Any, depth: int) -> None:
        """Visit what the first search leaves out of an object, and watch it for new generators."""
        kind = type(value)
        if kind is types.FunctionType:
            self._look_at_function(value)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self.reached_inside.add(id(value.__self__))
        elif issubclass(kind, np.random.BitGenerator):
            self._bit_generators[path] = value
        elif issubclass(kind, type):
            self._packages.update(package_of(base.__module__) for base in value.__mro__)
            if not is_library(value.__module__):
                self._watchlist.watch_namespace(path, vars(value))
        elif kind is np.ndarray:
            if value.dtype == object:
                self._visit_items(path, value, value.size, depth)
        elif issubclass(kind, dict | list | tuple | deque | set | frozenset):
            self._visit_items(path, value, _plain_type(value).__len__(value), depth)
            if kind.__len__ is _plain_type(value).__len__ and issubclass(kind, dict | list):
                self._watchlist.watch_container(path, value)
        elif kind is CACHED_FUNCTION:
            self._visit_added(self._watchlist.watch_cache(path, value))
        if not issubclass(kind, type) and (namespace := _namespace_of(value)) is not _NONE:
            self._watchlist.watch_namespace(path, namespace)
            if issubclass(kind, threading.local):
                self._visit_added([(f"{path}.{n}", one, True) for n, one in namespace.items()])

    def _look_at_function(self, function: types.FunctionType) -> None:
        if is_library(function.__module__, function.__code__.co_filename):
            self._packages.add(package_of(function.__globals__.get("__name__")))
            return
        self._functions.append(function)
        for name in sorted(names_in(function.__code__)[0]):
            if function.__globals__.get(name, 0) is None:
                place = str(function.__module__).replace("__mp_main__", "__main__")
                self._watchlist.watch_name(place, function.__globals__, name)

    def _visit_modules_of(self, function: types.FunctionType) -> None:
        """Visit what a user's function names in the modules that it imports or has as globals."""
        global_names, names = names_in(function.__code__)
        package = function.__globals__.get("__package__")
        modules = [function.__globals__.get(name) for name in sorted(global_names)]
        modules += [sys.modules.get(n) or sys.modules.get(f"{package}.{n}") for n in sorted(names)]
        met = set()
        for module in modules:
            if not issubclass(type(module), types.ModuleType) or id(module) in met:
                continue
            met.add(id(module))
            namespace = _namespace_of(module)
            if is_library(module_name := namespace.get("__name__")):
                self._packages.add(package_of(module_name))
                continue
            for name in sorted(names & namespace.keys()):
                modules.append(namespace[name])
                self.visit(f"{module_name}.{name}", namespace[name], 1)

    def _visit_items(self, path: str, container: Any, size: int, depth: int) -> None:
        """Visit all of a container's items and keys, unless a scan shows that to be needless."""
        plain = _plain_type(container)
        if size > LONGEST_FULLY_READ:
            contents = container.flat if plain is np.ndarray else _keys_and_items(container)
            result = scan_container(container, contents, size, self._seen)
            for code in result.code:
                self.visit(f"{path}.{code.__qualname__}", code, depth + 1)
            if not result.has_generator:
                return
        if plain in (set, frozenset):
            self._visit_unordered(path, plain.__iter__(container), depth)
            return
        items = enumerate(container.flat) if plain is np.ndarray else items_of(container)[1]
        for name, item in items:
            self.visit(f"{path}[{name}]", item, depth + 1)
        if plain is dict:
            for position, key in enumerate(dict.keys(container)):
                self.visit(f"{path}.keys[{position}]", key, depth + 1)

    def _visit_unordered(self, path: str, members: Iterable[Any], depth: int) -> None:
        """Visit a set's members. Their order differs between processes, so it cannot name them."""
        before = len(self.found)
        for member in members:
            self.visit(f"{path}{{}}", member, depth + 1)
        for name in list(islice(self.found, before, None)):
            generator = self.found.pop(name)
            state = pickle.dumps(states_of({"": generator}), 4)
            self.add(name.rstrip("'") + hashlib.blake2b(state).hexdigest()[:16], generator)

    def _visit_added(self, added: Iterable[Added]) -> None:
        for path, value, is_attribute in added:
            # A cache's data is left alone, as a visit would keep it alive.
            if is_attribute or scan([value], self._seen).has_generator:
                self.visit(path, value, 1)

    def _add_bit_generators(self) -> None:
        """Add the bit generators that are used by themselves, and note those that are shared."""
        if not self._bit_generators:
            return
        owners = {id(bits_of(one)): one for one in self.found.values()}
        while self._bit_generators:
            path, bits = self._bit_generators.popitem()
            if id(bits) in owners:
                self.reached_inside.add(id(owners[id(bits)]))
            elif bits is not bits_of(global_generators()["numpy"]):
                self.add(path, generator := np.random.Generator(bits))
                self.reached_inside.add(id(generator))


def _namespace_of(value: Any) -> dict[str, Any]:
    """Return an object's `__dict__` without running any of its code, or else _NONE."""
    reader = threading.local if issubclass(type(value), threading.local) else object
    with suppress(AttributeError, TypeError):
        if type(namespace := reader.__getattribute__(value, "__dict__")) is dict:
            return namespace
    return _NONE


def _plain_type(container: Any) -> Any:
    """Return a container's built-in type, whose methods do not load data as a subclass's might."""
    kinds = dict, list, tuple, deque, set, frozenset, np.ndarray
    return next(kind for kind in kinds if issubclass(type(container), kind))


def _keys_and_items(container: Any) -> Iterable[Any]:
    yield from _plain_type(container).__iter__(container)
    if isinstance(container, dict):
        yield from dict.values(container)
