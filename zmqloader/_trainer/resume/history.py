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
from zmqloader._trainer.resume.lightning import LightningProgress
from zmqloader._trainer.resume.sampler_state import SamplerConditions, SamplerParts
from zmqloader._trainer.resume.state import LoaderSetup, State, state_of
from zmqloader._trainer.resume.state_checks import check_state_fits
from zmqloader._trainer.sampler.ranks import rank_and_size
from zmqloader._trainer.settings import EpochSeed, Settings
from zmqloader._wire.messages import Report

_MAX_PAST_BYTES = 64 << 20  # bytes, about past epochs
_USUAL_EPOCH_BYTES = 8 << 10  # of one, without any state of the sampler's own


class PastEpoch(NamedTuple):
    seed: EpochSeed
    sampler_record: SamplerRecord

    @property
    def size(self) -> int:
        snapshot = self.sampler_record["anchor"]
        return _USUAL_EPOCH_BYTES + len(snapshot[1] if snapshot else b"")


class History:
    def __init__(self, iter_calls: int = 0, loaded_state: State | None = None) -> None:
        self.iter_calls = iter_calls
        # Kept until a batch is asked for, as Lightning may drop its first iterator unused.
        self.loaded_state = loaded_state
        self.load_count = 0
        self.seed_policy: SeedPolicy | None = None  # of the run that is resumed
        self.current: EpochRun | None = None
        self._past_epochs: dict[int, PastEpoch] = {}
        self._past_bytes = 0
        self._globals_used: set[str] = (
            set()
        )  # the global generators that the sampler is known to use
        self._last_order: str | None = None
        self._has_warned = False

    def __reduce__(self) -> tuple[type, tuple[int, State | None]]:
        return History, (self.iter_calls, self.loaded_state)

    @property
    def next_epoch(self) -> int:
        if self.current is None:
            return self.loaded_state.epoch if self.loaded_state else 0
        return self.current.epoch + (not self.current.is_peek)

    def begin(self, current: EpochRun) -> None:
        if (last := self.current) is not None:
            self._globals_used |= _globals_used_by(last.index_stream)
            if last.is_peek:
                self._last_order = None
            else:
                self._remember(last)
        self.current, self.iter_calls = current, max(self.iter_calls, current.seed.epoch + 1)

    def before_batch(self, epoch_run: EpochRun) -> None:
        if epoch_run is not self.current:
            if self.current and self.current.is_peek and epoch_run.load_count == self.load_count:
                self.current = epoch_run  # the look was taken inside the loop
        elif self.loaded_state and not (
            self.loaded_state.looks_ahead and epoch_run.last_asked is None
        ):
            self.loaded_state = None
        if epoch_run.failed and epoch_run.last_asked is not None:
            epoch_run.failed = False
            epoch_run.position.mark_taken(epoch_run.last_asked, None)

    def after_batch(self, epoch_run: EpochRun, report: Report) -> None:
        """The batch that was last asked for."""
        number, epoch_run.failed = epoch_run.last_asked or 0, False
        epoch_run.position.mark_taken(number, report)
        epoch_run.index_stream.snapshots.release(epoch_run.position.done)
        if number == 0 and not self._has_warned:
            self._warn_if_not_reshuffled(epoch_run.index_stream)

    def past_epoch(self, epoch: int) -> PastEpoch | None:
        if self.current is not None and self.current.epoch == epoch:
            return PastEpoch(self.current.seed, self.current.index_stream.sampler_record(None))
        return self._past_epochs.get(epoch)

    def save(
        self,
        setup: LoaderSetup,
        parts: SamplerParts,
        draws_seed: bool,
        lightning: LightningProgress,
    ) -> State:
        """`draws_seed`: the loader takes its base seeds from torch's global generator."""
        if self.loaded_state is not None:
            return self.loaded_state
        globals_used = set(parts.global_generators)
        if (current := self.current) is None:
            return State(setup, 0, self.iter_calls, parts.conditions(globals_used))
        current.index_stream.ensure_snapshot()
        if setup["streams"] or (
            setup["streams"] is None and "first" in current.index_stream.origin
        ):
            globals_used = (
                self._globals_used
                | _globals_used_by(current.index_stream)
                | ({"torch"} if draws_seed else set())
            )
        now = parts.conditions(globals_used)
        if lightning.epoch_is_over:  # Lightning calls set_epoch only after its first iter()
            now["epochs"] = parts.next_epochs()
        return state_of(current, State(setup, 0, self.iter_calls, now), lightning)

    def load(self, state: State, setup: LoaderSetup, parts: SamplerParts) -> None:
        state = check_state_fits(state, setup, parts)
        if state.trail and not state.mid_epoch:  # a sampler with a state must finish as it did
            with restored(parts.global_generators.values()):
                IndexStream(parts).resume({**state.trail, "fingerprints": []}, 0, lambda _: False)
        # Within an epoch the generators wait for iter(), as building the model may come between.
        parts.restore({**state.now, "generators": {}} if state.mid_epoch else state.now)
        self._globals_used = state.now["generators"].keys() & parts.global_generators.keys()
        self.loaded_state, self.current, self._last_order = state, None, None
        self.load_count += 1

    def state_to_resume(self, parts: SamplerParts) -> State | None:
        """Call at each iter()."""
        if (state := self.loaded_state) is None:
            return None
        generators: SamplerConditions = {**state.now, "epochs": []}
        if state.mid_epoch and state.trail:
            saved = [state.now, *state.trail["origin"].values()]
            if parts.epochs() not in [conditions["epochs"] for conditions in saved]:
                warn(
                    f"the state was saved {state.position.done} batches into epoch {state.epoch}, "
                    "but set_epoch has since chosen another order. The rest of that epoch is "
                    "skipped. To finish it, start the loop at state['epoch']."
                )
                state = State(state.setup, state.epoch + 1, state.passes, generators)
                parts.restore(generators)
        elif self.current is None:
            state = dataclasses.replace(state, now=parts.conditions(self._globals_used))
        else:
            parts.restore(generators)
        self.iter_calls, self.seed_policy = state.passes, state.habit
        self.loaded_state, self.current = state, None
        return state

    def _remember(self, last: EpochRun) -> None:
        past = PastEpoch(last.seed, last.index_stream.sampler_record(None))
        self._past_epochs[last.epoch] = past
        self._past_bytes += past.size
        while self._past_bytes > _MAX_PAST_BYTES and len(self._past_epochs) > 1:
            self._past_bytes -= self._past_epochs.pop(next(iter(self._past_epochs))).size

    def _warn_if_not_reshuffled(self, index_stream: IndexStream) -> None:
        sampler: Any = index_stream.parts.distributed
        if not getattr(sampler, "shuffle", False) or index_stream.first_indices is None:
            return
        order = (
            f"{index_stream.origin['first']['epochs']} {fingerprint(index_stream.first_indices)}"
        )
        if order == self._last_order:
            self._has_warned = True
            warn(
                f"this epoch has the same order as the last, because set_epoch() was not called on "
                f"the {type(sampler).__name__} before it. zmqloader.ShardSampler reshuffles by "
                "itself, as long as set_epoch() is never called."
            )
        self._last_order = order


