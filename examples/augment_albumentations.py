"""Segmentation: one crop and flip for an image and its mask, and then albumentations on both.

python examples/augment_albumentations.py train.lmdb      # a store of images/ and masks/
"""

import sys

import albumentations

from zmqloader import StoreDataset, ZmqLoader, vision

# The loader finds this pipeline's own generators, and seeds them for each batch.
PIPELINE = albumentations.Compose(
    [albumentations.Rotate(15), albumentations.RandomBrightnessContrast()]
)

dataset = StoreDataset(
    sys.argv[1],
    decoders={("image", "mask"): vision.RandomResizedCrop(256, (0.25, 1), hflip=0.5)},
    transform=lambda sample: PIPELINE(**sample),
)
batch = next(iter(ZmqLoader(dataset, batch_size=4, shuffle=True, num_workers=2)))
images, masks = vision.normalize(batch["image"], 0.5, 0.25), batch["mask"].long()
print(tuple(images.shape), tuple(masks.shape), "classes", masks.unique().tolist())
