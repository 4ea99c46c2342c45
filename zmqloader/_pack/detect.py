"""This module chooses the layout of the input, and opens the input with that layout.

`--layout` names the layout outright. Without it, each layout in `LAYOUTS` probes the input in turn,
and the first that recognises it wins. A probe that finds the input ambiguous raises an error that
names the flag that decides, and no later layout is asked.
"""

import dataclasses
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.tree import Tree, suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import Layout
from zmqloader._pack.source import PackOptions, PackSource, some
from zmqloader._pack.sources.array_files import ArrayFilesLayout
from zmqloader._pack.sources.array_rows import ArrayRowsLayout
from zmqloader._pack.sources.class_folders import ClassFoldersLayout
from zmqloader._pack.sources.flat import FlatLayout
from zmqloader._pack.sources.masks import MasksLayout
from zmqloader._pack.sources.table import TableLayout
from zmqloader._pack.sources.webdataset import WebDatasetLayout
from zmqloader._pack.sources.yolo import YoloLayout
from zmqloader._store.folders import ROOT_FILE

# The order matters: a layout comes before any other that would also take or refuse its input.
LAYOUTS: list[Layout] = [
    WebDatasetLayout(),  # a tar file, or a folder with more of those than of images or arrays
    YoloLayout(),  # images/ beside a labels/ of text files
    MasksLayout(),  # images/ beside masks/, or the folders that --keys names
    ArrayFilesLayout(),  # a folder of arrays, unless its files are fields such as x.npy and y.npy
    ArrayRowsLayout(),  # any other folder of arrays, or one npz or npy file
    TableLayout(),  # a table, or a folder whose table stands alone or names its images
    ClassFoldersLayout(),  # images in sub-folders
    FlatLayout(),  # any other folder of images
]

_SOURCES = "a folder of images, npz or npy files, a CSV, TSV or JSON Lines table, or tar shards"
_REMEDIES = {"xlsx": "Save it as CSV", "xls": "Save it as CSV", "zip": "Extract it"}


def detect_source(path: Path, options: PackOptions) -> tuple[str, PackSource]:
    """Return the name of the layout of the input at `path`, and the input's samples."""
    if not path.exists():
        raise StoreError(f"{path} does not exist")
    if (path / ROOT_FILE).exists():
        raise StoreError(
            f"{path} is an LMDB already. Write a Dataset for it, and use zmqloader.pack."
        )
    found = Folder(Tree(path), options) if path.is_dir() else path
    layout = _choose_layout(found, options)
    _check_options(layout, options)
    if isinstance(found, Folder) and found.lacks_split and not isinstance(layout, TableLayout):
        raise found.no_split_error()
    source = layout.open(found, options)
    if isinstance(found, Folder):
        source.notes += _notes_on_unused_files(found, source)
    return layout.name, source


def _choose_layout(found: Folder | Path, options: PackOptions) -> Layout:
    if options.layout:
        return {layout.name: layout for layout in LAYOUTS}[options.layout]
    if isinstance(found, Path) and not found.is_file():  # reading a pipe would never end
        raise StoreError(f"{found} is not an ordinary file")
    for layout in LAYOUTS:
        if layout.probe(found, options):
            return layout
    if isinstance(found, Folder):
        raise StoreError(f"found nothing to pack in {found.root}: the source must be {_SOURCES}")
    remedy = _REMEDIES.get(suffix_of(found.name), f"The source must be {_SOURCES}")
    raise StoreError(f"cannot pack {found}. {remedy}, or name its layout with --layout.")


def _check_options(layout: Layout, options: PackOptions) -> None:
    """Refuse an option that the layout would silently ignore."""
    for option in dataclasses.fields(options):
        if getattr(options, option.name) and option.name not in {
            "layout",
            "store_classes",
            *layout.options,
        }:
            flag = option.name.replace("_", "-")
            raise StoreError(f"--{flag} does not apply to the layout {layout.name}")


def _notes_on_unused_files(folder: Folder, source: PackSource) -> list[str]:
    tree, notes = folder.tree, []
    if source.files_used is not None and len(source.files_used) < len(tree.files):
        used = set(source.files_used)
        if unused := [name for name in tree.files if name not in used]:
            notes.append(f"Ignoring {len(unused):,} other file(s): {some(unused)}")
    if folder.left_out:
        notes.append(f"Warning: leaving out {some(folder.left_out)}. To pair it, see --keys")
    if tree.hidden:
        notes.append(f"Skipping {tree.hidden:,} hidden or system file(s) and folder(s)")
    if tree.loops:
        notes.append(f"Skipping {tree.loops:,} link(s) that lead back up")
    return notes
