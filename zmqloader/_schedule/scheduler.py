"""Decides which batches are in flight, and where. It has no socket, clock or thread.

The rules:
- The window is `prefetch_factor` batches for each worker that we may count on. A batch counts
  against it from the moment that it is added until the training loop takes it.
- A batch goes to the source that would return it soonest. A source that is passed over gets one
  now and then, to learn whether it is still slow.
- Until an epoch's first batch is back, each worker gets only one. A second would compete with the
  first for CPU and fresh memory, while the loop waits.
- Each attempt at a batch has a new ticket. The first to finish wins and voids the others. News of
  a ticket that is not in flight is ignored, so a batch is delivered once and attempts never mix.
- An overdue batch is also given to another worker, if a batch that was sent after it has come
  back. If none has, everything may be slow, so only one batch at a time is duplicated.
- A lost batch is tried again, until it has crashed CRASHES workers or been lost LOSSES times. It
  shuns a source where it has crashed, and is not blamed by one that has never delivered, as long as
  there is another to try.

When workers have a state of their own, each is a source, they get their whole share at once, and
nothing is duplicated. If order is kept too, they take strict turns, as DataLoader's do.
"""

import math
import random
from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from zmqloader._schedule.estimates import DuplicateDelay, SpeedEstimate

CRASHES = 3
LOSSES = 10
COPIES = 3  # of one batch, in flight at once
_OVERDRAFT = 4  # a source that has proved fast may hold this many times its part of the window
_REVIEW_SECONDS = 0.25

Source = TypeVar("Source", bound=Hashable)
Outcome = TypeVar("Outcome")


@dataclass(slots=True)
class PendingBatch:
    number: int  # in the order of adding
    indices: bytes
    batch: int  # its number in the epoch, which a resumed one does not count from 0
    attempt: int = 0  # how often a worker has died on it or kept it waiting
    crashes: int = 0
    losses: int = 0
    cause: str = ""  # of the last loss
    report: str = ""  # from the worker that has had it longest
    shunned: tuple[Hashable, ...] = ()
    tickets: list[int] = field(default_factory=list)  # in flight, oldest first
    sources: list[Any] = field(default_factory=list)  # of every attempt


class Attempt(NamedTuple):
    source: Any
    estimate: SpeedEstimate
    pending: PendingBatch
    sent: float
    rounds: float


