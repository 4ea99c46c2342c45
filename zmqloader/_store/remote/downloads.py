"""Decides which blocks to fetch next, and fetches neighbours in one request.

A block that a reader waits for is fetched at once, in that reader's thread. Then come the blocks
that a batch in progress needs. Blocks for later come last. Both kinds wait while unread blocks take
too much of the cache, so reading ahead never evicts what it has fetched.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import groupby

from zmqloader._base.errors import StoreUnavailable
from zmqloader._store.remote.blocks import BLOCK_SIZE, Block
from zmqloader._store.remote.cache import Cache
from zmqloader._store.remote.link import RemoteObject
from zmqloader._store.remote.settings import patience

_MOST_REQUESTS = 32
_MOST_REQUESTS_AHEAD = 12
_URGENT_BLOCKS = 4  # in one request
_BLOCKS_AHEAD = 16  # in one request
_URGENT_SHARE = 0.7  # of the cache, which unread blocks may take
_SHARE_AHEAD = 0.5
_MOST_TRACKED = 65536  # blocks. A larger cache is treated as one of this size.
_SECONDS_TO_GATHER = 0.001  # A batch names its blocks one by one.
_SECONDS_TO_POLL = 0.01

Fetch = Callable[[RemoteObject, int, int], memoryview]  # takes the start and the end


@dataclass
class _Wish:
    """A block that waits for its turn. It is dropped if all who asked for it have gone."""

    found: RemoteObject
    readers: set[object] = field(default_factory=set)


@dataclass
class _Run:
    """Neighbouring blocks that one thread fetches. The result has the bytes of those it fetched."""

    found: RemoteObject
    blocks: list[Block]
    unread: set[Block]  # those that nobody waits for
    done: "Future[dict[Block, memoryview]]" = field(default_factory=Future)


class Downloads:
    """Fills one cache. Any thread may use it."""

    def __init__(self, cache: Cache, fetch: Fetch, most_requests: int = _MOST_REQUESTS) -> None:
        self._cache, self._fetch = cache, fetch
        self._most_requests = min(most_requests, _MOST_REQUESTS)
        self._changed = threading.Condition()
        self._urgent: OrderedDict[Block, _Wish] = OrderedDict()
        self._later: OrderedDict[Block, _Wish] = OrderedDict()
        self._running: dict[Block, _Run] = {}
        self._requests = self._requests_ahead = 0
        self._fetched = 0  # bytes
        # The blocks that were marked as unread, each with `_fetched` at that time.
        self._unread: dict[Block, int] = {}
        self._next_look = 0.0
        threading.Thread(target=self._start_runs, daemon=True).start()

    def read(
        self, found: RemoteObject, number: int, offset: int, size: int, last: int, reader: object
    ) -> bytes:
        """Return some bytes of a block. The blocks up to `last` will be read next."""
        block = Block(found.identity, number)
        self.want(found, range(number + 1, last + 1), True, reader)
        was_held = False
        while True:
            with self._changed:
                run = self._running.get(block)
                is_new = run is None
                if run is None:
                    if (data := self._cache.read(block, offset, size)) is not None:
                        self._cache.mark_read(block)
                        return data
                    if was_held:  # and yet it cannot be read
                        self._cache.drop(block)
                    run = self._take_run(block, found, is_urgent=True)
                run.unread.discard(block)
            if is_new:
                self._carry_out(run)
            if block in (fetched := run.done.result()):
                self._cache.mark_read(block)
                return bytes(fetched[block][offset : offset + size])
            was_held = True

    def want(self, found: RemoteObject, numbers: range, is_urgent: bool, reader: object) -> None:
        """Fetch some blocks in the background."""
        with self._changed:
            for number in numbers:
                block = Block(found.identity, number)
                if block in self._running:
                    continue
                if not self._cache.holds(block, _size_of(found, block)):
                    if is_urgent and block in self._later:
                        self._urgent[block] = self._later.pop(block)
                    queue = self._urgent if is_urgent or block in self._urgent else self._later
                    queue.setdefault(block, _Wish(found)).readers.add(reader)
                elif not is_urgent and self._has_room(found, 1, _SHARE_AHEAD):
                    self._cache.mark_unread(block)
                    self._unread[block] = self._fetched
                elif not self._cache.is_unread(block):
                    self._cache.mark_read(block)
            self._changed.notify()

    def drop_wishes_of(self, reader: object) -> None:
        with self._changed:
            for queue in self._urgent, self._later:
                for block, wish in list(queue.items()):
                    wish.readers.discard(reader)
                    if not wish.readers:
                        del queue[block]

    def _start_runs(self) -> None:
        while True:
            with self._changed:
                while (run := self._next_run()) is not None:
                    threading.Thread(target=self._carry_out_wishes, args=run, daemon=True).start()
                # Nobody says when a block is read, so a wait for room ends by itself.
                self._changed.wait(_SECONDS_TO_POLL if self._urgent or self._later else None)
            time.sleep(_SECONDS_TO_GATHER)

    def _next_run(self) -> tuple[_Run, bool] | None:
        is_urgent = bool(self._urgent)
        queue = self._urgent or self._later
        if not queue or self._requests >= self._most_requests:
            return None
        block, wish = next(iter(queue.items()))
        most_ahead = min(_MOST_REQUESTS_AHEAD, self._most_requests / 2)
        if not is_urgent and self._requests_ahead >= most_ahead:
            return None
        share = _URGENT_SHARE if is_urgent else _SHARE_AHEAD
        if not self._has_room(wish.found, _longest_run(wish.found, is_urgent), share):
            return None
        self._requests += 1
        self._requests_ahead += not is_urgent
        return self._take_run(block, wish.found, is_urgent), is_urgent

    def _take_run(self, first: Block, found: RemoteObject, is_urgent: bool) -> _Run:
        """Take a block out of the queues, along with its neighbours that are as urgent."""
        queue, taken = self._urgent if is_urgent else self._later, [first]
        for step in 1, -1:
            block = Block(first.identity, first.number + step)
            while block in queue and len(taken) < _longest_run(found, is_urgent):
                taken.append(block)
                block = Block(first.identity, block.number + step)
        run = _Run(found, sorted(taken), set(taken))
        for block in taken:
            self._urgent.pop(block, None)
            self._later.pop(block, None)
            self._running[block] = run
            self._unread[block] = self._fetched
        return run

    def _has_room(self, found: RemoteObject, count: int, share: float) -> bool:
        """Return True if this many more unread blocks would fit within a share of the cache."""
        most = share * min(found.cache_limit // BLOCK_SIZE, _MOST_TRACKED) - count
        if len(self._unread) > most and (start := time.monotonic()) > self._next_look:
            for block, fetched in list(self._unread.items()):
                if self._fetched - fetched > 2 * found.cache_limit:  # Nobody will come for it.
                    self._cache.mark_read(block)
                    del self._unread[block]
                elif block not in self._running and not self._cache.is_unread(block):
                    del self._unread[block]
            self._next_look = start + 10 * (time.monotonic() - start)
        return len(self._unread) <= most

    def _carry_out_wishes(self, run: _Run, is_urgent: bool) -> None:
        self._carry_out(run)
        with self._changed:
            self._requests -= 1
            self._requests_ahead -= not is_urgent
            self._changed.notify()

    def _carry_out(self, run: _Run) -> None:
        """Fetch a run. An error goes to whoever waits for it, and is otherwise dropped."""
        fetched: dict[Block, memoryview] = {}
        error = None
        try:
            fetched = self._fetch_missing(run)
        except BaseException as caught:
            error = caught
        with self._changed:
            self._fetched += sum(map(len, fetched.values()))
            for block in run.blocks:
                self._cache.release(block)
                del self._running[block]
            if isinstance(error, StoreUnavailable):  # The rest would fail too.
                self._urgent.clear()
                self._later.clear()
        if error is None:
            run.done.set_result(fetched)
        else:
            run.done.set_exception(error)

    def _fetch_missing(self, run: _Run) -> dict[Block, memoryview]:
        found, fetched = run.found, {}
        # Claims are taken in rising order, so two processes never wait for each other.
        deadline = time.monotonic() + patience() / 4
        for block in run.blocks:
            while not self._cache.claim(block) and time.monotonic() < deadline:
                time.sleep(_SECONDS_TO_POLL)
        for held, group in groupby(run.blocks, lambda b: self._cache.holds(b, _size_of(found, b))):
            missing = list(group)
            if not held:
                start = missing[0].number * BLOCK_SIZE
                data = self._fetch(found, start, min(start + len(missing) * BLOCK_SIZE, found.size))
                new = {b: data[i * BLOCK_SIZE :][:BLOCK_SIZE] for i, b in enumerate(missing)}
                self._cache.put(new, found.cache_limit, run.unread)
                fetched.update(new)
        return fetched


def _size_of(found: RemoteObject, block: Block) -> int:
    return min(BLOCK_SIZE, found.size - block.number * BLOCK_SIZE)


def _longest_run(found: RemoteObject, is_urgent: bool) -> int:
    longest = _URGENT_BLOCKS if is_urgent else _BLOCKS_AHEAD
    return max(1, min(longest, found.cache_limit // 16 // BLOCK_SIZE))
