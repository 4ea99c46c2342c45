"""A sample that crashes or hangs every worker is named in an error, and the epoch can go on."""

import ctypes
import math
import os
import resource
import signal
import subprocess
import time

import psutil
import pytest
from samples import Computed
from support import DEADLINE, is_alive, wait_until

from zmqloader import PoolError, ZmqLoader, ZmqLoaderError


def with_bad_sample(misbehave):
    return Computed(16, lambda index: misbehave() if index == 6 else index)


def report_on(dataset, **arguments):
    """Return the error for batch 1, after checking that all the other batches arrive."""
    batches = iter(ZmqLoader(dataset, 4, timeout=DEADLINE, **arguments))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(PoolError) as caught:
        next(batches)
    assert [batch.tolist() for batch in batches] == [[8, 9, 10, 11], [12, 13, 14, 15]]
    return str(caught.value)


def local(function):
    """Have a pool get the function by value, so that it need not import this module and torch."""
    function.__qualname__ = f"<locals>.{function.__name__}"
    return function


@local
def read_null():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@local
def sleep_for_ever():
    time.sleep(600)


@local
def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


@pytest.fixture(params=["local", "spawn", "pool"])
def group(request, start_pool):
    if request.param == "pool":
        return {"pools": start_pool(workers=3).address}
    return {"num_workers": 3, "multiprocessing_context": request.param.replace("local", "fork")}


def test_a_crash_is_reported_with_index_signal_and_stack(group):
    report = report_on(with_bad_sample(read_null), **group)
    assert "3 workers died making batch 1" in report
    assert "killed by SIGSEGV while loading the sample at index 6. Its stack:" in report
    assert "in read_null" in report
    assert "pytest" not in report.replace("pytest-of", "")


def test_a_sample_that_always_gets_its_worker_killed_is_reported():
    report = report_on(with_bad_sample(lambda: os.kill(os.getpid(), signal.SIGKILL)), num_workers=2)
    assert "SIGKILL, perhaps for lack of memory while loading the sample at index 6" in report


@pytest.mark.parametrize(
    ("group", "hang"),
    [("local", sleep_for_ever), ("spawn", hold_the_gil), ("pool", hold_the_gil)],
    indirect=["group"],
)
def test_a_hang_is_reported_with_index_and_stack(group, hang):
    report = report_on(with_bad_sample(hang), hang_timeout=0.5, **group)
    assert "hung for 0.5 s (hang_timeout) while loading the sample at index 6" in report
    assert report.splitlines()[-3].endswith(f"in {hang.__name__}")


def test_a_crash_in_getitems_is_narrowed_down():
    class Together(Computed):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    dataset = Together(16, with_bad_sample(lambda: os._exit(5)).function)
    assert "code 5 while loading the sample at index 6" in report_on(dataset, num_workers=2)


def test_a_crash_in_collation_is_not_blamed_on_a_sample():
    loader = ZmqLoader(range(2), 2, num_workers=1, collate_fn=lambda _: os._exit(5))
    with pytest.raises(PoolError, match=r"code 5 while collating the samples at indices \[0, 1\]"):
        list(loader)


def test_a_slow_batch_that_makes_progress_has_not_hung(caplog):
    dataset = Computed(40, lambda index: time.sleep(0.1) or index)
    (batch,) = ZmqLoader(dataset, 40, num_workers=1, hang_timeout=1.5)
    assert batch.tolist() == list(range(40))
    assert not caplog.text


def test_a_slow_interpreter_start_is_not_a_hang(tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(4)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    loader = ZmqLoader(range(2), 2, num_workers=1, multiprocessing_context="spawn", hang_timeout=1)
    assert [batch.tolist() for batch in loader] == [[0, 1]]
    assert not caplog.text


def test_a_worker_with_a_state_is_never_killed_for_hanging():
    dataset = Computed(1, lambda index: time.sleep(2.5) or index)
    assert list(ZmqLoader(dataset, None, num_workers=1, seeding="worker", hang_timeout=0.1)) == [0]


def test_a_timeout_shows_the_sample_and_the_stack(idle_workers):
    with ZmqLoader(with_bad_sample(sleep_for_ever), 8, timeout=0.5, **idle_workers) as loader:
        batches = iter(loader)
        for _ in range(2 * DEADLINE):
            with pytest.raises(ZmqLoaderError, match="timed out") as caught:
                next(batches)
            if "index 6" in str(caught.value):
                break
    assert "which is loading the sample at index 6" in str(caught.value)
    assert str(caught.value).endswith("time.sleep(600)")


def test_a_dataset_that_crashes_each_start_harms_no_other_job(start_pool):
    pool = start_pool()
    with pytest.raises(PoolError, match="code 4 while running worker_init_fn"):
        list(ZmqLoader(range(9), pools=pool.address, worker_init_fn=lambda _: os._exit(4)))
    assert list(ZmqLoader([7], None, pools=pool.address)) == [7]


@pytest.mark.parametrize(
    "argument", [{"hang_timeout": 0}, {"hang_timeout": None}, {"pool_timeout": math.nan}]
)
def test_a_senseless_limit_is_refused(argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        ZmqLoader([], **argument)


def test_a_hung_samples_own_process_ends_with_its_worker(tmp_path):
    def decode(_):
        with subprocess.Popen(["sleep", "600"]) as helper:
            (tmp_path / str(helper.pid)).touch()

    with ZmqLoader(Computed(1, decode), num_workers=1) as loader:
        batches = iter(loader)
        helper = psutil.Process(int(wait_until(lambda: os.listdir(tmp_path), "it starts")[0]))
    del batches
    wait_until(lambda: not is_alive(helper), "the helper is gone")
