"""This module gives a forked process its own position in each file that it can read, on Linux.

Otherwise the trainer and all the workers would share one position, and a dataset that opened a file
in `__init__` would read the wrong bytes. A file that is open only for writing stays shared, so that
the lines of a log follow each other.
"""

import io
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from zmqloader._base import descriptors
from zmqloader._base.errors import ZmqLoaderError

if sys.platform == "linux":
    import fcntl

_MOST_COMPARED = 4096


class _OpenFile(NamedTuple):
    """A file as it was open before the fork."""

    status: os.stat_result
    flags: int
    position: int


class FilePositions:
    """The open files of this process. Make it before a fork, as the parent may go on reading."""

    def __init__(self) -> None:
        self._files: dict[int, _OpenFile] = {}
        if sys.platform != "linux" or not os.path.isdir("/proc/self/fd"):
            return
        outputs = []  # The standard streams are logs, even if they were opened to be read too.
        for descriptor in sorted(map(int, os.listdir("/proc/self/fd"))):
            with suppress(OSError):
                status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
                outputs += [status] * (descriptor in (1, 2))
                mode = flags & os.O_ACCMODE
                is_log = mode != os.O_RDONLY and any(os.path.samestat(status, o) for o in outputs)
                if stat.S_ISREG(status.st_mode) and mode != os.O_WRONLY and not is_log:
                    position = os.lseek(descriptor, 0, os.SEEK_CUR)
                    self._files[descriptor] = _OpenFile(status, flags, position)

    def is_updatable(self, descriptor: int) -> bool:
        """Return True for a file that is open both for reading and for writing at a position."""
        file = self._files.get(descriptor)
        return file is not None and file.flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR

    def at_their_ends(self) -> set[int]:
        """Return the descriptors of the updatable files that are where a log would be written."""
        return {
            descriptor
            for descriptor, file in self._files.items()
            if self.is_updatable(descriptor) and file.position == file.status.st_size
        }

    def make_private(self) -> None:
        """Open each file again under the same descriptor. Call this in the forked process."""
        for descriptor, (status, flags, position) in self._files.items():
            try:
                if not os.path.samestat(status, os.fstat(descriptor)):
                    continue
                # Through /proc this works even if the file has been renamed or deleted.
                kept = os.O_ACCMODE | os.O_APPEND | os.O_SYNC | getattr(os, "O_DIRECT", 0)
                private = os.open(f"/proc/self/fd/{descriptor}", flags & kept)
            except OSError as error:  # The file has since been closed, or is no longer readable.
                if descriptors.caused(error):
                    raise
                continue
            os.lseek(private, position, os.SEEK_SET)
            os.dup2(private, descriptor, os.get_inheritable(descriptor))
            os.close(private)


def guard_writes(raw: io.FileIO, name: Callable[[], str], takes_turns: bool) -> None:
    """Keep the writes to an updatable file right. Call this before `make_private`.

    Until the worker reads or seeks, the file may be a log, so writes go to the shared position.
    After that they go to the worker's own. Unless the workers take turns, it is then an error to
    read back what another has overwritten.
    """
    if "write" in vars(raw):  # It lies under two file objects, or has been forked twice.
        return
    guard = _WriteGuard(raw, name, takes_turns)
    # The buffered layer looks these methods up on the raw file each time.
    vars(raw).update(write=guard.write, seek=guard.seek)
    vars(raw).update({method: guard.reader(method) for method in ("read", "readall", "readinto")})


class _WriteGuard:
    """Stands in for the methods of one raw file."""

    def __init__(self, raw: io.FileIO, name: Callable[[], str], takes_turns: bool) -> None:
        self._raw, self._name, self._takes_turns = raw, name, takes_turns
        self._shared = io.FileIO(os.dup(raw.fileno()), "r+")
        self._last_write = 0, b""  # its position, and its first bytes

    def write(self, data: Any) -> int:
        if not self._shared.closed:
            count = self._shared.write(data)
            io.FileIO.seek(self._raw, self._shared.tell())
            return count
        position, count = self._raw.tell(), io.FileIO.write(self._raw, data)
        if not self._takes_turns:
            self._last_write = position, bytes(memoryview(data).cast("B")[:count][:_MOST_COMPARED])
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (offset, whence) != (0, os.SEEK_CUR):  # The buffered layer does that before it writes.
            self._shared.close()
        return io.FileIO.seek(self._raw, offset, whence)

    def reader(self, method: str) -> Callable[..., Any]:
        def read(*arguments: Any) -> Any:
            self._shared.close()
            start, result = self._raw.tell(), getattr(io.FileIO, method)(self._raw, *arguments)
            position, written = self._last_write
            overlaps = start < position + len(written) and position <= self._raw.tell()
            if overlaps and os.pread(self._raw.fileno(), len(written), position) != written:
                raise ZmqLoaderError(
                    f"{self._name()} is one file for all the workers, and another has overwritten "
                    "what this one wrote. Give each its own file, by opening it in worker_init_fn."
                )
            return result

        return read
