"""The states of a sampler that follows torchdata's protocol, taken as its batches are drawn."""

import inspect
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

from zmqloader._fetch.streams import explain_unsaved, is_stateful
from zmqloader._store.freezing import freeze, thaw
from zmqloader._trainer.resume.sampler_state import SamplerParts

_SECONDS_PER_BATCH = 200e-6  # a state that takes longer to save is saved less often


class Anchor(NamedTuple):
    drawn: int  # batches, by then
    state: bytes


class Anchors:
    def __init__(self, parts: SamplerParts) -> None:
        self.first: Anchor | None = None
        self.obstacle = ""
        self._parts = parts
        self._recent: deque[Anchor] = deque()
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
            self._keep(Anchor(drawn, freeze(state)))
        except Exception as error:
            self.obstacle, self._due = explain_unsaved("the sampler", error), float("inf")
        else:
            self._due = drawn + max(1, int((perf_counter() - started) / _SECONDS_PER_BATCH))

    def release(self, consumed: int) -> None:
        """One more is kept than is needed, for a framework that holds a batch back."""
        while len(self._recent) > 1 and self._recent[1].drawn < consumed:
            self._recent.popleft()

    def latest(self, consumed: int) -> Anchor | None:
        return next((a for a in reversed(self._recent) if a.drawn <= consumed), self.first)

    def load(self, anchor: Anchor) -> tuple[Iterator[Any], Any]:
        """Return the batches that follow, and for the epoch's first anchor the one before."""
        state = thaw(anchor.state)
        sampler = self._parts.outer if state["outer"] else self._parts.inner
        if state["sampler"] is not None:
            sampler.load_state_dict(state["sampler"])
        iterator = iter(sampler)
        if state["iterator"] is not None:
            iterator.load_state_dict(state["iterator"])
        self._holders = sampler, iterator
        self._keep(anchor)
        return iterator if state["outer"] else self._parts.in_batches(iterator), state["indices"]

    def _keep(self, anchor: Anchor) -> None:
        self.first = self.first or anchor
        self._recent.append(anchor)

    def _find_holders(self, iterator: Any) -> tuple[Any, Any]:
        if self._parts.batcher is None:
            return self._parts.outer, iterator
        return self._parts.inner, inspect.getgeneratorlocals(iterator).get("sampler_iter")


def _state_of(holder: Any) -> Any:
    return holder.state_dict() if is_stateful(holder) else None
