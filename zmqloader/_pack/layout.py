"""This module defines `Layout`, which every layout implements, and helpers for its `open`."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from zmqloader._base.errors import StoreError
from zmqloader._pack.folder import Folder
from zmqloader._pack.source import PackOptions, PackSource

# The options that apply to most layouts that read images, and to those that read arrays.
IMAGE_OPTIONS = frozenset(
    {"split", "ignore_exif", "native", "tile", "max_side", "quality", "decoded"}
)
ARRAY_OPTIONS = frozenset({"split", "keys", "allow_pickle"})


class Layout(Protocol):
    """A layout is one way to arrange the input files, with the code to recognise and read them.

    `found` is what the user gave as the source: a `Folder`, or the `Path` of a single file.
    """

    name: str  # the value of --layout
    options: frozenset[str]  # the fields of PackOptions that apply; any other is refused

    def probe(self, found: Folder | Path, options: PackOptions) -> bool:
        """Return True if the input has this layout, and False to let the next layout try.

        It is asked only about inputs that the layouts before it in `detect.LAYOUTS` declined.
        If the input could be misread, it raises `StoreError` and names the flag that decides.
        """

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
