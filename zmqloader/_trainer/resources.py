"""Holds what a loader keeps from one epoch to the next."""

import copy
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from zmqloader._fetch.job import Job
from zmqloader._schedule.scheduler import PendingBatch
from zmqloader._trainer import old_paths  # noqa: F401 - needed to unpickle an old loader
from zmqloader._trainer.auto.sizer import Sizer
from zmqloader._trainer.engine.device import Feed, make_feed
from zmqloader._trainer.engine.engine import Engines
from zmqloader._trainer.engine.memory import pinning_device, with_index
from zmqloader._trainer.resume.history import History
from zmqloader._trainer.settings import Settings
from zmqloader._trainer.stats.recorder import StatsRecorder
from zmqloader._trainer.stats.replacements import Replacements


@dataclass
class Recorders:
    """What a loader and its iterators record batches in.

    They share this object, so that `stats(reset=True)` also reaches an iterator that is in use.
    """

    recorder: StatsRecorder = field(default_factory=StatsRecorder)
    replacements: Replacements = field(default_factory=Replacements)

    def watch(self, epoch: int, job: Job, pending: PendingBatch) -> None:
        self.recorder.overdue.watch(epoch, job, pending)


class Resources:
    """A loader's history, recorders, engines and device feeds.

    Old pickles hold this class's path and its one argument, so neither may change.
    """

    def __init__(self, history: History | None = None) -> None:
        self.history = history or History()
        self.recorders = Recorders()
        self.sizer: Sizer | None = None  # None unless the last epoch had num_workers="auto"
        self._shared_engines = Engines()
        self._iterator_engines: weakref.WeakSet[Engines] = weakref.WeakSet()
        self._feeds: dict[torch.device, Feed] = {}
        self._cannot_pin = False
        self._started_with: Any = None  # the settings of the shared engines' persistent workers
        self._owner: int | None = None  # identifies the `__dict__` of the loader that has these

    @classmethod
    def of(cls, loader: Any) -> "Resources":
        """Return a loader's resources. They are made on first use, as it may be a DataLoader."""
        attributes = vars(loader)
        resources: Resources = attributes.get("_zmqloader") or cls()
        if resources._owner not in (None, id(attributes)):  # The loader is a copy of another.
            resources = copy.copy(resources)
        attributes["_zmqloader"], resources._owner = resources, id(attributes)
        return resources

    def __reduce__(self) -> tuple[type, tuple[History]]:
        """A copy of a loader goes on counting epochs, and gets workers of its own."""
        return Resources, (copy.copy(self.history),)

    def engines(self, settings: Settings) -> Engines:
        """Return the engines for a new iterator.

        As in DataLoader, persistent local workers belong to their iterator. All other engines are
        shared.
        """
        if not (settings.persistent and settings.num_workers):
            return self._shared_engines
        engines = Engines()
        self._iterator_engines.add(engines)
        return engines

    def sizer_for(self, settings: Settings) -> Sizer | None:
        """Return what chooses the number of workers, if that is not fixed. It outlives an epoch."""
        self.sizer = (self.sizer or Sizer(settings.local_workers)) if settings.is_auto else None
        return self.sizer

    def renew_engines(self, started_with: Any) -> None:
        """Give later iterators new shared engines, if their workers' settings have changed.

        An iterator that is in use keeps the old ones.
        """
        if started_with != self._started_with:
            self._iterator_engines.add(self._shared_engines)
            self._shared_engines, self._started_with = Engines(), started_with

    def pinning(self, pin_memory: bool, target: torch.device | None) -> torch.device | None:
        """Return the accelerator to pin memory for, or None to use ordinary memory."""
        device = pinning_device(pin_memory and not self._cannot_pin, target)
        if pin_memory and device is None:
            self._cannot_pin = True  # so that the warning is given once
        return device

    def feed(self, device: torch.device) -> Feed:
        """Return what copies batches to `device`.

        All epochs use the same feed and so the same CUDA stream, as torch caches device memory by
        stream.
        """
        if device.type == "cuda":
            device = with_index(device)  # Another GPU may have become current since the last epoch.
        if device not in self._feeds:
            self._feeds[device] = make_feed(device)
        return self._feeds[device]

    def close(self) -> None:
        for engines in (self._shared_engines, *self._iterator_engines):
            engines.close()
