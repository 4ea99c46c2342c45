"""Defines what a store needs from each of its parts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Outline: TypeAlias = tuple[str, tuple[str, ...]]  # a sample's form, and its fields' names in order


class MissingField(Exception):
    """A sample lacks a field that was asked for. The arguments are its name, and those it has."""


class MissingRecord(Exception):
    """A part has no record at a position where it should have one."""


class Part(Protocol):
    """An open part, which any thread or fork may read. A position counts from its first sample.

    Its methods may raise DamagedRecord, DamagedPages, MissingRecord or OSError.
    """

    def read(
        self, position: int, names: Sequence[str] | None, cropped: Collection[str] = ()
    ) -> tuple[str, dict[str, Any]]:
        """Return a sample's form and the named fields, or all its fields if `names` is None.

        A field in `cropped` may come as a PixelFile or a Media that is read only when needed.
        """

    def read_columns(
        self, positions: NDArray[np.int64], names: Collection[str]
    ) -> tuple[Outline, list[NDArray[Any]]] | None:
        """Return the samples' outline, and for each named field a flat row of numbers per sample.

        Return None if the samples are not stored alike, so that they must be read singly.
        """

    def columns(self, name: str, lengths: bool) -> Iterator[tuple[int, list[Any] | None]]:
        """Yield where each run of samples ends, with its values or lengths of a field.

        A run has None if the part does not hold those apart from the records.
        """

    def source(self, position: int) -> str:
        """Return where a sample came from."""

    def prefetch_index(self, positions: Sequence[int]) -> None:
        """Start to fetch what says where these samples lie. `prefetch` waits for that."""

    def prefetch(self, positions: Sequence[int]) -> None:
        """Start to fetch these samples, which are about to be read."""

    def prefetch_range(self, start: int, stop: int) -> None:
        """Start to fetch a run of samples, which will be read later."""

    def digester(self) -> tuple[Callable[[int], None], Callable[[], str]]:
        """Return a function to call with each position in order, and one that gives the digest."""
