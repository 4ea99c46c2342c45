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
from zmqloader._client.job_connection import JobConnection, JobOffer
from zmqloader._client.pool_set import PoolSet, count_io_threads
from zmqloader._fetch.job import Job
from zmqloader._schedule.bundles import BUNDLE_BYTES, BundleSize
from zmqloader._schedule.scheduler import MAX_CRASHES, PendingBatch, Scheduler
from zmqloader._ship.pickled_job import PickledJob
from zmqloader._trainer.batch import LOCAL, BatchTiming
from zmqloader._trainer.engine.hosts import Hosts, Place
from zmqloader._trainer.engine.memory import Memory
from zmqloader._trainer.engine.pinned import PinnedWorkers, choose_pool, choose_pool_by_rank
from zmqloader._trainer.engine.receiver import IncomingBatch, Receiver
from zmqloader._trainer.engine.socket_lock import SocketLock
from zmqloader._trainer.engine.turns import Turn
from zmqloader._trainer.engine.worker_output import WorkerOutput
from zmqloader._trainer.ranks import rank_and_size
from zmqloader._trainer.settings import EpochSeed, EpochStart, Settings
from zmqloader._wire import messages, sockets
from zmqloader._wire.messages import (
    ANY_WORKER,
    PING_SECONDS,
    Exhausted,
    Failed,
    ProtocolError,
    Reply,
)
from zmqloader._workers.forked.deadlocks import fork_advice
from zmqloader._workers.local import CLIENT, LocalWorkers

logger = logging.getLogger("zmqloader")

_EVENTS = int(zmq.EVENTS)

Source: TypeAlias = Place | int  # an int is the id of a pinned worker
Outcome: TypeAlias = IncomingBatch | Failed | Exception


