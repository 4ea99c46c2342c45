"""Places the workers that have their own state, and decides whether a lost one can be replaced.

Under `seeding="worker"` and with an IterableDataset, a batch depends on everything that its worker
did before. So each task is pinned to one worker, which is local or on one pool. A new worker can
take a lost one's place in two cases:

- The lost one had made nothing yet, so the new one starts in the same way.
- It was reading a stream that has `state_dict`. The new one goes on after the last batch that came.
  If the state is known to be incomplete, the new one reads up to there from the epoch's start.
"""

import logging
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from zmqloader._base.clock import AwakeClock
from zmqloader._base.errors import PoolError
from zmqloader._fetch.job import Job, StreamNews, StreamPosition
from zmqloader._fetch.stream.parts import has_incomplete_state
from zmqloader._fetch.stream.tracker import StreamTracker
from zmqloader._schedule.homes import deal
from zmqloader._schedule.scheduler import MAX_CRASHES, MAX_LOSSES, PendingBatch, Scheduler
from zmqloader._store.records import deserialize
from zmqloader._trainer.engine.receiver import IncomingBatch, Receiver
from zmqloader._wire.messages import Exhausted, Report, read_report

logger = logging.getLogger("zmqloader")

Pool = TypeVar("Pool")

_STREAM_REMEDY = (
    "No other worker can take its place, because the IterableDataset's position is not known. Give "
    "the dataset state_dict() and load_state_dict(), and a new worker will go on where it stopped."
)
_SEEDING_REMEDY = (
    "Under seeding='worker' no other worker can take its place. With seeding='batch', or "
    "`zmqloader run --seeding batch`, any worker can make any batch."
)


@dataclass
class PinnedWorker:
    """One worker, where it runs, and how a new one would start in its place."""

    id: int
    has_state: bool  # its stream is known to have a state, even if that is incomplete
    tracker: StreamTracker | None = None  # None for a map-style dataset
    has_history: bool = False  # a new worker without a state would make other batches
    place: Any = None  # the local worker group or a pool's connection, or None if it has none yet
    is_started: bool = False  # whether its place has been sent a task for it
    is_finished: bool = False  # whether its stream has run out in this epoch
    unsent: list[tuple[int, PendingBatch]] = field(default_factory=list)  # with their tickets
    cause: str = ""  # why it was lost, until a new one has been started
    is_loss_logged: bool = False
    crashes: int = 0  # since its last batch
    losses: int = 0

    @property
    def position(self) -> StreamPosition:
        """Where a new worker would start."""
        return self.tracker.position if self.tracker else StreamPosition()

    @property
    def is_replaceable(self) -> bool:
        # In place of a state that cannot be saved, there is a sentence that says why.
        if self.position.state and isinstance(deserialize(self.position.state), str):
            return False
        return self.has_state or not self.has_history

    def record(self, report: Report | None) -> None:
        """Note the worker's next batch. `report` is None if it raised an error."""
        self.crashes, self.losses, self.has_history = 0, 0, True
        if self.tracker:
            self.tracker.record(report)
            if report is not None:
                self.is_finished = report.ran_out
                self.has_state |= not StreamNews.of(report).digest

    def lose(self, cause: str, crashed: bool) -> None:
        self.place, self.is_started, self.cause = None, False, cause
        self.is_loss_logged = False
        if self.tracker:
            self.tracker.forget_open_tasks()
        elif crashed:  # A new one would only crash in the same way.
            self.has_history = True
        self.crashes += crashed
        self.losses += 1

    def check_replaceable(self) -> None:
        """Raise PoolError if the worker has been lost, and no other can make its batches."""
        if not self.cause:
            return
        if self.crashes >= MAX_CRASHES or self.losses >= MAX_LOSSES:
            raise PoolError(
                f"zmqloader lost worker {self.id} {self.losses} times without getting a batch from "
                f"it. The last time, {self.cause}"
            )
        if not self.is_replaceable:
            remedy = _STREAM_REMEDY if self.tracker else _SEEDING_REMEDY
            raise PoolError(f"zmqloader lost worker {self.id}: {self.cause}\n{remedy}")

    def start(self) -> bytes:
        """Count the worker's next task, and return its `start` field."""
        if self.tracker:
            self.tracker.count_task()
        if self.is_started:
            return b""
        if self.cause and not self.is_loss_logged:
            how = "from its last state_dict()"
            if not self.position.state:
                how = "from the beginning, and catches up"
            cause = self.cause.partition(". Its stack")[0].rstrip(".")
            logger.warning("zmqloader lost worker %d: %s. A new one starts %s", self.id, cause, how)
        self.is_started, self.cause = True, ""
        return pickle.dumps(self.position)


