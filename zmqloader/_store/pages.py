"""Finds values in an LMDB file by reading its pages.

LMDB's own reader maps the file and trusts its offsets, so one damaged byte in an index page, or a
file that shrinks, kills the process with SIGBUS. Plain reads cannot.
"""

import bisect
import os
import struct
import threading
import weakref
from array import array

_META = struct.Struct("<16xII16xI44x40xQQQ")  # magic, version, page size, root, last page, txn
_MAGIC = 0xBEEFC0DE
_PAGE = struct.Struct("<Q2xHH")  # its number, its flags, and the end of its nodes' offsets
_PAGE_HEADER_SIZE = 16
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4
_NODE = struct.Struct("<IHH")  # a value's size or a child's number, flags, and the key's size
_IN_OVERFLOW = 1
_OFFSET = struct.Struct("<H")
_NUMBER = struct.Struct("<Q")
_KEY = struct.Struct(">Q")
_OVERFLOW_PAGES = struct.Struct("<12xI")
_DEEPEST = 16
_MOST_BRANCHES_KEPT = 2048


class DamagedPages(Exception):
    """The message completes "the store ..."."""


class Pages:
    """Any thread or fork may use it. Keys are told apart by their first 8 bytes, as an integer."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self._file).atexit = False
        self._seeking = threading.Lock()
        self._branches: dict[int, tuple[array[int], array[int]]] = {}
        self.size = self._page_size = self._root = 0

    def version(self) -> tuple[int, int]:
        """It changes when the file does."""
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns

    def load(self) -> None:
        """Call first, and again if the file has changed."""
        self.size = self.version()[0]
        first = self._meta(0)
        _, self._page_size, self._root, last_page = max(first, self._meta(first[1]))
        self._branches = {}
        if self.size < (written := (last_page + 1) * self._page_size):
            raise DamagedPages(f"is truncated: it has {self.size:,} of its {written:,} bytes")

    def get(self, key: int) -> bytes | None:
        number = self._root
        if number == 2**64 - 1:  # an empty database
            return None
        try:
            for _ in range(_DEEPEST):
                branch = self._branches.get(number)
                if branch is None:
                    page, flags, count = self._page(number, self._page_size)
                    if flags == _LEAF:
                        return self._value(page, count, key)
                    branch = self._keep_branch(number, page, flags, count)
                number = branch[1][bisect.bisect_right(branch[0], key)]
        except (struct.error, IndexError):
            pass
        raise DamagedPages(f"has a bad index page ({number})")

    def _meta(self, offset: int) -> tuple[int, int, int, int]:
        data = self._read(offset, _META.size)
        magic, version, page_size, root, last_page, transaction = _META.unpack(data)
        if (magic, version) != (_MAGIC, 1) or not 512 <= page_size <= 1 << 16:
            raise DamagedPages("has a bad header, or is another kind of file")
        return transaction, page_size, root, last_page

    def _page(self, number: int, size: int) -> tuple[bytes, int, int]:
        page = self._read(number * self._page_size, size)
        stated, flags, end = _PAGE.unpack_from(page)
        if stated != number:
            raise IndexError
        return page, flags, (end - _PAGE_HEADER_SIZE) // _OFFSET.size

    def _keep_branch(
        self, number: int, page: bytes, flags: int, count: int
    ) -> "tuple[array[int], array[int]]":
        if flags != _BRANCH:
            raise IndexError
        nodes = struct.unpack_from(f"<{count}H", page, _PAGE_HEADER_SIZE)
        keys = array("Q", [_KEY.unpack_from(page, node + _NODE.size)[0] for node in nodes[1:]])
        children = array("Q", [int.from_bytes(page[node : node + 6], "little") for node in nodes])
        if len(self._branches) >= _MOST_BRANCHES_KEPT:
            self._branches = {}
        self._branches[number] = keys, children
        return keys, children

    def _value(self, page: bytes, count: int, key: int) -> bytes | None:
        # A store's keys count up by one, except for the manifest's, which is the last.
        position = key - _KEY.unpack_from(page, _node(page, 0) + _NODE.size)[0]
        node = _node(page, max(0, min(position, count - 1)))
        size, flags, key_size = _NODE.unpack_from(page, node)
        if _KEY.unpack_from(page, node + _NODE.size)[0] != key:
            return None
        start = node + _NODE.size + key_size
        if not flags & _IN_OVERFLOW:
            return page[start : start + size]
        (number,) = _NUMBER.unpack_from(page, start)
        header, flags, _ = self._page(number, _PAGE_HEADER_SIZE)
        if flags != _OVERFLOW or size > _OVERFLOW_PAGES.unpack(header)[0] * self._page_size:
            raise IndexError
        return self._read(number * self._page_size + _PAGE_HEADER_SIZE, size)

    def _read(self, offset: int, size: int) -> bytes:
        data = b""
        while offset + size <= self.size and len(data) < size:
            if not (more := self._read_some(offset + len(data), size - len(data))):
                break
            data += more
        if len(data) < size:
            raise DamagedPages("is truncated, or has a bad index page")
        return data

    def _read_some(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self._file, size, offset)
        with self._seeking:
            os.lseek(self._file, offset, os.SEEK_SET)
            return os.read(self._file, size)


def _node(page: bytes, position: int) -> int:
    offset: int = _OFFSET.unpack_from(page, _PAGE_HEADER_SIZE + _OFFSET.size * position)[0]
    return offset
