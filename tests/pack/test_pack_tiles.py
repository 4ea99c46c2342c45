"""These tests cover --tile, --max-side and --quality."""

import io
import random

import click
import numpy as np
import pytest
from packing import encoded, jpeg, npy, photo, turned
from PIL import Image
from support import assert_same, need

from zmqloader import StoreDataset, StoreError, pack, vision
from zmqloader.vision._jpeg import Jpeg


def files_in(store, field="image"):
    return [sample[field] for sample in StoreDataset(store, decoders={field: vision.Raw()})]


def is_tiled(data):
    parsed = Jpeg.parse(data)
    return parsed is not None and parsed.tile_ends() is not None


def test_tiling_changes_no_pixel_and_grows_no_file_by_three_percent(packer):
    need("jpegtran")
    files = {
        "a.jpg": jpeg(500, 375, subsampling=0, optimize=True),
        "b_prime_width.jpg": jpeg(375, 300, subsampling=0, optimize=True, quality=60),
        "c_turned.jpg": jpeg(320, 200, exif=turned(6)),
        "d_grey.jpg": encoded(photo(200, 100).convert("L"), "JPEG"),
        "e_cmyk.jpg": encoded(photo(200, 100).convert("CMYK"), "JPEG"),
        "f_progressive.jpg": jpeg(320, 200, quality=60, progressive=True),
        "g_flat.jpg": encoded(Image.new("RGB", (16, 2000)), "JPEG", optimize=True),
        "h.png": encoded(photo(50, 40)),
    }
    dataset = packer(files, "--tile")
    stored, crop = files_in(packer.store), vision.RandomResizedCrop(24, hflip=0.5)
    assert [is_tiled(data) for data in stored] == [True] * 6 + [False] * 2
    assert "Tiled 6 of 8 images" in packer.output
    assert stored[6:] == list(files.values())[6:]
    for index, (before, after) in enumerate(zip(files.values(), stored, strict=True)):
        assert len(after) < 1.03 * len(before)
        assert_same(dataset[index]["image"], vision.Decode()(before))
        for seed in range(10):
            assert_same(*(random.seed(seed) or crop(data) for data in (before, after)))
    packer((), "--tile", "--workers=1")
    assert files_in(packer.store) == stored


@pytest.mark.parametrize("script", ["exit 1", "cat", 'cat "$0.jpg"'])
def test_whatever_jpegtran_gets_wrong_is_not_stored(packer, tmp_path, monkeypatch, script):
    (tmp_path / "jpegtran").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "jpegtran").chmod(0o755)
    (tmp_path / "jpegtran.jpg").write_bytes(jpeg(64, 64, quality=50, restart_marker_blocks=1))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    packer({"a.jpg": jpeg(64, 64)}, "--tile")
    assert files_in(packer.store) == [jpeg(64, 64)]
    assert "Tiled 0 of 1" in packer.output


def test_only_lossless_tiling_needs_jpegtran(packer, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "libjpeg-turbo-progs" in packer.error({"a.jpg": jpeg(64, 64)}, "--tile")
    packer((), "--tile", "--quality=80")
    assert is_tiled(*files_in(packer.store))


def test_re_encoding_shrinks_but_never_enlarges(packer):
    files = {
        "a.jpg": jpeg(400, 300, exif=turned(6)),
        "b.png": encoded(photo(50, 40).convert("RGBA")),
        "c.tif": encoded(photo(300, 100).convert("L"), "TIFF", exif=turned(8)),
        "d.png": encoded(photo(900, 2)),
        "e.gif": encoded(photo(300, 100), "GIF"),
    }
    dataset = packer(files, "--max-side=200", "--quality=95")
    shapes = [sample["image"].shape[:2] for sample in dataset]
    assert shapes == [(200, 150), (40, 50), (200, 67), (1, 200), (67, 200)]
    stored = files_in(packer.store)
    assert all(map(is_tiled, stored))
    assert [Image.open(io.BytesIO(data)).mode for data in stored] == "RGB RGB L RGB RGB".split()
    for sample, original, shape in zip(dataset, files.values(), shapes, strict=True):
        expected = Image.fromarray(vision.Decode()(original)).resize(shape[::-1])
        assert np.abs(sample["image"] - np.float32(expected)).mean() < 12
    assert packer((), "--max-side=200", "--ignore-exif")[0]["image"].shape == (150, 200, 3)
    packer((), "--max-side=200", "--quality=30")
    assert len(files_in(packer.store)[0]) < len(stored[0]) / 2


@pytest.mark.parametrize("form", ["palette", "16 bits", "32 bits", "colour", "npy"])
def test_masks_shrink_with_their_images_and_keep_their_values(packer, form):
    ids = np.uint8([[0, 7, 255], [7, 255, 0]]).repeat(40, 0).repeat(40, 1)
    values = {"16 bits": ids * np.uint16(200), "32 bits": ids * np.int32(-70_000)}.get(form, ids)
    values = np.dstack([ids, ids, ~ids]) if form == "colour" else values
    image = Image.fromarray(values)
    if form == "palette":
        image.putpalette(bytes(768))
    name, content = "a.tif", encoded(image, "TIFF")
    if form == "npy":
        name, content = "a.npy", npy(values)
    (sample,) = packer({"images/a.jpg": jpeg(120, 80), f"masks/{name}": content}, "--max-side=60")
    assert sample["image"].shape == (40, 60, 3)
    assert_same(sample["mask"], values[::2, ::2])


def test_options_that_cannot_apply_are_refused(packer):
    assert "--tile does not apply" in packer.error(
        {"a.npy": npy(np.zeros((3, 2)))}, "--tile", "--layout=array-rows"
    )
    with pytest.raises(click.UsageError, match="--native"):
        packer((), "--native", "--max-side=9")


def test_from_python(tmp_path):
    need("jpegtran")
    samples, store = [{"image": jpeg(320, 200)}], tmp_path / "store"
    pack(samples, store, images=["image"], tile=True)
    assert is_tiled(*files_in(store))
    pack(samples, store, images=["image"], max_side=32, overwrite=True)
    assert StoreDataset(store)[0]["image"].shape == (20, 32, 3)
    with pytest.raises(ValueError, match="images="):
        pack(samples, store, tile=True, overwrite=True)
    with pytest.raises(StoreError, match="quality must be"):
        pack(samples, store, images=["image"], quality=0, overwrite=True)


def test_other_fields_of_an_images_size_shrink_or_are_named(tmp_path, caplog):
    ids = np.uint8([[0, 7, 9]]).repeat(40, 0).repeat(20, 1)
    palette = Image.fromarray(ids)
    palette.putpalette([0, 0, 0] * 7 + [200, 0, 0] * 3)
    sample = {"image": jpeg(60, 40), "mask": encoded(palette), "pil": palette}
    sample |= {"depth": np.float32(ids)[..., None], "stack": [ids, ids], "other": np.ones((4, 6))}
    pack([sample] * 2, tmp_path / "store", images=["image"], masks=["mask"], max_side=30)
    stored = StoreDataset(tmp_path / "store", decoders={"mask": vision.Decode(native=False)})[0]
    assert stored["mask"][0, 15].tolist() == [200, 0, 0]
    assert_same(np.asarray(stored["pil"]), ids[::2, ::2])
    assert (stored["depth"].shape, stored["stack"][0].shape) == ((20, 30, 1), (40, 60))
    assert caplog.messages == [
        "Warning: the field 'stack' has an image's size, but is not shrunk with it"
    ]
