"""Saves and restores the trainer's own copy of an IterableDataset.

A new worker starts from that copy, and a loader without workers reads it. So its place decides
where a stream starts for as long as the stream has given no batch.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from zmqloader._codec.pickling import global_generators
from zmqloader._fetch.generators import find_generators, restored, set_states, states_of
from zmqloader._fetch.job import Job
from zmqloader._fetch.progress import Progress
from zmqloader._fetch.stream.dataset_place import DatasetPlace
from zmqloader._fetch.stream.reader import Stream
from zmqloader._trainer.resume.epoch_run import EpochRun
from zmqloader._trainer.resume.state import State


def save_trainer_copy(place: DatasetPlace, collate_fn: Any = None) -> dict[str, Any]:
    """Return the value for `State.place`."""
    return {**place.save(), "generators": states_of(_generators(place.dataset, collate_fn))}


def with_trainer_copy(
    state: State, current: EpochRun, place: DatasetPlace, may_be_remade: bool
) -> State:
    """Return a state of the epoch `current`, with its `place` filled in.

    `may_be_remade` says that a framework may make the next epoch's dataset before it loads a state.
    """
    if not state.mid_epoch and current.has_workers:
        # Only the user changes this copy, so the next run is left to seed it for its epoch.
        return state if may_be_remade else replace(state, place={**place.save(), "carried": {}})
    if not state.mid_epoch:
        return replace(state, place=save_trainer_copy(place, current.collate_fn))
    if not current.has_workers:  # The copy is being read, and its position says the rest.
        return replace(state, place={"hugging_face": place.hugging_face.save()})
    known = current.unchanging
    known.place = known.place or save_trainer_copy(place, current.collate_fn)
    return replace(state, place=known.place)


def restore_trainer_copy(place: DatasetPlace, state: State) -> None:
    """Put the dataset where it was when `state` was saved.

    This is done as the state is loaded, so that a later `set_epoch` on the dataset has its effect.
    """
    if state.place is None:
        return
    parts = place.dataset, *place.hugging_face.by_path.values()
    epochs = [] if state.mid_epoch else [(part, _epoch_of(part)) for part in parts]
    place.carried.undo()
    if is_placed_on_loading(state):
        size, drop_last = state.setup["batch_size"], state.setup["drop_last"]
        job = Job(place.dataset, True, True, size, drop_last, None, None, "worker", False, None, 1)
        stream = Stream(job, Progress(), None)
        stream.place = place
        make_batch = partial(stream.next_samples, lambda one: one)
        for position in state.position.bookmarks:
            stream.repeat_earlier_epochs(position, state.place, make_batch)
        if not place.needs_history:
            with restored(global_generators().values()):
                stream.make_late_generators(state.place.get("generators", {}), make_batch)
    place.load(state.place)
    set_states(_generators(place.dataset, None), state.place.get("generators", {}))
    for part, epoch in epochs:
        if epoch > _epoch_of(part):  # The user has set the next epoch already.
            part.set_epoch(epoch)


def restore_collate_fn(job: Job, place: Mapping[str, Any]) -> None:
    """Restore the generators of `collate_fn`, which is not known while a state is loaded."""
    saved = place.get("generators", {})
    if states := {path: one for path, one in saved.items() if path.startswith("[collate_fn]")}:
        set_states(_generators(job.dataset, job.collate_fn), states)


def is_placed_on_loading(state: State) -> bool:
    """Return True if `restore_trainer_copy` leaves nothing for the next `iter()` to read past."""
    return state.place is not None and state.setup["streams"] == 0 and not state.mid_epoch


def _epoch_of(dataset: Any) -> int:
    """Return the number that the dataset's `set_epoch` was last given, or -1 if that is unknown."""
    epoch = getattr(dataset, "epoch", None) if hasattr(type(dataset), "set_epoch") else None
    return epoch if isinstance(epoch, int) else -1


def _generators(dataset: Any, collate_fn: Any) -> dict[str, Any]:
    return find_generators({"dataset": dataset, "collate_fn": collate_fn})
