"""This module decides which worker of a worker group gets which task, and which worker is stuck.

A client is a loader that submits tasks. A pool can have many, and local workers have one. A worker
holds the task that it is running and those that wait behind it. These are the rules:

- The client that has used the least of the workers' time goes next. Its tasks start in the order in
  which they came, except that a repeated attempt goes first.
- A task goes to the worker that holds the fewest, and no worker holds more than `depth`. When there
  are several clients, a task is only put behind one that is expected to be brief.
- A repeated attempt has its worker to itself. It therefore never waits behind the attempt that is
  stuck, and if that worker dies too, the task can be blamed.
- A worker that holds a task that is no longer wanted gets no other until it has finished that one.
  If it is stuck on that task while others wait, it is killed.
- A worker has hung when it has spent its task's `hang_timeout` on one sample. It gets longer to
  start its interpreter, which can be slow on a busy machine.
"""

import heapq
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from zmqloader._wire.messages import Task

# A worker has this long to finish the task of a client that has gone.
ABANDONED_SECONDS = 1.5
# A worker may be stuck this long on an unwanted task while other tasks wait.
_BLOCKING_SECONDS = 3.0
# A worker's report of its progress may arrive this late.
_REPORT_LAG_SECONDS = 1.0
# A task that takes less is brief. This is also the guess for a client that has finished no task.
_BRIEF_SECONDS = 0.02
# A worker has at least this long to start.
_START_SECONDS = 300.0


@dataclass(slots=True)
class HeldTask:
    """A task that a worker holds, under the ticket that its client gave it."""

    client: bytes
    task: Task
    wanted: bool = True  # False if nobody waits for its batch
    killable: bool = False  # whether its worker may be killed for keeping other tasks waiting
    abandoned_at: float = math.inf  # when its client went away


class Assignment(NamedTuple):
    """A task to send to a worker."""

    worker: bytes
    task: Task  # It has the dispatcher's own ticket, because two clients can use the same one.


@dataclass(slots=True)
class _Client:
    """One client's queued tasks, and how much of the workers' time it has used."""

    queue: deque[Task] = field(default_factory=deque)
    seconds_used: float = 0.0  # an estimate of the workers' time that it has used
    task_seconds: float | None = None  # a moving average of how long its tasks take
    is_waiting: bool = False  # whether it is in the dispatcher's heap


@dataclass(slots=True)
class _Worker:
    """The tasks that one worker holds, and when it last made progress."""

    connected: bool
    # The keys are the dispatcher's tickets, and the running task comes first.
    held_tasks: dict[int, HeldTask] = field(default_factory=dict)
    started_at: float = 0.0  # when the running task started
    progressed_at: float = 0.0
    has_finished_a_task: bool = False  # Until it has, it may be busy with a slow start.
    reserved: bool = False  # If True, it gets no more tasks until it holds none.


