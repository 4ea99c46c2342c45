"""Raises where a transform of torchvision's v2 would silently mistreat a store's values.

v2 passes numpy arrays and bytes through untouched, and `ToImage` takes every array for an image.
The user may call v2 from anywhere, so we check each of its steps against the sample that this
thread last read from a store. The check changes no value and draws no random number.
"""

import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from zmqloader._base import torch_private
from zmqloader._base.import_hooks import when_imported
from zmqloader._store.fields import Field

# These steps are not meant to change an image.
_NOT_FOR_IMAGES = {
    "ClampBoundingBoxes", "ClampKeyPoints", "ConvertBoundingBoxFormat", "Identity", "Lambda", "RGB",
    "SetClampingMode", "ToPureTensor",
}  # fmt: skip
# These move nothing that is measured in fractions of the image.
_ONLY_RESIZE = {"RandomResize", "RandomShortestSize", "Resize", "ScaleJitter"}
_REMEDIES = {
    "image": "Convert it first, with v2.ToImage().",
    "mask": "Wrap it first in a tv_tensors.Mask.",
    "boxes": "Wrap it first in a tv_tensors.BoundingBoxes, with coordinates in pixels.",
}


class _LastSample(threading.local):
    """What this thread last read from a store."""

    def __init__(self) -> None:
        self.values: Mapping[str, Any] = {}
        self.fields: Mapping[str, Field] = {}
        self.in_callback = False  # a StoreDataset's decoder or transform is running
        self.taken_for_images: dict[int, str] = {}  # fields, by their place in ToImage's input


_last = _LastSample()


def note_sample(values: Mapping[str, Any], fields: Mapping[str, Field]) -> None:
    """Remember a sample's values, which may still be decoded in place, for later checks."""
    _watch_torchvision()
    _last.values, _last.fields, _last.taken_for_images = values, fields, {}


def call_checked(function: Callable[..., Any], *values: Any) -> Any:
    """Call a decoder or a transform. Any array that v2 gets meanwhile counts as the store's."""
    before, _last.in_callback = _last.in_callback, True
    try:
        return function(*values)
    finally:
        _last.in_callback = before


@cache
def _watch_torchvision() -> None:
    when_imported(
        "torchvision.transforms.v2", lambda v2: torch_private.before_each_v2_step(v2, _check_step)
    )


def _check_step(step: Any, inputs: list[Any], is_taken: list[bool]) -> None:
    """Raise TypeError if a step is about to mistreat one of its inputs."""
    kind = next(one for one in type(step).__mro__ if one.__module__.startswith("torchvision."))
    name, group = kind.__name__, torch_private.v2_group_of(kind)
    if not _last.values or name in _NOT_FOR_IMAGES or isinstance(vars(step).get("dtype"), dict):
        return
    taken = [value for value, is_used in zip(inputs, is_taken, strict=True) if is_used]
    for place, value in enumerate(inputs):
        if not is_taken[place]:
            if found := _left_out(value, taken, name, group):
                field, role = found
                form = "bytes" if isinstance(value, bytes) else "a numpy array"
                raise TypeError(
                    f"torchvision's v2.{name} would pass {field} through untouched, because it is "
                    f"{form}. {'Decode it first, with vision.Decode(). ' * (form == 'bytes')}"
                    f"{_REMEDIES[role]}"
                )
        elif name == "ToImage" and isinstance(value, np.ndarray):
            _note_conversion(place, value)
        elif place in _last.taken_for_images and type(value).__name__ == "Image":
            field = _last.taken_for_images[place]
            if value.shape[0] == 1 and _harms(step, group, _role_of(field)):
                raise TypeError(
                    f"torchvision's v2.{name} would treat the field {field!r} as an image, because "
                    f"v2.ToImage() makes one of every numpy array. {_REMEDIES[_role_of(field)]}"
                )


def _left_out(value: Any, taken: list[Any], name: str, group: str) -> tuple[str, str] | None:
    """Return the description and the role of a value that a step must not skip, or None."""
    if isinstance(value, bytes):
        return ("an image's file", "image") if _last.in_callback and not taken else None
    if not isinstance(value, np.ndarray) or value.ndim < 2:
        return None
    if (field := _field_of(value)) is None:
        return ("an image", "image") if _last.in_callback and not taken else None
    role, images = _role_of(field), sum(map(_is_image, taken))
    if role == "array":  # It may or may not be an image.
        is_missed = not taken or (not images and value.ndim == 3 and value.dtype == np.uint8)
    elif role == "image":
        # If each image has been converted, this is an original that the user keeps on purpose.
        expected = sum(_role_of(other) == "image" for other in _last.values)
        is_missed = not images or (group == "geometry" and images < expected)
    else:
        is_relative = role == "boxes" and name in _ONLY_RESIZE and not (value[..., -4:] > 1).any()
        is_missed = group == "geometry" and not is_relative
    return (f"the field {field!r}", role if role in _REMEDIES else "image") if is_missed else None


def _note_conversion(place: int, value: np.ndarray[Any, Any]) -> None:
    """Remember if ToImage is given boxes or class numbers. A black and white mask is a picture."""
    field = _field_of(value)
    role = field and _role_of(field)
    if field and (role == "boxes" or (role == "mask" and not np.isin(value, (0, 255)).all())):
        _last.taken_for_images[place] = field


def _harms(step: Any, group: str, role: str) -> bool:
    """Return True if this step spoils boxes or a mask that it takes for an image."""
    if group in ("color", "auto_augment") or role == "boxes":
        return group in ("color", "auto_augment", "geometry")
    interpolation = getattr(step, "interpolation", "nearest")
    return "nearest" not in str(interpolation).lower() and interpolation != 0


def _field_of(array: np.ndarray[Any, Any]) -> str | None:
    """Return the field that an array is, or else one that it may be a copy of."""
    alike = [
        name
        for name, value in _last.values.items()
        if isinstance(value, np.ndarray) and value.shape == array.shape
    ]
    return next((name for name in alike if _last.values[name] is array), next(iter(alike), None))


def _role_of(field: str) -> str:
    """Return "image", "mask", "boxes", or "array" if the store does not tell."""
    kind = _last.fields[field].kind if field in _last.fields else None
    if kind in ("image", "native", "mask"):
        return "mask" if kind == "mask" else "image"
    shape: tuple[int, ...] = getattr(_last.values[field], "shape", ())
    if "box" in field.lower() and len(shape) == 2 and shape[1] in (4, 5):
        return "boxes"
    return "mask" if "mask" in field.lower() and _has_size_of_an_image(shape) else "array"


def _has_size_of_an_image(shape: tuple[int, ...]) -> bool:
    shapes = (getattr(value, "shape", ()) for value in _last.values.values())
    return any(len(other) == 3 and other[:2] == shape for other in shapes)


def _is_image(value: Any) -> bool:
    if isinstance(value, Image.Image | np.ndarray):
        return True
    name = type(value).__name__
    return name in ("Image", "Video") or (name == "Tensor" and value.ndim >= 3)
