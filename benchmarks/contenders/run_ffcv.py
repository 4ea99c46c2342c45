"""FFCV, from a file of JPEGs at quality 90 with a longest side of 500. `write` makes that file."""

import sys

from ffcv.fields import RGBImageField
from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.reader import Reader
from ffcv.transforms import RandomHorizontalFlip, ToTensor
from ffcv.writer import DatasetWriter
from harness import BATCH_SIZE, SIDE, WORKERS, long_epoch, measure, photographs
from PIL import Image


class Files(list):
    def __getitem__(self, index):
        return (Image.open(super().__getitem__(index)).convert("RGB"),)


def write(folder, path):
    field = RGBImageField(write_mode="jpg", max_resolution=500, jpeg_quality=90)
    writer = DatasetWriter(path, {"image": field}, num_workers=WORKERS)
    writer.from_indexed_dataset(Files(photographs(folder)))


def batches(path):
    steps = [RandomResizedCropRGBImageDecoder((SIDE, SIDE)), RandomHorizontalFlip(), ToTensor()]
    loader = Loader(
        path,
        BATCH_SIZE,
        num_workers=WORKERS,
        os_cache=True,
        order=OrderOption.RANDOM,
        indices=long_epoch(range(Reader(path).num_samples)),
        pipelines={"image": steps},
    )
    return (images for (images,) in loader)


if sys.argv[1] == "write":
    write(*sys.argv[2:])
else:
    measure(batches)
