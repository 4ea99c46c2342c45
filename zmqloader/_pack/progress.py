"""This module draws a progress bar that shows the rate and the time left."""

import sys
import threading
from typing import NoReturn

from tqdm import tqdm

_LOG_SECONDS = 5


class _Bar(tqdm):  # type: ignore[type-arg]
    """This is tqdm's bar without its monitor thread."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())  # tqdm's own lock is a semaphore in /dev/shm


def progress_bar(total: int | None, done: int = 0, shown: bool = True) -> "tqdm[NoReturn]":
    """Return a bar. In a log it is written every few seconds, and a short command writes none."""
    seconds = 0.1 if sys.stderr and sys.stderr.isatty() else _LOG_SECONDS
    return _Bar(
        total=total,
        unit=" samples",
        leave=False,
        mininterval=seconds,
        delay=seconds,
        initial=done,
        disable=not shown,
    )
