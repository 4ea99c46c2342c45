"""This module pickles a job for a process that has not run the user's script, and loads it there.

The functions and classes that such a process could not import are pickled by value, with their
code. The others are imported there, and are then given the globals and attributes that they have in
the trainer. All of it goes through one pickler, so an object that has two names stays one object.

Ranks whose jobs are equal must get equal bytes, because a pool then holds the job only once.
"""

import functools
import importlib
import pickle
import sys
import types
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from zmqloader._base.errors import warn
from zmqloader._ship import places
from zmqloader._ship.code_pickler import BufferCallback, CodePickler
from zmqloader._ship.modules import deferred_torch, user_code
from zmqloader._ship.places import Deleted, HostPath, KeepOnly, Place
from zmqloader._ship.process_settings import ProcessSettings
from zmqloader._ship.reach import (
    Change,
    Reach,
    globals_of,
    imported_from_library,
    is_users_function,
    made_by_import,
    submodules_used_by,
)
from zmqloader._ship.reducers.arrays import Call
from zmqloader._ship.reducers.nans import NanNames
from zmqloader._ship.reducers.sets import SetOrders
from zmqloader._ship.shared_values import SharedValues
from zmqloader._ship.values import ValueReducer, explain_unpicklable

_ATOMS = {type(None), bool, int, float, complex, str, bytes, KeepOnly}
_HOOKS = "__setstate__", "__reduce__", "__reduce_ex__"
_CODE = {types.FunctionType, functools._lru_cache_wrapper}
# If a global from one of these packages cannot be pickled, the one that an import makes is as good.
_STATELESS = {"_thread", "threading", "logging", "loguru", "structlog", "zmqloader"}

_warned: set[str] = set()


class DumpedJob(NamedTuple):
    """What goes with a job's pickle, and is not part of the job's identity."""

    imports: list[str]  # the modules that a pool may import once, ahead of loading such jobs
    settings: ProcessSettings
    shared: SharedValues
    # Unpickling runs the user's own code, whose result may depend on the rank or on the moment.
    runs_users_code: bool
    # A worker will use a global as an import makes it, which may depend on the rank too.
    relies_on_imports: bool


def dump_job(
    job: Any, output: Any, buffer_callback: BufferCallback, for_pools: bool = True
) -> DumpedJob:
    """Write the job's pickle with `output.write`. Raise PoolError if some part cannot travel."""
    # In a rank that multiprocessing spawned, the script is the module __mp_main__, which
    # cloudpickle would take to be importable.
    if script := sys.modules.get("__mp_main__"):
        cloudpickle.register_pickle_by_value(script)
    running = user_code.running_imports()
    plugins = user_code.plugin_libraries(running)
    assigned = user_code.assigned_in_libraries(running)
    values = ValueReducer(job, allows_devices=not for_pools)
    pickler = _JobPickler(output, buffer_callback, values, Reach(assigned))
    try:
        pickler.dump(" ".join(plugins))
        pickler.dump(job)
        while changes := pickler.take_changes():
            pickler.dump(changes)
        pickler.dump(None)
    except Exception as error:
        raise explain_unpicklable(job, error, pickler.last_reduced) from error
    for name, message in pickler.left_out.items():
        if name not in _warned:
            _warned.add(name)
            warn(message)
    # Deriving from torch's Dataset is no reason to import torch.
    imports = pickler.reach.imports - {*places.SCRIPTS, deferred_torch.DATASET_MODULE}
    strings = pickler.reach.strings | user_code.strings_on_import(imports)
    settings = ProcessSettings.capture(strings, pickler.classes, pickler.sets, assigned)
    # Some libraries depend on the order of their imports, so the trainer's order is kept.
    in_order = [name for name in sys.modules.copy() if name in imports or name in plugins]
    return DumpedJob(
        in_order,
        settings,
        pickler.values.shared,
        pickler.runs_users_code,
        pickler.relies_on_imports,
    )


def load_job(stream: Any, buffers: Iterable[memoryview]) -> Any:
    """Load what `dump_job` wrote. `buffers` are those that were not copied into the pickle."""
    unpickler = _JobUnpickler(stream, buffers=buffers)
    for plugin in unpickler.load().split():
        with suppress(Exception):  # the job may have no need of it
            importlib.import_module(plugin)
    job = unpickler.load()
    changes = [change for some in iter(unpickler.load, None) for change in some]
    places.assign_all(changes)
    return job


class _JobUnpickler(pickle.Unpickler):
    """Loads the sets and NaNs that `_JobPickler.persistent_id` has replaced, and `Dataset`."""

    def __init__(self, stream: Any, buffers: Iterable[memoryview]) -> None:
        super().__init__(stream, buffers=buffers)
        self._nans = NanNames()

    def find_class(self, module: str, name: str) -> Any:
        is_base = module == deferred_torch.DATASET_MODULE and name == "Dataset"
        if is_base and deferred_torch.is_deferring():
            return deferred_torch.Dataset
        return super().find_class(module, name)

    def persistent_load(self, pid: Any) -> Any:
        return self._nans.find(pid) if type(pid) is bytes else pid


