"""This module has the process handling that forked and spawned workers share.

A launcher uses WorkerProcess, Ending and Exit to end a worker and to say how it ended. The
functions below those run in a worker or in the template, and control how that process exits.
"""

import ctypes
import enum
import multiprocessing.process
import multiprocessing.util
import os
import secrets
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from zmqloader._workers.crash_log import CrashLog, CrashReport, dump_stack_and_kill
from zmqloader._workers.forked.deadlocks import is_deadlocked

FORKS_BY_DEFAULT = sys.platform == "linux"  # on macOS, system libraries crash after a fork
NAME_SIZE = 24
GRACE_SECONDS = 2.0  # how long a worker that is told to stop may take to finish its batch
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

# A control channel is a socket or pipe from the owner to its template or to a spawned worker. When
# it closes, that process knows that the owner has stopped it or died. These are the owner's ends.
control_channels: weakref.WeakSet[Any] = weakref.WeakSet()
# This is held while a template or a spawned worker is being started. A template that another thread
# forked meanwhile would inherit the ends of that process's channels, and keep them open.
start_lock = threading.RLock()
_DEADLOCKED_CHECKS = 3
# These are the exit codes after SIGKILL and SIGTERM. On Windows, the code is the signal's number.
_KILLED_CODES = (signal.SIGTERM,) if sys.platform == "win32" else (-9, -signal.SIGTERM)
# On Windows, a process that crashes has such a status as its exit code.
_LEAST_WINDOWS_STATUS = 0x40000000
_WINDOWS_STATUSES = {
    0x40000015: "STATUS_FATAL_APP_EXIT",
    0x80000003: "STATUS_BREAKPOINT",
    0xC0000005: "STATUS_ACCESS_VIOLATION",
    0xC0000006: "STATUS_IN_PAGE_ERROR",
    0xC0000017: "STATUS_NO_MEMORY",
    0xC000001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC0000094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC00000FD: "STATUS_STACK_OVERFLOW",
    0xC000012D: "STATUS_COMMITMENT_LIMIT: the paging file is too small",
    0xC0000135: "STATUS_DLL_NOT_FOUND",
    0xC000013A: "STATUS_CONTROL_C_EXIT",
    0xC0000142: "STATUS_DLL_INIT_FAILED",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN, which abort() also gives",
}


