"""What a loader keeps from one epoch to the next."""

import copy
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from zmqloader._trainer.device import Feed, make_feed
from zmqloader._trainer.engine import Engine
from zmqloader._trainer.history import History
from zmqloader._trainer.memory import PinnedMemory, PlainMemory, pinning_device
from zmqloader._trainer.replacements import Replacements
from zmqloader._trainer.settings import Settings
from zmqloader._trainer.tally import Tally


class Engines:
    """Lends an engine to each epoch, and closes them all when its last user goes.

    It refers to no loader or iterator, so that clean-up never waits for the cycle collector.
    """

    def __init__(self) -> None:
        self.base_seed: int | None = None
        self._all: set[Engine] = set()
        self._idle: list[Engine] = []
        weakref.finalize(self, _close_all, self._all)

    def kept_seed(self, settings: Settings) -> int | None:
        """Persistent workers keep their base seed. New ones given it would repeat old draws."""
        replaced = settings.stateful and not any(engine.usable for engine in self._idle)
        return self.base_seed if settings.persistent and not replaced else None

    def borrow(self, settings: Settings, pinning: torch.device | None) -> Engine:
        while self._idle:
            engine = self._idle.pop()
            pinned = pinning is not None
            if engine.usable and engine.settings == settings and engine.memory.pinned == pinned:
                return engine
            self._discard(engine)
        engine = Engine(settings, PlainMemory() if pinning is None else PinnedMemory(pinning))
        self._all.add(engine)
        return engine

    def take_back(self, engine: Engine) -> None:
        """Keep it if it has persistent workers, or connections whose pools hold the dataset."""
        if (engine.settings.persistent or engine.settings.pools) and not self._idle:
            engine.end()
            if engine.usable:
                self._idle.append(engine)
                return
        self._discard(engine)

    def close(self) -> None:
        self.base_seed = None
        self._idle.clear()
        _close_all(self._all)

    def _discard(self, engine: Engine) -> None:
        self._all.discard(engine)
        engine.close()


def _close_all(engines: set[Engine]) -> None:
    while engines:
        engines.pop().close()


@dataclass
class Ledger:
    """Shared with the iterators."""

    tally: Tally = field(default_factory=Tally)
    replacements: Replacements = field(default_factory=Replacements)


class Resources:
    def __init__(self, history: History | None = None) -> None:
        self.history = history or History()
        self.ledger = Ledger()
        self._shared = Engines()
        self._private: weakref.WeakSet[Engines] = weakref.WeakSet()
        self._feeds: dict[torch.device, Feed] = {}
        self._cannot_pin = False

    @classmethod
    def of(cls, loader: Any) -> "Resources":
        """Made on first use, as the loader may be a plain DataLoader."""
        if "_zmqloader" not in vars(loader):
            vars(loader)["_zmqloader"] = cls()
        resources: Resources = vars(loader)["_zmqloader"]
        return resources

    def __reduce__(self) -> tuple[type, tuple[History]]:
        """A copy of a loader goes on counting epochs, and gets workers of its own."""
        return Resources, (copy.copy(self.history),)

    def engines(self, settings: Settings) -> Engines:
        """As in DataLoader, persistent local workers belong to their iterator."""
        if not (settings.persistent and settings.num_workers):
            return self._shared
        engines = Engines()
        self._private.add(engines)
        return engines

    def pinning(self, pin_memory: bool, target: torch.device | None) -> torch.device | None:
        device = pinning_device(pin_memory and not self._cannot_pin, target)
        if pin_memory and device is None:
            self._cannot_pin = True  # so that the warning is given once
        return device

    def feed(self, device: torch.device) -> Feed:
        """One side stream for all epochs, as torch caches device memory by stream."""
        if device not in self._feeds:
            self._feeds[device] = make_feed(device)
        return self._feeds[device]

    def close(self) -> None:
        for engines in (self._shared, *self._private):
            engines.close()
