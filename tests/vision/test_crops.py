import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import encoded, jpeg, photo, turned
from PIL import Image
from support import assert_same
from torch.utils.data import DataLoader, Subset

from zmqloader import StoreDataset, ZmqLoader, pack, vision
from zmqloader._fetch.collate import Collator
from zmqloader.vision import _resize

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def levels(ours, theirs):
    assert ours.shape == np.shape(theirs)
    return np.abs(ours.astype(float) - theirs)


def seeded(crop, *values, seed=0):
    random.seed(seed)
    return crop(*values)


def resized_then_cropped(image, size, resize, kernel):
    width, height = (resize * side // min(image.size) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    return image.resize((width, height), kernel).crop((left, top, left + size, top + size))


@pytest.fixture(params=["simd", "pillow"])
def resizer(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(_resize, "simd", None)


@settings(max_examples=60)
@given(
    st.integers(20, 180), st.integers(20, 180), st.sampled_from(list(FILTERS)), st.integers(1, 8)
)
def test_center_crop_is_pillows_resize_and_crop(resizer, width, height, interpolation, orientation):
    data = jpeg(width, height, exif=turned(orientation))
    ours = vision.CenterCrop(56, resize=64, interpolation=interpolation)(data)
    whole = Image.fromarray(vision.Decode()(data))
    difference = levels(ours, resized_then_cropped(whole, 56, 64, FILTERS[interpolation]))
    assert difference.mean() < 0.4
    assert np.percentile(difference, 99.5) <= 2


@pytest.mark.parametrize("side", [200, 397, 803])
@pytest.mark.parametrize("orientation", [1, 7])
def test_decoding_at_a_smaller_scale_stays_close(side, orientation):
    data = jpeg(side + 37, side, exif=turned(orientation))
    whole = Image.fromarray(vision.Decode()(data))
    theirs = resized_then_cropped(whole, 56, 64, FILTERS["bilinear"])
    assert levels(vision.CenterCrop(56, resize=64)(data), theirs).mean() < 3


def test_antialiasing_is_the_default(resizer):
    stripes = np.tile(np.uint8([0, 0, 255]), (90, 30))
    assert levels(vision.CenterCrop(28, resize=30)(stripes), np.full((28, 28), 85)).max() <= 1
    assert not vision.CenterCrop(28, resize=30, antialias=False)(stripes).any()


def test_center_crop_pads_and_takes_a_height_and_width():
    image = np.arange(1, 16, dtype=np.uint8).reshape(3, 5)
    assert vision.CenterCrop((6, 2))(image).tolist() == [
        [0, 0], [3, 4], [8, 9], [13, 14], [0, 0], [0, 0],
    ]  # fmt: skip
    assert vision.CenterCrop((6, 4), resize=(6, 4))(image).all()


def test_random_crop_reaches_every_place_and_flips_half():
    image = np.arange(1, 13, dtype=np.uint8).reshape(3, 4)
    padded, crop = np.pad(image, 1), vision.RandomCrop((3, 4), padding=1, hflip=0.5)
    places = [padded[y : y + 3, x : x + 4] for y in range(3) for x in range(3)]
    expected = {(area[:, ::step]).tobytes(): step for area in places for step in (1, -1)}
    results = [seeded(crop, image, seed=seed).tobytes() for seed in range(400)]
    assert set(results) == set(expected)
    assert 160 < sum(expected[result] == -1 for result in results) < 240


@pytest.mark.parametrize("width", [20, 21, 22, 24])
def test_a_padded_jpeg_is_cropped_as_its_pixels_are(width):
    data, crop = jpeg(17, 9), vision.RandomCrop((12, width), 1, True, hflip=0.5)
    for seed in range(30):
        assert_same(seeded(crop, data, seed=seed), seeded(crop, vision.Decode()(data), seed=seed))
    far = vision.RandomCrop(2, padding=40, hflip=0.5)
    assert not all(seeded(far, data, seed=seed).any() for seed in range(30))


def test_random_crop_explains_a_small_image():
    with pytest.raises(ValueError, match=r"9 high and 17 wide.*pad_if_needed"):
        vision.RandomCrop(10)(jpeg(17, 9))


def test_random_resized_crop_keeps_to_its_scale_and_ratio():
    random.seed(0)
    crop = vision.RandomResizedCrop(8, scale=(0.2, 0.4), ratio=(0.5, 2))
    left, top, right, bottom = np.transpose([crop._choose(1000, 1000).box for _ in range(4000)])
    areas, ratios = (right - left) * (bottom - top) / 1e6, (right - left) / (bottom - top)
    assert np.percentile(areas, [0, 50, 100]) == pytest.approx([0.2, 0.3, 0.4], abs=0.01)
    assert np.percentile(np.log2(ratios), [0, 25, 100]) == pytest.approx([-1, -0.5, 1], abs=0.04)
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 1000, 1000)
    assert vision.RandomResizedCrop(8)._choose(1000, 3).box == (498, 0, 502, 3)


@settings(max_examples=80)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 8), st.integers(0, 1000))
def test_random_resized_crop_is_pillows_crop_and_resize(width, height, orientation, seed):
    data, crop = jpeg(width, height, exif=turned(orientation)), vision.RandomResizedCrop((40, 33))
    whole = Image.fromarray(vision.Decode()(data))
    theirs = whole.crop(seeded(crop._choose, *whole.size, seed=seed).box)
    ours = seeded(crop, data, seed=seed)
    assert levels(ours, theirs.resize((33, 40), FILTERS["bilinear"])).max() <= 2
    flipped = seeded(vision.RandomResizedCrop((40, 33), hflip=1), data, seed=seed)
    assert_same(flipped, ours[:, ::-1])


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "i2", "f2", "f4", "f8"])
@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (4,), (6,)])
def test_an_array_keeps_its_dtype_and_channels(resizer, dtype, channels):
    ramp = np.broadcast_to(np.arange(0, 120, 2), (*channels, 40, 60)).T.swapaxes(0, 1)
    result = vision.CenterCrop(10, resize=20)(ramp.astype(dtype))
    assert (result.shape, result.dtype) == ((10, 10, *channels), np.dtype(dtype).newbyteorder("="))
    assert np.atleast_3d(result)[3, :, -1].tolist() == list(range(41, 81, 4))


