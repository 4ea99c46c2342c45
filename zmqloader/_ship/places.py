"""This module names what an import makes, so that another process can find and change its own.

The trainer describes a module, class or function as a Place. The process that loads the job finds
its own object there, and `assign` gives that object's attributes the trainer's values.
"""

import enum
import functools
import importlib
import os
import sys
import types
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

import cloudpickle

from zmqloader._base.errors import warn
from zmqloader._ship.modules.user_code import is_library

SCRIPTS = "__main__", "__mp_main__"  # the second is its name in a rank that multiprocessing spawned
_MODULE_RECORDS = frozenset(
    f"__{name}__"
    for name in """all annotate annotations builtins cached conditional_annotations dir doc file
    getattr loader name package path spec warningregistry""".split()
)

# What the imports had made before `assign` replaced it, by the owner's id and the attribute's name.
# A Place means that original. Holding it also keeps its finalizer from running.
_replaced: dict[tuple[int, str], tuple[Any, Any]] = {}


class Place(NamedTuple):
    """Where an import leaves an object."""

    module: str
    path: str = ""  # a qualified name, or nothing for the module itself
    layer: int | None = None  # for a function, how many of its decorators are included

    def __str__(self) -> str:
        return f"{self.module}.{self.path}".rstrip(".")


# The functions that have fewer decorators in this process than in the trainer.
_unwrapped: set[Place] = set()


class Deleted:
    """As a value for `assign`, this class stands for an attribute that the trainer lacks."""


class KeepOnly(NamedTuple):
    """As a value for `assign`, the attributes of a class. Any other is deleted."""

    names: list[str]


class Entry(NamedTuple):
    """As a value for `assign`, an item to put in a dict. The attribute then serves as its label."""

    table: Place
    keys: tuple[Any, ...]  # one for each level of dicts
    value: Any


# A class knows its subclasses only while something else holds them, which this dict does.
_subclasses: dict[type, None] = {}
SUBCLASSES = Place(__name__, "_subclasses")


class HostPath(NamedTuple):
    """An absolute path, which an import may have built from a folder that differs between hosts."""

    value: Any
    # The path as seen from the folder in each environment variable, and from the module's ("").
    relative: dict[str, str]

    @classmethod
    def of(cls, value: Any, module: str) -> "HostPath":
        relative = {}
        for name, folder in sorted(_folders(module)):
            if not name or str(value).startswith(folder):
                with suppress(ValueError):  # it is on another drive
                    relative[name] = os.path.relpath(value, folder).replace(os.sep, "/")
        return cls(value, relative)

    def choose(self, own: Any, module: str) -> Any:
        """Return the import's own value if it is this host's form of the same path."""
        same = (
            os.path.normpath(os.path.join(folder, self.relative[name]))
            for name, folder in _folders(module)
            if name in self.relative
        )
        return own if is_absolute_path(own) and os.path.normpath(own) in same else self.value


def _folders(module: str) -> list[tuple[str, str]]:
    file = attributes_of(sys.modules.get(module)).get("__file__") or ""
    folders = [("", os.path.dirname(file)), *os.environ.items()]
    return [(name, folder) for name, folder in folders if os.path.isabs(folder)]


def is_absolute_path(value: Any) -> bool:
    return issubclass(type(value), str | PurePath) and os.path.isabs(value)


def attributes_of(value: Any) -> Any:
    """Return an object's `__dict__`, without running a `__getattr__` or loading a lazy module."""
    try:
        if issubclass(type(value), type):
            return type.__getattribute__(value, "__dict__")
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}


def is_special(name: str) -> bool:
    """Return True for a name such as Python and metaclasses use for their own records."""
    return (len(name) > 2 and name[0] == name[-1] == "_") or name == "_abc_impl"


def is_module_record(name: str) -> bool:
    """Return True for a global that Python gives to a module, or reads from it."""
    return name in _MODULE_RECORDS


def is_importable(module: Any) -> bool:
    """Return True if another process is to import the module of this name."""
    if not isinstance(module, str) or module in SCRIPTS or module not in sys.modules:
        return False
    by_value = cloudpickle.list_registry_pickle_by_value()
    return not any(f"{module}.".startswith(f"{name}.") for name in by_value)


def layers_of(value: Any) -> list[Any]:
    """Return the function inside any decorators, and then each wrapper, ending with `value`."""
    layers: list[Any] = []
    while value is not None and not any(value is layer for layer in layers):
        layers.insert(0, value)
        if type(value) in (staticmethod, classmethod):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        elif type(value) is functools.cached_property:
            value = value.func
        else:
            value = attributes_of(value).get("__wrapped__")
    return layers


def place_of(value: Any) -> Place | None:
    """Return where a module, class, function or decorated function says it is, if it is there."""
    if issubclass(type(value), types.ModuleType):
        name = attributes_of(value).get("__name__")
        return Place(name) if is_importable(name) and sys.modules[name] is value else None
    is_class = issubclass(type(value), type)
    named = value if is_class else (layers_of(value) or [None])[0]
    if not (is_class or type(named) is types.FunctionType) or not is_importable(named.__module__):
        return None
    place = Place(named.__module__, named.__qualname__)
    found: Any = sys.modules[place.module]
    for part in place.path.split("."):
        found = attributes_of(found).get(part)
    if is_class:
        return place if found is value else None
    layer = next((n for n, layer in enumerate(layers_of(found)) if layer is value), None)
    return None if layer is None else place._replace(layer=layer)


