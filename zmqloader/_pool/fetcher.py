"""Reads one batch's samples and collates them, in a worker or in the trainer."""

from collections.abc import Callable, Iterator
from typing import Any

from zmqloader._pool.collate import Collator
from zmqloader._pool.finite import require_finite
from zmqloader._pool.job import Job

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
    def __init__(self, job: Job, collator: Collator) -> None:
        self._job = job
        self._stream: Iterator[Any] = iter(())
        self._position = 0
        self._collate: Callable[[Any], Any] = collator if job.batched else collator.convert
        if job.collate_fn is not None:
            self._collate = job.collate_fn

    def start_stream(self, shared_seed: int | None) -> None:
        """Call before each epoch of an iterable dataset. Only a DataPipe has a shared seed."""
        self._stream, self._position = iter(()), 0
        if shared_seed is not None:
            import torch.utils.data

            generator = torch.Generator().manual_seed(shared_seed)
            torch.utils.data.graph_settings.apply_random_seed(self._job.dataset, generator)
        try:
            self._stream = iter(self._job.dataset)
        except Exception as error:
            raise StepFailed("starting the IterableDataset", error) from None

    def fetch(self, indices: Any) -> Any:
        job = self._job
        if job.iterable:
            samples = self._pull_batch()
        elif not job.batched:
            samples = self._load(indices)
        elif job.loads_batches:
            samples = self._load_together(indices)
        else:
            samples = [self._load(index) for index in indices]
        try:
            batch = self._collate(samples)
            if job.check_finite and job.collate_fn is not None:
                require_finite(batch, "batch")
        except Exception as error:
            raise StepFailed(f"collating {job.name_samples(indices)}", error) from None
        return batch

    def _load(self, index: Any) -> Any:
        try:
            return self._checked(self._job.dataset[index])
        except Exception as error:
            raise StepFailed(f"loading {self._job.name_sample(index)}", error) from None

    def _load_together(self, indices: Any) -> Any:
        try:
            samples = self._job.dataset.__getitems__(indices)
        except Exception as error:
            raise StepFailed(f"loading {self._job.name_samples(indices)}", error) from None
        if self._job.check_finite and isinstance(samples, list):
            for index, sample in zip(indices, samples, strict=False):
                try:
                    self._checked(sample)
                except Exception as error:
                    raise StepFailed(f"loading {self._job.name_sample(index)}", error) from None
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
        self._position += 1
        try:
            return self._checked(next(self._stream))
        except StopIteration:
            self._stream = iter(())  # some iterators would start over
            return _END
        except Exception as error:
            step = f"loading sample {self._position - 1} of the IterableDataset"
            raise StepFailed(step, error) from None

    def _checked(self, sample: Any) -> Any:
        if self._job.check_finite:
            require_finite(sample, "sample")
        return sample
