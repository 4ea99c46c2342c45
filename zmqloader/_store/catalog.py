"""Finds stores among those that a pool was given with --store.

A trainer may have its copy of a store at another path, or have no copy. The pool's server finds a
store for it by name, and the pool's workers find their own copy by content id. A store is opened
anew each time, because it may be replaced or deleted while the pool runs.
"""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._store.folders import DEFAULT_CACHE, CacheSettings, absolute, is_url
from zmqloader._store.remote.settings import without_overridden
from zmqloader._store.store import Store, open_store

# A pool's worker sets this to its pool's `Catalog.paths`. It is None elsewhere.
served_paths: tuple[str, ...] | None = None

_SECONDS_TO_WAIT = 0.5  # The pool's server relays no batches while it waits for an object store.


def open_each(
    paths: Iterable[str], cache: CacheSettings = DEFAULT_CACHE
) -> Iterator[tuple[str, Store | StoreError]]:
    """Yield each path with the store that is there now, or with the error from opening it.

    URLs come last, as they are slower. On a pool's host, its own settings for the cache win.
    """
    if served_paths is not None:
        cache = without_overridden(cache)
    for path in sorted(paths, key=is_url):
        try:
            store = open_store(path, cache)
        except StoreError as error:
            yield path, error
        else:
            yield path, store


class _RemoteStore:
    """A store at a URL, which is opened in a thread. `latest` is what was found there last."""

    def __init__(self, store: Store) -> None:
        self.latest: Store | StoreError = store
        self._url = store.location
        self._opening: threading.Thread | None = None

    def look_again(self) -> threading.Thread | None:
        """Return the thread that does so, or None if the last look is still going on."""
        if self._opening and self._opening.is_alive():
            return None
        self._opening = threading.Thread(target=self._open, daemon=True)
        self._opening.start()
        return self._opening

    def _open(self) -> None:
        _, self.latest = next(open_each([self._url]))


class Catalog:
    """The pool server's list of its stores. It reads their manifests anew for each answer.

    If an object store is slow, the answer has what was found there before.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """Raise StoreError unless every path holds a store."""
        self.paths = tuple(dict.fromkeys(map(absolute, paths)))
        stores = map(open_store, self.paths)
        self._remote = {store.location: _RemoteStore(store) for store in stores if store.is_remote}

    def describe(self) -> list[dict[str, Any]]:
        """Return the `stores` list that `zmqloader status` shows, without any that are gone."""
        return [
            {"path": path, "content_id": store.manifest.content_id, "samples": store.manifest.count}
            for path, store in self._open_all()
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
        for path, store in self._open_all():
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

    def _open_all(self) -> list[tuple[str, Store | StoreError]]:
        deadline = time.monotonic() + _SECONDS_TO_WAIT
        threads = [remote.look_again() for remote in self._remote.values()]
        found = dict(open_each(path for path in self.paths if path not in self._remote))
        for thread in filter(None, threads):
            thread.join(max(0, deadline - time.monotonic()))
        found.update((url, remote.latest) for url, remote in self._remote.items())
        return [(path, found[path]) for path in self.paths]
