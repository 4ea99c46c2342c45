"""No process, thread or descriptor outlives the loop, the loader or the trainer."""

import fcntl
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import threading
import time

import psutil
import pytest
from samples import Computed, block_until
from support import DEADLINE, environment, is_alive, run, wait_until, write_script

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


def test_an_interrupt_at_any_moment_leaves_nothing(leftovers):
    class Interrupt(BaseException):
        pass

    def interrupt(*_):
        raise Interrupt

    rng, previous = random.Random(0), signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(40):
            with ZmqLoader(range(10**9), None, num_workers=1) as loader:
                batches = iter(loader)
                with pytest.raises(Interrupt):
                    signal.setitimer(signal.ITIMER_VIRTUAL, rng.uniform(0.001, 0.01))
                    for _ in range(100_000):
                        next(batches)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    leftovers()


def test_a_thread_that_waits_for_a_batch_does_not_hold_up_the_exit(tmp_path):
    script = """
        import threading, time
        from samples import Computed, block_until
        from zmqloader import ZmqLoader

        dataset = Computed(2, lambda _: open("stuck", "w") and time.sleep(600))
        batches = iter(ZmqLoader(dataset, num_workers=1, persistent_workers=True))
        threading.Thread(target=next, args=[batches], daemon=True).start()
        block_until("stuck")
        print("done")
    """
    assert run(write_script(tmp_path, script), cwd=tmp_path).stdout == "done\n"


@pytest.mark.parametrize("device", [None, "cpu"])
def test_an_error_does_not_keep_the_workers_alive(leftovers, device):
    def train(dataset):
        try:
            for _ in ZmqLoader(dataset, num_workers=1, device=device):
                time.sleep(0.05)
        except (PoolError, ZeroDivisionError) as error:
            return type(error)

    assert train(Computed(9, lambda i: 1 / (2 - i))) is ZeroDivisionError
    assert train(Computed(9, lambda i: i and os._exit(1))) is PoolError
    leftovers()


def test_a_workers_daemon_process_ends_with_it():
    def start_helper(_):
        context = multiprocessing.get_context("fork")
        helper = context.Process(target=time.sleep, args=[DEADLINE], daemon=True)
        helper.start()
        return helper.pid

    batches = iter(ZmqLoader(Computed(1, start_helper), None, num_workers=1))
    helper = psutil.Process(next(batches))
    assert list(batches) == []
    wait_until(lambda: not is_alive(helper), "the helper is gone", seconds=20)


def test_a_dead_template_is_an_error_and_takes_its_workers_along(leftovers):
    batches = iter(ZmqLoader(Computed(10**6, lambda _: os.getppid()), num_workers=2))
    template = psutil.Process(int(next(batches)))
    workers = template.children()
    template.kill()
    with pytest.raises(PoolError, match="template process"):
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
            process = psutil.Process(trainer.pid)
            # The first batch can arrive before the last worker is forked.
            wait_until(lambda: len(process.children(recursive=True)) == 5, "all have started")
            descendants = process.children(recursive=True)
            if ending == "SIGKILL":
                trainer.kill()
            elif ending == "Ctrl-C":
                os.killpg(trainer.pid, signal.SIGINT)
            _, errors = trainer.communicate(timeout=DEADLINE)
        finally:
            trainer.kill()
    assert errors.count(b"Traceback") == (ending == "Ctrl-C")
    wait_until(lambda: not any(map(is_alive, descendants)), "the workers are gone")
    assert not os.listdir(tmp_path / "tmp")
    pool.wait_for_log("released job")


def test_no_process_holds_the_trainers_files_once_an_epoch_is_over(tmp_path, leftovers):
    loader = ZmqLoader(range(8), None, num_workers=2)
    for _ in range(3):
        with open(tmp_path / "file", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Each fork shares this lock.
            assert list(loader) == list(range(8))
    leftovers()
