"""Calls a function in a forked process, so that nothing that it does changes the caller."""

import gc
import os
import pickle
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from zmqloader._workers.forked.deadlocks import is_deadlocked
from zmqloader._workers.forked.file_positions import FilePositions
from zmqloader._workers.processes import die_with_parent, flush_output, run_and_exit

T = TypeVar("T")

_POLL_SECONDS = 0.2
_DEADLOCKED_CHECKS = 5


class Failed(Exception):
    """The function raised an error, or its process died or ran out of time. The text says which."""


class Deadlocked(Failed):
    """The function waits for a thread that the fork did not copy."""


def call_in_fork(function: Callable[[], T], seconds: float | None = None) -> T:
    """Return what `function` returns in a copy of this process, or raise Failed."""
    positions = FilePositions()
    reader, writer = Pipe(duplex=False)

    def main() -> None:
        die_with_parent()
        gc.freeze()  # Collecting inherited objects would run the trainer's finalizers.
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):  # The program's handler might save a model.
                signal.signal(number, signal.SIG_DFL)
        positions.make_private()
        try:
            outcome: Any = function()
        except Exception as error:
            outcome = error if isinstance(error, Failed) else Failed(_describe(error))
        writer.send_bytes(pickle.dumps(outcome))

    flush_output()
    with reader:
        with writer:
            pid = os.fork() or run_and_exit(main)
        try:
            outcome = _receive(reader, pid, seconds)
        finally:
            with suppress(OSError):  # The program's own code may have reaped it.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    if isinstance(outcome, Failed):
        raise outcome
    result: T = outcome
    return result


def _receive(reader: Connection, pid: int, seconds: float | None) -> Any:
    started, times_deadlocked = time.monotonic(), 0
    while not reader.poll(_POLL_SECONDS):
        times_deadlocked = times_deadlocked + 1 if is_deadlocked(pid) else 0
        if times_deadlocked >= _DEADLOCKED_CHECKS:
            return Deadlocked(
                "it waits for another thread of the program, or for a lock that one holds.\n  "
                "The check reads in a forked process, which has no such thread. To have it\n  "
                "checked, start the thread in __iter__, or when the first sample is read."
            )
        if seconds is not None and time.monotonic() - started > seconds:
            return Failed(f"it took over {seconds:g} s.")
    try:
        return pickle.loads(reader.recv_bytes())
    except EOFError:
        return Failed("the process that read it crashed or exited.")


def _describe(error: Exception) -> str:
    """Return the error and its notes, with all lines but the first indented."""
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    return "\n  ".join(line for line in lines if line.strip())
