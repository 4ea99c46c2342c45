"""Tells the user's own modules from libraries, and gathers their source for pools."""

import ast
import importlib.machinery
import importlib.util
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_STANDARD_LIBRARY = os.path.dirname(sysconfig.__file__.removesuffix(os.sep + "__init__.py"))
_NOT_SHIPPED = {"__main__", "__mp_main__", "sitecustomize", "usercustomize"}
_INDENTED_IMPORT = re.compile(rb"[ \t:;](from|import)\s")


class Source(NamedTuple):
    path: str  # "" for a folder without an __init__.py
    folders: list[str] | None  # a package's __path__
    text: bytes


class UserCode(NamedTuple):
    program: str  # jobs of different programs never share modules
    modules: dict[str, Source]


class _Seen(NamedTuple):
    spec: Any  # a reload makes a new one
    source: Source
    imports: list[str]


# Each module's source as it was when first seen, since the file may be edited during a run.
_seen: dict[str, _Seen] = {}


def is_library(module: str | None, filename: str | None = None) -> bool:
    package = str(module).partition(".")[0]
    if package == "__main__":
        return False
    if package in sys.stdlib_module_names or package == "zmqloader":
        return True
    return "-packages" in (filename or _filename(str(module)))


def gather_user_code() -> UserCode:
    """The user's modules that are imported, and those that their functions would import."""
    loaded = sys.modules.copy()
    # Compiled code cannot travel, and so neither can a package that holds some.
    compiled = {_top(name) for name in loaded if _filename(name).endswith((".so", ".pyd"))}
    ours = {top for top in set(map(_top, loaded)) - compiled if top in loaded and _find(top)}
    pending = [name for name in loaded if _top(name) in ours]
    script = _filename("__main__")
    with suppress(OSError):
        package = _attributes("__main__").get("__package__") or ""
        pending += _imports_of(Path(script).read_bytes(), package, everywhere=False)
    modules: dict[str, Source] = {}
    tried = set()
    while pending:
        name = pending.pop()
        if name not in tried and _top(name) not in compiled:
            tried.add(name)
            if found := _find(name):
                modules[name] = found.source
                pending += [*found.imports, name.rpartition(".")[0] or name]
    return UserCode(f"{os.getcwd()} {script}", dict(sorted(modules.items())))


def _find(name: str) -> _Seen | None:
    """Without importing anything."""
    if name in _NOT_SHIPPED or not name or is_library(name):
        return None
    spec = _attributes(name).get("__spec__")
    if name in _seen and _seen[name].spec is spec:
        return _seen[name]
    located = spec if name in sys.modules else _locate(name)
    if not isinstance(located, importlib.machinery.ModuleSpec) or located.name != name:
        return None
    path, folders = located.origin or "", located.submodule_search_locations
    folders = None if folders is None else [os.path.abspath(folder) for folder in folders]
    places = [os.path.abspath(path)] if path.endswith(".py") else [] if path else folders
    if not places or any("-packages" in p or p.startswith(_STANDARD_LIBRARY) for p in places):
        return None
    try:
        text = Path(path).read_bytes() if path else b""
    except OSError:
        return None
    imports = _imports_of(text, located.parent or "", everywhere=name not in sys.modules)
    _seen[name] = _Seen(spec, Source(path and places[0], folders, text), imports)
    return _seen[name]


def _locate(name: str) -> importlib.machinery.ModuleSpec | None:
    parent = name.rpartition(".")[0]
    with suppress(ImportError, KeyError, ValueError):
        if not parent:
            return importlib.util.find_spec(name)
        if (package := _find(parent)) and package.source.folders:
            # Under its last name, or the finder would ask the parent, which is not imported.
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


def _imports_of(text: bytes, package: str, everywhere: bool) -> list[str]:
    """Unless `everywhere`, only those inside functions, as the others have been run."""
    if not everywhere and not _INDENTED_IMPORT.search(text):
        return []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return []
    functions = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))
    scopes: list[ast.AST] = [tree] if everywhere else list(functions)
    return [name for scope in scopes for node in ast.walk(scope) for name in _names(node, package)]


def _names(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        with suppress(ImportError):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _top(name: str) -> str:
    return name.partition(".")[0]


def _attributes(module: str) -> dict[str, Any]:
    """Not with getattr, which makes a lazy module load."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(sys.modules[module], "__dict__")
    except (AttributeError, KeyError):
        return {}
    return attributes


def _filename(module: str) -> str:
    return str(_attributes(module).get("__file__") or "")
