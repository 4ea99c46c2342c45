"""Defines what a loader's state holds, and builds a state from the current epoch.

state_checks.py reads a state back. docs/resuming.md describes what users may rely on. Saved states
hold the field names of the classes here, so no field may be renamed.
"""

import base64
import dataclasses
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from zmqloader._base import torch_private
from zmqloader._base.errors import warn
from zmqloader._fetch.job import StreamPosition
from zmqloader._store.records import deserialize, serialize
from zmqloader._trainer.ranks import rank_and_size
from zmqloader._trainer.resume.data_identity import DataIdentity, store_id
from zmqloader._trainer.resume.epoch_run import EpochRun, Position, SeedPolicy
from zmqloader._trainer.resume.index_stream import SamplerRecord
from zmqloader._trainer.resume.lightning import LightningProgress
from zmqloader._trainer.resume.sampler_state import SamplerConditions
from zmqloader._trainer.sampler.seekable import as_seekable
from zmqloader._trainer.settings import Options, length_of, seeding_of, unbatched

STATE_VERSION = 1


class LoaderSetup(TypedDict):
    """How the loader was made, to be compared when a state is loaded. Errors quote the keys."""

    length: int | None  # of the dataset
    store: str | None  # the store's content id
    sampler: str  # the name of the sampler's class
    batch_size: int | None
    drop_last: bool
    seeding: str
    streams: int | None  # num_workers for an IterableDataset, and None for a map-style one
    in_order: bool
    sharding: dict[str, Any]  # the settings of a seekable sampler
    rank: int
    world_size: int


def setup_of(loader: Any, options: Options) -> LoaderSetup:
    """Describe the loader as it is now. A sampler's own rank wins over the process's rank."""
    dataset, outer = loader.dataset, torch_private.index_sampler_of(loader)
    batcher = outer if isinstance(outer, BatchSampler) else loader
    is_stream, (rank, world_size) = isinstance(dataset, IterableDataset), rank_and_size()
    sampler = unbatched(outer)
    if (seekable := as_seekable(sampler)) is not None:
        rank, world_size = seekable.rank, seekable.world_size
    elif isinstance(sampler, DistributedSampler):
        rank, world_size = (
            getattr(sampler, "rank", rank),
            getattr(sampler, "num_replicas", world_size),
        )
    size = getattr(batcher, "batch_size", None)
    return LoaderSetup(
        length=None if is_stream else length_of(dataset),
        store=store_id(dataset),
        sampler=type(sampler).__name__,
        batch_size=int(size) if isinstance(size, int | np.integer) else None,
        drop_last=bool(getattr(batcher, "drop_last", False)),
        seeding=seeding_of(dataset, options),
        streams=loader.num_workers if is_stream else None,
        in_order=bool(getattr(loader, "in_order", True)),
        sharding={} if seekable is None else seekable._settings(),
        rank=int(rank),
        world_size=int(world_size),
    )


@dataclass(frozen=True)
class State:
    """Everything that a loader needs in order to resume. `to_dict` gives the form that users see.

    `passes`, `trail` and `habit` are older words, kept because saved states and pickles hold them.
    """

    setup: LoaderSetup
    epoch: int  # the epoch that the next iter() continues or starts
    passes: int  # how often iter() has been called
    now: SamplerConditions  # the generators and epoch counters at the time of the save
    mid_epoch: bool = False
    position: Position = dataclasses.field(default_factory=Position)
    # How to bring the sampler back. Between epochs this is the last epoch's record if the sampler
    # has its own state, and otherwise None.
    trail: SamplerRecord | None = None
    # The base seed, and the number of the iter() call that began the epoch. Between epochs it is
    # saved only if the workers keep their base seed.
    seed: tuple[int, int] | None = None
    habit: SeedPolicy | None = None  # how the saved run drew its base seeds
    shared_seed: int | None = None  # the seed with which a DataPipe shuffles on all ranks
    sampler_is_random: bool = False  # it has used a generator, or has its own state
    obstacle: str = ""  # why the state cannot be resumed exactly, or "" if it can
    # The framework fetches one batch ahead, so asking for a batch does not mean using it.
    looks_ahead: bool = False
    data: DataIdentity | None = None  # States of release 0.1.0 lack this field and the next.
    place: dict[str, Any] | None = None  # that of the trainer's copy of an IterableDataset

    @property
    def loses_draws(self) -> bool:
        """Whether generators that seeding="worker" does not save had been drawn from."""
        if self.setup["seeding"] != "worker" or self.setup["streams"] is not None or not self.seed:
            return False
        return bool(self.position.taken or (self.habit and self.habit.keeps_seed))

    def to_dict(self) -> dict[str, Any]:
        """Encode the state as plain values. `state_checks.decode_and_check_state` reverses this."""
        details = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        position = self.position
        details["position"] = (
            position.done,
            sorted(position.ahead),
            position.bookmarks,
            position.turn,
        )
        return {
            "version": STATE_VERSION,
            "epoch": self.epoch,
            "batches": position.taken,
            "details": base64.b64encode(serialize(details)).decode(),
        }


def state_of(
    current: EpochRun, start: State, lightning: LightningProgress, needs_history: bool
) -> State:
    """Return the state after the last batch that the loop took from `current`.

    `start` supplies the fields that do not depend on the epoch. If an exact resume is impossible,
    the state records the obstacle and nothing is raised, because the run may never be resumed.
    `needs_history` is that of an IterableDataset's `DatasetPlace`.
    """
    index_stream, position = current.index_stream, current.position
    stream = current.in_process_stream() if current.in_process_stream else None
    keeps_seed = current.seed_policy.keeps_seed
    if lightning.looks_ahead and not lightning.epoch_is_over:
        position = position.without_last_batch()
    is_over = position.finished or lightning.epoch_is_over
    if is_over:
        # Only copies of an IterableDataset that live on into the next epoch have a position.
        lives_on = keeps_seed if current.has_workers else needs_history
        position = Position(position.done, bookmarks=current.next_stream_positions() * lives_on)
    elif (
        stream
        and stream.has_state
        and position.bookmarks[0].batches_since
        and not (stream.has_run_out or current.failed or lightning.looks_ahead)
    ):
        # The dataset's last state is some batches old. It is in this process, so ask it for a new
        # one.
        position.bookmarks[0] = StreamPosition(stream.save())
    # A dataset whose state could not be saved has left the reason, as a string, in its place.
    states = [deserialize(one.state) for one in position.bookmarks if one.state]
    unsaved = next(
        (state for state in states if isinstance(state, str)), index_stream.snapshots.obstacle
    )
    if unsaved:
        warn(f"this state cannot be resumed exactly: {unsaved}.")
    sampler_record = index_stream.sampler_record(position.done)
    state = replace(
        start,
        epoch=current.epoch,
        mid_epoch=True,
        position=position,
        trail=sampler_record,
        seed=current.seed[:2],
        shared_seed=current.shared_seed,
        habit=current.seed_policy,
        sampler_is_random=index_stream.parts.is_random or sampler_record["anchor"] is not None,
        obstacle=unsaved or position.obstacle,
        looks_ahead=lightning.looks_ahead,
    )
    if not is_over:
        return state
    return replace(
        state,
        epoch=state.epoch + 1,
        mid_epoch=False,
        position=Position(bookmarks=position.bookmarks),
        trail=sampler_record if sampler_record["anchor"] else None,
        seed=state.seed if keeps_seed else None,
    )
