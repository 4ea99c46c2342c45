"""Defines StoreDataset, which reads a store as a map-style dataset."""

import math
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, SupportsIndex

import humanfriendly
import numpy as np
from numpy.typing import NDArray

from zmqloader._base.errors import StoreError, StoreUnavailable
from zmqloader._client.discovery import PoolsArgument, default_timeout, key_for, parse_pools
from zmqloader._client.query import fetch_manifest
from zmqloader._codec.buffers import Rows
from zmqloader._columns import NoColumns, StoreColumns
from zmqloader._decoding import Decoders, apply_decoder, decoders_for, prepared, reads_in_part
from zmqloader._store import catalog
from zmqloader._store.folders import DEFAULT_CACHE, CacheSettings, absolute, is_url
from zmqloader._store.media import Media
from zmqloader._store.read_ahead import ReadAhead, RemoteStore
from zmqloader._store.store import Store, open_store
from zmqloader._store.values import EncodedImage
from zmqloader.vision._unconverted import call_checked, note_sample

# These give a sample that was packed from Python the form that it had then.
_FORMS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "dict": dict,
    "tuple": lambda fields: tuple(fields.values()),
    "value": lambda fields: next(iter(fields.values())),
}
# Assigning one of these would have no effect. A subclass may have attributes of these names.
_FIXED_ARGUMENTS = (
    "fields",
    "decoders",
    "pools",
    "key_file",
    "pool_timeout",
    "cache_dir",
    "cache_limit",
)


