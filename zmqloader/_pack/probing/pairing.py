"""This module finds the files that belong together, such as an image and its mask.

A *selector* chooses the files of one field. It is a folder at any depth, such as `LR/X2`, or else a
word in the files' names, such as `noisy`. A file's *key* is its path without that or an extension.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import read_file
from zmqloader._pack.files.arrays import is_arrays, load_array
from zmqloader._pack.files.images import SURE_MASK_WORD, check_alignment, checked_image
from zmqloader._pack.files.likeness import Look, look_at_pairs, seconds_are_photos, spread
from zmqloader._pack.files.names import canonical, without_tag
from zmqloader._pack.files.tree import Tree
from zmqloader._pack.folder import Folder
from zmqloader._pack.source import BadFile, PackOptions, PackSource, some

Selected: TypeAlias = dict[str, str]  # each file's key, by its name

# These words are used for pairs of photographs, and for neither classes nor masks.
PHOTO_WORD = re.compile(r"(?i:(?<![a-z])(lr|lq|hr|hq)(?![a-z]))|^(LR|HR)(?=[a-z])")
_SCALE_TAG = re.compile(r"(?<=[\d_-])x\d+[a-z]?$", re.I)


def select(tree: Tree, names: Sequence[str], selector: str) -> Selected:
    """Return the files that a selector chooses. A top folder comes before any other meaning."""
    word = re.escape(selector.strip("/"))
    for pattern in f"^{word}/", f"(?<=/){word}/", rf"(?<![^\W_]){word}(?![^\W_])(?=[^/]*$)":
        search = re.compile(pattern).subn
        results = ((name, search("", os.path.splitext(tree.inner(name))[0], 1)) for name in names)
        if selected := {name: canonical(key) for name, (key, is_found) in results if is_found}:
            return selected
    return {}


def partners(firsts: Selected, others: Selected) -> list[tuple[str, ...]]:
    """Return the `others` of each of `firsts`, by the strictest rule that finds any."""
    found: list[tuple[str, ...]] = []
    rules: list[Callable[[list[str]], list[str]]] = [list, _file_names, _bare_names]
    for rule in rules:
        keys = dict(zip(others, rule([*others.values()]), strict=True))
        if any(found := _match(rule([*firsts.values()]), keys)):
            return found
    # Several degraded images may have been made from one, as 0001_0.8.jpg is from 0001.png.
    heads = [re.split("[-_]", key)[0] for key in _file_names([*firsts.values()])]
    if all(re.search(r"\d", head) for head in heads):
        return _match(heads, dict(zip(others, _file_names([*others.values()]), strict=True)))
    return found


def look_at(tree: Tree, firsts: Selected, found: list[tuple[str, ...]]) -> list[tuple[Look, Look]]:
    pairs = [(name, own[0]) for name, own in zip(firsts, found, strict=True) if own]
    return look_at_pairs((tree.path(one), tree.path(other)) for one, other in spread(pairs))


def pairs_photos(folder: Folder, selectors: Mapping[str, str]) -> bool:
    """Return True if all these fields hold photographs, so that none is a mask."""
    (first, *others), words = selectors.values(), [*selectors, *selectors.values()]
    if any(map(SURE_MASK_WORD.search, words)):
        return False
    tree, firsts = folder.tree, select(folder.tree, folder.images, first)
    selected = [select(tree, folder.images, selector) for selector in others]
    if not (firsts and all(selected)):
        return False
    return any(map(PHOTO_WORD.search, words)) or all(
        seconds_are_photos(look_at(tree, firsts, partners(firsts, one))) for one in selected
    )


def open_paired(
    folder: Folder, selectors: Mapping[str, str], masks: Collection[str], options: PackOptions
) -> PackSource:
    """Make a sample of each file of the first field. The fields in `masks` keep their values."""
    tree, names = folder.tree, folder.images + folder.arrays
    (first_field, first), *others = selectors.items()
    if not (firsts := select(tree, names, first)):
        raise StoreError(f"there are no images in {tree.root / first}")
    images, found, notes, used = list(firsts), {}, [], list(firsts)
    nouns = {field: "mask" if field in masks else "partner" for field in selectors}
    for field, selector in others:
        candidates = select(tree, names, selector)
        found[field] = partners(firsts, candidates)
        if not (paired := {name for matches in found[field] for name in matches}):
            raise StoreError(
                f"no file in {tree.root / selector} has the stem of one in {first}: compare "
                f"{images[0]} with {some([*candidates], 1) or 'nothing'}. If these are classes, "
                "pass --layout class-folders."
            )
        if spare := [name for name in candidates if name not in paired]:
            notes.append(
                f"Ignoring {len(spare):,} {nouns[field]}(s) without an image: {some(spare)}"
            )
        used += candidates

    def load(position: int) -> dict[str, Any]:
        sample = {first_field: _load(tree.path(images[position]), options, mask=False)}
        for field, selector in others:
            matches, noun = found[field][position], nouns[field]
            if len(matches) != 1:
                raise BadFile(
                    f"it needs one {noun} in {selector}, and has {some(matches) or 'none'}"
                )
            try:
                sample[field] = _load(tree.path(matches[0]), options, mask=field in masks)
            except BadFile as error:
                raise BadFile(f"its {noun} {matches[0]}: {error}") from None
            check_alignment(sample[first_field], sample[field], noun)
        return sample

    def partners_of(position: int) -> Iterator[str]:
        return (name for matches in found.values() for name in matches[position])

    listing = ", ".join(f"{field} from {selector}" for field, selector in selectors.items())
    description = f"{'images with masks' if masks else 'pairs of images'}: {listing}"
    source = PackSource.of_files(description, tree.root, images, load, partners_of)
    source.classes, source.notes, source.files_used = options.classes or (), notes, used
    source.schema = dict(selectors), sorted(masks)
    return source


def _file_names(keys: list[str]) -> list[str]:
    return [key.rpartition("/")[2] for key in keys]


def _bare_names(keys: list[str]) -> list[str]:
    """Remove a scale such as x2, and the words that all the files' names start or end with."""
    places = [key.rpartition("/") for key in keys]
    names = [_SCALE_TAG.sub("", name) for _, _, name in places]
    start = re.sub(r"\d.*", "", _common_start(names), flags=re.S)
    end = re.sub(r"^\d*", "", _common_start([name[::-1] for name in names])[::-1])
    bare = [name.removeprefix(start).removesuffix(end) or name for name in names]
    if len(set(bare)) == len(bare):
        return bare
    return [f"{folder}/{name}" for (folder, _, _), name in zip(places, bare, strict=True)]


def _common_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071


def _match(keys: list[str], candidates: Selected) -> list[tuple[str, ...]]:
    """Return the candidates that have each key, or else differ from it by a tag such as _mask."""
    by_key: dict[str, tuple[str, ...]] = {}
    for name, key in candidates.items():
        by_key[key] = (*by_key.get(key, ()), name)
    loose: dict[str, tuple[str, ...]] = {}
    for key in sorted(by_key.keys() - keys):
        loose[without_tag(key)] = (*loose.get(without_tag(key), ()), *by_key[key])
    return [by_key.get(k) or loose.get(k) or loose.get(without_tag(k), ()) for k in keys]


def _load(path: str, options: PackOptions, mask: bool) -> Any:
    if is_arrays(path):
        return load_array(path, options)
    return checked_image(read_file(path), options, mask)
