"""Keeps track of a loader's epochs.

`History` holds what one epoch leaves for the next, and saves and loads states. An iterator that
gives at most one batch, as in `next(iter(loader))`, is called a peek, and is no epoch.
"""

import dataclasses
from typing import Any, NamedTuple

from zmqloader._base.errors import warn
from zmqloader._fetch.generators import restored
from zmqloader._fetch.stream.dataset_place import DatasetPlace
from zmqloader._trainer.resume.data_identity import identify_data
from zmqloader._trainer.resume.epoch_run import EpochRun, SeedPolicy
from zmqloader._trainer.resume.index_stream import (
    IndexStream,
    SamplerRecord,
    fingerprint,
)
from zmqloader._trainer.resume.lightning import LightningProgress
from zmqloader._trainer.resume.sampler_state import SamplerConditions, SamplerParts
from zmqloader._trainer.resume.state import LoaderSetup, State, state_of
from zmqloader._trainer.resume.state_checks import check_state_fits
from zmqloader._trainer.resume.trainer_copy import (
    restore_trainer_copy,
    save_trainer_copy,
    with_trainer_copy,
)
from zmqloader._trainer.settings import EpochSeed
from zmqloader._wire.messages import Report

_MAX_PAST_BYTES = 64 << 20  # the limit on what is remembered of past epochs, for replay()
_USUAL_EPOCH_BYTES = 8 << 10  # the size of a PastEpoch, not counting a sampler's own state


class PastEpoch(NamedTuple):
    """What `replay` needs in order to make any batch of an epoch again."""

    seed: EpochSeed
    sampler_record: SamplerRecord

    @property
    def size(self) -> int:
        snapshot = self.sampler_record["anchor"]
        return _USUAL_EPOCH_BYTES + len(snapshot[1] if snapshot else b"")


