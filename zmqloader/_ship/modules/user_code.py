"""This module tells the user's own modules from libraries, and gathers their source for pools."""

import functools
import importlib.machinery
import importlib.util
import logging
import os
import re
import struct
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from zmqloader._base import descriptors
from zmqloader._ship.modules.import_graph import Imports, read_imports

logger = logging.getLogger("zmqloader")

_STANDARD_LIBRARY = os.path.dirname(sysconfig.__file__.removesuffix(os.sep + "__init__.py"))
_INSTALLED = re.compile(
    rf"[/\\](site|dist)-packages([/\\]|$)|^{re.escape(_STANDARD_LIBRARY + os.sep)}"
)
_NOT_SHIPPED = {"__main__", "__mp_main__", "sitecustomize", "usercustomize"}
# An unused import of a library with more modules than this is a leftover, and not a plug-in.
_LARGEST_PLUGIN = 30


class ModuleSource(NamedTuple):
    """One of the user's modules, as it is sent to a pool."""

    path: str  # "" for a folder without an __init__.py
    folders: list[str] | None  # a package's __path__
    text: bytes


class UserCode(NamedTuple):
    """All of the user's modules that are sent to a pool with a job."""

    program: str  # jobs of different programs never share modules
    modules: dict[str, ModuleSource]
    # The modules that change others when they are imported, in the trainer's order of import. Each
    # is listed with the modules that it changes, and a worker imports it if it has one of those.
    side_effect_modules: dict[str, list[str]]


class _SeenModule(NamedTuple):
    """What was read from one module's file, kept so that the file is read only once."""

    version: Any  # the module's __spec__ at the time, or None if it was not imported
    source: ModuleSource
    imports: Imports


# Each imported module's source as it was when first seen, since its file may be edited in a run.
_seen: dict[str, _SeenModule] = {}
# What each search for a module that is not imported has found, and the files' times back then.
_searches: dict[str, _SeenModule | None] = {}
_times: dict[str, int] = {}


def is_library(module: str | None, filename: str | None = None) -> bool:
    """Return True if a module is the standard library's, an installed package's or our own."""
    package = str(module).partition(".")[0]
    if package in ("__main__", "zmqloader"):
        return package == "zmqloader"
    if os.path.isabs(path := filename or _filename(str(module))):
        return _is_installed(path)
    return package in sys.stdlib_module_names


@functools.lru_cache(maxsize=8192)
def _is_installed(path: str) -> bool:
    return _INSTALLED.search(path) is not None


def is_users(module: str) -> bool:
    """Return True if this is one of the user's own modules, other than the script."""
    return _find(module) is not None


def imports_of(module: str) -> Imports | None:
    """Return what the script or one of the user's modules imports."""
    seen = _script() if module == "__main__" else _find(module)
    return seen and seen.imports


def words_in(module: str) -> frozenset[str]:
    """Return every word in the source of one of the user's modules."""
    return _words(seen.source.text) if (seen := _find(module)) else frozenset()


@functools.lru_cache(maxsize=1024)
def _words(text: bytes) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.decode(errors="replace")))


def strings_on_import(modules: Iterable[str]) -> set[str]:
    """Return the constants that the user's code may use while these modules are being imported."""
    strings: set[str] = set()
    pending, done = list(modules), {"__main__"}
    while pending:
        if (name := pending.pop()) not in done:
            done.add(name)
            if name in sys.modules and (seen := _find(name)):
                strings |= seen.imports.strings
                pending += [*seen.imports.anywhere, name.rpartition(".")[0]]
    return strings


def plugin_libraries(running: dict[str, Imports]) -> list[str]:
    """Return the small libraries that the user's code imports and never uses, such as codecs."""
    unused = {name for one in running.values() for name in one.unused if name in sys.modules}
    return [
        name
        for name in sorted(unused)
        if _top(name) not in {*sys.stdlib_module_names, "zmqloader"}
        and is_library(name)
        and _is_small(name if _top(name) == "PIL" else _top(name))
    ]