def _globals_used_by(index_stream: IndexStream) -> set[str]:
    names = {
        name for conditions in index_stream.origin.values() for name in conditions["generators"]
    }
    return names & index_stream.parts.global_generators.keys()


def open_epoch(
    loader: Any, history: History, engines: Engines, settings: Settings, seed_group: Any
) -> EpochRun:
    parts = SamplerParts.of(loader)
    state = history.state_to_resume(parts)
    seed_policy = SeedPolicy(settings.persistent, settings.has_workers)
    base_seed, iter_number, last = engines.kept_seed(settings), history.iter_calls, history.current
    if history.seed_policy and not settings.stateful:  # so that other workers draw the same seeds
        seed_policy = history.seed_policy
        base_seed = last.seed.base_seed if last and seed_policy.keeps_seed else None
    if state is not None:
        base_seed = state.seed[0] if state.seed and seed_policy.keeps_seed else None
    if state is not None and state.mid_epoch and state.seed:
        (base_seed, iter_number), shared_seed = state.seed, state.shared_seed
        index_stream, position = _resume_index_stream(state, parts), copy.deepcopy(state.position)
    else:
        stream_positions = state.position.bookmarks if state else []
        if last and (base_seed is not None or not settings.has_workers):
            stream_positions = last.position.next_stream_positions()
        copies = max(1, settings.num_workers) * isinstance(loader.dataset, IterableDataset)
        stream_positions = (
            list(stream_positions)
            if len(stream_positions) == copies
            else [StreamPosition()] * copies
        )
        index_stream, position = IndexStream(parts), Position(bookmarks=stream_positions)
        base_seed, shared_seed = _open_and_draw_seeds(
            loader, index_stream, base_seed, seed_policy, seed_group
        )
    engines.base_seed = base_seed
    seed = EpochSeed(base_seed, iter_number, rank_and_size()[0])
    current = EpochRun(
        history.next_epoch,
        seed,
        shared_seed,
        index_stream,
        position,
        seed_policy,
        history.load_count,
    )
    history.begin(current)
    return current


def _resume_index_stream(state: State, parts: SamplerParts) -> IndexStream:
    """The batches that were still to come. Generators are left as they were at the save."""
    assert state.trail is not None
    index_stream, position = IndexStream(parts), copy.deepcopy(state.position)
    try:
        with restored(parts.global_generators.values()):
            index_stream.resume(state.trail, position.done, position.is_untaken)
    except NotRepeatable:
        if not state.trail["anchor"]:
            raise
        warn("the sampler has been given its state, but goes on otherwise than in the first run.")
    parts.restore(state.now)
    parts.is_random = state.sampler_is_random
    return index_stream


def _open_and_draw_seeds(
    loader: Any,
    index_stream: IndexStream,
    base_seed: int | None,
    seed_policy: SeedPolicy,
    seed_group: Any,
) -> tuple[int, int | None]:
    """Open the stream, and return the base seed and the shared seed.

    The draws and the calls to iter() are DataLoader's, in its order, so that the same seed gives
    the same samples and leaves the same random state behind.
    """
    shared_seed = _draw_shared_seed(loader, seed_group)
    index_stream.open()
    if base_seed is None:
        base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        if seed_policy.opens_twice:
            index_stream.open()
            _draw_shared_seed(loader, seed_group)
    return base_seed, shared_seed


def _draw_shared_seed(loader: Any, seed_group: Any) -> int | None:
    """A DataPipe shuffles alike on all ranks, and then shards."""
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    return torch_private.draw_datapipe_seed(loader.generator, seed_group)