class History:
    """A loader's current and past epochs, and any loaded state that it has yet to resume.

    A copy or a pickle keeps only the two arguments. Old pickles hold them, so their order is fixed.
    """

    def __init__(self, iter_calls: int = 0, loaded_state: State | None = None) -> None:
        self.iter_calls = iter_calls
        # This is kept until a batch is asked for, as Lightning may drop its first iterator unused.
        self.loaded_state = loaded_state
        self.load_count = 0
        self.seed_policy: SeedPolicy | None = None  # that of the run that is resumed
        self.current: EpochRun | None = None
        self._past_epochs: dict[int, PastEpoch] = {}
        self._past_bytes = 0
        # The names of the global generators that the sampler is known to use.
        self._globals_used: set[str] = set()
        self._last_order: str | None = None  # identifies the last epoch's order
        self._has_warned = False  # of a missing set_epoch()
        self._place: DatasetPlace | None = None

    def __reduce__(self) -> tuple[type, tuple[int, State | None]]:
        return History, (self.iter_calls, self.loaded_state)

    @property
    def next_epoch(self) -> int:
        """The number that the next `iter()` gives its epoch. A peek does not use up a number."""
        if self.current is None:
            return self.loaded_state.epoch if self.loaded_state else 0
        return self.current.epoch + (not self.current.is_peek)

    def place_of(self, dataset: Any) -> DatasetPlace:
        """Return the place of the trainer's copy of an IterableDataset. It outlives the epochs."""
        if self._place is None or self._place.dataset is not dataset:
            self._place = DatasetPlace(dataset)
        return self._place

    def begin(self, current: EpochRun) -> None:
        """Make `current` the current epoch, and remember the previous one unless it was a peek."""
        if (last := self.current) is not None:
            self._globals_used |= _globals_used_by(last.index_stream)
            if last.is_peek:
                self._last_order = None
            else:
                self._remember(last)
        self.current, self.iter_calls = current, max(self.iter_calls, current.seed.epoch + 1)

    def before_batch(self, epoch_run: EpochRun) -> None:
        """Note that the loop asks `epoch_run` for a batch.

        That uses up a loaded state, and makes a batch that had raised an error count as taken.
        """
        if epoch_run is not self.current:
            is_after_peek = self.current and self.current.is_resumed_peek
            if is_after_peek and epoch_run.load_count == self.load_count:
                self.current = epoch_run  # the loop goes on after a peek that was made inside it
        elif self.loaded_state and not (
            self.loaded_state.looks_ahead and epoch_run.last_asked is None
        ):
            # A framework that fetches ahead has used a batch only once it asks for a second.
            self.loaded_state = None
        if epoch_run.failed and epoch_run.last_asked is not None:
            epoch_run.failed = False
            epoch_run.position.mark_taken(epoch_run.last_asked, None)

    def after_batch(self, epoch_run: EpochRun, report: Report) -> None:
        """Note that the loop has taken the batch that it last asked for."""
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
        """Return the loader's state. A loaded state that is still unused is returned as it is.

        `draws_seed` says that the loader takes its base seeds from torch's global generator.
        """
        if self.loaded_state is not None:
            return self.loaded_state
        globals_used, dataset = set(parts.global_generators), parts._dataset
        place = None if setup["streams"] is None else self.place_of(dataset)
        if (current := self.current) is None:
            now, data = parts.conditions(globals_used), identify_data(dataset)
            saved_place = None if place is None else save_trainer_copy(place)
            return State(setup, 0, self.iter_calls, now, data=data, place=saved_place)
        current.index_stream.ensure_snapshot()
        data = current.unchanging.data = current.unchanging.data or identify_data(dataset)
        # Without workers, seeding="worker" lets the dataset draw from any global generator.
        draws_here = setup["seeding"] == "worker" and not current.has_workers
        if not draws_here and (place or "first" in current.index_stream.origin):
            # Either workers read an IterableDataset, or a map-style dataset's sampler has started.
            # In both cases we know which global generators the loader uses, and save only those.
            globals_used = (
                self._globals_used
                | _globals_used_by(current.index_stream)
                | ({"torch"} if draws_seed else set())
            )
        now = parts.conditions(globals_used)
        if lightning.epoch_is_over:  # Lightning calls set_epoch only after its first iter()
            now["epochs"] = parts.next_epochs()
        start = State(setup, 0, self.iter_calls, now, data=data)
        state = state_of(current, start, lightning, bool(place and place.needs_history))
        if place is None:
            return state
        return with_trainer_copy(state, current, place, lightning.epoch_is_over)

    def load(self, state: State, setup: LoaderSetup, parts: SamplerParts) -> None:
        """Check a state, restore what can be restored now, and keep it for the next `iter()`."""
        state = check_state_fits(state, setup, parts, identify_data(parts._dataset))
        if state.loses_draws:
            warn(
                "under seeding='worker' the samples resume in the right order, but their random "
                "draws will differ from the first run's. With seeding='batch' they are the same."
            )
        if setup["streams"] is not None:
            restore_trainer_copy(self.place_of(parts._dataset), state)
        # A sampler with its own state must finish the last epoch, as it did in the first run.
        if state.trail and not state.mid_epoch:
            with restored(parts.global_generators.values()):
                IndexStream(parts).resume({**state.trail, "fingerprints": []}, 0, lambda _: False)
        # In the middle of an epoch the generators are restored only by iter(), because building the
        # model may draw from them before then.
        parts.restore({**state.now, "generators": {}} if state.mid_epoch else state.now)
        self._globals_used = state.now["generators"].keys() & parts.global_generators.keys()
        self.loaded_state, self.current, self._last_order = state, None, None
        self.load_count += 1

    def state_to_resume(self, parts: SamplerParts) -> State | None:
        """Return the loaded state, if any, that a new iterator must start from.

        Call it at each `iter()`. If `set_epoch` has chosen another epoch since the state was
        loaded, this warns and skips the rest of the saved epoch.
        """
        if (state := self.loaded_state) is None:
            return None
        dropped = self.current
        is_here = dropped and dropped.position.bookmarks and not dropped.has_workers
        if dropped and is_here and (state.mid_epoch or dropped.last_asked is not None):
            # An iterator that the loop has not used has moved the trainer's copy of the stream.
            restore_trainer_copy(self.place_of(parts._dataset), state)
        generators: SamplerConditions = {**state.now, "epochs": []}
        if state.mid_epoch and state.trail:
            saved = [state.now, *state.trail["origin"].values()]
            if parts.epochs() not in [conditions["epochs"] for conditions in saved]:
                warn(
                    f"the state was saved {state.position.done} batches into epoch {state.epoch}, "
                    "but set_epoch has since chosen another order. The rest of that epoch is "
                    "skipped. To finish it, start the loop at state['epoch']."
                )
                state = State(
                    state.setup, state.epoch + 1, state.passes, generators, data=state.data
                )
                parts.restore(generators)
        elif self.current is None:
            # This is the first iter() since the load. Note the generators, in case this iterator is
            # dropped unused and the next one has to start from the same values.
            state = dataclasses.replace(state, now=parts.conditions(self._globals_used))
        else:
            parts.restore(generators)
        self.iter_calls, self.seed_policy = state.passes, state.habit
        self.loaded_state, self.current = state, None
        return state

    def _remember(self, last: EpochRun) -> None:
        """Keep an epoch for `replay`, and forget the oldest ones if they take too much memory."""
        past = PastEpoch(last.seed, last.index_stream.sampler_record(None))
        if (earlier := self._past_epochs.pop(last.epoch, None)) is not None:
            self._past_bytes -= earlier.size
        self._past_epochs[last.epoch] = past
        self._past_bytes += past.size
        while self._past_bytes > _MAX_PAST_BYTES and len(self._past_epochs) > 1:
            self._past_bytes -= self._past_epochs.pop(next(iter(self._past_epochs))).size

    def _warn_if_not_reshuffled(self, index_stream: IndexStream) -> None:
        """Warn if a shuffling DistributedSampler starts this epoch just as it did the last."""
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
    """Return the names of the global generators that the sampler used as the epoch began."""
    names = {
        name for conditions in index_stream.origin.values() for name in conditions["generators"]
    }
    return names & index_stream.parts.global_generators.keys()
