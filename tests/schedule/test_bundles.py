"""Small batches share messages, and nothing else about them changes."""

import multiprocessing
import os
import time
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from support import DEADLINE, assert_same
from torch.utils.data import RandomSampler, SequentialSampler

from zmqloader import PoolError, ShardSampler, ZmqLoader
from zmqloader._schedule import bundles
from zmqloader._schedule.bundles import BUNDLE_BYTES, BundleSize
from zmqloader._schedule.scheduler import Scheduler
from zmqloader._trainer.engine.receiver import Receiver
from zmqloader._wire import messages
from zmqloader._wire.messages import LARGEST_BUNDLE
from zmqloader._wire.signing import Session

LENGTH = 600
ODD_ONE = 200


class Noise:
    def __init__(self, size=4):
        self.size = size

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return index, torch.rand(self.size)


class Odd(Noise):
    """One sample raises, crashes, or waits until a file exists."""

    def __init__(self, fault, gate=None):
        self.fault, self.gate = fault, gate

    def __getitem__(self, index):
        if index == ODD_ONE and self.fault == "raise":
            raise KeyError("odd")
        if index == ODD_ONE and self.fault == "crash":
            os._exit(7)
        deadline = time.monotonic() + DEADLINE
        while index == ODD_ONE and not self.gate.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return index


class Growing(Noise):
    def __getitem__(self, index):
        return np.full(BUNDLE_BYTES + 1 if index >= ODD_ONE else 1, index % 251, np.uint8)


class OwnSampler(SequentialSampler):
    pass


def seeded(dataset, **arguments):
    generator = torch.Generator().manual_seed(0)
    return ZmqLoader(dataset, None, generator=generator, timeout=DEADLINE, **arguments)


@pytest.fixture
def sent(monkeypatch):
    """Makes every batch count as quick, and counts the kinds of message that the trainer signs."""
    counts, sign = Counter(), Session.sign

    def counting(session, message):
        counts[type(message)] += 1
        return sign(session, message)

    monkeypatch.setattr(bundles, "BUNDLE_SECONDS", 1024.0)
    monkeypatch.setattr(Session, "sign", counting)
    return counts


@pytest.mark.parametrize("size", [4, 8192])  # in the description, and in a chunk
def test_bundles_take_fewer_messages_and_keep_the_bytes(sent, workers, size):
    expected = list(seeded(Noise(size), shuffle=True, num_workers=1, prefetch_factor=8))
    sent.clear()
    assert_same(list(seeded(Noise(size), shuffle=True, **workers)), expected)
    assert sent[messages.Task] + sent[messages.Tasks] < LENGTH / 3


@pytest.mark.parametrize(
    "arguments",
    [
        {"prefetch_factor": 2},
        {"seeding": "worker"},
        {"sampler": OwnSampler(Noise())},
        {"sampler": RandomSampler(Noise(), replacement=True, generator=torch.Generator())},
    ],
)
def test_the_window_stays_narrow_where_it_could_matter(sent, arguments):
    batches = iter(seeded(Noise(), num_workers=2, **arguments))
    for taken, _ in enumerate(islice(batches, 100), 1):
        assert batches._epoch_run.index_stream.drawn == taken + 4


@pytest.mark.parametrize("taken", [LENGTH - 20, LENGTH - 3])
def test_an_abandoned_epoch_leaves_the_generator_as_the_usual_window_does(sent, taken):
    def state_after(**arguments):
        loader = seeded(Noise(), shuffle=True, num_workers=2, **arguments)
        assert len(list(islice(loader, taken))) == taken
        return loader.generator.get_state()

    assert torch.equal(state_after(), state_after(prefetch_factor=2))


@pytest.mark.parametrize("sampler", [RandomSampler, ShardSampler])
def test_a_state_from_the_middle_of_a_bundle_resumes(sent, sampler):
    first, second = (seeded(Noise(), sampler=sampler(Noise()), num_workers=2) for _ in range(2))
    batches = iter(first)
    assert len(list(islice(batches, 111))) == 111
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))


