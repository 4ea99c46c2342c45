"""What forked and fresh workers have in common."""

import ctypes
import enum
import multiprocessing.util
import os
import signal
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from zmqloader._workers.crash_log import CrashLog, CrashReport, dump_stack_and_kill

FORKS_BY_DEFAULT = sys.platform == "linux"  # on macOS, system libraries crash after a fork
NAME_SIZE = 24
STALE_CODE = 213  # of a worker that wants to be replaced by a fresh one
GRACE_SECONDS = 2.0  # for a worker to finish the batch in hand once it is told to stop
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

# The owner's ends of the connections whose closing tells a process that the owner has gone.
control_channels: weakref.WeakSet[Any] = weakref.WeakSet()


class Ending(enum.IntEnum):
    """The ways to end a worker."""

    KILL = -1
    DUMP_STACK = -2
    KILL_IF_STOPPED = -3


class WorkerProcess:
    """A worker, as the process that started it sees it."""

    def __init__(self, name: bytes, pid: int, crash_log: CrashLog | None) -> None:
        self.name, self.pid, self.crash_log = name, pid, crash_log
        self._seen_stopped_at: float | None = None
        self._killed_as_stopped = False

    def end(self, how: Ending) -> None:
        with suppress(OSError):
            if how is Ending.KILL_IF_STOPPED and not self._stays_stopped():
                return
            descendants = _descendants(self.pid)  # it may be stuck waiting for one
            if how is Ending.DUMP_STACK and self.crash_log:
                dump_stack_and_kill(self.pid)
            else:
                os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            for pid in descendants:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

    def collect_exit(self, code: int) -> "Exit":
        """Call once, when it has been reaped."""
        report = CrashReport()
        if self.crash_log:
            report = self.crash_log.read_report()
            self.crash_log.close()
        return Exit(self.name, self.pid, code, self._killed_as_stopped, *report)

    def _stays_stopped(self) -> bool:
        """Seen so twice in a row, as the processes of a suspended job wake one by one."""
        before, now = self._seen_stopped_at, time.monotonic()
        stopped = hasattr(os, "waitid") and bool(
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        )
        self._seen_stopped_at = now if stopped else None
        self._killed_as_stopped = stopped and before is not None and now - before < 3
        return self._killed_as_stopped


def _descendants(ancestor: int) -> list[int]:
    """None where there is no /proc."""
    children: dict[int, list[int]] = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = int((path / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.name))
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


class Exit(NamedTuple):
    name: bytes
    pid: int
    code: int  # as in subprocess: negative for a signal
    was_stopped: bool
    step: str  # these two are empty if they are not known
    stack: str

    @property
    def is_crash(self) -> bool:
        """Or else something outside the process is likely to have ended it."""
        return self.code not in (-9, -signal.SIGTERM, STALE_CODE)

    def describe(self) -> str:
        if self.was_stopped:
            return "had been stopped by a signal, and was killed"
        if self.code == STALE_CODE:
            return "ended, to be rid of what an earlier job imported"
        if self.code >= 0:
            return f"exited with code {self.code}"
        name = next((s.name for s in signal.Signals if s == -self.code), f"signal {-self.code}")
        return f"was killed by {name}" + (", perhaps for lack of memory" * (name == "SIGKILL"))


def die_with_parent() -> None:
    """On Linux, even if this process is stopped or stuck. It goes by the parent's thread."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def on_sigterm(handler: Callable[[], None]) -> None:
    """For this process alone: one that the dataset forks gets the default back."""

    def mask(how: int) -> None:
        signal.pthread_sigmask(how, [signal.SIGTERM])

    def restore_default() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        mask(signal.SIG_UNBLOCK)

    signal.signal(signal.SIGTERM, lambda *_: handler())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lambda: mask(signal.SIG_BLOCK),  # or a newborn child would lose the signal
            after_in_parent=lambda: mask(signal.SIG_UNBLOCK),
            after_in_child=restore_default,
        )


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, RuntimeError, ValueError):
            stream.flush()


def exit_now(code: int) -> NoReturn:
    """Without atexit handlers or finalizers, which may be the trainer's."""
    try:
        flush_output()
    finally:
        os._exit(code)


def finish_and_exit(code: int) -> NoReturn:
    """As a multiprocessing child does: flush Queues, free their locks, end daemon processes.

    A negative code is a signal to die of.
    """
    try:
        multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    finally:
        if code < 0:
            flush_output()
            signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        exit_now(code)


def run_and_exit(main: Callable[[], None]) -> NoReturn:
    code = 1
    try:
        main()
        code = 0
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            code = request.code or 0
        else:
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        exit_now(code)


def _close_inherited_channels() -> None:
    """A copy in any child would hide the owner's death."""
    for channel in list(control_channels):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_channels)
