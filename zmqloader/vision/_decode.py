"""Defines the decoders that return a whole image, either as pixels or as its file."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from zmqloader._store.images import StoredFile, decode_native, decode_rgb
from zmqloader._store.pixel_files import PixelFile
from zmqloader._store.values import EncodedImage
from zmqloader.vision._jpeg import Jpeg


@dataclass(frozen=True, kw_only=True)
class Decode:
    """A decoder that turns the bytes of an image file into a numpy array of the whole image.

    By default the array is upright RGB, of uint8, with the shape (height, width, 3).

    Args:
        native: Whether to keep the file's own bit depth and channels instead of converting to RGB.
            An image with one channel then has the shape (height, width), and a palette image gives
            its palette indices. By default this is True only for masks, and for images that were
            packed with --native.
        exif: Whether to turn the image upright according to its EXIF orientation. By default this
            is True, unless the store was packed with --ignore-exif.
    """

    native: bool | None = None
    exif: bool | None = None

    def __call__(self, data: bytes) -> NDArray[Any]:
        image = as_stored(_require_bytes(self, data))
        if PixelFile.of(data, image.kind):
            if self.native not in (None, image.kind != "image") or self.exif not in (
                None,
                image.exif,
            ):
                raise needs_the_file(repr(self))
            return decode_image(image)
        if self.native is not None:
            image = image._replace(kind="native" if self.native else "image")
        return decode_image(image if self.exif is None else image._replace(exif=self.exif))


@dataclass(frozen=True)
class Raw:
    """A decoder that returns the bytes of an image file without decoding them.

    In a batch, the field is a sequence of `bytes` objects.
    """

    def __call__(self, data: bytes) -> bytes:
        return bytes(_require_bytes(self, data))


def as_stored(data: bytes) -> EncodedImage:
    """Undo `EncodedImage.for_decoder`, to learn how the store says to decode these bytes."""
    if isinstance(data, StoredFile):
        return EncodedImage(data, data.kind, data.exif)
    return EncodedImage(data)


def decode_image(image: EncodedImage) -> NDArray[Any]:
    """Decode a whole image as its `kind` and `exif` say, with the fastest library that can."""
    if file := PixelFile.of(image.data, image.kind):
        return file.rows().copy()
    if image.kind != "image":
        return decode_native(image.data, image.exif)
    jpeg = Jpeg.parse(image.data)
    # A JPEG that must be turned upright is left to Pillow, which does that faster than numpy.
    if jpeg is None or (image.exif and jpeg.orientation() != 1):
        return decode_rgb(image.data, image.exif)
    return jpeg.decode()


def needs_the_file(what: str) -> ValueError:
    return ValueError(
        f"{what} needs the original file, and this image was packed with --decoded. Say how to "
        "decode it when you pack it: with --native or --ignore-exif, or as a mask."
    )


def _require_bytes(decoder: object, data: object) -> bytes:
    if not isinstance(data, bytes):
        raise TypeError(
            f"{type(decoder).__name__} takes an image file's bytes, not a {type(data).__name__}"
        )
    return data
