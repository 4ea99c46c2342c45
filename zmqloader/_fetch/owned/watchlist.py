"""This module notices when an object gets a new attribute or item, which may be a generator."""

import functools
import gc
import pickle
import re
import threading
from collections.abc import Callable, Mapping
from itertools import islice, pairwise
from typing import Any

from zmqloader._fetch.owned.process_ids import is_process_id

CACHED_FUNCTION = type(functools.cache(len))
_MAX_WATCHED = 20_000  # Checking this many takes about a millisecond.
_MAX_CACHED = 64  # A function's cache is no longer watched once it has this many results.
_MAX_SOURCES = 64

Added = tuple[str, Any, bool]  # a value's path, the value, and whether it is an attribute


class Watchlist:
    """Holds containers that may grow, and places whose value may be replaced."""

    def __init__(self) -> None:
        self.keyed_by_id: set[str] = set()  # see process_ids.py
        # These are parallel lists, so that a check runs little Python code for each entry.
        self._holders: list[Any] = []
        self._sizes: list[int] = []
        self._paths: list[tuple[str, bool]] = []  # and whether the holder is a namespace
        # By path: what reads a place, the value that it had, and whether it is an attribute.
        self._places: dict[str, tuple[Callable[[], Any], Any, bool]] = {}
        self._sources: dict[str, tuple[Any, bytes]] = {}  # by path, with their states

    def watch_container(self, path: str, container: Any, is_namespace: bool = False) -> None:
        if len(self._holders) < _MAX_WATCHED:
            self._holders.append(container)
            self._sizes.append(len(container))
            self._paths.append((path, is_namespace))

    def watch_place(self, path: str, read: Callable[[], Any], is_attribute: bool = True) -> None:
        """Report the first time that `read` gives another object than it does now."""
        if len(self._places) < _MAX_WATCHED:
            self._places[path] = read, read(), is_attribute

    def watch_name(self, path: str, namespace: Mapping[str, Any], name: str) -> None:
        self.watch_place(f"{path}.{name}", functools.partial(namespace.get, name))

    def watch_cache(self, path: str, function: Any) -> list[Added]:
        """Watch the results of a function under `lru_cache`, and return those that it has now."""
        self.watch_container(path, results := _CachedResults(function))
        return self._last_items(path, results, len(results), False)

    def watch_source(self, path: str, source: Any) -> None:
        """Watch the state of a bit generator or a SeedSequence, for `advanced`."""
        if len(self._sources) < _MAX_SOURCES:
            self._sources[path] = source, pickle.dumps(source.state)

    def advanced(self) -> dict[str, Any]:
        """Return the watched sources that have been drawn from, and watch them no more."""
        if not self._sources:
            return {}
        paths = [p for p, (one, old) in self._sources.items() if pickle.dumps(one.state) != old]
        return {path: self._sources.pop(path)[0] for path in paths}

    def added(self) -> list[Added]:
        """Return what has been added or assigned since the last call."""
        added: list[Added] = []
        if (sizes := list(map(len, self._holders))) != self._sizes:
            entries = zip(self._paths, self._holders, self._sizes, sizes, strict=True)
            for (path, is_namespace), holder, old, new in entries:
                if new > old:
                    added += self._last_items(path, holder, new - old, is_namespace)
            self._sizes = sizes
        for path in [path for path, (read, old, _) in self._places.items() if read() is not old]:
            read, _, is_attribute = self._places.pop(path)
            added.append((path, read(), is_attribute))
        return added

    def _last_items(self, path: str, holder: Any, count: int, is_namespace: bool) -> list[Added]:
        """Return a holder's last items. Keys name them, as each worker has its own order."""
        if isinstance(holder, list):
            last = enumerate(list.__getitem__(holder, slice(-count, None)), len(holder) - count)
            return [(f"{path}[{position}]", value, False) for position, value in last]
        if isinstance(holder, _CachedResults):
            pairs: Any = holder.items()
        else:
            items = dict.items(holder) if isinstance(holder, dict) else holder.items()
            pairs = islice(reversed(items), count)
        if is_namespace:
            return [(f"{path}.{key}", value, True) for key, value in pairs]
        return [(f"{path}[{self._label(key, path, holder)}]", one, False) for key, one in pairs]

    def _label(self, key: Any, path: str, holder: Any) -> str:
        """Return a key's text, without the addresses and ids that differ between processes."""
        if type(key) is int:
            is_pid = is_process_id(key, path, len(holder), self.keyed_by_id)
            return "id" if is_pid or key == threading.get_ident() else str(key)
        text = repr(key)
        return re.sub(" at 0x[0-9a-fA-F]+", "", text) if " at 0x" in text else text


class _CachedResults:
    """The results that a function under `lru_cache` has kept."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __len__(self) -> int:
        return min(int(self._function.cache_info().currsize), _MAX_CACHED)

    def items(self) -> list[tuple[Any, Any]]:
        held, own = gc.get_referents(self._function), vars(self._function)
        size = self._function.cache_info().currsize
        caches = [one for one in held if type(one) is dict and one is not own and len(one) == size]
        if not caches or self._function.cache_info().maxsize is None:
            return list(islice(caches[-1].items(), _MAX_CACHED)) if caches else []
        # A bounded cache lists each result right after its key.
        keys = set(map(id, caches[-1]))
        return [pair for pair in pairwise(held) if id(pair[0]) in keys][:_MAX_CACHED]
