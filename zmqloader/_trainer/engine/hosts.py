"""Carries out an epoch's plan on the local workers and the pools, each of which is a host."""

import math
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from zmqloader._client.job_connection import JobConnection
from zmqloader._schedule.homes import Homes
from zmqloader._schedule.scheduler import PendingBatch, Scheduler
from zmqloader._trainer.ahead.plan import Plan
from zmqloader._wire.messages import Ahead, Report
from zmqloader._workers.local import CLIENT, LocalWorkers

Place: TypeAlias = LocalWorkers | JobConnection

_MOSTLY_IDLE = 0.75  # of a host's workers


class Hosts:
    """Gives each batch its homes, and tells each host what to fetch next."""

    def __init__(self, scheduler: Scheduler[Any, Any], stateful: bool) -> None:
        self.homes: Homes[Place] = Homes()
        self.plan: Plan | None = None
        self._scheduler, self._stateful = scheduler, stateful
        # A pool may read from a server what is no URL here. The plan is then made late.
        self._make_plan: Callable[[float], Plan | None] | None = None
        self._limits: dict[Place, int] = {}  # of the caches of those that have made a batch
        self._unchecked: list[tuple[Place, Report]] = []  # the first report of each
        self._places: list[Place] = []
        self._pool_workers = 0
        self._interval = 1  # in batches
        self._told_at: object = None  # the conditions under which the hosts were last told

    def begin(self, make_plan: Callable[[float], Plan | None]) -> None:
        """Start an epoch. The function takes the `sample_bytes` of a report, or 0."""
        self._limits, self._unchecked = {}, []
        self._follow(make_plan(0))
        self._make_plan = None if self.plan else make_plan

    def end(self) -> None:
        self._make_plan = None
        self._follow(None)

    def set_places(self, places: list[Place]) -> None:
        """Say which hosts make this loader's batches now."""
        if self.plan is not None and places != self._places:
            pools = [place for place in places if isinstance(place, JobConnection)]
            sizes: dict[Place, int] = {
                pool: pool.workers for pool in sorted(pools, key=lambda pool: pool.target.address)
            }
            self._places, self._pool_workers = places, sum(sizes.values())
            self.homes.set_sources(
                sizes, {p: p.size for p in places if isinstance(p, LocalWorkers)}
            )

    def weight_at(self, pool: JobConnection) -> float:
        """Return the `weight` of a Pong."""
        return self.homes.weight_at(pool) if self._scheduler.homes_of else 1.0

    def record(self, place: Place, report: Report) -> None:
        if self._limits.get(place) != report.cache_limit:
            self._limits[place], self._told_at = report.cache_limit, None
            self._unchecked.append((place, report))
        self.homes.record_batch(report.loading + report.collating, report.fetching)
        if report.cache_limit:
            self.homes.with_own_copy.discard(place)
        elif self.plan and self.plan.is_all_remote and place in self._places:
            self.homes.with_own_copy.add(place)

    def act_on_reports(self) -> None:
        """Warn if the order does not suit a host's cache. Call this on the loop's thread."""
        while self._unchecked:
            place, report = self._unchecked.pop()
            if self._make_plan and report.cache_limit:
                make_plan, self._make_plan = self._make_plan, None
                self._follow(make_plan(report.sample_bytes))
            if self.plan:
                self.plan.check(report.cache_limit, self._ranks_at(place))

    def tick(self) -> None:
        if self._scheduler.homes_of is not None:
            self.homes.tick(filter(self._is_idle, self._places))
            assert self.plan is not None
            self.homes.forget_before(self.plan.turn_of(self._scheduler.taken) - 1)

    def send_what_is_due(self) -> None:
        scheduler = self._scheduler
        conditions = scheduler.taken // self._interval, self.homes.width, self._places
        if self.plan is None or conditions == self._told_at:
            return
        self._told_at = conditions
        # A host that has made no batch yet probably has a cache like the others'.
        usual = min(filter(None, self._limits.values()), default=0)
        self._interval = self.plan.interval(usual / self.plan.ranks)
        batches = range(scheduler.taken, scheduler.taken + scheduler.window)
        homes_of = None if self._stateful else self.homes.of
        for place in self._places:
            room = self._limits.get(place, usual) / self._ranks_at(place)
            if room and (runs := self.plan.due(place, room, batches, homes_of)):
                if isinstance(place, JobConnection):
                    place.send_if_joined(Ahead(runs))
                else:
                    place.read_ahead(CLIENT, Ahead(runs))

    def _follow(self, plan: Plan | None) -> None:
        self.plan, self._told_at, self._places = plan, None, []
        self.homes.begin(*((plan.rank, plan.ranks) if plan else (0, 1)))
        has_turns = plan and plan.route and not self._stateful
        self._scheduler.homes_of = self._homes_of if has_turns else None

    def _homes_of(self, pending: PendingBatch) -> Collection[Place]:
        assert self.plan is not None
        return self.homes.of(self.plan.turn_of(pending.number))

    def _ranks_at(self, place: Place) -> int:
        """Return how many ranks use a host's cache at a time."""
        assert self.plan is not None
        if isinstance(place, LocalWorkers):
            return self.plan.local_ranks
        part = min(1, self.homes.width * place.workers / max(place.workers, self._pool_workers))
        return math.ceil(self.plan.ranks * part)

    def _is_idle(self, place: Place) -> bool:
        if self._scheduler.count_at(place):
            return False
        return isinstance(place, LocalWorkers) or place.idle >= _MOSTLY_IDLE * place.workers
