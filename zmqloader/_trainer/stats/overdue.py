"""Finds the batches that are overdue because of one slow sample.

Such a batch takes several times as long as is usual, and one sample takes half of the extra time.
"""

import pickle
import statistics
import time
from collections import deque
from typing import Any, NamedTuple

from zmqloader._fetch.job import Job
from zmqloader._schedule.scheduler import PendingBatch
from zmqloader._trainer.stats.result import Overdue

SHORTEST_SECONDS = 0.1  # Any sample can take this long on a busy machine.
_TIMES_USUAL = 3
_KEPT = 5


class _Sighting(NamedTuple):
    """When a worker was first seen to be loading a sample."""

    key: tuple[int, int, str]  # the epoch, the batch and the worker's step
    at: float


class OverdueBatches:
    """Keeps the batches with the slowest samples, and judges them once it is asked for them."""

    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=100)  # the seconds that each batch took to make
        # By epoch and batch, with the whole batch's seconds. The engine's thread adds some too, so
        # this is replaced and never changed.
        self._slow: dict[tuple[int, int], tuple[Overdue, float]] = {}
        self._sighting: _Sighting | None = None

    def add(self, slow: Overdue, making: float) -> None:
        """Note a batch's slowest sample. Of two attempts at a batch, the slower one counts."""
        key, usual = (slow.epoch, slow.batch), self._usual()
        known = self._slow.get(key)
        if slow.seconds > (making - usual) / 2 and (not known or known[0].seconds < slow.seconds):
            ranked = sorted(
                {**self._slow, key: (slow, making)}.items(), key=lambda i: -i[1][0].seconds
            )
            self._slow = dict(ranked[:_KEPT])

    def watch(self, epoch: int, job: Job, pending: PendingBatch) -> None:
        """Note the sample that a batch is stuck on, as it may never come or be made elsewhere."""
        key, now = (epoch, pending.batch, pending.report.partition(":\n")[0]), time.monotonic()
        if self._sighting is None or self._sighting.key != key:
            self._sighting = _Sighting(key, now)
        elif not job.iterable:
            indices: Any = pickle.loads(pending.indices)[0]
            step, seconds = key[2].partition(", waiting for")[0], now - self._sighting.at
            for index in indices if job.batched else [indices]:
                if step.endswith(f"loading {job.name_sample(index)}"):
                    self.add(Overdue(epoch, pending.batch, index, seconds), seconds)
                    break

    def worst(self) -> list[Overdue]:
        usual = self._usual()
        return [
            slow
            for slow, making in self._slow.values()
            if making > _TIMES_USUAL * usual and slow.seconds > (making - usual) / 2
        ]

    def _usual(self) -> float:
        return statistics.median_low(self.recent.copy() or [0.0])
