"""This module serves the trainers that a pool has admitted.

It passes their jobs and tasks to `Jobs`, and relays the workers' replies.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from zmqloader._pool.counters import Throughput, Totals
from zmqloader._pool.handshake import Admitted, refusal
from zmqloader._pool.job_runner import JobRunner
from zmqloader._pool.jobs import Jobs
from zmqloader._schedule.shares import Shares
from zmqloader._wire import messages, sockets
from zmqloader._wire.messages import Message, ProtocolError, Reply
from zmqloader._wire.signing import Session
from zmqloader._workers.group import WorkerGroup

logger = logging.getLogger("zmqloader")

# After this many, the pool stops keeping a trainer's batches and job. A trainer that was only
# suspended joins again when it wakes.
_MOST_UNANSWERED_PINGS = 2 * 3600
_MOST_PINNED_WORKERS = 4096  # for one trainer


@dataclass
class _Trainer:
    """What the pool knows about one admitted connection."""

    session: Session
    name: str
    unanswered_pings: int = 0
    weight: float = 1.0  # from its last Pong
    has_opened: bool = False  # `zmqloader status`, for example, never opens a job.
    throughput: Throughput = field(default_factory=Throughput)


class Trainers:
    """All the trainers that a pool has admitted, by their `peer` id on the pool's socket.

    A trainer that has several loaders has a connection for each, and each counts as a trainer here.
    """

    def __init__(
        self,
        socket: sockets.Socket,
        group: WorkerGroup,
        runner: JobRunner,
        workers: int,
        job_memory: int,
        answer_ask: Callable[[str], bytes],
    ) -> None:
        self.throughput = Throughput()
        self.totals = Totals()
        self.draining = False
        self._socket = socket
        self._group = group
        self._workers = workers
        self._answer_ask = answer_ask
        self._shares = Shares(workers)
        self.jobs = Jobs(group, runner, workers, job_memory, self._shares.of)
        self._trainers: dict[bytes, _Trainer] = {}

    def __contains__(self, peer: bytes) -> bool:
        return peer in self._trainers

    def __len__(self) -> int:
        return len(self._trainers)

    def add(self, peer: bytes, admitted: Admitted, own_address: str) -> None:
        """Start serving a trainer that has passed the handshake, and send it Welcome."""
        self._trainers[peer] = _Trainer(admitted.session, admitted.name)
        self._send(
            peer,
            messages.Welcome(self._workers, messages.PYTHON_VERSION, self.draining, own_address),
        )

    def handle(self, peer: bytes, envelope: bytes) -> None:
        """Verify one message from a trainer and act on it. A bad one ends the session."""
        trainer = self._trainers[peer]
        try:
            self._act_on(peer, trainer, trainer.session.verify(envelope))
        except ProtocolError as error:
            self._end_session(peer, str(error))

    def relay(self, peer: bytes, reply: Reply | messages.Output, chunk: Any = None) -> None:
        """Count a worker's reply, and send it on to the trainer."""
        if isinstance(reply, messages.Result) and peer in self._trainers:
            if len(reply.description) > sockets.LARGEST_REPLY - (16 << 20):
                self._group.drop(peer, reply.ticket)
                report = "a batch holds about 1 GiB or more outside its arrays, too much for a pool"
                self._send(peer, messages.Failed(reply.ticket, report, []))
                return
            for throughput in self.throughput, self._trainers[peer].throughput:
                throughput.batches += 1
                throughput.bytes += len(reply.description) + sum(reply.sizes)
            self.totals.add(messages.read_report(reply))
        elif isinstance(reply, messages.Failed):
            self.totals.failed_batches += 1
        self._send(peer, reply, chunk)

    def flush(self) -> None:
        """Act on what the jobs' processes have reported, and send what `jobs` has to say."""
        while self.jobs.has_news:
            self.jobs.handle_events()
            while self.jobs.outbox:
                self._send(*self.jobs.outbox.popleft())

    def tick(self) -> None:
        """Update the shares and the jobs, and ping each trainer. Call this once a second."""
        self.jobs.tick()
        self._shares.tick()
        self.throughput.tick()
        idle = max(0, self._workers - self._group.dispatcher.busy)
        for peer, trainer in list(self._trainers.items()):
            trainer.throughput.tick()
            trainer.unanswered_pings += 1
            if trainer.unanswered_pings > _MOST_UNANSWERED_PINGS:
                self._end_session(peer, "it has long been silent")
            else:  # A ROUTER learns that a peer has gone only by failing to send to it.
                self._group.set_share(peer, trainer.weight * self._shares.of(peer))
                self._send(peer, messages.Ping(self._shares.of(peer), idle))

    def drain(self) -> None:
        """Tell every trainer to send no more tasks. Welcome tells any that joins later."""
        self.draining = True
        for peer in list(self._trainers):
            self._send(peer, messages.Draining())

    def describe(self) -> list[dict[str, Any]]:
        """Return the `clients` list of the pool's status."""
        return [
            {
                "name": trainer.name,
                "dataset": self.jobs.label_of(peer),  # `status --json` has this key for the job.
                "share": round(self._shares.of(peer), 2),
                "tasks": self._group.dispatcher.count_tasks(peer),
                **trainer.throughput.describe(),
            }
            for peer, trainer in self._trainers.items()
            if trainer.has_opened
        ]

    def _act_on(self, peer: bytes, trainer: _Trainer, message: Message) -> None:
        match message:
            case messages.Task() if trainer.has_opened:
                self.jobs.submit(peer, message)
            case messages.Tasks() if trainer.has_opened:
                with self._group.together():
                    for task in messages.read_tasks(message):
                        self.jobs.submit(peer, task)
            case messages.Ahead() if trainer.has_opened:
                self._group.read_ahead(peer, message)
            case messages.Pong(active, weight) if weight >= 1:
                trainer.unanswered_pings, trainer.weight = 0, weight
                self._group.set_share(peer, weight * self._shares.of(peer))
                self._shares.set_active(peer, active)
            case messages.Open() if _is_valid(message):
                if not trainer.has_opened:
                    logger.info("%s joined", trainer.name)
                trainer.has_opened = True
                self._shares.open(peer, message.ranks)
                self.jobs.open(peer, message)
                self._group.set_share(peer, trainer.weight * self._shares.of(peer))
            case messages.JobPart():
                self.jobs.accept(peer, message)
            case messages.Drop(ticket):
                self._group.drop(peer, ticket)
            case messages.Cancel(keeps_workers):
                self._shares.set_active(peer, False)
                self._group.drop(peer) if keeps_workers else self.jobs.end_workers(peer)
            case messages.Ask(store):
                self._send(peer, messages.Answer(self._answer_ask(store)))
            case messages.Bye():
                self._remove(peer, "left")
            case _:
                raise ProtocolError(f"a {type(message).__name__} message came out of turn")

    def _send(self, peer: bytes, message: Message, chunk: Any = None) -> None:
        """Sign and send a message. If the trainer turns out to have disconnected, remove it."""
        trainer = self._trainers.get(peer)
        if trainer and not sockets.send_to(
            self._socket, peer, trainer.session.sign(message), chunk
        ):
            self._remove(peer, "disconnected")

    def _end_session(self, peer: bytes, reason: str) -> None:
        """Remove a trainer that is still connected, and tell it that its session has ended."""
        logger.warning("%s was dropped: %s", self._trainers[peer].name, reason)
        self._remove(peer, "")
        sockets.send_to(self._socket, peer, refusal("session"))

    def _remove(self, peer: bytes, how: str) -> None:
        """Forget a trainer and close its job. `how` is logged after its name, unless empty."""
        trainer = self._trainers.pop(peer)
        if trainer.has_opened:
            if how:
                logger.info("%s %s", trainer.name, how)
            self._shares.remove(peer)
            self.jobs.leave(peer)


def _is_valid(request: messages.Open) -> bool:
    has_seed = request.hash_seed.isdecimal() or not request.hash_seed
    return has_seed and 0 <= request.workers <= _MOST_PINNED_WORKERS
