"""Wraps whatever is to be cropped as a picture, so that JPEGs and arrays are cropped alike.

A picture has an upright `size`, a `stored_size`, the `turn` that makes its stored pixels upright,
and a `read` method that returns a region of the stored pixels.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zmqloader._store.pixel_files import PixelFile
from zmqloader.vision._decode import as_stored, decode_image, needs_the_file
from zmqloader.vision._geometry import TURNS, UPRIGHT, Region
from zmqloader.vision._jpeg import Jpeg


class JpegPicture:
    """A JPEG that has not been decoded yet. `read` decodes only the region that is asked for."""

    is_mask = False
    dtype = np.dtype(np.uint8)
    channels = (3,)

    def __init__(self, jpeg: Jpeg, exif: bool) -> None:
        self.turn = TURNS[jpeg.orientation()] if exif else UPRIGHT
        self.stored_size = jpeg.width, jpeg.height
        self.size = self.turn.size(self.stored_size)
        self.read = jpeg.read


class ArrayPicture:
    """Pixels that are already decoded and upright, as an HW or HWC array."""

    turn = UPRIGHT

    def __init__(self, pixels: NDArray[Any], is_mask: bool) -> None:
        is_chw = pixels.ndim == 3 and len(pixels) <= 4 < min(pixels.shape[1:])
        if (
            is_chw
            or pixels.ndim not in (2, 3)
            or not pixels.size
            or pixels.dtype.kind not in "biuf"
        ):
            raise ValueError(
                f"an array to crop must be HW or HWC and hold numbers, and this one is "
                f"{pixels.dtype} of shape {pixels.shape}"
            )
        self.is_mask = is_mask
        self.dtype = pixels.dtype.newbyteorder("=")
        self.channels = pixels.shape[2:]
        self.size = self.stored_size = pixels.shape[1], pixels.shape[0]
        self._pixels = pixels

    def read(self, region: Region) -> NDArray[Any]:
        left, top, right, bottom = region
        return self._pixels[top:bottom, left:right]


class PixelFilePicture:
    """An image from `pack --decoded`. `read` gets only the rows that are asked for."""

    turn = UPRIGHT
    dtype = np.dtype(np.uint8)

    def __init__(self, file: PixelFile, is_mask: bool | None) -> None:
        if is_mask and file.kind == "image":
            raise needs_the_file("a crop that takes an image for a mask")
        self.is_mask = file.kind == "mask" if is_mask is None else is_mask
        self.channels = file.shape[2:]
        self.size = self.stored_size = file.shape[1], file.shape[0]
        self._file = file

    def read(self, region: Region) -> NDArray[Any]:
        left, top, right, bottom = region
        return self._file.rows(top, bottom)[:, left:right]


Picture: TypeAlias = JpegPicture | ArrayPicture | PixelFilePicture


def open_picture(value: Any, is_first: bool, is_mask: bool | None) -> Picture:
    """Wrap an image file's bytes, a PIL image or an array as a picture.

    If `is_mask` is None, it is guessed from the value. `is_first` says that the value is the first
    of those that share a crop, where a single channel is taken for a grey image and not for a mask.
    """
    if isinstance(value, PixelFile):
        return PixelFilePicture(value, is_mask)
    if isinstance(value, bytes):
        image = as_stored(value)
        if file := PixelFile.of(value, image.kind):
            return PixelFilePicture(file, is_mask)
        is_mask = image.kind == "mask" if is_mask is None else is_mask
        if image.kind == "image" and not is_mask and (jpeg := Jpeg.parse(value)):
            return JpegPicture(jpeg, image.exif)
        return ArrayPicture(
            decode_image(image._replace(kind="mask") if is_mask else image), is_mask
        )
    if isinstance(value, Image.Image):
        is_deep = value.mode[0] in "IF"
        may_be_mask = is_mask or (is_mask is None and not is_first and len(value.getbands()) == 1)
        value = np.asarray(value if is_deep or may_be_mask else value.convert("RGB"))
    if not isinstance(value, np.ndarray):
        raise TypeError(
            "a crop takes an image file's bytes, a numpy array or a PIL image, "
            f"not a {type(value).__name__}"
        )
    if is_mask is None:
        is_mask = value.dtype.kind in "iu" and value.shape[2:] in ((), (1,)) and not is_first
    return ArrayPicture(value, is_mask or value.dtype.kind == "b")
