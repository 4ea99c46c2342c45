"""A pipeline of torchvision's v2 transforms a store's values rightly, or raises, or warns."""

import numpy as np
import pytest
import torch
from packing import encoded, jpeg
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from zmqloader import StoreDataset, StoreWriter, ZmqLoader, vision
from zmqloader.vision import _unconverted

pytestmark = pytest.mark.filterwarnings("error:torchvision's v2")

SCALE = v2.ToDtype(torch.float32, scale=True)
RAMP = np.linspace(0, 1, 40 * 48, dtype=np.float32).reshape(40, 48)
RESIZE, FLIP = v2.Resize((16, 16)), v2.RandomHorizontalFlip(1)
CLASSES = np.tile(np.uint8([0, 9]).repeat(4), (40, 6))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("v2") / "store"
    with StoreWriter(path, images=["image"], masks=["mask"]) as writer:
        writer.write(
            {
                "image": jpeg(48, 40),
                "mask": encoded(CLASSES),
                "boxes": np.float32([[0.25, 0.5, 0.2, 0.2]]),
                "pixels": np.zeros((8, 8, 3), np.uint8),
                "soft_mask": RAMP,
                "alpha_mask": np.uint8(RAMP * 255),
                "binary_mask": np.uint8(CLASSES > 0) * 255,
                "depth": RAMP,
                "classes": CLASSES,
                "bbox": np.float32([1, 2, 10, 12]),
                "keypoints": np.float32([[3, 4], [5, 6]]),
                "label": torch.tensor([1]),
            }
        )
    return path


@pytest.fixture(autouse=True)
def no_warning_given_yet():
    _unconverted._warned.clear()


def chain(*steps):
    return v2.Compose(steps)


def convert_image(sample):
    return v2.ToImage()(sample[0]), *sample[1:]


def wrap_mask(sample):
    return sample[0], tv_tensors.Mask(sample[1])


def keep_mask(sample):
    return *wrap_mask(sample), sample[1]


def keep_boxes(sample):
    boxes = tv_tensors.BoundingBoxes(sample[1] * 40, format="cxcywh", canvas_size=(40, 48))
    return sample[0], boxes, sample[1]


def grey_and_mask(sample):
    grey, mask = v2.ToImage()(np.uint8(RAMP * 200)), v2.ToImage()(sample[1])
    return RESIZE(grey), v2.Resize(8, "nearest")(mask)


@pytest.mark.parametrize(
    ("fields", "transform", "message"),
    [
        (None, RESIZE, "Resize would pass the field 'image' through"),
        (["image", "label"], FLIP, "'image'.*v2.ToImage"),
        (["image"], chain(RESIZE, v2.ToImage()), "'image'"),
        (["image"], v2.ColorJitter(0.5), "'image'"),
        (["image"], v2.ToDtype(torch.float32, scale=True), "'image'"),
        (["image"], transforms.Compose([RESIZE]), "'image'"),
        (["image"], lambda sample: RESIZE(sample[0][4:].copy()), "an image.*numpy"),
        (["pixels", "label"], FLIP, "'pixels'"),
        (["image", "mask"], chain(wrap_mask, RESIZE), "'image'"),
        (["image", "mask"], chain(convert_image, FLIP), "'mask'.*tv_tensors.Mask"),
        (["image", "boxes"], chain(convert_image, FLIP), "'boxes'.*BoundingBoxes"),
        (["image", "mask"], chain(v2.ToImage(), RESIZE), "'mask' as an image"),
        (["image", "mask"], chain(v2.ToImage(), v2.RandomInvert(1)), "'mask' as an image"),
        (["image", "boxes"], chain(v2.ToImage(), FLIP), "'boxes' as an image"),
        (["image", "mask"], chain(v2.ToImage(), FLIP, RESIZE), "'mask' as an image"),
        (["mask"], chain(v2.ToImage(), RESIZE), "'mask' as an image"),
        (["mask"], RESIZE, "'mask'.*tv_tensors.Mask"),
        (
            ["image", "mask"],
            chain(v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([0.5], [0.5])),
            "Normalize would treat the field 'mask'",
        ),
    ],
)
def test_a_value_that_would_be_mistreated_is_an_error(path, fields, transform, message):
    with pytest.raises(TypeError, match=message):
        StoreDataset(path, fields=fields, transform=transform)[0]