class StoreDataset:
    """A map-style dataset that reads the samples of a store.

    Make the store with `zmqloader pack`, `zmqloader.pack()` or `StoreWriter`. By default a sample
    is a dict of all its fields. A sample that was packed from Python as a tuple or as a single
    value is returned in that form.

    Args:
        path: The store's folder, or its URL, such as s3://bucket/train.lmdb.
        fields: The names of the fields to read. Each sample is then a tuple of their values, in
            this order.
        decoders: A function for each field that needs one, by the field's name. It gets the stored
            value, which for an image, a sound or a video is the file's bytes, and returns the value
            that the sample holds. `zmqloader.vision`, `.audio` and `.video` have decoders. If the
            key is a tuple of names, the function gets those fields' values and returns as many.
            Without a decoder, a file is decoded whole. An image then becomes an upright RGB array
            of uint8 with the shape (height, width, 3), except that masks and images packed with
            --native keep their own values.
        transform: A function that gets each sample after the decoders, and returns the sample to
            use.
        pools: The pools to ask for a store that this machine does not have, in any form that
            ZmqLoader accepts. `path` is then the store's content id, or the end of the path that a
            pool was given with --store.
        key_file: The key file for those pools, as in ZmqLoader.
        pool_timeout: How many seconds to wait for those pools to answer, as in ZmqLoader.
        cache_dir: The folder in which to keep what has been fetched from a URL.
        cache_limit: The most that the cache may hold, in bytes or as text such as "200GB".

    Raises:
        StoreError: The store is missing or damaged, or lacks a field that was named.
        PoolError: `pools` was given, and no pool could be reached.
    """

    # These are the values in a dataset that an earlier release pickled.
    _cache = DEFAULT_CACHE
    _cropped: tuple[str, ...] = ()
    _read_ahead: ReadAhead | None = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fields: Sequence[str] | None = None,
        decoders: Decoders | None = None,
        transform: Callable[[Any], Any] | None = None,
        pools: PoolsArgument = None,
        key_file: str | os.PathLike[str] | None = None,
        pool_timeout: float | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | float | str | None = None,
    ) -> None:
        if isinstance(fields, str):
            raise TypeError(f"fields must be a sequence of names, such as ({fields!r},)")
        # Users' pickles hold these attribute names, so they must not change.
        self.transform = transform
        self._path = self._name = absolute(path)
        self._cache = _cache_settings(cache_dir, cache_limit)
        self._fields = None if fields is None else tuple(fields)
        self._database: Store | None = None  # the open store, which is left out of a pickle
        specs = parse_pools(pools)
        self._remote = bool(specs)
        if specs:
            key, self._name = key_for(specs, key_file), os.fspath(path)
            seconds = (
                default_timeout(specs, False) if pool_timeout is None else max(1, pool_timeout)
            )
            self._manifest = fetch_manifest(specs, key, os.fspath(path) or ".", seconds)
        else:
            self._database = open_store(self._path, self._cache)
            self._manifest = self._database.manifest
        self._decoders = decoders_for(decoders or {}, self._manifest.fields, self._fields)
        self._decoded = {name for names in self._decoders for name in names}
        self._cropped = sum((key for key, one in self._decoders.items() if reads_in_part(one)), ())
        self._needed = self._fields
        if self._fields is not None:
            # A decoder of several fields needs all of them, even if only one was asked for.
            groups = [names for names in self._decoders if not set(names).isdisjoint(self._fields)]
            self._needed = tuple(dict.fromkeys(sum(groups, self._fields)))
        for name in (*(self._fields or ()), *self._decoded):
            self._check_field(name)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their labels. The list is empty if there are none."""
        return self._manifest.classes

    def source(self, index: SupportsIndex) -> str:
        """Return where a sample came from, such as its path within the folder that was packed."""
        return self._open().source(self._checked_index(index))

    def column(self, name: str) -> NDArray[Any] | list[Any]:
        """Return a small field of every sample, as it is stored, without decoders or transform.

        Numbers of one type, and arrays of one type and shape, come as one array. Any other values
        come as a list.
        """
        self._check_field(name)
        field = self._manifest.fields[name]
        if field.kind in ("image", "mask", "native", "audio", "video"):
            raise StoreError(
                f"the field {name!r} holds files, and column() gives only small fields"
            )
        values = self._open().column(name, lengths=False)[: len(self)]
        are_numbers = field.kind == "value" and field.dtype in ("bool", "int", "float")
        are_alike = field.kind in ("array", "scalar") and field.dtype and field.shape is not None
        if field.dtype == "int" and max(map(abs, values), default=0) >= 1 << 63:
            return values
        is_array = are_numbers or (are_alike and None not in (field.shape or []))
        return np.array(values) if is_array else values

    def lengths(self, name: str) -> NDArray[Any]:
        """Return a field's length in every sample, as it is stored.

        That is a sound's seconds, a video's frames, a text's characters, or the length of a list or
        of an array's first axis.
        """
        self._check_field(name)
        field = self._manifest.fields[name]
        has_none = field.kind in ("image", "mask", "native") or field.dtype == "bytes"
        if has_none or None in (found := self._open().column(name, lengths=True)[: len(self)]):
            raise StoreError(
                f"the field {name!r} has no length in some samples, as only sound, video, text, "
                "lists and arrays do. If it holds the bytes of sound or video files, pack with "
                "--media."
            )
        return np.array(found)

    def __len__(self) -> int:
        return self._manifest.count

    def __getitem__(self, index: SupportsIndex) -> Any:
        sample = self._read(None, index)
        return sample if self.transform is None else call_checked(self.transform, sample)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_ARGUMENTS and type(self) is StoreDataset:
            raise AttributeError(f"{name} cannot be assigned later. Make a new StoreDataset.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_database": None, "_read_ahead": None}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} samples at {self._name}>"

    def _zmqloader_reader(self) -> ReadAhead:
        """Return what reads the records, which the loader tells of those that are to come."""
        if self._read_ahead is None:
            self._read_ahead = ReadAhead(self._open())
        return self._read_ahead

    def _zmqloader_remote(self, sample_bytes: float) -> RemoteStore | None:
        """Describe the store if it lies on a server.

        `sample_bytes` is 0 unless a pool has said that it reads a copy with such samples from one.
        """
        if is_url(self._path) and not self._remote:
            with suppress(StoreError):  # Reading a sample will report it.
                return self._zmqloader_reader().remote
        count = self._manifest.count
        size = round(count * sample_bytes)
        return RemoteStore(self._name, size, count, self._cache) if size else None

    def _zmqloader_batch(self, rows: Rows) -> Callable[[Any], Any]:
        """Return the function that reads one sample of a batch.

        The loader finds this method by its name. It is not `__getitems__`, because a wrapper that
        forwards unknown attributes to this dataset would forward that too, and the wrapper's own
        `__getitem__` would be skipped.
        """
        # Samples may be written directly into the batch only if no other code handles them first.
        if self.transform is None and type(self).__getitem__ is _OWN_GETITEM:
            return partial(self._read, rows)
        return self.__getitem__

    def _zmqloader_columns(self) -> StoreColumns | None:
        """Return what reads whole batches at once, or None. The loader finds this by its name."""
        if type(self).__getitem__ is _OWN_GETITEM:
            with suppress(NoColumns):
                return StoreColumns(self._manifest, self._fields, self._decoders, self._open_plain)
        return None

    def _open_plain(self) -> ReadAhead | None:
        """Return the reader, unless the store cannot be opened or the samples have a transform."""
        try:
            return self._zmqloader_reader() if self.transform is None else None
        except StoreUnavailable:
            raise
        except StoreError:
            return None

    def _read(self, rows: Rows | None, index: SupportsIndex) -> Any:
        """Return a decoded sample, before any transform. Crops write into `rows`, if given."""
        index = self._checked_index(index)
        form, values = self._zmqloader_reader().read(index, self._needed, self._cropped)
        for name, value in values.items():
            if isinstance(value, EncodedImage | Media):
                values[name] = prepared(value, name in self._decoded, name in self._cropped)
        note_sample(values, self._manifest.fields)
        for names, decoder in self._decoders.items():
            if present := [name for name in names if name in values]:
                values.update(apply_decoder(decoder, present, values, rows))
                note_sample(values, self._manifest.fields)
        if self._fields is None:
            return _FORMS[form](values)
        return tuple([values[name] for name in self._fields])

    def _check_field(self, name: str) -> None:
        if name not in self._manifest.fields:
            raise StoreError(
                f"the store {self._name} has no field {name!r}; "
                f"it has {', '.join(self._manifest.fields)}"
            )

    def _checked_index(self, index: SupportsIndex) -> int:
        """Return the index as an int counted from the start, or raise IndexError."""
        position, count = operator.index(index), self._manifest.count
        if not -count <= position < count:
            raise IndexError(f"index {position} is out of range for a store of {count} samples")
        return position % count

    def _open(self) -> Store:
        """Return the open store. An unpickled copy of the dataset opens it on first use.

        A pool's worker opens the pool's own copy of the store, if the pool has one.
        """
        if self._database is None:
            others: dict[str, str | StoreError] = {}
            paths = [*(catalog.served_paths or ()), self._path]
            for path, store in catalog.open_each(paths, self._cache):
                if isinstance(store, StoreError):
                    others[path] = store
                elif not store.holds(self._manifest.content_id):
                    others[path] = store.manifest.content_id
                else:
                    self._database = store
                    return store
            if isinstance(error := others[self._path], StoreUnavailable):
                raise error
            raise StoreError(self._explain(others[self._path]) + self._pool_remedy(others))
        return self._database

    def _explain(self, found: str | StoreError) -> str:
        """Say what is wrong at this dataset's own path, given the content id or error there."""
        if isinstance(found, str):
            return (
                f"the store {self._path} holds other data than the one this dataset was made from: "
                "it was packed again, or differs between hosts."
            )
        if not is_url(self._path) and not os.path.exists(self._path):
            if catalog.served_paths is not None:
                return f"the store {self._name} does not exist on this pool's host."
            if self._remote:
                return (
                    f"the store {self._name} does not exist here, only on the pools. So only they "
                    "can read its samples: give the loader pools=, and num_workers=0."
                )
        return str(found)

    def _pool_remedy(self, others: Mapping[str, str | StoreError]) -> str:
        """Return advice on giving this pool the right store, or "" outside a pool's worker."""
        if catalog.served_paths is None:
            return ""
        remedy = (
            " Start the pool with --store and the path of a copy, whose content id is "
            f"{self._manifest.content_id[:12]}."
        )
        for path in catalog.served_paths:
            if isinstance(found := others[path], str):
                remedy += f" Its store {path} is a different one ({found[:12]})."
            else:
                remedy += f" Its store {path} can no longer be opened."
        return remedy + " If the store was replaced on purpose, make a new StoreDataset."


_OWN_GETITEM = StoreDataset.__getitem__  # A subclass may replace it, and so may a patch.


def _cache_settings(
    folder: str | os.PathLike[str] | None, limit: int | float | str | None
) -> CacheSettings:
    try:
        size = humanfriendly.parse_size(limit) if isinstance(limit, str) else limit
    except humanfriendly.InvalidSize:
        size = 0
    if size is not None and not 0 < size < math.inf:
        raise ValueError(
            f'cache_limit must be a number of bytes, or a size such as "200GB", and is {limit!r}'
        )
    if folder is not None and re.fullmatch(r"|\w{2,}:/.*", os.fspath(folder)):
        raise ValueError(f"cache_dir must be a folder on this machine, and is {folder!r}")
    path = None if folder is None else os.path.abspath(os.path.expanduser(folder))
    return CacheSettings(path, None if size is None else int(size))
