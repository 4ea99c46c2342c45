"""This module warns when a split would get other label numbers than the training split."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import is_folder, list_folder
from zmqloader._pack.files.names import canonical, folders_in, is_split, is_training, split_in_name
from zmqloader._pack.folder import Folder
from zmqloader._pack.source import BadFile, PackOptions


def training_siblings(path: Path) -> list[Path]:
    """Return what stands for this file or folder in the training split, if it is in another."""
    path = path.absolute()
    for own in path, path.parent:
        is_other = (is_split(own.name) or split_in_name(own.name)) and not is_training(own.name)
        if is_other and is_folder(own.parent):
            files, names = list_folder(own.parent)
            if own.name in files:
                names = [name for name in files if _pattern(name) == _pattern(own.name)]
            # The split may be named again within its folder, as in test/test.csv.
            inner = str(path.relative_to(own))
            found = [own.parent / n / inner.replace(own.name, n) for n in names if is_training(n)]
            if found:
                return sorted(found)
    return []


def compare_classes(
    classes: Sequence[str],
    options: PackOptions,
    siblings: Sequence[Path],
    classes_of: Callable[[Path], Sequence[str]],
) -> list[str]:
    """Return a warning for each sibling that has other classes. One that is unreadable has none."""
    notes = []
    for sibling in siblings if classes and not (options.classes or options.store_classes) else ():
        with suppress(StoreError, BadFile, OSError):
            if (other := [*map(canonical, classes_of(sibling))]) and other != [
                *map(canonical, classes)
            ]:
                notes.append(
                    f"Warning: {sibling} has other classes, and so other labels. To use those, "
                    "pass --classes with the store that you packed from it"
                )
    return notes


def compare_class_folders(folder: Folder, classes: Sequence[str]) -> list[str]:
    """Do the same for classes that are folders, which may lie in the splits' or hold them."""
    split, options = folder.tree.split, folder.options
    if split is None or split in folder.all_folders:
        here = folder.root / (split or "")
        return compare_classes(classes, options, training_siblings(here), folders_in)
    places = [name.split("/") for name in folder.all_folders if "/" in name]
    trained = [place for place in places if is_training(place[1])]
    siblings = [folder.root / "*" / name for _, name in trained[:1] if not is_training(split)]
    return compare_classes(classes, options, siblings, lambda _: [top for top, _ in trained])


def _pattern(name: str) -> str:
    """Return a file's name without its split and its numbers."""
    return re.sub(r"\d+", "", name.replace(split_in_name(name) or "", ""))
