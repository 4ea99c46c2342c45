"""Adds blocks to the cache, and evicts segments to stay within its limit.

Any number of processes may do so, one at a time, and each appends only to its own segment. A
segment counts with its full size from the moment that it exists, so there is no count to lose in a
kill. Its list is made first and deleted last, so whatever a kill leaves is evicted in time.
"""

import errno
import fcntl
import itertools
import os
import re
import secrets
import threading
import time
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import contextmanager, suppress

import tenacity

from zmqloader._base.errors import StoreUnavailable
from zmqloader._store.remote import blocks
from zmqloader._store.remote.blocks import BLOCK_SIZE, LINKS, LIST_SUFFIX, SEGMENTS, Block
from zmqloader._store.remote.settings import FOLDER_VARIABLE, LIMIT_VARIABLE, patience

_LEAD = 600 * 10**9  # A block that was fetched ahead goes last for this many nanoseconds.
_BLOCK_COST = 256  # the bytes that a block takes in a list, and in the folder of links
_SEGMENT_COST = 2 * 4096 + 256  # for its two files, whose sizes are rounded up
_FEWEST_SEGMENTS = 32  # in a full cache
_FIRST_BLOCKS, _MOST_BLOCKS = 16, 2048  # in a segment. A short job should reserve little.
_BLOCKS_SAMPLED = 15
_LOCK_FILE = "lock"

_despite_deletion = tenacity.retry(  # Someone may be deleting the cache just now.
    retry=tenacity.retry_if_exception_type((FileNotFoundError, FileExistsError)),
    stop=tenacity.stop_after_attempt(10),
    wait=tenacity.wait_random(0, 0.02),
    reraise=True,
)


