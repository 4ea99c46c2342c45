"""Reused, aligned memory for batches. Faulting in fresh pages is slower than copying the bytes."""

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

Bytes: TypeAlias = NDArray[np.uint8]

ALIGNMENT = 64
SMALLEST_POOLED = 64 << 10  # malloc reuses smaller blocks by itself
_IDLE_SECONDS = 2.0
_MAX_SIZE_RATIO = 2
_LARGEST_POPULATED = 256 << 20  # a larger block takes memory only as its bytes arrive


class _Spare(NamedTuple):
    block: Bytes
    since: float


class BufferPool:
    """Lends out blocks. One returns by itself when the last view of it is gone, and not before."""

    def __init__(self) -> None:
        self._lent: dict[int, tuple[weakref.ref[Bytes], Bytes]] = {}  # by address
        self._returned: deque[int] = deque()  # filled from any thread
        self._spare: list[_Spare] = []

    def take(self, size: int) -> Bytes:
        if size < SMALLEST_POOLED:
            return _aligned(size)
        self.trim()
        block = self._reuse(size)
        if block is None:
            block = np.frombuffer(_fresh_pages(size), np.uint8)
        # Behind a memoryview, numpy makes this array the base of all views, not the block.
        lent = np.frombuffer(block.data, np.uint8, size)
        address, returned = _address(lent), self._returned
        self._lent[address] = weakref.ref(lent, lambda _: returned.append(address)), block
        return lent

    def has_lent(self, array: Bytes) -> bool:
        """Whether `array` starts at the start of a lent block."""
        return _address(array) in self._lent

    def trim(self) -> None:
        """Free the blocks that have not been needed lately."""
        now = time.monotonic()
        while self._returned:
            self._spare.append(_Spare(self._lent.pop(self._returned.popleft())[1], now))
        while self._spare and now - self._spare[0].since > _IDLE_SECONDS:
            del self._spare[0]

    def _reuse(self, size: int) -> Bytes | None:
        too_small = None
        for position in reversed(range(len(self._spare))):  # the latest may still be in cache
            capacity = len(self._spare[position].block)
            if size <= capacity <= _MAX_SIZE_RATIO * size:
                return self._spare.pop(position).block
            if size / _MAX_SIZE_RATIO <= capacity < size:
                too_small = position
        if too_small is not None:  # or batches of varying size would pile up blocks
            del self._spare[too_small]
        return None


def _fresh_pages(size: int) -> mmap.mmap:
    # Not np.empty, which asks for huge pages. A reused block gains little from them, and faulting
    # them in delayed the first batch.
    if sys.platform == "linux" and size <= _LARGEST_POPULATED:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)  # quicker than the faults
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def _aligned(size: int) -> Bytes:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -_address(raw) % ALIGNMENT
    return raw[start : start + size]


def _address(array: Bytes) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


class Rows:
    def __init__(self, buffer_pool: BufferPool) -> None:
        self.position = 0  # in the batch, of the sample that is being read
        self._buffer_pool = buffer_pool
        self._count = 0
        self._fields: dict[Hashable, tuple[NDArray[Any], list[NDArray[Any]]]] = {}

    def reset(self, count: int = 0) -> None:
        self._count = count
        self._fields.clear()

    def take(self, field: Hashable, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Uninitialised memory for a field of the current sample."""
        if field not in self._fields:
            buffer = self._buffer_pool.take(self._count * math.prod(shape) * dtype.itemsize)
            whole = buffer.view(dtype).reshape(self._count, *shape)
            self._fields[field] = whole, list(whole)
        row = self._fields[field][1][self.position]
        return row if (row.shape, row.dtype) == (shape, dtype) else np.empty(shape, dtype)

    def stacked(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any] | None:
        """The array that they are the rows of, if there is one."""
        for whole, rows in self._fields.values():
            if len(rows) == len(arrays) and all(map(operator.is_, rows, arrays)):
                return whole
        return None
