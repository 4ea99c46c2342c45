"""Decoding a region of a JPEG gives the same pixels as decoding all of it and then cropping."""

import io
import subprocess

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import encoded, jpeg, photo, turned
from PIL import Image, ImageOps
from support import need

from zmqloader import vision
from zmqloader._store.images import open_image, orientation_of
from zmqloader.vision import _jpeg
from zmqloader.vision._crops import _window_at
from zmqloader.vision._jpeg import Jpeg

SAMPLINGS = "444", "422", "420", "440", "411", "grey", "cmyk"


def plain_jpeg(width, height, sampling, orientation=1, progressive=False):
    image = photo(width, height)
    if sampling in ("grey", "cmyk"):
        image = image.convert("L" if sampling == "grey" else "CMYK")
        data = encoded(image, "JPEG", quality=90, subsampling=2, progressive=progressive)
    else:
        factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
        options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor]
        options += [cv2.IMWRITE_JPEG_PROGRESSIVE, int(progressive)]
        data = cv2.imencode(".jpg", np.asarray(image), options)[1].tobytes()
    return with_segment(data, turned(orientation).tobytes())


def with_segment(data, content):
    return data[:2] + b"\xff\xe1" + (len(content) + 2).to_bytes(2, "big") + content + data[2:]


def with_markers(data, blocks):
    need("jpegtran")
    command = ["jpegtran", "-copy", "all", "-optimize", "-restart", f"{blocks}B"]
    return subprocess.run(command, input=data, capture_output=True, check=True, timeout=60).stdout


def tile(draw, data):
    columns = Jpeg.parse(data).columns
    blocks = draw(st.sampled_from([n for n in range(1, columns + 1) if columns % n == 0]))
    tiled = with_markers(data, blocks)
    assert Jpeg.parse(tiled).tile_ends() is not None
    return tiled


def region_in(draw, width, height):
    left, top = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1))
    return left, top, draw(st.integers(left + 1, width)), draw(st.integers(top + 1, height))


