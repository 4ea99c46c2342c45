"""What a source folder holds, sorted by kind of file."""

import re

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.arrays import is_arrays
from zmqloader._pack.files.images import is_image
from zmqloader._pack.files.names import split_in_name
from zmqloader._pack.files.tar import is_tar
from zmqloader._pack.files.tree import Tree, suffix_of
from zmqloader._pack.source import PackOptions, some
from zmqloader._pack.tables import reader as tables


class Folder:
    def __init__(self, tree: Tree, options: PackOptions) -> None:
        self.tree, self.options, self.root = tree, options, tree.root
        self.left_out: list[str] = []  # folders such as train_masks beside the split train
        if options.split:
            self._keep_split(options.split)
        self.images = [name for name in tree.files if is_image(tree.path(name))]
        self.arrays = list(filter(is_arrays, tree.files))
        self.top_folders = tree.top_folders()

    def folders_named(self, pattern: re.Pattern[str]) -> list[str]:
        return [name for name in self.top_folders if pattern.fullmatch(name)]

    def keys_name_folders(self) -> bool:
        """Return True if --keys lists two or more sub-folders, whose files are to be paired."""
        keys = self.options.keys or {}
        return len(keys) > 1 and set(keys.values()) <= set(self.top_folders)

    def arrays_are_the_data(self) -> bool:
        """Return True if npz and npy files outnumber the images, or --keys can refer to some."""
        return len(self.arrays) > len(self.images) or bool(self.arrays and self.options.keys)

    def folders_of(self, names: list[str]) -> list[str]:
        return sorted({parts[0] for parts in map(self.tree.parts, names) if len(parts) > 1})

    def _keep_split(self, split: str) -> None:
        tree = self.tree
        if any(split in name.split("/") for name in tree.folders):
            self.left_out = [n for n in tree.folders if re.fullmatch(re.escape(split) + "[^/]+", n)]
            tree.keep_split(split)
        elif shards := [n for n in tree.files if is_tar(n) and split_in_name(n) == split]:
            tree.files = shards
        elif not any(suffix_of(name) in tables.SUFFIXES for name in tree.files):
            raise StoreError(f"{self.root} has no split {split!r}; it has {some(tree.folders, 9)}")
