"""This module has the layout `transcripts`: sound files, and text files that say what is spoken."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import read_file
from zmqloader._pack.files.media import checked_media, require_library
from zmqloader._pack.files.text import read_lines
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import Fit, Layout, Reading, need_folder
from zmqloader._pack.probing.doubts import unless_splits
from zmqloader._pack.source import BadFile, PackOptions, PackSource, some

_LIST_ENDING = ".trans.txt"  # LibriSpeech has a line for each sound in such a file.
_ENDINGS = ".normalized.txt", ".txt", ".lab"  # of a file for one sound, the preferred one first


class TranscriptsLayout(Layout):
    """Each sound has a text file of its own stem, or a line in a list in its folder."""

    name = "transcripts"
    options = frozenset({"split"})

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if isinstance(found, Path) or found.kind != "audio":
            return []
        if 2 * sum(map(bool, _text_files(found))) <= len(found.data):
            return []
        text = "Its sounds have text files of the same names, or lists of transcripts"
        return unless_splits(found, found.data, [Reading(Fit.STRONG, text)])

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        if folder.kind != "audio":
            raise StoreError(
                f"the layout {self.name} needs a folder of sounds, and not {folder.root}"
            )
        require_library("audio")
        tree, sounds, texts = folder.tree, folder.data, _text_files(folder)

        def load(position: int) -> dict[str, Any]:
            text = _transcript(sounds[position], [tree.path(name) for name in texts[position]])
            sound = checked_media(read_file(tree.path(sounds[position])), "audio")
            return {"audio": sound, "text": text}

        source = PackSource.of_files(
            "sounds with transcripts", tree.root, sounds, load, texts.__getitem__
        )
        source.files_used = [*sounds, *dict.fromkeys(name for own in texts for name in own)]
        return source


def _text_files(folder: Folder) -> list[list[str]]:
    """Return the files that may hold each sound's transcript."""
    by_stem: dict[tuple[str, str], list[str]] = {}
    lists: dict[str, list[str]] = {}
    for name in folder.tree.files:
        file = os.path.basename(name).lower()
        if file.endswith(_LIST_ENDING):
            lists.setdefault(os.path.dirname(name), []).append(name)
        elif ending := next(filter(file.endswith, _ENDINGS), None):
            by_stem.setdefault((file.removesuffix(ending), ending), []).append(name)

    def files_of(sound: str) -> list[str]:
        place, stem = os.path.dirname(sound), Path(sound).stem.lower()
        keys = itertools.product([stem, re.sub(r"_mic\d$", "", stem)], _ENDINGS)
        named: list[str] = next(filter(None, map(by_stem.get, keys)), [])
        # A tree of texts may mirror the tree of sounds, below another top folder.
        beside = [name for name in named if os.path.dirname(name) == place]
        mirrored = [n for n in named if os.path.dirname(n).split("/")[1:] == place.split("/")[1:]]
        return beside or lists.get(place) or mirrored

    return list(map(files_of, folder.data))


def _transcript(sound: str, paths: list[str]) -> str:
    found = []
    for path in paths:
        try:
            lines = read_lines(Path(path))
        except (StoreError, OSError) as error:
            raise BadFile(str(error)) from None
        if path.lower().endswith(_LIST_ENDING):
            entries = (line.split(None, 1) for line in lines)
            found += ["".join(text) for stem, *text in entries if stem == Path(sound).stem]
        else:
            found.append("\n".join(lines))
    if len(found) != 1:
        names = some([os.path.basename(path) for path in paths])
        raise BadFile(
            f"it needs one transcript, and has {len(found)}" + f" in {names}" * bool(paths)
        )
    return found[0]
