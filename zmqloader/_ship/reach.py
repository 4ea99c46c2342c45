"""This module finds the globals and class attributes that a job's code can reach.

The pickler reports each function, class and module that it meets, and gets back the attributes
that must travel with them. Pickling those may show it more, until nothing new is found.

The search errs towards sending too much. It must include whatever _fetch/object_graph.py follows,
or a generator could get another path, and so another seed, than it has in a forked worker.
"""

import abc
import builtins
import enum
import functools
import importlib.util
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from zmqloader._base.torch_private import COLLATE_REGISTRY, KERNEL_REGISTRY
from zmqloader._ship.modules import user_code
from zmqloader._ship.modules.import_graph import CodeNames, read_names
from zmqloader._ship.places import (
    SCRIPTS,
    SUBCLASSES,
    Deleted,
    Entry,
    KeepOnly,
    Place,
    attributes_of,
    is_importable,
    is_module_record,
    is_special,
    layers_of,
    owner_of,
    place_of,
)
from zmqloader._ship.reducers.annotations import is_annotator

Change = tuple[Place, str, Any]  # an owner, the name of one of its attributes, and the value

DEFAULTS = "__defaults__", "__kwdefaults__"
_FINDS_MODULES = "import_module", "__import__", "modules"
_METHOD_TYPES = types.FunctionType, staticmethod, classmethod, property


def is_users_function(value: Any) -> bool:
    """Judge by the function's globals, because `functools.wraps` overwrites its `__module__`."""
    if type(value) is not types.FunctionType:
        return False
    module, file = value.__globals__.get("__name__"), value.__globals__.get("__file__")
    return module != "sitecustomize" and not user_code.is_library(module, file)


def is_users_cache(value: Any) -> bool:
    return type(value) is functools._lru_cache_wrapper and is_users_function(value.__wrapped__)


def made_by_import(value: Any) -> Place | None:
    """Return the place of an object that another process gets by importing a module.

    A wrapper that the user wrote has none, because the script may be what put it there.
    """
    place = place_of(value)
    if place and is_users_function(value):
        is_at_home = value.__globals__ is attributes_of(sys.modules[place.module])
        is_plain = place.layer == 0 and value.__code__.co_name == place.path.rpartition(".")[2]
        return place if is_at_home and is_plain else None
    if is_users_cache(value):
        return None
    if place and place.layer and type(value) is not types.FunctionType:
        return place if user_code.is_library(type(value).__module__) else None
    return place


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that a function may read."""
    code, known = read_names(function.__code__), function.__globals__
    names = [path[0] for path in code.paths]
    # A script's `eval` mostly parses data, which is no reason to send the model and all the rest.
    if code.reads_any_global and ("globals" in code.names or known.get("__name__") not in SCRIPTS):
        names += sorted(name for name in list(known) if not is_module_record(name))
    return {name: known.get(name, Deleted) for name in names}


def imported_from_library(owner: Place, name: str, value: Any) -> Place | None:
    """Return the place of a library's object, for a global that is only another name for it."""
    is_module = issubclass(type(value), types.ModuleType)  # Its package may not import it.
    if not owner.path and owner.module not in SCRIPTS and not is_module:
        imports = user_code.imports_of(owner.module)
        module, _, own_name = (imports.origins.get(name, "") if imports else "").rpartition(".")
        is_same = attributes_of(sys.modules.get(module)).get(own_name, Deleted) is value
        if is_same and user_code.is_library(module) and not is_users_function(value):
            return Place(module, own_name)
    return None


def submodules_used_by(function: types.FunctionType) -> list[Any]:
    """Return the submodules that a function reaches through their package, as in `xml.dom`."""
    names, values = (
        sorted(read_names(function.__code__).names),
        [*globals_of(function).values(), *_closure_values(function)],
    )
    modules = [value for value in values if issubclass(type(value), types.ModuleType)]
    found = [place.module for place in map(place_of, modules) if place]
    count = len(found)
    for package in found:
        found += [f"{package}.{name}" for name in names if f"{package}.{name}" in sys.modules]
    return [Place(module) for module in found[count:]]


