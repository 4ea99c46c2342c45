"""Makes a loader's batches in one chosen way, which is called a trial, and compares trials.

Each trial runs in a new fork, on zmqloader's own iterator and workers, so all begin with the
dataset as the trainer had it. Only summaries leave the workers, however large the batches are.
"""

import dataclasses
import math
import pickle
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from zmqloader._check.faults.fields import Summary, summarize
from zmqloader._check.isolation import call_in_fork
from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.collate import Collator
from zmqloader._fetch.generators import find_generators, states_of
from zmqloader._fetch.job import Job, Seeding
from zmqloader._fetch.object_graph import find_objects

if TYPE_CHECKING:
    from zmqloader._trainer.settings import Options

MOST_SAMPLES = 1024  # An epoch of a trial has about this many samples at most.
LEAST_BATCHES = 4  # It has this many for each worker, however large or slow they are.
_ENOUGH_SECONDS = 5.0
_MOST_GENERATORS = 256

Sample = dict[str, Summary]


class Batch(NamedTuple):
    """What a trial keeps of one batch."""

    worker: int
    samples: list[Sample]
    collated: Sample  # the result of the user's own collate_fn, or empty
    generators: dict[str, int]  # a hash of each generator's state after the batch
    indices: Any = None


class Epoch(NamedTuple):
    """The batches of one epoch of a trial."""

    batches: list[Batch]
    is_whole: bool


@dataclass(frozen=True)
class Trial:
    """One way to read a loader. `like` gives a variation of it, and `run` makes the batches."""

    loader: Any
    options: "Options"
    job: Job
    workers: int
    seeding: Seeding
    persistent: bool
    plan: Sequence[Any] = ()  # each batch's indices, or SKIP. A stream has none.
    seed: int = 1
    on_pools: bool = False
    may_end_early: bool = False  # It need not finish a plan that takes long.
    ignored: frozenset[str] = frozenset()  # the fields to leave out

    def like(self, **changes: Any) -> "Trial":
        return dataclasses.replace(self, **changes)

    def run(self) -> list[Batch]:
        return self.run_epochs(1)[0].batches

    def run_epochs(self, count: int) -> list[Epoch]:
        """Raise isolation.Failed if the dataset raises an error or crashes."""
        epochs = call_in_fork(lambda: list(self._epochs(count)))
        for epoch in epochs:
            drop_fields(epoch.batches, self.ignored)
        return epochs

    def _epochs(self, count: int) -> Iterator[Epoch]:
        import torch

        random.seed(self.seed)
        np.random.seed(self.seed)
        torch.default_generator.manual_seed(self.seed)
        loader, dataset = self._make_loader(), self.job.dataset
        # A wrapper such as Subset has no set_epoch, so the loop would call that of its contents.
        holders = (
            list(find_objects({"dataset": dataset}, _sets_epoch).values()) if count > 1 else []
        )
        for number in range(count):
            with later_epoch(holders or [dataset], number):
                yield self._read(iter(loader))
        loader.stop()

    def _make_loader(self) -> Any:
        import torch

        from zmqloader._trainer.iterator import BatchIterator

        job, real = self.job, self.options
        options = dataclasses.replace(
            real,
            has_installed_auto=False,
            seeding=self.seeding,
            pools=real.pools if self.on_pools else (),
            has_installed_pools=real.has_installed_pools and self.on_pools,
            pool_persistent=False,
            device=None,
            check_finite=real.check_finite and real.on_error == "replace",
            max_replaced=1.0,
        )

        class TrialLoader(torch.utils.data.DataLoader[Any]):
            def _get_iterator(self) -> Any:
                self.latest = BatchIterator(self, options)
                return self.latest

            def stop(self) -> None:
                """End the workers in good order, as a dataset may be writing a cache file."""
                self.latest._shutdown_workers()

        batching: dict[str, Any] = {"batch_size": job.batch_size, "drop_last": job.drop_last}
        if not job.iterable:
            plan = _Plan(self.plan)
            batching = {"batch_sampler": plan} if job.batched else {"sampler": plan, **batching}
        summarizer = _Summarizer(job, self.loader.worker_init_fn)
        return TrialLoader(
            job.dataset,
            **batching,
            num_workers=self.workers,
            collate_fn=summarizer,
            timeout=float(self.loader.timeout) if self.workers else 0,
            worker_init_fn=summarizer.start_worker,
            multiprocessing_context=self.loader.multiprocessing_context if self.workers else None,
            generator=torch.Generator().manual_seed(self.seed),
            persistent_workers=self.persistent and self.workers > 0,
        )

    def _read(self, iterator: Iterator[bytes]) -> Epoch:
        batches: list[Batch] = []
        samples, deadline = 0, math.inf
        may_end = self.job.iterable or self.may_end_early
        planned = (indices for indices in self.plan if indices is not SKIP)
        while True:
            try:
                batch: Batch = pickle.loads(next(iterator))
            except _Skipped:
                continue
            except StopIteration:
                return Epoch(batches, True)
            batches.append(batch._replace(indices=next(planned, None)))
            samples += len(batch.samples) or 1
            deadline = min(deadline, time.monotonic() + _ENOUGH_SECONDS)
            has_enough = samples > MOST_SAMPLES or time.monotonic() > deadline
            if may_end and has_enough and len(batches) >= LEAST_BATCHES * max(1, self.workers):
                return Epoch(batches, False)


