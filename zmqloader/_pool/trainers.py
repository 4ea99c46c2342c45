"""This module serves the trainers that a pool has admitted.

It receives their jobs, passes their tasks to the worker group, and relays the replies. It releases
a job when no trainer uses it any more.
"""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from zmqloader._pool.counters import Throughput, Totals
from zmqloader._pool.handshake import Admitted, refusal
from zmqloader._schedule.shares import Shares
from zmqloader._wire import messages, sockets
from zmqloader._wire.messages import Message, ProtocolError, Reply
from zmqloader._wire.signing import Session
from zmqloader._workers.group import WorkerGroup

logger = logging.getLogger("zmqloader")

# After this many, the pool stops keeping a trainer's batches and job. A trainer that was only
# suspended joins again when it wakes.
_MOST_UNANSWERED_PINGS = 2 * 3600
# A job is kept this long after Cancel asks for its release, in case it is opened again at once.
_RELEASE_TICKS = 2


@dataclass
class _Trainer:
    """What the pool knows about one admitted connection."""

    session: Session
    name: str
    job: bytes = b""  # the digest of its job, if it has one
    upload: list[bytes] = field(default_factory=list)  # the parts of the job received so far
    unanswered_pings: int = 0
    has_opened: bool = False  # `zmqloader status`, for example, never opens a job.
    ticks_to_release: int = 0  # 0 unless it has asked for its job to be released
    throughput: Throughput = field(default_factory=Throughput)


class Trainers:
    """All the trainers that a pool has admitted, by their `peer` id on the pool's socket.

    A trainer that has several loaders has a connection for each, and each counts as a trainer here.
    """

    def __init__(
        self,
        socket: sockets.Socket,
        group: WorkerGroup,
        workers: int,
        answer_ask: Callable[[str], bytes],
    ) -> None:
        self.throughput = Throughput()
        self.totals = Totals()
        self.draining = False
        self.has_released_job = False  # The server clears this when it has returned the memory.
        self._socket = socket
        self._group = group
        self._workers = workers
        self._answer_ask = answer_ask
        self._shares = Shares(workers)
        self._trainers: dict[bytes, _Trainer] = {}

    def __contains__(self, peer: bytes) -> bool:
        return peer in self._trainers

    def __len__(self) -> int:
        return len(self._trainers)

    def add(self, peer: bytes, admitted: Admitted) -> None:
        """Start serving a trainer that has passed the handshake, and send it Welcome."""
        self._trainers[peer] = _Trainer(admitted.session, admitted.name)
        self._send(peer, messages.Welcome(self._workers, messages.PYTHON_VERSION))
        if self.draining:
            self._send(peer, messages.Draining())

    def handle(self, peer: bytes, envelope: bytes) -> None:
        """Verify one message from a trainer and act on it. A bad one ends the session."""
        trainer = self._trainers[peer]
        try:
            self._act_on(peer, trainer, trainer.session.verify(envelope))
        except ProtocolError as error:
            self._end_session(peer, str(error))

    def relay(self, peer: bytes, reply: Reply, chunk: Any = None) -> None:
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

    def tick(self) -> None:
        """Update the shares, close expired jobs and ping each trainer. Call this once a second."""
        self._shares.tick()
        self.throughput.tick()
        for peer, trainer in list(self._trainers.items()):
            trainer.throughput.tick()
            trainer.unanswered_pings += 1
            if trainer.ticks_to_release:
                trainer.ticks_to_release -= 1
                if not trainer.ticks_to_release:
                    self._close_job(peer, trainer)
            if trainer.unanswered_pings > _MOST_UNANSWERED_PINGS:
                self._end_session(peer, "it has long been silent")
            else:  # A ROUTER learns that a peer has gone only by failing to send to it.
                self._send(peer, messages.Ping(self._shares.of(peer)))

    def drain(self) -> None:
        """Tell every trainer, and any that joins later, to send no more tasks."""
        self.draining = True
        for peer in list(self._trainers):
            self._send(peer, messages.Draining())

    def describe(self) -> list[dict[str, Any]]:
        """Return the `clients` list of the pool's status."""
        return [
            {
                "name": trainer.name,
                "dataset": trainer.job.hex()[:8],  # `status --json` has this key for the job.
                "share": round(self._shares.of(peer), 2),
                "tasks": self._group.dispatcher.count_tasks(peer),
                **trainer.throughput.describe(),
            }
            for peer, trainer in self._trainers.items()
            if trainer.has_opened
        ]

    def _act_on(self, peer: bytes, trainer: _Trainer, message: Message) -> None:
        match message:
            case messages.Task() if trainer.job == message.job and self._group.has_job(message.job):
                self._group.submit(peer, message)
            case messages.Pong(active):
                trainer.unanswered_pings = 0
                self._shares.set_active(peer, active)
            case messages.Open(job, world_size):
                self._open_job(peer, trainer, job, world_size)
            case messages.JobPart(job, data, last) if job and job == trainer.job:
                trainer.upload.append(data)
                if last:
                    self._finish_upload(peer, trainer)
            case messages.Drop(ticket):
                self._group.drop(peer, ticket)
            case messages.Cancel(release):
                self._group.cancel(peer)
                trainer.ticks_to_release = _RELEASE_TICKS * (
                    release and self._group.has_job(trainer.job)
                )
            case messages.Ask(store):
                self._send(peer, messages.Answer(self._answer_ask(store)))
            case messages.Bye():
                self._remove(peer, "left")
            case _:
                raise ProtocolError(f"a {type(message).__name__} message came out of turn")

    def _open_job(self, peer: bytes, trainer: _Trainer, job: bytes, world_size: int) -> None:
        """Make `job` the trainer's job, and ask the trainer for it unless the pool has it."""
        if not trainer.has_opened:
            logger.info("%s joined", trainer.name)
        trainer.has_opened, trainer.ticks_to_release = True, 0
        previous, trainer.job, trainer.upload = trainer.job, job, []
        self._group.cancel(peer)
        self._release_if_unused(previous)
        share = self._shares.open(peer, world_size)
        self._send(
            peer, messages.Opened(job, share) if self._group.has_job(job) else messages.Need(job)
        )

    def _finish_upload(self, peer: bytes, trainer: _Trainer) -> None:
        """Check the uploaded job against its digest, and give it to the worker group."""
        pickled, trainer.upload = b"".join(trainer.upload), []
        if hashlib.sha256(pickled).digest() != trainer.job:
            raise ProtocolError("a job does not match its digest")
        logger.info("%s sent job %s (%d bytes)", trainer.name, trainer.job.hex()[:8], len(pickled))
        self._group.add_job(trainer.job, pickled)
        self._send(peer, messages.Opened(trainer.job, self._shares.of(peer)))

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
            self._close_job(peer, trainer)

    def _close_job(self, peer: bytes, trainer: _Trainer) -> None:
        """Cancel the trainer's tasks, and release its job unless another trainer uses it."""
        job, trainer.job, trainer.upload = trainer.job, b"", []
        self._group.cancel(peer, gone=True)
        self._release_if_unused(job)
        self._group.forget_code()

    def _release_if_unused(self, job: bytes) -> None:
        if self._group.has_job(job) and all(t.job != job for t in self._trainers.values()):
            logger.info("released job %s", job.hex()[:8])
            self._group.drop_job(job)
            self.has_released_job = True
