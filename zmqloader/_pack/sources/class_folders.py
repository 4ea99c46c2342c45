"""This module has the layout `class-folders`, which labels files as ImageFolder does."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import read_file
from zmqloader._pack.files.arrays import is_arrays, load_arrays
from zmqloader._pack.files.images import IMAGE_NAMES, checked_file
from zmqloader._pack.files.media import require_library
from zmqloader._pack.files.names import (
    files_in,
    label_map,
    split_folders,
    stem_in_folder,
    without_tag,
)
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import ARRAY_OPTIONS, IMAGE_OPTIONS, Fit, Layout, Reading, need_folder
from zmqloader._pack.probing.doubts import holds_no_classes, one_sample_per_file, unless_splits
from zmqloader._pack.probing.siblings import compare_class_folders
from zmqloader._pack.source import BadFile, PackOptions, PackSource, some

_VERSION_HINT = re.compile(
    r"clean|noisy|mixture|(?<![a-z])(mix|input|target|[lh]r|gt)(?![a-z])", re.I
)
_MASKS_HINT = re.compile(r"mask|seg|annot|ground.?truth|label|(?<![a-z])gt", re.I)


class ClassFoldersLayout(Layout):
    """The input has one sub-folder of images, sounds, videos, or npz or npy files per class."""

    name = "class-folders"
    options = IMAGE_OPTIONS | ARRAY_OPTIONS | {"classes"}

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if isinstance(found, Path) or not (folders := found.folders_of(found.data)):
            return []
        text = f"Its {found.kind} files lie in {len(folders):,} folder(s), one for each class"
        if masks := _mask_folders(found, folders):
            return [masks, Reading(Fit.POSSIBLE, text)]
        return unless_splits(found, found.data, self._readings(found, folders, text))

    def _readings(self, folder: Folder, folders: list[str], text: str) -> list[Reading]:
        tree, possible = folder.tree, Reading(Fit.POSSIBLE, text)
        if len(folders) == 1 and all(len(tree.parts(name)) > 2 for name in folder.data):
            inner = folder.root / tree.outer(folders[0])
            why = f"All its {folder.kind} files lie deeper within one folder"
            return [Reading(Fit.LIKELY, why, source=inner), possible]
        if doubt := _splits_in_a_list(folder) or _paired_recordings(folder, folders):
            return [Reading(Fit.POSSIBLE, f"{doubt} Otherwise: {text}")]
        if holds_no_classes(folder, folders):
            return [possible]
        if folder.folders_named(IMAGE_NAMES):  # a folder such as images/ is not a class
            why = f"It has the folders {some(folders)}, which may hold images and their masks"
            return [Reading(Fit.POSSIBLE, why, ("--layout", "masks")), possible]
        return one_sample_per_file(folder, self.name, Reading(Fit.LIKELY, text))

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        has_arrays = len(folder.arrays) > len(folder.images) and not folder.keys_name_the_kind
        if options.keys and not (has_arrays or folder.keys_name_the_kind):
            raise StoreError(
                f"--keys chooses arrays, columns or folders, and {folder.root} holds none"
            )
        names = folder.arrays if has_arrays else folder.data
        in_folders = [name for name in names if len(folder.tree.parts(name)) > 1]
        return _open_classes(folder, in_folders, "array" if has_arrays else folder.kind, options)


def _splits_in_a_list(folder: Folder) -> str:
    splits = split_folders(folder.tree, folder.data) if folder.split_arguments else []
    why = f"Its folders ({some(splits)}) are splits. To mix them, list files and labels in a table."
    return why if len(splits) > 1 else ""


def _paired_recordings(folder: Folder, folders: list[str]) -> str:
    """Say so if the folders seem to hold versions or parts of the same sounds or videos."""
    if folder.kind == "image" or len(folders) < 2:
        return ""
    stems = Counter(stem_in_folder(folder.tree, name) for name in folder.data)
    if min(stems.values()) > 1 and any(map(_VERSION_HINT.search, [*folders, *stems])):
        return (
            f"Its folders ({some(folders)}) have the same file names, as pairs do. For those, "
            "list the files of each sample in a table, and pack that with --media."
        )
    return ""


def _mask_folders(folder: Folder, folders: list[str]) -> Reading | None:
    """Suggest --keys if a folder is named like masks, and its files have another's stems."""

    def stems(top: str) -> set[str]:
        names = files_in(folder.tree, folder.images, top)
        return {without_tag(stem_in_folder(folder.tree, name)) for name in names}

    for masks in filter(_MASKS_HINT.search, folders if len(folders) <= 6 else ()):
        for images in (other for other in folders if not _MASKS_HINT.search(other)):
            if 2 * len(stems(masks) & stems(images)) > len(stems(masks)):
                why = f"It has like names in {images} and {masks}, which may be images and masks"
                return Reading(Fit.LIKELY, why, ("--keys", f"image={images},mask={masks}"))
    return None


def _open_classes(folder: Folder, names: list[str], kind: str, options: PackOptions) -> PackSource:
    """Label each file by its top folder. Every one of `names` must lie in a folder."""
    tree = folder.tree
    if not names:
        raise StoreError(f"{tree.root} has no class folders. For no labels, pass --layout flat.")
    require_library(kind)
    used = {tree.parts(name)[0] for name in names}
    # An empty folder keeps its label, so that splits with the same folders agree on labels.
    classes = options.classes or tree.top_folders()
    labels = label_map(used, classes)

    def load(position: int) -> dict[str, Any]:
        name = names[position]
        return {**_load(tree.path(name), kind, options), "label": labels[tree.parts(name)[0]]}

    what = "sounds" if kind == "audio" else f"{kind}s"
    source = PackSource.of_files(f"{what} in {len(used):,} class folders", tree.root, names, load)
    source.classes = classes
    in_use = set(labels.values())
    if empty := [name for label, name in enumerate(classes) if label not in in_use]:
        source.notes.append(f"{len(empty):,} class(es) have a label but no sample: {some(empty)}")
    source.notes += compare_class_folders(folder, classes)
    return source


def _load(path: str, kind: str, options: PackOptions) -> dict[str, Any]:
    if is_arrays(path):
        sample = load_arrays(path, options.keys, options)
        if "label" in sample:
            raise BadFile("it has a `label` of its own. Rename or drop that with --keys.")
        return sample
    return {kind: checked_file(read_file(path), kind, options)}
