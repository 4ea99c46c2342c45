"""Computes the index at any position of an epoch's shuffled order, without building a list.

Saved states count positions in this order, so it must never change.
"""

import functools
import hashlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Numbers: TypeAlias = NDArray[np.int64]

_ROUNDS = 8
_LONGEST_TABULATED = 1 << 28  # Its tables take 1 MiB.
_GOLDEN = 0x9E3779B97F4A7C15


class Order(NamedTuple):
    """One epoch's order of a dataset's indices, which is the same on all ranks.

    With a `block_size`, whole blocks of neighbouring indices are shuffled, and divided into one
    lane for each rank. Each lane then shuffles the indices of about `open_blocks` blocks at a time.
    """

    length: int
    seed: int
    epoch: int
    block_size: int | None
    open_blocks: int
    lanes: int  # position p is in lane p % lanes, and each lane reads blocks of its own

    def at(self, positions: Numbers) -> Numbers:
        """Return the index at each of these positions."""
        if self.block_size is None:
            return permute(positions, self.length, self.key("samples"))
        window, key = self.block_size * self.open_blocks, self.key("windows")
        places = in_windows(positions, self.length, self.lanes, window, key)
        return in_blocks(places, *self._blocks())

    @property
    def window(self) -> int:
        """How many positions of a lane are shuffled among themselves."""
        assert self.block_size is not None
        return int(_window(self.length // self.lanes, self.block_size * self.open_blocks))

    def runs(self, lane: int, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the runs of indices between two steps of a lane, if no window were shuffled."""
        first, end = lane_bounds(self.length, self.lanes, lane)
        return runs_in_blocks(first + start, min(end, first + stop), *self._blocks())

    def _blocks(self) -> tuple[int, int, int, int]:
        assert self.block_size is not None
        short_block = self.key("short block") % (self.length // self.block_size + 1)
        return self.length, self.block_size, short_block, self.key("blocks")

    def key(self, purpose: str) -> int:
        """Derive a key from the seed and the epoch, a different one for each purpose."""
        text = f"{self.seed} {self.epoch} {purpose}".encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big")


def in_windows(positions: Numbers, lengths: Any, lanes: int, longest: int, keys: Any) -> Numbers:
    """Map each position to a place in `range(length)`, of which each lane has one unbroken part.

    A window here is a stretch of a lane that is shuffled within itself, and is at most `longest`.
    `lengths` and `keys` are each one number, or one for each position.
    """
    lane, along = positions % lanes, positions // lanes
    shortest, longer = divmod(lengths, lanes)
    lane_start = lane * shortest + np.minimum(lane, longer)
    window = _window(shortest, longest)
    before = along - along % window
    sizes = np.minimum(window, shortest + (lane < longer) - before)
    keys = scramble((lane_start + before).astype(np.uint64) + np.asarray(keys, np.uint64))
    places: Numbers = lane_start + before + permute(along - before, sizes, keys)
    return places


def _window(shortest_lane: Any, longest: int) -> Any:
    # A lane's windows are of equal size, so that none is left with few blocks to mix.
    windows = -(-(shortest_lane + 1) // longest)
    return -(-(shortest_lane + 1) // windows)


def lane_bounds(length: int, lanes: int, lane: int) -> tuple[int, int]:
    """Return the start and the stop of the places that `in_windows` gives to a lane."""
    shortest, longer = divmod(length, lanes)
    return lane * shortest + min(lane, longer), (lane + 1) * shortest + min(lane + 1, longer)


def runs_in_blocks(
    start: int, stop: int, length: int, size: int, short_block: int, key: int
) -> list[tuple[int, int]]:
    """Return what `in_blocks` gives for a range of places, as the start and stop of each run."""
    if start >= stop:
        return []
    borders = np.arange(start - start % size, stop, size)
    short_at = short_block * size
    cuts = np.append(borders[borders <= short_at], borders[borders >= short_at] + length % size)
    cuts = np.unique(np.clip(np.append(cuts, (start, stop)), start, stop))
    firsts = in_blocks(cuts[:-1], length, size, short_block, key)
    return list(zip(firsts.tolist(), (firsts + np.diff(cuts)).tolist(), strict=True))


def in_blocks(places: Numbers, length: int, size: int, short_blocks: Any, keys: Any) -> Numbers:
    """Return the index at each place, in an order in which only whole blocks are shuffled.

    The last block is short, and comes after `short_blocks` others. That and `keys` are each one
    number, or one for each place.
    """
    blocks, rest = divmod(length, size)
    beyond_short = places - short_blocks * size
    indices: Numbers = blocks * size + beyond_short
    in_full = (beyond_short < 0) | (beyond_short >= rest)
    keys = np.broadcast_to(np.asarray(keys, np.uint64), places.shape)[in_full]
    places = (places - rest * (beyond_short >= 0))[in_full]
    indices[in_full] = permute(places // size, blocks, keys) * size + places % size
    return indices


def permute(positions: Numbers, lengths: Any, keys: Any) -> Numbers:
    """Map each position to its value in a random permutation of `range(length)`.

    This applies a Feistel network over the next power of four until the result is in range.
    `lengths` and `keys` are each one number, or one for each position.
    """
    if isinstance(lengths, int) and isinstance(keys, int) and lengths <= _LONGEST_TABULATED:
        return _permute_by_tables(positions, lengths, keys)
    values = positions.astype(np.uint64)
    lengths = np.broadcast_to(np.asarray(lengths, np.uint64), values.shape)
    keys = np.broadcast_to(np.asarray(keys, np.uint64), values.shape)
    bits = np.frexp(lengths.astype(np.float64) - 1)[1]
    halves = np.maximum(2, (bits + 1) // 2).astype(np.uint64)
    waiting = np.arange(len(values))
    while len(waiting):
        half, key = halves[waiting], keys[waiting]
        mask = (np.uint64(1) << half) - np.uint64(1)
        left, right = values[waiting] >> half, values[waiting] & mask
        for number in range(_ROUNDS):
            salt = np.uint64(number * _GOLDEN % 2**64)
            left, right = right, left ^ (scramble(right + key + salt) & mask)
        values[waiting] = left << half | right
        waiting = waiting[values[waiting] >= lengths[waiting]]
    return values.astype(np.int64)


def _permute_by_tables(positions: Numbers, length: int, key: int) -> Numbers:
    """Do what `permute` does for one length and key, several times as fast."""
    half = max(2, ((length - 1).bit_length() + 1) // 2)
    tables, values = _round_tables(half, key), positions.astype(np.int64)
    waiting = np.arange(len(values))
    while len(waiting):
        left, right = values[waiting] >> half, values[waiting] & ((1 << half) - 1)
        for table in tables:
            left, right = right, left ^ table.take(right)
        values[waiting] = moved = left << half | right
        waiting = waiting[moved >= length]
    return values


@functools.lru_cache(maxsize=4)
def _round_tables(half: int, key: int) -> list[Numbers]:
    """Return what each round of the Feistel network makes of each value of `half` bits."""
    rights, mask = np.arange(1 << half, dtype=np.uint64), np.uint64((1 << half) - 1)
    salts = (np.uint64((key + number * _GOLDEN) % 2**64) for number in range(_ROUNDS))
    return [(scramble(rights + salt) & mask).astype(np.int64) for salt in salts]


def scramble(values: NDArray[Any]) -> NDArray[Any]:
    """Scramble 64-bit values with SplitMix64's finalizer."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values
