"""This module puts pipes in place of a pool worker's descriptors 1 and 2.

All that passes through them is copied to the pool's log, which is where those descriptors led
before. The worker reads the pipes itself. Its template holds them too, and reads them when the
worker cannot: after a crash, and while C code that holds the GIL writes more than they can take.
"""

import ctypes
import os
import select
import sys
import time
from contextlib import suppress

RELIEF_INTERVAL_SECONDS = 0.5
_CAPACITY = 1 << 20  # no less than a pipe holds
_LONGEST_RELIEF_SECONDS = 0.25
_QUIET_MS = 20
_SPLICE_F_NONBLOCK = 2
_IONBF = 2
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None

# In a worker that a pool's template has forked, these are the pipes that the template holds too.
from_template: list["OutputPipe"] = []


class OutputPipe:
    """The pipe for one descriptor of one worker. Writing to it may wait, and reading may not."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.log = os.dup(descriptor)
        self.reader, self._writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._contents_when_full = b""

    def attach(self) -> None:
        """In the worker, make the descriptor lead here, and stop C's stdout from buffering."""
        if _libc and self.descriptor == 1:
            stdout = ctypes.c_void_p.in_dll(_libc, "stdout")
            _libc.fflush(stdout)
            _libc.setvbuf(stdout, None, _IONBF, ctypes.c_size_t(0))
        os.dup2(self._writer, self.descriptor)

    def read(self) -> bytes:
        """Copy the pipe's contents to the log, and return them.

        Where possible they leave the pipe only afterwards, so that a crash cannot lose them.
        """
        if data := self._peek():
            write_all(self.log, data)
            self._remove(len(data))
        else:
            data = self._remove(_CAPACITY)
            write_all(self.log, data)
        return data

    def relieve(self) -> None:
        """In the template, empty the pipe if it has been full and unread since the last call."""
        before = self._contents_when_full
        self._contents_when_full = b"" if _is_ready(self._writer, select.POLLOUT) else self._peek()
        if not before or before != self._contents_when_full:
            return
        lines, deadline = 0, time.monotonic() + _LONGEST_RELIEF_SECONDS
        while time.monotonic() < deadline and _is_ready(self.reader, select.POLLIN, _QUIET_MS):
            lines += self.read().count(b"\n")
        with suppress(OSError):  # Opening the pipe again gives a writer that does not wait.
            writer = os.open(f"/proc/self/fd/{self._writer}", os.O_WRONLY | os.O_NONBLOCK)
            write_all(writer, f"\n({lines:,} lines are only in the pool's log)\n".encode())
            os.close(writer)

    def close(self) -> None:
        for descriptor in self.log, self.reader, self._writer:
            os.close(descriptor)

    def _remove(self, size: int) -> bytes:
        try:
            return os.read(self.reader, size)
        except BlockingIOError:
            return b""

    def _peek(self) -> bytes:
        """Return the pipe's contents without removing them, or b"" if that cannot be done."""
        data = b""
        if _libc:
            with suppress(OSError):
                reader, writer = os.pipe()
                size = _libc.tee(
                    self.reader, writer, ctypes.c_size_t(_CAPACITY), _SPLICE_F_NONBLOCK
                )
                data = os.read(reader, size) if size > 0 else b""
                os.close(reader)
                os.close(writer)
        return data


def open_output_pipes() -> list[OutputPipe]:
    """Return new pipes for stdout and stderr, or none on Windows, which cannot poll a pipe."""
    if sys.platform == "win32":
        return []
    # If the pool was started with one of these closed, its number now belongs to another file.
    streams = {1: sys.__stdout__, 2: sys.__stderr__}
    return [OutputPipe(descriptor) for descriptor, stream in streams.items() if stream]


def write_all(descriptor: int, data: bytes) -> None:
    """Write as much as the descriptor takes. A full disk or a closed log must not stop a worker."""
    with suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


def _is_ready(descriptor: int, event: int, milliseconds: int = 0) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(milliseconds))
