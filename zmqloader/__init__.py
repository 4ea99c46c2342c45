"""A PyTorch data loader that sends batches over ZeroMQ instead of through /dev/shm.

- `ZmqLoader` takes the place of torch's DataLoader. `install()` makes every DataLoader use it.
- `ShardSampler` gives each rank its own samples, and `LengthBatchSampler` batches of like length.
- `pack()` and `StoreWriter` write a dataset as a store, and `StoreDataset` reads one.
- `zmqloader.vision` decodes and crops images. `zmqloader.audio` and `zmqloader.video` do so
  for sound and video.
- `zmqloader.ray` runs pools as Ray actors.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from zmqloader._base.errors import PoolError, StoreError, ZmqLoaderError
from zmqloader._base.start_method import mark_default as _mark_default
from zmqloader._base.version import __version__ as __version__
from zmqloader._trainer.install import install

if TYPE_CHECKING:
    from zmqloader._dataset import StoreDataset
    from zmqloader._pack.from_python import StoreWriter, pack
    from zmqloader._trainer.loader import ZmqLoader
    from zmqloader._trainer.sampler.by_length import LengthBatchSampler
    from zmqloader._trainer.sampler.shard import ShardSampler

__all__ = [
    "LengthBatchSampler", "PoolError", "ShardSampler", "StoreDataset", "StoreError", "StoreWriter",
    "ZmqLoader", "ZmqLoaderError", "install", "pack",
]  # fmt: skip

# A pickle from release 0.1.0 that refers to `install` looks for it in this module.
sys.modules["zmqloader._install"] = sys.modules[install.__module__]

_mark_default()

# These names are imported on first use, so that pools and the command line start without torch.
_LAZY = {
    "LengthBatchSampler": "zmqloader._trainer.sampler.by_length",
    "ShardSampler": "zmqloader._trainer.sampler.shard",
    "StoreDataset": "zmqloader._dataset",
    "StoreWriter": "zmqloader._pack.from_python",
    "ZmqLoader": "zmqloader._trainer.loader",
    "pack": "zmqloader._pack.from_python",
}


def __getattr__(name: str) -> Any:
    if name in ("audio", "video", "vision"):
        return import_module(f"zmqloader.{name}")
    if name == "ray":
        try:
            return import_module("zmqloader.ray")
        except ImportError as error:  # `hasattr` expects an AttributeError.
            raise AttributeError(str(error)) from error
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
