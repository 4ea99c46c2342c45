"""Reports a transform of torchvision's v2 that would silently mistreat a store's values.

v2 passes numpy arrays and bytes through untouched, and `ToImage` takes every array for an image.
The user may call v2 from anywhere, so we check each of its steps against the sample that this
thread last read from a store. What is certainly wrong raises, and what is likely wrong warns once.
The check changes no value and draws no random number.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from zmqloader._base import torch_private
from zmqloader._base.errors import warn
from zmqloader._base.import_hooks import when_imported
from zmqloader._store.fields import Field
from zmqloader.vision._last_sample import Array, LastSample, Origin, with_classes

# These steps are not meant to change an image.
_NOT_FOR_IMAGES = {
    "ClampBoundingBoxes", "ClampKeyPoints", "ConvertBoundingBoxFormat", "Identity", "Lambda", "RGB",
    "SetClampingMode", "ToPureTensor",
}  # fmt: skip
# These move nothing that is measured in fractions of the image.
_ONLY_RESIZE = {"RandomResize", "RandomShortestSize", "Resize", "ScaleJitter"}
# These change an image's values, as do all steps of the groups "color" and "auto_augment".
_CHANGE_VALUES = {"GaussianBlur", "GaussianNoise", "JPEG", "LinearTransformation", "Normalize"}
# The class of `tv_tensors` for each role that is no image.
_WRAPPERS = {"mask": "Mask", "map": "Mask", "boxes": "BoundingBoxes", "points": "KeyPoints"}

_last = LastSample()
_warned: set[tuple[str, str]] = set()


def note_sample(values: Mapping[str, Any], fields: Mapping[str, Field]) -> None:
    """Remember a sample's arrays for later checks, without keeping them alive."""
    _watch_torchvision()
    _last.note(values, fields)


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
    """Raise TypeError, or warn, if a step is about to mistreat one of its inputs."""
    kind = next(one for one in type(step).__mro__ if one.__module__.startswith("torchvision."))
    name, group = kind.__name__, torch_private.v2_group_of(kind)
    if not _last.fields or name in _NOT_FOR_IMAGES:
        return
    taken = [value for value, is_used in zip(inputs, is_taken, strict=True) if is_used]
    if not taken and any(_is_image(one) and not isinstance(one, np.ndarray) for one in inputs):
        return  # The step has an image, and nothing to do to it.
    for place, value in enumerate(inputs):
        slot = len(inputs), place
        if not is_taken[place]:
            if not isinstance(vars(step).get("dtype"), dict):
                _check_left_out(value, taken, name, group)
        elif name == "ToImage" and isinstance(value, np.ndarray):
            _note_conversion(slot, value)
        elif type(value).__name__ == "Image" and (origin := _follow(slot, value)):
            _check_converted(step, name, group, origin, value)


def _check_left_out(value: Any, taken: list[Any], name: str, group: str) -> None:
    """Check a value that a step passes through untouched."""
    if isinstance(value, bytes) and _last.in_callback and not taken:
        raise TypeError(
            f"torchvision's v2.{name} would pass an image's file through untouched, because it is "
            f"bytes. Decode it first, with vision.Decode(). {_remedy('image')}"
        )
    if not isinstance(value, np.ndarray):
        return
    origin, images = _last.origin_of(value), sum(map(_is_image, taken))
    role, is_certain = (origin.role, origin.is_certain) if origin else ("", False)
    if role in _WRAPPERS or (role == "image" and images):
        if group != "geometry" or _is_spare(role, taken) or _is_relative(value, role, name):
            return
        # Targets may keep their size on purpose, for evaluation. Another input may stand for them.
        has_wrapped = any(type(other).__name__ == _WRAPPERS.get(role) for other in taken)
        is_alone = not has_wrapped and images <= max(1, _last.count("image"))
        is_certain = is_certain and is_alone and not (taken and name in _ONLY_RESIZE)
    elif not taken and value.ndim >= 2:
        is_certain = is_certain or _last.in_callback
    elif role == "image" or (origin and not images and value.ndim == 3 and value.dtype == np.uint8):
        has_only_labels = all(getattr(other, "ndim", 2) < 2 for other in taken)
        is_certain = is_certain and (role == "image" or has_only_labels)
    else:
        return
    what = origin.description if origin else "an image"
    problem = f"pass {what} through untouched, because it is a numpy array"
    # A step that the user has written may be meant for other values only.
    _report(name, problem, role, is_certain and group != "transform")


