"""This module decides how many small batches a loader asks for at a time, which is a bundle.

A message and the wake-ups that it causes cost more than a small batch does. So while batches are
small and quick, the window is as many times wider as a bundle has batches, and is refilled a
bundle at a time. These are the rules:

- A bundle takes a worker at most BUNDLE_SECONDS to make, and the loop at most as long to use. A
  loop with a longer step therefore has the usual window.
- A bundle holds at most BUNDLE_BYTES, going by the epoch's largest batch so far.
- The wider window holds at most _WIDEST_WINDOW batches. It never reaches the end of the epoch,
  where a sampler may use its generator again.
"""

import statistics

from zmqloader._wire.messages import LARGEST_BUNDLE

BUNDLE_SECONDS = 0.008
BUNDLE_BYTES = 4 << 20
_WIDEST_WINDOW = 512
_BATCHES_MEASURED = 16  # for each decision


class BundleSize:
    """Measures an epoch's batches. `batches` is how many it has left, or 0 for no bundles."""

    def __init__(self, batches: int = 0) -> None:
        self._batches = batches
        self._by_making = self._by_loop = 1
        self._largest = 1
        self._making: list[float] = []
        self._in_loop: list[float] = []

    def record_batch(self, size: int, seconds: float) -> None:
        """Note a batch's bytes, and how long its worker took to make it."""
        self._largest = max(self._largest, size)
        self._making.append(seconds)
        if len(self._making) >= _BATCHES_MEASURED:
            self._by_making = _how_many_fit(self._making)

    def record_loop(self, seconds: float, batches: int) -> None:
        """Note how long the loop took to use some batches."""
        self._in_loop += [seconds / batches] * batches
        if len(self._in_loop) >= _BATCHES_MEASURED:
            self._by_loop = _how_many_fit(self._in_loop)

    def choose(self, taken: int, window: int) -> int:
        """Return how many batches a bundle has now. `window` is the usual one."""
        before_end = (self._batches - taken - 1) // (window + 1)
        by_size = min(BUNDLE_BYTES // self._largest, _WIDEST_WINDOW // max(1, window))
        return max(1, min(self._by_making, self._by_loop, by_size, before_end))


def _how_many_fit(seconds: list[float]) -> int:
    """Return how many of a usual one of these times fit in a bundle, and empty the list."""
    usual = statistics.median(seconds)
    seconds.clear()
    return int(BUNDLE_SECONDS / max(usual, BUNDLE_SECONDS / LARGEST_BUNDLE))
