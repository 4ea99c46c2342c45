"""The whole image, or its file."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from zmqloader._store.images import StoredFile, decode_native, decode_rgb
from zmqloader._store.values import EncodedImage
from zmqloader.vision._jpeg import Jpeg


@dataclass(frozen=True, kw_only=True)
class Decode:
    """Turns an image file's bytes into an array: RGB, uint8, HWC.

    Args:
        native: keep the file's own depth and channels instead. One channel gives HW, and a palette
            gives its indices. By default only masks do, and images packed with --native.
        exif: whether to turn the image upright by its EXIF orientation. By default it is, unless
            the store was packed with --ignore-exif.
    """

    native: bool | None = None
    exif: bool | None = None

    def __call__(self, data: bytes) -> NDArray[Any]:
        image = as_stored(_require_bytes(self, data))
        if self.native is not None:
            image = image._replace(kind="native" if self.native else "image")
        return decode_image(image if self.exif is None else image._replace(exif=self.exif))


@dataclass(frozen=True)
class Raw:
    """Gives an image file's bytes, undecoded. A batch holds them as a sequence."""

    def __call__(self, data: bytes) -> bytes:
        return bytes(_require_bytes(self, data))


def as_stored(data: bytes) -> EncodedImage:
    if isinstance(data, StoredFile):
        return EncodedImage(data, data.kind, data.exif)
    return EncodedImage(data)


def decode_image(image: EncodedImage) -> NDArray[Any]:
    if image.kind != "image":
        return decode_native(image.data, image.exif)
    jpeg = Jpeg.parse(image.data)
    if jpeg is None or (image.exif and jpeg.orientation() != 1):  # Pillow turns faster than numpy
        return decode_rgb(image.data, image.exif)
    return jpeg.decode()


def _require_bytes(decoder: object, data: object) -> bytes:
    if not isinstance(data, bytes):
        raise TypeError(
            f"{type(decoder).__name__} takes an image file's bytes, not a {type(data).__name__}"
        )
    return data
