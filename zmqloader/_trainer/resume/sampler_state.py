"""Saves and restores what a sampler's indices depend on, besides the sampler's code.

Any sampler may depend on generators and epoch counters, which `SamplerParts` finds and restores. A
sampler that follows torchdata's protocol also has its own state, behind `state_dict` and
`load_state_dict`. `SamplerSnapshots` collects those states while the sampler gives its batches.
"""

import copy
import inspect
import pickle
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple, TypedDict

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from zmqloader._base import torch_private
from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import find_generators, set_states, states_of
from zmqloader._fetch.stream.reader import explain_unsaved, is_stateful
from zmqloader._store.records import deserialize, serialize
from zmqloader._trainer.sampler.by_length import LengthBatchSampler
from zmqloader._trainer.sampler.seekable import SeekableSampler, can_seek
from zmqloader._trainer.sampler.shard import ShardSampler
from zmqloader._trainer.settings import unbatched

_MAX_WRAPPERS = 8
_COUNT_EPOCHS = ShardSampler, LengthBatchSampler  # `set_epoch` would stop them from doing so.
_SECONDS_PER_BATCH = 200e-6  # a state that takes longer to save is saved less often


class SamplerConditions(TypedDict):
    """A sampler's generators and epoch counters at one moment. Saved states hold the keys."""

    generators: dict[str, Any]  # each generator's state, by its attribute path or its global name
    epochs: list[int]  # the `epoch` of each sampler that has one, outermost first


class SamplerParts:
    """A loader's sampler, the samplers that it wraps, and the generators that they may use."""

    def __init__(self, index_sampler: Any, dataset: Any, generator: Any) -> None:
        self.outer = index_sampler  # what the loader iterates over
        self.inner = unbatched(index_sampler)  # the same, without torch's BatchSampler around it
        self.batcher = None if self.inner is index_sampler else index_sampler
        self.chain = [index_sampler]  # each of these samplers wraps the next
        while (
            len(self.chain) < _MAX_WRAPPERS and (wrapped := _wrapped_by(self.chain[-1])) is not None
        ):
            self.chain.append(wrapped)
        self.counts_repeats = False  # each index needs its repeat number
        self.is_batched = True  # the outer sampler gives lists of indices
        self.is_random = False  # True once the sampler has been seen to use a generator
        self.global_generators = global_generators()
        self._generator, self._dataset = generator, dataset
        self._with_epoch = [
            part
            for part in self.chain
            if isinstance(getattr(part, "epoch", None), int | np.integer)
        ]

    @classmethod
    def of(cls, loader: Any, counts_repeats: bool = False) -> "SamplerParts":
        parts = cls(torch_private.index_sampler_of(loader), loader.dataset, loader.generator)
        parts.counts_repeats, parts.is_batched = counts_repeats, torch_private.is_batched(loader)
        return parts

    def copy(self) -> "SamplerParts":
        """Return the parts of a copy of the sampler, which can be run without disturbing it."""
        shared = self._dataset, *self.global_generators.values(), *sys.modules.values()
        sampler, generator = copy.deepcopy(
            (self.outer, self._generator), {id(value): value for value in shared}
        )
        parts = SamplerParts(sampler, self._dataset, generator)
        parts.counts_repeats, parts.is_batched = self.counts_repeats, self.is_batched
        return parts

    @cached_property
    def own_generators(self) -> dict[str, Any]:
        """The loader's `generator` and those that the samplers hold, by attribute path."""
        return find_generators({"generator": self._generator, "sampler": self.outer}, self._dataset)

    @property
    def seekable(self) -> SeekableSampler | None:
        """The sampler, if it alone decides the order and can start at any position in it."""
        return self.inner if can_seek(self.inner) else None

    @property
    def distributed(self) -> Any:
        """The sampler that picks this rank's share of a common order, or None."""
        return next(filter(_picks_a_share, self.chain), None)

    def in_batches(self, indices: Iterator[Any]) -> Iterator[Any]:
        """Group `indices` as the outer sampler would, if the inner one had given them."""
        if self.batcher is None:
            return indices
        once = iter(indices.__next__, object())  # hides an __iter__ that might start it over
        return iter(BatchSampler(once, self.batcher.batch_size, self.batcher.drop_last))

    def epochs(self) -> list[int]:
        return [int(part.epoch) for part in self._with_epoch]

    def next_epochs(self) -> list[int]:
        """Return the epoch counters as they will be once the loop has set the next epoch.

        A ShardSampler that advances by itself has already counted that epoch.
        """
        return [
            int(part.epoch) + (hasattr(part, "set_epoch") and not getattr(part, "_advances", False))
            for part in self._with_epoch
        ]

    def conditions(self, global_names: set[str]) -> SamplerConditions:
        """Return the present conditions, with only the named ones of the global generators."""
        chosen = self.own_generators | {name: self.global_generators[name] for name in global_names}
        return {"generators": states_of(chosen), "epochs": self.epochs()}

    def restore(self, conditions: SamplerConditions) -> None:
        """Set the epoch counters, and those generators that `conditions` has a state for."""
        set_states(self.own_generators | self.global_generators, conditions["generators"])
        for part, epoch in zip(self._with_epoch, conditions["epochs"], strict=False):
            if part.epoch == epoch:
                continue
            if hasattr(part, "set_epoch") and not isinstance(part, _COUNT_EPOCHS):
                part.set_epoch(epoch)
            else:
                # If `epoch` is read-only, the check of the indices will show if that matters.
                with suppress(AttributeError):
                    part.epoch = epoch

    @contextmanager
    def record_conditions(self, keep_own: bool) -> Iterator[SamplerConditions]:
        """Yield the conditions at the start of the block, and see which generators it uses.

        At the end, the generators that the block did not use are removed from those conditions.
        With `keep_own`, only global ones are removed.
        """
        conditions = self.conditions(set(self.global_generators))
        try:
            yield conditions
        finally:
            for name, state in states_of(self.own_generators | self.global_generators).items():
                if pickle.dumps(state) != pickle.dumps(conditions["generators"][name]):
                    self.is_random = True
                elif name in self.global_generators or not keep_own:
                    del conditions["generators"][name]


