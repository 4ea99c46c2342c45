"""This module reads JSON files in COCO's format, and draws the masks that they describe."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from zmqloader._base.errors import StoreError
from zmqloader._base.extras import import_extra
from zmqloader._pack.files.access import open_file, read_start
from zmqloader._pack.files.text import detect_encoding
from zmqloader._pack.source import BadFile, refuse_if_large

_SIGNS = rb'"images"\s*:\s*\[', rb'"(file_name|coco_url)"\s*:', rb'"(annotations|categories)"\s*:'


class Image(NamedTuple):
    id: Any
    file: str
    size: tuple[int, int] | None  # the width and height that the annotations refer to
    objects: list[dict[str, Any]]
    captions: list[str]


def contents_of(path: Path) -> str | None:
    """Return "captions" or "objects" for a file that looks like COCO's, without parsing it."""
    start = read_start(path, 1 << 20).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    if not start.startswith(b"{") or re.search(rb"\}\r?\n\{", start):  # The latter is JSON Lines.
        return None
    if not re.search(rb'"(images|annotations|categories)"', start):
        return None
    with open_file(path) as file:
        data = file.read().replace(b"\0", b"")
    if not all(re.search(sign, data) for sign in _SIGNS):
        return None
    return "captions" if b'"caption"' in data and b'"bbox"' not in data else "objects"


def class_names(path: Path) -> list[str]:
    """Return a file's class names, without parsing its annotations."""
    text = _read(path)
    try:
        found = list(re.finditer(r'"categories"\s*:\s*', text))[-1]
        return list(_categories(json.JSONDecoder().raw_decode(text, found.end())[0]).values())
    except (LookupError, TypeError, ValueError, RecursionError):
        return []


class Annotations:
    """Annotations holds the images of one or more files, each with its objects and captions."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.categories: dict[Any, str] = {}  # each name by its id, in the order of the ids
        self.keypoints = 0  # of each object
        self.notes: list[str] = []
        self._by_id: dict[Any, Image] = {}
        digest = xxhash.xxh3_128()
        for path in paths:
            text = _read(path)
            digest.update(text.encode(errors="surrogatepass"))
            try:
                self._add(path, json.loads(text))
            except RecursionError:
                raise StoreError(f"{path} is nested too deeply") from None
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise StoreError(f"{path} is not in COCO's format: {error!r}") from None
        if not self._by_id:
            raise StoreError(f"{paths[0]} lists no images")
        self.digest, self.images = digest.hexdigest(), list(self._by_id.values())
        objects = [one for image in self.images for one in image.objects]
        self.fields = [
            *["boxes", "labels", "crowd"] * bool(objects or self.categories),
            *["masks"] * any(one.get("segmentation") for one in objects),
            *["keypoints"] * bool(self.keypoints),
            *["captions"] * any(image.captions for image in self.images),
        ]

    def _add(self, path: Path, content: dict[str, Any]) -> None:
        self.categories |= _categories(content.get("categories") or [])
        if len({entry["id"] for entry in content["images"]}) < len(content["images"]):
            raise StoreError(f"{path} gives one id to several images")
        for entry in content["images"]:
            file = entry.get("file_name") or "/".join(entry["coco_url"].split("/")[-2:])
            has_size = entry.get("width") and entry.get("height")
            size = (int(entry["width"]), int(entry["height"])) if has_size else None
            self._by_id.setdefault(entry["id"], Image(entry["id"], str(file), size, [], []))
        strays = 0
        for entry in content.get("annotations") or []:
            if "segments_info" in entry:
                raise StoreError(
                    f"{path} holds panoptic annotations, whose masks are image files. Pack their "
                    "folder with --keys image=FOLDER,mask=FOLDER."
                )
            if (image := self._by_id.get(entry["image_id"])) is None:
                strays += 1
            elif "caption" in entry and "bbox" not in entry:
                image.captions.append(str(entry["caption"]))
            else:
                image.objects.append(entry)
                self.keypoints = max(self.keypoints, len(entry.get("keypoints") or ()) // 3)
        if strays:
            self.notes.append(f"Warning: ignoring {strays:,} annotation(s) of no listed image")


def mask_library() -> Any:
    return import_extra("pycocotools.mask", "coco", "packing COCO's masks")


def draw_masks(objects: Sequence[dict[str, Any]], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Return a mask of 0 and 1 for each object. One without an outline has an empty mask."""
    tools, (width, height) = mask_library(), size
    refuse_if_large(len(objects) * width * height, "its masks")
    masks = np.zeros((len(objects), height, width), np.uint8)
    for mask, one in zip(masks, objects, strict=True):
        outline = one.get("segmentation") or []
        if isinstance(outline, dict):
            if list(outline["size"]) != [height, width]:
                raise BadFile(f"it is {width}x{height}, and one of its masks has another size")
            is_listed = isinstance(outline["counts"], list)
            runs = tools.frPyObjects(outline, height, width) if is_listed else outline
            mask[...] = tools.decode(runs)
        # pycocotools takes four numbers for a box, and needs memory for a polygon's whole length.
        elif polygons := [polygon for polygon in outline if len(polygon) >= 6]:
            if not all(abs(value) <= 10 * max(size) for line in polygons for value in line):
                raise BadFile("one of its polygons lies far outside it")
            mask[...] = tools.decode(tools.merge(tools.frPyObjects(polygons, height, width)))
    return masks


def _read(path: Path) -> str:
    encoding = detect_encoding(path)
    with open_file(path) as file:
        return file.read().decode(encoding)


def _categories(listed: list[dict[str, Any]]) -> dict[Any, str]:
    return dict(sorted((entry["id"], str(entry["name"])) for entry in listed))