@pytest.mark.parametrize("kind", ["Value", "RawValue", "tensor"])
def test_what_the_loop_shares_with_the_dataset_takes_effect_within_the_usual_window(sent, kind):
    if kind == "tensor":
        step = torch.zeros((), dtype=torch.int64).share_memory_()
        read, write = step.item, step.fill_
    else:
        step = getattr(multiprocessing, kind)("i", 0)
        read, write = partial(getattr, step, "value"), partial(setattr, step, "value")
    for number, seen in enumerate(
        seeded(range(LENGTH), num_workers=2, collate_fn=lambda _: read())
    ):
        assert number - seen <= 6
        write(number)


def test_a_finished_batch_does_not_wait_for_a_slow_one_behind_it(sent, tmp_path):
    batches = iter(seeded(Odd("wait", tmp_path / "gate"), num_workers=1))
    assert list(islice(batches, ODD_ONE)) == list(range(ODD_ONE))
    (tmp_path / "gate").touch()
    assert list(batches) == list(range(ODD_ONE, LENGTH))


@pytest.mark.parametrize(("fault", "error"), [("raise", KeyError), ("crash", PoolError)])
def test_a_fault_costs_only_its_own_batch_and_names_it(sent, fault, error):
    batches = iter(seeded(Odd(fault), num_workers=2))
    assert list(islice(batches, ODD_ONE)) == list(range(ODD_ONE))
    with pytest.raises(error) as caught:
        next(batches)
    assert caught.match(f"batch {ODD_ONE}") and caught.match(f"index {ODD_ONE}")
    assert list(batches) == list(range(ODD_ONE + 1, LENGTH))


def test_no_batch_of_a_bundle_is_skipped_before_the_loaders_own_error(sent):
    batches, taken = iter(seeded(range(LENGTH), num_workers=2, device="cpu")), []
    engine = batches._epoch._engine
    while not engine._ready:
        taken.append(next(batches))
        time.sleep(0.001)
    engine._background_error = OSError("odd")
    with pytest.raises(OSError, match="odd"):
        for batch in batches:
            taken.append(batch)
    assert taken == list(range(len(taken)))


def test_large_batches_are_kept_only_within_the_usual_window(sent, monkeypatch):
    fill, kept = Receiver.fill, []

    def noting(receiver, chunk, socket):
        if (whole := fill(receiver, chunk, socket)) is not None:
            kept.append(whole.result.ticket)
        return whole

    monkeypatch.setattr(Receiver, "fill", noting)
    batches = iter(seeded(Growing(), num_workers=2))
    for index in range(ODD_ONE + 50):
        assert next(batches)[-1] == index % 251
        if index == ODD_ONE - 1:
            time.sleep(0.3)  # The workers may run as far ahead as they are allowed to.
        assert len(kept) <= max(0, index + 1 - ODD_ONE) + 4 + 2  # Two more may be duplicates.


def test_an_overdue_batch_takes_back_the_tasks_beyond_the_usual_window():
    scheduler = Scheduler(2, in_order=True)
    scheduler.set_source("pool", 2, 2, 0)
    scheduler.add(b"")
    scheduler.finish(scheduler.assign(0)[0][1], "first", 0.001)
    assert scheduler.take() == "first"
    scheduler.bundle = 8
    while scheduler.has_room():
        scheduler.add(b"")
    numbers = {ticket: pending.number for _, ticket, pending in scheduler.assign(0.001)}
    assert [pending.number for _, _, pending in scheduler.assign(5)] == [1]  # a duplicate
    assert [numbers[ticket] for _, ticket in scheduler.withdrawn] == list(range(5, 33))
    scheduler.finish(min(numbers), "second", 5)
    assert scheduler.take() == "second"
    assert scheduler.assign(5)[0][2].number == 5


@pytest.mark.parametrize(
    ("size", "making", "step", "expected"),
    [
        (8192, 1e-4, 1e-5, LARGEST_BUNDLE),
        (1 << 20, 1e-4, 1e-5, 4),
        (10 << 20, 1e-4, 1e-5, 1),
        (8192, 0.0015, 1e-5, 5),
        (8192, 0.02, 1e-5, 1),
        (8192, 1e-4, 0.02, 1),
    ],
)
def test_a_bundle_is_small_and_quick(size, making, step, expected):
    bundle = BundleSize(10_000)
    for _ in range(100):
        bundle.record_batch(size, making)
        bundle.record_loop(step, 1)
    assert bundle.choose(100, 4) == expected
    assert bundle.choose(9_995, 4) == 1
