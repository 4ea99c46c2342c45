"""Finds out what Lightning's fit loop knows, but does not tell a loader that it saves or loads.

The functions here find the fit loop among the calling frames and read its private attributes. If
Lightning changes those, they answer as if Lightning were not in use.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    would repeat the order of the first epoch.
    """
    with suppress(AttributeError, ValueError):
        loop = _lightning_caller("setup_data")
        if loop._last_train_dl_reload_epoch == -math.inf:  # later loaders are not the saved ones
            savers = [one for one in loop._combined_loader.flattened if hasattr(one, "state_dict")]
            pairs = list(zip(savers, loop._combined_loader_states_to_load, strict=True))
            return next((state for saver, state in pairs if saver is loader), None)
    return None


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
