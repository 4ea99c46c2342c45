"""Works out from a loader's sampler how its epoch will go through the dataset."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from zmqloader._fetch.job import Job
from zmqloader._fetch.stores import StoreMap
from zmqloader._trainer.ahead.plan import Plan, make_plan
from zmqloader._trainer.ahead.route import Route, in_order
from zmqloader._trainer.batch import BatchIndices
from zmqloader._trainer.ranks import rank_and_size
from zmqloader._trainer.resume.index_stream import IndexStream


def plan_epoch(
    job: Job, index_stream: IndexStream, first: int, sample_bytes: float = 0
) -> Plan | None:
    """Return the plan from batch `first` on, which the sampler must have given already."""
    parts = index_stream.parts
    size = 1 if parts.batcher is None else parts.batcher.batch_size

    def find_route() -> Route | None:
        if not job.is_planned:
            return None
        if place := index_stream.place_of(first):
            route: Route | None = parts.inner._route(*place)
            return route
        return in_order(first * size, len(parts.inner))

    if job.iterable:
        return None
    place = (parts.inner.rank, parts.inner.world_size) if parts.seekable else rank_and_size()
    is_shuffled = any(map(_shuffles_fully, parts.chain))
    stores = StoreMap(job.dataset)
    return make_plan(stores, job.dataset, find_route, is_shuffled, size, place, sample_bytes)


def with_read_ahead(
    job: Job, index_stream: IndexStream, batches: Iterator[BatchIndices]
) -> Iterator[BatchIndices]:
    """Return the same batches' indices, for a loader that makes them in this process."""
    stores = StoreMap(None if job.iterable else job.dataset)
    steps: list[Callable[[BatchIndices], BatchIndices]] = []

    def pass_on(batch: BatchIndices) -> BatchIndices:
        if not steps:
            plan = plan_epoch(job, index_stream, batch.number)
            steps.append(plan.in_this_process(stores) if plan else lambda same: same)
        return steps[0](batch)

    # A generator would not do, as an interrupt inside it would end the epoch.
    return map(pass_on, batches) if stores.remote_stores() else batches


def _shuffles_fully(sampler: Any) -> bool:
    if isinstance(sampler, DistributedSampler):
        return bool(getattr(sampler, "shuffle", False) and not getattr(sampler, "block_size", None))
    return isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
