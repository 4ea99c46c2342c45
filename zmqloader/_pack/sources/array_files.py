"""This module has the layout `array-files`, in which each npz or npy file is one sample."""

import os
import re
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.arrays import is_arrays, load_arrays
from zmqloader._pack.files.names import are_fields, split_in_name
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import ARRAY_OPTIONS, need_files
from zmqloader._pack.refusals import ambiguity_error, refuse_splits
from zmqloader._pack.source import PackOptions, PackSource, some

_FIELD_NAMES = set("x y data image images img label labels mask masks input target".split())


class ArrayFilesLayout:
    """The input is a folder of npz or npy files, or one such file, and each file is a sample."""

    name = "array-files"
    options = ARRAY_OPTIONS

    def probe(self, found: Folder | Path, options: PackOptions) -> bool:
        if isinstance(found, Path) or not found.arrays:
            return False
        names = found.arrays
        if not found.arrays_are_the_data():
            if len(names) == len(found.images):
                other = "class-folders" if found.folders_of(found.images) else "flat"
                raise ambiguity_error(found, "has as many images as npz files", self.name, other)
            return False
        refuse_splits(found, names, self.name)
        if len(names) == 1:
            raise ambiguity_error(found, f"has only {names[0]}", "array-rows", self.name)
        if are_fields(names):
            # An npy file's array is called "data" only where the file is one sample.
            return list((options.keys or {}).values()) == ["data"]
        _refuse_files_that_are_not_samples(found)
        return True

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        root, names = need_files(found, options, is_arrays, "npz or npy files")

        def load(position: int) -> dict[str, Any]:
            return load_arrays(os.path.join(root, names[position]), options.keys, options)

        source = PackSource.of_files("one npz or npy file per sample", root, names, load)
        if isinstance(found, Folder) and len(found.folders_of(names)) > 1:
            source.notes.append("To label each by its folder, pass --layout class-folders")
        return source


def _refuse_files_that_are_not_samples(folder: Folder) -> None:
    """Refuse files that are named like splits (train.npz) or like fields (x_1.npy, y_1.npy)."""
    names = folder.arrays
    if len(set(filter(None, map(split_in_name, names)))) > 1:
        raise StoreError(
            f"{folder.root} has a file for each split ({some(names)}). Pack each to a store of "
            "its own. If each file is one sample, pass --layout array-files."
        )
    stems = {os.path.splitext(name.rpartition("/")[2])[0] for name in names[:1000]}
    series = {re.sub(r"[\W_]*\d+", "", stem).lower() for stem in stems}
    if len(series & _FIELD_NAMES) > 1:
        raise StoreError(
            f"the files in {folder.root} look like fields ({some(sorted(series))}), and not "
            "samples. Pair them by stem in images/ and masks/, or use zmqloader.pack. If each "
            "file is one sample, pass --layout array-files."
        )
