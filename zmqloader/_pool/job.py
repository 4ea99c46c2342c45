"""A job: everything a worker needs to turn indices into a batch."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Seeding = Literal["batch", "worker"]

_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 64


@dataclass(frozen=True)
class Job:
    dataset: Any
    iterable: bool
    batched: bool
    batch_size: int | None  # needed only for an iterable dataset, as is drop_last
    drop_last: bool
    collate_fn: Callable[[Any], Any] | None  # None stands for the default, which needs torch
    worker_init_fn: Callable[[int], None] | None
    seeding: Seeding
    check_finite: bool

    def name_samples(self, indices: Any) -> str:
        if self.iterable:
            return "the next samples of the IterableDataset"
        if self.batched:
            return f"the samples at indices {_short.repr(indices)}"
        return name_sample(indices)


def name_sample(index: Any) -> str:
    return f"the sample at index {_short.repr(index)}"
