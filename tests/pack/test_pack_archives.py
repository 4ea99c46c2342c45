"""These tests pack zip files, tar files and LMDBs, and compare them with their extracted files."""

import zipfile

import numpy as np
import pytest
from packing import (
    coco,
    hdf5,
    npy,
    parquet,
    png,
    shades,
    sources,
    tar,
    write_files,
    write_lmdb,
    zipped,
)  # fmt: skip
from recordings import frame_files, sound

CONTENTS = {
    "classes": {"été/0.png": png(0), "b/1.png": png(1), "b/deep/2": png(2), "b/.DS_Store": b""},
    "masks": {"images/0.png": png(0), "masks/0.npy": npy(np.zeros((4, 6), np.uint8))},
    "yolo": {"images/0.png": png(), "labels/0.txt": b"0 .5 .5 1 1", "data.yaml": b"names: [x]"},
    "table": {"0.png": png(0), "1.png": png(1), "t.csv": b"file,label\n1.png,a\n0.png,b\n"},
    "coco": {"images/0.png": png(0, (32, 24)), "a.json": coco(["0.png"], []).encode()},
    "sounds": {"a/0.wav": sound(), "b/1.wav": sound(seed=1)},
    "clips": frame_files("clip1", ["1.png", "2.png"]) | frame_files("clip2", ["1.png", "2.png"], 1),
    "cats and dogs": {f"{pet}.{n}.png": png(n) for pet in ("cat", "dog") for n in range(2)},
}
ONLY_ZIPPED = {
    "arrays": {"x.npy": npy(np.arange(6).reshape(3, 2).T), "y.npy": npy(np.arange(2))},
    "parquet": {"0.parquet": parquet({"n": [1, 2]})},
    "hdf5": {"0.h5": hdf5({"x": [1, 2]})},
    "shards": {"0.tar": tar({"0.png": png(), "0.cls": b"1"})},
}
PACKERS = {"in.zip": zipped, "in.tar": tar, "in.tar.gz": lambda files: tar(files, "gz")}


@pytest.mark.parametrize(
    ("name", "archive"),
    [(name, archive) for name in CONTENTS for archive in PACKERS]
    + [(n, "in.zip") for n in ONLY_ZIPPED],
)
@pytest.mark.parametrize("top", ["", "download/"])
def test_an_archive_gives_the_store_of_its_extracted_files(packer, name, archive, top):
    files = (CONTENTS | ONLY_ZIPPED)[name]
    write_files(packer.source / "extracted", files)
    expected = packer(source="extracted")._manifest.content_id
    packed = PACKERS[archive]({top + name: data for name, data in files.items()})
    assert packer({archive: packed}, "--workers=2", source=archive)._manifest.content_id == expected


def test_a_path_may_lead_into_an_archive(packer):
    files = {
        "d/train/a/0.png": png(0),
        "d/train/none/": b"",
        "d/val/a/1.png": png(1),
        "README": b"",
    }
    dataset = packer({"in.zip": zipped(files)}, "--split=train", source="in.zip/d")
    assert (shades(dataset), dataset.classes) == ([0], ["a", "none"])
    assert shades(packer(source="in.zip/d/val")) == [1]
    assert "does not exist" in packer.error(source="in.zip/e")
    assert "Pack one of its archives" in packer.error()


def test_names_are_read_as_unzip_reads_them(packer):
    data = zipped({"XX/0.png": png(), "b\\1.png": png(), "../b/2.png": png()})
    dataset = packer({"in.zip": data.replace(b"XX/", "é/".encode())}, source="in.zip")
    assert sources(dataset) == ["b/1.png", "b/2.png", "é/0.png"]


def test_damage_is_named(packer):
    data = zipped({"0.png": png(0), "1.png": png(1)}, zipfile.ZIP_STORED)
    flipped = data.replace(png(1), png(1)[:-1] + b"!")
    assert "1.png: Bad CRC" in packer.error({"in.zip": flipped}, source="in.zip")
    assert "cut short" in packer.error({"in.zip": data[:-30]}, source="in.zip")
    cut = tar({f"{n}/0.png": png() for n in range(9)})[:6000]
    assert "not a readable tar file" in packer.error({"in.tar": cut}, source="in.tar")


def test_an_lmdbs_keys_need_not_be_text(packer):
    write_lmdb(packer.source / "db", {b"\0\1": png(1), b"/.": png(2), "__len__": b"2"})
    assert sources(packer(source="db")) == ["0001", "2f2e"]
    assert "Ignoring 1 other file(s): __len__" in packer.output


def test_an_lmdb_that_is_cut_short_or_holds_no_images_is_refused(packer):
    write_lmdb(packer.source / "caffe", {"0": b"\x08\x03datum"})
    assert "are not image files" in packer.error(source="caffe")
    write_lmdb(packer.source / "cut", {str(n): png(n) * 99 for n in range(20)})
    with open(packer.source / "cut/data.mdb", "r+b") as file:
        file.truncate(20_000)
    assert "cut short" in packer.error(source="cut")
