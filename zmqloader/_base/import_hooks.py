"""Runs a callback when a library has been imported, without causing that import."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[Any], None]


def when_imported(name: str, callback: Callback) -> None:
    """Call `callback` with the module `name` once that has been imported.

    If the module is in `sys.modules` already, the call is made now.
    """
    if module := sys.modules.get(name):
        callback(module)
        return
    callbacks = _watcher.callbacks.setdefault(name, [])
    if callback not in callbacks:
        callbacks.append(callback)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


class _ImportWatcher:
    """A finder on `sys.meta_path` that wraps the loader of each module that has callbacks."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callback]] = {}
        self._finding: set[str] = set()  # It stops `find_spec` from calling itself for ever.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(name, spec.loader)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    """Wraps a module's real loader, and calls the callbacks after the module has run."""

    def __init__(self, name: str, loader: Any) -> None:
        self._name = name
        self._loader = loader

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._loader, attribute)

    def exec_module(self, module: ModuleType) -> None:
        # The callbacks are removed first, because OpenCV imports itself again while it loads.
        callbacks = _watcher.callbacks.pop(self._name, [])
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in callbacks:
            callback(sys.modules[self._name])


_watcher = _ImportWatcher()
