"""Nothing outlives the loop, the loader or the trainer."""

import gc
import os
import signal
import subprocess
import threading

import psutil
import pytest
from samples import Computed, block_until
from support import DEADLINE, environment, is_alive, wait_until, write_script

from zmqloader import PoolError, ZmqLoader, ZmqLoaderError


@pytest.fixture(autouse=True)
def no_cycle_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_workers_end_with_the_epoch(leftovers):
    batches = iter(ZmqLoader(range(10), num_workers=2))
    assert len(list(batches)) == 10
    leftovers()


@pytest.mark.parametrize("persistent", [False, True])
def test_dropping_the_loader_is_enough(workers, leftovers, persistent):
    for _ in ZmqLoader(range(1000), persistent_workers=persistent, **workers):
        break
    leftovers()


def test_close_ends_everything_and_the_loader_can_be_used_again(workers, leftovers):
    with ZmqLoader(range(10), persistent_workers=True, **workers) as loader:
        batches = iter(loader)
        next(batches)
    leftovers()
    with pytest.raises(ZmqLoaderError, match=r"ended by close\(\)"):
        next(batches)
    with loader:
        assert len(list(loader)) == 10
    leftovers()


@pytest.mark.parametrize("closer", ["thread", "signal handler"])
def test_close_interrupts_a_wait(tmp_path, leftovers, closer):
    def stuck(_):
        (tmp_path / "stuck").touch()
        block_until(tmp_path / "never")

    def close_when_stuck():
        block_until(tmp_path / "stuck")
        loader.close() if closer == "thread" else os.kill(os.getpid(), signal.SIGUSR1)

    loader = ZmqLoader(Computed(1, stuck), num_workers=1)
    previous = signal.signal(signal.SIGUSR1, lambda *_: loader.close())
    thread = threading.Thread(target=close_when_stuck)
    try:
        batches = iter(loader)
        thread.start()
        with pytest.raises(ZmqLoaderError, match=r"ended by close\(\)"):
            next(batches)
    finally:
        thread.join(DEADLINE)
        signal.signal(signal.SIGUSR1, previous)
    leftovers()


def test_a_dead_supervisor_is_an_error_and_takes_its_workers_along(leftovers):
    batches = iter(ZmqLoader(Computed(10**6, lambda _: os.getppid()), num_workers=2))
    supervisor = psutil.Process(int(next(batches)))
    workers = supervisor.children()
    supervisor.kill()
    with pytest.raises(PoolError, match="supervises the workers"):
        list(batches)
    wait_until(lambda: not any(map(is_alive, workers)), "the workers are gone")
    leftovers()


@pytest.mark.parametrize("ending", ["SIGKILL", "Ctrl-C", "exit"])
def test_nothing_outlives_the_trainer(tmp_path, start_pool, ending):
    pool = start_pool(workers=1)
    script = f"""
        import sys
        from zmqloader import ZmqLoader

        first = iter(ZmqLoader(range(10**6), num_workers=2, pools="{pool.address}"))
        second = iter(ZmqLoader(range(10**6), num_workers=1))
        print(next(first), next(second), flush=True)
        sys.stdin.read()
    """
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        write_script(tmp_path, script),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment(TMPDIR=str(tmp_path / "tmp")),
        start_new_session=True,
    ) as trainer:
        try:
            assert trainer.stdout.readline()
            family = psutil.Process(trainer.pid).children(recursive=True)
            assert len(family) == 5
            if ending == "SIGKILL":
                trainer.kill()
            elif ending == "Ctrl-C":
                os.killpg(trainer.pid, signal.SIGINT)
            _, errors = trainer.communicate(timeout=DEADLINE)
        finally:
            trainer.kill()
    assert errors.count(b"Traceback") == (ending == "Ctrl-C")
    wait_until(lambda: not any(map(is_alive, family)), "the workers are gone")
    assert not os.listdir(tmp_path / "tmp")
    pool.wait_for_log("released dataset")