@pytest.mark.parametrize(
    ("decoder", "message"),
    [(chain(v2.ToImage(), RESIZE), "bytes.*Decode"), (chain(vision.Decode(), RESIZE), "numpy")],
)
def test_as_a_decoder(path, decoder, message):
    with pytest.raises(TypeError, match=message):
        next(iter(ZmqLoader(StoreDataset(path, decoders={"image": decoder}))))


def test_in_a_dataset_of_the_users_own(path, anywhere):
    class Wrapper:
        store = StoreDataset(path, decoders={"image": vision.CenterCrop(32)})

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return RESIZE(self.store[index]["image"])

    with pytest.raises(TypeError, match="'image'"):
        list(ZmqLoader(Wrapper(), **anywhere))


@pytest.mark.parametrize(
    ("fields", "transform"),
    [
        (["image"], chain(v2.ToImage(), v2.RandomResizedCrop(8), v2.ColorJitter(0.5))),
        (["image"], chain(v2.ToPILImage(), RESIZE, v2.PILToTensor())),
        (["image"], chain(v2.Identity(), v2.Lambda(np.copy, np.ndarray), v2.ToImage(), FLIP)),
        (["image"], lambda sample: RESIZE((convert_image(sample), sample[0]))),
        (["image", "mask"], chain(convert_image, wrap_mask, v2.RandomCrop(8), RESIZE)),
        (["image", "mask"], chain(v2.ToImage(), wrap_mask, RESIZE)),
        (["image", "mask"], chain(v2.ToImage(), FLIP, v2.Resize(8, "nearest"))),
        (["image", "mask", "boxes"], chain(convert_image, v2.ColorJitter(0.5))),
        (["image", "boxes"], chain(convert_image, RESIZE)),
        (["image", "mask"], chain(convert_image, keep_mask, RESIZE, FLIP)),
        (["image", "boxes"], chain(convert_image, keep_boxes, RESIZE, FLIP)),
        (["image", "mask"], grey_and_mask),
        (["image", "depth"], chain(convert_image, v2.PILToTensor())),
        (["image", "mask"], chain(v2.ToImage(), v2.ToDtype(torch.float32))),
        (
            ["image", "soft_mask", "alpha_mask", "binary_mask", "depth"],
            chain(v2.ToImage(), RESIZE, SCALE, v2.Normalize([0.5], [0.5])),
        ),
    ],
)
def test_a_pipeline_that_is_right_gives_its_own_result(path, fields, transform):
    sample = StoreDataset(path, fields=fields)[0]
    StoreDataset(path, fields=["label"])[0]  # The check forgets `sample`.
    torch.manual_seed(0)
    expected = transform(sample)
    torch.manual_seed(0)
    result = StoreDataset(path, fields=fields, transform=transform)[0]
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("field", "transform", "message"),
    [
        ("mask", chain(v2.ToImage(), SCALE), "scale the field 'mask'"),
        ("mask", chain(v2.ToImage(), v2.ConvertImageDtype()), "scale the field 'mask'"),
        ("mask", lambda sample: RESIZE(v2.ToImage()(sample[1] // 3)), "seems to be.*'mask'"),
        ("classes", chain(v2.ToImage(), RESIZE), "'classes' as an image"),
        *(
            (field, chain(convert_image, RESIZE, v2.Resize(8)), f"pass the field '{field}'")
            for field in ("mask", "classes", "depth", "bbox", "keypoints")
        ),
    ],
)
def test_what_is_only_likely_wrong_warns_once(path, field, transform, message):
    store = StoreDataset(path, fields=["image", field], transform=transform)
    with pytest.warns(UserWarning, match=message) as caught:
        store[0], store[0]
    assert len(caught) == 1


@pytest.mark.parametrize("change", [np.transpose, lambda image: image[:30], lambda one: one[None]])
def test_a_step_that_does_nothing_outside_the_dataset_warns(path, change):
    def collate(samples):
        return RESIZE(change(samples[0][0]))

    with pytest.warns(UserWarning, match="pass an image through"):
        list(ZmqLoader(StoreDataset(path, fields=["image"]), collate_fn=collate))


def test_other_arrays_are_not_taken_for_the_last_sample(path):
    sample = StoreDataset(path, fields=["image", "mask"])[0]
    RESIZE(v2.ToImage()(RAMP))
    del sample
    RESIZE(v2.ToImage()(CLASSES))
