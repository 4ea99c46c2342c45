"""Keeps track of the stores that a pool was given with --store.

A trainer may have its copy of a store at another path, or have no copy. The pool's server finds a
store for it by name, and the pool's workers find their own copy by content id.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from zmqloader._store.store import open_store

# A pool's worker sets this to the paths of the pool's stores, by content id. It is None elsewhere.
served_paths: Mapping[str, str] | None = None


class Catalog:
    """The pool server's list of its stores. It keeps their manifests, and no open files."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self._manifests = {p: open_store(p).manifest for p in map(os.path.abspath, paths)}
        self.paths = {manifest.content_id: path for path, manifest in self._manifests.items()}

    def describe(self) -> list[dict[str, Any]]:
        """Return the `stores` list that `zmqloader status` shows."""
        return [
            {"path": path, "content_id": manifest.content_id, "samples": manifest.count}
            for path, manifest in self._manifests.items()
        ]

    def look_up(self, name: str) -> dict[str, Any]:
        """Return the answer for a trainer that asks for a store's manifest.

        `name` is the end of the store's path, or at least the first 12 digits of its content id.
        Unless exactly one store matches, the answer has no manifest, and its "trouble" completes
        the sentence "the pool at ADDRESS ...".
        """
        ending = PurePath(name).parts
        matches = {
            manifest.content_id: manifest
            for path, manifest in self._manifests.items()
            if (len(name) >= 12 and manifest.content_id.startswith(name))
            or PurePath(path).parts[-len(ending) :] == ending
        }
        if len(matches) == 1:
            return {"manifest": matches.popitem()[1].encode()}
        served = ", ".join(self._manifests) or "none"
        problem = "has several stores of that name" if matches else "was not given it with --store"
        return {"manifest": None, "trouble": f"{problem} (it has {served})"}
