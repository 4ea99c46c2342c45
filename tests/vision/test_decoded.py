"""A decoded store gives the pixels of the files, and a crop reads only some of them."""

import io
import os
import random

import numpy as np
import pytest
from packing import jpeg, write_files
from PIL import Image
from stores import verified
from support import assert_same, cli, cli_error

from zmqloader import StoreDataset, StoreError, ZmqLoader, pack, vision
from zmqloader._fetch.fetcher import Fetcher

FIELDS = {"fields": ["image", "mask", "name"], "images": ["image"], "masks": ["mask"]}


def png(pixels, orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x112] = orientation
    Image.fromarray(pixels).save(file, "PNG", exif=exif)
    return file.getvalue()


def sample(n, height, width, mask_type=np.uint8, orientation=1):
    rng = np.random.default_rng(n)
    image = rng.integers(0, 256, (height, width, 3), np.uint8)
    mask = rng.integers(0, 9, (height, width)).astype(mask_type)
    return png(image, orientation), png(mask, orientation), "x" * n


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoded")
    samples = [sample(0, 400, 300), sample(1, 20, 30), sample(2, 150, 200, np.uint16)]
    samples.append(sample(3, 300, 100, orientation=3))
    pack(samples, folder / "files", **FIELDS)
    pack(samples, folder / "decoded", decoded=True, **FIELDS)
    pack(samples, folder / "compressed", decoded=True, compress=True, **FIELDS)
    return folder / "files", folder / "decoded", folder / "compressed"


@pytest.mark.parametrize(
    "decoders",
    [
        None,
        {"image": vision.Decode(), "mask": vision.Decode()},
        {("image", "mask"): vision.RandomResizedCrop(24, hflip=0.5)},
        {("image", "mask"): vision.RandomCrop(40, 30, hflip=0.5)},
        {"mask": vision.CenterCrop(16, resize=20)},
    ],
)
def test_the_samples_are_those_of_the_files(stores, decoders):
    results = []
    for store in stores:
        random.seed(0)
        results.append([*StoreDataset(store, decoders=decoders)])
        assert all(one["image"].flags.writeable for one in results[-1])
    assert_same(results[1:], results[:1] * 2)


def test_a_decoder_of_the_users_gets_an_image_file(stores):
    dataset = StoreDataset(stores[1], decoders={"image": lambda data: Image.open(io.BytesIO(data))})
    assert_same(np.asarray(dataset[3]["image"]), StoreDataset(stores[0])[3]["image"])
    assert verified(stores[1]).content_id == verified(stores[2]).content_id


@pytest.mark.parametrize(
    "decoders",
    [
        {"image": vision.Decode(native=True)},
        {"image": vision.Decode(exif=False)},
        {"mask": vision.Decode(native=False)},
        {"image": vision.CenterCrop(4, masks=(0,))},
    ],
)
def test_a_decoder_that_needs_the_original_file_is_refused(stores, tmp_path, decoders):
    pack([sample(0, 8, 8)], tmp_path / "small", decoded=True, **FIELDS)
    for store in stores[1], tmp_path / "small":
        dataset = StoreDataset(store, fields=list(decoders), decoders=decoders)
        with pytest.raises(ValueError, match="packed with --decoded"):
            next(iter(ZmqLoader(dataset)))


def test_a_crop_reads_and_checks_only_its_rows(tmp_path, monkeypatch):
    pack([sample(0, 1000, 300)], store := tmp_path / "store", decoded=True, **FIELDS)
    whole = StoreDataset(store)[0]["image"]
    dataset = StoreDataset(store, fields=["image"], decoders={"image": vision.CenterCrop(10)})
    sizes, read = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: sizes.append(args[1]) or read(*args))
    assert_same(dataset[0][0], whole[495:505, 145:155])
    assert sum(sizes) < whole.size / 16
    for row, is_needed in (900, False), (500, True):
        data = (store / "data.mdb").read_bytes()
        (store / "data.mdb").write_bytes(data.replace(whole[row].tobytes(), bytes(900)))
        if is_needed:
            with pytest.raises(StoreError, match="record 0 fails its checksum"):
                dataset[0]
        else:
            assert_same(dataset[0][0], whole[495:505, 145:155])
        assert "record 0 fails" in cli_error("verify", store)


@pytest.mark.parametrize("compress", [False, True])
def test_small_images_make_whole_batches(tmp_path, monkeypatch, compress):
    samples = [sample(n % 2, 8, 8) for n in range(20)]
    samples = [(image, mask, 0) for image, mask, _ in samples]
    pack(samples, tmp_path / "files", **FIELDS)
    pack(samples, tmp_path / "decoded", decoded=True, compress=compress, **FIELDS)

    def batches(name):
        decoders = {"image": vision.RandomCrop(8, 2, hflip=0.5), "mask": vision.Decode()}
        random.seed(0)
        return list(
            ZmqLoader(StoreDataset(tmp_path / name, decoders=decoders), 8, seeding="worker")
        )

    expected = batches("files")
    monkeypatch.delattr(Fetcher, "_load_each")
    assert_same(batches("decoded"), expected)


def test_the_command(tmp_path):
    write_files(tmp_path, {f"photos/{n}/0.jpg": jpeg(160, 120, n) for n in range(2)})
    arguments = "pack", tmp_path / "photos", tmp_path / "store", "--decoded"
    assert "neither tile nor quality" in cli_error(*arguments, "--quality", "90")
    assert "Decoded 2 of 2 images" in cli(*arguments, "--max-side", "80").stdout
    assert StoreDataset(tmp_path / "store")[1]["image"].shape == (60, 80, 3)
    assert (
        "uint8 [60, 80, 3]"
        in cli("info", tmp_path / "store", "--preview", tmp_path / "p.png").stdout
    )
