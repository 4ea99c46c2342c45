"""ZmqLoader: DataLoader's arguments, and ours."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import DataLoader

from zmqloader._trainer.device import check_device
from zmqloader._trainer.iterator import BatchIterator
from zmqloader._trainer.options import Options, TaggedTimeout
from zmqloader._trainer.resources import Resources
from zmqloader._trainer.settings import seeding_of
from zmqloader._wire.addresses import parse_address

T = TypeVar("T")
Self = TypeVar("Self", bound="ZmqLoader[Any]")


class ZmqLoader(DataLoader[T]):
    """A DataLoader whose workers send batches over ZeroMQ, from this machine or from others.

    It takes DataLoader's arguments, and these:

    Args:
        pools: addresses of running `zmqloader serve` pools, as "tcp://HOST:PORT". They work beside
            the `num_workers` local workers.
        key_file: the key shared with the pools. By default $ZMQLOADER_KEY_FILE, or else the user's
            default key file.
        device: deliver batches on this device. For CUDA they are pinned and copied ahead of time.
        seeding: "batch" seeds each batch anew, so that it is the same whichever worker makes it.
            "worker" gives DataLoader's own seeds and batches. An IterableDataset always uses that.
        check_finite: raise on a NaN or an infinity, naming the sample and the field.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        pools: str | Sequence[str] | None = None,
        key_file: str | os.PathLike[str] | None = None,
        device: torch.device | str | int | None = None,
        seeding: Literal["batch", "worker"] = "batch",
        check_finite: bool = False,
    ) -> None:
        if prefetch_factor is not None and prefetch_factor < 1:
            raise ValueError("prefetch_factor must be at least 1")
        self.pools = [
            parse_address(p) for p in ([pools] if isinstance(pools, str) else pools or ())
        ]
        self.key_file = key_file
        self.device = None if device is None else torch.device(device)
        if self.device is not None:
            check_device(self.device)
        self.seeding = seeding
        self.check_finite = check_finite
        # DataLoader allows these two only with local workers, but they apply to pools as well.
        self._pool_only: tuple[int | None, bool] = None, False
        if self.pools and num_workers == 0:
            self._pool_only = prefetch_factor, persistent_workers
            if isinstance(timeout, TaggedTimeout) and self._pool_only == (None, False):  # a rebuild
                self._pool_only = (
                    timeout.options.pool_prefetch_factor,
                    timeout.options.pool_persistent,
                )
            prefetch_factor, persistent_workers = None, False
        seeding_of(dataset, self._options())
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )

    @property
    def timeout(self) -> float:
        return TaggedTimeout(vars(self)["timeout"], self._options())

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        vars(self)["timeout"] = TaggedTimeout(seconds, self._options())  # Lightning reads vars()

    def close(self) -> None:
        """Stop the workers and leave the pools now. Iterating again starts afresh."""
        self._iterator = None
        Resources.of(self).close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def _get_iterator(self) -> Any:
        return BatchIterator(self, self._options())

    def _options(self) -> Options:
        return Options(
            self.seeding,
            tuple(self.pools),
            self.key_file,
            self.device,
            self.check_finite,
            *self._pool_only,
        )
