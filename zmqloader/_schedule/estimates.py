"""How quickly batches come back: from each source, and in general."""

import math
import statistics
from collections import deque
from dataclasses import dataclass

SHORTEST_PATIENCE = 2.0
_LONGEST_REST = 32  # times what a batch takes there, so that trying a slow source costs little


@dataclass(slots=True)
class SpeedEstimate:
    """One source."""

    workers: int
    share: float  # how many of them we may count on
    heard: float  # when a batch last came back, or it ceased to be idle
    rest: float  # how long it may go unused, in multiples of its forecast
    used: int = 0  # batches in flight
    has_delivered: bool = False
    crashes: int = 0  # since it last did
    seconds: float | None = None  # that a batch takes when it need not queue

    def rounds(self) -> float:
        """How many batches' time the next one would take."""
        return max(1.0, (self.used + 1) / self.share)

    def has_room(self, depth: int) -> bool:
        return self.used < math.ceil(depth * self.share)

    def forecast(self, now: float, usual: float) -> float:
        """When the next batch would be back. A source that has gone quiet is at least that slow."""
        seconds = usual if self.seconds is None else self.seconds
        return max(seconds, now - self.heard if self.used else 0) * self.rounds()

    def is_due_a_try(self, now: float, forecast: float) -> bool:
        """One that is passed over as slow may have recovered, or just have been starting up."""
        return not self.used and now - self.heard >= self.rest * max(forecast, 0.01)

    def send(self, now: float, on_merit: bool) -> None:
        if not self.used:
            self.heard = now
        self.used += 1
        self.rest = 1.0 if on_merit else min(max(1, 2 * self.rest), _LONGEST_REST)

    def learn(self, seconds: float, now: float) -> None:
        self.heard, self.has_delivered, self.crashes = now, True, 0
        if self.seconds is None or seconds < self.seconds / 8:
            self.seconds = seconds
        else:
            self.seconds += (seconds - self.seconds) / 8

    def learn_of_crash(self, now: float) -> None:
        """One whose workers do nothing else is passed over like a slow one."""
        self.crashes += 1
        if self.crashes > 2:
            self.seconds, self.heard = max(self.seconds or 0, min(self.crashes, 10)), now


class DuplicateDelay:
    """How long a batch may take before it is also given to another worker."""

    def __init__(self) -> None:
        self._latencies: deque[float] = deque(maxlen=32)
        self._futile = 0.0  # how long a batch took that came back before its duplicate did

    def learn(self, latency: float, beat_duplicate: bool) -> None:
        self._latencies.append(latency)
        # While that is remembered, batches as slow get no duplicate, and must keep it fresh.
        counts = beat_duplicate or self._futile > SHORTEST_PATIENCE
        self._futile = max(0.995 * self._futile, latency if counts else 0)

    def seconds(self) -> float:
        if not self._latencies:  # workers may take any time to start
            return math.inf
        usual = max(statistics.median(self._latencies), self._latencies[-1])
        return max(SHORTEST_PATIENCE, 3 * usual, 1.5 * self._futile)
