"""A batch, with the story of how it got here."""

from typing import Any, NamedTuple

from zmqloader._wire.messages import Report

LOCAL, IN_PROCESS = "local", "in-process"


class BatchIndices(NamedTuple):
    number: int
    indices: Any
    error: Exception | None = None  # the sampler's, to be raised in this batch's place
    seconds: float = 0.0  # that the sampler took


class BatchTiming(NamedTuple):
    source: str = IN_PROCESS
    workers: float = 0
    held: float = 0.0  # seconds at the source, queueing and being made
    transfer: float = 0.0  # the rest, from sending the task to having the last byte
    tried_before: tuple[str, ...] = ()  # the sources of the other attempts


class LoadedBatch(NamedTuple):
    batch: Any
    batch_indices: BatchIndices
    report: Report
    timing: BatchTiming
