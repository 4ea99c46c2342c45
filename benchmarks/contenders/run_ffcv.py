"""FFCV, set up as its tuning guide advises for a dataset that fits in memory."""

import numpy as np
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder, SimpleRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.reader import Reader
from ffcv.transforms import RandomHorizontalFlip, RandomTranslate, ToTensor
from ffcv.writer import DatasetWriter
from harness import PADDING, SIDE, WORKERS, for_ever, long_epoch, main, photographs
from PIL import Image

ORDERS = {"random": OrderOption.RANDOM, "quasi-random": OrderOption.QUASI_RANDOM}


class Files(list):
    def __getitem__(self, index):
        return Image.open(super().__getitem__(index)).convert("RGB"), index


def write(task, field, dataset):
    writer = DatasetWriter(task.source, {"image": field, "label": IntField()}, num_workers=WORKERS)
    writer.from_indexed_dataset(dataset)


def write_photos(task):
    field = RGBImageField(write_mode=task.format, max_resolution=500, jpeg_quality=90)
    write(task, field, Files(photographs(task.write)))


def write_cifar(task):
    images = np.load(task.write)
    write(task, RGBImageField(write_mode="raw"), [(image, n) for n, image in enumerate(images)])


def epochs(task, steps, **order):
    pipelines = {"image": [*steps, ToTensor()], "label": [IntDecoder(), ToTensor()]}
    options = {"num_workers": WORKERS, "os_cache": True, "drop_last": False}
    return for_ever(Loader(task.source, task.batch_size, pipelines=pipelines, **order, **options))


def photos(task):
    steps = [RandomResizedCropRGBImageDecoder((SIDE, SIDE)), RandomHorizontalFlip()]
    indices = long_epoch(range(Reader(task.source).num_samples))
    return epochs(task, steps, order=OrderOption.RANDOM, indices=indices)


def cifar(task):
    steps = [SimpleRGBImageDecoder(), RandomHorizontalFlip(), RandomTranslate(PADDING)]
    return epochs(task, steps, order=ORDERS[task.setting])


main({"photos": photos, "cifar": cifar}, {"photos": write_photos, "cifar": write_cifar})
