"""These tests crop pictures of different scales together, and images with their boxes."""

import random

import numpy as np
import pytest
from packing import photo
from support import assert_same

from zmqloader import StoreDataset, pack, vision

BASE = np.asarray(photo(30, 22))


def enlarged(pixels, factor):
    return pixels.repeat(factor, 0).repeat(factor, 1)


@pytest.mark.parametrize("factors", [(1, 2), (1, 3), (4, 1), (2, 3), (1, 2, 8), (1, 1)])
@pytest.mark.parametrize("padding", [0, 2])
def test_pictures_keep_their_scale_and_line_up(factors, padding):
    first = factors[0]
    crop = vision.RandomCrop((6 * first, 8 * first), padding * first, hflip=0.5, keep_scale=True)
    for seed in range(20):
        random.seed(seed)
        plain = vision.RandomCrop((6, 8), padding, hflip=0.5)(BASE)
        random.seed(seed)
        results = crop(*(enlarged(BASE, factor) for factor in factors))
        assert_same(list(results), [enlarged(plain, factor) for factor in factors])


def test_a_large_picture_may_have_pixels_to_spare():
    large = np.pad(enlarged(BASE, 4), ((0, 3), (0, 1), (0, 0)))
    for _ in range(20):
        small, result = vision.RandomCrop(20, hflip=0.5, keep_scale=True)(BASE, large)
        assert_same(result, enlarged(small, 4))


@pytest.mark.parametrize(
    "crop",
    [
        vision.CenterCrop(9, keep_scale=True),
        vision.CenterCrop(9, resize=12, keep_scale=True),
        vision.RandomResizedCrop(9, hflip=0.5, keep_scale=True),
    ],
)
def test_the_other_crops_keep_the_scale_too(crop):
    ramp = np.dstack(np.mgrid[:44, :60] + 0.5).astype(np.float32)
    small, large = crop(ramp.reshape(22, 2, 30, 2, 2).mean((1, 3)), ramp)
    shrunk = large.reshape(9, 2, 9, 2, 2).mean((1, 3))
    np.testing.assert_allclose(shrunk[1:-1, 1:-1], small[1:-1, 1:-1], atol=0.2)


def test_what_cannot_line_up_is_refused():
    with pytest.raises(ValueError, match="size must be a multiple of 4"):
        vision.RandomCrop(10, keep_scale=True)(enlarged(BASE, 4), BASE)
    with pytest.raises(ValueError, match="simple ratio"):
        vision.RandomCrop(10, keep_scale=True)(BASE, enlarged(BASE, 2)[:30])


def test_without_keep_scale_all_results_have_one_size():
    assert [x.shape for x in vision.RandomCrop(8)(BASE, enlarged(BASE, 2))] == [(8, 8, 3)] * 2


CORNERS = [(2, 3, 12, 11), (40, 4, 58, 14), (20, 22, 36, 38)]


@pytest.fixture
def boxes_store(tmp_path):
    """Each object is a rectangle in one channel of the image."""
    masks = np.zeros((3, 40, 60), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, CORNERS, strict=True):
        mask[top:bottom, left:right] = 1
    corners = np.array(CORNERS) / (60, 40, 60, 40)
    low, high = corners[:, :2], corners[:, 2:]
    sample = {
        "image": 255 * masks.transpose(1, 2, 0),
        "boxes": np.hstack([(low + high) / 2, high - low]).astype(np.float32),
        "labels": np.arange(3),
        "masks": masks,
        "polygons": list(corners.reshape(3, 2, 2)),
        "keypoints": np.hstack([(low + high) / 2, np.full((3, 1), 2)])[:, None],
    }
    pack([sample], tmp_path / "store")
    return tmp_path / "store"


