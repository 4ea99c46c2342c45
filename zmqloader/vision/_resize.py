"""Resizes a box of an array, with the same filters as Pillow's."""

import threading
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zmqloader.vision._geometry import Box, Size

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheels for this processor.
    simd = None

Interpolation = Literal["bilinear", "bicubic"]


# Each interpolation's radius in pixels, and its constant in Pillow.
KERNELS = {"bilinear": (1, Image.Resampling.BILINEAR), "bicubic": (2, Image.Resampling.BICUBIC)}
# Each thread has its own resizer, because a resizer keeps its working memory between calls.
_local = threading.local()


class Filter(NamedTuple):
    """The way in which a crop resizes an image. Users' pickles hold it, inside each crop."""

    interpolation: Interpolation = "bilinear"
    antialias: bool = True

    def reach(self, reduction: float) -> float:
        """Return how many pixels beyond its box the filter reads when shrinking by `reduction`."""
        spread = max(1, reduction) if self.antialias else 1
        return KERNELS[self.interpolation][0] * spread - reduction / 2

    def resize(self, pixels: NDArray[Any], box: Box, size: Size) -> NDArray[Any]:
        """Resize `box` of the pixels to `size`, keeping their dtype and channels.

        It uses the fast SIMD resizer where it can, and otherwise Pillow. Pixels that Pillow cannot
        resize as they are go through it one channel at a time, as float32.
        """
        channels = pixels.shape[2] if pixels.ndim == 3 else 1
        shape = size[1], size[0], *pixels.shape[2:]
        if pixels.dtype == np.uint8 and self.antialias:
            # In cykooz.resizer 4.0.1, bicubic reads out of bounds and crashes at some sizes.
            if simd is not None and channels <= 4 and self.interpolation == "bilinear":
                return self._with_simd(pixels, channels, box, size).reshape(shape)
            if channels == 3:
                return self._with_pillow(pixels, box, size)
        planes = np.atleast_3d(pixels).astype(np.float32)
        resized = np.dstack([self._with_pillow(planes[..., c], box, size) for c in range(channels)])
        if pixels.dtype.kind in "iu":
            limits = np.iinfo(pixels.dtype)
            highest = np.nextafter(limits.max + 1.0, 0)
            resized = np.rint(resized, dtype=np.float64).clip(limits.min, highest)
        return resized.astype(pixels.dtype).reshape(shape)

    def _with_simd(self, pixels: NDArray[Any], channels: int, box: Box, size: Size) -> NDArray[Any]:
        if not hasattr(_local, "resizer"):
            _local.resizer = simd.Resizer()
        kind = simd.PixelType["U8" if channels == 1 else f"U8x{channels}"]
        # The memoryview's `tobytes` is used because numpy's own copies one byte at a time.
        data = pixels.reshape(len(pixels), -1).data.tobytes()
        source = simd.ImageData(pixels.shape[1], pixels.shape[0], kind, data)
        target = simd.ImageData(*size, kind)
        crop = simd.CropBox(box[0], box[1], box[2] - box[0], box[3] - box[1])
        options = simd.ResizeOptions(
            simd.ResizeAlg.convolution(simd.FilterType.bilinear), False, crop
        )
        _local.resizer.resize(source, target, options)
        return np.frombuffer(target.get_buffer(), np.uint8)

    def _with_pillow(self, pixels: NDArray[Any], box: Box, size: Size) -> NDArray[Any]:
        image, kernel = Image.fromarray(pixels), KERNELS[self.interpolation][1]
        if self.antialias:
            return np.asarray(image.resize(size, kernel, box))
        return np.asarray(image.transform(size, Image.Transform.EXTENT, box, kernel))


def nearest(pixels: NDArray[Any], box: Box, size: Size) -> NDArray[Any]:
    """Resize by taking the value under each new pixel's centre, so that a mask gains no class."""
    for axis, start, end, count in (0, box[1], box[3], size[1]), (1, box[0], box[2], size[0]):
        centres = start + (np.arange(count) + 0.5) * ((end - start) / count)
        pixels = pixels.take(centres.astype(np.intp), axis, mode="clip")
    return pixels
