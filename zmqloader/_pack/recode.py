"""This module applies --tile, --max-side, --quality and --decoded to the images of each sample.

Tiling makes a JPEG a grid of tiles that can be decoded alone, by putting a restart marker after
each tile. A crop then needs only the tiles that it touches.
"""

import io
import logging
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zmqloader._base.errors import StoreError
from zmqloader._pack.source import BadFile
from zmqloader._store.images import (
    ORIENTATION,
    decode_native,
    decode_rgb,
    open_image,
    orientation_of,
    sizes_of,
)
from zmqloader._store.pixel_files import to_pixel_file
from zmqloader._store.values import EncodedImage
from zmqloader.vision._decode import decode_image
from zmqloader.vision._geometry import Size
from zmqloader.vision._jpeg import Jpeg
from zmqloader.vision._resize import nearest

logger = logging.getLogger("zmqloader")

DEFAULT_QUALITY = 90
LONGEST_JPEG_SIDE = 65_500
MOST_GROWTH = 0.029  # the fraction by which lossless tiling may enlarge a file
_NARROWEST_TILE = 24  # in pixels; narrower tiles need more markers, which slow the decoder
_FEWEST_MARKER_BYTES = 3
_COUNTED = "images", "recoded images", "bytes before", "bytes after"


class Recoder:
    """A Recoder tiles, shrinks, re-encodes or decodes a sample's images, on any thread.

    The caller keeps the counts for the summary, as it may not write every sample that it loads.
    """

    def __init__(
        self, tile: bool, max_side: int | None, quality: int | None, decoded: bool = False
    ) -> None:
        for name, value, most in (
            ("max_side", max_side, LONGEST_JPEG_SIDE),
            ("quality", quality, 100),
        ):
            if value is not None and not (
                np.issubdtype(type(value), np.integer) and 1 <= value <= most
            ):
                raise StoreError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
        if decoded and (tile or quality):
            raise StoreError("decoded images are no JPEGs, so they take neither tile nor quality")
        self._max_side, self._decoded = max_side, decoded
        self._quality = int(quality or DEFAULT_QUALITY) if quality or max_side else None
        self.jpegtran = find_jpegtran() if tile and not self._quality else None
        self._warned_fields: dict[str, object] = {}

    def __call__(self, sample: Mapping[str, Any], counts: dict[str, int]) -> Mapping[str, Any]:
        """Return the changed sample, and add what was done to `counts`."""
        if not (self._quality or self.jpegtran or self._decoded):
            return sample
        changed, shrunk = dict(sample), set()
        for name, value in sample.items():
            if isinstance(value, EncodedImage):
                changed[name] = self._recode(value, counts)
                if (
                    self._max_side
                    and max(size := sizes_of(value.data)[value.exif]) > self._max_side
                ):
                    shrunk.add(size)
        for name, value in sample.items() if shrunk else ():
            if not isinstance(value, EncodedImage):
                changed[name] = self._shrink_with_image(name, value, shrunk)
        return changed

    def summary(self, counts: Counter[str]) -> list[str]:
        """Return the lines that tell the user what was done to the images."""
        if not (self._quality or self.jpegtran or self._decoded):
            return []
        count, done, before, after = (counts[name] for name in _COUNTED)
        if not count:
            return ["Warning: there was no image to tile, re-encode or decode"]
        growth = f"The images' size changed by {after / before - 1:+.1%}"
        unscaled = ["Any coordinates in pixels were not scaled"] * bool(self._max_side)
        if self._decoded:
            others = f"{count - done:,} stay in their files, as they are not 8-bit grey or RGB"
            line = f"Decoded {done:,} of {count:,} images. {growth}"
            return [line, *[others] * (done < count), *unscaled]
        if self._quality:
            line = f"Re-encoded {done:,} image(s) at quality {self._quality}, tiled. {growth}"
            return [line, *unscaled]
        others = f"{count - done:,} are stored as they were: not JPEG, damaged, or would grow by 3%"
        return [f"Tiled {done:,} of {count:,} images. {growth}", *[others] * (done < count)]

    def _shrink_with_image(self, name: str, value: Any, shrunk: set[Size]) -> Any:
        """Shrink a value that has one number for each pixel of an image that was shrunk.

        `shrunk` has those images' old sizes. Any other value of such a size gets a warning.
        """
        if isinstance(value, Image.Image) and value.size in shrunk and len(value.getbands()) == 1:
            return value.resize(self._fitted(value.size), Image.Resampling.NEAREST)
        shape = _shape_of(value)
        if isinstance(value, np.ndarray) and shape[1::-1] in shrunk and shape[2:] in ((), (1,)):
            return self._shrink_mask(value)
        if any(pair[::-1] in shrunk for pair in pairwise(shape)):
            mark = object()
            if self._warned_fields.setdefault(name, mark) is mark:  # only one thread gets its own
                logger.warning(
                    "Warning: the field %r has an image's size, but is not shrunk with it", name
                )
        return value

    def _recode(self, image: EncodedImage, counts: dict[str, int]) -> EncodedImage:
        if image.kind == "mask" and self._max_side:
            image = self._shrink_mask_file(image)
        if self._decoded:
            data = self._decode(image)
        elif image.kind == "mask":
            return image
        elif self.jpegtran is None:
            data = self._encode(image.data)
        else:
            jpeg = Jpeg.parse(image.data)
            data = tile_losslessly(jpeg, self.jpegtran) if jpeg else None
        amounts = 1, bool(data), len(image.data), len(data or image.data)
        for name, amount in zip(_COUNTED, amounts, strict=True):
            counts[name] = counts.get(name, 0) + amount
        return image._replace(data=data or image.data)

    def _decode(self, image: EncodedImage) -> bytes | None:
        """Return the pixels that a reader would get as a file, or None if that cannot hold them."""
        pixels = decode_image(image)
        if (
            image.kind == "image"
            and (size := self._fitted(pixels.shape[1::-1])) != pixels.shape[1::-1]
        ):
            pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
        return to_pixel_file(pixels)

    def _encode(self, data: bytes) -> bytes:
        """Return the image as a new tiled JPEG that fits --max-side."""
        with open_image(data) as original:
            is_grey, exif = Image.getmodebase(original.mode) == "L", _orientation_tag(original)
        image = Image.fromarray(decode_rgb(data, exif=False))
        image = image.getchannel(0) if is_grey else image
        image = image.resize(self._fitted(image.size), Image.Resampling.BICUBIC)
        if max(image.size) > LONGEST_JPEG_SIDE:
            raise BadFile(f"a JPEG's side is at most {LONGEST_JPEG_SIDE:,} pixels. See --max-side.")
        return encode_tiled(image, self._quality or DEFAULT_QUALITY, exif)

    def _shrink_mask_file(self, mask: EncodedImage) -> EncodedImage:
        """Shrink a mask without blending its values, and save it in a lossless format."""
        with open_image(mask.data) as original:
            if self._fitted(original.size) == original.size:
                return mask
            exif = _orientation_tag(original)
            palette = original.getpalette() if original.mode == "P" else None
        values, output = self._shrink_mask(decode_native(mask.data, exif=False)), io.BytesIO()
        try:
            image = Image.fromarray(values)
        except TypeError:
            raise BadFile(f"a mask of {values.dtype} colours cannot be resized") from None
        if palette:  # pad it, or Pillow would save too few bits of each index
            image.putpalette(palette + [0] * (768 - len(palette)))
        as_png = values.dtype.kind == "u" and values.itemsize <= 2
        image.save(output, "PNG" if as_png else "TIFF", exif=exif)
        return mask._replace(data=output.getvalue())

    def _shrink_mask(self, values: NDArray[Any]) -> NDArray[Any]:
        size = values.shape[1], values.shape[0]
        return nearest(values, (0, 0, *size), self._fitted(size))

    def _fitted(self, size: Size) -> Size:
        """Return the size scaled down, if need be, to fit --max-side."""
        scale = min(1, (self._max_side or max(size)) / max(size))
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _orientation_tag(image: Image.Image) -> bytes:
    """Return EXIF data that holds only the image's orientation.

    The pixels are not turned upright, so that a reader can still ignore the orientation.
    """
    if (orientation := orientation_of(image)) == 1:
        return b""
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif.tobytes()


