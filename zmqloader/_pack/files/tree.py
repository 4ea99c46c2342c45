"""This module lists a folder's files in the same order on every machine."""

import os
from collections.abc import Iterable
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import list_folder

_SYSTEM_NAMES = {
    "__macosx", "__pycache__", "#recycle", "$recycle.bin", "@eadir", "desktop.ini", "ehthumbs.db",
    "icon\r", "lost+found", "recycler", "system volume information", "thumbs.db",
}  # fmt: skip
_SYSTEM_ENDINGS = ":zone.identifier", "\uf03azone.identifier", ":encryptable"


def is_hidden(name: str) -> bool:
    """Return True for a hidden file or folder, or one that an operating system leaves behind."""
    lower = name.lower()
    return name.startswith((".", "~$")) or lower in _SYSTEM_NAMES or lower.endswith(_SYSTEM_ENDINGS)


def suffix_of(name: str) -> str:
    """Return the extension in lower case, without the dot."""
    return os.path.splitext(name)[1][1:].lower()


class Tree:
    """A Tree lists the visible files under a folder, as paths relative to it.

    They are sorted by folder and then by name. Symbolic links are followed.
    """

    def __init__(self, root: Path, open_lmdbs: bool = False) -> None:
        """With `open_lmdbs`, the keys of an LMDB count as the files of its folder."""
        self.root, self._open_lmdbs = root, open_lmdbs
        self.files: list[str] = []
        self.folders: list[str] = []  # only those on the top two levels
        self.hidden = 0  # the number of hidden files and folders that were skipped
        self.loops = 0  # the number of skipped links to a folder that contains the link
        self.split: str | None = None
        self._split_level = 0
        real = root.resolve()
        self._walk(str(root), "", frozenset(map(str, real.parents)))

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def name_of(self, path: str) -> str:
        """Undo `path`."""
        return os.path.relpath(path, self.root).replace(os.sep, "/")

    def names_of(self, paths: Iterable[str]) -> list[str]:
        return [self.name_of(path) for path in paths if path]

    def keep_split(self, split: str) -> None:
        """Keep only what lies in the split's folder.

        It looks on one level only, because a class may have the same name as the split.
        """
        self.split, self._split_level = split, 0 if split in self.folders else 1
        self.files = [name for name in self.files if self._is_in_split(name.split("/")[:-1])]
        self.folders = [name for name in self.folders if self._is_in_split(name.split("/"))]

    def parts(self, name: str) -> list[str]:
        """Return the parts of a path, without the split's folder."""
        parts = name.split("/")
        if self.split is not None:
            del parts[self._split_level]
        return parts

    def inner(self, name: str) -> str:
        """Return a path without the split's folder."""
        return name if self.split is None else "/".join(self.parts(name))

    def outer(self, top_folder: str) -> str:
        """Return the real path of one of `top_folders`."""
        parts = [top_folder]
        parts[self._split_level : self._split_level] = filter(None, [self.split])
        return "/".join(parts)

    def top_folders(self) -> list[str]:
        return sorted({parts[0] for parts in map(self.parts, self.folders) if len(parts) == 1})

    def _is_in_split(self, folders: list[str]) -> bool:
        return folders[self._split_level : self._split_level + 1] == [self.split]

    def _walk(self, folder: str, prefix: str, ancestors: frozenset[str]) -> None:
        real = os.path.realpath(folder)
        if real in ancestors:
            self.loops += 1
            return
        if 0 < prefix.count("/") <= 2:
            self.folders.append(prefix[:-1])
        try:
            listed = list_folder(folder, self._open_lmdbs)
        except OSError as error:
            raise StoreError(f"cannot list {folder}: {error.strerror}") from None
        files, folders = ([name for name in names if not is_hidden(name)] for names in listed)
        self.hidden += sum(map(len, listed)) - len(files) - len(folders)
        self.files += [prefix + name for name in sorted(files)]
        for name in sorted(folders):
            self._walk(os.path.join(folder, name), f"{prefix}{name}/", ancestors | {real})
