"""Decides which batches are in flight, and where. It has no socket, clock or thread.

The rules:
- The window is `prefetch_factor` batches for each worker. A batch counts against it from the
  moment that it is added until the training loop takes it.
- A batch goes to the source that has the fewest in flight for each of its workers.
- Until an epoch's first batch is back, each worker gets only one. A second would compete with the
  first for CPU and fresh memory, while the loop waits.
- Each attempt at a batch has a new ticket. News of any ticket that is not in flight is ignored,
  so a batch is delivered once and two attempts never mix.
- A batch whose worker dies is tried again, up to ATTEMPTS times in all.

When workers have a state of their own, each is a source, and they get their whole share at once.
If order is kept too, they take strict turns, as DataLoader's do.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

ATTEMPTS = 3

Source = TypeVar("Source", bound=Hashable)
Outcome = TypeVar("Outcome")


class Work(NamedTuple):
    number: int
    indices: bytes
    attempt: int = 0


@dataclass(slots=True)
class _Account:
    workers: int
    used: int = 0


class Scheduler(Generic[Source, Outcome]):
    def __init__(self, prefetch_factor: int, in_order: bool, stateful: bool = False) -> None:
        self.window = 0
        self.added = 0
        self.taken = 0
        self._prefetch_factor = prefetch_factor
        self._depth = self._first_depth = prefetch_factor if stateful else 1
        self._in_order = in_order
        self._by_turns = stateful and in_order
        self._open: deque[Source] = deque()  # the sources that take work, whose turn is next first
        self._accounts: dict[Source, _Account] = {}
        self._waiting: deque[Work] = deque()
        self._in_flight: dict[int, tuple[Source, Work]] = {}  # by ticket
        self._finished: dict[int, Outcome] = {}  # by batch number, oldest first
        self._next_ticket = 0

    def reset(self) -> None:
        """Forget the epoch and the sources. Tickets go on, as old replies may still come."""
        self.window = self.added = self.taken = 0
        self._depth = self._first_depth
        self._accounts.clear()
        self._open.clear()
        self._waiting.clear()
        self._in_flight.clear()
        self._finished.clear()

    def add_source(self, source: Source, workers: int) -> None:
        if source not in self._accounts:
            self._accounts[source] = _Account(workers)
            self._open.append(source)
            self.window += workers * self._prefetch_factor

    def remove_source(self, source: Source) -> list[int]:
        """Its batches wait for another source. Return their void tickets."""
        self._retire(source)
        self._accounts.pop(source, None)
        tickets = [ticket for ticket, (held_by, _) in self._in_flight.items() if held_by == source]
        self._requeue([self._in_flight.pop(ticket)[1] for ticket in tickets])
        return tickets

    def retire_source_of(self, ticket: int) -> None:
        """It gets no more work, but still answers for what it has."""
        self._retire(self._in_flight[ticket][0])

    def has_room(self) -> bool:
        # One batch even without a source, to learn whether there is anything to wait for.
        return self.added - self.taken < (self.window or 1)

    def add(self, indices: bytes) -> None:
        self._waiting.append(Work(self.added, indices))
        self.added += 1

    def add_finished(self, outcome: Outcome) -> None:
        self._finished[self.added] = outcome
        self.added += 1

    def assign(self) -> list[tuple[Source, int, Work]]:
        assignments = []
        choose = self._next_in_turn if self._by_turns else self._least_used
        while self._waiting and self._open and (source := choose()) is not None:
            work = self._waiting.popleft()
            self._accounts[source].used += 1
            self._in_flight[self._next_ticket] = source, work
            assignments.append((source, self._next_ticket, work))
            self._next_ticket += 1
        return assignments

    def expects(self, ticket: int) -> bool:
        return ticket in self._in_flight

    def finish(self, ticket: int, outcome: Outcome) -> None:
        if ticket in self._in_flight:
            self._finished[self._land(ticket).number] = outcome
            self._depth = self._prefetch_factor

    def retry(self, ticket: int) -> Work | None:
        """After a worker's death. Work with no attempts left is returned, for you to finish."""
        if ticket not in self._in_flight:
            return None
        work = self._in_flight[ticket][1]
        if work.attempt + 1 >= ATTEMPTS:
            return work
        self._requeue([self._land(ticket)._replace(attempt=work.attempt + 1)])
        return None

    def take(self) -> Outcome | None:
        number = self.taken if self._in_order else next(iter(self._finished), -1)
        if number not in self._finished:
            return None
        self.taken += 1
        return self._finished.pop(number)

    def oldest_in_flight(self) -> tuple[Source, Work] | None:
        return min(self._in_flight.values(), key=lambda flight: flight[1].number, default=None)

    def _land(self, ticket: int) -> Work:
        source, work = self._in_flight.pop(ticket)
        self._accounts[source].used -= 1
        return work

    def _requeue(self, works: list[Work]) -> None:
        self._waiting = deque(sorted([*works, *self._waiting]))

    def _retire(self, source: Source) -> None:
        if source in self._open:
            self._open.remove(source)
            self.window -= self._accounts[source].workers * self._prefetch_factor

    def _next_in_turn(self) -> Source:
        self._open.rotate(-1)
        return self._open[-1]

    def _least_used(self) -> Source | None:
        best, smallest = None, float(self._depth)
        for source in self._open:
            account = self._accounts[source]
            if (share := account.used / account.workers) < smallest:
                best, smallest = source, share
        return best
