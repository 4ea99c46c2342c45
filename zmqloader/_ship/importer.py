"""Lets a pool's worker import the modules that came with a job.

Two jobs may each have a `dataset.py`. So each program's modules live in a space of their own, and
only the running job's are in `sys.modules`.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from zmqloader._ship.user_code import ModuleSource, UserCode


class CodeSpace(importlib.abc.MetaPathFinder):
    """The modules that came with one program's jobs, and the finder that imports them."""

    def __init__(self, program: str) -> None:
        self._program = program
        self._sources: dict[str, ModuleSource] = {}
        self._side_effect_modules: dict[str, list[str]] = {}  # that are yet to be imported
        # While the space is inactive, this holds its imported modules. While it is active, this
        # holds the modules of the same names that were in `sys.modules` before.
        self._set_aside: dict[str, ModuleType] = {}

    def suits(self, code: UserCode) -> bool:
        return code.program == self._program and all(
            self._sources.get(name, source).text == source.text
            for name, source in code.modules.items()
        )

    def extend(self, code: UserCode) -> None:
        """Add another job's modules. Call this only while the space is inactive."""
        self._side_effect_modules |= {
            name: on for name, on in code.side_effect_modules.items() if name not in self._sources
        }
        self._sources.update(code.modules)

    def import_side_effect_modules(self) -> Iterator[tuple[str, BaseException]]:
        """Import each module that changes an imported one, as by filling its registry.

        A failed import is yielded and not raised, because the job may not need that module.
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
                    yield name, error

    def has_run(self) -> bool:
        """Return True if any of its modules was imported. Call this only while it is inactive."""
        return bool(self._set_aside)

    def toggle(self) -> None:
        """Swap it into the import system, or out."""
        names = [n for n in sys.modules.copy() if n.partition(".")[0] in self._sources]
        leaving = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self._set_aside)
        self._set_aside = leaving
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        else:
            sys.meta_path.insert(0, self)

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
        loader = _Loader(name, source, children)
        spec = importlib.machinery.ModuleSpec(name, loader, origin=source.path or None)
        spec.has_location = bool(source.path)
        spec.submodule_search_locations = None if source.folders is None else list(source.folders)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    """Runs a module from the source that came with a job. Its base class finds data files."""

    def __init__(self, name: str, source: ModuleSource, children: dict[str, bool]) -> None:
        super().__init__(name, source.path or os.path.join((source.folders or [""])[0], "-"))
        self._source = source
        self._children = children

    def exec_module(self, module: ModuleType) -> None:
        path, folders, text = self._source
        for folder in folders or ():
            if not os.path.isdir(folder):
                sys.path_importer_cache[folder] = _AbsentFolder(self._children)
        if path:
            lines = importlib.util.decode_source(text).splitlines(keepends=True)
            linecache.cache[path] = len(text), None, lines, path  # for tracebacks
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
        spaces = (finder for finder in sys.meta_path if isinstance(finder, CodeSpace))
        return next((space.find_spec(name) for space in spaces), None)


def _prefer_local_copy(name: str, path: Sequence[str] | None, source: ModuleSource) -> ModuleSource:
    """Use this host's path for an identical file, as its data files probably lie beside it."""
    others = (finder for finder in sys.meta_path if not isinstance(finder, CodeSpace))
    with suppress(AttributeError, ImportError, OSError):
        local = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if local and local.origin and Path(local.origin).read_bytes() == source.text:
            folders = source.folders and [os.path.dirname(local.origin), *source.folders]
            return ModuleSource(local.origin, folders, source.text)
    return source


class CodeSpaces:
    """All of a worker's code spaces. At most one of them is active, which means importable."""

    def __init__(self) -> None:
        self.has_leftovers = False  # modules that are gone may have registered things in libraries
        # A space outlasts its jobs, as the next epoch may bring a new dataset and the same code.
        self._spaces: list[CodeSpace] = []
        self._by_job: dict[bytes, CodeSpace] = {}
        self._active: CodeSpace | None = None

    def add(self, job: bytes, code: UserCode) -> CodeSpace:
        space = next((space for space in self._spaces if space.suits(code)), None)
        if space is None:
            self.forget_unused()
            self._spaces.append(space := CodeSpace(code.program))
        self._switch(None)
        space.extend(code)
        self._by_job[job] = space
        self._switch(space)
        return space

    def activate(self, job: bytes) -> None:
        self._switch(self._by_job.get(job, self._active))

    def remove(self, job: bytes) -> None:
        self._by_job.pop(job, None)

    def forget_unused(self) -> None:
        self._switch(None)
        for space in self._spaces.copy():
            if space not in self._by_job.values():
                self.has_leftovers |= space.has_run()
                self._spaces.remove(space)

    def _switch(self, space: CodeSpace | None) -> None:
        if space is not self._active:
            for changing in filter(None, (self._active, space)):
                changing.toggle()
            self._active = space
