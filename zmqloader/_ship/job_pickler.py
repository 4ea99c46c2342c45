"""This module pickles a job for a process that has not run the user's script, and loads it there.

The functions and classes that such a process could not import are pickled by value, with their
code. Ranks whose jobs are equal must get equal bytes, because a pool then holds the job only once.
"""

import importlib
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle

from zmqloader._codec import pickling
from zmqloader._ship.process_settings import ProcessSettings
from zmqloader._ship.shared_values import SharedValues
from zmqloader._ship.values import ValueReducer, explain_unpicklable

# This is offered each array's memory. It returns True to have the bytes copied into the pickle.
BufferCallback = Callable[[pickle.PickleBuffer], bool]


class DumpedJob(NamedTuple):
    """What goes with a job's pickle, and is not part of the job's identity."""

    imports: list[str]  # the modules that a pool may import once, ahead of loading such jobs
    settings: ProcessSettings
    shared: SharedValues


def dump_job(job: Any, output: Any, buffer_callback: BufferCallback) -> DumpedJob:
    """Write the job's pickle with `output.write`. Raise PoolError if some part cannot travel."""
    # In a rank that multiprocessing spawned, the script is the module __mp_main__, which
    # cloudpickle would take to be importable.
    if script := sys.modules.get("__mp_main__"):
        cloudpickle.register_pickle_by_value(script)
    pickler = _JobPickler(job, output, buffer_callback)
    try:
        pickler.dump(job)
    except Exception as error:
        raise explain_unpicklable(job, error, pickler.last_reduced) from error
    return DumpedJob(sorted(pickler.imports), ProcessSettings.capture(), pickler.values.shared)


def load_job(stream: Any, buffers: Iterable[memoryview]) -> Any:
    """Load what `dump_job` wrote. `buffers` are those that were not copied into the pickle."""
    return pickle.load(stream, buffers=buffers)


class _JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that also keeps file names, for tracebacks, and each class's origin."""

    def __init__(self, job: Any, output: Any, buffer_callback: BufferCallback) -> None:
        super().__init__(output, 5, buffer_callback)
        self.values = ValueReducer(job)
        self.imports: set[str] = set()
        self.last_reduced: Any = None
        generators = pickling.global_generators()
        self._global_names = {id(value): name for name, value in generators.items()}

    def reducer_override(self, value: Any) -> Any:
        self.last_reduced = value
        # `from random import choice` gives a method of the global generator. A copy of that
        # generator would never be seeded, so the worker's own global one takes its place.
        if id(value) in self._global_names:
            return _global_generator, (self._global_names[id(value)],)
        if (reduced := self.values.reduce(value)) is not NotImplemented:
            return reduced
        if isinstance(value, types.CodeType):
            return _restore_code, (*self.dispatch_table[types.CodeType](value), value.co_filename)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            return _restore_class, (*reduced[:2], value.__qualname__, id(value)), *reduced[2:]
        if isinstance(value, type | types.FunctionType) and reduced is NotImplemented:
            self.imports.add(value.__module__)
        elif isinstance(value, types.ModuleType):
            self.imports.add(value.__name__)
        return reduced


def _global_generator(name: str) -> Any:
    importlib.import_module(name)
    return pickling.global_generators()[name]


def _restore_code(make: Any, arguments: tuple[Any, ...], filename: str) -> Any:
    return make(*arguments).replace(co_filename=filename)


def _restore_class(make: Any, arguments: tuple[Any, ...], name: str, original_id: int) -> type:
    """Rebuild a class that came with a job, and note which of the trainer's classes it copies."""
    restored: type = make(*arguments)
    restored.__qualname__ = name
    pickling.original_ids[restored] = original_id
    return restored
