"""DataLoader with torchvision: the classic transforms on PIL images, or v2 on uint8 tensors."""

import numpy as np
import torch
from harness import PADDING, SIDE, SMALL_SIDE, WORKERS, for_ever, labelled_epoch, main
from PIL import Image
from torch.utils.data import DataLoader, StackDataset, TensorDataset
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


class Arrays(torch.utils.data.Dataset):
    """The classic way is that of torchvision's CIFAR10, but for the conversion to float."""

    def __init__(self, images, classic):
        library = transforms if classic else v2
        steps = [library.RandomCrop(SMALL_SIDE, PADDING), library.RandomHorizontalFlip()]
        if classic:
            self.images, steps = images, [Image.fromarray, *steps, transforms.PILToTensor()]
        else:
            self.images = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), index


def epochs(dataset, task, workers=WORKERS):
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    return for_ever(DataLoader(dataset, task.batch_size, **options))


def photos(task):
    paths, labels = zip(*labelled_epoch(task.source), strict=True)
    return epochs(StackDataset(Files(paths, classic=task.setting == "PIL"), labels), task)


def cifar(task):
    return epochs(Arrays(np.load(task.source), classic=task.setting == "PIL"), task)


def tokens(task):
    dataset = TensorDataset(torch.from_numpy(np.load(task.source)))
    workers = 0 if task.setting == "no workers" else WORKERS
    return ((rows, rows.numpy()[:, 0]) for (rows,) in epochs(dataset, task, workers))


if __name__ == "__main__":
    main({"photos": photos, "cifar": cifar, "tokens": tokens})
