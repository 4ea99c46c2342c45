"""Ray Data: read_images, then a map with Pillow."""

import random
from pathlib import Path

import numpy as np
import ray
from harness import BATCH_SIZE, SIDE, WORKERS, long_epoch, main, photographs, random_box
from PIL import Image

FILES_PER_BLOCK = 128


def crop(row):
    left, top, width, height = random_box(*row["image"].shape[1::-1])
    image = Image.fromarray(row["image"][top : top + height, left : left + width])
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return {"image": np.asarray(image), "label": int(Path(row["path"]).parent.name)}


def photos(task):
    ray.init(num_cpus=WORKERS, include_dashboard=False)
    paths = long_epoch(photographs(task.source))[:20_000]
    images = ray.data.read_images(
        paths, mode="RGB", include_paths=True, override_num_blocks=len(paths) // FILES_PER_BLOCK
    )
    batches = images.map(crop).iter_batches(batch_size=BATCH_SIZE)
    return ((batch["image"], batch["label"]) for batch in batches)


main({"photos": photos})
