"""Defines the iterator that the loop holds, which ties the other parts of the trainer together."""

import weakref
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterDataPipe

from zmqloader._base import descriptors, torch_private
from zmqloader._base.errors import warn
from zmqloader._fetch.job import StreamPosition
from zmqloader._fetch.stream.tracker import StreamTracker
from zmqloader._trainer.batch import LoadedBatch
from zmqloader._trainer.engine.device import Staged
from zmqloader._trainer.engine.epochs import InProcessEpoch, WorkerEpoch
from zmqloader._trainer.engine.memory import selected
from zmqloader._trainer.engine.turns import Turn
from zmqloader._trainer.planning import plan_epoch, with_read_ahead
from zmqloader._trainer.resources import Resources
from zmqloader._trainer.resume.opening import open_epoch
from zmqloader._trainer.resume.replay import how_to_replay
from zmqloader._trainer.resume.trainer_copy import is_placed_on_loading, restore_collate_fn
from zmqloader._trainer.sampler.lookahead import can_read_far_ahead
from zmqloader._trainer.settings import EpochStart, Options, read_job, read_settings, unbatched


class BatchIterator:
    """Starts an epoch, hands its batches to the loop, and records each for states and stats.

    It holds no reference to its loader, because the loader may hold one to it. `_reset`,
    `_shutdown_workers`, `_workers` and `_num_yielded` have the names that DataLoader's iterators
    use, because torch and frameworks rely on them.
    """

    _epoch: WorkerEpoch | InProcessEpoch
    _workers: tuple[()] = ()  # ultralytics terminates these, then calls _shutdown_workers

    def __init__(self, loader: DataLoader[Any], options: Options) -> None:
        self._index_sampler = torch_private.index_sampler_of(loader)
        self._options = options
        with descriptors.explained():  # This reads the key file.
            self._settings = read_settings(loader, options)
        self._job = read_job(loader, options)
        self._engines = Resources.of(loader).engines(self._settings)
        self._seed_group = None
        if (
            isinstance(loader.dataset, IterDataPipe)
            and dist.is_available()
            and dist.is_initialized()
        ):
            self._seed_group = dist.new_group(backend="gloo")
        self._start(loader)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """DataLoader.__iter__ calls this for each later epoch when workers are persistent."""
        self._epoch.close()
        self._start(loader)

    def _shutdown_workers(self) -> None:
        self._is_shut = True
        self._epoch.close()
        if self._settings.persistent:
            self._engines.close()

    def _start(self, loader: DataLoader[Any]) -> None:
        """Begin an epoch, on workers if the loader has any and otherwise in this process."""
        started = perf_counter()
        resources, device = Resources.of(loader), self._options.device
        pinning = resources.pinning(loader.pin_memory, device)
        self._pins_for = pinning if loader.pin_memory else None
        self._feed = None if device is None else resources.feed(device)
        # The next batch, whose copy to the device has started, or the error to raise in its place.
        self._ahead: tuple[LoadedBatch, Staged] | Exception | None = None
        self._num_yielded = 0
        self._is_shut = False
        self._reported_length = torch_private.reported_length_of(loader)
        self._history, self._recorders = resources.history, resources.recorders
        self._sizer = resources.sizer_for(self._settings)
        self._on_device = 0.0  # seconds spent on pinning and copying since the last batch

        if self._history.loaded_state and self._settings.stateful and self._settings.persistent:
            self._engines.close()  # Workers that an unused iterator started have read ahead.
        with Turn(is_exclusive=self._history.loaded_state is not None):
            self._epoch_run = current = open_epoch(
                loader, self._history, self._engines, self._settings, self._seed_group
            )
        job, batch_indices = self._job, current.batch_indices()
        current.collate_fn = job.collate_fn
        if (state := self._history.loaded_state) and state.place:
            restore_collate_fn(job, state.place)
        if self._settings.has_workers:
            can_replay = job.seeding != "worker" and hasattr(loader, "replay")
            hint = partial(how_to_replay, current.epoch, current.seed) if can_replay else None
            engine = self._engines.borrow(self._settings, pinning)
            self._epoch = WorkerEpoch(self._engines, engine, float(loader.timeout), hint)
            current.trackers = tuple(map(StreamTracker, current.position.bookmarks))
            plan_from = partial(plan_epoch, job, current.index_stream)
            on_slow = partial(self._recorders.watch, current.epoch, job)
            turn, sizer = current.position.turn, self._sizer
            left = self._batches_to_bundle(loader)
            start = EpochStart(
                current.seed, turn, current.trackers, plan_from, sizer, on_slow, left
            )
            engine.begin(job, start, sizer.watched(batch_indices) if sizer else batch_indices)
        else:
            batch_indices = with_read_ahead(job, current.index_stream, batch_indices)
            self._epoch = InProcessEpoch(job, current.seed, batch_indices)
            if job.iterable:
                self._start_stream(self._epoch)
        self._recorders.replacements.start_epoch()
        self._recorders.recorder.start_epoch(current.epoch, perf_counter() - started)
        self._left_at: float | None = None  # when __next__ last returned to the loop

    def _batches_to_bundle(self, loader: DataLoader[Any]) -> int:
        """Return 0 if prefetch_factor was given, or if any batch may depend on the window."""
        with suppress(Exception):  # The sampler will raise it again, in a batch's place.
            if (
                vars(loader).get("_zmqloader_may_widen")
                and not (self._settings.stateful or self._options.pool_prefetch_factor)
                and can_read_far_ahead(unbatched(self._index_sampler))
            ):
                return len(self) - self._epoch_run.position.taken
        return 0

    def _start_stream(self, epoch: InProcessEpoch) -> None:
        """Start an IterableDataset in this process, and note where it has started."""
        current, state = self._epoch_run, self._history.loaded_state
        place, (position,) = self._history.place_of(self._job.dataset), current.position.bookmarks
        # Unless a state has been loaded, the dataset itself is at its position already.
        must_move = state is not None and not is_placed_on_loading(state)
        epoch.start_stream(place, position if must_move else StreamPosition(), current.shared_seed)
        if (origin := epoch.stream.origin) and not position.origin:
            position = position if place.needs_history else StreamPosition()
            current.position.bookmarks[0] = position = position._replace(origin=origin)
        epoch.tracker = StreamTracker(position)
        epoch.repeats_a_batch = bool(state and state.looks_ahead and state.mid_epoch)
        current.trackers, current.in_process_stream = (epoch.tracker,), weakref.ref(epoch.stream)

    def __iter__(self) -> "BatchIterator":
        return self

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __next__(self) -> Any:
        current, recorder, asked_at = self._epoch_run, self._recorders.recorder, perf_counter()
        left_at, is_first = self._left_at or asked_at, self._left_at is None
        self._history.before_batch(current)
        try:
            if torch_private.is_profiling():  # the span is too costly to mark at other times
                with torch.profiler.record_function("enumerate(DataLoader)#ZmqLoader.__next__"):
                    loaded = self._next_batch()
            else:
                loaded = self._next_batch()
        except StopIteration:
            current.position.finished |= not self._is_shut
            is_first = True  # the time to stop the workers counts as start-up time
            raise
        except Exception:
            if self._epoch.failed is not None:
                current.last_asked, current.failed, self._epoch.failed = (
                    self._epoch.failed,
                    True,
                    None,
                )
            raise
        finally:
            self._left_at = perf_counter()
            recorder.add_time(asked_at - left_at, self._left_at - asked_at, is_first)
        recorder.add_batch(loaded, self._on_device, is_first)
        if self._sizer is not None:
            self._sizer.record(loaded, asked_at - left_at, self._left_at - asked_at, is_first)
        self._on_device = 0.0
        # The batch counts as failed until `after_batch`, because `replacements.add` may raise.
        current.last_asked, current.failed = loaded.batch_indices.number, True
        self._recorders.replacements.add(loaded.report, self._options.max_replaced)
        self._history.after_batch(current, loaded.report)
        self._num_yielded += 1
        if self._num_yielded - 1 == self._reported_length:
            warn(
                f"Length of IterableDataset was reported to be {self._reported_length}, but more "
                "has been fetched. With workers, each must read only its own samples."
            )
        return loaded.batch

    def __reduce__(self) -> Any:
        raise NotImplementedError("a ZmqLoader's iterator cannot be pickled")

    def _next_batch(self) -> LoadedBatch:
        """Return the next batch, pinned or on the device if the loader asks for that."""
        if self._feed is None and self._pins_for is None:
            return self._epoch.next_batch()
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, Exception):
            try:
                raise ahead
            finally:
                del ahead  # or its traceback would keep the workers alive, in a cycle
        loaded, staged = ahead or self._stage(self._epoch.next_batch())
        if self._feed is None:
            return loaded._replace(batch=staged.batch)
        started, self._epoch.failed = perf_counter(), loaded.batch_indices.number
        loaded = loaded._replace(batch=self._feed.deliver(staged))
        self._epoch.failed = None
        self._on_device += perf_counter() - started
        self._ahead = self._stage_ahead()
        return loaded

    def _stage_ahead(self) -> tuple[LoadedBatch, Staged] | Exception | None:
        """Start the next batch's copy now, to run beside the step that is about to begin."""
        try:
            loaded = self._epoch.next_batch_if_ready()
            return None if loaded is None else self._stage(loaded)
        except Exception as error:
            return error.with_traceback(None)

    def _stage(self, loaded: LoadedBatch) -> tuple[LoadedBatch, Staged]:
        """Pin a batch and start its copy to the device. An error here is that batch's error."""
        started, self._epoch.failed = perf_counter(), loaded.batch_indices.number
        batch = loaded.batch
        is_pinned = is_received = self._settings.has_workers
        if self._pins_for is not None:
            # Received tensors are pinned already and pass untouched. This is for batches made in
            # this process, and for classes with a pin_memory() method.
            with selected(self._pins_for):
                batch, is_pinned = torch_private.pin_batch(batch), True
        feed = self._feed
        staged = feed.stage(batch, is_pinned, is_received) if feed else Staged(batch, [], None)
        self._on_device += perf_counter() - started
        self._epoch.failed = None
        return loaded._replace(batch=None), staged
