"""Tells which layout a path holds. Where it could be two, the error names the flag that decides."""

import dataclasses
import os
import re
from contextlib import suppress
from pathlib import Path

from zmqloader._errors import StoreError
from zmqloader._pack import tables
from zmqloader._pack.array_files import array_files, is_arrays, open_members
from zmqloader._pack.array_rows import are_fields, array_rows
from zmqloader._pack.class_folders import class_folders, flat
from zmqloader._pack.files import Tree, suffix_of
from zmqloader._pack.image_files import IMAGE_NAMES, MASK_NAMES, is_image
from zmqloader._pack.manifests import manifest
from zmqloader._pack.masks import files_in, masks, stem_in_folder
from zmqloader._pack.source import BadFile, Choices, Source, note_ignored, some
from zmqloader._pack.splits import refuse_splits, split_folders, split_in_name
from zmqloader._pack.tar_files import is_tar
from zmqloader._pack.webdataset import webdataset
from zmqloader._pack.yolo import yolo
from zmqloader._store.database import DATA_FILE

_IMAGES = {"split", "ignore_exif", "native"}
_ARRAYS = {"split", "keys", "allow_pickle"}
# Each layout, and the options that mean something to it.
LAYOUTS = {
    "class-folders": _IMAGES | _ARRAYS | {"classes"},
    "flat": _IMAGES,
    "masks": _IMAGES | _ARRAYS | {"classes"},
    "yolo": _IMAGES | {"classes"},
    "array-files": _ARRAYS,
    "array-rows": _ARRAYS,
    "manifest": _IMAGES | {"keys", "classes", "root", "encoding", "text", "decimal"},
    "webdataset": _IMAGES | _ARRAYS | {"classes"},
}
_SOURCES = "a folder of images, npz or npy files, a CSV, TSV or JSON Lines manifest, or tar shards"


def detect_source(path: Path, choices: Choices) -> tuple[str, Source]:
    """Return the layout's name too."""
    if not path.exists():
        raise StoreError(f"{path} does not exist")
    if (path / DATA_FILE).exists():
        raise StoreError(
            f"{path} is an LMDB already. Write a Dataset for it, and use zmqloader.pack."
        )
    if not path.is_dir():
        layout = choices.layout or _layout_of_file(path)
        _check_options(layout, choices)
        return layout, _file_source(path, layout, choices)
    folder = _Folder(Tree(path), choices)
    layout = choices.layout or folder.guess()
    _check_options(layout, choices)
    return layout, folder.source(layout)


def _check_options(layout: str, choices: Choices) -> None:
    for option in dataclasses.fields(choices):
        if getattr(choices, option.name) and option.name not in {"layout", *LAYOUTS[layout]}:
            flag = option.name.replace("_", "-")
            raise StoreError(f"--{flag} does not apply to the layout {layout}")


def _layout_of_file(path: Path) -> str:
    if not path.is_file():
        raise StoreError(f"{path} is not an ordinary file")
    with path.open("rb") as file:
        start = file.read(512)
    if is_arrays(path.name) or start.startswith(b"\x93NUMPY"):
        return "array-rows"
    if is_tar(path.name) or start[257:262] == b"ustar":
        return "webdataset"
    if suffix_of(path.name) in (*tables.SUFFIXES, "txt", "json", "tab"):
        return "manifest"
    remedy = {"xlsx": "Save it as CSV", "xls": "Save it as CSV", "zip": "Extract it"}.get(
        suffix_of(path.name), f"The source must be {_SOURCES}"
    )
    raise StoreError(f"cannot pack {path}. {remedy}, or name its layout with --layout.")


def _file_source(path: Path, layout: str, choices: Choices) -> Source:
    if layout == "manifest":
        return manifest(path, choices)
    if choices.split:
        raise StoreError("--split chooses among folders, shards or rows. For arrays, use --keys.")
    if layout == "array-rows":
        return array_rows(path.parent, [path.name], choices)
    if layout == "webdataset":
        return webdataset(path.parent, [path.name], choices)
    if layout == "array-files":
        return array_files(path.parent, [path.name], choices)
    raise StoreError(f"the layout {layout} needs a folder, and {path} is a file")


