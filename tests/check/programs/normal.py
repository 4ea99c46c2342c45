"""Makes loaders that have no fault, although each resembles one that has. Then it trains."""

import atexit
import itertools
import os
import random
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, get_worker_info

from zmqloader import ZmqLoader


class Rows:
    rows = np.random.default_rng(0).random((41, 20))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index], "label": 0, "attention_mask": np.ones(400), "pad": [0] * 8}


class Augmented(Rows):
    def __getitem__(self, index):
        return self.rows[index] + self.rng.random(), random.random() < 0.03, os.getpid()


def give_generator(_):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


class OwnGenerator(Rows):
    rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.rows[index] + self.rng.random()


class SeededByIndex(Rows):
    def __getitem__(self, index):
        np.random.seed(index)
        return np.random.rand(20) + np.random.default_rng(index).random()


class Balanced:
    def __iter__(self):
        return iter(np.random.randint(0, 41, 41).tolist())


class Connected(Rows):
    connection = sqlite3.connect(":memory:")

    def __getitem__(self, index):
        return self.rows[index], self.connection is None


class Piped(Rows):
    cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def __init__(self):
        self.pipes = self.cat.stdin, self.cat.stdout

    def __getitem__(self, index):
        self.pipes[0].write(bytes([index]))
        return self.rows[self.pipes[1].read(1)[0]]


class NanRemoved(Rows):
    def __getitem__(self, index):
        return torch.tensor([index, np.nan])


class OneQueryInEachBatch(Rows):
    def __getitem__(self, index):
        return self.rows[index // 8], np.random.default_rng(42).permutation(self.rows)[index]


class Dropout(Rows):
    def __getitem__(self, index):
        return self.rows[index] * (random.random() > 0.3)


class Categories:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return np.array([index % 2, index // 2 % 2]), index // 4 % 2


class Huge:
    def __len__(self):
        return 10**15

    def __getitem__(self, index):
        return index


class Endless(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for position, number in enumerate(itertools.count(worker.id, worker.num_workers)):
            yield {"id": number, "position": position, "label": position % 2, "x": torch.rand(3)}


class MadeUp(IterableDataset):
    def __iter__(self):
        return ((torch.randn(3), random.randrange(3)) for _ in range(30))


class ByRankAndWorker(IterableDataset):
    def __iter__(self):
        worker, rank, ranks = get_worker_info(), 1, 2
        first, step = rank * worker.num_workers + worker.id, ranks * worker.num_workers
        return ((Rows.rows[index], index % 2) for index in range(first, 40, step))


class Packed(IterableDataset):
    """Two workers give 15 samples, and one gives 16."""

    def __iter__(self):
        worker = get_worker_info()
        tokens = Rows.rows[worker.id :: worker.num_workers].ravel()
        return (tokens[end - 51 : end] for end in range(51, len(tokens), 51))


class OneShot(Rows):
    """Its file and its generator show whether the check has read the trainer's own copy."""

    def __init__(self):
        Path("rows").write_bytes(bytes(range(41)))
        self.file = open("rows", "rb", buffering=0)  # noqa: SIM115
        self.readers = []

    def __getitem__(self, index):
        self.readers.append(os.getpid())
        self.file.seek(index)
        return float(self.file.read(1)[0]) + random.random()


def save(*_):
    Path("saved").touch()


loaders = [
    DataLoader(Rows(), 8, num_workers=2),
    DataLoader(Augmented(), 8, shuffle=True, num_workers=2, worker_init_fn=give_generator),
    ZmqLoader(OwnGenerator(), 8, sampler=RandomSampler(Rows(), True), num_workers=2),
    DataLoader(SeededByIndex(), 16, sampler=Balanced()),
    DataLoader(Connected(), 2, sampler=[*range(41), 0, 1, 2]),
    DataLoader(NanRemoved(), 8, collate_fn=lambda rows: torch.stack(rows).nan_to_num()),
    DataLoader(OneQueryInEachBatch(), 8),
    DataLoader(Piped(), 16, num_workers=1),
    DataLoader(Dropout(), 16),
    DataLoader(Categories(), 16),
    DataLoader(Huge(), 256),
    DataLoader(MadeUp(), 8, num_workers=2),
    DataLoader(Endless(), 64, num_workers=2),
    DataLoader(ByRankAndWorker(), 4, num_workers=2),
    DataLoader(Packed(), 4, num_workers=2),
]

dataset = OneShot()
states = random.getstate(), np.random.get_state()[1].tolist()
batches = iter(DataLoader(dataset, 8))
assert (dataset.readers, dataset.file.tell()) == ([], 0)
assert states == (random.getstate(), np.random.get_state()[1].tolist())
next(batches)


class AfterAPeek(Rows):
    pass


atexit.register(save)
signal.signal(signal.SIGTERM, save)
# This process outlives its parent, in a session of its own.
start_orphan = "import subprocess as s; print(s.Popen(['sleep', '100'], stdout=s.DEVNULL).pid)"
orphan = subprocess.check_output([sys.executable, "-Ic", start_orphan], start_new_session=True)
Path("pids").write_text(f"{os.getpid()} {int(orphan)}")
weight = torch.zeros(20, requires_grad=True)
try:
    weight.sum().backward()  # With the first call of grad, this makes two backward passes.
    for batch in ZmqLoader(AfterAPeek(), 41, num_workers=1):
        torch.autograd.grad((batch["x"] * weight).sum(), weight)
finally:
    save()
