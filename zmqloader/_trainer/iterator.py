"""The iterator that a training loop holds."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterDataPipe, dataloader
from torch.utils.data._utils.pin_memory import pin_memory

from zmqloader._trainer.device import Feed, Staged
from zmqloader._trainer.epochs import NOT_READY, InProcessEpoch, WorkerEpoch
from zmqloader._trainer.options import Options
from zmqloader._trainer.ranks import rank_and_size
from zmqloader._trainer.resources import Resources
from zmqloader._trainer.settings import EpochSeed, read_job, read_settings


class BatchIterator:
    """Holds no reference to its loader, which may hold one to it.

    The underscored methods and `_workers` are those of DataLoader's iterators that frameworks use.
    """

    _epoch: WorkerEpoch | InProcessEpoch
    _workers: tuple[()] = ()  # ultralytics terminates these, then calls _shutdown_workers

    def __init__(self, loader: DataLoader[Any], options: Options) -> None:
        self._index_sampler = loader._index_sampler
        self._options = options
        self._settings = read_settings(loader, options)
        self._job = read_job(loader, options)
        self._engines = Resources.of(loader).engines(self._settings)
        self._seed_group = None
        if (
            isinstance(loader.dataset, IterDataPipe)
            and dist.is_available()
            and dist.is_initialized()
        ):
            self._seed_group = dist.new_group(backend="gloo")
        self._start(loader)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """DataLoader.__iter__ calls this for each later epoch when workers are persistent."""
        self._epoch.close()
        self._start(loader)

    def _shutdown_workers(self) -> None:
        self._epoch.close()
        if self._settings.persistent:
            self._engines.close()

    def _start(self, loader: DataLoader[Any]) -> None:
        resources, device = Resources.of(loader), self._options.device
        pinning = resources.pinning(loader.pin_memory, device)
        self._pinned = pinning is not None
        self._feed = None if device is None else resources.feed(device)
        self._ahead: Staged | Exception | None = None
        self._num_yielded = 0
        self._reported_length = loader._IterableDataset_len_called

        sampler, base_seed = self._draw(loader)
        seed = EpochSeed(base_seed, resources.epoch, rank_and_size()[0])
        resources.epoch += 1
        if self._settings.has_workers:
            engine = self._engines.borrow(self._settings, pinning)
            self._epoch = WorkerEpoch(self._engines, engine, float(loader.timeout))
            engine.begin(self._job, seed, sampler)
        else:
            self._epoch = InProcessEpoch(self._job, seed, sampler)

    def _draw(self, loader: DataLoader[Any]) -> tuple[Iterator[Any], int]:
        """Return the epoch's indices and base seed.

        The draws and the calls to iter() are DataLoader's, in its order, so that the same seed
        gives the same samples and leaves the same random state behind.
        """
        shared_seed = self._draw_shared_seed(loader)
        sampler = iter(self._index_sampler)
        base_seed = self._engines.kept_seed(self._settings)
        if base_seed is None:
            draw = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            base_seed = self._engines.base_seed = int(draw)
            if self._settings.has_workers:
                sampler = iter(self._index_sampler)
                self._draw_shared_seed(loader)
        return (itertools.repeat(shared_seed) if self._job.iterable else sampler), base_seed

    def _draw_shared_seed(self, loader: DataLoader[Any]) -> int | None:
        """A DataPipe shuffles alike on all ranks, and then shards."""
        if not isinstance(loader.dataset, IterDataPipe):
            return None
        return int(dataloader._share_dist_seed(loader.generator, self._seed_group))

    def __iter__(self) -> "BatchIterator":
        return self

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __next__(self) -> Any:
        if torch._C._autograd._profiler_enabled():  # marking the span costs too much to do always
            with torch.profiler.record_function("enumerate(DataLoader)#ZmqLoader.__next__"):
                batch = self._next_batch()
        else:
            batch = self._next_batch()
        self._num_yielded += 1
        if self._num_yielded - 1 == self._reported_length:
            warnings.warn(
                f"Length of IterableDataset was reported to be {self._reported_length}, but more "
                "has been fetched. With workers, each must read only its own share.",
                stacklevel=2,
            )
        return batch

    def __reduce__(self) -> Any:
        raise NotImplementedError("a ZmqLoader's iterator cannot be pickled")

    def _next_batch(self) -> Any:
        if self._feed is None:
            return self._pin(self._epoch.next_batch())
        staged, self._ahead = self._ahead, None
        if isinstance(staged, Exception):
            try:
                raise staged
            finally:
                del staged  # or its traceback would keep the workers alive, in a cycle
        batch = self._feed.deliver(staged or self._feed.stage(self._pin(self._epoch.next_batch())))
        self._ahead = self._stage_ahead(self._feed)
        return batch

    def _stage_ahead(self, feed: Feed) -> Staged | Exception | None:
        """Start the next batch's copy now, to run beside the step that is about to begin."""
        try:
            batch = self._epoch.next_batch_if_ready()
            return None if batch is NOT_READY else feed.stage(self._pin(batch))
        except Exception as error:
            return error.with_traceback(None)

    def _pin(self, batch: Any) -> Any:
        # Received tensors are pinned already and pass untouched. This is for batches made in this
        # process, and for classes with a pin_memory() method.
        return pin_memory(batch) if self._pinned else batch
