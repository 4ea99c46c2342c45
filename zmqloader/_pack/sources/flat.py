"""Images without labels."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.images import checked_image
from zmqloader._pack.files.tree import read_file
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import IMAGE_OPTIONS, need_folder
from zmqloader._pack.source import PackOptions, PackSource, PendingSample


class FlatLayout:
    """The input is a folder of images, at any depth, that have no labels."""

    name = "flat"
    options = IMAGE_OPTIONS

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        tree, names = folder.tree, folder.images
        if not names:
            raise StoreError(f"there are no images in {folder.root}")

        def samples(_scratch: object) -> Iterator[PendingSample]:
            return (PendingSample(name, partial(_load, tree.path(name), options)) for name in names)

        return PackSource("images without labels", len(names), samples, files_used=names)


def _load(path: str, options: PackOptions) -> dict[str, Any]:
    return {"image": checked_image(read_file(path), options)}
