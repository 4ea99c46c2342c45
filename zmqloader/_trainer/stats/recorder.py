"""Adds up where the loop's time goes, batch by batch."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from zmqloader._base.cpus import usable_cpus
from zmqloader._trainer.auto.policy import Policy
from zmqloader._trainer.batch import IN_PROCESS, LOCAL, LoadedBatch
from zmqloader._trainer.stats.advice import Measurements, advise
from zmqloader._trainer.stats.overdue import SHORTEST_SECONDS, OverdueBatches
from zmqloader._trainer.stats.result import STAGES, Bottleneck, Overdue, SourceStats, Stats

_SLOWEST_KEPT = 5


@dataclass(slots=True)
class _Source:
    """The totals for one source of batches: a pool, the local workers, or this process."""

    workers: float = 0  # summed over the batches
    batches: int = 0
    retries: int = 0
    last_seen: int = 0  # the last epoch in which it made a batch, as the recorder counts them
    seconds: list[float] = field(default_factory=lambda: [0.0] * len(STAGES))

    @property
    def mean_workers(self) -> float:
        return self.workers / max(1, self.batches)


class StatsRecorder:
    """Collects the times of a loader's batches, and sums them up as `Stats`."""

    def __init__(self) -> None:
        self.overdue = OverdueBatches()
        self._epoch = 0  # the loader's own number for it
        self._sources: defaultdict[str, _Source] = defaultdict(_Source)
        self._batches = self._samples = self._replaced = self._epochs = self._firsts = 0
        self._in_loop = self._waited = self._starting = self._fetching = 0.0
        self._slowest: list[tuple[Any, float]] = []
        self._threshold = 0.0  # the seconds that a sample must exceed to join the slowest

    def start_epoch(self, epoch: int, waited: float) -> None:
        self._epoch = epoch
        self._epochs += 1
        self.add_time(0, waited, True)

    def add_time(self, in_loop: float, waited: float, is_first: bool) -> None:
        """Count the seconds that the loop spent in its own code, and then in the loader."""
        self._in_loop += in_loop
        self._waited += waited
        if is_first:
            self._starting += waited

    def add_batch(self, loaded: LoadedBatch, on_device: float, is_first: bool) -> None:
        _, batch_indices, report, timing = loaded
        self._batches += 1
        self._firsts += is_first
        self._samples += report.samples
        self._replaced += len(report.replaced)
        self._fetching += report.fetching
        source = self._sources[timing.source]
        source.batches += 1
        source.workers += timing.workers
        source.last_seen = self._epochs
        seconds = source.seconds  # in the order of STAGES
        if not is_first:  # the first batch also waits for the shuffle and the workers' start
            seconds[0] += batch_indices.seconds
            seconds[1] += max(0, timing.held - report.loading - report.collating)
        seconds[2] += report.loading
        seconds[3] += report.collating
        seconds[4] += timing.transfer
        seconds[5] += on_device
        for name in timing.tried_before:
            self._sources[name].retries += 1
        self.overdue.recent.append(making := report.loading + report.collating)
        if report.slowest > self._threshold or report.slowest > SHORTEST_SECONDS:
            with suppress(TypeError, StopIteration):
                indices = (
                    [batch_indices.indices] if report.slowest_at < 0 else batch_indices.indices
                )
                index = next(islice(indices, max(0, report.slowest_at), None))
                self._add_slow(index, report.slowest)
                if report.slowest > SHORTEST_SECONDS:
                    slow = Overdue(self._epoch, batch_indices.number, index, report.slowest)
                    self.overdue.add(slow, making)

    def summarize(self, persistent: bool, policy: Policy | None = None) -> Stats:
        """`policy` is what chooses the number of local workers, if that is not fixed."""
        # Another thread may be adding a batch, so this works on a copy.
        known = dict(self._sources)
        sources = {
            name: SourceStats(s.mean_workers, s.batches, s.retries, _means(s.seconds, s.batches))
            for name, s in known.items()
        }
        totals = [sum(s.seconds[n] for s in known.values()) for n in range(len(STAGES))]
        stages, seconds = _means(totals, self._batches), self._in_loop + self._waited
        waiting = self._waited / seconds if seconds else 0.0
        conclusion: tuple[Bottleneck, str] = "none", "No batch has been taken yet."
        if self._batches and known:
            conclusion = advise(self._measurements(known, stages, waiting, persistent), policy)
        return Stats(
            self._batches, self._samples, seconds, self._samples / seconds if seconds else 0.0,
            waiting, stages, sources, sum(source.retries for source in sources.values()),
            self._replaced, self._slowest.copy(), *conclusion, tuple(self.overdue.worst()),
        )  # fmt: skip

    def _measurements(
        self,
        sources: dict[str, _Source],
        stages: dict[str, float],
        waiting: float,
        persistent: bool,
    ) -> Measurements:
        latest = max(source.last_seen for source in sources.values())
        active = {n: s.mean_workers for n, s in sources.items() if s.last_seen == latest}
        slowest_source = max(sources, key=lambda name: sources[name].seconds[4])
        return Measurements(
            waiting=waiting,
            starting=self._starting / ((self._in_loop + self._waited) or 1),
            step=self._in_loop / self._batches,
            wait=max(0, self._waited - self._starting) / max(1, self._batches - self._firsts),
            stages=stages,
            workers=sum(active.values()),
            spare_cpus=usable_cpus() - active.get(LOCAL, 0),
            is_remote=slowest_source not in (LOCAL, IN_PROCESS),
            could_persist=IN_PROCESS not in active and self._epochs > 1 and not persistent,
            epoch_batches=self._batches / self._firsts if self._firsts else math.inf,
            slowest=self._slowest[0][1] if self._slowest else 0,
            fetching=self._fetching / self._batches,
        )

    def _add_slow(self, index: Any, seconds: float) -> None:
        """Add a sample to the slowest ones. Each index is listed once, with its longest time."""
        others = {repr(other): (other, took) for other, took in self._slowest}
        others[repr(index)] = index, max(seconds, others.get(repr(index), (0, 0))[1])
        self._slowest = sorted(others.values(), key=lambda pair: -pair[1])[:_SLOWEST_KEPT]
        if len(self._slowest) == _SLOWEST_KEPT:
            self._threshold = self._slowest[-1][1]


def _means(totals: list[float], count: int) -> dict[str, float]:
    return {stage: total / max(1, count) for stage, total in zip(STAGES, totals, strict=True)}
