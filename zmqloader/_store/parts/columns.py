"""Defines the column cell, which repeats the small fields and the lengths of a run of samples.

With it, one read gives the labels or durations of about 16 MB of samples.
"""

from collections.abc import Sequence
from typing import Any

from zmqloader._store import payloads
from zmqloader._store.records import Encoded

_SMALLEST_SAMPLE = 256  # bytes. Smaller samples are quick to read whole.
_LARGEST_VALUE = 4096
_MOST_SHARE = 0.05  # of the samples' bytes, before compression


class ColumnCollector:
    """Gathers the content of one column cell. It keeps only the fields that every sample has."""

    def __init__(self) -> None:
        self._values: dict[str, list[tuple[bytes, bytes]]] = {}
        self._lengths: dict[str, list[float | None]] = {}
        self._samples = self._bytes = 0

    def add(self, samples: Sequence[Encoded]) -> None:
        size = sum(sum(map(len, sample.payloads)) for sample in samples)
        self._samples += len(samples)
        self._bytes += size
        for sample in samples if size >= _SMALLEST_SAMPLE * len(samples) else ():
            fields = zip(sample.kinds.items(), sample.payloads, sample.lengths, strict=True)
            for (name, kind), payload, length in fields:
                if len(payload) <= _LARGEST_VALUE:
                    self._values.setdefault(name, []).append((kind, payload))
                if length is not None:
                    self._lengths.setdefault(name, []).append(length)

    def content(self) -> list[Any]:
        """Return the values and the lengths by field, or an empty list if there are none."""
        sizes = {
            name: sum(len(payload) for _, payload in column)
            for name, column in self._values.items()
            if len(column) == self._samples
        }
        values, room = {}, _MOST_SHARE * self._bytes
        for name in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[name]) >= 0:
                values[name] = self._values[name]
        lengths = {name: row for name, row in self._lengths.items() if len(row) == self._samples}
        return [values, lengths] if values or lengths else []


def column_in(content: list[Any], name: str, lengths: bool) -> list[Any] | None:
    """Return a field's values or lengths from a cell's content, or None if it lacks them."""
    column: list[Any] | None = content[lengths].get(name)
    if lengths or column is None:
        return column
    return [payloads.reader_of(kind)(memoryview(payload)) for kind, payload in column]
