"""This module has the layout `yolo`: a text file for each image, with a line for each object."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import (
    file_size,
    is_file,
    is_folder,
    list_folder,
    read_file,
    read_start,
)
from zmqloader._pack.files.images import IMAGE_NAMES, checked_image
from zmqloader._pack.files.names import files_in, is_split, stem_in_folder
from zmqloader._pack.files.text import read_lines, read_text
from zmqloader._pack.files.tree import Tree, suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import IMAGE_OPTIONS, Fit, Layout, Reading, need_folder
from zmqloader._pack.probing.doubts import has_label_files, unless_splits_of_pairs
from zmqloader._pack.source import BadFile, PackOptions, PackSource, some
from zmqloader._store.values import DEEPEST_NESTING

_NAME_FILES = "classes.txt", "obj.names", "classes.names"
_OVERHANG = 0.1  # a box may stick out this far; coordinates in pixels would be far larger
_LARGEST_YAML = 4 << 20  # bytes
_FILES_SAMPLED = 200  # the number of label files that are searched for polygons


class _Schema(NamedTuple):
    """A _Schema says how to read the label files. `keypoints` is the YAML's `kpt_shape`."""

    classes: list[str]
    keypoints: tuple[int, ...] | None
    polygons: bool = False


class YoloLayout(Layout):
    """The input is a folder with `images/`, and with text files in `labels/`."""

    name = "yolo"
    options = IMAGE_OPTIONS | {"classes"}

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if (
            isinstance(found, Path)
            or not (found.images or found.arrays)
            or not has_label_files(found)
        ):
            return []
        text = "It has images/, and text files in labels/"
        return unless_splits_of_pairs(found, [Reading(Fit.CERTAIN, text)])

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        folder = need_folder(found, options, self.name)
        tree, images = folder.tree, folder.folders_named(IMAGE_NAMES)
        labels = [name for name in folder.top_folders if name.lower() == "labels"]
        if len(images) != 1 or not labels:
            raise StoreError(f"the layout yolo needs images/ and labels/ in {folder.root}")
        return _open_pairs(tree, folder.images, (images[0], labels[0]), options)


def _open_pairs(
    tree: Tree, names: list[str], folders: tuple[str, str], options: PackOptions
) -> PackSource:
    """Pair images with label files by stem. `folders` names the images' and the labels' folder."""
    images = files_in(tree, names, folders[0])
    texts = {
        stem_in_folder(tree, name): name
        for name in files_in(tree, tree.files, folders[1])
        if suffix_of(name) == "txt" and not name.endswith("/classes.txt")
    }
    paired = [texts.get(stem_in_folder(tree, name)) for name in images]
    if not any(paired):
        raise StoreError(
            f"no text file in {tree.root / folders[1]} has the stem of an image in {folders[0]}. "
            "For images without labels, pass --layout flat."
        )
    schema, schema_files = _read_schema(tree, folders[1], options)
    for name in list(filter(None, paired))[:_FILES_SAMPLED]:
        with suppress(BadFile):
            schema = schema._replace(polygons="polygons" in _read_objects(tree, name, schema))

    def load(position: int) -> dict[str, Any]:
        checked = checked_image(read_file(tree.path(images[position])), options)
        return {"image": checked, **_read_objects(tree, paired[position], schema)}

    def text_of(position: int) -> Iterator[str]:
        return filter(None, [paired[position]])

    notes = [
        "Taking long lines for polygons. Keypoints need `kpt_shape` in a YAML file"
    ] * schema.polygons
    if bare := [image for image, text in zip(images, paired, strict=True) if text is None]:
        notes.append(f"{len(bare):,} image(s) have no label file, so no objects: {some(bare)}")
    if spare := sorted(set(texts.values()).difference(paired)):
        notes.append(f"Ignoring {len(spare):,} label file(s) without an image: {some(spare)}")
    source = PackSource.of_files("YOLO images and labels", tree.root, images, load, text_of)
    source.classes, source.notes, source.schema = schema.classes, notes, schema
    source.files_used = [*images, *texts.values(), *tree.names_of(map(str, schema_files))]
    return source


