"""Defines the image files that `pack --decoded` writes, which are a short header and the pixels.

They are binary PPM and PGM files, so any decoder that takes an image file goes on working. A
comment tells them from the user's own files of those formats.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zmqloader._store.images import ImageKind

_HEADER = re.compile(rb"P([56])\n# decoded\n([1-9]\d{0,8}) ([1-9]\d{0,8})\n255\n")
_LONGEST_HEADER = 48


def to_pixel_file(pixels: NDArray[Any]) -> bytes | None:
    """Return the file for an HW or RGB array of uint8, and None for any other."""
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (3,)):
        return None
    header = b"P%d\n# decoded\n%d %d\n255\n" % (3 + pixels.ndim, pixels.shape[1], pixels.shape[0])
    return header + pixels.tobytes()


class PixelFile(NamedTuple):
    """Such a file, of which only the header has been read. `read` takes a slice of its bytes."""

    kind: ImageKind
    shape: tuple[int, ...]
    start: int  # of the pixels
    read: Callable[[slice], bytes | memoryview]

    @classmethod
    def open(
        cls, kind: ImageKind, size: int, read: Callable[[slice], bytes | memoryview]
    ) -> "PixelFile | None":
        """Return None for any other file."""
        match = _HEADER.match(read(slice(0, min(size, _LONGEST_HEADER))))
        if match is None:
            return None
        shape = int(match[3]), int(match[2]), *[3] * (match[1] == b"6")
        is_whole = match.end() + math.prod(shape) == size
        return cls(kind, shape, match.end(), read) if is_whole else None

    @classmethod
    def of(cls, data: bytes, kind: ImageKind) -> "PixelFile | None":
        return cls.open(kind, len(data), memoryview(data).__getitem__) if data[:1] == b"P" else None

    def rows(self, top: int = 0, bottom: int | None = None) -> NDArray[np.uint8]:
        """Return some rows of the pixels, or all. They are read-only."""
        step, bottom = math.prod(self.shape[1:]), self.shape[0] if bottom is None else bottom
        data = self.read(slice(self.start + top * step, self.start + bottom * step))
        return np.frombuffer(data, np.uint8).reshape(bottom - top, *self.shape[1:])
