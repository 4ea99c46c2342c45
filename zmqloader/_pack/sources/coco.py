"""This module has the layout `coco`: images, and a JSON file that lists their objects."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from zmqloader._base.errors import StoreError
from zmqloader._pack.files import coco_json
from zmqloader._pack.files.access import is_folder, read_file
from zmqloader._pack.files.images import checked_image
from zmqloader._pack.files.names import folders_in, label_map, rival_splits
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.folder import Folder
from zmqloader._pack.layout import IMAGE_OPTIONS, Fit, Layout, Reading, need_files
from zmqloader._pack.probing.doubts import unless_splits
from zmqloader._pack.probing.siblings import compare_classes, training_siblings
from zmqloader._pack.source import (
    BadFile,
    PackOptions,
    PackSource,
    PendingSample,
    as_whole_input,
    select_keys,
)
from zmqloader._pack.tables.file_columns import FileColumn, locate_files
from zmqloader._store.images import sizes_of
from zmqloader._store.media import BitMasks
from zmqloader._store.values import EncodedImage
from zmqloader.vision._geometry import have_same_aspect_ratio

_MOST_CANDIDATES = 64  # With more JSON files, only those with a telling name are opened.
_TELLING_NAME = re.compile("annot|instances|captions|coco", re.I)
_PREFERRED = re.compile(r"(^|/)(instances|captions)[^/]*$")


class CocoLayout(Layout):
    """The input is a JSON file in COCO's format, or a folder that has one beside its images."""

    name = "coco"
    options = IMAGE_OPTIONS | {"classes", "keys", "root"}

    def probe(self, found: Folder | Path, options: PackOptions) -> list[Reading]:
        if isinstance(found, Path):
            is_coco = suffix_of(found.name) == "json" and coco_json.contents_of(found)
            return [Reading(Fit.CERTAIN, "It lists images and annotations")] if is_coco else []
        if not (files := _annotation_files(found) if found.images else {}):
            return []
        # There is one file of objects, or one of captions, or both.
        if len(set(files.values())) == len(files):
            readings = [Reading(Fit.STRONG, f"It has COCO's annotations in {' and '.join(files)}")]
        else:
            why = "It has several files of COCO's annotations"
            readings = [Reading(Fit.STRONG, why, source=found.root / name) for name in files]
        return unless_splits(found, found.images, readings, rival_splits(files))

    def open(self, found: Folder | Path, options: PackOptions) -> PackSource:
        files = _annotation_files(found) if isinstance(found, Folder) else {}
        if len(set(files.values())) < len(files):
            raise StoreError(f"give one of the JSON files as the source: {', '.join(files)}")
        if files and isinstance(found, Folder):
            root, names = found.root, list(files)
        else:
            root, names = need_files(found, options, files.__contains__, "COCO annotations")
        return _open([root / name for name in names], found, options)


def _annotation_files(folder: Folder) -> dict[str, str]:
    """Return the files in COCO's format, each with whether it holds objects or captions."""
    names = [n for n in (*folder.tree.files, *folder.beside) if suffix_of(n) == "json"]
    if len(names) > _MOST_CANDIDATES:
        names = list(filter(_TELLING_NAME.search, names))[:_MOST_CANDIDATES]
    for chosen in list(filter(_PREFERRED.search, names)), names:
        kinds = {name: coco_json.contents_of(folder.root / name) for name in chosen}
        if any(kinds.values()):
            return {name: kind for name, kind in kinds.items() if kind}
    return {}


