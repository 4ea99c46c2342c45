"""This module decides which batches a loader asks for, and which source makes each of them.

A source is a pool or the local worker group. A ticket is the number of one attempt at a batch. An
attempt is open until it finishes, is lost or is withdrawn. These are the rules:

- The window is `prefetch_factor` batches for each worker that the loader may count on. A batch
  counts against it from the moment that it is added until the loop takes it.
- While batches are small and quick, the window is `bundle` times as wide (bundles.py). A batch that
  proves large after all is postponed until the usual window reaches it. So are all that are beyond
  it once a batch is overdue, or else workers could be stuck on those and none be left for that one.
- A batch goes to the source that would return it soonest. A source that seems too slow gets one now
  and then, to learn whether it still is.
- If a batch has homes (homes.py), only they are considered. While they are full, later batches may
  go to their own homes. Homes count for nothing if the batch has crashed a worker or is overdue, if
  they have proved far slower than another source, or while the first batch is long in coming.
- Until an epoch's first batch is back, each worker gets only one. A second would compete with the
  first for CPU and fresh memory while the loop waits.
- The first attempt at a batch to finish wins, and the others are withdrawn. A reply to an attempt
  that is not open is ignored, so a batch is delivered once and attempts never mix.
- An overdue batch is also given to another worker if a batch that was sent after it has come back.
  If none has, everything may be slow, so only one batch at a time is duplicated.
- A lost batch is tried again until it has crashed MAX_CRASHES workers or been lost MAX_LOSSES
  times. It is not sent again to a source where it has crashed, unless no other is left.
- A source that has never delivered a batch may itself be broken. A crash there does not count
  against the batch while there is another source to try.

Workers are stateful under `seeding="worker"` or with an IterableDataset. Each worker is then a
source of its own, it gets its whole part of the window at once, and nothing is duplicated. If order
is kept too, the workers get batches round-robin, as DataLoader's do.
"""

import math
import random
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from zmqloader._schedule.estimates import DuplicateDelay, SpeedEstimate

MAX_CRASHES = 3
MAX_LOSSES = 10
_MOST_ATTEMPTS_AT_ONCE = 3  # for one batch
# A source that has proved fast may hold this many times its part of the window.
_FAST_SOURCE_FACTOR = 4
_OVERDUE_CHECK_SECONDS = 0.25
_FIRST_BATCH_SECONDS = 5.0  # for which the homes of an epoch's first batches are trusted

Source = TypeVar("Source", bound=Hashable)
Outcome = TypeVar("Outcome")


@dataclass(slots=True)
class PendingBatch:
    """A batch that has been added to the window and has not come back yet."""

    number: int  # its position in the order of adding, from 0
    indices: bytes  # pickled
    batch: int  # its number in the epoch, which differs from `number` if the epoch was resumed
    bundle: int = 1  # the size of a bundle when it was added
    attempt: int = 0  # Task.attempt for its next task: the deaths and duplicates that it has had
    crashes: int = 0
    losses: int = 0
    cause: str = ""  # why it was last lost
    report: str = ""  # what the worker that has had it longest is doing
    waits_for_store: bool = False  # whether that worker is waiting for a store's server
    is_postponed: bool = False
    crashed_sources: tuple[Hashable, ...] = ()  # where it has crashed a worker
    tickets: list[int] = field(default_factory=list)  # of its open attempts, oldest first
    sources: list[Any] = field(default_factory=list)  # of all its attempts, ended ones too


class Attempt(NamedTuple):
    """One open attempt at a batch: where it was sent, and when."""

    source: Any
    estimate: SpeedEstimate
    pending: PendingBatch
    sent_at: float
    queue_factor: float  # what `estimate.queue_factor()` gave when the task was sent


