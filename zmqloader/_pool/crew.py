"""A crew: worker processes on this machine, and the socket that reaches them.

A trainer's local workers are a crew, and so are a pool's. The owner polls `socket` and `exits`.
"""

import logging
import os
import secrets
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

import zmq

from zmqloader._errors import PoolError
from zmqloader._pool.dispatcher import Dispatcher
from zmqloader._pool.job import Job
from zmqloader._pool.supervisor import NAME_SIZE, Exit, Supervisor
from zmqloader._pool.worker import WorkerSetup
from zmqloader._wire import sockets
from zmqloader._wire.messages import (
    Chunk,
    Failed,
    Load,
    Lost,
    Message,
    ProtocolError,
    Ready,
    Reply,
    Result,
    Task,
    Unload,
)
from zmqloader._wire.session import Session

logger = logging.getLogger("zmqloader")

_MOST_FAILED_STARTS = 3


@dataclass
class _Member:
    worker_id: int
    session: Session
    failed_starts: int  # by the workers that this one replaces
    jobs: set[bytes]
    outbox: list[bytes] | None = field(default_factory=list)  # None once it has connected


class Crew:
    def __init__(
        self, context: sockets.Context, size: int, depth: int, inherited: Mapping[bytes, Job]
    ) -> None:
        self._secret = secrets.token_bytes(32)
        self._inherited = set(inherited)
        self._pickled: dict[bytes, bytes] = {}
        self._dispatcher = Dispatcher(depth)
        self._members: dict[bytes, _Member] = {}
        self.socket = sockets.open_local_socket(context, zmq.ROUTER, size)
        try:
            setup = WorkerSetup(_bind_privately(self.socket), self._secret, size, inherited)
            self._supervisor = Supervisor(setup, [self._enrol(i, 0) for i in range(size)])
        except BaseException:
            self.socket.close()
            raise
        self.exits = self._supervisor.fileno()

    def add_job(self, digest: bytes, pickled: bytes) -> None:
        self._pickled[digest] = pickled

    def has_job(self, digest: bytes) -> bool:
        return digest in self._pickled

    def drop_job(self, digest: bytes) -> None:
        """No task of this job may still be waiting for a worker."""
        self._pickled.pop(digest, None)
        for name, member in self._members.items():
            if digest in member.jobs:
                member.jobs.remove(digest)
                self._send(name, Unload(digest))

    def submit(self, client: bytes, task: Task) -> None:
        self._dispatcher.submit(client, task)
        self._dispatch()

    def cancel(self, client: bytes) -> None:
        self._dispatcher.cancel(client)

    def receive(self) -> tuple[bytes, Reply] | None:
        """Read one message, and return any reply in it with its client, under the client's ticket.

        After a Chunk, the caller must read the raw frame from `socket`.
        """
        name, envelope = self.socket.recv(), self.socket.recv()
        member = self._members.get(name)
        try:
            message = member.session.verify(envelope) if member else None
        except ProtocolError:
            message = None
        if isinstance(message, Result | Chunk | Failed):
            order = self._dispatcher.order_of(name, message.ticket)
            if _ends_task(message):
                self._dispatcher.finish(name, message.ticket)
                self._dispatch()
            return order.client, message._replace(ticket=order.task.ticket)
        sockets.skip_rest(self.socket)
        if member and isinstance(message, Ready):
            waiting, member.outbox = member.outbox or [], None
            for envelope in waiting:
                sockets.send_to(self.socket, name, envelope)
        return None

    def replace_dead_worker(self) -> list[tuple[bytes, Lost]]:
        """Call when `exits` is readable. Return the tasks that were lost, with their clients."""
        exit = self._supervisor.next_exit()
        member = self._members.pop(exit.name)
        cause = f"worker {member.worker_id} (pid {exit.pid}) {_describe_exit(exit)}"
        failed_starts = 0 if member.outbox is None else member.failed_starts + 1
        if failed_starts >= _MOST_FAILED_STARTS:
            raise PoolError(f"workers cannot start: {cause} before it took a task")
        logger.warning("zmqloader %s; starting another", cause)
        lost = self._dispatcher.remove_worker(exit.name)
        self._supervisor.start(self._enrol(member.worker_id, failed_starts), member.worker_id)
        self._dispatch()
        return [(order.client, Lost(order.task.ticket, cause)) for order in lost]

    def close(self) -> None:
        self.socket.close()
        self._supervisor.stop()

    def _enrol(self, worker_id: int, failed_starts: int) -> bytes:
        # The name is new for each process, so it is also the nonce of its session.
        name = secrets.token_hex(NAME_SIZE // 2).encode()
        session = Session(self._secret, name, "bind")
        self._members[name] = _Member(worker_id, session, failed_starts, set(self._inherited))
        self._dispatcher.add_worker(name)
        return name

    def _dispatch(self) -> None:
        for name, task in self._dispatcher.assign():
            jobs = self._members[name].jobs
            if task.job not in jobs:
                jobs.add(task.job)
                self._send(name, Load(task.job, self._pickled[task.job]))
            self._send(name, task)

    def _send(self, name: bytes, message: Message) -> None:
        member = self._members[name]
        envelope = member.session.sign(message)
        if member.outbox is None:
            sockets.send_to(self.socket, name, envelope)  # if it is dead, `exits` will say so
        else:
            member.outbox.append(envelope)


def _bind_privately(router: sockets.Socket) -> str:
    if sys.platform == "linux":
        # An abstract socket leaves no file behind. It has no permissions either, hence the filter.
        router.set(zmq.IPC_FILTER_UID, os.geteuid())
        router.bind(f"ipc://@zmqloader-{secrets.token_hex(12)}")
    else:
        router.bind("tcp://127.0.0.1:*")
    return router.get_string(zmq.LAST_ENDPOINT)


def _ends_task(message: Result | Chunk | Failed) -> bool:
    if isinstance(message, Chunk):
        return message.last
    return isinstance(message, Failed) or not message.sizes


def _describe_exit(exit: Exit) -> str:
    if exit.code >= 0:
        return f"exited with code {exit.code}"
    if exit.code == -signal.SIGKILL:
        return "was killed by SIGKILL, perhaps for lack of memory"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-exit.code, f'signal {-exit.code}')}"
