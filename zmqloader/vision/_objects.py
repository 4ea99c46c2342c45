"""Makes an image's boxes, and whatever else it has for each object, follow a crop and a flip."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zmqloader.vision._pictures import ArrayPicture
from zmqloader.vision._resize import Filter
from zmqloader.vision._window import Window, cut

# These fields have one item for each box, as the layouts yolo and coco write them.
OBJECT_FIELDS = "boxes", "labels", "crowd", "masks", "keypoints", "polygons"

_OVERHANG = 0.1  # A box may stick out of its image this far.
_SMALLEST_SIDE = 1e-6  # What rounding leaves of a box beside the crop is smaller.


def follow(
    fields: Mapping[str, Any], window: Window, flip: bool, size: tuple[int, int]
) -> dict[str, Any]:
    """Return the fields as they are in the crop, whose result has this width and height.

    Boxes are cut off at the edge, and an object whose box lies outside is dropped from all fields.
    """
    boxes = _checked_boxes(fields)
    whole, box, place = np.array(window.whole), np.array(window.box), np.array(window.place)
    scale = (place[2:] - place[:2]) / np.maximum(box[2:] - box[:2], _SMALLEST_SIDE)

    def moved(points: NDArray[Any], clip: bool = False) -> NDArray[Any]:
        pixels = (points * whole - box[:2]) * scale + place[:2]
        fractions = (pixels.clip(place[:2], place[2:]) if clip else pixels) / size
        return np.asarray(fractions * (-1, 1) + (1, 0) if flip else fractions)

    one, other = (moved(boxes[:, :2] + sign * boxes[:, 2:] / 2, True) for sign in (-1, 1))
    kept = np.flatnonzero((abs(other - one) > _SMALLEST_SIDE).all(1))
    results: dict[str, Any] = {
        name: [value[at] for at in kept] if isinstance(value, list | tuple) else value[kept]
        for name, value in fields.items()
    }
    results["boxes"] = np.hstack([(one + other) / 2, abs(other - one)])[kept].astype(boxes.dtype)
    if "polygons" in results:
        results["polygons"] = [moved(line).astype(line.dtype) for line in results["polygons"]]
    if "keypoints" in results:
        points = results["keypoints"]
        is_marked = (points[..., 2] if points.shape[-1] > 2 else points.any(-1)) != 0
        points[..., :2] = moved(points[..., :2])
        points[~is_marked | ((points[..., :2] < 0) | (points[..., :2] > 1)).any(-1)] = 0
    if "masks" in results:
        masks, every = results["masks"], fields["masks"]
        first = every[0] if isinstance(every, list | tuple) and every else every
        results["masks"] = np.empty((len(kept), *size[::-1]), getattr(first, "dtype", np.uint8))
        for mask, out in zip(masks, results["masks"], strict=True):
            cut(ArrayPicture(mask, True), window, flip, Filter("bilinear", True), out)
    return results


def _checked_boxes(fields: Mapping[str, Any]) -> NDArray[Any]:
    boxes = fields["boxes"]
    if not (
        isinstance(boxes, np.ndarray)
        and boxes.dtype.kind == "f"
        and boxes.shape[1:] == (4,)
        and (abs(boxes - 0.5) <= 0.5 + _OVERHANG + _SMALLEST_SIDE).all()
    ):
        raise ValueError(
            "boxes that follow a crop must be a numpy array of floats with a row for each box: the "
            "centre's x and y, the width and the height, as fractions of the image's size"
        )
    for name, value in fields.items():
        if isinstance(value, bytes) or not hasattr(value, "__len__") or len(value) != len(boxes):
            raise ValueError(
                f"the field {name!r} needs an item for each box. Pictures come before boxes."
            )
    return boxes
