"""Defines the decoders that choose a crop first, and then decode only what the crop needs."""

import copy
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from zmqloader.vision._geometry import Size, common_grid, have_same_aspect_ratio, scaled
from zmqloader.vision._pictures import open_picture
from zmqloader.vision._resize import KERNELS, Filter, Interpolation
from zmqloader.vision._window import Window, cut

SizeArgument: TypeAlias = int | Sequence[int]
# It takes a value's position, a shape and a dtype, and returns the array to write that result to.
Allocate: TypeAlias = Callable[[int, tuple[int, ...], np.dtype[Any]], NDArray[Any]]

_MOST_TRIES = 10  # as in torchvision


class Crop:
    """The base class of the crops. A subclass chooses the area to keep, in `_choose`.

    Users' pickles hold the attribute names of every crop, so they must not change. Nor may the
    order in which a crop takes random numbers, because a seed must keep giving the same batches.
    """

    _keep_scale = False  # in a crop that an earlier release pickled

    def __init__(
        self,
        size: SizeArgument,
        hflip: float = 0.0,
        interpolation: Interpolation = "bilinear",
        antialias: bool = True,
        masks: Sequence[int] | None = None,
        keep_scale: bool = False,
    ) -> None:
        if isinstance(hflip, bool) or not 0 <= hflip <= 1:
            raise ValueError(f"hflip must be a probability, such as 0.5, not {hflip!r}")
        if interpolation not in KERNELS:
            raise ValueError(
                f"interpolation must be 'bilinear' or 'bicubic', not {interpolation!r}"
            )
        self._size = _width_and_height("size", size)
        if masks is not None and not all(type(position) is int for position in masks):
            raise ValueError(
                f"masks must be positions among the fields, such as (1,), not {masks!r}"
            )
        self._masks = None if masks is None else tuple(masks)
        self._hflip, self._keep_scale = hflip, bool(keep_scale)
        self._filter = Filter(interpolation, bool(antialias))

    def __call__(self, image: Any, *others: Any) -> Any:
        """Crop an image, and return it as an HWC array, or as HW if it has no channel axis.

        The image may be the bytes of an image file, an HW or HWC numpy array, or a PIL image. Given
        several, such as an image and its mask, this applies the same crop and flip to them all, and
        returns a tuple.
        """
        return self._crop((image, *others), lambda _, shape, dtype: np.empty(shape, dtype))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} to {self._size[1]}x{self._size[0]}>"

    def _crop(self, values: Sequence[Any], allocate: Allocate) -> Any:
        """Crop the values into arrays from `allocate`, which may be rows of the batch."""
        results = self._cut(values, allocate)[0]
        return tuple(results) if len(results) > 1 else results[0]

    def _cut(self, values: Sequence[Any], allocate: Allocate) -> tuple[list[Any], Window, bool]:
        """Return the results, the first value's window, and whether they were flipped."""
        pictures = [
            open_picture(value, at == 0, None if self._masks is None else at in self._masks)
            for at, value in enumerate(values)
        ]
        if self._keep_scale:
            plans = self._choose_for_each([picture.size for picture in pictures])
        else:
            plans = [(self._choose(*pictures[0].size), self._size)] * len(pictures)
            for picture in pictures[1:]:
                _check_same_shape(pictures[0].size, picture.size)
        flip = self._hflip > 0 and random.random() < self._hflip
        results = []
        for position, (picture, (window, size)) in enumerate(zip(pictures, plans, strict=True)):
            out = allocate(position, (*size[::-1], *picture.channels), picture.dtype)
            cut(picture, window, flip, self._filter, out)
            results.append(out)
        return results, plans[0][0], flip

    def _choose_for_each(self, sizes: list[Size]) -> list[tuple[Window, Size]]:
        """Choose one area whose edges lie between the pixels of all these pictures.

        Return each picture's window, and the size of its result.
        """
        grid, factors = common_grid(sizes)
        coarse = copy.copy(self)
        for name in "size", "padding", "resize":
            if pixels := getattr(self, f"_{name}", None):
                if np.any(np.mod(pixels, factors[0])):
                    raise ValueError(
                        f"for these pictures to line up, the crop's {name} must be a multiple of "
                        f"{factors[0]}"
                    )
                setattr(coarse, f"_{name}", np.floor_divide(pixels, factors[0]).tolist())
        (width, height), (_, box, bounds, place) = coarse._size, coarse._choose(*grid)
        windows = [
            Window(size, scaled(box, n, n), scaled(bounds, n, n), scaled(place, n, n))  # type: ignore[arg-type]
            for size, n in zip(sizes, factors, strict=True)
        ]
        return [(one, (n * width, n * height)) for one, n in zip(windows, factors, strict=True)]

    def _choose(self, width: int, height: int) -> Window:
        """Choose the area to keep, in an upright image of this size."""
        raise NotImplementedError


