"""Defines LengthBatchSampler, which puts samples of like length in one batch.

Pickles hold the names of its attributes, and saved states hold the name of the class. A seed must
keep giving the same batches.
"""

import heapq
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Sampler

from zmqloader._trainer.ranks import checked_place

_LIKE = 0.9  # Samples of at least this fraction of a group's longest one are mixed with it.


class LengthBatchSampler(Sampler[list[int]]):
    """Makes batches of like length, and shuffles anew for each epoch without being told to.

    Give it to a loader as `batch_sampler`. Every sample comes once in an epoch, and every rank gets
    the same number of batches, in every epoch.

    Args:
        lengths: Each sample's length in any unit, as `StoreDataset.lengths` gives it.
        max_total: The most that a batch may hold after padding, which is its number of samples
            times its longest length.
        shuffle: If False, the batches go from the longest samples to the shortest.
        seed: It must be the same on all ranks.
        rank, world_size: By default they come from torch.distributed, or $RANK and $WORLD_SIZE.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        max_total: float,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        values = _checked_lengths(lengths, max_total)
        self.shuffle, self.seed = bool(shuffle), operator.index(seed)
        self.epoch = 0  # the epoch that the next iteration gives
        self._advances = True  # Each iteration adds 1 to `epoch`, until set_epoch is called.
        self._rank, self._world_size = rank, world_size
        self._longest_first = np.argsort(-values, kind="stable")
        self._group_ends, self._sizes = _plan(values[self._longest_first], max_total)
        if rank is not None and world_size is not None:
            checked_place(rank, world_size)

    def set_epoch(self, epoch: int) -> None:
        """Use this epoch's batches, from now until the next call."""
        self.epoch, self._advances = operator.index(epoch), False

    def __len__(self) -> int:
        return -(-len(self._sizes) // checked_place(self._rank, self._world_size)[1])

    def __iter__(self) -> Iterator[list[int]]:
        # This must be a generator function, because DataLoader makes an iterator that it never
        # starts, and that one must not advance the epoch.
        epoch = self.epoch
        self.epoch += self._advances
        rank, world_size = checked_place(self._rank, self._world_size)
        indices, count = self._longest_first.copy(), len(self) * world_size
        ends = np.cumsum([0, *_split(self._sizes, count)])
        # With fewer samples than batches, some batches come twice.
        order = np.resize(np.arange(len(ends) - 1), count)
        if self.shuffle:
            # Unlike numpy's newer generators, this one gives the same numbers in every release.
            generator = np.random.RandomState([self.seed % 2**32, epoch % 2**32])
            for group in np.split(indices, self._group_ends):
                generator.shuffle(group)
            generator.shuffle(order)
        for number in order[rank::world_size]:
            yield indices[ends[number] : ends[number + 1]].tolist()


def _checked_lengths(lengths: ArrayLike, max_total: float) -> NDArray[np.float64]:
    values = np.asarray(lengths)
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not (values >= 0).all():
        raise ValueError("lengths must have one number for each sample, and none below 0")
    if not 0 < max_total < math.inf:
        raise ValueError(f"max_total must be a number above 0, not {max_total!r}")
    if too_long := int((values > max_total).sum()):
        raise ValueError(
            f"{too_long:,} samples are longer than max_total={max_total:g}. The longest, sample "
            f"{values.argmax()}, has the length {values.max():g}. Raise max_total, or leave "
            "them out."
        )
    return values.astype(np.float64)


def _plan(lengths: NDArray[Any], max_total: float) -> tuple[list[int], list[int]]:
    """Divide descending lengths into groups, and return where each ends, and each batch's size.

    Any samples of one group fit in its batches, so it can be shuffled without changing their sizes.
    """
    ends: list[int] = []
    sizes: list[int] = []
    ascending, start = -lengths, 0
    while left := len(lengths) - start:
        longest = lengths[start]
        size = left if left * longest <= max_total else int(max_total // longest)
        alike = int(np.searchsorted(ascending, -_LIKE * longest, "right")) - start
        batches = max(1, alike // size)
        sizes += [size] * batches
        ends.append(start := start + size * batches)
    return ends, sizes


def _split(sizes: list[int], count: int) -> list[int]:
    """Split the largest batches until there are `count`, or each has one sample."""
    pieces = [1] * len(sizes)
    largest = [(-float(size), number) for number, size in enumerate(sizes) if size > 1]
    heapq.heapify(largest)
    for _ in range(count - len(sizes)):
        if largest:
            number = heapq.heappop(largest)[1]
            pieces[number] += 1
            if pieces[number] < sizes[number]:
                heapq.heappush(largest, (-sizes[number] / pieces[number], number))
    pairs = zip(sizes, pieces, strict=True)
    return [(size + piece) // parts for size, parts in pairs for piece in range(parts)]
