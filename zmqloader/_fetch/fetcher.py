"""This module loads one batch's samples and collates them, in a worker or in the trainer.

With `on_error="replace"`, it also chooses and loads a substitute for each sample that fails.
"""

import hashlib
import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from operator import getitem, length_hint
from time import perf_counter
from typing import Any

from zmqloader._base import descriptors
from zmqloader._base.errors import StoreUnavailable, ZmqLoaderError
from zmqloader._fetch.collate import Collator
from zmqloader._fetch.finite import require_finite
from zmqloader._fetch.job import Job, StreamPosition
from zmqloader._fetch.mismatches import name_mismatches
from zmqloader._fetch.owned.seeder import Seeder
from zmqloader._fetch.progress import Progress, Step, describe
from zmqloader._fetch.seeding import BatchSeed, seed_for_collation
from zmqloader._fetch.stores import StoreMap
from zmqloader._fetch.stream.reader import EndOfStream, Stream
from zmqloader._fetch.whole_batch import WholeBatches
from zmqloader._store.read_ahead import RemoteUse
from zmqloader._wire.messages import Report

_FLIP_A_TENSOR = "A tensor cannot be sliced with a negative step. Use torch.flip(tensor, dims)."
_COPY_THE_ARRAY = "Return the flipped numpy array as it is, or call .copy() before making a tensor."
# Advice that is added to an error whose message contains the key.
_HINTS = {
    "step must be greater than zero": _FLIP_A_TENSOR,
    "negative step not yet supported": _FLIP_A_TENSOR,
    "numpy array is negative": _COPY_THE_ARRAY,
}
_MAX_SUBSTITUTES = 16  # how many are tried for one failed sample
_MAX_ATTEMPTS = 3  # A batch is made again if it has made a generator, but some make one each time.


class StepFailed(Exception):
    """Wraps an `error` from the user's code, with the `step` during which it was raised."""

    def __init__(self, step: str, error: BaseException) -> None:
        if isinstance(error, StopIteration):  # the loop would take it for the end of the epoch
            cause, error = error, RuntimeError("the dataset or collate_fn raised StopIteration")
            error.__cause__ = cause
        descriptors.add_advice(error)
        self.step = step
        self.error = error

    def explain(self, number: int, where: str = "") -> str:
        """Return the text to add to the error: the step, the batch's number, and any advice."""
        text = " ".join(argument for argument in self.error.args if isinstance(argument, str))
        hint = next((f" {hint}" for symptom, hint in _HINTS.items() if symptom in text), "")
        if descriptors.caused(self.error) and descriptors.advice() not in text:
            hint += f" {descriptors.advice()}"
        return f"Raised while {self.step} for batch {number}{where}.{hint}"


class _NotSamples(ZmqLoaderError):
    """`__getitems__` makes whole batches, which cannot be seeded sample by sample."""


