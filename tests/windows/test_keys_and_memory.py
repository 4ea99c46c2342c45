"""Windows may lack hard links, and charges copy-on-write memory twice. These run on Linux too."""

import errno
import mmap
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DEADLINE

from zmqloader._codec.buffers import BufferPool
from zmqloader._ship.reducers.arrays import _rebuild_map
from zmqloader._wire.keys import create_key_file, load_key


@pytest.mark.parametrize("has_links", [True, False])
def test_ranks_that_start_together_get_one_key(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def create(_):
        start.wait()
        return create_key_file(tmp_path / "key"), load_key(tmp_path / "key").secret

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    start = threading.Barrier(8, timeout=DEADLINE)
    with ThreadPoolExecutor(8) as threads:
        created, secrets = zip(*threads.map(create, range(8)), strict=True)
    assert sum(created) == len(set(secrets)) == 1
    assert not list(tmp_path.glob(".key-*"))


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_new_memory_is_copy_on_write_only_where_there_are_forks(monkeypatch, platform):
    def record(*arguments, access, new_map=mmap.mmap):
        modes.append(access)
        return new_map(*arguments, access=access)

    modes = []
    with monkeypatch.context() as patch:
        patch.setattr(mmap, "mmap", record)
        patch.setattr(sys, "platform", platform)
        BufferPool().take(1 << 20)[:] = 1
        assert _rebuild_map(b"data", 1).read() == b"ata"
    assert modes == [mmap.ACCESS_WRITE if platform == "win32" else mmap.ACCESS_COPY] * 2
