"""These tests pack annotations in COCO's format."""

import json

import numpy as np
import pytest
from packing import coco, encoded, photo, png, turned
from pycocotools import mask as mask_tools
from support import assert_same

from zmqloader import StoreDataset, vision

IMAGE = png(size=(32, 24))
BOX = {"image_id": 0, "category_id": 7, "bbox": [8, 6, 8, 12]}


def rectangle():
    mask = np.zeros((24, 32), np.uint8)
    mask[6:18, 8:16] = 1
    return mask


@pytest.mark.parametrize("source", [".", "annotations/instances.json"])
def test_boxes_labels_and_all_three_forms_of_mask(packer, source):
    packed = mask_tools.encode(np.asfortranarray(rectangle()))
    outlines = [
        [[8, 6, 16, 6, 16, 18, 8, 18], [1, 1, 2, 2]],
        {"size": [24, 32], "counts": packed["counts"].decode()},
        {"size": [24, 32], "counts": [8 * 24 + 6, *[12] * 15, 16 * 24 + 6]},
    ]
    notes = [{**BOX, "segmentation": one, "iscrowd": n == 2} for n, one in enumerate(outlines)]
    notes += [{**BOX, "category_id": 3}, {**BOX, "image_id": 99}]
    files = {"images/a.png": IMAGE, "images/b.png": IMAGE}
    dataset = packer(
        files | {"annotations/instances.json": coco(["a.png", "b.png"], notes)}, source=source
    )
    assert dataset.classes == ["cart", "kite"]
    assert "ignoring 1 annotation(s) of no listed image" in packer.output
    expected = {
        "boxes": np.float32([[0.375, 0.5, 0.25, 0.5]] * 4),
        "labels": np.array([1, 1, 1, 0]),
        "crowd": np.array([False, False, True, False]),
        "masks": np.stack([rectangle()] * 3 + [0 * rectangle()]),
    }
    for index, count in enumerate([4, 0]):
        sample = dataset[index]
        assert (sample.pop("image").shape, sample.pop("image_id")) == ((24, 32, 3), index)
        assert_same(sample, {name: value[:count] for name, value in expected.items()})
    cropped = StoreDataset(packer.store, decoders={("image", "boxes"): vision.CenterCrop(12)})[0]
    assert_same(cropped["masks"][0], rectangle()[6:18, 10:22].copy())


def test_keys_and_classes_choose_the_fields_and_the_labels(packer, tmp_path):
    (tmp_path / "names").write_text("kite\nowl\ncart\n")
    files = {"a.png": IMAGE, "a.json": coco(["a.png"], [BOX]).encode("utf-8-sig")}
    sample = packer(files, "--keys=boxes,labels", "--classes", tmp_path / "names")[0]
    assert (list(sample), sample["labels"].tolist()) == (["boxes", "labels"], [0])


def test_an_image_is_stored_the_way_up_that_it_was_annotated(packer):
    files = {"a.png": encoded(photo(32, 24), exif=turned(6)), "a.json": coco(["a.png"], [BOX])}
    assert packer(files)[0]["image"].shape == (24, 32, 3)
    assert packer({"a.json": coco(["a.png"], [BOX], size=(24, 32))})[0]["image"].shape == (
        32,
        24,
        3,
    )
    assert "was annotated at 9x9" in packer.error({"a.json": coco(["a.png"], [], size=(9, 9))})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 5}, "category 5, which is not listed"),
        ({"bbox": [1, 2, 3]}, "malformed"),
        ({"bbox": [1, 2, -3, 4]}, "size below 0"),
        ({"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "far outside"),
        ({"segments_info": []}, "panoptic"),
    ],
)
def test_a_bad_annotation_is_named(packer, change, message):
    assert message in packer.error({"a.png": IMAGE, "a.json": coco(["a.png"], [BOX | change])})


def test_images_that_are_elsewhere_or_share_an_id_are_refused(packer, tmp_path):
    assert "Pass --root" in packer.error({"x/a.json": coco(["a.png"], [])}, source="x/a.json")
    (tmp_path / "far/away").mkdir(parents=True)
    (tmp_path / "far/away/a.png").write_bytes(IMAGE)
    assert len(packer((), "--root", tmp_path / "far/away", source="x/a.json")) == 1
    content = json.loads(coco(["a.png"], []))
    content["images"] *= 2
    assert "one id to several" in packer.error({"x/a.json": json.dumps(content)}, source="x/a.json")
