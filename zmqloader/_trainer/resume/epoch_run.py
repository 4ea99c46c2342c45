"""Tracks one iteration over a loader, from `iter()` on.

`EpochRun` is that iteration. It holds a `Position`, which says which batches the loop has taken,
and a `SeedPolicy`, which says how its base seed was drawn.
"""

import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import NamedTuple

from zmqloader._fetch.job import StreamPosition
from zmqloader._fetch.streams import Stream
from zmqloader._trainer.batch import BatchIndices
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

    def next_stream_positions(self) -> list[StreamPosition]:
        """Return where each copy of an IterableDataset starts, if it lives on into the next epoch.

        The copies start afresh if the loop left this epoch early, or if their positions are not
        known.
        """
        if not self.finished or self.obstacle:
            return [StreamPosition()] * len(self.bookmarks)
        return [
            StreamPosition(one.state, one.ends_since + (not one.is_over)) for one in self.bookmarks
        ]

    def _advance_stream(self, report: Report | None) -> None:
        """Move the position of the worker that made a batch to the end of that batch."""
        if report is None:
            self.obstacle = "the IterableDataset raised an error earlier in the epoch"
            return
        old = self.bookmarks[report.worker]
        self._last_stream = report.worker, old, self.turn
        self.turn = (report.worker + 1) % len(self.bookmarks)
        if (new := old.after(report)) is not None:
            self.bookmarks[report.worker] = new
        else:
            self.obstacle = (
                "neither the IterableDataset nor its iterator has state_dict() and "
                "load_state_dict()"
            )


class SeedPolicy(NamedTuple):
    """How a loader draws its base seeds. As in DataLoader, that depends on its workers.

    Saved states hold the fields in this order.
    """

    keeps_seed: bool  # later epochs reuse the base seed, as persistent workers do
    opens_twice: bool  # iter(sampler) is called both before and after the seed is drawn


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
    last_asked: int | None = None  # the number of the last batch, delivered or failed
    failed: bool = False  # that batch raised, and counts as taken only if the loop goes on
    in_process_stream: weakref.ref[Stream] | None = (
        None  # set for an IterableDataset without workers
    )

    @property
    def is_peek(self) -> bool:
        """Whether at most one batch was taken, as by `next(iter(loader))`. That is no epoch."""
        return self.position.done + len(self.position.ahead) <= 1 and not self.position.finished

    def batch_indices(self) -> Iterator[BatchIndices]:
        """Return what goes into the task of each batch that is still to be made."""
        if self.position.bookmarks:  # an IterableDataset's tasks hold the shared seed, not indices
            return map(BatchIndices, count(self.position.done), repeat(self.shared_seed))
        return self.index_stream
