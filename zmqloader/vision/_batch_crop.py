"""Crops and flips a whole batch of small arrays at once, with the results of cropping each."""

import random
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from zmqloader.vision._crops import CenterCrop, RandomCrop
from zmqloader.vision._geometry import Size
from zmqloader.vision._pictures import ArrayPicture
from zmqloader.vision._window import mirror


class BatchCrop:
    """A crop that does not resize, for pictures of one size.

    Call `draw` for the samples, in the order in which the crop itself would be called. It takes
    the same random numbers. Then call `apply` for each field that shares the crop.
    """

    def __init__(self, crop: RandomCrop | CenterCrop, size: Size) -> None:
        self.size = crop._size
        self.is_random = isinstance(crop, RandomCrop)
        self._corners = crop._corners(*size)  # the ranges of the left and of the top edge
        self._hflip = crop._hflip
        self._counts = len(self._corners[0]), len(self._corners[1])
        self._drawn: list[int] = []

    @classmethod
    def of(cls, decoder: object, examples: list[NDArray[Any]]) -> "BatchCrop | None":
        """Return None if the decoder does anything else with such arrays, or refuses them."""
        if type(decoder) is RandomCrop or (type(decoder) is CenterCrop and not decoder._resize):
            try:
                (size,) = {ArrayPicture(example, False).size for example in examples}
                return cls(decoder, size)
            except ValueError:
                pass
        return None

    def reset(self) -> None:
        self._drawn = []

    def draw(self, samples: int) -> None:
        # The loops are what `random.randrange` does, which takes three times as long.
        bits, chance, hflip, (across, down) = (
            random.getrandbits,
            random.random,
            self._hflip,
            self._counts,
        )
        across_bits, down_bits, drawn = across.bit_length(), down.bit_length(), self._drawn
        for _ in range(samples):
            while (x := bits(across_bits)) >= across:
                pass
            while (y := bits(down_bits)) >= down:
                pass
            drawn += x, y, hflip > 0 and chance() < hflip

    def apply(self, pictures: NDArray[Any], out: NDArray[Any]) -> None:
        """Write the crops of NHW or NHWC pictures to `out`."""
        count, (lefts, tops), (width, height) = len(pictures), self._corners, self.size
        drawn = np.array(self._drawn, np.intp) if self.is_random else np.zeros(3 * count, int)
        across, down, flips = drawn.reshape(count, 3).T
        area = _area(
            pictures, range(tops[0], tops[-1] + height), range(lefts[0], lefts[-1] + width)
        )
        # The second and third axes of this view choose a corner, and the later ones a pixel.
        shape = count, len(tops), len(lefts), height, width, *area.shape[3:]
        crops = as_strided(area, shape, area.strides[:3] + area.strides[1:], writeable=False)
        kept, flipped = np.flatnonzero(flips == 0), np.flatnonzero(flips)
        out[kept] = crops[kept, down[kept], across[kept]]
        if len(flipped):
            chosen = crops[flipped, down[flipped], across[flipped]]
            mirror(chosen, mirrored := np.empty_like(chosen))
            out[flipped] = mirrored


def _area(pictures: NDArray[Any], rows: range, columns: range) -> NDArray[Any]:
    """Return these rows and columns of each picture, with zeros where they lie outside it."""
    top, left = max(0, rows.start), max(0, columns.start)
    inside = pictures[:, top : rows.stop, left : columns.stop]
    if inside.shape[1:3] == (len(rows), len(columns)):
        return inside
    area = np.zeros((len(pictures), len(rows), len(columns), *pictures.shape[3:]), pictures.dtype)
    top, left = top - rows.start, left - columns.start
    area[:, top : top + inside.shape[1], left : left + inside.shape[2]] = inside
    return area