class Scheduler(Generic[Source, Outcome]):
    def __init__(
        self,
        prefetch_factor: int,
        in_order: bool,
        stateful: bool = False,
        rng: random.Random | None = None,
    ) -> None:
        self.void: list[tuple[Source, int]] = []  # tickets that the caller should withdraw
        self._prefetch_factor = prefetch_factor
        self._in_order = in_order
        self._stateful = stateful
        self._rng = rng or random.Random()
        self._next_ticket = 0
        self.reset()

    def reset(self) -> None:
        """Forget the epoch and the sources. Tickets go on, as old replies may still come."""
        self.window = self.added = self.taken = self.last_taken = 0
        self.void.clear()
        self._open: deque[Source] = deque()  # the sources that take work, whose turn is next first
        self._estimates: dict[Source, SpeedEstimate] = {}
        self._waiting: deque[PendingBatch] = deque()
        self._in_flight: dict[int, Attempt] = {}  # by ticket, oldest first
        self._finished: dict[int, Outcome | PendingBatch] = {}  # by batch number, oldest first
        self._duplicate_delay = DuplicateDelay()
        self._usual: float | None = None  # what a batch takes, once one has come back
        self._latest_back = -1  # the highest ticket that has finished
        self._next_review = 0.0

    def set_source(self, source: Source, workers: int, share: float, now: float) -> None:
        if estimate := self._estimates.get(source):
            if estimate.share == share:
                return
            estimate.share = share
        else:
            # Ranks that outnumber a new pool's workers must not all try it at once.
            rest = 0 if share >= 1 else self._rng.random()
            self._estimates[source] = SpeedEstimate(workers, share, now, rest)
            # Ties go to the first, and so that ranks spread out, each has an order of its own.
            last = len(self._open)
            self._open.insert(last if self._stateful else self._rng.randint(0, last), source)
        self._size_window()

    def retire(self, source: Source) -> None:
        """It gets no more work, but still answers for what it has."""
        if source in self._open:
            self._open.remove(source)
            self._size_window()

    def remove_source(self, source: Source, cause: str) -> None:
        self.retire(source)
        for ticket in [t for t, attempt in self._in_flight.items() if attempt.source == source]:
            self._lose(ticket, cause)
        self._estimates.pop(source, None)

    def count_at(self, source: Source) -> int:
        return self._estimates[source].used if source in self._estimates else 0

    def source_of(self, ticket: int) -> Source | None:
        """None unless the ticket is in flight."""
        attempt = self._in_flight.get(ticket)
        return attempt.source if attempt else None

    def attempt_of(self, ticket: int) -> Attempt:
        return self._in_flight[ticket]

    def duplicate_delay(self) -> float:
        return self._duplicate_delay.seconds()

    def has_room(self) -> bool:
        # One batch even without a source, to learn whether there is anything to wait for.
        return self.added - self.taken < (self.window or 1)

    def add(self, indices: bytes, batch: int | None = None) -> None:
        self._waiting.append(
            PendingBatch(self.added, indices, self.added if batch is None else batch)
        )
        self.added += 1

    def add_finished(self, outcome: Outcome) -> None:
        self._finished[self.added] = outcome
        self.added += 1

    def assign(self, now: float) -> list[tuple[Source, int, PendingBatch]]:
        """Call after every change, and about once a second."""
        assignments = []
        while self._waiting and self._open and (choice := self._choose(self._waiting[0], now)):
            assignments.append(self._send(self._waiting.popleft(), *choice, now))
        if now >= self._next_review and not self._stateful:
            self._next_review = now + _REVIEW_SECONDS
            assignments += self._duplicate_overdue(now)
        return assignments

    def finish(self, ticket: int, outcome: Outcome, now: float) -> None:
        if ticket not in self._in_flight:
            return
        _, estimate, pending, sent, rounds = self._land(ticket)
        estimate.learn((now - sent) / rounds, now)
        self._usual = estimate.seconds
        self._duplicate_delay.learn(
            now - sent, bool(pending.tickets) and pending.tickets[-1] > ticket
        )
        self._latest_back = max(self._latest_back, ticket)
        for _, loser, _, began, _ in self._settle(pending, outcome):
            self._next_review = now
            if loser.heard <= began and loser is not estimate:  # the whole source, not one worker
                loser.seconds, loser.heard = max(loser.seconds or 0, now - began), now

    def retry(self, ticket: int, cause: str, crashed: bool, now: float) -> None:
        """After a worker's death."""
        if attempt := self._in_flight.get(ticket):
            source, estimate, pending, _, _ = attempt
            pending.attempt += 1
            if crashed:
                estimate.learn_of_crash(now)
                pending.shunned += (source,)
                pending.crashes += estimate.has_delivered or not self._untried(pending)
            self._lose(ticket, cause)

    def annotate(self, ticket: int, report: str) -> None:
        if (pending := self._in_flight[ticket].pending).tickets[0] == ticket:
            pending.report = report

    def take(self) -> Outcome | PendingBatch | None:
        """A batch that has been given up comes as its Work."""
        number = self.taken if self._in_order else next(iter(self._finished), -1)
        if number not in self._finished:
            return None
        self.taken, self.last_taken = self.taken + 1, number
        return self._finished.pop(number)

    def oldest_in_flight(self) -> PendingBatch | None:
        pending_batches = (attempt.pending for attempt in self._in_flight.values())
        return min(pending_batches, key=lambda pending: pending.number, default=None)

    def _most_duplicates(self) -> int:
        return max(COPIES - 1, self.window // 2)

    def _size_window(self) -> None:
        workers = sum(self._estimates[source].share for source in self._open)
        self.window = math.ceil(self._prefetch_factor * max(1, workers) - 1e-6) if workers else 0

    def _choose(self, pending: PendingBatch, now: float) -> tuple[Source, bool] | None:
        """Return the source for the next batch, and whether it is the best one."""
        if self._stateful and self._in_order:
            self._open.rotate(-1)
            return self._open[-1], True
        best = due = None
        soonest = math.inf
        for source in self._untried(pending) or self._open:
            estimate = self._estimates[source]
            if not estimate.has_room(self._depth(estimate)):
                continue
            if self._stateful or self._usual is None:
                forecast = estimate.used / estimate.share
            else:
                forecast = estimate.forecast(now, self._usual)
                due = source if due is None and estimate.is_due_a_try(now, forecast) else due
            if forecast < soonest:
                best, soonest = source, forecast
        if due is not None:
            return due, due == best
        return None if best is None else (best, True)

    def _untried(self, pending: PendingBatch) -> Collection[Source]:
        return (
            [s for s in self._open if s not in pending.shunned] if pending.shunned else self._open
        )

    def _depth(self, estimate: SpeedEstimate) -> int:
        if self._stateful:
            return self._prefetch_factor
        if self._usual is None:
            return 1
        return self._prefetch_factor * (1 if estimate.seconds is None else _OVERDRAFT)

    def _duplicate_overdue(self, now: float) -> list[tuple[Source, int, PendingBatch]]:
        delay, attempts = self._duplicate_delay.seconds(), self._in_flight.values()
        overdue = {f.pending.number: f.pending for f in attempts if now - f.sent > delay}
        duplicates = sum(ticket != f.pending.tickets[0] for ticket, f in self._in_flight.items())
        assignments = []
        for _, pending in sorted(overdue.items()):
            copies, newest = len(pending.tickets), pending.tickets[-1]
            overtaken = self._latest_back > pending.tickets[0]
            if (
                duplicates < (self._most_duplicates() if overtaken else 1)
                and copies < COPIES
                and now - self._in_flight[newest].sent > delay * copies
                and (source := self._other_source(pending, now)) is not None
            ):
                duplicates += 1
                pending.attempt += 1
                assignments.append(self._send(pending, source, False, now))
        return assignments

    def _other_source(self, pending: PendingBatch, now: float) -> Source | None:
        holders = [self._in_flight[ticket].source for ticket in pending.tickets]
        return min(
            (
                s
                for s in self._untried(pending) or self._open
                if self._estimates[s].workers > holders.count(s)
            ),
            key=lambda source: self._estimates[source].forecast(now, self._usual or 0),
            default=None,
        )

    def _send(
        self, pending: PendingBatch, source: Source, on_merit: bool, now: float
    ) -> tuple[Source, int, PendingBatch]:
        ticket, self._next_ticket = self._next_ticket, self._next_ticket + 1
        estimate = self._estimates[source]
        self._in_flight[ticket] = Attempt(source, estimate, pending, now, estimate.rounds())
        estimate.send(now, on_merit)
        pending.tickets.append(ticket)
        pending.sources.append(source)
        return source, ticket, pending

    def _land(self, ticket: int) -> Attempt:
        attempt = self._in_flight.pop(ticket)
        attempt.estimate.used -= 1
        attempt.pending.tickets.remove(ticket)
        return attempt

    def _settle(self, pending: PendingBatch, outcome: Outcome | PendingBatch) -> list[Attempt]:
        """Return the attempts that are now void."""
        self._finished[pending.number] = outcome
        self.void += [(self._in_flight[ticket].source, ticket) for ticket in pending.tickets]
        return [self._land(ticket) for ticket in pending.tickets.copy()]

    def _lose(self, ticket: int, cause: str) -> None:
        if ticket not in self._in_flight:  # its batch has just been given up
            return
        source, _, pending, _, _ = self._land(ticket)
        self.void.append((source, ticket))
        pending.losses += 1
        pending.cause, pending.report = cause, ""
        if pending.crashes >= CRASHES or pending.losses >= LOSSES:
            self._settle(pending, pending)
        elif not pending.tickets:
            self._waiting = deque(sorted([pending, *self._waiting], key=lambda w: w.number))
