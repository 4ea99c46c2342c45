"""Defines the loader's own options, and reads a loader's attributes into settings and a job.

The `Settings` say where batches are made. The `Job` says what a worker does to make one.
"""

import math
import multiprocessing
import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    IterDataPipe,
    MapDataPipe,
    RandomSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from zmqloader._base import torch_private
from zmqloader._base.errors import check_seeding, warn
from zmqloader._base.start_method import chosen_start_method
from zmqloader._client.discovery import PoolSpec, key_for
from zmqloader._fetch.job import Job, Seeding
from zmqloader._fetch.stream.tracker import StreamTracker
from zmqloader._schedule.scheduler import PendingBatch
from zmqloader._trainer.ahead.plan import Plan
from zmqloader._trainer.auto.host import cpu_share
from zmqloader._trainer.auto.sizer import Sizer
from zmqloader._trainer.sampler.seekable import can_seek
from zmqloader._trainer.sampler.shard import ShardSampler
from zmqloader._wire.keys import Key
from zmqloader._workers.processes import FORKS_BY_DEFAULT

HANG_SECONDS = 300.0
MAX_REPLACED = 0.05
_MOST_AUTO_WORKERS = 64  # or twice the CPUs, if that is more


class AutoWorkers(int):
    """A loader's `num_workers` if it was given "auto". Its value is this rank's share of the CPUs.

    Torch and frameworks need a number there, and they pass it on to a loader that they rebuild.
    """

    def __new__(cls) -> "AutoWorkers":
        return super().__new__(cls, math.ceil(cpu_share()))

    def __reduce__(self) -> tuple[Any, ...]:
        return AutoWorkers, ()


torch.serialization.add_safe_globals([AutoWorkers])  # Scripts put their settings in checkpoints.


@dataclass(frozen=True)
class Options:
    """The arguments that ZmqLoader has and DataLoader lacks. ZmqLoader describes each.

    Pickled loaders hold the field names, so no field may be renamed.
    """

    seeding: Seeding
    pools: tuple[PoolSpec, ...] = ()
    key_file: str | os.PathLike[str] | None = None
    device: torch.device | None = None
    check_finite: bool = False
    encrypt: bool = False
    pool_timeout: float | None = None
    hang_timeout: float = HANG_SECONDS
    on_error: Literal["raise", "replace"] = "raise"
    max_replaced: float = MAX_REPLACED
    # These hold prefetch_factor and persistent_workers for a loader that has only pools, because
    # DataLoader refuses both arguments without local workers.
    pool_prefetch_factor: int | None = None
    pool_persistent: bool = False
    # The pools are those of `install`. They replace the local workers, in the trainer's folder.
    has_installed_pools: bool = False
    # The program runs under `run --workers auto`.
    has_installed_auto: bool = False

    def __post_init__(self) -> None:
        check_seeding(self.seeding)
        if self.on_error not in ("raise", "replace"):
            raise ValueError(f"on_error must be 'raise' or 'replace', not {self.on_error!r}")
        if not 0 <= self.max_replaced <= 1:
            raise ValueError("max_replaced must be a fraction of the samples, from 0 to 1")
        if not (isinstance(self.hang_timeout, Real) and float(self.hang_timeout) > 0):
            raise ValueError("hang_timeout must be a positive number of seconds, or math.inf")
        if self.pool_timeout is not None and not self.pool_timeout >= 0:
            raise ValueError("pool_timeout must be a number of seconds, math.inf or None")


class Settings(NamedTuple):
    """Which workers and pools a loader uses, and how. An engine is reused while these are equal."""

    num_workers: int  # the loader's argument, or the rank's CPUs for "auto"
    local_workers: int  # the same, or 0 if those workers run on the pools, or the most for "auto"
    is_auto: bool  # the number of local workers changes
    enters_folder: bool  # a pool runs the job in the trainer's working folder, if it has that
    fork: bool  # local workers are forked, not spawned
    pools: tuple[PoolSpec, ...]
    key: Key | None
    encrypt: bool
    pool_timeout: float | None
    hang_timeout: float
    prefetch_factor: int
    in_order: bool
    persistent: bool
    stateful: bool  # each worker has a state of its own, so none can stand in for another
    seeds_samples: bool  # seeding="sample" applies

    @property
    def has_workers(self) -> bool:
        return bool(self.num_workers or self.pools)


class EpochSeed(NamedTuple):
    """The numbers that, with a batch's own number, decide that batch's seed."""

    base_seed: int
    epoch: int  # counts every iter(), including a peek
    rank: int


class EpochStart(NamedTuple):
    """How an epoch's workers begin."""

    seed: EpochSeed
    first_worker: int  # the stateful worker whose batch comes first
    stream_positions: tuple[StreamTracker, ...]  # for each worker's copy of an IterableDataset
    # `plan_epoch` without its first two arguments. Call it once the sampler has given a batch.
    plan_from: Callable[..., Plan | None]
    sizer: Sizer | None  # None unless the number of local workers changes
    on_slow: Callable[[PendingBatch], None]  # called each second with a batch that is slow to come
    batches_to_bundle: int = 0  # how many the epoch has left, or 0 if the window must not widen


