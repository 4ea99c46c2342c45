"""A loader's epochs so far: saves the place in the latest, and goes back to it."""

import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any, NamedTuple

from zmqloader._pool.generators import restored
from zmqloader._pool.job import Bookmark
from zmqloader._store.freezing import thaw
from zmqloader._trainer.index_stream import Draw, IndexStream, Trail, fingerprint
from zmqloader._trainer.lightning import LoopView
from zmqloader._trainer.position import Position
from zmqloader._trainer.sampler_parts import Conditions, SamplerParts
from zmqloader._trainer.settings import EpochSeed
from zmqloader._trainer.state import Setup, State
from zmqloader._trainer.warn import warn
from zmqloader._wire.messages import Report

_MOST_EPOCHS_KEPT = 10_000
_OWN_SEEDS = "under seeding='worker' each worker has random states of its own, which are not saved"


@dataclass
class Pass:
    """One iter()."""

    seed: EpochSeed
    shared_seed: int | None
    stream: IndexStream
    position: Position
    persistent: bool
    last_asked: int | None = None  # the batch that the loop last got, or its error
    failed: bool = False  # that one. It counts as taken only if the loop goes on

    def draws(self) -> Iterator[Draw]:
        if self.position.bookmarks:  # in place of indices, a stream's tasks hold the shared seed
            return map(Draw, count(self.position.done), repeat(self.shared_seed))
        return self.stream


class Past(NamedTuple):
    seed: EpochSeed
    trail: Trail


class History:
    def __init__(self, epoch: int = 0, loaded: State | None = None) -> None:
        self.epoch = epoch  # of the next iter()
        # Kept until a batch is asked for, as Lightning may drop its first iterator unused.
        self.loaded = loaded
        self.current: Pass | None = None
        self._past: dict[int, Past] = {}
        self._shared: set[str] = set()  # the global generators that the sampler is known to use
        self._last_order: str | None = None
        self._has_warned = False

    def __reduce__(self) -> tuple[type, tuple[int, State | None]]:
        return History, (self.epoch, self.loaded)

    def begin(self, current: Pass) -> None:
        if self.current is not None:
            self._past[self.current.seed.epoch] = self._as_past(self.current)
            self._shared |= _shared_in(self.current.stream)
            if not (self.current.position.finished or self.current.position.done > 1):
                self._last_order = None  # only a look at the first batch
            if len(self._past) > _MOST_EPOCHS_KEPT:
                del self._past[next(iter(self._past))]
        self.current, self.epoch = current, current.seed.epoch + 1

    def asks(self, current: Pass) -> None:
        if self.loaded is not None and current is self.current:
            only_looks = self.loaded.looks_ahead and current.last_asked is None
            self.loaded = self.loaded if only_looks else None
        if current.failed and current.last_asked is not None:
            current.failed = False
            current.position.take(current.last_asked, None)

    def took(self, current: Pass, report: Report) -> None:
        """The batch that was last asked for."""
        number, current.failed = current.last_asked or 0, False
        current.position.take(number, report)
        current.stream.anchors.release(current.position.done)
        if number == 0 and not self._has_warned:
            self._check_reshuffled(current.stream)

    def past(self, epoch: int) -> Past | None:
        if self.current is not None and self.current.seed.epoch == epoch:
            return self._as_past(self.current)
        return self._past.get(epoch)

    def save(self, setup: Setup, parts: SamplerParts, draws_seed: bool, view: LoopView) -> State:
        """`draws_seed`: the loader takes its base seeds from torch's global generator."""
        current = self.current
        if self.loaded is not None:
            return self.loaded
        if current is None:
            return State(setup, self.epoch, parts.conditions(set(parts.shared)))
        stream, position = current.stream, current.position
        stream.ensure_anchor()
        shared = self._shared | _shared_in(stream) | ({"torch"} if draws_seed else set())
        if setup["streams"] == 0 or not (position.bookmarks or "first" in stream.origin):
            shared = set(parts.shared)
        if view.looks_ahead and not view.epoch_is_over:
            position = position.before_last()
        obstacle = _unsaved(stream, position.bookmarks)
        if obstacle:
            warn(f"this state cannot be resumed exactly: {obstacle}.")
        trail = stream.trail(position.done)
        state = State(
            setup, current.seed.epoch, parts.conditions(shared), True, position, trail,
            current.seed.base_seed, current.shared_seed,
            stream.parts.is_random or trail["anchor"] is not None, obstacle or position.obstacle,
            view.looks_ahead,
        )  # fmt: skip
        if view.epoch_is_over:  # Lightning calls set_epoch only after its first iter()
            state.now["epochs"] = parts.next_epochs()
        if position.finished or view.epoch_is_over:
            return _between_epochs(state, current.persistent, stream.anchors.obstacle)
        if setup["seeding"] == "worker" and not position.bookmarks:
            return dataclasses.replace(state, obstacle=_OWN_SEEDS)
        if position.bookmarks and not setup["in_order"] and (setup["streams"] or 0) > 1:
            return dataclasses.replace(state, obstacle="with in_order=False the order is by chance")
        return state

    def load(self, state: State, setup: Setup, parts: SamplerParts) -> None:
        state = state.fitted(setup, parts)
        if state.trail and not state.mid_epoch:  # a sampler with a state must finish as it did
            stream = IndexStream(parts)
            with restored(parts.shared.values()):
                stream.follow(state.trail, 0, lambda _: False)
                stream.catch_up({**state.trail, "fingerprint": ""})
        # Within an epoch the generators wait for iter(), as building the model may come between.
        parts.apply(_epochs_of(state.now) if state.mid_epoch else state.now)
        self._shared = state.now["generators"].keys() & parts.shared.keys()
        self.epoch, self.loaded, self.current, self._last_order = state.epoch, state, None, None

    def state_to_follow(self, parts: SamplerParts) -> State | None:
        """Call at each iter()."""
        if (state := self.loaded) is None:
            return None
        generators: Conditions = {"generators": state.now["generators"], "epochs": []}
        if state.mid_epoch and state.trail:
            saved = [state.now, *state.trail["origin"].values()]
            if parts.epochs() not in [conditions["epochs"] for conditions in saved]:
                warn(
                    f"the state was saved {state.position.done} batches into epoch {state.epoch}, "
                    "but set_epoch has since chosen another order. The rest of that epoch is "
                    "skipped. To finish it, start the loop at state['epoch']."
                )
                state = State(state.setup, state.epoch + 1, generators)
                parts.apply(generators)
        elif self.current is None:
            state = dataclasses.replace(state, now=parts.conditions(self._shared))
        else:
            parts.apply(generators)
        self.epoch, self.loaded, self.current = state.epoch, state, None
        return state

    def _as_past(self, current: Pass) -> Past:
        return Past(current.seed, current.stream.trail(None))

    def _check_reshuffled(self, stream: IndexStream) -> None:
        sampler: Any = stream.parts.distributed
        if not getattr(sampler, "shuffle", False) or stream.first_indices is None:
            return
        order = f"{stream.origin['first']['epochs']} {fingerprint(stream.first_indices)}"
        if order == self._last_order:
            self._has_warned = True
            warn(
                f"this epoch has the same order as the last, because set_epoch() was not called on "
                f"the {type(sampler).__name__} before it. zmqloader.ShardSampler reshuffles by "
                "itself, as long as set_epoch() is never called."
            )
        self._last_order = order


