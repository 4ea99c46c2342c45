"""Loaders on several threads give the batches that each gives alone, and never deadlock."""

import queue
import random
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from samples import Computed
from support import DEADLINE, assert_same, run, write_script
from torch.utils.data import IterableDataset

from zmqloader import ZmqLoader, ZmqLoaderError
from zmqloader._base import torch_private
from zmqloader._trainer.engine import turns


def on_a_thread(action):
    """Return a function that waits for the result. A thread that hangs does not hang the tests."""
    future = Future()

    def run():
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return lambda: future.result(DEADLINE)


def noisy(count, pause=lambda: time.sleep(0.001)):
    own = np.random.default_rng(0)

    def draw():
        return [random.random(), np.random.random(), torch.rand(()).item(), own.random()]

    def read(index):
        before = draw()
        pause()
        return np.array([index, *before, *draw()])

    return Computed(count, read)


def epoch(dataset, seed=0, **options):
    return list(ZmqLoader(dataset, 2, generator=torch.Generator().manual_seed(seed), **options))


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(turns, "_WAITING_SECONDS", 0.02)


def test_loaders_on_threads_give_what_they_give_alone(pool):
    def process_state():
        rule = torch_private.collate_rules()[np.ndarray]
        return random.getstate(), torch.get_rng_state(), torch.get_num_threads(), rule

    dataset = noisy(24)
    ways = [{}, {}, {"seeding": "sample"}, {"num_workers": 1}, {"num_workers": 2}]
    ways += [{"pools": pool.address}] * 2
    alone = [
        epoch(dataset, n, shuffle=True, seeding=w.get("seeding", "batch"))
        for n, w in enumerate(ways)
    ]
    before = process_state()
    results = [
        on_a_thread(lambda n=n, way=way: epoch(dataset, n, shuffle=True, **way))
        for n, way in enumerate(ways)
    ]
    assert_same([result() for result in results], alone)
    assert_same(process_state(), before)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_sampler_and_a_base_seed_do_not_draw_from_another_threads_batch(num_workers):
    def shuffled():
        return list(ZmqLoader(noisy(8), 2, shuffle=True, num_workers=num_workers))

    inside, released = threading.Event(), threading.Event()
    expected = epoch(noisy(2))
    torch.manual_seed(1)
    alone, after = shuffled(), torch.get_rng_state()
    torch.manual_seed(1)
    other = on_a_thread(lambda: epoch(noisy(2, lambda: inside.set() or released.wait(DEADLINE))))
    assert inside.wait(DEADLINE)
    assert_same(shuffled(), alone)
    released.set()
    assert_same(other(), expected)
    assert_same(torch.get_rng_state(), after)


@pytest.mark.parametrize("generators", [1, 40])
def test_datasets_that_wait_for_each_other(generators):
    barrier = threading.Barrier(2)
    dataset = noisy(6, lambda: barrier.wait(DEADLINE))
    dataset.others = [random.Random(0) for _ in range(generators)]
    results = [on_a_thread(lambda seed=seed: epoch(dataset, seed)) for seed in (0, 1)]
    together = [result() for result in results]
    barrier = threading.Barrier(1)
    assert_same(together, [epoch(dataset, seed) for seed in (0, 1)])


def test_a_stream_that_another_threads_loader_feeds():
    class Fed(IterableDataset):
        def __iter__(self):
            started.set()
            while (batch := batches.get(timeout=DEADLINE)) is not None:
                yield batch

    batches, started = queue.Queue(1), threading.Event()
    received = on_a_thread(lambda: list(ZmqLoader(Fed(), None)))
    assert started.wait(DEADLINE)
    for batch in ZmqLoader(noisy(20), 2, generator=torch.Generator().manual_seed(0)):
        batches.put(batch, timeout=DEADLINE)
    batches.put(None, timeout=DEADLINE)
    assert_same(received(), epoch(noisy(20)))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_loader_inside_a_dataset(num_workers):
    def directly():
        inner.append(epoch(noisy(2), num_workers=num_workers))

    def on_a_joined_thread():
        (thread := threading.Thread(target=directly, daemon=True)).start()
        thread.join(DEADLINE)

    inner, expected = [], epoch(noisy(2))
    for pause in directly, on_a_joined_thread:
        assert_same(epoch(noisy(2, pause)), expected)
    assert_same(inner, [expected] * 4)


def test_a_fork_waits_for_another_threads_batch():
    def read(index):
        with lock:
            inside.set()
            time.sleep(0.05)
        return index

    lock, inside = threading.Lock(), threading.Event()
    other = on_a_thread(lambda: epoch(Computed(4, read), seeding="worker"))
    assert inside.wait(DEADLINE)
    assert_same(epoch(Computed(4, read), num_workers=1, timeout=DEADLINE), other())


def test_a_batch_that_waits_for_the_lock_of_another_loaders_thread(monkeypatch):
    def read(index):
        inside.set()
        with lock:
            return index

    monkeypatch.setattr(turns, "_BLOCKED_SECONDS", 0.5)
    lock, inside, count = threading.Lock(), threading.Event(), 2 * int(DEADLINE)
    with lock:
        other = on_a_thread(lambda: epoch(Computed(2, read)))
        assert inside.wait(DEADLINE)
        # A new wait for each of these batches would pass the deadline.
        assert len(on_a_thread(lambda: epoch(range(2 * count)))()) == count
    assert_same(other(), epoch(range(2)))


def test_a_blocked_batch_that_goes_on_during_another_is_an_error(monkeypatch):
    monkeypatch.setattr(turns, "_BLOCKED_SECONDS", 0.05)
    inside, there, back = threading.Event(), queue.SimpleQueue(), queue.SimpleQueue()

    def first(_):
        inside.set()
        back.put(there.get(timeout=DEADLINE))
        return 0

    def second(_):
        there.put(0)
        return back.get(timeout=DEADLINE)

    other = on_a_thread(lambda: epoch(Computed(1, first)))
    assert inside.wait(DEADLINE)
    for action in lambda: epoch(Computed(1, second)), other:
        with pytest.raises(ZmqLoaderError, match="used the global random generators at once"):
            action()


def test_a_batch_that_waits_in_a_with_statement_soon_gives_up_its_turn(tmp_path):
    """In a process of its own, because every other thread must be seen to wait."""
    script = """
        import threading
        from samples import Computed
        from zmqloader import ZmqLoader
        from zmqloader._trainer.engine import turns

        def read(index):
            inside.set()
            with lock:
                return index

        turns._BLOCKED_SECONDS = float("inf")
        lock, inside = threading.Lock(), threading.Event()
        other = threading.Thread(target=lambda: print(*ZmqLoader(Computed(2, read), None)))
        with lock:
            other.start()
            inside.wait()
            print(*ZmqLoader(range(3), None))
    """
    assert run(write_script(tmp_path, script)).stdout == "0 1 2\n0 1\n"
