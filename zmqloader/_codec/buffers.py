"""This module provides the memory that batches are written into.

BufferPool reuses aligned blocks, because each new page costs a page fault, which is slower than
copying its bytes. Rows divides such blocks among the samples of a batch.
"""

import ctypes
import math
import mmap
import operator
import sys
import time
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from zmqloader._base.memory import private_map

Bytes: TypeAlias = NDArray[np.uint8]

ALIGNMENT = 64
SMALLEST_POOLED = 64 << 10  # malloc reuses smaller blocks by itself
_IDLE_SECONDS = 2.0  # a spare block is freed after this long
_MAX_SIZE_RATIO = 2  # a reused block may be this many times as large as was asked for
_LARGEST_POPULATED = 256 << 20  # a larger block takes memory only as its bytes arrive


class _Spare(NamedTuple):
    """A block that is free for reuse, and the time since which it has been free."""

    block: Bytes
    since: float


class BufferPool:
    """Lends out blocks of memory. A block comes back by itself, once its last view is gone."""

    def __init__(self) -> None:
        self._lent: dict[int, tuple[weakref.ref[Bytes], Bytes]] = {}  # by address
        self._returned: deque[int] = deque()  # addresses, which any thread may add
        self._spare: list[_Spare] = []

    def take(self, size: int) -> Bytes:
        """Return `size` uninitialised bytes, aligned to at least ALIGNMENT."""
        if size < SMALLEST_POOLED:
            return _aligned(size)
        self.trim()
        block = self._reuse(size)
        if block is None:
            block = np.frombuffer(_fresh_pages(size), np.uint8)
        # Because this goes through a memoryview, numpy makes `lent` the base of all later views,
        # and not `block`. So `lent` lives exactly as long as the memory is in use.
        lent = np.frombuffer(block.data, np.uint8, size)
        address, returned = _address(lent), self._returned
        self._lent[address] = weakref.ref(lent, lambda _: returned.append(address)), block
        return lent

    def has_lent(self, array: Bytes) -> bool:
        """Return True if `array` begins at the start of a block that is lent out."""
        return array.flags.writeable and len(array) > 0 and _address(array) in self._lent

    def trim(self) -> None:
        """Free the blocks that have not been needed lately."""
        now = time.monotonic()
        while self._returned:
            self._spare.append(_Spare(self._lent.pop(self._returned.popleft())[1], now))
        while self._spare and now - self._spare[0].since > _IDLE_SECONDS:
            del self._spare[0]

    def _reuse(self, size: int) -> Bytes | None:
        """Remove and return a spare block that suits `size`, if there is one."""
        too_small = None
        for position in reversed(range(len(self._spare))):  # the latest may still be in cache
            capacity = len(self._spare[position].block)
            if size <= capacity <= _MAX_SIZE_RATIO * size:
                return self._spare.pop(position).block
            if size / _MAX_SIZE_RATIO <= capacity < size:
                too_small = position
        # The caller's new block replaces this one. Otherwise batches of varying size would leave
        # more and more blocks behind.
        if too_small is not None:
            del self._spare[too_small]
        return None


def _fresh_pages(size: int) -> mmap.mmap:
    # np.empty would ask for huge pages. A reused block gains little from them, and faulting them in
    # delays the first batch. MAP_POPULATE is quicker than taking a fault for each page.
    if sys.platform == "linux" and size <= _LARGEST_POPULATED:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    return private_map(size)


def _aligned(size: int) -> Bytes:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -_address(raw) % ALIGNMENT
    return raw[start : start + size]


def _address(array: Bytes) -> int:
    """Return the address of a writable array that is not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


class Rows:
    """Lets a dataset write each sample straight into the array that its batch is sent from.

    Each field has one array, with a row for each sample. If the samples reach the collator still
    holding those very rows, it uses the array and copies nothing.
    """

    def __init__(self, buffer_pool: BufferPool) -> None:
        self.position = 0  # the row of the sample that is being read, which the fetcher sets
        self._buffer_pool = buffer_pool
        self._count = 0
        self._fields: dict[Hashable, tuple[NDArray[Any], list[NDArray[Any]]]] = {}

    def reset(self, count: int = 0) -> None:
        """Let go of the last batch's arrays, and prepare for a batch of `count` samples."""
        self._count = count
        self._fields.clear()

    def take(self, field: Hashable, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return uninitialised memory for a field of the current sample.

        That is the sample's row, unless its shape or dtype differs from the first sample's.
        """
        if field not in self._fields:
            whole = self.take_whole((self._count, *shape), dtype)
            self._fields[field] = whole, list(whole)
        row = self._fields[field][1][self.position]
        return row if (row.shape, row.dtype) == (shape, dtype) else np.empty(shape, dtype)

    def take_whole(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return uninitialised memory for a field of all the samples."""
        return self._buffer_pool.take(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def stacked(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any] | None:
        """Return the array whose rows are exactly `arrays`, if there is one."""
        for whole, rows in self._fields.values():
            if len(rows) == len(arrays) and all(map(operator.is_, rows, arrays)):
                return whole
        return None