class RandomResizedCrop(Crop):
    """A decoder that crops a random area of an image, and resizes it to `size`.

    The area is chosen by the same method as in torchvision, with Python's `random` module.

    Args:
        size: The size of the result in pixels: one number for a square, or (height, width).
        scale: The smallest and largest area to crop, as fractions of the image's area.
        ratio: The smallest and largest ratio of the area's width to its height.
        hflip: The probability of a flip from left to right.
        interpolation: The filter to resize with, "bilinear" or "bicubic".
        antialias: Whether to smooth the image when shrinking it, as Pillow does.
        masks: The positions of the masks among the values that are cropped together, such as (1,).
            A mask is resized by taking the nearest pixel, so its values are never blended. By
            default, the masks are fields that were packed as masks, arrays of bools, and any value
            after the first that holds one integer for each pixel.
        keep_scale: Whether values of other resolutions keep their scale, so that a picture twice as
            large as the first gives a result twice as large. Otherwise all results have `size`.
    """

    def __init__(
        self,
        size: SizeArgument,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        *,
        hflip: float = 0.0,
        interpolation: Interpolation = "bilinear",
        antialias: bool = True,
        masks: Sequence[int] | None = None,
        keep_scale: bool = False,
    ) -> None:
        super().__init__(size, hflip, interpolation, antialias, masks, keep_scale)
        self._scale, self._ratio = _checked_range("scale", scale), _checked_range("ratio", ratio)
        if not self._ratio[0]:
            raise ValueError("ratio must be above 0")
        if self._scale[0] > 1:
            raise ValueError("scale must be a fraction of the image's area, so at most 1")

    def _choose(self, width: int, height: int) -> Window:
        narrowest, widest = self._ratio
        for _ in range(_MOST_TRIES):
            area = width * height * random.uniform(*self._scale)
            ratio = narrowest * (widest / narrowest) ** random.random()
            crop_width, crop_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < crop_width <= width and 0 < crop_height <= height:
                left, top = (
                    random.randint(0, width - crop_width),
                    random.randint(0, height - crop_height),
                )
                break
        else:  # No try fitted, so take the largest central area that has an allowed ratio.
            crop_width = max(1, min(width, round(height * widest)))
            crop_height = max(1, min(height, round(width / narrowest)))
            left, top = (width - crop_width) // 2, (height - crop_height) // 2
        box = left, top, left + crop_width, top + crop_height
        return Window((width, height), box, box, (0, 0, *self._size))


class RandomCrop(Crop):
    """A decoder that crops a random area of `size` pixels, without resizing it.

    The area is chosen with Python's `random` module.

    Args:
        size: The size of the result in pixels: one number for a square, or (height, width).
        padding: The number of pixels of zeros to add to each side of the image before cropping.
        pad_if_needed: Whether to pad an image that is still too small. If False, such an image
            raises ValueError.
        hflip: The probability of a flip from left to right.
        keep_scale: Whether values of other resolutions keep their scale, so that a picture twice as
            large as the first gives a result twice as large. Otherwise all results have `size`.
    """

    def __init__(
        self,
        size: SizeArgument,
        padding: int = 0,
        pad_if_needed: bool = False,
        *,
        hflip: float = 0.0,
        keep_scale: bool = False,
    ) -> None:
        super().__init__(size, hflip, keep_scale=keep_scale)
        if not (isinstance(padding, int | np.integer) and padding >= 0):
            raise ValueError(f"padding must be a number of pixels, not {padding!r}")
        self._padding = int(padding)
        self._pad_if_needed = pad_if_needed

    def _choose(self, width: int, height: int) -> Window:
        corner = [random.randrange(c.start, c.stop) for c in self._corners(width, height)]
        return _window_at(corner, self._size, (width, height), (width, height))

    def _corners(self, width: int, height: int) -> list[range]:
        """Return the places that the crop's left edge, and its top edge, can have."""
        corners = []
        for available, needed in zip((width, height), self._size, strict=True):
            slack = available + 2 * self._padding - needed
            if slack < 0 and not self._pad_if_needed:
                raise ValueError(
                    f"the image is {height} high and {width} wide, too small for {self!r}. "
                    "Pass pad_if_needed=True, or use RandomResizedCrop."
                )
            corners.append(range(min(0, slack) - self._padding, max(0, slack) - self._padding + 1))
        return corners


