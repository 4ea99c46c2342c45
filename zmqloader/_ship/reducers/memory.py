"""This module says where the bytes of an array lie, and what kind of memory that is.

Only Linux tells a process which files it has mapped. Elsewhere all memory counts as ordinary.
"""

import bisect
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zmqloader._base import torch_private


class Span(NamedTuple):
    """A range of addresses, and the array, storage or buffer that keeps it allocated."""

    start: int
    end: int
    owner: Any

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"data": (self.start, False), "shape": (self.size,), "typestr": "|u1", "version": 3}

    def bytes(self) -> Any:
        """Return the range as a writable array of bytes, without a copy."""
        return np.asarray(self)

    @classmethod
    def of(cls, value: Any) -> "Span":
        """Return the range that an array, a torch storage or a buffer covers."""
        if is_storage(value):
            return cls(value.data_ptr(), value.data_ptr() + value.nbytes(), value)
        array = np.asarray(value if isinstance(value, np.ndarray) else memoryview(value))
        start = array.__array_interface__["data"][0]
        return cls.strided(start, array.shape, array.strides, array.itemsize, owner_of(value))

    @classmethod
    def strided(
        cls, first: int, shape: Sequence[int], strides: Sequence[int], itemsize: int, owner: Any
    ) -> "Span":
        """Return the range of a view whose first item is at `first`. The strides count bytes."""
        start, end = first, first + itemsize
        for length, stride in zip(shape, strides, strict=True):
            if length == 0:
                return cls(first, first, owner)
            if stride < 0:
                start += (length - 1) * stride
            else:
                end += (length - 1) * stride
        return cls(start, end, owner)


def is_storage(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("torch"), "UntypedStorage", None)


def owner_of(value: Any) -> Any:
    """Return the object at the end of a chain of views."""
    while True:
        if (torch := sys.modules.get("torch")) and issubclass(type(value), torch.Tensor):
            return value.untyped_storage()
        base = value.obj if type(value) is memoryview else getattr(value, "base", None)
        if base is None:
            return value
        value = base


def allocated_size(owner: Any) -> int | None:
    """Return the size of ordinary memory that `owner` allocated, or None if it is of other kind."""
    if isinstance(owner, np.ndarray):
        return owner.nbytes if owner.flags.owndata else None
    if is_storage(owner):
        return int(owner.nbytes()) if owner.resizable() and not owner.is_shared() else None
    return len(owner) if type(owner) in (bytes, bytearray) else None


class Mapping(NamedTuple):
    """One line of /proc/self/maps."""

    start: int
    end: int
    is_writable: bool
    is_shared: bool
    offset: int
    path: str  # This ends with " (deleted)" if the file is gone.

    def was_written(self) -> bool:
        """Return False if every page of a copy-on-write mapping is known to be still the file's."""
        first, last = self.start // mmap.PAGESIZE, self.end // mmap.PAGESIZE
        with suppress(OSError), open("/proc/self/pagemap", "rb") as pages:
            pages.seek(8 * first)
            for page in range(first, last, 1 << 16):
                # From the top, an entry's bits mean: in memory, in swap, and part of a file.
                bits = np.frombuffer(pages.read(8 * min(1 << 16, last - page)), np.uint64) >> 61
                if ((bits == 0b100) | (bits == 0b010)).any():
                    return True
            return False
        return True


class Mappings:
    """This process's mappings of files and of shared memory, as they are when first needed."""

    @cached_property
    def all(self) -> list[Mapping]:
        found = []
        with suppress(OSError), open("/proc/self/maps", "rb") as lines:
            for line in map(os.fsdecode, lines):
                addresses, access, offset, _, _, *rest = line.rstrip("\n").split(maxsplit=5)
                start, end = (int(address, 16) for address in addresses.split("-"))
                path, is_shared = "".join(rest), "s" in access
                if is_shared or path.startswith("/"):
                    found.append(
                        Mapping(start, end, "w" in access, is_shared, int(offset, 16), path)
                    )
        return found

    def around(self, span: Span) -> Mapping | None:
        index = bisect.bisect(self.all, span.start, key=lambda mapping: mapping.start) - 1
        return self.all[index] if index >= 0 and span.end <= self.all[index].end else None


def pinned(span: Span) -> Span:
    """Return the same range with an owner under which the memory cannot be freed.

    Holding a torch storage is not enough, as `resize_` and `share_memory_` free its old memory.
    An older torch cannot hand that memory over, so it must be read through `followed`.
    """
    if not is_storage(span.owner) or span.owner.is_shared() or not torch_private.can_swap_memory():
        return span
    key = id(span.owner), span.owner.data_ptr()
    loan = _loans.get(key) or _loans.setdefault(key, _Loan(span.owner))
    return span._replace(owner=loan)


def followed(view: memoryview) -> "memoryview | _Follower":
    """Return what can still be sliced after torch has moved the memory of a `Span.bytes()`."""
    span = getattr(view.obj, "base", None)
    return _Follower(span) if type(span) is Span and is_storage(span.owner) else view


class _Follower:
    """A range of a storage, wherever that storage is now. What it has lost reads as zeros."""

    def __init__(self, span: Span) -> None:
        self._storage = span.owner
        start = span.start - span.owner.data_ptr()
        self._offsets = range(start, start + span.size)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, part: slice) -> memoryview:
        wanted, now = self._offsets[part], Span.of(self._storage)
        if wanted.stop > now.size:
            return memoryview(bytes(len(wanted)))
        return memoryview(now.bytes()[wanted.start : wanted.stop])


class _Loan:
    """Owns a storage's memory for as long as it lives. Until then the storage cannot grow."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        self._keeper: list[Any] = []
        view = sys.modules["torch"].from_numpy(
            Span.of(storage)._replace(owner=self._keeper).bytes()
        )
        torch_private.swap_memory(storage, view.untyped_storage())
        self._keeper.append(view.untyped_storage())

    def __del__(self) -> None:
        if self._keeper and self._keeper[0].data_ptr() == self._storage.data_ptr():
            torch_private.swap_memory(self._storage, self._keeper.pop())


_loans: weakref.WeakValueDictionary[tuple[int, int], _Loan] = weakref.WeakValueDictionary()
