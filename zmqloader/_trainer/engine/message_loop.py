"""Moves messages between the scheduler and its sources: the local workers and the pools."""

import logging
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import zmq

from zmqloader._base.clock import AwakeClock
from zmqloader._base.errors import PoolError
from zmqloader._client.connection import ConnectionLost, ConnectionState
from zmqloader._client.job_connection import JobConnection
from zmqloader._client.pool_set import PoolSet
from zmqloader._fetch.job import Job
from zmqloader._schedule.scheduler import MAX_CRASHES, PendingBatch, Scheduler
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._trainer.batch import LOCAL, BatchTiming
from zmqloader._trainer.engine.memory import Memory
from zmqloader._trainer.engine.receiver import IncomingBatch, Receiver
from zmqloader._trainer.engine.socket_lock import SocketLock
from zmqloader._trainer.sampler.ranks import rank_and_size
from zmqloader._trainer.settings import EpochSeed, Settings
from zmqloader._wire import messages, sockets
from zmqloader._wire.messages import PING_SECONDS, Exhausted, Failed, ProtocolError, Reply
from zmqloader._workers.group import WorkerGroup

logger = logging.getLogger("zmqloader")

Source: TypeAlias = WorkerGroup | int | JobConnection  # an int is one local worker
Outcome: TypeAlias = IncomingBatch | Failed | Exception

# The name of the local worker group's only client, and of the job that forked workers inherit.
_LOCAL = b""


