"""Shares the sockets between the loop's thread and a background thread.

Handing each batch from one thread to another costs more than a small batch does. So the loop's
thread reads the sockets itself while it waits for a batch, and the background thread reads them
only while the loop is running its own code.
"""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

BRIEF_SECONDS = 0.001


class SocketLock:
    """A lock on the sockets, with a background thread that holds it while no caller wants it.

    Whoever polls the sockets must poll `wakeup_fd` too, so that `wake` can interrupt the poll.
    """

    def __init__(self) -> None:
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self.wakeup_fd = self._wakeup_reader.fileno()
        self._lock: Any = threading.RLock()  # an RLock for its _is_owned, never taken twice
        # This is released when a caller leaves, to wake the background thread. Unlike an Event, it
        # is safe to use from a finalizer.
        self._caller_left = threading.Lock()
        self._thread: threading.Thread | None = None
        self._callers: set[int] = set()  # the threads that hold the lock or wait for it
        self._thread_has_lock = False
        # While the loop keeps coming back within this time, the background thread stays idle.
        self.brief_seconds = BRIEF_SECONDS
        self._stopped = False
        self._calls = 0
        self._left_at = 0.0
        self._returns_quickly = False

    def call_locked(self, action: Callable[..., T], *arguments: Any) -> T:
        """Take the sockets from the background thread, and call `action` while holding them."""
        caller = threading.get_ident()
        try:
            self._callers.add(caller)
            self._calls += 1
            self._returns_quickly = time.monotonic() - self._left_at < self.brief_seconds
            if self._thread_has_lock:
                self.wake()
            # Only a bare `with` on the lock itself cannot be split by Ctrl-C.
            with self._lock:
                return action(*arguments)
        finally:
            self._callers.discard(caller)
            self._left_at = time.monotonic()
            self._wake_thread()

    def is_held_by_this_thread(self) -> bool:
        """Return True if a finalizer or signal handler has interrupted the lock's holder."""
        return bool(self._lock._is_owned())

    def has_callers(self) -> bool:
        return bool(self._callers)

    def wake(self) -> None:
        """Interrupt the poll of whichever thread holds the sockets."""
        with suppress(OSError):
            self._wakeup_writer.send(b"\0")

    def clear_wakeup(self) -> None:
        with suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)

    def start(self, step: Callable[[], bool]) -> None:
        """Call `step` in the background for as long as it returns True. It may block in a poll."""
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._run, args=(step,), name="zmqloader", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        """Tell the background thread to end. Call it while holding the lock."""
        self._stopped = True
        self._wake_thread()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def join(self) -> None:
        """Wait for the background thread to end. Call it after `stop`, without the lock."""
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()

    def _wake_thread(self) -> None:
        if self._caller_left.locked():
            with suppress(RuntimeError):
                self._caller_left.release()

    def _run(self, step: Callable[[], bool]) -> None:
        while not self._stopped:
            self._caller_left.acquire()
            if self._returns_quickly:
                calls = self._calls
                time.sleep(self.brief_seconds)
                if self._calls != calls:
                    continue
            if self._lock.acquire(blocking=False):
                # This is set before `_callers` is read, so that a new caller is either seen here or
                # calls `wake`.
                self._thread_has_lock = True
                try:
                    while not (self._callers or self._stopped) and step():
                        pass
                finally:
                    self._thread_has_lock = False
                    self._lock.release()
