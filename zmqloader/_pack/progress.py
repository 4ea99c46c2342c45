"""A progress bar with the rate and the time left."""

import sys
import threading
from typing import NoReturn

from tqdm import tqdm

_LOG_SECONDS = 5


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0


_Bar.set_lock(threading.RLock())  # tqdm's own lock is a semaphore in /dev/shm


def progress_bar(total: int | None) -> "tqdm[NoReturn]":
    """In a log it is written now and then, and not at all for a short job."""
    seconds = 0.1 if sys.stderr and sys.stderr.isatty() else _LOG_SECONDS
    return _Bar(total=total, unit=" samples", leave=False, mininterval=seconds, delay=seconds)