class _JobPickler(CodePickler):
    """Also pickles the globals and class attributes that the job's code can reach."""

    def __init__(
        self, output: Any, buffer_callback: BufferCallback, values: ValueReducer, reach: Reach
    ) -> None:
        super().__init__(output, buffer_callback, values)
        self.sets = SetOrders()
        self._nans = NanNames()
        self.reach = reach
        self.last_reduced: Any = None
        self.left_out: dict[str, str] = {}  # a warning for each attribute that does not travel
        self.runs_users_code = self.relies_on_imports = False
        self._kinds: set[type] = set()
        self._shortcuts: dict[type, Any] = {}  # Further instances of these need only their rule.
        self._trial: CodePickler | None = None
        self._errors: dict[int, tuple[Any, str]] = {}

    def persistent_id(self, value: Any) -> Any:
        """Keep a set's order and a NaN's identity. No other hook of the pickler is shown those."""
        kind = type(value)
        if kind is float:
            return None if value == value else self._nans.name_of(value)
        if (kind is set or kind is frozenset) and len(value) > 1:
            return self._stand_in(value, functools.partial(self.sets.stand_in, value))
        return None

    def reducer_override(self, value: Any) -> Any:
        self.last_reduced = value
        kind = type(value)
        if (
            kind in self._shortcuts
            and (reduced := self._shortcuts[kind](value)) is not NotImplemented
        ):
            return reduced
        if kind in _CODE or kind not in self._kinds or issubclass(kind, type | types.ModuleType):
            self._kinds.add(kind)
            if rule := self.values.rule_for_many(kind):
                self._shortcuts[kind] = rule
            self.runs_users_code |= any(is_users_function(getattr(kind, n, 0)) for n in _HOOKS)
            self.reach.add(value)
            if place := made_by_import(value):
                self.reach.imports.add(place.module)
                # The code that unpickles an instance may depend on globals, so they go first.
                if issubclass(kind, type) and is_users_function(getattr(value, "__setstate__", 0)):
                    return places.find, (place,), self.take_changes(), None, None, _assign_all
        return super().reducer_override(value)

    def take_changes(self) -> list[Change]:
        """Return the attributes that have become reachable, as `places.assign` takes them."""
        changes = []
        for owner, name, value in self.reach.take():
            sent = self._prepare(owner, name, value, "They use the one that an import makes")
            changes += [(owner, name, one) for one in sent]
        return changes

    def _globals_of(self, function: types.FunctionType) -> tuple[dict[str, Any], list[Any]]:
        owner, known = Place(str(function.__globals__.get("__name__"))), {}
        can_import = places.is_importable(owner.module)
        result = "They use the one that an import makes" if can_import else "They do not have it"
        for name, value in globals_of(function).items():
            if value is not Deleted or name in user_code.words_in(owner.module):
                fallback = [owner._replace(path=name)] * can_import
                for one in self._prepare(owner, name, value, result) or fallback:
                    known[name] = one
        submodules = submodules_used_by(function)
        self.reach.imports.update(place.module for place in submodules)
        return known, [Call(places.find, place) for place in submodules]

    def _prepare(self, owner: Place, name: str, value: Any, result: str) -> list[Any]:
        """Return what to pickle for an attribute, in a list that is empty if it cannot travel."""
        if places.is_absolute_path(value) and places.is_importable(owner.module):
            return [HostPath.of(value, owner.module)]
        if type(value) in _ATOMS or value is Deleted:
            return [value]
        if place := imported_from_library(owner, name, value) or made_by_import(value):
            self.reach.imports.add(place.module)
            return [place]
        if error := self._try(value):
            if type(value).__module__.partition(".")[0] not in _STATELESS:
                self.relies_on_imports |= places.is_importable(owner.module)
                self.left_out[f"{owner}.{name}"] = (
                    f"zmqloader: {owner}.{name} cannot be sent to a pool's or spawned workers "
                    f"({error}). {result}."
                )
            return []
        return [value]

    def _can_travel(self, value: Any) -> bool:
        return not self._try(value)

    def _try(self, value: Any) -> str:
        """Return why a value cannot be pickled, or nothing. A failure would spoil a real pickle."""
        if id(value) not in self._errors:
            self._errors[id(value)] = value, ""
            nowhere = types.SimpleNamespace(write=lambda _: None)
            self._trial = self._trial or CodePickler(nowhere, lambda _: False, ValueReducer())
            try:
                self._trial.dump(value)
            except Exception as error:
                self._trial, self._errors[id(value)] = None, (value, str(error) or repr(error))
        return self._errors[id(value)][1]


def _assign_all(_kind: type, changes: list[Change]) -> None:
    places.assign_all(changes)
