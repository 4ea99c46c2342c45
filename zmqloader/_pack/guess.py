"""Tells which layout a path holds. Where it could be two, the error names the flag that decides."""

from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.refusals import (
    refuse_labels_among_images,
)
from zmqloader._pack.source import PackOptions
from zmqloader._pack.sources.array_files import ArrayFilesLayout
from zmqloader._pack.sources.array_rows import ArrayRowsLayout
from zmqloader._pack.sources.class_folders import ClassFoldersLayout
from zmqloader._pack.sources.masks import MasksLayout
from zmqloader._pack.sources.table import TableLayout
from zmqloader._pack.sources.webdataset import WebDatasetLayout
from zmqloader._pack.sources.yolo import YoloLayout

_SOURCES = "a folder of images, npz or npy files, a CSV, TSV or JSON Lines table, or tar shards"
_PROBED: list[Any] = [
    WebDatasetLayout(),
    YoloLayout(),
    MasksLayout(),
    ArrayFilesLayout(),
    ArrayRowsLayout(),
    TableLayout(),
    ClassFoldersLayout(),
]


def guess_file(path: Path, options: PackOptions) -> str:
    if not path.is_file():
        raise StoreError(f"{path} is not an ordinary file")
    for layout in _PROBED:
        if layout.probe(path, options):
            return str(layout.name)
    remedy = {"xlsx": "Save it as CSV", "xls": "Save it as CSV", "zip": "Extract it"}.get(
        suffix_of(path.name), f"The source must be {_SOURCES}"
    )
    raise StoreError(f"cannot pack {path}. {remedy}, or name its layout with --layout.")


def guess_folder(folder: Folder) -> str:
    for layout in _PROBED:
        if layout.probe(folder, folder.options):
            return str(layout.name)
    images, arrays = len(folder.images), len(folder.arrays)
    if not images and not arrays:
        raise StoreError(f"found nothing to pack in {folder.root}: the source must be {_SOURCES}")
    return _guess_flat(folder)


def _guess_flat(folder: Folder) -> str:
    """Not if labels would be left behind."""
    here = folder.root.absolute()
    for images in here, here.parent:
        if (
            images.name == "images"
            and (images.parent / "labels" / here.relative_to(images)).is_dir()
        ):
            split = f" --split {here.name}" if here != images else ""
            raise StoreError(
                f"{folder.root} has labels beside it. For those, pack {images.parent}{split}. "
                "For the images alone, pass --layout flat."
            )
    refuse_labels_among_images(folder, "flat")
    return "flat"
