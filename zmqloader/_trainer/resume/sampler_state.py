"""What a sampler's draws depend on, besides its own code: generators, and epoch counters."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypedDict

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import find_generators, set_states, states_of
from zmqloader._trainer.sampler.shard import ShardSampler
from zmqloader._trainer.settings import unbatched

_DEEPEST = 8


class Conditions(TypedDict):
    generators: dict[str, Any]
    epochs: list[int]


class SamplerParts:
    def __init__(self, index_sampler: Any, dataset: Any, generator: Any) -> None:
        self.outer = index_sampler
        self.inner = unbatched(index_sampler)
        self.batcher = None if self.inner is index_sampler else index_sampler
        self.chain = [index_sampler]  # each wraps the next
        while len(self.chain) < _DEEPEST and (wrapped := _wrapped_by(self.chain[-1])) is not None:
            self.chain.append(wrapped)
        self.is_random = False  # as far as has been seen
        self.shared = global_generators()
        self._generator, self._dataset = generator, dataset
        self._counters = [
            part
            for part in self.chain
            if isinstance(getattr(part, "epoch", None), int | np.integer)
        ]

    @classmethod
    def of(cls, loader: Any) -> "SamplerParts":
        return cls(loader._index_sampler, loader.dataset, loader.generator)

    @cached_property
    def owned(self) -> dict[str, Any]:
        return find_generators({"generator": self._generator, "sampler": self.outer}, self._dataset)

    @property
    def shard_sampler(self) -> ShardSampler | None:
        """If it alone decides the order, which can then be taken up at any place."""
        plain = getattr(type(self.inner), "__iter__", None) is ShardSampler.__iter__
        return self.inner if plain else None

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
        return [int(part.epoch) for part in self._counters]

    def next_epochs(self) -> list[int]:
        """If the loop calls set_epoch with the next number."""
        return [
            int(part.epoch) + (hasattr(part, "set_epoch") and not getattr(part, "_advances", False))
            for part in self._counters
        ]

    def conditions(self, shared: set[str]) -> Conditions:
        """With those of the global generators that are named."""
        chosen = self.owned | {name: self.shared[name] for name in shared}
        return {"generators": states_of(chosen), "epochs": self.epochs()}

    def apply(self, conditions: Conditions) -> None:
        set_states(self.owned | self.shared, conditions["generators"])
        for part, epoch in zip(self._counters, conditions["epochs"], strict=False):
            if part.epoch == epoch:
                continue
            if hasattr(part, "set_epoch") and not isinstance(part, ShardSampler):
                part.set_epoch(epoch)
            else:
                with suppress(AttributeError):  # a property; the indices will show if that matters
                    part.epoch = epoch

    @contextmanager
    def watch(self, keep_owned: bool) -> Iterator[Conditions]:
        """The conditions at the start. By the end they lack the generators left unused."""
        conditions = self.conditions(set(self.shared))
        try:
            yield conditions
        finally:
            for name, state in states_of(self.owned | self.shared).items():
                if pickle.dumps(state) != pickle.dumps(conditions["generators"][name]):
                    self.is_random = True
                elif name in self.shared or not keep_owned:
                    del conditions["generators"][name]


def _wrapped_by(sampler: Any) -> Any:
    attributes = getattr(sampler, "__dict__", {})
    return attributes.get("batch_sampler", attributes.get("sampler"))