def _shape_of(value: Any) -> tuple[Any, ...]:
    """Return the shape of an array, a PIL image or nested lists, and () for anything else."""
    if isinstance(value, list | tuple) and value:
        return len(value), *_shape_of(value[0])
    return (
        value.size[::-1] if isinstance(value, Image.Image) else tuple(getattr(value, "shape", ()))
    )


def find_jpegtran() -> str:
    if path := shutil.which("jpegtran"):
        return path
    raise StoreError(
        "tiling needs the program jpegtran, which is not on the PATH. Get it with "
        "`apt install libjpeg-turbo-progs`, `conda install -c conda-forge libjpeg-turbo` or "
        "`brew install jpeg-turbo`. Or re-encode with --quality, which needs no other program."
    )


def tile_losslessly(jpeg: Jpeg, jpegtran: str) -> bytes | None:
    """Return the JPEG tiled, or None if that would change a pixel or grow the file too much."""
    limit, smallest = len(jpeg.data) * (1 + MOST_GROWTH), 0.0
    for interval in _restart_intervals(jpeg.columns, jpeg.block_width):
        markers = jpeg.rows * jpeg.columns // interval
        if smallest + markers * _FEWEST_MARKER_BYTES > limit:  # it cannot fit, so do not try
            continue
        command = [jpegtran, "-copy", "all", "-optimize", "-restart", f"{interval}B"]
        try:
            data = subprocess.run(command, input=jpeg.data, capture_output=True).stdout
        except OSError as error:
            raise StoreError(f"cannot run {jpegtran}: {error.strerror}") from None
        tiled = Jpeg.parse(data)
        if tiled is None or tiled.tile_ends() is None:
            return None
        if len(data) <= limit:
            return data if _have_same_pixels(jpeg, tiled) else None
        smallest = len(data) - markers * 2 * _FEWEST_MARKER_BYTES
    return None


def encode_tiled(image: Image.Image, quality: int, exif: bytes) -> bytes:
    """Encode the image as a JPEG with the tile width that is best for decoding."""
    block = 8 if image.mode == "L" else 16
    intervals = list(_restart_intervals(-(-image.width // block), block))
    output = io.BytesIO()
    image.save(
        output,
        "JPEG",
        quality=quality,
        subsampling="4:4:4" if image.mode == "L" else "4:2:0",
        optimize=True,
        restart_marker_blocks=intervals[0],
        exif=exif,
    )
    return output.getvalue()


def _restart_intervals(columns: int, block_width: int) -> Iterator[int]:
    """Yield the numbers of blocks that a tile can have, the best for decoding first.

    Each divides the number of columns, so that the tiles line up from row to row.
    """
    divisors = [blocks for blocks in range(1, columns + 1) if columns % blocks == 0]
    # Narrow tiles have more markers, and wide ones more pixels outside the crop.
    yield from sorted(
        divisors, key=lambda n: n * block_width + _NARROWEST_TILE**2 / (n * block_width)
    )


def _have_same_pixels(jpeg: Jpeg, tiled: Jpeg) -> bool:
    before, after = decode_native(jpeg.data), decode_native(tiled.data)
    return before.shape == after.shape and bool((before == after).all())
