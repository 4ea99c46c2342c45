"""One npz or npy file for each sample."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from zmqloader._pack.files.arrays import load_arrays
from zmqloader._pack.source import (
    PackOptions,
    PackSource,
    PendingSample,
)


def array_files(root: Path, names: list[str], options: PackOptions) -> PackSource:
    def samples(_scratch: object) -> Iterator[PendingSample]:
        for name in names:
            yield PendingSample(
                name, partial(load_arrays, os.path.join(root, name), options.keys, options)
            )

    return PackSource("one npz or npy file per sample", len(names), samples)
