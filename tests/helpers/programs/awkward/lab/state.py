"""Datasets that the trainer changes between epochs, or that change themselves in a worker."""

import collections
import functools
import itertools
import logging
import multiprocessing

import numpy as np
import torch
from harness import case
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lab import config
from lab.common import Apply, Twelve, each_epoch
from lab.config import cfg

logger = logging.getLogger(__name__)
_calls = itertools.count()
_cache = {}


class Resized(Twelve):
    def __getitem__(self, index):
        return torch.full((config.SIZE, config.SIZE), index)


class Configured(Twelve):
    def __getitem__(self, index):
        return index * cfg["augment"]["gain"]


class Base(Twelve):
    level = None

    @classmethod
    def set_level(cls, level):
        cls.level = level


class Derived(Base):
    def __getitem__(self, index):
        return index, self.level


class Patched(Twelve):
    def load(self, index):
        return -1

    def __getitem__(self, index):
        return self.load(index)


@case
def one_element_of_a_large_array_edited_in_place(epochs):
    rows = np.zeros((12, 100_000), np.float32)
    loader = DataLoader(Apply(lambda index: rows[index].sum()), 4, num_workers=2)
    for epoch in epochs:
        rows[5, 54_321] += epoch
        yield list(loader)


@case
def tensor_labels_edited_in_place(epochs):
    table = torch.arange(36.0).reshape(12, 3)
    loader = DataLoader(TensorDataset(table[:, :2], table[:, 2]), 5, True, num_workers=2)
    for epoch in epochs:
        table[::2, 2] += epoch
        yield list(loader)


class NormalizesInPlace(Twelve):
    """Its bug, that a row changes each time it is read, must end with the worker."""

    def __init__(self):
        self.rows = np.ones((3, 100_000))

    def __getitem__(self, index):
        row = self.rows[index % 3]
        row *= 2 + self.epoch
        return row[:2].copy()


@case
def array_edited_in_place_by_the_workers(epochs):
    return each_epoch(DataLoader(NormalizesInPlace(), 2, num_workers=3), epochs)


@case
def replay_buffer_that_grows(epochs):
    buffer = collections.deque(maxlen=20)
    loader = DataLoader(
        buffer, 3, sampler=torch.utils.data.SequentialSampler(buffer), num_workers=2
    )
    for epoch in epochs:
        buffer.extend({"state": torch.rand(2), "reward": epoch} for _ in range(7 + epoch))
        yield list(loader)


class Counts(Twelve):
    """It counts its calls in the instance, in the class and in the module."""

    in_class = 0

    def __init__(self):
        self.in_instance = collections.defaultdict(lambda: 0)

    def __getitem__(self, index):
        self.in_instance[index % 2] += 1
        Counts.in_class += 1
        return self.epoch, self.in_instance[index % 2], Counts.in_class, next(_calls)


@case
def counters_start_again_in_each_epoch(epochs):
    return each_epoch(DataLoader(Counts(), 2, num_workers=3), epochs)


@case
def persistent_workers_keep_counters_and_miss_changes(epochs):
    sampler = DistributedSampler(dataset := Counts(), num_replicas=1, rank=0)
    pairs = torch.utils.data.StackDataset(dataset, range(12))
    loader = DataLoader(pairs, 2, sampler=sampler, num_workers=3, persistent_workers=True)
    for epoch in epochs:
        sampler.set_epoch(epoch)
        dataset.set_epoch(epoch)
        yield list(loader)


@functools.lru_cache(maxsize=2)
def load_volume(number):
    return torch.rand(4)


class Caches(Twelve):
    def __getitem__(self, index):
        first = _cache.setdefault(index % 3, index + 100 * self.epoch)
        return first, load_volume(index // 6)[index % 4]


@case
def caches_of_each_worker(epochs):
    return each_epoch(DataLoader(Caches(), 2, num_workers=2), epochs)


@case
def epoch_in_a_shared_tensor(epochs):
    shared = torch.zeros((), dtype=torch.int64).share_memory_()
    dataset = Apply(lambda index: index + 100 * shared)
    loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=True)
    for epoch in epochs:
        shared.fill_(epoch)
        yield list(loader)


class SharesAgain(Twelve):
    """It keeps its epoch as a Hugging Face stream does."""

    def __init__(self):
        self.shared = torch.tensor(0).share_memory_()

    def __setstate__(self, state):
        self.shared = state["shared"].share_memory_()

    def set_epoch(self, epoch):
        self.shared += epoch - self.shared

    def __getitem__(self, index):
        return index, int(self.shared)


@case
def epoch_in_a_tensor_that_unpickling_shares_again(epochs):
    return each_epoch(DataLoader(SharesAgain(), 4, num_workers=2), epochs)


class Curriculum(Twelve):
    def __init__(self):
        self.shared = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.shared.value = epoch

    def __getitem__(self, index):
        with self.shared.get_lock():
            return index, self.shared.value


@case
def epoch_in_a_multiprocessing_value(epochs):
    return each_epoch(DataLoader(Curriculum(), 2, num_workers=3, persistent_workers=True), epochs)


@case
def logging_level(epochs):
    loader = DataLoader(Apply(lambda index: logger.getEffectiveLevel()), 4, num_workers=2)
    for epoch in epochs:
        logger.setLevel(10 * (epoch + 1))
        yield list(loader)


@case
def teacher_model_updated_by_the_loop(epochs):
    teacher = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout()).requires_grad_(False)
    loader = DataLoader(Apply(lambda index: teacher(torch.rand(2))), 4, num_workers=2)
    for epoch in epochs:
        teacher[0].weight += epoch
        teacher.train(epoch < 2)
        yield list(loader)
