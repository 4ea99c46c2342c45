"""This module keeps the batches that read the same blocks of a remote store on the same host.

Each source has a cache of its own, so every source that makes one of those batches fetches all the
blocks. A turn is a run of batches that shares few blocks with the others. These are the rules:

- Each turn has `width` sources as its homes, and only they get the first attempts at its batches.
  A source that reads the store from its own disk is a home of every turn.
- The pools' workers are lined up and cut into one equal part for each rank, so that a rank uses
  as few pools as can be. Its turns are dealt to its part and its local workers, in proportion.
- A turn keeps its homes while they take tasks. One that has gone is replaced.
- The width is 1 at first. It doubles when the loop has long been waiting for workers that were not
  themselves waiting for the store, while other sources stood idle. It halves again once the loop
  has not waited for a while, and each doubling makes that while longer.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

_HELD_BACK_TICKS, _FIRST_CALM_TICKS = 5, 30
_LITTLE_WAITING = 0.1  # seconds in a tick

Source = TypeVar("Source", bound=Hashable)


def deal(sizes: Mapping[Source, int]) -> list[Source]:
    """Return a list that has each source as often as its size says, spread out evenly."""
    slots = [((slot + 0.5) / size, one) for one, size in sizes.items() for slot in range(size)]
    return [one for _, one in sorted(slots, key=lambda pair: pair[0])]


class Homes(Generic[Source]):
    """The homes of one loader's turns. The width is kept from one epoch to the next."""

    def __init__(self) -> None:
        self.width = 1
        self._held_back = self._calm = 0  # in ticks
        self._calm_needed = _FIRST_CALM_TICKS
        # These are in seconds since the last tick.
        self._loop_waited = self._worked = self._store_waited = 0.0
        self.begin(0, 1)

    def begin(self, rank: int, ranks: int) -> None:
        """Forget the turns and the sources."""
        self.with_own_copy: set[Source] = set()
        self._rank, self._ranks = rank, ranks
        self._pools: dict[Source, int] = {}
        self._sizes: dict[Source, int] = {}  # this rank's part of each, in 1/ranks of a worker
        self._dealt: list[Source] = []
        self._homes: dict[int, list[Source]] = {}

    def set_sources(self, pools: dict[Source, int], local: dict[Source, int]) -> None:
        """Say how many workers each source has. All ranks must list the pools in one order."""
        total, stop, parts = sum(pools.values()), 0, []
        low, high = self._rank * total, (self._rank + 1) * total
        for pool, workers in pools.items():
            start, stop = stop, stop + workers * self._ranks
            parts.append((stop <= low, pool, max(0, min(high, stop) - max(low, start))))
        # The pools after this rank's own come first, so that ranks widen into different ones.
        sizes = {pool: size for _, pool, size in sorted(parts, key=lambda part: part[0])}
        sizes = {source: workers * self._ranks for source, workers in local.items()} | sizes
        self._pools, self._sizes, self._dealt = pools, sizes, deal(sizes)
        self.with_own_copy &= sizes.keys()
        for homes in self._homes.values():
            homes[:] = [source for source in homes if source in sizes]

    def weight_at(self, pool: Source) -> float:
        """Return this rank's part of a pool, as a multiple of an equal part for every rank."""
        return max(1.0, self._sizes[pool] / self._pools[pool]) if pool in self._pools else 1.0

    def of(self, turn: int) -> list[Source]:
        homes = self._homes.setdefault(turn, [])
        if len(homes) < (width := min(self.width, len(self._sizes))):
            slot = (turn + self._rank) * self.width % len(self._dealt)
            in_turn = [*homes, *self._dealt[slot:], *self._dealt[:slot], *self._sizes]
            homes[:] = list(dict.fromkeys(in_turn))[:width]
        return [*homes, *self.with_own_copy] if self.with_own_copy else homes

    def forget_before(self, turn: int) -> None:
        self._homes = {other: homes for other, homes in self._homes.items() if other >= turn}

    def record_wait(self, seconds: float) -> None:
        """Count time in which the loop had nothing to do but wait for a batch."""
        self._loop_waited += seconds

    def record_batch(self, seconds: float, store_seconds: float) -> None:
        """Count the time that a worker took for a batch, and the part spent on a server."""
        self._worked += seconds
        self._store_waited += store_seconds

    def tick(self, idle: Iterable[Source]) -> None:
        """Adapt the width. Call this once a second, with the sources that have next to no work."""
        waits = self._loop_waited > _LITTLE_WAITING
        # Another host would have to fetch the same blocks, so it is no help against a slow server.
        is_working = self._store_waited < self._worked / 2
        if not (waits and any(source in self._sizes for source in idle)):
            self._held_back = max(0, self._held_back - 1)
        elif self._worked:
            self._held_back = max(0, self._held_back + (1 if is_working else -1))
        self._calm = 0 if waits else self._calm + 1
        self._loop_waited = self._worked = self._store_waited = 0.0
        if self._held_back >= _HELD_BACK_TICKS and self.width < len(self._sizes):
            self.width, self._held_back = 2 * self.width, 0
            self._calm_needed *= 2
        elif self._calm >= self._calm_needed and self.width > 1:
            self.width, self._calm = self.width // 2, 0
