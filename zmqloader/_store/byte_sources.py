"""Gives access to the bytes of a store's file, so that the code that parses them needs no `os`."""

import os
import threading
import weakref
from collections.abc import Hashable
from typing import Protocol

_LARGEST_HINT = 128 << 10


class FileChanged(OSError):
    """A store's root file is no longer the version that was opened."""


class ByteSource(Protocol):
    """A file that is read at any offset, by any thread or fork. Its methods may raise OSError."""

    can_prefetch: bool  # If this is False, callers skip the work of finding what to prefetch.

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer if the file ends first."""

    def prefetch(self, offset: int, size: int, urgent: bool = True) -> None:
        """Start to fetch these bytes without waiting for them. Call this only if `can_prefetch`.

        They are `urgent` if the batch that is being made needs them.
        """

    def forget(self, offset: int, size: int) -> None:
        """Drop any cached copy of these bytes, which proved to be damaged."""

    def version(self) -> tuple[int, Hashable]:
        """Return the file's size, and a value that changes whenever the file does."""


class LocalFile:
    """The ByteSource for a file on this machine. The file stays open while this object exists."""

    def __init__(self, path: str) -> None:
        self.can_prefetch = hasattr(os, "posix_fadvise")
        self._file = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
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

    def prefetch(self, offset: int, size: int, urgent: bool = True) -> None:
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
