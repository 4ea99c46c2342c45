"""Reads one batch's samples and collates them, in a worker or in the trainer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from zmqloader._pool.collate import Collator
from zmqloader._pool.finite import require_finite
from zmqloader._pool.job import Job
from zmqloader._pool.progress import Progress, describe

_FLIP_A_TENSOR = "A tensor cannot be sliced with a negative step. Use torch.flip(tensor, dims)."
_COPY_THE_ARRAY = "Return the flipped numpy array as it is, or call .copy() before making a tensor."
_HINTS = {
    "step must be greater than zero": _FLIP_A_TENSOR,
    "negative step not yet supported": _FLIP_A_TENSOR,
    "numpy array is negative": _COPY_THE_ARRAY,
}
_END = object()


class EndOfStream(Exception):
    """An iterable dataset has no further batch."""


class StepFailed(Exception):
    """User code raised `error` while `step` was being done."""

    def __init__(self, step: str, error: BaseException) -> None:
        if isinstance(error, StopIteration):  # in the loop it would pass for the end of the epoch
            cause, error = error, RuntimeError("the dataset or collate_fn raised StopIteration")
            error.__cause__ = cause
        self.step = step
        self.error = error

    def explain(self, number: int, where: str = "") -> str:
        text = " ".join(argument for argument in self.error.args if isinstance(argument, str))
        hint = next((f" {hint}" for symptom, hint in _HINTS.items() if symptom in text), "")
        return f"Raised while {self.step} for batch {number}{where}.{hint}"


class Fetcher:
    def __init__(self, job: Job, collator: Collator, progress: Progress) -> None:
        self._job = job
        self._progress = progress
        self._stream: Iterator[Any] = iter(())
        self._position = 0
        self._rows = collator.rows
        self._collate: Callable[[Any], Any] = collator if job.batched else collator.convert
        if job.collate_fn is not None:
            self._collate = job.collate_fn

    def start_stream(self, shared_seed: int | None) -> None:
        """Call before each epoch of an iterable dataset. Only a DataPipe has a shared seed."""
        self._progress.enter("starting the IterableDataset")
        self._stream, self._position = iter(()), 0
        if shared_seed is not None:
            import torch.utils.data

            generator = torch.Generator().manual_seed(shared_seed)
            torch.utils.data.graph_settings.apply_random_seed(self._job.dataset, generator)
        try:
            self._stream = iter(self._job.dataset)
        except Exception as error:
            raise StepFailed(describe(self._progress.step), error) from None

    def fetch(self, indices: Any) -> Any:
        try:
            return self._fetch(indices)
        except EndOfStream:
            raise
        except Exception as error:
            raise StepFailed(describe(self._progress.step), error) from None
        finally:
            self._rows.reset()

    def rehearse(self, indices: Any) -> None:
        """Read one at a time what `fetch` would read together, to learn which sample is fatal."""
        if self._job.batched and self._job.loads_batches:
            for index in indices:
                self._progress.enter("loading", self._job.name_sample, index)
                with suppress(Exception):
                    self._job.dataset.__getitems__([index])

    def _fetch(self, indices: Any) -> Any:
        job = self._job
        if job.iterable:
            samples = self._pull_batch()
        elif not job.batched:
            self._progress.enter("loading", job.name_sample, indices)
            samples = self._checked(job.dataset[indices])
        elif job.loads_batches:
            samples = self._load_together(indices)
        else:
            samples = self._load_each(indices)
        self._progress.enter("collating", job.name_samples, indices)
        batch = self._collate(samples)
        if job.check_finite and job.collate_fn is not None:
            require_finite(batch, "batch")
        return batch

    def _load_each(self, indices: Any) -> list[Any]:
        name, enter, rows = self._job.name_sample, self._progress.enter, self._rows
        enter("loading", self._job.name_samples, indices)
        load, samples = self._job.reader(indices, rows), []
        for rows.position, index in enumerate(indices):
            enter("loading", name, index)
            samples.append(self._checked(load(index)))
        return samples

    def _load_together(self, indices: Any) -> Any:
        self._progress.enter("loading", self._job.name_samples, indices)
        samples = self._job.dataset.__getitems__(indices)
        if self._job.check_finite and isinstance(samples, list):
            for index, sample in zip(indices, samples, strict=False):
                self._progress.enter("loading", self._job.name_sample, index)
                self._checked(sample)
        return samples

    def _pull_batch(self) -> Any:
        size = self._job.batch_size or 1
        samples: list[Any] = []
        while len(samples) < size and (sample := self._pull()) is not _END:
            samples.append(sample)
        if not samples or (self._job.drop_last and len(samples) < size):
            raise EndOfStream
        return samples if self._job.batched else samples[0]

    def _pull(self) -> Any:
        self._progress.enter("loading", "sample {} of the IterableDataset".format, self._position)
        self._position += 1
        try:
            return self._checked(next(self._stream))
        except StopIteration:
            self._stream = iter(())  # some iterators would start over
            return _END

    def _checked(self, sample: Any) -> Any:
        if self._job.check_finite:
            require_finite(sample, "sample")
        return sample
