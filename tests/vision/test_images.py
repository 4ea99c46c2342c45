"""Checks the decoding of whole images against pixels whose values are known."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from packing import encoded, turned
from PIL import Image
from support import assert_same

from zmqloader.vision import Decode

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (4, 6, 3), np.uint8)
WIDE = RNG.integers(0, 65536, (4, 6, 4), np.uint16)
rgb, native = Decode(), Decode(native=True)


def raw_png(rows, width, depth, colour_type):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, len(rows), depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("mode", "form", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}), ("CMYK", "JPEG", {}), ("CMYK", "TIFF", {}),
        ("RGBA", "PNG", {}), ("P", "PNG", {"transparency": 0}), ("P", "GIF", {}),
        ("RGB", "WEBP", {"lossless": True}), ("RGB", "BMP", {}), ("L", "JPEG", {}),
        ("LA", "PNG", {}),
    ],
)  # fmt: skip
def test_every_mode_gives_rgb(mode, form, options):
    colour = (102, 102, 102) if mode.startswith("L") else (204, 51, 102)
    pixels = rgb(encoded(Image.new("RGB", (8, 8), colour).convert(mode), form, **options))
    assert (pixels.dtype, pixels.shape, pixels.flags.writeable) == (np.uint8, (8, 8, 3), True)
    assert abs(pixels.astype(int) - colour).max() <= 2


@pytest.mark.parametrize(("channels", "colour_type"), [(1, 0), (2, 4), (3, 2), (4, 6)])
def test_a_16_bit_png_is_never_clipped_and_natively_whole(channels, colour_type):
    values = WIDE[:, :, :channels]
    data = raw_png([row.astype(">u2").tobytes() for row in values], 6, 16, colour_type)
    assert_same(native(data), values[:, :, 0] if channels == 1 else values)
    assert_same(rgb(data), (values[:, :, [0, 1, 2] if channels > 2 else [0] * 3] >> 8).astype("u1"))


@pytest.mark.parametrize(("suffix", "channels"), [(".tif", 1), (".tif", 3), (".pgm", 1)])
def test_other_16_bit_formats(suffix, channels):
    values = WIDE[:, :, :channels]
    data = cv2.imencode(suffix, values[:, :, ::-1])[1].tobytes()
    assert_same(native(data), values.squeeze())
    assert_same(rgb(data), np.broadcast_to(values >> 8, (4, 6, 3)).astype(np.uint8))


@pytest.mark.parametrize(("depth", "row"), [(1, b"\x50"), (2, b"\x11"), (4, b"\x01\x01")])
def test_ids_of_few_bits_are_not_scaled(depth, row):
    assert_same(native(raw_png([row], 4, depth, 0)), np.array([[0, 1, 0, 1]], np.uint8))


def test_a_pgms_values_are_not_stretched():
    assert_same(native(b"P5 2 1 20 \3\x14"), np.array([[3, 20]], np.uint8))
    assert_same(native(b"P5 1 1 4095 \3\xe8"), np.array([[1000]], np.uint16))


UPRIGHT = {
    0: RGB, 1: RGB, 2: RGB[:, ::-1], 3: RGB[::-1, ::-1], 4: RGB[::-1], 5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB, -1), 7: RGB[::-1, ::-1].swapaxes(0, 1), 8: np.rot90(RGB), 9: RGB,
}  # fmt: skip


@pytest.mark.parametrize("form", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("is_native", [False, True])
def test_orientation_is_applied_or_ignored_alike_on_every_path(form, is_native):
    for orientation, upright in UPRIGHT.items():
        data = encoded(RGB, form, exif=turned(orientation), lossless=True)
        assert_same(Decode(native=is_native)(data), upright)
        assert_same(Decode(native=is_native, exif=False)(data), RGB)


def test_a_jpeg_is_turned_and_damaged_exif_is_harmless():
    plain = rgb(encoded(RGB, "JPEG"))
    assert_same(rgb(encoded(RGB, "JPEG", exif=turned(6))), np.rot90(plain, -1))
    assert_same(rgb(encoded(RGB, "JPEG", exif=b"Exif\0\0nonsense")), plain)
