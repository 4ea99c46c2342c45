"""A trainer's connection to one pool: greets it, gives it the job, and notices when it is gone."""

import enum
import hashlib
import os
import secrets
import socket
from typing import NamedTuple

import zmq

from zmqloader._errors import PoolError
from zmqloader._pool.job import Job
from zmqloader._pool.user_code import code_versions
from zmqloader._wire import addresses, messages, pickling, sockets
from zmqloader._wire.keys import Key
from zmqloader._wire.messages import PROTOCOL_VERSION, PYTHON_VERSION, Message, ProtocolError, Reply
from zmqloader._wire.session import (
    NONCE_SIZE,
    Session,
    is_unsigned,
    unwrap_unsigned,
    wrap_unsigned,
)

# Counted in ticks and not by the clock, so that a suspended trainer does not blame its pools.
SILENT_TICKS = 30
_PART_SIZE = 4 << 20
_GOODBYE_MS = 200


class LinkLost(Exception):
    """The connection is of no more use. The message completes "the pool at ADDRESS ..."."""


class PickledJob(NamedTuple):
    digest: bytes
    data: bytes

    @classmethod
    def of(cls, job: Job, for_pools: bool) -> "PickledJob":
        try:
            # Two pickles, so that a worker can read the first before it imports anything.
            data = pickling.dumps(code_versions() if for_pools else {}) + pickling.dumps_with_code(
                job
            )
        except Exception as error:
            raise PoolError(
                f"the dataset, collate_fn or worker_init_fn cannot be pickled for a pool or a "
                f"spawned worker: {error}. Open files, locks and connections on first use, "
                "not in __init__."
            ) from error
        return cls(hashlib.sha256(data).digest(), data)


class State(enum.Enum):
    DOWN = enum.auto()  # until the next tick
    GREETING = enum.auto()
    PROVING = enum.auto()
    JOINED = enum.auto()


class PoolLink:
    def __init__(self, context: sockets.Context, address: str, key: Key) -> None:
        self.address = address
        self.workers = 0
        self.has_joined = False  # ever
        self.trouble: str | None = None  # why the last connection ended, until another is made
        self._context = context
        self._key = key
        self._job: PickledJob | None = None
        self._connect()

    def __str__(self) -> str:
        return f"the pool at {self.address}"

    @property
    def ready(self) -> bool:
        """Whether the pool has the job and takes its tasks."""
        return self.state is State.JOINED and self._job is not None and not self._unanswered

    def open(self, job: PickledJob) -> None:
        self._job = job
        if self.state is State.JOINED:
            self._unanswered += 1
            self._send(messages.Open(job.digest))

    def cancel(self) -> None:
        """The pool keeps the job, in case the next epoch has the same one."""
        if self.state is State.JOINED:
            self._send(messages.Cancel())

    def submit(self, task: messages.Task) -> None:
        assert self._job is not None
        self._send(task._replace(job=self._job.digest))

    def _send(self, message: Message) -> None:
        self.socket.send(self._session.sign(message))

    def receive(self) -> Reply | None:
        """Read one message. After a Chunk, the caller must read the raw frame from `socket`."""
        envelope = self.socket.recv()
        self._silence = 0
        if is_unsigned(envelope):
            self._answer_unsigned(unwrap_unsigned(envelope))
        elif self.state is State.GREETING:
            raise ProtocolError("it does not speak zmqloader's protocol")
        else:
            message = self._session.verify(envelope)
            if self.state is State.JOINED and isinstance(message, Reply):
                return message
            self._answer_signed(message)
        sockets.skip_rest(self.socket)
        return None

    def tick(self) -> None:
        """Call about once in PING_SECONDS."""
        if self.state is State.DOWN:
            self._connect()
            return
        self._silence += 1
        if self._silence > SILENT_TICKS:
            raise LinkLost("does not answer")

    def drop(self, trouble: str) -> None:
        """ZeroMQ would reconnect silently, having lost messages. Start afresh instead."""
        self.trouble = trouble
        self._disconnect()

    def close(self) -> None:
        if self.state is State.JOINED:
            self._send(messages.Bye())
            self.socket.linger = _GOODBYE_MS
        self._disconnect()

    def diagnose(self) -> str:
        """Say why the pool is not serving. ZeroMQ hides the system's reason, so ask again."""
        try:
            socket.create_connection(addresses.host_and_port(self.address), timeout=1).close()
        except (OSError, UnicodeError) as error:
            return f"cannot reach {self}: {getattr(error, 'strerror', None) or error}"
        if self.has_joined:
            return f"{self} {self.trouble}"
        return f"something listens at {self.address}, but it does not answer as a pool does"

    def _connect(self) -> None:
        self.socket = sockets.open_socket(self._context, zmq.DEALER)
        self.socket.ipv6 = addresses.is_ipv6(self.address)
        self.disconnects = self.socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED, f"inproc://monitor-{secrets.token_hex(8)}"
        )
        self.state = State.GREETING
        self._silence = 0
        self._unanswered = 0  # Open messages
        self._nonce = secrets.token_bytes(NONCE_SIZE)
        self.socket.connect(self.address)
        self.socket.send(wrap_unsigned(messages.Hello(PROTOCOL_VERSION, self._nonce)))

    def _disconnect(self) -> None:
        if self.state is not State.DOWN:
            self.state = State.DOWN
            self.socket.disable_monitor()
            self.disconnects.close(linger=0)
            self.socket.close()

    def _answer_unsigned(self, message: Message) -> None:
        match message, self.state:
            case messages.Challenge(nonce), State.GREETING:
                self._session = Session(self._key.secret, self._nonce + nonce, "connect")
                self.state = State.PROVING
                self._send(messages.Join(f"trainer {os.getpid()} on {socket.gethostname()}"))
            case messages.Refused("key"), State.PROVING:
                self._give_up(
                    f"refused the key in {self._key.path}. Both sides need the same key: copy the "
                    "pool's key file here, and name it in key_file= or ZMQLOADER_KEY_FILE."
                )
            case messages.Refused("version", version), State.GREETING:
                self._give_up(
                    f"speaks protocol version {version}, and this trainer {PROTOCOL_VERSION}. "
                    "Install the same zmqloader on both."
                )
            case _:
                raise LinkLost("ended the session")

    def _answer_signed(self, message: Message) -> None:
        match message, self.state:
            case messages.Welcome(workers, python), State.PROVING:
                if python != PYTHON_VERSION:
                    self._give_up(
                        f"runs Python {python}, and this trainer {PYTHON_VERSION}. Pickled code "
                        "needs the same version on both."
                    )
                self.state, self.workers = State.JOINED, workers
                self.has_joined, self.trouble = True, None
                if self._job is not None:
                    self.open(self._job)
            case messages.Need(digest), State.JOINED:
                if self._unanswered == 1 and self._job and self._job.digest == digest:
                    self._upload(self._job)
                else:  # a later Open has overtaken this one
                    self._unanswered -= 1
            case messages.Opened(), State.JOINED:
                self._unanswered -= 1
            case messages.Ping(), State.JOINED:
                pass
            case _:
                raise ProtocolError(f"a {type(message).__name__} message came out of turn")

    def _upload(self, job: PickledJob) -> None:
        for start in range(0, len(job.data), _PART_SIZE):
            end = start + _PART_SIZE
            self._send(messages.JobPart(job.digest, job.data[start:end], end >= len(job.data)))

    def _give_up(self, reason: str) -> None:
        """A mistake in the set-up is an error. Later, other pools may be able to carry the run."""
        if self.has_joined:
            raise LinkLost(reason)
        raise PoolError(f"{self} {reason}")
