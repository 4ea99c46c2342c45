"""Names a loader by its class, its dataset and the lines that made it."""

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from types import FrameType
from typing import Any

from zmqloader._ship.modules.user_code import is_library

_CALLERS = 2  # One function often makes all of a program's loaders, so its caller is named too.


def frames() -> Iterator[FrameType]:
    """Yield this thread's frames, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def name_loader(loader: Any, verb: str) -> str:
    """Return the words for a loader that the present stack has just made, or begun to read."""
    own = islice(filter(_is_users, frames()), _CALLERS)
    place = ", called from ".join(f"{_path_of(frame)}:{frame.f_lineno}" for frame in own)
    name = f"{type(loader).__name__} of {type(loader.dataset).__name__}, {verb}"
    if library := library_at_work(loader):
        name += f" by {library}"
    return f"{name} at {place}" if place else name


def library_at_work(loader: Any) -> str:
    """Return the package that the user's code has called to get this loader, or "" if none."""
    packages = (
        _module_of(frame).partition(".")[0]
        for frame in _library_frames()
        if not any(value is loader for value in islice(frame.f_locals.values(), 1))
    )
    ignored = {"zmqloader", "torch", *sys.stdlib_module_names}
    return next((package for package in packages if package not in ignored), "")


def rebuilt_from(loader: Any, others: Iterable[Any]) -> Any:
    """Return the one of `others` from which a library is making this loader, or None."""
    datasets = loader.dataset, getattr(loader.dataset, "__dict__", {}).get("dataset")
    held = {
        id(value)
        for frame in _library_frames()
        if not _module_of(frame).startswith("zmqloader.")
        for value in frame.f_locals.values()
    }
    for other in others:
        if id(other) in held and any(other.dataset is dataset for dataset in datasets):
            return other
    return None


def _library_frames() -> Iterator[FrameType]:
    return takewhile(lambda frame: not _is_users(frame), frames())


def _is_users(frame: FrameType) -> bool:
    """Return True for the user's code, other than the methods of a subclass of DataLoader."""
    from torch.utils.data import DataLoader

    if is_library(_module_of(frame), frame.f_code.co_filename):
        return False
    is_method = frame.f_code.co_name in ("__init__", "__setattr__")
    return not (is_method and isinstance(frame.f_locals.get("self"), DataLoader))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _path_of(frame: FrameType) -> str:
    path = frame.f_code.co_filename
    return path.removeprefix(os.getcwd() + os.sep)
