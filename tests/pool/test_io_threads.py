"""The bytes of batches are spread over several of libzmq's I/O threads."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from samples import Computed, filled
from support import assert_same
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def io_threads(pid):
    names = Path(f"/proc/{pid}/task").glob("*/comm")
    found = set()
    for name in names:
        with suppress(OSError):  # A thread may end at any time.
            found |= {name.parent.name} if name.read_text().startswith("ZMQbg/IO") else set()
    return found


def connections_by_thread(pid):
    """For each epoll descriptor, and so for each I/O thread, the TCP connections that it serves."""
    rows = (line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:])
    established = {f"ino:{int(row[9]):x} " for row in rows if row[3] == "01"}
    counts = []
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            text = info.read_text()
            counts.append(sum(inode in text for inode in established))
    return sorted(filter(None, counts))


def test_a_pool_has_two_threads_for_each_worker_and_a_trainer_one_for_each_pool(pool, start_pool):
    own, dataset = start_pool(workers=2), filled(12, 300_000)
    before = connections_by_thread(os.getpid())
    loader = ZmqLoader(dataset, 2, pools=[own.address, pool.address])
    assert_same(list(loader), list(DataLoader(dataset, 2)))
    assert connections_by_thread(os.getpid()) == sorted([*before, 1, 1])
    assert len(io_threads(own.process.pid)) == 4
    loader.close()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("workers", "threads"), [(2, 1), (6, 3)])
def test_a_rank_has_a_thread_for_each_two_local_workers(workers, threads, leftovers):
    before, dataset = io_threads(os.getpid()), filled(12, 300_000)
    loader = ZmqLoader(dataset, num_workers=workers, persistent_workers=True)
    assert_same(list(loader), list(DataLoader(dataset)))
    assert len(io_threads(os.getpid()) - before) == threads
    loader.close()
    leftovers()


def largest_send_buffer(_):
    sizes = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError), socket.fromfd(int(name), socket.AF_UNIX, socket.SOCK_STREAM) as one:
            if "zmqloader-" in str(one.getpeername()):
                sizes.append(one.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF))
    return max(sizes)


def test_a_worker_enlarges_its_send_buffer():
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        allowed = probe.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    assert list(ZmqLoader(Computed(1, largest_send_buffer), None, num_workers=1)) == [allowed]
