"""This module has the layout `pairs`, in which a sample is two photographs of one scene.

Two class folders may also have equal file names. So names alone make a pair only where both have a
word such as LR or GT. Otherwise the pixels must agree.
"""

import itertools
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.images import IMAGE_NAMES, SURE_MASK_WORD
from zmqloader._pack.files.likeness import belong_together, mostly, seconds_are_photos
from zmqloader._pack.files.names import rival_splits, split_in_name
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import ARRAY_OPTIONS, IMAGE_OPTIONS, Fit, Layout, Reading, need_folder
from zmqloader._pack.probing.doubts import unless_splits, unless_splits_of_pairs
from zmqloader._pack.probing.pairing import (
    PHOTO_WORD,
    look_at,
    open_paired,
    pairs_photos,
    partners,
    select,
)
from zmqloader._pack.source import PackOptions, PackSource, some
from zmqloader._pack.tables.reader import SUFFIXES as TABLE_SUFFIXES
from zmqloader.vision._geometry import have_same_aspect_ratio

_INPUTS = "lr|lq|inputs?|blur(?:ry|red)?|nois[ye]|haz[ye]|rainy?|degraded|corrupted|low"
_TARGETS = "hr|hq|gt|targets?|labels?|ground[-_ ]?truth|sharp|clean|clear|norain|reference|high"
_INPUT = re.compile(rf"(?i:(?<![a-z])(?:{_INPUTS})(?![a-z]))|^LR(?=[a-z])")
_TARGET = re.compile(rf"(?i:(?<![a-z])(?:{_TARGETS})(?![a-z]))|^(?:HR|GT)(?=[a-z])")
_NO_CLASS = re.compile(r"(?<![a-z])(gt|targets?|labels?|ground[-_ ]?truth)(?![a-z])", re.I)
_LR_OR_HR = re.compile(r"(?i:(?<![a-z])[lh]r(?![a-z]))|^[LH]R")
_NAMES_SAMPLED, _MOST_SELECTORS = 2000, 16


class _Candidate(NamedTuple):
    input: str
    target: str
    fit: Fit
    why: str

    @property
    def selectors(self) -> dict[str, str]:
        return {"input": self.input, "target": self.target}


class PairsLayout(Layout):
    """The input has degraded images and their originals, told apart by a folder or by a word."""

    name = "pairs"
    options = IMAGE_OPTIONS | ARRAY_OPTIONS

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if isinstance(found, Path) or len(found.images) < 2:
            return []
        if options.keys:
            return _reading_of_keys(found, dict(options.keys))
        candidates = _candidates(found)
        is_clear = len(candidates) == 1 and candidates[0].fit != Fit.LIKELY
        readings = [
            Reading(
                one.fit,
                f"The images of {one.input} and {one.target} have like names{one.why}, as pairs do",
                () if is_clear else ("--layout", self.name, "--keys", _as_keys(one)),
            )
            for one in candidates
        ]
        if not any(reading.fit > Fit.POSSIBLE for reading in readings):
            return readings
        splits = rival_splits(one.target.split("/")[0] for one in candidates)
        return unless_splits(found, found.images, readings, splits)

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        candidates = [] if options.keys else _candidates(folder)
        selectors = dict(options.keys or (candidates[0].selectors if len(candidates) == 1 else {}))
        if len(selectors) < 2:
            raise StoreError(
                f"say which of the folders in {folder.root} to pair ({some(folder.top_folders, 9)})"
                ", with --keys input=FOLDER,target=FOLDER. A word in the files' names serves too."
            )
        masks = list(filter(SURE_MASK_WORD.search, selectors))
        source = open_paired(folder, selectors, masks, options)
        source.notes.append(
            f"To crop them alike: decoders={{{tuple(selectors)}: "
            "vision.RandomCrop(size, keep_scale=True)}"
        )
        return source


def _as_keys(candidate: _Candidate) -> str:
    return ",".join(map("=".join, candidate.selectors.items()))


