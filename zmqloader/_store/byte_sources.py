"""Gives access to the bytes of a store's file, so that the code that parses them needs no `os`."""

import os
import threading
import weakref
from collections.abc import Hashable, Sequence
from itertools import repeat
from time import perf_counter
from typing import TYPE_CHECKING, Protocol, TypeAlias

from zmqloader._base.files import open_to_read

if TYPE_CHECKING:  # The transfer process imports this module, and starts sooner without numpy.
    import numpy as np
    from numpy.typing import NDArray

Rows: TypeAlias = "NDArray[np.uint8]"  # It has two axes.

_LARGEST_HINT = 128 << 10
_MOST_HINTED = 1 << 20
# Reads from memory are quicker than the first two say, and one from a disk is slower than the last.
_SECONDS_PER_READ = 3e-6
_BYTES_PER_SECOND = 2e9
_SECONDS_FOR_A_DISK = 50e-6


class FileChanged(OSError):
    """A store's root file is no longer the version that was opened."""


class ByteSource(Protocol):
    """A file that is read at any offset, by any thread or fork. Its methods may raise OSError."""

    can_prefetch: bool  # If this is False, callers skip the work of finding what to prefetch.

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer if the file ends first."""

    def read_each(self, offsets: Sequence[int], rows: Rows) -> bool:
        """Fill each row from its offset, prefetching as needed. Return False if the file ends."""

    def prefetch(self, offset: int, size: int, urgent: bool = True) -> None:
        """Start to fetch these bytes without waiting for them. Call this only if `can_prefetch`.

        They are `urgent` if the batch that is being made needs them.
        """

    def forget(self, offset: int, size: int) -> None:
        """Drop any cached copy of these bytes, which proved to be damaged."""

    def version(self) -> tuple[int, Hashable]:
        """Return the file's size, and a value that changes whenever the file does."""


def read_one_by_one(source: ByteSource, offsets: Sequence[int], rows: Rows) -> bool:
    """Do what `read_each` does, with the source's other methods."""
    size = rows.shape[1]
    for offset in offsets if source.can_prefetch else ():
        source.prefetch(offset, size)
    flat, start = rows.reshape(-1).data, 0
    for offset in offsets:
        if len(data := source.read(offset, size)) < size:
            return False
        flat[start : start + size] = data
        start += size
    return True


class LocalFile:
    """The ByteSource for a file on this machine. The file stays open while this object exists."""

    def __init__(self, path: str) -> None:
        self.can_prefetch = hasattr(os, "posix_fadvise")
        self._file = open_to_read(path)
        weakref.finalize(self, os.close, self._file).atexit = False
        self._seek_lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if hasattr(os, "pread"):
                more = os.pread(self._file, size - len(data), offset + len(data))
            else:
                more = self._seek_and_read(offset + len(data), size - len(data))
            if not more:
                break
            data += more
        return data

    def read_each(self, offsets: Sequence[int], rows: Rows) -> bool:
        if not hasattr(os, "preadv"):
            return read_one_by_one(self, offsets, rows)
        # A hint costs half as much as a read from memory, so there are none until a read is slow.
        size, file, start, total = rows.shape[1], repeat(self._file), 0, 0
        is_hinted = not self.can_prefetch
        while start < len(rows):
            stop, began = len(rows) if is_hinted else 4 * start + 2, perf_counter()
            total += sum(map(os.preadv, file, zip(rows[start:stop]), offsets[start:stop]))
            in_memory = (stop - start) * (_SECONDS_PER_READ + size / _BYTES_PER_SECOND)
            if not is_hinted and perf_counter() - began > in_memory + _SECONDS_FOR_A_DISK:
                is_hinted = True
                for offset in offsets[stop:]:
                    self.prefetch(offset, size)
            start = stop
        return total == rows.size

    def prefetch(self, offset: int, size: int, urgent: bool = True) -> None:
        if urgent:  # A longer read keeps a disk busy by itself, and a crop may need little of it.
            size = min(size, _MOST_HINTED)
        # For each hint, Linux reads no more than the device's own read-ahead size.
        for start in range(offset, offset + size, _LARGEST_HINT):
            length = min(_LARGEST_HINT, offset + size - start)
            os.posix_fadvise(self._file, start, length, os.POSIX_FADV_WILLNEED)

    def forget(self, offset: int, size: int) -> None:
        pass

    def version(self) -> tuple[int, Hashable]:
        status = os.fstat(self._file)
        return status.st_size, (status.st_ino, status.st_mtime_ns)

    def _seek_and_read(self, offset: int, size: int) -> bytes:
        """Read on a system without `pread`, where all threads share the file's position."""
        with self._seek_lock:
            os.lseek(self._file, offset, os.SEEK_SET)
            return os.read(self._file, size)
