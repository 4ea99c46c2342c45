"""This module has the layout `masks`, which pairs each image with the masks of the same stem."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.arrays import is_arrays, load_array
from zmqloader._pack.files.images import IMAGE_NAMES, MASK_NAMES, check_alignment, checked_image
from zmqloader._pack.files.names import files_in, stem_in_folder, without_tag
from zmqloader._pack.files.tree import Tree, read_file
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import ARRAY_OPTIONS, IMAGE_OPTIONS, need_folder
from zmqloader._pack.refusals import refuse_splits_of_pairs
from zmqloader._pack.source import BadFile, PackOptions, PackSource, some


class MasksLayout:
    """The input is a folder with one sub-folder of images, and one or more of masks."""

    name = "masks"
    options = IMAGE_OPTIONS | ARRAY_OPTIONS | {"classes"}

    def probe(self, found: Folder | Path, options: PackOptions) -> bool:
        if isinstance(found, Path) or not (found.images or found.arrays):
            return False
        if found.keys_name_folders() or (found.folders_named(IMAGE_NAMES) and _mask_folders(found)):
            refuse_splits_of_pairs(found)
            return True
        return False

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        tree, names = folder.tree, folder.images + folder.arrays
        folders = _folders_by_field(folder, options)
        source = _open_pairs(tree, names, folders, options)
        source.files_used = [n for top in folders.values() for n in files_in(tree, names, top)]
        return source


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
    if len(folders) < 2 or not set(folders.values()) <= set(folder.top_folders):
        raise StoreError(
            f"say which of the folders in {folder.root} to pair ({some(folder.top_folders, 9)}), "
            "with --keys image=FOLDER,mask=FOLDER"
        )
    return dict(sorted(folders.items(), key=lambda pair: pair[0] != "image"))


def _open_pairs(
    tree: Tree, names: list[str], folders: dict[str, str], options: PackOptions
) -> PackSource:
    """Pair the files. `folders` maps each field to its folder, with the images' folder first."""
    (image_field, image_folder), *others = folders.items()
    images = files_in(tree, names, image_folder)
    if not images:
        raise StoreError(f"there are no images in {tree.root / image_folder}")
    stems = [stem_in_folder(tree, name) for name in images]
    found, notes = {}, []
    for field, folder in others:
        candidates = files_in(tree, names, folder)
        found[field] = _pair(stems, {name: stem_in_folder(tree, name) for name in candidates})
        if not any(found[field]):  # the sub-folders may differ, so compare only the file names
            bare = {name: stem_in_folder(tree, name).rpartition("/")[2] for name in candidates}
            found[field] = _pair([stem.rpartition("/")[2] for stem in stems], bare)
        paired = {name for matches in found[field] for name in matches}
        if not paired:
            raise StoreError(
                f"no file in {tree.root / folder} has the stem of one in {image_folder}: compare "
                f"{images[0]} with {some(candidates, 1) or 'nothing'}. If these are classes, pass "
                "--layout class-folders."
            )
        if spare := [name for name in candidates if name not in paired]:
            notes.append(f"Ignoring {len(spare):,} mask(s) without an image: {some(spare)}")

    def load(position: int) -> dict[str, Any]:
        sample = {image_field: _load(tree.path(images[position]), options, mask=False)}
        for field, folder in others:
            matches = found[field][position]
            if len(matches) != 1:
                raise BadFile(f"it needs one mask in {folder}, and has {some(matches) or 'none'}")
            try:
                sample[field] = _load(tree.path(matches[0]), options, mask=True)
            except BadFile as error:
                raise BadFile(f"its mask {matches[0]}: {error}") from None
            check_alignment(sample[image_field], sample[field])
        return sample

    def masks_of(position: int) -> Iterator[str]:
        return (name for matches in found.values() for name in matches[position])

    description = f"images in {image_folder}/ with masks in {'/, '.join(f for _, f in others)}/"
    source = PackSource.of_files(description, tree.root, images, load, masks_of)
    source.classes, source.notes = options.classes or (), notes
    return source


def _pair(stems: list[str], candidates: dict[str, str]) -> list[tuple[str, ...]]:
    """Return the masks for each image's stem. `candidates` maps each mask's name to its stem.

    If no mask has exactly the stem, one that differs only by a tag such as _mask is taken.
    """
    by_stem: dict[str, tuple[str, ...]] = {}
    for name, stem in candidates.items():
        by_stem[stem] = (*by_stem.get(stem, ()), name)
    loose: dict[str, tuple[str, ...]] = {}
    for stem in sorted(by_stem.keys() - stems):
        loose[without_tag(stem)] = (*loose.get(without_tag(stem), ()), *by_stem[stem])
    return [by_stem.get(s) or loose.get(s) or loose.get(without_tag(s), ()) for s in stems]


def _load(path: str, options: PackOptions, mask: bool) -> Any:
    if is_arrays(path):
        return load_array(path, options)
    return checked_image(read_file(path), options, mask)
