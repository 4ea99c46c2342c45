"""This module has the doubts that several probes share.

A wrong guess would give a store that looks right. So a doubt lowers a reading's fit, or puts others
beside it, and `pack` then stops and shows them.
"""

import os
import random
import re

from zmqloader._pack.files.images import IMAGE_NAMES
from zmqloader._pack.files.names import files_in, is_training, split_folders, split_in_name
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import Fit, Reading
from zmqloader._pack.source import some

_MOST_OTHER_FILES = 10  # for each sample
_MEDIA_NAMES = re.compile(r"(audio|sound|wav|flac|clip|video|recording)s?", re.I)
_NUMBERED_PART = re.compile(r"(fold|part|batch|shard|chunk|images?|imgs?|frames?)[-_ ]?\d+", re.I)


def unless_splits(
    folder: Folder, names: list[str], readings: list[Reading], splits: list[str] | None = None
) -> list[Reading]:
    """Return the readings, or one for each split if the folder holds splits and none is chosen.

    Training and validation data must not end up in one store, or be taken for classes. `names`
    are the files that would be samples, and `splits` any that the caller has found itself.
    """
    if folder.options.split or not (splits := splits or split_folders(folder.tree, names)):
        return readings
    fit = max([Fit.LIKELY, *(reading.fit for reading in readings)])
    why = f"It holds splits ({', '.join(splits)}), not classes. Pack each to a store of its own"
    ordered = sorted(splits, key=lambda name: not is_training(name))
    merged = (r for r in readings if not r.is_suggestion)
    return [
        *(Reading(fit, why, ("--split", split)) for split in ordered),
        *(Reading(Fit.POSSIBLE, f"If those are no splits: {reading.text}") for reading in merged),
    ]


def unless_splits_of_pairs(folder: Folder, readings: list[Reading]) -> list[Reading]:
    """Do the same for images with masks or labels, unless --keys has chosen a split."""
    if any(map(split_in_name, (folder.options.keys or {}).values())):
        return readings
    return unless_splits(folder, folder.images or folder.arrays, readings)


def one_sample_per_file(folder: Folder, layout: str, reading: Reading) -> list[Reading]:
    """Return the readings of a layout that makes a sample of each image, sound or video."""
    if folder.rival_kinds:
        kinds = [folder.kind, *folder.rival_kinds]
        why = f"It has {' and '.join(kinds)} files, and each sample can be of only one kind"
        return [Reading(reading.fit, why, ("--layout", layout, "--keys", kind)) for kind in kinds]
    if doubt := _labels_among_images(folder) or _mostly_other_files(folder):
        return [Reading(Fit.POSSIBLE, f"{doubt} If that is no matter: {reading.text}")]
    return [reading]


def holds_no_classes(folder: Folder, folders: list[str]) -> str:
    """Say why these top folders, in which the data lies, may be no classes. Or return ""."""
    if doubt := _many_loose(folder):
        return doubt
    if is_named_by_kind(folder, folders) or all(map(_NUMBERED_PART.fullmatch, folders)):
        return f"Its folders ({some(folders)}) are not named like classes"
    return ""


def is_named_by_kind(folder: Folder, folders: list[str]) -> bool:
    """Return True if the data lies right in one folder with a name such as images or audio."""
    pattern = IMAGE_NAMES if folder.kind == "image" else _MEDIA_NAMES
    if len(folders) > 1 or not folder.folders_named(pattern) or _many_loose(folder):
        return False
    return any(len(folder.tree.parts(name)) == 2 for name in folder.data)


def has_label_files(folder: Folder) -> bool:
    """Return True if images/ has a labels/ beside it that holds mostly text files, as in YOLO."""
    if folder.keys_name_folders() or not folder.folders_named(IMAGE_NAMES):
        return False
    named = folder.folders_named(re.compile("labels", re.I))
    listings = (files_in(folder.tree, folder.tree.files, labels) for labels in named)
    return any(2 * sum(n.endswith(".txt") for n in files) >= len(files) for files in listings)


def _many_loose(folder: Folder) -> str:
    count = len(folder.data)
    loose = sum(len(folder.tree.parts(name)) == 1 for name in folder.data)
    is_many = loose > max(2, count // 100) or 2 * loose >= count
    return f"It has {loose:,} {folder.kind} file(s) outside its folders" if is_many else ""


def _mostly_other_files(folder: Folder) -> str:
    others = len(folder.tree.files) - len(folder.data)
    if others > _MOST_OTHER_FILES * len(folder.data):
        data = set(folder.data)
        example = [name for name in folder.tree.files if name not in data][others // 2]
        return f"It mostly has files that pack cannot read, such as {example}."
    return ""


def _labels_among_images(folder: Folder) -> str:
    """Say so if many images are masks, or have a text file of the same stem.

    The masks would be taken for samples, and the label files would be lost.
    """
    images = folder.images if folder.kind == "image" else []
    # Pick at random, because a fixed stride could land on only the images, or only their masks.
    checked = random.Random(0).sample(images, min(1000, len(images)))
    masks = [
        n for n in checked if re.search(r"(?<!with)(?<!no)(?<!out)[-_](mask|seg|gt)\.|./masks/", n)
    ]
    stems = {os.path.splitext(name)[0] for name in checked}
    texts = [name for name in folder.tree.files if name.endswith(".txt") and name[:-4] in stems]
    for labels in masks if len(masks) < len(checked) else [], texts:
        if 4 * len(labels) > len(checked):
            return (
                f"It has masks or labels among its images, such as {labels[0]}. Move them to "
                "masks/ or labels/, beside images/."
            )
    return ""
