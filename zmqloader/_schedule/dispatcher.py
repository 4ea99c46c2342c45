"""Decides which worker gets which task, and which is stuck. It has no socket, clock or thread.

The rules:
- The client that has had the least of the workers' time goes next. Its tasks start in the order in
  which they came, but a repeated attempt goes first.
- A task goes to the worker that holds the fewest, and none holds more than `depth`. Where clients
  share the workers, a task waits only behind a brief one.
- A repeated attempt has its worker to itself. So it never waits behind the one that is stuck, and
  another death can be blamed on it.
- A worker that holds a task which nobody wants any more gets no other until it is done with it.
  If it is stuck on that while other tasks wait, it is killed.
- A worker has hung when it has spent its task's `hang_timeout` on one sample. Its
  interpreter's start, which may be slow on a busy node, gets longer.
"""

import heapq
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from zmqloader._wire.messages import Task

ABANDONED_SECONDS = 1.5  # for a worker to finish the task of a client that has gone
_BLOCKING_SECONDS = 3.0
_REPORT_LAG_SECONDS = 1.0  # how late the news of a worker's progress may be
_BRIEF_SECONDS = 0.02
_START_SECONDS = 300.0


@dataclass(slots=True)
class HeldTask:
    """A task as its client sent it."""

    client: bytes
    task: Task
    wanted: bool = True
    killable: bool = False  # its worker may be killed for being in the way
    abandoned_at: float = math.inf


class Assignment(NamedTuple):
    worker: bytes
    task: Task  # under the dispatcher's own ticket, as clients' tickets collide


@dataclass(slots=True)
class _Client:
    queue: deque[Task] = field(default_factory=deque)
    seconds_used: float = 0.0  # seconds of the workers' time
    task_seconds: float | None = None  # seconds that one of its tasks takes
    is_waiting: bool = False


@dataclass(slots=True)
class _Worker:
    connected: bool
    # by ticket, the running one first
    held_tasks: dict[int, HeldTask] = field(default_factory=dict)
    started_at: float = 0.0  # the running task
    progressed_at: float = 0.0
    has_finished_a_task: bool = False  # any task. Until then it may be busy with a slow start
    reserved: bool = False  # until it holds nothing


class Dispatcher:
    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._clients: dict[bytes, _Client] = {}
        self._workers: dict[bytes, _Worker] = {}
        # A heap of the clients that have tasks, as (seconds used, tie breaker, name).
        self._waiting: list[tuple[float, int, bytes]] = []
        self._tie_breakers = itertools.count()
        self._tickets = itertools.count()
        self._least_seconds_used = 0.0  # what the last client in turn had been served

    def add_worker(self, worker_name: bytes, connected: bool = True) -> None:
        self._workers[worker_name] = _Worker(connected)

    def connect(self, worker_name: bytes, now: float) -> None:
        worker = self._workers[worker_name]
        worker.connected, worker.progressed_at = True, now

    def remove_worker(self, worker_name: bytes) -> list[HeldTask]:
        """Return what it held."""
        return list(self._workers.pop(worker_name).held_tasks.values())

    def submit(self, client_name: bytes, task: Task) -> None:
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
        if client := self._clients.get(client_name):
            client.queue = deque(task for task in client.queue if task.ticket != ticket)
        for worker, held in self._tasks_held_for(client_name):
            if held.task.ticket == ticket:
                held.wanted, held.killable = False, worker.has_finished_a_task
                worker.reserved = True

    def cancel(self, client_name: bytes, abandoned_at: float = math.inf) -> None:
        """Drop all its tasks. Give the time if the client has gone for good."""
        if self._clients.pop(client_name, None):
            self._waiting = [item for item in self._waiting if item[2] != client_name]
            heapq.heapify(self._waiting)
        for worker, held in self._tasks_held_for(client_name):
            held.wanted, held.killable, worker.reserved = False, True, True
            held.abandoned_at = min(held.abandoned_at, abandoned_at)

    def hear(self, worker_name: bytes, ticket: int, now: float, moved: bool = True) -> HeldTask:
        """The worker has said something of this task."""
        worker = self._workers[worker_name]
        if moved:
            worker.progressed_at = now
        return worker.held_tasks[ticket]

    def finish(self, worker_name: bytes, ticket: int, now: float) -> None:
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
        """Outside the rules, for a task that only this worker can do."""
        worker, ticket = self._workers[worker_name], next(self._tickets)
        if not worker.held_tasks:
            worker.started_at = worker.progressed_at = now
        worker.held_tasks[ticket] = held
        worker.reserved = worker.reserved or held.task.attempt > 0 or not held.wanted
        return Assignment(worker_name, Task(ticket, *held.task[1:]))

    def silent_workers(self, now: float, seconds: float) -> list[bytes]:
        return [
            name
            for name, worker in self._workers.items()
            if worker.held_tasks and now - worker.progressed_at > seconds
        ]

    def stuck_workers(self, now: float) -> list[tuple[bytes, str]]:
        """Those to be killed, each with what completes "the worker ..."."""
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
        if len(self._clients) == 1:
            return True
        client = self._clients.get(next(iter(worker.held_tasks.values())).client)
        return (
            client is not None
            and client.task_seconds is not None
            and client.task_seconds < _BRIEF_SECONDS
        )
