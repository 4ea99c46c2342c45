"""The process that forks and reaps workers.

It is forked once and has a single thread, so that every worker, replacements too, starts from the
same snapshot of the dataset. It ends the workers when its owner closes the lifeline or dies.
"""

import ctypes
import gc
import multiprocessing.process
import multiprocessing.util
import os
import selectors
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from zmqloader._errors import PoolError
from zmqloader._pool.inherited_files import readable_file_positions, reopen_privately
from zmqloader._pool.processes import (
    GRACE_SECONDS,
    NAME_SIZE,
    Exit,
    flush_output,
    lifelines,
    run_and_exit,
)
from zmqloader._pool.worker import Worker, WorkerSetup

_REQUEST = struct.Struct(f"{NAME_SIZE}si")  # a worker's name, and its id or _KILL
_KILL = -1
_EXIT = struct.Struct(f"{NAME_SIZE}sii")  # a worker's name, pid and exit code
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


class Supervisor:
    """The owner's handle on the supervisor process."""

    def __init__(self, setup: WorkerSetup, names: Sequence[bytes]) -> None:
        files = readable_file_positions()
        self._lifeline, far_end = socket.socketpair()
        self._lifeline.setblocking(True)
        lifelines.add(self._lifeline)
        with far_end:
            self._pid = _fork(lambda: _Supervision(setup, far_end, files).run(names))

    def fileno(self) -> int:
        """Readable when `next_exit` has something to say."""
        return self._lifeline.fileno()

    def start(self, name: bytes, worker_id: int) -> None:
        with suppress(OSError):  # next_exit reports a dead supervisor
            self._lifeline.sendall(_REQUEST.pack(name, worker_id))

    def kill(self, name: bytes) -> None:
        self.start(name, _KILL)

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

    def __init__(self, setup: WorkerSetup, lifeline: socket.socket, files: dict[int, int]) -> None:
        # Collecting inherited objects would copy their pages and run the owner's finalizers.
        gc.freeze()
        self._setup = setup
        self._files = files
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
                    elif request := _receive(self._lifeline, _REQUEST.size):
                        self._obey(*_REQUEST.unpack(request))
                    else:
                        return

    def _obey(self, name: bytes, worker_id: int) -> None:
        if worker_id != _KILL:
            self._start(name, worker_id)
            return
        for pid in self._names:
            if self._names[pid] == name:
                os.kill(pid, signal.SIGKILL)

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
        reopen_privately(self._files)
        multiprocessing.process._children.clear()  # type: ignore[attr-defined]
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
        deadline = time.monotonic() + GRACE_SECONDS
        while self._names and (remaining := deadline - time.monotonic()) > 0:
            self._woken.settimeout(remaining)
            with suppress(TimeoutError):
                self._woken.recv(4096)
            self._reap()
        for pid in self._names:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _fork(main: Callable[[], None]) -> int:
    flush_output()
    return os.fork() or run_and_exit(main)


def _receive(connection: socket.socket, size: int) -> bytes:
    """Empty once the other end is gone."""
    try:
        return connection.recv(size, socket.MSG_WAITALL)
    except ConnectionError:
        return b""
