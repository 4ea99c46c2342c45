"""Implements `Folder` and `ByteSource` for an object store."""

import functools
import os
import secrets
import sys
import time
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError, StoreUnavailable
from zmqloader._store.byte_sources import ByteSource, Rows
from zmqloader._store.folders import ROOT_FILE, CacheSettings
from zmqloader._store.remote import blocks
from zmqloader._store.remote.blocks import BLOCK_SIZE, Block, Place, open_segment
from zmqloader._store.remote.link import Link, RemoteObject
from zmqloader._store.remote.settings import cache_in_effect, lacks_extra
from zmqloader._store.remote.urls import parse_url

# A block is marked as read, or asked for, once in a time in which little of the cache can change.
_SECONDS_PER_BYTE_OF_CACHE = 1e-9 / 8
_LEAST_SECONDS, _MOST_SECONDS = 0.05, 10
_MOST_REMEMBERED = 16384


class RemoteFolder:
    """The Folder for a URL. It holds no credentials."""

    def __init__(self, location: str, cache: CacheSettings) -> None:
        self._url, self._settings = parse_url(location), cache
        self.location = location
        if sys.platform == "win32":
            raise StoreUnavailable(f"{location} is a URL, and those do not work on Windows")
        if lacks_extra():
            raise StoreUnavailable(
                f"{location} is a URL, which needs the cloud extra. Install it for "
                f"{sys.executable} with: pip install 'zmqloader[cloud]'"
            )
        self._link = Link()

    @functools.cached_property
    def _cache(self) -> tuple[str, int]:
        return cache_in_effect(self._settings)

    def open(self, name: str, size: int | None = None) -> ByteSource:
        url = self._url.child(name)
        if size is None or name == ROOT_FILE:
            size, version, identity, start = self._link.call("open", url)
        else:  # A part is named after what it holds, so there is nothing to ask.
            version, identity, start = None, blocks.identity_of(*url, size), b""
        found = RemoteObject(url, size, version, identity, *self._cache)
        return RemoteFile(self._link, found, start)

    def is_empty(self) -> bool:
        return bool(self._link.call("is_empty", self._url))

    def fetch(self, name: str, file: Path) -> None:
        self._link.call("fetch", self._url.child(name), _path_of(file))

    def add(self, name: str, file: Path) -> None:
        self._link.call("upload", self._url.child(name), _path_of(file))
        file.unlink()

    def copy_root(self, name: str, version: Hashable) -> None:
        self._link.call("copy_root", self._url, name, version)

    def replace_root(self, file: Path, version: Hashable | None) -> None:
        root, write_id = self._url.child(ROOT_FILE), secrets.token_hex(6)
        self._link.call("replace_root", root, _path_of(file), version, write_id)
        file.unlink()

    def remove(self, name: str) -> None:
        self._link.call("remove", self._url.child(name))

    def remove_all(self) -> None:
        if not self._url.key:
            raise StoreError(f"{self.location} is a whole bucket, which is never deleted")
        self._link.call("remove_all", self._url)


class RemoteFile:
    """The ByteSource for one version of an object.

    `start` is the object's first bytes, if they came with the answer that told its version.
    """

    can_prefetch = True

    def __init__(self, link: Link, found: RemoteObject, start: bytes) -> None:
        self._link, self._object, self._start, self._size = link, found, start, found.size
        self._places: dict[int, Place] = {}  # of the blocks that were read just now
        self._asked: set[int] = set()
        self._remember_until = 0.0

    def read(self, offset: int, size: int) -> bytes:
        end = min(offset + size, self._size)
        if end <= len(self._start) or end <= offset:
            return self._start[offset:end]
        number, within = divmod(offset, BLOCK_SIZE)
        if within + end - offset <= BLOCK_SIZE:
            return self._read_block(number, within, end - offset, number)
        numbers, pieces = blocks.numbers_of(offset, end), []
        for number in numbers:
            stop = min(BLOCK_SIZE, end - number * BLOCK_SIZE)
            pieces.append(self._read_block(number, within, stop - within, numbers[-1]))
            within = 0
        return b"".join(pieces)

    def read_each(self, offsets: Sequence[int], rows: Rows) -> bool:
        self._expire()
        size, places, others = rows.shape[1], self._places, []
        if max(offsets, default=0) + size > self._size:
            return False
        for position, (offset, row) in enumerate(zip(offsets, rows, strict=True)):
            number, within = divmod(offset, BLOCK_SIZE)
            place = places.get(number) or self._find(number)
            if place is not None and within + size <= BLOCK_SIZE:
                try:
                    file = open_segment(place[0])
                    if os.preadv(file.descriptor, (row,), place[1] + within) == size:
                        continue
                except OSError:
                    pass
                places.pop(number, None)
            others.append(position)
        for position in others:
            self.prefetch(offsets[position], size)
        for position in others:
            rows[position].data[:] = self.read(offsets[position], size)
        return True

    def prefetch(self, offset: int, size: int, urgent: bool = True) -> None:
        end = min(offset + size, self._size)
        if end <= len(self._start):
            return
        self._expire()
        numbers = blocks.numbers_of(offset, end)
        if not urgent:
            for number in numbers:  # The next read must undo the mark that this gives.
                self._places.pop(number, None)
            self._tell("read_ahead", numbers.start, numbers.stop)
        elif missing := [number for number in numbers if self._must_ask_for(number)]:
            self._tell("hurry", missing[0], missing[-1] + 1)

    def forget(self, offset: int, size: int) -> None:
        if offset < len(self._start):
            self._start = b""
        for number in blocks.numbers_of(offset, min(offset + size, self._size)):
            self._places.pop(number, None)
            with suppress(OSError):
                os.unlink(self._link_of(number))

    def version(self) -> tuple[int, Hashable]:
        return self._size, self._object.version

    def _read_block(self, number: int, offset: int, size: int, last: int) -> bytes:
        """Read within one block. The blocks up to `last` will be read next."""
        self._expire()
        data = blocks.read_at(self._places.get(number) or self._find(number), offset, size)
        if data is None:
            self._places.pop(number, None)
            data = bytes(self._link.call("read", self._object, number, offset, size, last))
        return data

    def _find(self, number: int) -> Place | None:
        """Return a block's place if the cache has it, and mark it as read."""
        link = self._link_of(number)
        if place := blocks.place_of(self._object.cache_folder, link):
            blocks.mark_read(link)
            self._places[number] = place
        return place

    def _must_ask_for(self, number: int) -> bool:
        if number in self._asked or number in self._places or self._find(number):
            return False
        self._asked.add(number)
        return True

    def _expire(self) -> None:
        if (now := time.monotonic()) > self._remember_until or len(self._places) > _MOST_REMEMBERED:
            self._places, self._asked = {}, set()
            seconds = self._object.cache_limit * _SECONDS_PER_BYTE_OF_CACHE
            self._remember_until = now + min(max(seconds, _LEAST_SECONDS), _MOST_SECONDS)

    def _link_of(self, number: int) -> str:
        return Block(self._object.identity, number).link(self._object.cache_folder)

    def _tell(self, request: str, *arguments: Any) -> None:
        with suppress(StoreUnavailable):  # A read will report it.
            self._link.tell(request, self._object, *arguments)


def _path_of(file: Path) -> bytes:
    return os.fsencode(file.absolute())
