"""Runs a training loop to a point, and goes on from there in a loader made anew."""

import io
import random

import numpy as np
import torch


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def plain(batch):
    return [part.tolist() for part in batch]


def train(loader, epochs, state=None, set_epoch=None):
    """Return the batches, and each place with its state: after each batch, and each epoch."""
    batches, states = [], []
    with loader:
        if state is not None:
            loader.load_state_dict(through_a_file(state))
        for epoch in range(state["epoch"] if state else 0, epochs):
            if set_epoch:
                set_epoch(loader, epoch)
            iterator = iter(loader)
            states.append((len(batches), loader.state_dict()))
            for batch in iterator:
                batches.append((epoch, plain(batch)))
                torch.rand(3)  # as dropout would
                states.append((len(batches), loader.state_dict()))
            states.append((len(batches), loader.state_dict()))
    return batches, states


def assert_resumes(make, first, second, epochs=2, every=1, set_epoch=None):
    """`first` and `second` are the arguments of `make` before and after the restart."""
    seed_all(0)
    batches, states = train(make(**first), epochs, set_epoch=set_epoch)
    for number, (count, state) in enumerate(states[::every]):
        seed_all(99)
        rest, later = train(make(**second), epochs, state, set_epoch)
        assert rest == batches[count:], f"from {state['epoch']}:{state['batches']}"
        if later:  # and once more, from the resumed run's own state
            more, state = later[number % min(3, len(later))]
            assert train(make(**second), epochs, state, set_epoch)[0] == batches[count + more :]
    return batches
