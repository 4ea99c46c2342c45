"""Decodes the bytes of an image file with Pillow.

Packing, the decoders and the preview all use these functions, so that they agree on which way up an
image is.
"""

import io
import re
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

LARGEST_IMAGE = 178_956_970  # in pixels. Pillow refuses larger images.
ORIENTATION = 0x0112  # the number of the EXIF tag
_UPRIGHT_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # Each of the others is its own inverse.
# Pillow knows more formats, but it runs other programs to read some of them.
_FORMATS = "JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"
_16_BIT_COLOUR = re.compile(r"(RGB|RGBA|RGBX|CMYK);16([BLN])")
# Pillow multiplies 2-bit and 4-bit grey values by these, to fill 8 bits.
_LOW_DEPTH_GREY_FACTORS = {"L;2": 85, "L;4": 17}


ImageKind: TypeAlias = Literal["image", "mask", "native"]


class StoredFile(bytes):
    """An image file's bytes, with a note of how the store says to decode them.

    A decoder gets this in place of plain bytes unless the image is to be read as upright RGB.
    """

    kind: ImageKind
    exif: bool


def open_image(data: bytes) -> Image.Image:
    """Read an image's header, but not its pixels. Refuse unlisted formats and huge images."""
    if "WEBP" not in Image.OPEN:
        Image.init()
    image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    if image.width * image.height > LARGEST_IMAGE:
        raise Image.DecompressionBombError(f"it has over {LARGEST_IMAGE:,} pixels")
    return image


def orientation_of(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 (upright) if the tag is absent or damaged."""
    try:
        value = image.getexif().get(ORIENTATION)
        return int(value) if value in _UPRIGHT_TRANSPOSES else 1
    except Exception:
        return 1


def sizes_of(data: bytes) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the image's (width, height) as it is stored, and then as it is when upright."""
    with open_image(data) as image:
        size = image.size
        other = size[::-1] if orientation_of(image) > 4 else size
        # For a TIFF, the size that Pillow reports is already the upright one.
        return (other, size) if image.format == "TIFF" else (size, other)


def has_fixed_range(image: Image.Image) -> bool:
    """Return True if the pixels have a known range, and so can be converted to 8 bits.

    Pillow's mode "I" usually means 32-bit integers, but for PNG and PPM files it means 16-bit grey.
    """
    return image.mode != "F" and (image.mode != "I" or image.format in ("PNG", "PPM"))


def decode_rgb(data: bytes, exif: bool = True, shrink: int = 1) -> NDArray[np.uint8]:
    """Return the image as RGB, in an HWC array. `exif` says whether to turn it upright.

    For a JPEG, `shrink` may be 2, 4 or 8, to decode it that many times smaller.
    """
    with open_image(data) as opened:
        if shrink > 1:
            opened.draft(None, (opened.width // shrink, opened.height // shrink))
        if not has_fixed_range(opened):
            raise ValueError(
                "32-bit and signed pixels have no fixed range to map to RGB. "
                "Read them with vision.Decode(native=True)."
            )
        image = _oriented(opened, exif)
        if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white.
            grey = (np.asarray(image) >> 8).astype(np.uint8)
            return np.repeat(grey[:, :, None], 3, axis=2)
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def decode_native(data: bytes, exif: bool = True) -> NDArray[Any]:
    """Return the values that the file holds, undoing the conversions that Pillow makes.

    The array is HW for one channel, and otherwise HWC. A palette image gives its indices.
    """
    with open_image(data) as image:
        raw_mode = _raw_mode_of(image)
        if raw_mode == "LA;16B":
            # A pixel has 4 bytes, as in 8-bit RGBA. Read as RGBA, it loses none of them.
            _set_raw_mode(image, "RGBA")
            return np.array(_oriented(image, exif)).view(">u2").astype(np.uint16)
        fixed, largest = has_fixed_range(image), _pnm_maxval(image)
        pixels = np.array(_oriented(image, exif))
    if match := _16_BIT_COLOUR.fullmatch(raw_mode):
        # Pillow keeps only the high bytes. With the opposite byte order, it keeps the low ones.
        with open_image(data) as image:
            _set_raw_mode(image, f"{match[1]};16{'L' if match[2] == 'B' else 'B'}")
            pixels = pixels.astype(np.uint16) << 8 | np.asarray(_oriented(image, exif))
    elif pixels.dtype == bool:
        pixels = np.minimum(pixels.view(np.uint8), 1)
    elif pixels.dtype == np.int32 and (fixed or raw_mode in ("I;16S", "I;16BS")):
        pixels = pixels.astype(np.uint16 if fixed else np.int16)
    elif raw_mode in _LOW_DEPTH_GREY_FACTORS:
        pixels //= _LOW_DEPTH_GREY_FACTORS[raw_mode]
    if largest and largest < np.iinfo(pixels.dtype).max:
        pixels = np.rint(pixels * (largest / np.iinfo(pixels.dtype).max)).astype(pixels.dtype)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _oriented(image: Image.Image, exif: bool) -> Image.Image:
    """Load the pixels, and return them upright if `exif` is True, or else as they are stored."""
    if image.format == "TIFF":  # Pillow turns a TIFF upright by itself while it loads.
        orientation = 1 if exif else orientation_of(image)
        orientation = _INVERSE_ORIENTATIONS.get(orientation, orientation)
        image.load()
    else:
        image.load()
        orientation = orientation_of(image) if exif else 1
    return image if orientation == 1 else image.transpose(_UPRIGHT_TRANSPOSES[orientation])


def _pnm_maxval(image: Any) -> int | None:
    """Return the largest value that a PNM file declares, if Pillow stretches its values."""
    if (
        image.format == "PPM"
        and image.mode not in ("1", "F")
        and image.tile[0][0].startswith("ppm")
    ):
        return int(image.tile[0][3][-1])
    return None


def _raw_mode_of(image: Any) -> str:
    """Return Pillow's name for how a PNG's or TIFF's bytes form pixels, or "" for other files."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0][3]
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _set_raw_mode(image: Any, raw_mode: str) -> None:
    """Make Pillow interpret the file's bytes in another way. Call this before it loads them."""
    for position, tile in enumerate(image.tile):
        fields = *tile[:3], raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:])
        image.tile[position] = getattr(tile, "_make", tuple)(fields)