def _reading_of_keys(folder: Folder, keys: dict[str, str]) -> list[Reading]:
    if len(keys) < 2 or not pairs_photos(folder, keys):
        return []
    # The keys may also be a table's columns.
    has_table = any(suffix_of(name) in TABLE_SUFFIXES for name in folder.tree.files)
    fit = Fit.CERTAIN if folder.keys_name_folders() or not has_table else Fit.POSSIBLE
    return unless_splits_of_pairs(folder, [Reading(fit, "--keys names its sets of photographs")])


def _candidates(folder: Folder) -> list[_Candidate]:
    """Return the ways to pair the images that fit best."""
    for selectors in _selectors(folder):
        if 2 <= len(selectors) <= _MOST_SELECTORS:
            targets = [one for one in selectors if _TARGET.search(one) and not _INPUT.search(one)]
            targets = targets or [one for one in selectors if not _INPUT.search(one)][-1:]
            inputs = [one for one in selectors if one not in targets]
            found = [
                candidate
                for one, other in itertools.product(inputs, targets)
                if split_in_name(one.split("/")[0]) == split_in_name(other.split("/")[0])
                and (candidate := _judge(folder, one, other))
            ]
            if found:
                return [one for one in found if one.fit == max(each.fit for each in found)]
    return []


def _selectors(folder: Folder) -> Iterator[list[str]]:
    """Yield the folders that are named for a role, the roles in file names, and the top folders."""
    names = random.Random(0).sample(folder.images, min(_NAMES_SAMPLED, len(folder.images)))
    by_folder, by_word = [], []
    for *folders, file in map(folder.tree.parts, names):
        named = [at for at, one in enumerate(folders) if _INPUT.search(one) or _TARGET.search(one)]
        for at in named[-1:]:
            has_scale = re.fullmatch(r"[xX]\d+", "".join(folders[at + 1 : at + 2]))
            by_folder.append("/".join(folders[at : at + 1 + bool(has_scale)]))
        if word := _TARGET.search(file) or _INPUT.search(file):
            by_word.append(word[0])
    for found in by_folder, by_word:
        if 2 * len(found) > len(names):
            yield sorted(set(found))
    if len(tops := folder.folders_of(names)) == 2 and not any(map(SURE_MASK_WORD.search, tops)):
        yield tops


def _judge(folder: Folder, one: str, other: str) -> _Candidate | None:
    inputs, targets = (select(folder.tree, folder.images, selector) for selector in (one, other))
    has_roles = _TARGET.search(other) and (_INPUT.search(one) or IMAGE_NAMES.fullmatch(one))
    if not has_roles and len(inputs) != len(targets):
        return None
    found = partners(inputs, targets)
    if not mostly(len(own) == 1 for own in found):
        return None
    looks = look_at(folder.tree, inputs, found)
    scales = {round(b.size[0] / a.size[0], 1) for a, b in looks}
    are_to_scale = (have_same_aspect_ratio(second.size, first.size) for first, second in looks)
    is_scaled = len(scales) == 1 and scales != {1} and all(are_to_scale)
    are_alike = belong_together(looks)
    why = " and show the same" if are_alike else " and are to scale" if is_scaled else ""
    if is_scaled and not has_roles and min(scales) < 1:
        one, other = other, one
    if has_roles and _NO_CLASS.search(other):  # These may be masks too.
        is_sure = PHOTO_WORD.search(one) or seconds_are_photos(looks)
        return _Candidate(one, other, Fit.STRONG if is_sure else Fit.LIKELY, why)
    if has_roles and _LR_OR_HR.search(one) and _LR_OR_HR.search(other):
        return _Candidate(one, other, Fit.STRONG, why)
    signs = bool(has_roles and (are_alike or all(found))) + are_alike + is_scaled
    return _Candidate(one, other, (Fit.POSSIBLE, Fit.LIKELY, Fit.STRONG)[min(2, signs)], why)
