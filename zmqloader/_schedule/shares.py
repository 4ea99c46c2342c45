"""Divides a pool's workers among its trainers. It has no socket, clock or thread.

A trainer sizes its window by its shares, so that all the windows together are about what one
trainer alone would have. A share reserves no worker.

The rules:
- The active trainers have equal shares.
- A share at most doubles in a round, and a resting trainer has the smallest. So ranks that start
  together, or wake together after a checkpoint, do not each ask for the whole pool.
"""

from dataclasses import dataclass

_SILENT_ROUNDS = 3


@dataclass(slots=True)
class _Holder:
    share: float
    active: bool = True
    silence: int = 0  # rounds


class Shares:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._holders: dict[bytes, _Holder] = {}

    def open(self, trainer: bytes, ranks: int) -> float:
        """It starts an epoch. The other ranks of its job may be about to come."""
        known = self._holders.pop(trainer, None)
        share = known.share if known else self._workers / max(len(self._holders) + 1, ranks)
        self._holders[trainer] = _Holder(share)
        return share

    def hear(self, trainer: bytes, active: bool) -> None:
        if holder := self._holders.get(trainer):
            holder.active, holder.silence = active, 0

    def remove(self, trainer: bytes) -> None:
        self._holders.pop(trainer, None)

    def of(self, trainer: bytes) -> float:
        return self._holders[trainer].share if trainer in self._holders else 0.0

    def next_round(self) -> None:
        holders = self._holders.values()
        for holder in holders:
            holder.silence += 1
            holder.active = holder.active and holder.silence <= _SILENT_ROUNDS
        active = sum(holder.active for holder in holders)
        for holder in holders:
            if holder.active:
                holder.share = min(self._workers / active, 2 * holder.share)
            else:
                holder.share = min(self._workers / len(holders), holder.share)
