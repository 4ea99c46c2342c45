"""The arguments that ZmqLoader has and DataLoader lacks, and how they follow a loader around."""

import os
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import torch

from zmqloader._install import check_seeding, patch_dataloader
from zmqloader._link.discovery import Entry
from zmqloader._pool.job import Seeding

HANG_SECONDS = 300.0
MAX_REPLACED = 0.05


@dataclass(frozen=True)
class Options:
    seeding: Seeding
    pools: tuple[Entry, ...] = ()
    key_file: str | os.PathLike[str] | None = None
    device: torch.device | None = None
    check_finite: bool = False
    encrypt: bool = False
    pool_timeout: float | None = None
    hang_timeout: float = HANG_SECONDS
    on_error: Literal["raise", "replace"] = "raise"
    max_replaced: float = MAX_REPLACED
    # For a loader with pools alone, on which DataLoader would refuse its own two arguments.
    pool_prefetch_factor: int | None = None
    pool_persistent: bool = False

    def __post_init__(self) -> None:
        check_seeding(self.seeding)
        if self.on_error not in ("raise", "replace"):
            raise ValueError(f"on_error must be 'raise' or 'replace', not {self.on_error!r}")
        if not 0 <= self.max_replaced <= 1:
            raise ValueError("max_replaced must be a share of the samples, from 0 to 1")
        if not (isinstance(self.hang_timeout, Real) and float(self.hang_timeout) > 0):
            raise ValueError("hang_timeout must be a positive number of seconds, or math.inf")
        if self.pool_timeout is not None and not self.pool_timeout >= 0:
            raise ValueError("pool_timeout must be a number of seconds, math.inf or None")


class TaggedTimeout(float):
    """A loader's `timeout`, which also carries its options.

    accelerate and others rebuild a loader as a plain DataLoader from its attributes, which would
    bring shared memory back. They all copy `timeout`, and DataLoader accepts it with any workers.
    """

    options: Options

    def __new__(cls, seconds: float, options: Options) -> "TaggedTimeout":
        patch_dataloader()
        tagged = super().__new__(cls, seconds)
        tagged.options = options
        return tagged

    def __reduce__(self) -> tuple[Any, ...]:
        return TaggedTimeout, (float(self), self.options)
