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
IN_THE_WAY_SECONDS = 3.0
_REPORT_LAG_SECONDS = 1.0  # how late the news of a worker's progress may be
_BRIEF_SECONDS = 0.02
_START_SECONDS = 300.0


@dataclass(slots=True)
class HeldTask:
    """A task as its client sent it."""

    client: bytes
    task: Task
    wanted: bool = True
    expendable: bool = False  # its worker may be killed for being in the way
    abandoned_at: float = math.inf


class Assignment(NamedTuple):
    worker: bytes
    task: Task  # under the dispatcher's own ticket, as clients' tickets collide


@dataclass(slots=True)
class _Client:
    queue: deque[Task] = field(default_factory=deque)
    served: float = 0.0  # seconds of the workers' time
    cost: float | None = None  # seconds that one of its tasks takes
    in_line: bool = False


@dataclass(slots=True)
class _Worker:
    connected: bool
    held_tasks: dict[int, HeldTask] = field(
        default_factory=dict
    )  # by ticket, the running one first
    started: float = 0.0  # the running task
    moved: float = 0.0
    has_finished: bool = False  # any task. Until then it may be busy with a slow start
    reserved: bool = False  # until it holds nothing


class Dispatcher:
    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._clients: dict[bytes, _Client] = {}
        self._workers: dict[bytes, _Worker] = {}
        self._line: list[tuple[float, int, bytes]] = []  # a heap of the clients that have tasks
        self._arrivals = itertools.count()
        self._tickets = itertools.count()
        self._level = 0.0  # what the last client in turn had been served

    def add_worker(self, worker: bytes, connected: bool = True) -> None:
        self._workers[worker] = _Worker(connected)

    def connect(self, worker: bytes, now: float) -> None:
        state = self._workers[worker]
        state.connected, state.moved = True, now

    def remove_worker(self, worker: bytes) -> list[HeldTask]:
        """Return what it held."""
        return list(self._workers.pop(worker).held_tasks.values())

    def submit(self, client: bytes, task: Task) -> None:
        account = self._clients.get(client) or self._clients.setdefault(client, _Client())
        if task.attempt:
            urgent = sum(1 for _ in itertools.takewhile(lambda t: t.attempt, account.queue))
            account.queue.insert(urgent, task)
        else:
            account.queue.append(task)
        if not account.in_line:
            account.in_line = True
            account.served = max(account.served, self._level)  # idle time earns no credit
            heapq.heappush(self._line, (account.served, next(self._arrivals), client))

    def drop(self, client: bytes, ticket: int) -> None:
        if account := self._clients.get(client):
            account.queue = deque(task for task in account.queue if task.ticket != ticket)
        for worker, held in self._held_for(client):
            if held.task.ticket == ticket:
                held.wanted, held.expendable, worker.reserved = False, worker.has_finished, True

    def cancel(self, client: bytes, abandoned_at: float = math.inf) -> None:
        """Drop all its tasks. Give the time if the client has gone for good."""
        if self._clients.pop(client, None):
            self._line = [place for place in self._line if place[2] != client]
            heapq.heapify(self._line)
        for worker, held in self._held_for(client):
            held.wanted, held.expendable, worker.reserved = False, True, True
            held.abandoned_at = min(held.abandoned_at, abandoned_at)

    def hear(self, worker: bytes, ticket: int, now: float, moved: bool = True) -> HeldTask:
        """The worker has said something of this task."""
        state = self._workers[worker]
        if moved:
            state.moved = now
        return state.held_tasks[ticket]

    def finish(self, worker: bytes, ticket: int, now: float) -> None:
        state = self._workers[worker]
        if account := self._clients.get(state.held_tasks.pop(ticket).client):
            took = now - state.started
            account.cost = took if account.cost is None else 0.7 * account.cost + 0.3 * took
        state.started = state.moved = now
        state.has_finished = True
        state.reserved = state.reserved and bool(state.held_tasks)

    def assign(self, now: float) -> list[Assignment]:
        assignments = []
        while self._line:
            served, _, client = self._line[0]
            account = self._clients[client]
            if account.queue:
                worker = self._least_loaded(below=1 if account.queue[0].attempt else self._depth)
                if worker is None:
                    break
                held = HeldTask(client, account.queue.popleft())
                assignments.append(self.assign_to(worker, held, now))
                self._level = served
                account.served += account.cost or _BRIEF_SECONDS
            if account.queue:
                heapq.heapreplace(self._line, (account.served, next(self._arrivals), client))
            else:
                account.in_line = False
                heapq.heappop(self._line)
        return assignments

    def assign_to(self, worker: bytes, held: HeldTask, now: float) -> Assignment:
        """Outside the rules, for a task that only this worker can do."""
        state, ticket = self._workers[worker], next(self._tickets)
        if not state.held_tasks:
            state.started = state.moved = now
        state.held_tasks[ticket] = held
        state.reserved = state.reserved or held.task.attempt > 0 or not held.wanted
        return Assignment(worker, Task(ticket, *held.task[1:]))

    def silent_workers(self, now: float, seconds: float) -> list[bytes]:
        return [
            name for name, w in self._workers.items() if w.held_tasks and now - w.moved > seconds
        ]

    def stuck_workers(self, now: float) -> list[tuple[bytes, str]]:
        """Those to be killed, each with what completes "the worker ..."."""
        stuck = []
        for name, worker in self._workers.items():
            if not worker.held_tasks:
                continue
            running, *behind = worker.held_tasks.values()
            is_needed = self._line or any(held.wanted for held in behind)
            limit = max(running.task.hang_timeout, 0 if worker.connected else _START_SECONDS)
            if now - worker.moved > limit + _REPORT_LAG_SECONDS:
                where = "(hang_timeout)" if worker.connected else "while starting"
                stuck.append((name, f"hung for {limit:g} s {where}"))
            elif now - max(worker.started, running.abandoned_at) > ABANDONED_SECONDS or (
                running.expendable and is_needed and now - worker.moved > IN_THE_WAY_SECONDS
            ):
                stuck.append((name, "was killed, being stuck on a batch that nobody wants"))
        return stuck

    def count_busy(self) -> int:
        return sum(bool(worker.held_tasks) for worker in self._workers.values())

    def count_tasks(self, client: bytes) -> int:
        queued = len(self._clients[client].queue) if client in self._clients else 0
        return queued + sum(held.wanted for _, held in self._held_for(client))

    def _held_for(self, client: bytes) -> list[tuple[_Worker, HeldTask]]:
        return [
            (worker, held)
            for worker in self._workers.values()
            for held in worker.held_tasks.values()
            if held.client == client
        ]

    def _least_loaded(self, below: int) -> bytes | None:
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
        account = self._clients.get(next(iter(worker.held_tasks.values())).client)
        return account is not None and account.cost is not None and account.cost < _BRIEF_SECONDS
