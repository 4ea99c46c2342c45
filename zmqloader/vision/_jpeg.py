"""Parses a JPEG's header, and decodes as little of the file as a region needs.

A JPEG is coded in blocks, each of which depends on the one before it, except after a restart
marker. A tile is the run of blocks between two restart markers. If the tiles form a grid, those
that a region covers can be joined into a smaller JPEG, and only that is decoded.
"""

import re
import struct
from typing import NamedTuple, TypeAlias

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from zmqloader._store.images import LARGEST_IMAGE, decode_rgb, open_image, orientation_of
from zmqloader.vision._geometry import Region

Pixels: TypeAlias = NDArray[np.uint8]

_SEGMENT = struct.Struct(">HH")
_SIZE = struct.Struct(">HH")
_BASELINE, _EXTENDED, _PROGRESSIVE = 0xFFC0, 0xFFC1, 0xFFC2
_SCAN, _RESTART_INTERVAL, _METADATA = 0xFFDA, 0xFFDD, 0xFFE1
_FIRST_RESTART, _END = 0xD0, 0xD9
_END_MARKER = b"\xff\xd9"
# These match an orientation tag, in EXIF of either byte order or in XMP, unless it says "upright".
# They are separate patterns because one that starts with a literal is searched many times faster.
_MAY_BE_TURNED = [
    re.compile(rb"\x01\x12\0(?!\x03\0\0\0\x01\0\x01)"),
    re.compile(rb"\x12\x01[\x01-\x12]\0(?!\x01\0\0\0\x01\0)"),
    re.compile(rb"tiff:Orientation(?:=.|>)[2-8]"),
]