def assigned_in_libraries(running: dict[str, Imports]) -> list[str]:
    """Return the dotted name of each attribute of a library that the user's code assigns to."""
    paths = set()
    for module, imports in running.items():
        for first, _, rest in (path.partition(".") for path in imports.assigned):
            # A library may have come through another module, as with `from common import *`.
            if type(value := _attributes(module).get(first)) is type(sys):
                paths.add(f"{value.__name__}.{rest}")
            elif first in imports.origins:
                paths.add(f"{imports.origins[first]}.{rest}")
    return sorted(path for path in paths if _top(path) != "zmqloader" and is_library(_top(path)))


def running_imports() -> dict[str, Imports]:
    """Return what the script imports, and what each of the user's imported modules does."""
    _forget_stale_searches()
    modules = "__main__", *_loaded_user_modules(sys.modules.copy())
    return {name: imports for name in modules if (imports := imports_of(name))}


@functools.cache
def _is_small(package: str) -> bool:
    return sum(name.startswith(f"{package}.") for name in sys.modules.copy()) <= _LARGEST_PLUGIN


def _loaded_user_modules(loaded: dict[str, Any]) -> list[str]:
    packages = {name for name in loaded if "." not in name and _find(name)}
    return [name for name in loaded if name.partition(".")[0] in packages]


def _script() -> _SeenModule | None:
    if "__main__" not in _seen:
        with suppress(OSError):
            script, package = _filename("__main__"), _attributes("__main__").get("__package__")
            imports = read_imports(Path(script).read_bytes(), package or "")
            _seen["__main__"] = _SeenModule(None, ModuleSource(script, None, b""), imports)
    return _seen.get("__main__")


def gather_user_code() -> UserCode:
    """Return the user's modules that are imported, and those that their functions would import."""
    descriptors.require(2, "read the dataset's code")  # Or a module would pass for a missing one.
    _forget_stale_searches()
    loaded = sys.modules.copy()
    pending = _loaded_user_modules(loaded)
    # Compiled code cannot be sent, and so neither can a package that holds some.
    compiled = {_top(name) for name in pending if _filename(name).endswith((".so", ".pyd"))}
    script = _script()
    pending += script.imports.in_functions if script else []
    found: dict[str, _SeenModule | None] = {}
    while pending:
        name = pending.pop()
        if name not in found and _top(name) not in compiled:
            seen = found[name] = _find(name)
            if seen:
                pending += seen.imports.in_functions if name in loaded else seen.imports.anywhere
                pending.append(name.rpartition(".")[0] or name)
    # A pickle shows which of its equal strings are one object, so all the names are interned.
    modules = {sys.intern(name): seen.source for name, seen in sorted(found.items()) if seen}
    side_effect_modules = {name: _acted_on(name, modules) for name in loaded if name in modules}
    # A function may import its modules at any moment, so a worker must always import whatever
    # changes them. Listing "sys", which is always imported, has that effect.
    sources = filter(None, (script, *found.values()))
    imported_later = {name for seen in sources for name in seen.imports.in_functions}
    side_effect_modules = {
        sys.intern(name): list(map(sys.intern, on)) if imported_later.isdisjoint(on) else ["sys"]
        for name, on in side_effect_modules.items()
        if on
    }
    return UserCode(f"{os.getcwd()} {_filename('__main__')}", modules, side_effect_modules)


def _acted_on(name: str, modules: dict[str, ModuleSource]) -> list[str]:
    """Return the user's modules that importing the module `name` may change."""
    others = [other for other in _seen[name].imports.acted_on if other in modules]
    package = name.rpartition(".")[0]
    if package in modules and re.search(rb"__path__|__file__", modules[package].text):
        others.append(package)  # the package may have found this module by listing its folder
    return others


