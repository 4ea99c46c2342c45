import itertools
import multiprocessing
import os
import pathlib
import signal
import sys
import threading
from contextlib import ExitStack, closing

import psutil
import pytest
import torch
from faults import Cable
from hypothesis import HealthCheck, settings
from packing import Packer
from placements import any_copy, anywhere, pool, private_default_key, workers  # noqa: F401
from s3 import s3, s3_server  # noqa: F401
from support import DEADLINE, WINDOWS, Pool, wait_until

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's `&` makes this process, and all that it starts, ignore the Ctrl-C that some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The DataLoader that tests compare with must fork on Python 3.14 too, as they give it lambdas.
# `set_start_method` would also hide the new default from zmqloader.
if sys.platform == "linux" and sys.version_info >= (3, 14):
    torch.multiprocessing.Process = multiprocessing.get_context("fork").Process

# Python 3.10's pathlib keeps these functions, and would pass by a test that replaces them in `os`.
if sys.version_info < (3, 11):
    for name in "link", "replace", "rmdir", "unlink":
        setattr(pathlib._normal_accessor, name, lambda *args, name=name: getattr(os, name)(*args))


@pytest.fixture
def start_pool(tmp_path):
    pools, numbers = [], itertools.count()

    def start(*options, **keywords):
        pools.append(Pool(tmp_path / f"pool{next(numbers)}.log", *options, **keywords))
        return pools[-1]

    yield start
    for started in pools:
        started.stop()


@pytest.fixture
def patient(monkeypatch):
    """Makes a loader's first `iter()` wait until its pools have loaded the job."""
    monkeypatch.setattr("zmqloader._trainer.engine.engine.FIRST_ANSWER_SECONDS", DEADLINE)


@pytest.fixture
def packer(tmp_path):
    return Packer(tmp_path)


@pytest.fixture
def lay_cable():
    with ExitStack() as cables:
        yield lambda pool: cables.enter_context(closing(Cable(pool.address)))


@pytest.fixture(params=["local", "pool"])
def idle_workers(request, start_pool):
    """The same, where both must get work: the shared pool may be busy for an earlier test."""
    return {"num_workers": 2} if request.param == "local" else {"pools": start_pool().address}


@pytest.fixture
def leftovers():
    """A function that waits until this process holds no more than it did before the test."""
    me = psutil.Process()

    def holdings():
        children = {child.pid for child in me.children()}
        threads = {thread.ident for thread in threading.enumerate()}
        return children, threads, set(() if WINDOWS else os.listdir("/proc/self/fd"))

    before = holdings()
    return lambda: wait_until(
        lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)),
        "no process, thread or descriptor is left",
        seconds=10,
    )
