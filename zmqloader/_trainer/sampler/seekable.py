"""What the resume code needs from a sampler whose order can be computed from any position.

The functions here recognise such a sampler by its class and not by its attributes, because a
user's sampler may have attributes of the same names that mean something else.
"""

from collections.abc import Iterator
from typing import Any, Protocol, TypeGuard

from zmqloader._trainer.ahead.route import Route
from zmqloader._trainer.sampler.shard import ShardSampler


class SeekableSampler(Protocol):
    """A sampler that computes one order for all ranks, and can start at any position in it.

    The loader resumes it without running it from the start, even on another world size.
    """

    # The epoch whose order the next iteration gives. To restore it, the loader assigns to it and
    # does not call `set_epoch`, which would stop the sampler from counting epochs by itself.
    epoch: int

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def _indices(self, epoch: int, start: int, lanes: int) -> Iterator[Any]:
        """Yield this rank's indices, from position `start` of the epoch's order on.

        `lanes` is the world size with which the epoch began, on which the order may depend.
        """

    def _repeats(self, epoch: int, start: int, lanes: int, count: int) -> list[int]:
        """Return numbers that tell apart an index's places in the epoch, for `count` indices."""

    @property
    def _has_route(self) -> bool:
        """Whether a rank reads runs of neighbours that no other rank does."""

    def _route(self, epoch: int, start: int, lanes: int) -> Route | None:
        """Return those runs, for the indices that `_indices` yields."""

    def _settings(self) -> dict[str, Any]:
        """Return the arguments that the order depends on, so that a change can be detected."""


def as_seekable(sampler: Any) -> SeekableSampler | None:
    """Return the sampler if its class is one of our seekable samplers, or a subclass of one."""
    return sampler if isinstance(sampler, ShardSampler) else None


def can_seek(sampler: Any) -> TypeGuard[SeekableSampler]:
    """Return True if `_indices` gives the same indices as iterating over the sampler does.

    A subclass that overrides `__iter__` may give others, so it is resumed like any other sampler.
    """
    return getattr(type(sampler), "__iter__", None) is ShardSampler.__iter__
