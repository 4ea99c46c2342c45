"""This module decides which worker of a worker group gets which task, and which worker is stuck.

A client is a loader that submits tasks. A pool can have many, and local workers have one. Every
worker belongs to one client. A worker holds the task that it is running and those that wait behind
it, and it takes up one of the group's slots while it holds any. These are the rules:

- The client that has used the least of the workers' time goes next. Its tasks start in the order in
  which they came, except that a repeated attempt goes first.
- A task takes a free slot, with an idle worker of its client or else a new one. If there is none,
  it goes to the client's worker that holds the fewest, and no worker holds more than `depth`. When
  there are several clients, a task is only put behind one that is expected to be brief. A task of
  a bundle (bundles.py) multiplies `depth` by the bundle's size.
- Every process costs memory. So once there are as many workers as slots, a client gets a new one
  only while it has fewer than its share, or for a repeated attempt.
- A pinned task goes only to the worker that it names. That worker is never killed for being slow.
- A repeated attempt has its worker to itself. It therefore never waits behind the attempt that is
  stuck, and if that worker dies too, the task can be blamed.
- A worker that holds a task that is no longer wanted gets no other until it has finished that one.
  If it is stuck on that task while others wait, it is killed.
- A worker has hung when it has spent its task's `hang_timeout` on one sample. The time in which it
  is starting does not count: that is its first sample, and every other step that it does for the
  first time.
- A worker that is blocked gives up its slot until its next task, because it may be waiting for
  another client. So does one that may not be killed, once it has shown no progress for 300 s.
- A worker that would begin with a repeated attempt, or that replaces a dead one, first repeats a
  task that has succeeded. Its start is then over before anybody waits for it.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from zmqloader._wire.messages import ANY_WORKER, LARGEST_BUNDLE, Task

# A worker that has been retired has this long to finish its task and exit.
RETIRED_SECONDS = 2.0
# A worker may be stuck this long on an unwanted task while other tasks wait.
_BLOCKING_SECONDS = 3.0
# While it is starting, it may be stuck this long. An interpreter, too, has this long to start.
_START_SECONDS = 300.0
# A worker's report of its progress may arrive this late.
_REPORT_LAG_SECONDS = 1.0
# A task that takes less is brief. This is also the guess for a client that has finished no task.
_BRIEF_SECONDS = 0.02


@dataclass(slots=True)
class HeldTask:
    """A task that is queued or that a worker holds, under the ticket that its client gave it."""

    task: Task
    wanted: bool = True  # False if nobody waits for its batch


class Assignment(NamedTuple):
    """A task to send to a worker. If the worker's name is new, the worker must be started first."""

    worker: bytes
    task: Task  # It has the dispatcher's own ticket, because a task can be repeated to warm up.


class Stuck(NamedTuple):
    """A worker that must be killed."""

    worker: bytes
    reason: str  # It follows the words "the worker".
    hung: bool  # If this is True, its task may be to blame.


@dataclass(slots=True)
class Worker:
    """The tasks that one worker holds, and when it last made progress."""

    name: bytes
    client: bytes
    id: int
    connected: bool = False
    is_starting: bool = True
    is_warming_up: bool = False
    has_slot: bool = False
    # The keys are the dispatcher's tickets, and the running task comes first.
    held_tasks: dict[int, HeldTask] = field(default_factory=dict)
    started_at: float = 0.0  # when the running task started
    progressed_at: float = 0.0
    retired_at: float = math.inf
    reserved: bool = False  # If True, it gets no more unpinned tasks until it holds none.


@dataclass(slots=True)
class _Client:
    """One client's workers and queued tasks, and how much of the workers' time it has used."""

    size: int = 0  # how many workers it may have
    share: float = math.inf  # see shares.py
    workers: dict[int, Worker] = field(default_factory=dict)  # by id
    queue: deque[HeldTask] = field(default_factory=deque)
    warm_up: Task | None = None  # the last unpinned task that succeeded in this epoch
    seconds_used: float = 0.0  # an estimate of the workers' time that it has used
    task_seconds: float | None = None  # a moving average of how long its tasks take
    is_waiting: bool = False  # whether it is in the dispatcher's heap


