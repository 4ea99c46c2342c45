"""This module brings the values that a job keeps in shared memory to workers that cannot see it.

A worker has a private copy of each. A small value is left out of the job's pickle, and is written
into that copy at each `iter()`. A large one travels in the pickle. Any change that a forked worker
would have seen or passed on, and that does not travel, is warned about.
"""

import mmap
import multiprocessing.sharedctypes
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from zmqloader._base import torch_private
from zmqloader._base.errors import PoolError, warn
from zmqloader._base.import_hooks import when_imported

_LARGEST_SMALL = 1 << 18
_ALL_SMALL = 1 << 20  # A job's further small values are treated as large ones.
_OVERHEAD = 1 << 10  # Looking at a value costs as much as reading this many bytes.
_WORKERS = "a pool's workers and spawned workers"
_hash = xxhash.xxh3_128_intdigest


class _Watch(NamedTuple):
    """A value that has changed if `state()` no longer returns `expected`."""

    name: str
    state: Callable[[], Any]
    expected: Any


class _Watches:
    """Finds changed values. To read only `budget` bytes a call on average, it skips some calls."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._watches: list[_Watch] = []
        self._cost = self._calls = 0

    def add(self, watch: _Watch, size: int) -> None:
        self._watches.append(watch)
        self._cost += size + _OVERHEAD

    def clear(self) -> None:
        self._watches, self._cost = [], 0

    def changed(self) -> list[str]:
        """Return the names of the values that have changed, and stop watching those."""
        self._calls += 1
        if self._calls * self._budget < self._cost:
            return []
        self._calls = 0
        names = [name for name, state, expected in self._watches if state() != expected]
        if names:
            self._watches = [watch for watch in self._watches if watch.name not in names]
        return names


class SharedValues:
    """The shared values of one job, in the trainer."""

    def __init__(self) -> None:
        self._small: list[tuple[str, Callable[[], bytes]]] = []
        self._room = _ALL_SMALL
        self._in_epoch = _Watches(budget=1 << 16)
        self._warned: set[str] = set()
        self._large = _Watches(budget=1 << 62)
        self._was_read = False

    def memory(self, name: str, data: Any, owner: Any, is_file: bool) -> Any:
        """Return how to pickle shared memory. A file's is data, so it is always in the pickle."""
        if not is_file and data.size <= min(_LARGEST_SMALL, self._room):
            read = _while_open(owner, data.tobytes, data.tobytes())
            return _small_copy, self._add_small(name, read, data.size)
        return _large_copy, (name, pickle.PickleBuffer(data), self.watch_memory(name, data, owner))

    def event(self, name: str, event: Any) -> Any:
        return _Event, self._add_small(name, lambda: bytes([event.is_set()]), 1)

    def _add_small(self, name: str, read: Callable[[], bytes], size: int) -> tuple[int, str, int]:
        self._small.append((name, read))
        self._room -= size + _OVERHEAD
        return len(self._small) - 1, name, size

    def watch_memory(self, name: str, data: Any, owner: Any) -> int:
        """Warn at a later `iter()` if this buffer has changed. Return its hash."""
        digest = _hash(data)
        self.watch(name, _while_open(owner, partial(_hash, data), digest), digest)
        return digest

    def watch(self, name: str, state: Callable[[], Any], expected: Any) -> None:
        self._large.add(_Watch(name, state, expected), 0)

    def read(self) -> bytes:
        """Return their contents. The trainer calls this at each `iter()`."""
        for name in self._large.changed() if self._was_read else ():
            warn(
                f"{name} has changed, but {_WORKERS} that are persistent may go on with its old "
                "contents, as only small shared values are sent again. Set "
                "persistent_workers=False to send it at each iter()."
            )
        self._was_read = True
        contents = [read() for _, read in self._small]
        self._in_epoch.clear()
        for (name, read), data in zip(self._small, contents, strict=True):
            if name not in self._warned:
                self._in_epoch.add(_Watch(name, read, data), len(data))
        return pickle.dumps(contents) if contents else b""

    def warn_if_changed(self) -> None:
        """Warn if one has changed since `read`. The trainer calls this before each batch."""
        for name in self._in_epoch.changed():
            self._warned.add(name)
            warn(
                f"{name} is in shared memory and has changed during the epoch. The change reaches "
                f"{_WORKERS} only at the next iter()."
            )


