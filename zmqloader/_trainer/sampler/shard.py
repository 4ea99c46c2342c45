"""Defines ShardSampler, which gives each rank its part of an epoch's order.

ShardSampler is a `SeekableSampler`. Pickles hold the names of its attributes, and saved states hold
the name of the class, so none of them may be renamed.
"""

import operator
from collections.abc import Iterable, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, IterableDataset

from zmqloader._base import torch_private
from zmqloader._fetch.stores import StoreMap
from zmqloader._trainer.ahead.plan import make_plan
from zmqloader._trainer.ahead.route import Route, in_order
from zmqloader._trainer.ranks import checked_place
from zmqloader._trainer.sampler.mixing import Mixture, check_weights, lengths_of, shares_of
from zmqloader._trainer.sampler.order import Numbers, Order

_CHUNK = 8192  # how many indices are computed at a time


class ShardSampler(DistributedSampler[int]):
    """Splits each epoch between the ranks, and shuffles anew for each without being told to.

    It is a DistributedSampler, so that frameworks do not shard it again.

    Args:
        seed: must be the same on all ranks.
        even: give all ranks the same number of samples, by repeating up to `world_size - 1`.
            Otherwise each sample comes exactly once, as evaluation needs.
        rank, world_size: by default from torch.distributed, or else $RANK and $WORLD_SIZE.
        block_size: shuffle runs of this many neighbours, so that a large store is read in long
            stretches. Each rank mixes the samples of `open_blocks` runs at a time.
        weights: one for each dataset of a ConcatDataset, which gets that share of the samples. No
            sample comes again before the rest of its dataset has, even across epochs.
        epoch_size: how many samples all ranks together take in an epoch. By default len(dataset).
    """

    weights: tuple[float, ...] | None = None
    epoch_size: int | None = None

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool = True,
        seed: int = 0,
        even: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        block_size: int | None = None,
        open_blocks: int = 256,
        weights: Iterable[float] | None = None,
        epoch_size: int | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise TypeError("ShardSampler needs a map-style dataset with a length")
        counts = {"world_size": world_size, "block_size": block_size, "open_blocks": open_blocks}
        for name, count in (*counts.items(), ("epoch_size", epoch_size)):
            if count is not None and operator.index(count) < 1:
                raise ValueError(f"{name} must be at least 1, not {count}")
        if epoch_size is not None and not len(dataset):
            raise ValueError("the dataset is empty, so it cannot fill an epoch_size")
        self.dataset: Any = dataset
        self.weights = None if weights is None else check_weights(dataset, weights)
        self.epoch_size = None if epoch_size is None else int(epoch_size)
        self.shuffle = bool(shuffle)
        self.seed = operator.index(seed)
        self.even = bool(even)
        self.block_size = None if block_size is None else int(block_size)
        self.open_blocks = int(open_blocks)
        self.epoch = 0  # the epoch that the next iteration gives
        self.drop_last = False
        self._rank, self._world_size = rank, world_size
        self._advances = True  # each iteration adds 1 to `epoch`, until set_epoch is called
        if rank is not None and world_size is not None:
            self._place()  # refuses a rank that is out of range now, not on first use

    def set_epoch(self, epoch: int) -> None:
        """Use this epoch's order, from now until the next call."""
        self.epoch, self._advances = operator.index(epoch), False

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._place()[0]

    @property
    def world_size(self) -> int:
        return self._place()[1]

    num_replicas = world_size

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self) * self.world_size if self.even else self._size

    def __len__(self) -> int:
        return len(self._positions(0))

    def __iter__(self) -> Iterator[int]:
        # This must be a generator function, because DataLoader makes an iterator that it never
        # starts, and that one must not advance the epoch.
        epoch = self.epoch
        self.epoch += self._advances
        indices = self._indices(epoch, 0, self.world_size)
        # A plain DataLoader cannot tell its workers what is to come, so this process fetches it.
        if self.shuffle and torch_private.is_called_by_torch_iterator():
            stores, route = StoreMap(self.dataset), partial(self._route, epoch, 0, self.world_size)
            if plan := make_plan(stores, self.dataset, route, True, 1, self._place()):
                indices = map(plan.in_this_process(stores), indices)
        yield from indices

    def _indices(self, epoch: int, start: int, lanes: int) -> Iterator[int]:
        """Yield this rank's part of the epoch's order, from position `start` on."""
        for chunk in self._chunks(epoch, start, lanes):
            yield from chunk.tolist()

    def _chunks(self, epoch: int, start: int, lanes: int) -> Iterator[Numbers]:
        """Yield the same indices as `_indices`, in arrays."""
        positions, length = self._positions(start), self._size
        order = self._order(epoch, lanes)
        is_in_order = isinstance(order, Order) and not self.shuffle
        for first in range(0, len(positions), _CHUNK):
            part = positions[first : first + _CHUNK]
            chosen = (part.start + part.step * np.arange(len(part), dtype=np.int64)) % length
            yield chosen if is_in_order else order.at(chosen)

    def _repeats(self, epoch: int, start: int, lanes: int, count: int) -> list[int]:
        """Return the repeat numbers of this rank's first `count` indices from position `start`."""
        rank, world_size = self._place()
        laps, positions = np.divmod(start + rank + world_size * np.arange(count), self._size)
        if isinstance(order := self._order(epoch, lanes), Mixture):
            # An epoch has fewer cycles than positions, so the padding's numbers are its own.
            laps = laps * self._size + order.cycles_at(positions)
        return [int(number) for number in laps]

    @property
    def _has_route(self) -> bool:
        if self.shuffle:
            return self.block_size is not None
        return self.world_size == 1 and self.weights is None and self.epoch_size is None

    def _route(self, epoch: int, start: int, lanes: int) -> Route | None:
        """Return the runs of neighbours that this rank reads from position `start` on, if any."""
        (rank, world_size), order = self._place(), self._order(epoch, lanes)
        if not self._has_route:
            return None
        if not self.shuffle:
            return in_order(start, self._size)
        if lanes != world_size:  # The rank has a part of several lanes.
            return None
        first, lane = divmod(start + rank, lanes)
        end, runs = len(range(lane, self._size, lanes)), partial(order.runs, lane)
        return Route(first, end, order.window, runs, self.block_size, isinstance(order, Order))

    @property
    def _size(self) -> int:
        """The length of an epoch's order, without the padding."""
        return self.epoch_size or len(self.dataset)

    def _order(self, epoch: int, lanes: int) -> Order | Mixture:
        order = Order(len(self.dataset), self.seed, epoch, self.block_size, self.open_blocks, lanes)
        if self.weights is None and self.epoch_size is None:
            return order
        lengths, shares = lengths_of(self.dataset, self.weights), shares_of(self.weights or [1])
        return Mixture(lengths, shares, self._size, self.shuffle, order)

    def _positions(self, start: int) -> range:
        """Return this rank's positions. Those past the end are padding, and wrap around."""
        (rank, world_size), end = self._place(), self._size
        if self.even and start < end:
            end += (start - end) % world_size
        return range(start + rank, end, world_size)

    def _settings(self) -> dict[str, Any]:
        """Return the arguments that the order depends on."""
        names = "shuffle", "seed", "even", "block_size", "open_blocks", "epoch_size"
        weights = self.weights and ":".join(map(str, shares_of(self.weights)))
        return {**{name: getattr(self, name) for name in names}, "weights": weights}

    def _place(self) -> tuple[int, int]:
        return checked_place(self._rank, self._world_size)
