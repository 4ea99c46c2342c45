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
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from zmqloader._pool.user_code import Source, UserCode


class CodeSpace(importlib.abc.MetaPathFinder):
    def __init__(self, program: str) -> None:
        self._program = program
        self._sources: dict[str, Source] = {}
        self._set_aside: dict[str, ModuleType] = {}  # ours while inactive, else what ours displace

    def suits(self, code: UserCode) -> bool:
        return code.program == self._program and all(
            self._sources.get(name, source).text == source.text
            for name, source in code.modules.items()
        )

    def extend(self, code: UserCode) -> None:
        """Call while it is inactive."""
        self._sources.update(code.modules)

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
        spec = importlib.machinery.ModuleSpec(name, _Loader(source), origin=source.path or None)
        spec.has_location = bool(source.path)
        spec.submodule_search_locations = None if source.folders is None else list(source.folders)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, source: Source) -> None:
        self._source = source

    def exec_module(self, module: ModuleType) -> None:
        path, _, text = self._source
        if path:
            lines = importlib.util.decode_source(text).splitlines(keepends=True)
            linecache.cache[path] = len(text), None, lines, path  # for tracebacks
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))


def _prefer_local_copy(name: str, path: Sequence[str] | None, source: Source) -> Source:
    """Where this host has the same file, data files beside `__file__` are likely to be there."""
    others = (finder for finder in sys.meta_path if not isinstance(finder, CodeSpace))
    with suppress(AttributeError, ImportError, OSError):
        local = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if local and local.origin and Path(local.origin).read_bytes() == source.text:
            folders = source.folders and [os.path.dirname(local.origin), *source.folders]
            return Source(local.origin, folders, source.text)
    return source


class CodeSpaces:
    def __init__(self) -> None:
        self._by_job: dict[bytes, CodeSpace] = {}
        # It outlasts its jobs, as the next epoch may bring a changed dataset with the same code.
        self._active: CodeSpace | None = None

    def add(self, job: bytes, code: UserCode) -> None:
        known = filter(None, (self._active, *self._by_job.values()))
        space = next((space for space in known if space.suits(code)), CodeSpace(code.program))
        self._switch(None)
        space.extend(code)
        self._by_job[job] = space
        self._switch(space)

    def activate(self, job: bytes) -> None:
        self._switch(self._by_job.get(job, self._active))

    def remove(self, job: bytes) -> None:
        self._by_job.pop(job, None)

    def _switch(self, space: CodeSpace | None) -> None:
        if space is not self._active:
            for changing in filter(None, (self._active, space)):
                changing.toggle()
            self._active = space
