"""What `state_dict` returns, how it is made, and the checks that it must pass to be loaded."""

import base64
import binascii
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from zmqloader._base import torch_private
from zmqloader._base.errors import ZmqLoaderError, warn
from zmqloader._fetch.job import StreamPosition
from zmqloader._store.records import DamagedRecord, deserialize, serialize
from zmqloader._trainer.resume.epoch_run import EpochRun, Position, SeedPolicy
from zmqloader._trainer.resume.index_stream import SamplerRecord
from zmqloader._trainer.resume.lightning import LoopView
from zmqloader._trainer.resume.sampler_state import Conditions, SamplerParts
from zmqloader._trainer.sampler.ranks import rank_and_size
from zmqloader._trainer.sampler.seekable import as_seekable
from zmqloader._trainer.settings import Options, length_of, seeding_of, unbatched

STATE_VERSION = 1
_OWN_SEEDS = "under seeding='worker' each worker has random states of its own, which are not saved"


class Setup(TypedDict):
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


def setup_of(loader: Any, options: Options) -> Setup:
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
    return Setup(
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
    setup: Setup
    epoch: int  # that the next iter() goes on with, or starts
    passes: int  # calls of iter() so far
    now: Conditions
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

    @classmethod
    def from_dict(cls, state: Any) -> "State":
        if not isinstance(state, Mapping) or not {"version", "details"} <= state.keys():
            raise ZmqLoaderError("this is not what a ZmqLoader's state_dict() returns")
        if state["version"] != STATE_VERSION:
            raise ZmqLoaderError(
                f"the state has version {state['version']}, and this zmqloader reads version "
                f"{STATE_VERSION}. Upgrade zmqloader."
            )
        try:
            details = deserialize(base64.b64decode(state["details"]))
        except (DamagedRecord, binascii.Error, TypeError, ValueError):
            raise ZmqLoaderError("the loader's state is damaged") from None
        done, ahead, bookmarks, turn = details.pop("position")
        position = Position(
            done, set(ahead), False, list(map(StreamPosition._make, bookmarks)), turn
        )
        if (state.get("epoch"), state.get("batches")) != (details["epoch"], done + len(ahead)):
            raise ZmqLoaderError("the state's epoch and batches are for reading, and were changed")
        details["habit"] = details["habit"] and SeedPolicy._make(details["habit"])
        known = {field.name for field in dataclasses.fields(cls)}
        return cls(position=position, **{k: v for k, v in details.items() if k in known})

    def fitted(self, setup: Setup, parts: SamplerParts) -> "State":
        """Within an epoch a misfit is an error. Between two no sample can be lost, so it warns."""
        misfit = self.obstacle or self._difference(setup, parts) or self._rank_trouble(setup, parts)
        if not misfit:
            return self if setup["rank"] == self.setup["rank"] else self._taken_over(setup)
        if self.mid_epoch:
            raise ZmqLoaderError(
                f"cannot resume epoch {self.epoch} exactly after {self.position.done} batches: "
                f"{misfit}. Without this state the loader starts an epoch from its beginning."
            )
        warn(
            f"the loader goes on with epoch {self.epoch}, but not with the very batches of the "
            f"first run: {misfit}."
        )
        now = self.now
        if setup["rank"] != self.setup["rank"] or setup["sampler"] != self.setup["sampler"]:
            now = {"generators": {}, "epochs": now["epochs"]}  # or all ranks might draw alike
        return State(setup, self.epoch, self.passes, now)

    def _taken_over(self, setup: Setup) -> "State":
        """Without what holds for another rank's indices alone."""
        trail = self.trail
        if trail is not None:
            has_indices = self.mid_epoch and not self.position.done  # in the first anchor
            trail = {
                **trail,
                "fingerprints": [],
                "anchor": None if has_indices else trail["anchor"],
            }
        return dataclasses.replace(self, setup=setup, trail=trail)

    def _difference(self, setup: Setup, parts: SamplerParts) -> str:
        shard = self.trail["shard"] if self.trail and self.mid_epoch else None
        elastic = shard is not None and not self.position.ahead
        free = {"rank", "in_order", "sharding"}
        if elastic or not (self.position.bookmarks or (self.trail and self.trail["drawn"])):
            free |= {"world_size", "batch_size", "drop_last", "streams"}
        before: dict[str, Any] = {k: v for k, v in self.setup.items() if k not in free}
        before |= self.setup["sharding"]
        after = {**setup, **setup["sharding"]}
        for key, value in before.items():
            if after.get(key) != value:
                name = _NAMES.get(key, key)
                return f"{name} was {value!r} and is now {after.get(key)!r}{_REMEDIES.get(key, '')}"
        if lost := sorted(self.now["generators"].keys() - parts.owned.keys() - parts.shared.keys()):
            return f"the random generator {lost[0]} is no longer there"
        return ""

    def _rank_trouble(self, setup: Setup, parts: SamplerParts) -> str:
        if self.setup["rank"] == setup["rank"]:
            return ""
        if self.position.bookmarks:
            reason = "each rank's IterableDataset has a place of its own"
        elif self.mid_epoch and not self.setup["in_order"]:
            reason = "with in_order=False each rank has taken other batches"
        elif parts.distributed is None and self.sampler_is_random:
            reason = "all ranks' samplers would draw the same indices"
        else:
            return ""
        return (
            f"the state is rank {self.setup['rank']}'s, this is rank {setup['rank']}, and "
            f"{reason}. Save and load each rank's own state"
        )


_NAMES = {
    "length": "the dataset's length",
    "store": "the store's content id",
    "sampler": "the sampler",
    "streams": "num_workers",
    "world_size": "the world size",
}
_REMEDIES = {
    **dict.fromkeys(["world_size", "batch_size"], ", which only a ShardSampler can follow"),
    "streams": ", and each worker has a place of its own in an IterableDataset",
}


def state_of(current: EpochRun, start: State, view: LoopView) -> State:
    """`start` has what does not depend on the pass."""
    stream, position, setup = current.stream, current.position, start.setup
    live = current.live() if current.live else None
    if view.looks_ahead and not view.epoch_is_over:
        position = position.before_last()
    elif live and position.bookmarks[0].batches_since and not (live.has_run_out or current.failed):
        position.bookmarks[0] = StreamPosition(live.save())
    states = [deserialize(bookmark.state) for bookmark in position.bookmarks if bookmark.state]
    unsaved = next((state for state in states if isinstance(state, str)), stream.snapshots.obstacle)
    if unsaved:
        warn(f"this state cannot be resumed exactly: {unsaved}.")
    trail = stream.trail(position.done)
    state = replace(
        start,
        epoch=current.epoch,
        mid_epoch=True,
        position=position,
        trail=trail,
        seed=current.seed[:2],
        shared_seed=current.shared_seed,
        habit=current.habit,
        sampler_is_random=stream.parts.is_random or trail["anchor"] is not None,
        obstacle=unsaved or position.obstacle,
        looks_ahead=view.looks_ahead,
    )
    if position.finished or view.epoch_is_over:
        return _between_epochs(state, current.habit.keeps_seed, stream.snapshots.obstacle)
    if setup["seeding"] == "worker" and not position.bookmarks:
        return replace(state, obstacle=_OWN_SEEDS)
    if not setup["in_order"] and (setup["streams"] or 0) > 1:
        return replace(state, obstacle="with in_order=False the order is by chance")
    return state


def _between_epochs(state: State, persistent: bool, obstacle: str) -> State:
    bookmarks = []
    if persistent or state.setup["streams"] == 0:
        bookmarks = state.position.next_stream_positions()
    if state.obstacle or not any(map(any, bookmarks)):
        bookmarks = []
        obstacle = _OWN_SEEDS if persistent and state.setup["seeding"] == "worker" else obstacle
    return replace(
        state,
        epoch=state.epoch + 1,
        mid_epoch=False,
        position=Position(bookmarks=bookmarks),
        trail=state.trail if state.trail and state.trail["anchor"] else None,
        seed=state.seed if persistent else None,
        obstacle=obstacle,
    )
