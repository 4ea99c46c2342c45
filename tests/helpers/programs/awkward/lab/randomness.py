"""Datasets that draw random numbers, or that ask which worker they are in."""

import itertools
import os
import random
from random import choice

import numpy as np
import torch
from harness import case
from torch.utils.data import DataLoader, get_worker_info

from lab.common import Apply, Twelve, each_epoch

RNG = np.random.default_rng(1)
_worker_name = None


class Noisy(Twelve):
    def __getitem__(self, index):
        drawn = torch.randn(2), np.random.normal(size=2), random.gauss(0, 1), choice("abcdef")
        return index, self.epoch, drawn


@case
def global_generators(epochs):
    return each_epoch(DataLoader(Noisy(), 2, shuffle=True, num_workers=3), epochs)


@case
def more_workers_than_batches(epochs):
    return each_epoch(DataLoader(Noisy(), 5, drop_last=True, num_workers=5), epochs)


@case
def generator_given_to_the_loader(epochs):
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=2, generator=torch.Generator())
    for epoch in epochs:
        loader.generator.manual_seed(epoch)
        yield list(loader)


@case
def loop_that_draws_and_breaks_early(epochs):
    loader = DataLoader(Noisy(), 1, shuffle=True, num_workers=3, prefetch_factor=1)
    for epoch in epochs:
        yield [(batch, torch.rand(1)) for batch in itertools.islice(loader, 2 + epoch)]


@case
def persistent_generators_run_on(epochs):
    loader = DataLoader(Noisy(), 2, sampler=(order := []), num_workers=3, persistent_workers=True)
    for epoch in epochs:
        order[:] = range(epoch, 12)
        yield list(loader)


@case
def persistent_workers_after_a_break(epochs):
    """The workers have made batches that the loop never took, and have drawn numbers for them."""
    loader = DataLoader(Noisy(), 1, num_workers=2, persistent_workers=True)
    for epoch in epochs:
        yield list(itertools.islice(loader, 2 + epoch))


class OwnsGenerators(Twelve):
    def __init__(self):
        self.numpy, self.legacy = np.random.default_rng(1), np.random.RandomState(2)
        self.python, self.torch = random.Random(3), torch.Generator().manual_seed(4)

    def __getitem__(self, index):
        drawn = self.numpy.random(), self.legacy.rand(), self.python.random()
        return *drawn, torch.rand(1, generator=self.torch)


@case
def owned_generators_that_the_trainer_advances(epochs):
    loader = DataLoader(OwnsGenerators(), 2, num_workers=3)
    for epoch in epochs:
        for _ in range(epoch):
            loader.dataset[0]
        yield list(loader)


class DrawsFromTheModule(Twelve):
    def __getitem__(self, index):
        return RNG.random()


@case
def generator_of_a_module(epochs):
    loader = DataLoader(DrawsFromTheModule(), 4, num_workers=2)
    for epoch in epochs:
        RNG.random(epoch)
        yield list(loader)


def seed_owned_generators(worker):
    info = get_worker_info()
    info.dataset.numpy = np.random.default_rng([info.seed, info.dataset.epoch])
    info.dataset.python.seed(worker)


@case
def worker_init_fn_seeds_the_dataset(epochs):
    loader = DataLoader(OwnsGenerators(), 2, num_workers=3, worker_init_fn=seed_owned_generators)
    return each_epoch(loader, epochs)


@case
def worker_init_fn_seeds_numpy(epochs):
    for epoch in epochs:
        seed = lambda worker, epoch=epoch: np.random.seed(10 * epoch + worker)  # noqa: E731
        yield list(DataLoader(Noisy(), 4, num_workers=2, worker_init_fn=seed))


def name_worker(worker):
    global _worker_name
    _worker_name = f"{_worker_name} {worker}"
    os.environ["LAB_WORKER"] = os.environ.get("LAB_WORKER", "") + str(worker)


class Names(Twelve):
    def __getitem__(self, index):
        return self.epoch, _worker_name, os.environ["LAB_WORKER"]


@case
def worker_init_fn_sets_a_global_and_a_variable(epochs):
    return each_epoch(DataLoader(Names(), 2, num_workers=4, worker_init_fn=name_worker), epochs)


def describe_worker(index):
    info = get_worker_info()
    seeds = str(info.seed), str(torch.initial_seed())
    return info.id, info.num_workers, seeds, len(info.dataset), torch.get_num_threads()


@case
def worker_info_as_the_number_of_workers_changes(epochs):
    loader = DataLoader(Apply(describe_worker), 2, num_workers=1)
    for epoch in epochs:
        loader.num_workers = 1 + 2 * epoch
        yield list(loader)
