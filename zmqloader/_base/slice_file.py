"""Presents a function that reads slices of some bytes as a file, for libraries that need one."""

import io
from collections.abc import Callable
from typing import Any, TypeAlias

ReadSlice: TypeAlias = Callable[[slice], bytes | memoryview]


class SliceFile(io.RawIOBase):
    """A read-only file of `size` bytes."""

    def __init__(self, size: int, read: ReadSlice) -> None:
        self._size, self._read, self._position = size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def tell(self) -> int:
        return self._position

    def readall(self) -> bytes:
        return bytes(self._take(self._size))

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, most: int) -> bytes | memoryview:
        start, stop = self._position, min(self._size, self._position + most)
        data = self._read(slice(start, stop)) if start < stop else b""
        self._position += len(data)
        return data