def _open(paths: list[Path], found: Folder | Path, options: PackOptions) -> PackSource:
    book = coco_json.Annotations(paths)
    column = _locate_images(paths[0], [image.file for image in book.images], found, options)
    classes = list(options.classes or book.categories.values())
    if options.classes:
        by_name = label_map(book.categories.values(), classes)
        labels = {number: by_name[name] for number, name in book.categories.items()}
    else:
        labels = {number: label for label, number in enumerate(book.categories)}
    fields = dict.fromkeys(["image", *book.fields, "image_id"])
    with as_whole_input(paths[0]):
        wanted = select_keys({name: name for name in fields}, options.keys, "field")
    if "masks" in wanted.values():
        coco_json.mask_library()

    def load(image: coco_json.Image) -> dict[str, Any]:
        if (place := column.find(image.file)) is None:
            raise BadFile(f"it is not a file in {column}")
        stored, size = _as_annotated(checked_image(read_file(place[1]), options), image.size)
        try:
            sample = _objects(image, size, labels, book, [*wanted.values()])
        except (LookupError, TypeError, ValueError) as error:
            raise BadFile(f"one of its annotations is malformed ({error!r})") from None
        sample |= {"image": stored, "captions": image.captions, "image_id": image.id}
        return {field: sample[name] for field, name in wanted.items()}

    def samples(span: range, _scratch: Path) -> Iterator[PendingSample]:
        return (PendingSample(book.images[at].file, partial(load, book.images[at])) for at in span)

    def files(span: range) -> Iterator[str]:
        yield from map(str, paths)
        yield from ((column.find(book.images[at].file) or ("", ""))[1] for at in span)

    siblings = [other for path in paths for other in training_siblings(path)]
    notes = [f"Fields: {', '.join(wanted)}, with the images in {column}", *book.notes]
    notes += compare_classes(classes, options, siblings, coco_json.class_names)
    source = PackSource("COCO annotations", len(book.images), samples, files, classes, notes)
    source.schema = book.digest
    if isinstance(found, Folder):
        source.files_used = found.tree.names_of(files(range(source.length)))
    return source


def _locate_images(
    path: Path, files: Sequence[str], found: Folder | Path, options: PackOptions
) -> FileColumn:
    if isinstance(found, Folder):
        near = sorted(
            {(found.root / name).parent for name in found.images[:: 1 + len(found.images) // 999]}
        )
    else:
        tops = [path.absolute().parent.parent, path.absolute().parent.parent / "images"]
        near = [top / name for top in tops if is_folder(top) for name in folders_in(top)]
    cells = list(files[:: 1 + len(files) // 100])
    if column := locate_files(path, "file_name", cells, options.root, (), near):
        return column
    raise StoreError(
        f"the images that {path} lists, such as {files[0]}, are not in "
        f"{options.root or os.path.dirname(path) or '.'} or near it. Pass --root with their folder."
    )


def _as_annotated(
    image: EncodedImage, size: tuple[int, int] | None
) -> tuple[EncodedImage, tuple[int, int]]:
    """Return the image the way up that it was annotated, and the size that its boxes refer to."""
    sizes = sizes_of(image.data)
    for exif in image.exif, not image.exif:
        if size is None or have_same_aspect_ratio(size, sizes[exif]):
            return image._replace(exif=exif), size or sizes[exif]
    raise BadFile("it is {}x{}, and was annotated at {}x{}".format(*sizes[1], *size or ()))


def _objects(
    image: coco_json.Image,
    size: tuple[int, int],
    labels: dict[Any, int],
    book: coco_json.Annotations,
    wanted: list[str],
) -> dict[str, Any]:
    """Return the fields that have an item for each object. Places are fractions, as in YOLO."""
    objects, count = image.objects, len(image.objects)
    if unknown := [one["category_id"] for one in objects if one["category_id"] not in labels]:
        raise BadFile(f"it has an object of the category {unknown[0]!r}, which is not listed")
    corners = np.array([one["bbox"] for one in objects], np.float64).reshape(count, 4)
    if not np.isfinite(corners).all() or (corners[:, 2:] < 0).any():
        raise BadFile("one of its boxes has a size below 0, or is not made of numbers")
    boxes = np.hstack([corners[:, :2] + corners[:, 2:] / 2, corners[:, 2:]]) / (*size, *size)
    fields: dict[str, Any] = {
        "boxes": boxes.astype(np.float32),
        "labels": np.array([labels[one["category_id"]] for one in objects], np.int64),
        "crowd": np.array([bool(one.get("iscrowd")) for one in objects], bool),
    }
    if "keypoints" in wanted:
        points: Any = defaultdict(lambda: [0] * 3 * book.keypoints)
        points |= {at: one["keypoints"] for at, one in enumerate(objects) if one.get("keypoints")}
        table = np.array([points[at] for at in range(count)], np.float64)
        fields["keypoints"] = (table.reshape(count, book.keypoints, 3) / (*size, 1)).astype("f4")
    if "masks" in wanted:
        fields["masks"] = BitMasks(coco_json.draw_masks(objects, size))
    return fields
