"""This module tells whether an iterable dataset that is read again gives the same samples.

It hashes each field by itself, so that other samples can be told from other augmentations.
"""

import io
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

import msgpack
import numpy as np
import xxhash

from zmqloader._base.errors import ZmqLoaderError, warn
from zmqloader._ship.attributes import attribute_items

# These limits keep the cost small beside that of making a sample.
_ALL_SAMPLES_UP_TO = 256
_EVERY_NTH_SAMPLE = 16
_MOST_FIELDS = 32  # Any further ones count as one.
_MOST_VALUES = 1024  # of one sample, where an array or a long list of plain values is one value
_LONGEST_RECORD = 8  # A list with more items is taken for a sequence of like values.
_MOST_ELEMENTS = 1 << 18  # A larger array is hashed at its start, and at even steps.
_MAX_DEPTH = 6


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
        self._firsts: dict[str, int] = {}
        self._varying: set[str] = set()
        self._noisy: set[str] = set()  # These may differ although the samples are the same.
        self._count = 0

    def add(self, sample: Any) -> None:
        self._count += 1
        if self._count > _ALL_SAMPLES_UP_TO and self._count % _EVERY_NTH_SAMPLE:
            return
        hashes: dict[str, int] = {}
        with suppress(Exception):  # A sample that cannot be hashed must not end the run.
            for field, data, is_noisy in islice(_fields("sample", sample, 0, False), _MOST_VALUES):
                if not field:
                    continue
                if field not in self._hashes and len(self._hashes) >= _MOST_FIELDS:
                    field = f"one of the sample's other {'floats' if is_noisy else 'fields'}"
                self._hashes.setdefault(field, 0)
                hashes[field] = xxhash.xxh3_64_intdigest(data, hashes.get(field, 0))
                if is_noisy:
                    self._noisy.add(field)
        for field, value in hashes.items():
            self._hashes[field] = xxhash.xxh3_64_intdigest(b"%d" % value, self._hashes[field])
            if self._firsts.setdefault(field, value) != value:
                self._varying.add(field)

    def to_bytes(self) -> bytes:
        packed: bytes = msgpack.packb((self._count, self._hashes))
        return packed

    def check(self, saved: bytes) -> None:
        """Raise NotRepeated unless these seem to be the samples that `saved` was made from.

        It only warns if some field shows that the order is the same, and the fields that differ are
        floats, as random noise is, or private attributes, or are the same in every sample, as a
        process id is. It also warns if no field tells the samples apart.
        """
        count, hashes = msgpack.unpackb(saved)
        if count != self._count:
            raise NotRepeated(f"it gave {self._count} samples in place of {count}")
        fields = hashes.keys() | self._hashes.keys()
        differing = {field for field in fields if hashes.get(field) != self._hashes.get(field)}
        telling = self._varying if count > 1 else fields
        if not differing:
            if count and not telling:
                warn(
                    "the IterableDataset was read again up to the saved position, but the loader "
                    "cannot tell its samples apart. Unless they came in the same order, some will "
                    "be repeated and others lost. Give each sample an id, or give the dataset "
                    "state_dict() and load_state_dict()."
                )
            return
        if (decisive := differing & (telling - self._noisy)) or not telling - differing:
            raise NotRepeated(f"{min(decisive or differing)} is not what it was the first time")
        warn(
            "the IterableDataset was read again up to the saved position. Its samples came in the "
            f"same order, but {min(differing)} is not what it was the first time."
        )


def _fields(name: str, value: Any, depth: int, is_private: bool) -> Iterator[tuple[str, Any, bool]]:
    """Yield each field's name, a buffer that stands for its value, and whether it is noisy."""
    if (plain := _as_buffer(value)) is not None:
        yield name, plain[0], plain[1] or is_private
        return
    # Any other value counts towards the limit too, under no name, so that no search takes long.
    yield "", b"", False
    if depth < _MAX_DEPTH:
        for label, part in _parts(value):
            yield from _fields(name + label, part, depth + 1, is_private or label.startswith("._"))


def _as_buffer(value: Any) -> tuple[Any, bool] | None:
    """Return a buffer for a value that is one field, and whether the value is made of floats."""
    if isinstance(value, bytes | bytearray):
        return value, False
    if isinstance(value, str | os.PathLike):
        return str(value).encode(errors="surrogatepass"), False
    if isinstance(value, int | float):
        return repr(value).encode(), isinstance(value, float)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        pieces = _pieces(value.flat if value.size > _MOST_ELEMENTS else value.ravel(), value.size)
        return b"".join(piece.tobytes() for piece in pieces), value.dtype.kind in "fc"
    if isinstance(value, getattr(torch := sys.modules.get("torch"), "Tensor", ())):
        return _tensor_bytes(value, torch)
    if isinstance(value, list | tuple) and len(value) > _LONGEST_RECORD:
        kinds = set(map(type, items := value[:_MOST_ELEMENTS]))
        if kinds in ({int}, {float}, {str}, {bool}):
            with suppress(OverflowError, UnicodeError):
                return msgpack.packb(items), kinds == {float}
    if isinstance(value, io.BytesIO) and not value.closed:
        return value.getvalue(), False
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        image: Any = value
        if not getattr(image, "tile", None):  # Otherwise it has yet to be decoded.
            return image.tobytes(), False
    return None


def _tensor_bytes(tensor: Any, torch: Any) -> tuple[bytes, bool] | None:
    with suppress(RuntimeError, TypeError):  # A sparse tensor, for one, cannot be reshaped.
        pieces = _pieces(tensor.detach().reshape(-1), tensor.numel())
        data = torch.cat(pieces).cpu().view(torch.uint8).numpy().tobytes()
        return data, tensor.is_floating_point()
    return None


def _pieces(flat: Any, size: int) -> list[Any]:
    """Return the slices of a flat array that are hashed."""
    if size <= _MOST_ELEMENTS:
        return [flat]
    return [flat[:_MOST_ELEMENTS], flat[:: size // 1024]]


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a value's items or attributes with their labels, in the same order in each process."""
    if isinstance(value, np.ndarray):
        value = list(value.flat[:_MOST_VALUES])
    if isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield f"[{position}]", item
    elif isinstance(value, set | frozenset):
        yield "", sorted(ascii(item) for item in value if isinstance(item, str | int))
    elif isinstance(value, Mapping):
        keys = (key for key in value if isinstance(key, str | int))
        for key in sorted(islice(keys, _MOST_VALUES), key=ascii):
            yield f"[{key!a}]", value[key]
    elif not isinstance(value, type | ModuleType):
        for name, attribute in sorted(dict(attribute_items(value)).items()):
            yield f".{name}", attribute