class MessageLoop:
    """Sends the tasks that the scheduler assigns, and tells the scheduler what comes back.

    It is not thread-safe, so its caller must hold the `SocketLock`.
    """

    def __init__(self, settings: Settings, memory: Memory, socket_lock: SocketLock) -> None:
        self.scheduler: Scheduler[Source, Outcome | Exhausted] = Scheduler(
            settings.prefetch_factor, settings.in_order, settings.stateful
        )
        self.hosts = Hosts(self.scheduler, settings.stateful)
        self.clock = AwakeClock()
        self.bundles = BundleSize()
        self._unsent: dict[Place, list[messages.Task]] = {}
        self._last_crash = ""  # as logged
        self._settings = settings
        self._receiver = Receiver(memory)
        self._context = sockets.new_context(
            count_io_threads(min(settings.local_workers, settings.num_workers), settings.pools)
        )
        self.pools = PoolSet(
            self._context,
            settings.pools,
            settings.key,
            settings.encrypt,
            settings.pool_timeout,
            socket_lock.wake,
        )
        self._output = WorkerOutput()
        self._group: LocalWorkers | None = None
        self._pinned = PinnedWorkers(self.scheduler, self._receiver, self.clock)
        self._job: Job | None = None
        self.pickled: PickledJob | None = None  # None unless there are pools or spawned workers
        self._seed: EpochSeed | None = None  # None between epochs
        self._start: EpochStart | None = None
        self._wakeup_handler = {socket_lock.wakeup_fd: socket_lock.clear_wakeup}
        self._next_tick = self.clock.now() + PING_SECONDS
        self._taken_at_tick = 0
        self._active = True
        self._update_poll_list()

    @property
    def has_workers(self) -> bool:
        """True if there is a worker or a pool to wait for."""
        if self._group or self.pools.is_served:
            return True
        # A pool that is draining still makes the batches that it has been asked for.
        return self.scheduler.oldest_in_flight() is not None and not self._pinned.wait_for_a_place

    @property
    def is_connecting(self) -> bool:
        return self._group is not None and self._group.is_connecting

    def begin(self, job: Job, start: EpochStart) -> None:
        """Start an epoch: start the local workers if need be, and offer the job to the pools."""
        settings, now = self._settings, self.clock.now()
        self._job, self._seed, self._start, self._active = job, start.seed, start, True
        self.bundles = BundleSize(start.batches_to_bundle)
        spawns = settings.local_workers and not settings.fork
        if (settings.pools or spawns) and not (settings.persistent and self.pickled):
            with Turn(is_exclusive=True):
                self.pickled = PickledJob(job, bool(settings.pools), settings.enters_folder)
        setup = self.pickled.setup_for_epoch() if self.pickled else b""
        if most := settings.local_workers:
            size = start.sizer.count if start.sizer else most
            local_job = self.pickled if spawns and self.pickled else job
            depth = settings.prefetch_factor
            if self._group is None:
                with Turn(is_exclusive=True):
                    self._group = LocalWorkers(self._context, size, depth, local_job, most)
            self._group.begin_epoch(settings.stateful, setup)
            if self._group.is_steerable:
                self.bundles = BundleSize()
        if settings.stateful:
            self._pinned.begin(
                job, settings.num_workers, start.first_worker, start.stream_positions
            )
        elif self._group:
            self.scheduler.set_source(self._group, self._group.size, self._group.size, now)
        if self.pickled:
            pinned = len(self._pinned.workers)
            self.pools.open(JobOffer(self.pickled, setup, pinned, rank_and_size()[1]))
        self.pools.update()
        self._update_poll_list()

    def end(self) -> None:
        """Cancel the epoch's tasks, and stop the workers unless they are persistent."""
        self._job = self._seed = self._start = None
        self.hosts.end()
        self.scheduler.reset()
        self._receiver.reset()
        self._output.end_epoch()
        self.pools.end_epoch(keeps_workers=self._settings.persistent)
        if self._group is not None:
            self._group.drop(CLIENT)
        if not self._settings.persistent:
            group, self._group, self._pinned.workers = self._group, None, []
            if group is not None:
                group.close()
                self._update_poll_list()

    def close(self) -> None:
        self.hosts.end()
        self.scheduler.reset()
        self._receiver.reset()
        self._handlers.clear()
        try:
            self._output.end_epoch()
            self.pools.close()
        finally:
            if self._group is not None:
                self._group.close()
            self._context.destroy()

    def dispatch(self) -> None:
        """Withdraw the attempts that are no longer needed, and send those newly assigned."""
        if self._start is None:
            return
        if (sizer := self._start.sizer) and sizer.is_due and (group := self._group):
            sizer.adjust(group)
            self.scheduler.set_source(group, group.size, group.size, self.clock.now())
        while self.scheduler.withdrawn:
            source, ticket = self.scheduler.withdrawn.pop()
            self._receiver.forget(ticket)
            if isinstance(source, JobConnection):
                source.send_if_joined(messages.Drop(ticket))
            elif isinstance(source, LocalWorkers):
                source.drop(CLIENT, ticket)
        if self.hosts.plan:
            self.hosts.set_places(self._places())
        for source, ticket, pending in self.scheduler.assign(self.clock.now()):
            if isinstance(source, int):
                self._pinned.workers[source].unsent.append((ticket, pending))
            else:
                self._unsent.setdefault(source, []).append(self._task(ticket, pending))
        while self._unsent:
            self._send_tasks(*self._unsent.popitem())
        if self._pinned.workers:
            self._pinned.send_tasks(self._choose_place, self._submit_pinned)
        if self.hosts.plan:
            self.hosts.send_what_is_due()

    def step(self, timeout: float = PING_SECONDS, is_awaited: bool = False) -> None:
        """Wait for the next messages, or for a wake-up, and act on them.

        `is_awaited` is True if the loop is waiting for a batch.
        """
        handlers, started = self._handlers, self.clock.now()
        timeout = max(0, min(timeout, self._next_tick - started))
        ready = zmq.zmq_poll(self._poll_list, int(1000 * timeout) + 1)
        if is_awaited and self.hosts.plan:
            self.hosts.homes.record_wait(self.clock.now() - started)
        for source, _ in ready:
            if handlers is self._handlers:  # if the list has changed, this socket may be closed
                handlers[source]()
                if self.scheduler.bundle > 1 and not isinstance(source, int):
                    self._read_more(source, handlers)
                    self.dispatch()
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
            return f"a pool to load the dataset and accept tasks: {self.pools.describe()}"
        maker: object = self._place_of(self.scheduler.attempt_of(pending.tickets[0]).source)
        if isinstance(maker, LocalWorkers):
            advice, maker = maker.advise_on_wait(), "a local worker"
        else:  # A report shows that the pool has loaded the job, and has forked a worker.
            advice = fork_advice() if pending.report and not self.scheduler.taken else ""
        wait = f"{self._name(pending)} from {maker or 'a pool'}{pending.report}"
        if not advice or pending.waits_for_store:
            return wait
        step, _, stack = wait.partition(":\n")
        return f"{step}. {advice}" + (f" Its stack:\n{stack}" if stack else "")

    def explain(self, pending: PendingBatch) -> PoolError:
        """Return the error for a batch that the scheduler has given up."""
        name = self._name(pending)
        if pending.crashes >= MAX_CRASHES:
            return PoolError(
                f"{pending.crashes} workers died making {name}. The last time, {pending.cause}"
            )
        return PoolError(f"{name} was lost {pending.losses} times. The last time, {pending.cause}")

    def _read_more(self, socket: sockets.Socket, handlers: dict[Any, Callable[[], None]]) -> None:
        """Read the messages that have arrived already, up to those of about one bundle."""
        for _ in range(self.scheduler.bundle - 1):
            if handlers is not self._handlers or not int(socket.get(_EVENTS)) & sockets.POLLIN:
                return
            handlers[socket]()

    def _tick(self) -> None:
        """Do what is due every PING_SECONDS: free spare memory, and check workers and pools."""
        scheduler = self.scheduler
        self._active = scheduler.taken != self._taken_at_tick or bool(scheduler.oldest_in_flight())
        self._taken_at_tick = scheduler.taken
        if self._start and (oldest := scheduler.oldest_in_flight()) and oldest.report:
            self._start.on_slow(oldest)
        self._receiver.memory.trim()
        self.hosts.tick()
        if self._group is not None:
            self._group.tick()
        self.pools.update()
        for connection in self.pools.connections:
            self._call_or_disconnect(connection, JobConnection.tick)
        self._update_poll_list()
        self.dispatch()

    def _task(
        self, ticket: int, pending: PendingBatch, worker: int = ANY_WORKER, start: bytes = b""
    ) -> messages.Task:
        assert self._seed is not None
        return messages.Task(
            ticket, pending.attempt, *self._seed, pending.batch, pending.indices,
            self._settings.hang_timeout, worker, start, 0.0, pending.bundle,
        )  # fmt: skip

    def _send_tasks(self, place: Place, tasks: list[messages.Task]) -> None:
        """Send tasks that are not pinned, in as few messages as can be."""
        if isinstance(place, JobConnection):
            for message in messages.join_tasks(tasks):
                place.send(message)
        else:
            with place.together():
                for task in tasks:
                    place.submit(CLIENT, task)

    def _submit_pinned(self, place: Place, ticket: int, pending: PendingBatch, *pin: Any) -> None:
        task = self._task(ticket, pending, *pin)
        if isinstance(place, JobConnection):
            place.send(task)
        elif lost := place.submit(CLIENT, task):
            self._handle_reply(lost, place.socket, "")

    def _choose_place(self, worker_id: int) -> Place | None:
        """Return where a pinned worker is to run, once the pools have had their time to answer."""
        serving = [pool for pool in self.pools.connections if pool.is_serving]
        if not (serving and self.pools.started and self._seed):
            return self._group
        sizes = {pool: pool.workers for pool in sorted(serving, key=lambda p: p.target.address)}
        workers, plan = self._settings.num_workers, self.hosts.plan
        if plan and plan.route:
            return choose_pool_by_rank(plan.rank * workers + worker_id, plan.ranks * workers, sizes)
        return choose_pool(self._seed.rank * workers + worker_id, sizes)

    def _places(self) -> list[Place]:
        """Return where new tasks can go."""
        return list(dict.fromkeys(filter(None, map(self._place_of, self.scheduler.sources))))

    def _lose_pool(self, connection: JobConnection, reason: str) -> None:
        """Have other workers make the batches that a pool was asked for."""
        cause = f"{connection} {reason.rstrip('.')}."
        self.scheduler.remove_source(connection, cause)
        for worker in self._pinned.at(connection):
            self._pinned.lose(worker, cause)
            worker.is_loss_logged = True  # The loss of its pool has been, and that is enough.
        self.dispatch()

    def _place_of(self, source: Source) -> Place | None:
        return self._pinned.workers[source].place if isinstance(source, int) else source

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

    def _read_group(self, group: LocalWorkers) -> None:
        if received := group.receive():
            self._handle_reply(received[1], group.socket, "")

    def _replace_worker(self, group: LocalWorkers) -> None:
        for lost in group.handle_next_exit():
            self._handle_reply(lost, group.socket, "")

    def _read_connection(self, connection: JobConnection) -> None:
        message = connection.receive()
        if isinstance(message, Reply | messages.Output):
            self._handle_reply(message, connection.socket, connection.target.name)
        elif message is not None:
            connection.answer(
                message, messages.Pong(self._active, self.hosts.weight_at(connection))
            )
            if isinstance(message, messages.Declined) and connection.declined:
                if self._group or self.pools.is_served:
                    logger.warning("zmqloader: %s %s", connection, connection.declined)
                self._lose_pool(connection, connection.declined)
            elif connection.draining:
                self._leave_draining(connection)
            elif connection.ready and not self._settings.stateful:
                self.scheduler.set_source(
                    connection, connection.workers, connection.share, self.clock.now()
                )
            self.dispatch()
        if (
            connection.draining
            and connection.state is ConnectionState.JOINED
            and not self.scheduler.count_at(connection)
            and not self._pinned.at(connection)
        ):
            raise ConnectionLost("has been stopped")

    def _leave_draining(self, connection: JobConnection) -> None:
        """Send a pool no more tasks, except for pinned workers that cannot go on elsewhere."""
        self.scheduler.retire(connection)
        for worker in self._pinned.at(connection):
            if worker.is_replaceable:
                self._pinned.lose(worker, f"{connection} is being stopped.")

    def _call_or_disconnect(
        self, connection: JobConnection, action: Callable[[JobConnection], None]
    ) -> None:
        """Call `action`. If the connection fails, drop it and send its tasks elsewhere."""
        try:
            action(connection)
        except (ConnectionLost, ProtocolError) as error:
            self.pools.lose(connection, error, in_epoch=self._seed is not None)
            self._update_poll_list()
            self._lose_pool(connection, connection.trouble or "")

    def _handle_reply(
        self, reply: Reply | messages.Output, socket: sockets.Socket, pool: str
    ) -> None:
        """Act on a worker's message. `pool` is the pool's name, or "" for a local worker."""
        outcome: Outcome | Exhausted | None = None
        if isinstance(reply, messages.Output):
            self._output.show(reply.data)
            return
        if isinstance(reply, messages.Chunk):
            outcome = self._receiver.fill(reply, socket)
        elif (source := self.scheduler.source_of(reply.ticket)) is None:
            if messages.has_chunk(reply):
                sockets.skip_rest(socket)  # The attempt was withdrawn, or is an earlier epoch's.
        elif isinstance(reply, messages.Result):
            outcome = self._begin_batch(reply, socket)
        elif isinstance(reply, messages.Busy):
            cause = f", waiting for the server of {reply.store}" if reply.store else ""
            report = f", which is {reply.step}{cause}:\n{reply.stack}"
            self.scheduler.record_progress(reply.ticket, report, bool(reply.store))
        elif isinstance(reply, messages.Lost):
            cause = f"in the pool at {pool}, {reply.cause}" if pool else reply.cause
            if isinstance(source, int):
                self._pinned.lose(self._pinned.workers[source], cause, reply.crashed)
            else:
                if pool and reply.crashed and cause != self._last_crash:  # once for all its tasks
                    self._last_crash = cause
                    logger.warning("zmqloader: %s", cause.partition(". Its stack")[0])
                self.scheduler.retry(reply.ticket, cause, reply.crashed, self.clock.now())
            self.dispatch()
        else:
            outcome = reply
        if outcome is not None and (maker := self.scheduler.source_of(reply.ticket)) is not None:
            now = self.clock.now()
            if isinstance(outcome, IncomingBatch):
                outcome.timing = self._timing(reply.ticket, outcome.result.held, now)
                if (self.hosts.plan or pool) and (place := self._place_of(maker)):
                    self.hosts.record(place, messages.read_report(outcome.result))
            if isinstance(maker, int):
                self._pinned.record(maker, outcome)
            self.scheduler.finish(reply.ticket, outcome, now)
            if self.scheduler.bundle == 1:  # or else `step` does so, for all that it reads
                self.dispatch()

    def _begin_batch(self, result: messages.Result, socket: sockets.Socket) -> IncomingBatch | None:
        """Start to receive a batch, unless it is too large to be held this far ahead."""
        if bool(result.first) != bool(result.sizes):
            raise ProtocolError("a batch's first chunk is out of place")
        incoming = self._receiver.begin(result)
        size, report = len(result.description) + sum(result.sizes), messages.read_report(result)
        self.bundles.record_batch(size, report.loading + report.collating)
        if size > BUNDLE_BYTES and self.scheduler.postpone_if_early(result.ticket):
            self.dispatch()
        if result.first:
            return self._receiver.fill(
                messages.Chunk(result.ticket, 0, 0, result.first, False), socket
            )
        return incoming

    def _timing(self, ticket: int, held: float, now: float) -> BatchTiming:
        source, estimate, pending, sent, _ = self.scheduler.attempt_of(ticket)
        place, transfer = self._place_of(source), max(0.0, now - sent - held)
        if isinstance(source, int):
            return BatchTiming(_name_of(place), len(self._pinned.at(place)), held, transfer)
        others = pending.sources.copy()
        others.remove(source)
        tried_before = tuple(map(_name_of, others))
        return BatchTiming(_name_of(place), estimate.share, held, transfer, tried_before)

    def _name(self, pending: PendingBatch) -> str:
        indices, _ = pickle.loads(pending.indices)
        samples = f" ({self._job.name_samples(indices)})" if self._job else ""
        return f"batch {pending.batch}{samples}"


def _name_of(source: Place | None) -> str:
    return source.target.name if isinstance(source, JobConnection) else LOCAL
