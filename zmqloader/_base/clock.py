"""Time as it counts for deadlines."""

import time

_LONGEST_STRIDE = 1.5


class AwakeClock:
    """Stands still while this process is suspended, so that it blames nobody when it wakes.

    Read it at least once a second.
    """

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._lost = self._last

    def now(self) -> float:
        real = time.monotonic()
        if real - self._last > _LONGEST_STRIDE:
            self._lost += real - self._last - _LONGEST_STRIDE
        self._last = real
        return real - self._lost
