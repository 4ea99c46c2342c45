"""Running out of file descriptors is an error that names the limit, and blames no sample."""

import errno
import os
import resource
import sys

import pytest
from samples import Computed
from support import PROGRAMS, run

from zmqloader import ZmqLoader
from zmqloader._pack.files import access


def test_at_every_limit_a_loader_or_a_pack_works_or_says_why_not(pool, tmp_path):
    program = PROGRAMS / "few_descriptors.py"
    done = run([sys.executable, program, pool.address], cwd=tmp_path, seconds=110)
    assert len(done.stdout.splitlines()) == 10


def leaking(index):
    resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500))
    try:
        while True:
            os.dup(0)
    except OSError:
        return bytes(2 << 20) if index == 0 else open(os.devnull)


def test_a_worker_that_runs_out_replaces_no_sample():
    loader = ZmqLoader(Computed(4, leaking), num_workers=1, on_error="replace", max_replaced=1)
    batches = iter(loader)
    assert len(next(batches)[0]) == 2 << 20
    with pytest.raises(OSError, match="Too many open files") as caught:
        next(batches)
    assert "(RLIMIT_NOFILE) is 500. Raise the limit with `ulimit -n`" in str(caught.value)


def test_pack_skips_no_file_for_it(packer, monkeypatch):
    def open_unless_second(path, mode):
        if str(path).endswith("1.png"):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return open(path, mode)

    monkeypatch.setattr(access, "open", open_unless_second, raising=False)
    assert "ulimit -n" in packer.error(["0.png", "1.png"], "--skip-bad")