def owner_of(path: str) -> tuple[Any, str]:
    """Return the object that has the attribute of this dotted name, or None, and the last name."""
    first, *others, name = path.split(".")
    owner = sys.modules.get(first)
    for other in others:
        owner = attributes_of(owner).get(other)
    return owner if name in attributes_of(owner) else None, name


def place_of_singleton(value: Any) -> Place | None:
    """Return where a module keeps an object whose identity is all that matters, as a sentinel."""
    if value is os.environ:
        return Place("os", "environ")
    kind: Any = type(value)
    known = _sentinels(len(sys.modules)) if kind is object else _singletons(kind)
    return known.get(id(value), (None, None))[1]


@functools.lru_cache(maxsize=1)
def _sentinels(_module_count: int) -> dict[int, tuple[Any, Place]]:
    """Return the globals that are a bare `object()`. They are searched anew after an import."""
    # A module is listed once its import has finished, so the one that made an object comes first.
    return {
        id(value): (value, Place(module, name))
        for module in reversed(sys.modules.copy())
        for name, value in list(attributes_of(sys.modules.get(module)).items())
        if type(value) is object and is_importable(module)
    }


@functools.lru_cache(maxsize=1024)
def _singletons(kind: type) -> dict[int, tuple[Any, Place]]:
    """Return the instances without state that the library which defines their class has named."""
    module = kind.__module__
    if kind.__bases__ != (object,) or not is_importable(module) or not is_library(module):
        return {}
    return {
        id(value): (value, Place(module, name))
        for name, value in list(attributes_of(sys.modules[module]).items())
        if type(value) is kind and hasattr(value, "__dict__") and not vars(value)
    }


def find_singleton(place: Place) -> Any:
    """Return a sentinel. One that the script has added to a module is made anew."""
    with suppress(ImportError, AttributeError):
        if type(found := find(place)) is object or is_library(place.module):
            return found
    return object()


def find(place: Place) -> Any:
    """Return what this process's import of the module has made at that place."""
    found: Any = importlib.import_module(place.module)
    for part in filter(None, place.path.split(".")):
        own = attributes_of(found)
        if replaced := _replaced.get((id(found if isinstance(found, type) else own), part)):
            found = replaced[1]
        elif isinstance(found, enum.EnumMeta) and part in found.__members__:
            found = found[part]
        else:
            found = own[part] if part in own else getattr(found, part)
    if place.layer is None:
        return found
    layers = layers_of(found)
    if place.layer >= len(layers):
        _unwrapped.add(place)
    return layers[min(place.layer, len(layers) - 1)]


def warn_of_missing_wrappers() -> None:
    """Warn of each function that the script has wrapped with a library's decorator."""
    for name in sorted(set(map(str, _unwrapped))):
        warn(
            f"zmqloader: {name} was wrapped after its import, and a pool's or spawned workers "
            "lack that wrapper. Apply the decorator in the function's own module."
        )


def assign_all(changes: list[tuple[Place, str, Any]]) -> None:
    """Set the attributes of the objects at these places."""
    # All imports come first, or one might add to a registry what the trainer's has already.
    found: dict[Place, Any] = {}
    named = (one for change in changes for one in change if type(one) is Place)
    for place in dict.fromkeys(named):
        with suppress(Exception, SystemExit):  # code that needs the module will get this error too
            found[place] = find(place)
    for place, name, value in changes:
        if place in found:
            assign(found[place] if place.path else vars(found[place]), name, value, place.module)


def assign(owner: Any, name: str, value: Any, module: str) -> None:
    """Set an attribute of a class or a function, or an item in the globals of `module`."""
    own = owner if type(owner) is dict else attributes_of(owner)
    if type(value) is KeepOnly:
        for other in own.keys() - value.names:
            if not is_special(other) or type(own[other]) is types.FunctionType:
                assign(owner, other, Deleted, module)
        return
    if type(value) is Entry:
        table = find(value.table)
        for key in value.keys[:-1]:
            table = table.setdefault(key, {})
        table[value.keys[-1]] = value.value
        return
    if type(value) is HostPath:
        value = value.choose(own.get(name), module)
    elif type(value) is Place:
        try:
            value = find(value)
        except (ImportError, AttributeError):
            if name in own:  # the module has its own way of doing without a library
                return
            raise
    if own.get(name, Deleted) is value:
        return
    if name in own:
        _replaced.setdefault((id(owner), name), (owner, own[name]))
    if type(owner) is not dict:
        kind: Any = type if isinstance(owner, type) else object
        if value is Deleted:
            kind.__delattr__(owner, name)
        else:
            kind.__setattr__(owner, name, value)
    elif value is Deleted:
        del owner[name]
    else:
        owner[name] = value
