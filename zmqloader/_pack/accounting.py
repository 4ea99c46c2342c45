"""This module tells the user about each file of an input folder that is not packed, and why."""

import re
from contextlib import suppress

from zmqloader._pack.files.access import list_folder
from zmqloader._pack.files.images import IMAGE_NAMES
from zmqloader._pack.files.names import is_split, split_word
from zmqloader._pack.files.tree import is_hidden, suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.source import PackSource, some

_LABEL_SUFFIXES = "csv json jsonl lst mat names parquet tsv txt xlsx xml yaml yml".split()
_PROSE = re.compile(r"read_?me|licen[cs]e|copying|changelog|citation|meta_info", re.I)


def notes_on_files(folder: Folder, source: PackSource, layout: str) -> list[str]:
    tree, notes, used = folder.tree, [], set(source.files_used or ())
    unused = [name for name in tree.files if name not in used]
    if unused:
        notes.append(
            f"Ignoring {len(unused):,} other file(s): {some(unused)} (the layout {layout} has no "
            "use for them)"
        )
    outside = len(folder.all_files) - len(tree.files) - len(used.intersection(folder.beside))
    if outside:
        notes.append(f"Leaving out {outside:,} file(s) that are not in {folder.options.split}")
    near = [*unused, *(name for name in folder.beside if name not in used), *_next_door(folder)]
    if labels := sorted(filter(_may_hold_labels, near), key=lambda name: name.count("/")):
        notes.append(f"Not using {some(labels, 5)}, which may hold labels, class names or splits")
    if source.is_counted and source.length > (folder.files_listed or source.length):
        notes.append(
            f"Warning: the {folder.files_listed:,} line(s) of {folder.options.split} give "
            f"{source.length:,} samples, because some fit files in several folders"
        )
    if folder.left_out:
        notes.append(f"Warning: leaving out {some(folder.left_out)}. To pair it, see --keys")
    if tree.hidden:
        notes.append(f"Skipping {tree.hidden:,} hidden or system file(s) and folder(s)")
    if tree.loops:
        notes.append(f"Skipping {tree.loops:,} link(s) that lead back up")
    return notes


def _may_hold_labels(name: str) -> bool:
    return suffix_of(name) in _LABEL_SUFFIXES and not _PROSE.search(name.rpartition("/")[2])


def _next_door(folder: Folder) -> list[str]:
    """Return the files beside a source such as train/ or images/, which is part of a dataset."""
    here = folder.root.absolute()
    if is_split(here.name) or split_word(here.name) or IMAGE_NAMES.fullmatch(here.name):
        with suppress(OSError):
            return [f"../{n}" for n in sorted(list_folder(here.parent)[0]) if not is_hidden(n)]
    return []