def seeding_of(dataset: Any, options: Options) -> Seeding:
    """Return the seeding that applies to a dataset. Raise if the options do not suit it."""
    seeding = "worker" if isinstance(dataset, IterableDataset) else options.seeding
    if options.on_error == "replace" and isinstance(dataset, IterableDataset):
        raise ValueError(
            "on_error='replace' needs a map-style dataset, as an iterator does not outlive its "
            "error. Catch it inside the IterableDataset."
        )
    return seeding


def unbatched(index_sampler: Any) -> Any:
    """Return the sampler inside torch's own BatchSampler, or any other sampler as it is."""
    return index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def check_worker_count(dataset: Any, options: Options, num_workers: int) -> None:
    """Raise ValueError if the batches depend on a number of workers that has not been given."""
    if isinstance(num_workers, AutoWorkers) and seeding_of(dataset, options) == "worker":
        other = "" if isinstance(dataset, IterableDataset) else ", or use seeding='batch'"
        raise ValueError(
            f"num_workers='auto' cannot be used here. {_why_not_auto(dataset)} Give num_workers a "
            f"number{other}."
        )
    if seeding_of(dataset, options) == "worker" and options.pools and not num_workers:
        raise ValueError(
            "with an IterableDataset or seeding='worker', the batches depend on the number of "
            "workers. Set num_workers to the number that the pools are to run."
        )


def _why_not_auto(dataset: Any) -> str:
    cause = "an IterableDataset" if isinstance(dataset, IterableDataset) else "seeding='worker'"
    return f"With {cause}, the batches depend on the number of workers."


def _worker_count(loader: Any) -> int:
    # A plain DataLoader that is given a ZmqLoader's `num_workers` means only the number.
    count: int = loader.num_workers
    return count if hasattr(loader.timeout, "options") else int(count)


def wants_auto(loader: Any, options: Options) -> bool:
    return options.has_installed_auto or isinstance(_worker_count(loader), AutoWorkers)


def read_settings(loader: Any, options: Options) -> Settings:
    count = _worker_count(loader)
    check_worker_count(loader.dataset, options, count)
    stateful = seeding_of(loader.dataset, options) == "worker"
    if options.has_installed_auto and stateful:
        warn(f"this loader keeps num_workers={count}. {_why_not_auto(loader.dataset)}")
    is_replaced = options.has_installed_pools and not options.has_installed_auto
    local = 0 if options.pools and (stateful or is_replaced) else int(count)
    is_auto = wants_auto(loader, options) and local > 0 and not stateful
    return Settings(
        num_workers=int(AutoWorkers() if is_auto else count),
        local_workers=max(_MOST_AUTO_WORKERS, 2 * AutoWorkers()) if is_auto else local,
        is_auto=is_auto,
        enters_folder=options.has_installed_pools,
        fork=_should_fork(loader.multiprocessing_context),
        pools=options.pools,
        key=key_for(options.pools, options.key_file),
        encrypt=options.encrypt,
        pool_timeout=options.pool_timeout,
        hang_timeout=float(options.hang_timeout),
        prefetch_factor=loader.prefetch_factor or options.pool_prefetch_factor or 2,
        in_order=getattr(loader, "in_order", True),
        persistent=loader.persistent_workers or options.pool_persistent,
        stateful=stateful,
        seeds_samples=not stateful and options.seeding == "sample",
    )


def _should_fork(context: Any) -> bool:
    # A rank under mp.spawn inherits "spawn" without asking for it. A fork keeps more of what
    # DataLoader's spawned workers would have: the script's side effects, and shared flags.
    if context is None and multiprocessing.parent_process() is not None:
        return FORKS_BY_DEFAULT
    method = chosen_start_method() if context is None else context.get_start_method()
    return FORKS_BY_DEFAULT if method is None else method == "fork"


def read_job(loader: Any, options: Options) -> Job:
    batched, init = torch_private.is_batched(loader), loader.worker_init_fn
    default = default_collate if batched else default_convert
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        init = torch_private.with_datapipe_sharding(init)
    sampler = unbatched(index_sampler := torch_private.index_sampler_of(loader))
    has_route = type(sampler) is SequentialSampler or (can_seek(sampler) and sampler._has_route)
    is_sharded = isinstance(sampler, ShardSampler)
    return Job(
        dataset=loader.dataset,
        iterable=isinstance(loader.dataset, IterableDataset),
        batched=batched,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        collate_fn=None if loader.collate_fn is default else loader.collate_fn,
        worker_init_fn=init,
        seeding=seeding_of(loader.dataset, options),
        check_finite=options.check_finite,
        substitutes=_covered_length(sampler, loader.dataset)
        if options.on_error == "replace"
        else None,
        # Each pool gets only some of the batches, so whole blocks would be mostly wasted there.
        block_size=(is_sharded and not options.pools and sampler.block_size) or 1,
        is_planned=has_route and (sampler is not index_sampler or not batched),
    )


def _covered_length(sampler: Any, dataset: Any) -> int:
    """Return the dataset's length if the sampler is known to draw from all of it, or else 0.

    Only then may on_error="replace" choose a substitute from the whole dataset.
    """
    source = None
    if type(sampler) in (SequentialSampler, RandomSampler):
        source = sampler.data_source
    elif type(sampler) in (DistributedSampler, ShardSampler):
        source = sampler.dataset if all(getattr(sampler, "weights", None) or ()) else None
    return (length_of(dataset) or 0) if length_of(source) == length_of(dataset) else 0
