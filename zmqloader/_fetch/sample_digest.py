"""This module tells whether an iterable dataset that is read again gives the same samples.

It hashes each field by itself, so that other samples can be told from other augmentations.
"""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import msgpack
import numpy as np
import xxhash

from zmqloader._base.errors import ZmqLoaderError, warn

# These limits keep the cost to a few microseconds for each sample.
_ALL_SAMPLES_UP_TO = 256
_EVERY_NTH_SAMPLE = 16
_MOST_FIELDS = 32
_MOST_ITEMS = 8  # of one list
_MOST_ELEMENTS = 64  # of one array
_MAX_DEPTH = 4


class NotRepeated(ZmqLoaderError):
    """An iterable dataset was read again up to a saved position, and gave other samples."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            "cannot resume: the IterableDataset was read again up to the saved position, and "
            f"{difference}. Going on would repeat some samples and lose others. It must read the "
            "same data in the same order, and draw only from its own generators or from global "
            "ones that the loop does not use. Or give it state_dict() and load_state_dict()."
        )


class SampleDigest:
    """Hashes of the samples that a dataset has given in one epoch."""

    def __init__(self) -> None:
        self._hashes: dict[str, int] = {}  # by field
        self._firsts: dict[str, bytes] = {}
        self._varying: set[str] = set()
        self._floats: set[str] = set()
        self._count = 0

    def add(self, sample: Any) -> None:
        self._count += 1
        if self._count > _ALL_SAMPLES_UP_TO and self._count % _EVERY_NTH_SAMPLE:
            return
        with suppress(Exception):  # A sample that cannot be hashed must not end the run.
            for field, data, is_float in islice(_fields("sample", sample, 0), _MOST_FIELDS):
                if field not in self._hashes and len(self._hashes) == _MOST_FIELDS:
                    continue
                self._hashes[field] = xxhash.xxh3_64_intdigest(data, self._hashes.get(field, 0))
                if self._firsts.setdefault(field, data) != data:
                    self._varying.add(field)
                if is_float:
                    self._floats.add(field)

    def to_bytes(self) -> bytes:
        packed: bytes = msgpack.packb((self._count, self._hashes))
        return packed

    def check(self, saved: bytes) -> None:
        """Raise NotRepeated unless these seem to be the samples that `saved` was made from.

        It only warns if some field shows that the order is the same, and the fields that differ are
        floats, as random noise is, or are the same in every sample, as a process id is.
        """
        count, hashes = msgpack.unpackb(saved)
        if count != self._count:
            raise NotRepeated(f"it gave {self._count} samples in place of {count}")
        fields = hashes.keys() | self._hashes.keys()
        differing = {field for field in fields if hashes.get(field) != self._hashes.get(field)}
        if not differing:
            return
        telling = self._varying if count > 1 else fields
        if (decisive := differing & (telling - self._floats)) or not telling - differing:
            raise NotRepeated(f"{min(decisive or differing)} is not what it was the first time")
        warn(
            "the IterableDataset was read again up to the saved position. Its samples came in the "
            f"same order, but {min(differing)} is not what it was the first time."
        )


def _fields(name: str, value: Any, depth: int) -> Iterator[tuple[str, bytes, bool]]:
    """Yield each field's name, bytes that stand for its value, and whether that is a float."""
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, bytes):
        yield name, xxhash.xxh3_64_digest(value), False
    elif isinstance(value, str):
        yield name, xxhash.xxh3_64_digest(value.encode(errors="surrogatepass")), False
    elif isinstance(value, int | float):
        yield name, repr(value).encode(), isinstance(value, float)
    elif isinstance(value, np.ndarray | np.generic):
        if not value.dtype.hasobject:
            some = value.flat[:: max(1, value.size // _MOST_ELEMENTS)]
            yield name, some.tobytes(), value.dtype.kind in "fc"
    elif isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        tensor: Any = value
        some = tensor.reshape(-1)[:: max(1, tensor.numel() // _MOST_ELEMENTS)].tolist()
        yield name, msgpack.packb(some, default=repr), tensor.is_floating_point()
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value[:_MOST_ITEMS]):
            yield from _fields(f"{name}[{position}]", item, depth + 1)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if isinstance(key, str | int):
                yield from _fields(f"{name}[{key!a}]", item, depth + 1)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _fields(f"{name}.{field.name}", getattr(value, field.name), depth + 1)