def blocks(seed, width=96, height=72):
    """An image whose grey level is 20 times the class id, and its mask."""
    ids = np.random.default_rng(seed).choice(np.uint8([0, 3, 11]), (height // 12, width // 12))
    mask = ids.repeat(12, 0).repeat(12, 1)
    return np.dstack([mask * 20] * 3), mask


@pytest.mark.parametrize("mask_as", ["png", "half-size png", "array"])
@pytest.mark.parametrize(
    "crop",
    [
        vision.RandomResizedCrop(48, hflip=0.5),
        vision.RandomCrop(48, 4, hflip=0.5),
        vision.CenterCrop(48, resize=60),
    ],
    ids=repr,
)
def test_an_image_and_its_mask_share_the_crop(tmp_path, crop, mask_as):
    def sample(seed):
        image, mask = blocks(seed)
        stored = np.rot90(image).copy()  # which orientation 6 turns upright
        mask = mask if mask_as == "array" else encoded(mask[:: (n := 1 + ("half" in mask_as)), ::n])
        return {"mask": mask, "image": encoded(stored, "JPEG", quality=95, exif=turned(6))}

    masks = [] if mask_as == "array" else ["mask"]
    pack(map(sample, range(12)), tmp_path / "store", images=["image"], masks=masks)
    dataset = StoreDataset(tmp_path / "store", decoders={("image", "mask"): crop})
    torch.manual_seed(0)
    for batch in ZmqLoader(dataset, 6):
        assert batch["mask"].shape == (6, 48, 48)
        assert set(batch["mask"].unique().tolist()) == {0, 3, 11}
        assert ((batch["image"][..., 0] - 20.0 * batch["mask"]).abs() < 30).float().mean() > 0.93
    alone = StoreDataset(tmp_path / "store", fields=["mask"], decoders={("image", "mask"): crop})
    assert_same(seeded(alone.__getitem__, 1), (seeded(dataset.__getitem__, 1)["mask"],))


def test_fields_of_different_shapes_cannot_share_a_crop():
    with pytest.raises(ValueError, match="must have one shape"):
        vision.RandomCrop(4)(jpeg(20, 10), np.zeros((20, 10), int))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vision.RandomResizedCrop(0), "size must be"),
        (lambda: vision.RandomResizedCrop((3, 224, 224)), "size must be"),
        (lambda: vision.RandomResizedCrop(8, scale=(1, 0.1)), "scale must be"),
        (lambda: vision.RandomResizedCrop(8, ratio=(0, 1)), "ratio must be"),
        (lambda: vision.RandomResizedCrop(8, hflip=True), "probability"),
        (lambda: vision.RandomCrop(8, padding=-1), "padding must be"),
        (lambda: vision.CenterCrop(8, resize=2.5), "resize must be"),
        (lambda: vision.CenterCrop(8, interpolation="area"), "'bilinear' or 'bicubic'"),
        (lambda: vision.CenterCrop(8)(np.zeros((2, 9, 9, 3))), "HW or HWC"),
        (lambda: vision.CenterCrop(8)(7), "not a int"),
        (lambda: vision.Raw()(7), "Raw takes"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("crops") / "store"
    files = [jpeg(60 + 9 * n, 90, n, restart_marker_blocks=1) for n in range(9)]
    files += [encoded(photo(70, 50)), encoded(photo(70, 50).convert("L"), "JPEG")]
    pack([{"image": file, "label": n} for n, file in enumerate(files)], path, images=["image"])
    return path


def cropped(store, size=96, **keywords):
    decoders = {"image": vision.RandomResizedCrop(size, hflip=0.5)}
    return StoreDataset(store, fields=("image", "label"), decoders=decoders, **keywords)


@pytest.mark.parametrize("size", [5, 96])
def test_batches_are_the_same_with_and_without_a_transform(store, anywhere, size):
    def epoch(dataset, **placement):
        subset = Subset(dataset, range(10, -1, -1))
        generator = torch.Generator().manual_seed(1)
        return list(ZmqLoader(subset, 4, generator=generator, **placement))

    batches = epoch(cropped(store, size), **anywhere)
    assert [images.shape for images, _ in batches] == [(n, size, size, 3) for n in (4, 4, 3)]
    assert batches[0][0].dtype is torch.uint8
    assert_same(batches, epoch(cropped(store, size, transform=tuple)))


def test_without_a_transform_nothing_is_copied_into_the_batch(store, monkeypatch):
    stacked, stack = [], Collator._stack_arrays

    def spy(self, arrays):
        batch = stack(self, arrays)
        stacked.append(np.shares_memory(batch.numpy(), arrays[-1]))
        return batch

    monkeypatch.setattr(Collator, "_stack_arrays", spy)
    next(iter(ZmqLoader(Subset(cropped(store), range(8)), 4)))
    next(iter(ZmqLoader(cropped(store, transform=tuple), 4)))
    assert stacked == [True, False]


def test_subclasses_and_wrappers_are_not_bypassed(store):
    class Relabelled(StoreDataset):
        def __getitem__(self, name):
            return -super().__getitem__(int(name))["label"]

    class Wrapper:
        def __getattr__(self, name):
            return getattr(inner, name)

        def __getitem__(self, index):
            return -inner[int(index)]["label"]

    class Dark(vision.CenterCrop):
        def __call__(self, data):
            return super().__call__(data) * 0

    inner = StoreDataset(store)
    for loader in ZmqLoader, DataLoader:
        for dataset in Relabelled(store), Wrapper():
            assert next(iter(loader(dataset, 2, sampler=["3", "4"]))).tolist() == [-3, -4]
    dark = StoreDataset(store, decoders={"image": Dark(8)})
    assert not next(iter(ZmqLoader(dark, 2)))["image"].any()


def test_a_failing_crop_names_its_sample(store, workers):
    dataset = StoreDataset(store, decoders={"image": vision.RandomCrop(60)})
    with pytest.raises(ValueError, match=r"(?s)too small.*sample at index 9"):
        list(ZmqLoader(dataset, 4, **workers))
    with pytest.raises(IndexError, match="sample at index 99"):
        list(ZmqLoader(dataset, 2, sampler=[0, 99], **workers))


def test_raw_bytes_and_decoders_of_several_fields(store):
    raw = StoreDataset(store, fields=["image"], decoders={"image": vision.Raw()})
    ((files,),) = ZmqLoader(raw, 11)
    assert files[0] == jpeg(60, 90, restart_marker_blocks=1)
    swapped = StoreDataset(store, decoders={("label", "image"): lambda *both: both[::-1]})
    assert swapped[0] == {"image": 0, "label": files[0]}
    with pytest.raises(TypeError, match="must return 2 values"):
        StoreDataset(store, decoders={("label", "image"): lambda *both: 1})[0]
    with pytest.raises(ValueError, match="'image' has two decoders"):
        StoreDataset(store, decoders={"image": bytes, ("image", "label"): max})
    with pytest.raises(TypeError, match=r"such as vision\.Decode\(\)"):
        StoreDataset(store, decoders={"image": vision.Decode})


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_normalize(dtype, channels_last):
    images = torch.arange(240, dtype=torch.uint8).view(2, 5, 8, 3)
    mean, std = torch.tensor([0.4, 0.5, 0.6]), (0.2, 0.3, 0.25)
    result = vision.normalize(images, mean, std, dtype=dtype, channels_last=channels_last)
    expected = ((images.double() / 255 - mean) / torch.tensor(std, dtype=float)).permute(0, 3, 1, 2)
    torch.testing.assert_close(result, expected.to(dtype or torch.float32))
    layout = torch.channels_last if channels_last else torch.contiguous_format
    assert result.is_contiguous(memory_format=layout)
    torch.testing.assert_close(vision.normalize(images[0]), images[0].permute(2, 0, 1) / 255)
    assert vision.normalize(images.to("meta"), mean, std).device.type == "meta"


def test_normalize_explains_the_usual_mistakes():
    images = torch.zeros(2, 8, 8, 3, dtype=torch.uint8)
    with pytest.raises(TypeError, match=r"uint8 tensor, not torch\.float32"):
        vision.normalize(images.float())
    with pytest.raises(ValueError, match="channels last"):
        vision.normalize(images.permute(0, 3, 1, 2), (0.5,) * 3, 0.5)
    with pytest.raises(ValueError, match="scale from 0 to 1"):
        vision.normalize(images, (124, 116, 104), (58, 57, 57))


@pytest.mark.parametrize(
    ("height", "width", "size", "resize"), [(194, 338, 224, 256), (128, 325, 384, 384)]
)
def test_bicubic_at_sizes_that_crash_the_fast_resizer(height, width, size, resize):
    image = photo(width, height)
    ours = vision.CenterCrop(size, resize=resize, interpolation="bicubic")(np.asarray(image))
    assert levels(ours, resized_then_cropped(image, size, resize, FILTERS["bicubic"])).max() <= 2


def test_masks_can_be_named_where_the_guess_is_wrong():
    image, mask = blocks(0)
    crop = vision.RandomResizedCrop(50, masks=(0, 2, 3))
    *results, grey = crop(mask, image, encoded(mask), np.float32(np.dstack([mask, mask])), mask)
    for position in 0, 2, 3:
        assert set(np.unique(results[position])) <= {0, 3, 11}
        assert (np.atleast_3d(results[position])[..., 0] == results[0]).all()
    assert len(np.unique(grey)) > 3


def test_other_layouts_are_converted_or_refused():
    red = Image.new("RGB", (9, 9), (255, 0, 0)).convert("YCbCr")
    assert levels(vision.CenterCrop(1)(red), [[[255, 0, 0]]]).max() <= 1
    with pytest.raises(ValueError, match="HW or HWC"):
        vision.CenterCrop(4)(np.zeros((3, 20, 30), np.uint8))
    for shape in (8, 28, 30), (8, 3, 28, 30):
        with pytest.raises(ValueError, match="channels last"):
            vision.normalize(torch.zeros(shape, dtype=torch.uint8), 0.5, 0.5)
