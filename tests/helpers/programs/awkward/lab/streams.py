"""IterableDatasets."""

import itertools
import random
from pathlib import Path

import torch
from harness import case
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

from lab.common import each_epoch


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


class Shards(Stream):
    def __init__(self, *lengths):
        self.lengths = lengths

    def __iter__(self):
        worker, shards = get_worker_info(), list(enumerate(self.lengths))
        random.Random(self.epoch).shuffle(shards)
        for shard, length in shards[worker.id :: worker.num_workers]:
            for position in range(length):
                yield 100 * shard + position + torch.rand(()) + self.epoch


@case
def uneven_shards(epochs):
    return each_epoch(DataLoader(Shards(5, 9, 0, 2, 7), 4, num_workers=3), epochs)


@case
def fewer_shards_than_workers_and_drop_last(epochs):
    return each_epoch(DataLoader(Shards(7, 1, 4), 2, num_workers=5, drop_last=True), epochs)


@case
def chained_streams_without_batching(epochs):
    loader = DataLoader(ChainDataset([Shards(1, 3), last := Shards(2, 1, 2)]), None, num_workers=2)
    for epoch in epochs:
        last.set_epoch(epoch)
        yield list(loader)


class ShuffledLines(Stream):
    """It does not shard itself, so each worker gives every line."""

    def __iter__(self):
        buffer = []
        with open("corpus.txt") as lines:
            for line in lines:
                buffer.append(line)
                if len(buffer) > 3:
                    yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


@case
def shuffle_buffer_over_a_growing_file(epochs):
    loader = DataLoader(ShuffledLines(), 3, num_workers=2)
    for epoch in epochs:
        Path("corpus.txt").write_text("\n".join(map(str, range(7 + epoch))))
        yield list(loader)


class Endless(Stream):
    def __iter__(self):
        return self

    def __next__(self):
        return self.epoch + random.random()


@case
def endless_stream_that_is_its_own_iterator(epochs):
    loader = DataLoader(Endless(), 2, num_workers=3)
    for epoch in epochs:
        loader.dataset.set_epoch(epoch)
        yield list(itertools.islice(loader, 7))


class Range(Stream):
    def __iter__(self):
        return iter(range(self.start, self.end))


def split_range(worker):
    dataset = get_worker_info().dataset
    dataset.start, dataset.end = worker**2, (worker + 1) ** 2 + dataset.epoch


@case
def stream_sharded_by_worker_init_fn(epochs):
    return each_epoch(DataLoader(Range(), 2, num_workers=3, worker_init_fn=split_range), epochs)


class CountsItsPasses(Stream):
    def __init__(self):
        self.passes, self.shared = 0, torch.zeros(1).share_memory_()

    def set_epoch(self, epoch):
        self.shared[0] = epoch

    def __iter__(self):
        self.passes += 1
        for _ in range(self.passes + 2 * get_worker_info().id):
            yield self.passes, self.shared.item(), random.random()


@case
def persistent_stream_that_counts_its_passes(epochs):
    loader = DataLoader(CountsItsPasses(), 2, num_workers=3, persistent_workers=True)
    return each_epoch(loader, epochs)
