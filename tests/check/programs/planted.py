"""Makes one loader for each planted fault. The report names each by its dataset's class."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from zmqloader import ZmqLoader


class Rows:
    def __init__(self):
        self.rows = np.random.default_rng(0).random((48, 20))
        self.rng = np.random.default_rng(0)
        self.reads = 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.load(index), "label": index % 3}

    def load(self, index):
        return self.rows[index]


class CopiedGenerator(Rows):
    def load(self, index):
        return self.rows[index] + self.rng.random() + random.random()


class SeededByWorkerId(Rows):
    def load(self, index):
        return self.rows[index] + np.random.rand()


class ConstantSeed(Rows):
    def load(self, index):
        torch.manual_seed(0)
        return self.rows[index] + torch.rand(20).numpy()


class Unseeded(Rows):
    def load(self, index):
        return self.rows[index] + np.random.default_rng().random()


class ByWorkerCount(Rows):
    def load(self, index):
        return self.rows[index] * get_worker_info().num_workers


class ByWorkerId(Rows):
    def load(self, index):
        return self.rows[index] + get_worker_info().id


class ByWorkerIdWhenSeeded(ByWorkerId):
    pass


class InPlace(Rows):
    def load(self, index):
        self.rows[index] += np.random.rand(20)
        return self.rows[index]


class Counting(Rows):
    def load(self, index):
        self.reads += 1
        return self.rows[self.reads % 48]


class WrappedIndex(Rows):
    def load(self, index):
        return self.rows[index % 30]


class ReusedWithLabel(Rows):
    buffer = np.zeros(20)

    def load(self, index):
        self.buffer[:] = self.rows[index]
        return self.buffer


class OverlappingBatches(Rows):
    pass


class Nan(Rows):
    def load(self, index):
        return self.rows[index] * (np.nan if index == 37 else 1)


class NanInCollate(Rows):
    pass


class Black(Rows):
    def __getitem__(self, index):
        image = self.rows[index].astype(np.uint8)
        return {"positionIds": np.arange(40), "resized_pose": image, "label": index % 3}


class Placeholders(Rows):
    def load(self, index):
        return self.rows[index] + random.random() if index % 4 else np.zeros(20)


class Raising(Rows):
    def load(self, index):
        return self.rows[index + 1]


class Unsharded(IterableDataset):
    def __iter__(self):
        return ({"id": number, "noise": random.random()} for number in itertools.count())


class UnshardedWithoutIds(IterableDataset):
    def __iter__(self):
        labels = random.Random(0)
        return ((torch.rand(3), labels.randrange(5)) for _ in itertools.count())


class LosesTheRemainder(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        share = 41 // worker.num_workers
        return iter(range(worker.id * share, (worker.id + 1) * share))


class ScaledByWorkers(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return ((n, n * worker.num_workers) for n in range(worker.id, 40, worker.num_workers))


class StreamWithGenerator(IterableDataset):
    rng = np.random.default_rng(0)

    def __iter__(self):
        worker = get_worker_info()
        return ((number, self.rng.random()) for number in range(worker.id, 40, worker.num_workers))


class UsedUp(IterableDataset):
    numbers = iter(range(20))

    def __iter__(self):
        return self.numbers


class ReusedBuffer(IterableDataset):
    def __iter__(self):
        buffer = np.zeros(3)
        for number in range(32):
            buffer[:] = number
            yield buffer


class Subclass(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset, 8, shuffle=True)


overlapping = [list(range(start, start + 9)) for start in range(0, 40, 8)]
loaders = [
    DataLoader(CopiedGenerator(), 8, num_workers=2),
    DataLoader(SeededByWorkerId(), 8, num_workers=2, worker_init_fn=np.random.seed),
    ZmqLoader(ConstantSeed(), 16, shuffle=True),
    ZmqLoader(Unseeded(), 8),
    ZmqLoader(ByWorkerCount(), 8, num_workers=2),
    DataLoader(ByWorkerId(), 8, num_workers=2),
    ZmqLoader(ByWorkerIdWhenSeeded(), 48, num_workers=2),
    Subclass(InPlace()),
    ZmqLoader(Counting(), 8, seeding="sample"),
    DataLoader(WrappedIndex(), 8),
    DataLoader(ReusedWithLabel(), 8),
    DataLoader(OverlappingBatches(), batch_sampler=overlapping),
    DataLoader(Nan(), 8),
    DataLoader(NanInCollate(), 8, collate_fn=lambda samples: {"mean": torch.zeros(0).mean()}),
    DataLoader(Black(), 8),
    DataLoader(Placeholders(), 16),
    DataLoader(Raising(), 8),
    DataLoader(Unsharded(), 64, num_workers=2),
    DataLoader(UnshardedWithoutIds(), 256, num_workers=2),
    ZmqLoader(LosesTheRemainder(), 4, num_workers=2),
    DataLoader(ScaledByWorkers(), 4, num_workers=2),
    DataLoader(StreamWithGenerator(), 4, num_workers=2),
    DataLoader(UsedUp(), 4),
    DataLoader(ReusedBuffer(), 4),
]
