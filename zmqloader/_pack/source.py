"""What every source layout provides to the driver."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


class BadFile(Exception):
    """One input file cannot be packed. The message says why."""


@dataclass(frozen=True)
class Entry:
    """One sample that is yet to be read. Entries may be loaded on any thread, in any order."""

    source: str
    load: Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class Source:
    layout: str
    count: int
    entries: Iterable[Entry]
    classes: Sequence[str] = ()
    ignored: Sequence[str] = ()  # files that are no part of this layout
    threaded: bool = True  # whether loading an entry is enough work to be worth a thread
