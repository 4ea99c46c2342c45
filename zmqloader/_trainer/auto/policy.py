"""Decides how many local workers a loader has. It has no socket, clock or thread.

Its caller measures a period at the present count, and gets the count for the next. The rules are:

- A loop that waits gets as many workers as would keep it fed, if each were as quick as now.
- The workers may use the rank's share of the CPUs. A worker that mostly waits for I/O counts as a
  part of one, so there can be more workers than CPUs.
- One step takes at most half of the free memory. When memory runs short, workers go at once.
- Workers go that have stood idle for several periods, or that only seem to slow each other down.
- Each change that no limit has forced is a trial. It is undone if more workers did not shorten the
  wait, or if fewer lengthened it. The next trial in that direction is then smaller, and comes after
  a pause, which doubles each time. A job that has changed its pace ends the pauses.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

Limit = Literal["", "cpus", "memory", "most", "no gain"]

_FED = 0.03  # a loop that waits for less of its time than this needs no more workers
_HEADROOM = 1.2  # times the workers that would just keep up
_MOSTLY_BUSY = 0.6  # of the workers' time
_ONLY_COMPUTING = 0.8  # of a CPU
_CROWDED = 1.3  # times the shortest time that a batch has taken
_LARGEST_STEP, _SMALL_STEP = 16.0, 1.5  # as factors of the count
# A trial must raise the rate by this power of the factor that it would in the best case.
_LEAST_EFFECT = 0.3
_LEAST_GAIN = 1.02
# What a lower count may lose of the rate. That is harder to measure if the loop was not fed.
_MOST_LOSS, _MOST_LOSS_IF_WAITING = 0.015, 0.04
_NEW_PACE = 1.5  # a job has changed once a batch or a step takes this many times as long
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 256.0
_SHORT_PERIOD_SECONDS, _LONG_PERIOD_SECONDS = 0.05, 1.0
_PERIODS_TO_SHRINK = 3


class Period(NamedTuple):
    """What was measured at one count. Times are in seconds, and are means for one batch."""

    batches: int
    step: float  # the loop's own time
    wait: float  # the loop's time in the loader
    making: float  # a local worker's time
    local: float  # the fraction of the batches that local workers made, and not pools
    cpu_use: float  # the part of a CPU that a busy worker uses, if it need not wait for one
    cpus: float  # that the workers may use
    room: float  # how many more workers would fit in memory. It is negative if that is short.

    @property
    def pace(self) -> float:
        return max(self.step + self.wait, 1e-9)

    @property
    def busy(self) -> float:
        """The mean number of workers that were making a batch."""
        return self.making * self.local / self.pace

    @property
    def needed(self) -> float:
        """The number of workers with which the loop would just not wait."""
        return self.making * (1 / max(self.step, 1e-9) - (1 - self.local) / self.pace)

    @property
    def is_fed(self) -> bool:
        return self.wait < _FED * self.pace

    @property
    def most_for_cpus(self) -> int:
        # Workers that wait for I/O leave gaps, which a few more of them fill.
        use = max(self.cpu_use, 0.001)
        return max(1, math.ceil(self.cpus / use * (1.5 - use / 2) - 0.4))


@dataclass
class _Pause:
    """Holds back the trials in one direction."""

    until: float = 0.0
    seconds: float = 0.0  # the last pause's length, or 0 if the last trial succeeded

    def start(self, now: float) -> None:
        self.seconds = min(max(_FIRST_PAUSE_SECONDS, 2 * self.seconds), _LONGEST_PAUSE_SECONDS)
        self.until = now + self.seconds


class Policy:
    """Holds the count, and changes it by the rules above."""

    def __init__(self, count: int, most: int) -> None:
        self.count = count
        self.limit: Limit = ""  # why a loop that waits gets no more workers
        self._most = most
        self._now = 0.0  # the periods' seconds so far
        self._recent: deque[Period] = deque(maxlen=_PERIODS_TO_SHRINK)  # at this count
        self._trial: tuple[int, Period] | None = None  # the count and the period before it
        self._up, self._down = _Pause(), _Pause()
        self._paused_at: Period | None = None
        self._quickest = math.inf  # the shortest `making`
        self._is_growing = True

    def period_length(self) -> tuple[float, int]:
        """Return the seconds and the batches that the next period must have at least.

        A loop that waits for much of its time should get its workers soon, and shows large effects.
        Small effects take longer to see.
        """
        if self._is_growing:
            return _SHORT_PERIOD_SECONDS, 2 * self.count
        return _LONG_PERIOD_SECONDS, 4 * self.count

    def decide(self, period: Period) -> int:
        """Return the count for the next period."""
        self._now += period.batches * period.pace
        if self._is_growing:
            # A short period may live on batches that were made before it, and show too little wait.
            sustained = period.making * period.local / self.count - period.step
            period = period._replace(wait=max(period.wait, sustained))
        if period.local:
            self._quickest = min(self._quickest, period.making)
        trial, self._trial, self._is_growing = self._trial, None, False
        self._recent.append(period)
        if period.room < 0:
            self.limit = "memory"
            self._up.start(self._now)
            return self._change(self.count + math.floor(max(period.room, -self.count / 2)))
        if trial is not None and not self._keeps(*trial, period):
            return self._change(trial[0])
        self._notice_new_pace(period)
        allowed = max(each.most_for_cpus for each in self._recent)
        if allowed < self.count and len(self._recent) == _PERIODS_TO_SHRINK:
            return self._change(allowed)
        count = self._fewer(period) or self._more(period)
        if count:
            self._trial = self.count, period
            self._is_growing = count >= 2 * self.count and period.wait > period.step
        return self._change(count or self.count)

    def _change(self, count: int) -> int:
        if (count := max(1, count)) != self.count:
            self.count = count
            self._recent.clear()
        return count

    def _keeps(self, old_count: int, before: Period, after: Period) -> bool:
        """Judge a trial. Only the waits are compared, as the loop's own time is not our doing."""
        gain = (after.step + before.wait) / after.pace
        if self.count > old_count:
            best = min(self.count / old_count, before.pace / max(before.step, 1e-9))
            pause, keeps = self._up, after.is_fed or gain >= max(_LEAST_GAIN, best**_LEAST_EFFECT)
            self.limit = "" if keeps else "no gain"
        else:
            loss = _MOST_LOSS_IF_WAITING if before.wait > before.step else _MOST_LOSS
            pause, keeps = self._down, after.is_fed or gain >= 1 - loss
        if keeps:
            pause.seconds, self._paused_at = 0, after
            # The opposite trial would only lead back.
            if pause is self._up and after.is_fed:
                self._down.start(self._now)
        else:
            pause.start(self._now)
            self._paused_at = before
        return keeps

    def _notice_new_pace(self, period: Period) -> None:
        before = self._recent[-2].making if len(self._recent) > 1 else 0
        if before and period.making > _NEW_PACE * before:  # The count is not the cause.
            self._quickest *= period.making / before
        if (old := self._paused_at) is None:
            return
        # A step that is a small part of the time may change without any effect.
        least = min(old.pace, period.pace) / 2
        pairs = (old.making, period.making), (max(old.step, least), max(period.step, least))
        if any(max(pair) > _NEW_PACE * min(pair) for pair in pairs):
            self._up, self._down, self._paused_at = _Pause(), _Pause(), None

    def _is_crowded(self, period: Period) -> bool:
        """Return True if the loop waits for workers that seem to slow each other down.

        Workers that only compute have a CPU each, so it is other programs that slow those down.
        """
        is_slower = period.making > _CROWDED * self._quickest
        return is_slower and not period.is_fed and period.cpu_use < _ONLY_COMPUTING

    def _more(self, period: Period) -> int:
        """Return a higher count to try, or 0."""
        if period.is_fed:
            self.limit = ""
            return 0
        limits: dict[Limit, float] = {
            "cpus": period.most_for_cpus,
            "memory": self.count + max(period.room / 2, min(period.room, 1)),
            "most": self._most,
        }
        limit = min(limits, key=limits.__getitem__)
        if limits[limit] < self.count + 1:
            self.limit = limit
            return 0
        # After a trial that failed, there must be enough periods to try fewer workers first.
        if self._now < self._up.until or (
            self._up.seconds and len(self._recent) < _PERIODS_TO_SHRINK
        ):
            return 0
        self.limit = ""
        if period.busy < _MOSTLY_BUSY * self.count:
            # Slow batches may be holding up the others. More workers make the window longer.
            wanted = _SMALL_STEP * self.count
        else:
            step = _SMALL_STEP if self._up.seconds or self._is_crowded(period) else _LARGEST_STEP
            wanted = min(_HEADROOM * period.needed, step * self.count)
        return int(min(max(math.ceil(wanted), self.count + 1), limits[limit]))

    def _fewer(self, period: Period) -> int:
        """Return a lower count to try, or 0."""
        if len(self._recent) < _PERIODS_TO_SHRINK or self._now < self._down.until:
            return 0
        count = math.ceil(_HEADROOM * max(each.busy for each in self._recent))
        if self._is_crowded(period):
            uncrowded = math.ceil(_CROWDED * self.count * self._quickest / period.making)
            count = min(count, uncrowded, math.floor(0.8 * self.count))
        count = max(1, count, math.floor(0.8 * self.count) if self._down.seconds else 0)
        return count if count < self.count else 0
