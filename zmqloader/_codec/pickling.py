"""This module pickles what goes between a trainer and its workers.

A class from the user's script or from inside a function cannot be imported. It reaches a worker
once, by fork or with the job, and from then on is pickled by name. If it were sent back by value,
the trainer would get a copy of the class, whose objects would fail `isinstance`.
"""

import functools
import io
import pickle
import random
import sys
import weakref
from typing import Any

import numpy as np

# A class that defines one of these has its own way of being pickled.
PICKLING_METHODS = frozenset({"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"})
# The classes that came with this process's job, by their number in its pickle.
job_classes: dict[int, type] = {}
# For each of them, the id of the trainer's original. Ranks that share a job each have their own.
original_ids: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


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
            if module in ("__main__", "__mp_main__") or look_up(module, name) is not value:
                return _find_class, (module, name, original_ids.get(value, id(value)))
        return NotImplemented


def dumps(value: Any) -> bytes:
    return Pickler().dumps(value)


def global_generators() -> dict[str, Any]:
    """Return the generators behind the functions of `random`, `numpy.random` and torch.

    Torch's is included only if torch has been imported.
    """
    generators = {"random": random._inst, "numpy": np.random.mtrand._rand}
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.default_generator
    return generators


def look_up(module: str, name: str) -> Any:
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
        if original_ids.get(candidate, id(candidate)) == original_id:  # ids survive a fork
            return candidate
    if not same_name:
        raise pickle.UnpicklingError(f"the class {module}.{name} is not defined in this process")
    current: type = look_up(module, name)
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
