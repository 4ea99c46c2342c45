"""These tests pack WebDataset's tar shards."""

import numpy as np
import pytest
from packing import column, encoded, npy, png, shades, tar
from support import assert_same


def numbered(*numbers):
    return {k: v for n in numbers for k, v in {f"{n}.jpg": png(n), f"{n}.cls": b"%d\n" % n}.items()}


IDS = np.arange(24, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_each_type_of_file_becomes_a_field(packer, compression):
    files = {
        "./d/a.JPG": png(5), "./d/b.jpg": png(6), "./d/._a.jpg": b"litter", "./d/a.cls": b"7",
        "./d/a.seg.png": encoded(IDS), "./d/a.txt": "é".encode(), "./d/a.json": b'{"k": [1]}',
        "./d/a.depth.npy": npy(IDS), "./d/a.pth": b"never unpickled",
    }  # fmt: skip
    dataset = packer({"a.tar": tar(files, compression)}, source="a.tar")
    assert (shades(dataset), dataset.source(0)) == ([5, 6], "a.tar/d/a")
    expected = {
        "label": 7, "depth": IDS, "image": dataset[0]["image"], "json": {"k": [1]},
        "pth": b"never unpickled", "seg": IDS, "txt": "é",
    }  # fmt: skip
    assert_same(dataset[0], expected)
    assert "Skipped 1 hidden" in packer.output


def test_shards_follow_one_another_and_splits_stay_apart(packer):
    shards = {"train-1.tar": tar(numbered(2)), "train-0.tar": tar(numbered(0, 1))}
    assert column(packer(shards), "label") == [0, 1, 2]
    assert "--split train" in packer.error({"val-0.tar": tar(numbered(9))})
    assert shades(packer((), "--split=val")) == [9]


@pytest.mark.parametrize("damage", ["in a file", "at a header", "a header", "compressed"])
def test_a_damaged_shard_is_never_taken_for_a_short_one(packer, damage):
    whole = tar(numbered(0, 1, 2))
    broken = {
        "in a file": whole[:2600],
        "at a header": whole[:2048],
        "a header": whole[:2048] + b"x" + whole[2049:],
        "compressed": tar(numbered(0, 1, 2), "gz")[:-20],
    }[damage]
    assert "0.tar: not a readable tar" in packer.error({"0.tar": broken, "1.tar": tar(numbered(5))})
    assert shades(packer((), "--skip-bad")) == [5]


def test_what_is_unclear_in_a_shard_names_its_flag(packer, tmp_path):
    assert "Pack that file by itself" in packer.error(
        {"a.tar": tar({"cat/0.jpg": png(), "dog/0.jpg": png()})}
    )
    assert "numbered files" in packer.error(
        {"a.tar": tar({"cat.0.jpg": png(), "cat.1.jpg": png()})}
    )
    pair = {"a.tar": tar({"0.jpg": png(), "0.png": encoded(IDS), "0.cls": b"dog"})}
    assert "--classes" in packer.error(pair)
    (tmp_path / "names").write_text("cat\ndog")
    assert "--keys image=jpg,mask=png" in packer.error((), "--classes", tmp_path / "names")
    sample = packer((), "--keys=mask=png,label=cls", "--classes", tmp_path / "names")[0]
    assert_same(sample, {"mask": IDS, "label": 1})


def test_a_map_beside_the_image_keeps_its_values(packer):
    heights = IDS.astype(np.uint16) * 1000
    dataset = packer({"a.tar": tar({"0.jpg": png(), "0.height.png": encoded(heights)})})
    assert_same(dataset[0]["height"], heights)
