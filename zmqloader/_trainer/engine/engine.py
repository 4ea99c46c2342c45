"""Gets an epoch's batches from workers: keeps the window full, and waits for each batch.

`Engine` does that for one epoch at a time. `Engines` keeps engines from one epoch to the next.
"""

import logging
import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

import torch

from zmqloader._base import descriptors
from zmqloader._base.errors import PoolError, ZmqLoaderError
from zmqloader._codec import pickling
from zmqloader._fetch.job import Job
from zmqloader._schedule.bundles import BUNDLE_SECONDS
from zmqloader._schedule.scheduler import PendingBatch
from zmqloader._trainer.ahead.plan import Plan
from zmqloader._trainer.batch import BatchIndices
from zmqloader._trainer.engine.memory import Memory, PinnedMemory, PlainMemory
from zmqloader._trainer.engine.message_loop import MessageLoop, Outcome
from zmqloader._trainer.engine.socket_lock import BRIEF_SECONDS, SocketLock
from zmqloader._trainer.engine.turns import Turn
from zmqloader._trainer.settings import EpochStart, Settings
from zmqloader._wire import sockets
from zmqloader._wire.messages import PING_SECONDS, Exhausted

logger = logging.getLogger("zmqloader")

FIRST_ANSWER_SECONDS = 2.0  # how long an epoch's start waits for a pool that has never answered
LONG_WAIT_SECONDS = 10.0  # a longer wait is logged, unless batches usually take a third as long
_EXIT_SECONDS = 0.5  # how long an epoch's end waits for the workers on a pool
_CONNECT_SECONDS = 5.0  # how long an epoch's start waits for local workers to connect
_DESCRIPTORS = 12  # for the wake-up sockets and for ZeroMQ's threads, which abort without them
LOG_INTERVAL_SECONDS = 60.0  # a wait this long is always logged, and then again this often

T = TypeVar("T")
Taken: TypeAlias = tuple[BatchIndices, Outcome]


class TimedOut(ZmqLoaderError):
    """The loader's `timeout` has passed. The batch may yet come, so the epoch can go on."""


