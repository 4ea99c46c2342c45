"""This module finds classes, splits and stems in the names of files and folders.

It reads class names and gives each its label. It recognises splits, to keep training and validation
data from ending up in one store, or being taken for classes. Stems pair an image with its mask or
label file.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import is_folder, list_folder
from zmqloader._pack.files.text import read_lines
from zmqloader._pack.files.tree import Tree, is_hidden, suffix_of
from zmqloader._pack.source import some
from zmqloader._store.folders import ROOT_FILE, absolute, is_url
from zmqloader._store.store import open_store

_SPLIT_WORD = r"train(?:val|ing)?|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval"
_SPLIT_FOLDER = re.compile(
    rf"(?:seg[-_]|images?[-_])?({_SPLIT_WORD})[-_ ]?(\d*|set|data|images?|imgs|dir|(?-i:[AB]))",
    re.I,
)
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({_SPLIT_WORD})(?![a-z])", re.I)
_TAG = re.compile(
    r"[-_.](mask|seg|segmentation|gt|label|image|img|leftImg8bit|gtFine_labelIds)$"
    r"|(?<![^/])(mask|seg|gt|label|image|img)[-_]?(?=\d)",
    re.I,
)


def read_classes(location: str) -> list[str]:
    """Read --classes: a store, a folder of class folders, or a file with a name on each line."""
    path = Path(location)
    if is_url(location) or (path / ROOT_FILE).exists():
        classes = open_store(absolute(location)).manifest.classes
    else:
        classes = folders_in(path) if is_folder(path) else read_lines(path)
    if not classes:
        raise StoreError(f"{location} has no classes to reuse")
    return classes


def folders_in(path: Path) -> list[str]:
    """Return the sorted names of the sub-folders that are not hidden."""
    return sorted(name for name in list_folder(path)[1] if not is_hidden(name))


def canonical(name: str) -> str:
    """Return the name in Unicode's NFC form, as macOS spells an accented letter with two codes."""
    return unicodedata.normalize("NFC", name)


def simplified(name: str) -> str:
    """Return a class's name without the differences that a typo makes: case, spacing, a dot."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def label_map(found: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Return the label of each name in `found`, which is its position in `classes`."""
    labels = {canonical(name): label for label, name in enumerate(classes)}
    labels |= {name: label for label, name in enumerate(classes)}
    unknown = sorted(name for name in found if canonical(name) not in labels)
    if unknown:
        raise StoreError(
            f"--classes lacks {len(unknown)} of the classes here: {some(unknown, 10)}. "
            "Give it a file with a name on each line, and the new ones at the end."
        )
    counts = Counter(classes)
    if repeated := sorted(name for name in found if counts[name] > 1):
        raise StoreError(f"--classes names {some(repeated)} more than once")
    return {name: labels.get(name, labels[canonical(name)]) for name in found}


def refuse_similar_labels(path: Path, classes: list[str]) -> None:
    """Refuse labels that differ only in case, spacing or a final dot, which suggests a typo."""
    seen: dict[str, str] = {}
    for name in classes:
        other = seen.setdefault(simplified(name), name)
        if other != name and len(name) > 1:  # "a" and "A" are likely to be two classes
            raise StoreError(
                f"{path} has the labels {other!r} and {name!r}. Correct one. If they are two "
                "classes, list all the classes in a file, and pass it as --classes."
            )


def is_split(name: str) -> bool:
    """Return True if the whole name is that of a split's folder, such as val or train2017."""
    return _SPLIT_FOLDER.fullmatch(name) is not None


def is_training(name: str) -> bool:
    """Return True if the name is, or mentions, that of a training split."""
    return "train" in name.lower() and (is_split(name) or split_in_name(name) is not None)


def split_in_name(name: str) -> str | None:
    """Return the split that a name mentions, such as "train" for train-0001.tar."""
    match = _SPLIT_IN_NAME.search(name.rpartition("/")[2])
    return match[1] if match else None


def rival_splits(names: Iterable[str]) -> list[str]:
    """Return the splits that the names mention, in order, if there are two or more."""
    splits = sorted(set(filter(None, map(split_in_name, names))))
    return splits if len(splits) > 1 else []


def split_word(name: str) -> str | None:
    """Return the split that a name mentions, in one spelling for val, valid and validation."""
    word = (split_in_name(name) or "").lower()
    return {"valid": "val", "validation": "val"}.get(word, word.removesuffix("ing")) or None


def split_folders(tree: Tree, names: list[str]) -> list[str]:
    """Return the folders on the top two levels that look like splits.

    `names` are the files that would be samples.
    """
    top = [name for name in tree.folders if "/" not in name]
    splits = list(filter(is_split, top))
    # "train" alone may be a class of vehicle, so that name needs folders beneath it to count.
    with_own_files = {name.partition("/")[0] for name in names if name.count("/") == 1}
    if splits and (len(splits) > 1 or splits == top or not with_own_files.issuperset(splits)):
        return splits
    tagged = [name for name in top if split_in_name(name)]  # such as cifar_train and cifar_test
    rests = Counter(_SPLIT_IN_NAME.sub("", name) for name in tagged)
    if any(count > 1 for count in rests.values()):
        return tagged
    below = sorted({n.partition("/")[2] for n in tree.folders if is_split(n.partition("/")[2])})
    return below if len(below) > 1 else []


def stem_in_folder(tree: Tree, name: str) -> str:
    """Return the file's path below its top folder, without the extension."""
    return canonical(os.path.splitext("/".join(tree.parts(name)[1:]))[0])


def files_in(tree: Tree, names: list[str], folder: str) -> list[str]:
    """Return those of `names` that lie in the top folder `folder`, at any depth."""
    return [name for name in names if len(parts := tree.parts(name)) > 1 and parts[0] == folder]


def are_fields(names: list[str]) -> bool:
    """Return True for a few npy files like x.npy and y.npy, and False for a numbered series."""
    series = {"".join(c for c in name if not c.isdigit()) for name in names}
    flat = all(suffix_of(name) == "npy" and "/" not in name for name in names)
    return flat and len(series) == len(names) <= 32


def without_tag(stem: str) -> str:
    """Remove a tag such as _mask or img_ from a stem, so that an image and its mask match."""
    return _TAG.sub("", stem)
