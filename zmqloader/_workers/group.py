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
from zmqloader._workers.launcher import Launcher
from zmqloader._workers.processes import NAME_SIZE, Ending
from zmqloader._workers.spawner import SpawnLauncher
from zmqloader._workers.template import ForkLauncher
from zmqloader._workers.worker import WorkerSetup

logger = logging.getLogger("zmqloader")

_MAX_FAILED_STARTS = 3
_SILENT_SECONDS = 3  # of silence, before we ask whether a worker has been stopped

Frames = tuple[bytes, bytes | None]


@dataclass
class _WorkerState:
    worker_id: int
    session: Session
    failed_starts: int  # by the workers that this one replaces
    jobs: set[bytes]
    outbox: list[Frames] | None = field(default_factory=list)  # None once it has connected
    last_busy: Busy | None = None  # the last word on its running task
    kill_reason: str = ""  # why we are killing it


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
        self._inherited_jobs = set(inherited)
        self._pickled_jobs: dict[bytes, bytes] = {}
        self.dispatcher = Dispatcher(depth)
        self.restarts = 0
        self._clock = AwakeClock()
        self._warm_up_task: HeldTask | None = None  # the last task that went well
        self._workers: dict[bytes, _WorkerState] = {}
        self._names: dict[int, bytes] = {}  # by worker id
        self.socket = sockets.open_socket(context, zmq.ROUTER, size)
        try:
            setup = WorkerSetup(_bind_privately(self.socket), self._secret, size, inherited, stores)
            names = [self._register(worker_id, 0) for worker_id in range(size)]
            self._launcher: Launcher = (ForkLauncher if fork else SpawnLauncher)(setup, names)
        except BaseException:
            self.socket.close()
            raise
        self.exits = self._launcher.fileno()

    def add_job(self, digest: bytes, pickled: bytes) -> None:
        self._pickled_jobs[digest] = pickled

    def has_job(self, digest: bytes) -> bool:
        return digest in self._pickled_jobs

    def drop_job(self, digest: bytes) -> None:
        """No task of this job may still be waiting for a worker."""
        self._pickled_jobs.pop(digest, None)
        self._warm_up_task = None
        for name, worker in self._workers.items():
            if digest in worker.jobs:
                worker.jobs.remove(digest)
                self._send(name, Unload(digest))

    def forget_code(self) -> None:
        for name in self._workers:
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
        self._warm_up_task = None
        self._dispatch()

    def tick(self) -> None:
        """Kill the workers that are stuck. They are replaced like any that die."""
        now = self._clock.now()
        for name, worker in self._workers.items():
            if worker.kill_reason:  # it has had a tick in which to write its stack
                self._launcher.end(name, Ending.KILL)
        for name, kill_reason in self.dispatcher.stuck_workers(now):
            if not self._workers[name].kill_reason:
                self._workers[name].kill_reason = kill_reason
                self._launcher.end(name, Ending.DUMP_STACK)
        for name in self.dispatcher.silent_workers(now, _SILENT_SECONDS):
            self._launcher.end(name, Ending.KILL_IF_STOPPED)

    def receive(self) -> tuple[bytes, Reply] | None:
        """Read one message, and return any reply in it with its client, under the client's ticket.

        After a Chunk, the caller must read the raw frame from `socket`.
        """
        name, envelope = self.socket.recv(), self.socket.recv()
        worker = self._workers.get(name)
        try:
            message = worker.session.verify(envelope) if worker else None
        except ProtocolError:
            message = None
        if worker and isinstance(message, Result | Chunk | Failed | Exhausted | Busy):
            held = self._record_reply(name, worker, message)
            if held.wanted and isinstance(message, Result):
                seconds = time.monotonic() - held.task.received
                return held.client, message._replace(ticket=held.task.ticket, held=seconds)
            if held.wanted:
                return held.client, message._replace(ticket=held.task.ticket)
        sockets.skip_rest(self.socket)
        if worker and isinstance(message, Ready):
            self.dispatcher.connect(name, self._clock.now())
            waiting, worker.outbox = worker.outbox or [], None
            for frames in waiting:
                sockets.send_to(self.socket, name, *frames)
        return None

    def next_death(self) -> Death:
        """Call when `exits` is readable."""
        exit = self._launcher.next_exit()
        worker = self._workers[exit.name]
        step, stack = exit.step, exit.stack
        if worker.last_busy and worker.kill_reason:
            step, stack = step or worker.last_busy.step, stack or worker.last_busy.stack
        cause = (
            f"worker {worker.worker_id} (pid {exit.pid}) {worker.kill_reason or exit.describe()}"
        )
        cause += f" while {step}" if step else ""
        return Death(
            exit.name,
            cause,
            stack,
            worker.kill_reason.startswith("hung") if worker.kill_reason else exit.is_crash,
        )

    def replace(self, death: Death) -> list[tuple[bytes, Lost]]:
        """Return the tasks that were lost with the dead worker, and their clients."""
        worker = self._workers.pop(death.name)
        failed_starts = 0 if worker.outbox is None else worker.failed_starts + 1
        if failed_starts >= (_MAX_FAILED_STARTS if death.crashed else 3 * _MAX_FAILED_STARTS):
            raise PoolError(f"workers cannot start: before it took a task, {death}")
        logger.warning("zmqloader %s; starting another", death.cause)
        self.restarts += 1
        held_tasks = self.dispatcher.remove_worker(death.name)
        name = self._register(worker.worker_id, failed_starts)
        self._launcher.start(name, worker.worker_id)
        if any(not held.wanted for held in held_tasks):  # it may have died of a warm-up
            self._warm_up_task = None
        if self._warm_up_task and len(self._workers) > 1:
            # Its imports may take seconds. Let it do them for a batch that nobody waits for.
            self._assign_to(
                name, HeldTask(self._warm_up_task.client, self._warm_up_task.task, wanted=False)
            )
        self._dispatch()
        return [
            (held.client, Lost(held.task.ticket, str(death), death.crashed))
            for held in held_tasks
            if held.wanted
        ]

    def close(self) -> None:
        self.socket.close()
        self._launcher.stop()

    def _register(self, worker_id: int, failed_starts: int) -> bytes:
        # The name is new for each process, so it is also the nonce of its session.
        name = secrets.token_hex(NAME_SIZE // 2).encode()
        session = Session(self._secret, name, "bind")
        self._workers[name] = _WorkerState(
            worker_id, session, failed_starts, set(self._inherited_jobs)
        )
        self._names[worker_id] = name
        self.dispatcher.add_worker(name, connected=False)
        return name

    def _record_reply(
        self, name: bytes, worker: _WorkerState, message: Result | Chunk | Failed | Exhausted | Busy
    ) -> HeldTask:
        now = self._clock.now()
        worker.last_busy = message if isinstance(message, Busy) else None
        held = self.dispatcher.hear(
            name, message.ticket, now, not worker.last_busy or worker.last_busy.moved
        )
        if _ends_task(message):
            if held.wanted and not isinstance(message, Failed):
                self._warm_up_task = held
            self.dispatcher.finish(name, message.ticket, now)
            self._dispatch()
        return held

    def _dispatch(self) -> None:
        for assignment in self.dispatcher.assign(self._clock.now()):
            self._send_task(assignment)

    def _assign_to(self, name: bytes, held: HeldTask) -> None:
        self._send_task(self.dispatcher.assign_to(name, held, self._clock.now()))

    def _send_task(self, assignment: Assignment) -> None:
        name, task = assignment
        jobs = self._workers[name].jobs
        if task.job not in jobs:
            jobs.add(task.job)
            self._send(name, Load(task.job), self._pickled_jobs[task.job])
        self._send(name, task)

    def _send(self, name: bytes, message: Message, raw: bytes | None = None) -> None:
        worker = self._workers[name]
        envelope = worker.session.sign(message)
        if worker.outbox is None:
            sockets.send_to(self.socket, name, envelope, raw)  # if it is dead, `exits` says so
        else:
            worker.outbox.append((envelope, raw))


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