class PinnedWorkers:
    """A loader's pinned workers. Each is a source for the scheduler, which knows it by its id."""

    def __init__(
        self, scheduler: Scheduler[Any, Any], receiver: Receiver, clock: AwakeClock
    ) -> None:
        self.workers: list[PinnedWorker] = []  # by id
        self._scheduler, self._receiver, self._clock = scheduler, receiver, clock

    @property
    def wait_for_a_place(self) -> bool:
        return any(worker.unsent for worker in self.workers)

    def at(self, place: object) -> list[PinnedWorker]:
        return [worker for worker in self.workers if worker.place is place]

    def begin(self, job: Job, count: int, first: int, trackers: Sequence[StreamTracker]) -> None:
        """Start an epoch with new workers, unless there are persistent ones.

        `trackers` is empty unless the dataset is iterable.
        """
        if not self.workers:
            is_incomplete = job.iterable and has_incomplete_state(job.dataset)
            self.workers = [PinnedWorker(n, is_incomplete) for n in range(count)]
        for worker in self.workers:
            worker.tracker = trackers[worker.id] if trackers else None
            worker.has_history |= worker.is_started
            worker.is_finished, worker.unsent = False, []
        for offset in range(count):
            self._scheduler.set_source((first + offset) % count, 1, 1, self._clock.now())

    def send_tasks(self, choose_place: Callable[[int], Any], submit: Callable[..., None]) -> None:
        """Call `submit` for each unsent task whose worker has a place, or can be given one."""
        for worker in self.workers:
            if worker.unsent and worker.place is None and worker.is_finished:
                while worker.unsent:  # It was lost with nothing left to make.
                    ticket, _ = worker.unsent.pop()
                    self._scheduler.retire(worker.id)
                    self._scheduler.finish(ticket, Exhausted(ticket), self._clock.now())
            elif worker.unsent and worker.place is None:
                worker.check_replaceable()
                worker.place = choose_place(worker.id)
            while worker.unsent and worker.place is not None:
                submit(worker.place, *worker.unsent.pop(0), worker.id, worker.start())

    def record(self, worker_id: int, outcome: object) -> None:
        """Note how a worker's task has ended."""
        worker = self.workers[worker_id]
        if isinstance(outcome, Exhausted):
            worker.is_finished = True
            if worker.tracker:
                worker.tracker.record_end(outcome.next_origin)
            self._scheduler.retire(worker_id)
        else:
            worker.record(
                read_report(outcome.result) if isinstance(outcome, IncomingBatch) else None
            )

    def lose(self, worker: PinnedWorker, cause: str, crashed: bool = False) -> None:
        """Take back a worker's tasks, which `send_tasks` then gives to a new one if it can."""
        worker.lose(cause, crashed)
        renewed = self._scheduler.renew(worker.id, self._clock.now())
        worker.unsent = list(renewed.values())
        for old_ticket in renewed:
            self._receiver.forget(old_ticket)


def choose_pool(number: int, sizes: Mapping[Pool, int]) -> Pool:
    """Return the pool for a run's `number`-th worker, counted over all its ranks.

    Each pool gets workers in proportion to its size. All ranks must list the pools in one order.
    """
    slots = deal(sizes)
    return slots[number % len(slots)]


def choose_pool_by_rank(number: int, total: int, sizes: Mapping[Pool, int]) -> Pool:
    """Do the same for a run of `total` workers, but keep each rank's on as few pools as can be."""
    slots = [pool for pool, size in sizes.items() for _ in range(size)]
    return slots[int((number + 0.5) / total * len(slots))]
