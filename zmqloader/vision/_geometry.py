"""Rectangles, and how EXIF orientations move them."""

from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

# Left, top, right and bottom, in pixels.
Box: TypeAlias = tuple[float, float, float, float]
Region: TypeAlias = tuple[int, int, int, int]
Size: TypeAlias = tuple[int, int]  # width and height

_MOST_STRETCH = 0.05


class Turn(NamedTuple):
    """What makes stored pixels upright, in this order."""

    transpose: bool
    mirror: bool  # left to right
    invert: bool  # top to bottom

    def size(self, size: Size) -> Size:
        return (size[1], size[0]) if self.transpose else size

    def undo(self, box: Box, upright: Size) -> Box:
        left, top, right, bottom = box
        if self.mirror:
            left, right = upright[0] - right, upright[0] - left
        if self.invert:
            top, bottom = upright[1] - bottom, upright[1] - top
        return (top, left, bottom, right) if self.transpose else (left, top, right, bottom)

    def apply(self, pixels: NDArray[Any]) -> NDArray[Any]:
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.invert else 1, :: -1 if self.mirror else 1]


UPRIGHT = Turn(False, False, False)
TURNS = {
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


def have_one_shape(size: Size, other: Size) -> bool:
    """Whether they differ by little but scale."""
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) < _MOST_STRETCH
