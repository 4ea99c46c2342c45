"""Decides which of a store's records to fetch before they are needed.

A loader announces each batch, and under some orders it also says what will be read later. Where it
does not, as with a plain DataLoader, the reads from a remote store are watched for two patterns:

- Ascending reads are followed by the records after them.
- Reads all over a store that fits in the cache are followed by the rest of it, a piece for each.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zmqloader._store.folders import CacheSettings
from zmqloader._store.parts.part import Outline
from zmqloader._store.remote import BLOCK_SIZE, cache_limit_of
from zmqloader._store.remote.link import Link
from zmqloader._store.store import Store

_MOST_BLOCKS_REMEMBERED = 4096
_REGION = 1 << 20  # Reads that are fewer bytes apart count as neighbours.
_LEAST_ASCENDING, _LEAST_SCATTERED = 8, 64  # how many reads it takes to show each pattern
_LONGEST_REACH = 64 << 20  # of ascending reads


class RemoteUse:
    """What this process's job has seen of remote stores, for the report on each batch."""

    cache_limit = 0  # the smallest limit of their caches, or 0 if none has been read
    sample_bytes = 0.0  # in the last one

    @classmethod
    def reset(cls) -> None:
        cls.cache_limit, cls.sample_bytes = 0, 0.0

    @staticmethod
    def waited() -> float:
        """Return for how many seconds this process has waited for servers so far."""
        return Link.waited


class RemoteStore(NamedTuple):
    """What it takes to plan the reads from a store that lies on a server."""

    location: str
    size: int
    samples: int
    cache: CacheSettings

    @property
    def sample_bytes(self) -> float:
        return self.size / max(1, self.samples)

    @property
    def edge_bytes(self) -> int:
        """About how much is fetched beyond the two ends of a run of records."""
        return BLOCK_SIZE

    def cache_limit(self) -> int:
        """Return the limit of the store's cache on this machine."""
        return cache_limit_of(self.cache)

    def runs_of(self, indices: NDArray[np.int64]) -> list[tuple[int, int]]:
        """Return the runs of records that hold these. A run bridges any short gap."""
        ordered = np.sort(indices)
        (ends,) = np.nonzero((np.diff(ordered) - 1) * self.sample_bytes > self.edge_bytes)
        starts, stops = ordered[np.append(0, ends + 1)], ordered[np.append(ends, -1)] + 1
        return list(zip(starts.tolist(), stops.tolist(), strict=True))


class ReadAhead:
    """Reads one store for a dataset, and prefetches what will probably be read next."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.remote: RemoteStore | None = None
        if store.is_remote:
            self.remote = RemoteStore(store.location, store.size, store.manifest.count, store.cache)
        # The first index of each prefetched block, with the most recently used block last.
        self._blocks: dict[int, bool] = {}
        self._announced = 0  # how many reads of the last batch are still to come

    def before_batch(self, indices: Sequence[int], block_size: int, is_planned: bool) -> None:
        """Start to fetch a batch's records, and from a disk the whole blocks that they lie in.

        If the reads are planned, `later` is told what follows, so nothing has to be guessed.
        """
        if self.remote is None:
            self._prefetch_blocks(indices, block_size)
            self.store.prefetch(indices)
            return
        self._announced = len(indices)
        self.store.prefetch(indices)
        self._note_batch(() if is_planned else indices)

    def later(self, indices: NDArray[np.int64]) -> None:
        """Start to fetch records that later batches will read. Any thread may call this."""
        for run in self.remote.runs_of(indices) if self.remote else ():
            self.store.prefetch_range(*run)

    def read(
        self, index: int, names: Sequence[str] | None, cropped: Collection[str]
    ) -> tuple[str, dict[str, Any]]:
        if self.remote is None:
            return self.store.read(index, names, cropped)
        sample = self.store.read(index, names)  # It is read whole, so that no decoder waits.
        if self._announced > 0:
            self._announced -= 1
        else:
            self._guesses.note(index)
        return sample

    def read_batch(
        self,
        indices: NDArray[np.int64],
        arrays: Mapping[str, NDArray[Any]],
        block_size: int,
        is_planned: bool,
    ) -> set[Outline] | None:
        """Do the work of `before_batch`, and that of `Store.read_batch`."""
        if self.remote is None:
            if block_size > 1:
                self._prefetch_blocks(
                    np.unique(indices - indices % block_size).tolist(), block_size
                )
            return self.store.read_batch(indices, arrays)
        outlines = self.store.read_batch(indices, arrays)
        self._note_batch(() if is_planned else indices.tolist())
        return outlines

    @cached_property
    def _guesses(self) -> "_Guesses":
        assert self.remote is not None
        return _Guesses(self.store, self.remote.sample_bytes, self.remote.cache_limit())

    def _note_batch(self, unplanned: Sequence[int]) -> None:
        assert self.remote is not None
        guesses = self._guesses
        RemoteUse.cache_limit = min(guesses.limit, RemoteUse.cache_limit or guesses.limit)
        RemoteUse.sample_bytes = self.remote.sample_bytes
        for index in unplanned:
            guesses.note(index)

    def _prefetch_blocks(self, indices: Sequence[int], block_size: int) -> None:
        starts = {index - index % block_size for index in indices} if block_size > 1 else ()
        for start in sorted(starts):
            if self._blocks.pop(start, None) is None:
                self.store.prefetch_range(start, start + block_size)
            self._blocks[start] = True
        while len(self._blocks) > _MOST_BLOCKS_REMEMBERED:
            self._blocks.pop(next(iter(self._blocks)), None)


class _Guesses:
    """Follows the two patterns. What it prefetches grows with the reads that have shown them."""

    def __init__(self, store: Store, sample_bytes: float, limit: int) -> None:
        self._store, self.limit = store, limit
        self._region = math.ceil(_REGION / sample_bytes)  # in samples
        # Several processes and ranks may be at different places.
        self._longest_reach = int(min(_LONGEST_REACH, limit / 8) / sample_bytes)
        self._last = self._ascending = self._reached = 0
        self._may_fill = store.size <= limit
        self._reads = 0
        self._seen: set[int] = set()  # regions, as are the following
        self._filled: set[int] = set()
        self._lowest, self._highest, self._next = store.manifest.count, 0, 0

    def note(self, index: int) -> None:
        step, self._last = index - self._last, index
        if step < 0:
            self._ascending = self._reached = 0
        self._ascending += 0 < step <= self._region
        if self._ascending >= _LEAST_ASCENDING:
            self._go_on_from(index)
        elif self._may_fill:
            self._fill_around(index // self._region)

    def _go_on_from(self, index: int) -> None:
        reach = min(self._longest_reach, 2 * self._region + 8 * self._ascending)
        if 4 * (self._reached - index) < 3 * reach:
            self._store.prefetch_range(max(index, self._reached), index + reach)
            self._reached = index + reach

    def _fill_around(self, region: int) -> None:
        """Prefetch one more region between the lowest and the highest that have been read."""
        self._reads += 1
        self._seen.add(region)
        self._lowest, self._highest = min(self._lowest, region), max(self._highest, region)
        span = self._highest - self._lowest + 1
        if self._reads < _LEAST_SCATTERED or len(self._filled) >= span:
            self._next = region  # So each worker starts somewhere else.
            return
        # A block shuffle comes back to the same regions more often than a full shuffle does.
        if len(self._seen) >= -0.9 * span * math.expm1(-self._reads / span):
            while self._next in self._filled:
                self._next = self._next + 1 if self._next < self._highest else self._lowest
            self._filled.add(self._next)
            self._store.prefetch_range(self._next * self._region, (self._next + 1) * self._region)
