"""The stores that a pool was given with --store."""

import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from zmqloader._store.store import open_store

# In a pool's worker, the paths of the pool's stores by content id. Elsewhere it is None.
served_paths: Mapping[str, str] | None = None


class Catalog:
    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self._manifests = {p: open_store(p).manifest for p in map(os.path.abspath, paths)}
        self.paths = {manifest.content_id: path for path, manifest in self._manifests.items()}

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"path": path, "content_id": manifest.content_id, "samples": manifest.count}
            for path, manifest in self._manifests.items()
        ]

    def look_up(self, name: str) -> dict[str, Any]:
        """By content id or its first 12 digits, or by the end of a path."""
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