class CenterCrop(Crop):
    """A decoder that crops the middle of an image, after resizing it if `resize` is given.

    An image that is smaller than `size` is padded with zeros.

    Args:
        size: The size of the result in pixels: one number for a square, or (height, width).
        resize: The length to give the image's shorter side, keeping its aspect ratio, or the
            (height, width) to give the image. By default the image is not resized.
        interpolation: The filter to resize with, "bilinear" or "bicubic".
        antialias: Whether to smooth the image when shrinking it, as Pillow does.
        masks: The positions of the masks among the values that are cropped together, such as (1,).
            A mask is resized by taking the nearest pixel, so its values are never blended. By
            default, the masks are fields that were packed as masks, arrays of bools, and any value
            after the first that holds one integer for each pixel.
        keep_scale: Whether values of other resolutions keep their scale, so that a picture twice as
            large as the first gives a result twice as large. Otherwise all results have `size`.
    """

    def __init__(
        self,
        size: SizeArgument,
        *,
        resize: SizeArgument | None = None,
        interpolation: Interpolation = "bilinear",
        antialias: bool = True,
        masks: Sequence[int] | None = None,
        keep_scale: bool = False,
    ) -> None:
        super().__init__(size, 0.0, interpolation, antialias, masks, keep_scale)
        self._resize = None if resize is None else _width_and_height("resize", resize)
        self._keeps_ratio = resize is not None and np.size(resize) == 1

    def _choose(self, width: int, height: int) -> Window:
        resized = self._resize or (width, height)
        if self._resize and self._keeps_ratio:
            side, shorter = resized[0], min(width, height)
            resized = side * width // shorter, side * height // shorter
        corner = [places.start for places in self._corners(*resized)]
        return _window_at(corner, self._size, resized, (width, height))

    def _corners(self, width: int, height: int) -> list[range]:
        """Return the one place that the crop's left edge, and its top edge, can have."""
        corner = [
            round((available - needed) / 2) if available >= needed else -((needed - available) // 2)
            for available, needed in zip((width, height), self._size, strict=True)
        ]
        return [range(place, place + 1) for place in corner]


def _window_at(corner: Sequence[int], size: Size, resized: Size, whole: Size) -> Window:
    """Return the Window of `size` pixels at `corner` of the picture, as if it were `resized`.

    `whole` is the picture's real size. Whatever lies outside the picture becomes padding.
    """
    x, y = corner
    left, top = min(max(0, x), x + size[0]), min(max(0, y), y + size[1])
    right, bottom = max(left, min(resized[0], x + size[0])), max(top, min(resized[1], y + size[1]))
    box = scaled((left, top, right, bottom), whole[0] / resized[0], whole[1] / resized[1])
    return Window(whole, box, (0, 0, *whole), (left - x, top - y, right - x, bottom - y))


def _check_same_shape(first: Size, other: Size) -> None:
    if not have_same_aspect_ratio(first, other):
        raise ValueError(
            "fields that share a crop must have one shape, at any scale. The first is "
            f"{first[1]} high and {first[0]} wide, and another {other[1]} and {other[0]}."
        )


def _width_and_height(name: str, size: Any) -> Size:
    """Check the argument `name`, which is a number or (height, width). Return (width, height)."""
    lengths = list(size) if isinstance(size, Sequence | np.ndarray) else [size]
    if len(lengths) not in (1, 2) or not all(
        isinstance(length, int | np.integer) and length > 0 for length in lengths
    ):
        raise ValueError(
            f"{name} must be a number of pixels, or a height and a width, not {size!r}"
        )
    return int(lengths[-1]), int(lengths[0])


def _checked_range(name: str, bounds: Any) -> tuple[float, float]:
    """Check the argument `name`, which is a (lowest, highest) pair. Return it as floats."""
    if not (np.shape(bounds) == (2,) and 0 <= bounds[0] <= bounds[1] < math.inf and bounds[1] > 0):
        raise ValueError(f"{name} must be a least and a greatest value, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])
