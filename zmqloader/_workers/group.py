"""A crew: worker processes on this machine, and the socket that reaches them.

A trainer's local workers are a crew, and so are a pool's. The owner polls `socket` and `exits`,
and calls `tick` once a second.
"""

import logging
import math
import os
import secrets
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import zmq

from zmqloader._base.clock import AwakeClock
from zmqloader._base.errors import PoolError
from zmqloader._fetch.job import Job
from zmqloader._schedule.dispatcher import Assignment, Dispatcher, HeldTask
from zmqloader._wire import sockets
from zmqloader._wire.messages import (
    Busy,
    Chunk,
    Exhausted,
    Failed,
    Forget,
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
from zmqloader._workers.processes import NAME_SIZE, Ending
from zmqloader._workers.spawner import SpawnLauncher
from zmqloader._workers.template import ForkLauncher
from zmqloader._workers.worker import WorkerSetup

logger = logging.getLogger("zmqloader")

_MOST_FAILED_STARTS = 3
_STOPPED_SECONDS = 3  # of silence, before we ask whether a worker has been stopped

Frames = tuple[bytes, bytes | None]


@dataclass
class _Member:
    worker_id: int
    session: Session
    failed_starts: int  # by the workers that this one replaces
    jobs: set[bytes]
    outbox: list[Frames] | None = field(default_factory=list)  # None once it has connected
    busy: Busy | None = None  # the last word on its running task
    verdict: str = ""  # why we are killing it


class Death(NamedTuple):
    name: bytes
    cause: str
    stack: str
    crashed: bool

    def __str__(self) -> str:
        return self.cause + (f". Its stack:\n{self.stack}" if self.stack else ".")


class WorkerGroup:
    def __init__(
        self,
        context: sockets.Context,
        size: int,
        depth: int,
        inherited: Mapping[bytes, Job],
        *,
        fork: bool,
        stores: Mapping[str, str] | None = None,
    ) -> None:
        """Only forked workers can inherit jobs. Others are given them with `add_job`."""
        self._secret = secrets.token_bytes(32)
        self._inherited = set(inherited)
        self._pickled: dict[bytes, bytes] = {}
        self.dispatcher = Dispatcher(depth)
        self.restarts = 0
        self._clock = AwakeClock()
        self._proven: HeldTask | None = None  # the last task that went well
        self._members: dict[bytes, _Member] = {}
        self._names: dict[int, bytes] = {}  # by worker id
        self.socket = sockets.open_socket(context, zmq.ROUTER, size)
        try:
            setup = WorkerSetup(_bind_privately(self.socket), self._secret, size, inherited, stores)
            names = [self._enrol(worker_id, 0) for worker_id in range(size)]
            self._launcher = (ForkLauncher if fork else SpawnLauncher)(setup, names)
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
        self._proven = None
        for name, member in self._members.items():
            if digest in member.jobs:
                member.jobs.remove(digest)
                self._send(name, Unload(digest))

    def forget_code(self) -> None:
        for name in self._members:
            self._send(name, Forget())

    def submit(self, client: bytes, task: Task) -> None:
        self.dispatcher.submit(client, task._replace(received=time.monotonic()))
        self._dispatch()

    def submit_to(self, worker_id: int, client: bytes, task: Task) -> None:
        self._assign_to(
            self._names[worker_id], HeldTask(client, task._replace(received=time.monotonic()))
        )

    def drop(self, client: bytes, ticket: int) -> None:
        self.dispatcher.drop(client, ticket)
        self._dispatch()

    def cancel(self, client: bytes, gone: bool = False) -> None:
        self.dispatcher.cancel(client, self._clock.now() if gone else math.inf)
        self._proven = None
        self._dispatch()

    def tick(self) -> None:
        """Kill the workers that are stuck. They are replaced like any that die."""
        now = self._clock.now()
        for name, member in self._members.items():
            if member.verdict:  # it has had a tick in which to write its stack
                self._launcher.end(name, Ending.KILL)
        for name, verdict in self.dispatcher.stuck_workers(now):
            if not self._members[name].verdict:
                self._members[name].verdict = verdict
                self._launcher.end(name, Ending.DUMP_STACK)
        for name in self.dispatcher.silent_workers(now, _STOPPED_SECONDS):
            self._launcher.end(name, Ending.KILL_IF_STOPPED)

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
        if member and isinstance(message, Result | Chunk | Failed | Exhausted | Busy):
            held = self._follow(name, member, message)
            if held.wanted and isinstance(message, Result):
                seconds = time.monotonic() - held.task.received
                return held.client, message._replace(ticket=held.task.ticket, held=seconds)
            if held.wanted:
                return held.client, message._replace(ticket=held.task.ticket)
        sockets.skip_rest(self.socket)
        if member and isinstance(message, Ready):
            self.dispatcher.connect(name, self._clock.now())
            waiting, member.outbox = member.outbox or [], None
            for frames in waiting:
                sockets.send_to(self.socket, name, *frames)
        return None

    def next_death(self) -> Death:
        """Call when `exits` is readable."""
        exit = self._launcher.next_exit()
        member = self._members[exit.name]
        step, stack = exit.step, exit.stack
        if member.busy and member.verdict:
            step, stack = step or member.busy.step, stack or member.busy.stack
        cause = f"worker {member.worker_id} (pid {exit.pid}) {member.verdict or exit.describe()}"
        cause += f" while {step}" if step else ""
        return Death(
            exit.name,
            cause,
            stack,
            member.verdict.startswith("hung") if member.verdict else exit.is_crash,
        )

    def replace(self, death: Death) -> list[tuple[bytes, Lost]]:
        """Return the tasks that were lost with the dead worker, and their clients."""
        member = self._members.pop(death.name)
        failed_starts = 0 if member.outbox is None else member.failed_starts + 1
        if failed_starts >= (_MOST_FAILED_STARTS if death.crashed else 3 * _MOST_FAILED_STARTS):
            raise PoolError(f"workers cannot start: before it took a task, {death}")
        logger.warning("zmqloader %s; starting another", death.cause)
        self.restarts += 1
        held_tasks = self.dispatcher.remove_worker(death.name)
        name = self._enrol(member.worker_id, failed_starts)
        self._launcher.start(name, member.worker_id)
        if any(not held.wanted for held in held_tasks):  # it may have died of a warm-up
            self._proven = None
        if self._proven and len(self._members) > 1:
            # Its imports may take seconds. Let it do them for a batch that nobody waits for.
            self._assign_to(name, HeldTask(self._proven.client, self._proven.task, wanted=False))
        self._dispatch()
        return [
            (held.client, Lost(held.task.ticket, str(death), death.crashed))
            for held in held_tasks
            if held.wanted
        ]

    def close(self) -> None:
        self.socket.close()
        self._launcher.stop()

    def _enrol(self, worker_id: int, failed_starts: int) -> bytes:
        # The name is new for each process, so it is also the nonce of its session.
        name = secrets.token_hex(NAME_SIZE // 2).encode()
        session = Session(self._secret, name, "bind")
        self._members[name] = _Member(worker_id, session, failed_starts, set(self._inherited))
        self._names[worker_id] = name
        self.dispatcher.add_worker(name, connected=False)
        return name

    def _follow(
        self, name: bytes, member: _Member, message: Result | Chunk | Failed | Exhausted | Busy
    ) -> HeldTask:
        now = self._clock.now()
        member.busy = message if isinstance(message, Busy) else None
        held = self.dispatcher.hear(name, message.ticket, now, not member.busy or member.busy.moved)
        if _ends_task(message):
            if held.wanted and not isinstance(message, Failed):
                self._proven = held
            self.dispatcher.finish(name, message.ticket, now)
            self._dispatch()
        return held

    def _dispatch(self) -> None:
        for assignment in self.dispatcher.assign(self._clock.now()):
            self._hand_over(assignment)

    def _assign_to(self, name: bytes, held: HeldTask) -> None:
        self._hand_over(self.dispatcher.assign_to(name, held, self._clock.now()))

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


def _ends_task(reply: Reply) -> bool:
    if isinstance(reply, Chunk):
        return reply.last
    return not (isinstance(reply, Busy) or (isinstance(reply, Result) and reply.sizes))
