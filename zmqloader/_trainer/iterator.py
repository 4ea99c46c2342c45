"""The iterator that a training loop holds."""

import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from zmqloader._pool.job import Job
from zmqloader._trainer.device import Feed, Staged
from zmqloader._trainer.epochs import NOT_READY, InProcessEpoch, WorkerEpoch
from zmqloader._trainer.switchboard import EpochSeed

if TYPE_CHECKING:
    from zmqloader._trainer.loader import ZmqLoader


class BatchIterator:
    """Holds no reference to its loader, which may hold one to it."""

    _epoch: WorkerEpoch | InProcessEpoch

    def __init__(self, loader: "ZmqLoader[Any]") -> None:
        self._index_sampler = loader._index_sampler
        self._start(loader)

    def _reset(self, loader: "ZmqLoader[Any]", first_iter: bool = False) -> None:
        """DataLoader.__iter__ calls this for each later epoch when workers are persistent."""
        self._epoch.close()
        self._start(loader)

    def _start(self, loader: "ZmqLoader[Any]") -> None:
        resources, settings = loader._resources, loader._settings()
        device = None if loader.device is None else torch.device(loader.device)
        pinning = resources.pinning(loader.pin_memory, device)
        self._pinned = pinning is not None
        self._feed = None if device is None else resources.feed(device)
        self._ahead: Staged | Exception | None = None

        # The calls to iter() and the draw are DataLoader's, so that the same seed gives the same
        # order and leaves the same random state behind.
        sampler = iter(self._index_sampler)
        if not settings.persistent or resources.base_seed is None:
            draw = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            resources.base_seed = int(draw)
            if settings.num_workers or settings.pools:
                sampler = iter(self._index_sampler)
        seed = EpochSeed(resources.base_seed, resources.epoch, _rank())
        resources.epoch += 1

        collate_fn = None if loader.collate_fn is default_collate else loader.collate_fn
        job = Job(loader.dataset, loader._auto_collation, collate_fn, loader.worker_init_fn)
        if settings.num_workers or settings.pools:
            engine = resources.borrow_engine(settings, pinning)
            self._epoch = WorkerEpoch(resources, engine, loader.timeout)
            engine.begin(job, seed, sampler)
        else:
            self._epoch = InProcessEpoch(job, seed, sampler)

    def __iter__(self) -> "BatchIterator":
        return self

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __next__(self) -> Any:
        if self._feed is None:
            return self._pin(self._epoch.next_batch())
        staged, self._ahead = self._ahead, None
        if isinstance(staged, Exception):
            raise staged
        batch = self._feed.deliver(staged or self._feed.stage(self._pin(self._epoch.next_batch())))
        self._ahead = self._stage_ahead(self._feed)
        return batch

    def __reduce__(self) -> Any:
        raise NotImplementedError("a ZmqLoader's iterator cannot be pickled")

    def _stage_ahead(self, feed: Feed) -> Staged | Exception | None:
        """Start the next batch's copy now, to run beside the step that is about to begin."""
        try:
            batch = self._epoch.next_batch_if_ready()
            return None if batch is NOT_READY else feed.stage(self._pin(batch))
        except Exception as error:
            return error

    def _pin(self, batch: Any) -> Any:
        # Received tensors are pinned already and pass untouched. This is for batches made in this
        # process, and for classes with a pin_memory() method.
        return pin_memory(batch) if self._pinned else batch


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
