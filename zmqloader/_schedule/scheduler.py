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

from zmqloader._schedule.estimates import Account, Patience

CRASHES = 3
LOSSES = 10
COPIES = 3  # of one batch, in flight at once
_OVERDRAFT = 4  # a source that has proved fast may hold this many times its part of the window
_REVIEW_SECONDS = 0.25

Source = TypeVar("Source", bound=Hashable)
Outcome = TypeVar("Outcome")


@dataclass(slots=True)
class Work:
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


class Flight(NamedTuple):
    source: Any
    account: Account
    work: Work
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
        self._accounts: dict[Source, Account] = {}
        self._waiting: deque[Work] = deque()
        self._in_flight: dict[int, Flight] = {}  # by ticket, oldest first
        self._finished: dict[int, Outcome | Work] = {}  # by batch number, oldest first
        self._patience = Patience()
        self._usual: float | None = None  # what a batch takes, once one has come back
        self._latest_back = -1  # the highest ticket that has finished
        self._next_review = 0.0

    def set_source(self, source: Source, workers: int, share: float, now: float) -> None:
        if account := self._accounts.get(source):
            if account.share == share:
                return
            account.share = share
        else:
            # Ranks that outnumber a new pool's workers must not all try it at once.
            rest = 0 if share >= 1 else self._rng.random()
            self._accounts[source] = Account(workers, share, now, rest)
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
        for ticket in [t for t, flight in self._in_flight.items() if flight.source == source]:
            self._lose(ticket, cause)
        self._accounts.pop(source, None)

    def count_at(self, source: Source) -> int:
        return self._accounts[source].used if source in self._accounts else 0

    def source_of(self, ticket: int) -> Source | None:
        """None unless the ticket is in flight."""
        flight = self._in_flight.get(ticket)
        return flight.source if flight else None

    def flight_of(self, ticket: int) -> Flight:
        return self._in_flight[ticket]

    def patience(self) -> float:
        return self._patience.seconds()

    def has_room(self) -> bool:
        # One batch even without a source, to learn whether there is anything to wait for.
        return self.added - self.taken < (self.window or 1)

    def add(self, indices: bytes, batch: int | None = None) -> None:
        self._waiting.append(Work(self.added, indices, self.added if batch is None else batch))
        self.added += 1

    def add_finished(self, outcome: Outcome) -> None:
        self._finished[self.added] = outcome
        self.added += 1

    def assign(self, now: float) -> list[tuple[Source, int, Work]]:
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
        _, account, work, sent, rounds = self._land(ticket)
        account.learn((now - sent) / rounds, now)
        self._usual = account.seconds
        self._patience.learn(now - sent, bool(work.tickets) and work.tickets[-1] > ticket)
        self._latest_back = max(self._latest_back, ticket)
        for _, loser, _, began, _ in self._settle(work, outcome):
            self._next_review = now
            if loser.heard <= began and loser is not account:  # the whole source, not one worker
                loser.seconds, loser.heard = max(loser.seconds or 0, now - began), now

    def retry(self, ticket: int, cause: str, crashed: bool, now: float) -> None:
        """After a worker's death."""
        if flight := self._in_flight.get(ticket):
            source, account, work, _, _ = flight
            work.attempt += 1
            if crashed:
                account.learn_of_crash(now)
                work.shunned += (source,)
                work.crashes += account.has_delivered or not self._untried(work)
            self._lose(ticket, cause)

    def annotate(self, ticket: int, report: str) -> None:
        if (work := self._in_flight[ticket].work).tickets[0] == ticket:
            work.report = report

    def take(self) -> Outcome | Work | None:
        """A batch that has been given up comes as its Work."""
        number = self.taken if self._in_order else next(iter(self._finished), -1)
        if number not in self._finished:
            return None
        self.taken, self.last_taken = self.taken + 1, number
        return self._finished.pop(number)

    def oldest_in_flight(self) -> Work | None:
        works = (flight.work for flight in self._in_flight.values())
        return min(works, key=lambda work: work.number, default=None)

    def _most_duplicates(self) -> int:
        return max(COPIES - 1, self.window // 2)

    def _size_window(self) -> None:
        workers = sum(self._accounts[source].share for source in self._open)
        self.window = math.ceil(self._prefetch_factor * max(1, workers) - 1e-6) if workers else 0

    def _choose(self, work: Work, now: float) -> tuple[Source, bool] | None:
        """Return the source for the next batch, and whether it is the best one."""
        if self._stateful and self._in_order:
            self._open.rotate(-1)
            return self._open[-1], True
        best = due = None
        soonest = math.inf
        for source in self._untried(work) or self._open:
            account = self._accounts[source]
            if not account.has_room(self._depth(account)):
                continue
            if self._stateful or self._usual is None:
                forecast = account.used / account.share
            else:
                forecast = account.forecast(now, self._usual)
                due = source if due is None and account.is_due_a_try(now, forecast) else due
            if forecast < soonest:
                best, soonest = source, forecast
        if due is not None:
            return due, due == best
        return None if best is None else (best, True)

    def _untried(self, work: Work) -> Collection[Source]:
        return [s for s in self._open if s not in work.shunned] if work.shunned else self._open

    def _depth(self, account: Account) -> int:
        if self._stateful:
            return self._prefetch_factor
        if self._usual is None:
            return 1
        return self._prefetch_factor * (1 if account.seconds is None else _OVERDRAFT)

    def _duplicate_overdue(self, now: float) -> list[tuple[Source, int, Work]]:
        patience, flights = self._patience.seconds(), self._in_flight.values()
        overdue = {f.work.number: f.work for f in flights if now - f.sent > patience}
        duplicates = sum(ticket != f.work.tickets[0] for ticket, f in self._in_flight.items())
        assignments = []
        for _, work in sorted(overdue.items()):
            copies, newest = len(work.tickets), work.tickets[-1]
            overtaken = self._latest_back > work.tickets[0]
            if (
                duplicates < (self._most_duplicates() if overtaken else 1)
                and copies < COPIES
                and now - self._in_flight[newest].sent > patience * copies
                and (source := self._other_source(work, now)) is not None
            ):
                duplicates += 1
                work.attempt += 1
                assignments.append(self._send(work, source, False, now))
        return assignments

    def _other_source(self, work: Work, now: float) -> Source | None:
        holders = [self._in_flight[ticket].source for ticket in work.tickets]
        return min(
            (
                s
                for s in self._untried(work) or self._open
                if self._accounts[s].workers > holders.count(s)
            ),
            key=lambda source: self._accounts[source].forecast(now, self._usual or 0),
            default=None,
        )

    def _send(
        self, work: Work, source: Source, on_merit: bool, now: float
    ) -> tuple[Source, int, Work]:
        ticket, self._next_ticket = self._next_ticket, self._next_ticket + 1
        account = self._accounts[source]
        self._in_flight[ticket] = Flight(source, account, work, now, account.rounds())
        account.send(now, on_merit)
        work.tickets.append(ticket)
        work.sources.append(source)
        return source, ticket, work

    def _land(self, ticket: int) -> Flight:
        flight = self._in_flight.pop(ticket)
        flight.account.used -= 1
        flight.work.tickets.remove(ticket)
        return flight

    def _settle(self, work: Work, outcome: Outcome | Work) -> list[Flight]:
        """Return the attempts that are now void."""
        self._finished[work.number] = outcome
        self.void += [(self._in_flight[ticket].source, ticket) for ticket in work.tickets]
        return [self._land(ticket) for ticket in work.tickets.copy()]

    def _lose(self, ticket: int, cause: str) -> None:
        if ticket not in self._in_flight:  # its batch has just been given up
            return
        source, _, work, _, _ = self._land(ticket)
        self.void.append((source, ticket))
        work.losses += 1
        work.cause, work.report = cause, ""
        if work.crashes >= CRASHES or work.losses >= LOSSES:
            self._settle(work, work)
        elif not work.tickets:
            self._waiting = deque(sorted([work, *self._waiting], key=lambda w: w.number))
