"""A mosaic augmentation that reads other samples, and gives NaN only when there are workers.

The dataset opens its file once. Forked workers share that file's position, so each moves it under
the others, which then read floats from the wrong bytes. They also all copy one random generator.
"""

import tempfile
import time

import numpy as np
import torch
from side_by_side import side_by_side

TILE = 256


class Mosaic:
    def __init__(self, file, length):
        self.file = file
        self.length = length
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return self.length

    def read_tile(self, index):
        self.file.seek(index * (1 + 4 * TILE))
        self.file.read(1)  # a header
        time.sleep(0.0005)  # stands for parsing it
        return np.frombuffer(self.file.read(4 * TILE).ljust(4 * TILE, b"\xff"), np.float32)

    def __getitem__(self, index):
        others = self.rng.integers(self.length, size=3)
        return np.concatenate([self.read_tile(i) for i in (index, *others)])


def scenario(loader_class):
    tiles = np.random.default_rng(1).random((128, TILE), np.float32)
    with tempfile.NamedTemporaryFile() as saved:
        saved.write(b"".join(b"\x01" + tile.tobytes() for tile in tiles))
        saved.flush()
        losses = []
        for num_workers in 0, 1, 3:
            torch.manual_seed(0)
            with open(saved.name, "rb", buffering=0) as file:
                loader = loader_class(
                    Mosaic(file, len(tiles)), 8, num_workers=num_workers, timeout=0
                )
                losses.append(sum(batch.mean().item() for batch in loader))
    return "loss with 0, 1 and 3 workers: " + " ".join(map(repr, losses))


if __name__ == "__main__":
    side_by_side(scenario)
