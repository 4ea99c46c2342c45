"""A loader's epochs so far, and how the next one starts: afresh, or from a loaded state."""

import copy
import dataclasses
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, IterDataPipe

from zmqloader._base import torch_private
from zmqloader._base.errors import warn
from zmqloader._fetch.generators import restored
from zmqloader._fetch.job import StreamPosition
from zmqloader._trainer.engine.engine import Engines
from zmqloader._trainer.resume.epoch_run import EpochRun, Position, SeedPolicy
from zmqloader._trainer.resume.index_stream import (
    IndexStream,
    NotRepeatable,
    SamplerRecord,
    fingerprint,
)
from zmqloader._trainer.resume.lightning import LoopView
from zmqloader._trainer.resume.sampler_state import Conditions, SamplerParts
from zmqloader._trainer.resume.state import Setup, State, state_of
from zmqloader._trainer.resume.state_checks import check_state_fits
from zmqloader._trainer.sampler.ranks import rank_and_size
from zmqloader._trainer.settings import EpochSeed, Settings
from zmqloader._wire.messages import Report

_MOST_KEPT = 64 << 20  # bytes, about past epochs
_USUAL_SIZE = 8 << 10  # of one, without any state of the sampler's own


class Past(NamedTuple):
    seed: EpochSeed
    trail: SamplerRecord

    @property
    def size(self) -> int:
        return _USUAL_SIZE + len(self.trail["anchor"][1] if self.trail["anchor"] else b"")


class History:
    def __init__(self, passes: int = 0, loaded: State | None = None) -> None:
        self.passes = passes
        # Kept until a batch is asked for, as Lightning may drop its first iterator unused.
        self.loaded = loaded
        self.loads = 0
        self.habit: SeedPolicy | None = None  # of the run that is resumed
        self.current: EpochRun | None = None
        self._past: dict[int, Past] = {}
        self._kept = 0
        self._shared: set[str] = set()  # the global generators that the sampler is known to use
        self._last_order: str | None = None
        self._has_warned = False

    def __reduce__(self) -> tuple[type, tuple[int, State | None]]:
        return History, (self.passes, self.loaded)

    @property
    def next_epoch(self) -> int:
        if self.current is None:
            return self.loaded.epoch if self.loaded else 0
        return self.current.epoch + (not self.current.is_peek)

    def begin(self, current: EpochRun) -> None:
        if (last := self.current) is not None:
            self._shared |= _shared_in(last.stream)
            if last.is_peek:
                self._last_order = None
            else:
                self._remember(last)
        self.current, self.passes = current, max(self.passes, current.seed.epoch + 1)

    def asks(self, asking: EpochRun) -> None:
        if asking is not self.current:
            if self.current and self.current.is_peek and asking.loads == self.loads:
                self.current = asking  # the look was taken inside the loop
        elif self.loaded and not (self.loaded.looks_ahead and asking.last_asked is None):
            self.loaded = None
        if asking.failed and asking.last_asked is not None:
            asking.failed = False
            asking.position.take(asking.last_asked, None)

    def took(self, asking: EpochRun, report: Report) -> None:
        """The batch that was last asked for."""
        number, asking.failed = asking.last_asked or 0, False
        asking.position.take(number, report)
        asking.stream.snapshots.release(asking.position.done)
        if number == 0 and not self._has_warned:
            self._check_reshuffled(asking.stream)

    def past(self, epoch: int) -> Past | None:
        if self.current is not None and self.current.epoch == epoch:
            return Past(self.current.seed, self.current.stream.trail(None))
        return self._past.get(epoch)

    def save(self, setup: Setup, parts: SamplerParts, draws_seed: bool, view: LoopView) -> State:
        """`draws_seed`: the loader takes its base seeds from torch's global generator."""
        if self.loaded is not None:
            return self.loaded
        shared = set(parts.shared)
        if (current := self.current) is None:
            return State(setup, 0, self.passes, parts.conditions(shared))
        current.stream.ensure_snapshot()
        if setup["streams"] or (setup["streams"] is None and "first" in current.stream.origin):
            shared = (
                self._shared | _shared_in(current.stream) | ({"torch"} if draws_seed else set())
            )
        now = parts.conditions(shared)
        if view.epoch_is_over:  # Lightning calls set_epoch only after its first iter()
            now["epochs"] = parts.next_epochs()
        return state_of(current, State(setup, 0, self.passes, now), view)

    def load(self, state: State, setup: Setup, parts: SamplerParts) -> None:
        state = check_state_fits(state, setup, parts)
        if state.trail and not state.mid_epoch:  # a sampler with a state must finish as it did
            with restored(parts.shared.values()):
                IndexStream(parts).follow({**state.trail, "fingerprints": []}, 0, lambda _: False)
        # Within an epoch the generators wait for iter(), as building the model may come between.
        parts.apply({**state.now, "generators": {}} if state.mid_epoch else state.now)
        self._shared = state.now["generators"].keys() & parts.shared.keys()
        self.loaded, self.current, self._last_order = state, None, None
        self.loads += 1

    def state_to_follow(self, parts: SamplerParts) -> State | None:
        """Call at each iter()."""
        if (state := self.loaded) is None:
            return None
        generators: Conditions = {**state.now, "epochs": []}
        if state.mid_epoch and state.trail:
            saved = [state.now, *state.trail["origin"].values()]
            if parts.epochs() not in [conditions["epochs"] for conditions in saved]:
                warn(
                    f"the state was saved {state.position.done} batches into epoch {state.epoch}, "
                    "but set_epoch has since chosen another order. The rest of that epoch is "
                    "skipped. To finish it, start the loop at state['epoch']."
                )
                state = State(state.setup, state.epoch + 1, state.passes, generators)
                parts.apply(generators)
        elif self.current is None:
            state = dataclasses.replace(state, now=parts.conditions(self._shared))
        else:
            parts.apply(generators)
        self.passes, self.habit = state.passes, state.habit
        self.loaded, self.current = state, None
        return state

    def _remember(self, last: EpochRun) -> None:
        self._past[last.epoch] = past = Past(last.seed, last.stream.trail(None))
        self._kept += past.size
        while self._kept > _MOST_KEPT and len(self._past) > 1:
            self._kept -= self._past.pop(next(iter(self._past))).size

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


