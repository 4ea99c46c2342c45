"""Summarizes each field for the manifest, and finds the labels that the manifest counts."""

import functools
import sys
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from zmqloader._store.media import BitMasks, Media
from zmqloader._store.pixel_files import PixelFile
from zmqloader._store.values import EncodedImage

_dtype_name = functools.lru_cache(maxsize=256)(str)  # numpy is slow to compute a dtype's name


@dataclass(slots=True)
class Field:
    """A summary of one field, over all the samples that have it.

    `kind`, `dtype`, `shape` or one length in `shape` is None if it differs between samples. Stores
    and users' pickles hold these attribute names, so they must not change.
    """

    kind: str | None
    dtype: str | None
    shape: list[int | None] | None
    count: int = 1  # the number of samples
    bytes: int = 0  # the field's approximate size in all of them together

    @classmethod
    def of(cls, value: Any, size: int) -> "Field":
        """Return the summary of one value, which takes about `size` bytes in its record."""
        if isinstance(value, EncodedImage):
            if file := PixelFile.of(value.data, value.kind):
                return cls(value.kind, "uint8", list(file.shape), 1, size)
            if value.kind == "image":
                return cls("image", "uint8", [None, None, 3], 1, size)
            return cls(value.kind, None, None, 1, size)
        if isinstance(value, np.ndarray | np.generic):
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return cls(kind, _dtype_name(value.dtype), list(value.shape), 1, size)
        if isinstance(value, Media):
            facts = value.facts
            if value.kind == "audio":
                dtype = f"float32 at {facts['rate']} Hz"
                return cls("audio", dtype, [facts["channels"], value.frames], 1, size)
            shape = [value.frames, facts["height"], facts["width"], 3]
            return cls("video", "uint8", shape, 1, size)
        if isinstance(value, BitMasks):
            return cls("bits", "uint8", list(value.array.shape), 1, size)
        if _is_tensor(value):
            return cls("tensor", str(value.dtype), list(value.shape), 1, size)
        if isinstance(value, Image.Image):
            return cls("pil", f"PIL {value.mode}", [value.height, value.width], 1, size)
        return cls("value", type(value).__name__, [], 1, size)

    @property
    def is_decoded(self) -> bool:
        """Whether the field is known to hold pixel files, because they all have one shape."""
        return self.kind in ("image", "mask", "native") and all(self.shape or [None])

    @property
    def rate(self) -> int | None:
        """The sampling rate of a field of sounds, if they all have the same."""
        return int(self.dtype.split()[2]) if self.kind == "audio" and self.dtype else None

    def merge(self, other: "Field") -> None:
        """Add the samples that `other` summarizes to this summary."""
        self.count += other.count
        self.bytes += other.bytes
        if self.kind != other.kind:
            self.kind = None
        if self.dtype != other.dtype:
            self.dtype = None
        if self.shape == other.shape:
            return
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            self.shape = None
        else:
            self.shape = [
                a if a == b else None for a, b in zip(self.shape, other.shape, strict=True)
            ]


def length_of(value: Any) -> float | None:
    """Return a sound's seconds, a video's frames, or the items of a text, a list or an array."""
    if isinstance(value, Media):
        return value.frames / value.facts["rate"] if value.kind == "audio" else value.frames
    if isinstance(value, BitMasks):
        return len(value.array)
    is_array = (isinstance(value, np.ndarray) or _is_tensor(value)) and value.ndim
    return len(value) if is_array or type(value) in (str, list, tuple) else None


def label_field(names: Container[str]) -> str:
    """Return the name of the field that holds class labels, among a sample's or a store's."""
    return "labels" if "boxes" in names and "labels" in names else "label"


def relabeled(value: Any, mapping: Sequence[int]) -> Any:
    """Convert an integer, or an array or tensor of them. A label such as -1 stays as it is."""
    if type(value) is int:
        return mapping[value] if 0 <= value < len(mapping) else value
    if isinstance(value, np.generic):
        return type(value)(relabeled(value.item(), mapping))
    array = np.asarray(value)  # It shares the value's memory.
    array.flat[:] = [relabeled(label, mapping) for label in array.ravel().tolist()]
    return value


def labels_in(sample: Mapping[str, Any]) -> list[int]:
    """Return the class labels of a sample.

    If it has the fields `boxes` and `labels`, they are the integers in `labels`. Otherwise there is
    at most one: the field `label`, if that holds a single integer.
    """
    name = label_field(sample)
    value: Any = sample.get(name)
    if type(value) is int:
        labels = [value]
    elif isinstance(value, np.ndarray | np.generic) or _is_tensor(value):
        flat = np.ravel(value) if isinstance(value, np.ndarray | np.generic) else value.flatten()
        labels = flat.tolist() if name == "labels" or len(flat) == 1 else []
    else:
        return []
    return [label for label in labels if type(label) is int and abs(label) < 1 << 63]


def _is_tensor(value: Any) -> bool:
    """Return True for a plain torch tensor, without importing torch."""
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