class Fetcher:
    """Makes one job's batches from their indices, and times the work for `stats()`.

    It seeds the generators for each, as seeding.py describes. `worker_id` is None in the trainer.
    """

    def __init__(
        self, job: Job, collator: Collator, progress: Progress, worker_id: int | None = None
    ) -> None:
        self._job = job
        self._progress = progress
        self._worker_id = worker_id or 0
        self.stream = Stream(job, progress, worker_id)
        self.owned = None if job.seeding == "worker" else Seeder(job, worker_id is None)
        self._rows = collator.rows
        RemoteUse.reset()  # A fork has inherited what another loader saw.
        self._stores = StoreMap(None if job.iterable else job.dataset)
        self._collate: Callable[[Any], Any] = collator if job.batched else collator.convert
        if job.collate_fn is not None:
            self._collate = job.collate_fn
        self._whole: WholeBatches | None = None
        if job.batched and not job.iterable and job.collate_fn is None and not job.loads_batches:
            self._whole = WholeBatches(job, collator)
        # These describe the batch that is being made.
        self._seed = BatchSeed(0, 0, 0, 0)
        self._sample_seeds: list[bytes] = []  # empty unless each sample is seeded
        self._slowest = 0.0, -1  # the slowest sample's seconds, and its position in the batch
        self._replaced: list[list[str]] = []  # each failed sample's name and error
        self._steps: list[Step] = []  # the step in which each sample was loaded

    def start_stream(self, position: StreamPosition, shared_seed: int | None) -> None:
        """Start or resume an iterable dataset. Call this before each of its epochs."""
        try:
            self.stream.start(position, shared_seed, lambda: self._fetch(None))
        except Exception as error:
            raise StepFailed(describe(self._progress.step), error) from None

    def fetch(self, indices: Any, seed: BatchSeed, repeats: Sequence[int]) -> tuple[Any, Report]:
        """Return a batch and a report on it, or raise StepFailed or EndOfStream."""
        self._seed = seed
        try:
            for _ in range(_MAX_ATTEMPTS):
                self._slowest, self._replaced = (0.0, -1), []
                self._rows.reset()
                self._seed_batch(indices, repeats)
                made = self._fetch(indices)
                # A generator that was made just now has given numbers without being seeded.
                if self.owned is None or not self.owned.should_make_again():
                    break
            return made
        except EndOfStream:
            raise
        except Exception as error:
            raise StepFailed(describe(self._progress.step), error) from None
        finally:
            self._rows.reset()

    def load_one_by_one(self, indices: Any) -> None:
        """Load singly what `fetch` would load together, so that a crash names its sample.

        The samples are discarded, and so are any errors.
        """
        if self._job.batched and self._job.loads_batches:
            for index in indices:
                self._progress.enter("loading", self._job.name_sample, index)
                with suppress(Exception):
                    self._job.dataset.__getitems__([index])

    def _seed_batch(self, indices: Any, repeats: Sequence[int]) -> None:
        """Seed the generators for the whole batch, or work out each sample's seed."""
        if self._job.seeding == "sample":
            self._progress.enter("seeding", self._job.name_samples, indices)
            each = indices if self._job.batched else [indices]
            self._sample_seeds = list(map(self._seed.for_sample, each, repeats or repeat(0)))
        elif self.owned is not None:
            self.owned.seed(self._seed.to_bytes())

    def _seed_sample(self, position: int) -> None:
        if self._sample_seeds and self.owned is not None:
            self.owned.seed(self._sample_seeds[position])

    def _fetch(self, indices: Any) -> tuple[Any, Report]:
        job, started, self._steps = self._job, perf_counter(), []
        fetching = RemoteUse.waited()
        if self._stores.has_stores:
            self._progress.enter("loading", job.name_samples, indices)
            # If the batch has killed a worker, each sample must be a step of its own.
            if self._whole and not self._progress.is_logged:
                seed_sample = self._seed_sample if self._sample_seeds else None
                if (batch := self._whole.make(indices, seed_sample)) is not None:
                    return batch, self._report(len(indices), started, perf_counter(), fetching)
            each = indices if job.batched else [indices]
            self._stores.before_batch(each, job.block_size, job.is_planned)
        if job.iterable:
            samples = self.stream.next_samples(self._checked)
        elif not job.batched:
            samples = self._load_each(partial(getitem, job.dataset), [indices])
            self._slowest = self._slowest[0], -1
        elif job.loads_batches and self._sample_seeds:
            samples = self._load_each(self._get_one_item, indices)
        elif job.loads_batches:
            samples = self._load_together(indices)
        else:
            self._progress.enter("loading", job.name_samples, indices)
            samples = self._load_each(job.reader(indices, self._rows), indices)
        count = length_hint(samples if job.iterable else indices, 1) if job.batched else 1
        loaded = perf_counter()
        self._progress.enter("collating", job.name_samples, indices)
        if job.seeding == "sample" and self.owned is not None:
            self.owned.seed(seed_for_collation(self._sample_seeds))
        try:
            batch = self._collate(samples if job.batched else samples[0])
        except Exception as error:
            if job.batched:
                name_mismatches(error, samples, self._name_loaded)
            raise
        if job.check_finite and job.collate_fn is not None:
            require_finite(batch, "batch")
        return batch, self._report(count, started, loaded, fetching)

    def _report(self, count: int, started: float, loaded: float, fetching: float) -> Report:
        """Describe a finished batch. `fetching` is what RemoteUse.waited gave at its start."""
        return Report(
            self._worker_id, count, loaded - started, perf_counter() - loaded, *self._slowest,
            self._replaced, self.stream.save_if_due() if self._job.iterable else b"",
            self.stream.has_run_out, RemoteUse.waited() - fetching, RemoteUse.cache_limit,
            RemoteUse.sample_bytes,
        )  # fmt: skip

    def _load_each(self, load: Callable[[Any], Any], indices: Any) -> list[Any]:
        """Load the samples one at a time, noting the slowest and replacing any that fail."""
        name, enter, rows = self._job.name_sample, self._progress.enter, self._rows
        samples, longest, before = [], 0.0, perf_counter()
        for rows.position, index in enumerate(indices):
            enter("loading", name, index)
            if self._sample_seeds:
                self._seed_sample(rows.position)
            try:
                samples.append(self._checked(load(index)))
            except Exception as error:
                samples.append(self._substitute(error, load, indices, rows.position)[1])
            now = perf_counter()
            if now - before > longest:
                longest, self._slowest = now - before, (now - before, rows.position)
            before = now
        return samples

    def _load_together(self, indices: Any) -> Any:
        """Load the samples with `__getitems__`.

        If that fails and the job allows substitutes, it loads them singly to find the bad ones, and
        then loads the batch again with other indices in their places.
        """
        try:
            return self._get_items(indices)
        except Exception as error:
            if self._job.substitutes is None or _is_unavailable(error):
                raise
        usable = list(indices)
        for position, index in enumerate(indices):
            try:
                self._get_items([index])
            except Exception as error:
                usable[position], _ = self._substitute(
                    error, lambda other: self._get_items([other]), indices, position
                )
        return self._get_items(usable)

    def _get_items(self, indices: Any) -> Any:
        self._progress.enter("loading", self._job.name_samples, indices)
        samples = self._job.dataset.__getitems__(indices)
        if self._job.check_finite and isinstance(samples, list):
            for index, sample in zip(indices, samples, strict=False):
                self._progress.enter("loading", self._job.name_sample, index)
                self._checked(sample)
        self._steps = [("loading", self._job.name_sample, index) for index in indices]
        return samples

    def _name_loaded(self, position: int) -> str:
        return describe(self._steps[position]).removeprefix("loading ")

    def _get_one_item(self, index: Any) -> Any:
        """Load one sample through `__getitems__`, so that it can have seeds of its own."""
        samples = self._job.dataset.__getitems__([index])
        if not (isinstance(samples, list) and len(samples) == 1):
            raise _NotSamples(
                "seeding='sample' loads each sample by itself, so __getitems__ must return a list "
                f"with one sample for each index. This {type(samples).__name__} is not that. Use "
                "seeding='batch' for a dataset that makes whole batches."
            )
        return samples[0]

    def _substitute(
        self, error: Exception, load: Callable[[Any], Any], indices: Any, position: int
    ) -> tuple[Any, Any]:
        """Return the index and the sample that replace a failed one, or else raise `error`."""
        job = self._job
        if job.substitutes is None or isinstance(error, MemoryError | _NotSamples):
            raise error
        if descriptors.caused(error) or _is_unavailable(error):  # The sample is not to blame.
            raise error
        indices = list(indices)
        seeds = self._sample_seeds
        seed = seeds[position] if seeds else self._seed.to_bytes() + b"%d" % position
        for other in _substitute_indices(job.substitutes, indices, position, seed):
            self._progress.enter("loading", job.name_sample, other)
            self._seed_sample(position)
            try:
                sample = self._checked(load(other))
            except Exception as later:
                if _is_unavailable(later):  # Another attempt might get this substitute.
                    raise
            else:
                self._replaced.append([job.name_sample(indices[position]), _summarize_error(error)])
                return other, sample
        self._progress.enter(
            "trying without success to replace", job.name_sample, indices[position]
        )
        raise error

    def _checked(self, sample: Any) -> Any:
        if self._job.check_finite:
            require_finite(sample, "sample")
        self._steps.append(self._progress.step)
        return sample


def _substitute_indices(
    length: int, indices: Sequence[Any], position: int, seed: bytes
) -> Iterator[Any]:
    """Yield the indices to try in place of the one at `position`. Every attempt gets the same.

    They come from the whole of a dataset of `length` samples. If `length` is 0, the sampler is not
    known to use the whole dataset, and they come from the same batch. Any other sample might be one
    that the sampler leaves out, such as a validation sample.
    """
    if not length:
        others = [*indices[position + 1 :], *indices[:position]]
        yield from others[:_MAX_SUBSTITUTES]
        return
    for attempt in range(_MAX_SUBSTITUTES if length > 1 else 0):
        digest = hashlib.blake2b(seed + b" %d" % attempt, digest_size=8)
        step = 1 + int.from_bytes(digest.digest(), "big") % (length - 1)
        with suppress(TypeError):
            yield (operator.index(indices[position]) + step) % length


def _is_unavailable(error: BaseException) -> bool:
    """Return True for StoreUnavailable, also if the user's code has raised another in its place."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return any(isinstance(one, StoreUnavailable) for one in seen)


def _summarize_error(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"{text[:500]} (at {frame.filename}:{frame.lineno})"
