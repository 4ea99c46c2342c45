"""Reads a batch of a StoreDataset as one array for each field, without making any sample.

That is possible if the manifest says that each field always has one shape and type, and if nothing
but our own crops handles the samples. _fetch/whole_batch.py makes the batch from these columns.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zmqloader._codec.encoder import TENSOR_DTYPES
from zmqloader._fetch.job import Job
from zmqloader._fetch.whole_batch import Allocate, Column
from zmqloader._store.fields import Field
from zmqloader._store.manifest import Manifest
from zmqloader._store.read_ahead import ReadAhead
from zmqloader.vision._batch_crop import BatchCrop
from zmqloader.vision._decode import Decode

_LARGEST_CROPPED = 64 << 10  # bytes. A larger picture is cropped best while it is in the cache.
_NUMBER_DTYPES = {"bool": "bool", "int": "int64", "float": "float64"}


class NoColumns(Exception):
    """A dataset's batches must be made sample by sample."""


class StoreColumns:
    """The implementation of `Columns` for a StoreDataset. Making one may raise NoColumns.

    `open_store` returns None while the dataset has a transform.
    """

    def __init__(
        self,
        manifest: Manifest,
        fields: Sequence[str] | None,
        decoders: Mapping[tuple[str, ...], object],
        open_store: Callable[[], ReadAhead | None],
    ) -> None:
        self._open_store, self._count, self._fields = open_store, manifest.count, fields
        names = list(manifest.fields) if fields is None else fields
        self._stored = {name: _column_of(manifest.fields[name], self._count) for name in names}
        if not names or len(self._stored) < len(names):
            raise NoColumns
        stored = [manifest.fields[name] for name in names]
        if any(
            field.is_decoded and field.bytes > _LARGEST_CROPPED * field.count for field in stored
        ):
            raise NoColumns
        self.columns = dict(self._stored)
        self._crops: dict[BatchCrop, list[str]] = {}
        for group, decoder in decoders.items():
            wanted = [name for name in group if name in self.columns]
            if wanted and not (_is_plain_decode(decoder) and manifest.fields[group[0]].is_decoded):
                crop = _crop_for(decoder, [manifest.fields[name] for name in group], self._count)
                self._crops[crop] = wanted
                for name in wanted:
                    column = self.columns[name]
                    shape = *crop.size[::-1], *column.shape[2:]
                    self.columns[name] = column._replace(shape=shape)
        self._cropped = {name for names in self._crops.values() for name in names}
        self.draws = [crop.draw for crop in self._crops if crop.is_random]

    def read(
        self, indices: NDArray[np.int64], allocate: Allocate, job: Job
    ) -> tuple[str, dict[str, NDArray[Any]]] | None:
        store = self._open_store()
        if store is None or indices.min() < -self._count or indices.max() >= self._count:
            return None
        arrays = {
            name: (np.empty if name in self._cropped else allocate)((len(indices), *shape), dtype)
            for name, (_, dtype, shape) in self._stored.items()
        }
        block_size = job.block_size if hasattr(type(job.dataset), "_zmqloader_columns") else 1
        forms = store.read_batch(indices % self._count, arrays, block_size, job.is_planned)
        if forms is None or (self._fields is None and len(forms) > 1):
            return None
        for crop in self._crops:
            crop.reset()
        if self._fields is not None:
            return "tuple", arrays
        ((form, names),) = forms
        return form, {name: arrays[name] for name in names}

    def decode(self, arrays: dict[str, NDArray[Any]], allocate: Allocate) -> None:
        for crop, names in self._crops.items():
            for name in names:
                _, dtype, shape = self.columns[name]
                pictures = arrays[name]
                arrays[name] = allocate((len(pictures), *shape), dtype)
                crop.apply(pictures, arrays[name])


def _column_of(field: Field, samples: int) -> Column:
    name = (field.dtype or "").removeprefix("torch.")
    if field.kind == "value":
        name = _NUMBER_DTYPES.get(name, "")
    is_uniform = field.count == samples and field.shape is not None and all(field.shape)
    kind = "array" if field.is_decoded else field.kind
    if not is_uniform or kind not in ("value", "array", "scalar", "tensor"):
        raise NoColumns
    if name not in TENSOR_DTYPES.values():
        raise NoColumns
    return Column(kind, np.dtype(name), tuple(filter(None, field.shape or ())))


def _is_plain_decode(decoder: object) -> bool:
    return type(decoder) is Decode and decoder == Decode()


def _crop_for(decoder: object, fields: Sequence[Field], samples: int) -> BatchCrop:
    columns = [_column_of(field, samples) for field in fields]
    examples = [np.broadcast_to(np.zeros((), dtype), shape) for _, dtype, shape in columns]
    are_small = all(example.nbytes <= _LARGEST_CROPPED for example in examples)
    are_arrays = all(column.kind == "array" for column in columns)
    masks = getattr(decoder, "_masks", None) or ()
    if any(field.kind == "image" and at in masks for at, field in enumerate(fields)):
        raise NoColumns  # The crop refuses that.
    if not (are_small and are_arrays and (crop := BatchCrop.of(decoder, examples))):
        raise NoColumns
    return crop
