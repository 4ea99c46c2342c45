"""One npz or npy file for each sample."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from zmqloader._pack.files.arrays import is_arrays, load_arrays
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import ARRAY_OPTIONS, need_files
from zmqloader._pack.source import (
    PackOptions,
    PackSource,
    PendingSample,
)


class ArrayFilesLayout:
    """The input is a folder of npz or npy files, or one such file, and each file is a sample."""

    name = "array-files"
    options = ARRAY_OPTIONS

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        root, names = need_files(found, options, is_arrays, "npz or npy files")

        def samples(_scratch: object) -> Iterator[PendingSample]:
            for name in names:
                yield PendingSample(
                    name, partial(load_arrays, os.path.join(root, name), options.keys, options)
                )

        source = PackSource("one npz or npy file per sample", len(names), samples, files_used=names)
        if isinstance(found, Folder) and len(found.folders_of(names)) > 1:
            source.notes.append("To label each by its folder, pass --layout class-folders")
        return source
