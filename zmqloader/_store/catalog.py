"""Finds stores among those that a pool was given with --store.

A trainer may have its copy of a store at another path, or have no copy. The pool's server finds a
store for it by name, and the pool's workers find their own copy by content id. Only the paths are
remembered, because a store may be replaced or deleted while the pool runs.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._store.folders import DEFAULT_CACHE, CacheSettings, absolute
from zmqloader._store.store import Store, open_store

# A pool's worker sets this to its pool's `Catalog.paths`. It is None elsewhere.
served_paths: tuple[str, ...] | None = None


def open_each(
    paths: Iterable[str], cache: CacheSettings = DEFAULT_CACHE
) -> Iterator[tuple[str, Store | StoreError]]:
    """Yield each path with the store that is there now, or with the error from opening it."""
    for path in paths:
        try:
            store = open_store(path, cache)
        except StoreError as error:
            yield path, error
        else:
            yield path, store


class Catalog:
    """The pool server's list of its stores. It reads their manifests anew for each answer."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """Raise StoreError unless every path holds a store."""
        self.paths = tuple(dict.fromkeys(map(absolute, paths)))
        for path in self.paths:
            open_store(path)

    def describe(self) -> list[dict[str, Any]]:
        """Return the `stores` list that `zmqloader status` shows, without any that are gone."""
        return [
            {"path": path, "content_id": store.manifest.content_id, "samples": store.manifest.count}
            for path, store in open_each(self.paths)
            if not isinstance(store, StoreError)
        ]

    def look_up(self, name: str) -> dict[str, Any]:
        """Return the answer for a trainer that asks for a store's manifest.

        `name` is the end of the store's path, or at least the first 12 digits of its content id.
        Unless exactly one store matches, the answer has no manifest, and its "trouble" completes
        the sentence "the pool at ADDRESS ...".
        """
        ending = PurePath(name).parts
        matches = {}
        for path, store in open_each(self.paths):
            is_named = PurePath(path).parts[-len(ending) :] == ending
            if isinstance(store, StoreError):
                if is_named:  # Another store of the same name must not take its place.
                    return {"manifest": None, "trouble": f"can no longer open it: {store}"}
            elif is_named or (len(name) >= 12 and store.manifest.content_id.startswith(name)):
                matches[store.manifest.content_id] = store.manifest
        if len(matches) == 1:
            return {"manifest": matches.popitem()[1].encode()}
        served = ", ".join(self.paths) or "none"
        problem = "has several stores of that name" if matches else "was not given it with --store"
        return {"manifest": None, "trouble": f"{problem} (it has {served})"}
