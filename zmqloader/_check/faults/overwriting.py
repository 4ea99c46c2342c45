"""Looks for a dataset that returns one object again and again, and overwrites it."""

import dataclasses
from collections.abc import Iterator
from itertools import islice, pairwise

from zmqloader._check.faults.results import Result, finding
from zmqloader._check.faults.trials import (
    LEAST_BATCHES,
    Batch,
    Trial,
    by_worker,
    digest_of,
    samples_of,
)


def find_overwritten(real: Trial, batches: list[Batch]) -> Iterator[Result]:
    """Report fields that are equal within each batch, but not when each sample is read alone."""
    samples = samples_of(batches)
    suspects = [
        name
        for name in (samples[0] if len(samples) > len(batches) else ())
        if len({digest_of(sample, name) for sample in samples}) > 1
        and all(len({digest_of(one, name) for one in batch.samples}) == 1 for batch in batches)
    ]
    if not suspects:
        return
    first = by_worker(batches)[0][:LEAST_BATCHES]
    plan = [] if real.job.iterable else [[index] for batch in first for index in batch.indices]
    # The user's collate_fn may need several samples, so `len` stands in for it.
    job = dataclasses.replace(real.job, batch_size=1, collate_fn=len)
    count = real.workers if real.job.iterable else min(real.workers, 1)
    workers = by_worker(real.like(job=job, plan=plan, workers=count).run())
    alone = iter(samples_of(workers[0]) if workers else [])
    pairs = [pair for batch in first for pair in pairwise(islice(alone, len(batch.samples)))]
    fields = [
        name
        for name in suspects
        if sum(digest_of(a, name) != digest_of(b, name) for a, b in pairs) > len(pairs) / 2
    ]
    if fields:
        cause = "the dataset returns one object each time, and overwrites it. Return a copy."
        seen = "All samples of a batch have the same value, but differ when they are read alone."
        yield finding("samples come twice", fields, cause, seen)