class Jpeg(NamedTuple):
    """A JPEG file's bytes, with what its header says about them."""

    data: bytes
    width: int
    height: int
    block_width: int  # A block is an MCU, the unit in which the file is coded.
    block_height: int
    one_scan: bool  # If True, each block is coded once, in reading order.
    interval: int  # the number of blocks between restart markers, or 0 if there are none
    size_at: int  # the offset of the height and width in the header
    scan_at: int  # the offset of the first block
    has_metadata: bool  # whether there is an APP1 segment, which holds EXIF or XMP

    @classmethod
    def parse(cls, data: bytes) -> "Jpeg | None":
        """Read the header. Return None for other formats and unusual JPEGs, which Pillow reads."""
        if not data.startswith(b"\xff\xd8"):
            return None
        position, frame, kind, interval, has_metadata = 2, 0, 0, 0, False
        try:
            while True:
                marker, length = _SEGMENT.unpack_from(data, position)
                if marker == _SCAN:
                    break
                if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                    frame, kind = position + 4, marker
                elif marker == _RESTART_INTERVAL:
                    interval = _SEGMENT.unpack_from(data, position + 2)[1]
                elif marker == _METADATA:
                    has_metadata = True
                elif not 0xFFC0 <= marker < 0xFFFF:
                    return None
                position += 2 + length
            height, width = _SIZE.unpack_from(data, frame + 1)
            channels, in_scan = data[frame + 5], data[position + 4]
            sampling = data[frame + 7 : frame + 7 + 3 * channels : 3] if channels > 1 else b"\x11"
            across, down = max(sampling) >> 4, max(both & 15 for both in sampling)
        except (struct.error, IndexError, ValueError):
            return None
        if not (
            frame and data[frame] == 8 and across * down and 0 < width * height <= LARGEST_IMAGE
        ):
            return None
        one_scan = kind != _PROGRESSIVE and in_scan == channels
        return cls(
            data, width, height, 8 * across, 8 * down, one_scan, interval, frame + 1,
            position + 2 + length, has_metadata,
        )  # fmt: skip

    @property
    def columns(self) -> int:
        """The image's width in blocks."""
        return -(-self.width // self.block_width)

    @property
    def rows(self) -> int:
        """The image's height in blocks."""
        return -(-self.height // self.block_height)

    def orientation(self) -> int:
        """Return the EXIF orientation. To save time, ask Pillow only if it may not be upright."""
        if self.has_metadata and any(p.search(self.data, 0, self.scan_at) for p in _MAY_BE_TURNED):
            with open_image(self.data) as image:
                return orientation_of(image)
        return 1

    def tile_ends(self) -> NDArray[np.intp] | None:
        """Return the offset of the marker after each tile, by row and column.

        Return None if the file is not tiled, or if its markers are not exactly the expected ones.
        """
        if not (self.one_scan and self.interval and self.columns % self.interval == 0):
            return None
        file, start = np.frombuffer(self.data, np.uint8), self.scan_at
        count = self.rows * self.columns // self.interval
        is_marker = file[start:-1] == 0xFF
        is_marker &= file[start + 1 :] != 0  # 0xFF followed by zero is data, and not a marker.
        ends: NDArray[np.intp] = (is_marker.nonzero()[0] + start)[:count]
        if file[1:].take(ends).tobytes() != _markers(count):
            return None
        return ends.reshape(self.rows, -1)

    def read(self, region: Region, shrink: int = 1, bgr: bool = False) -> Pixels:
        """Decode a region of the image as it is stored, ignoring its orientation.

        The image is decoded `shrink` times smaller, and `region` is in those smaller pixels.
        """
        left, top, right, bottom = region
        # Subsampled colour is interpolated from neighbouring pixels, so those are decoded too.
        margin_x, margin_y = self.block_width > 8, self.block_height > 8
        last_row = min(self.rows, -(-(bottom + margin_y) * shrink // self.block_height))
        ends = self.tile_ends()
        if ends is None:
            return self._decode_down_to(last_row, shrink, bgr)[top:bottom, left:right]
        tile_width = self.interval * self.block_width
        # libjpeg does not interpolate at all in an image that is only a few pixels wide.
        start = min((left - margin_x) * shrink, self.width - 16 * margin_x * shrink)
        first_column = max(0, start) // tile_width
        last_column = min(ends.shape[1], -(-(right + margin_x) * shrink // tile_width))
        first_row = max(0, (top - margin_y) * shrink) // self.block_height
        x, y = first_column * tile_width, first_row * self.block_height
        width = min(self.width, last_column * tile_width) - x
        height = min(self.height, last_row * self.block_height) - y
        partial_jpeg = self._join_tiles(ends, slice(first_row, last_row), first_column, last_column)
        _SIZE.pack_into(partial_jpeg, self.size_at, height, width)
        x, y = x // shrink, y // shrink
        pixels = _decode(partial_jpeg, width, height, shrink, bgr)
        return pixels[top - y : bottom - y, left - x : right - x]

    def decode(self) -> Pixels:
        """Decode the whole image as RGB, ignoring its orientation."""
        return _decode(self.data, self.width, self.height, 1, False)

    def _join_tiles(self, ends: NDArray[np.intp], rows: slice, first: int, last: int) -> bytearray:
        """Return a JPEG of the tiles in `rows`, from column `first` up to but excluding `last`.

        Its restart markers are renumbered from zero. The caller must correct the size in its
        header.
        """
        chosen = ends[rows, first:last]
        file = np.frombuffer(self.data, np.uint8).copy()
        file[chosen.ravel() + 1] = np.frombuffer(_markers(chosen.size), np.uint8)
        if first:
            before = ends[rows, first - 1].tolist()
        else:
            before = [self.scan_at - 2, *ends[:, -1].tolist()][rows]
        view, after = file.data, chosen[:, -1].tolist()
        strips = [view[start + 2 : end + 2] for start, end in zip(before, after, strict=True)]
        return bytearray().join([view[: self.scan_at], *strips])

    def _decode_down_to(self, rows: int, shrink: int, bgr: bool) -> Pixels:
        """Decode at least the top `rows` rows of blocks of a JPEG that is not tiled.

        Without tiles, only the rows below can be skipped. A smaller height in the header does that.
        """
        if rows < self.rows and self.one_scan and self.data.endswith(_END_MARKER):
            partial_jpeg, height = bytearray(self.data), rows * self.block_height
            _SIZE.pack_into(partial_jpeg, self.size_at, height, self.width)
            return _decode(partial_jpeg, self.width, height, shrink, bgr, cut_short=True)
        return _decode(self.data, self.width, self.height, shrink, bgr)


def _markers(count: int) -> bytes:
    """Return the second byte of the marker after each of `count` tiles.

    Restart markers cycle through 8 codes, and the last tile is followed by the end-of-image marker.
    """
    cycle = bytes(range(_FIRST_RESTART, _FIRST_RESTART + 8))
    return (cycle * (count // 8 + 1))[: count - 1] + bytes([_END])


def _decode(
    data: bytes | bytearray,
    width: int,
    height: int,
    shrink: int,
    bgr: bool,
    cut_short: bool = False,
) -> Pixels:
    """Decode with simplejpeg, or else with Pillow. Both use libjpeg-turbo, so their pixels agree.

    Pillow is slower, but it accepts CMYK and slightly damaged files. `cut_short` says that the
    header's height was reduced, so data left over at the end is no error.
    """
    smallest = (-(-height // shrink), -(-width // shrink)) if shrink > 1 else (0, 0)
    try:
        if simplejpeg.decode_jpeg_header(data)[2] in ("YCbCr", "Gray"):
            pixels: Pixels = simplejpeg.decode_jpeg(
                data, "BGR" if bgr else "RGB", False, False, *smallest, strict=not cut_short
            )
            return pixels
    except (ValueError, LookupError):
        pass
    return decode_rgb(bytes(data), exif=False, shrink=shrink)[:, :, :: -1 if bgr else 1]