class Dispatcher:
    """Queues the clients' tasks, and assigns them to workers by the rules above.

    Call `assign` after every change, and send each worker the tasks that it returns.
    """

    def __init__(self, slots: int, depth: int, new_name: Callable[[], bytes]) -> None:
        self.workers: dict[bytes, Worker] = {}
        self.busy = 0  # how many slots are taken
        self._slots = slots
        self._depth = depth
        self._new_name = new_name
        self._clients: dict[bytes, _Client] = {}
        self._in_epoch: set[bytes] = set()  # the clients that have submitted since they cancelled
        # This heap holds the clients that have queued tasks, as (seconds used, tie breaker, name).
        self._waiting: list[tuple[float, int, bytes]] = []
        self._numbers = itertools.count()  # for tie breakers and tickets
        self._least_seconds_used = 0.0  # the `seconds_used` of the client that went last

    @property
    def has_queued(self) -> bool:
        """False if `assign` is sure to have nothing to do."""
        return bool(self._waiting)

    def allow(self, client_name: bytes, size: int) -> None:
        """Add a client, or change how many workers it may have. With 0, its tasks only queue."""
        self._clients.setdefault(client_name, _Client()).size = size

    def resize(self, client_name: bytes, size: int) -> None:
        """Change the size of a group that has one client. Workers beyond it get no more tasks."""
        self._clients[client_name].size = self._slots = size

    def retire_surplus(self, client_name: bytes, now: float) -> list[bytes]:
        """Retire the idle workers beyond the client's size. They must be told to stop."""
        client = self._clients[client_name]
        idle = [w for w in client.workers.values() if w.id >= client.size and not w.held_tasks]
        for worker in idle:
            worker.retired_at = now
            del client.workers[worker.id]
        return [worker.name for worker in idle]

    def set_share(self, client_name: bytes, share: float) -> None:
        if client := self._clients.get(client_name):
            client.share = share

    def add_worker(self, client_name: bytes, worker_id: int) -> Worker:
        worker = Worker(self._new_name(), client_name, worker_id)
        self.workers[worker.name] = self._clients[client_name].workers[worker_id] = worker
        return worker

    def workers_of(self, client_name: bytes) -> list[Worker]:
        return list(self._clients[client_name].workers.values())

    def connect(self, worker_name: bytes, now: float) -> None:
        """Record that a worker's interpreter has started."""
        worker = self.workers[worker_name]
        worker.connected, worker.progressed_at = True, now

    def remove_worker(self, worker_name: bytes) -> list[Task]:
        """Forget a worker that has exited, and return the wanted tasks that are lost with it."""
        worker = self.workers.pop(worker_name)
        self.busy -= worker.has_slot
        if worker.retired_at < math.inf:
            return []
        client, lost = self._clients[worker.client], list(worker.held_tasks.values())
        del client.workers[worker.id]
        if lost and lost[0].task is client.warm_up:
            client.warm_up = None
        lost += [held for held in client.queue if held.task.worker == worker.id]
        client.queue = deque(held for held in client.queue if held.task.worker != worker.id)
        return [held.task for held in lost if held.wanted]

    def warm_up(self, worker: Worker, now: float) -> list[Assignment]:
        """Have a new worker repeat a task that has succeeded, if any has and a slot is free."""
        task = self._clients[worker.client].warm_up
        if task is None or self.busy >= self._slots:
            return []
        worker.is_warming_up = True
        return [self._assign_to(worker, HeldTask(task, wanted=False), now)]

    def submit(self, client_name: bytes, task: Task) -> None:
        """Queue a task. A repeated attempt goes ahead of the client's first attempts."""
        client = self._clients[client_name]
        self._in_epoch.add(client_name)
        if task.attempt:
            repeats = itertools.takewhile(lambda held: held.task.attempt, client.queue)
            client.queue.insert(sum(1 for _ in repeats), HeldTask(task))
        else:
            client.queue.append(HeldTask(task))
        if not client.is_waiting:
            client.is_waiting = True
            # A client that has been idle does not get that time back at the others' expense.
            client.seconds_used = max(client.seconds_used, self._least_seconds_used)
            heapq.heappush(self._waiting, (client.seconds_used, next(self._numbers), client_name))

    def drop(self, client_name: bytes, ticket: int | None = None) -> None:
        """Withdraw one of a client's tasks, or all of them at the end of its epoch.

        A pinned task is run anyway, because it changes its worker's state, as it would under
        DataLoader.
        """
        client = self._clients[client_name]
        if ticket is None:
            client.warm_up = None
            self._in_epoch.discard(client_name)
        for held in client.queue:
            held.wanted &= ticket not in (None, held.task.ticket)
        client.queue = deque(h for h in client.queue if h.wanted or h.task.worker != ANY_WORKER)
        for worker in client.workers.values():
            for held in worker.held_tasks.values():
                if ticket in (None, held.task.ticket):
                    held.wanted, worker.reserved = False, True

    def remove_client(self, client_name: bytes, now: float) -> list[bytes]:
        """Forget a client, and return its workers, which are retired and must be told to stop.

        Each keeps its slot until it has finished its task or exited.
        """
        self.drop(client_name)
        retired = self._clients.pop(client_name).workers.values()
        self._waiting = [item for item in self._waiting if item[2] != client_name]
        heapq.heapify(self._waiting)
        for worker in retired:
            worker.retired_at = now
        return [worker.name for worker in retired]

    def hear(self, worker_name: bytes, ticket: int, now: float, moved: bool = True) -> HeldTask:
        """Record a worker's message about a task, and return that task.

        `moved` says whether the message shows progress, which restarts the time until a hang.
        """
        worker = self.workers[worker_name]
        if moved:
            worker.progressed_at = now
        return worker.held_tasks[ticket]

    def finish(self, worker_name: bytes, ticket: int, now: float, succeeded: bool = True) -> None:
        """Record that a worker has finished a task, and learn how long the client's tasks take."""
        worker = self.workers[worker_name]
        held = worker.held_tasks.pop(ticket)
        if client := self._clients.get(worker.client):
            took, usual = now - worker.started_at, client.task_seconds
            client.task_seconds = took if usual is None else 0.7 * usual + 0.3 * took
            if succeeded and held.wanted and held.task.worker == ANY_WORKER:
                client.warm_up = held.task
        worker.started_at = worker.progressed_at = now
        worker.is_starting = worker.is_warming_up = False
        if not worker.held_tasks:
            self.busy -= worker.has_slot
            worker.reserved = worker.has_slot = False

    def assign(self, now: float) -> list[Assignment]:
        """Assign as many queued tasks as the slots and the workers have room for."""
        assignments: list[Assignment] = []
        passed_over = []
        while self._waiting:
            _, _, client_name = self._waiting[0]
            client = self._clients[client_name]
            if not client.queue:
                client.is_waiting = False
                heapq.heappop(self._waiting)
            elif assignment := self._assign_next(client_name, client, now):
                assignments.append(assignment)
                self._least_seconds_used = max(self._least_seconds_used, client.seconds_used)
                seconds = self._least_seconds_used + (client.task_seconds or _BRIEF_SECONDS)
                client.seconds_used = seconds
                heapq.heapreplace(self._waiting, (seconds, next(self._numbers), client_name))
            elif client.size and self.busy >= self._slots:
                break  # The next free slot is this client's, so no other may keep one for longer.
            else:
                passed_over.append(heapq.heappop(self._waiting))
        for item in passed_over:
            heapq.heappush(self._waiting, item)
        return assignments

    def silent_workers(self, now: float, seconds: float) -> list[bytes]:
        """Return the workers that have shown no progress on an unpinned task for `seconds`."""
        return [
            worker.name
            for worker in self.workers.values()
            if now - worker.progressed_at > seconds
            and any(held.task.worker == ANY_WORKER for held in worker.held_tasks.values())
        ]

    def free_slot(self, worker_name: bytes) -> None:
        worker = self.workers[worker_name]
        self.busy -= worker.has_slot
        worker.has_slot, worker.reserved = False, True

    def free_stuck_slots(self, now: float) -> None:
        """Take the slot from each worker that has long been stuck and will not be killed for it."""
        for worker in self.workers.values():
            if worker.has_slot and now - worker.progressed_at > _START_SECONDS:
                task = next(iter(worker.held_tasks.values())).task
                if worker.is_starting or task.worker != ANY_WORKER:
                    self.free_slot(worker.name)

    def stuck_workers(self, now: float) -> list[Stuck]:
        return [stuck for worker in self.workers.values() if (stuck := self._judge(worker, now))]

    def count_tasks(self, client_name: bytes) -> int:
        """Return how many of the client's tasks are queued or held, and are still wanted."""
        client = self._clients.get(client_name) or _Client()
        held_tasks = (worker.held_tasks.values() for worker in client.workers.values())
        return sum(held.wanted for held in itertools.chain(client.queue, *held_tasks))

    def _judge(self, worker: Worker, now: float) -> Stuck | None:
        if now - worker.retired_at > RETIRED_SECONDS:
            return Stuck(worker.name, "did not stop when it was told to", False)
        if not worker.held_tasks:
            return None
        running = next(iter(worker.held_tasks.values()))
        if running.task.worker != ANY_WORKER:
            return None
        silence, limit = now - worker.progressed_at, running.task.hang_timeout
        patience = max(limit, _START_SECONDS) if worker.is_starting else _BLOCKING_SECONDS
        if not worker.connected and silence > patience + _REPORT_LAG_SECONDS:
            return Stuck(worker.name, f"hung for {patience:g} s while starting", True)
        if not worker.is_starting and silence > limit + _REPORT_LAG_SECONDS:
            return Stuck(worker.name, f"hung for {limit:g} s (hang_timeout)", True)
        if not running.wanted and silence > patience and self._is_in_the_way(worker):
            return Stuck(worker.name, "was killed, being stuck on a batch that nobody wants", False)
        return None

    def _is_in_the_way(self, worker: Worker) -> bool:
        """Return True if some task waits for this worker, or for its slot."""
        waiting = {name for name, client in self._clients.items() if client.queue and client.size}
        if worker.client in waiting or (waiting and worker.has_slot and self.busy >= self._slots):
            return True
        return any(held.wanted for held in worker.held_tasks.values())

    def _assign_next(self, client_name: bytes, client: _Client, now: float) -> Assignment | None:
        """Assign the first of the client's queued tasks that can be assigned, if any can."""
        if not client.size:
            return None
        if client.queue[0].task.worker != ANY_WORKER:
            return self._assign_pinned(client_name, client, now)
        is_repeat = client.queue[0].task.attempt > 0
        has_slot = self.busy < self._slots
        worker = self._idle_worker(client_name, client, is_repeat) if has_slot else None
        if worker and is_repeat and worker.is_starting and client.warm_up:
            return self.warm_up(worker, now)[0]
        if worker is None and not is_repeat and self._may_queue_at_workers(client):
            fewest = self._depth * min(client.queue[0].task.bundle, LARGEST_BUNDLE)
            for other in client.workers.values():
                count = len(other.held_tasks)
                if 0 < count < fewest and not other.reserved and other.id < client.size:
                    worker, fewest = other, count
        return self._assign_to(worker, client.queue.popleft(), now) if worker else None

    def _assign_pinned(self, client_name: bytes, client: _Client, now: float) -> Assignment | None:
        depth = self._depth if self._may_queue_at_workers(client) else 1
        for position, held in enumerate(client.queue):
            worker = client.workers.get(held.task.worker)
            count = len(worker.held_tasks) if worker else 0
            if not count and self.busy >= self._slots:
                break  # Later tasks must not keep the slot from it, as the loop needs it first.
            if not count or (count < depth and worker and worker.has_slot):
                del client.queue[position]
                worker = worker or self.add_worker(client_name, held.task.worker)
                return self._assign_to(worker, held, now)
        return None

    def _idle_worker(self, client_name: bytes, client: _Client, is_repeat: bool) -> Worker | None:
        """Return an idle worker of the client, which is a new one if need be and if allowed."""
        idle = [w for w in client.workers.values() if not w.held_tasks and w.id < client.size]
        if is_repeat and any(worker.is_warming_up for worker in client.workers.values()):
            return next((worker for worker in idle if not worker.is_starting), None)
        if idle:
            return idle[0]
        if (
            len(self.workers) >= self._slots
            and len(client.workers) >= client.share
            and not is_repeat
        ):
            return None
        unused = next((n for n in range(client.size) if n not in client.workers), None)
        return None if unused is None else self.add_worker(client_name, unused)

    def _may_queue_at_workers(self, client: _Client) -> bool:
        """Return True if a task of this client may wait behind one that a worker is running."""
        is_brief = client.task_seconds is not None and client.task_seconds < _BRIEF_SECONDS
        return is_brief or len(self._in_epoch) <= 1

    def _assign_to(self, worker: Worker, held: HeldTask, now: float) -> Assignment:
        if not worker.held_tasks:
            worker.started_at = worker.progressed_at = now
            worker.has_slot, self.busy = True, self.busy + 1
        worker.held_tasks[ticket := next(self._numbers)] = held
        worker.reserved = worker.reserved or held.task.attempt > 0 or not held.wanted
        return Assignment(worker.name, Task(ticket, *held.task[1:]))
