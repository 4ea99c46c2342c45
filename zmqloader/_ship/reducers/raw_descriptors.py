"""This module sends a file descriptor that an object keeps as an integer, as from `os.open`.

The number would mean another file in a worker. Nothing marks an integer as a descriptor, so this
reads from the class's code which attributes it passes to functions such as `os.pread`.
"""

import os
import re
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from zmqloader._base.errors import PoolError
from zmqloader._ship.modules.import_graph import steps_of
from zmqloader._ship.modules.user_code import is_library
from zmqloader._ship.reducers.job_contents import CannotTravel, JobContents
from zmqloader._ship.reducers.open_files import File

_READERS = {"fdopen", "lseek", "pread", "preadv", "read", "readv"}
_DESCRIPTOR_NAME = re.compile(r"(^|_)(fd|fileno|descriptor)s?($|_)")


def rule_for_holder(kind: type, contents: JobContents) -> Callable[[Any], Any] | None:
    """Return the rule for a class of the user's that reads from descriptors, or None."""
    names: set[str] = set()
    for base in kind.__mro__:
        if not is_library(base.__module__):
            for member in vars(base).values():
                if type(member) is types.FunctionType and "os" in member.__code__.co_names:
                    names |= _descriptor_attributes(member.__code__)
    return partial(_reduce_holder, names, contents) if names else None


def _descriptor_attributes(code: types.CodeType) -> set[str]:
    """Return each `x` in a call like `os.read(self.x, ...)`, and names like `fd` beside one."""
    loaded = [one.argval for one in steps_of(code) if one.opname.startswith("LOAD_")]
    names: set[str] = set()
    for module, function, *arguments in (loaded[at : at + 4] for at in range(len(loaded) - 1)):
        if module == "os" and function in _READERS:
            names.update(filter(_DESCRIPTOR_NAME.search, code.co_names))
            if arguments[:1] == list(code.co_varnames[:1]):
                names.update(name for name in arguments[1:] if name in code.co_names)
    return names


def _reduce_holder(names: set[str], contents: JobContents, holder: Any) -> Any:
    reduced = holder.__reduce_ex__(5)
    if isinstance(reduced, str) or len(reduced) < 3 or type(reduced[2]) is not dict:
        return reduced
    state = dict(reduced[2])
    for name in names & state.keys():
        state[name] = _replace(state[name], f"{contents.name_of(holder)}.{name}")
    return *reduced[:2], state, *reduced[3:]


def _replace(value: Any, attribute: str) -> Any:
    """Return the value with a `_Descriptor` in place of each open descriptor in it."""
    if type(value) in (list, tuple):
        return type(value)(_replace(item, f"{attribute}[{at}]") for at, item in enumerate(value))
    if type(value) is dict:
        return {key: _replace(item, f"{attribute}[{key!r}]") for key, item in value.items()}
    if type(value) is not int or value < 3:
        return value
    try:
        file = File.behind(value, None, attribute)
        return _Descriptor(file, os.lseek(value, 0, os.SEEK_CUR))
    except CannotTravel as error:
        return _Descriptor(f"{attribute} cannot be sent to a pool or a spawned worker. {error}", 0)
    except (OSError, OverflowError):  # It is not open, so the dataset must open it again.
        return value


class _Descriptor:
    """Stands in for a descriptor. It opens the file for reading when `os` asks for its number.

    So a descriptor that cannot travel is an error only if a worker uses it.
    """

    def __init__(self, file: File | str, position: int) -> None:
        self._file, self._position = file, position  # A str says why there is no file.
        self._number: int | None = None

    def __index__(self) -> int:
        if isinstance(self._file, str):
            raise PoolError(self._file)
        if self._number is None:
            self._number = os.open(self._file.find(), os.O_RDONLY | getattr(os, "O_BINARY", 0))
            os.lseek(self._number, self._position, os.SEEK_SET)
        return self._number

    fileno = __index__

    def __lt__(self, other: int) -> bool:  # Code may test for a negative number, which means none.
        return other > 2

    def __ge__(self, other: int) -> bool:
        return not self < other

    __le__, __gt__ = __lt__, __ge__
