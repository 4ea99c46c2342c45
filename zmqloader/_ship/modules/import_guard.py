"""This module keeps a pool's import of the user's modules from destroying the run's own files.

A configuration module may empty its output folder or start a new log file as it is imported. The
trainer has done that already. On a shared disk, doing it again would delete checkpoints and logs.
"""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

from zmqloader._base.errors import PoolError

_LAG = 0.05  # A file's times come from a coarse clock, so they can be this many seconds early.


@contextmanager
def run_files_protected(module: ModuleType, run_started: float) -> Iterator[None]:
    """Refuse to remove a folder that was changed since `run_started`, and keep log files whole."""
    rmtree, start_handler, import_started = shutil.rmtree, logging.FileHandler.__init__, time.time()
    is_importing = True  # The module may keep these functions, and call them later.

    def guarded_rmtree(path: Any, *arguments: Any, **keywords: Any) -> None:
        with suppress(OSError):
            if is_importing and run_started <= os.stat(path).st_mtime < import_started - _LAG:
                raise PoolError(
                    f"the module {module.__name__} deletes the folder {os.path.abspath(path)} as "
                    "it is imported, and a pool imports it again. The folder has been kept. Move "
                    "that code into a function, and call it from your script."
                )
        rmtree(path, *arguments, **keywords)

    def start_appending(
        handler: Any, filename: Any, mode: str = "a", *rest: Any, **keywords: Any
    ) -> None:
        start_handler(handler, filename, mode.replace("w", "a"), *rest, **keywords)

    shutil.rmtree, logging.FileHandler.__init__ = guarded_rmtree, start_appending  # type: ignore
    try:
        yield
    finally:
        is_importing = False
        shutil.rmtree, logging.FileHandler.__init__ = rmtree, start_handler  # type: ignore
