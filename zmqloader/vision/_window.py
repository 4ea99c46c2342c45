"""Cuts a chosen area out of a picture: decodes it, resizes it, turns it upright and flips it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zmqloader.vision._geometry import UPRIGHT, Box, Region, Size, scaled
from zmqloader.vision._pictures import JpegPicture, Picture
from zmqloader.vision._resize import Filter, nearest

# Decoding a JPEG at a smaller scale blurs and aliases it a little. To hide that, the filter must
# still have to shrink it by at least this factor.
_LEAST_REDUCTION_LEFT = 2
# The JPEG libraries are told a size and not a scale. Below this many pixels, that is ambiguous.
_SMALLEST_SHRUNK = 16
_MOST_CHANNELS_APART = 4  # numpy moves up to this many channels quicker one by one than together.


class Window(NamedTuple):
    """The area that a crop has chosen, and where it goes in the result.

    It has nothing to do with a loader's window of batches. All but `place` are measured in the
    pixels of the upright picture that the area was chosen for.
    """

    whole: Size  # the size of that picture
    box: Box  # the area to keep
    bounds: Box  # the area that the filter may read
    place: Region  # where the box goes in the result, before any flip. The rest is padding.


def cut(
    picture: Picture, window: Window, flip: bool, resize_filter: Filter, out: NDArray[Any]
) -> None:
    """Write the picture's chosen area into `out`, mirrored from left to right if `flip` is True."""
    left, top, right, bottom = window.place
    if (bottom - top, right - left) != out.shape[:2]:
        out[...] = 0
        if flip:
            left, right = out.shape[1] - right, out.shape[1] - left
        out = out[top:bottom, left:right]
        if not out.size:
            return
    box, bounds, turn = window.box, window.bounds, picture.turn
    if picture.size != window.whole:  # A mask may have a different resolution from its image.
        ratios = picture.size[0] / window.whole[0], picture.size[1] / window.whole[1]
        box, bounds = scaled(box, *ratios), scaled(bounds, *ratios)
    size = turn.size((right - left, bottom - top))
    if turn is not UPRIGHT:
        box, bounds = turn.undo(box, picture.size), turn.undo(bounds, picture.size)
    # An upright JPEG is flipped fastest if it is decoded as BGR. See `_mirror_bgr_to_rgb`.
    bgr = flip and turn is UPRIGHT and isinstance(picture, JpegPicture)
    pixels = _resampled(picture, box, bounds, size, resize_filter, bgr)
    if bgr:
        _mirror_bgr_to_rgb(pixels, out)
    elif flip:
        mirror(turn.apply(pixels)[None], out[None])
    else:
        out[...] = pixels if turn is UPRIGHT else turn.apply(pixels)


def mirror(pictures: NDArray[Any], out: NDArray[Any]) -> None:
    """Write NHW or NHWC pictures into `out`, mirrored from left to right."""
    if pictures.ndim == 3 or pictures.shape[3] > _MOST_CHANNELS_APART:
        out[...] = pictures[:, :, ::-1]
    else:
        for channel in range(pictures.shape[3]):
            out[..., channel] = pictures[:, :, ::-1, channel]


def _resampled(
    picture: Picture, box: Box, bounds: Box, size: Size, resize_filter: Filter, bgr: bool
) -> NDArray[Any]:
    """Return `box` of the stored pixels at `size`, reading only the pixels that this needs."""
    shrink = _shrink_for(box, size) if isinstance(picture, JpegPicture) else 1
    if shrink > 1:
        box, bounds = scaled(box, 1 / shrink, 1 / shrink), scaled(bounds, 1 / shrink, 1 / shrink)
    left, top, right, bottom = box
    needs_no_resize = (right - left, bottom - top) == size and left % 1 == top % 1 == 0
    reach_x = 0 if needs_no_resize else max(0, resize_filter.reach((right - left) / size[0]))
    reach_y = 0 if needs_no_resize else max(0, resize_filter.reach((bottom - top) / size[1]))
    width, height = picture.stored_size
    x, y = int(max(0, bounds[0], left - reach_x)), int(max(0, bounds[1], top - reach_y))
    end_x = math.ceil(min(width / shrink, bounds[2], right + reach_x))
    end_y = math.ceil(min(height / shrink, bounds[3], bottom + reach_y))
    if isinstance(picture, JpegPicture):
        pixels = picture.read((x, y, end_x, end_y), shrink, bgr)
    else:
        pixels = picture.read((x, y, end_x, end_y))
    if needs_no_resize:
        return pixels
    inner = max(0, left - x), max(0, top - y), min(right, end_x) - x, min(bottom, end_y) - y
    return (
        nearest(pixels, inner, size)
        if picture.is_mask
        else resize_filter.resize(pixels, inner, size)
    )


def _shrink_for(box: Box, size: Size) -> int:
    """Return how many times smaller the JPEG may be decoded: 1, 2, 4 or 8."""
    width, height = box[2] - box[0], box[3] - box[1]
    most = min(width / size[0], height / size[1]) / _LEAST_REDUCTION_LEFT
    most = min(most, width / _SMALLEST_SHRUNK, height / _SMALLEST_SHRUNK)
    return 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1


def _mirror_bgr_to_rgb(bgr: NDArray[Any], out: NDArray[Any]) -> None:
    """Write BGR pixels into `out` as RGB, mirrored from left to right.

    Reversing the bytes of each row does both at once. numpy can do that in byte-swapped words, over
    ten times faster than it moves three-byte pixels.
    """
    rows, word = len(out), math.gcd(3 * out.shape[1], 8)
    source = np.ascontiguousarray(bgr).reshape(rows, -1).view(f">u{word}")
    out.reshape(rows, -1).view(f"<u{word}")[...] = source[:, ::-1]
