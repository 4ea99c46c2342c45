"""A project of ordinary but awkward datasets, which knows nothing of zmqloader.

The arguments are the epochs' numbers. This script has the cases whose code must be in `__main__`,
and those that change the state of other modules. The package `lab` has the rest.
"""

import argparse
import enum
import functools
import os
import random
import sys
from dataclasses import dataclass
from typing import NamedTuple

import harness
import torch
from harness import case
from lab import batches, config, files, randomness, state, streams  # noqa: F401
from lab.common import Apply
from lab.registry import TRANSFORMS, Named
from torch.utils.data import DataLoader, Dataset

STRENGTH = 0
args = argparse.Namespace(offset=0)


def strengthen(index):
    return index * STRENGTH + random.random()


@case
def global_of_the_script(epochs):
    global STRENGTH
    loader = DataLoader(Apply(strengthen), 4, num_workers=2)
    for epoch in epochs:
        STRENGTH = epoch
        yield list(loader)


class ReadsArguments(Dataset):
    power = 1

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index**self.power + args.offset


@case
def parsed_arguments_and_class_attribute_of_the_script(epochs):
    loader = DataLoader(ReadsArguments(), 4, num_workers=2)
    for epoch in epochs:
        args.offset, ReadsArguments.power = 10 * epoch, epoch + 1
        yield list(loader)


@case
def global_of_a_module(epochs):
    loader = DataLoader(state.Resized(), 4, num_workers=2)
    for epoch in epochs:
        config.SIZE = 2 + epoch
        yield list(loader)


@case
def nested_configuration_imported_by_name(epochs):
    loader = DataLoader(state.Configured(), 4, num_workers=3)
    for epoch in epochs:
        config.cfg["augment"]["gain"] = 1 + epoch
        yield list(loader)


@case
def class_attribute_of_a_base_class(epochs):
    loader = DataLoader(state.Derived(), 4, num_workers=2)
    for epoch in epochs:
        state.Base.set_level(epoch)
        yield list(loader)


@case
def training_and_validation_at_once(epochs):
    training, validation = (DataLoader(state.Derived(), 2, num_workers=2) for _ in range(2))
    for epoch in epochs:
        state.Base.level, seen = epoch, []
        for step, batch in enumerate(training):
            seen.append(batch)
            if step == 0:
                state.Base.level = -1
                seen += validation
        yield seen


@case
def method_patched_by_the_script(epochs):
    loader = DataLoader(state.Patched(), 4, num_workers=2)
    for epoch in epochs:
        state.Patched.load = lambda self, index, shift=epoch: index + 100 * shift
        yield list(loader)


@case
def registry_filled_by_the_script(epochs):
    loader = DataLoader(Named("double", "custom"), 4, num_workers=2)
    for epoch in epochs:
        TRANSFORMS["custom"] = functools.partial(pow, exp=epoch + 1)
        yield list(loader)


@case
def registry_filled_by_importing_a_plugin(epochs):
    import lab.plugin  # noqa: F401

    for epoch in epochs:
        yield list(DataLoader(Named("negate", *["double"] * epoch), 4, num_workers=2))


@case
def lambda_that_reads_the_loop_variable(epochs):
    epoch = None
    loader = DataLoader(Apply(lambda index: index + 100 * epoch), 4, num_workers=2)
    for epoch in epochs:  # noqa: B007
        yield list(loader)


@case
def class_defined_in_a_function(epochs):
    weights = [1]

    class Local(Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return index * sum(weights)

    loader = DataLoader(Local(), 2, num_workers=3)
    for epoch in epochs:
        weights.append(epoch)
        yield list(loader)


class Phase(enum.Enum):
    WARM_UP, MAIN, COOL_DOWN = range(3)


class Pair(NamedTuple):
    image: torch.Tensor
    phase: int


@dataclass
class Batch:
    pairs: Pair
    size: int


class Phased(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return Pair(torch.rand(2) * (self.phase is Phase.MAIN), self.phase.value)


@case
def enum_named_tuple_and_dataclass_of_the_script(epochs):
    def collate(samples):
        return Batch(torch.utils.data.default_collate(samples), len(samples))

    loader = DataLoader(Phased(), 4, num_workers=2, collate_fn=collate)
    for epoch in epochs:
        loader.dataset.phase = Phase(epoch)
        yield [(batch, type(batch) is Batch, type(batch.pairs) is Pair) for batch in loader]


@case
def environment_variable(epochs):
    dataset = Apply(lambda index: f"{os.environ.get('LAB_SPLIT', 'unset')}/{index}")
    loader = DataLoader(dataset, 4, num_workers=2)
    for epoch in epochs:
        os.environ["LAB_SPLIT"] = f"fold{epoch}"
        if epoch == 2:
            del os.environ["LAB_SPLIT"]
        yield list(loader)


@case
def default_dtype(epochs):
    loader = DataLoader(Apply(lambda index: torch.rand(3) + index / 3), 4, num_workers=2)
    try:
        for epoch in epochs:
            torch.set_default_dtype([torch.float64, torch.float32, torch.bfloat16][epoch])
            yield list(loader)
    finally:
        torch.set_default_dtype(torch.float32)


class BadSample(Exception):
    pass


def fail_on(bad, index):
    if index == bad:
        raise BadSample(index)
    return {}[index] if index == 11 - bad else random.random()


@case
def errors_caught_by_the_loop(epochs):
    for epoch in epochs:
        iterator = iter(DataLoader(Apply(functools.partial(fail_on, 2 * epoch)), 2, num_workers=2))
        seen = []
        for _ in range(len(iterator)):
            try:
                seen.append(next(iterator))
            except (BadSample, KeyError) as error:
                seen.append(type(error).__name__)
        yield seen


if __name__ == "__main__":
    harness.main(list(map(int, sys.argv[1:])))
