"""Hashes a few values of a dataset that is only a table, such as a TensorDataset.

No code of the user's is run. A Hugging Face dataset's fingerprint is of no use here, because the
same data often gets another one in a new process.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import TensorDataset

from zmqloader._fetch.stream.parts import has_incomplete_state, is_hugging_face_stream

_MOST_ROWS = 16  # of a table, at even steps from the first to the last
_MOST_ITEMS = 64  # of a row, or of a list in it
_MOST_SHARDS = 4


def hash_of_values(dataset: Any) -> str:
    """Return a hash that tells the table from others, or "" for any other dataset."""
    with suppress(Exception):  # A sparse tensor, for one, cannot be sliced.
        if values := [_comparable(value) for value in _values(dataset)]:
            return xxhash.xxh3_64_hexdigest(ascii(values).encode())
    return ""


def _values(dataset: Any) -> Iterator[Any]:
    kind = type(dataset)
    if kind is TensorDataset:
        for column in dataset.tensors:
            yield from _values(column)
    elif kind in (range, list, tuple, np.ndarray, torch.Tensor):
        for row in (dataset[number] for number in _spread(len(dataset), _MOST_ROWS)):
            is_array = isinstance(row, np.ndarray | np.generic | torch.Tensor)
            items = row.reshape(-1)[:_MOST_ITEMS].tolist() if is_array else [row]
            yield from (item for item in items if isinstance(item, str | int | float))
    elif kind is getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None):
        yield len(dataset)
        for number in _spread(len(dataset), _MOST_ROWS):
            if dataset._indices is not None:
                number = dataset._indices.fast_slice(number, 1).column(0)[0].as_py()
            row = dataset.data.fast_slice(number, 1)
            for name in sorted(row.column_names):
                yield from _arrow_values(row.column(name)[0])
    # A shuffled stream is read again on resuming, and its samples are compared then.
    elif is_hugging_face_stream(dataset) and not has_incomplete_state(dataset):
        shards = list(_shards(dataset._ex_iterable))
        for number in _spread(len(shards), _MOST_SHARDS):
            yield from _values(shards[number])


def _shards(source: Any) -> Iterator[Any]:
    """Yield the Hugging Face datasets that a stream was made from by `to_iterable_dataset`."""
    parts = vars(source)
    if getattr(parts.get("generate_tables_fn"), "__name__", "") == "_generate_tables_from_shards":
        yield from parts["kwargs"]["shards"]
    for inner in (
        [parts["ex_iterable"]] if "ex_iterable" in parts else parts.get("ex_iterables", ())
    ):
        yield from _shards(inner)


def _arrow_values(scalar: Any) -> Iterator[Any]:
    """Yield the plain values in an Arrow scalar, without converting all of a long list."""
    arrow = sys.modules["pyarrow"]
    if not scalar.is_valid:
        yield None
    elif isinstance(scalar, arrow.ExtensionScalar):
        yield from _arrow_values(scalar.value)
    elif isinstance(scalar, arrow.ListScalar):
        # Like a list of tokens, a list of lists is hashed at its start, but with fewer items.
        is_nested = scalar.values.type.num_fields > 0
        for item in scalar.values[: 2 if is_nested else _MOST_ITEMS]:
            yield from _arrow_values(item)
    elif isinstance(scalar, arrow.StructScalar):
        # An image or a sound has a path, which depends on where the data is kept.
        for name in sorted(set(scalar) - {"path"}):
            yield from _arrow_values(scalar[name])
    elif isinstance(value := scalar.as_py(), str | bytes | int | float):
        yield xxhash.xxh3_64_intdigest(value) if isinstance(value, bytes) else value


def _comparable(value: Any) -> Any:
    """Leave out what may differ in the same data: a float's last digits, and a file's folder."""
    if isinstance(value, float):
        return round(float(f"{value:.3g}"), 3) + 0.0
    if isinstance(value, str) and not any(map(str.isspace, value)):
        return value.rpartition("/")[2]
    return value


def _spread(length: int, most: int) -> list[int]:
    return sorted({step * (length - 1) // (most - 1) for step in range(most)}) if length else []
