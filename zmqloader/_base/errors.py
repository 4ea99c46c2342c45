"""The errors that zmqloader raises itself, and warnings that point at the user's own line."""

import sys
import warnings
from types import FrameType


class ZmqLoaderError(RuntimeError):
    """Base class of zmqloader's own errors."""

    __module__ = "zmqloader"


class StoreError(ZmqLoaderError):
    """A store is missing, unfinished or damaged, or cannot be packed."""

    __module__ = "zmqloader"


class PoolError(ZmqLoaderError):
    """A pool is out of reach or refuses us, or its workers keep dying."""

    __module__ = "zmqloader"


def check_seeding(seeding: str) -> None:
    if seeding not in ("batch", "worker"):
        raise ValueError(f"seeding must be 'batch' or 'worker', not {seeding!r}")


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("zmqloader.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