def _read_schema(tree: Tree, labels: str, options: PackOptions) -> tuple[_Schema, list[Path]]:
    """Read the class names and `kpt_shape` from beside the images, or from above a split.

    Also return the files that they came from.
    """
    split, above = tree.split or "", tree.root.absolute().parent
    places = [tree.root, tree.root / split, tree.root / labels / split, tree.root / split / labels]
    places += [above] * is_split(tree.root.absolute().name)
    for place in filter(is_folder, places):
        paths = [place / n for n in sorted(list_folder(place)[0]) if fnmatch(n, "*.y*ml")]
        schemas = {path: schema for path in paths if (schema := _read_yaml(path))}
        for first in schemas.values():
            if not options.classes and any(schema != first for schema in schemas.values()):
                raise StoreError(f"the YAML files in {place} disagree on `names`. Pass --classes.")
            return first._replace(classes=list(options.classes or first.classes)), list(schemas)
    lists = [place / name for place in places for name in _NAME_FILES if is_file(place / name)][:1]
    return _Schema(list(options.classes or (read_lines(lists[0]) if lists else ())), None), lists


def _read_yaml(path: Path) -> _Schema | None:
    """Return the schema in a YAML file, or None if the file does not list class names."""
    if not re.search(rb"(?m)^\W*names\b", read_start(path, _LARGEST_YAML).replace(b"\0", b"")):
        return None
    try:
        if file_size(path) > _LARGEST_YAML:
            raise ValueError(f"it is over the limit of {_LARGEST_YAML:,} bytes")
        text, depth = read_text(path), 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST_NESTING:
                raise ValueError(f"it is nested deeper than the limit of {DEEPEST_NESTING}")
        # Load every value as text, or the classes "no" and "07" would become False and 7.
        settings = yaml.load(text, yaml.BaseLoader)
        if not isinstance(settings, dict) or not isinstance(settings.get("names"), list | dict):
            return None
        names = settings["names"]
        if isinstance(names, dict):
            names = [names[str(label)] for label in range(len(names))]
        if not all(isinstance(name, str) for name in names):  # Aliases could make a list huge.
            raise ValueError("each name must be a text, and not a list or an alias of one")
        return _Schema(names, tuple(map(int, settings.get("kpt_shape", ()))) or None)
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise StoreError(f"cannot read the class names in {path}: {error}") from None


def _read_objects(tree: Tree, name: str | None, schema: _Schema) -> dict[str, Any]:
    """Return a label file's boxes, labels, and any keypoints or polygons. None has no objects."""
    objects = []
    try:
        data = read_file(tree.path(name)) if name else b""
    except BadFile as error:
        raise BadFile(f"{name}: {error}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", "replace")
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                objects.append(_parse(line, schema))
            except ValueError as error:
                raise BadFile(f"{name}, line {number}: {error}") from None
    sample: dict[str, Any] = {
        "boxes": np.array([box for _, box, _ in objects], np.float32).reshape(-1, 4),
        "labels": np.array([label for label, _, _ in objects], np.int64),
    }
    extras = [np.array(extra, np.float32) for _, _, extra in objects]
    if schema.keypoints:
        sample["keypoints"] = np.array(extras, np.float32).reshape(-1, *schema.keypoints)
    elif schema.polygons or any(map(len, extras)):
        sample["polygons"] = [extra.reshape(-1, 2) for extra in extras]
    return sample


def _parse(line: str, schema: _Schema) -> tuple[int, list[float], list[float]]:
    """Return the class, the box, and any keypoints or polygon."""
    label, *numbers = map(float, line.split())
    if not label.is_integer() or not 0 <= label < (len(schema.classes) or 2**31):
        raise ValueError(f"there is no class {label:g}")
    expected = 4 + (int(np.prod(schema.keypoints)) if schema.keypoints else 0)
    if len(numbers) == expected:
        box, extra, coordinates = numbers[:4], numbers[4:], numbers[:4]
    elif not schema.keypoints and len(numbers) >= 6 and len(numbers) % 2 == 0:
        low, high = [[pick(numbers[axis::2]) for axis in (0, 1)] for pick in (min, max)]
        box = [(low[0] + high[0]) / 2, (low[1] + high[1]) / 2, high[0] - low[0], high[1] - low[1]]
        extra = coordinates = numbers
    else:
        raise ValueError(
            f"it has {len(numbers) + 1} numbers, where a class and a box have {expected + 1}. "
            "Keypoints need `kpt_shape` in data.yaml."
        )
    if not all(-_OVERHANG <= value <= 1 + _OVERHANG for value in coordinates):
        raise ValueError("its coordinates are not fractions of the image's size")
    return int(label), box, extra
