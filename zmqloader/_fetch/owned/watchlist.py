"""This module notices when an object gets a new attribute or item, which may be a generator."""

import functools
import gc
from collections.abc import Mapping
from itertools import islice, pairwise, repeat
from operator import is_
from types import MappingProxyType
from typing import Any

from zmqloader._fetch.generators import is_generator

CACHED_FUNCTION = type(functools.cache(len))
_MAX_WATCHED = 20_000  # Checking this many takes about a millisecond.
_MAX_CACHED = 64  # A function's cache is no longer watched once it has this many results.

Added = tuple[str, Any, bool]  # a value's path, the value, and whether it is an attribute


class Watchlist:
    """Holds containers that may grow, and names whose value is None for now."""

    def __init__(self) -> None:
        # These are parallel lists, so that a check runs no Python code for each entry.
        self._holders: list[Any] = []
        self._sizes: list[int] = []
        self._paths: list[tuple[str, bool]] = []  # and whether the holder is a namespace
        self._namespaces: list[Mapping[str, Any]] = []
        self._names: list[str] = []
        self._empty: dict[str, None] = {}  # the path of each name

    def watch_container(self, path: str, container: Any, is_namespace: bool = False) -> None:
        if len(self._holders) < _MAX_WATCHED:
            self._holders.append(container)
            self._sizes.append(len(container))
            self._paths.append((path, is_namespace))

    def watch_namespace(self, path: str, namespace: Mapping[str, Any]) -> None:
        self.watch_container(path, namespace, is_namespace=True)
        for name, value in list(namespace.items()):
            if value is None and not str(name).startswith("__"):
                self.watch_name(path, namespace, name)

    def watch_name(self, path: str, namespace: Mapping[str, Any], name: str) -> None:
        if len(self._names) < _MAX_WATCHED and f"{path}.{name}" not in self._empty:
            self._empty[f"{path}.{name}"] = None
            self._namespaces.append(MappingProxyType(namespace))
            self._names.append(name)

    def watch_cache(self, path: str, function: Any) -> list[Added]:
        """Watch the results of a function under `lru_cache`, and return those that it has now."""
        self.watch_container(path, results := _CachedResults(function))
        return _last_items(path, results, len(results), False)

    def added(self) -> list[Added]:
        """Return what has been added or assigned since the last call."""
        added: list[Added] = []
        if (sizes := list(map(len, self._holders))) != self._sizes:
            entries = zip(self._paths, self._holders, self._sizes, sizes, strict=True)
            for (path, is_namespace), holder, old, new in entries:
                if new > old:
                    added += _last_items(path, holder, new - old, is_namespace)
            self._sizes = sizes
        values = list(map(MappingProxyType.get, self._namespaces, self._names))  # type: ignore[arg-type]
        if not all(map(is_, values, repeat(None))):
            for at, path in reversed(list(enumerate(self._empty))):
                if values[at] is not None:
                    added.append((path, values[at], True))
                    del self._empty[path], self._namespaces[at], self._names[at]
        return added


def _last_items(path: str, holder: Any, count: int, is_namespace: bool) -> list[Added]:
    """Return a holder's last items. Keys name them, as each worker adds them in another order."""
    if isinstance(holder, list):
        pairs: Any = enumerate(list.__getitem__(holder, slice(-count, None)), len(holder) - count)
    elif isinstance(holder, _CachedResults):
        pairs = holder.items()
    else:
        pairs = islice(
            reversed(dict.items(holder) if isinstance(holder, dict) else holder.items()), count
        )
    if is_namespace:
        return [(f"{path}.{key}", value, True) for key, value in pairs]
    return [(f"{path}[{key!r}]", value, False) for key, value in pairs]


class _CachedResults:
    """The results that a function under `lru_cache` has kept."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __len__(self) -> int:
        return min(int(self._function.cache_info().currsize), _MAX_CACHED)

    def items(self) -> list[tuple[Any, Any]]:
        held = gc.get_referents(self._function)
        if self._function.cache_info().maxsize is not None:
            # A bounded cache lists each result right after its key.
            return [(key, result) for key, result in pairwise(held) if is_generator(result)]
        caches = [one for one in held if type(one) is dict and one is not vars(self._function)]
        return list(islice(caches[0].items(), _MAX_CACHED)) if caches else []
