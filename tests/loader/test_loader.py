import copy
import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest
import torch
from samples import Computed, block_until, filled, recorded
from support import DEADLINE, assert_same, run, wait_until, write_script
from torch.utils.data import DataLoader, TensorDataset, default_collate, get_worker_info

from zmqloader import ZmqLoader


def flatten(batches):
    return [int(value) for batch in batches for value in batch]


@pytest.mark.parametrize("size", [3, 5_000, 30_000, 700_000])
def test_batches_equal_dataloaders(anywhere, size):
    dataset = filled(23, size)
    # Kept all at once, so that a buffer reused too early would show.
    assert_same(list(ZmqLoader(dataset, 4, **anywhere)), list(DataLoader(dataset, 4)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 4, "shuffle": True, "drop_last": True},
        {"batch_size": None, "sampler": [3, 1, 3]},
        {"batch_sampler": [[0], [5, 2, 9]]},
        {"batch_size": 3, "collate_fn": lambda samples: (len(samples), default_collate(samples))},
        {"sampler": []},
    ],
)
def test_order_and_random_state_equal_dataloaders(anywhere, arguments):
    dataset = TensorDataset(torch.arange(30.0).reshape(10, 3), torch.arange(10))

    def two_epochs(loader):
        torch.manual_seed(1)
        return len(loader), list(loader), list(loader), torch.get_rng_state()

    expected = two_epochs(DataLoader(dataset, **arguments))
    assert_same(two_epochs(ZmqLoader(dataset, **arguments, **anywhere)), expected)


def test_a_batch_is_the_users_to_keep_and_change(workers):
    dataset = filled(60, 50_000)
    corners = []
    for batch in ZmqLoader(dataset, 2, **workers):
        assert batch.data_ptr() % 64 == 0
        batch += 1
        corners.append(batch[0, :2].numpy() if len(corners) % 3 == 0 else None)
    assert [c.tolist() for c in corners[::3]] == [
        (dataset[i][:2] + 1).tolist() for i in range(0, 60, 6)
    ]


def test_buffers_are_reused(workers):
    large = filled(120, 600_000)  # Smaller batches may get a wider window.
    addresses = {batch.data_ptr() for batch in ZmqLoader(large, 2, **workers)}
    assert len(addresses) < 20


def test_a_dataset_may_reuse_its_own_buffer(workers):
    scratch = np.zeros(2_000_000, np.int32)

    def overwrite(index):
        scratch[:] = index
        return scratch

    loader = ZmqLoader(Computed(12, overwrite), batch_size=None, **workers)
    assert [(int(b.min()), int(b.max())) for b in loader] == [(i, i) for i in range(12)]


def test_a_stalled_loop_stops_the_workers_at_the_window(idle_workers, tmp_path):
    (reads := tmp_path / "reads").mkdir()  # apart from the pool's log
    batches = iter(ZmqLoader(recorded(1000, reads), prefetch_factor=3, **idle_workers))
    for taken in range(1, 4):
        next(batches)
        wait_until(lambda n=taken: len(os.listdir(reads)) >= n + 6, "the window is full")
        # Another loader's whole epoch is ample time for a runaway to show. On the pool it would
        # take a share, and shrink this window.
        assert flatten(ZmqLoader(range(20), num_workers=2)) == list(range(20))
        assert len(os.listdir(reads)) == taken + 6


def test_local_workers_and_a_pool_share_an_epoch(pool, patient):
    loader = ZmqLoader(Computed(100, lambda _: os.getppid()), num_workers=1, pools=pool.address)
    assert len(set(flatten(loader))) == 2


def test_out_of_order_batches_do_not_wait_for_a_slow_one(idle_workers, tmp_path):
    gate = tmp_path / "gate"
    dataset = Computed(4, lambda index: index or block_until(gate) or 0)
    batches = iter(ZmqLoader(dataset, in_order=False, **idle_workers))
    first = int(next(batches))
    gate.touch()
    assert first != 0
    assert sorted([first, *flatten(batches)]) == [0, 1, 2, 3]


def test_iterators_are_independent_and_may_change_thread(anywhere):
    loader = ZmqLoader(range(30), 2, **anywhere)
    first, second = iter(loader), iter(loader)
    assert flatten([next(first), next(second), next(first)]) == [0, 1, 0, 1, 2, 3]
    rest = []
    thread = threading.Thread(target=lambda: rest.extend(second))
    thread.start()
    thread.join(DEADLINE)
    assert flatten(rest) == list(range(2, 30))
    assert flatten(first) == list(range(4, 30))
    assert list(first) == []


@pytest.mark.parametrize("persistent", [False, True])
def test_only_fresh_workers_see_a_changed_dataset(workers, persistent):
    dataset = [0] * 8
    loader = ZmqLoader(dataset, persistent_workers=persistent, **workers)
    assert flatten(loader) == [0] * 8
    dataset[:] = [1] * 8
    assert flatten(loader) == [0 if persistent else 1] * 8


@pytest.mark.parametrize("persistent", [False, True])
def test_an_abandoned_epoch_does_not_leak_into_the_next(workers, persistent):
    dataset = filled(24, 600_000)
    loader = ZmqLoader(dataset, 2, persistent_workers=persistent, **workers)
    for _ in range(3):
        next(iter(loader))
    assert_same(list(loader), list(DataLoader(dataset, 2)))


def test_worker_init_fn_and_worker_info(idle_workers):
    def label(worker_id):
        get_worker_info().dataset.label = worker_id + 100

    def describe(_):
        info = get_worker_info()
        return info.id, info.num_workers, info.dataset.label, torch.get_num_threads()

    loader = ZmqLoader(Computed(8, describe), None, worker_init_fn=label, **idle_workers)
    assert {tuple(batch) for batch in loader} == {(0, 2, 100, 1), (1, 2, 101, 1)}


def test_getitems_is_used(anywhere):
    class Batched(Computed):
        def __getitems__(self, indices):
            return [index * 10 for index in indices]

    assert flatten(ZmqLoader(Batched(4, None), 2, **anywhere)) == [0, 10, 20, 30]


def test_a_manager_proxy_works_in_forked_workers():
    with multiprocessing.get_context("fork").Manager() as manager:
        shared = manager.list(range(200))
        assert flatten(ZmqLoader(shared, 2, num_workers=3, timeout=DEADLINE)) == list(range(200))


def test_a_loader_in_use_can_be_copied(workers):
    loader = ZmqLoader(range(6), 2, persistent_workers=True, **workers)
    next(iter(loader))
    for clone in pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader):
        assert flatten(clone) == list(range(6))


def test_classes_from_the_users_script_keep_their_identity(workers, tmp_path):
    script = f"""
        import dataclasses
        from zmqloader import ZmqLoader

        @dataclasses.dataclass
        class Batch:
            total: int

        for batch in ZmqLoader(range(4), 2, collate_fn=lambda s: Batch(sum(s)), **{workers}):
            print(type(batch) is Batch, batch.total)
    """
    assert run(write_script(tmp_path, script)).stdout == "True 1\nTrue 5\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pools": ["cpu1"]}, "'cpu1' is not a pool address"),
        ({"pools": "http://cpu1:80"}, "not a pool address"),
        ({"pools": ["tcp://*:5555"]}, "not a pool address"),
        ({"num_workers": 1, "prefetch_factor": 0}, "at least 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ZmqLoader(range(3), **arguments)
