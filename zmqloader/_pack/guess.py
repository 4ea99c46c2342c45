"""Tells which layout a path holds. Where it could be two, the error names the flag that decides."""

import re
import shlex
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.images import IMAGE_NAMES
from zmqloader._pack.files.names import (
    files_in,
    stem_in_folder,
    without_tag,
)
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.refusals import (
    ambiguity_error,
    refuse_labels_among_images,
    refuse_splits,
)
from zmqloader._pack.source import PackOptions, some
from zmqloader._pack.sources.array_files import ArrayFilesLayout
from zmqloader._pack.sources.array_rows import ArrayRowsLayout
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
]
_MASKS_HINT = re.compile(r"mask|seg|annot|ground.?truth|label|(?<![a-z])gt", re.I)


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
    return _guess_images(folder)


def _guess_images(folder: Folder) -> str:
    tree, folders = folder.tree, folder.folders_of(folder.images)
    _refuse_mask_folders(folder, folders)
    refuse_splits(folder, folder.images, "class-folders")
    if not folders:
        return _guess_flat(folder)
    loose = sum(len(tree.parts(name)) == 1 for name in folder.images)
    if loose > max(2, len(folder.images) // 100) or 2 * loose >= len(folder.images):
        raise ambiguity_error(
            folder, f"has {loose:,} images outside its folders", "flat", "class-folders"
        )
    if len(folders) == 1 and all(len(tree.parts(name)) != 2 for name in folder.images):
        raise StoreError(
            f"all the images in {folder.root} lie deeper within one folder. Pack that, "
            f"{folder.root / (tree.split or '') / folders[0]}, or pass --layout class-folders."
        )
    if folder.folders_named(IMAGE_NAMES):
        if len(folders) == 1:
            return _guess_flat(folder)
        raise ambiguity_error(folder, f"has the folders {some(folders)}", "masks", "class-folders")
    refuse_labels_among_images(folder, "class-folders")
    return "class-folders"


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


def _refuse_mask_folders(folder: Folder, folders: list[str]) -> None:
    def stems(top: str) -> set[str]:
        names = files_in(folder.tree, folder.images, top)
        return {without_tag(stem_in_folder(folder.tree, name)) for name in names}

    for masks in filter(_MASKS_HINT.search, folders if len(folders) <= 6 else ()):
        for images in (other for other in folders if not _MASKS_HINT.search(other)):
            if 2 * len(stems(masks) & stems(images)) > len(stems(masks)):
                raise StoreError(
                    f"{folder.root} has like names in {images} and {masks}. To pair them, pass "
                    f"--keys {shlex.quote(f'image={images},mask={masks}')}. If they are classes, "
                    "pass --layout class-folders."
                )
