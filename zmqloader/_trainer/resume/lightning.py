"""Finds out what Lightning's fit loop knows, but does not tell a loader that it saves or loads.

The functions here find the fit loop among the calling frames and read its private attributes. If
Lightning changes those, they answer as if Lightning were not in use.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

# The fit loop is looked for only this far up the stack, so add no calls between it and here.
_MAX_FRAMES = 12


class LightningProgress(NamedTuple):
    """What Lightning knows about the epoch that it saves. The defaults apply without Lightning."""

    epoch_is_over: bool = False  # Lightning counts batches, so it never reaches the iterator's end
    looks_ahead: bool = False  # it fetches one batch ahead, as it does if the loader has no length


def lightning_progress() -> LightningProgress:
    """Return the fit loop's progress, if it is Lightning that is saving the loader."""
    with suppress(AttributeError):
        loop = _lightning_caller("on_save_checkpoint")
        epochs, fetcher = loop.epoch_progress.total, loop._data_fetcher  # None after fit()
        over = loop.epoch_loop._num_ready_batches_reached() or 0 < epochs.ready <= epochs.processed
        looks_ahead = getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None
        return LightningProgress(bool(over), bool(looks_ahead))
    return LightningProgress()


def state_skipped_by_lightning(loader: Any) -> Any:
    """Return the loader's state from Lightning's checkpoint, if Lightning has not loaded it.

    Lightning loads no state that was saved at the end of an epoch. Without that state, the loader
    would repeat the order of the first epoch. If Lightning has yet to restore its checkpoint, this
    arranges for the state to be loaded when the fit loop starts.
    """
    with suppress(AttributeError, ValueError):
        loop = _lightning_caller("setup_data")
        is_first = loop._last_train_dl_reload_epoch == -math.inf  # later ones were not saved
        states = loop._combined_loader_states_to_load
        loop.run, loop.advance = partial(_run_with_states, loop), partial(_run_counted_epoch, loop)
        if is_first and _has_trained(loop):
            loop._zmqloader_used_states = states
            return next((state for saver, state in _with_savers(loop) if saver is loader), None)
    return None


def _run_with_states(loop: Any) -> Any:
    """Run the fit loop, after loading any states that it has restored since it made its iterator.

    `trainer.estimated_stepping_batches`, for one, makes that iterator before the restore. Lightning
    would then keep the iterator, and never load the states.
    """
    loop.setup_data()
    states = loop._combined_loader_states_to_load
    is_new = states is not getattr(loop, "_zmqloader_used_states", None)
    loop._zmqloader_used_states = states
    if states and is_new and _has_trained(loop) and loop._combined_loader is not None:
        loop._load_combined_loader_states()  # This skips states from the end of an epoch.
        with suppress(ValueError):
            for saver, state in _with_savers(loop):
                if isinstance(state, Mapping) and {"version", "details"} <= state.keys():
                    saver.load_state_dict(state)
        iter(loop._data_fetcher)
    return type(loop).run(loop)


def _run_counted_epoch(loop: Any) -> Any:
    """Run one epoch, and make sure that Lightning counts it as begun.

    After a resume from an epoch's last step, Lightning does not count the next epoch's start. From
    then on it would take each checkpoint from inside an epoch for one from between two epochs.
    """
    with suppress(AttributeError):
        for epochs in loop.epoch_progress.total, loop.epoch_progress.current:
            if epochs.ready <= epochs.processed:
                epochs.ready = epochs.started = epochs.processed + 1
    return type(loop).advance(loop)


def _has_trained(loop: Any) -> bool:
    """Return False for the states that the Tuner saves and restores before any training."""
    return bool(loop.epoch_progress.total.ready)


def _with_savers(loop: Any) -> list[tuple[Any, Any]]:
    """Pair each loader with its state. Raise ValueError unless each has one that is not loaded."""
    savers = [one for one in loop._combined_loader.flattened if hasattr(one, "state_dict")]
    return list(zip(savers, loop._combined_loader_states_to_load, strict=True))


def _lightning_caller(method: str) -> Any:
    """Return `self` of the Lightning method of that name among the callers, or None."""
    frame: Any = sys._getframe(1)
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == method and "lightning" in frame.f_globals.get("__name__", ""):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


@contextmanager
def arguments_not_recorded(loader: Any) -> Iterator[None]:
    """Drop what Lightning records of the arguments that DataLoader's `__init__` gets in the block.

    Lightning rebuilds a loader from the arguments of the first `__init__` that it has wrapped. If
    ZmqLoader is imported inside a hook, that is DataLoader's, whose arguments lack our options.
    """
    before = set(vars(loader))
    yield
    for name in vars(loader).keys() - before:
        if name.startswith("__pl_saved"):
            del vars(loader)[name]
