"""Tracks one iteration over a loader, from `iter()` on.

`EpochRun` is that iteration. It holds a `Position`, which says which batches the loop has taken,
and a `SeedPolicy`, which says how its base seed was drawn.
"""

import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import Any, NamedTuple

from zmqloader._fetch.job import StreamPosition
from zmqloader._fetch.stream.reader import Stream
from zmqloader._fetch.stream.tracker import StreamTracker
from zmqloader._trainer.batch import BatchIndices
from zmqloader._trainer.resume.data_identity import DataIdentity
from zmqloader._trainer.resume.index_stream import IndexStream
from zmqloader._trainer.settings import EpochSeed
from zmqloader._wire.messages import Report


@dataclass
class Position:
    """Which of an epoch's batches the loop has taken.

    Pickled loaders hold the names of all its attributes, so none may be renamed.
    """

    done: int = 0  # every batch with a lower number has been taken
    ahead: set[int] = field(default_factory=set)  # later batches, taken out of order
    finished: bool = False  # the loop has been told that the epoch is over
    # The rest is for an IterableDataset. `bookmarks` has the position of each worker's copy of it,
    # and is empty for a map-style dataset.
    bookmarks: list[StreamPosition] = field(default_factory=list)
    turn: int = 0  # the worker whose batch is next
    obstacle: str = ""  # why those positions cannot be resumed, or "" if they can

    def __post_init__(self) -> None:
        # These two let `without_last_batch` undo the last batch. They hold its number, and its
        # worker with that worker's position and `turn` from before the batch.
        self._last_number: int | None = None
        self._last_stream: tuple[int, StreamPosition, int] | None = None

    @property
    def taken(self) -> int:
        return self.done + len(self.ahead)

    def is_untaken(self, number: int) -> bool:
        return number >= self.done and number not in self.ahead

    def mark_taken(self, number: int, report: Report | None) -> None:
        """Count a batch as taken. `report` is None for a batch that raised an error."""
        if self.bookmarks:
            # An IterableDataset's batches count in the order in which the loop takes them.
            number = self.done
            self._advance_stream(report)
        self._last_number = number
        self.ahead.add(number)
        while self.done in self.ahead:
            self.ahead.remove(self.done)
            self.done += 1

    def without_last_batch(self) -> "Position":
        """Return the position before the last batch, for a framework that has not used it yet."""
        if (number := self._last_number) is None:
            return self
        earlier = copy.deepcopy(self)
        earlier.ahead = (self.ahead | set(range(number, self.done))) - {number}
        earlier.done, earlier.finished = min(number, self.done), False
        if self._last_stream:
            worker, stream_position, earlier.turn = self._last_stream
            earlier.bookmarks[worker] = stream_position
        return earlier

    def _advance_stream(self, report: Report | None) -> None:
        """Move the position of the worker that made a batch to the end of that batch."""
        if report is None:
            self.obstacle = "the IterableDataset raised an error earlier in the epoch"
            return
        old = self.bookmarks[report.worker]
        self._last_stream = report.worker, old, self.turn
        self.turn = (report.worker + 1) % len(self.bookmarks)
        self.bookmarks[report.worker] = old.after(report)


class SeedPolicy(NamedTuple):
    """How a loader draws its base seeds. As in DataLoader, that depends on its workers.

    Saved states hold the fields in this order.
    """

    keeps_seed: bool  # later epochs reuse the base seed, as persistent workers do
    opens_twice: bool  # iter(sampler) is called both before and after the seed is drawn


@dataclass
class Unchanging:
    """The fields that all of an epoch's states share. Only the first state works them out."""

    data: DataIdentity | None = None
    place: dict[str, Any] | None = None


@dataclass
class EpochRun:
    """One iteration over a loader: its seeds, its indices, and how far the loop has got."""

    epoch: int  # as the user counts epochs, whereas `seed.epoch` counts every iter()
    seed: EpochSeed
    shared_seed: int | None  # only a DataPipe has one
    index_stream: IndexStream
    position: Position
    seed_policy: SeedPolicy
    load_count: int  # how often the loader had loaded a state when this began
    has_workers: bool
    taken_before: int  # the batches that the loop had taken before this epoch was resumed
    last_asked: int | None = None  # the number of the last batch, delivered or failed
    failed: bool = False  # that batch raised, and counts as taken only if the loop goes on
    # These three are for an IterableDataset. It has a tracker for each copy.
    trackers: tuple[StreamTracker, ...] = ()
    in_process_stream: weakref.ref[Stream] | None = None
    collate_fn: Any = None
    unchanging: Unchanging = field(default_factory=Unchanging)  # shared with any shallow copy

    @property
    def is_peek(self) -> bool:
        """Whether at most one batch was taken, as by `next(iter(loader))`. That is no epoch."""
        return self.position.taken <= 1 and not self.position.finished

    @property
    def is_resumed_peek(self) -> bool:
        """The same, but leaving out the batches that were taken before the epoch was resumed."""
        return self.position.taken - self.taken_before <= 1 and not self.position.finished

    def next_stream_positions(self) -> list[StreamPosition]:
        """Return where each copy of an IterableDataset starts, if it lives on to the next epoch."""
        return [tracker.next_start() for tracker in self.trackers]

    def batch_indices(self) -> Iterator[BatchIndices]:
        """Return what goes into the task of each batch that is still to be made."""
        if self.position.bookmarks:  # an IterableDataset's tasks hold the shared seed, not indices
            return map(BatchIndices, count(self.position.done), repeat(self.shared_seed))
        return self.index_stream
