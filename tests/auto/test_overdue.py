"""`stats()` names a batch that one slow sample has held up."""

import os
import time

import pytest
from support import wait_until
from torch.utils.data import Subset

from zmqloader import ZmqLoader


class Uneven:
    def __init__(self, slow, seconds, only_once=None):
        self.slow, self.seconds, self.only_once = slow, seconds, only_once

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index in self.slow and not (self.only_once and os.path.exists(self.only_once)):
            if self.only_once:
                self.only_once.touch()
            time.sleep(self.seconds)
        return index


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_batch_and_its_sample_are_named(num_workers):
    loader = ZmqLoader(Uneven({22}, 0.4), 4, num_workers=num_workers)
    list(loader)
    worst = loader.stats().overdue[0]
    assert (worst.epoch, worst.batch, worst.sample) == (0, 5, 22)
    assert worst.seconds >= 0.4
    assert "Overdue: batch 5 of epoch 0, for the sample at index 22 (" in str(
        loader.stats(reset=True)
    )
    assert loader.stats().overdue == ()
    assert loader.replay(worst.batch, epoch=worst.epoch).tolist() == [20, 21, 22, 23]


@pytest.mark.parametrize(("samples", "batch_size"), [(range(4), 1), (range(4, 20), 4)])
def test_no_sample_is_blamed_if_all_of_a_batch_or_of_a_dataset_are_slow(samples, batch_size):
    slow = set(samples[:4])
    loader = ZmqLoader(Subset(Uneven(slow, 0.15), samples), batch_size)
    list(loader)
    assert loader.stats().slowest[0][1] >= 0.15
    # A busy machine may hold up any of the others.
    assert not [overdue for overdue in loader.stats().overdue if samples[overdue.sample] in slow]


def test_a_batch_is_named_while_it_is_still_overdue(tmp_path):
    """The sample hangs only once, so the report that comes with the batch knows nothing of it."""
    with ZmqLoader(
        Uneven({6}, 600, tmp_path / "tried"), 4, num_workers=1, hang_timeout=3
    ) as loader:
        iterator = iter(loader)
        next(iterator)
        wait_until(lambda: loader.stats().overdue, "the batch is named")
        assert next(iterator).tolist() == [4, 5, 6, 7]
        assert loader.stats().overdue[0][:3] == (0, 1, 6)