def stream_at(state: State, parts: SamplerParts) -> IndexStream:
    """The batches that were still to come. Generators are left as they were at the save."""
    assert state.trail is not None
    stream, trail, position = IndexStream(parts), state.trail, copy.deepcopy(state.position)
    parts.apply(state.now)
    with restored(parts.shared.values()):
        stream.follow(trail, position.done, position.lacks)
    parts.apply(_epochs_of(state.now) if trail["anchor"] else state.now)
    parts.is_random = state.sampler_is_random
    return stream


def _between_epochs(state: State, persistent: bool, obstacle: str) -> State:
    trail = state.trail if state.trail and state.trail["anchor"] else None
    bookmarks = []
    if persistent or state.setup["streams"] == 0:
        bookmarks = state.position.next_bookmarks()
    if state.obstacle or not any(bookmark.state or bookmark.ends_since for bookmark in bookmarks):
        bookmarks = []
        obstacle = _OWN_SEEDS if persistent and state.setup["seeding"] == "worker" else obstacle
    return dataclasses.replace(
        state,
        epoch=state.epoch + 1,
        mid_epoch=False,
        position=Position(bookmarks=bookmarks),
        trail=trail,
        base_seed=state.base_seed if persistent else None,
        obstacle=obstacle,
    )


def _unsaved(stream: IndexStream, bookmarks: list[Bookmark]) -> str:
    states = [thaw(bookmark.state) for bookmark in bookmarks if bookmark.state]
    return next((state for state in states if isinstance(state, str)), stream.anchors.obstacle)


def _shared_in(stream: IndexStream) -> set[str]:
    names = {name for conditions in stream.origin.values() for name in conditions["generators"]}
    return names & stream.parts.shared.keys()


def _epochs_of(conditions: Conditions) -> Conditions:
    return {"generators": {}, "epochs": conditions["epochs"]}
