"""This module describes an input folder, so that it is listed only once for all the layouts."""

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
    """A Folder holds the files of an input folder, or of the split that --split chooses.

    `images` and `arrays` are paths relative to `root`. `top_folders` are the sub-folders that
    remain when the split's own folder is left out of the paths.
    """

    def __init__(self, tree: Tree, options: PackOptions) -> None:
        self.tree, self.options, self.root = tree, options, tree.root
        self.left_out: list[str] = []  # folders such as train_masks beside the split train
        self.lacks_split = False  # True if only a table's rows could hold the split of --split
        if options.split:
            self._keep_split(options.split)
        self.images = [name for name in tree.files if is_image(tree.path(name))]
        self.arrays = list(filter(is_arrays, tree.files))
        self.top_folders = tree.top_folders()

    def folders_named(self, pattern: re.Pattern[str]) -> list[str]:
        """Return the top folders whose whole name matches the pattern."""
        return [name for name in self.top_folders if pattern.fullmatch(name)]

    def keys_name_folders(self) -> bool:
        """Return True if --keys lists two or more sub-folders, whose files are to be paired."""
        keys = self.options.keys or {}
        return len(keys) > 1 and set(keys.values()) <= set(self.top_folders)

    def arrays_are_the_data(self) -> bool:
        """Return True if npz and npy files outnumber the images, or --keys can refer to some."""
        return len(self.arrays) > len(self.images) or bool(self.arrays and self.options.keys)

    def folders_of(self, names: list[str]) -> list[str]:
        """Return the top folders in which these files lie."""
        return sorted({parts[0] for parts in map(self.tree.parts, names) if len(parts) > 1})

    def no_split_error(self) -> StoreError:
        return StoreError(
            f"{self.root} has no split {self.options.split!r}; it has {some(self.tree.folders, 9)}"
        )

    def _keep_split(self, split: str) -> None:
        """Keep only the split's folder, or else the shards that have the split in their names.

        If there is neither, a table may still have the split in its `split` column.
        """
        tree = self.tree
        if any(split in name.split("/") for name in tree.folders):
            self.left_out = [n for n in tree.folders if re.fullmatch(re.escape(split) + "[^/]+", n)]
            tree.keep_split(split)
        elif shards := [n for n in tree.files if is_tar(n) and split_in_name(n) == split]:
            tree.files = shards
        elif any(suffix_of(name) in tables.SUFFIXES for name in tree.files):
            self.lacks_split = True
        else:
            raise self.no_split_error()
