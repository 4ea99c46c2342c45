"""Defines the files of the cache, and reads them, which needs no lock.

Each block of an object is one file, named after the object's identity and the block's number. So a
file can only ever hold one thing. It is written from its start, so whatever a killed writer leaves
is a correct beginning. The store's checksums find any other damage.

A file's modification time is its place in the order of eviction. It is the time of the last read,
or lies in the future if the block was fetched ahead and has not been read since.
"""

import hashlib
import os
import struct
from typing import Any, NamedTuple

BLOCK_SIZE = 256 << 10
FOLDER_NAME = "blocks-1"
SHARDS = 16  # The blocks are spread over this many folders, which can be listed one at a time.
FOLDER_COST = (SHARDS + 5) * 4096  # what the cache takes on a disk when it has no blocks
USAGE_FILE = "usage"
USAGE = struct.Struct(f"<{SHARDS}q")  # for each shard, at least the bytes that it takes


class Block(NamedTuple):
    """One block of an object."""

    identity: str
    number: int

    @property
    def shard(self) -> int:
        return (int(self.identity[0], 16) + self.number) % SHARDS

    def path(self, folder: str) -> str:
        return f"{folder}/{self.shard}/{self.identity}-{self.number}"


def identity_of(*facts: object) -> str:
    """Return the identity of the object that these facts tell from all others."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def numbers_of(offset: int, end: int) -> range:
    """Return the numbers of the blocks that hold these bytes."""
    return range(offset // BLOCK_SIZE, (end - 1) // BLOCK_SIZE + 1) if offset < end else range(0)


def read_block(path: str, offset: int, size: int) -> bytes | None:
    """Return some bytes of a block, or None if the cache lacks them."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            data = os.pread(file, size, offset)
        finally:
            os.close(file)
    except OSError:
        return None
    return data if len(data) == size else None


def read_block_into(path: str, offset: int, row: Any) -> int:
    """Fill a buffer from a block, as far as the cache has the bytes. Return how far that is."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.preadv(file, [row], offset)
        finally:
            os.close(file)
    except OSError:
        return 0


def mark_read(path: str) -> bool:
    """Note that a block is in use now. Return False if that fails, as it does if it is missing."""
    try:
        os.utime(path)
    except OSError:
        return False
    return True


def read_usage(folder: str) -> list[int] | None:
    """Return the bytes that each shard takes, or None if that is not known."""
    data = read_block(f"{folder}/{USAGE_FILE}", 0, USAGE.size)
    return None if data is None else list(USAGE.unpack(data))
