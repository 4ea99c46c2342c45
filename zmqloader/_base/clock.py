"""Time as it counts for deadlines."""

import time

_LONGEST_GAP_SECONDS = 1.5


class AwakeClock:
    """Stands still while this process is suspended, so that it blames nobody when it wakes.

    Read it at least once a second.
    """

    def __init__(self) -> None:
        self._last_reading = time.monotonic()
        self._uncounted = self._last_reading

    def now(self) -> float:
        real = time.monotonic()
        if real - self._last_reading > _LONGEST_GAP_SECONDS:
            self._uncounted += real - self._last_reading - _LONGEST_GAP_SECONDS
        self._last_reading = real
        return real - self._uncounted
