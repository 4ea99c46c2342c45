"""This module has what every layout is given, and what every layout hands to the driver."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from zmqloader._base import descriptors
from zmqloader._base.errors import StoreError
from zmqloader._store.values import Unstorable, check_size

Keys = Mapping[str, str]  # maps a field's name to its name in the input

_DESCRIPTORS = 8  # for the store, an input that is open throughout, and imports


class BadFile(Exception):
    """One input file or row cannot be packed. The message says why."""


@dataclass(frozen=True)
class PackOptions:
    """These are the command's options that a layout sees. Each is named after its flag."""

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
    """A PendingSample is one sample that has not been read yet.

    The driver may call `load` on any thread, and in any order. `load` returns the sample's fields,
    or raises `BadFile`.
    """

    source: str  # what StoreDataset.source will return, such as the file's name
    load: Callable[[], Mapping[str, Any]]
    where: str = ""  # the place to name in messages, if it is not `source`
    size: int = 0  # the bytes that have already been read into memory for it

    @classmethod
    def bad(cls, source: str, reason: str) -> "PendingSample":
        """Return a sample that is already known to be bad, so that it is listed with the others."""

        def refuse() -> NoReturn:
            raise BadFile(reason)

        return cls(source, refuse)


@dataclass
class PackSource:
    """A PackSource is an opened input: its samples, its classes, and what to tell the user."""

    description: str  # completes the line "Packing SRC as ..."
    count: int | None  # an estimate, which `samples` may improve while it runs
    samples: Callable[[Path], Iterable[PendingSample]]  # takes a folder for temporary files
    classes: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)  # printed before packing, or after if added late
    threaded: bool = True  # whether loading a sample takes long enough to be worth a thread
    files_used: Sequence[str] | None = None  # if given, a folder's other files are reported


@contextmanager
def enough_descriptors(threads: int) -> Iterator[None]:
    """Report a lack of descriptors before or within a pack that reads on this many threads.

    The check comes first because a file that cannot be opened may pass for one of another kind.
    """
    purpose = f"pack with {threads} workers" if threads > 1 else "pack"
    descriptors.require(_DESCRIPTORS + threads, purpose, StoreError)
    with descriptors.explained(StoreError):
        yield


def refuse_if_large(size: int, subject: str = "it") -> None:
    """Raise `BadFile` if this many bytes are too many for one sample."""
    try:
        check_size(size)
    except Unstorable as error:
        raise BadFile(f"{subject} {error}") from None


def some(names: Sequence[str], most: int = 3) -> str:
    """Return the first few names, for use in a message."""
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def select_keys(fields: Mapping[str, Any], keys: Keys | None, what: str) -> dict[str, Any]:
    """Apply --keys: keep the listed items, under their new names. Without --keys, keep all.

    `what` is the word for an item in the error, such as "array".
    """
    for key in (keys or {}).values():
        if key not in fields:
            raise BadFile(f"it has no {what} {key!r}; it has {', '.join(fields)}")
    return {name: fields[key] for name, key in keys.items()} if keys else dict(fields)
