"""Limits how fast the messages of workers are passed on."""

import time
from collections import Counter, defaultdict

BURST, PER_SECOND = 200, 5
_NEW_KINDS_BURST, _NEW_KINDS_PER_SECOND = 50, 1
_MOST_KINDS = 4096


class _Allowance:
    """A number of messages that may pass, which grows with time up to `burst`."""

    def __init__(self, burst: int, per_second: int) -> None:
        self._burst, self._per_second = burst, per_second
        self._left, self._updated = float(burst), time.monotonic()

    def spend(self, cost: int) -> bool:
        """Return False if nothing is left. A large cost may leave a debt."""
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._updated) * self._per_second)
        self._updated = now
        if self._left < 1:
            return False
        self._left -= cost
        return True


class RateLimit:
    """Lets a burst of messages pass, and then a few each second. It counts the others.

    Each group of messages has its own allowance, so a flood in one does not affect another. When
    that is spent, a second allowance admits the first message of each kind.
    """

    def __init__(self) -> None:
        self.left_out: Counter[str] = Counter()  # by group
        self._for_any: dict[str, _Allowance] = defaultdict(lambda: _Allowance(BURST, PER_SECOND))
        self._for_new: dict[str, _Allowance] = defaultdict(
            lambda: _Allowance(_NEW_KINDS_BURST, _NEW_KINDS_PER_SECOND)
        )
        self._seen: set[tuple[str, str]] = set()

    def admits(self, group: str, kind: str, size: int) -> bool:
        """Return True if a message may pass. It counts once more for each 4 KiB of its size."""
        cost = 1 + size // 4096
        if self._for_any[group].spend(cost) or (
            (group, kind) not in self._seen and self._for_new[group].spend(cost)
        ):
            if len(self._seen) >= _MOST_KINDS:
                self._seen.clear()
            self._seen.add((group, kind))
            return True
        self.left_out[group] += 1
        return False
