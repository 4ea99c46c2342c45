"""A pool: lends one crew to any number of trainers, on one TCP port."""

import errno
import hashlib
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import zmq

from zmqloader._errors import PoolError
from zmqloader._pool import heap
from zmqloader._pool.crew import Crew
from zmqloader._pool.gate import Admitted, Gate, refusal
from zmqloader._pool.processes import FORKS_BY_DEFAULT
from zmqloader._wire import addresses, messages, sockets
from zmqloader._wire.keys import Key
from zmqloader._wire.messages import PING_SECONDS, Message, ProtocolError
from zmqloader._wire.session import Session

logger = logging.getLogger("zmqloader")

_WORKER_DEPTH = 2  # the next task waits at the worker, so that it never idles for a round trip
_KEEPALIVE_SECONDS = 60
_ABANDONED_SECONDS = 3  # then a worker that is still busy for a departed trainer is replaced


@dataclass
class _Trainer:
    session: Session
    name: str
    job: bytes = b""
    upload: list[bytes] = field(default_factory=list)


class Server:
    def __init__(self, address: str, workers: int, key: Key) -> None:
        self._workers = workers
        self._gate = Gate(key.secret)
        self._trainers: dict[bytes, _Trainer] = {}
        self._departed: deque[tuple[float, bytes]] = deque()  # when, and who
        self._context = sockets.new_context()
        # The crew comes first, so that no worker inherits the port or the heap's settings.
        self._crew = Crew(self._context, workers, _WORKER_DEPTH, {}, fork=FORKS_BY_DEFAULT)
        heap.keep_freed_memory()
        self._front = sockets.open_socket(self._context, zmq.ROUTER)
        self._front.maxmsgsize = sockets.LARGEST_REQUEST
        # A suspended trainer's kernel still answers these probes, and a dead host does not.
        self._front.tcp_keepalive = 1
        self._front.tcp_keepalive_idle = _KEEPALIVE_SECONDS
        self._front.ipv6 = addresses.is_ipv6(address)
        try:
            self._front.bind(addresses.resolve_for_bind(address))
        except zmq.ZMQError as error:
            self.close()
            raise PoolError(f"cannot listen on {address}: {_explain(error)}") from None
        self.address = self._front.get_string(zmq.LAST_ENDPOINT)

    def run(self) -> None:
        handlers: dict[Any, Callable[[], None]] = {
            self._front: self._read_trainer,
            self._crew.socket: self._relay_reply,
            self._crew.exits: self._replace_worker,
        }
        watched = [(source, sockets.POLLIN) for source in handlers]
        next_ping = 0.0
        while True:
            for source, _ in zmq.zmq_poll(watched, int(1000 * PING_SECONDS)):
                handlers[source]()
            if (now := time.monotonic()) >= next_ping:
                next_ping = now + PING_SECONDS
                # A ROUTER learns that a peer has gone only by failing to send to it.
                for peer in list(self._trainers):
                    self._send(peer, messages.Ping())
                while self._departed and now - self._departed[0][0] > _ABANDONED_SECONDS:
                    self._crew.kill_workers_of(self._departed.popleft()[1])
                    heap.return_freed_memory()

    def close(self) -> None:
        self._front.close()
        self._crew.close()
        self._context.term()

    def _read_trainer(self) -> None:
        peer, envelope = self._front.recv(), self._front.recv()
        sockets.skip_rest(self._front)
        trainer = self._trainers.get(peer)
        if trainer is None:
            self._greet(peer, envelope)
            return
        try:
            self._obey(peer, trainer, trainer.session.verify(envelope))
        except ProtocolError as error:
            self._dismiss(peer, f"was dropped: {error}")
            sockets.send_to(self._front, peer, refusal("session"))

    def _greet(self, peer: bytes, envelope: bytes) -> None:
        answer = self._gate.handle(peer, envelope)
        if isinstance(answer, Admitted):
            self._trainers[peer] = _Trainer(answer.session, answer.name)
            logger.info("%s joined", answer.name)
            self._send(peer, messages.Welcome(self._workers, messages.PYTHON_VERSION))
        else:
            sockets.send_to(self._front, peer, answer)

    def _obey(self, peer: bytes, trainer: _Trainer, message: Message) -> None:
        match message:
            case messages.Task() if message.job == trainer.job and self._crew.has_job(message.job):
                self._crew.submit(peer, message)
            case messages.Open(job):
                previous, trainer.job, trainer.upload = trainer.job, job, []
                self._release(peer, previous)
                self._send(
                    peer, (messages.Opened if self._crew.has_job(job) else messages.Need)(job)
                )
            case messages.JobPart(job, data, last) if job == trainer.job:
                trainer.upload.append(data)
                if last:
                    self._finish_upload(peer, trainer)
            case messages.Cancel():
                self._crew.cancel(peer)
            case messages.Bye():
                self._dismiss(peer, "left")
            case _:
                raise ProtocolError(f"a {type(message).__name__} message came out of turn")

    def _finish_upload(self, peer: bytes, trainer: _Trainer) -> None:
        pickled, trainer.upload = b"".join(trainer.upload), []
        if hashlib.sha256(pickled).digest() != trainer.job:
            raise ProtocolError("a dataset does not match its digest")
        logger.info(
            "%s sent dataset %s (%d bytes)", trainer.name, trainer.job.hex()[:8], len(pickled)
        )
        self._crew.add_job(trainer.job, pickled)
        self._send(peer, messages.Opened(trainer.job))

    def _relay_reply(self) -> None:
        if received := self._crew.receive():
            peer, reply = received
            is_chunk = isinstance(reply, messages.Chunk)
            self._send(peer, reply, self._crew.socket.recv(copy=False) if is_chunk else None)

    def _replace_worker(self) -> None:
        for peer, lost in self._crew.replace(*self._crew.next_death()):
            self._send(peer, lost)

    def _send(self, peer: bytes, message: Message, chunk: Any = None) -> None:
        trainer = self._trainers.get(peer)
        if trainer and not sockets.send_to(self._front, peer, trainer.session.sign(message), chunk):
            self._dismiss(peer, "disconnected")

    def _dismiss(self, peer: bytes, how: str) -> None:
        trainer = self._trainers.pop(peer)
        logger.info("%s %s", trainer.name, how)
        self._departed.append((time.monotonic(), peer))
        self._release(peer, trainer.job)

    def _release(self, peer: bytes, job: bytes) -> None:
        self._crew.cancel(peer)
        if self._crew.has_job(job) and all(t.job != job for t in self._trainers.values()):
            logger.info("released dataset %s", job.hex()[:8])
            self._crew.drop_job(job)


def _explain(error: zmq.ZMQError) -> str:
    if error.errno == zmq.EADDRINUSE:
        return "the port is already in use. Stop what uses it, or choose another with --bind."
    if error.errno in (zmq.EADDRNOTAVAIL, errno.ENODEV):
        return "that is not an address of this machine"
    return zmq.strerror(error.errno or 0)