SKIP = object()  # In a plan, this uses up a batch's number, and so its seed, and reads nothing.


class _Skipped(Exception):
    """What the sampler raises for SKIP. The loader passes it on in that batch's place."""


class _Plan:
    """A sampler that gives the planned indices."""

    def __init__(self, plan: Sequence[Any]) -> None:
        self._plan = plan

    def __iter__(self) -> Iterator[Any]:
        def give(indices: Any) -> Any:
            if indices is SKIP:
                raise _Skipped
            return indices

        return map(give, self._plan)  # Unlike a generator, this goes on after an error.


class _Summarizer:
    """A collate_fn that calls the real one, and returns a pickled Batch in place of its result."""

    def __init__(self, job: Job, worker_init_fn: Callable[[int], None] | None) -> None:
        self._worker, self._worker_init_fn = 0, worker_init_fn
        self._roots = {"dataset": job.dataset, "collate_fn": job.collate_fn}
        self._is_batched = job.batched
        self._generators: dict[str, Any] | None = None

    def start_worker(self, worker: int) -> None:
        """Note the worker's id. Asking torch for it would import torch in a spawned worker."""
        self._worker = worker
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)

    def __call__(self, loaded: Any) -> bytes:
        # `__getitems__` may return a whole batch, which then counts as one sample.
        samples = loaded if self._is_batched and isinstance(loaded, list) else [loaded]
        summaries, collated = [summarize(sample, "sample") for sample in samples], {}
        if (collate_fn := self._roots["collate_fn"]) is not None:
            collated = summarize(collate_fn(loaded), "batch")
        elif self._is_batched:
            Collator()(loaded)  # This only shows whether they can be collated.
        if self._generators is None:
            self._generators = dict(islice(find_generators(self._roots).items(), _MOST_GENERATORS))
        states = states_of(self._generators | global_generators())
        hashes = {name: xxhash.xxh3_64_intdigest(pickle.dumps(states[name])) for name in states}
        return pickle.dumps(Batch(self._worker, summaries, collated, hashes))


def _sets_epoch(value: Any) -> bool:
    return hasattr(type(value), "set_epoch")


@contextmanager
def later_epoch(holders: list[Any], steps: int) -> Iterator[None]:
    """Advance the epoch of each dataset or sampler that has one, as the program's loop would.

    The epoch is set back afterwards, because it may lie in memory that the trainer shares.
    """

    def set_epoch(holder: Any, epoch: int) -> None:
        if hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)
        elif isinstance(getattr(holder, "epoch", None), Integral):
            with suppress(AttributeError):
                holder.epoch = epoch

    epochs = [(holder, getattr(holder, "epoch", 0)) for holder in holders if steps]
    starts = [
        (holder, int(epoch) if isinstance(epoch, Integral) else 0) for holder, epoch in epochs
    ]
    for holder, start in starts:
        set_epoch(holder, start + steps)
    try:
        yield
    finally:
        for holder, start in starts:
            set_epoch(holder, start)


def fields_that_name_the_maker(batches: Sequence[Batch]) -> frozenset[str]:
    """Return the fields that always hold the pid or the host name, and so are meant to differ."""
    rows = rows_of(batches)
    others = {name for row in rows for name, summary in row.items() if not summary.names_maker}
    return frozenset(name for row in rows for name in row) - others


def drop_fields(batches: Sequence[Batch], names: frozenset[str]) -> None:
    for row in rows_of(batches):
        for name in row.keys() & names:
            del row[name]


def samples_of(batches: Sequence[Batch]) -> list[Sample]:
    return [sample for batch in batches for sample in batch.samples]


def rows_of(batches: Sequence[Batch]) -> list[Sample]:
    """Return the samples and the collated batches."""
    return [row for batch in batches for row in (*batch.samples, batch.collated)]


def digest_of(row: Sample, name: str) -> int | None:
    return row[name].digest if name in row else None


def by_worker(batches: Sequence[Batch]) -> list[list[Batch]]:
    workers = sorted({batch.worker for batch in batches})
    return [[batch for batch in batches if batch.worker == worker] for worker in workers]


def changes(first: Sequence[Batch], second: Sequence[Batch]) -> Iterator[str]:
    """Yield a field's name for each place at which it differs, as far as both have batches."""
    for ours, theirs in zip(first, second, strict=False):
        pairs = [*zip(ours.samples, theirs.samples, strict=False), (ours.collated, theirs.collated)]
        for one, other in pairs:
            yield from (n for n in one | other if digest_of(one, n) != digest_of(other, n))


def differing(first: Sequence[Batch], second: Sequence[Batch]) -> set[str]:
    return set(changes(first, second))
