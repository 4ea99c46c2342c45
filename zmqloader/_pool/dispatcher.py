"""Decides which worker gets which task. It has no socket, clock or thread.

The rules:
- Clients take turns, and each client's tasks start in the order in which they came.
- A task goes to the worker that holds the fewest, and none holds more than `depth`.
- A retried task has its worker to itself, so that another death can be blamed on it.
"""

from collections import deque
from typing import NamedTuple

from zmqloader._wire.messages import Task


class Order(NamedTuple):
    """A task as its client sent it."""

    client: bytes
    task: Task


class Assignment(NamedTuple):
    worker: bytes
    task: Task  # under the dispatcher's own ticket, as clients' tickets collide


class Dispatcher:
    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._queues: dict[bytes, deque[Task]] = {}  # by client, whose turn is next first
        self._held: dict[bytes, dict[int, Order]] = {}  # by worker, then by ticket
        self._reserved: set[bytes] = set()  # workers that hold a retried task
        self._next_ticket = 0

    def add_worker(self, worker: bytes) -> None:
        self._held[worker] = {}

    def remove_worker(self, worker: bytes) -> list[Order]:
        """Return what it held."""
        self._reserved.discard(worker)
        return list(self._held.pop(worker).values())

    def submit(self, client: bytes, task: Task) -> None:
        self._queues.setdefault(client, deque()).append(task)

    def cancel(self, client: bytes) -> None:
        """Forget the client's tasks that no worker has yet."""
        self._queues.pop(client, None)

    def workers_of(self, client: bytes) -> list[bytes]:
        return [
            worker
            for worker, orders in self._held.items()
            if any(order.client == client for order in orders.values())
        ]

    def order_of(self, worker: bytes, ticket: int) -> Order:
        return self._held[worker][ticket]

    def finish(self, worker: bytes, ticket: int) -> None:
        del self._held[worker][ticket]
        self._reserved.discard(worker)

    def assign(self) -> list[Assignment]:
        assignments = []
        while self._queues:
            client, queue = next(iter(self._queues.items()))
            retried = queue[0].attempt > 0
            worker = self._least_loaded(below=1 if retried else self._depth)
            if worker is None:
                break
            task = queue.popleft()
            del self._queues[client]
            if queue:
                self._queues[client] = queue
            if retried:
                self._reserved.add(worker)
            assignments.append(self.assign_to(worker, client, task))
        return assignments

    def assign_to(self, worker: bytes, client: bytes, task: Task) -> Assignment:
        """Outside the rules, for a task that only this worker can do."""
        ticket, self._next_ticket = self._next_ticket, self._next_ticket + 1
        self._held[worker][ticket] = Order(client, task)
        return Assignment(worker, Task(ticket, *task[1:]))

    def _least_loaded(self, below: int) -> bytes | None:
        best = None
        for worker, orders in self._held.items():
            if len(orders) < below and worker not in self._reserved:
                best, below = worker, len(orders)
        return best
