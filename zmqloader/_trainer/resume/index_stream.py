"""One epoch's batches of indices, numbered, and how to draw the same ones again.

There are three ways back to a place:
- A ShardSampler's order is computed, so it starts there.
- A sampler with a state of its own is loaded with one that was taken shortly before.
- Any other is run from its start, under the conditions of the first time. Fingerprints of the
  first and last batch that it had drawn tell whether that has worked.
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
from zmqloader._fetch.streams import is_stateful
from zmqloader._trainer.batch import BatchIndices
from zmqloader._trainer.resume.sampler_state import (
    SamplerConditions,
    SamplerParts,
    SamplerSnapshot,
    SamplerSnapshots,
)


class SeekPoint(TypedDict):
    """Batch `number` starts at position `start` of a ShardSampler's order, on rank 0."""

    epoch: int
    lanes: int
    number: int
    start: int
    stride: int  # positions that one batch on each rank takes


class SamplerRecord(TypedDict):
    """Can be frozen."""

    origin: dict[str, SamplerConditions]  # at "iter", and at the "first" draw
    drawn: int
    exhausted: bool
    fingerprints: list[str]  # of the first and last batch drawn, each "" if it is not known
    anchor: tuple[int, bytes] | None
    shard: SeekPoint | None


class NotRepeatable(ZmqLoaderError):
    def __init__(self) -> None:
        super().__init__(
            "the sampler does not give the indices that it gave the first time. It must be made "
            "in the same way, and draw only from its own generators, or from a global one that "
            "nothing else uses during the epoch. Or give it state_dict() and load_state_dict()."
        )


class IndexStream:
    def __init__(self, parts: SamplerParts) -> None:
        self.parts = parts
        self.snapshots = SamplerSnapshots(parts)
        self.origin: dict[str, SamplerConditions] = {}
        self.drawn = 0
        self.first_indices: Any = None
        self._iterator: Iterator[Any] = iter(())
        self._backlog: deque[BatchIndices] = deque()  # drawn on the way back, and still wanted
        self._is_wanted: Callable[[int], bool] = lambda _: True
        self._exhausted = False
        self._last_indices: Any = None
        self._seek_point: SeekPoint | None = None

    def open(self) -> None:
        if self.parts.batcher is not None:  # which draws nothing yet, so the workers need not wait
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
        """A sampler's state is in step with its iterator only once that has started."""
        if not self.drawn and is_stateful(self.parts.inner):
            self._advance_to(1)

    def sampler_record(self, taken: int | None) -> SamplerRecord:
        """For resuming after that many batches, or with None for any batch of the epoch."""
        snapshot = self.snapshots.first if taken is None else self.snapshots.latest(taken)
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
        """Go on with the wanted batches, of which none is before `first`. It moves generators."""
        self._is_wanted = is_wanted
        if sampler_record["shard"]:
            self._seek(sampler_record["shard"], first)
            self.origin = dict(sampler_record["origin"])
            return
        origin = sampler_record["origin"]
        if sampler_record["anchor"]:
            self.origin = dict(origin)
            for step in "first", "iter":  # what it wraps may shuffle as it starts
                self.parts.restore(origin[step])
            self._load_snapshot(SamplerSnapshot(*sampler_record["anchor"]))
            if origin["first"]["generators"].keys() & self.parts.global_generators.keys():
                self._advance_to(self.drawn + 1)  # so let it start now
        else:
            self.parts.restore(origin["iter"])
            self.open()
            if "first" not in origin:
                return
            self.parts.restore(origin["first"])
        self._catch_up(sampler_record)

    def find_batch(self, sampler_record: SamplerRecord, number: int) -> BatchIndices | None:
        """One batch of an earlier pass. It moves generators."""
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
        """Draw as far as the first run had."""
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
        sampler = self.parts.seekable
        assert sampler is not None
        start = seek_point["start"] + (number - seek_point["number"]) * seek_point["stride"]
        if (stride := self._stride()) != seek_point["stride"]:
            seek_point = {**seek_point, "number": number, "start": start, "stride": stride}
        self._seek_point, self.drawn = seek_point, number
        indices = sampler._indices(seek_point["epoch"], start, seek_point["lanes"])
        self._iterator = self.parts.in_batches(indices)

    def _load_snapshot(self, snapshot: SamplerSnapshot) -> None:
        self._iterator, indices = self.snapshots.load(snapshot)
        self.drawn = snapshot.drawn
        if snapshot.drawn == 1 and self._is_wanted(0):
            self._backlog.append(BatchIndices(0, indices))

    def _advance_to(self, count: int) -> None:
        with suppress(StopIteration):
            while self.drawn < count:
                if self._is_wanted((batch_indices := self._next_from_sampler()).number):
                    self._backlog.append(batch_indices)

    def _next_from_sampler(self) -> BatchIndices:
        if self._exhausted:  # some iterators would start over
            raise StopIteration
        started = perf_counter()
        try:
            indices = next(self._iterator) if "first" in self.origin else self._first_from_sampler()
        except StopIteration:
            self._exhausted = True
            raise
        except Exception as error:
            self.drawn, self._last_indices = self.drawn + 1, None
            return BatchIndices(self.drawn - 1, None, error)
        self.drawn, self._last_indices = self.drawn + 1, indices
        self.snapshots.take(self.drawn, indices, self._iterator)
        return BatchIndices(self.drawn - 1, indices, None, perf_counter() - started)

    def _first_from_sampler(self) -> Any:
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


def fingerprint(indices: Any) -> str:
    return hashlib.blake2b(ascii(as_literal(indices)).encode(), digest_size=8).hexdigest()


def as_literal(indices: Any) -> Any:
    """In built-in types, which print alike in any process. Unknown ones become `...`."""
    if isinstance(indices, np.ndarray | np.generic | torch.Tensor):
        return as_literal(indices.tolist())
    if isinstance(indices, list | tuple):
        return (list if isinstance(indices, list) else tuple)(map(as_literal, indices))
    if isinstance(indices, dict):
        return {as_literal(key): as_literal(value) for key, value in indices.items()}
    known = indices is None or isinstance(indices, int | float | str | bytes | range | slice)
    return indices if known else ...
