"""This module runs a process whose job is to fork others at its owner's request.

Such a parent has a single thread, so that it can fork safely at any time. It reads requests from a
control channel, reports each child's exit there, and ends its children when the channel closes.
A template is one. A pool has two more kinds above its templates: see _pool/job_processes.py.
"""

import gc
import os
import pickle
import selectors
import signal
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from zmqloader._base.errors import PoolError
from zmqloader._workers import output_pipes
from zmqloader._workers.crash_log import CrashLog
from zmqloader._workers.output_pipes import RELIEF_INTERVAL_SECONDS, OutputPipe
from zmqloader._workers.processes import (
    GRACE_SECONDS,
    Ending,
    Exit,
    WorkerProcess,
    adopt_orphans,
    control_channels,
    die_with_parent,
    flush_output,
    run_and_exit,
    start_lock,
)

LENGTH = struct.Struct("I")  # On a control channel, this comes before each pickled message.


class End(NamedTuple):
    """A request to end a child."""

    name: bytes
    how: Ending


def frame(message: Any) -> bytes:
    """Return the bytes to write to a control channel for one message."""
    data = pickle.dumps(message, 5)
    return LENGTH.pack(len(data)) + data


class ParentHandle:
    """The owner's handle on a parent that it has forked itself."""

    def __init__(self, main: Callable[[socket.socket], None], description: str) -> None:
        """Fork a process that calls `main` with its end of the control channel."""
        self._description = description
        with start_lock:
            self._channel, other_end = socket.socketpair()
            self._channel.setblocking(True)
            control_channels.add(self._channel)
            with other_end:
                self.pid = _fork(lambda: main(other_end))

    def fileno(self) -> int:
        """Return a descriptor that is readable when `next_exit` has something to report."""
        return self._channel.fileno()

    def request(self, message: Any) -> None:
        with suppress(OSError):  # next_exit reports a dead parent
            self._channel.sendall(frame(message))

    def end(self, name: bytes, how: Ending) -> None:
        self.request(End(name, how))

    def next_exit(self) -> Exit:
        """Report one child that has exited, or raise PoolError if the parent itself has died."""
        exit: Exit | None = _receive(self._channel)
        if exit is None:
            raise PoolError(f"{self._description.format(pid=self.pid)} has died")
        return exit

    def stop(self) -> None:
        """Close the control channel, and wait for the parent to end its children and exit."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        self._channel.close()
        with suppress(ChildProcessError):  # the user's own code may have reaped it
            while os.WIFSTOPPED(os.waitpid(self.pid, os.WUNTRACED)[1]):
                os.kill(self.pid, signal.SIGCONT)  # a stopped parent would never exit


class Parent:
    """The main loop of a parent, which forks, ends and reaps children for the owner."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._channel.setblocking(True)
        self._children: dict[int, WorkerProcess] = {}  # by pid
        self._output_pipes: dict[int, list[OutputPipe]] = {}  # by pid, for a pool's workers
        self._relieved_at = 0.0
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self.take_signals()

    def take_signals(self) -> None:
        """Set up the signals. Call this again after the user's code, which may change them."""
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # only a handled signal wakes the loop
        # SIGINT and SIGTERM may reach the whole process group, and the owner decides what to do.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # SIGTERM is blocked and not ignored, so that a child that was just forked cannot lose it.
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])

    def serve(self, handle: Callable[[Any], None]) -> None:
        """Call `handle` with each request other than End, until the control channel closes."""
        try:
            with selectors.PollSelector() as selector:
                selector.register(self._channel, selectors.EVENT_READ)
                selector.register(self._wakeup_reader, selectors.EVENT_READ)
                while True:
                    self._relieve_output_pipes()
                    timeout = RELIEF_INTERVAL_SECONDS if self._output_pipes else None
                    for key, _ in selector.select(timeout):
                        if key.fileobj is self._wakeup_reader:
                            self._wakeup_reader.recv(4096)
                            self._reap()
                        elif (request := _receive(self._channel)) is None:
                            return
                        elif isinstance(request, End):
                            self._end(*request)
                        else:
                            handle(request)
        finally:
            with self._wakeup_reader, self._wakeup_writer:
                self._end_children()
                signal.set_wakeup_fd(-1)

    def report(self, message: Any) -> None:
        with suppress(OSError):  # The owner has gone, which `serve` will notice.
            self._channel.sendall(frame(message))

    def fork(
        self, name: bytes, main: Callable[[CrashLog], None], pipes_output: bool = False
    ) -> None:
        """Start a child that calls `main` with its crash log, and then exits.

        With `pipes_output`, the child also gets the pipes that output_pipes.py describes.
        """
        # Collecting inherited objects would copy their pages and run the owner's finalizers.
        gc.freeze()
        crash_log, own_pid = CrashLog.open(), os.getpid()
        pipes = output_pipes.open_output_pipes() if pipes_output else []
        for pause in 0.1, 0.5, 1, None:  # memory may be short for a moment, after an OOM kill
            try:
                pid = _fork(lambda: self._become_child(own_pid, pipes, lambda: main(crash_log)))
                break
            except OSError:
                if pause is None:
                    raise
                time.sleep(pause)
        self._children[pid] = WorkerProcess(name, pid, crash_log)
        if pipes:
            self._output_pipes[pid] = pipes

    def _become_child(
        self, parent_pid: int, pipes: list[OutputPipe], main: Callable[[], None]
    ) -> None:
        """In a process that was just forked, drop what belongs to the parent, and call `main`."""
        die_with_parent()
        if os.getppid() != parent_pid:  # the parent died before that call
            return
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for inherited in (self._channel, self._wakeup_reader, self._wakeup_writer):
            inherited.close()
        for siblings_log in filter(None, (child.crash_log for child in self._children.values())):
            siblings_log.close()
        for siblings_pipe in chain(*self._output_pipes.values()):
            siblings_pipe.close()
        output_pipes.from_template = pipes
        main()

    def _relieve_output_pipes(self) -> None:
        if time.monotonic() - self._relieved_at >= RELIEF_INTERVAL_SECONDS:
            for pipe in chain(*self._output_pipes.values()):
                pipe.relieve()
            self._relieved_at = time.monotonic()

    def _close_output_pipes(self, pid: int) -> None:
        """Copy the last output of a child that has exited to the pool's log."""
        for pipe in self._output_pipes.pop(pid, ()):
            pipe.read()
            pipe.close()

    def _end(self, name: bytes, how: Ending) -> None:
        for child in self._children.values():
            if child.name == name:
                child.end(how)

    def _reap(self) -> None:
        """Report each child that has exited."""
        for pid, status in self._poll_children():
            if child := self._children.pop(pid, None):
                self._close_output_pipes(pid)
                self.report(child.collect_exit(os.waitstatus_to_exitcode(status)))

    def _poll_children(self) -> Iterator[tuple[int, int]]:
        """Yield what `waitpid` says of each child. One that the user's code started is left."""
        for pid in list(self._children):
            yield os.waitpid(pid, os.WNOHANG)

    def _end_children(self) -> None:
        """Tell each child to stop, and kill those that have not exited after GRACE_SECONDS."""
        for child in self._children.values():
            child.end(Ending.STOP)
        deadline = time.monotonic() + GRACE_SECONDS
        while self._children and (remaining := deadline - time.monotonic()) > 0:
            self._wakeup_reader.settimeout(remaining)
            with suppress(TimeoutError):
                self._wakeup_reader.recv(4096)
            self._reap()
        for pid, child in self._children.items():
            child.end(Ending.KILL)
            os.waitpid(pid, 0)
            self._close_output_pipes(pid)


class AdoptingParent(Parent):
    """A parent that also reaps the orphans below it. It must run none of the user's code.

    They would otherwise go to process 1, and in a container that seldom reaps them.
    """

    def __init__(self, channel: socket.socket) -> None:
        super().__init__(channel)
        adopt_orphans()

    def _poll_children(self) -> Iterator[tuple[int, int]]:
        with suppress(ChildProcessError):  # It has no child left.
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                yield exited


def _fork(main: Callable[[], None]) -> int:
    """Run `main` in a child process, which then exits. Return the child's pid."""
    flush_output()
    return os.fork() or run_and_exit(main)


def _receive(channel: socket.socket) -> Any:
    """Read one message, or return None if the other end has closed."""
    length = _read_exactly(channel, LENGTH.size)
    data = length and _read_exactly(channel, *LENGTH.unpack(length))
    return pickle.loads(data) if data else None


def _read_exactly(channel: socket.socket, size: int) -> bytearray | None:
    data = bytearray(size)
    unfilled = memoryview(data)
    with suppress(ConnectionError):
        while unfilled and (count := channel.recv_into(unfilled)):
            unfilled = unfilled[count:]
    return None if unfilled else data
