"""Our crop, which decodes only what it keeps, and then torchvision's transforms on the result.

python examples/augment_torchvision.py train.lmdb      # a store of class folders
"""

import sys

import torch
from torchvision.transforms import v2

from zmqloader import StoreDataset, ZmqLoader, vision

COLOURS = v2.Compose([v2.TrivialAugmentWide(), v2.RandomErasing(0.25)])


def augment(sample: tuple) -> tuple:
    image, label = sample
    # torchvision wants CHW. Staying uint8 keeps the batch a quarter of the size.
    return COLOURS(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0), label


dataset = StoreDataset(
    sys.argv[1],
    fields=("image", "label"),
    decoders={"image": vision.RandomResizedCrop(224, hflip=0.5)},
    transform=augment,
)
images, labels = next(iter(ZmqLoader(dataset, batch_size=4, shuffle=True, num_workers=2)))
images = vision.normalize(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
print(tuple(images.shape), images.dtype, tuple(labels.shape))