def _while_open(owner: Any, read: Callable[[], Any], last: Any) -> Callable[[], Any]:
    """Return `read`, but have it repeat its last result once the memory has been unmapped."""

    def read_if_open() -> Any:
        nonlocal last
        if not (isinstance(owner, mmap.mmap) and owner.closed):
            last = read()
        return last

    return read_if_open


# The rest runs where the job is loaded. Such a process holds one job.
_copies: dict[int, tuple[str, Any]] = {}
_contents: list[bytes] = []
_small_writes = _Watches(budget=1 << 18)
_large_writes = _Watches(budget=1 << 22)
_warned_of: set[str] = set()


@contextmanager
def nothing_shared() -> Iterator[None]:
    """Make `share_memory_()` do nothing while a job is unpickled.

    Hugging Face's streams call it in `__setstate__`. That would use /dev/shm, and would move the
    tensor out of the memory that `write_shared_values` fills.
    """
    is_inside = True
    when_imported("torch", lambda _: torch_private.skip_sharing_while(lambda: is_inside))
    try:
        yield
    finally:
        is_inside = False


def _small_copy(number: int, name: str, size: int) -> Any:
    copy = np.zeros(size, np.uint8)
    if number < len(_contents):
        copy.data[:] = _contents[number]
    _copies[number] = name, copy
    return copy


def _large_copy(name: str, buffer: Any, digest: int) -> Any:
    data: Any = np.frombuffer(buffer, np.uint8)
    watch_for_writes(name, partial(_hash, data), digest, data.size)
    return data


def watch_for_writes(name: str, state: Callable[[], Any], expected: Any, cost: int) -> None:
    """Have `warn_if_written` also call `state`, which takes as long as reading `cost` bytes."""
    _large_writes.add(_Watch(name, state, expected), cost)


def write_shared_values(contents: bytes) -> None:
    """Give the job's copies the contents from `SharedValues.read`, for a new epoch.

    It is also called before the job is loaded, as a `__setstate__` may read a shared value.
    """
    _contents[:] = pickle.loads(contents) if contents else ()
    _small_writes.clear()
    for number, data in enumerate(_contents):
        if number in _copies:
            name, copy = _copies[number]
            copy.data[:] = data
            _small_writes.add(_Watch(name, copy.tobytes, data), len(data))


def warn_if_written() -> None:
    """In a worker, warn if the dataset has changed a copy. It is called after each task."""
    for name in _small_writes.changed() + _large_writes.changed():
        if name not in _warned_of:
            _warned_of.add(name)
            warn(
                f"{name} was written to in a worker. In the trainer it is shared, but {_WORKERS} "
                "have copies of it, so the write reaches neither the trainer nor other workers."
            )


class _Event:
    """Stands in for a multiprocessing Event in a worker."""

    def __init__(self, number: int, name: str, size: int) -> None:
        self._name = name
        self._flag = _small_copy(number, name, size)

    def is_set(self) -> bool:
        return bool(self._flag[0])

    def set(self) -> None:
        self._flag[0] = 1

    def clear(self) -> None:
        self._flag[0] = 0

    def wait(self, timeout: float | None = None) -> bool:
        if not self.is_set():
            if timeout is None:
                raise PoolError(
                    f"{self._name}.wait() would never return: {_WORKERS} see an Event as it was "
                    "at iter(). Set it before the epoch starts."
                )
            time.sleep(max(timeout, 0))
        return self.is_set()


class SharedMemoryCopy:
    """Stands in for a `multiprocessing.shared_memory.SharedMemory` in a worker."""

    def __init__(self, name: str, buf: memoryview) -> None:
        self.name, self.buf, self.size = name, buf, len(buf)

    def close(self) -> None:
        """Do nothing, as there is no shared memory behind a copy."""

    unlink = close


def with_thread_lock(value: Any) -> Any:
    """Wrap a ctypes object as `multiprocessing.Value` does, with a lock that is no semaphore."""
    lock: Any = threading.RLock()
    return multiprocessing.sharedctypes.synchronized(value, lock)
