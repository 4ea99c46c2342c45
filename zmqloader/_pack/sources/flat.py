"""This module has the layout `flat`, in which each file is a sample without a label."""

from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import is_folder, read_file
from zmqloader._pack.files.images import checked_file
from zmqloader._pack.files.media import require_library
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import IMAGE_OPTIONS, Fit, Layout, Reading, need_folder
from zmqloader._pack.probing.doubts import (
    holds_no_classes,
    is_named_by_kind,
    one_sample_per_file,
    unless_splits,
)
from zmqloader._pack.source import PackOptions, PackSource


class FlatLayout(Layout):
    """The input is a folder of images, sounds or videos, at any depth, that have no labels."""

    name = "flat"
    options = IMAGE_OPTIONS | {"keys"}

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if isinstance(found, Path) or not found.data:
            return []
        folders, text = found.folders_of(found.data), f"Its {found.kind} files have no labels"
        if folders and not is_named_by_kind(found, folders):
            if doubt := holds_no_classes(found, folders):
                return [Reading(Fit.POSSIBLE, f"{doubt}. {text}")]
            return []
        if labels := _labels_beside(found):
            return [labels, Reading(Fit.POSSIBLE, text)]
        readings = one_sample_per_file(found, self.name, Reading(Fit.LIKELY, text))
        return unless_splits(found, found.data, readings)

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        tree, names, kind = folder.tree, folder.data, folder.kind
        if options.keys and not folder.keys_name_the_kind:
            raise StoreError(f"--keys does not apply to the layout {self.name}")
        if not names:
            raise StoreError(f"there are no images, sounds or videos in {folder.root}")
        require_library(kind)

        def load(position: int) -> dict[str, Any]:
            data = read_file(tree.path(names[position]))
            return {kind: checked_file(data, kind, options)}

        what = "sounds" if kind == "audio" else f"{kind}s"
        return PackSource.of_files(f"{what} without labels", tree.root, names, load)


def _labels_beside(folder: Folder) -> Reading | None:
    """Suggest the folder above images/ or images/train/, if labels/ mirrors it there."""
    here = folder.root.absolute()
    for images in here, here.parent:
        if images.name == "images" and is_folder(
            images.parent / "labels" / here.relative_to(images)
        ):
            split = ("--split", here.name) if here != images else ()
            return Reading(Fit.LIKELY, "It has labels beside it", split, images.parent)
    return None
