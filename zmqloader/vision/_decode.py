"""The whole image."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from zmqloader._store.images import SidewaysBytes, decode_native, decode_rgb


@dataclass(frozen=True, kw_only=True)
class Decode:
    """Turns an image file's bytes into an array: RGB, uint8, HWC.

    Args:
        native: keep the file's own depth and channels instead. One channel gives HW, and a palette
            gives its indices.
        exif: whether to turn the image upright by its EXIF orientation. By default it is, unless
            the store was packed with --ignore-exif.
    """

    native: bool = False
    exif: bool | None = None

    def __call__(self, data: bytes) -> NDArray[Any]:
        if not isinstance(data, bytes):
            raise TypeError(f"Decode takes an image file's bytes, not a {type(data).__name__}")
        exif = not isinstance(data, SidewaysBytes) if self.exif is None else self.exif
        return (decode_native if self.native else decode_rgb)(data, exif)
