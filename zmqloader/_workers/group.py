"""A worker group is a set of worker processes on this machine, and the socket that reaches them.

A loader's local workers are one group, and each pool has one. The group's owner, which is the
trainer or the pool, polls `socket` and `exit_fd`, and calls `tick` once a second.

What happens when a worker dies:

1. The launcher (template.py or spawner.py) reaps the process, reads its last step and stack from
   its crash log (crash_log.py), and makes `exit_fd` readable.
2. The owner calls `next_death`, which says how the worker ended and whether that counts as a crash.
   A hang is a crash. SIGKILL and SIGTERM are not, as the batch may be blameless (`Exit.is_crash` in
   processes.py).
3. The owner calls `replace`, which starts a new worker with the same id, and returns a Lost message
   for each task that the dead one held. The group itself never retries a task. If workers keep
   dying before they connect, `replace` raises PoolError instead.
4. Each Lost message goes to the trainer's message loop (_trainer/engine/message_loop.py). For local
   workers, the message loop is the owner and has it already. A pool relays it to the trainer that
   sent the task (_pool/server.py and _pool/trainers.py).
5. The message loop calls `Scheduler.retry` (_schedule/scheduler.py), which has the retry rules. The
   task gets another attempt, on any local worker or pool, until it has crashed MAX_CRASHES workers
   or been lost MAX_LOSSES times. Then the training loop gets a PoolError in place of the batch.
6. The new attempt makes the same batch, because its seed does not depend on the worker
   (_fetch/seeding.py). It gets a worker to itself (_schedule/dispatcher.py), which writes each step
   to the crash log (worker.py), so that another crash names the sample.

A worker that hangs takes the same path. Its watchdog thread (watchdog.py) reports progress, the
dispatcher decides that it is stuck, and `tick` kills it. `tick` also kills a worker that a signal
has stopped, or that is stuck on a task which is no longer wanted. Neither counts as a crash.

Two deaths cannot be repaired. With `seeding="worker"` or an IterableDataset, no other worker can
make the same batches, so the message loop raises PoolError after step 2, and never calls `tick`. If
the template dies, `next_death` raises PoolError. docs/failures.md has all this for users.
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
from zmqloader._wire.signing import Session
from zmqloader._workers.launcher import Launcher
from zmqloader._workers.processes import NAME_SIZE, Ending
from zmqloader._workers.spawner import SpawnLauncher
from zmqloader._workers.template import ForkLauncher
from zmqloader._workers.worker import WorkerSetup

logger = logging.getLogger("zmqloader")

_MAX_FAILED_STARTS = 3  # in a row; three times as many are allowed if the last was not a crash
_SILENT_SECONDS = 3  # after this long without progress, we check whether a worker is stopped

Frames = tuple[bytes, bytes | None]  # a signed message, and the raw frame that may follow it


@dataclass
class _WorkerState:
    """What the group knows about one worker process."""

    worker_id: int
    session: Session
    failed_starts: int  # how many workers with this id died in a row before they connected
    jobs: set[bytes]  # the digests of the jobs that it has
    # Messages wait here until the worker has connected. After that, this is None.
    outbox: list[Frames] | None = field(default_factory=list)
    last_busy: Busy | None = None  # the watchdog's latest report on the running task
    kill_reason: str = ""  # set once the group has begun to kill it


class Death(NamedTuple):
    """How one worker ended, in the words that logs and errors use."""

    name: bytes
    cause: str
    stack: str
    crashed: bool  # it crashed or hung, so its task may be to blame

    def __str__(self) -> str:
        return self.cause + (f". Its stack:\n{self.stack}" if self.stack else ".")


class WorkerGroup:
    """A set of workers that make batches for clients, and that are replaced when they die.

    A client is whoever submits a task: a loader has one, and a pool has one for each trainer. A
    worker is known by its name, which is new for each process, and a job by the digest of its
    pickle. The Dispatcher decides which worker gets which task, and this class sends the messages.
    """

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
        """Start `size` workers, each of which holds at most `depth` tasks at a time.

        Only forked workers can have `inherited` jobs, which need no pickling. Give other jobs to
        `add_job`. `stores` has the paths of the stores that a pool serves, by content id.
        """
        self._secret = secrets.token_bytes(32)
        self._inherited_jobs = set(inherited)
        self._pickled_jobs: dict[bytes, bytes] = {}
        self.dispatcher = Dispatcher(depth)
        self.restarts = 0
        self._clock = AwakeClock()
        # The last task that succeeded. A new worker repeats it to warm up: see `replace`.
        self._warm_up_task: HeldTask | None = None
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
        self.exit_fd = self._launcher.fileno()

    def add_job(self, digest: bytes, pickled: bytes) -> None:
        """Keep a pickled job. Each worker is sent it along with its first task of that job."""
        self._pickled_jobs[digest] = pickled

    def has_job(self, digest: bytes) -> bool:
        return digest in self._pickled_jobs

    def drop_job(self, digest: bytes) -> None:
        """Remove a job from the group and its workers. None of its tasks may still be queued."""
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
        """Queue a task for whichever worker the dispatcher chooses."""
        self.dispatcher.submit(client, task._replace(received=time.monotonic()))
        self._dispatch()

    def submit_to(self, worker_id: int, client: bytes, task: Task) -> None:
        """Send a task to one particular worker, for batches that depend on that worker's state."""
        self._assign_to(
            self._names[worker_id], HeldTask(client, task._replace(received=time.monotonic()))
        )

    def drop(self, client: bytes, ticket: int) -> None:
        """Withdraw one task. If a worker holds it already, its reply is discarded."""
        self.dispatcher.drop(client, ticket)
        self._dispatch()

    def cancel(self, client: bytes, gone: bool = False) -> None:
        """Withdraw all of a client's tasks.

        If the client is `gone` for good, a worker that stays busy with one of them is soon killed.
        """
        self.dispatcher.cancel(client, self._clock.now() if gone else math.inf)
        self._warm_up_task = None
        self._dispatch()

    def tick(self) -> None:
        """Kill the workers that are stuck or stopped. They are replaced like any that die."""
        now = self._clock.now()
        for name, worker in self._workers.items():
            if worker.kill_reason:  # it has had one tick in which to write its stack
                self._launcher.end(name, Ending.KILL)
        for name, kill_reason in self.dispatcher.stuck_workers(now):
            if not self._workers[name].kill_reason:
                self._workers[name].kill_reason = kill_reason
                self._launcher.end(name, Ending.DUMP_STACK)
        for name in self.dispatcher.silent_workers(now, _SILENT_SECONDS):
            self._launcher.end(name, Ending.KILL_IF_STOPPED)

    def receive(self) -> tuple[bytes, Reply] | None:
        """Read one message from a worker. If a client wants it, return the client and the reply.

        The reply carries the client's own ticket. After a Chunk, the caller must read the raw frame
        from `socket`.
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
        """Describe one worker that has died. Call this when `exit_fd` is readable."""
        exit = self._launcher.next_exit()
        worker = self._workers[exit.name]
        step, stack = exit.step, exit.stack
        # What the crash log lacks about a stuck worker, its watchdog may have reported.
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
        """Start a worker in place of a dead one, and return each lost task with its client."""
        worker = self._workers.pop(death.name)
        failed_starts = 0 if worker.outbox is None else worker.failed_starts + 1
        if failed_starts >= (_MAX_FAILED_STARTS if death.crashed else 3 * _MAX_FAILED_STARTS):
            raise PoolError(f"workers cannot start: before it took a task, {death}")
        logger.warning("zmqloader %s; starting another", death.cause)
        self.restarts += 1
        held_tasks = self.dispatcher.remove_worker(death.name)
        name = self._register(worker.worker_id, failed_starts)
        self._launcher.start(name, worker.worker_id)
        if any(not held.wanted for held in held_tasks):  # a warm-up task may have killed it
            self._warm_up_task = None
        if self._warm_up_task and len(self._workers) > 1:
            # A new worker's imports may take seconds. It does them for a batch that nobody waits
            # for, while the other workers take the real tasks.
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
        """Prepare for a worker that is about to be started, and return its name."""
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
        """Tell the dispatcher that a worker has made progress or finished, and return the task."""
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
        """Send a task, and before it the task's job if the worker does not have that yet."""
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
            sockets.send_to(self.socket, name, envelope, raw)  # `exit_fd` reports a dead worker
        else:
            worker.outbox.append((envelope, raw))


def _bind_privately(router: sockets.Socket) -> str:
    """Bind to an address that other machines cannot reach, and return it."""
    if sys.platform == "linux" and zmq.has("ipc"):
        # An abstract socket leaves no file behind. It has no file permissions either, so a filter
        # keeps other users out.
        router.set(zmq.IPC_FILTER_UID, os.geteuid())
        router.bind(f"ipc://@zmqloader-{secrets.token_hex(12)}")
    else:
        router.bind("tcp://127.0.0.1:*")
    return router.get_string(zmq.LAST_ENDPOINT)


def _ends_task(reply: Reply) -> bool:
    """Return True if this is the last message that a worker sends about its task."""
    if isinstance(reply, Chunk):
        return reply.last
    return not (isinstance(reply, Busy) or (isinstance(reply, Result) and reply.sizes))
