"""Makes torchdata's StatefulDataLoader use zmqloader's workers and states.

Its own `__iter__` stays, and so do its samplers, so it gives the batches that it would have given.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from zmqloader._base.errors import warn
from zmqloader._fetch.stream.reader import is_stateful
from zmqloader._trainer.install import has_own_options, is_ours, make_iterator, options_of
from zmqloader._trainer.iterator import BatchIterator
from zmqloader._trainer.loader import as_zmqloader
from zmqloader._trainer.resources import Resources


def is_served(loader: Any) -> bool:
    """Return True if zmqloader makes this StatefulDataLoader's batches.

    torchdata saves each worker's copy of a map-style dataset that has a state, and we do not.
    """
    if has_own_options(loader):
        return True
    is_stream = isinstance(loader.dataset, IterableDataset)
    return is_ours(loader) and (is_stream or not is_stateful(loader.dataset))


def is_torchdatas(state: Any) -> bool:
    """Return True for a state that torchdata itself wrote, with workers or without."""
    return isinstance(state, Mapping) and bool(state.keys() & {"_snapshot", "_num_yielded"})


def patch(module: Any) -> None:
    """Replace three methods of StatefulDataLoader. They act as before where it is not served."""
    kind = module.StatefulDataLoader
    their_iterator, their_save, their_load = (
        kind._get_iterator, kind.state_dict, kind.load_state_dict,
    )  # fmt: skip

    def get_iterator(self: Any) -> Any:
        if is_served(self) and self.next_iter_state is None:
            iterator = make_iterator(self)
            iterator._finished = False  # Otherwise torchdata's `__iter__` asks for another.
            return iterator
        if is_served(self):
            warn(
                "torchdata wrote this state, so its own workers resume from it, on this machine "
                "and with shared memory. zmqloader takes over when new workers are next started."
            )
        elif is_ours(self):
            warn(
                f"{type(self.dataset).__name__} is a map-style dataset with state_dict(), which "
                "only torchdata's own workers save. zmqloader leaves this loader to them."
            )
        else:
            make_iterator(self)  # It gives None, and warns if this loader misses the pools.
        return their_iterator(self)

    @functools.wraps(their_save)
    def state_dict(self: Any) -> Any:
        has_their_iterator = not isinstance(self._iterator, BatchIterator | None)
        if not is_served(self) or has_their_iterator or self.next_iter_state is not None:
            return their_save(self)
        if _starts_at_save(self):
            self._iterator, self._initial_iter_for_state_dict = self._get_iterator(), True
        return as_zmqloader(self).state_dict()

    @functools.wraps(their_load)
    def load_state_dict(self: Any, state_dict: Any) -> None:
        if is_served(self) and state_dict and not is_torchdatas(state_dict):
            as_zmqloader(self).load_state_dict(state_dict)
            self.next_iter_state, state_dict = None, {}
        elif is_torchdatas(state_dict):
            Resources.of(self).history.loaded_state = None
        their_load(self, state_dict)

    kind._get_iterator, kind.state_dict, kind.load_state_dict = (
        get_iterator, state_dict, load_state_dict,
    )  # fmt: skip


def _starts_at_save(loader: Any) -> bool:
    """Return True if a state that is saved now must start the first epoch, as in torchdata.

    That decides when the base seed is drawn, and so which batches come.
    """
    history = Resources.of(loader).history
    is_new = history.current is None and history.loaded_state is None
    return is_new and not has_own_options(loader) and options_of(loader).seeding == "worker"
