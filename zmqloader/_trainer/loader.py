"""ZmqLoader: DataLoader's arguments, and ours."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from zmqloader._trainer.device import check_device
from zmqloader._trainer.iterator import BatchIterator
from zmqloader._trainer.resources import Resources
from zmqloader._trainer.switchboard import Settings
from zmqloader._wire.addresses import parse_address
from zmqloader._wire.keys import load_key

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
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise TypeError("ZmqLoader needs a map-style dataset, and this is an IterableDataset")
        if prefetch_factor is not None and prefetch_factor < 1:
            raise ValueError("prefetch_factor must be at least 1")
        self.pools = [
            parse_address(p) for p in ([pools] if isinstance(pools, str) else pools or ())
        ]
        self.key_file = key_file
        self.device = None if device is None else torch.device(device)
        if self.device is not None:
            check_device(self.device)
        self._resources = Resources()

        # DataLoader allows these two only with local workers, but they apply to pools as well.
        remote_only = bool(self.pools) and num_workers == 0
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
            prefetch_factor=None if remote_only else prefetch_factor,
            persistent_workers=persistent_workers and not remote_only,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if remote_only:
            vars(self).update(
                prefetch_factor=prefetch_factor or 2, persistent_workers=persistent_workers
            )
        context = self.multiprocessing_context
        if context is not None and context.get_start_method() != "fork":
            raise ValueError(
                f"ZmqLoader forks its workers, and cannot {context.get_start_method()} them. "
                "Leave out multiprocessing_context, or use a pool."
            )

    def close(self) -> None:
        """Stop the workers and leave the pools now. Iterating again starts afresh."""
        self._iterator = None
        self._resources.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def _get_iterator(self) -> Any:
        return BatchIterator(self)

    def _settings(self) -> Settings:
        return Settings(
            num_workers=self.num_workers,
            pools=tuple(self.pools),
            key=load_key(self.key_file) if self.pools else None,
            prefetch_factor=self.prefetch_factor or 2,
            in_order=self.in_order,
            persistent=self.persistent_workers,
        )
