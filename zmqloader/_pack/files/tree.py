"""This module lists a folder's files in the same order on every machine, and reads them."""

import os
import stat
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.source import BadFile, refuse_if_large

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

    def __init__(self, root: Path) -> None:
        self.root = root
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
        files, folders = [], []
        try:
            with os.scandir(folder) as listing:
                for entry in listing:
                    if is_hidden(entry.name):
                        self.hidden += 1
                    elif os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                        folders.append(entry.name)
                    else:
                        files.append(prefix + entry.name)
        except OSError as error:
            raise StoreError(f"cannot list {folder}: {error.strerror}") from None
        self.files += sorted(files)
        for name in sorted(folders):
            self._walk(os.path.join(folder, name), f"{prefix}{name}/", ancestors | {real})


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Return the file's bytes, or raise `BadFile` if it is unreadable or too large."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # reading a pipe would never end
            raise BadFile("not an ordinary file")
        refuse_if_large(status.st_size)
        with open(path, "rb") as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise BadFile(getattr(error, "strerror", None) or str(error)) from None
