"""This module describes an input folder, so that it is listed only once for all the layouts."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import is_file, read_start
from zmqloader._pack.files.arrays import is_arrays
from zmqloader._pack.files.images import is_image
from zmqloader._pack.files.media import media_kind
from zmqloader._pack.files.names import split_in_name, split_word
from zmqloader._pack.files.tar import is_tar
from zmqloader._pack.files.text import read_lines
from zmqloader._pack.files.tree import Tree, suffix_of
from zmqloader._pack.source import PackOptions, some
from zmqloader._pack.tables import reader as tables

_MAY_HOLD_SPLITS = *tables.SUFFIXES, "parquet", "arrow", "h5", "hdf5"


class Folder:
    """A Folder holds the files of an input folder, or of the split that --split chooses.

    All names are paths relative to `root`. `data` has the images, the sounds or the videos,
    whichever are the most, and `kind` says which. `top_folders` are the sub-folders that remain
    when the split's own folder is left out of the paths.
    """

    def __init__(self, tree: Tree, options: PackOptions) -> None:
        self.tree, self.options, self.root = tree, options, tree.root
        self.all_files, self.all_folders = tree.files, tree.folders  # of all splits
        self.beside: list[str] = []  # files outside the split's folder that no other split claims
        self.left_out: list[str] = []  # folders such as train_masks beside the split train
        self.lacks_split = False  # True if only the inside of a file could hold the split
        self.split_arguments: tuple[str, ...] = ()  # to choose the same split in a sub-folder
        self.files_listed: int | None = None  # the lines of a list that names only files
        self._is_split_by_word = False
        if options.split:
            self._keep_split(options.split)
        self.images = [name for name in tree.files if is_image(tree.path(name))]
        self.arrays = list(filter(is_arrays, tree.files))
        self.top_folders = tree.top_folders()
        self._choose_data()

    def folders_named(self, pattern: re.Pattern[str]) -> list[str]:
        """Return the top folders whose whole name matches the pattern."""
        return [name for name in self.top_folders if pattern.fullmatch(name)]

    def keys_name_folders(self) -> bool:
        """Return True if --keys lists two or more sub-folders, whose files are to be paired."""
        keys = self.options.keys or {}
        return len(keys) > 1 and set(keys.values()) <= set(self.top_folders)

    def arrays_are_the_data(self) -> bool:
        """Return True if npz and npy files outnumber the images, or --keys can refer to some."""
        has_keys = bool(self.arrays and self.options.keys)
        return not self.keys_name_the_kind and (len(self.arrays) > len(self.images) or has_keys)

    def folders_of(self, names: list[str]) -> list[str]:
        """Return the top folders in which these files lie."""
        return sorted({parts[0] for parts in map(self.tree.parts, names) if len(parts) > 1})

    def check_split_is_used(self, used: Iterable[str]) -> None:
        """Refuse samples unless their files, or one that lists them, are named after the split."""
        if self._is_split_by_word:
            data = {*self.data, *self.arrays}
            is_named = {name: bool(_split_words(name)) for name in used}
            if not all(is_named.values()) and not any(is_named[n] for n in is_named.keys() - data):
                raise self.no_split_error()

    def no_split_error(self) -> StoreError:
        return StoreError(
            f"{self.root} has no split {self.options.split!r}; it has "
            f"{some(self.all_folders or self.all_files, 9)}"
        )

    def _choose_data(self) -> None:
        by_kind: dict[str, list[str]] = {"image": self.images, "audio": [], "video": []}
        for name in self.tree.files if len(self.images) < len(self.tree.files) else ():
            if kind := media_kind(name):
                by_kind[kind].append(name)
        present, asked = [k for k in by_kind if by_kind[k]], list(self.options.keys or ())
        self.keys_name_the_kind = present not in ([], ["image"]) and asked in [[k] for k in present]
        self.kind = max(
            by_kind, key=lambda k: (self.keys_name_the_kind and [k] == asked, len(by_kind[k]))
        )
        self.data = by_kind[self.kind]
        # A few videos among photographs, or covers among sounds, are no rival to them.
        least = len(self.data) if self.kind == "image" else len(self.data) / 4
        rivals = [k for k in present if k != self.kind and len(by_kind[k]) >= least]
        self.rival_kinds = [] if self.keys_name_the_kind else rivals

    def _keep_split(self, split: str) -> None:
        """Keep the split's folder, the files that a list names, or those named after the split.

        If there are none of those, a table or an HDF5 file may still have the split within it.
        """
        tree, word = self.tree, split_word(split)
        named = sorted({n for n in tree.folders if "/" not in n and word and split_word(n) == word})
        if any(split in name.split("/") for name in tree.folders):
            self.left_out = [n for n in tree.folders if re.fullmatch(re.escape(split) + "[^/]+", n)]
            self._keep_folder(split)
        elif shards := [n for n in tree.files if is_tar(n) and split_in_name(n) == split]:
            tree.files = shards
        elif suffix_of(split) in ("txt", "lst"):
            self._keep_listed(
                next((p for p in (self.root / split, Path(split)) if is_file(p)), None)
            )
        elif self._has_split_column() or not any(word in _split_words(n) for n in tree.files):
            self.lacks_split = True
            if not any(suffix_of(name) in _MAY_HOLD_SPLITS for name in tree.files):
                raise self.no_split_error()
        elif len(named) == 1 and all(split_word(n) for n in tree.folders if "/" not in n):
            self._keep_folder(named[0])
        else:
            self._is_split_by_word, self.split_arguments = True, ("--split", split)
            tree.files = [name for name in tree.files if _split_words(name) <= {word}]
            tree.folders = [name for name in tree.folders if _split_words(name) <= {word}]

    def _keep_folder(self, name: str) -> None:
        self.tree.keep_split(name)
        inside, own = set(self.tree.files), {split_word(name)}
        others = (n for n in self.all_files if n.count("/") < 2 and n not in inside)
        self.beside = [n for n in others if _split_words(n) <= own and not media_kind(n)]

    def _keep_listed(self, path: Path | None) -> None:
        """Keep the files that a line names, by the end of their path or of their folder's."""
        if path is None:
            raise self.no_split_error()
        lines = dict.fromkeys(
            line.replace("\\", "/").removeprefix("./") for line in read_lines(path)
        )
        kept, seen, has_folders, above = [], set[str](), False, self.root.absolute().parts[-2:]
        for name in self.tree.files:
            parts = [*above, *name.split("/")]
            ends = ["/".join(parts[start:]) for start in range(len(parts))]
            as_file = lines.keys() & {*ends, *(os.path.splitext(end)[0] for end in ends)}
            as_folder = lines.keys() & set(map(os.path.dirname, ends))
            seen |= as_file | as_folder
            has_folders |= bool(as_folder)
            is_sample = media_kind(name) or is_arrays(name) or is_image(self.tree.path(name))
            kept += [name] if as_file or as_folder or not is_sample else []
        if missing := [line for line in lines if line not in seen]:
            raise StoreError(
                f"{len(missing):,} line(s) of {path} name nothing in {self.root}: {some(missing)}. "
                "A list for --split has only a name on each line. If it has labels too, pack the "
                "list itself as a table, with --root."
            )
        self.tree.files = [name for name in kept if self.root / name != path]
        self.split_arguments = "--split", str(path)
        self.files_listed = None if has_folders else len(lines)

    def _has_split_column(self) -> bool:
        names = [n for n in self.tree.files if "/" not in n and suffix_of(n) in tables.SUFFIXES]
        starts = (read_start(self.tree.path(n), 4096).replace(b"\0", b"") for n in names)
        return any(re.search(rb"(?i)\bsplit\b", start) for start in starts)


def _split_words(name: str) -> set[str | None]:
    """Return the splits that the first two parts of a path mention. A photo's name is no sign."""
    parts = name.split("/")[:2]
    is_prose = media_kind(parts[-1]) or suffix_of(parts[-1]) in ("jpg", "jpeg", "png")
    return set(filter(None, map(split_word, parts[:-1] if is_prose else parts)))
