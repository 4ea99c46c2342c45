"""Warns of a sampler whose order can depend on how far ahead of the loop it is read.

That is one which keeps drawing from a global generator, between the loop's own draws. The distance
follows the number of workers, so under "auto" it differs from one run to the next.
"""

import pickle
from collections.abc import Iterator

from zmqloader._base.errors import warn
from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import states_of
from zmqloader._trainer.batch import BatchIndices

_WATCHED_BATCHES = 64


class WatchedSampler:
    """Passes a sampler's batches on, and watches the generators during the first few."""

    def __init__(self, batches: Iterator[BatchIndices]) -> None:
        self._batches = batches
        self._count = 0

    def __iter__(self) -> "WatchedSampler":
        return self

    def __next__(self) -> BatchIndices:
        self._count += 1
        # The first batch is always drawn within iter(), so a shuffle there does no harm.
        if not 1 < self._count <= _WATCHED_BATCHES:
            return next(self._batches)
        before, batch = _global_states(), next(self._batches)
        if _global_states() != before:
            self._count = _WATCHED_BATCHES
            warn(
                "the sampler draws from a global generator during the epoch. If the loop uses that "
                "generator too, a seed does not repeat the run under num_workers='auto'. Give the "
                "sampler a generator of its own, or give num_workers a number."
            )
        return batch


def _global_states() -> bytes:
    return pickle.dumps(states_of(global_generators()))
