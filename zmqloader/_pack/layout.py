"""This module defines `Layout`, which every layout implements, and helpers for its `open`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from zmqloader._base.errors import StoreError
from zmqloader._pack.folder import Folder
from zmqloader._pack.source import PackOptions, PackSource

# The options that apply to most layouts that read images, and to those that read arrays.
IMAGE_OPTIONS = frozenset(
    {"split", "ignore_exif", "native", "tile", "max_side", "quality", "decoded"}
)
ARRAY_OPTIONS = frozenset({"split", "keys", "allow_pickle"})


class Fit(IntEnum):
    """A Fit says how well the input bears out a reading."""

    POSSIBLE = 1  # It could be read so, but something speaks against it. This never wins.
    LIKELY = 2  # The kinds of its files fit, and nothing speaks against it.
    STRONG = 3  # The names or the contents of its files refer to each other.
    CERTAIN = 4  # It follows a convention that has only this meaning.


class Reading(NamedTuple):
    """A Reading is one way to understand the input. `text` says what it takes it for, and why.

    With `arguments` or another `source`, it is a suggestion, which only the user can choose.
    """

    fit: Fit
    text: str
    arguments: tuple[str, ...] = ()
    source: Path | None = None

    @property
    def is_suggestion(self) -> bool:
        return bool(self.arguments or self.source)


class Layout(ABC):
    """A layout is one way to arrange the input files, with the code to recognise and read them.

    `found` is what the user gave as the source: a `Folder`, or the `Path` of a single file.
    """

    name: str  # the value of --layout
    options: frozenset[str]  # the fields of PackOptions that apply; any other is refused
    reads_split_within = False  # whether --split may choose a part of a file

    @abstractmethod
    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        """Return the ways in which this layout could read the input, whatever others make of it."""

    @abstractmethod
    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        """Return the samples to pack, or raise `StoreError` if the input does not fit.

        `--layout` skips `probe`, so `found` can be any folder or file.
        """


def need_folder(found: Folder | Path, options: PackOptions, layout: str) -> Folder:
    """Return `found` for a layout that cannot read a single file."""
    if isinstance(found, Folder):
        return found
    _refuse_split_of_a_file(options)
    raise StoreError(f"the layout {layout} needs a folder, and {found} is a file")


def need_files(
    found: Folder | Path, options: PackOptions, is_wanted: Callable[[str], bool], what: str
) -> tuple[Path, list[str]]:
    """Return a folder and the names to read in it, for a layout that reads one file or many.

    A single file is taken whatever its name. `what` names the wanted files in the error.
    """
    if isinstance(found, Path):
        _refuse_split_of_a_file(options)
        return found.parent, [found.name]
    if names := list(filter(is_wanted, found.tree.files)):
        return found.root, names
    raise StoreError(f"there are no {what} in {found.root}")


def _refuse_split_of_a_file(options: PackOptions) -> None:
    if options.split:
        raise StoreError("--split chooses among folders, shards or rows. For arrays, use --keys.")
