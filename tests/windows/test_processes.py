"""Workers and the examples on Windows."""

import faulthandler
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing
from multiprocessing.shared_memory import SharedMemory

import psutil
import pytest
from samples import Computed, first_time
from support import DEADLINE, ROOT, WINDOWS, environment, is_alive, run, wait_until, write_script

from zmqloader import PoolError, ZmqLoader
from zmqloader._workers.processes import Exit

on_windows = pytest.mark.skipif(not WINDOWS, reason="needs Windows")


@pytest.mark.parametrize(
    ("code", "text"),
    [(3, "3"), (3221225477, "0xC0000005 (STATUS_ACCESS_VIOLATION)"), (0xE06D7363, "0xE06D7363")],
)
def test_a_crash_code_is_given_as_windows_documents_it(code, text):
    assert Exit(b"", 1, code, False, "", "").describe() == f"exited with code {text}"


def report_on(misbehave, **arguments):
    dataset = Computed(12, lambda index: misbehave() if index == 6 else index)
    batches = iter(ZmqLoader(dataset, 4, num_workers=2, timeout=DEADLINE, **arguments))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(PoolError) as caught:
        next(batches)
    assert [batch.tolist() for batch in batches] == [[8, 9, 10, 11]]
    return str(caught.value)


@on_windows
def test_a_sample_that_crashes_its_workers():
    report = report_on(lambda: faulthandler._read_null())
    assert "3 workers died making batch 1" in report
    assert "0xC0000005 (STATUS_ACCESS_VIOLATION)" in report


@on_windows
def test_sigterm_does_not_count_as_a_crash(tmp_path):
    def read(index):
        if any(first_time(tmp_path / f"death {number}") for number in range(3)):
            os.kill(os.getpid(), signal.SIGTERM)
        return index

    assert list(ZmqLoader(Computed(1, read), None, num_workers=1, timeout=DEADLINE)) == [0]
    assert len(list(tmp_path.iterdir())) == 3


@on_windows
def test_a_sample_that_hangs_its_workers():
    assert "batch 1" in report_on(lambda: time.sleep(600), hang_timeout=1)


@on_windows
def test_a_worker_has_one_blas_thread():
    def threads(_):
        import threadpoolctl

        pools = threadpoolctl.threadpool_info()
        return [pool["num_threads"] for pool in pools if pool["user_api"] == "blas"]

    assert os.environ.keys().isdisjoint(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"])
    assert list(ZmqLoader(Computed(1, threads), None, num_workers=1)) == [[1]]


@on_windows
def test_persistent_workers_see_what_shared_memory_holds_at_iter():
    with closing(SharedMemory(create=True, size=8)) as memory:
        dataset = Computed(1, lambda _: memory.buf[0])
        with ZmqLoader(dataset, None, num_workers=1, persistent_workers=True) as loader:
            for value in 1, 2:
                memory.buf[0] = value
                assert list(loader) == [value]


@on_windows
def test_a_killed_trainer_in_a_virtual_environment_leaves_no_worker(tmp_path):
    """There python.exe only starts the real interpreter, as its child."""
    script = """
        import os, sys, time
        from samples import Computed
        from zmqloader import ZmqLoader

        def read(index):
            time.sleep(600 * (index > 3))
            return os.getpid(), sys.prefix

        batches = iter(ZmqLoader(Computed(9, read), None, num_workers=2))
        pids, prefixes = zip(*(next(batches) for _ in range(4)))
        assert set(prefixes) == {sys.prefix} != {sys.base_prefix}
        print(os.getpid(), *set(pids), flush=True)
        sys.stdin.read()
    """
    run([sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", tmp_path / "v"])
    command = [tmp_path / "v/Scripts/python.exe", write_script(tmp_path, script)[1]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as launcher:
        try:
            trainer, *workers = (psutil.Process(int(n)) for n in launcher.stdout.readline().split())
            trainer.kill()
            wait_until(lambda: not any(map(is_alive, workers)), "the workers are gone")
        finally:
            launcher.kill()


@on_windows
def test_the_demo():
    output = run([sys.executable, ROOT / "examples/demo.py"], seconds=2 * DEADLINE).stdout
    assert float(re.search(r"epoch 5 .* accuracy ([\d.]+)%", output)[1]) > 80