class Engine:
    """Turns the sampler's indices into tasks, and hands over each batch or error.

    It owns the local workers and the connections to the pools. A background thread goes on
    receiving batches while the loop is busy with its own code.
    """

    def __init__(self, settings: Settings, memory: Memory) -> None:
        descriptors.require(_DESCRIPTORS, "start a loader")
        self.settings = settings
        self.memory = memory
        self._pid = os.getpid()
        self._socket_lock = SocketLock()
        self._messages = MessageLoop(settings, memory, self._socket_lock)
        self._scheduler = self._messages.scheduler
        self._sampler: Iterator[BatchIndices] | None = None  # None once it is used up
        self._window_indices: dict[
            int, BatchIndices
        ] = {}  # The indices of the batches in the window, by the scheduler's number for each.
        self._plan_from: Callable[..., Plan | None] | None = None  # until the first batch
        # The rest of a bundle, which the loop can take without holding the sockets.
        self._ready: deque[Taken] = deque()
        self._last_count = 1  # how many batches the loop last took while it held them
        self._in_loop = self._left_at = 0.0  # its own time since then, and when it last left
        self._background_error: BaseException | None = None  # raised on the background thread
        self._thread_is_prepared = False
        self._closing = False
        self._closed = False

    @property
    def usable(self) -> bool:
        return not self._closing and self._background_error is None and self._pid == os.getpid()

    def begin(self, job: Job, start: EpochStart, sampler: Iterator[BatchIndices]) -> None:
        self._with_sockets(self._begin, job, start, sampler)

    def take(self, timeout: float) -> Taken | None:
        """Wait for the next batch or error, or return None at the end of the epoch.

        A `timeout` of 0 means no limit.
        """
        if self._ready and self.usable and (taken := self._take_set_aside()):
            return taken
        return self._with_sockets(self._take_bundle, self._take, timeout)

    def take_if_ready(self) -> Taken | None:
        if self._ready and self.usable and (taken := self._take_set_aside()):
            return taken
        return self._with_sockets(self._take_bundle, self._take_ready)

    def end(self) -> None:
        """End the epoch, and keep the engine usable for another if that is possible."""
        # While this or another thread is using the sockets, there is no orderly way to stop.
        if (
            self._socket_lock.is_held_by_this_thread()
            or self._socket_lock.has_callers()
            or not self.usable
        ):
            self.close()
        else:
            self._sampler = self._plan_from = None
            self._with_sockets(self._end)

    def close(self) -> None:
        """Stop the workers and close the sockets. A finalizer or a signal handler may call this."""
        if self._pid != os.getpid():  # a forked copy, whose sockets and workers are not ours
            return
        self._closing = True
        self._socket_lock.wake()
        # If this call has interrupted the lock's holder, that holder tears the engine down.
        if not self._socket_lock.is_held_by_this_thread():
            self._socket_lock.call_locked(self._tear_down)
            self._socket_lock.join()

    def _take_set_aside(self) -> Taken | None:
        try:
            return self._ready.popleft() if self._ready else None
        except IndexError:  # another thread was quicker
            return None

    def _with_sockets(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action` while holding the sockets. Any error but a timeout closes the engine."""
        if self._pid != os.getpid():
            raise ZmqLoaderError("this iterator belongs to another process. Call iter() again.")
        try:
            result: T = self._socket_lock.call_locked(self._if_open, action, arguments)
            return result
        except TimedOut:
            raise
        except BaseException:
            self._closing = True  # even Ctrl-C can leave a message half read
            with descriptors.explained():
                raise
        finally:
            if self._closing:
                self.close()

    def _if_open(self, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self._check_open()
        return action(*arguments)

    def _check_open(self) -> None:
        if self._closing:
            raise ZmqLoaderError(
                "this epoch was ended by close(), an interrupt or an earlier error. "
                "Iterate over the loader again to start another."
            )

    def _tear_down(self) -> None:
        if not self._closed:
            self._closed = True
            self._ready.clear()
            self._sampler = self._plan_from = None
            try:
                self._messages.close()
            finally:
                self._socket_lock.stop()

    def _begin(self, job: Job, start: EpochStart, sampler: Iterator[BatchIndices]) -> None:
        self._sampler, self._window_indices, self._plan_from = sampler, {}, start.plan_from
        self._in_loop, self._left_at, self._last_count = 0.0, perf_counter(), 1
        self._messages.begin(job, start)
        self._refill()
        self._wait_for_pools()
        self._refill()
        self._wait_for_connections()
        self._socket_lock.start(self._step_in_background)

    def _end(self) -> None:
        """After a whole epoch, wait briefly for the pools' workers to exit, as for local ones."""
        is_whole, clock = self._scheduler.taken == self._scheduler.added, self._messages.clock
        self._ready.clear()
        self._messages.end()
        deadline = clock.now() + _EXIT_SECONDS * is_whole
        while self._messages.pools.has_ending_workers and (left := deadline - clock.now()) > 0:
            self._messages.step(left)

    def _wait_for_connections(self) -> None:
        """Wait for new local workers, as the loop may use up the descriptors that they need."""
        clock = self._messages.clock
        deadline = clock.now() + _CONNECT_SECONDS
        while self._messages.is_connecting and not self._closing and clock.now() < deadline:
            self._messages.step()

    def _wait_for_pools(self) -> None:
        """At the first epoch, wait briefly for the pools, so that a refusal is reported at once."""
        pools, clock = self._messages.pools, self._messages.clock
        deadline = clock.now() + (0 if pools.started else FIRST_ANSWER_SECONDS)
        while not (pools.has_settled or self._closing) and (left := deadline - clock.now()) > 0:
            self._messages.step(left)
        pools.check_first_answers(has_workers=bool(self.settings.local_workers or pools.is_served))
        self._messages.dispatch()  # Pinned workers can now be placed.
        pickled = self._messages.pickled
        if pickled and pickled.borrows_arrays and not self.settings.local_workers:
            self._wait_for_upload()

    def _wait_for_upload(self) -> None:
        """Wait while a pool fetches the user's own arrays, which may change once iter() returns.

        If the upload stalls, `take` waits instead, as that logs the wait and has a timeout.
        """
        pools, clock = self._messages.pools, self._messages.clock
        sent, deadline = -1, math.inf
        while pools.is_uploading and not self._closing and clock.now() < deadline:
            if pools.pieces_sent != sent:
                sent, deadline = pools.pieces_sent, clock.now() + LONG_WAIT_SECONDS
            self._messages.step()

    def _step_in_background(self) -> bool:
        """Handle messages once on the background thread. Return False after an error."""
        try:
            if not self._thread_is_prepared:
                self._thread_is_prepared = True
                self.memory.prepare_thread()
            if self._background_error is None and not self._closing:
                self._messages.step()
        except Exception as error:
            self._background_error = error
        if self._closing:
            self._tear_down()
        return self._background_error is None

    def _take_bundle(self, take: Callable[..., Taken | None], *arguments: Any) -> Taken | None:
        """Take a batch, and set aside those after it that have arrived too."""
        self._in_loop += perf_counter() - self._left_at
        first, scheduler = take(*arguments), self._scheduler
        if first is not None:
            if scheduler.bundle > 1:
                while len(self._ready) < scheduler.bundle - 1 and (taken := self._take_finished()):
                    self._ready.append(taken)
                self._refill()
            self._messages.bundles.record_loop(self._in_loop, self._last_count)
            self._in_loop, self._last_count = 0.0, 1 + len(self._ready)
        self._left_at = perf_counter()
        return first

    def _take(self, timeout: float) -> Taken | None:
        """Handle messages until a batch is ready. Log a long wait, and raise after a timeout."""
        clock, pools = self._messages.clock, self._messages.pools
        # `served` is the last time at which there was a worker or a pool to wait for.
        started = served = clock.now()
        log_at = None
        warned = False
        if self._messages.pickled is not None:
            self._messages.pickled.shared.warn_if_changed()
        deadline = started + (timeout or math.inf)
        while (outcome := self._take_ready()) is None:
            if self._sampler is None and self._scheduler.taken == self._scheduler.added:
                return None
            if self._background_error is not None:
                raise self._background_error
            self._check_open()
            now = clock.now()
            if now >= deadline:
                raise TimedOut(
                    f"ZmqLoader timed out after {timeout} seconds, "
                    f"waiting for {self._messages.describe_wait()}"
                )
            if self._messages.has_workers:
                served, warned = now, False
            else:
                descriptors.require(1, "connect to a pool")
                pools.check_refusals(now - served)
                if now - served > pools.timeout:
                    raise pools.outage_error()
                if not warned:
                    warned = True
                    logger.warning(
                        "zmqloader has no pool %s. Waiting up to %g s (pool_timeout) for %s",
                        "left" if pools.has_served else "yet",
                        pools.timeout,
                        pools.describe(),
                    )
            if log_at is None and now - started > LONG_WAIT_SECONDS:
                log_at = started + min(LOG_INTERVAL_SECONDS, self._scheduler.duplicate_delay())
            if log_at is not None and now > log_at:
                log_at = now + LOG_INTERVAL_SECONDS
                logger.warning(
                    "zmqloader has waited %.0f s for %s",
                    now - started,
                    self._messages.describe_wait(),
                )
            self._messages.step(min(deadline - now, PING_SECONDS), is_awaited=True)
        self._messages.hosts.act_on_reports()
        return outcome

    def _take_ready(self) -> Taken | None:
        """Return the next batch or error if it has arrived, and refill the window."""
        if taken := self._take_set_aside():
            return taken
        self._size_bundle()
        taken = self._take_finished()
        self._refill()
        if taken is None and (taken := self._take_finished()):  # the sampler has raised
            self._refill()
        return taken

    def _take_finished(self) -> Taken | None:
        while (outcome := self._scheduler.take()) is not None:
            batch_indices = self._window_indices.pop(self._scheduler.last_taken)
            if isinstance(outcome, PendingBatch):
                return batch_indices, self._messages.explain(outcome)
            if not isinstance(outcome, Exhausted):
                return batch_indices, outcome
            self._refill()
        return None

    def _size_bundle(self) -> None:
        scheduler, messages = self._scheduler, self._messages
        # A plan for a store on a server counts on the usual window.
        size = (
            1 if messages.hosts.plan else messages.bundles.choose(scheduler.taken, scheduler.window)
        )
        scheduler.bundle = size
        self._socket_lock.brief_seconds = BRIEF_SECONDS if size == 1 else 2 * BUNDLE_SECONDS

    def _refill(self) -> None:
        """Add tasks until the window is full.

        The background thread never calls this, because the sampler may use the state of the loop's
        thread.
        """
        # Every worker's copy of the IterableDataset has run out.
        if self.settings.stateful and not self._scheduler.window:
            self._sampler = None
        if self._sampler is None or not self._scheduler.has_room_for_bundle():
            if self._scheduler.has_unsent:  # A postponed batch's time may have come.
                self._messages.dispatch()
            return
        if self._plan_from is not None:
            with Turn():
                first = self._add_next()
            plan_from, self._plan_from = self._plan_from, None
            if first is not None:
                self._messages.hosts.begin(partial(plan_from, first.number))
        with Turn():
            while self._scheduler.has_room() and self._add_next():
                pass
        self._messages.dispatch()

    def _add_next(self) -> BatchIndices | None:
        """Add the sampler's next batch to the window, and return it if there is one."""
        if self._sampler is None or (batch_indices := next(self._sampler, None)) is None:
            self._sampler = None
            return None
        self._window_indices[self._scheduler.added] = (
            batch_indices._replace(error=None) if batch_indices.error else batch_indices
        )
        try:
            if batch_indices.error is None:
                self._scheduler.add(self._pickle_indices(batch_indices), batch_indices.number)
            else:
                self._scheduler.add_finished(batch_indices.error)  # to be raised in its place
        except Exception as error:
            self._scheduler.add_finished(error)
        return batch_indices

    def _pickle_indices(self, batch_indices: BatchIndices) -> bytes:
        pickled = pickling.dumps((batch_indices.indices, batch_indices.repeats))
        if self.settings.pools and len(pickled) > sockets.LARGEST_REQUEST - 1024:
            raise PoolError(
                f"one batch's indices take {len(pickled):,} bytes, and a pool accepts "
                f"{sockets.LARGEST_REQUEST:,}"
            )
        return pickled


class Engines:
    """Lends an engine to each epoch, and closes them all when its last user goes.

    It refers to no loader or iterator, so that clean-up never waits for the cycle collector.
    """

    def __init__(self) -> None:
        self.base_seed: int | None = None
        self._all: set[Engine] = set()
        self._idle: list[Engine] = []
        weakref.finalize(self, _close_all, self._all)

    def kept_seed(self, settings: Settings) -> int | None:
        """Return the base seed that persistent workers keep, or None if a new one must be drawn.

        New workers with their own random states would repeat old random numbers if they got the old
        seed.
        """
        replaced = settings.stateful and not any(engine.usable for engine in self._idle)
        return self.base_seed if settings.persistent and not replaced else None

    def borrow(self, settings: Settings, pinning: torch.device | None) -> Engine:
        """Return an idle engine that has these settings, or else a new one."""
        while self._idle:
            engine = self._idle.pop()
            pinned = pinning is not None
            if engine.usable and engine.settings == settings and engine.memory.pinned == pinned:
                return engine
            self._discard(engine)
        engine = Engine(settings, PlainMemory() if pinning is None else PinnedMemory(pinning))
        self._all.add(engine)
        return engine

    def take_back(self, engine: Engine) -> None:
        """Keep an engine if it has persistent workers or pools that hold the job, or close it."""
        if (engine.settings.persistent or engine.settings.pools) and not self._idle:
            engine.end()
            if engine.usable:
                self._idle.append(engine)
                return
        self._discard(engine)

    def close(self) -> None:
        self.base_seed = None
        self._idle.clear()
        _close_all(self._all)

    def _discard(self, engine: Engine) -> None:
        self._all.discard(engine)
        engine.close()


def _close_all(engines: set[Engine]) -> None:
    while engines:
        engines.pop().close()
