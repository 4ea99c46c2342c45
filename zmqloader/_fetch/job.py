"""A job: everything a worker needs to turn indices into a batch."""

import operator
import reprlib
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from zmqloader._codec.buffers import Rows

Seeding = Literal["batch", "worker"]

_short_repr = reprlib.Repr()
_short_repr.maxlist = _short_repr.maxtuple = 64


class StreamPosition(NamedTuple):
    """A place in one worker's copy of an iterable dataset.

    No state is taken once a stream has run out. Some datasets have rewound by then and some have
    not, so nobody could tell what loading it means. Instead the last few samples are read again.
    """

    state: bytes = b""  # after a full batch; empty for the very start
    ends_since: int = 0  # how often it has run out since
    is_over: bool = False  # for this epoch
    batches_since: int = 0  # the state or the last end, which are also read again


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
    # None raises. Otherwise a failing sample gives way to an index below this, or for 0 to another
    # of its batch.
    substitutes: int | None
    block_size: int  # how many neighbouring samples this host will read soon after each other
    saves_streams: bool
    bookmarks: tuple[StreamPosition, ...] = ()  # where each worker's stream is to go on

    def name_samples(self, indices: Any) -> str:
        if self.iterable:
            return "the next samples of the IterableDataset"
        if self.batched:
            return f"the samples at indices {_short_repr.repr(indices)}"
        return self.name_sample(indices)

    def name_sample(self, index: Any) -> str:
        name, dataset = f"the sample at index {_short_repr.repr(index)}", self.dataset
        if _is_subset(dataset):
            with suppress(Exception):  # the index itself may be what is wrong
                while _is_subset(dataset):
                    index, dataset = dataset.indices[index], dataset.dataset
                name += f" of a Subset (index {index} of its {type(dataset).__name__})"
        return name

    def reader(self, indices: Any, rows: Rows) -> Callable[[Any], Any]:
        """Return what reads each sample of a batch. A store is told which are coming."""
        dataset, subsets = self.dataset, []
        while _is_subset(dataset):
            subsets.append(dataset.indices)
            dataset = dataset.dataset

        def inner(index: Any) -> Any:
            for subset in subsets:
                index = subset[index]
            return index

        if hasattr(type(dataset), "_zmqloader_batch"):
            with suppress(LookupError, TypeError):  # for the sample's own turn to report
                rows.reset(len(indices))
                block_size = 1 if subsets else self.block_size
                read = dataset._zmqloader_batch(list(map(inner, indices)), block_size, rows)
                return lambda index: read(inner(index))
        return partial(operator.getitem, self.dataset)

    @property
    def loads_batches(self) -> bool:
        """Whether to call `__getitems__`. A Subset's may be just a loop that hides the index."""
        dataset = self.dataset
        while _is_subset(dataset):
            dataset = dataset.dataset
        return bool(getattr(dataset, "__getitems__", None))


def _is_subset(dataset: Any) -> bool:
    return type(dataset) is getattr(sys.modules.get("torch.utils.data"), "Subset", None)
