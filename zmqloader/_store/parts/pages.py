"""Finds values in an LMDB file by parsing its pages, without the LMDB library.

LMDB's own reader maps the file into memory and trusts the offsets in it. One damaged byte in an
index page, or a file that shrinks, then kills the process with SIGBUS. Plain reads cannot do that.

The file is a B-tree. Branch pages lead to leaf pages, and a leaf holds either the value itself or
the number of the overflow page where a large value starts.
"""

import bisect
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from zmqloader._store.byte_sources import ByteSource

# These structs follow LMDB 0.9 on a 64-bit little-endian machine.
_META = struct.Struct("<16xII16xI44x40xQQQ")  # magic, version, page size, root, last page, txn
_MAGIC = 0xBEEFC0DE
_PAGE = struct.Struct("<Q2xHH")  # page number, flags, end of the list of node offsets
PAGE_HEADER_SIZE = 16
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4  # a page's flags
_NODE = struct.Struct("<IHH")  # value size or child's page number, flags, key size
_IN_OVERFLOW = 1  # a node's flag
_OFFSET = struct.Struct("<H")
_NUMBER = struct.Struct("<Q")
_KEY = struct.Struct(">Q")
_OVERFLOW_HEADER = struct.Struct("<Q2xHI")  # page number, flags, number of pages
_NO_ROOT = 2**64 - 1  # the root's page number in a file that has no keys
_DEEPEST_TREE = 16  # Without a limit, a damaged page could send a search round in a circle.
_MOST_BRANCHES_CACHED = 2048
_MOST_READ_AHEAD = 256 << 20  # bytes


class _Overflow(NamedTuple):
    """The location of a value that is too large for a leaf, and so has pages of its own."""

    page: int
    size: int


class DamagedPages(Exception):
    """The file is not valid LMDB. The message completes the sentence "the store ..."."""


