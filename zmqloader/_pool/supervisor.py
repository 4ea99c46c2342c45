"""The process that forks and reaps workers.

It is forked once and has a single thread, so that every worker, replacements too, starts from the
same snapshot of the dataset. It ends the workers when its owner closes the lifeline or dies.
"""

import ctypes
import gc
import multiprocessing.util
import os
import selectors
import signal
import socket
import struct
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from zmqloader._errors import PoolError
from zmqloader._pool.worker import Worker, WorkerSetup

NAME_SIZE = 24
_START = struct.Struct(f"{NAME_SIZE}si")  # a worker's name and id
_EXIT = struct.Struct(f"{NAME_SIZE}sii")  # a worker's name, pid and exit code
_GRACE_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

_lifelines: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Exit(NamedTuple):
    name: bytes
    pid: int
    code: int  # as in subprocess: negative for a signal


class Supervisor:
    """The owner's handle on the supervisor process."""

    def __init__(self, setup: WorkerSetup, names: Sequence[bytes]) -> None:
        if not hasattr(os, "fork"):
            raise PoolError("workers need fork(), which this platform lacks. Use a remote pool.")
        self._lifeline, far_end = socket.socketpair()
        self._lifeline.setblocking(True)
        _lifelines.add(self._lifeline)
        with far_end:
            self._pid = _fork(lambda: _Supervision(setup, far_end).run(names))

    def fileno(self) -> int:
        """Readable when `next_exit` has something to say."""
        return self._lifeline.fileno()

    def start(self, name: bytes, worker_id: int) -> None:
        with suppress(OSError):  # next_exit reports a dead supervisor
            self._lifeline.sendall(_START.pack(name, worker_id))

    def next_exit(self) -> Exit:
        report = _receive(self._lifeline, _EXIT.size)
        if not report:
            raise PoolError(f"the process that supervises the workers (pid {self._pid}) has died")
        return Exit(*_EXIT.unpack(report))

    def stop(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        self._lifeline.close()
        with suppress(ChildProcessError):  # the user's own code may have reaped it
            os.waitpid(self._pid, 0)


class _Supervision:
    """Runs in the supervisor process."""

    def __init__(self, setup: WorkerSetup, lifeline: socket.socket) -> None:
        # Collecting inherited objects would copy their pages and run the owner's finalizers.
        gc.freeze()
        self._setup = setup
        self._lifeline = lifeline
        self._lifeline.setblocking(True)
        self._names: dict[int, bytes] = {}  # by pid
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # These reach the whole process group, and it is for the owner to decide what they mean.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # Blocked and not ignored, so that one sent to a newborn worker waits for its handler.
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])

    def run(self, names: Sequence[bytes]) -> None:
        try:
            for worker_id, name in enumerate(names):
                self._start(name, worker_id)
            self._serve_owner()
        finally:
            self._end_workers()

    def _serve_owner(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._lifeline, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while True:
                for key, _ in selector.select():
                    if key.fileobj is self._woken:
                        self._woken.recv(4096)
                        self._reap()
                    elif request := _receive(self._lifeline, _START.size):
                        self._start(*_START.unpack(request))
                    else:
                        return

    def _start(self, name: bytes, worker_id: int) -> None:
        self._names[_fork(partial(self._become_worker, name, worker_id, os.getpid()))] = name

    def _become_worker(self, name: bytes, worker_id: int, supervisor_pid: int) -> None:
        if _prctl is not None:
            _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != supervisor_pid:
            return
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for inherited in (self._lifeline, self._woken, self._waker):
            inherited.close()
        # Or a Manager proxy in the dataset would share one connection with the trainer.
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
        Worker(self._setup, worker_id, name).run()

    def _reap(self) -> None:
        while self._names:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            report = _EXIT.pack(self._names.pop(pid), pid, os.waitstatus_to_exitcode(status))
            with suppress(OSError):
                self._lifeline.sendall(report)

    def _end_workers(self) -> None:
        for pid in self._names:
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._names and (remaining := deadline - time.monotonic()) > 0:
            self._woken.settimeout(remaining)
            with suppress(TimeoutError):
                self._woken.recv(4096)
            self._reap()
        for pid in self._names:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _fork(main: Callable[[], None]) -> int:
    _flush_output()
    pid = os.fork()
    if pid:
        return pid
    code = 1
    try:
        main()
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            _flush_output()
        finally:
            os._exit(code)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _receive(connection: socket.socket, size: int) -> bytes:
    """Empty once the other end is gone."""
    try:
        return connection.recv(size, socket.MSG_WAITALL)
    except ConnectionError:
        return b""


def _close_inherited_lifelines() -> None:
    """A copy in any child would hide the owner's death from the supervisor."""
    for lifeline in list(_lifelines):
        lifeline.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_lifelines)
