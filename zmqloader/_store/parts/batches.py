"""Reads the fields of many samples straight into arrays, from whichever parts hold them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zmqloader._store.fields import relabeled
from zmqloader._store.manifest import PartEntry
from zmqloader._store.parts.opening import Snapshot
from zmqloader._store.parts.part import Outline, Part
from zmqloader._store.values import EncodedImage

_BYTES_AT_ONCE = 1 << 20  # so that records are checked and copied while they are in the CPU's cache
_FEWEST_TO_PREFETCH = 64  # records that a disk should be asked for together


def read_batch(
    snapshot: Snapshot,
    indices: NDArray[np.int64],
    arrays: Mapping[str, NDArray[Any]],
    label_field: str,
) -> set[Outline]:
    """Do the work of `Store.read_batch`. This raises what a Part raises."""
    entries = snapshot.contents.parts
    if len(entries) == 1:
        groups = [(0, np.arange(len(indices)))]
    else:
        numbers = snapshot.numbers_of(indices)
        groups = [(n, np.flatnonzero(numbers == n)) for n in np.unique(numbers).tolist()]
    outlines: set[Outline] = set()
    names = None if len(arrays) == len(snapshot.contents.manifest.fields) else list(arrays)
    for number, rows in groups:
        part, entry = snapshot.part(number), entries[number]
        positions = indices[rows] - snapshot.starts[number]
        step = _step(entry)
        if step < min(len(rows), _FEWEST_TO_PREFETCH):
            part.prefetch(positions.tolist())
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            if (read := part.read_columns(positions[some], arrays)) is None:
                rest = positions[start:].tolist()
                outlines |= _read_singly(part, rest, rows[start:], arrays, names)
                break
            outlines.add(read[0])
            for array, column in zip(arrays.values(), read[1], strict=True):
                flat = array.reshape(len(array), -1)
                numbers = column[:, -flat.shape[1] :]  # A pixel file starts with a header.
                flat[some if len(groups) == 1 else rows[some]] = numbers
        if entry.labels is not None and label_field in arrays:
            arrays[label_field][rows] = relabeled(arrays[label_field][rows], entry.labels)
    return outlines


def is_one_read(snapshot: Snapshot, indices: NDArray[np.int64]) -> bool:
    """Return True if `read_batch` will ask for all these records at once."""
    number = snapshot.number_of(int(indices.min()))
    is_in_one_part = bool(indices.max() < snapshot.starts[number + 1])
    return is_in_one_part and len(indices) <= _step(snapshot.contents.parts[number])


def _step(entry: PartEntry) -> int:
    return max(1, _BYTES_AT_ONCE * entry.samples // entry.size)


def _read_singly(
    part: Part,
    positions: list[int],
    rows: NDArray[Any],
    arrays: Mapping[str, NDArray[Any]],
    names: list[str] | None,
) -> set[Outline]:
    outlines = set()
    part.prefetch_index(positions)
    part.prefetch(positions)
    for position, row in zip(positions, rows.tolist(), strict=True):
        form, fields = part.read(position, names)
        outlines.add((form, tuple(fields)))
        for name, array in arrays.items():
            if isinstance(value := fields[name], EncodedImage):
                value = np.frombuffer(value.data[-array[row].size :], np.uint8).reshape(
                    array.shape[1:]
                )
            array[row] = value
    return outlines