def new_name() -> bytes:
    """Return a name for a process that is about to be started. Nobody else can guess it."""
    return secrets.token_hex(NAME_SIZE // 2).encode()


class Ending(enum.Enum):
    """The ways to end a worker."""

    STOP = enum.auto()  # the worker finishes its batch, and then exits
    KILL = enum.auto()
    DUMP_STACK = enum.auto()  # the worker writes its stack to its crash log, and then dies
    KILL_IF_STOPPED = enum.auto()  # only if a signal such as SIGSTOP has stopped it
    DUMP_STACK_IF_DEADLOCKED = enum.auto()  # only if several such requests in a row find it so


class WorkerProcess:
    """A handle on a worker, held by the process that started it."""

    def __init__(self, name: bytes, pid: int, crash_log: CrashLog | None) -> None:
        self.name, self.pid, self.crash_log = name, pid, crash_log
        self._seen_stopped_at: float | None = None
        self._killed_as_stopped = self._killed_as_deadlocked = False
        self._times_deadlocked = 0

    def end(self, how: Ending) -> None:
        """End the worker. If it is killed, so are the processes that it has started."""
        with suppress(OSError):
            if how is Ending.STOP:
                os.kill(self.pid, signal.SIGTERM)
                return
            if how is Ending.KILL_IF_STOPPED and not self._stays_stopped():
                return
            if how is Ending.DUMP_STACK_IF_DEADLOCKED:
                how = Ending.KILL if self._killed_as_deadlocked else Ending.DUMP_STACK
                if not (self._killed_as_deadlocked or self._stays_deadlocked()):
                    return
            descendants = _descendants(self.pid)  # the worker may be stuck waiting for one
            if how is Ending.DUMP_STACK and self.crash_log:
                dump_stack_and_kill(self.pid)
            else:
                os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            for pid in descendants:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

    def collect_exit(self, code: int) -> "Exit":
        """Read and close the crash log. Call this once, after the process has been reaped."""
        report = CrashReport()
        if self.crash_log:
            report = self.crash_log.read_report()
            self.crash_log.close()
        was_stopped, was_deadlocked = self._killed_as_stopped, self._killed_as_deadlocked
        return Exit(self.name, self.pid, code, was_stopped, *report, was_deadlocked)

    def _stays_deadlocked(self) -> bool:
        """Return True if the worker is deadlocked now, and was at the last few checks."""
        self._times_deadlocked = self._times_deadlocked + 1 if is_deadlocked(self.pid) else 0
        self._killed_as_deadlocked = self._times_deadlocked >= _DEADLOCKED_CHECKS
        return self._killed_as_deadlocked

    def _stays_stopped(self) -> bool:
        """Return True if the worker is stopped now, and was at a check less than 3 s ago.

        One check is not enough, because the processes of a suspended run wake up one by one.
        """
        before, now = self._seen_stopped_at, time.monotonic()
        stopped = hasattr(os, "waitid") and bool(
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        )
        self._seen_stopped_at = now if stopped else None
        self._killed_as_stopped = stopped and before is not None and now - before < 3
        return self._killed_as_stopped


def _descendants(ancestor: int) -> list[int]:
    """Return the pids of all the processes below this one. Without /proc, it finds none."""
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
    """A launcher's report on a worker process that has ended."""

    name: bytes
    pid: int
    code: int  # as in subprocess: negative for a signal
    was_stopped: bool  # we killed it because a signal had stopped it
    # These two come from the crash log, and are empty if they are not known.
    step: str
    stack: str
    was_deadlocked: bool = False  # we killed it because all its threads were waiting

    @property
    def is_crash(self) -> bool:
        """Return True if the worker failed by itself.

        SIGKILL and SIGTERM are likely to come from outside the process, so they do not count.
        """
        return self.was_deadlocked or self.code not in _KILLED_CODES

    def describe(self) -> str:
        """Return the words that follow "worker 1 (pid 4121)" in a message."""
        if self.was_stopped:
            return "had been stopped by a signal, and was killed"
        if self.was_deadlocked:
            return "hung in a deadlock"
        if self.code >= _LEAST_WINDOWS_STATUS:
            meaning = _WINDOWS_STATUSES.get(self.code)
            return f"exited with code 0x{self.code:08X}" + (f" ({meaning})" if meaning else "")
        if self.code >= 0:
            return f"exited with code {self.code}"
        name = next((s.name for s in signal.Signals if s == -self.code), f"signal {-self.code}")
        return f"was killed by {name}" + (", perhaps for lack of memory" * (name == "SIGKILL"))


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies, even if it is stopped or stuck.

    Linux does so as soon as the parent's thread that started this process ends.
    """
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    """Have Linux make this process the parent of any process below it whose own parent ends."""
    if _prctl is not None:
        _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def pose_as_child_process(worker_id: int) -> None:
    """Make `multiprocessing` say that this is a child process, as a DataLoader's worker is.

    Libraries such as transformers ask it, and give each worker a seed of its own only if it is.
    """
    module: Any = multiprocessing.process
    # Nothing writes to the pipe or closes it, so the parent always counts as alive.
    current, never_ready = module.current_process(), os.pipe()[0]
    module._parent_process = module._ParentProcess(current.name, os.getppid(), never_ready)
    current._identity += (worker_id + 1,)
    current.name = "Process-" + ":".join(map(str, current._identity))


def on_sigterm(handler: Callable[[], None]) -> None:
    """Handle SIGTERM in this process only. Any that the dataset forks gets the default action."""

    def mask(how: int) -> None:
        signal.pthread_sigmask(how, [signal.SIGTERM])

    def restore_default() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        mask(signal.SIG_UNBLOCK)

    signal.signal(signal.SIGTERM, lambda *_: handler())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            # Otherwise a child would lose a SIGTERM that came before the default was restored.
            before=lambda: mask(signal.SIG_BLOCK),
            after_in_parent=lambda: mask(signal.SIG_UNBLOCK),
            after_in_child=restore_default,
        )


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, RuntimeError, ValueError):
            stream.flush()


def exit_now(code: int) -> NoReturn:
    """Exit without running atexit handlers or finalizers, which may be the trainer's."""
    try:
        flush_output()
    finally:
        os._exit(code)


def finish_and_exit(code: int) -> NoReturn:
    """Exit as a multiprocessing child does: flush Queues, free their locks, end daemon processes.

    If `code` is negative, the process kills itself with that signal.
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
    """Run `main` and exit with the code that Python would, without returning to the caller."""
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
    """Close a forked child's copies, which would keep the channels open after the owner's death."""
    for channel in list(control_channels):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_channels)
    os.register_at_fork(after_in_child=start_lock._at_fork_reinit)  # type: ignore[attr-defined]
