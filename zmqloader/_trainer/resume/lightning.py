"""What Lightning's fit loop knows, and does not tell a loader that it saves or restores.

It is read from the caller's frames. If Lightning changes, these answer as if it were not there.
"""

import math
import sys
from contextlib import suppress
from typing import Any, NamedTuple

_MAX_FRAMES = 12


class LightningProgress(NamedTuple):
    epoch_is_over: bool = False  # it counts batches, so it never reaches the iterator's end
    looks_ahead: bool = False  # by one batch, as it does when the loader has no length


def lightning_progress() -> LightningProgress:
    with suppress(AttributeError):
        loop = _lightning_caller("on_save_checkpoint")
        epochs, fetcher = loop.epoch_progress.total, loop._data_fetcher  # None after fit()
        over = loop.epoch_loop._num_ready_batches_reached() or 0 < epochs.ready <= epochs.processed
        looks_ahead = getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None
        return LightningProgress(bool(over), bool(looks_ahead))
    return LightningProgress()


def state_skipped_by_lightning(loader: Any) -> Any:
    """Lightning loads no state from the end of an epoch, and so would repeat the first's order."""
    with suppress(AttributeError, ValueError):
        loop = _lightning_caller("setup_data")
        if loop._last_train_dl_reload_epoch == -math.inf:  # later loaders are not the saved ones
            savers = [one for one in loop._combined_loader.flattened if hasattr(one, "state_dict")]
            pairs = list(zip(savers, loop._combined_loader_states_to_load, strict=True))
            return next((state for saver, state in pairs if saver is loader), None)
    return None


def _lightning_caller(method: str) -> Any:
    frame: Any = sys._getframe(1)
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == method and "lightning" in frame.f_globals.get("__name__", ""):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
