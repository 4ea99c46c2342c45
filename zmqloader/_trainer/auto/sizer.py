"""Measures a loader and its local workers for the `Policy`, and carries out its decisions."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from zmqloader._trainer.auto.draws import WatchedSampler
from zmqloader._trainer.auto.host import cpu_share, memory_share
from zmqloader._trainer.auto.policy import Period, Policy
from zmqloader._trainer.batch import LOCAL, BatchIndices, LoadedBatch
from zmqloader._workers.local import LocalWorkers

_FIRST_COUNT = 2
_SLOW_START_SECONDS = 0.3
# A worker costs about this many times its own memory, as the trainer holds its batches too.
_MEMORY_FACTOR = 2
# Finding a process's own memory is slow if it has much. It gets this part of the time.
_WEIGHING = 0.005


@dataclass(slots=True)
class _Totals:
    """The sums over a period's batches. Times are in seconds."""

    batches: int = 0
    step: float = 0.0
    wait: float = 0.0
    local: int = 0
    making: float = 0.0


class _Reading(NamedTuple):
    """The clocks at a period's start or end."""

    at: float
    trainer: float  # its CPU seconds
    workers: dict[int, tuple[float, float]]  # by pid: the seconds on a CPU, and waiting for one


class Sizer:
    """Holds a loader's count of local workers from one epoch to the next.

    The loop's thread calls `record`. Once that has set `is_due`, whichever thread holds the sockets
    calls `adjust`, and `record` changes nothing until then.
    """

    def __init__(self, most: int) -> None:
        self.policy = Policy(min(_FIRST_COUNT, math.ceil(cpu_share())), most)
        self.is_due = False
        self._totals = _Totals()
        self._length = 0.0, self.count  # the seconds and the batches after which it is due
        self._start: _Reading | None = None  # None while the last change takes effect
        self._epoch_making = 0.0  # the local workers' seconds for this epoch's batches so far
        self._is_slow_to_start = False
        self._worker_bytes = self._weigh_at = 0.0

    @property
    def count(self) -> int:
        return self.policy.count

    def watched(self, batches: Iterator[BatchIndices]) -> Iterator[BatchIndices]:
        """Return the same batches. The sampler is checked until the workers have been measured."""
        return batches if self._worker_bytes else WatchedSampler(batches)

    def record(self, loaded: LoadedBatch, step: float, wait: float, is_first: bool) -> None:
        """Count a batch, with the seconds that the loop spent in its own code and in the loader."""
        making, totals = loaded.report.loading + loaded.report.collating, self._totals
        is_local = loaded.timing.source == LOCAL
        if is_first and is_local and loaded.timing.held - making > _SLOW_START_SECONDS:
            self._is_slow_to_start = True
        self._epoch_making = making * is_local + (0 if is_first else self._epoch_making)
        if self.is_due:
            return
        if is_local:
            totals.local += 1
            totals.making += making
        totals.batches += 1
        if not is_first:  # No number of workers would shorten that wait.
            sampling = min(wait, loaded.batch_indices.seconds)
            totals.step += step + sampling
            totals.wait += wait - sampling
        # Workers that started together deliver together, so a period has whole rounds of them.
        seconds, batches = self._length
        if totals.batches >= batches and totals.batches % self.count == 0:
            self.is_due = totals.step + totals.wait >= seconds

    def adjust(self, group: LocalWorkers) -> None:
        """End a period, resize the group if the policy says so, and start the next."""
        if not group.pids:  # An epoch has just begun, so the period goes on.
            self.is_due = False
            return
        reading = _read_clocks(group.pids)
        if self._start is not None:
            self.policy.decide(self._period(self._start, reading, group))
        if self.count != group.size:
            # The batches in the window were asked for at the old count.
            self._start, self._length = None, (0.0, max(2 * group.size, self.count))
            group.resize(self.count, self._is_slow_to_start)
        elif self._start is None and group.is_starting:
            self._length = 0.0, self.count
        else:
            self._start, self._length = reading, self.policy.period_length()
        self._totals, self.is_due = _Totals(), False

    def _period(self, start: _Reading, end: _Reading, group: LocalWorkers) -> Period:
        totals, running, queued = self._totals, 0.0, 0.0
        for pid, (on_cpu, in_queue) in end.workers.items():
            before = start.workers.get(pid, (0.0, 0.0))
            running, queued = running + on_cpu - before[0], queued + in_queue - before[1]
        making = totals.making
        if start.workers.keys().isdisjoint(end.workers):
            # The workers are new, so their clocks cover this epoch, with the batches under way.
            making = self._epoch_making + len(end.workers) * making / max(1, totals.local) / 2
        blocked = max(0, making - running - queued)
        # More threads than one in a trainer mostly spin, and yield when a worker wants the CPU.
        trainer = min(1, (end.trainer - start.trainer) / max(end.at - start.at, 1e-9))
        return Period(
            batches=totals.batches,
            step=totals.step / totals.batches,
            wait=totals.wait / totals.batches,
            # The report leaves out the time to send a batch, which the CPU time includes.
            making=max(totals.making, running) / max(1, totals.local),
            local=totals.local / totals.batches,
            cpu_use=running / (running + blocked) if running + blocked else 1,
            cpus=max(cpu_share() - trainer, cpu_share() / 2),
            room=min(self._room_in_memory(group.pids), group.room_in_descriptors()),
        )

    def _room_in_memory(self, pids: list[int]) -> float:
        if pids and (started := time.monotonic()) >= self._weigh_at:
            with suppress(psutil.NoSuchProcess):
                oldest = psutil.Process(pids[0])  # It has copied the most pages of the dataset.
                try:
                    self._worker_bytes = oldest.memory_full_info().uss
                except psutil.AccessDenied:
                    self._worker_bytes = oldest.memory_info().rss
            self._weigh_at = started + (time.monotonic() - started) / _WEIGHING
        return memory_share() / (_MEMORY_FACTOR * self._worker_bytes) if self._worker_bytes else 0


def _read_clocks(pids: list[int]) -> _Reading:
    workers = {}
    for pid in pids:
        with suppress(psutil.Error):
            queued = 0.0
            with suppress(OSError):  # Only Linux says how long a process has waited for a CPU.
                queued = int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
            # These include the programs that the dataset has run.
            workers[pid] = sum(psutil.Process(pid).cpu_times()[:4]), queued
    return _Reading(time.monotonic(), time.process_time(), workers)
