"""This module finds the generators in the globals and classes of installed packages.

Only the packages that a job refers to are read, and those that they refer to in turn. A generator
of any other package is none of the job's business, and another thread may be using it. Each module
is read once, and workers inherit the results from whoever forks them.
"""

import dis
import functools
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.owned.scan import scan
from zmqloader._fetch.owned.watchlist import CACHED_FUNCTION
from zmqloader._ship.modules.user_code import is_library

# These have no generators for data but the global ones. Some have one for the names of files.
_LEFT_ALONE = frozenset({"numpy", "torch", "zmqloader", "", *sys.stdlib_module_names})
_IMPORT = dis.opmap["IMPORT_NAME"]
_MAX_OBJECTS = 500  # how many objects are looked at inside one global
# Packages have too many empty globals to watch them all, so only those with such names are.
_NAME_OF_A_GENERATOR = re.compile(
    r"(rng|(^|_)(rand|random|gen|rs)|random_?(state|generator)|^_*(get_)?generator)s?_*$", re.I
)


class Place(NamedTuple):
    """A module's global or a class's attribute that holds a generator, or may do so later."""

    path: str
    namespace: Mapping[str, Any]
    name: str


class _Contents(NamedTuple):
    module: Any
    places: list[Place]
    packages: set[str]  # those that the module's globals come from
    imported_inside: set[str]  # the packages that its functions import


_contents: dict[str, _Contents] = {}


def package_of(module_name: Any) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def places_in(packages: set[str]) -> list[Place]:
    """Return the places in these packages, and in those that they refer to.

    They come in the order in which their modules were imported. So a generator is named after the
    module that made it, whichever others have imported it from there.
    """
    if not (packages := packages - _LEFT_ALONE):
        return []
    return _places_in(
        frozenset(packages), len(sys.modules), id(next(reversed(sys.modules.values())))
    )


@functools.lru_cache(maxsize=16)
def _places_in(packages: frozenset[str], *_imports_so_far: int) -> list[Place]:
    modules = dict(sys.modules)
    by_package: dict[str, list[str]] = {}
    for name in modules:
        by_package.setdefault(package_of(name), []).append(name)
    waiting, done, places = set(packages), set(_LEFT_ALONE), {}
    while waiting := waiting - done:
        done.add(package := waiting.pop())
        for name in by_package.get(package, ()):
            if name not in _contents or _contents[name].module is not modules[name]:
                _contents[name] = _read_module(name, modules[name])
            places[name] = _contents[name].places
            waiting |= _contents[name].packages
            # Following these any further would reach every optional dependency of every package.
            if package in packages:
                waiting |= _contents[name].imported_inside
    return [place for name in modules for place in places.get(name, ())]


def _read_module(name: str, module: Any) -> _Contents:
    contents = _Contents(module, [], set(), set())
    if issubclass(type(module), types.ModuleType):
        namespace = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
        if is_library(name, namespace.get("__file__") or "-"):
            _read_namespace(name, namespace, contents)
    return contents


def _read_namespace(path: str, namespace: Mapping[str, Any], contents: _Contents) -> None:
    for name, value in list(namespace.items()):
        kind = type(value)
        if kind is types.FunctionType:
            contents.packages.add(package_of(value.__module__))
            contents.imported_inside.update(_imports_of(value.__code__))
            holds = value.__closure__ or value.__defaults__ or value.__kwdefaults__
            if holds and path.startswith(str(value.__module__)):
                contents.places.extend([Place(path, namespace, name)] * _has_generator(value))
        elif issubclass(kind, str | bytes | int | float) or str(name).startswith("__"):
            continue
        elif issubclass(kind, types.ModuleType):
            imported = object.__getattribute__(value, "__dict__").get("__name__")
            contents.packages.add(package_of(imported))
        elif issubclass(kind, type):
            made_in = vars(value).get("__module__")
            contents.packages.add(package_of(made_in))
            if f"{made_in}.{value.__qualname__}" == f"{path}.{name}":
                _read_namespace(f"{path}.{name}", vars(value), contents)
        else:
            may_fill = kind in (type(None), dict, CACHED_FUNCTION)
            if (may_fill and _NAME_OF_A_GENERATOR.search(str(name))) or _has_generator(value):
                contents.places.append(Place(path, namespace, name))


def _has_generator(value: Any) -> bool:
    """Return True if a value holds any generator but the global ones, which scipy's objects do."""
    known = set(map(id, global_generators().values()))
    return value is not None and scan([value], known, _MAX_OBJECTS).has_generator


def _imports_of(code: types.CodeType) -> Iterator[str]:
    """Yield the packages that a function imports. With `dis`, a large package takes seconds."""
    operations, arguments, at = code.co_code[::2], code.co_code[1::2], -1
    while (at := operations.find(_IMPORT, at + 1)) >= 0:
        high = arguments[at - 1] if operations[at - 1] == dis.EXTENDED_ARG else 0
        yield package_of(code.co_names[high << 8 | arguments[at]])
