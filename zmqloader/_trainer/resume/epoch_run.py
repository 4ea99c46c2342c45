"""One run through a loader from `iter()` on, and which of its batches the loop has taken."""

import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import NamedTuple

from zmqloader._fetch.job import StreamPosition
from zmqloader._fetch.streams import SKIPPED, Stream
from zmqloader._trainer.batch import BatchIndices
from zmqloader._trainer.resume.index_stream import IndexStream
from zmqloader._trainer.settings import EpochSeed
from zmqloader._wire.messages import Report


@dataclass
class Position:
    done: int = 0  # all batches before this one
    ahead: set[int] = field(default_factory=set)  # and these, if they come out of order
    finished: bool = False  # the loop has been told that the epoch is over
    # For an iterable dataset.
    bookmarks: list[StreamPosition] = field(default_factory=list)  # by worker
    turn: int = 0  # the worker whose batch is next
    obstacle: str = ""

    def __post_init__(self) -> None:
        self._last_number: int | None = None
        self._last_stream: tuple[int, StreamPosition, int] | None = None

    def is_untaken(self, number: int) -> bool:
        return number >= self.done and number not in self.ahead

    def mark_taken(self, number: int, report: Report | None) -> None:
        """A batch that failed has no report."""
        if self.bookmarks:
            number = self.done
            self._advance_stream(report)
        self._last_number = number
        self.ahead.add(number)
        while self.done in self.ahead:
            self.ahead.remove(self.done)
            self.done += 1

    def without_last_batch(self) -> "Position":
        if (number := self._last_number) is None:
            return self
        earlier = copy.deepcopy(self)
        earlier.ahead = (self.ahead | set(range(number, self.done))) - {number}
        earlier.done, earlier.finished = min(number, self.done), False
        if self._last_stream:
            worker, stream_position, earlier.turn = self._last_stream
            earlier.bookmarks[worker] = stream_position
        return earlier

    def next_stream_positions(self) -> list[StreamPosition]:
        """For streams that live on into the next epoch. One left midway starts afresh."""
        if not self.finished or self.obstacle:
            return [StreamPosition()] * len(self.bookmarks)
        return [
            StreamPosition(one.state, one.ends_since + (not one.is_over)) for one in self.bookmarks
        ]

    def _advance_stream(self, report: Report | None) -> None:
        if report is None:
            self.obstacle = "the IterableDataset raised an error earlier in the epoch"
            return
        old = self.bookmarks[report.worker]
        self._last_stream = report.worker, old, self.turn
        self.turn = (report.worker + 1) % len(self.bookmarks)
        if report.ran_out:
            self.bookmarks[report.worker] = StreamPosition(old.state, old.ends_since + 1, True)
        elif report.stream == SKIPPED:
            self.bookmarks[report.worker] = old._replace(batches_since=old.batches_since + 1)
        elif report.stream:
            self.bookmarks[report.worker] = StreamPosition(report.stream)
        else:
            self.obstacle = (
                "neither the IterableDataset nor its iterator has state_dict() and "
                "load_state_dict()"
            )


class SeedPolicy(NamedTuple):
    """How base seeds are drawn. That follows DataLoader, and so depends on the workers."""

    keeps_seed: bool  # from one epoch to the next
    opens_twice: bool  # the sampler, around the draw


@dataclass
class EpochRun:
    epoch: int  # as the user counts. The seed counts every iter()
    seed: EpochSeed
    shared_seed: int | None
    index_stream: IndexStream
    position: Position
    seed_policy: SeedPolicy
    load_count: int  # how often the loader had loaded a state
    last_asked: int | None = None  # the batch that the loop last got, or its error
    failed: bool = False  # that one. It counts as taken only if the loop goes on
    in_process_stream: weakref.ref[Stream] | None = (
        None  # an iterable dataset that is read in this process
    )

    @property
    def is_peek(self) -> bool:
        """`next(iter(loader))` is no epoch."""
        return self.position.done + len(self.position.ahead) <= 1 and not self.position.finished

    def batch_indices(self) -> Iterator[BatchIndices]:
        if self.position.bookmarks:  # in place of indices, a stream's tasks hold the shared seed
            return map(BatchIndices, count(self.position.done), repeat(self.shared_seed))
        return self.index_stream
