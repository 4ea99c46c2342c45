"""Saves and resumes loaders that accelerate has prepared, in one process or under torchrun."""

import copy
import os
import random
import warnings

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torchdata.stateful_dataloader import StatefulDataLoader

from zmqloader import ZmqLoader, ZmqLoaderError

warnings.filterwarnings("ignore", ".*set_vital")
EPOCHS = 2


class Noisy:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([index, random.random()])


class Counting(torch.utils.data.IterableDataset):
    def __init__(self, noise=0):
        self.position, self.noise = 0, noise

    def __iter__(self):
        while self.position < 16:
            self.position += 1
            yield torch.tensor([self.position, self.noise * random.random()])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def accelerator_with(**configuration):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))


def shuffled(**options):
    return ZmqLoader(Noisy(), 2, shuffle=True, **options)


def prepare(make=shuffled, **configuration):
    torch.manual_seed(0)
    accelerator = accelerator_with(**configuration)
    return accelerator, accelerator.prepare(make())


def train(loader, save=None, epochs=EPOCHS):
    """Return the batches. `save` is given their count after each step and each epoch."""
    batches = []
    for epoch in range(loader.state_dict()["epoch"], epochs):
        for batch in loader:
            batches.append((epoch, batch.tolist()))
            torch.rand(3)  # as dropout would
            save and save(len(batches))
        save and save(len(batches))
    return batches


def main_process_state(loader):
    states = [loader.state_dict()]
    if torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(states)
    return states[0]


def check_resumes(make=shuffled, state_of=lambda loader: loader.state_dict(), **configuration):
    _, loader = prepare(make, **configuration)
    states = []
    batches = train(loader, lambda count: states.append((count, state_of(loader))))
    for count, state in states:
        _, loader = prepare(make, **configuration)
        torch.rand(5)
        loader.load_state_dict(state)
        assert loader.state_dict()["epoch"] == state["epoch"]
        assert train(loader) == batches[count:], (configuration, state["epoch"], state["batches"])


def check_save_state(make, only_main=False, **configuration):
    accelerator, loader = prepare(make, use_stateful_dataloader=True, **configuration)

    def save(count):
        if count == 3 and (accelerator.is_main_process or not only_main):
            accelerator.save_state(folder)

    folder = f"checkpoint-{make.__name__}-{only_main}"
    batches = train(loader, save)
    accelerator.wait_for_everyone()
    accelerator, loader = prepare(make, use_stateful_dataloader=True, **configuration)
    accelerator.load_state(folder)
    assert train(loader) == batches[3:], folder


def check_skipping(**configuration):
    """The batches after the skipped ones are the first run's, and so is the next epoch."""
    accelerator, loader = prepare(**configuration)
    batches = train(loader)
    _, loader = prepare(**configuration)
    rest = skip_first_batches(loader, 2)
    assert len(rest) == len(loader) - 2
    torch.manual_seed(0)
    if accelerator.num_processes > 1 and not configuration.get("dispatch_batches"):
        torch.empty((), dtype=torch.int64).random_()  # `prepare` drew the sampler's seed
    states = [(batch.tolist(), loader.state_dict()) for batch in rest]
    assert [(0, batch) for batch, _ in states] == batches[2 : len(loader)], configuration
    assert loader.state_dict()["epoch"] == 1
    _, loader = prepare(**configuration)
    loader.load_state_dict(states[0][1])
    assert train(loader, epochs=1) == batches[3 : len(loader)]


def check_methods(**configuration):
    _, loader = prepare(lambda: shuffled(num_workers=1, persistent_workers=True), **configuration)
    assert isinstance(loader, torch.utils.data.DataLoader)
    next(iter(loader))
    for batch in loader:
        assert not batch.is_shared()
        assert torch.equal(loader.replay(), batch)
    assert loader.state_dict()["epoch"] == 1
    assert loader.stats(reset=True).sources.keys() == {"local"}
    loader.close()
    loader.collate_fn = lambda _: torch.tensor(os.getpid())
    assert os.getpid() not in list(loader)
    assert loader.stats().samples == 16
    loader.collate_fn, loader.check_finite = lambda _: torch.tensor(torch.nan), True
    assert loader.check_finite
    with pytest.raises(ValueError, match="not finite"):
        list(loader)


def check_a_run_that_resumes_by_its_epoch_number():
    """transformers' Trainer calls `set_epoch`, skips batches, and saves no state of the loader."""

    def make():
        return shuffled(seeding="sample", generator=torch.Generator().manual_seed(1))

    batches = train(prepare(make, use_seedable_sampler=True)[1], epochs=3)
    _, loader = prepare(make, use_seedable_sampler=True)
    rest = skip_first_batches(loader, 3)
    rest.set_epoch(1)
    resumed = [(1, batch.tolist()) for batch in rest]
    loader.set_epoch(2)
    assert resumed + train(loader, epochs=3) == batches[8 + 3 :]


def check_states_from_elsewhere():
    loader = shuffled()
    batches = iter(loader)
    next(batches)
    before = shuffled()
    before.load_state_dict(loader.state_dict())
    _, prepared = prepare(lambda: before)
    assert [batch.tolist() for batch in prepared] == [batch.tolist() for batch in batches]
    assert len(list(copy.deepcopy(prepared))) == 8

    _, prepared = prepare(use_stateful_dataloader=True)
    with pytest.raises(ZmqLoaderError, match="torchdata's StatefulDataLoader wrote"):
        prepared.load_state_dict(StatefulDataLoader(Noisy(), 2).state_dict())

    _, prepared = prepare(stream)
    next(iter(prepared))
    prepared.load_state_dict(prepared.state_dict())
    with pytest.raises(ZmqLoaderError, match="only one of the two"):
        skip_first_batches(prepared, 1)


def check_the_last_batch_of_a_stateful_loader():
    _, loader = prepare(use_stateful_dataloader=True)
    *_, state = (loader.state_dict() for _ in loader)
    assert (state["epoch"], state["batches"]) == (1, 0)


def check_other_loaders_are_left_alone():
    _, loader = prepare(lambda: torch.utils.data.DataLoader(Noisy(), 2))
    assert not hasattr(loader, "stats")
    _, loader = prepare(lambda: StatefulDataLoader(Noisy(), 2), use_stateful_dataloader=True)
    assert all("_num_yielded" in loader.state_dict() for _ in loader)


def stream():
    return ZmqLoader(Counting(), 2)


def stream_with_a_worker():
    return ZmqLoader(Counting(noise=1), 2, num_workers=1)


def own_seed():
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    return shuffled()


check_resumes()
check_resumes(use_stateful_dataloader=True)
check_resumes(use_seedable_sampler=True)
check_resumes(dispatch_batches=True)
check_resumes(stream)
check_save_state(own_seed)
check_save_state(stream_with_a_worker)
check_skipping()
check_skipping(dispatch_batches=True)
if accelerator_with().num_processes == 1:
    check_resumes(lambda: ZmqLoader(Counting(noise=1), 2))
    check_methods()
    check_methods(use_stateful_dataloader=True)
    check_a_run_that_resumes_by_its_epoch_number()
    check_states_from_elsewhere()
    check_the_last_batch_of_a_stateful_loader()
    check_other_loaders_are_left_alone()
else:
    check_resumes(state_of=main_process_state)
    check_resumes(split_batches=True)
    check_resumes(stream, main_process_state, split_batches=True, use_stateful_dataloader=True)
    check_save_state(shuffled, only_main=True)
    torch.distributed.destroy_process_group()
