"""Defines a loaded batch with its indices and its timing, which `stats()` adds up."""

from typing import Any, NamedTuple

from zmqloader._wire.messages import Report

# The names of the sources that are not pools. A pool's name is its address.
LOCAL, IN_PROCESS = "local", "in-process"


class BatchIndices(NamedTuple):
    """What the sampler gave for one batch."""

    number: int  # within the epoch, counted from 0
    indices: Any
    error: Exception | None = None  # raised by the sampler, to be raised in this batch's place
    seconds: float = 0.0  # how long the sampler took
    # Under seeding="sample", how often the epoch had each index before. Empty stands for zeros.
    repeats: tuple[int, ...] = ()


class BatchTiming(NamedTuple):
    """Where a batch was made, and how long it took to get from there."""

    source: str = IN_PROCESS
    workers: float = 0  # how many workers the loader could count on at that source
    held: float = 0.0  # seconds spent at the source, in its queue and being made
    transfer: float = 0.0  # the other seconds between sending the task and having the last byte
    tried_before: tuple[str, ...] = ()  # the sources of the other attempts


class LoadedBatch(NamedTuple):
    """A batch with its indices, the report of whoever made it, and its timing."""

    batch: Any
    batch_indices: BatchIndices
    report: Report
    timing: BatchTiming
