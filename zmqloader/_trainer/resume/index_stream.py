"""Runs the sampler for one epoch, and can bring it back to any batch of that epoch.

There are three ways back to a position:

- A seekable sampler computes its order, so it starts at that position.
- A sampler with its own state is given a snapshot from shortly before, and runs on from there.
- Any other sampler is run from its start, with its generators and epoch counters as they were the
  first time. Fingerprints of the first and the last batch that it had given show if that worked.

Saved states hold the keys of `SeekPoint` and `SamplerRecord`, so no key may be renamed.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any, TypedDict

import numpy as np
import torch

from zmqloader._base.errors import ZmqLoaderError
from zmqloader._fetch.stream.reader import is_stateful
from zmqloader._trainer.batch import BatchIndices
from zmqloader._trainer.resume.repeats import RepeatCounter
from zmqloader._trainer.resume.sampler_state import (
    SamplerConditions,
    SamplerParts,
    SamplerSnapshot,
    SamplerSnapshots,
)


class SeekPoint(TypedDict):
    """Ties batches to a seekable order: rank 0's batch `number` starts at position `start`."""

    epoch: int
    lanes: int  # the world size with which the epoch began
    number: int
    start: int
    stride: int  # how many positions all ranks together take in one step


class SamplerRecord(TypedDict):
    """Everything needed to make a sampler repeat an epoch, in values that can be serialized."""

    # The conditions just before iter(sampler), under "iter", and just before the sampler's first
    # batch, under "first". A sampler may shuffle at either moment.
    origin: dict[str, SamplerConditions]
    drawn: int  # how many batches the sampler has given, prefetched ones included
    exhausted: bool  # the sampler has run out
    fingerprints: list[str]  # of its first and last batch, each "" if it is not known
    anchor: tuple[int, bytes] | None  # a SamplerSnapshot, if the sampler has its own state
    shard: SeekPoint | None  # set if the sampler is seekable


class NotRepeatable(ZmqLoaderError):
    """The sampler was run again, and gave other indices than it had the first time."""

    def __init__(self) -> None:
        super().__init__(
            "the sampler does not give the indices that it gave the first time. It must be made "
            "in the same way, and draw only from its own generators, or from a global one that "
            "nothing else uses during the epoch. Or give it state_dict() and load_state_dict()."
        )


