"""Defines the cell that has a checksum for each page of its record, so that some can be read alone.

The checksums come first, and then the record.
"""

from collections.abc import Callable

import xxhash

from zmqloader._store.records import DamagedRecord

PAGE_SIZE = 16 << 10
_CHECKSUM_SIZE = 4
_SEED_STEP = 1 << 16  # A chunk has fewer cells than this, so no two of its pages share a seed.


def checksums_of(pages: bytes | memoryview, seed: int, first: int = 0) -> bytes:
    """Return the checksums of some pages, from number `first` on. `seed` is that of the cell."""
    view, seed = memoryview(pages), seed + first * _SEED_STEP
    hashes = [
        xxhash.xxh3_64_digest(view[start : start + PAGE_SIZE], seed + number * _SEED_STEP)
        for number, start in enumerate(range(0, len(view), PAGE_SIZE))
    ]
    return b"".join([digest[:_CHECKSUM_SIZE] for digest in hashes])


class PagedRecord:
    """The record in such a cell. A slice of it is read when it is taken, and may be damaged.

    `read` takes an offset in the file and a size.
    """

    def __init__(
        self, read: Callable[[int, int], bytes], offset: int, size: int, seed: int
    ) -> None:
        table_size = _CHECKSUM_SIZE * -(-size // (PAGE_SIZE + _CHECKSUM_SIZE))
        self._read, self._start, self._size = read, offset + table_size, size - table_size
        self._seed = seed
        # The first page has the small fields and an image's header, so it is always needed.
        head = memoryview(read(offset, min(size, table_size + PAGE_SIZE)))
        self._checksums = head[:table_size]
        self._first_page = self._checked(head[table_size:], 0)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> memoryview:
        start, stop, _ = span.indices(self._size)
        if stop <= PAGE_SIZE:
            return self._first_page[start:stop]
        first, end = start // PAGE_SIZE, min(self._size, -(-stop // PAGE_SIZE) * PAGE_SIZE)
        offset = first * PAGE_SIZE
        pages = memoryview(self._read(self._start + offset, end - offset))
        return self._checked(pages, first)[start - offset : stop - offset]

    def _checked(self, pages: memoryview, first: int) -> memoryview:
        found, start = checksums_of(pages, self._seed, first), first * _CHECKSUM_SIZE
        if found != self._checksums[start : start + len(found)]:
            raise DamagedRecord
        return pages
