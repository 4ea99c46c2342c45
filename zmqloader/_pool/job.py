"""A job: everything a worker needs to turn indices into a batch."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 64


class StepFailed(Exception):
    """User code raised `error` while `step` was being done."""

    def __init__(self, step: str, error: BaseException) -> None:
        if isinstance(error, StopIteration):  # in the loop it would pass for the end of the epoch
            cause, error = error, RuntimeError("the dataset or collate_fn raised StopIteration")
            error.__cause__ = cause
        self.step = step
        self.error = error


@dataclass(frozen=True)
class Job:
    dataset: Any
    batched: bool
    collate_fn: Callable[[Any], Any] | None  # None stands for default_collate, which needs torch
    worker_init_fn: Callable[[int], None] | None

    def make_batch(self, indices: Any, default_collate: Callable[[Any], Any]) -> Any:
        if not self.batched:
            samples = self._load(indices)
        elif getitems := getattr(self.dataset, "__getitems__", None):
            try:
                samples = getitems(indices)
            except Exception as error:
                raise StepFailed(f"loading {self.name_samples(indices)}", error) from None
        else:
            samples = [self._load(index) for index in indices]
        try:
            return (default_collate if self.collate_fn is None else self.collate_fn)(samples)
        except Exception as error:
            raise StepFailed(f"collating {self.name_samples(indices)}", error) from None

    def name_samples(self, indices: Any) -> str:
        if self.batched:
            return f"the samples at indices {_short.repr(indices)}"
        return _name_sample(indices)

    def _load(self, index: Any) -> Any:
        try:
            return self.dataset[index]
        except Exception as error:
            raise StepFailed(f"loading {_name_sample(index)}", error) from None


def _name_sample(index: Any) -> str:
    return f"the sample at index {_short.repr(index)}"
