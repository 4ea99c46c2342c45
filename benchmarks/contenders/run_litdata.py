"""LitData, from local chunks of the original JPEGs, set up as its README advises."""

from functools import partial
from pathlib import Path

import torch
from harness import BATCH_SIZE, FEWEST_SAMPLES, SIDE, WORKERS, for_ever, main, photographs
from litdata import Jpeg, StreamingDataLoader, StreamingDataset, optimize
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

FEWEST_WRITTEN = 1100  # two chunks of the advised size
CROP = v2.Compose([v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()])


def samples(folder, kind):
    paths = photographs(folder)
    for number in range(max(len(paths), FEWEST_WRITTEN)):
        path = paths[label := number % len(paths)]
        image = Jpeg(path=path) if kind == "Jpeg" else Path(path).read_bytes()
        yield {"image": image, "label": label}


def write_photos(task):
    """Its Jpeg type takes a slower decoder for a file with EXIF data, so bytes are tried too."""
    for kind in ("Jpeg", "bytes"):
        options = {"chunk_bytes": "64MB", "num_workers": 1, "start_method": "fork"}
        optimize(partial(samples, task.write), [kind], f"{task.source}/{kind}", **options)


def crop(sample):
    image = sample["image"]
    if not torch.is_tensor(image):
        image = decode_jpeg(torch.frombuffer(image, dtype=torch.uint8), mode="RGB")
    return CROP(image), sample["label"]


def photos(task):
    kind, backend = task.setting.split(" in a ")
    torch.set_num_threads(1)  # as in a worker process
    # It would choose this batch_decode itself for its own type.
    options = {"shuffle": True, "batch_decode": 0, "subsample": FEWEST_SAMPLES / FEWEST_WRITTEN}
    dataset = StreamingDataset(f"{task.source}/{kind}", transform=crop, drop_last=True, **options)
    options = {"batch_size": BATCH_SIZE, "num_workers": WORKERS, "drop_last": True}
    return for_ever(StreamingDataLoader(dataset, backend=backend, **options))


if __name__ == "__main__":
    main({"photos": photos}, {"photos": write_photos})