class Reach:
    """What one job's code can reach. It never depends on the order of a set."""

    def __init__(self, assigned: list[str]) -> None:
        self.imports: set[str] = set()  # the modules that a worker will probably import
        self.strings: set[str] = set()  # the constants that could name an environment variable
        self._seen: dict[int, Any] = {}
        self._waiting: deque[Any] = deque()
        self._changes: list[Change] = []
        self._sent: set[tuple[Place, str]] = set()
        self._followed: set[tuple[int, frozenset[str]]] = set()
        self._unloaded: set[str] = set()
        # Any code may get hold of a module that is passed around as a value. So from these, every
        # attribute is sent whose name any of the code uses. If one is marked True, and some code
        # computes names, then all of its attributes are sent.
        self._held: dict[str, bool] = {}
        self._names: set[str] = set()
        self._computes_names = False
        self._unsearched: list[type] = []  # the user's classes whose subclasses have not been sent
        self._registries = [COLLATE_REGISTRY, KERNEL_REGISTRY]  # those that have not been read
        self._assigned = assigned  # the attributes of libraries that the user's code assigns to

    def add(self, value: Any) -> None:
        """Note that the job holds this value. Only its code matters here, and not its contents."""
        if issubclass(type(value), types.ModuleType):
            self._hold(value, may_be_searched=True)
            return
        for layer in layers_of(value):
            is_code = type(layer) is types.FunctionType or issubclass(type(layer), type)
            code = layer if is_code else type(layer)
            if id(code) not in self._seen:
                self._seen[id(code)] = code
                self._waiting.append(code)

    def take(self) -> list[Change]:
        """Return the attributes that have become reachable since the last call."""
        while True:
            while self._waiting:
                value = self._waiting.popleft()
                (self._read_class if isinstance(value, type) else self._read_function)(value)
            progress = len(self._sent), len(self._held)
            for module, may_be_searched in list(self._held.items()):
                self._read_held(module, may_be_searched and self._computes_names)
            self._read_libraries()
            self._read_builtins()
            self._read_subclasses()
            if not self._waiting and progress == (len(self._sent), len(self._held)):
                changes, self._changes = self._changes, []
                return changes

    def _send(self, owner: Place, name: str, value: Any) -> None:
        if (owner, name) in self._sent:
            return
        self._sent.add((owner, name))
        if value is Deleted and name not in user_code.words_in(owner.module):
            return
        self._changes.append((owner, name, value))
        self.imports.add(owner.module)
        if owner.path or not issubclass(type(value), types.ModuleType):
            self.add(value)

    def _hold(self, module: Any, may_be_searched: bool) -> None:
        if (place := place_of(module)) and user_code.is_users(place.module):
            self._held[place.module] = may_be_searched or self._held.get(place.module, False)

    def _read_held(self, module: str, entirely: bool) -> None:
        own = attributes_of(sys.modules[module])
        names = own.keys() | user_code.words_in(module)
        for name in sorted(names if entirely else names & self._names):
            if name == "__getattr__" or not is_module_record(name):
                self._send(Place(module), name, own.get(name, Deleted))
                if issubclass(type(own.get(name)), types.ModuleType):
                    self._hold(own[name], may_be_searched=False)

    def _read_class(self, kind: type) -> None:
        for other in type(kind), *kind.__bases__:
            self.add(other)
        if not user_code.is_library(kind.__module__):
            self._unsearched.append(kind)
        if not (place := place_of(kind)):
            return  # it is pickled by value, with all of its attributes
        own = dict(attributes_of(kind))
        if not user_code.is_users(place.module):
            self._read_patches(place, own, own)
            return
        for name, value in sorted(own.items()):
            if is_annotator(value):
                continue
            if _is_set_by_user(kind, name, value):
                self._send(place, name, value)
            elif type(value) in _METHOD_TYPES or not is_special(name):
                self.add(value)
            if type(value) is property:
                self.add(value.fset)
        kept = [name for name in own if not is_special(name) or callable(own[name])]
        self._send(place, "", KeepOnly(sorted(kept)))
        for label, member in kind.__members__.items() if issubclass(kind, enum.Enum) else ():
            for name, value in sorted(vars(member).items()):
                if not is_special(name) or (name == "_value_" and type(value).__hash__ is None):
                    self._send(place._replace(path=f"{place.path}.{label}"), name, value)

    def _read_subclasses(self) -> None:
        while self._unsearched and "__subclasses__" in self._names:
            subclasses: list[type] = type.__subclasses__(self._unsearched.pop())
            for kind in subclasses:
                entry = Entry(SUBCLASSES, (kind,), None)
                self._changes.append((Place(kind.__module__), kind.__qualname__, entry))
                self.add(kind)

    def _read_function(self, function: types.FunctionType) -> None:
        for value in _closure_values(function):
            self.add(value)
            if type(value) is dict:  # such as the registry of `functools.singledispatch`
                for item in filter(is_users_function, itertools.islice(value.values(), 256)):
                    self.add(item)
        if not is_users_function(function):
            return
        code = read_names(function.__code__)
        self.strings |= code.strings
        self._names |= code.names | code.strings
        self._computes_names |= code.reads_any_attribute
        known = globals_of(function)
        # A function that is pickled by value brings its own globals along.
        if (place := made_by_import(function)) and user_code.is_users(place.module):
            for name, value in known.items():
                if not is_module_record(name):
                    self._send(Place(place.module), name, value)
            defaults = {name: getattr(function, name) for name in DEFAULTS}
            for name, value in (defaults | vars(function)).items():
                if value is not None or name not in defaults:
                    self._send(place, name, value)
        for value in known.values():
            if issubclass(type(value), types.ModuleType):
                self._read_module(value, code.names)
                if code.reads_any_global:
                    self._hold(value, may_be_searched=False)
            else:
                self.add(value)
        for first, *others in code.paths:
            value = known[first]
            while others and issubclass(type(value), types.ModuleType):
                value = attributes_of(value).get(others.pop(0))
            if issubclass(type(value), types.ModuleType):
                self.add(value)
        self._read_imports(function, code)
        if _gets_script_module(function, code, known):
            script = attributes_of(sys.modules["__main__"])
            for name in sorted((code.names | code.strings) & script.keys()):
                if not is_module_record(name) and script[name] is not sys.modules["__main__"]:
                    self._send(Place("__main__"), name, script[name])

    def _read_module(self, module: Any, names: frozenset[str]) -> None:
        """Follow a module's attributes that have one of the names that a function uses."""
        if (id(module), names) in self._followed or not (place := place_of(module)):
            return
        self._followed.add((id(module), names))
        own, is_users = attributes_of(module), user_code.is_users(place.module)
        if is_users:
            self.add(own.get("__getattr__"))
            for name in sorted(names & own.keys() | names & user_code.words_in(place.module)):
                if not is_module_record(name):
                    self._send(place, name, own.get(name, Deleted))
        else:
            self._read_patches(place, own, names & own.keys())
        for name in sorted(names & own.keys()):
            if issubclass(type(own[name]), types.ModuleType):
                self._read_module(own[name], names)
            elif issubclass(type(own[name]), type):
                self.add(own[name])

    def _read_imports(self, function: types.FunctionType, code: CodeNames) -> None:
        package = function.__globals__.get("__package__") or ""
        for module, taken in code.imports:
            with suppress(ImportError):  # it is relative, but is not in a package
                module = importlib.util.resolve_name(module, package)
                for name in module, *(f"{module}.{name}" for name in taken):
                    self._read_import(name, code.names)
                for name in [f"{module}.{name}" for name in taken] or [module]:
                    self._hold(sys.modules.get(name), may_be_searched=code.reads_any_attribute)
        if not code.names.isdisjoint(_FINDS_MODULES):
            own = [function.__globals__.get("__name__", "")] * ("__name__" in code.names)
            for name in *own, *sorted(code.strings):
                self._hold(sys.modules.get(name), may_be_searched=True)
        if "modules" in code.names and "torch" in code.strings:
            # DataLoader's workers always have torch in `sys.modules`. This makes ours import it.
            self._send(Place("torch"), "__name__", "torch")

    def _read_import(self, module: str, names: frozenset[str]) -> None:
        if is_importable(module):
            self.imports.add(module)
            self._read_module(sys.modules[module], names)
            self._read_module(sys.modules.get(module.partition(".")[0]), names)
        elif module not in self._unloaded and (imports := user_code.imports_of(module)):
            # Only a worker will import this module, so any word in it may be a name that it uses.
            self._unloaded.add(module)
            self.strings |= user_code.words_in(module)
            for other in imports.anywhere:
                self._read_import(other, user_code.words_in(module))

    def _read_patches(self, library: Place, own: Any, names: Iterable[str]) -> None:
        """Send those of a library's functions that the user's own have replaced."""
        methods = (name for name in names if type(own[name]) in _METHOD_TYPES)
        for name in sorted(n for n in methods if any(map(_is_patch, layers_of(own[n])))):
            self._send(library, name, own[name])

    def _read_libraries(self) -> None:
        """Send what the user's code assigns to or registers, in the libraries that the job uses."""
        used = {module.partition(".")[0] for module in self.imports} - sys.stdlib_module_names
        for path in self._assigned:
            if path.partition(".")[0] in used:
                owner, name = owner_of(path)
                if place := place_of(owner):
                    self._send(place, name, attributes_of(owner)[name])
        for module, name in self._registries.copy():
            if module.partition(".")[0] in {*used, "torch"}:  # any job may use `default_collate`
                self._registries.remove((module, name))
                for keys, value in _entries(attributes_of(sys.modules.get(module)).get(name, {})):
                    if not (_is_from_library(value) and all(map(_is_from_library, keys))):
                        entry = Entry(Place(module, name), keys, value)
                        self._changes.append((Place(module), f"{name}[{keys[-1]!r}]", entry))

    def _read_builtins(self) -> None:
        """Send what has been added to `builtins`. A `print` that silences some ranks stays here."""
        for name in sorted(self._names & vars(builtins).keys() - {"print"}):
            value = vars(builtins)[name]
            is_original = _is_from_library(value) and getattr(value, "__name__", "") == name
            if not (is_original or is_special(name) or type(value).__module__ == "_sitebuiltins"):
                self._send(Place("builtins"), name, value)


