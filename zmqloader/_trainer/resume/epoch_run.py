"""One pass over a loader, from iter() on."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, repeat
from typing import NamedTuple

from zmqloader._fetch.streams import Stream
from zmqloader._trainer.batch import Draw
from zmqloader._trainer.resume.index_stream import IndexStream
from zmqloader._trainer.resume.position import Position
from zmqloader._trainer.settings import EpochSeed


class Habit(NamedTuple):
    """How base seeds are drawn. That follows DataLoader, and so depends on the workers."""

    keeps_seed: bool  # from one epoch to the next
    opens_twice: bool  # the sampler, around the draw


@dataclass
class Pass:
    epoch: int  # as the user counts. The seed counts every iter()
    seed: EpochSeed
    shared_seed: int | None
    stream: IndexStream
    position: Position
    habit: Habit
    loads: int  # how often the loader had loaded a state
    last_asked: int | None = None  # the batch that the loop last got, or its error
    failed: bool = False  # that one. It counts as taken only if the loop goes on
    live: weakref.ref[Stream] | None = None  # an iterable dataset that is read in this process

    @property
    def is_a_look(self) -> bool:
        """`next(iter(loader))` is no epoch."""
        return self.position.done + len(self.position.ahead) <= 1 and not self.position.finished

    def draws(self) -> Iterator[Draw]:
        if self.position.bookmarks:  # in place of indices, a stream's tasks hold the shared seed
            return map(Draw, count(self.position.done), repeat(self.shared_seed))
        return self.stream