class Dispatcher:
    """Queues the clients' tasks, and assigns them to workers by the rules above.

    Call `assign` after every change, and send each worker the tasks that it returns.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._clients: dict[bytes, _Client] = {}
        self._workers: dict[bytes, _Worker] = {}
        # This heap holds the clients that have queued tasks, as (seconds used, tie breaker, name).
        self._waiting: list[tuple[float, int, bytes]] = []
        self._tie_breakers = itertools.count()
        self._tickets = itertools.count()
        self._least_seconds_used = 0.0  # the `seconds_used` of the client that went last

    def add_worker(self, worker_name: bytes, connected: bool = True) -> None:
        self._workers[worker_name] = _Worker(connected)

    def connect(self, worker_name: bytes, now: float) -> None:
        """Record that a worker has finished starting. The time until it has hung starts again."""
        worker = self._workers[worker_name]
        worker.connected, worker.progressed_at = True, now

    def remove_worker(self, worker_name: bytes) -> list[HeldTask]:
        """Forget a worker that has died, and return the tasks that it held."""
        return list(self._workers.pop(worker_name).held_tasks.values())

    def submit(self, client_name: bytes, task: Task) -> None:
        """Queue a task. A repeated attempt goes ahead of the client's first attempts."""
        client = self._clients.get(client_name) or self._clients.setdefault(client_name, _Client())
        if task.attempt:
            repeats = sum(1 for _ in itertools.takewhile(lambda t: t.attempt, client.queue))
            client.queue.insert(repeats, task)
        else:
            client.queue.append(task)
        if not client.is_waiting:
            client.is_waiting = True
            # A client that has been idle does not get that time back at the others' expense.
            client.seconds_used = max(client.seconds_used, self._least_seconds_used)
            heapq.heappush(
                self._waiting, (client.seconds_used, next(self._tie_breakers), client_name)
            )

    def drop(self, client_name: bytes, ticket: int) -> None:
        """Remove one task from the queue, or mark it as unwanted if a worker holds it."""
        if client := self._clients.get(client_name):
            client.queue = deque(task for task in client.queue if task.ticket != ticket)
        for worker, held in self._tasks_held_for(client_name):
            if held.task.ticket == ticket:
                held.wanted, held.killable = False, worker.has_finished_a_task
                worker.reserved = True

    def cancel(self, client_name: bytes, abandoned_at: float = math.inf) -> None:
        """Drop all of a client's tasks. Pass the time as `abandoned_at` if it has gone for good."""
        if self._clients.pop(client_name, None):
            self._waiting = [item for item in self._waiting if item[2] != client_name]
            heapq.heapify(self._waiting)
        for worker, held in self._tasks_held_for(client_name):
            held.wanted, held.killable, worker.reserved = False, True, True
            held.abandoned_at = min(held.abandoned_at, abandoned_at)

    def hear(self, worker_name: bytes, ticket: int, now: float, moved: bool = True) -> HeldTask:
        """Record a worker's message about a task, and return that task.

        `moved` says whether the message shows progress, which restarts the time until a hang.
        """
        worker = self._workers[worker_name]
        if moved:
            worker.progressed_at = now
        return worker.held_tasks[ticket]

    def finish(self, worker_name: bytes, ticket: int, now: float) -> None:
        """Record that a worker has finished a task, and learn how long the client's tasks take."""
        worker = self._workers[worker_name]
        if client := self._clients.get(worker.held_tasks.pop(ticket).client):
            took = now - worker.started_at
            client.task_seconds = (
                took if client.task_seconds is None else 0.7 * client.task_seconds + 0.3 * took
            )
        worker.started_at = worker.progressed_at = now
        worker.has_finished_a_task = True
        worker.reserved = worker.reserved and bool(worker.held_tasks)

    def assign(self, now: float) -> list[Assignment]:
        """Assign as many queued tasks as the workers have room for."""
        assignments = []
        while self._waiting:
            seconds_used, _, client_name = self._waiting[0]
            client = self._clients[client_name]
            if client.queue:
                depth = 1 if client.queue[0].attempt else self._depth
                worker_name = self._least_loaded_worker(below=depth)
                if worker_name is None:
                    break
                held = HeldTask(client_name, client.queue.popleft())
                assignments.append(self.assign_to(worker_name, held, now))
                self._least_seconds_used = seconds_used
                client.seconds_used += client.task_seconds or _BRIEF_SECONDS
            if client.queue:
                heapq.heapreplace(
                    self._waiting, (client.seconds_used, next(self._tie_breakers), client_name)
                )
            else:
                client.is_waiting = False
                heapq.heappop(self._waiting)
        return assignments

    def assign_to(self, worker_name: bytes, held: HeldTask, now: float) -> Assignment:
        """Assign a task to this worker, however many it holds already.

        `assign` uses this, and so does a caller whose task only this worker can do.
        """
        worker, ticket = self._workers[worker_name], next(self._tickets)
        if not worker.held_tasks:
            worker.started_at = worker.progressed_at = now
        worker.held_tasks[ticket] = held
        worker.reserved = worker.reserved or held.task.attempt > 0 or not held.wanted
        return Assignment(worker_name, Task(ticket, *held.task[1:]))

    def silent_workers(self, now: float, seconds: float) -> list[bytes]:
        """Return the workers that hold a task and have shown no progress for `seconds`."""
        return [
            name
            for name, worker in self._workers.items()
            if worker.held_tasks and now - worker.progressed_at > seconds
        ]

    def stuck_workers(self, now: float) -> list[tuple[bytes, str]]:
        """Return the workers to kill, each with a reason that follows the words "the worker".

        The worker group recognises a hang by the reason's first word, "hung".
        """
        stuck = []
        for name, worker in self._workers.items():
            if not worker.held_tasks:
                continue
            running, *behind = worker.held_tasks.values()
            is_needed = self._waiting or any(held.wanted for held in behind)
            limit = max(running.task.hang_timeout, 0 if worker.connected else _START_SECONDS)
            if now - worker.progressed_at > limit + _REPORT_LAG_SECONDS:
                where = "(hang_timeout)" if worker.connected else "while starting"
                stuck.append((name, f"hung for {limit:g} s {where}"))
            elif now - max(worker.started_at, running.abandoned_at) > ABANDONED_SECONDS or (
                running.killable and is_needed and now - worker.progressed_at > _BLOCKING_SECONDS
            ):
                stuck.append((name, "was killed, being stuck on a batch that nobody wants"))
        return stuck

    def count_busy(self) -> int:
        return sum(bool(worker.held_tasks) for worker in self._workers.values())

    def count_tasks(self, client_name: bytes) -> int:
        """Return how many of the client's tasks are queued, or held and still wanted."""
        queued = len(self._clients[client_name].queue) if client_name in self._clients else 0
        return queued + sum(held.wanted for _, held in self._tasks_held_for(client_name))

    def _tasks_held_for(self, client_name: bytes) -> list[tuple[_Worker, HeldTask]]:
        return [
            (worker, held)
            for worker in self._workers.values()
            for held in worker.held_tasks.values()
            if held.client == client_name
        ]

    def _least_loaded_worker(self, below: int) -> bytes | None:
        """Return the available worker with the fewest tasks, if it has fewer than `below`."""
        best = None
        for name, worker in self._workers.items():
            if not worker.held_tasks:
                return name
            if (
                len(worker.held_tasks) < below
                and not worker.reserved
                and self._is_soon_free(worker)
            ):
                best, below = name, len(worker.held_tasks)
        return best

    def _is_soon_free(self, worker: _Worker) -> bool:
        """Return True if a task may wait behind the one that this worker is running."""
        if len(self._clients) == 1:
            return True
        client = self._clients.get(next(iter(worker.held_tasks.values())).client)
        return (
            client is not None
            and client.task_seconds is not None
            and client.task_seconds < _BRIEF_SECONDS
        )
