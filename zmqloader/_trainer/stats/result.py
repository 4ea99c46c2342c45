"""Defines what `ZmqLoader.stats` returns, and how it is printed."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Bottleneck = Literal[
    "none", "model", "sampler", "dataset", "collate", "transfer", "device", "start"
]
STAGES = "sampler", "queue", "dataset", "collate", "transfer", "device"


class Overdue(NamedTuple):
    """A batch that one slow sample has held up."""

    epoch: int
    batch: int
    sample: Any  # its index
    seconds: float  # that the sample took. If it never finished, it took at least so long.


@dataclass(frozen=True)
class SourceStats:
    """The figures for one source of batches: a pool, the local workers, or this process."""

    workers: float  # how many this loader could count on, on average
    batches: int
    retries: int  # batches that it was given, but that another attempt delivered
    stages: dict[str, float]  # seconds, for the mean batch


@dataclass(frozen=True)
class Stats:
    """The figures since the loader was made or `stats(reset=True)` was last called.

    Print them for a table and advice.
    """

    batches: int
    samples: int
    seconds: float  # within epochs
    samples_per_second: float
    waiting: float  # the fraction of those seconds that the loop spent in the loader
    stages: dict[str, float]  # seconds, for the mean batch
    sources: dict[str, SourceStats]  # by a pool's address, "local" or "in-process"
    retries: int
    replaced: int
    slowest: list[tuple[Any, float]]  # the index and the seconds of each of the slowest samples
    bottleneck: Bottleneck
    advice: str
    overdue: tuple[Overdue, ...] = ()  # the worst few

    def __str__(self) -> str:
        overdue = [
            f"Overdue: batch {batch:,} of epoch {epoch:,}, for the sample at index {sample!r} "
            f"({1000 * seconds:,.0f} ms)"
            for epoch, batch, sample, seconds in self.overdue
        ]
        if not self.batches:
            return "\n".join([*overdue, self.advice])
        table = [["ms per batch", "workers", "batches", "retries", *STAGES]]
        for name, source in self.sources.items():
            counts = f"{source.workers:.3g}", f"{source.batches:,}", f"{source.retries:,}"
            table.append([name, *counts, *(f"{1000 * source.stages[s]:,.1f}" for s in STAGES)])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            f"{self.samples:,} samples in {self.seconds:,.1f} s: {self.samples_per_second:,.0f} a "
            f"second. The loop waited {self.waiting:.0%} of the time.",
            *(
                "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
                for name, *cells in table
            ),
        ]
        if self.slowest:
            samples = (f"{index!r} ({1000 * seconds:,.1f} ms)" for index, seconds in self.slowest)
            lines.append(f"Slowest samples: {', '.join(samples)}")
        if self.replaced:
            lines.append(f"Replaced samples: {self.replaced:,}")
        return "\n".join([*lines, *overdue, self.advice])
