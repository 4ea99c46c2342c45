"""This module has the layout `masks`, which pairs each image with the masks of the same stem."""

from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.images import IMAGE_NAMES, MASK_NAMES
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import ARRAY_OPTIONS, IMAGE_OPTIONS, Fit, Layout, Reading, need_folder
from zmqloader._pack.probing.doubts import has_label_files, unless_splits_of_pairs
from zmqloader._pack.probing.pairing import open_paired, pairs_photos, select
from zmqloader._pack.source import PackOptions, PackSource, some


class MasksLayout(Layout):
    """The input is a folder with one sub-folder of images, and one or more of masks."""

    name = "masks"
    options = IMAGE_OPTIONS | ARRAY_OPTIONS | {"classes"}

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if isinstance(found, Path) or not (found.images or found.arrays):
            return []
        images, masks = found.folders_named(IMAGE_NAMES), _mask_folders(found)
        if options.keys and found.keys_name_folders():
            text, are_photos = "--keys names its folders", pairs_photos(found, options.keys)
        elif images and masks:
            text = f"It has images in {images[0]}/ and masks in {masks[0]}/"
            if has_label_files(found):
                return [Reading(Fit.STRONG, text)]
            are_photos = len(masks) == 1 and pairs_photos(found, {"a": images[0], "b": masks[0]})
        else:
            return []
        if are_photos:
            return [Reading(Fit.POSSIBLE, "The second images look like photographs, but are masks")]
        return unless_splits_of_pairs(found, [Reading(Fit.CERTAIN, text)])

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        folders = _folders_by_field(folder, options)
        return open_paired(folder, folders, list(folders)[1:], options)


def _mask_folders(folder: Folder) -> list[str]:
    """Return the sub-folders that are named like masks and that hold images or arrays."""
    named = folder.folders_named(MASK_NAMES)
    filled = folder.folders_of(folder.images + folder.arrays) if named else []
    return [name for name in named if name in filled]


def _folders_by_field(folder: Folder, options: PackOptions) -> dict[str, str]:
    """Return each field's sub-folder, the images' first, from --keys or else from their names."""
    folders, masks = dict(options.keys or {}), _mask_folders(folder)
    if not folders and len(masks) == 1:
        images = folder.folders_named(IMAGE_NAMES)
        images = images or [f for f in folder.folders_of(folder.images) if f not in masks]
        folders = {"image": images[0], "mask": masks[0]} if len(images) == 1 else {}
    names = folder.images + folder.arrays
    deeper = set(folders.values()) - set(folder.top_folders)
    if len(folders) < 2 or not all(select(folder.tree, names, one) for one in deeper):
        raise StoreError(
            f"say which of the folders in {folder.root} to pair ({some(folder.top_folders, 9)}), "
            "with --keys image=FOLDER,mask=FOLDER"
        )
    return dict(sorted(folders.items(), key=lambda pair: pair[0] != "image"))
