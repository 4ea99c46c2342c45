"""A worker group is a set of worker processes on this machine, and the socket that reaches them.

A loader's local workers are one group, and each pool has one. The group's owner, which is the
trainer or the pool, polls `socket`, passes on each worker's exit, and calls `tick` once a second.

What happens when a worker dies:

1. Its parent (forking.py or spawner.py) reaps the process, reads its last step and stack from its
   crash log (crash_log.py), and reports the Exit to the owner.
2. The owner calls `handle_exit`, which starts a new worker with the same id, and returns a Lost
   message for each task that the dead one held. That says whether the worker crashed. A hang is a
   crash. SIGKILL and SIGTERM are not, as the batch may be blameless (`Exit.is_crash` in
   processes.py). The group itself never retries a task.
3. Each Lost message goes to the trainer's message loop (_trainer/engine/message_loop.py). For local
   workers, the message loop is the owner and has it already. A pool relays it to the trainer that
   sent the task (_pool/trainers.py).
4. The message loop calls `Scheduler.retry` (_schedule/scheduler.py), which has the retry rules. The
   task gets another attempt, on any local worker or pool, until it has crashed MAX_CRASHES workers
   or been lost MAX_LOSSES times. Then the training loop gets a PoolError in place of the batch.
5. The new attempt makes the same batch, because its seed does not depend on the worker
   (_fetch/seeding.py). It gets a worker to itself (_schedule/dispatcher.py), which writes each step
   to the crash log (worker.py), so that another crash names the sample.

A worker that hangs takes the same path. Its watchdog thread (watchdog.py) reports progress, the
dispatcher decides that it is stuck, and `tick` kills it. `tick` also kills a worker that a signal
has stopped, or that is stuck on a task which is no longer wanted. Neither counts as a crash.
A forked worker whose threads all wait for each other (deadlocks.py) is killed as one that hangs,
even if it is pinned or starting.

With `seeding="worker"` or an IterableDataset, tasks are pinned to workers, and the group does not
replace a worker by itself. _trainer/engine/pinned.py decides whether a new one can take over.
docs/failures.md has all this for users.
"""

import hashlib
import logging
import math
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import zmq

from zmqloader._base.clock import AwakeClock
from zmqloader._schedule.dispatcher import Assignment, Dispatcher, HeldTask, Stuck
from zmqloader._wire import sockets
from zmqloader._wire.messages import (
    ANY_WORKER,
    Ahead,
    Begin,
    Blocked,
    Busy,
    Chunk,
    Exhausted,
    Failed,
    Load,
    Lost,
    Message,
    Output,
    ProtocolError,
    Ready,
    Reply,
    Result,
    Starting,
    Task,
    join_tasks,
)
from zmqloader._wire.signing import Session
from zmqloader._workers.forked.deadlocks import fork_advice
from zmqloader._workers.launcher import Launcher
from zmqloader._workers.processes import Ending, Exit, new_name
from zmqloader._workers.worker import WorkerSetup

logger = logging.getLogger("zmqloader")

_SILENT_SECONDS = 3  # after this long without progress, we check whether a worker is stopped
_DEADLOCK_SECONDS = 12  # and after this long, whether it is deadlocked

Frames = tuple[bytes, bytes | None]  # a signed message, and the raw frame that may follow it


class JoinedJob:
    """A job as the bytes that a spawned worker is sent, with the message that announces them."""

    def __init__(self, data: bytes) -> None:
        self.data, self.load = data, Load(hashlib.sha256(data).digest())


@dataclass
class _Client:
    """How one client's workers are started, and what has become of its pinned ones."""

    begin: Begin
    is_pinned: bool
    launcher: Launcher | None = None  # None until its job is ready
    job: JoinedJob | None = None  # None if the workers inherit their job
    # For each pinned worker that has been asked for: None while it lives, and then why it died.
    deaths: dict[int, Lost | None] = field(default_factory=dict)


