"""This module keeps the batches that read the same blocks of a remote store on the same host.

Each source has a cache of its own, so every source that makes one of those batches fetches all the
blocks. A turn is a run of batches that shares few blocks with the others. These are the rules:

- Each turn has `width` sources as its homes, and only they get the first attempts at its batches.
  A source that reads the store from its own disk is a home of every turn.
- The turns of all ranks are dealt to the sources in proportion to their workers. Every rank deals
  in the same way, so ranks that move in step use different pools.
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
        self._sizes: dict[Source, int] = {}
        self._dealt: list[Source] = []
        self._homes: dict[int, list[Source]] = {}

    def set_sources(self, sizes: dict[Source, int]) -> None:
        """Say which sources take tasks, in the same order on all ranks, and how large each is."""
        if sizes != self._sizes:
            self._sizes, self._dealt = sizes, deal(sizes)
            for homes in self._homes.values():
                homes[:] = [source for source in homes if source in sizes]

    def of(self, turn: int) -> list[Source]:
        homes = self._homes.setdefault(turn, [])
        slot = (turn * self._ranks + self._rank) * self.width
        while len(homes) < min(self.width, len(self._sizes)):
            if (source := self._dealt[slot % len(self._dealt)]) not in homes:
                homes.append(source)
            slot += 1
        return [*homes, *self.with_own_copy] if self.with_own_copy else homes

    def forget_before(self, turn: int) -> None:
        self._homes = {other: homes for other, homes in self._homes.items() if other >= turn}

    def record_wait(self, seconds: float) -> None:
        """Count time in which the loop had nothing to do but wait for a batch."""
        self._loop_waited += seconds

    def record_batch(self, seconds: float, store_seconds: float) -> None:
        """Count the time that a worker took for a batch, and the part spent reading the store."""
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
