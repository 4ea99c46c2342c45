"""Lets a pool's processes import the modules that came with a job."""

import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from zmqloader._ship.modules.import_guard import run_files_protected
from zmqloader._ship.modules.user_code import ModuleSource, UserCode

logger = logging.getLogger("zmqloader")


class ShippedModules(importlib.abc.MetaPathFinder):
    """The modules of the user's program, and the finder that imports them."""

    def __init__(self, code: UserCode) -> None:
        self.failures = ""  # a sentence for each module that failed to import
        self.run_started = time.time()  # when the trainer's process started
        self._sources = code.modules
        self._side_effect_modules = dict(code.side_effect_modules)  # that are yet to be imported

    def install(self) -> None:
        """Put these modules before any others, even those of the same name that are imported."""
        for name in [n for n in sys.modules if n.partition(".")[0] in self._sources]:
            del sys.modules[name]
        sys.meta_path.insert(0, self)

    def import_side_effect_modules(self) -> None:
        """Import each module that changes an imported one, as by filling its registry.

        A failed import is noted and not raised, because the job may not need that module.
        """
        while due := [
            n
            for n, on in self._side_effect_modules.items()
            if not sys.modules.keys().isdisjoint(on)
        ]:
            for name in due:
                del self._side_effect_modules[name]
                try:
                    importlib.import_module(name)
                except (Exception, SystemExit) as error:
                    self.failures += f" The module {name} failed to import there: {error!r}."
                    logger.warning("the job's module %s failed to import: %r", name, error)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._sources:
            return None
        source = _prefer_local_copy(name, path, self._sources[name])
        inside = [n.rpartition(".") for n in self._sources if n.startswith(f"{name}.")]
        children = {
            child: self._sources[f"{name}.{child}"].folders is not None
            for parent, _, child in inside
            if parent == name
        }
        loader = _Loader(name, source, children, self.run_started)
        spec = importlib.machinery.ModuleSpec(name, loader, origin=source.path or None)
        spec.has_location = bool(source.path)
        spec.submodule_search_locations = None if source.folders is None else list(source.folders)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    """Runs a module from the source that came with a job. Its base class finds data files."""

    def __init__(
        self, name: str, source: ModuleSource, children: dict[str, bool], run_started: float
    ) -> None:
        super().__init__(name, source.path or os.path.join((source.folders or [""])[0], "-"))
        self._source = source
        self._children = children
        self._run_started = run_started

    def exec_module(self, module: ModuleType) -> None:
        path, folders, text = self._source
        for folder in folders or ():
            if not os.path.isdir(folder):
                sys.path_importer_cache[folder] = _AbsentFolder(self._children)
        if path:
            lines = importlib.util.decode_source(text).splitlines(keepends=True)
            linecache.cache[path] = len(text), None, lines, path  # for tracebacks
            with run_files_protected(module, self._run_started):
                exec(compile(text, path, "exec", dont_inherit=True), vars(module))
        if self._children:
            vars(module).setdefault("__getattr__", self._import_child)

    def _import_child(self, child: str) -> ModuleType:
        """Import a submodule on first use, as the trainer may have had it imported already."""
        if child not in self._children:
            raise AttributeError(f"module {self.name!r} has no attribute {child!r}")
        return importlib.import_module(f"{self.name}.{child}")


class _AbsentFolder:
    """Lets pkgutil list a package whose folder is on the trainer's host."""

    def __init__(self, children: dict[str, bool]) -> None:
        self._children = children  # each with whether it is a package

    def iter_modules(self, prefix: str = "") -> list[tuple[str, bool]]:
        return [(prefix + name, is_package) for name, is_package in sorted(self._children.items())]

    def find_spec(
        self, name: str, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        ours = (finder for finder in sys.meta_path if isinstance(finder, ShippedModules))
        return next((finder.find_spec(name) for finder in ours), None)


def _prefer_local_copy(name: str, path: Sequence[str] | None, source: ModuleSource) -> ModuleSource:
    """Use this host's path for an identical file, as its data files probably lie beside it."""
    others = (finder for finder in sys.meta_path if not isinstance(finder, ShippedModules))
    with suppress(AttributeError, ImportError, OSError):
        local = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if local and local.origin and Path(local.origin).read_bytes() == source.text:
            folders = source.folders and [os.path.dirname(local.origin), *source.folders]
            return ModuleSource(local.origin, folders, source.text)
    return source
