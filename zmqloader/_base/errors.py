"""Defines how zmqloader reports problems: its own exceptions, and its warnings.

Their messages are written for the user. The exceptions set `__module__`, so that tracebacks and
pickles show the public name.
"""

import sys
import warnings
from types import FrameType


class ZmqLoaderError(RuntimeError):
    """The base class of the errors that zmqloader raises itself."""

    __module__ = "zmqloader"


class StoreError(ZmqLoaderError):
    """A store is missing, unfinished or damaged, or cannot be packed."""

    __module__ = "zmqloader"


class StoreUnavailable(StoreError):
    """A store or a library is out of reach. No sample is to blame, so none may be replaced."""


class PoolError(ZmqLoaderError):
    """A pool cannot be reached, or refuses this trainer, or its workers keep dying."""

    __module__ = "zmqloader"


def check_seeding(seeding: str) -> None:
    """Raise ValueError unless this is a valid value of the `seeding` option."""
    if seeding not in ("batch", "sample", "worker"):
        raise ValueError(f"seeding must be 'batch', 'sample' or 'worker', not {seeding!r}")


def warn(message: str) -> None:
    """Issue a warning that points at the user's own line, and not into zmqloader or torch."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("zmqloader.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
