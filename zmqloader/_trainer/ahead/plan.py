"""Divides an epoch into turns, and says which samples each host should fetch next.

A host is anything that has a cache: a pool, the local workers, or this process. Nothing is fetched
ahead until the epoch's first batch is there, so that it has the network to itself.
"""

import math
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from itertools import chain, count
from typing import Any, TypeVar

from zmqloader._fetch.stores import StoreMap
from zmqloader._trainer.ahead.advice import warn_once
from zmqloader._trainer.ahead.footprint import Footprint, measure
from zmqloader._trainer.ahead.route import Route
from zmqloader._trainer.ranks import local_ranks

_USUAL_REACH = 256 << 20  # bytes, unless a window is larger or the cache is smaller
_MOST_BLOCKS_AT_ONCE = 1024
_TURN_PER_BORDER = 20  # A turn has this many times the bytes that it shares with the next.

T = TypeVar("T")


class Plan:
    """The plan for one rank's epoch over remote stores. Batches count from the iteration's first.

    Without a route, it only has the warning to give.
    """

    def __init__(
        self, footprint: Footprint, route: Route | None, batch_size: int, rank: int, ranks: int
    ) -> None:
        self.route, self.rank, self.ranks = route, rank, ranks
        self.is_all_remote = footprint.is_all_remote
        self._footprint, self._batch_size = footprint, batch_size
        # The step up to which each host has been told, in each turn.
        self._told: dict[tuple[Hashable, int], int] = {}
        self._checked: set[int] = set()  # cache limits
        if route:
            self._step_bytes = footprint.of_steps(1, route.block_size)
            self._turn = self._turn_length(route)

    @property
    def local_ranks(self) -> int:
        """How many ranks share this machine's cache."""
        return min(self.ranks, local_ranks(self.ranks))

    def check(self, limit: int, ranks: int) -> None:
        """Warn if the order does not suit a cache that this many ranks share."""
        if limit and self.rank == 0 and limit not in self._checked:
            self._checked.add(limit)
            warn_once(self._footprint, self.route, limit, ranks)

    def turn_of(self, batch: int) -> int:
        """Return the turn that has most of a batch's samples."""
        assert self.route is not None
        return (self.route.first + batch * self._batch_size + self._batch_size // 2) // self._turn

    def due(
        self,
        host: Hashable,
        room: float,
        batches: range,
        homes_of: Callable[[int], Collection[Hashable]] | None = None,
    ) -> list[int]:
        """Return the starts and stops of the runs that a host should now be told to fetch.

        It has `room` bytes of cache for this rank. `batches` are those that are being made.
        """
        if (route := self.route) is None:
            return []
        step = route.first + batches.start * self._batch_size
        reach = self._reach(route, room, len(batches) * self._batch_size)
        begun, end = step - step % route.window, min(route.end, step + reach)
        turns = range(begun // self._turn, -(-end // self._turn) if reach else 0)
        runs = []
        for turn in turns:
            if homes_of is None or host in homes_of(turn):
                start = max(begun, self._told.get((host, turn), turn * self._turn))
                last = min(route.end, (turn + 1) * self._turn)
                stop = min(end, last, start + _MOST_BLOCKS_AT_ONCE * (route.block_size or reach))
                if start < stop and (stop == last or stop - start >= reach / 8):
                    runs += route.runs(start, stop)
                    self._told[host, turn] = stop
        if runs:
            self._told = {key: told for key, told in self._told.items() if key[1] >= turns.start}
        return list(chain.from_iterable(runs))

    def interval(self, room: float) -> int:
        """Return for how many batches it is not worth asking again what is due."""
        reach = self._reach(self.route, room, 0) if self.route else 0
        return max(1, reach // 16 // self._batch_size)

    def in_this_process(self, stores: StoreMap) -> Callable[[T], T]:
        """Return a function that passes on one item for each batch, and reads ahead of them."""
        limit = self._footprint.store.cache_limit()
        self.check(limit, self.local_ranks)
        room, numbers = limit / self.local_ranks, count()
        interval = self.interval(room)

        def pass_on(item: T) -> T:
            if (batch := next(numbers)) and (batch - 1) % interval == 0:
                stores.later(self.due(None, room, range(batch, batch + 1)))
            return item

        return pass_on

    def _reach(self, route: Route, room: float, in_flight: int) -> int:
        """Return how many steps ahead of the loop a host may fetch."""
        wanted = in_flight + max(1.5 * route.window, _USUAL_REACH / self._step_bytes)
        if self._footprint.total <= room:
            return int(wanted)
        if self._footprint.is_unsorted:
            return 0
        # The open window must stay in the cache, which keeps at most half of itself for later.
        steps = room / self._step_bytes
        return max(0, int(min(wanted, steps / 2, steps - 1.25 * route.window)))

    def _turn_length(self, route: Route) -> int:
        """Return a whole number of windows, in steps."""
        window, edge = route.window * self._step_bytes, self._footprint.store.edge_bytes
        # The batch on a border has a few samples of the other turn, each in a block of its own.
        strays = min(window, self._batch_size / 4 * (edge + self._footprint.own))
        shared = edge + (strays if route.is_aligned else window)
        return route.window * math.ceil(_TURN_PER_BORDER * shared / window)


def make_plan(
    stores: StoreMap,
    dataset: Any,
    find_route: Callable[[], Route | None],
    is_shuffled: bool,
    batch_size: int,
    place: tuple[int, int],
    sample_bytes: float = 0,
) -> Plan | None:
    """Return the plan, or None if the dataset has no remote store or the order is not known.

    `is_shuffled` is True for a full shuffle. `place` has the rank and the world size.
    `sample_bytes` is as in `StoreMap.remote_stores`.
    """
    with suppress(Exception):  # What is wrong with the dataset will show when it is read.
        if (remote := stores.remote_stores(sample_bytes)) and (
            (route := find_route()) or is_shuffled
        ):
            footprint = measure(stores, remote, len(dataset), route)
            return footprint and Plan(footprint, route, batch_size, *place)
    return None
