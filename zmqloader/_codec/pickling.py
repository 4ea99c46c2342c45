"""This module pickles what goes between a trainer and its workers.

A class from the user's script or from inside a function cannot be imported. It reaches a worker
once, by fork or with the job, and from then on is pickled by name. If it were sent back by value,
the trainer would get a copy of the class, whose objects would fail `isinstance`.
"""

import functools
import importlib
import io
import pickle
import random
import sys
import types
import warnings
import weakref
from typing import Any

import cloudpickle
import numpy as np

# For each class that came with a job, the id of the trainer's original.
_original_ids: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


class Pickler(pickle.Pickler):
    """A pickler that refers by name even to classes that cannot be imported.

    The other process must have the class already, and finds it with `_find_class`.
    """

    def __init__(self) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output, 5)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._output.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ != "builtins":
            module, name = value.__module__, value.__qualname__
            if module in ("__main__", "__mp_main__") or _look_up(module, name) is not value:
                return _find_class, (module, name, _original_ids.get(value, id(value)))
        return NotImplemented


def dumps(value: Any) -> bytes:
    return Pickler().dumps(value)


def dumps_with_code(value: Any) -> bytes:
    """Pickle for a process that has not run the user's script.

    The functions and classes that it could not import are pickled by value, with their code.
    """
    # In a rank that multiprocessing spawned, the script is the module __mp_main__, which
    # cloudpickle would take to be importable.
    if script := sys.modules.get("__mp_main__"):
        cloudpickle.register_pickle_by_value(script)
    output = io.BytesIO()
    _CodePickler(output).dump(value)
    return output.getvalue()


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that also keeps file names, for tracebacks, and each class's origin."""

    def __init__(self, output: io.BytesIO) -> None:
        super().__init__(output, 5)
        self._global_names = {id(value): name for name, value in global_generators().items()}
        self._tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)

    def reducer_override(self, value: Any) -> Any:
        # `from random import choice` gives a method of the global generator. A copy of that
        # generator would never be seeded, so the worker's own global one takes its place.
        if id(value) in self._global_names:
            return _global_generator, (self._global_names[id(value)],)
        if type(value) is self._tensor_type and value.is_cpu and _is_shared(value):
            warnings.warn(
                "The dataset holds a tensor in shared memory. Pools and spawned workers get a "
                "copy, so changes to it during an epoch do not reach them.",
                stacklevel=1,
            )
        if isinstance(value, types.CodeType):
            return _restore_code, (*self.dispatch_table[types.CodeType](value), value.co_filename)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            return _restore_class, (*reduced[:2], value.__qualname__, id(value)), *reduced[2:]
        return reduced


def _is_shared(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and bool(tensor.is_shared())


def global_generators() -> dict[str, Any]:
    """Return the generators behind the functions of `random`, `numpy.random` and torch.

    Torch's is included only if torch has been imported.
    """
    generators = {"random": random._inst, "numpy": np.random.mtrand._rand}
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.default_generator
    return generators


def _global_generator(name: str) -> Any:
    importlib.import_module(name)
    return global_generators()[name]


def _restore_code(make: Any, arguments: tuple[Any, ...], filename: str) -> Any:
    return make(*arguments).replace(co_filename=filename)


def _restore_class(make: Any, arguments: tuple[Any, ...], name: str, original_id: int) -> type:
    """Rebuild a class that came with a job, and note which of the trainer's classes it copies."""
    restored: type = make(*arguments)
    restored.__qualname__ = name
    _original_ids[restored] = original_id
    return restored


def _look_up(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


@functools.lru_cache(maxsize=256)
def _find_class(module: str, name: str, original_id: int) -> type:
    """Return this process's version of a class that `Pickler` referred to by name.

    Several classes may have the name. It prefers the one with the same original, then the one that
    the module has now, and then the newest.
    """
    same_name = [
        candidate
        for candidate in _all_classes()
        if candidate.__qualname__ == name and candidate.__module__ == module
    ]
    for candidate in same_name:
        if _original_ids.get(candidate, id(candidate)) == original_id:  # ids survive a fork
            return candidate
    if not same_name:
        raise pickle.UnpicklingError(f"the class {module}.{name} is not defined in this process")
    current: type = _look_up(module, name)
    return current if current in same_name else same_name[-1]


def _all_classes() -> list[type]:
    """Return every class in this process. Among classes with the same base, the newest is last."""
    classes: list[type] = [object]
    seen: set[int] = set()
    for base in classes:
        subclasses: list[type] = type.__subclasses__(base)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                classes.append(subclass)
    return classes
