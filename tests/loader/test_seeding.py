import random

import numpy as np
import torch
from samples import draws
from support import assert_same

from zmqloader import ZmqLoader

GENERATORS = ["python", "numpy", "torch", "opencv"]


def epochs(count, seed=0, **arguments):
    generator = torch.Generator().manual_seed(seed)
    loader = ZmqLoader(draws(12), 2, generator=generator, **arguments)
    return [batch for _ in range(count) for batch in loader]


def numbers(batches):
    return [value for batch in batches for name in GENERATORS for value in batch[name].tolist()]


def test_batches_do_not_depend_on_the_workers(anywhere):
    assert_same(epochs(2, shuffle=True, **anywhere), epochs(2, shuffle=True, num_workers=3))


def test_a_library_imported_by_the_first_sample_is_seeded_too(start_pool):
    assert_same(epochs(1, pools=start_pool(workers=1).address), epochs(1))


def test_no_two_batches_epochs_ranks_seeds_or_libraries_draw_alike(monkeypatch):
    drawn = numbers(epochs(3, num_workers=1, persistent_workers=True))
    drawn += numbers(epochs(1, seed=1))
    monkeypatch.setenv("RANK", "1")
    drawn += numbers(epochs(1))
    assert len(set(drawn)) == len(drawn) == 5 * 12 * 4


def test_loading_in_process_leaves_the_models_generators_alone():
    def next_draws(load):
        random.seed(1)
        np.random.seed(2)
        torch.manual_seed(3)
        load()
        return random.random(), np.random.random(), torch.rand(()).item()

    assert next_draws(lambda: epochs(1)) == next_draws(lambda: None)
