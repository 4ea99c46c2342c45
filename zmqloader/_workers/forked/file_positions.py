"""This module gives a forked process its own position in each file that it can read, on Linux.

Otherwise the trainer and all the workers would share one position, and a dataset that opened a file
in `__init__` would read the wrong bytes. A file that is open only for writing stays shared, so that
the lines of a log follow each other.
"""

import io
import os
import stat
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from zmqloader._base import descriptors
from zmqloader._base.errors import ZmqLoaderError
from zmqloader._workers.forked.claims import ProcessLocks, Record

if sys.platform == "linux":
    import fcntl

_BLOCK = 1 << 16  # A read is checked by reading again each written block that it touches.
_MOST_BLOCKS = 256  # Only this many of the latest blocks are remembered.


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


def guard_writes(
    raw: io.FileIO,
    name: Callable[[], str],
    locks: ProcessLocks,
    record: Record | None,
    is_temporary: bool,
) -> None:
    """Keep the writes to an updatable file right. Call this before `make_private`.

    Until the worker reads or seeks, the file may be a log, so writes go to the shared position.
    After that they go to the worker's own. Unless it holds one of the `locks`, it is then an error
    to read back what another has overwritten.

    No guard sees the uses of a file's name or descriptor, such as numpy's. So given a `record`, a
    worker claims the file for the rest of its batch when it empties it. It also does so when it
    writes at the start of a file that is temporary, or whose descriptor it then asks for.
    """
    if "write" in vars(raw):  # It lies under two file objects, or has been forked twice.
        return
    guard = _WriteGuard(raw, name, locks, record, is_temporary)
    # The buffered layer looks these methods up on the raw file each time.
    vars(raw).update(
        write=guard.write, seek=guard.seek, truncate=guard.truncate, fileno=guard.fileno
    )
    vars(raw).update({method: guard.reader(method) for method in ("read", "readall", "readinto")})


class _WriteGuard:
    """Stands in for the methods of one raw file."""

    def __init__(
        self,
        raw: io.FileIO,
        name: Callable[[], str],
        locks: ProcessLocks,
        record: Record | None,
        is_temporary: bool,
    ) -> None:
        self._raw, self._name, self._locks, self._record = raw, name, locks, record
        self._shared = io.FileIO(os.dup(raw.fileno()), "r+")
        self._is_temporary, self._has_written_start = is_temporary, False
        self._written: list[tuple[int, int, int]] = []  # each block's start, end and checksum

    def write(self, data: Any) -> int:
        if not self._shared.closed:
            count = self._shared.write(data)
            io.FileIO.seek(self._raw, self._shared.tell())
            return count
        self._has_written_start = not (start := self._raw.tell())
        if self._has_written_start and self._is_temporary:
            self._claim()
        count = io.FileIO.write(self._raw, data)
        view, end = memoryview(data).cast("B")[:count], start + count
        self._written = [one for one in self._written if one[1] <= start or end <= one[0]]
        for offset in range(0, count, _BLOCK):
            block = view[offset : offset + _BLOCK]
            self._written.append((start + offset, start + offset + len(block), zlib.crc32(block)))
        del self._written[:-_MOST_BLOCKS]
        return count

    def truncate(self, size: int | None = None) -> int:
        end = self._raw.tell() if size is None else size
        if not end:
            self._claim()
        self._written = [one for one in self._written if one[1] <= end]
        return io.FileIO.truncate(self._raw, size)

    def fileno(self) -> int:
        if self._has_written_start:
            self._has_written_start = False
            self._claim()
        return io.FileIO.fileno(self._raw)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (offset, whence) != (0, os.SEEK_CUR):  # The buffered layer does that before it writes.
            self._shared.close()
        return io.FileIO.seek(self._raw, offset, whence)

    def reader(self, method: str) -> Callable[..., Any]:
        def read(*arguments: Any) -> Any:
            self._shared.close()
            first, result = self._raw.tell(), getattr(io.FileIO, method)(self._raw, *arguments)
            last, descriptor = self._raw.tell(), io.FileIO.fileno(self._raw)
            own = [one for one in self._written if first < one[1] and one[0] <= last]
            if any(
                zlib.crc32(os.pread(descriptor, end - start, start)) != checksum
                for start, end, checksum in own
            ):
                self._refuse("has overwritten what this one wrote")
                self._written.clear()
            return result

        return read

    def _claim(self) -> None:
        if self._record is not None and not self._record.claim():
            self._refuse("is using it for its own data")

    def _refuse(self, reason: str) -> None:
        if not self._locks.is_any_held():
            raise ZmqLoaderError(
                f"{self._name()} is one file for all the workers, and another {reason}. Give each "
                "its own file, by opening it in worker_init_fn."
            )
