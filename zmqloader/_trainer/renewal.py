"""Replaces persistent workers once a setting that they were started with has been assigned anew."""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from zmqloader._fetch.object_graph import find_objects
from zmqloader._trainer.iterator import BatchIterator
from zmqloader._trainer.resources import Resources
from zmqloader._trainer.settings import AutoWorkers, Options

# DataLoader's own arguments that it lets a user assign later.
ASSIGNABLE = (
    "num_workers", "collate_fn", "worker_init_fn", "prefetch_factor", "multiprocessing_context",
    "generator", "in_order", "pin_memory", "timeout",
)  # fmt: skip
_READ_EACH_EPOCH = "pin_memory", "timeout"


class RenewingIterator(BatchIterator):
    """An iterator that starts each epoch with the loader's settings as they are then."""

    def __init__(self, loader: DataLoader[Any], options_of: Callable[[Any], Options]) -> None:
        self._options_of, options = options_of, options_of(loader)
        self._started_with = _settings_of_workers(loader, options)
        Resources.of(loader).renew_engines(self._started_with)
        super().__init__(loader, options)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        options = self._options_of(loader)
        if _settings_of_workers(loader, options) == self._started_with:
            super()._reset(loader, first_iter)
        else:
            self._shutdown_workers()
            RenewingIterator.__init__(self, loader, self._options_of)


def _settings_of_workers(loader: Any, options: Options) -> list[Any] | None:
    """Return what persistent workers keep from their start, or None if they do not persist."""
    if not (loader.persistent_workers or options.pool_persistent):
        return None
    arguments = [getattr(loader, name, None) for name in ASSIGNABLE if name not in _READ_EACH_EPOCH]
    is_auto = isinstance(loader.num_workers, AutoWorkers)
    return [options, arguments, is_auto, _transforms_of_stores(loader.dataset)]


def _transforms_of_stores(dataset: Any) -> list[Any]:
    if "zmqloader._dataset" not in sys.modules:
        return []
    stores = find_objects({"dataset": dataset}, lambda one: hasattr(type(one), "_zmqloader_batch"))
    return [getattr(store, "transform", None) for store in stores.values()]
