"""The process that forks and reaps workers.

It is forked once and has a single thread, so that every worker, replacements too, starts from the
same snapshot of the dataset. It ends the workers when its owner closes the lifeline or dies.
"""

import gc
import multiprocessing.process
import multiprocessing.util
import os
import pickle
import selectors
import signal
import socket
import stat
import struct
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from zmqloader._base.errors import PoolError
from zmqloader._workers.crash_log import CrashLog
from zmqloader._workers.processes import (
    GRACE_SECONDS,
    NAME_SIZE,
    Ending,
    Exit,
    WorkerProcess,
    control_channels,
    die_with_parent,
    flush_output,
    run_and_exit,
)
from zmqloader._workers.worker import Worker, WorkerSetup

_REQUEST = struct.Struct(f"{NAME_SIZE}si")  # a worker's name, and its id or an Ending
_LENGTH = struct.Struct("I")  # of the pickled Exit that follows


class ForkLauncher:
    """The owner's handle on the supervisor process."""

    def __init__(self, setup: WorkerSetup, names: Sequence[bytes]) -> None:
        file_positions = _readable_file_positions()
        self._channel, template_end = socket.socketpair()
        self._channel.setblocking(True)
        control_channels.add(self._channel)
        with template_end:
            self._pid = _fork(lambda: _Template(setup, template_end, file_positions).run(names))

    def fileno(self) -> int:
        """Readable when `next_exit` has something to say."""
        return self._channel.fileno()

    def start(self, name: bytes, worker_id: int) -> None:
        with suppress(OSError):  # next_exit reports a dead supervisor
            self._channel.sendall(_REQUEST.pack(name, worker_id))

    def end(self, name: bytes, how: Ending) -> None:
        self.start(name, how)

    def next_exit(self) -> Exit:
        length = _receive(self._channel, _LENGTH.size)
        report = length and _receive(self._channel, *_LENGTH.unpack(length))
        if not report:
            raise PoolError(
                f"the template process (pid {self._pid}), which workers are forked from, has died"
            )
        exit: Exit = pickle.loads(report)
        return exit

    def stop(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        self._channel.close()
        with suppress(ChildProcessError):  # the user's own code may have reaped it
            while os.WIFSTOPPED(os.waitpid(self._pid, os.WUNTRACED)[1]):
                os.kill(self._pid, signal.SIGCONT)


class _Template:
    """Runs in the supervisor process."""

    def __init__(
        self, setup: WorkerSetup, channel: socket.socket, file_positions: dict[int, int]
    ) -> None:
        # Collecting inherited objects would copy their pages and run the owner's finalizers.
        gc.freeze()
        self._setup = setup
        self._file_positions = file_positions
        self._channel = channel
        self._channel.setblocking(True)
        self._children: dict[int, WorkerProcess] = {}  # by pid
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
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
            with self._wakeup_reader, self._wakeup_writer:
                self._end_workers()
                signal.set_wakeup_fd(-1)

    def _serve_owner(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._channel, selectors.EVENT_READ)
            selector.register(self._wakeup_reader, selectors.EVENT_READ)
            while True:
                for key, _ in selector.select():
                    if key.fileobj is self._wakeup_reader:
                        self._wakeup_reader.recv(4096)
                        self._reap()
                    elif request := _receive(self._channel, _REQUEST.size):
                        self._handle_request(*_REQUEST.unpack(request))
                    else:
                        return

    def _handle_request(self, name: bytes, worker_id: int) -> None:
        if worker_id >= 0:
            self._start(name, worker_id)
            return
        for child in self._children.values():
            if child.name == name:
                child.end(Ending(worker_id))

    def _start(self, name: bytes, worker_id: int) -> None:
        crash_log = CrashLog.open()
        become_worker = partial(self._become_worker, name, worker_id, crash_log, os.getpid())
        for pause in 0.1, 0.5, 1, None:  # memory may be short for a moment, after an OOM kill
            try:
                pid = _fork(become_worker)
                break
            except OSError:
                if pause is None:
                    raise
                time.sleep(pause)
        self._children[pid] = WorkerProcess(name, pid, crash_log)

    def _become_worker(
        self, name: bytes, worker_id: int, crash_log: CrashLog, template_pid: int
    ) -> None:
        die_with_parent()
        if os.getppid() != template_pid:
            return
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for inherited in (self._channel, self._wakeup_reader, self._wakeup_writer):
            inherited.close()
        for siblings_log in filter(None, (child.crash_log for child in self._children.values())):
            siblings_log.close()
        _reopen_privately(self._file_positions)
        multiprocessing.process._children.clear()  # type: ignore[attr-defined]
        # Or a Manager proxy in the dataset would share one connection with the trainer.
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
        Worker(self._setup, worker_id, name, crash_log).run()

    def _reap(self) -> None:
        while self._children:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            report = pickle.dumps(
                self._children.pop(pid).collect_exit(os.waitstatus_to_exitcode(status))
            )
            with suppress(OSError):
                self._channel.sendall(_LENGTH.pack(len(report)) + report)

    def _end_workers(self) -> None:
        for pid in self._children:
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while self._children and (remaining := deadline - time.monotonic()) > 0:
            self._wakeup_reader.settimeout(remaining)
            with suppress(TimeoutError):
                self._wakeup_reader.recv(4096)
            self._reap()
        for pid, child in self._children.items():
            child.end(Ending.KILL)
            os.waitpid(pid, 0)


def _fork(main: Callable[[], None]) -> int:
    flush_output()
    return os.fork() or run_and_exit(main)


def _receive(connection: socket.socket, size: int) -> bytes:
    """Empty once the other end is gone."""
    data = b""
    with suppress(ConnectionError):
        while len(data) < size and (more := connection.recv(size - len(data))):
            data += more
    return data if len(data) == size else b""


def _readable_file_positions() -> dict[int, int]:
    """By descriptor. Call before the fork, as the trainer may read on afterwards."""
    positions: dict[int, int] = {}
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # no /proc
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with suppress(OSError):
                    mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
                    if mode == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                        positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def _reopen_privately(positions: dict[int, int]) -> None:
    """Give a forked worker its own position in each file that the trainer has open for reading.

    Otherwise they all share one, and a dataset that opened a file in __init__ reads wrong bytes.
    """
    for descriptor, position in positions.items():
        with suppress(OSError):  # closed since, or no longer readable
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                continue
            # Through /proc this works even if the file has been renamed or deleted.
            private = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            try:
                os.lseek(private, position, os.SEEK_SET)
                os.dup2(private, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(private)
