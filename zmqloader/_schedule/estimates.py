"""This module estimates how quickly batches come back, for the scheduler.

SpeedEstimate covers one source of batches, and DuplicateDelay covers all of a loader's batches.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

_SHORTEST_DUPLICATE_DELAY = 2.0
# Probes can be this many forecasts apart, so that probing a slow source costs little.
_LONGEST_BACKOFF = 32


@dataclass(slots=True)
class SpeedEstimate:
    """How fast and how busy one source is.

    A source that seems slow gets no tasks, so its estimate could never improve. It is therefore
    sent a single task now and then, which is called a probe.
    """

    workers: int
    share: float  # how many of its workers this loader may count on
    heard_at: float  # when a batch last came back, or when the source last stopped being idle
    backoff: float  # how long it stays idle before a probe, as a multiple of its forecast
    open_tasks: int = 0
    has_delivered: bool = False  # whether any batch has come back from it
    crashes: int = 0  # since a batch last came back
    batch_seconds: float | None = None  # how long a batch takes if it does not have to queue

    def queue_factor(self) -> float:
        """Return the time that one more task would take, as a multiple of `batch_seconds`."""
        return max(1.0, (self.open_tasks + 1) / self.share)

    def has_room(self, depth: int) -> bool:
        """Return True if it has fewer than `depth` open tasks for each worker in the share."""
        return self.open_tasks < math.ceil(depth * self.share)

    def has_room_alone(self, depth: int) -> bool:
        """Return the same for all of its workers, as other ranks have their homes elsewhere."""
        return self.open_tasks < depth * self.workers

    def forecast(self, now: float, usual: float) -> float:
        """Return the seconds that one more task would take. `usual` stands in for no estimate.

        If the source has open tasks and has been silent for longer than a batch should take, the
        length of that silence is used instead.
        """
        seconds = usual if self.batch_seconds is None else self.batch_seconds
        return max(seconds, now - self.heard_at if self.open_tasks else 0) * self.queue_factor()

    def is_far_slower_than_any(self, others: Iterable["SpeedEstimate"]) -> bool:
        """Return True if its batches take seconds, and many times as long as another's."""
        seconds = self.batch_seconds or 0
        return seconds > _SHORTEST_DUPLICATE_DELAY and any(
            4 * (other.batch_seconds or math.inf) < seconds for other in others
        )

    def is_due_a_probe(self, now: float, forecast: float) -> bool:
        """Return True if the source has been idle for long enough to get a probe.

        A source that seemed slow may have recovered, or may only have been starting up.
        """
        return not self.open_tasks and now - self.heard_at >= self.backoff * max(forecast, 0.01)

    def record_task(self, now: float, is_best: bool) -> None:
        """Count a task as sent. Unless this was the best source, double the wait for a probe."""
        if not self.open_tasks:
            self.heard_at = now
        self.open_tasks += 1
        self.backoff = 1.0 if is_best else min(max(1, 2 * self.backoff), _LONGEST_BACKOFF)

    def record_batch(self, seconds: float, now: float) -> None:
        """Average in the time of a finished batch. A far shorter time replaces the estimate."""
        self.heard_at, self.has_delivered, self.crashes = now, True, 0
        if self.batch_seconds is None or seconds < self.batch_seconds / 8:
            self.batch_seconds = seconds
        else:
            self.batch_seconds += (seconds - self.batch_seconds) / 8

    def record_crash(self, now: float) -> None:
        """Count a crash. A source whose workers only crash is then avoided like a slow one."""
        self.crashes += 1
        if self.crashes > 2:
            self.batch_seconds = max(self.batch_seconds or 0, min(self.crashes, 10))
            self.heard_at = now


class DuplicateDelay:
    """Estimates how long a batch may take before a second worker is also given it."""

    def __init__(self) -> None:
        self._latencies: deque[float] = deque(maxlen=32)
        # This is how long a batch took whose duplicate proved needless. It decays slowly.
        self._needless_latency = 0.0

    def record_batch(self, latency: float, beat_duplicate: bool) -> None:
        """Record how long a batch took, and whether it came back before its duplicate did."""
        self._latencies.append(latency)
        # While the needless latency is high, batches that are as slow get no duplicate to beat.
        # They count anyway, or the value would decay and they would be duplicated again.
        is_needless = beat_duplicate or self._needless_latency > _SHORTEST_DUPLICATE_DELAY
        self._needless_latency = max(0.995 * self._needless_latency, latency if is_needless else 0)

    def seconds(self) -> float:
        if not self._latencies:  # Workers may take any time to start.
            return math.inf
        usual = max(statistics.median(self._latencies), self._latencies[-1])
        return max(_SHORTEST_DUPLICATE_DELAY, 3 * usual, 1.5 * self._needless_latency)
