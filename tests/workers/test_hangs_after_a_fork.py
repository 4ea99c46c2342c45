"""A worker that waits for something which the fork did not copy is reported with the remedy."""

import logging
import threading
import time
from multiprocessing.pool import ThreadPool

import pytest
from samples import Computed
from support import DEADLINE

from zmqloader import PoolError, ZmqLoader, ZmqLoaderError
from zmqloader._trainer.engine import engine
from zmqloader._workers import group

REMEDY = 'multiprocessing_context="spawn"'


class Locking:
    def __init__(self):
        self.lock = threading.Lock()
        self.lock.acquire()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        with self.lock:
            return index


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("zmqloader._trainer.engine.message_loop.PING_SECONDS", 0.05)
    monkeypatch.setattr("zmqloader._workers.forking.GRACE_SECONDS", 0.05)


@pytest.mark.parametrize("seeding", ["batch", "sample", "worker"])
def test_the_log_and_the_timeout_give_the_remedy(seeding, monkeypatch, caplog):
    monkeypatch.setattr(engine, "LONG_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(engine, "LOG_INTERVAL_SECONDS", 0.05)
    loader = ZmqLoader(Locking(), num_workers=1, seeding=seeding, timeout=0.4)
    with caplog.at_level(logging.WARNING), loader, pytest.raises(ZmqLoaderError) as caught:
        list(loader)
    for text in str(caught.value), caplog.text:
        assert REMEDY in text
        assert "A possible cause is dataset.lock (lock)" in text


@pytest.mark.parametrize("seeding", ["batch", "worker"])
def test_a_deadlock_is_an_error_without_any_timeout(seeding, monkeypatch):
    monkeypatch.setattr(group, "_DEADLOCK_SECONDS", 0.05)
    with ThreadPool(1) as threads:
        dataset = Computed(1, lambda index: dataset.threads.apply(int, [index]))
        dataset.threads = threads
        with pytest.raises(PoolError, match=r"(?s)hung in a deadlock.*dataset\.threads") as caught:
            list(ZmqLoader(dataset, num_workers=1, seeding=seeding, timeout=DEADLINE))
    assert REMEDY in str(caught.value)


def test_waiting_for_a_thread_that_works_is_no_deadlock(monkeypatch):
    def read(index):
        thread = threading.Thread(target=time.sleep, args=[0.7])
        thread.start()
        thread.join()
        return index

    monkeypatch.setattr(group, "_DEADLOCK_SECONDS", 0.05)
    assert list(ZmqLoader(Computed(1, read), None, num_workers=1, seeding="worker")) == [0]


def test_the_error_after_hang_timeout_gives_the_remedy(monkeypatch):
    monkeypatch.setattr("zmqloader._schedule.dispatcher._REPORT_LAG_SECONDS", 0)
    dataset = Computed(2, lambda index: time.sleep(DEADLINE * index) or index)
    with pytest.raises(PoolError, match=f"(?s)hang_timeout.*{REMEDY}"):
        list(ZmqLoader(dataset, 2, num_workers=1, hang_timeout=0.1))


def test_a_slow_sample_later_on_is_not_blamed_on_the_fork():
    dataset = Computed(2, lambda index: time.sleep(DEADLINE * index) or index)
    batches = iter(ZmqLoader(dataset, num_workers=1))
    next(batches)
    batches._epoch._timeout = 0.1
    with pytest.raises(ZmqLoaderError, match="timed out") as caught:
        next(batches)
    assert REMEDY not in str(caught.value)
