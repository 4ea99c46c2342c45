"""Carries ZmqLoader's own options over to a DataLoader that a framework rebuilds from it."""

from typing import Any

from zmqloader._trainer.install import patch_dataloader
from zmqloader._trainer.settings import Options

# Pickles written by release 0.1.0 look for Options here too.
__all__ = ["Options", "TaggedTimeout"]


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
