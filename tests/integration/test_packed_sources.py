"""Compares vision.ImageFolder with torchvision's, and `pack` with what `datasets` has saved."""

import datasets
import numpy as np
import pytest
import torch
import torchvision
from packing import encoded, jpeg, photo, turned, write_files
from support import assert_same, cli
from torchvision import transforms

from zmqloader import StoreDataset, vision


def test_one_line_of_a_script_changes(tmp_path):
    picture = photo(50, 40)
    kinds = {
        "10.jpg": jpeg(56, 40), "2.png": encoded(picture.convert("RGBA")),
        "more/1.png": encoded(picture.convert("P")),
        "grey.JPG": encoded(picture.convert("L"), "JPEG"),
        "ink.jpg": encoded(picture.convert("CMYK"), "JPEG"),
        "side.jpg": jpeg(56, 40, exif=turned(6)),
    }  # fmt: skip
    write_files(tmp_path, {f"in/{c}/{n}": kinds[n] for c in ("Zebra", "ant") for n in kinds})
    cli("pack", tmp_path / "in", tmp_path / "store", "--tile")
    steps = [transforms.RandomResizedCrop(24), transforms.ColorJitter(0.4), transforms.ToTensor()]
    options = {"transform": transforms.Compose(steps), "target_transform": str}
    ours = vision.ImageFolder(tmp_path / "store", **options)
    theirs = torchvision.datasets.ImageFolder(tmp_path / "in", **options)
    for name in "classes", "class_to_idx", "targets":
        assert getattr(ours, name) == getattr(theirs, name)
    assert [(str(tmp_path / "in" / name), label) for name, label in ours.samples] == theirs.samples
    torch.manual_seed(0)
    expected = list(theirs)
    torch.manual_seed(0)
    assert_same(list(ours), expected)


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_what_hugging_face_saves_is_packed(tmp_path, form):
    features = {
        "img": datasets.Image(), "kind": datasets.ClassLabel(names=["owl", "cat"]),
        "ids": datasets.List(datasets.Value("int32")), "grid": datasets.Array2D((2, 2), "float32"),
    }  # fmt: skip
    pictures, grid = [photo(20, 10, n) for n in range(4)], np.eye(2, dtype=np.float32)
    columns = {"img": pictures, "kind": [1, 0, 1, 1], "ids": [[1], [], [2, 3], [4]]}
    table = datasets.Dataset.from_dict({**columns, "grid": [grid] * 4}, datasets.Features(features))
    splits = datasets.DatasetDict(train=table, test=table.select([0]))
    if form == "arrow":
        splits.save_to_disk(tmp_path / "in", num_shards={"train": 2})
    else:
        for name, split in splits.items():
            split.to_parquet(tmp_path / f"in/data/{name}-00000-of-00001.parquet")
    cli("pack", tmp_path / "in", tmp_path / "store", "--split", "train")
    dataset = StoreDataset(tmp_path / "store")
    assert dataset.classes == ["owl", "cat"]
    expected = [
        {"image": np.array(picture), "label": label, "ids": np.int32(ids), "grid": grid}
        for picture, label, ids in zip(*columns.values(), strict=True)
    ]
    assert_same(list(dataset), expected)
