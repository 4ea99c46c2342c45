"""Defines sizes and rectangles, and how each EXIF orientation moves them."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

# Both are left, top, right and bottom, in pixels. A Box may have fractions of a pixel.
Box: TypeAlias = tuple[float, float, float, float]
Region: TypeAlias = tuple[int, int, int, int]
Size: TypeAlias = tuple[int, int]  # width and height

_MOST_STRETCH = 0.05  # the relative difference up to which two aspect ratios count as the same
_LARGEST_DENOMINATOR = 16


class Turn(NamedTuple):
    """The steps that turn an image's stored pixels upright, in the order in which they apply."""

    transpose: bool  # swap rows and columns
    mirror: bool  # flip left to right
    invert: bool  # flip top to bottom

    def size(self, size: Size) -> Size:
        """Convert a stored size to the upright size, or the reverse."""
        return (size[1], size[0]) if self.transpose else size

    def undo(self, box: Box, upright: Size) -> Box:
        """Map a box of the upright image, whose size is `upright`, to the stored image."""
        left, top, right, bottom = box
        if self.mirror:
            left, right = upright[0] - right, upright[0] - left
        if self.invert:
            top, bottom = upright[1] - bottom, upright[1] - top
        return (top, left, bottom, right) if self.transpose else (left, top, right, bottom)

    def apply(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Return an upright view of the stored pixels."""
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.invert else 1, :: -1 if self.mirror else 1]


UPRIGHT = Turn(False, False, False)
TURNS = {  # by EXIF orientation
    1: UPRIGHT,
    2: Turn(False, True, False),
    3: Turn(False, True, True),
    4: Turn(False, False, True),
    5: Turn(True, False, False),
    6: Turn(True, True, False),
    7: Turn(True, True, True),
    8: Turn(True, False, True),
}


def scaled(box: Box, x_factor: float, y_factor: float) -> Box:
    return box[0] * x_factor, box[1] * y_factor, box[2] * x_factor, box[3] * y_factor


def have_same_aspect_ratio(size: Size, other: Size) -> bool:
    """Return True if the two sizes have nearly the same aspect ratio."""
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) < _MOST_STRETCH


def common_grid(sizes: Sequence[Size]) -> tuple[Size, list[int]]:
    """Return the size of the finest grid whose cells hold whole pixels of all these pictures.

    Also return each picture's pixels along a cell's side. The pictures are aligned at the top left,
    and may have less than a cell to spare, as when a side is no multiple of the scale.
    """
    scales = [_scale_between(sizes[0], size) for size in sizes]
    factors = [int(scale * math.lcm(*(one.denominator for one in scales))) for scale in scales]
    cells = [(width // n, height // n) for (width, height), n in zip(sizes, factors, strict=True)]
    return (min(width for width, _ in cells), min(height for _, height in cells)), factors


def _scale_between(first: Size, other: Size) -> Fraction:
    for below in range(1, _LARGEST_DENOMINATOR + 1):
        above = round(below * sum(other) / sum(first))
        cells = [(a // below, b // max(1, above)) for a, b in zip(first, other, strict=True)]
        is_exact = not any(a % below for a in first) or not any(b % max(1, above) for b in other)
        if above and is_exact and all(a == b for a, b in cells):
            return Fraction(above, below)
    raise ValueError(
        "with keep_scale, the pictures' sizes must be in a simple ratio, such as 1:4 or 2:3. The "
        f"first is {first[1]} high and {first[0]} wide, and another {other[1]} and {other[0]}."
    )
