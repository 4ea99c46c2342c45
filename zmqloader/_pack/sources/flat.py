"""This module has the layout `flat`, in which each image is a sample without a label."""

from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.images import checked_image
from zmqloader._pack.files.tree import read_file
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import IMAGE_OPTIONS, need_folder
from zmqloader._pack.refusals import refuse_labels_among_images
from zmqloader._pack.source import PackOptions, PackSource


class FlatLayout:
    """The input is a folder of images, at any depth, that have no labels."""

    name = "flat"
    options = IMAGE_OPTIONS

    def probe(self, found: Folder | Path, options: PackOptions) -> bool:
        if isinstance(found, Path) or not found.images:
            return False
        _refuse_labels_beside(found)
        refuse_labels_among_images(found, self.name)
        return True

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        tree, names = folder.tree, folder.images
        if not names:
            raise StoreError(f"there are no images in {folder.root}")

        def load(position: int) -> dict[str, Any]:
            return {"image": checked_image(read_file(tree.path(names[position])), options)}

        return PackSource.of_files("images without labels", tree.root, names, load)


def _refuse_labels_beside(folder: Folder) -> None:
    """Refuse images/ or images/train/ if labels/ mirrors it, as the labels would be lost."""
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