class IndexStream:
    """Yields the numbered indices of an epoch's batches, and records how to get them again.

    Start it with `open` for a new epoch, or with `resume` for a recorded one. `origin` and `drawn`
    mean the same as in `SamplerRecord`.
    """

    def __init__(self, parts: SamplerParts) -> None:
        self.parts = parts
        self.snapshots = SamplerSnapshots(parts)
        self.origin: dict[str, SamplerConditions] = {}
        self.drawn = 0
        self.first_indices: Any = None
        self._iterator: Iterator[Any] = iter(())
        # Batches that the sampler gave while it was catching up, and that are still wanted.
        self._backlog: deque[BatchIndices] = deque()
        self._is_wanted: Callable[[int], bool] = lambda _: True
        self._exhausted = False
        self._last_indices: Any = None
        self._seek_point: SeekPoint | None = None
        self._repeats = RepeatCounter(parts) if parts.counts_repeats else None

    def open(self) -> None:
        """Call iter() on the sampler, and record the conditions under which it was called."""
        # A BatchSampler leaves its sampler alone until the first batch. So no generator has to be
        # recorded yet, and the workers need not wait for that.
        if self.parts.batcher is not None:
            self.origin["iter"] = {"generators": {}, "epochs": self.parts.epochs()}
            self._iterator = iter(self.parts.outer)
            return
        with self.parts.record_conditions(keep_own=False) as self.origin["iter"]:
            self._iterator = iter(self.parts.outer)

    def __iter__(self) -> "IndexStream":
        return self

    def __next__(self) -> BatchIndices:
        if self._backlog:
            return self._backlog.popleft()
        while not self._is_wanted((batch_indices := self._next_from_sampler()).number):
            pass
        return batch_indices

    def ensure_snapshot(self) -> None:
        """Start a sampler that has its own state, if it has not given a batch yet.

        Such a state matches the sampler's iterator only once that iterator has started.
        """
        if not self.drawn and is_stateful(self.parts.inner):
            self._advance_to(1)

    def place_of(self, number: int) -> tuple[int, int, int] | None:
        """Return a batch's epoch, position and lanes in a seekable order that has been started."""
        point = self._seek_point
        return point and (point["epoch"], _start_of(point, number), point["lanes"])

    def sampler_record(self, taken: int | None) -> SamplerRecord:
        """Return a record for resuming after `taken` batches, or with None for replaying any."""
        # Repeats are counted from the start of the epoch.
        from_start = taken is None or self._repeats is not None
        snapshot = self.snapshots.first if from_start else self.snapshots.latest(taken or 0)
        return {
            "origin": self.origin,
            "drawn": self.drawn,
            "exhausted": self._exhausted,
            "fingerprints": self._fingerprints(),
            "anchor": snapshot,
            "shard": self._seek_point,
        }

    def resume(
        self, sampler_record: SamplerRecord, first: int, is_wanted: Callable[[int], bool]
    ) -> None:
        """Bring the sampler back to a recorded epoch, to yield the wanted batches from then on.

        No wanted batch may come before number `first`. This changes generators, so the caller must
        restore them. It raises NotRepeatable if the sampler gives other indices than were recorded.
        """
        self._is_wanted = is_wanted
        if sampler_record["shard"]:
            self._seek(sampler_record["shard"], first)
            self.origin = dict(sampler_record["origin"])
            return
        origin = sampler_record["origin"]
        if sampler_record["anchor"]:
            self.origin = dict(origin)
            for step in "first", "iter":  # a sampler inside it may shuffle as it starts
                self.parts.restore(origin[step])
            self._load_snapshot(SamplerSnapshot(*sampler_record["anchor"]))
            if origin["first"]["generators"].keys() & self.parts.global_generators.keys():
                # It shuffles with a global generator, so it must start while that is restored.
                self._advance_to(self.drawn + 1)
        else:
            self.parts.restore(origin["iter"])
            self.open()
            if "first" not in origin:
                return
            self.parts.restore(origin["first"])
        self._catch_up(sampler_record)

    def find_batch(self, sampler_record: SamplerRecord, number: int) -> BatchIndices | None:
        """Return the indices of one recorded batch, or None if the record does not reach it.

        Like `resume`, this changes generators.
        """
        seek_point, snapshot = sampler_record["shard"], sampler_record["anchor"]
        if seek_point:
            earliest = seek_point["number"]
        else:
            earliest = snapshot[0] if snapshot and snapshot[0] > 1 else 0
        if number < earliest:
            return None
        self.resume(sampler_record, number, lambda other: other == number)
        return next(self, None)

    def _catch_up(self, sampler_record: SamplerRecord) -> None:
        """Run the sampler as far as the record says, and check that it gave the same indices."""
        self._advance_to(sampler_record["drawn"])
        pairs = zip(sampler_record["fingerprints"], self._fingerprints(), strict=False)
        differs = any(then and now and then != now for then, now in pairs)
        fell_short = sampler_record["fingerprints"] and self.drawn < sampler_record["drawn"]
        if fell_short or (differs and self.drawn == sampler_record["drawn"]):
            raise NotRepeatable
        if sampler_record["exhausted"]:
            self._advance_to(self.drawn + 1)

    def _fingerprints(self) -> list[str]:
        return [
            "" if one is None else fingerprint(one)
            for one in (self.first_indices, self._last_indices)
        ]

    def _seek(self, seek_point: SeekPoint, number: int) -> None:
        """Start a seekable sampler at batch `number`, perhaps with a new batch or world size."""
        sampler = self.parts.seekable
        assert sampler is not None
        start = _start_of(seek_point, number)
        if (stride := self._stride()) != seek_point["stride"]:
            seek_point = {**seek_point, "number": number, "start": start, "stride": stride}
        self._seek_point, self.drawn = seek_point, number
        indices = sampler._indices(seek_point["epoch"], start, seek_point["lanes"])
        self._iterator = self.parts.in_batches(indices)

    def _load_snapshot(self, snapshot: SamplerSnapshot) -> None:
        self._iterator, indices = self.snapshots.load(snapshot)
        self.drawn = snapshot.drawn
        if snapshot.drawn == 1:
            first = BatchIndices(0, indices, repeats=self._repeats_of(indices))
            self._backlog.extend([first] * self._is_wanted(0))

    def _advance_to(self, count: int) -> None:
        """Run the sampler until it has given `count` batches, and keep those that are wanted."""
        with suppress(StopIteration):
            while self.drawn < count:
                if self._is_wanted((batch_indices := self._next_from_sampler()).number):
                    self._backlog.append(batch_indices)

    def _next_from_sampler(self) -> BatchIndices:
        """Return the next batch's indices, or the sampler's error in their place."""
        if self._exhausted:  # some iterators would start over
            raise StopIteration
        started = perf_counter()
        try:
            indices = next(self._iterator) if "first" in self.origin else self._first_from_sampler()
            repeats = self._repeats_of(indices, self.drawn)
        except StopIteration:
            self._exhausted = True
            raise
        except Exception as error:
            self.drawn, self._last_indices = self.drawn + 1, None
            return BatchIndices(self.drawn - 1, None, error)
        self.drawn, self._last_indices = self.drawn + 1, indices
        self.snapshots.take(self.drawn, indices, self._iterator)
        return BatchIndices(self.drawn - 1, indices, None, perf_counter() - started, repeats)

    def _repeats_of(self, indices: Any, number: int = 0) -> tuple[int, ...]:
        if self._repeats is None:
            return ()
        return self._repeats.count(number, indices, self.place_of(number), self.origin)

    def _first_from_sampler(self) -> Any:
        """Return the first batch's indices, and record the conditions that they came from."""
        if (sampler := self.parts.seekable) is not None:
            self._seek_point = SeekPoint(
                epoch=sampler.epoch, lanes=sampler.world_size, number=0, start=0,
                stride=self._stride(),
            )  # fmt: skip
        with self.parts.record_conditions(keep_own=True) as self.origin["first"]:
            indices = next(self._iterator)
        self.first_indices = indices.copy() if type(indices) in (list, np.ndarray) else indices
        return indices

    def _stride(self) -> int:
        batcher = self.parts.batcher
        return int(self.parts.inner.world_size * (1 if batcher is None else batcher.batch_size))


def _start_of(seek_point: SeekPoint, number: int) -> int:
    """Return the position at which rank 0's batch `number` starts."""
    return seek_point["start"] + (number - seek_point["number"]) * seek_point["stride"]


def fingerprint(indices: Any) -> str:
    """Return a short hash of a batch's indices, which is the same in any process."""
    return hashlib.blake2b(ascii(as_literal(indices)).encode(), digest_size=8).hexdigest()


def as_literal(indices: Any) -> Any:
    """Convert indices to built-in types, which print alike in any process.

    A value of an unknown type becomes `...`.
    """
    if isinstance(indices, np.ndarray | np.generic | torch.Tensor):
        return as_literal(indices.tolist())
    if isinstance(indices, list | tuple):
        return (list if isinstance(indices, list) else tuple)(map(as_literal, indices))
    if isinstance(indices, dict):
        return {as_literal(key): as_literal(value) for key, value in indices.items()}
    known = indices is None or isinstance(indices, int | float | str | bytes | range | slice)
    return indices if known else ...
