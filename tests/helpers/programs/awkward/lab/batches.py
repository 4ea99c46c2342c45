"""Samplers, collate functions and datasets that are made of other datasets."""

import collections
import random
from dataclasses import dataclass

import numpy as np
import torch
from harness import case
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader

from lab.common import Apply, Twelve, each_epoch
from lab.randomness import Noisy

Box = collections.namedtuple("Box", "corners label")


@dataclass(frozen=True)
class Padded:
    tokens: torch.Tensor
    lengths: list


class Pad:
    value = 0

    def __call__(self, sequences):
        random.shuffle(sequences)
        return Padded(pad_sequence(sequences, True, self.value), list(map(len, sequences)))


@case
def collate_object_that_changes(epochs):
    dataset = Apply(lambda index: torch.arange(index + 1))
    loader = DataLoader(dataset, 4, num_workers=2, collate_fn=Pad())
    for epoch in epochs:
        loader.collate_fn.value = -epoch
        yield list(loader)


class MultiScale(Twelve):
    """As in YOLOv3, its collate method counts the batches and resizes the later samples."""

    size, batches = 1, 0

    def __getitem__(self, index):
        return torch.full((self.size,), index)

    def collate(self, samples):
        self.batches += 1
        self.size = self.batches + self.epoch + random.randrange(3)
        return torch.stack(samples)


@case
def collate_method_that_changes_its_dataset(epochs):
    dataset = MultiScale()
    return each_epoch(DataLoader(dataset, 2, num_workers=3, collate_fn=dataset.collate), epochs)


class Detections(Twelve):
    def __getitem__(self, index):
        box = Box(np.random.rand(index % 3, 4).astype(np.float16), np.int8(self.epoch))
        meta = collections.OrderedDict(name=f"é{index}", raw=b"\0", crowd=None, flipped=index > 5)
        return {"box": box, "meta": meta, index: torch.rand(2, 3).T.bfloat16()}


@case
def nested_samples_without_batching(epochs):
    return each_epoch(DataLoader(Detections(), None, num_workers=2), epochs)


@case
def ragged_samples_zipped_by_a_lambda(epochs):
    loader = DataLoader(Detections(), 5, num_workers=2, collate_fn=lambda samples: tuple(samples))
    return each_epoch(loader, epochs)


class SizedBatches:
    """A batch sampler whose indices are tuples, and whose batches have different lengths."""

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(12)
        for size, part in enumerate(np.split(order, [1, 4, 9]), 1):
            yield [(index, size) for index in part]


@case
def batch_sampler_of_tuples(epochs):
    dataset = Apply(lambda key: torch.rand(key[1]) + key[0])
    loader = DataLoader(dataset, batch_sampler=SizedBatches(), num_workers=3)
    for epoch in epochs:
        loader.batch_sampler.epoch = epoch
        yield list(loader)


@case
def weighted_sampler_for_hard_examples(epochs):
    sampler = data.WeightedRandomSampler(torch.ones(12), 10)
    loader = DataLoader(Noisy(), 4, sampler=sampler, num_workers=2)
    for epoch in epochs:
        sampler.weights[epoch] += 20
        yield list(loader)


@case
def dictionary_with_a_sampler_of_keys(epochs):
    words = {word: len(word) for word in "the quick brown fox jumps".split()}
    loader = DataLoader(words, 2, sampler=words.keys(), num_workers=2)
    for epoch in epochs:
        words["z" * epoch] = epoch
        yield list(loader)


@case
def subsets_that_share_a_dataset_concatenated(epochs):
    first, second = data.random_split(shared := Noisy(), [7, 5])
    loader = DataLoader(first + data.Subset(second, np.array([4, 0])), 2, True, num_workers=3)
    for epoch in epochs:
        shared.set_epoch(epoch)
        yield list(loader)


class ReadsBatches(Twelve):
    def __getitems__(self, indices):
        return list(np.add(indices, np.random.rand() + self.epoch))


@case
def getitems(epochs):
    return each_epoch(DataLoader(ReadsBatches(), 5, shuffle=True, num_workers=2), epochs)


class RebuildsItsTable(Twelve):
    __slots__ = ("table",)

    def __getstate__(self):
        return {"epoch": self.epoch}

    def __setstate__(self, state):
        self.set_epoch(state["epoch"])

    def set_epoch(self, epoch):
        self.epoch, self.table = epoch, memoryview(bytes(range(epoch, epoch + 12)))

    def __getitem__(self, index):
        return self.table[index]


@case
def dataset_with_its_own_pickling(epochs):
    return each_epoch(DataLoader(RebuildsItsTable(), 4, num_workers=2), epochs)


@case
def two_loaders_zipped(epochs):
    dataset = Noisy()
    labelled, unlabelled = (DataLoader(dataset, size, True, num_workers=2) for size in (3, 2))
    for epoch in epochs:
        dataset.set_epoch(epoch)
        yield list(zip(labelled, unlabelled, strict=False))
