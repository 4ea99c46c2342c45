"""Checks a saved state before a loader accepts it.

`decode_and_check_state` checks the dict itself, and `check_state_fits` compares it with the loader.
Two more checks have to wait for the next `iter()`: `History.state_to_resume` notices a call to
`set_epoch`, and `IndexStream.resume` notices a sampler that gives other indices than before.
"""

import base64
import binascii
import dataclasses
from collections.abc import Mapping
from typing import Any

from zmqloader._base.errors import ZmqLoaderError, warn
from zmqloader._fetch.job import StreamPosition
from zmqloader._store.records import DamagedRecord, deserialize
from zmqloader._trainer.resume.data_identity import DataIdentity, data_mismatch
from zmqloader._trainer.resume.epoch_run import Position, SeedPolicy
from zmqloader._trainer.resume.sampler_state import SamplerParts
from zmqloader._trainer.resume.state import STATE_VERSION, LoaderSetup, State

# What an error calls each key of a LoaderSetup, and what it adds when that key has changed.
_NAMES = {
    "length": "the dataset's length",
    "store": "the store's content id",
    "sampler": "the sampler",
    "streams": "num_workers",
    "world_size": "the world size",
}
_REMEDIES = {
    **dict.fromkeys(["world_size", "batch_size"], ", which only a ShardSampler can follow"),
    "streams": ", and each worker has its own position in an IterableDataset",
}


def decode_and_check_state(state: Any) -> State:
    """Reverse `State.to_dict`. Raise if the dict is no state of our version, damaged or edited."""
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
    done, ahead, stream_positions, next_worker = details.pop("position")
    position = Position(
        done, set(ahead), False, [StreamPosition(*one) for one in stream_positions], next_worker
    )
    if (state.get("epoch"), state.get("batches")) != (details["epoch"], done + len(ahead)):
        raise ZmqLoaderError("the state's epoch or batches were changed, but they are read-only")
    details["habit"] = details["habit"] and SeedPolicy._make(details["habit"])
    # A later release may add fields without raising the version, so unknown ones are ignored.
    known = {field.name for field in dataclasses.fields(State)}
    return State(position=position, **{k: v for k, v in details.items() if k in known})


def check_state_fits(
    state: State, setup: LoaderSetup, parts: SamplerParts, data: DataIdentity
) -> State:
    """Compare a state with the loader, and return as much of it as the loader can use.

    In the middle of an epoch, a mismatch is an error. Between epochs no sample can be lost, so a
    mismatch gives a warning, and only the counters and generators are kept.
    """
    mismatch = (
        state.obstacle
        or _setup_mismatch(state, setup, parts)
        or _rank_mismatch(state, setup, parts)
        or _data_mismatch(state, setup, parts, data)
    )
    if not mismatch:
        return (
            state if setup["rank"] == state.setup["rank"] else _for_another_rank(state, setup, data)
        )
    if state.mid_epoch:
        raise ZmqLoaderError(
            f"cannot resume epoch {state.epoch} exactly after {state.position.done} batches: "
            f"{mismatch}. Without this state the loader starts an epoch from its beginning."
        )
    warn(
        f"the loader goes on with epoch {state.epoch}, but not with the same batches as the "
        f"first run: {mismatch}."
    )
    now = state.now
    if setup["rank"] != state.setup["rank"] or setup["sampler"] != state.setup["sampler"]:
        # With the saved generators, all ranks might draw the same numbers.
        now = {"generators": {}, "epochs": now["epochs"]}
    return State(setup, state.epoch, state.passes, now, data=data)


def _setup_mismatch(state: State, setup: LoaderSetup, parts: SamplerParts) -> str:
    """Describe the first change to the loader that prevents an exact resume, or return ""."""
    seek_point = state.trail["shard"] if state.trail and state.mid_epoch else None
    # The rest of a seekable order can be divided anew, unless batches were taken out of order.
    can_redivide = seek_point is not None and not state.position.ahead
    # `_rank_mismatch` checks the rank, and "sharding" is compared key by key below.
    may_differ = {"rank", "in_order", "sharding"}
    if can_redivide or not (state.position.bookmarks or (state.trail and state.trail["drawn"])):
        may_differ |= {"world_size", "batch_size", "drop_last", "streams"}
    before: dict[str, Any] = {k: v for k, v in state.setup.items() if k not in may_differ}
    # A setting that an older release did not save was None then.
    before |= dict.fromkeys(setup["sharding"]) | state.setup["sharding"]
    after = {**setup, **setup["sharding"]}
    for key, value in before.items():
        if after.get(key) != value:
            name = _NAMES.get(key, key)
            return f"{name} was {value!r} and is now {after.get(key)!r}{_REMEDIES.get(key, '')}"
    if lost := sorted(
        state.now["generators"].keys()
        - parts.own_generators.keys()
        - parts.global_generators.keys()
    ):
        return f"the random generator {lost[0]} is no longer there"
    return ""


def _data_mismatch(
    state: State, setup: LoaderSetup, parts: SamplerParts, data: DataIdentity
) -> str:
    """Describe a change to the dataset's parts, or return ""."""
    # Unless the sampler divides the data among the ranks, each rank has a dataset of its own.
    is_other_share = state.setup["rank"] != setup["rank"] and parts.distributed is None
    return "" if state.data is None or is_other_share else data_mismatch(state.data, data)


def _rank_mismatch(state: State, setup: LoaderSetup, parts: SamplerParts) -> str:
    """Say why this rank cannot use a state that another rank saved, or return "" if it can."""
    if state.setup["rank"] == setup["rank"]:
        return ""
    if state.position.bookmarks:
        reason = "each rank's IterableDataset has its own position"
    elif state.mid_epoch and not state.setup["in_order"]:
        reason = "with in_order=False each rank has taken other batches"
    elif parts.distributed is None and state.sampler_is_random:
        reason = "all ranks' samplers would draw the same indices"
    else:
        return ""
    return (
        f"the state is rank {state.setup['rank']}'s, this is rank {setup['rank']}, and "
        f"{reason}. Save and load each rank's own state"
    )


def _for_another_rank(state: State, setup: LoaderSetup, data: DataIdentity) -> State:
    """Return the state without the parts that describe only the rank that saved it."""
    sampler_record = state.trail
    if sampler_record is not None:
        # The key "anchor" holds a snapshot of the sampler. If the loop has taken no batch yet, that
        # snapshot includes the indices of the saving rank's first batch, so it must be dropped.
        has_indices = state.mid_epoch and not state.position.done
        sampler_record = {
            **sampler_record,
            "fingerprints": [],
            "anchor": None if has_indices else sampler_record["anchor"],
        }
    return dataclasses.replace(state, setup=setup, trail=sampler_record, data=data, place=None)
