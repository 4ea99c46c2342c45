"""This module reads and encodes a dataset's samples in worker processes, for `zmqloader.pack`.

A `ZmqLoader` does the work. It already starts, seeds, watches and replaces workers, and copes with
datasets that hold open files or that cannot be pickled in the usual way.
"""

import math
import pickle
import time
from collections.abc import Generator, Iterator
from typing import Any

from zmqloader._pack.objects.encoder import SampleEncoder
from zmqloader._store.records import Encoded

_BATCH_BYTES = 1 << 20
_BATCH_SECONDS = 0.05
_LARGEST_BATCH = 64


class _EncodedSamples:
    """This is a map-style dataset whose samples are those of another, ready to be written."""

    def __init__(self, dataset: Any, length: int, encode: SampleEncoder, first: int) -> None:
        self.dataset, self._length, self._encode, self._first = dataset, length, encode, first

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Encoded:
        return self._encode(self.dataset[index], str(self._first + index))


class _Batches:
    """This is a batch sampler whose `size` may be changed while it runs."""

    def __init__(self, length: int) -> None:
        self.size, self._length = 1, length

    def __iter__(self) -> Iterator[list[int]]:
        stop = 0
        while stop < self._length:
            start, stop = stop, min(self._length, stop + self.size)
            yield list(range(start, stop))


def encode_in_processes(
    dataset: Any, length: int, encode: SampleEncoder, first: int, processes: int
) -> Generator[Encoded, None, None]:
    """Yield the encoded samples in order. Their sources are the numbers from `first` on."""
    from zmqloader._trainer.loader import ZmqLoader  # It imports torch.

    batches = _Batches(length)
    loader: ZmqLoader[Any] = ZmqLoader(
        _EncodedSamples(dataset, length, encode, first),
        batch_sampler=batches,
        num_workers=processes,
        collate_fn=pickle.dumps,
        seeding="sample",  # so that the store does not depend on how the batches are cut
        hang_timeout=math.inf,
    )
    with loader:
        started, count, recent_size = time.monotonic(), 0, 1
        for data in loader:
            batch: list[Encoded] = pickle.loads(data)
            yield from batch
            # Small and quick samples travel in large batches, as sending costs more than loading.
            count += len(batch)
            recent_size = max(recent_size // 2, len(data) // len(batch), 1)
            rate = count / processes / max(1e-6, time.monotonic() - started)
            fitting = min(_LARGEST_BATCH, _BATCH_BYTES // recent_size, int(rate * _BATCH_SECONDS))
            batches.size = max(1, fitting)
