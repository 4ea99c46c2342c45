"""Moves messages between the scheduler and its sources: the local workers and the pools."""

import logging
import pickle
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import zmq

from zmqloader._errors import PoolError
from zmqloader._pool.crew import Crew
from zmqloader._pool.job import Job
from zmqloader._trainer.memory import Memory
from zmqloader._trainer.pool_link import LinkLost, PickledJob, PoolLink, State
from zmqloader._trainer.receiver import Arrival, Receiver
from zmqloader._trainer.scheduler import ATTEMPTS, Scheduler, Work
from zmqloader._trainer.settings import EpochSeed, Settings
from zmqloader._wire import sockets
from zmqloader._wire.messages import (
    PING_SECONDS,
    Chunk,
    Exhausted,
    Failed,
    Lost,
    ProtocolError,
    Reply,
    Result,
    Task,
)

logger = logging.getLogger("zmqloader")

Source: TypeAlias = Crew | int | PoolLink  # an int is one worker of the crew
Outcome: TypeAlias = Arrival | Failed | Exception

_LOCAL = b""  # the only client of the local crew, and the name of a job that it inherits


class Switchboard:
    """Not thread-safe: its user takes turns."""

    def __init__(
        self, settings: Settings, memory: Memory, bell: int, hush: Callable[[], None]
    ) -> None:
        self.scheduler: Scheduler[Source, Outcome | Exhausted] = Scheduler(
            settings.prefetch_factor, settings.in_order, settings.stateful
        )
        self.links: list[PoolLink] = []
        self._settings = settings
        self._receiver = Receiver(memory)
        self._context = sockets.new_context()
        self._crew: Crew | None = None
        self._job: Job | None = None
        self._local_job = _LOCAL
        self._pickled: PickledJob | None = None
        self._seed: EpochSeed | None = None  # None between epochs
        self._bell = {bell: hush}
        self._next_tick = time.monotonic() + PING_SECONDS
        self._watch()

    def begin(self, job: Job, seed: EpochSeed) -> None:
        settings = self._settings
        self._job, self._seed = job, seed
        spawns = settings.num_workers and not settings.fork
        if (settings.pools or spawns) and not (settings.persistent and self._pickled):
            self._pickled = PickledJob.of(job, for_pools=bool(settings.pools))
        if settings.num_workers:
            self._crew = self._crew or self._start_crew(job)
            if settings.stateful:
                for worker_id in range(settings.num_workers):
                    self.scheduler.add_source(worker_id, 1)
            else:
                self.scheduler.add_source(self._crew, settings.num_workers)
        if settings.key and not self.links:
            for address in settings.pools:
                self.links.append(PoolLink(self._context, address, settings.key))
        if self._pickled:
            for link in self.links:
                link.open(self._pickled)
        self._watch()

    def end(self) -> None:
        self._job = self._seed = None
        self.scheduler.reset()
        self._receiver.reset()
        for link in self.links:
            link.cancel()
        if self._crew is not None:
            self._crew.cancel(_LOCAL)
            if not self._settings.persistent:
                crew, self._crew = self._crew, None
                crew.close()
                self._watch()

    def close(self) -> None:
        self.scheduler.reset()
        self._receiver.reset()
        self._handlers.clear()
        try:
            for link in self.links:
                link.close()
        finally:
            if self._crew is not None:
                self._crew.close()
            self._context.destroy()

    def dispatch(self) -> None:
        if self._seed is None:
            return
        for source, ticket, work in self.scheduler.assign():
            task = Task(
                ticket, work.attempt, self._local_job, *self._seed, work.number, work.indices
            )
            if isinstance(source, PoolLink):
                source.submit(task)
            elif isinstance(source, Crew):
                source.submit(_LOCAL, task)
            elif self._crew is not None:
                self._crew.submit_to(source, _LOCAL, task)

    def step(self, timeout: float = PING_SECONDS) -> None:
        """Wait for the next messages, or for the bell, and act on them."""
        handlers = self._handlers
        for source, _ in zmq.zmq_poll(self._watched, int(1000 * timeout) + 1):
            if handlers is self._handlers:  # or the source may have been closed
                handlers[source]()
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + PING_SECONDS
            self._receiver.memory.trim()
            for link in self.links:
                self._guard(link, PoolLink.tick)
            self._watch()

    def describe_wait(self) -> str:
        flight = self.scheduler.oldest_in_flight()
        if flight is None:
            return "a pool to take work: " + ", ".join(link.address for link in self.links)
        source, work = flight
        maker = source if isinstance(source, PoolLink) else "a local worker"
        return f"{self._name(work)} from {maker}"

    def _start_crew(self, job: Job) -> Crew:
        size, depth, fork = (
            self._settings.num_workers,
            self._settings.prefetch_factor,
            self._settings.fork,
        )
        crew = Crew(self._context, size, depth, {_LOCAL: job} if fork else {}, fork=fork)
        if self._pickled and not fork:
            crew.add_job(*self._pickled)
            self._local_job = self._pickled.digest
        return crew

    def _watch(self) -> None:
        self._handlers: dict[Any, Callable[[], None]] = dict(self._bell)
        if (crew := self._crew) is not None:
            self._handlers[crew.socket] = partial(self._read_crew, crew)
            self._handlers[crew.exits] = partial(self._replace_worker, crew)
        for link in self.links:
            if link.state is not State.DOWN:
                self._handlers[link.socket] = partial(self._guard, link, self._read_link)
                self._handlers[link.disconnects] = partial(
                    self._lose, link, "closed the connection"
                )
        self._watched = [(source, sockets.POLLIN) for source in self._handlers]

    def _read_crew(self, crew: Crew) -> None:
        if received := crew.receive():
            self._accept(received[1], crew.socket, "")

    def _replace_worker(self, crew: Crew) -> None:
        name, cause = crew.next_death()
        if self._settings.stateful:
            raise PoolError(
                f"zmqloader {cause}. Under seeding='worker' or with an IterableDataset, no other "
                "worker can take its place."
            )
        for _, lost in crew.replace(name, cause):
            self._accept(lost, crew.socket, "")

    def _read_link(self, link: PoolLink) -> None:
        if (reply := link.receive()) is not None:
            self._accept(reply, link.socket, link.address)
        elif link.ready and self._seed is not None:
            self.scheduler.add_source(link, link.workers)
            self.dispatch()

    def _guard(self, link: PoolLink, action: Callable[[PoolLink], None]) -> None:
        try:
            action(link)
        except LinkLost as error:
            self._lose(link, str(error))
        except ProtocolError as error:
            if link.state is State.PROVING and not link.has_joined:
                raise PoolError(f"{link} failed to prove that it holds the key: {error}") from None
            self._lose(link, f"broke the protocol: {error}")

    def _lose(self, link: PoolLink, trouble: str) -> None:
        if link.state is State.JOINED and self._seed is not None:
            logger.warning("zmqloader: %s %s; trying to reconnect", link, trouble)
        link.drop(trouble)
        self._watch()
        for ticket in self.scheduler.remove_source(link):
            self._receiver.forget(ticket)
        self.dispatch()

    def _accept(self, reply: Reply, socket: sockets.Socket, address: str) -> None:
        outcome: Outcome | Exhausted | None = None
        if isinstance(reply, Chunk):
            outcome = self._receiver.fill(reply, socket)
        elif not self.scheduler.expects(reply.ticket):
            pass
        elif isinstance(reply, Result):
            outcome = self._receiver.begin(reply)
        elif isinstance(reply, Lost):
            outcome = self._retry(reply, address)
        else:
            outcome = reply
            if isinstance(reply, Exhausted):
                self.scheduler.retire_source_of(reply.ticket)
        if outcome is not None:
            self.scheduler.finish(reply.ticket, outcome)
            self.dispatch()

    def _retry(self, lost: Lost, address: str) -> PoolError | None:
        self._receiver.forget(lost.ticket)
        work = self.scheduler.retry(lost.ticket)
        if work is None:
            self.dispatch()
            return None
        where = f", in the pool at {address}" if address else ""
        return PoolError(
            f"{ATTEMPTS} workers died making {self._name(work)}. "
            f"The last time{where}, {lost.cause}."
        )

    def _name(self, work: Work) -> str:
        samples = f" ({self._job.name_samples(pickle.loads(work.indices))})" if self._job else ""
        return f"batch {work.number}{samples}"