def upright(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


class FixedCrop(vision.RandomCrop):
    def __init__(self, region, flip):
        left, top, right, bottom = self.region = region
        super().__init__((bottom - top, right - left), hflip=float(flip))

    def _choose(self, *whole):
        return _window_at(self.region[:2], self._size, whole, whole)


sides = st.integers(1, 150)


@settings(max_examples=400)
@given(sides, sides, st.sampled_from(SAMPLINGS), st.integers(1, 8), st.booleans(), st.data())
def test_any_crop_equals_that_crop_of_the_full_decode(
    width, height, sampling, orientation, progressive, data
):
    plain = plain_jpeg(width, height, sampling, orientation, progressive)
    tiled, whole = tile(data.draw, plain), upright(plain)
    for file in plain, tiled:
        np.testing.assert_array_equal(vision.Decode()(file), whole)
    for _ in range(4):
        left, top, right, bottom = region = region_in(data.draw, *whole.shape[1::-1])
        flip = data.draw(st.booleans())
        expected = whole[top:bottom, left:right][:, :: -1 if flip else 1]
        for file in plain, tiled:
            np.testing.assert_array_equal(FixedCrop(region, flip)(file), expected)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("width", range(64, 71))
def test_each_column_next_to_a_narrow_last_tile(sampling, width):
    plain = plain_jpeg(width, 34, sampling)
    tiled, whole = Jpeg.parse(with_markers(plain, 1)), upright(plain)
    for x in range(width):
        for y in 15, 16, 33:
            assert (tiled.read((x, y, x + 1, y + 1))[0, 0] == whole[y, x]).all()


@settings(max_examples=150)
@given(
    st.integers(128, 300), st.integers(128, 300), st.sampled_from(SAMPLINGS),
    st.sampled_from([2, 4, 8]), st.data(),
)  # fmt: skip
def test_so_does_a_crop_at_a_smaller_scale(width, height, sampling, shrink, data):
    plain = plain_jpeg(width, height, sampling)
    image = Image.open(io.BytesIO(plain))
    image.draft(None, (width // shrink, height // shrink))
    whole, least = np.asarray(image.convert("RGB")), 16 // shrink
    assert whole.shape[1] == -(-width // shrink)
    for file in plain, tile(data.draw, plain):
        for _ in range(4):
            left, top, right, bottom = region_in(
                data.draw, image.width - least, image.height - least
            )
            region = left, top, right + least, bottom + least
            expected = whole[top : bottom + least, left : right + least]
            np.testing.assert_array_equal(Jpeg.parse(file).read(region, shrink), expected)


def test_only_the_tiles_under_a_crop_are_decoded(monkeypatch):
    decoded, decode = [], _jpeg._decode
    monkeypatch.setattr(_jpeg, "_decode", lambda *a, **k: decoded.append(a[1:4]) or decode(*a, **k))
    plain = plain_jpeg(640, 480, "420")
    tiled = with_markers(plain, 2)
    FixedCrop((100, 100, 150, 140), False)(tiled)
    FixedCrop((100, 100, 150, 140), False)(plain)
    vision.CenterCrop(60, resize=60)(tiled)
    assert decoded == [(64, 48, 1), (640, 144, 1), (512, 480, 4)]


@pytest.mark.parametrize("damage", ["not a grid", "renumbered", "padded", "trailer"])
def test_other_restart_markers_do_not_mislead(damage):
    plain = plain_jpeg(80, 64, "444")
    data = with_markers(plain, 3 if damage == "not a grid" else 2)
    head, scan = data[: (at := Jpeg.parse(data).scan_at)], data[at:]
    if damage == "renumbered":
        data = head + scan.replace(b"\xff\xd3", b"\xff\xd5", 1)
    elif damage == "padded":
        data = head + scan.replace(b"\xff\xd3", b"\xff\xff\xd3")
    elif damage == "trailer":
        data += data
    crop = FixedCrop((30, 5, 70, 60), False)(data)
    np.testing.assert_array_equal(crop, upright(data)[5:60, 30:70])


@pytest.mark.parametrize("blocks", [0, 2])
def test_a_truncated_file_is_an_error(blocks):
    data = with_markers(jpeg(64, 64), blocks)
    for decoder in vision.Decode(), vision.CenterCrop(8):
        with pytest.raises(OSError, match="truncated"):
            decoder(data[: len(data) // 2])


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(2, 700), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_header_gives_pixels_or_pillows_error(changes):
    data = bytearray(jpeg(48, 32, restart_marker_blocks=1))
    for position, byte in changes:
        data[position] = byte
    try:
        assert vision.CenterCrop(8, resize=9)(bytes(data)).shape == (8, 8, 3)
    except (OSError, Image.DecompressionBombError):
        with pytest.raises((OSError, Image.DecompressionBombError)):
            open_image(bytes(data)).load()


def exif(order, kind, value):
    def number(n, size):
        return n.to_bytes(size, order)

    size = 2 if kind == 3 else 4
    entry = number(0x112, 2) + number(kind, 2) + number(1, 4) + number(value, size).ljust(4, b"\0")
    start = b"MM" if order == "big" else b"II"
    return b"Exif\0\0" + start + number(42, 2) + number(8, 4) + number(1, 2) + entry + bytes(4)


@pytest.mark.parametrize("value", [0, 1, 2, 6, 8, 9])
def test_the_orientation_is_pillows(value):
    xmp = b"http://ns.adobe.com/xap/1.0/\0"
    segments = [exif(order, kind, value) for order in ("big", "little") for kind in (3, 4)]
    segments += [xmp + b'tiff:Orientation="%d"' % value, xmp + b"<tiff:Orientation>%d<" % value]
    for segment in segments:
        data = with_segment(jpeg(8, 8), segment)
        assert Jpeg.parse(data).orientation() == orientation_of(open_image(data))
