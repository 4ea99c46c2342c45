"""What a sampler's indices depend on: random generators, epoch counters, and its own state."""

import inspect
import pickle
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
from zmqloader._fetch.streams import explain_unsaved, is_stateful
from zmqloader._store.records import deserialize, serialize
from zmqloader._trainer.sampler.seekable import SeekableSampler, as_seekable, can_seek
from zmqloader._trainer.settings import unbatched

_MAX_WRAPPERS = 8
_SECONDS_PER_BATCH = 200e-6  # a state that takes longer to save is saved less often


class SamplerConditions(TypedDict):
    generators: dict[str, Any]
    epochs: list[int]


class SamplerParts:
    def __init__(self, index_sampler: Any, dataset: Any, generator: Any) -> None:
        self.outer = index_sampler
        self.inner = unbatched(index_sampler)
        self.batcher = None if self.inner is index_sampler else index_sampler
        self.chain = [index_sampler]  # each wraps the next
        while (
            len(self.chain) < _MAX_WRAPPERS and (wrapped := _wrapped_by(self.chain[-1])) is not None
        ):
            self.chain.append(wrapped)
        self.is_random = False  # as far as has been seen
        self.global_generators = global_generators()
        self._generator, self._dataset = generator, dataset
        self._with_epoch = [
            part
            for part in self.chain
            if isinstance(getattr(part, "epoch", None), int | np.integer)
        ]

    @classmethod
    def of(cls, loader: Any) -> "SamplerParts":
        return cls(torch_private.index_sampler_of(loader), loader.dataset, loader.generator)

    @cached_property
    def own_generators(self) -> dict[str, Any]:
        return find_generators({"generator": self._generator, "sampler": self.outer}, self._dataset)

    @property
    def seekable(self) -> SeekableSampler | None:
        """If it alone decides the order, which can then be taken up at any place."""
        return self.inner if can_seek(self.inner) else None

    @property
    def distributed(self) -> DistributedSampler[Any] | None:
        return next((part for part in self.chain if isinstance(part, DistributedSampler)), None)

    def in_batches(self, indices: Iterator[Any]) -> Iterator[Any]:
        """As the outer sampler would give them, if the inner one gave `indices`."""
        if self.batcher is None:
            return indices
        once = iter(indices.__next__, object())  # its own __iter__ might start it over
        return iter(BatchSampler(once, self.batcher.batch_size, self.batcher.drop_last))

    def epochs(self) -> list[int]:
        return [int(part.epoch) for part in self._with_epoch]

    def next_epochs(self) -> list[int]:
        """If the loop calls set_epoch with the next number."""
        return [
            int(part.epoch) + (hasattr(part, "set_epoch") and not getattr(part, "_advances", False))
            for part in self._with_epoch
        ]

    def conditions(self, global_names: set[str]) -> SamplerConditions:
        """With those of the global generators that are named."""
        chosen = self.own_generators | {name: self.global_generators[name] for name in global_names}
        return {"generators": states_of(chosen), "epochs": self.epochs()}

    def restore(self, conditions: SamplerConditions) -> None:
        set_states(self.own_generators | self.global_generators, conditions["generators"])
        for part, epoch in zip(self._with_epoch, conditions["epochs"], strict=False):
            if part.epoch == epoch:
                continue
            if hasattr(part, "set_epoch") and as_seekable(part) is None:
                part.set_epoch(epoch)
            else:
                with suppress(AttributeError):  # a property; the indices will show if that matters
                    part.epoch = epoch

    @contextmanager
    def record_conditions(self, keep_own: bool) -> Iterator[SamplerConditions]:
        """The conditions at the start. By the end they lack the generators left unused."""
        conditions = self.conditions(set(self.global_generators))
        try:
            yield conditions
        finally:
            for name, state in states_of(self.own_generators | self.global_generators).items():
                if pickle.dumps(state) != pickle.dumps(conditions["generators"][name]):
                    self.is_random = True
                elif name in self.global_generators or not keep_own:
                    del conditions["generators"][name]


def _wrapped_by(sampler: Any) -> Any:
    attributes = getattr(sampler, "__dict__", {})
    return attributes.get("batch_sampler", attributes.get("sampler"))


class SamplerSnapshot(NamedTuple):
    drawn: int  # batches, by then
    state: bytes


class SamplerSnapshots:
    def __init__(self, parts: SamplerParts) -> None:
        self.first: SamplerSnapshot | None = None
        self.obstacle = ""
        self._parts = parts
        self._recent: deque[SamplerSnapshot] = deque()
        self._holders: tuple[Any, Any] | None = None  # a sampler and its iterator
        self._full_size = 0
        self._due: float = 1

    def take(self, drawn: int, indices: Any, iterator: Iterator[Any]) -> None:
        """Call after each batch."""
        if drawn < self._due:
            return
        batcher = self._parts.batcher
        self._holders = self._holders or self._find_holders(iterator)
        if not any(map(is_stateful, self._holders)):
            self._due = float("inf")
            return
        # After a short batch it may have run out and rewound, so that its state would mislead.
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
                "indices": indices if drawn == 1 else None,  # which no earlier state can give
            }
            self._keep(SamplerSnapshot(drawn, serialize(state)))
        except Exception as error:
            self.obstacle, self._due = explain_unsaved("the sampler", error), float("inf")
        else:
            self._due = drawn + max(1, int((perf_counter() - started) / _SECONDS_PER_BATCH))

    def release(self, taken: int) -> None:
        """One more is kept than is needed, for a framework that holds a batch back."""
        while len(self._recent) > 1 and self._recent[1].drawn < taken:
            self._recent.popleft()

    def latest(self, taken: int) -> SamplerSnapshot | None:
        return next((one for one in reversed(self._recent) if one.drawn <= taken), self.first)

    def load(self, snapshot: SamplerSnapshot) -> tuple[Iterator[Any], Any]:
        """Return the batches that follow, and for the epoch's first anchor the one before."""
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
        if self._parts.batcher is None:
            return self._parts.outer, iterator
        return self._parts.inner, inspect.getgeneratorlocals(iterator).get("sampler_iter")


def _state_of(holder: Any) -> Any:
    return holder.state_dict() if is_stateful(holder) else None
