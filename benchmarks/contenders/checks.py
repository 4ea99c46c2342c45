"""Whether a loader delivered the right samples. Each check raises ValueError if it did not."""

from collections.abc import Sequence

import numpy as np
from contenders.harness import BATCH_SIZE, PADDING, SIDE, SMALL_SIDE
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def as_pixels(images: np.ndarray, side: int) -> np.ndarray:
    """As uint8 with the channels last, however the loader gave them."""
    require(images.shape[1:] in ((side, side, 3), (3, side, side)), f"a shape of {images.shape}")
    images = images.transpose(0, 2, 3, 1) if images.shape[1] == 3 else images
    if images.dtype == np.float32:
        return ((images * DEVIATION + MEAN) * 255).round().astype(np.uint8)
    require(images.dtype == np.uint8, f"pixels of {images.dtype}")
    return images


def colours(pixels: np.ndarray) -> np.ndarray:
    """The share of the pixels in each of 4,096 colours."""
    codes = (pixels[::3, ::3] >> 4).reshape(-1, 3) @ np.array([256, 16, 1])
    return np.bincount(codes, minlength=4096) / len(codes)


class PhotoCheck:
    """Loaders choose their own boxes and resize in their own ways, so crops are told by colour."""

    def __init__(self, paths: Sequence[str]) -> None:
        photos = [colours(np.asarray(Image.open(path).convert("RGB"))) for path in paths]
        self._likelihoods = np.log(np.array(photos) + 1e-7)

    def __call__(self, labels: np.ndarray, images: np.ndarray) -> None:
        count, images = len(self._likelihoods), as_pixels(images, SIDE)
        require(len(images) == BATCH_SIZE, f"a batch of {len(images)}")
        require(len(np.unique(labels)) > min(count, len(labels)) / 2, "too few of the photographs")
        require(len({image.tobytes() for image in images}) > BATCH_SIZE * 0.9, "repeated crops")
        scores = np.array([colours(image) for image in images]) @ self._likelihoods.T
        own = scores[np.arange(BATCH_SIZE), labels[-BATCH_SIZE:]]
        # A small crop can be more like a few other photographs than like the whole of its own.
        fitting = ((scores > own[:, None]).sum(axis=1) <= count // 50).mean()
        require(fitting >= 0.75, f"only {fitting:.0%} of the crops fit their labels")


def check_epochs(labels: np.ndarray, count: int) -> None:
    for start in range(0, len(labels), count):
        epoch = labels[start : start + count]
        require(epoch.min() >= 0 and epoch.max() < count, "a label that no sample has")
        require(np.bincount(epoch).max() == 1, "a sample came twice in one epoch")
        require(len(epoch) < 100 or (np.diff(epoch) == 1).mean() < 0.5, "an epoch is in order")


def check_tokens(source: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> None:
    check_epochs(labels, len(source))
    require(np.array_equal(rows, source[labels[-len(rows) :]]), "a row differs from its source")


def check_small_images(source: np.ndarray, labels: np.ndarray, images: np.ndarray) -> None:
    check_epochs(labels, len(source))
    images, choices = as_pixels(images, SMALL_SIDE), []
    padded = np.pad(source[labels[-len(images) :]], [(0, 0), *[(PADDING, PADDING)] * 2, (0, 0)])
    for image, whole in zip(images, padded, strict=True):
        crops = sliding_window_view(np.stack([whole, whole[:, ::-1]]), image.shape, (1, 2, 3))
        found = np.argwhere((crops[:, :, :, 0] == image).all(axis=(3, 4, 5)))
        require(len(found), "an image is no crop of its source")
        choices.append(found[0])
    varied = np.ptp(choices, axis=0).all()
    require(varied or len(images) < 32, "the images are not flipped and shifted at random")
