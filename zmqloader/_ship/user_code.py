"""This module tells the user's own modules from libraries, and gathers their source for pools."""

import importlib.machinery
import importlib.util
import logging
import os
import re
import struct
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from zmqloader._ship.import_graph import Imports, read_imports

logger = logging.getLogger("zmqloader")

_STANDARD_LIBRARY = os.path.dirname(sysconfig.__file__.removesuffix(os.sep + "__init__.py"))
_INSTALLED = re.compile(
    rf"[/\\](site|dist)-packages([/\\]|$)|^{re.escape(_STANDARD_LIBRARY + os.sep)}"
)
_NOT_SHIPPED = {"__main__", "__mp_main__", "sitecustomize", "usercustomize"}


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


def is_library(module: str | None, filename: str | None = None) -> bool:
    """Return True if a module is the standard library's, an installed package's or our own."""
    package = str(module).partition(".")[0]
    if package in ("__main__", "zmqloader"):
        return package == "zmqloader"
    if os.path.isabs(path := filename or _filename(str(module))):
        return _INSTALLED.search(path) is not None
    return package in sys.stdlib_module_names


def gather_user_code() -> UserCode:
    """Return the user's modules that are imported, and those that their functions would import."""
    loaded = sys.modules.copy()
    user_packages = {name for name in loaded if "." not in name and _find(name)}
    pending = [name for name in loaded if _top(name) in user_packages]
    # Compiled code cannot be sent, and so neither can a package that holds some.
    compiled = {_top(name) for name in pending if _filename(name).endswith((".so", ".pyd"))}
    script = _filename("__main__")
    if "__main__" not in _seen:
        with suppress(OSError):
            package = _attributes("__main__").get("__package__") or ""
            imports = read_imports(Path(script).read_bytes(), package)
            _seen["__main__"] = _SeenModule(None, ModuleSource(script, None, b""), imports)
    pending += _seen["__main__"].imports.in_functions if "__main__" in _seen else []
    found: dict[str, _SeenModule | None] = {}
    while pending:
        name = pending.pop()
        if name not in found and _top(name) not in compiled:
            seen = found[name] = _find(name)
            if seen:
                pending += seen.imports.in_functions if name in loaded else seen.imports.anywhere
                pending.append(name.rpartition(".")[0] or name)
    modules = {name: seen.source for name, seen in sorted(found.items()) if seen}
    side_effect_modules = {name: _acted_on(name, modules) for name in loaded if name in modules}
    # A function may import its modules at any moment, so a worker must always import whatever
    # changes them. Listing "sys", which is always imported, has that effect.
    sources = filter(None, (_seen.get("__main__"), *found.values()))
    imported_later = {name for seen in sources for name in seen.imports.in_functions}
    side_effect_modules = {
        name: on if imported_later.isdisjoint(on) else ["sys"]
        for name, on in side_effect_modules.items()
        if on
    }
    return UserCode(f"{os.getcwd()} {script}", modules, side_effect_modules)


def _acted_on(name: str, modules: dict[str, ModuleSource]) -> list[str]:
    """Return the user's modules that importing the module `name` may change."""
    others = [other for other in _seen[name].imports.acted_on if other in modules]
    package = name.rpartition(".")[0]
    if package in modules and re.search(rb"__path__|__file__", modules[package].text):
        others.append(package)  # the package may have found this module by listing its folder
    return others


def _find(name: str) -> _SeenModule | None:
    """Read a module without importing anything. Return None unless it is the user's own."""
    if name in _NOT_SHIPPED or not name or is_library(name):
        return None
    spec = _attributes(name).get("__spec__")  # a reload makes a new one
    if spec is not None and name in _seen and _seen[name].version is spec:
        return _seen[name]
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
