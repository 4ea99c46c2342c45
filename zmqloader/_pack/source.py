"""What every source layout is given, and what it provides to the driver."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from zmqloader._store.values import Unstorable, check_size

Keys = Mapping[str, str]  # a field's name -> its name in the source


class BadFile(Exception):
    """One input file or row cannot be packed. The message says why."""


@dataclass(frozen=True)
class PackOptions:
    """The command's options. Each is named as its flag is."""

    layout: str | None = None
    split: str | None = None
    keys: Keys | None = None
    classes: Sequence[str] | None = None
    root: Path | None = None
    encoding: str | None = None
    text: Sequence[str] = ()
    decimal: str | None = None
    delimiter: str | None = None
    header: int | None = None
    allow_pickle: bool = False
    ignore_exif: bool = False
    native: bool = False
    tile: bool = False
    max_side: int | None = None
    quality: int | None = None


class PendingSample(NamedTuple):
    """One sample that is yet to be read. Entries may be loaded on any thread, in any order."""

    source: str
    load: Callable[[], Mapping[str, Any]]
    where: str = ""  # for messages, if `source` does not say it
    size: int = 0  # of what it holds already

    @classmethod
    def bad(cls, source: str, reason: str) -> "PendingSample":
        def refuse() -> NoReturn:
            raise BadFile(reason)

        return cls(source, refuse)


@dataclass
class PackSource:
    description: str
    count: int | None  # an estimate, which may be improved as the entries are read
    samples: Callable[[Path], Iterable[PendingSample]]  # takes a folder for temporary files
    classes: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)  # for the user, before packing starts
    threaded: bool = True  # whether loading an entry is enough work to be worth a thread
    files_used: Sequence[str] | None = None  # if given, a folder's other files are reported


def refuse_if_large(size: int, subject: str = "it") -> None:
    try:
        check_size(size)
    except Unstorable as error:
        raise BadFile(f"{subject} {error}") from None


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def select_keys(fields: Mapping[str, Any], keys: Keys | None, what: str) -> dict[str, Any]:
    """Apply --keys."""
    for key in (keys or {}).values():
        if key not in fields:
            raise BadFile(f"it has no {what} {key!r}; it has {', '.join(fields)}")
    return {name: fields[key] for name, key in keys.items()} if keys else dict(fields)
