"""This module divides a pool's workers among its trainers.

A trainer sizes its window by its shares, so that all the windows together are about as large as one
trainer's would be alone. A share reserves no worker. These are the rules:

- The active trainers have equal shares. A trainer is active while its loop asks for batches.
- A share at most doubles in each tick, and an inactive trainer has the smallest share. Ranks that
  start together, or that go on together after a checkpoint, therefore do not each ask for the whole
  pool.
"""

from dataclasses import dataclass

_MOST_SILENT_TICKS = 3  # A trainer that answers no ping for longer counts as inactive.


@dataclass(slots=True)
class _Trainer:
    """One trainer's share, and whether it is using it."""

    share: float
    active: bool = True
    silent_ticks: int = 0


class Shares:
    """The share of each trainer that has opened a job on a pool."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._trainers: dict[bytes, _Trainer] = {}

    def open(self, name: bytes, world_size: int) -> float:
        """Return the share of a trainer that starts an epoch.

        The share leaves room for the active trainers, and for the other ranks of its run, which may
        be about to start too.
        """
        known = self._trainers.pop(name, None)
        active = sum(trainer.active for trainer in self._trainers.values())
        share = max(known.share if known else 0, self._workers / max(active + 1, world_size))
        self._trainers[name] = _Trainer(share)
        return share

    def set_active(self, name: bytes, active: bool) -> None:
        """Record a trainer's answer to a ping."""
        if trainer := self._trainers.get(name):
            trainer.active, trainer.silent_ticks = active, 0

    def remove(self, name: bytes) -> None:
        self._trainers.pop(name, None)

    def of(self, name: bytes) -> float:
        """Return a trainer's share, which is 0 if it has not opened a job."""
        return self._trainers[name].share if name in self._trainers else 0.0

    def tick(self) -> None:
        """Move every share toward its fair size. Call this once a second."""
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
