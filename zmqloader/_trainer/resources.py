"""What a loader keeps from one epoch to the next."""

import weakref

import torch

from zmqloader._trainer.device import Feed, make_feed
from zmqloader._trainer.engine import Engine
from zmqloader._trainer.memory import PinnedMemory, PlainMemory, pinning_device
from zmqloader._trainer.switchboard import Settings


class Resources:
    """Shared by a loader and its iterators, and closed when the last of them goes.

    It refers to none of them, so that clean-up never has to wait for the cycle collector.
    """

    def __init__(self, epoch: int = 0, base_seed: int | None = None) -> None:
        self.epoch = epoch
        self.base_seed = base_seed
        self._engines: set[Engine] = set()
        self._idle: list[Engine] = []
        self._feeds: dict[torch.device, Feed] = {}
        self._cannot_pin = False
        weakref.finalize(self, _close_all, self._engines)

    def __reduce__(self) -> tuple[type, tuple[int, int | None]]:
        """A copy of a loader goes on with the same seeds, and gets workers of its own."""
        return Resources, (self.epoch, self.base_seed)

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

    def borrow_engine(self, settings: Settings, pinning: torch.device | None) -> Engine:
        while self._idle:
            engine = self._idle.pop()
            pinned = pinning is not None
            if engine.usable and engine.settings == settings and engine.memory.pinned == pinned:
                return engine
            self._discard(engine)
        engine = Engine(settings, PlainMemory() if pinning is None else PinnedMemory(pinning))
        self._engines.add(engine)
        return engine

    def return_engine(self, engine: Engine) -> None:
        """Keep it if it has persistent workers, or connections whose pools hold the dataset."""
        if (engine.settings.persistent or engine.settings.pools) and not self._idle:
            engine.end()
            if engine.usable:
                self._idle.append(engine)
                return
        self._discard(engine)

    def close(self) -> None:
        self._idle.clear()
        _close_all(self._engines)

    def _discard(self, engine: Engine) -> None:
        self._engines.discard(engine)
        engine.close()


def _close_all(engines: set[Engine]) -> None:
    while engines:
        engines.pop().close()
