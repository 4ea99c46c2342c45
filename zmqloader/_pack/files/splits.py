"""Keeps training and validation data from ending up in one store, or being taken for classes."""

import os
import re
import shlex
from collections import Counter

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.names import canonical
from zmqloader._pack.files.tree import Tree

_WORD = r"train(?:val|ing)?|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval"
_SPLIT = re.compile(
    rf"(?:seg[-_]|images?[-_])?({_WORD})[-_ ]?(\d*|set|data|images?|imgs|dir)", re.I
)
_IN_A_NAME = re.compile(rf"(?<![a-z])({_WORD})(?![a-z])", re.I)


def is_split(name: str) -> bool:
    return _SPLIT.fullmatch(name) is not None


def is_training(name: str) -> bool:
    return "train" in name.lower() and (is_split(name) or split_in_name(name) is not None)


def split_in_name(name: str) -> str | None:
    """Such as "train" for train-0001.tar."""
    match = _IN_A_NAME.search(name.rpartition("/")[2])
    return match[1] if match else None


def split_folders(tree: Tree, names: list[str]) -> list[str]:
    """`names` are the files that would be samples."""
    top = [name for name in tree.folders if "/" not in name]
    splits = list(filter(is_split, top))
    # "train" alone may be a class of vehicle, so that name needs folders beneath it to count.
    with_own_files = {name.partition("/")[0] for name in names if name.count("/") == 1}
    if splits and (len(splits) > 1 or splits == top or not with_own_files.issuperset(splits)):
        return splits
    tagged = [name for name in top if split_in_name(name)]  # such as cifar_train and cifar_test
    rests = Counter(_IN_A_NAME.sub("", name) for name in tagged)
    if any(count > 1 for count in rests.values()):
        return tagged
    below = sorted({n.partition("/")[2] for n in tree.folders if is_split(n.partition("/")[2])})
    return below if len(below) > 1 else []


def refuse_splits(tree: Tree, splits: list[str], layout: str) -> None:
    if splits:
        first = next(filter(is_training, splits), splits[0])
        otherwise = (
            "" if layout in ("yolo", "masks") else f" If they are not, pass --layout {layout}."
        )
        raise StoreError(
            f"{tree.root} holds splits ({', '.join(splits)}), not classes. Pack each to a store of "
            f"its own, starting with --split {shlex.quote(first)}.{otherwise}"
        )


def stem_in_folder(tree: Tree, name: str) -> str:
    """The path below its top folder, without the extension."""
    return canonical(os.path.splitext("/".join(tree.parts(name)[1:]))[0])


def files_in(tree: Tree, names: list[str], folder: str) -> list[str]:
    return [name for name in names if len(parts := tree.parts(name)) > 1 and parts[0] == folder]