@pytest.mark.parametrize(
    ("crop", "tolerance"),
    [
        (vision.RandomCrop((24, 32), padding=5, hflip=0.5), 1e-3),
        (vision.RandomResizedCrop((48, 64), hflip=0.5), 1.01),
        (vision.CenterCrop((30, 70), resize=30), 1.01),
    ],
)
def test_boxes_follow_the_crop_and_the_flip(boxes_store, crop, tolerance):
    fields = "image", "boxes", "labels", "masks", "polygons"
    dataset = StoreDataset(boxes_store, fields=fields, decoders={("image", "boxes"): crop})
    for seed in range(40):
        random.seed(seed)
        image, boxes, labels, masks, polygons = dataset[0]
        size = image.shape[1::-1]
        assert boxes.dtype == np.float32
        assert set(labels) >= {c for c in range(3) if (image[..., c] > 200).any()}
        for box, label, mask, polygon in zip(boxes, labels, masks, polygons, strict=True):
            corners = np.array([box[:2] - box[2:] / 2, box[:2] + box[2:] / 2]) * size
            assert (corners[1] > corners[0]).all()
            if (corners[1] - corners[0]).min() > 2:
                for area in image[..., label] > 127, mask:
                    places = np.argwhere(area)[:, ::-1]
                    found = [places.min(0), places.max(0) + 1]
                    np.testing.assert_allclose(found, corners, atol=tolerance)
            outline = np.sort(polygon, 0).clip(0, 1) * size
            np.testing.assert_allclose(outline, corners, atol=1e-3)


def test_another_field_follows_the_boxes_if_it_is_listed_and_is_pointed_out_if_not(tmp_path):
    boxes = np.float32([[0.05, 0.05, 0.1, 0.1], [0.5, 0.5, 0.1, 0.1]])
    pack([{"image": BASE, "boxes": boxes, "area": [1, 2]}], store := tmp_path / "store")
    crop = vision.CenterCrop(8)
    assert StoreDataset(store, decoders={("image", "boxes", "area"): crop})[0]["area"] == [2]
    with pytest.warns(UserWarning, match="not its item in 'area'"):
        StoreDataset(store, decoders={("image", "boxes"): crop})[0]


@pytest.mark.parametrize("value", [np.float32(0.5), np.int32(1000), np.True_])
def test_the_masks_of_objects_keep_their_values(tmp_path, value):
    boxes, masks = np.float32([[0.5, 0.5, 1, 1]]), np.full((1, *BASE.shape[:2]), value)
    pack([{"image": BASE, "boxes": boxes, "masks": masks}], store := tmp_path / "store")
    cropped = StoreDataset(store, decoders={("image", "boxes"): vision.CenterCrop(8)})[0]["masks"]
    np.testing.assert_array_equal(cropped, np.full((1, 8, 8), value), strict=True)


def test_keypoints_follow_a_crop_and_refuse_a_flip(boxes_store):
    dataset = StoreDataset(boxes_store, decoders={("image", "boxes"): vision.CenterCrop((40, 30))})
    assert dataset[0]["labels"].tolist() == [1, 2]
    np.testing.assert_allclose(dataset[0]["keypoints"][:, 0], [[0, 0, 0], [13 / 30, 0.75, 2]])
    with pytest.raises(ValueError, match="swap left and right"):
        StoreDataset(boxes_store, decoders={("image", "boxes"): vision.RandomCrop(8, hflip=0.5)})


def test_boxes_that_would_be_left_behind_or_misread_are_pointed_out(boxes_store, tmp_path):
    crop = vision.RandomCrop(8)
    with pytest.warns(UserWarning, match="its boxes are not"):
        StoreDataset(boxes_store, decoders={"image": crop})
    with pytest.raises(ValueError, match="'labels' must follow the boxes"):
        StoreDataset(boxes_store, decoders={("image", "boxes"): crop, "labels": list})
    pack([{"image": BASE, "boxes": np.float32([[2, 3, 9, 9]])}], tmp_path / "pixels")
    with pytest.raises(ValueError, match="fractions of the image's size"):
        StoreDataset(tmp_path / "pixels", decoders={("image", "boxes"): crop})[0]
