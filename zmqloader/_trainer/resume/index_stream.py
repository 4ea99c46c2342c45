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
    Conditions,
    SamplerParts,
    SamplerSnapshot,
    SamplerSnapshots,
)


class Shard(TypedDict):
    """Batch `number` starts at position `start` of a ShardSampler's order, on rank 0."""

    epoch: int
    lanes: int
    number: int
    start: int
    stride: int  # positions that one batch on each rank takes


class SamplerRecord(TypedDict):
    """Can be frozen."""

    origin: dict[str, Conditions]  # at "iter", and at the "first" draw
    drawn: int
    exhausted: bool
    fingerprints: list[str]  # of the first and last batch drawn, each "" if it is not known
    anchor: tuple[int, bytes] | None
    shard: Shard | None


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
        self.origin: dict[str, Conditions] = {}
        self.drawn = 0
        self.first_indices: Any = None
        self._iterator: Iterator[Any] = iter(())
        self._backlog: deque[BatchIndices] = deque()  # drawn on the way back, and still wanted
        self._is_wanted: Callable[[int], bool] = lambda _: True
        self._exhausted = False
        self._last: Any = None
        self._shard: Shard | None = None

    def open(self) -> None:
        if self.parts.batcher is not None:  # which draws nothing yet, so the workers need not wait
            self.origin["iter"] = {"generators": {}, "epochs": self.parts.epochs()}
            self._iterator = iter(self.parts.outer)
            return
        with self.parts.watch(keep_owned=False) as self.origin["iter"]:
            self._iterator = iter(self.parts.outer)

    def __iter__(self) -> "IndexStream":
        return self

    def __next__(self) -> BatchIndices:
        if self._backlog:
            return self._backlog.popleft()
        while not self._is_wanted((draw := self._draw()).number):
            pass
        return draw

    def ensure_snapshot(self) -> None:
        """A sampler's state is in step with its iterator only once that has started."""
        if not self.drawn and is_stateful(self.parts.inner):
            self._run_to(1)

    def trail(self, consumed: int | None) -> SamplerRecord:
        """For resuming after that many batches, or with None for any batch of the epoch."""
        anchor = self.snapshots.first if consumed is None else self.snapshots.latest(consumed)
        return {
            "origin": self.origin,
            "drawn": self.drawn,
            "exhausted": self._exhausted,
            "fingerprints": self._fingerprints(),
            "anchor": anchor,
            "shard": self._shard,
        }

    def follow(self, trail: SamplerRecord, first: int, is_wanted: Callable[[int], bool]) -> None:
        """Go on with the wanted batches, of which none is before `first`. It moves generators."""
        self._is_wanted = is_wanted
        if trail["shard"]:
            self._jump(trail["shard"], first)
            self.origin = dict(trail["origin"])
            return
        origin = trail["origin"]
        if trail["anchor"]:
            self.origin = dict(origin)
            for step in "first", "iter":  # what it wraps may shuffle as it starts
                self.parts.apply(origin[step])
            self._load(SamplerSnapshot(*trail["anchor"]))
            if origin["first"]["generators"].keys() & self.parts.shared.keys():
                self._run_to(self.drawn + 1)  # so let it start now
        else:
            self.parts.apply(origin["iter"])
            self.open()
            if "first" not in origin:
                return
            self.parts.apply(origin["first"])
        self._catch_up(trail)

    def find(self, trail: SamplerRecord, number: int) -> BatchIndices | None:
        """One batch of an earlier pass. It moves generators."""
        shard, anchor = trail["shard"], trail["anchor"]
        earliest = shard["number"] if shard else anchor[0] if anchor and anchor[0] > 1 else 0
        if number < earliest:
            return None
        self.follow(trail, number, lambda other: other == number)
        return next(self, None)

    def _catch_up(self, trail: SamplerRecord) -> None:
        """Draw as far as the first run had."""
        self._run_to(trail["drawn"])
        pairs = zip(trail["fingerprints"], self._fingerprints(), strict=False)
        differs = any(then and now and then != now for then, now in pairs)
        fell_short = trail["fingerprints"] and self.drawn < trail["drawn"]
        if fell_short or (differs and self.drawn == trail["drawn"]):
            raise NotRepeatable
        if trail["exhausted"]:
            self._run_to(self.drawn + 1)

    def _fingerprints(self) -> list[str]:
        return ["" if one is None else fingerprint(one) for one in (self.first_indices, self._last)]

    def _jump(self, shard: Shard, number: int) -> None:
        sampler = self.parts.seekable
        assert sampler is not None
        start = shard["start"] + (number - shard["number"]) * shard["stride"]
        if (stride := self._stride()) != shard["stride"]:
            shard = {**shard, "number": number, "start": start, "stride": stride}
        self._shard, self.drawn = shard, number
        indices = sampler._indices(shard["epoch"], start, shard["lanes"])
        self._iterator = self.parts.in_batches(indices)

    def _load(self, anchor: SamplerSnapshot) -> None:
        self._iterator, indices = self.snapshots.load(anchor)
        self.drawn = anchor.drawn
        if anchor.drawn == 1 and self._is_wanted(0):
            self._backlog.append(BatchIndices(0, indices))

    def _run_to(self, count: int) -> None:
        with suppress(StopIteration):
            while self.drawn < count:
                if self._is_wanted((draw := self._draw()).number):
                    self._backlog.append(draw)

    def _draw(self) -> BatchIndices:
        if self._exhausted:  # some iterators would start over
            raise StopIteration
        started = perf_counter()
        try:
            indices = next(self._iterator) if "first" in self.origin else self._draw_first()
        except StopIteration:
            self._exhausted = True
            raise
        except Exception as error:
            self.drawn, self._last = self.drawn + 1, None
            return BatchIndices(self.drawn - 1, None, error)
        self.drawn, self._last = self.drawn + 1, indices
        self.snapshots.take(self.drawn, indices, self._iterator)
        return BatchIndices(self.drawn - 1, indices, None, perf_counter() - started)

    def _draw_first(self) -> Any:
        if (sampler := self.parts.seekable) is not None:
            self._shard = Shard(
                epoch=sampler.epoch, lanes=sampler.world_size, number=0, start=0,
                stride=self._stride(),
            )  # fmt: skip
        with self.parts.watch(keep_owned=True) as self.origin["first"]:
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
