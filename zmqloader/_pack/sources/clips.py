"""This module has the layout `clips`, in which each folder of frames is one video.

Class folders may also hold numbered images of one size. So it takes two signs to make clips
of them, and folders that are named like classes are never taken for clips unasked.
"""

import itertools
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import read_file
from zmqloader._pack.files.images import checked_image
from zmqloader._pack.files.likeness import belong_together, look_at_pairs, mostly, spread
from zmqloader._pack.files.media import checked_frames
from zmqloader._pack.files.names import label_map
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import Fit, Layout, Reading, need_folder
from zmqloader._pack.probing.doubts import unless_splits
from zmqloader._pack.probing.siblings import compare_class_folders
from zmqloader._pack.source import (
    BadFile,
    PackOptions,
    PackSource,
    PendingSample,
    refuse_if_large,
    some,
)

_CLIP_WORD = re.compile(r"(?<![a-z])(seq(uence)?|clip|video|(raw)?frame)s?(?![a-z])|vimeo", re.I)
_CLIP_FOLDER = re.compile(r"(sequences|clips|videos|frames)$|vimeo", re.I)
_LAST_NUMBER = re.compile(r"(\d+)(\D*)$")


class ClipsLayout(Layout):
    """The input has a folder of numbered images for each clip, perhaps within class folders."""

    name = "clips"
    options = frozenset({"split", "classes"})

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if isinstance(found, Path) or found.kind != "image":
            return []
        folders = [list(names) for _, names in itertools.groupby(found.images, os.path.dirname)]
        clips = [_in_order(names) for names in spread(folders)]
        if len(folders) < 2 or not mostly(map(_is_a_series, clips)):
            return []
        middles = [clip[(len(clip) - 1) // 2 :][:2] for clip in clips if len(clip) > 1]
        looks = look_at_pairs((found.tree.path(a), found.tree.path(b)) for a, b in middles)
        if not looks or any(a.size != b.size for a, b in looks):
            return []
        if not (fit := _fit_of(found, clips, belong_together(looks))):
            return []
        text = f"Each of its {len(folders):,} folders has numbered images, as the frames of a clip"
        reading = Reading(fit, text, ("--layout", self.name) if fit == Fit.LIKELY else ())
        return [reading] if fit == Fit.POSSIBLE else unless_splits(found, found.images, [reading])

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        tree, grouped = folder.tree, itertools.groupby(folder.images, os.path.dirname)
        clips = {name or ".": _in_order(list(frames)) for name, frames in grouped}
        if len(clips) > 1:
            clips.pop(tree.split or ".", None)  # Images beside the clips are no clip.
        if not clips:
            raise StoreError(f"there are no images in {folder.root}")
        names, classes = list(clips), _classes_of(folder, [frames[0] for frames in clips.values()])
        labels = (
            label_map({tree.parts(c[0])[0] for c in clips.values()}, classes) if classes else {}
        )

        def load(frames: list[str]) -> dict[str, Any]:
            sample = {"video": checked_frames(_read_frames(map(tree.path, frames)))}
            return {**sample, "label": labels[tree.parts(frames[0])[0]]} if labels else sample

        def samples(span: range, _scratch: Path) -> Iterator[PendingSample]:
            return (PendingSample(names[at], partial(load, clips[names[at]])) for at in span)

        def paths(span: range) -> Iterator[str]:
            return (tree.path(frame) for at in span for frame in clips[names[at]])

        notes = compare_class_folders(folder, classes)
        if uneven := [name for name, frames in clips.items() if not _is_a_series(frames)]:
            notes.append(f"Warning: the frames' numbers do not rise evenly in {some(uneven)}")
        description = "folders of frames" + f" in {len(classes):,} class folders" * bool(classes)
        used = [frame for frames in clips.values() for frame in frames]
        return PackSource(description, len(names), samples, paths, classes, notes, files_used=used)


def _fit_of(folder: Folder, clips: list[list[str]], show_motion: bool) -> Fit | None:
    """Weigh the signs that these folders of numbered images are clips."""
    paths = [folder.tree.parts(clip[0]) for clip in clips]
    is_in_names = mostly(bool(_CLIP_WORD.search("/".join(path))) for path in paths)
    is_named = is_in_names or bool(_CLIP_FOLDER.search(folder.root.absolute().name))
    are_uniform = len({(path[-1], len(clip)) for path, clip in zip(paths, clips, strict=True)}) == 1
    is_nested = are_uniform and all(len(p) > 2 or re.fullmatch(r"\d{3,}", p[0]) for p in paths)
    if _may_be_classes(folder.folders_of(folder.images)):  # Frames are also classified singly.
        return Fit.LIKELY if show_motion or is_named else Fit.POSSIBLE if is_nested else None
    return (None, Fit.LIKELY, Fit.STRONG)[min(2, is_named + is_nested + show_motion)]


def _may_be_classes(names: list[str]) -> bool:
    """Return False for folders that differ only in their numbers."""
    return len({re.sub(r"\d+", "", name) for name in names}) > 1


def _classes_of(folder: Folder, frames: list[str]) -> list[str]:
    """Return the classes if the clips lie in several folders whose names are no mere numbers."""
    is_nested = all(len(folder.tree.parts(frame)) > 2 for frame in frames)
    if folder.options.classes:
        if not is_nested:
            raise StoreError(
                f"--classes needs class folders, and the clips in {folder.root} have none"
            )
        return list(folder.options.classes)
    return folder.top_folders if is_nested and _may_be_classes(folder.folders_of(frames)) else []


def _read_frames(paths: Iterator[str]) -> list[bytes]:
    files, size = [], 0
    for path in paths:
        try:
            files.append(checked_image(read_file(path), PackOptions()).data)
        except BadFile as error:
            raise BadFile(f"its frame {os.path.basename(path)}: {error}") from None
        refuse_if_large(size := size + len(files[-1]))
    return files


def _in_order(names: list[str]) -> list[str]:
    """Sort by the numbers in the names, so that 10.png comes after 9.png."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(24), name))


def _is_a_series(frames: list[str]) -> bool:
    """Return True for two or more names that differ only in a number that rises evenly."""
    stems = [os.path.splitext(os.path.basename(name))[0] for name in frames]
    if len({_LAST_NUMBER.sub(r"#\2", stem) for stem in stems}) > 1:
        return False
    numbers = [int(found[1]) for found in map(_LAST_NUMBER.search, stems) if found]
    steps = {after - before for before, after in itertools.pairwise(numbers)}
    return len(steps) == 1 and steps != {0}
