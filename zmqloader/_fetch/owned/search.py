"""This module finds and names a job's generators, including those that are made later.

The search of object_graph.py comes first, because its names must not change. Each object that it
has visited is then looked at again, for what that search leaves out.
"""

import gc
import hashlib
import pickle
import re
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import is_generator, states_of
from zmqloader._fetch.job import Job
from zmqloader._fetch.object_graph import Search, names_in
from zmqloader._fetch.owned.containers import (
    CONTAINERS,
    forget_cheap_overviews,
    labelled_items,
    overview_of,
    plain_type,
    values_of,
)
from zmqloader._fetch.owned.first_use import bits_of
from zmqloader._fetch.owned.libraries import package_of, places_in
from zmqloader._fetch.owned.process_ids import names_keyed_by_id
from zmqloader._fetch.owned.scan import scan
from zmqloader._fetch.owned.watchlist import CACHED_FUNCTION, Added, Watchlist
from zmqloader._ship.attributes import attribute_items
from zmqloader._ship.modules.user_code import is_library

_MAX_MADE_LATER = 20_000
# A thread or a logger that a batch has started leads to all of the program, and not to its data.
_PLUMBING = {"_io", "asyncio", "concurrent", "logging", "multiprocessing", "threading"}
_NONE: dict[str, Any] = {}
_MOST_EMPTY_ITEMS = 1000  # The items of a longer container are not watched.
# An object that is larger than this has fields of its own, which compiled code may use.
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__
_HIDDEN_DEPTH, _MOST_HIDDEN = 4, 64  # how far such fields are followed, and how many of them
_CODE = type, types.ModuleType, types.FunctionType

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
    generator itself, through a bound method or compiled code, and the ids of their bit generators
    if those can be used directly.
    """

    def __init__(self, job: Job, rescans: bool) -> None:
        """`rescans` is False in a worker, which can rely on the scans that it has inherited."""
        super().__init__(is_generator)
        if rescans:
            forget_cheap_overviews()
        self.reached_inside: set[int] = set()
        self._seen.update((id(one), one) for one in global_generators().values())
        self._waiting: deque[tuple[str, Any, int]] = deque()  # visited, but not yet a second time
        self._sources: dict[str, Any] = {}  # bit generators and SeedSequences
        self._new = self.found  # where the generators that are found now go
        self.has_iterator = False  # making a batch again would skip what that gives
        self._functions: list[types.FunctionType] = []  # the user's own
        self._packages: set[str] = set()
        self._watchlist = Watchlist()
        self._is_late = False  # the first search is over
        # Seeds and saved states depend on these two names, so they must not change.
        self.visit("", {"dataset": job.dataset, "collate_fn": job.collate_fn}, 0)
        self._paths_to_generators = {
            path[: end.start()] for path in self.found for end in re.finditer(r"[.\[]|$", path)
        }
        self._finish(reads_modules=True)
        self._is_late = True

    def find_new(self, imported: list[str]) -> dict[str, Any]:
        """Return the generators that were made since the last call, by name.

        `imported` has the names of the modules that the job has imported since then. A generator
        that has taken another's place gets its name.
        """
        added, self._new = self._watchlist.added(), {}
        if added or imported:
            self._visit_added(added)
            self._packages.update(map(package_of, imported))
            self._finish(reads_modules=bool(imported))
        for path, generator in self._new.items():
            if len(_made_later) < _MAX_MADE_LATER:
                _made_later[id(generator)] = generator, path
        for path, source in self._watchlist.advanced().items():
            is_bits = isinstance(source, np.random.BitGenerator)
            self._new[path] = np.random.Generator(source) if is_bits else source
            self.reached_inside.add(id(self._new[path]))
        return self._new

    def visit(self, path: str, value: Any, depth: int) -> None:
        if issubclass(type(value), types.ModuleType):
            self._packages.add(package_of(_namespace_of(value).get("__name__")))
        elif self._is_late and package_of(type(value).__module__) in _PLUMBING:
            return
        elif id(value) in _made_later and id(value) not in self._seen:
            path = _made_later[id(value)][1]
        super().visit(path, value, depth)

    def add(self, path: str, value: Any) -> None:
        while path in self._new:  # Two keys of a dict may print alike.
            path += "'"
        self._new[path] = value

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
        self._watch_sources()

    def _look_again(self, path: str, value: Any, depth: int) -> None:
        """Visit what the first search leaves out of an object, and watch it for new generators."""
        kind = type(value)
        if kind is types.FunctionType:
            self._look_at_function(path, value)
        elif kind is types.MethodType or kind is types.BuiltinMethodType:
            self.reached_inside.add(id(value.__self__))
        elif issubclass(kind, np.random.BitGenerator | np.random.SeedSequence):
            self._sources[path] = value
        elif issubclass(kind, type):
            self._packages.update(package_of(base.__module__) for base in value.__mro__)
            if not is_library(value.__module__):
                self._watch_namespace(path, vars(value))
        elif issubclass(kind, CONTAINERS):
            if not issubclass(kind, np.ndarray) or (kind is np.ndarray and value.dtype == object):
                self._visit_items(path, value, depth)
        elif kind is CACHED_FUNCTION:
            self._visit_added(self._watchlist.watch_cache(path, value))
        elif kind is types.MappingProxyType:
            self.visit(path, gc.get_referents(value)[0], depth + 1)
        else:
            self._look_at_instance(path, value)
        if not issubclass(kind, type) and (namespace := _namespace_of(value)) is not _NONE:
            self._watch_namespace(path, namespace)
            if issubclass(kind, threading.local):
                self._visit_added([(f"{path}.{n}", one, True) for n, one in namespace.items()])

    def _look_at_instance(self, path: str, value: Any) -> None:
        """Watch an object's slots, and note the generators that its compiled code may hold."""
        kind = type(value)
        if path.startswith("[") and not hasattr(kind, "seek"):  # A file is read by position.
            self.has_iterator |= hasattr(kind, "__next__")
        if "__slots__" in vars(kind):
            for name, held in attribute_items(value):
                if held is None or is_generator(held):
                    self._watchlist.watch_place(
                        f"{path}.{name}", partial(getattr, value, name, None)
                    )
        namespace = _namespace_of(value)
        hidden = [one for one in gc.get_referents(value) if one is not namespace]
        for _ in range(_HIDDEN_DEPTH * (kind.__basicsize__ > _PLAIN_SIZE)):
            hidden = [one for one in hidden[:_MOST_HIDDEN] if not issubclass(type(one), _CODE)]
            self.reached_inside.update(map(id, hidden))
            hidden = gc.get_referents(*(one for one in hidden if id(one) not in self._seen))

    def _watch_namespace(self, path: str, namespace: Mapping[str, Any]) -> None:
        self._watchlist.watch_container(path, namespace, is_namespace=True)
        for name, value in list(namespace.items()):
            is_empty = value is None and not str(name).startswith("__")
            if is_empty or f"{path}.{name}" in self._paths_to_generators:
                self._watchlist.watch_name(path, namespace, name)

    def _look_at_function(self, path: str, function: types.FunctionType) -> None:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # an empty cell
                if cell.cell_contents is None:
                    self._watchlist.watch_place(f"{path}.{name}", partial(_contents_of, cell))
        if is_library(function.__module__, function.__code__.co_filename):
            self._packages.add(package_of(function.__globals__.get("__name__")))
            return
        self._functions.append(function)
        self._watchlist.keyed_by_id |= names_keyed_by_id(function.__code__)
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

    def _visit_items(self, path: str, container: Any, depth: int) -> None:
        """Visit the items and keys that may hold a generator, and watch for more."""
        plain, overview = plain_type(container), overview_of(container, self._seen)
        for code in overview.code:
            self.visit(f"{path}.{code.__qualname__}", code, depth + 1)
        if plain in (set, frozenset):
            if overview.positions is None:
                self._visit_unordered(path, values_of(container), depth)
            return
        for name, item in labelled_items(container, overview.positions):
            self.visit(f"{path}[{name}]", item, depth + 1)
        if plain is dict and overview.positions is None:
            for position, key in enumerate(dict.keys(container)):
                self.visit(f"{path}.keys[{position}]", key, depth + 1)
        if plain in (dict, list) and type(container).__len__ is plain.__len__:
            self._watchlist.watch_container(path, container)
            if len(container) <= _MOST_EMPTY_ITEMS:
                self._watch_empty_items(path, container)

    def _watch_empty_items(self, path: str, container: Any) -> None:
        is_dict = isinstance(container, dict)
        for key, item in dict.items(container) if is_dict else enumerate(values_of(container)):
            if item is None:
                read = partial(dict.get if is_dict else _item_at, container, key)
                self._watchlist.watch_place(f"{path}[{key!r}]", read, is_attribute=False)

    def _visit_unordered(self, path: str, members: Iterable[Any], depth: int) -> None:
        """Visit a set's members. Their order differs between processes, so it cannot name them."""
        before = len(self._new)
        for member in members:
            self.visit(f"{path}{{}}", member, depth + 1)
        for name in list(islice(self._new, before, None)):
            generator = self._new.pop(name)
            state = pickle.dumps(states_of({"": generator}), 4)
            self.add(name.rstrip("'") + hashlib.blake2b(state).hexdigest()[:16], generator)

    def _visit_added(self, added: Iterable[Added]) -> None:
        for path, value, is_attribute in added:
            # A cache's data is left alone, as a visit would keep it alive.
            if is_attribute or callable(value) or scan([value], self._seen).has_generator:
                self.visit(path, value, 1)

    def _watch_sources(self) -> None:
        """Watch the bit generators and SeedSequences that no generator uses.

        One is seeded only once it has been drawn from, as it may be meant to give fixed copies.
        """
        if not self._sources:
            return
        generators = *self.found.values(), *self._new.values(), global_generators()["numpy"]
        in_use = {id(bits_of(one)) for one in generators}
        while self._sources:
            path, source = self._sources.popitem()
            self.reached_inside.add(id(source))
            if id(source) not in in_use:
                self._watchlist.watch_source(path, source)


def _contents_of(cell: types.CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents


def _item_at(items: list[Any], position: int) -> Any:
    return list.__getitem__(items, position) if position < len(items) else None


def _namespace_of(value: Any) -> dict[str, Any]:
    """Return an object's `__dict__` without running any of its code, or else _NONE."""
    reader = threading.local if issubclass(type(value), threading.local) else object
    with suppress(AttributeError, TypeError):
        if type(namespace := reader.__getattribute__(value, "__dict__")) is dict:
            return namespace
    return _NONE
