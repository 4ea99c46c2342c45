"""A dataset in a module of its own, as users write them. It derives from torch's Dataset."""

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Noise(Dataset):
    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.random.default_rng(index).random((3, 32, 32), np.float32), index % 10


def make_loader(kind: type = DataLoader, **arguments: object) -> DataLoader:
    return kind(Noise(), 32, shuffle=True, generator=torch.Generator(), **arguments)
