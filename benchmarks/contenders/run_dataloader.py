"""DataLoader with torchvision: the classic transforms on PIL images, or v2 on uint8 tensors."""

import sys

import torch
from harness import BATCH_SIZE, SIDE, WORKERS, long_epoch, measure, photographs
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets.folder import pil_loader
from torchvision.io import decode_image
from torchvision.transforms import v2

CLASSIC = transforms.Compose(
    [
        transforms.RandomResizedCrop(SIDE),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)
V2 = v2.Compose([v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()])


class Files(torch.utils.data.Dataset):
    def __init__(self, paths, classic):
        self.paths, self.classic = paths, classic

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return CLASSIC(pil_loader(path)) if self.classic else V2(decode_image(path, "RGB"))


def batches(folder):
    files = Files(long_epoch(photographs(folder)), classic=sys.argv[3] == "pil")
    return DataLoader(files, BATCH_SIZE, num_workers=WORKERS)


if __name__ == "__main__":
    measure(batches)
