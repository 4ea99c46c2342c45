"""Adds up the fields and labels of samples, for a manifest."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from zmqloader._store.fields import Field
from zmqloader._store.manifest import Manifest
from zmqloader._store.records import Encoded

MOST_LABELS = 1 << 16


class Summary:
    """The number of some samples, a summary of each of their fields, and their labels' counts."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self.count = 0
        self.fields: dict[str, Field] = {}
        self.labels: Counter[int] | None = Counter()  # None once there are too many to count

    def add_samples(self, samples: Sequence[Encoded]) -> None:
        for sample in samples:
            self._add_fields(sample.fields)
        self.add(len(samples), {}, Counter(label for sample in samples for label in sample.labels))

    def add(
        self, count: int, fields: Mapping[str, Field], labels: Mapping[int, int] | None
    ) -> None:
        """Add the totals of some other samples."""
        self.count += count
        self._add_fields(fields)
        if labels is not None and self.labels is not None:
            self.labels.update(labels)
        if labels is None or len(self.labels or ()) > max(MOST_LABELS, len(self.classes)):
            self.labels = None

    def to_values(self) -> list[Any]:
        """Return the totals as values that msgpack can hold."""
        fields = {name: dataclasses.astuple(field) for name, field in self.fields.items()}
        return [self.count, fields, None if self.labels is None else list(self.labels.items())]

    def add_values(self, values: Sequence[Any]) -> None:
        """Add the totals that `to_values` returned."""
        count, rows, labels = values
        fields = {name: Field(*row) for name, row in rows.items()}
        self.add(count, fields, None if labels is None else dict(labels))

    def manifest(self, content_id: str) -> Manifest:
        labels = sorted((self.labels or {}).items())
        return Manifest(self.count, self.fields, self.classes, content_id, labels)

    def _add_fields(self, fields: Mapping[str, Field]) -> None:
        for name, field in fields.items():
            if name in self.fields:
                self.fields[name].merge(field)
            else:
                self.fields[name] = dataclasses.replace(field)