class _Folder:
    def __init__(self, tree: Tree, choices: Choices) -> None:
        self._tree, self._choices, self._root = tree, choices, tree.root
        if choices.split:
            self._keep_split(choices.split)
        self._images = [name for name in tree.files if is_image(tree.path(name))]
        self._arrays = list(filter(is_arrays, tree.files))
        self._shards = list(filter(is_tar, tree.files))
        self._tables = [n for n in tree.files if suffix_of(n) in tables.SUFFIXES and "/" not in n]
        self._top = tree.top_folders()

    def guess(self) -> str:
        images, arrays, shards = map(len, (self._images, self._arrays, self._shards))
        if shards > max(images, arrays):
            found = sorted(set(filter(None, map(split_in_name, self._shards))))
            self._refuse_splits(self._shards, "webdataset", found if len(found) > 1 else [])
            return "webdataset"
        if not images and not arrays:
            if len(self._tables) == 1:
                return "manifest"
            if self._tables:
                raise StoreError(
                    f"{self._root} has several manifests. Pack one: {some(self._tables)}"
                )
            raise StoreError(
                f"found nothing to pack in {self._root}: the source must be {_SOURCES}"
            )
        if paired := self._guess_paired():
            self._refuse_splits(self._images or self._arrays, paired)
            return paired
        if arrays > images or (arrays and self._choices.keys):
            self._refuse_splits(self._arrays, "array-files")
            return self._guess_arrays()
        if arrays == images:
            raise self._unclear("has as many images as npz files", "array-files", self._by_depth())
        return self._guess_images()

    def source(self, layout: str) -> Source:
        tree, choices = self._tree, self._choices
        used: list[str] | None = None
        if layout == "manifest":
            naming = self._tables_that_name_files() or self._tables
            if len(naming) != 1:
                raise StoreError(f"give the manifest itself as the source, and not {self._root}")
            source = manifest(self._root / naming[0], choices)
        elif layout == "webdataset":
            source = webdataset(self._root, used := self._need(self._shards, "tar files"), choices)
        elif layout.startswith("array-"):
            used = self._need(self._arrays, "npz or npy files")
            source = (array_rows if layout == "array-rows" else array_files)(
                self._root, used, choices
            )
            if layout == "array-files" and len(self._folders_of(used)) > 1:
                source.notes.append("To label each by its folder, pass --layout class-folders")
        elif layout == "flat":
            source = flat(tree, used := self._need(self._images, "images"), choices)
        elif layout == "class-folders":
            names = self._arrays if len(self._arrays) > len(self._images) else self._images
            if choices.keys and names is self._images:
                raise StoreError(
                    f"--keys chooses arrays, columns or folders, and {self._root} holds none"
                )
            used = [name for name in names if len(tree.parts(name)) > 1]
            source = class_folders(tree, used, choices)
        else:
            source, used = self._paired_source(layout)
        if used is not None and len(used) < len(tree.files):
            taken = set(used)
            source.notes += note_ignored([name for name in tree.files if name not in taken])
        if tree.hidden:
            source.notes.append(f"Skipping {tree.hidden:,} hidden or system file(s) and folder(s)")
        if tree.loops:
            source.notes.append(f"Skipping {tree.loops:,} link(s) that lead back up")
        return source

    def _keep_split(self, split: str) -> None:
        tree = self._tree
        if any(split in name.split("/") for name in tree.folders):
            tree.keep_split(split)
        elif shards := [n for n in tree.files if is_tar(n) and split_in_name(n) == split]:
            tree.files = shards
        elif not any(suffix_of(name) in tables.SUFFIXES for name in tree.files):
            raise StoreError(f"{self._root} has no split {split!r}; it has {some(tree.folders, 9)}")

    def _guess_paired(self) -> str | None:
        keys = self._choices.keys
        if keys and len(keys) > 1 and set(keys.values()) <= set(self._top):
            return "masks"
        images = self._named(IMAGE_NAMES)
        if not images:
            return None
        if "labels" in map(str.lower, self._top) and not self._mask_folders("labels"):
            return "yolo"
        return "masks" if self._mask_folders() else None

    def _guess_arrays(self) -> str:
        names, keys = self._arrays, self._choices.keys
        if len(names) == 1:
            raise self._unclear(f"has only {names[0]}", "array-rows", "array-files")
        if not are_fields(names):
            return "array-files"
        if keys:
            return "array-files" if list(keys.values()) == ["data"] else "array-rows"
        with suppress(BadFile):
            kinds = set()
            for name in names:
                with open_members(self._tree.path(name), None) as members:
                    kinds |= {(member.dtype, member.shape) for member in members.values()}
            if len(kinds) == 1:
                raise self._unclear("has arrays that are all alike", "array-rows", "array-files")
        return "array-rows"

    def _guess_images(self) -> str:
        tree, folders = self._tree, self._folders_of(self._images)
        naming = self._tables_that_name_files()
        if len(naming) > 1:
            raise StoreError(f"{self._root} has several manifests. Pack one: {some(naming)}")
        if naming and len(folders) > 1:
            raise self._unclear(f"has folders, and also {naming[0]}", "manifest", "class-folders")
        if naming:
            return "manifest"
        self._refuse_splits(self._images, "class-folders")
        if not folders:
            return self._guess_flat()
        loose = sum(len(tree.parts(name)) == 1 for name in self._images)
        if loose > max(2, len(self._images) // 100) or 2 * loose >= len(self._images):
            raise self._unclear(
                f"has {loose:,} images outside its folders", "flat", "class-folders"
            )
        if len(folders) == 1 and all(len(tree.parts(name)) != 2 for name in self._images):
            raise StoreError(
                f"all the images in {self._root} lie deeper within one folder. Pack that, "
                f"{self._root / (tree.split or '') / folders[0]}, or pass --layout class-folders."
            )
        if self._named(IMAGE_NAMES):
            if len(folders) == 1:
                return self._guess_flat()
            raise self._unclear(f"has the folders {some(folders)}", "masks", "class-folders")
        if len(folders) == 2 and self._mask_folders() and self._share_stems(*folders):
            raise self._unclear(f"has like names in {some(folders)}", "masks", "class-folders")
        return "class-folders"

    def _guess_flat(self) -> str:
        """Not if labels would be left behind."""
        here = self._root.absolute()
        for images in here, here.parent:
            if (
                images.name == "images"
                and (images.parent / "labels" / here.relative_to(images)).is_dir()
            ):
                split = f" --split {here.name}" if here != images else ""
                raise StoreError(
                    f"{self._root} has labels beside it. For those, pack {images.parent}{split}. "
                    "For the images alone, pass --layout flat."
                )
        stems = {os.path.splitext(name)[0] for name in self._images[:1000]}
        tagged = [n for n in self._images if re.sub(r"[-_](mask|seg|gt)\.\w+$", "", n) in stems]
        texts = [n for n in self._tree.files if n.endswith(".txt") and n[:-4] in stems]
        if 4 * len(beside := [n for n in tagged if n not in stems] or texts) > len(stems):
            raise StoreError(
                f"{self._root} has masks or labels among its images, such as {beside[0]}. Move "
                "them to masks/ or labels/, beside images/. For images alone, pass --layout flat."
            )
        return "flat"

    def _paired_source(self, layout: str) -> tuple[Source, list[str]]:
        tree, choices = self._tree, self._choices
        images = self._named(IMAGE_NAMES)
        if layout == "yolo":
            labels = [name for name in self._top if name.lower() == "labels"]
            if len(images) != 1 or not labels:
                raise StoreError(f"the layout yolo needs images/ and labels/ in {self._root}")
            source = yolo(tree, self._images, (images[0], labels[0]), choices)
            return source, files_in(tree, self._images, images[0]) + files_in(
                tree, tree.files, labels[0]
            )
        folders, found = dict(choices.keys or {}), self._mask_folders()
        if not folders and len(found) == 1:
            images = images or [f for f in self._folders_of(self._images) if f not in found]
            folders = {"image": images[0], "mask": found[0]} if len(images) == 1 else {}
        if len(folders) < 2 or not set(folders.values()) <= set(self._top):
            raise StoreError(
                f"say which of the folders in {self._root} to pair ({some(self._top, 9)}), "
                "with --keys image=FOLDER,mask=FOLDER"
            )
        folders = dict(sorted(folders.items(), key=lambda pair: pair[0] != "image"))
        names = self._images + self._arrays
        used = [name for folder in folders.values() for name in files_in(tree, names, folder)]
        return masks(tree, names, folders, choices), used

    def _named(self, pattern: re.Pattern[str]) -> list[str]:
        return [name for name in self._top if pattern.fullmatch(name)]

    def _mask_folders(self, only: str = "") -> list[str]:
        named = [name for name in self._named(MASK_NAMES) if only in ("", name.lower())]
        filled = self._folders_of(self._images + self._arrays) if named else []
        return [name for name in named if name in filled]

    def _folders_of(self, names: list[str]) -> list[str]:
        return sorted({parts[0] for parts in map(self._tree.parts, names) if len(parts) > 1})

    def _share_stems(self, *folders: str) -> bool:
        first, second = (
            {
                stem_in_folder(self._tree, name)
                for name in files_in(self._tree, self._images, folder)
            }
            for folder in folders
        )
        return 2 * len(first & second) > len(first | second)

    def _by_depth(self) -> str:
        return "class-folders" if self._folders_of(self._images) else "flat"

    def _tables_that_name_files(self) -> list[str]:
        def names_files(table: str) -> bool:
            with suppress(OSError), open(self._tree.path(table), "rb") as file:
                text = file.read(1 << 16).replace(b"\0", b"").decode(errors="replace")
                words = {os.path.splitext(w.strip())[0] for w in re.split(r'[,;|"/\\\t\r\n]', text)}
                return any(os.path.splitext(n.rpartition("/")[2])[0] in words for n in self._images)
            return False

        return [n for n in self._tables if os.path.isfile(self._tree.path(n)) and names_files(n)]

    def _refuse_splits(self, names: list[str], layout: str, found: list[str] | None = None) -> None:
        if not self._choices.split:
            refuse_splits(self._tree, found or split_folders(self._tree, names), layout)

    def _need(self, names: list[str], what: str) -> list[str]:
        if not names:
            raise StoreError(f"there are no {what} in {self._root}")
        return names

    def _unclear(self, why: str, *layouts: str) -> StoreError:
        return StoreError(
            f"{self._root} {why}. Say what it holds, with "
            + " or ".join(f"--layout {layout}" for layout in layouts)
        )
