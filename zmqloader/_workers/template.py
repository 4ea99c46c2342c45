"""This module forks workers from a template process.

The template is forked from the owner once and has a single thread, so that every worker,
replacements too, starts from the same copy of the dataset. It reaps the workers and reports their
exits over a control channel. It ends them when the owner closes that channel or dies.

A forked worker shares more with the trainer than it should. `_Template._become_worker` undoes that
for signal handlers, multiprocessing's state, and the positions in open files.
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
_LENGTH = struct.Struct("I")  # the length of the pickled Exit that follows


class ForkLauncher:
    """The Launcher for forked workers. It runs in the owner, and sends requests to the template."""

    def __init__(self, setup: WorkerSetup, names: Sequence[bytes]) -> None:
        file_positions = _readable_file_positions()
        self._channel, template_end = socket.socketpair()
        self._channel.setblocking(True)
        control_channels.add(self._channel)
        with template_end:
            self._pid = _fork(lambda: _Template(setup, template_end, file_positions).run(names))

    def fileno(self) -> int:
        return self._channel.fileno()

    def start(self, name: bytes, worker_id: int) -> None:
        with suppress(OSError):  # next_exit reports a dead template
            self._channel.sendall(_REQUEST.pack(name, worker_id))

    def end(self, name: bytes, how: Ending) -> None:
        self.start(name, how)  # the same request, with the Ending in place of a worker id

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
        """Close the control channel, and wait for the template to end its workers and exit."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        self._channel.close()
        with suppress(ChildProcessError):  # the user's own code may have reaped it
            while os.WIFSTOPPED(os.waitpid(self._pid, os.WUNTRACED)[1]):
                os.kill(self._pid, signal.SIGCONT)  # a stopped template would never exit


class _Template:
    """The template process's main loop, which forks, kills and reaps workers for the owner."""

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
        signal.signal(signal.SIGCHLD, lambda *_: None)  # only a handled signal wakes the loop
        # SIGINT and SIGTERM may reach the whole process group, and the owner decides what to do.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # SIGTERM is blocked and not ignored, so that a worker that was just forked cannot lose it.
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
        """Handle requests and report exits, until the control channel closes."""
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
        """In a process that was just forked, drop what belongs to others, and run the worker."""
        die_with_parent()
        if os.getppid() != template_pid:  # the template died before that call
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
        # Without this, a Manager proxy in the dataset would share one connection with the trainer.
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
        Worker(self._setup, worker_id, name, crash_log).run()

    def _reap(self) -> None:
        """Report to the owner each worker that has exited."""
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
        """Send each worker SIGTERM, and kill those that have not exited after GRACE_SECONDS."""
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
    """Run `main` in a child process, which then exits. Return the child's pid."""
    flush_output()
    return os.fork() or run_and_exit(main)


def _receive(connection: socket.socket, size: int) -> bytes:
    """Read exactly `size` bytes, or return b"" if the other end has closed."""
    data = b""
    with suppress(ConnectionError):
        while len(data) < size and (more := connection.recv(size - len(data))):
            data += more
    return data if len(data) == size else b""


def _readable_file_positions() -> dict[int, int]:
    """Return the position in each file that is open read-only, by descriptor, on Linux.

    Call this before the template is forked, as the trainer may go on reading afterwards.
    """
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

    Otherwise the trainer and all the workers would share one position, and a dataset that opened a
    file in `__init__` would read the wrong bytes.
    """
    for descriptor, position in positions.items():
        with suppress(OSError):  # the file has since been closed, or is no longer readable
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                continue
            # Through /proc this works even if the file has been renamed or deleted.
            private = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            try:
                os.lseek(private, position, os.SEEK_SET)
                os.dup2(private, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(private)
