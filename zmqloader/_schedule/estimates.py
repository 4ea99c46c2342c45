"""How quickly batches come back: from each source, and in general."""

import math
import statistics
from collections import deque
from dataclasses import dataclass

_SHORTEST_DUPLICATE_DELAY = 2.0
_LONGEST_BACKOFF = 32  # times what a batch takes there, so that trying a slow source costs little


@dataclass(slots=True)
class SpeedEstimate:
    """One source."""

    workers: int
    share: float  # how many of them we may count on
    heard_at: float  # when a batch last came back, or it ceased to be idle
    backoff: float  # how long it may go unused, in multiples of its forecast
    open_tasks: int = 0  # batches in flight
    has_delivered: bool = False
    crashes: int = 0  # since it last did
    batch_seconds: float | None = None  # that a batch takes when it need not queue

    def queue_factor(self) -> float:
        """How many batches' time the next one would take."""
        return max(1.0, (self.open_tasks + 1) / self.share)

    def has_room(self, depth: int) -> bool:
        return self.open_tasks < math.ceil(depth * self.share)

    def forecast(self, now: float, usual: float) -> float:
        """When the next batch would be back. A source that has gone quiet is at least that slow."""
        seconds = usual if self.batch_seconds is None else self.batch_seconds
        return max(seconds, now - self.heard_at if self.open_tasks else 0) * self.queue_factor()

    def is_due_a_probe(self, now: float, forecast: float) -> bool:
        """One that is passed over as slow may have recovered, or just have been starting up."""
        return not self.open_tasks and now - self.heard_at >= self.backoff * max(forecast, 0.01)

    def record_task(self, now: float, is_best: bool) -> None:
        if not self.open_tasks:
            self.heard_at = now
        self.open_tasks += 1
        self.backoff = 1.0 if is_best else min(max(1, 2 * self.backoff), _LONGEST_BACKOFF)

    def record_batch(self, seconds: float, now: float) -> None:
        self.heard_at, self.has_delivered, self.crashes = now, True, 0
        if self.batch_seconds is None or seconds < self.batch_seconds / 8:
            self.batch_seconds = seconds
        else:
            self.batch_seconds += (seconds - self.batch_seconds) / 8

    def record_crash(self, now: float) -> None:
        """One whose workers do nothing else is passed over like a slow one."""
        self.crashes += 1
        if self.crashes > 2:
            self.batch_seconds = max(self.batch_seconds or 0, min(self.crashes, 10))
            self.heard_at = now


class DuplicateDelay:
    """How long a batch may take before it is also given to another worker."""

    def __init__(self) -> None:
        self._latencies: deque[float] = deque(maxlen=32)
        self._needless_latency = (
            0.0  # how long a batch took that came back before its duplicate did
        )

    def record_batch(self, latency: float, beat_duplicate: bool) -> None:
        self._latencies.append(latency)
        # While that is remembered, batches as slow get no duplicate, and must keep it fresh.
        is_needless = beat_duplicate or self._needless_latency > _SHORTEST_DUPLICATE_DELAY
        self._needless_latency = max(0.995 * self._needless_latency, latency if is_needless else 0)

    def seconds(self) -> float:
        if not self._latencies:  # workers may take any time to start
            return math.inf
        usual = max(statistics.median(self._latencies), self._latencies[-1])
        return max(_SHORTEST_DUPLICATE_DELAY, 3 * usual, 1.5 * self._needless_latency)
