"""Provides the clock by which deadlines are measured."""

import time

_LONGEST_GAP_SECONDS = 1.5


class AwakeClock:
    """A monotonic clock that stands still while this process is suspended.

    Without it, a process that resumes after Ctrl-Z would find that its workers and pools had all
    missed their deadlines. Call `now` at least once a second, because the clock takes a longer gap
    between two calls for a suspension.
    """

    def __init__(self) -> None:
        self._last_reading = time.monotonic()
        self._uncounted = self._last_reading

    def now(self) -> float:
        """Return the seconds for which this process has been awake since the clock was made."""
        real = time.monotonic()
        if real - self._last_reading > _LONGEST_GAP_SECONDS:
            self._uncounted += real - self._last_reading - _LONGEST_GAP_SECONDS
        self._last_reading = real
        return real - self._uncounted
