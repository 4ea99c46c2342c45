"""Keeps ZmqLoader's own options on a loader, and passes them to one that is rebuilt from it.

accelerate, Ray Train and others rebuild a loader as a plain DataLoader from its attributes, which
would bring shared memory back. They all copy `timeout`, so that is where the options are kept.
A user copies `timeout` too, and means only the seconds. So whenever a loader is given a timeout,
the options on it are dropped, unless `rebuilt_from` finds a framework at work.
"""

import inspect
import sys
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from zmqloader._base.errors import warn
from zmqloader._ship.modules.user_code import is_library
from zmqloader._trainer.install import is_installed, patch_dataloader
from zmqloader._trainer.settings import Options

# Pickles written by release 0.1.0 look for Options here too.
__all__ = ["Options", "TaggedTimeout", "rebuilt_from"]

# These count as frameworks even when they run from a checkout.
_FRAMEWORKS = "accelerate", "lightning", "lightning_fabric", "pytorch_lightning"


class TaggedTimeout(float):
    """A loader's `timeout`, which also holds that loader's options."""

    options: Options
    dataset_id: int | None = None  # identifies the loader's dataset, within this process

    def __new__(cls, seconds: float, options: Options, dataset: Any = None) -> "TaggedTimeout":
        patch_dataloader()
        DataLoader.timeout = _TIMEOUT_SETTER  # type: ignore[assignment]
        tagged = super().__new__(cls, seconds)
        tagged.options = options
        if dataset is not None:
            tagged.dataset_id = id(dataset)
        return tagged

    def __reduce__(self) -> tuple[Any, ...]:
        return TaggedTimeout, (float(self), self.options)


class _TimeoutSetter:
    """Sees to it that every DataLoader's `timeout` holds its own options, or none.

    It has no `__get__`, so the value is read from the loader's `__dict__` as before.
    """

    def __set__(self, loader: Any, timeout: float) -> None:
        dataset, present = vars(loader).get("dataset"), vars(loader).get("timeout")
        if isinstance(present, TaggedTimeout):
            timeout = TaggedTimeout(timeout, present.options, dataset)
        elif isinstance(timeout, TaggedTimeout):
            timeout = _copied_timeout(timeout, dataset, vars(loader).get("num_workers", 0))
        vars(loader)["timeout"] = timeout


_TIMEOUT_SETTER = _TimeoutSetter()


def _copied_timeout(timeout: TaggedTimeout, dataset: Any, num_workers: int) -> float:
    """Return the timeout for a plain DataLoader that is given another loader's."""
    if rebuilt_from(timeout, dataset) is not None:
        return TaggedTimeout(timeout, timeout.options, dataset)
    if timeout.dataset_id != id(dataset):
        return float(timeout)
    warn(
        "this DataLoader has a ZmqLoader's dataset and timeout, but takes none of its options, "
        "such as pools and seeding. To have those, make it a ZmqLoader."
    )
    # The user may have rebuilt it by hand, and count on it to need no shared memory.
    if num_workers and not is_installed():
        return TaggedTimeout(timeout, Options("worker"))
    return float(timeout)


def rebuilt_from(timeout: float, dataset: Any) -> Any:
    """Return the loader that a framework is now rebuilding with these arguments, or None.

    That is a loader with this very timeout and dataset, which was passed to a library's function
    that has not called the user's code since. accelerate may also wrap or shard the dataset.
    """
    frame: FrameType | None = sys._getframe(1) if isinstance(timeout, TaggedTimeout) else None
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package in _FRAMEWORKS or is_library(module, frame.f_code.co_filename):
            names, _, _, values = inspect.getargvalues(frame)
            for loader in map(values.get, names):
                if (
                    isinstance(loader, DataLoader)
                    and getattr(loader, "timeout", None) is timeout
                    and (loader.dataset is dataset or package == "accelerate")
                ):
                    return loader
        elif frame.f_code.co_name not in ("__init__", "__setattr__"):  # those are a subclass's
            break
        frame = frame.f_back
    return None