@dataclass
class _Process:
    """The group's connection to one worker process."""

    launcher: Launcher
    session: Session
    # Messages wait here until the worker has connected. After that, this is None.
    outbox: list[Frames] | None = field(default_factory=list)
    last_busy: Busy | None = None  # the watchdog's latest report on the running task
    stuck: Stuck | None = None  # set once the group has begun to kill it
    has_answered: bool = False  # whether it has finished a task
    pid: int = 0  # known once it has connected

    @property
    def store(self) -> str:
        """The URL of the store that it is waiting for, if any."""
        return self.last_busy.store if self.last_busy else ""


class WorkerGroup:
    """The workers that make batches for some clients, and that are replaced when they die.

    A client is whoever submits a task: a loader has one, and a pool has one for each trainer. Each
    has workers of its own. A worker is known by its name, which is new for each process. The
    Dispatcher decides which worker gets which task, and this class sends the messages.
    """

    def __init__(
        self,
        context: sockets.Context,
        slots: int,
        depth: int,
        stores: tuple[str, ...] | None = None,
    ) -> None:
        """At most `slots` workers work at once, and each holds at most `depth` tasks at a time.

        `stores` is a pool's `Catalog.paths`.
        """
        self.dispatcher = Dispatcher(slots, depth, new_name)
        self.restarts = 0
        self._is_gathering = False
        self._clock = AwakeClock()
        self._clients: dict[bytes, _Client] = {}
        self._processes: dict[bytes, _Process] = {}
        self.socket = sockets.open_socket(context, zmq.ROUTER, slots)
        self.setup = WorkerSetup(bind_privately(self.socket), secrets.token_bytes(32), stores)

    def __contains__(self, client: bytes) -> bool:
        return client in self._clients

    def begin(self, client: bytes, workers: int, is_pinned: bool, setup: bytes) -> None:
        """Start a client's epoch. If the client is new, its tasks wait until `launch_with`."""
        if client not in self._clients:
            self._clients[client] = _Client(Begin(workers, setup), is_pinned)
            self.dispatcher.allow(client, 0)
        self._clients[client].begin = begin = Begin(workers, setup)
        for worker in self.dispatcher.workers.values():
            if worker.client == client and worker.retired_at == math.inf:
                self._send(worker.name, begin)

    def launch_with(self, client: bytes, launcher: Launcher, job: JoinedJob | None) -> None:
        """Say how to start the client's workers. Each is started when there is a task for it."""
        state = self._clients[client]
        state.launcher, state.job = launcher, job
        self.dispatcher.allow(client, state.begin.workers)
        self._dispatch()

    def set_share(self, client: bytes, share: float) -> None:
        self.dispatcher.set_share(client, share)
        self._dispatch()

    def submit(self, client: bytes, task: Task) -> Lost | None:
        """Queue a task, or say that it is lost because it is pinned to a worker that has died."""
        state = self._clients[client]
        if task.worker not in (range(state.begin.workers) if state.is_pinned else [ANY_WORKER]):
            raise ProtocolError("a task is for a worker that its trainer has not asked for")
        if state.is_pinned:
            deaths = state.deaths
            if task.start:
                deaths[task.worker] = None
            elif death := deaths.get(task.worker, Lost(0, "its worker has ended.", False)):
                return death._replace(ticket=task.ticket)
        self.dispatcher.submit(client, Task(*task[:-2], time.monotonic(), task.bundle))
        self._dispatch()
        return None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Send each worker the tasks that are submitted within the block in one message."""
        was_gathering, self._is_gathering = self._is_gathering, True
        try:
            yield
        finally:
            self._is_gathering = was_gathering
        self._dispatch()

    def read_ahead(self, client: bytes, message: Ahead) -> None:
        """Pass the message to the client's least busy worker. All of them share one cache."""
        if (state := self._clients.get(client)) is None or state.launcher is None:
            return
        workers = self.dispatcher.workers_of(client)
        if not workers and not state.is_pinned:
            workers = [self.dispatcher.add_worker(client, 0)]
            self._start(workers[0].name)
        if workers:
            self._send(min(workers, key=lambda worker: len(worker.held_tasks)).name, message)

    def drop(self, client: bytes, ticket: int | None = None) -> None:
        """Withdraw one task, or all of a client's. A reply to a withdrawn task is discarded."""
        if client in self._clients:
            self.dispatcher.drop(client, ticket)
            self._dispatch()

    def remove(self, client: bytes) -> None:
        """Withdraw a client's tasks and end its workers, each of which may finish its batch."""
        if self._clients.pop(client, None):
            for name in self.dispatcher.remove_client(client, self._clock.now()):
                self._processes[name].launcher.end(name, Ending.STOP)
            self._dispatch()

    def clients_with_retired_workers(self) -> set[bytes]:
        workers = self.dispatcher.workers.values()
        return {worker.client for worker in workers if worker.retired_at < math.inf}

    def uses(self, launcher: Launcher) -> bool:
        """Return True if any worker that the launcher has started has yet to exit."""
        return any(process.launcher is launcher for process in self._processes.values())

    def tick(self) -> None:
        """Kill the workers that are stuck or stopped. They are replaced like any that die."""
        now = self._clock.now()
        for name, process in self._processes.items():
            if process.stuck:  # it has had one tick in which to write its stack
                process.launcher.end(name, Ending.KILL)
        for stuck in self.dispatcher.stuck_workers(now):
            if not (process := self._processes[stuck.worker]).stuck:
                process.stuck = stuck
                process.launcher.end(stuck.worker, Ending.DUMP_STACK)
        for name in self.dispatcher.silent_workers(now, _SILENT_SECONDS):
            self._processes[name].launcher.end(name, Ending.KILL_IF_STOPPED)
        for name, worker in self.dispatcher.workers.items():
            is_silent = worker.held_tasks and now - worker.progressed_at > _DEADLOCK_SECONDS
            if is_silent and self._is_forked(worker.client) and not self._processes[name].store:
                self._processes[name].launcher.end(name, Ending.DUMP_STACK_IF_DEADLOCKED)
        self.dispatcher.free_stuck_slots(now)
        self._dispatch()

    def receive(self) -> tuple[bytes, Reply | Output] | None:
        """Read one message from a worker. If a client wants it, return the client and the message.

        A reply carries the client's own ticket. If it `has_chunk`, the caller must read the raw
        frame from `socket`.
        """
        name, envelope = self.socket.recv(), self.socket.recv()
        process = self._processes.get(name)
        try:
            message = process.session.verify(envelope) if process else None
        except ProtocolError:
            message = None
        if process and isinstance(message, (Result, Chunk, Failed, Exhausted, Busy)):
            client, held = self.dispatcher.workers[name].client, self._record(name, message)
            if held.wanted and isinstance(message, Result):
                seconds = time.monotonic() - held.task.received
                return client, Result(held.task.ticket, *message[1:-1], seconds)
            if held.wanted:
                return client, message._replace(ticket=held.task.ticket)
        sockets.skip_rest(self.socket)
        if isinstance(message, Output):
            return self.dispatcher.workers[name].client, message
        if isinstance(message, Starting):
            self.dispatcher.hear(name, message.ticket, self._clock.now())
            self.dispatcher.workers[name].is_starting = message.is_starting
        elif isinstance(message, Blocked):
            self.dispatcher.free_slot(name)
            self._dispatch()
        elif process and isinstance(message, Ready):
            self.dispatcher.connect(name, self._clock.now())
            process.pid = message.pid
            waiting, process.outbox = process.outbox or [], None
            for frames in waiting:
                sockets.send_to(self.socket, name, *frames)
        return None

    def handle_exit(self, exit: Exit) -> list[tuple[bytes, Lost]]:
        """Replace a worker that has died, and return each lost task with its client."""
        process, worker = self._processes[exit.name], self.dispatcher.workers[exit.name]
        step, stack, stuck = exit.step, exit.stack, process.stuck
        # What the crash log lacks about a stuck worker, its watchdog may have reported.
        if process.last_busy and stuck:
            step, stack = step or process.last_busy.step, stack or process.last_busy.stack
        step = step or ("" if worker.connected or stuck else "starting")
        cause = f"worker {worker.id} (pid {exit.pid}) {stuck.reason if stuck else exit.describe()}"
        cause += f" while {step}" if step else ""
        cause += f", waiting for the server of {process.store}" if stuck and process.store else ""
        report = f"{cause}."
        if stuck and stuck.hung and process.store:
            report += " The server or the network is slow. To wait longer, raise hang_timeout."
        elif exit.was_deadlocked or (stuck and stuck.hung and self._is_forked(worker.client)):
            report += f" {self._advise_on_hang()}"
        report += f" Its stack:\n{stack}" if stack else ""
        lost = self._forget(exit.name, report, stuck.hung if stuck else exit.is_crash)
        if worker.retired_at == math.inf:
            self.restarts += 1
            if not self._clients[worker.client].is_pinned:
                logger.warning("zmqloader %s; starting another", cause)
                # After a failed start the next waits for a task, whose attempts are limited.
                if worker.connected:
                    self._replace(worker.client, worker.id)
        self._dispatch()
        return lost

    def lose_launcher(self, launcher: Launcher, cause: str) -> list[tuple[bytes, Lost]]:
        """Forget the workers of a template that has died, and return their tasks as lost.

        The other tasks of its clients wait for the next `launch_with`.
        """
        for name, client in self._clients.items():
            if client.launcher is launcher:
                client.launcher = None
                self.dispatcher.allow(name, 0)
        names = [name for name, each in self._processes.items() if each.launcher is launcher]
        lost = [pair for name in names for pair in self._forget(name, cause, crashed=False)]
        self._dispatch()
        return lost

    def _is_forked(self, client: bytes) -> bool:
        return client in self._clients and self._clients[client].job is None

    def _advise_on_hang(self) -> str:
        return fork_advice()

    def _forget(self, name: bytes, cause: str, crashed: bool) -> list[tuple[bytes, Lost]]:
        del self._processes[name]
        worker = self.dispatcher.workers[name]
        if worker.retired_at == math.inf:
            self._clients[worker.client].deaths[worker.id] = Lost(0, cause, crashed)
        tasks = self.dispatcher.remove_worker(name)
        return [(worker.client, Lost(task.ticket, cause, crashed)) for task in tasks]

    def _replace(self, client: bytes, worker_id: int) -> None:
        worker = self.dispatcher.add_worker(client, worker_id)
        self._start(worker.name)
        self._send_tasks(self.dispatcher.warm_up(worker, self._clock.now()))

    def _start(self, name: bytes) -> None:
        """Start a worker that the dispatcher has added."""
        worker = self.dispatcher.workers[name]
        client = self._clients[worker.client]
        assert client.launcher is not None
        # The name is new for each process, so it is also the nonce of its session.
        self._processes[name] = _Process(client.launcher, Session(self.setup.secret, name, "bind"))
        client.launcher.start(name, worker.id)
        if client.job is not None:
            self._send(name, client.job.load, client.job.data)
        self._send(name, client.begin)

    def _record(self, name: bytes, reply: Result | Chunk | Failed | Exhausted | Busy) -> HeldTask:
        """Tell the dispatcher that a worker has made progress or finished, and return the task."""
        now, busy = self._clock.now(), reply if isinstance(reply, Busy) else None
        self._processes[name].last_busy = busy
        held = self.dispatcher.hear(name, reply.ticket, now, not busy or busy.moved)
        if _ends_task(reply):
            self._processes[name].has_answered = True
            self.dispatcher.finish(name, reply.ticket, now, not isinstance(reply, Failed))
            self._dispatch()
        return held

    def _dispatch(self) -> None:
        if self.dispatcher.has_queued and not self._is_gathering:
            self._send_tasks(self.dispatcher.assign(self._clock.now()))

    def _send_tasks(self, assignments: list[Assignment]) -> None:
        by_worker: dict[bytes, list[Task]] = {}
        for name, task in assignments:
            by_worker.setdefault(name, []).append(task)
        for name, tasks in by_worker.items():
            if name not in self._processes:
                self._start(name)
            for message in join_tasks(tasks):
                self._send(name, message)

    def _send(self, name: bytes, message: Message, raw: bytes | None = None) -> None:
        process = self._processes[name]
        envelope = process.session.sign(message)
        if process.outbox is None:
            sockets.send_to(self.socket, name, envelope, raw)  # a dead worker's exit is reported
        else:
            process.outbox.append((envelope, raw))


def bind_privately(router: sockets.Socket) -> str:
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
    if isinstance(reply, Result):
        return reply.first == sum(reply.sizes)
    return not isinstance(reply, Busy)
