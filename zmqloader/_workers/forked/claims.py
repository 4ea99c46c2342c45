"""Lets forked processes tell each other how they use a handle that they have all inherited.

Each handle has a record in one nameless file, which all the loaders of a trainer share.
"""

import functools
import itertools
import os
import re
import struct
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

if sys.platform != "win32":
    import fcntl

_RECORD = struct.Struct("3q")
_claimed: set["Record"] = set()


class Record:
    """Three numbers about a handle, which start at 0. Get it from `record_of`, before the fork."""

    def __init__(self, descriptor: int, position: int) -> None:
        self._descriptor, self._position = descriptor, position

    @contextmanager
    def edit(self) -> Iterator[list[int]]:
        """Give the numbers to this process alone, and then save them."""
        self._lock(fcntl.LOCK_EX)
        try:
            saved = os.pread(self._descriptor, _RECORD.size, self._position)
            yield (numbers := list(_RECORD.unpack(saved.ljust(_RECORD.size, b"\0"))))
            os.pwrite(self._descriptor, _RECORD.pack(*numbers), self._position)
        finally:
            self._lock(fcntl.LOCK_UN)

    def claim(self) -> bool:
        """Keep the handle until `release_claims`. Return False if another process has it."""
        try:
            self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        _claimed.add(self)
        return True

    def _lock(self, how: int) -> None:
        fcntl.lockf(self._descriptor, how, _RECORD.size, self._position)


def record_of(handle: Any) -> Record:
    """Return the record of a raw file or a socket."""
    descriptor, positions, records = _records(os.getpid())
    if handle not in records:
        records.setdefault(handle, Record(descriptor, next(positions)))
    return records[handle]


def release_claims() -> None:
    while _claimed:
        _claimed.pop()._lock(fcntl.LOCK_UN)


@functools.cache
def _records(_pid: int) -> tuple[int, Iterator[int], WeakKeyDictionary[Any, Record]]:
    """A forked process that adds records needs its own file, as its siblings may add some too."""
    with tempfile.TemporaryFile() as file:
        file.seek(1)  # This is never its end, so it does not pass for a log.
        return os.dup(file.fileno()), itertools.count(0, _RECORD.size), WeakKeyDictionary()


class ProcessLocks:
    """The locks with which a forked process may take turns with others."""

    def __init__(self, handles: Sequence[Any]) -> None:
        """`handles` are objects of multiprocessing. Those that are not locks are ignored."""
        self._semaphores = []
        self._held_by_proxy = 0
        for attributes in (getattr(handle, "__dict__", {}) for handle in handles):
            # A Condition or a Value keeps its lock as `_lock`.
            of_lock = getattr(attributes.get("_lock"), "__dict__", attributes)
            if "_semlock" in of_lock:
                self._semaphores.append(of_lock["_semlock"])
        for handle in handles:
            if type(handle).__name__ == "AcquirerProxy":
                vars(handle)["_callmethod"] = functools.partial(self._call, handle._callmethod)

    def is_any_held(self) -> bool:
        """Return True if this process holds one of them, or has locked the whole of any file."""
        if self._held_by_proxy > 0 or any(one._is_mine() for one in self._semaphores):
            return True
        # Libraries such as LMDB and SQLite lock only parts of their files.
        whole_file = re.compile(rf"^lock:.* WRITE +{os.getpid()} \S+ 0 EOF$", re.MULTILINE)
        for description in Path("/proc/self/fdinfo").glob("*"):
            with suppress(OSError):
                if whole_file.search(description.read_text()):
                    return True
        return False

    def _call(self, call: Any, method: str, *arguments: Any) -> Any:
        """Pass a call on to a Manager's lock."""
        result = call(method, *arguments)
        self._held_by_proxy += (method == "acquire" and bool(result)) - (method == "release")
        return result
