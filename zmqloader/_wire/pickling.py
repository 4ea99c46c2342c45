"""Pickle between a trainer and its workers, where classes travel by name.

A class from the user's script or from inside a function cannot be imported, yet both sides have
it, by fork or with the job. Sending it by value would give the trainer a lookalike that fails
`isinstance`, so the receiver looks for the class that it already has.
"""

import functools
import io
import pickle
import sys
from typing import Any


class Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output, 5)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._output.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ != "builtins":
            module, name = value.__module__, value.__qualname__
            if module == "__main__" or _look_up(module, name) is not value:
                return _find_class, (module, name, id(value))
        return NotImplemented


def dumps(value: Any) -> bytes:
    return Pickler().dumps(value)


def _look_up(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


@functools.lru_cache(maxsize=256)
def _find_class(module: str, name: str, senders_id: int) -> type:
    namesakes = [
        candidate
        for candidate in _all_classes()
        if candidate.__qualname__ == name and candidate.__module__ == module
    ]
    for candidate in namesakes:
        if id(candidate) == senders_id:  # ids survive a fork
            return candidate
    if not namesakes:
        raise pickle.UnpicklingError(f"the class {module}.{name} is not defined in this process")
    current: type = _look_up(module, name)
    return current if current in namesakes else namesakes[-1]


def _all_classes() -> list[type]:
    """Of classes with one base, the newest comes last."""
    classes: list[type] = [object]
    seen: set[int] = set()
    for base in classes:
        subclasses: list[type] = type.__subclasses__(base)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                classes.append(subclass)
    return classes
