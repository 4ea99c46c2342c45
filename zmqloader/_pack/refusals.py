"""This module has the errors that several probes raise when a folder could be misread.

A wrong guess would give a store that looks right, so `pack` stops and names the flag that decides.
"""

import os
import random
import re
import shlex

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.names import is_training, split_folders, split_in_name
from zmqloader._pack.folder import Folder


def ambiguity_error(folder: Folder, why: str, *layouts: str) -> StoreError:
    """Return the error for a folder that could have any of `layouts`."""
    return StoreError(
        f"{folder.root} {why}. Say what it holds, with "
        + " or ".join(f"--layout {layout}" for layout in layouts)
    )


def refuse_splits(
    folder: Folder, names: list[str], layout: str | None, splits: list[str] | None = None
) -> None:
    """Refuse a folder that holds splits, unless --split has chosen one.

    Training and validation data must not end up in one store, or be taken for classes. `names`
    are the files that would be samples, and `splits` any that the caller has found itself. The
    error offers `layout` for the case that they are not splits after all.
    """
    if not folder.options.split and (splits := splits or split_folders(folder.tree, names)):
        first = next(filter(is_training, splits), splits[0])
        otherwise = f" If they are not, pass --layout {layout}." if layout else ""
        raise StoreError(
            f"{folder.root} holds splits ({', '.join(splits)}), not classes. Pack each to a store "
            f"of its own, starting with --split {shlex.quote(first)}.{otherwise}"
        )


def refuse_splits_of_pairs(folder: Folder) -> None:
    """Refuse splits in a folder of images with masks or labels, unless --keys has chosen one."""
    if not any(map(split_in_name, (folder.options.keys or {}).values())):
        refuse_splits(folder, folder.images or folder.arrays, None)


def refuse_labels_among_images(folder: Folder, layout: str) -> None:
    """Refuse a folder in which many images are masks, or have a text file of the same stem.

    The masks would be taken for samples, and the label files would be lost.
    """
    # Pick at random, because a fixed stride could land on only the images, or only their masks.
    checked = random.Random(0).sample(folder.images, min(1000, len(folder.images)))
    masks = [
        n for n in checked if re.search(r"(?<!with)(?<!no)(?<!out)[-_](mask|seg|gt)\.|./masks/", n)
    ]
    stems = {os.path.splitext(name)[0] for name in checked}
    texts = [name for name in folder.tree.files if name.endswith(".txt") and name[:-4] in stems]
    for labels in masks if len(masks) < len(checked) else [], texts:
        if 4 * len(labels) > len(checked):
            raise StoreError(
                f"{folder.root} has masks or labels among its images, such as {labels[0]}. "
                f"Move them to masks/ or labels/, beside images/. If not, pass --layout {layout}."
            )
