"""This module counts what a pool has made, for `zmqloader status` and the metrics."""

import time
from collections import deque
from dataclasses import dataclass

from zmqloader._wire.messages import Report

_SECONDS_AVERAGED = 10


class Throughput:
    """Counts batches and their bytes, and gives their rates over the last 10 seconds."""

    def __init__(self) -> None:
        self.batches = 0
        self.bytes = 0
        self._snapshots: deque[tuple[float, int, int]] = deque(maxlen=_SECONDS_AVERAGED)
        self.tick()

    def tick(self) -> None:
        """Note the current counts, from which rates are measured. Call this once a second."""
        self._snapshots.append((time.monotonic(), self.batches, self.bytes))

    def describe(self) -> dict[str, float]:
        then, batches, size = self._snapshots[0]
        seconds = max(time.monotonic() - then, 1e-3)
        return {
            "batches": self.batches,
            "bytes": self.bytes,
            "batches_per_second": round((self.batches - batches) / seconds, 2),
            "bytes_per_second": round((self.bytes - size) / seconds),
        }


@dataclass(slots=True)
class Totals:
    """The sums of the workers' reports. The field names are keys in `status --json`."""

    samples: int = 0
    dataset_seconds: float = 0.0
    collate_seconds: float = 0.0
    replaced_samples: int = 0
    failed_batches: int = 0

    def add(self, report: Report) -> None:
        self.samples += report.samples
        self.dataset_seconds += report.loading
        self.collate_seconds += report.collating
        self.replaced_samples += len(report.replaced)
