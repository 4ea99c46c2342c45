"""Spawned workers, which start as new interpreters, behave as forked ones do."""

import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image
from samples import Computed, filled, first_time
from support import (
    DEADLINE,
    assert_same,
    cli,
    environment,
    is_alive,
    run,
    wait_until,
    write_script,
)
from torch.utils.data import DataLoader

from zmqloader import StoreDataset, ZmqLoader
from zmqloader._workers import spawner

SPAWN = {"num_workers": 2, "multiprocessing_context": "spawn"}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_batches_equal_dataloaders_and_nothing_is_left(method, leftovers):
    dataset = filled(10, 700_000)
    loader = ZmqLoader(dataset, 3, num_workers=2, multiprocessing_context=method)
    assert_same([*loader, *loader], [*DataLoader(dataset, 3)] * 2)
    leftovers()


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_spawned_worker_does_without_torch_in_under_80_mb(tmp_path, batch_size):
    def describe_worker(sample):
        return *sample, "torch._C" in sys.modules, psutil.Process().memory_info().rss

    (tmp_path / "images/a").mkdir(parents=True)
    for number in range(12):
        Image.new("RGB", (224, 224), (number, 0, 0)).save(tmp_path / f"images/a/{number:02}.png")
    cli("pack", tmp_path / "images", tmp_path / "store")
    plain = StoreDataset(tmp_path / "store", fields=["image", "label"])
    watched = StoreDataset(tmp_path / "store", fields=["image", "label"], transform=describe_worker)
    batches = list(ZmqLoader(watched, batch_size, **SPAWN))
    assert_same([batch[:2] for batch in batches], list(DataLoader(plain, batch_size)))
    assert not any(np.asarray(batch[2]).any() for batch in batches)
    assert max(np.asarray(batch[3]).max() for batch in batches) < 80e6


def test_a_dead_worker_is_replaced(tmp_path):
    def die_once(index):
        return os._exit(1) if index == 3 and first_time(tmp_path / "died") else index

    assert list(ZmqLoader(Computed(8, die_once), None, **SPAWN)) == list(range(8))
    assert (tmp_path / "died").exists()


def test_a_manager_proxy_works():
    with multiprocessing.get_context("fork").Manager() as manager:
        assert list(ZmqLoader(manager.list(range(9)), None, **SPAWN)) == list(range(9))


def test_workers_end_with_a_killed_trainer_and_never_run_its_script(tmp_path):
    script = """
        import multiprocessing, sys, time
        from samples import Computed
        from zmqloader import ZmqLoader

        print("started", flush=True)
        multiprocessing.set_start_method("spawn")
        batches = iter(ZmqLoader(Computed(9, lambda i: i and time.sleep(600)), None, num_workers=2))
        next(batches)
        forked = iter(ZmqLoader(range(9), num_workers=1, multiprocessing_context="fork"))
        print(next(forked).item(), flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(write_script(tmp_path, script), env=environment(), **pipes) as trainer:
        try:
            assert [trainer.stdout.readline() for _ in range(2)] == [b"started\n", b"0\n"]
            descendants = psutil.Process(trainer.pid).children(recursive=True)
            assert sum("-c" in process.cmdline() for process in descendants) == 2
        finally:
            trainer.send_signal(signal.SIGKILL)
            trainer.wait(DEADLINE)
    wait_until(lambda: not any(map(is_alive, descendants)), "the workers are gone")


def test_ranks_under_mp_spawn_fork_unless_told_otherwise(tmp_path):
    script = """
        import sys, torch
        from zmqloader import ZmqLoader

        class Probe:
            def __len__(self):
                return 1

            def __getitem__(self, _):
                return self, "torch._C" in sys.modules

        def train(_):
            for context in None, "spawn":
                workers = {"num_workers": 1, "multiprocessing_context": context}
                [[(probe, has_torch)]] = ZmqLoader(Probe(), collate_fn=list, **workers)
                print(type(probe) is Probe, has_torch)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train)
    """
    assert run(write_script(tmp_path, script)).stdout == "True True\nTrue False\n"


def test_it_needs_neither_ipc_nor_any_unix_only_call(tmp_path):
    """In the trainer and the workers, the calls that Windows lacks fail if we make them."""
    write_script(
        tmp_path,
        """
        import os, select, signal, socket, sys, zmq

        def forbid(module, name):
            original = getattr(module, name)

            def guarded(*arguments, **keywords):
                caller = sys._getframe(1).f_globals["__name__"]
                assert not caller.startswith("zmqloader"), f"{caller} called {name}"
                return original(*arguments, **keywords)

            setattr(module, name, guarded)

        for name in "fork", "waitpid", "kill", "killpg", "geteuid", "getuid", "pipe2", "setsid":
            forbid(os, name)
        forbid(signal, "pthread_sigmask")
        forbid(select, "poll")
        zmq.has = lambda feature: False
        """,
        "sitecustomize.py",
    )
    script = """
        import os, psutil
        from zmqloader import ZmqLoader

        class Numbers:
            def __len__(self):
                return 6

            def __getitem__(self, index):
                if index == 2 and not os.path.exists("died"):
                    open("died", "w").close()
                    os._exit(1)
                return index

        batches = iter(ZmqLoader(Numbers(), None, num_workers=2, multiprocessing_context="spawn"))
        mine = [c for c in psutil.net_connections() if c.pid == os.getpid()]
        print({c.laddr.ip for c in mine if c.status == "LISTEN"})
        print(list(batches))
    """
    done = run(
        write_script(tmp_path, script), cwd=tmp_path, env=environment(PYTHONPATH=str(tmp_path))
    )
    assert done.stdout == "{'127.0.0.1'}\n[0, 1, 2, 3, 4, 5]\n"
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("chosen", [None, "2"])
def test_blas_threads_on_windows(tmp_path, chosen):
    """Their number changes how a long sum is rounded, so it is the same without workers."""
    script = """
        import os, sys, types
        import numpy as np, threadpoolctl
        from samples import Computed
        from zmqloader import ZmqLoader
        from zmqloader._workers import spawner

        def threads(_):
            pools = threadpoolctl.threadpool_info()
            return max(pool["num_threads"] for pool in pools if pool["user_api"] == "blas")

        spawner.sys = types.SimpleNamespace(**{**vars(sys), "platform": "win32"})
        before = threads(0)
        for workers in {}, {"num_workers": 1, "multiprocessing_context": "spawn"}:
            print(*ZmqLoader(Computed(1, threads), None, **workers))
        print(threads(0) == before)
    """
    variables = {n: v for n, v in environment().items() if n not in spawner._BLAS_THREADS}
    variables.update({"OMP_NUM_THREADS": chosen} if chosen else {})
    count = min(int(chosen or 1), os.cpu_count())
    assert run(write_script(tmp_path, script), env=variables).stdout == f"{count}\n{count}\nTrue\n"
