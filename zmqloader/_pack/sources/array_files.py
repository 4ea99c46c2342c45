"""This module has the layout `array-files`, in which each npz or npy file is one sample."""

import os
import re
from pathlib import Path
from typing import Any

from zmqloader._pack.files.arrays import is_arrays, load_arrays
from zmqloader._pack.files.names import are_fields, rival_splits
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import ARRAY_OPTIONS, Fit, Layout, Reading, need_files
from zmqloader._pack.probing.doubts import unless_splits
from zmqloader._pack.source import PackOptions, PackSource, some

_FIELD_NAMES = set("x y data image images img label labels mask masks input target".split())


class ArrayFilesLayout(Layout):
    """The input is a folder of npz or npy files, or one such file, and each file is a sample."""

    name = "array-files"
    options = ARRAY_OPTIONS

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if isinstance(found, Path) or not (names := found.arrays):
            return []
        text = "Each of its npz or npy files is a sample"
        if not found.arrays_are_the_data():
            is_even = len(names) == len(found.images)
            why = f"It has as many images as npz files. {text}"
            return [Reading(Fit.LIKELY, why, ("--layout", self.name))] if is_even else []
        if len(names) == 1:
            reading = Reading(Fit.STRONG, f"It has only {names[0]}, which may be one sample")
        elif are_fields(names):
            # An npy file's array is called "data" only where the file is one sample.
            is_meant = list((options.keys or {}).values()) == ["data"]
            reading = Reading(Fit.STRONG if is_meant else Fit.POSSIBLE, text)
        elif doubt := _why_files_are_no_samples(names):
            reading = Reading(
                Fit.STRONG, f"{doubt} Otherwise each is a sample", ("--layout", self.name)
            )
        else:
            reading = Reading(Fit.STRONG, text)
        return unless_splits(found, names, [reading])

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        root, names = need_files(found, options, is_arrays, "npz or npy files")

        def load(position: int) -> dict[str, Any]:
            return load_arrays(os.path.join(root, names[position]), options.keys, options)

        source = PackSource.of_files("one npz or npy file per sample", root, names, load)
        if isinstance(found, Folder) and len(found.folders_of(names)) > 1:
            source.notes.append("To label each by its folder, pass --layout class-folders")
        return source


def _why_files_are_no_samples(names: list[str]) -> str:
    """Say so if the files are named like splits (train.npz) or like fields (x_1.npy, y_1.npy)."""
    if rival_splits(names):
        return f"It has a file for each split ({some(names)}). Pack each to a store of its own."
    stems = {os.path.splitext(name.rpartition("/")[2])[0] for name in names[:1000]}
    series = {re.sub(r"[\W_]*\d+", "", stem).lower() for stem in stems}
    if len(series & _FIELD_NAMES) > 1:
        return (
            f"Its files look like fields ({some(sorted(series))}), and not samples. Pair them by "
            "stem in images/ and masks/, or use zmqloader.pack."
        )
    return ""
