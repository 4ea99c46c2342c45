"""Lets a dataset write each sample straight into the array that its batch is sent from."""

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zmqloader._codec.buffers import BufferPool


class Rows:
    def __init__(self, pool: BufferPool) -> None:
        self.position = 0  # in the batch, of the sample that is being read
        self._pool = pool
        self._count = 0
        self._fields: dict[Hashable, tuple[NDArray[Any], list[NDArray[Any]]]] = {}

    def reset(self, count: int = 0) -> None:
        self._count = count
        self._fields.clear()

    def take(self, field: Hashable, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Uninitialised memory for a field of the current sample."""
        if field not in self._fields:
            buffer = self._pool.take(self._count * math.prod(shape) * dtype.itemsize)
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
