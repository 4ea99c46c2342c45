"""Computes an order that draws from several datasets in fixed proportions.

All epochs together form one endless sequence of positions. Each position belongs to one dataset and
takes that dataset's next draw. A dataset's draws go through it in cycles, each in a new order.
Saved states count positions in this order, so it must never change.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset

from zmqloader._trainer.sampler.order import Numbers, Order, permute, scramble

# Each stretch of this many positions has the datasets in proportion, in a random order. A regular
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
            cycles, places = np.divmod(draws[owners == owner], self.lengths[owner])
            indices[owners == owner] = starts[owner] + self._within(owner, cycles, places)
        return indices

    def cycles_at(self, positions: Numbers) -> Numbers:
        """Return how often each position's dataset has been used up since the epoch began."""
        owners, draws = self._draws(positions)
        first_draws = self._counts(np.zeros(1, np.int64))[0][owners]
        lengths = np.array(self.lengths)[owners]
        cycles: Numbers = draws // lengths - first_draws // lengths
        return cycles

    def _draws(self, positions: Numbers) -> tuple[Numbers, Numbers]:
        """Return each position's dataset, and how many draws that dataset has had before it."""
        starts, row = np.unique(positions - positions % _STRETCH, return_inverse=True)
        sizes = np.minimum(_STRETCH, self.size - starts)
        before = self._counts(starts)
        ends = np.cumsum(self._counts(starts + sizes) - before, axis=1)
        # A stretch's slots are dealt to the datasets in order, and shuffled between its positions.
        keys = scramble(starts.astype(np.uint64) + np.uint64(self.order.key("stretches")))
        along = np.arange(_STRETCH)
        priorities = scramble(keys[:, None] + along.astype(np.uint64))
        priorities[along >= sizes[:, None]] = np.iinfo(np.uint64).max
        slots = np.argsort(priorities, axis=1, kind="stable")[row]
        offsets = (positions % _STRETCH)[:, None]
        ends = ends[row]
        owners = (ends <= np.take_along_axis(slots, offsets, axis=1)).sum(axis=1)
        limits = np.pad(ends, ((0, 0), (1, 0)))
        low, high = (np.take_along_axis(limits, owners[:, None] + n, axis=1) for n in (0, 1))
        earlier = ((low <= slots) & (slots < high) & (along < offsets)).sum(axis=1)
        return owners, before[row, owners] + earlier

    def _counts(self, positions: Numbers) -> Numbers:
        """Return, for each position, how many draws each dataset has had in all epochs so far."""
        # Python's integers are used, as the products may not fit in 64 bits.
        totals = positions.astype(object) + self.order.epoch * self.size
        return np.stack(_divide(totals, self.shares), axis=1).astype(np.int64)

    def _within(self, owner: int, cycles: Numbers, places: Numbers) -> Numbers:
        """Return the index in one dataset for each place in each of its cycles."""
        if not self.shuffle:
            return places
        length = self.lengths[owner]
        key = self.order._replace(epoch=0).key(f"dataset {owner}")
        if length <= (self.order.block_size or length) * self.order.open_blocks:
            return permute(places, length, scramble(cycles.astype(np.uint64) + np.uint64(key)))
        indices = np.empty_like(places)
        for cycle in np.unique(cycles).tolist():
            order = self.order._replace(length=length, seed=key, epoch=cycle, lanes=1)
            indices[cycles == cycle] = order.at(places[cycles == cycle])
        return indices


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
