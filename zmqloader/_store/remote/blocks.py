"""Defines the files of the cache, and reads them, which needs no lock.

The blocks of all objects are appended to segments, in the order in which they arrive. So the blocks
that are in use lie in a few files, which a reader keeps open. A segment is deleted as a whole, and
its name is never used again. So a place in it can only ever hold one thing.

Each block has a symbolic link, which is named after its object's identity and its number, and is
made once its bytes are written. The link's text is the block's place. Its modification time is when
the block was last read, or lies in the future if it was fetched ahead and has not been read since.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

BLOCK_SIZE = 256 << 10
FOLDER_NAME = "blocks-1"
FOLDER_COST = 4 * 4096  # what the cache takes on a disk when it has no blocks
LINKS, SEGMENTS = "links", "segments"
LIST_SUFFIX = ".list"  # Beside each segment, this file names the links that were made to it.
_SEGMENT = re.compile(r"[0-9a-f]{16}-(\d+)")  # The number is the most that it may take on a disk.
_MOST_OPEN_SEGMENTS = 24

Place = tuple[str, int]  # a segment's path, and an offset in it


class Block(NamedTuple):
    """One block of an object."""

    identity: str
    number: int

    def link(self, folder: str) -> str:
        return f"{folder}/{LINKS}/{self.identity}-{self.number}"


def identity_of(*facts: object) -> str:
    """Return the identity of the object that these facts tell from all others."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def numbers_of(offset: int, end: int) -> range:
    """Return the numbers of the blocks that hold these bytes."""
    return range(offset // BLOCK_SIZE, (end - 1) // BLOCK_SIZE + 1) if offset < end else range(0)


def place_of(folder: str, link: str) -> Place | None:
    """Return where a block was put, or None if the cache lacks it."""
    try:
        segment, offset = os.readlink(link).split("@")
        return f"{folder}/{SEGMENTS}/{segment}", int(offset)
    except (OSError, ValueError):
        return None


def mark_read(link: str) -> None:
    """Note that a block is in use now."""
    with suppress(OSError):
        os.utime(link, follow_symlinks=False)


class OpenFile:
    """A file that stays open until no thread uses it any more."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


open_segment = functools.lru_cache(_MOST_OPEN_SEGMENTS)(OpenFile)


def read_at(
    place: Place | None, offset: int, size: int, opener: Callable[[str], OpenFile] = open_segment
) -> bytes | None:
    """Return some bytes of a block, or None if it has been evicted."""
    if place is None:
        return None
    try:
        file = opener(place[0])
        data = os.pread(file.descriptor, size, place[1] + offset)
    except OSError:
        return None
    return data if len(data) == size else None


def list_segments(folder: str) -> dict[str, int]:
    """Return the path of each segment, with the most that it may take on the disk."""
    try:
        names = os.listdir(f"{folder}/{SEGMENTS}")
    except OSError:
        return {}
    matches = filter(None, map(_SEGMENT.match, names))
    return {f"{folder}/{SEGMENTS}/{match[0]}": int(match[1]) for match in matches}
