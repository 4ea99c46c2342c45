"""Adds blocks to the cache, and evicts others to stay within its limit.

Any number of processes may do so. One at a time holds the lock, and it counts a block in the usage
file before it writes it. So a kill can only make the count too high. A shard is counted anew
whenever it is listed to find what to evict.
"""

import errno
import fcntl
import itertools
import os
import threading
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress

from zmqloader._base.errors import StoreUnavailable
from zmqloader._store.remote import blocks
from zmqloader._store.remote.blocks import SHARDS, Block
from zmqloader._store.remote.settings import FOLDER_VARIABLE, LIMIT_VARIABLE, patience

_LEAD = 600 * 10**9  # A block that was fetched ahead goes last for this many nanoseconds.
_ENOUGH_TO_CHOOSE_FROM = 4096
_LOCK_FILE = "lock"


class Cache:
    """Writes to one folder of blocks. A process may have only one such object for a folder.

    Its locks are bytes of one file: the first for writing, and one for each block that is being
    fetched. The system frees them when their process ends.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._writing, self._opening = threading.Lock(), threading.Lock()
        self._lock_file: int | None = None
        self._victims: list[tuple[int, int, str]] = []  # time, shard and path, the next one last
        self._shards = itertools.cycle(range(SHARDS))

    def holds(self, block: Block, size: int) -> bool:
        try:
            return os.stat(block.path(self.folder)).st_size == size
        except OSError:
            return False

    def mark_unread(self, block: Block) -> None:
        with suppress(OSError):
            os.utime(block.path(self.folder), ns=(time.time_ns() + _LEAD,) * 2)

    def is_unread(self, block: Block) -> bool:
        try:
            return os.stat(block.path(self.folder)).st_mtime_ns > time.time_ns()
        except OSError:
            return False

    def claim(self, block: Block) -> bool:
        """Tell other processes that this one fetches a block. Return False if another one does."""
        with self._explained():
            return self._try_lock(_byte_of(block))

    def release(self, block: Block) -> None:
        with suppress(OSError):
            fcntl.lockf(self._locks(), fcntl.LOCK_UN, 1, _byte_of(block))

    def put(
        self, new: Mapping[Block, memoryview], limit: int, unread: Container[Block] = ()
    ) -> None:
        """Add some blocks, which must fit within the limit together."""
        with self._writing, self._explained(), self._locked():
            usage = blocks.read_usage(self.folder)
            if usage is None or min(usage) < 0:
                usage = [sum(cost for *_, cost in self._list(shard)) for shard in range(SHARDS)]
            room = limit - blocks.FOLDER_COST - sum(_cost(len(data)) for data in new.values())
            while sum(usage) > max(room, 0):
                self._evict(usage)
            for block, data in new.items():
                usage[block.shard] += _cost(len(data))
            _write(f"{self.folder}/{blocks.USAGE_FILE}", memoryview(blocks.USAGE.pack(*usage)))
            for block, data in new.items():
                _write(block.path(self.folder), data)
                if block in unread:
                    self.mark_unread(block)

    def _evict(self, usage: list[int]) -> None:
        """Remove the next victim unless it has been used since it was chosen, or choose more."""
        if not self._victims:
            self._choose_victims(usage)
            return
        stamp, shard, path = self._victims.pop()
        try:
            status = os.stat(path)
            if status.st_mtime_ns == stamp:
                os.unlink(path)
                usage[shard] = max(0, usage[shard] - _cost(status.st_size))
        except FileNotFoundError:
            pass

    def _choose_victims(self, usage: list[int]) -> None:
        """List some shards, or all of a small cache, and choose the quarter that goes first."""
        found: list[tuple[int, int, str]] = []
        for shard in itertools.islice(self._shards, SHARDS):
            listed = list(self._list(shard))
            usage[shard] = sum(cost for *_, cost in listed)
            found += [(stamp, shard, path) for stamp, path, _ in listed]
            if len(found) >= _ENOUGH_TO_CHOOSE_FROM:
                break
        found.sort()
        now, chosen = time.time_ns(), found[: -(-len(found) // 4)]
        # If even these include unread blocks, most of those were left by readers that have gone.
        # They must not push out the few blocks that are in use.
        unread = [entry for entry in chosen if entry[0] > now]
        self._victims = (unread or chosen)[::-1]

    def _list(self, shard: int) -> Iterator[tuple[int, str, int]]:
        """Yield the modification time, path and cost of each block in a shard."""
        with suppress(FileNotFoundError), os.scandir(f"{self.folder}/{shard}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    yield status.st_mtime_ns, entry.path, _cost(status.st_size)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # A blocking lock has no time limit, and its holder may have been stopped.
        waits = itertools.count()
        while not self._try_lock(0):
            if next(waits) > patience() * 1000:
                raise TimeoutError(errno.ETIMEDOUT, "a process that may be stopped has its lock")
            time.sleep(0.001)
        try:
            yield
        finally:
            fcntl.lockf(self._locks(), fcntl.LOCK_UN, 1, 0)

    def _try_lock(self, byte: int) -> bool:
        file = self._locks()
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _locks(self) -> int:
        """Return the lock file. Make it anew if someone has deleted the cache."""
        with self._opening:
            if self._lock_file is None or not os.fstat(self._lock_file).st_nlink:
                os.makedirs(self.folder, 0o700, exist_ok=True)
                file = os.open(f"{self.folder}/{_LOCK_FILE}", os.O_RDWR | os.O_CREAT, 0o666)
                if self._lock_file is None:
                    self._lock_file = file
                else:
                    os.dup2(file, self._lock_file, inheritable=False)
                    os.close(file)
            return self._lock_file

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = f"Choose another folder with cache_dir= or ${FOLDER_VARIABLE}."
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StoreUnavailable(
                    f"the disk of the cache {self.folder} is full. {remedy} Or free some space, "
                    f"or lower cache_limit= or ${LIMIT_VARIABLE}."
                ) from None
            raise StoreUnavailable(
                f"cannot write to the cache {self.folder}: {error.strerror}. {remedy}"
            ) from None


def _cost(size: int) -> int:
    """Return what a file takes on a disk, with its entry in the folder."""
    return -(-size // 4096) * 4096 + 256


def _byte_of(block: Block) -> int:
    return 1 + int(block.identity[:15], 16) + block.number


def _write(path: str, data: memoryview) -> None:
    try:
        file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        while data:
            data = data[os.write(file, data) :]
    finally:
        os.close(file)
