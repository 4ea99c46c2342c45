"""This module has what every layout is given, and what every layout hands to the driver."""

import bisect
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from zmqloader._base import descriptors
from zmqloader._base.errors import StoreError
from zmqloader._base.printing import printable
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
    media: bool = False
    allow_pickle: bool = False
    ignore_exif: bool = False
    native: bool = False
    tile: bool = False
    max_side: int | None = None
    quality: int | None = None
    decoded: bool = False
    # This is no flag. With --append, it names the labels of an input that has no classes.
    store_classes: Sequence[str] = ()


class PendingSample(NamedTuple):
    """A PendingSample is one sample that has not been read yet.

    The driver may call `load` on any thread, and in any order. `load` returns the sample's fields,
    or raises `BadFile`.
    """

    source: str  # what StoreDataset.source will return, such as the file's name
    load: Callable[[], Mapping[str, Any]]
    where: str = ""  # the place to name in messages, if it is not `source`
    size: int = 0  # the bytes that have already been read into memory for it
    position: int | None = None  # needed only if the source is not counted
    counts: Mapping[str, int] | None = None  # added up for the source's `summary`

    @classmethod
    def bad(cls, source: str, reason: str) -> "PendingSample":
        """Return a sample that is already known to be bad, so that it is listed with the others."""

        def refuse() -> NoReturn:
            raise BadFile(reason)

        return cls(source, refuse)


@dataclass
class PackSource:
    """A PackSource is an opened input: its samples, its classes, and what to tell the user.

    Each sample has a position, which is usually its number. A slice or a resumed pack asks for a
    range of positions, and the samples outside it must not be read.
    """

    description: str  # completes the line "Packing SRC as ..."
    length: int  # the number of positions
    # This takes a range of positions, and a folder for temporary files.
    samples: Callable[[range, Path], Iterable[PendingSample]]
    # This gives the path of every file from which the samples at these positions are read.
    # The range may have a step.
    paths: Callable[[range], Iterable[str]]
    classes: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)  # printed before packing
    threaded: bool = True  # whether loading a sample takes long enough to be worth a thread
    files_used: Sequence[str] | None = None  # if given, a folder's other files are reported
    # This has whatever else decides the samples, such as a schema that another file gave.
    # Its repr must be the same on every machine.
    schema: object = None
    # A source that cannot count its samples in advance spaces their positions as it likes.
    is_counted: bool = True
    cuts: Sequence[int] = ()  # the positions, in order, at which a slice had best begin
    summary: Callable[[Counter[str]], list[str]] = lambda _counts: []  # printed after packing

    def span_of_slice(self, number: int, count: int) -> range:
        """Return the positions of one of `count` slices, which have about the same length."""
        return range(self._start_of_slice(number, count), self._start_of_slice(number + 1, count))

    def _start_of_slice(self, number: int, count: int) -> int:
        even = number * self.length // count
        after = bisect.bisect(self.cuts, even)
        near = self.cuts[max(0, after - 1) : after + 1]
        nearest = min(near, key=lambda cut: abs(cut - even), default=even)
        return nearest if abs(nearest - even) <= self.length // (4 * count) else even

    @classmethod
    def of_files(
        cls,
        description: str,
        root: Path,
        names: Sequence[str],
        load: Callable[[int], Mapping[str, Any]],
        companions: Callable[[int], Iterable[str]] = lambda _position: (),
    ) -> "PackSource":
        """Return a source with one sample for each of the files `names` in `root`.

        `load` and `companions` take a position in `names`. The latter names any other files that
        the former reads.
        """

        def samples(span: range, _scratch: Path) -> Iterator[PendingSample]:
            return (PendingSample(names[at], partial(load, at)) for at in span)

        def paths(span: range) -> Iterator[str]:
            return (os.path.join(root, n) for at in span for n in (names[at], *companions(at)))

        return cls(description, len(names), samples, paths, files_used=names)


def overlaps(span: range, lengths: Iterable[int]) -> Iterator[tuple[int, int, range]]:
    """Find the pieces that a range touches, if pieces of these lengths lie end to end.

    Yield each one's number, its first position, and the range within it, counted from there.
    """
    start = 0
    for number, length in enumerate(lengths):
        if within := range(max(0, span.start - start), min(length, span.stop - start)):
            yield number, start, within
        start += length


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
    return printable(", ".join(names[:most])) + (", ..." if len(names) > most else "")


def select_keys(fields: Mapping[str, Any], keys: Keys | None, what: str) -> dict[str, Any]:
    """Apply --keys: keep the listed items, under their new names. Without --keys, keep all.

    `what` is the word for an item in the error, such as "array".
    """
    for key in (keys or {}).values():
        if key not in fields:
            raise BadFile(f"it has no {what} {key!r}; it has {', '.join(fields)}")
    return {name: fields[key] for name, key in keys.items()} if keys else dict(fields)


@contextmanager
def as_whole_input(path: Path) -> Iterator[None]:
    """Make a bad file stop the pack, where it is not one sample that could be skipped."""
    try:
        yield
    except BadFile as error:
        raise StoreError(f"cannot pack {path}: {error}") from None


def row_samples(
    name: str, within: range, columns: Mapping[str, Iterable[Any]]
) -> Iterator[PendingSample]:
    """Yield the rows `within` of the file `name`, given each field's values in those rows."""
    for index, row in zip(within, zip(*columns.values(), strict=True), strict=True):
        yield PendingSample(f"{name}[{index}]", dict(zip(columns, row, strict=True)).copy)
