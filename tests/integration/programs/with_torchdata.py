"""Prints the batches of torchdata's StatefulDataLoader, and checks that its states resume."""

import random
import sys
import warnings

from torchdata.stateful_dataloader import StatefulDataLoader  # It is what imports torch.

# isort: split
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration

warnings.filterwarnings("ignore", ".*set_vital")
is_served = sys.argv[1] != "plain"


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), torch.rand(())])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        return (torch.tensor([index, random.random()]) for index in range(worker, 10, 2))


class WithState(Noisy):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def shuffled(**arguments):
    return StatefulDataLoader(Noisy(), 2, shuffle=True, num_workers=2, **arguments)


def prepared(**more):
    configuration = DataLoaderConfiguration(use_stateful_dataloader=True, **more)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    return accelerator.prepare(torch.utils.data.DataLoader(Noisy(), 2, True, num_workers=2))


def indices(batches):
    return [batch[:, 0].tolist() for batch in batches]


def check(make, saves_first=False):
    torch.manual_seed(0)
    loader, batches, states = make(), [], {}
    if saves_first:
        loader.state_dict()
    torch.rand(1)
    for _ in range(2):
        for batch in loader:
            assert batch.is_shared() != is_served
            batches.append(batch)
            states[len(batches)] = loader.state_dict()
        states[len(batches)] = loader.state_dict()
    print([batch.tolist() for batch in batches], torch.rand(1))
    half = len(batches) // 2
    for count, end in [(2, half), (half, 2 * half)] * is_served:
        resumed = make()
        resumed.load_state_dict(states[count])
        assert indices(resumed) == indices(batches[count:end]), (make, count)


def check_what_is_left_to_torchdata(state, expected):
    loader = shuffled()
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="torchdata wrote this state"):
        assert indices(loader) == expected
    assert not next(iter(loader)).is_shared()
    with pytest.warns(UserWarning, match="WithState is a map-style dataset with state_dict"):
        assert next(iter(StatefulDataLoader(WithState(), num_workers=1))).is_shared()


check(shuffled)
check(shuffled, saves_first=True)
check(lambda: shuffled(persistent_workers=True))
check(lambda: StatefulDataLoader(Stream(), 2, num_workers=2))
check(prepared)
if is_served:
    loader, resumed = prepared(use_seedable_sampler=True), prepared(use_seedable_sampler=True)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == indices(batches)
else:
    loader = shuffled()
    batches = iter(loader)
    next(batches)
    saved = loader.state_dict(), indices(batches)
    # The loaders that are made from now on are served, though their class is imported already.
    import zmqloader

    zmqloader.install()
    check_what_is_left_to_torchdata(*saved)
