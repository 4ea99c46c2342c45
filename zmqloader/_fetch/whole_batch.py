"""Makes a batch from a store's columns, which is many times quicker than collating small samples.

The result is that of loading each sample and collating them. Whenever that is in doubt, or anything
fails, this gives up before it has taken a random number, and the samples are loaded one by one.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from zmqloader._fetch.collate import Collator, has_custom_rules
from zmqloader._fetch.job import Job

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]
Indices: TypeAlias = NDArray[np.int64]


class Column(NamedTuple):
    """What one field holds in every sample. `kind` is as in the manifest."""

    kind: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Columns(Protocol):
    """What a dataset's `_zmqloader_columns()` returns, unless it returns None."""

    columns: dict[str, Column]  # after the decoders
    draws: list[Callable[[int], None]]  # Each takes one decoder's random numbers for some samples.

    def read(
        self, indices: Indices, allocate: Allocate, job: Job
    ) -> tuple[str, dict[str, NDArray[Any]]] | None:
        """Return the samples' form and their fields in order, or None to give up."""

    def decode(self, arrays: dict[str, NDArray[Any]], allocate: Allocate) -> None:
        """Replace the arrays that have decoders, once every sample has made its draws."""


class _Share(NamedTuple):
    """The samples of a batch that come from one store."""

    columns: Columns
    positions: Indices
    indices: Indices


class _GiveUp(Exception):
    """This batch must be made sample by sample."""


class WholeBatches:
    """Makes the batches of a StoreDataset, which may lie inside Subsets and ConcatDatasets."""

    def __init__(self, job: Job, collator: Collator) -> None:
        self._job, self._collator = job, collator
        self._columns: dict[int, tuple[Any, Columns | None]] = {}  # by the id of each dataset

    def make(self, indices: Any, seed_sample: Callable[[int], None] | None) -> Any:
        """Return the batch, or None if it must be made sample by sample."""
        try:
            shares = self._shares(indices)
        except (_GiveUp, LookupError, TypeError, ValueError, OverflowError, RuntimeError):
            return None
        allocate: Allocate = self._collator.rows.take_whole if len(shares) == 1 else np.empty
        outlines, results = [], []
        for columns, _, own in shares:
            if (read := columns.read(own, allocate, self._job)) is None:
                return None
            form, arrays = read
            if self._job.check_finite and not all(np.isfinite(a).all() for a in arrays.values()):
                return None
            names = list(arrays) if form == "dict" else None
            outlines.append((form, names, [columns.columns[name] for name in arrays]))
            results.append(arrays)
        if outlines.count(outlines[0]) < len(outlines) or has_custom_rules():
            return None
        _draw(shares, len(indices), seed_sample)
        for share, arrays in zip(shares, results, strict=True):
            share.columns.decode(arrays, allocate)
        wholes = list(results[0].values()) if len(shares) == 1 else self._joined(shares, results)
        tensors = list(map(self._collator.as_tensor, wholes))
        if form == "dict":
            return dict(zip(arrays, tensors, strict=True))
        return tensors if form == "tuple" else tensors[0]

    def _shares(self, indices: Any) -> list[_Share]:
        """Return one share for each store that the batch draws on."""
        found: dict[int, list[_Share]] = {}
        for share in self._locate(self._job.dataset, indices, None):
            found.setdefault(id(share.columns), []).append(share)
        shares = []
        for first, *others in found.values():
            if others:  # Several Subsets hold the same dataset.
                positions = np.concatenate([share.positions for share in (first, *others)])
                own = np.concatenate([share.indices for share in (first, *others)])
                first = _Share(first.columns, np.sort(positions), own[np.argsort(positions)])
            shares.append(first)
        return shares

    def _locate(self, dataset: Any, indices: Any, positions: Indices | None) -> Iterator[_Share]:
        data = sys.modules.get("torch.utils.data")
        kind = type(dataset)
        if hasattr(kind, "_zmqloader_columns"):
            if id(dataset) not in self._columns:
                self._columns[id(dataset)] = dataset, dataset._zmqloader_columns()
            if (columns := self._columns[id(dataset)][1]) is None:
                raise _GiveUp
            own = _integers(indices)
            yield _Share(columns, np.arange(len(own)) if positions is None else positions, own)
        elif data and kind is data.Subset and self._may_hold_a_store(dataset):
            own, chosen = _integers(indices), dataset.indices
            if type(chosen) in (list, tuple, range):
                inner: Any = list(map(chosen.__getitem__, own.tolist()))
            elif type(chosen) in (np.ndarray, sys.modules["torch"].Tensor):
                inner = np.asarray(chosen)[own]
            else:
                raise _GiveUp
            yield from self._locate(dataset.dataset, inner, positions)
        elif data and kind is data.ConcatDataset and self._may_hold_a_store(dataset):
            own, starts = _integers(indices), np.array([0, *dataset.cumulative_sizes])
            if own.min() < -starts[-1] or own.max() >= starts[-1]:
                raise _GiveUp
            own %= starts[-1]
            positions = np.arange(len(own)) if positions is None else positions
            owners = np.searchsorted(starts, own, "right") - 1
            for owner in np.unique(owners).tolist():
                chosen = owners == owner
                inner = own[chosen] - starts[owner]
                yield from self._locate(dataset.datasets[owner], inner, positions[chosen])
        else:
            raise _GiveUp

    def _may_hold_a_store(self, dataset: Any) -> bool:
        """Return False if the first dataset within this one is known to have no columns."""
        data = sys.modules["torch.utils.data"]
        while type(dataset) in (data.Subset, data.ConcatDataset):
            dataset = dataset.dataset if type(dataset) is data.Subset else dataset.datasets[0]
        is_store = hasattr(type(dataset), "_zmqloader_columns")
        return is_store and self._columns.get(id(dataset), (None, True))[1] is not None

    def _joined(
        self, shares: Sequence[_Share], results: Sequence[dict[str, NDArray[Any]]]
    ) -> list[NDArray[Any]]:
        count, wholes = sum(len(share.positions) for share in shares), []
        for pieces in zip(*(arrays.values() for arrays in results), strict=True):
            whole = self._collator.rows.take_whole((count, *pieces[0].shape[1:]), pieces[0].dtype)
            for share, piece in zip(shares, pieces, strict=True):
                whole[share.positions] = piece
            wholes.append(whole)
        return wholes


def _integers(indices: Any) -> Indices:
    """Return the indices as a new array, if they are plain integers."""
    is_plain = type(indices) is np.ndarray or type(indices) in (list, tuple, range)
    if not is_plain or (array := np.array(indices)).dtype.kind != "i" or array.ndim != 1:
        raise _GiveUp
    return array.astype(np.int64, copy=False)


def _draw(shares: Sequence[_Share], count: int, seed_sample: Callable[[int], None] | None) -> None:
    """Let each sample take its random numbers, in the order of the batch."""
    if not any(share.columns.draws for share in shares):
        return
    if len(shares) == len(shares[0].columns.draws) == 1 and not seed_sample:
        shares[0].columns.draws[0](count)
        return
    by_position = [shares[0].columns.draws] * count
    for share in shares[1:]:
        for position in share.positions.tolist():
            by_position[position] = share.columns.draws
    for position, draws in enumerate(by_position):
        if seed_sample:
            seed_sample(position)
        for draw in draws:
            draw(1)
