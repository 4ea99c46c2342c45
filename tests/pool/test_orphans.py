"""A pool leaves no zombies, even where no init process would reap them, as in a container."""

import os
import sys

import psutil
import pytest
from faults import hashes, pool_processes, quiet_hashes, seeded
from samples import Computed, noisy
from support import DEADLINE, wait_until

from zmqloader import ZmqLoader

# Like process 1 of a container, the command becomes the parent of the orphans below it.
ADOPT_AND_RUN = """
import ctypes, os, sys
assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER := 36, ctypes.c_ulong(1)) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def pool(start_pool):
    return start_pool(prefix=[sys.executable, "-c", ADOPT_AND_RUN])


def wait_until_only_the_blank_process_is_left(pool):
    pool.wait_for_log("released job")
    server = psutil.Process(pool.process.pid)
    wait_until(lambda: len(server.children(recursive=True)) == 1, "all others are reaped")


def test_a_released_job_and_what_its_dataset_started_are_reaped(pool):
    dataset = Computed(4, lambda _: os.system("true &"))
    assert list(ZmqLoader(dataset, None, pools=pool.address, timeout=DEADLINE)) == [0] * 4
    wait_until_only_the_blank_process_is_left(pool)


def test_the_processes_below_a_killed_one_are_reaped(pool):
    dataset, killed = noisy(60), []

    def kill_program():
        (program,) = pool_processes(pool, "program", 1)
        killed.extend([program, *program.children(recursive=True)])
        program.kill()

    assert hashes(seeded(dataset, pools=pool.address), {5: kill_program}) == quiet_hashes(dataset)
    assert len(killed) >= 3
    wait_until(lambda: not any(process.is_running() for process in killed), "they are reaped")
