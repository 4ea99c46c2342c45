"""Computes an order that draws from several datasets in fixed proportions.

All epochs together form one endless sequence of positions. Each position belongs to one dataset and
takes that dataset's next draw. A dataset's draws go through it in cycles, each in a new order.
Which draws an epoch has does not depend on the number of ranks.

Under a block shuffle the lanes take each dataset's draws in turn, so that each lane can have blocks
of its own. The few draws that do not go round all the lanes come at the end of the epoch.

Saved states count positions in this order, so it must never change.
"""

import math
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset

from zmqloader._trainer.sampler.order import (
    Numbers,
    Order,
    in_blocks,
    in_windows,
    lane_bounds,
    permute,
    runs_in_blocks,
    scramble,
)

# Each stretch of this many steps has the datasets in proportion, in a random order. A regular
# pattern could give one rank all of one dataset.
_STRETCH = 64


class Mixture(NamedTuple):
    """One epoch's order of the indices of several datasets that are joined end to end."""

    lengths: list[int]
    shares: list[int]  # whole numbers in the proportion of the weights
    size: int  # of an epoch
    shuffle: bool
    order: Order  # has the seed, the epoch and the settings of a block shuffle

    def at(self, positions: Numbers) -> Numbers:
        """Return the index at each of these positions of the epoch."""
        owners, draws = self._draws(positions)
        indices = np.empty_like(positions)
        starts = [0, *accumulate(self.lengths)]
        for owner in np.unique(owners).tolist():
            indices[owners == owner] = starts[owner] + self._within(owner, draws[owners == owner])
        return indices

    def cycles_at(self, positions: Numbers) -> Numbers:
        """Return how often each position's dataset has been used up since the epoch began."""
        owners, draws = self._draws(positions)
        lengths = np.array(self.lengths)[owners]
        cycles: Numbers = draws // lengths - self._draws_before(0)[owners] // lengths
        return cycles

    @property
    def window(self) -> int:
        """About how many positions of a lane it takes until all of its open blocks are new."""
        assert self.order.block_size is not None
        open_blocks = sum(map(self._open_blocks, range(len(self.shares))))
        return min(-(-self.size // self._lanes), open_blocks * self.order.block_size)

    def runs(self, lane: int, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the runs of indices between two steps of a lane, if no window were shuffled.

        Each end may be wrong by the draws of one stretch. No sample is in more than two runs.
        """
        first, last, lanes = self._draws_before(0), self._draws_before(1), self._lanes
        steps = (last - first) // lanes
        begun, reached = _counts(np.minimum([start, stop], steps.sum()), steps)
        offsets, size = [0, *accumulate(self.lengths)], self.order.block_size
        assert size is not None
        found = []
        for owner in np.nonzero(reached > begun)[0].tolist():
            length, runs = self.lengths[owner], []
            draw, end = (int(first[owner] + n[owner] * lanes + lane) for n in (begun, reached))
            for cycle in range(draw // length, (end - lanes) // length + 1)[:2]:
                low, high = (
                    max(first[owner], cycle * length),
                    min(last[owner], (cycle + 1) * length),
                )
                # The lane's part of this cycle, and how far into that the two draws lie.
                a, b = lane_bounds(high - low, lanes, (draw - low) % lanes)
                a, b = a + max(0, (draw - low) // lanes), min(b, a + (end - low) // lanes)
                key = int(self._keys(owner, np.array([cycle]))[0])
                places = low % length + a, low % length + b
                runs += runs_in_blocks(*places, length, size, key % (length // size + 1), key)
            found += [
                (n / len(runs), offsets[owner] + a, offsets[owner] + b)
                for n, (a, b) in enumerate(runs)
            ]
        return [(a, b) for _, a, b in sorted(found)]  # The datasets take turns.

    def _open_blocks(self, owner: int) -> int:
        return -(-self.order.open_blocks * self.shares[owner] // sum(self.shares))

    def _keys(self, owner: int, cycles: Numbers) -> Any:
        key = self.order._replace(epoch=0).key(f"dataset {owner}")
        return scramble(cycles.astype(np.uint64) + np.uint64(key))

    @property
    def _lanes(self) -> int:
        return self.order.lanes if self.shuffle and self.order.block_size else 1

    def _draws_before(self, later: int) -> Numbers:
        """Return how many draws each dataset has had before this epoch, or a `later` one."""
        return np.array(_divide((self.order.epoch + later) * self.size, self.shares), np.int64)

    def _draws(self, positions: Numbers) -> tuple[Numbers, Numbers]:
        """Return each position's dataset, and how many draws that dataset has had before it."""
        first, lanes = self._draws_before(0), self._lanes
        steps, left_over = np.divmod(self._draws_before(1) - first, lanes)
        end = int(steps.sum()) * lanes
        owners, draws = np.empty_like(positions), np.empty_like(positions)
        if (early := positions < end).any():
            owners[early], draws[early] = self._deal(positions[early], lanes, steps, first)
        if (late := ~early).any():
            first += steps * lanes
            owners[late], draws[late] = self._deal(positions[late] - end, 1, left_over, first)
        return owners, draws

    def _deal(
        self, positions: Numbers, lanes: int, steps: Numbers, first: Numbers
    ) -> tuple[Numbers, Numbers]:
        """Do `_draws` for a part of the epoch in which every lane has `steps` of each dataset.

        A step is one position in each lane. The arrays here have a row for each stretch of a lane.
        """
        step, lane = np.divmod(positions, lanes)
        names, row = np.unique(step // _STRETCH * lanes + lane, return_inverse=True)
        starts, along = names // lanes * _STRETCH, np.arange(_STRETCH)
        sizes = np.minimum(_STRETCH, steps.sum() - starts)
        before, after = _counts(starts, steps), _counts(starts + sizes, steps)
        ends = np.cumsum(after - before, axis=1)
        is_unused = along >= sizes[:, None]
        # A stretch's slots are dealt to the datasets in order, and shuffled between its steps.
        slots = _shuffled(starts, self.order.key("stretches"), is_unused)
        owners = (ends[:, None, :-1] <= slots[:, :, None]).sum(axis=2)
        if lanes > 1:
            # Each lane shuffles the stretch again, or all ranks would use one dataset at a time.
            # A dataset that ends a cycle here keeps its steps, so that no sample repeats early.
            lengths = np.maximum(1, self.lengths)
            begun, reached = first + before * lanes, first + after * lanes - 1
            ends_cycle = begun // lengths < reached // lengths
            stays = is_unused | np.take_along_axis(ends_cycle, owners, axis=1)
            moved = np.take_along_axis(owners, _shuffled(names, self.order.key("lanes"), stays), 1)
            np.put_along_axis(owners, np.argsort(stays, axis=1, kind="stable"), moved, 1)
        slots = np.argsort(np.argsort(owners, axis=1, kind="stable"), axis=1)
        owner, slot = owners[row, step % _STRETCH], slots[row, step % _STRETCH]
        return owner, first[owner] + (after[row, owner] - ends[row, owner] + slot) * lanes + lane

    def _within(self, owner: int, draws: Numbers) -> Numbers:
        """Return the index in one dataset for each of these draws from it."""
        length, size = self.lengths[owner], self.order.block_size
        cycles, places = np.divmod(draws, length)
        if not self.shuffle:
            return np.asarray(places)
        keys = self._keys(owner, cycles)
        if size is None:
            return permute(places, length, keys)
        # The part of each cycle that lies in this epoch is divided between the lanes.
        low = np.maximum(0, self._draws_before(0)[owner] - cycles * length)
        high = np.minimum(length, self._draws_before(1)[owner] - cycles * length)
        open_blocks = self._open_blocks(owner)
        window_keys = scramble(keys + low.astype(np.uint64))
        along = in_windows(places - low, high - low, self._lanes, size * open_blocks, window_keys)
        short_blocks = (keys % np.uint64(length // size + 1)).astype(np.int64)
        return in_blocks(low + along, length, size, short_blocks, keys)


def _shuffled(names: Numbers, key: int, stays: Any) -> Numbers:
    """Return a random order of a stretch for each name, which ends with the steps in `stays`."""
    keys = scramble(names.astype(np.uint64) + np.uint64(key))
    priorities = scramble(keys[:, None] + np.arange(_STRETCH, dtype=np.uint64))
    priorities[stays] = np.iinfo(np.uint64).max
    return np.argsort(priorities, axis=1, kind="stable")


def _counts(totals: Numbers, shares: Numbers) -> Numbers:
    """Return a row for each total, with its parts in proportion to the shares."""
    # Python's integers are used, as the products may not fit in 64 bits.
    return np.stack(_divide(totals.astype(object), shares.tolist()), axis=1).astype(np.int64)


def _divide(totals: Any, shares: list[int]) -> list[Any]:
    """Divide each total in proportion to the shares. No part shrinks when the total grows."""
    if len(shares) == 1:
        return [totals]
    half = len(shares) // 2
    first = totals * sum(shares[:half]) // max(1, sum(shares))
    return _divide(first, shares[:half]) + _divide(totals - first, shares[half:])


def lengths_of(dataset: Any, weights: Any) -> list[int]:
    """Return the lengths of the datasets that the weights apply to."""
    return [len(dataset)] if weights is None else [len(part) for part in dataset.datasets]


def shares_of(weights: Iterable[float]) -> list[int]:
    """Return the smallest whole numbers in the proportion of the weights, taking 0.1 as a tenth."""
    fractions = []
    for weight in map(Fraction, weights):
        # A float32 is only this close to the number that was meant.
        simple = (weight.limit_denominator(10**digits) for digits in range(7))
        is_meant = partial(math.isclose, weight, rel_tol=1e-7)
        fractions.append(next(filter(is_meant, simple), weight))
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    shares = [int(fraction * scale) for fraction in fractions]
    divisor = math.gcd(*shares)
    return [share // divisor for share in shares]


def check_weights(dataset: Any, weights: Iterable[float]) -> tuple[float, ...]:
    """Return the weights as floats, or raise if they do not suit the dataset."""
    if isinstance(weights, Mapping | Set | str | bytes):
        raise TypeError(f"weights must list numbers in the order of the datasets, not {weights!r}")
    if not isinstance(dataset, ConcatDataset):
        raise TypeError(
            "weights apply to the datasets of a ConcatDataset, and this is a "
            f"{type(dataset).__name__}"
        )
    numbers = tuple(map(float, weights))
    if len(numbers) != len(dataset.datasets):
        raise ValueError(
            f"there are {len(numbers)} weights for the {len(dataset.datasets)} datasets of the "
            "ConcatDataset. Give one weight for each dataset, not one for each sample."
        )
    if not (all(0 <= number < math.inf for number in numbers) and any(numbers)):
        raise ValueError(f"weights must be finite, not negative and not all 0, but are {numbers}")
    for at, (number, length) in enumerate(zip(numbers, lengths_of(dataset, numbers), strict=True)):
        if number and not length:
            raise ValueError(f"dataset {at} of the ConcatDataset is empty, so its weight must be 0")
    return numbers
