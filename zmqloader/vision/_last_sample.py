"""Remembers the arrays of the sample that this thread last read from a store, and what each is.

The references are weak, so a sample is forgotten once the user has let go of it.
"""

import re
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from zmqloader._store.fields import Field

Array: TypeAlias = np.ndarray[Any, Any]
_MAX_CLASSES = 32  # An array with more distinct values than this may be a greyscale picture.


class Origin(NamedTuple):
    """The field that a value comes from."""

    description: str
    role: str  # see `LastSample.role_of`
    is_certain: bool  # False if the value only resembles the field, or the role is a guess
    classes: int = 0  # the largest class number, if the value is known to hold any


class LastSample(threading.local):
    """What this thread last read from a store."""

    def __init__(self) -> None:
        self.arrays: dict[str, tuple[weakref.ref[Array], tuple[int, ...]]] = {}
        self.fields: Mapping[str, Field] = {}
        self.in_callback = False  # a StoreDataset's decoder or transform is running
        # The values that v2 takes for images, by a step's number of inputs and their place there.
        self.converted: dict[tuple[int, int], Origin] = {}

    def note(self, values: Mapping[str, Any], fields: Mapping[str, Field]) -> None:
        self.fields, self.converted = fields, {}
        self.arrays = {
            name: (weakref.ref(value), value.shape)
            for name, value in values.items()
            if isinstance(value, np.ndarray)
        }

    def living(self) -> dict[str, Array]:
        """Return the sample's arrays that still exist, by field."""
        found = ((name, reference()) for name, (reference, _) in self.arrays.items())
        return {name: array for name, array in found if array is not None}

    def count(self, *roles: str) -> int:
        return sum(self.role_of(name) in roles for name in self.arrays)

    def role_of(self, field: str) -> str:
        """Return "image", "mask", "boxes", "points", "map" for others of an image's size, or ""."""
        kind = self.fields[field].kind if field in self.fields else None
        if kind in ("image", "native", "mask"):
            return "mask" if kind == "mask" else "image"
        name, shape = field.lower(), self.arrays[field][1]
        if "box" in name and len(shape) in (1, 2) and shape[-1] in (4, 5):
            return "boxes"
        if re.search("point|landmark|joint|kp", name) and shape[1:][-1:] in ((2,), (3,)):
            return "points"
        if any(len(other) == 3 and other[:2] == shape for _, other in self.arrays.values()):
            return "mask" if "mask" in name else "map"
        return ""

    def origin_of(self, array: Array) -> Origin | None:
        """Return the field that an array is, or else one that it is probably made from."""
        living = self.living()
        for name, value in living.items():
            if value is array:
                role = self.role_of(name)
                is_guess = role in ("points", "map") or (role == "boxes" and array.ndim == 1)
                return Origin(f"the field {name!r}", role, not is_guess)
        for name, (_, shape) in self.arrays.items():
            if shape == array.shape and (living or self.in_callback):
                role = self.role_of(name)
                if role != "mask" or _has_few_values(array):
                    return Origin(f"what seems to be the field {name!r}", role, False)
        return None


def with_classes(origin: Origin, array: Array) -> Origin | None:
    """Add the largest class number to a mask's origin. Return None if the mask is a picture.

    Mattes and black and white masks are pictures, and may be interpolated and scaled.
    """
    if array.dtype.kind not in "iu":
        return None
    white = 255 if array.dtype != np.uint16 or array.max(initial=0) <= 255 else 65535
    levels = np.unique(array[(array != 0) & (array != white)])
    is_few = len(levels) <= _MAX_CLASSES
    if not len(levels) or (not is_few and (origin.role == "map" or array.max() == white)):
        return None
    is_bright = array.dtype.kind == "u" and levels[-1] > white // 2
    largest = max(int(array.max()), 1)
    return origin._replace(
        is_certain=origin.is_certain and is_few and not is_bright, classes=largest
    )


def _has_few_values(array: Array) -> bool:
    some = array.flat[:: array.size // 4096 + 1]
    return array.dtype.kind in "iub" and len(np.unique(some)) <= _MAX_CLASSES