def _closure_values(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            yield cell.cell_contents


def _gets_script_module(function: Any, code: CodeNames, known: dict[str, Any]) -> bool:
    """Return True if a function may get hold of the module `__main__`."""
    if not code.names.isdisjoint(_FINDS_MODULES):
        is_own = "__name__" in code.names and function.__globals__.get("__name__") in SCRIPTS
        if is_own or "__main__" in code.strings:
            return True
    return "__main__" in code.names or any(v is sys.modules["__main__"] for v in known.values())


def _is_from_library(value: Any) -> bool:
    """Return True for a class or a function that a library defines, or a tuple of those."""
    if type(value) is tuple:
        return all(map(_is_from_library, value))
    is_code = issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType)
    return is_code and _is_library_code(value)


@functools.lru_cache(maxsize=1024)
def _is_library_code(code: Any) -> bool:
    return user_code.is_library(code.__module__) and not _is_patch(code)


def _entries(table: dict[Any, Any], *keys: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in list(table.items()):
        yield from _entries(value, *keys, key) if type(value) is dict else [((*keys, key), value)]


def _is_patch(value: Any) -> bool:
    """Return True for a function of the user's, unless a library has generated its code."""
    return is_users_function(value) and (
        value.__globals__.get("__name__") in SCRIPTS or value.__code__.co_filename[:1] != "<"
    )


def _is_set_by_user(kind: type, name: str, value: Any) -> bool:
    """Return False for the attributes that Python or a library gives to a class as it is made."""
    if type(value) in _METHOD_TYPES:
        return not name.startswith("_") or any(map(_is_patch, layers_of(value)))
    if is_special(name) or (issubclass(kind, enum.Enum) and type(value) is kind):
        return False
    is_plain = type(kind) in (type, abc.ABCMeta) or type(value) in (bool, int, float, str)
    if not is_plain and name not in user_code.words_in(kind.__module__):
        return not user_code.is_library(type(kind).__module__)  # such as a database model's tables
    is_descriptor = hasattr(type(value), "__get__") and not callable(value)
    return not (is_descriptor and user_code.is_library(type(value).__module__))