def _forget_stale_searches() -> None:
    """Search anew for the modules that are not imported, if a folder or such a file has changed."""
    folders = [*map(os.path.abspath, sys.path)]
    times = _times.copy()  # A loader on another thread may change these tables at any moment.
    if not times.keys() >= set(folders) or any(_time(path) != times[path] for path in times):
        _searches.clear()
        _times.clear()
        _times.update({path: _time(path) for path in folders})


def _time(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _find(name: str) -> _SeenModule | None:
    """Read a module without importing anything. Return None unless it is the user's own."""
    if name in sys.modules:
        spec = _attributes(name).get("__spec__")  # a reload makes a new one
        is_current = spec is not None and name in _seen and _seen[name].version is spec
        return _seen[name] if is_current else _read(name, spec)
    try:
        return _searches[name]
    except KeyError:
        found = _searches[name] = _read(name, None)
        package = _seen.get(name.rpartition(".")[0])
        folders = (package and package.source.folders) or []
        for path in [*folders, found.source.path] if found else folders:
            _times.setdefault(path, _time(path))
        return found


def _read(name: str, spec: Any) -> _SeenModule | None:
    if name in _NOT_SHIPPED or not name or is_library(name):
        return None
    located = spec if name in sys.modules else _locate(name)
    if not isinstance(located, importlib.machinery.ModuleSpec) or located.name != name:
        return None
    path, folders = located.origin or "", located.submodule_search_locations
    folders = None if folders is None else [os.path.abspath(folder) for folder in folders]
    places = [os.path.abspath(path)] if path.endswith(".py") else [] if path else folders
    if not places or any(map(_INSTALLED.search, places)):
        return None
    try:
        text = Path(path).read_bytes() if path else b""
    except OSError:
        return None
    if spec is not None and _was_edited_since_import(spec):
        logger.warning(
            "zmqloader: %s has changed since it was imported. Pools run the new one", path
        )
    unchanged = name in _seen and _seen[name].source.text == text
    imports = _seen[name].imports if unchanged else read_imports(text, located.parent or "")
    _seen[name] = _SeenModule(spec, ModuleSource(path and places[0], folders, text), imports)
    return _seen[name]


def _was_edited_since_import(spec: importlib.machinery.ModuleSpec) -> bool:
    """Compare the file's time and size with those that the import left in its cached bytecode."""
    with suppress(OSError, struct.error):
        if spec.cached and spec.origin and not sys.dont_write_bytecode:
            with open(spec.cached, "rb") as cached:
                flags, *stamp = struct.unpack("<4xIII", cached.read(16))
            now = os.stat(spec.origin)
            is_current = stamp == [int(now.st_mtime) & 0xFFFFFFFF, now.st_size]
            return not flags and not is_current and os.access(spec.cached, os.W_OK)
    return False


def _locate(name: str) -> importlib.machinery.ModuleSpec | None:
    """Find a module that has not been imported, without importing its parent packages."""
    parent = name.rpartition(".")[0]
    with suppress(ImportError, KeyError, ValueError):
        if not parent:
            return importlib.util.find_spec(name)
        if (package := _find(parent)) and package.source.folders:
            # Given the full name, the finder would look for the parent, which is not imported.
            spec = importlib.machinery.PathFinder.find_spec(
                name.rpartition(".")[2], package.source.folders
            )
            if spec is not None:
                if spec.submodule_search_locations is not None and not spec.origin:
                    inside = (os.path.join(folder, spec.name) for folder in package.source.folders)
                    spec.submodule_search_locations = list(filter(os.path.isdir, inside))
                spec.name = name
            return spec
    return None


def _top(name: str) -> str:
    return name.partition(".")[0]


def _attributes(module: str) -> dict[str, Any]:
    """Return an imported module's `__dict__`, avoiding getattr, which makes a lazy module load."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(sys.modules[module], "__dict__")
    except (AttributeError, KeyError):
        return {}
    return attributes


def _filename(module: str) -> str:
    return str(_attributes(module).get("__file__") or "")
