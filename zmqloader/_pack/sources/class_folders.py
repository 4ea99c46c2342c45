"""This module has the layout `class-folders`, which labels files as ImageFolder does."""

import re
import shlex
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.arrays import is_arrays, load_arrays
from zmqloader._pack.files.images import IMAGE_NAMES, checked_image
from zmqloader._pack.files.names import (
    files_in,
    folders_in,
    is_split,
    is_training,
    label_map,
    stem_in_folder,
    without_tag,
)
from zmqloader._pack.files.tree import Tree, read_file
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import ARRAY_OPTIONS, IMAGE_OPTIONS, need_folder
from zmqloader._pack.refusals import ambiguity_error, refuse_labels_among_images, refuse_splits
from zmqloader._pack.source import BadFile, PackOptions, PackSource, some

_MASKS_HINT = re.compile(r"mask|seg|annot|ground.?truth|label|(?<![a-z])gt", re.I)


class ClassFoldersLayout:
    """The input is a folder with one sub-folder of images, or of npz or npy files, per class."""

    name = "class-folders"
    options = IMAGE_OPTIONS | ARRAY_OPTIONS | {"classes"}

    def probe(self, found: Folder | Path, options: PackOptions) -> bool:
        if isinstance(found, Path) or not found.images:
            return False
        tree, images, folders = found.tree, found.images, found.folders_of(found.images)
        _refuse_mask_folders(found, folders)
        refuse_splits(found, images, self.name)
        if not folders:
            return False
        loose = sum(len(tree.parts(name)) == 1 for name in images)
        if loose > max(2, len(images) // 100) or 2 * loose >= len(images):
            why = f"has {loose:,} images outside its folders"
            raise ambiguity_error(found, why, "flat", self.name)
        if len(folders) == 1 and all(len(tree.parts(name)) != 2 for name in images):
            raise StoreError(
                f"all the images in {found.root} lie deeper within one folder. Pack that, "
                f"{found.root / (tree.split or '') / folders[0]}, or pass --layout class-folders."
            )
        if found.folders_named(IMAGE_NAMES):  # a folder such as images/ is not a class
            if len(folders) == 1:
                return False
            raise ambiguity_error(found, f"has the folders {some(folders)}", "masks", self.name)
        refuse_labels_among_images(found, self.name)
        return True

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        names = folder.arrays if len(folder.arrays) > len(folder.images) else folder.images
        if options.keys and names is folder.images:
            raise StoreError(
                f"--keys chooses arrays, columns or folders, and {folder.root} holds none"
            )
        in_folders = [name for name in names if len(folder.tree.parts(name)) > 1]
        return _open_classes(folder.tree, in_folders, options)


def _refuse_mask_folders(folder: Folder, folders: list[str]) -> None:
    """Refuse a folder named like masks whose files have the stems of another folder's."""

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


def _open_classes(tree: Tree, names: list[str], options: PackOptions) -> PackSource:
    """Label each file by its top folder. Every one of `names` must lie in a folder."""
    if not names:
        raise StoreError(f"{tree.root} has no class folders. For no labels, pass --layout flat.")
    used = {tree.parts(name)[0] for name in names}
    # An empty folder keeps its label, so that splits with the same folders agree on labels.
    classes = options.classes or tree.top_folders()
    labels = label_map(used, classes)

    def load(position: int) -> dict[str, Any]:
        name = names[position]
        return _load(tree.path(name), options, labels[tree.parts(name)[0]])

    what = "arrays" if is_arrays(names[0]) else "images"
    source = PackSource.of_files(f"{what} in {len(used):,} class folders", tree.root, names, load)
    source.classes = classes
    in_use = set(labels.values())
    if empty := [name for label, name in enumerate(classes) if label not in in_use]:
        source.notes.append(f"{len(empty):,} class(es) have a label but no sample: {some(empty)}")
    if not options.classes and not options.store_classes:
        source.notes += _compare_with_training(tree, list(classes))
    return source


def _compare_with_training(tree: Tree, classes: list[str]) -> list[str]:
    """Warn if the training split beside this split has other classes, and so other labels."""
    here = (tree.root / (tree.split or "")).absolute()
    if not here.is_dir() or not is_split(here.name) or is_training(here.name):
        return []
    return [
        f"Warning: {here.parent / name} has other class folders, and so other labels. "
        f"To use those, pass --classes {here.parent / name}"
        for name in folders_in(here.parent)
        if is_training(name) and folders_in(here.parent / name) != classes
    ]


def _load(path: str, options: PackOptions, label: int) -> dict[str, Any]:
    if is_arrays(path):
        sample = load_arrays(path, options.keys, options)
        if "label" in sample:
            raise BadFile("it has a `label` of its own. Rename or drop that with --keys.")
    else:
        sample = {"image": checked_image(read_file(path), options)}
    return {**sample, "label": label}