def _shared_in(stream: IndexStream) -> set[str]:
    names = {name for conditions in stream.origin.values() for name in conditions["generators"]}
    return names & stream.parts.shared.keys()


def open_epoch(
    loader: Any, history: History, engines: Engines, settings: Settings, seed_group: Any
) -> EpochRun:
    parts = SamplerParts.of(loader)
    state = history.state_to_follow(parts)
    habit = SeedPolicy(settings.persistent, settings.has_workers)
    base_seed, serial, last = engines.kept_seed(settings), history.passes, history.current
    if history.habit and not settings.stateful:  # so that other workers draw the same seeds
        habit = history.habit
        base_seed = last.seed.base_seed if last and habit.keeps_seed else None
    if state is not None:
        base_seed = state.seed[0] if state.seed and habit.keeps_seed else None
    if state is not None and state.mid_epoch and state.seed:
        (base_seed, serial), shared_seed = state.seed, state.shared_seed
        stream, position = _stream_at(state, parts), copy.deepcopy(state.position)
    else:
        bookmarks = state.position.bookmarks if state else []
        if last and (base_seed is not None or not settings.has_workers):
            bookmarks = last.position.next_stream_positions()
        copies = max(1, settings.num_workers) * isinstance(loader.dataset, IterableDataset)
        bookmarks = list(bookmarks) if len(bookmarks) == copies else [StreamPosition()] * copies
        stream, position = IndexStream(parts), Position(bookmarks=bookmarks)
        base_seed, shared_seed = _draw(loader, stream, base_seed, habit, seed_group)
    engines.base_seed = base_seed
    seed = EpochSeed(base_seed, serial, rank_and_size()[0])
    current = EpochRun(
        history.next_epoch, seed, shared_seed, stream, position, habit, history.loads
    )
    history.begin(current)
    return current


def _stream_at(state: State, parts: SamplerParts) -> IndexStream:
    """The batches that were still to come. Generators are left as they were at the save."""
    assert state.trail is not None
    stream, position = IndexStream(parts), copy.deepcopy(state.position)
    try:
        with restored(parts.shared.values()):
            stream.follow(state.trail, position.done, position.lacks)
    except NotRepeatable:
        if not state.trail["anchor"]:
            raise
        warn("the sampler has been given its state, but goes on otherwise than in the first run.")
    parts.apply(state.now)
    parts.is_random = state.sampler_is_random
    return stream


def _draw(
    loader: Any, stream: IndexStream, base_seed: int | None, habit: SeedPolicy, seed_group: Any
) -> tuple[int, int | None]:
    """Open the stream, and return the base seed and the shared seed.

    The draws and the calls to iter() are DataLoader's, in its order, so that the same seed gives
    the same samples and leaves the same random state behind.
    """
    shared_seed = _draw_shared_seed(loader, seed_group)
    stream.open()
    if base_seed is None:
        base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        if habit.opens_twice:
            stream.open()
            _draw_shared_seed(loader, seed_group)
    return base_seed, shared_seed


def _draw_shared_seed(loader: Any, seed_group: Any) -> int | None:
    """A DataPipe shuffles alike on all ranks, and then shards."""
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    return torch_private.draw_datapipe_seed(loader.generator, seed_group)