class MessageLoop:
    """Sends the tasks that the scheduler assigns, and tells the scheduler what comes back.

    It is not thread-safe, so its caller must hold the `SocketLock`.
    """

    def __init__(self, settings: Settings, memory: Memory, socket_lock: SocketLock) -> None:
        self.scheduler: Scheduler[Source, Outcome | Exhausted] = Scheduler(
            settings.prefetch_factor, settings.in_order, settings.stateful
        )
        self.clock = AwakeClock()
        self._settings = settings
        self._receiver = Receiver(memory)
        self._context = sockets.new_context()
        self.pools = PoolSet(
            self._context,
            settings.pools,
            settings.key,
            settings.encrypt,
            settings.pool_timeout,
            socket_lock.wake,
        )
        self._group: WorkerGroup | None = None
        self._job: Job | None = None
        self._local_job = _LOCAL
        self._pickled: PickledJob | None = None
        self._seed: EpochSeed | None = None  # None between epochs
        self._wakeup_handler = {socket_lock.wakeup_fd: socket_lock.clear_wakeup}
        self._next_tick = self.clock.now() + PING_SECONDS
        self._taken_at_tick = 0
        self._active = True
        self._update_poll_list()

    def begin(self, job: Job, seed: EpochSeed, first_worker: int) -> None:
        """Start an epoch: start the local workers if need be, and offer the job to the pools."""
        settings = self._settings
        self._job, self._seed, self._active = job, seed, True
        spawns = settings.num_workers and not settings.fork
        if (settings.pools or spawns) and not (settings.persistent and self._pickled):
            self._pickled = PickledJob.of(job, for_pools=bool(settings.pools))
        if size := settings.num_workers:
            now = self.clock.now()
            self._group = self._group or self._start_group(job)
            if settings.stateful:
                for offset in range(size):
                    self.scheduler.set_source((first_worker + offset) % size, 1, 1, now)
            else:
                self.scheduler.set_source(self._group, size, size, now)
        if self._pickled:
            self.pools.open(self._pickled, rank_and_size()[1])
        self.pools.update()
        self._update_poll_list()

    def end(self) -> None:
        """Cancel the epoch's tasks, and stop the local workers unless they are persistent."""
        # A pool keeps the job after a whole epoch, as the next is likely to have the same one.
        release = self.scheduler.taken < self.scheduler.added and not self._settings.persistent
        self._job = self._seed = None
        self.scheduler.reset()
        self._receiver.reset()
        for connection in self.pools.connections:
            connection.send_if_joined(messages.Cancel(release))
        if self._group is not None:
            self._group.cancel(_LOCAL)
            if not self._settings.persistent:
                group, self._group = self._group, None
                group.close()
                self._update_poll_list()

    def close(self) -> None:
        self.scheduler.reset()
        self._receiver.reset()
        self._handlers.clear()
        try:
            self.pools.close()
        finally:
            if self._group is not None:
                self._group.close()
            self._context.destroy()

    def dispatch(self) -> None:
        """Withdraw the attempts that are no longer needed, and send those newly assigned."""
        if self._seed is None:
            return
        while self.scheduler.withdrawn:
            source, ticket = self.scheduler.withdrawn.pop()
            self._receiver.forget(ticket)
            if isinstance(source, JobConnection):
                source.send_if_joined(messages.Drop(ticket))
            elif isinstance(source, WorkerGroup):
                source.drop(_LOCAL, ticket)
        for source, ticket, pending in self.scheduler.assign(self.clock.now()):
            task = messages.Task(
                ticket, pending.attempt, self._local_job, *self._seed, pending.batch,
                pending.indices, self._settings.hang_timeout,
            )  # fmt: skip
            if isinstance(source, JobConnection):
                source.submit(task)
            elif isinstance(source, WorkerGroup):
                source.submit(_LOCAL, task)
            elif self._group is not None:
                self._group.submit_to(source, _LOCAL, task)

    def step(self, timeout: float = PING_SECONDS) -> None:
        """Wait for the next messages, or for a wake-up, and act on them."""
        handlers = self._handlers
        timeout = max(0, min(timeout, self._next_tick - self.clock.now()))
        for source, _ in zmq.zmq_poll(self._poll_list, int(1000 * timeout) + 1):
            if handlers is self._handlers:  # if the list has changed, this socket may be closed
                handlers[source]()
        if (now := self.clock.now()) >= self._next_tick:
            self._next_tick = now + PING_SECONDS
            self._tick()
        elif self.pools.discovery.changed:
            self.pools.update()
            self._update_poll_list()

    def describe_wait(self) -> str:
        """Say what the loop is waiting for, in words that follow "waiting for"."""
        pending = self.scheduler.oldest_in_flight()
        if pending is None:
            return f"a pool to accept tasks: {self.pools.describe()}"
        source = self.scheduler.source_of(pending.tickets[0])
        maker = source if isinstance(source, JobConnection) else "a local worker"
        return f"{self._name(pending)} from {maker}{pending.report}"

    def explain(self, pending: PendingBatch) -> PoolError:
        """Return the error for a batch that the scheduler has given up."""
        name = self._name(pending)
        if pending.crashes >= MAX_CRASHES:
            return PoolError(
                f"{pending.crashes} workers died making {name}. The last time, {pending.cause}"
            )
        return PoolError(f"{name} was lost {pending.losses} times. The last time, {pending.cause}")

    def _tick(self) -> None:
        """Do what is due every PING_SECONDS: free spare memory, and check workers and pools."""
        scheduler = self.scheduler
        self._active = scheduler.taken != self._taken_at_tick or bool(scheduler.oldest_in_flight())
        self._taken_at_tick = scheduler.taken
        self._receiver.memory.trim()
        if self._group is not None and not self._settings.stateful:
            self._group.tick()
        self.pools.update()
        for connection in self.pools.connections:
            self._call_or_disconnect(connection, JobConnection.tick)
        self._update_poll_list()
        self.dispatch()

    def _start_group(self, job: Job) -> WorkerGroup:
        size, depth, fork = (
            self._settings.num_workers,
            self._settings.prefetch_factor,
            self._settings.fork,
        )
        group = WorkerGroup(self._context, size, depth, {_LOCAL: job} if fork else {}, fork=fork)
        if self._pickled and not fork:
            group.add_job(*self._pickled)
            self._local_job = self._pickled.digest
        return group

    def _update_poll_list(self) -> None:
        """List what `step` polls, each with its handler. Call it when a source comes or goes."""
        self._handlers: dict[Any, Callable[[], None]] = dict(self._wakeup_handler)
        if (group := self._group) is not None:
            self._handlers[group.socket] = partial(self._read_group, group)
            self._handlers[group.exit_fd] = partial(self._replace_worker, group)
        for connection in self.pools.connections:
            if connection.state is not ConnectionState.DOWN:
                self._handlers[connection.socket] = partial(
                    self._call_or_disconnect, connection, self._read_connection
                )
                self._handlers[connection.events] = partial(
                    self._call_or_disconnect, connection, JobConnection.read_event
                )
        self._poll_list = [(source, sockets.POLLIN) for source in self._handlers]

    def _read_group(self, group: WorkerGroup) -> None:
        if received := group.receive():
            self._handle_reply(received[1], group.socket, "")

    def _replace_worker(self, group: WorkerGroup) -> None:
        """Replace a local worker that has exited, or raise if it had a state of its own."""
        death = group.next_death()
        if self._settings.stateful:
            raise PoolError(
                f"zmqloader {death}\nUnder seeding='worker' or with an IterableDataset, no other "
                "worker can take its place."
            )
        for _, lost in group.replace(death):
            self._handle_reply(lost, group.socket, "")

    def _read_connection(self, connection: JobConnection) -> None:
        message = connection.receive()
        if isinstance(message, Reply):
            self._handle_reply(message, connection.socket, connection.target.name)
        elif message is not None:
            connection.answer(message, self._active)
            if connection.draining:
                self.scheduler.retire(connection)
            elif connection.ready and self._seed is not None:
                self.scheduler.set_source(
                    connection, connection.workers, connection.share, self.clock.now()
                )
                self.dispatch()
        if (
            connection.draining
            and connection.state is ConnectionState.JOINED
            and not self.scheduler.count_at(connection)
        ):
            raise ConnectionLost("has been stopped")

    def _call_or_disconnect(
        self, connection: JobConnection, action: Callable[[JobConnection], None]
    ) -> None:
        """Call `action`. If the connection fails, drop it and send its tasks elsewhere."""
        try:
            action(connection)
        except (ConnectionLost, ProtocolError) as error:
            self.pools.lose(connection, error, in_epoch=self._seed is not None)
            self._update_poll_list()
            self.scheduler.remove_source(connection, f"{connection} {connection.trouble}.")
            self.dispatch()

    def _handle_reply(self, reply: Reply, socket: sockets.Socket, pool: str) -> None:
        """Act on a reply to a task. `pool` is the pool's name, or "" for a local worker."""
        outcome: Outcome | Exhausted | None = None
        if isinstance(reply, messages.Chunk):
            outcome = self._receiver.fill(reply, socket)
        elif (source := self.scheduler.source_of(reply.ticket)) is None:
            pass  # the attempt has been withdrawn, or belongs to an earlier epoch
        elif isinstance(reply, messages.Result):
            outcome = self._receiver.begin(reply)
        elif isinstance(reply, messages.Busy):
            self.scheduler.record_progress(reply.ticket, f", which is {reply.step}:\n{reply.stack}")
        elif isinstance(reply, messages.Lost):
            where = f"in the pool at {pool}, " if pool else ""
            if pool and reply.crashed:
                logger.warning("zmqloader: %s%s", where, reply.cause.partition(". Its stack")[0])
            self.scheduler.retry(reply.ticket, where + reply.cause, reply.crashed, self.clock.now())
            self.dispatch()
        else:
            outcome = reply
            if isinstance(reply, Exhausted):
                self.scheduler.retire(source)
        if outcome is not None:
            now = self.clock.now()
            if (
                isinstance(outcome, IncomingBatch)
                and self.scheduler.source_of(reply.ticket) is not None
            ):
                outcome.timing = self._timing(reply.ticket, outcome.result.held, now)
            self.scheduler.finish(reply.ticket, outcome, now)
            self.dispatch()

    def _timing(self, ticket: int, held: float, now: float) -> BatchTiming:
        source, estimate, pending, sent, _ = self.scheduler.attempt_of(ticket)
        others = pending.sources.copy()
        others.remove(source)
        workers = (
            estimate.share if isinstance(source, JobConnection) else self._settings.num_workers
        )
        transfer = max(0.0, now - sent - held)
        return BatchTiming(_name_of(source), workers, held, transfer, tuple(map(_name_of, others)))

    def _name(self, pending: PendingBatch) -> str:
        samples = f" ({self._job.name_samples(pickle.loads(pending.indices))})" if self._job else ""
        return f"batch {pending.batch}{samples}"


def _name_of(source: Source) -> str:
    return source.target.name if isinstance(source, JobConnection) else LOCAL