def _picks_a_share(sampler: Any) -> bool:
    """Return True for a DistributedSampler, and for the sampler that accelerate shards with."""
    return isinstance(sampler, DistributedSampler) or type(sampler).__name__ == "BatchSamplerShard"


def _wrapped_by(sampler: Any) -> Any:
    attributes = getattr(sampler, "__dict__", {})
    return attributes.get("batch_sampler", attributes.get("sampler"))


class SamplerSnapshot(NamedTuple):
    """A sampler's own state after one of its batches. Saved states hold the fields in order."""

    drawn: int  # how many batches the sampler had given
    state: bytes


class SamplerSnapshots:
    """Keeps the recent states of a sampler, or of its iterator, that has `state_dict`.

    The sampler runs ahead of the loop by the window. So when the loader is saved, the state that
    belongs to the loop's last batch is no longer the sampler's present one.
    """

    def __init__(self, parts: SamplerParts) -> None:
        self.first: SamplerSnapshot | None = None  # kept for the whole epoch, for replay()
        self.obstacle = ""  # why the state could not be saved, if that has failed
        self._parts = parts
        self._recent: deque[SamplerSnapshot] = deque()
        self._holders: tuple[Any, Any] | None = None  # a sampler and its iterator
        self._full_size = 0  # the length of a batch that is not short
        self._due: float = 1  # the next snapshot is taken after this many batches

    def take(self, drawn: int, indices: Any, iterator: Iterator[Any]) -> None:
        """Take a snapshot if one is due. Call it after each batch that the sampler gives."""
        if drawn < self._due:
            return
        batcher = self._parts.batcher
        self._holders = self._holders or self._find_holders(iterator)
        if not any(map(is_stateful, self._holders)):
            self._due = float("inf")
            return
        # After a short batch the sampler may have run out and rewound, so its state would mislead.
        size = len(indices) if isinstance(indices, list) else 1
        self._full_size = (self._full_size or size) if batcher is None else batcher.batch_size
        if size < self._full_size:
            return
        started, (sampler, its_iterator) = perf_counter(), self._holders
        try:
            state = {
                "outer": sampler is self._parts.outer,
                "sampler": _state_of(sampler) if sampler is not its_iterator else None,
                "iterator": _state_of(its_iterator),
                "indices": indices if drawn == 1 else None,  # no earlier snapshot can give these
            }
            self._keep(SamplerSnapshot(drawn, serialize(state)))
        except Exception as error:
            self.obstacle, self._due = explain_unsaved("the sampler", error), float("inf")
        else:
            self._due = drawn + max(1, int((perf_counter() - started) / _SECONDS_PER_BATCH))

    def release(self, taken: int) -> None:
        """Forget the snapshots that are too old to be needed after `taken` batches.

        One more is kept than is needed, for a framework that fetches a batch ahead.
        """
        while len(self._recent) > 1 and self._recent[1].drawn < taken:
            self._recent.popleft()

    def latest(self, taken: int) -> SamplerSnapshot | None:
        """Return the newest snapshot that is not ahead of the loop, or else the first one."""
        return next((one for one in reversed(self._recent) if one.drawn <= taken), self.first)

    def load(self, snapshot: SamplerSnapshot) -> tuple[Iterator[Any], Any]:
        """Give the sampler a snapshot, and return an iterator over the batches that follow it.

        The second result is batch 0's indices if the snapshot was taken after that batch, or else
        None.
        """
        state = deserialize(snapshot.state)
        sampler = self._parts.outer if state["outer"] else self._parts.inner
        if state["sampler"] is not None:
            sampler.load_state_dict(state["sampler"])
        iterator = iter(sampler)
        if state["iterator"] is not None:
            iterator.load_state_dict(state["iterator"])
        self._holders = sampler, iterator
        self._keep(snapshot)
        return iterator if state["outer"] else self._parts.in_batches(iterator), state["indices"]

    def _keep(self, snapshot: SamplerSnapshot) -> None:
        self.first = self.first or snapshot
        self._recent.append(snapshot)

    def _find_holders(self, iterator: Any) -> tuple[Any, Any]:
        """Return the sampler and the iterator that may have a state."""
        if self._parts.batcher is None:
            return self._parts.outer, iterator
        # Torch's BatchSampler keeps the inner sampler's iterator in a local variable.
        return self._parts.inner, inspect.getgeneratorlocals(iterator).get("sampler_iter")


def _state_of(holder: Any) -> Any:
    return holder.state_dict() if is_stateful(holder) else None
