"""What `state_dict` returns, how it is made, and the checks that it must pass to be loaded."""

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
from zmqloader._trainer.resume.epoch_run import EpochRun, Position, SeedPolicy
from zmqloader._trainer.resume.index_stream import SamplerRecord
from zmqloader._trainer.resume.lightning import LightningProgress
from zmqloader._trainer.resume.sampler_state import SamplerConditions
from zmqloader._trainer.sampler.ranks import rank_and_size
from zmqloader._trainer.sampler.seekable import as_seekable
from zmqloader._trainer.settings import Options, length_of, seeding_of, unbatched

STATE_VERSION = 1
_WORKER_SEEDING = (
    "under seeding='worker' each worker has random states of its own, which are not saved"
)


class LoaderSetup(TypedDict):
    """How the loader was made. The keys appear in errors."""

    length: int | None
    store: str | None
    sampler: str
    batch_size: int | None
    drop_last: bool
    seeding: str
    streams: int | None  # the workers, if each has a copy of an iterable dataset
    in_order: bool
    sharding: dict[str, Any]  # a ShardSampler's settings
    rank: int
    world_size: int


def setup_of(loader: Any, options: Options) -> LoaderSetup:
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
    manifest = (
        getattr(dataset, "_manifest", None) if hasattr(type(dataset), "_zmqloader_batch") else None
    )
    size = getattr(batcher, "batch_size", None)
    return LoaderSetup(
        length=None if is_stream else length_of(dataset),
        store=manifest and manifest.content_id,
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
    setup: LoaderSetup
    epoch: int  # that the next iter() goes on with, or starts
    passes: int  # calls of iter() so far
    now: SamplerConditions
    mid_epoch: bool = False
    position: Position = dataclasses.field(default_factory=Position)
    trail: SamplerRecord | None = (
        None  # between epochs, that of the last, if its sampler has a state
    )
    # The base seed and the number of the pass. Between epochs, only if the workers keep that seed.
    seed: tuple[int, int] | None = None
    habit: SeedPolicy | None = None
    shared_seed: int | None = None
    sampler_is_random: bool = False
    obstacle: str = ""  # to an exact resume
    looks_ahead: bool = False  # the framework, so that asking for one batch does not mean using it

    def to_dict(self) -> dict[str, Any]:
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
            "batches": position.done + len(position.ahead),
            "details": base64.b64encode(serialize(details)).decode(),
        }


def state_of(current: EpochRun, start: State, lightning: LightningProgress) -> State:
    """`start` has what does not depend on the pass."""
    index_stream, position, setup = current.index_stream, current.position, start.setup
    stream = current.in_process_stream() if current.in_process_stream else None
    if lightning.looks_ahead and not lightning.epoch_is_over:
        position = position.without_last_batch()
    elif (
        stream
        and position.bookmarks[0].batches_since
        and not (stream.has_run_out or current.failed)
    ):
        position.bookmarks[0] = StreamPosition(stream.save())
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
    if position.finished or lightning.epoch_is_over:
        return _between_epochs(
            state, current.seed_policy.keeps_seed, index_stream.snapshots.obstacle
        )
    if setup["seeding"] == "worker" and not position.bookmarks:
        return replace(state, obstacle=_WORKER_SEEDING)
    if not setup["in_order"] and (setup["streams"] or 0) > 1:
        return replace(state, obstacle="with in_order=False the order is by chance")
    return state


def _between_epochs(state: State, persistent: bool, obstacle: str) -> State:
    stream_positions = []
    if persistent or state.setup["streams"] == 0:
        stream_positions = state.position.next_stream_positions()
    if state.obstacle or not any(map(any, stream_positions)):
        stream_positions = []
        obstacle = (
            _WORKER_SEEDING if persistent and state.setup["seeding"] == "worker" else obstacle
        )
    return replace(
        state,
        epoch=state.epoch + 1,
        mid_epoch=False,
        position=Position(bookmarks=stream_positions),
        trail=state.trail if state.trail and state.trail["anchor"] else None,
        seed=state.seed if persistent else None,
        obstacle=obstacle,
    )
