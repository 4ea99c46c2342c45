"""The layouts, and the Source of each."""

import dataclasses
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.images import IMAGE_NAMES
from zmqloader._pack.files.names import files_in
from zmqloader._pack.files.tree import Tree
from zmqloader._pack.folder import Folder
from zmqloader._pack.guess import guess_file, guess_folder
from zmqloader._pack.source import PackOptions, PackSource, note_ignored, some
from zmqloader._pack.sources.array_files import array_files
from zmqloader._pack.sources.array_rows import array_rows
from zmqloader._pack.sources.class_folders import class_folders
from zmqloader._pack.sources.flat import flat
from zmqloader._pack.sources.masks import masks
from zmqloader._pack.sources.table import table_source
from zmqloader._pack.sources.webdataset import webdataset
from zmqloader._pack.sources.yolo import yolo
from zmqloader._store.reader import DATA_FILE

_IMAGES = {"split", "ignore_exif", "native", "tile", "max_side", "quality"}
_ARRAYS = {"split", "keys", "allow_pickle"}
# Each layout, and the options that mean something to it.
LAYOUTS = {
    "class-folders": _IMAGES | _ARRAYS | {"classes"},
    "flat": _IMAGES,
    "masks": _IMAGES | _ARRAYS | {"classes"},
    "yolo": _IMAGES | {"classes"},
    "array-files": _ARRAYS,
    "array-rows": _ARRAYS,
    "manifest": _IMAGES
    | {"keys", "classes", "root", "encoding", "text", "decimal", "delimiter", "header"},
    "webdataset": _IMAGES | _ARRAYS | {"classes"},
}


def detect_source(path: Path, options: PackOptions) -> tuple[str, PackSource]:
    """Return the layout's name too."""
    if not path.exists():
        raise StoreError(f"{path} does not exist")
    if (path / DATA_FILE).exists():
        raise StoreError(
            f"{path} is an LMDB already. Write a Dataset for it, and use zmqloader.pack."
        )
    if not path.is_dir():
        layout = options.layout or guess_file(path)
        _check_options(layout, options)
        return layout, _file_source(path, layout, options)
    folder = Folder(Tree(path), options)
    layout = options.layout or guess_folder(folder)
    _check_options(layout, options)
    return layout, _folder_source(folder, layout)


def _check_options(layout: str, options: PackOptions) -> None:
    for option in dataclasses.fields(options):
        if getattr(options, option.name) and option.name not in {"layout", *LAYOUTS[layout]}:
            flag = option.name.replace("_", "-")
            raise StoreError(f"--{flag} does not apply to the layout {layout}")


def _file_source(path: Path, layout: str, options: PackOptions) -> PackSource:
    if layout == "manifest":
        return table_source(path, options)
    if options.split:
        raise StoreError("--split chooses among folders, shards or rows. For arrays, use --keys.")
    if layout == "array-rows":
        return array_rows(path.parent, [path.name], options)
    if layout == "webdataset":
        return webdataset(path.parent, [path.name], options)
    if layout == "array-files":
        return array_files(path.parent, [path.name], options)
    raise StoreError(f"the layout {layout} needs a folder, and {path} is a file")


def _folder_source(folder: Folder, layout: str) -> PackSource:
    tree, options = folder.tree, folder.options
    used: list[str] | None = None
    if layout == "manifest":
        naming = folder.tables_that_name_files() or folder.tables
        if len(naming) != 1:
            raise StoreError(f"give the table itself as the source, and not {folder.root}")
        in_split = dataclasses.replace(options, split=None) if tree.split else options
        source = table_source(folder.root / naming[0], in_split)
    elif layout == "webdataset":
        source = webdataset(folder.root, used := _need(folder, folder.shards, "tar files"), options)
    elif layout.startswith("array-"):
        used = _need(folder, folder.arrays, "npz or npy files")
        source = (array_rows if layout == "array-rows" else array_files)(folder.root, used, options)
        if layout == "array-files" and len(folder.folders_of(used)) > 1:
            source.notes.append("To label each by its folder, pass --layout class-folders")
    elif layout == "flat":
        source = flat(tree, used := _need(folder, folder.images, "images"), options)
    elif layout == "class-folders":
        names = folder.arrays if len(folder.arrays) > len(folder.images) else folder.images
        if options.keys and names is folder.images:
            raise StoreError(
                f"--keys chooses arrays, columns or folders, and {folder.root} holds none"
            )
        used = [name for name in names if len(tree.parts(name)) > 1]
        source = class_folders(tree, used, options)
    else:
        source, used = _paired_source(folder, layout)
    if used is not None and len(used) < len(tree.files):
        taken = set(used)
        source.notes += note_ignored([name for name in tree.files if name not in taken])
    if folder.left_out:
        source.notes.append(f"Warning: leaving out {some(folder.left_out)}. To pair it, see --keys")
    if tree.hidden:
        source.notes.append(f"Skipping {tree.hidden:,} hidden or system file(s) and folder(s)")
    if tree.loops:
        source.notes.append(f"Skipping {tree.loops:,} link(s) that lead back up")
    return source


def _paired_source(folder: Folder, layout: str) -> tuple[PackSource, list[str]]:
    tree, options = folder.tree, folder.options
    images = folder.folders_named(IMAGE_NAMES)
    if layout == "yolo":
        labels = [name for name in folder.top_folders if name.lower() == "labels"]
        if len(images) != 1 or not labels:
            raise StoreError(f"the layout yolo needs images/ and labels/ in {folder.root}")
        source = yolo(tree, folder.images, (images[0], labels[0]), options)
        return source, files_in(tree, folder.images, images[0]) + files_in(
            tree, tree.files, labels[0]
        )
    folders, found = dict(options.keys or {}), folder.mask_folders()
    if not folders and len(found) == 1:
        images = images or [f for f in folder.folders_of(folder.images) if f not in found]
        folders = {"image": images[0], "mask": found[0]} if len(images) == 1 else {}
    if len(folders) < 2 or not set(folders.values()) <= set(folder.top_folders):
        raise StoreError(
            f"say which of the folders in {folder.root} to pair ({some(folder.top_folders, 9)}), "
            "with --keys image=FOLDER,mask=FOLDER"
        )
    folders = dict(sorted(folders.items(), key=lambda pair: pair[0] != "image"))
    names = folder.images + folder.arrays
    used = [name for top in folders.values() for name in files_in(tree, names, top)]
    return masks(tree, names, folders, options), used


def _need(folder: Folder, names: list[str], what: str) -> list[str]:
    if not names:
        raise StoreError(f"there are no {what} in {folder.root}")
    return names
