"""A crew: worker processes on this machine, and the socket that reaches them.

A trainer's local workers are a crew, and so are a pool's. The owner polls `socket` and `exits`.
"""

import logging
import os
import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

import zmq

from zmqloader._errors import PoolError
from zmqloader._pool.dispatcher import Assignment, Dispatcher
from zmqloader._pool.job import Job
from zmqloader._pool.processes import NAME_SIZE
from zmqloader._pool.spawner import Spawner
from zmqloader._pool.supervisor import Supervisor
from zmqloader._pool.worker import WorkerSetup
from zmqloader._wire import sockets
from zmqloader._wire.messages import (
    Chunk,
    Exhausted,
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
    outbox: list[tuple[bytes, bytes | None]] | None = field(
        default_factory=list
    )  # None once it has connected


class Crew:
    def __init__(
        self,
        context: sockets.Context,
        size: int,
        depth: int,
        inherited: Mapping[bytes, Job],
        *,
        fork: bool,
    ) -> None:
        """Only forked workers can inherit jobs. Others are given them with `add_job`."""
        self._secret = secrets.token_bytes(32)
        self._inherited = set(inherited)
        self._pickled: dict[bytes, bytes] = {}
        self._dispatcher = Dispatcher(depth)
        self._members: dict[bytes, _Member] = {}
        self._names: dict[int, bytes] = {}  # by worker id
        self.socket = sockets.open_socket(context, zmq.ROUTER, size)
        try:
            setup = WorkerSetup(_bind_privately(self.socket), self._secret, size, inherited)
            names = [self._enrol(worker_id, 0) for worker_id in range(size)]
            self._launcher = (Supervisor if fork else Spawner)(setup, names)
        except BaseException:
            self.socket.close()
            raise
        self.exits = self._launcher.fileno()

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

    def submit_to(self, worker_id: int, client: bytes, task: Task) -> None:
        self._hand_over(self._dispatcher.assign_to(self._names[worker_id], client, task))

    def cancel(self, client: bytes) -> None:
        self._dispatcher.cancel(client)

    def kill_workers_of(self, client: bytes) -> None:
        """They are replaced like any that die."""
        for name in self._dispatcher.workers_of(client):
            logger.warning(
                "worker %d is stuck on an abandoned batch", self._members[name].worker_id
            )
            self._launcher.kill(name)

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
        if isinstance(message, Result | Chunk | Failed | Exhausted):
            order = self._dispatcher.order_of(name, message.ticket)
            if _ends_task(message):
                self._dispatcher.finish(name, message.ticket)
                self._dispatch()
            return order.client, message._replace(ticket=order.task.ticket)
        sockets.skip_rest(self.socket)
        if member and isinstance(message, Ready):
            waiting, member.outbox = member.outbox or [], None
            for frames in waiting:
                sockets.send_to(self.socket, name, *frames)
        return None

    def next_death(self) -> tuple[bytes, str]:
        """Call when `exits` is readable. Return the dead worker's name, and what became of it."""
        exit = self._launcher.next_exit()
        worker_id = self._members[exit.name].worker_id
        return exit.name, f"worker {worker_id} (pid {exit.pid}) {exit.describe()}"

    def replace(self, name: bytes, cause: str) -> list[tuple[bytes, Lost]]:
        """Return the tasks that were lost with the dead worker, and their clients."""
        member = self._members.pop(name)
        failed_starts = 0 if member.outbox is None else member.failed_starts + 1
        if failed_starts >= _MOST_FAILED_STARTS:
            raise PoolError(f"workers cannot start: {cause} before it took a task")
        logger.warning("zmqloader %s; starting another", cause)
        lost = self._dispatcher.remove_worker(name)
        self._launcher.start(self._enrol(member.worker_id, failed_starts), member.worker_id)
        self._dispatch()
        return [(order.client, Lost(order.task.ticket, cause)) for order in lost]

    def close(self) -> None:
        self.socket.close()
        self._launcher.stop()

    def _enrol(self, worker_id: int, failed_starts: int) -> bytes:
        # The name is new for each process, so it is also the nonce of its session.
        name = secrets.token_hex(NAME_SIZE // 2).encode()
        session = Session(self._secret, name, "bind")
        self._members[name] = _Member(worker_id, session, failed_starts, set(self._inherited))
        self._names[worker_id] = name
        self._dispatcher.add_worker(name)
        return name

    def _dispatch(self) -> None:
        for assignment in self._dispatcher.assign():
            self._hand_over(assignment)

    def _hand_over(self, assignment: Assignment) -> None:
        name, task = assignment
        jobs = self._members[name].jobs
        if task.job not in jobs:
            jobs.add(task.job)
            self._send(name, Load(task.job), self._pickled[task.job])
        self._send(name, task)

    def _send(self, name: bytes, message: Message, raw: bytes | None = None) -> None:
        member = self._members[name]
        envelope = member.session.sign(message)
        if member.outbox is None:
            sockets.send_to(self.socket, name, envelope, raw)  # if it is dead, `exits` says so
        else:
            member.outbox.append((envelope, raw))


def _bind_privately(router: sockets.Socket) -> str:
    if sys.platform == "linux" and zmq.has("ipc"):
        # An abstract socket leaves no file behind. It has no permissions either, hence the filter.
        router.set(zmq.IPC_FILTER_UID, os.geteuid())
        router.bind(f"ipc://@zmqloader-{secrets.token_hex(12)}")
    else:
        router.bind("tcp://127.0.0.1:*")
    return router.get_string(zmq.LAST_ENDPOINT)


def _ends_task(message: Result | Chunk | Failed | Exhausted) -> bool:
    if isinstance(message, Chunk):
        return message.last
    return not (isinstance(message, Result) and message.sizes)