class Pages:
    """Looks up values in one LMDB file. Any thread or fork may use it.

    A key is given as the integer that its first 8 bytes spell, which is enough to tell a store's
    keys apart. Each branch page is cached as two arrays: its keys, and its children's page numbers.
    """

    def __init__(self, source: ByteSource) -> None:
        """Read the file's header, or raise DamagedPages."""
        self._source = source
        self._branches: dict[int, tuple[array[int], array[int]]] = {}
        self._found_ahead: dict[int, bytes | _Overflow] = {}
        self.size = source.version()[0]
        # The first two pages are meta pages. The one with the later transaction is current.
        first = self._read_meta(0)
        _, self._page_size, self._root, last_page = max(first, self._read_meta(first[1]))
        if self.size < (written := (last_page + 1) * self._page_size):
            raise DamagedPages(f"is truncated: it has {self.size:,} of its {written:,} bytes")

    def get(self, key: int) -> bytes | None:
        """Return the key's value, or None if the file has no such key."""
        found = self._found_ahead.pop(key, None)
        if found is None and self._root != _NO_ROOT:
            found = self._find(key)
        if not isinstance(found, _Overflow):
            return found
        header = self.read(found.page * self._page_size, PAGE_HEADER_SIZE)
        stored_number, flags, pages = _OVERFLOW_HEADER.unpack(header)
        if (stored_number, flags) != (
            found.page,
            _OVERFLOW,
        ) or found.size > pages * self._page_size:
            raise DamagedPages(f"has a bad index page ({found.page})")
        return self.read(found.page * self._page_size + PAGE_HEADER_SIZE, found.size)

    def locate(self, key: int) -> tuple[int, int]:
        """Return the offset and size of a value that has pages of its own."""
        if not isinstance(found := self._find(key), _Overflow):
            raise DamagedPages("has a bad index page")
        return found.page * self._page_size + PAGE_HEADER_SIZE, found.size

    def read_leaves_ahead(self, keys: Sequence[int]) -> None:
        """Prefetch these keys' leaves, as far as the cached branches lead to them."""
        if self._source.can_prefetch:
            for number in sorted({self._first_uncached_page(key) for key in keys}):
                self._prefetch(number, self._page_size)

    def read_ahead(self, keys: Sequence[int]) -> None:
        """Read these keys' leaves, and prefetch all their values.

        A disk is faster when it has many requests at once. What this finds in the leaves is kept
        for `get` until the next call, so that `get` need not read them again.
        """
        self._found_ahead = ahead = {}
        if not self._source.can_prefetch:
            return
        bytes_left = _MOST_READ_AHEAD
        for key in keys:
            if (found := self._find(key)) is not None:
                ahead[key] = found
            if isinstance(found, _Overflow) and (bytes_left := bytes_left - found.size) > 0:
                self._prefetch(found.page, PAGE_HEADER_SIZE + found.size)

    def read_range_ahead(self, first: int, last: int) -> None:
        """Prefetch the bytes that hold the keys from `first` to `last`, inclusive."""
        if self._source.can_prefetch:
            (start, _), (page, size) = self._extent(first), self._extent(last)
            size += (page - start) * self._page_size
            self._prefetch(start, min(size, _MOST_READ_AHEAD), urgent=False)

    def _extent(self, key: int) -> tuple[int, int]:
        """Return the first page and the size of the value's overflow pages, or else of its leaf."""
        if isinstance(found := self._find(key), _Overflow):
            return found.page, PAGE_HEADER_SIZE + found.size
        return self._first_uncached_page(key), self._page_size

    def _prefetch(self, page: int, size: int, urgent: bool = True) -> None:
        if (offset := page * self._page_size) < self.size:
            self._source.prefetch(offset, size, urgent)

    def _first_uncached_page(self, key: int) -> int:
        """Follow the cached branches towards `key`, without reading anything.

        The result is the key's leaf once all the branches above that leaf have been cached.
        """
        number, branches = self._root, self._branches
        for _ in range(_DEEPEST_TREE):
            if (branch := branches.get(number)) is None:
                break
            number = branch[1][bisect.bisect_right(branch[0], key)]
        return number

    def _find(self, key: int) -> bytes | _Overflow | None:
        """Walk from the root to the key's leaf, and return what the leaf holds for the key."""
        number = self._root
        try:
            for _ in range(_DEEPEST_TREE):
                branch = self._branches.get(number)
                if branch is None:
                    page, flags, count = self._read_page(number)
                    if flags == _LEAF:
                        return _value_in_leaf(page, count, key)
                    branch = self._cache_branch(number, page, flags, count)
                number = branch[1][bisect.bisect_right(branch[0], key)]
        except (struct.error, IndexError):
            pass
        raise DamagedPages(f"has a bad index page ({number})")

    def _read_meta(self, offset: int) -> tuple[int, int, int, int]:
        """Return a meta page's transaction id, page size, root page and last page."""
        data = self.read(offset, _META.size)
        magic, version, page_size, root, last_page, transaction = _META.unpack(data)
        if (magic, version) != (_MAGIC, 1) or not 512 <= page_size <= 1 << 16:
            raise DamagedPages("has a bad header, or is another kind of file")
        return transaction, page_size, root, last_page

    def _read_page(self, number: int) -> tuple[bytes, int, int]:
        """Return a page's bytes, its flags and its number of nodes."""
        page = self.read(number * self._page_size, self._page_size)
        stored_number, flags, end = _PAGE.unpack_from(page)
        if stored_number != number:
            raise IndexError
        return page, flags, (end - PAGE_HEADER_SIZE) // _OFFSET.size

    def _cache_branch(
        self, number: int, page: bytes, flags: int, count: int
    ) -> "tuple[array[int], array[int]]":
        if flags != _BRANCH or count < 1:
            raise IndexError
        nodes = struct.unpack_from(f"<{count}H", page, PAGE_HEADER_SIZE)
        keys = array("Q", [_KEY.unpack_from(page, node + _NODE.size)[0] for node in nodes[1:]])
        children = array("Q", [int.from_bytes(page[node : node + 6], "little") for node in nodes])
        if len(self._branches) >= _MOST_BRANCHES_CACHED:
            self._branches = {}
        self._branches[number] = keys, children
        return keys, children

    def read(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes, or raise DamagedPages."""
        data = self._source.read(offset, size) if offset + size <= self.size else b""
        if len(data) < size:
            raise DamagedPages("is truncated, or has a bad index page")
        return data


def _value_in_leaf(page: bytes, count: int, key: int) -> bytes | _Overflow | None:
    # No search is needed: a store's keys count up by one, except for the manifest's, which is last.
    position = key - _KEY.unpack_from(page, _node_offset(page, 0) + _NODE.size)[0]
    node = _node_offset(page, max(0, min(position, count - 1)))
    size, flags, key_size = _NODE.unpack_from(page, node)
    if _KEY.unpack_from(page, node + _NODE.size)[0] != key:
        return None
    start = node + _NODE.size + key_size
    if flags & _IN_OVERFLOW:
        return _Overflow(_NUMBER.unpack_from(page, start)[0], size)
    return page[start : start + size]


def _node_offset(page: bytes, position: int) -> int:
    offset: int = _OFFSET.unpack_from(page, PAGE_HEADER_SIZE + _OFFSET.size * position)[0]
    return offset