def _is_spare(role: str, taken: list[Any]) -> bool:
    """Return True if the step has all values of this role, so that another is a kept original."""
    if role == "image":
        return sum(map(_is_image, taken)) >= _last.count(role)
    wrapped = sum(type(value).__name__ == _WRAPPERS[role] for value in taken)
    roles = [other for other, wrapper in _WRAPPERS.items() if wrapper == _WRAPPERS[role]]
    has_every_field = len(taken) >= max(2, _last.count("image", *_WRAPPERS))
    return has_every_field or wrapped >= _last.count(*roles)


def _is_relative(array: Array, role: str, name: str) -> bool:
    """Return True for coordinates in fractions of the image, which a resize leaves right."""
    if role not in ("boxes", "points") or name not in _ONLY_RESIZE:
        return False
    return not ((array[..., -4:] if role == "boxes" else array[..., :2]) > 1).any()


def _note_conversion(slot: tuple[int, int], array: Array) -> None:
    """Note what ToImage is given, unless `_follow` will recognise its result by the memory."""
    if array.ndim < 3 or array.shape[2] == 1:
        _last.converted.pop(slot, None)
        origin = _last.origin_of(array)
        is_shared = array.flags.c_contiguous and any(array is a for a in _last.living().values())
        if origin and not is_shared and (origin := _if_no_picture(origin, array)):
            _last.converted[slot] = origin


def _follow(slot: tuple[int, int], image: Any) -> Origin | None:
    """Return the origin of an Image that is no picture, and note its place for the next step."""
    if isinstance(image, Image.Image) or image.shape[:-2] != (1,):
        return None
    if not ((living := _last.living()) or _last.in_callback):
        return None
    # What ToImage makes of an array with one channel shares that array's memory.
    for array in living.values():
        if array.size and array.ctypes.data == image.data_ptr():
            origin = _last.origin_of(array)
            if origin and (origin := _if_no_picture(origin, array)):
                # A step with one input may be followed by a step on quite another value.
                is_certain = origin.is_certain and slot[0] > 1
                _last.converted[slot] = origin._replace(is_certain=is_certain)
            else:
                _last.converted.pop(slot, None)
            return origin
    return _last.converted.get(slot)


def _if_no_picture(origin: Origin, array: Array) -> Origin | None:
    if origin.role in ("mask", "map"):
        return with_classes(origin, array)
    return origin if origin.role in _WRAPPERS else None


def _check_converted(step: Any, name: str, group: str, origin: Origin, image: Any) -> None:
    """Check a step that takes class numbers or coordinates for an image."""
    is_certain, verb = origin.is_certain, "treat"
    if group in ("color", "auto_augment") or name in _CHANGE_VALUES:
        is_harmed = True
    elif name in ("ToDtype", "ConvertImageDtype"):
        dtype = step.dtype
        if isinstance(dtype, dict):
            dtype = dtype.get(type(image), dtype.get("others"))
        is_changed = dtype not in (None, image.dtype) and not image.is_floating_point()
        # The program may multiply the numbers back.
        is_harmed, is_certain, verb = is_changed and getattr(step, "scale", True), False, "scale"
    elif origin.classes:
        interpolation = getattr(step, "interpolation", "nearest")
        is_blended = "nearest" not in str(interpolation).lower() and interpolation != 0
        is_harmed = is_blended and origin.classes > 1  # No integer lies between 0 and 1.
    else:
        is_harmed = group == "geometry"
    if is_harmed:
        problem = (
            f"{verb} {origin.description} as an image, "
            "because v2.ToImage() makes one of every numpy array"
        )
        _report(name, problem, origin.role, is_certain)


def _report(step: str, problem: str, role: str, is_certain: bool) -> None:
    message = f"torchvision's v2.{step} would {problem}. {_remedy(role)}"
    if is_certain:
        raise TypeError(message)
    if (problem, role) not in _warned:
        warn(f"{message} Ignore this warning if that is what you intend.")
        _warned.add((problem, role))


def _remedy(role: str) -> str:
    if role not in _WRAPPERS:
        return "Convert it first, with v2.ToImage()."
    unit = ", with coordinates in pixels" if role in ("boxes", "points") else ""
    return f"Wrap it first in a tv_tensors.{_WRAPPERS[role]}{unit}."


def _is_image(value: Any) -> bool:
    if isinstance(value, Image.Image | np.ndarray):
        return True
    name = type(value).__name__
    return name in ("Image", "Video") or (name == "Tensor" and value.ndim >= 3)
