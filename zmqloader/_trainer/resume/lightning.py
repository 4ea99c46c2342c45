"""What Lightning's fit loop knows, and does not tell a loader that it saves or restores.

It is read from the caller's frames. If Lightning changes, these answer as if it were not there.
"""

import math
import sys
from contextlib import suppress
from typing import Any, NamedTuple

_DEEPEST = 12


class LoopView(NamedTuple):
    epoch_is_over: bool = False  # it counts batches, so it never reaches the iterator's end
    looks_ahead: bool = False  # by one batch, as it does when the loader has no length


def view_of_caller() -> LoopView:
    with suppress(AttributeError):
        loop = _caller_in("on_save_checkpoint")
        epochs, fetcher = loop.epoch_progress.total, loop._data_fetcher  # None after fit()
        over = loop.epoch_loop._num_ready_batches_reached() or 0 < epochs.ready <= epochs.processed
        looks_ahead = getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None
        return LoopView(bool(over), bool(looks_ahead))
    return LoopView()


def withheld_state(loader: Any) -> Any:
    """Lightning loads no state from the end of an epoch, and so would repeat the first's order."""
    with suppress(AttributeError, ValueError):
        loop = _caller_in("setup_data")
        if loop._last_train_dl_reload_epoch == -math.inf:  # later loaders are not the saved ones
            savers = [one for one in loop._combined_loader.flattened if hasattr(one, "state_dict")]
            pairs = list(zip(savers, loop._combined_loader_states_to_load, strict=True))
            return next((state for saver, state in pairs if saver is loader), None)
    return None


def _caller_in(method: str) -> Any:
    frame: Any = sys._getframe(1)
    for _ in range(_DEEPEST):
        if frame is None:
            break
        if frame.f_code.co_name == method and "lightning" in frame.f_globals.get("__name__", ""):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
