"""This module defines the job: everything that a worker needs to make a loader's batches."""

import operator
import reprlib
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import msgpack

from zmqloader._codec.buffers import Rows
from zmqloader._wire.messages import Report

Seeding = Literal["batch", "sample", "worker"]
TO_THE_END = -1  # stands for the number of batches in an epoch that was read to its end

_short_repr = reprlib.Repr()
_short_repr.maxlist = _short_repr.maxtuple = 64


class StreamNews(NamedTuple):
    """What a batch tells about the position of its iterable dataset. stream/ has the terms."""

    state: bytes  # the state after the batch, or empty if none was saved
    origin: bytes = b""  # comes with an epoch's first batch, unless the history is needed instead
    digest: bytes = b""  # of the epoch's samples so far, if the dataset has no state

    def pack(self) -> bytes:
        packed: bytes = msgpack.packb(self)
        return packed

    @classmethod
    def of(cls, report: Report) -> "StreamNews":
        return cls(*msgpack.unpackb(report.stream))


class StreamPosition(NamedTuple):
    """A position in one worker's copy of an iterable dataset.

    To get there, a worker loads `state` and reads the `earlier_epochs`. It then begins the current
    epoch from `origin`, unless `state` is from that epoch, and reads `batches_since` batches or to
    the end. Saved states hold these fields in this order.

    No state is saved once a dataset has run out. Some datasets have gone back to their start by
    then and some have not, so the meaning of such a state would be unknown. The last few samples
    are read again instead.
    """

    state: bytes = b""  # saved after a full batch, or an earlier epoch's origin, or empty
    ends_since: int = 0  # how often the dataset has run out since the epochs in `history`
    is_over: bool = False  # the last of those ends was in the current epoch
    batches_since: int = 0  # the batches made since that state, or since this epoch began
    history: tuple[int, ...] = ()  # the batches since that state, in each epoch that has been left
    origin: bytes = b""  # empty if the epoch begins wherever the dataset is
    digest: bytes = b""  # as in StreamNews

    @property
    def earlier_epochs(self) -> tuple[int, ...]:
        """How many batches to read in each epoch before the current one."""
        return self.history + (TO_THE_END,) * (self.ends_since - self.is_over)

    def after(self, report: Report) -> "StreamPosition":
        """Return the position after the next batch."""
        news = StreamNews.of(report)
        if news.state:
            return StreamPosition(news.state)
        old = StreamPosition(origin=news.origin) if news.origin else self
        if report.ran_out:
            ends = old.ends_since + 1
            return old._replace(ends_since=ends, is_over=True, batches_since=0, digest=news.digest)
        return old._replace(batches_since=old.batches_since + 1, digest=news.digest)

    def restarted_after(self, batches: int) -> "StreamPosition":
        """Return the start of the next epoch, if this one is left with that `batches_since`."""
        state = self.state if self.state or self.earlier_epochs else self.origin
        return StreamPosition(state, history=(*self.earlier_epochs, batches))


@dataclass(frozen=True)
class Job:
    """A dataset with its functions and the loader's options. A worker inherits or unpickles it."""

    dataset: Any
    iterable: bool
    batched: bool  # False if each sample goes to the loop by itself, as with batch_size=None
    batch_size: int | None  # needed only for an iterable dataset, as is drop_last
    drop_last: bool
    collate_fn: Callable[[Any], Any] | None  # None stands for the default, which needs torch
    worker_init_fn: Callable[[int], None] | None
    seeding: Seeding
    check_finite: bool
    # What replaces a sample that fails. None: nothing, so the error is raised. 0: another sample
    # of the same batch. Any other number: a sample whose index is below that number.
    substitutes: int | None
    block_size: int  # how many neighbouring samples this host will read soon after each other
    is_planned: bool = False  # whether the trainer says what to fetch ahead from a server

    def name_samples(self, indices: Any) -> str:
        """Return the words for a batch's samples in a message."""
        if self.iterable:
            return "the next samples of the IterableDataset"
        if self.batched:
            return f"the samples at indices {_short_repr.repr(indices)}"
        return self.name_sample(indices)

    def name_sample(self, index: Any) -> str:
        """Return the words for one sample in a message, with its index behind any Subsets."""
        name, dataset = f"the sample at index {_short_repr.repr(index)}", self.dataset
        if _is_subset(dataset):
            with suppress(Exception):  # the index itself may be what is wrong
                while _is_subset(dataset):
                    index, dataset = dataset.indices[index], dataset.dataset
                name += f" of a Subset (index {index} of its {type(dataset).__name__})"
        return name

    def reader(self, indices: Any, rows: Rows) -> Callable[[Any], Any]:
        """Return a function that reads one sample of this batch, given its index.

        A StoreDataset can decode straight into `rows`. That works through Subsets too.
        """
        dataset, subsets = self.dataset, []
        while _is_subset(dataset):
            subsets.append(dataset.indices)
            dataset = dataset.dataset

        def inner(index: Any) -> Any:
            for subset in subsets:
                index = subset[index]
            return index

        if hasattr(type(dataset), "_zmqloader_batch"):
            with suppress(TypeError):  # The indices have no length.
                rows.reset(len(indices))
                read = dataset._zmqloader_batch(rows)
                return lambda index: read(inner(index))
        return partial(operator.getitem, self.dataset)

    @property
    def loads_batches(self) -> bool:
        """Return True if the samples should be loaded together, with `__getitems__`.

        A Subset's own `__getitems__` does not count. It may be a mere loop, which would hide the
        index of a sample that fails.
        """
        dataset = self.dataset
        while _is_subset(dataset):
            dataset = dataset.dataset
        return bool(getattr(dataset, "__getitems__", None))


def _is_subset(dataset: Any) -> bool:
    return type(dataset) is getattr(sys.modules.get("torch.utils.data"), "Subset", None)