class Scheduler(Generic[Source, Outcome]):
    """Keeps one loader's window, and assigns its batches to sources by the rules above.

    The caller adds batches while there is room, sends the tasks that `assign` returns, and reports
    each reply to `finish` or `retry`. `take` then returns each batch's outcome, which is whatever
    the caller gave to `finish`.
    """

    def __init__(
        self,
        prefetch_factor: int,
        in_order: bool,
        stateful: bool = False,
        rng: random.Random | None = None,
    ) -> None:
        self.withdrawn: list[tuple[Source, int]] = []  # attempts that the caller must withdraw
        self.homes_of: Callable[[PendingBatch], Collection[Source]] | None = None
        self._prefetch_factor = prefetch_factor
        self._in_order = in_order
        self._stateful = stateful
        self._rng = rng or random.Random()
        self._next_ticket = 0
        self.reset()

    def reset(self) -> None:
        """Forget the epoch and the sources.

        Tickets do not start from 0 again, because replies to the old ones may still arrive.
        """
        # `added` and `taken` count batches. `last_taken` is the `number` of the last one taken.
        self.window = self.added = self.taken = self.last_taken = 0
        self.bundle = 1  # the caller sets this
        self.withdrawn.clear()
        # These sources take new tasks. In round-robin use, the first gets the next one.
        self._sources: deque[Source] = deque()
        self._estimates: dict[Source, SpeedEstimate] = {}
        self._waiting: deque[PendingBatch] = deque()  # the batches that have no open attempt
        self._attempts: dict[int, Attempt] = {}  # the open ones, by ticket, oldest first
        # By `PendingBatch.number`, oldest first.
        self._finished: dict[int, Outcome | PendingBatch] = {}
        self._duplicate_delay = DuplicateDelay()
        self._usual_seconds: float | None = None  # `batch_seconds` of the last source to deliver
        self._newest_finished_ticket = -1
        self._next_overdue_check = 0.0

    def set_source(self, source: Source, workers: int, share: float, now: float) -> None:
        """Add a source, or update the loader's share of its workers."""
        if estimate := self._estimates.get(source):
            if estimate.share == share:
                return
            estimate.workers, estimate.share = workers, share
        else:
            # Ranks that outnumber a new pool's workers must not all try it at once.
            backoff = 0 if share >= 1 else self._rng.random()
            self._estimates[source] = SpeedEstimate(workers, share, now, backoff)
            # A tie goes to the first source. Each rank has its own order, so that ranks spread out.
            last = len(self._sources)
            self._sources.insert(last if self._stateful else self._rng.randint(0, last), source)
        self._size_window()

    def retire(self, source: Source) -> None:
        """Give a source no more tasks. Its open attempts can still finish."""
        if source in self._sources:
            self._sources.remove(source)
            self._size_window()

    def remove_source(self, source: Source, cause: str) -> None:
        """Forget a source that has gone, and count its open attempts as lost."""
        self.retire(source)
        for ticket in [t for t, attempt in self._attempts.items() if attempt.source == source]:
            self._lose_attempt(ticket, cause)
        self._estimates.pop(source, None)

    @property
    def sources(self) -> list[Source]:
        """The sources that take new tasks."""
        return list(self._sources)

    def count_at(self, source: Source) -> int:
        """Return the number of open attempts at a source."""
        return self._estimates[source].open_tasks if source in self._estimates else 0

    def source_of(self, ticket: int) -> Source | None:
        """Return the source that an attempt was sent to, or None if the attempt is not open."""
        attempt = self._attempts.get(ticket)
        return attempt.source if attempt else None

    def attempt_of(self, ticket: int) -> Attempt:
        return self._attempts[ticket]

    def duplicate_delay(self) -> float:
        """Return the number of seconds after which a batch is overdue."""
        return self._duplicate_delay.seconds()

    def has_room(self) -> bool:
        """Return True if the window has room for another batch."""
        # Even without a source one batch fits, to learn whether there is anything to wait for.
        return self.added - self.taken < (self.window * self.bundle or 1)

    def has_room_for_bundle(self) -> bool:
        """Return True if it is time to fill the window."""
        return self.added - self.taken + self.bundle <= (self.window * self.bundle or 1)

    @property
    def has_unsent(self) -> bool:
        return bool(self._waiting)

    def add(self, indices: bytes, batch: int | None = None) -> None:
        """Add a batch to the window. `batch` is its number in the epoch."""
        number = self.added if batch is None else batch
        self._waiting.append(PendingBatch(self.added, indices, number, self.bundle))
        self.added += 1

    def add_finished(self, outcome: Outcome) -> None:
        """Add an outcome that needs no worker, such as the sampler's error, in a batch's place."""
        self._finished[self.added] = outcome
        self.added += 1

    def assign(self, now: float) -> list[tuple[Source, int, PendingBatch]]:
        """Start the attempts that can start now, and return the source, ticket and batch of each.

        Call this after every change, and about once a second so that overdue batches are noticed.
        """
        assignments, passed_over = [], []
        while self._waiting and self._sources:
            if self._waiting[0].is_postponed and self._is_early(self._waiting[0]):
                break
            if choice := self._choose_source(self._waiting[0], now):
                assignments.append(self._start_attempt(self._waiting.popleft(), *choice, now))
            elif self.homes_of and self._usual_seconds is not None:
                passed_over.append(self._waiting.popleft())
            else:
                break
        self._waiting.extendleft(reversed(passed_over))
        if now >= self._next_overdue_check and not self._stateful:
            self._next_overdue_check = now + _OVERDUE_CHECK_SECONDS
            assignments += self._duplicate_overdue(now)
        return assignments

    def finish(self, ticket: int, outcome: Outcome, now: float) -> None:
        """Record an attempt's outcome, and withdraw the other attempts at the same batch."""
        if ticket not in self._attempts:
            return
        _, estimate, pending, sent_at, queue_factor = self._end_attempt(ticket)
        estimate.record_batch((now - sent_at) / queue_factor, now)
        self._usual_seconds = estimate.batch_seconds
        self._duplicate_delay.record_batch(
            now - sent_at, bool(pending.tickets) and pending.tickets[-1] > ticket
        )
        self._newest_finished_ticket = max(self._newest_finished_ticket, ticket)
        for _, slower, _, slower_sent_at, _ in self._end_batch(pending, outcome):
            self._next_overdue_check = now
            # If another source has returned nothing since, all of it is slow, not just one worker.
            if slower.heard_at <= slower_sent_at and slower is not estimate:
                slower.batch_seconds = max(slower.batch_seconds or 0, now - slower_sent_at)
                slower.heard_at = now

    def retry(self, ticket: int, cause: str, crashed: bool, now: float) -> None:
        """Record that an attempt's worker has died. The batch is tried again or given up."""
        if attempt := self._attempts.get(ticket):
            source, estimate, pending, _, _ = attempt
            pending.attempt += 1
            if crashed:
                estimate.record_crash(now)
                pending.crashed_sources += (source,)
                pending.crashes += estimate.has_delivered or not self._sources_to_try(pending)
            self._lose_attempt(ticket, cause)

    def postpone_if_early(self, ticket: int) -> bool:
        """Withdraw a bundled attempt if it is beyond the usual window, and return True if so."""
        source, _, pending, _, _ = self._attempts[ticket]
        if pending.bundle == 1 or not self._is_early(pending):
            return False
        self._end_attempt(ticket)
        self.withdrawn.append((source, ticket))
        pending.is_postponed = True
        self._queue_again(pending)
        return True

    def renew(self, source: Source, now: float) -> dict[int, tuple[int, PendingBatch]]:
        """Replace each open attempt at a source with a new one there, for a new stateful worker.

        The result has the new ticket and the batch for each old ticket, oldest first.
        """
        old = [ticket for ticket, attempt in self._attempts.items() if attempt.source == source]
        return {
            ticket: self._start_attempt(self._end_attempt(ticket).pending, source, True, now)[1:]
            for ticket in old
        }

    def record_progress(self, ticket: int, report: str, waits_for_store: bool = False) -> None:
        """Keep a worker's description of a slow attempt, if that is the batch's oldest open one."""
        if (pending := self._attempts[ticket].pending).tickets[0] == ticket:
            pending.report, pending.waits_for_store = report, waits_for_store

    def take(self) -> Outcome | PendingBatch | None:
        """Return the next outcome for the loop, or None if it is not ready.

        For a batch that has been given up, the outcome is its PendingBatch.
        """
        number = self.taken if self._in_order else next(iter(self._finished), -1)
        if number not in self._finished:
            return None
        self.taken, self.last_taken = self.taken + 1, number
        return self._finished.pop(number)

    def oldest_in_flight(self) -> PendingBatch | None:
        """Return the earliest batch that has an open attempt, if there is one."""
        pending_batches = (attempt.pending for attempt in self._attempts.values())
        return min(pending_batches, key=lambda pending: pending.number, default=None)

    def _is_early(self, pending: PendingBatch) -> bool:
        return pending.number >= self.taken + max(1, self.window)

    def _most_duplicates(self) -> int:
        return max(_MOST_ATTEMPTS_AT_ONCE - 1, self.window // 2)

    def _size_window(self) -> None:
        workers = sum(self._estimates[source].share for source in self._sources)
        self.window = math.ceil(self._prefetch_factor * max(1, workers) - 1e-6) if workers else 0

    def _choose_source(self, pending: PendingBatch, now: float) -> tuple[Source, bool] | None:
        """Return a source for the batch and whether it is the best one, or None if all are full."""
        if self._stateful and self._in_order:
            self._sources.rotate(-1)
            return self._sources[-1], True
        if pending.bundle > 1 and len(self._sources) == 1:  # There is nothing to compare.
            estimate = self._estimates[only := self._sources[0]]
            fits = estimate.has_room(self._tasks_per_worker(estimate, pending.bundle))
            return (only, True) if fits else None
        best = to_probe = None
        soonest = math.inf
        homes = self._usable_homes(pending, now) if self.homes_of else ()
        for source in homes or self._sources_to_try(pending) or self._sources:
            estimate = self._estimates[source]
            has_room = estimate.has_room_alone if homes else estimate.has_room
            if not has_room(self._tasks_per_worker(estimate, pending.bundle)):
                continue
            if self._stateful or self._usual_seconds is None:
                forecast = estimate.open_tasks / estimate.share
            else:
                forecast = estimate.forecast(now, self._usual_seconds)
                if to_probe is None and estimate.is_due_a_probe(now, forecast):
                    to_probe = source
            if forecast < soonest:
                best, soonest = source, forecast
        if to_probe is not None:
            return to_probe, to_probe == best
        return None if best is None else (best, True)

    def _usable_homes(self, pending: PendingBatch, now: float) -> list[Source]:
        if self.homes_of is None or pending.crashed_sources:
            return []
        oldest = next(iter(self._attempts.values()), None)
        if self._usual_seconds is None and oldest and now - oldest.sent_at > _FIRST_BATCH_SECONDS:
            return []
        estimates = self._estimates
        return [
            home
            for home in self.homes_of(pending)
            if not estimates[home].is_far_slower_than_any(estimates.values())
        ]

    def _sources_to_try(self, pending: PendingBatch) -> Collection[Source]:
        """Return the sources at which the batch has not crashed a worker."""
        return (
            [source for source in self._sources if source not in pending.crashed_sources]
            if pending.crashed_sources
            else self._sources
        )

    def _tasks_per_worker(self, estimate: SpeedEstimate, bundle: int) -> int:
        """Return how many open tasks a source may have for each worker in the share."""
        if self._stateful:
            return self._prefetch_factor
        if self._usual_seconds is None:
            return 1
        return self._prefetch_factor * (
            1 if estimate.batch_seconds is None else _FAST_SOURCE_FACTOR * bundle
        )

    def _duplicate_overdue(self, now: float) -> list[tuple[Source, int, PendingBatch]]:
        """Start another attempt at each overdue batch that the rules allow one for."""
        delay, attempts = self._duplicate_delay.seconds(), self._attempts.values()
        overdue = {
            attempt.pending.number: attempt.pending
            for attempt in attempts
            if now - attempt.sent_at > delay
        }
        if overdue:
            for ticket in list(self._attempts):
                self.postpone_if_early(ticket)
            overdue = {number: pending for number, pending in overdue.items() if pending.tickets}
        duplicates = sum(
            ticket != attempt.pending.tickets[0] for ticket, attempt in self._attempts.items()
        )
        assignments = []
        for _, pending in sorted(overdue.items()):
            attempt_count, newest = len(pending.tickets), pending.tickets[-1]
            overtaken = self._newest_finished_ticket > pending.tickets[0]
            if (
                duplicates < (self._most_duplicates() if overtaken else 1)
                and attempt_count < _MOST_ATTEMPTS_AT_ONCE
                and now - self._attempts[newest].sent_at > delay * attempt_count
                and (source := self._source_for_duplicate(pending, now)) is not None
            ):
                duplicates += 1
                pending.attempt += 1
                assignments.append(self._start_attempt(pending, source, False, now))
        return assignments

    def _source_for_duplicate(self, pending: PendingBatch, now: float) -> Source | None:
        """Return the quickest source that has a worker that is not already making this batch."""
        busy_sources = [self._attempts[ticket].source for ticket in pending.tickets]
        return min(
            (
                source
                for source in self._sources_to_try(pending) or self._sources
                if self._estimates[source].workers > busy_sources.count(source)
            ),
            key=lambda source: self._estimates[source].forecast(now, self._usual_seconds or 0),
            default=None,
        )

    def _start_attempt(
        self, pending: PendingBatch, source: Source, is_best: bool, now: float
    ) -> tuple[Source, int, PendingBatch]:
        ticket, self._next_ticket = self._next_ticket, self._next_ticket + 1
        estimate = self._estimates[source]
        self._attempts[ticket] = Attempt(source, estimate, pending, now, estimate.queue_factor())
        estimate.record_task(now, is_best)
        pending.tickets.append(ticket)
        pending.sources.append(source)
        return source, ticket, pending

    def _end_attempt(self, ticket: int) -> Attempt:
        attempt = self._attempts.pop(ticket)
        attempt.estimate.open_tasks -= 1
        attempt.pending.tickets.remove(ticket)
        return attempt

    def _end_batch(self, pending: PendingBatch, outcome: Outcome | PendingBatch) -> list[Attempt]:
        """Store the batch's outcome. Withdraw its open attempts, and return them."""
        self._finished[pending.number] = outcome
        self.withdrawn += [(self._attempts[ticket].source, ticket) for ticket in pending.tickets]
        return [self._end_attempt(ticket) for ticket in pending.tickets.copy()]

    def _lose_attempt(self, ticket: int, cause: str) -> None:
        """End a lost attempt. Give its batch up, or queue it again if it has no other attempt."""
        if ticket not in self._attempts:  # Its batch has just been given up.
            return
        source, _, pending, _, _ = self._end_attempt(ticket)
        self.withdrawn.append((source, ticket))
        pending.losses += 1
        pending.cause, pending.report, pending.waits_for_store = cause, "", False
        if pending.crashes >= MAX_CRASHES or pending.losses >= MAX_LOSSES:
            self._end_batch(pending, pending)
        else:
            self._queue_again(pending)

    def _queue_again(self, pending: PendingBatch) -> None:
        if not pending.tickets:
            self._waiting = deque(sorted([pending, *self._waiting], key=lambda batch: batch.number))
