"""Gets one epoch's batches into host memory, either from workers or by making them here.

`WorkerEpoch` and `InProcessEpoch` have the same methods, so the iterator can use either.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from zmqloader._base import torch_private
from zmqloader._base.errors import PoolError
from zmqloader._codec.buffers import BufferPool
from zmqloader._codec.encoder import AsTensor, Stack
from zmqloader._codec.failures import add_context, restore_failure
from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.collate import Collator
from zmqloader._fetch.fetcher import Fetcher, StepFailed
from zmqloader._fetch.generators import restored, set_states
from zmqloader._fetch.job import Job, StreamPosition
from zmqloader._fetch.progress import Progress
from zmqloader._fetch.seeding import BatchSeed
from zmqloader._fetch.stream.dataset_place import DatasetPlace
from zmqloader._fetch.stream.reader import EndOfStream
from zmqloader._fetch.stream.tracker import StreamTracker
from zmqloader._trainer.batch import BatchIndices, BatchTiming, LoadedBatch
from zmqloader._trainer.engine.decoder import decode_batch
from zmqloader._trainer.engine.engine import Engine, Engines, Taken
from zmqloader._trainer.engine.memory import PinnedMemory
from zmqloader._trainer.engine.receiver import IncomingBatch
from zmqloader._trainer.engine.turns import Turn
from zmqloader._trainer.engine.worker_conditions import as_in_a_worker
from zmqloader._trainer.settings import EpochSeed
from zmqloader._wire.messages import Failed, read_report


class WorkerEpoch:
    """An epoch whose batches come from workers, through an engine that it has borrowed.

    It gives the engine back when it is closed or dropped. `hint` returns the text that tells the
    user how to replay a batch that failed.
    """

    def __init__(
        self,
        engines: Engines,
        engine: Engine,
        timeout: float,
        hint: Callable[[BatchIndices], str] | None,
    ) -> None:
        self.failed: int | None = None  # the number of the batch whose error was last raised
        self._engine: Engine | None = engine
        self._timeout = timeout
        self._hint = hint
        self._pinned = engine.memory if isinstance(engine.memory, PinnedMemory) else None
        self._return_engine = weakref.finalize(self, engines.take_back, engine)

    def next_batch(self) -> LoadedBatch:
        loaded = self._decode_or_raise(self._engine.take(self._timeout) if self._engine else None)
        if loaded is None:
            self.close()
            raise StopIteration
        return loaded

    def next_batch_if_ready(self) -> LoadedBatch | None:
        return self._decode_or_raise(self._engine.take_if_ready() if self._engine else None)

    def close(self) -> None:
        self._engine = None
        self._return_engine()

    def _decode_or_raise(self, taken: Taken | None) -> LoadedBatch | None:
        if taken is None:
            return None
        batch_indices, outcome = taken
        self.failed = batch_indices.number
        if isinstance(outcome, IncomingBatch):
            batch = decode_batch(outcome.result.description, outcome.buffers, self._pinned)
            self.failed = None
            return LoadedBatch(batch, batch_indices, read_report(outcome.result), outcome.timing)
        hint = (
            f"\n{self._hint(batch_indices)}"
            if self._hint and batch_indices.indices is not None
            else ""
        )
        try:
            if isinstance(outcome, Failed):
                raise restore_failure(outcome._replace(report=outcome.report + hint))
            raise (
                add_context(outcome, hint.strip())
                if hint and type(outcome) is PoolError
                else outcome
            )
        finally:
            del outcome, taken  # or its traceback would keep the workers alive, in a cycle


class InProcessEpoch:
    """An epoch without workers, which makes each batch in this process when it is asked for."""

    def __init__(self, job: Job, seed: EpochSeed, sampler: Iterator[BatchIndices]) -> None:
        self.failed: int | None = None
        self._seed = seed
        self._sampler = sampler
        pool = BufferPool()
        with Turn(is_exclusive=job.seeding != "worker"):  # This may arm the dataset's generators.
            self._fetcher = Fetcher(job, Collator(pool, partial(_make_tensor, pool)), Progress())
        if isinstance(job.dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(job.dataset, *torch_private.datapipe_world())
        self.stream = self._fetcher.stream
        self.tracker: StreamTracker | None = None  # None for a map-style dataset
        # The saved run had made the stream's next batch, which a framework had fetched ahead.
        self.repeats_a_batch = False

    def start_stream(
        self, place: DatasetPlace, position: StreamPosition, shared_seed: int | None
    ) -> None:
        """Bring an IterableDataset to `position`. The caller then sets `tracker`."""
        self.stream.place = place
        with Turn(), _explained(0):
            self._fetcher.start_stream(position, shared_seed)

    def next_batch(self) -> LoadedBatch:
        if not self.repeats_a_batch:
            return self._make_batch()
        # The trainer's generators were saved after that batch's draws.
        self.repeats_a_batch = False
        with Turn(is_exclusive=True), restored(global_generators().values()):
            set_states(global_generators(), self.stream.caught_up_with)
            return self._make_batch()

    def _make_batch(self) -> LoadedBatch:
        with Turn():
            batch_indices = next(self._sampler)
        self.failed = batch_indices.number
        if batch_indices.error is not None:
            raise batch_indices.error
        seed = BatchSeed(*self._seed, batch_indices.number)
        try:
            with as_in_a_worker(self._fetcher), _explained(batch_indices.number):
                batch, report = self._fetcher.fetch(
                    batch_indices.indices, seed, batch_indices.repeats
                )
        except EndOfStream:
            self.failed = None
            if self.tracker:
                self.tracker.record_end()
            raise StopIteration from None
        except BaseException:
            if self.tracker:
                self.tracker.record(None)
            raise
        self.failed = None
        if self.tracker:
            self.tracker.record(report)
        return LoadedBatch(batch, batch_indices, report, BatchTiming())

    def next_batch_if_ready(self) -> LoadedBatch | None:
        """Return None, because no batch is made ahead of time."""
        return None

    def close(self) -> None:
        self._sampler = iter(())


def _make_tensor(pool: BufferPool, recipe: AsTensor | Stack) -> torch.Tensor:
    """Build the tensor that the collator describes, which a worker would have sent as bytes."""
    if isinstance(recipe, AsTensor):
        return torch.from_numpy(recipe.array)
    buffer = pool.take(recipe.size)
    recipe.write(slice(None), buffer)
    return torch.from_numpy(buffer).view(getattr(torch, recipe.dtype)).view(recipe.shape)


@contextmanager
def _explained(number: int) -> Iterator[None]:
    """Raise the user's own error in place of a StepFailed, with a note on where it happened."""
    try:
        yield
    except StepFailed as failure:
        error = add_context(failure.error, failure.explain(number))
        raise error from error.__cause__
