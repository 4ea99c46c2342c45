"""Opens a store's root file, and each of its parts when that is first needed."""

import functools
import hashlib
import struct
from array import array
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zmqloader._base.errors import StoreError
from zmqloader._store import records
from zmqloader._store.byte_sources import ByteSource, Rows, read_one_by_one
from zmqloader._store.folders import ROOT_FILE, Folder, is_url
from zmqloader._store.manifest import MANIFEST_KEY, Contents, PartEntry, open_manifest
from zmqloader._store.parts.format1 import Format1Part
from zmqloader._store.parts.format2 import Format2Part
from zmqloader._store.parts.pages import DamagedPages, Pages
from zmqloader._store.parts.part import Part

# In format 2, the unused end of LMDB's first page has the manifest's offset and size. That saves
# a walk of LMDB's tree, in which each step would be a request to an object store.
POINTER = struct.Struct("<8sQQ")
POINTER_MARK = b"manifest"
POINTER_OFFSET = 256

_MOST_OPEN_FILES = 32
_MANIFEST_NUMBER = int.from_bytes(MANIFEST_KEY[:8], "big")


class Snapshot:
    """The store that a folder's root file described when this object was made.

    With `refetch`, nothing is taken from a cache. Opening raises OSError, DamagedPages or
    DamagedRecord, or StoreError if the file is intact but no store that this release can read.
    """

    def __init__(self, folder: Folder, refetch: bool = False) -> None:
        def open_file(name: str, size: int | None = None) -> ByteSource:
            source = folder.open(name, size)
            return _Delegate(lambda: source, refetch=True) if refetch else source

        self._location = folder.location
        self._open_file = functools.lru_cache(_MOST_OPEN_FILES)(open_file)
        self._recent: dict[str, tuple[int, list[Any]]] = {}
        root = open_file(ROOT_FILE)
        self.root_version = root.version()
        pages, record = _find_manifest(root, folder.location)
        header, blobs = open_manifest(record, folder.location)
        self.is_one_file = "parts" not in header
        own = [_entry_for(pages, record, header)] if self.is_one_file else []
        self.contents = Contents.from_header(folder.location, header, own)
        entries = self.contents.parts
        self.starts = array("q", accumulate((entry.samples for entry in entries), initial=0))
        self._parts: list[Part | None] = [None] * len(entries)
        if self.is_one_file:
            self._parts[0] = self._make_part(root, pages, header, blobs)
        elif len(entries) <= _MOST_OPEN_FILES and not is_url(folder.location):
            for entry in entries:  # Open files stay readable if the store is overwritten.
                self._source_of(entry)

    def number_of(self, index: int) -> int:
        """Return the number of the part that holds a sample."""
        return bisect_right(self.starts, index) - 1

    def numbers_of(self, indices: NDArray[np.int64]) -> NDArray[np.intp]:
        return np.frombuffer(self.starts, np.int64).searchsorted(indices, "right") - 1

    def prefetch_part(self, number: int) -> None:
        """Start to fetch what opening a part will read first."""
        if self._parts[number] is None:
            entry = self.contents.parts[number]
            if (source := self._source_of(entry)).can_prefetch:
                source.prefetch(entry.manifest_offset, entry.manifest_size or POINTER_OFFSET)

    def part(self, number: int) -> Part:
        if (part := self._parts[number]) is None:
            entry = self.contents.parts[number]
            source, pages = self._source_of(entry), None
            if entry.version == 1:
                pages, record = _find_manifest(source, self._location)
            else:
                record = source.read(entry.manifest_offset, entry.manifest_size)
            if _name_for(record, entry.size) != entry.name:
                raise DamagedPages(f"has a part that is damaged or another one, {entry.file_name}")
            header, blobs = open_manifest(record, self._location)
            part = self._parts[number] = self._make_part(source, pages, header, blobs)
        return part

    def _source_of(self, entry: PartEntry) -> ByteSource:
        opener = functools.partial(self._open_file, entry.file_name, entry.size)
        try:
            source = opener()
        except FileNotFoundError:
            raise DamagedPages(f"lacks its part {entry.file_name}") from None
        if (size := source.version()[0]) != entry.size:
            raise DamagedPages(
                f"has a part of the wrong size: {entry.file_name} has {size:,} of its "
                f"{entry.size:,} bytes"
            )
        if len(self._parts) <= _MOST_OPEN_FILES:
            return source
        return _Delegate(opener, refetch=False)

    def _make_part(
        self, source: ByteSource, pages: Pages | None, header: records.Header, blobs: memoryview
    ) -> Part:
        if pages is not None and header["version"] == 1:
            return Format1Part(source, pages, header)
        return Format2Part(source, header, blobs, self._recent)


def describe_part(source: ByteSource, location: str) -> PartEntry:
    """Return the entry that lists this file as a part."""
    pages, record = _find_manifest(source, location)
    return _entry_for(pages, record, open_manifest(record, location)[0])


def _entry_for(pages: Pages, record: bytes, header: records.Header) -> PartEntry:
    version = header["version"]
    digest = header["content_id" if version == 1 else "digest"]
    place = (0, 0) if version == 1 else _follow_pointer(pages) or pages.locate(_MANIFEST_NUMBER)
    name = _name_for(record, pages.size)
    return PartEntry(name, version, pages.size, header["count"], digest, *place)


def _name_for(manifest: bytes, size: int) -> str:
    return hashlib.sha256(size.to_bytes(8, "little") + manifest).hexdigest()[:32]


def _follow_pointer(pages: Pages) -> tuple[int, int] | None:
    mark, offset, size = POINTER.unpack(pages.read(POINTER_OFFSET, POINTER.size))
    return (offset, size) if mark == POINTER_MARK else None


def _find_manifest(source: ByteSource, location: str) -> tuple[Pages, bytes]:
    pages = Pages(source)
    if place := _follow_pointer(pages):
        return pages, pages.read(*place)
    if (record := pages.get(_MANIFEST_NUMBER)) is None:
        raise StoreError(
            f"{location} has no manifest: packing it did not finish, it is damaged, or it is "
            "an LMDB that `zmqloader pack` did not write"
        )
    return pages, record


class _Delegate:
    """A ByteSource that asks for the real one at each use, so that it holds no file open.

    With `refetch`, it drops the cached copy of any bytes before it reads them.
    """

    def __init__(self, opener: Callable[[], ByteSource], refetch: bool) -> None:
        self._opener, self._refetch = opener, refetch
        self.can_prefetch = opener().can_prefetch

    def read(self, offset: int, size: int) -> bytes:
        if self._refetch:
            self.forget(offset, size)
        return self._opener().read(offset, size)

    def read_each(self, offsets: Sequence[int], rows: Rows) -> bool:
        if self._refetch:
            return read_one_by_one(self, offsets, rows)
        return self._opener().read_each(offsets, rows)

    def prefetch(self, offset: int, size: int, urgent: bool = True) -> None:
        self._opener().prefetch(offset, size, urgent)

    def forget(self, offset: int, size: int) -> None:
        self._opener().forget(offset, size)

    def version(self) -> tuple[int, Hashable]:
        return self._opener().version()