class Cache:
    """Writes to one folder of blocks. A process may have only one such object for a folder.

    Its locks are bytes of one file: the first for writing, and one for each block that is being
    fetched. The system frees them when their process ends.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._writing, self._opening = threading.Lock(), threading.Lock()
        self._lock_file: int | None = None
        self._victims: list[tuple[int, str]] = []  # each rank and segment, the next one last
        self._segment, self._end, self._room = "", 0, 0
        self._next_blocks = _FIRST_BLOCKS

    def holds(self, block: Block, size: int) -> bool:
        place = blocks.place_of(self.folder, block.link(self.folder))
        try:
            return place is not None and os.stat(place[0]).st_size >= place[1] + size
        except OSError:
            return False

    def read(self, block: Block, offset: int, size: int) -> bytes | None:
        place = blocks.place_of(self.folder, block.link(self.folder))
        return blocks.read_at(place, offset, size, blocks.OpenFile)

    def drop(self, block: Block) -> None:
        with suppress(OSError):
            os.unlink(block.link(self.folder))

    def mark_read(self, block: Block) -> None:
        blocks.mark_read(block.link(self.folder))

    def mark_unread(self, block: Block) -> None:
        stamp = time.time_ns() + _LEAD
        with suppress(OSError):
            os.utime(block.link(self.folder), ns=(stamp, stamp), follow_symlinks=False)

    def is_unread(self, block: Block) -> bool:
        return _stamp_of(block.link(self.folder)) > time.time_ns()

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
        """Add some blocks."""
        with self._writing, self._explained(), self._locked():
            for block, data in new.items():
                self._append(block, data, limit)
                if block in unread:
                    self.mark_unread(block)

    @_despite_deletion
    def _append(self, block: Block, data: memoryview, limit: int) -> None:
        cost = len(data) + _BLOCK_COST
        if cost > self._room or not os.path.exists(self._segment):
            self._start_segment(limit)
        link, offset, room = block.link(self.folder), self._end, self._room
        self._room = 0  # After a failure, the next block starts a new segment.
        _write(self._segment + LIST_SUFFIX, f"{os.path.basename(link)}\n".encode(), os.O_APPEND)
        _write(self._segment, data, offset=offset)
        self.drop(block)
        os.symlink(f"{os.path.basename(self._segment)}@{offset}", link)
        self._room, self._end = room - cost, offset + len(data)

    def _start_segment(self, limit: int) -> None:
        count = max(1, min(self._next_blocks, limit // _FEWEST_SEGMENTS // BLOCK_SIZE))
        self._next_blocks = min(4 * self._next_blocks, _MOST_BLOCKS)
        room = count * (BLOCK_SIZE + _BLOCK_COST)
        segments = blocks.list_segments(self.folder)
        excess = blocks.FOLDER_COST + sum(segments.values()) + room + _SEGMENT_COST - limit
        while excess > 0 and segments:
            victim = self._next_victim(segments)
            self._evict(victim)
            excess -= segments.pop(victim)
        for folder in self.folder, f"{self.folder}/{LINKS}", f"{self.folder}/{SEGMENTS}":
            os.makedirs(folder, 0o700, exist_ok=True)
        self._segment = f"{self.folder}/{SEGMENTS}/{secrets.token_hex(8)}-{room + _SEGMENT_COST}"
        self._end, self._room = 0, room

    def _next_victim(self, segments: Collection[str]) -> str:
        """Return the segment to evict. A quarter of them are chosen at a time."""
        while self._victims:
            rank, segment = self._victims.pop()
            if segment in segments and self._rank(segment) == rank:
                return segment
        ranked = sorted((self._rank(segment), segment) for segment in segments)
        now, chosen = time.time_ns(), ranked[: -(-len(ranked) // 4)]
        # If even these include unread blocks, most of those were left by readers that have gone.
        # They must not push out the few blocks that are in use.
        unread = [entry for entry in chosen if entry[0] > now]
        self._victims = (unread or chosen)[::-1]
        return self._victims.pop()[1]

    def _rank(self, segment: str) -> int:
        """Return the median of its blocks' times. The segment with the earliest goes first."""
        links = self._links_to(segment)
        sample = links[:: len(links) // _BLOCKS_SAMPLED + 1]
        stamps = sorted(_stamp_of(link) * self._leads_to(link, segment) for link in sample)
        return stamps[len(stamps) // 2] if stamps else 0

    def _evict(self, segment: str) -> None:
        for link in self._links_to(segment):
            if self._leads_to(link, segment):
                with suppress(FileNotFoundError):
                    os.unlink(link)
        with suppress(FileNotFoundError):
            os.truncate(segment, 0)  # This frees its space although readers have it open.
            os.unlink(segment)
        with suppress(FileNotFoundError):
            os.unlink(segment + LIST_SUFFIX)

    def _links_to(self, segment: str) -> list[str]:
        try:
            with open(segment + LIST_SUFFIX, encoding="latin-1") as file:
                names = re.findall(r"[0-9a-f]{32}-\d+", file.read())
        except FileNotFoundError:
            return []
        return [f"{self.folder}/{LINKS}/{name}" for name in names]

    def _leads_to(self, link: str, segment: str) -> bool:
        place = blocks.place_of(self.folder, link)
        return place is not None and place[0] == segment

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
                file = _open_lock_file(self.folder)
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


@_despite_deletion
def _open_lock_file(folder: str) -> int:
    os.makedirs(folder, 0o700, exist_ok=True)
    return os.open(f"{folder}/{_LOCK_FILE}", os.O_RDWR | os.O_CREAT, 0o666)


def _stamp_of(link: str) -> int:
    try:
        return os.lstat(link).st_mtime_ns
    except OSError:
        return 0


def _byte_of(block: Block) -> int:
    return 1 + int(block.identity[:15], 16) + block.number


def _write(path: str, data: bytes | memoryview, flags: int = 0, offset: int = 0) -> None:
    file = os.open(path, os.O_WRONLY | flags | (0 if offset else os.O_CREAT), 0o666)
    try:
        os.lseek(file, offset, os.SEEK_SET)
        while data:
            data = data[os.write(file, data) :]
    finally:
        os.close(file)
