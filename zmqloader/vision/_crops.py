"""Decoders that choose a crop first, and then decode only that."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from zmqloader.vision._geometry import Size, have_one_shape, scaled
from zmqloader.vision._pictures import open_picture
from zmqloader.vision._resize import KERNELS, Filter, Interpolation
from zmqloader.vision._window import Window, cut

SizeArgument: TypeAlias = int | Sequence[int]
# Takes a value's position among the arguments, a shape and a dtype.
Allocate: TypeAlias = Callable[[int, tuple[int, ...], np.dtype[Any]], NDArray[Any]]

_MOST_TRIES = 10


class Crop:
    def __init__(
        self,
        size: SizeArgument,
        hflip: float = 0.0,
        interpolation: Interpolation = "bilinear",
        antialias: bool = True,
        masks: Sequence[int] | None = None,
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
        self._hflip = hflip
        self._filter = Filter(interpolation, bool(antialias))

    def __call__(self, image: Any, *others: Any) -> Any:
        """Crop an image. Given several, such as an image and its mask, crop all alike."""
        return self._crop((image, *others), lambda _, shape, dtype: np.empty(shape, dtype))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} to {self._size[1]}x{self._size[0]}>"

    def _crop(self, values: Sequence[Any], allocate: Allocate) -> Any:
        pictures = [
            open_picture(value, at == 0, None if self._masks is None else at in self._masks)
            for at, value in enumerate(values)
        ]
        window = self._choose(*pictures[0].size)
        flip = self._hflip > 0 and random.random() < self._hflip
        results = []
        for position, picture in enumerate(pictures):
            if position:
                _check_same_shape(window.whole, picture.size)
            out = allocate(position, (*self._size[::-1], *picture.channels), picture.dtype)
            cut(picture, window, flip, self._filter, out)
            results.append(out)
        return tuple(results) if len(results) > 1 else results[0]

    def _choose(self, width: int, height: int) -> Window:
        raise NotImplementedError


class RandomResizedCrop(Crop):
    """A random part of the image, resized. The part is drawn as torchvision draws it.

    Args:
        size: the result's side, or its height and width.
        scale: the least and greatest share of the image's area.
        ratio: the least and greatest ratio of width to height.
        hflip: the probability of a flip from left to right.
        masks: which of several fields take the nearest value, by position. By default it guesses.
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
    ) -> None:
        super().__init__(size, hflip, interpolation, antialias, masks)
        self._scale, self._ratio = _checked_range("scale", scale), _checked_range("ratio", ratio)
        if not self._ratio[0]:
            raise ValueError("ratio must be above 0")
        if self._scale[0] > 1:
            raise ValueError("scale must be a share of the image's area, so at most 1")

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
        else:  # the largest part in the middle that has an allowed ratio
            crop_width = max(1, min(width, round(height * widest)))
            crop_height = max(1, min(height, round(width / narrowest)))
            left, top = (width - crop_width) // 2, (height - crop_height) // 2
        box = left, top, left + crop_width, top + crop_height
        return Window((width, height), box, box, (0, 0, *self._size))


class RandomCrop(Crop):
    """A random part of the image, at its own scale.

    Args:
        size: the result's side, or its height and width.
        padding: how many zeros to put on each side of the image first.
        pad_if_needed: pad an image that is too small, instead of raising ValueError.
        hflip: the probability of a flip from left to right.
    """

    def __init__(
        self,
        size: SizeArgument,
        padding: int = 0,
        pad_if_needed: bool = False,
        *,
        hflip: float = 0.0,
    ) -> None:
        super().__init__(size, hflip)
        if not (isinstance(padding, int | np.integer) and padding >= 0):
            raise ValueError(f"padding must be a number of pixels, not {padding!r}")
        self._padding = int(padding)
        self._pad_if_needed = pad_if_needed

    def _choose(self, width: int, height: int) -> Window:
        corner = []
        for available, needed in zip((width, height), self._size, strict=True):
            slack = available + 2 * self._padding - needed
            if slack < 0 and not self._pad_if_needed:
                raise ValueError(
                    f"the image is {height} high and {width} wide, too small for {self!r}. "
                    "Pass pad_if_needed=True, or use RandomResizedCrop."
                )
            corner.append(random.randint(min(0, slack), max(0, slack)) - self._padding)
        return _window_at(corner, self._size, (width, height), (width, height))


class CenterCrop(Crop):
    """The middle of the image, padded with zeros if that is too small.

    Args:
        size: the result's side, or its height and width.
        resize: first bring the shorter side to this length, or the image to this height and width.
        masks: as in RandomResizedCrop.
    """

    def __init__(
        self,
        size: SizeArgument,
        *,
        resize: SizeArgument | None = None,
        interpolation: Interpolation = "bilinear",
        antialias: bool = True,
        masks: Sequence[int] | None = None,
    ) -> None:
        super().__init__(size, 0.0, interpolation, antialias, masks)
        self._resize = None if resize is None else _width_and_height("resize", resize)
        self._keeps_ratio = resize is not None and np.size(resize) == 1

    def _choose(self, width: int, height: int) -> Window:
        resized = self._resize or (width, height)
        if self._resize and self._keeps_ratio:
            side, shorter = resized[0], min(width, height)
            resized = side * width // shorter, side * height // shorter
        corner = [
            round((available - needed) / 2) if available >= needed else -((needed - available) // 2)
            for available, needed in zip(resized, self._size, strict=True)
        ]
        return _window_at(corner, self._size, resized, (width, height))


def _window_at(corner: Sequence[int], size: Size, resized: Size, whole: Size) -> Window:
    """`size` pixels from `corner` of the resized picture, which they may overhang."""
    x, y = corner
    left, top = min(max(0, x), x + size[0]), min(max(0, y), y + size[1])
    right, bottom = max(left, min(resized[0], x + size[0])), max(top, min(resized[1], y + size[1]))
    box = scaled((left, top, right, bottom), whole[0] / resized[0], whole[1] / resized[1])
    return Window(whole, box, (0, 0, *whole), (left - x, top - y, right - x, bottom - y))


def _check_same_shape(first: Size, other: Size) -> None:
    if not have_one_shape(first, other):
        raise ValueError(
            "fields that share a crop must have one shape, at any scale. The first is "
            f"{first[1]} high and {first[0]} wide, and another {other[1]} and {other[0]}."
        )


def _width_and_height(name: str, size: Any) -> Size:
    lengths = list(size) if isinstance(size, Sequence | np.ndarray) else [size]
    if len(lengths) not in (1, 2) or not all(
        isinstance(length, int | np.integer) and length > 0 for length in lengths
    ):
        raise ValueError(
            f"{name} must be a number of pixels, or a height and a width, not {size!r}"
        )
    return int(lengths[-1]), int(lengths[0])


def _checked_range(name: str, bounds: Any) -> tuple[float, float]:
    if not (np.shape(bounds) == (2,) and 0 <= bounds[0] <= bounds[1] < math.inf and bounds[1] > 0):
        raise ValueError(f"{name} must be a least and a greatest value, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])
