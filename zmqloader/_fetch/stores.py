"""Finds the stores behind a dataset's indices, to tell them what is about to be read.

It looks through Subset and ConcatDataset. Any other dataset that holds one of the same length is
taken to pass its indices on. If it does not, bytes are fetched in vain, but no batch changes.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from zmqloader._store.read_ahead import RemoteStore

Indices: TypeAlias = NDArray[np.int64]
# It yields each StoreDataset that holds any of these indices, with its own indices for them.
_Locate: TypeAlias = Callable[[Indices], Iterable[tuple[Any, Indices]]]

_MOST_ITEMS = 16  # A longer list in a dataset is not searched.


class StoreMap:
    """Maps a dataset's indices to its stores. Prefetching raises nothing, as reading will."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._stores: list[Any] = []
        self._locate: _Locate | None = None
        if "zmqloader._dataset" in sys.modules:
            with suppress(Exception):
                self._locate = self._locator(dataset, ())

    @property
    def has_stores(self) -> bool:
        return self._locate is not None

    def remote_stores(self, sample_bytes: float = 0) -> dict[int, RemoteStore]:
        """Return the stores that lie on a server, by the id of the StoreDataset of each.

        With `sample_bytes` from a pool's report, all count as such.
        """
        found = {id(store): store._zmqloader_remote(sample_bytes) for store in self._stores}
        return {key: remote for key, remote in found.items() if remote}

    def locate(self, indices: Any) -> Iterable[tuple[Any, Indices]]:
        return self._locate(np.asarray(indices, np.int64)) if self._locate else ()

    def before_batch(self, indices: Any, block_size: int, is_planned: bool) -> None:
        """Start to fetch the records of a batch."""
        with suppress(Exception):
            for store, own in self.locate(indices):
                size = block_size if store is self._dataset else 1
                store._zmqloader_reader().before_batch(own.tolist(), size, is_planned)

    def later(self, runs: Sequence[int]) -> None:
        """Start to fetch runs of samples, which are given as start, stop, start, stop and so on."""
        with suppress(Exception):
            # Opening a part takes a round trip, so all that are needed are opened at once.
            for store, own in self.locate(runs[::2]):
                store._zmqloader_reader().store.prefetch_parts(own.tolist())
            for start, stop in zip(runs[::2], runs[1::2], strict=True):
                for store, own in self.locate(np.arange(start, stop)):
                    store._zmqloader_reader().later(own)

    def _locator(self, dataset: Any, outer: tuple[int, ...]) -> _Locate | None:
        """Return the function for a dataset, or None if it has no store."""
        kind, data = type(dataset), sys.modules.get("torch.utils.data")
        if hasattr(kind, "_zmqloader_reader"):
            self._stores.append(dataset)
            return partial(_in_store, dataset)
        if id(dataset) in outer or (outer and not (data and issubclass(kind, data.Dataset))):
            return None
        locator = partial(self._locator, outer=(*outer, id(dataset)))
        if data and issubclass(kind, data.Subset):
            inner = locator(dataset.dataset)
            return inner and partial(_in_subset, dataset, inner)
        if data and issubclass(kind, data.ConcatDataset):
            parts, starts = list(map(locator, dataset.datasets)), [0, *dataset.cumulative_sizes]
            return partial(_in_concat, np.array(starts), parts) if any(parts) else None
        found = [
            inner
            for held in _held_by(dataset)
            if (inner := locator(held)) and len(held) == len(dataset)
        ]
        return partial(_in_each, found) if found else None


def _held_by(dataset: Any) -> Iterator[Any]:
    for value in vars(dataset).values() if type(dataset).__dictoffset__ else ():
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            yield from value.values() if type(value) is dict else value
        else:
            yield value


def _in_store(store: Any, indices: Indices) -> Iterator[tuple[Any, Indices]]:
    yield store, indices % store._manifest.count


def _in_subset(subset: Any, inner: _Locate, indices: Indices) -> Iterable[tuple[Any, Indices]]:
    chosen = subset.indices
    if isinstance(chosen, Sequence):
        return inner(np.array([chosen[index] for index in indices.tolist()], np.int64))
    return inner(np.asarray(chosen, np.int64)[indices])


def _in_concat(
    starts: Indices, parts: list[_Locate | None], indices: Indices
) -> Iterator[tuple[Any, Indices]]:
    indices = indices % starts[-1]
    owners = np.searchsorted(starts, indices, "right") - 1
    for owner in np.unique(owners).tolist():
        if inner := parts[owner]:
            yield from inner(indices[owners == owner] - starts[owner])


def _in_each(inners: list[_Locate], indices: Indices) -> Iterator[tuple[Any, Indices]]:
    for inner in inners:
        yield from inner(indices)
