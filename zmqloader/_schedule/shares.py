"""Divides a pool's workers among its trainers. It has no socket, clock or thread.

A trainer sizes its window by its shares, so that all the windows together are about what one
trainer alone would have. A share reserves no worker.

The rules:
- The active trainers have equal shares.
- A share at most doubles in a round, and a resting trainer has the smallest. So ranks that start
  together, or wake together after a checkpoint, do not each ask for the whole pool.
"""

from dataclasses import dataclass

_MOST_SILENT_TICKS = 3


@dataclass(slots=True)
class _Trainer:
    share: float
    active: bool = True
    silent_ticks: int = 0  # rounds


class Shares:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._trainers: dict[bytes, _Trainer] = {}

    def open(self, name: bytes, world_size: int) -> float:
        """It starts an epoch. The other ranks of its job may be about to come."""
        known = self._trainers.pop(name, None)
        share = known.share if known else self._workers / max(len(self._trainers) + 1, world_size)
        self._trainers[name] = _Trainer(share)
        return share

    def set_active(self, name: bytes, active: bool) -> None:
        if trainer := self._trainers.get(name):
            trainer.active, trainer.silent_ticks = active, 0

    def remove(self, name: bytes) -> None:
        self._trainers.pop(name, None)

    def of(self, name: bytes) -> float:
        return self._trainers[name].share if name in self._trainers else 0.0

    def tick(self) -> None:
        trainers = self._trainers.values()
        for trainer in trainers:
            trainer.silent_ticks += 1
            trainer.active = trainer.active and trainer.silent_ticks <= _MOST_SILENT_TICKS
        active = sum(trainer.active for trainer in trainers)
        for trainer in trainers:
            if trainer.active:
                trainer.share = min(self._workers / active, 2 * trainer.share)
            else:
                trainer.share = min(self._workers / len(trainers), trainer.share)
