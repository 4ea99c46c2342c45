"""These tests cover `zmqloader.pack(processes=)`."""

import os
import re
import signal

import h5py
import numpy as np
import pytest
import torch
from killing import checked_id, hidden
from packing import png
from support import in_container, need, run, write_script

from zmqloader import StoreDataset, StoreError, pack


class Samples:
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def test_the_store_is_the_same_as_from_one_process(tmp_path, leftovers):
    dataset = Samples(400, lambda n: (png(n % 256), torch.full((n % 7,), n), n % 2))
    options = {"fields": ["image", "x", "label"], "images": ["image"], "classes": ["a", "b"]}
    for name, processes in ("here", 0), ("there", 3):
        for _ in range(2):
            pack(dataset, tmp_path / name, processes=processes, append=True, **options)
    assert checked_id(tmp_path / "there") == checked_id(tmp_path / "here")
    assert len(StoreDataset(tmp_path / "there")) == 800
    leftovers()


def test_other_processes_read_the_samples(tmp_path):
    pack(Samples(50, lambda _: os.getpid()), tmp_path / "store", processes=2)
    assert os.getpid() not in set(StoreDataset(tmp_path / "store"))


def test_random_samples_differ_and_depend_only_on_the_seed(tmp_path):
    for processes in 1, 3:
        torch.manual_seed(0)
        pack(
            Samples(200, lambda _: np.random.rand()), tmp_path / str(processes), processes=processes
        )
    assert checked_id(tmp_path / "1") == checked_id(tmp_path / "3")
    assert len(set(StoreDataset(tmp_path / "3"))) == 200


def test_a_dataset_may_hold_an_open_file(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = np.arange(600).reshape(300, 2)
    with h5py.File(tmp_path / "data.h5") as file:
        pack(file["x"], tmp_path / "store", processes=2)
        np.testing.assert_array_equal(list(StoreDataset(tmp_path / "store")), file["x"])


def test_a_killed_process_is_replaced(tmp_path):
    def make(index):
        if index == 70 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    pack(Samples(200, make), tmp_path / "store", processes=2)
    assert list(StoreDataset(tmp_path / "store")) == list(range(200))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda n: 1 // (n - 30), ZeroDivisionError, "by zero"),
        (lambda n: object() if n == 30 else n, StoreError, "cannot store sample 30"),
    ],
)
def test_an_error_reaches_the_caller_and_leaves_nothing(tmp_path, leftovers, make, error, message):
    with pytest.raises(error, match=message):
        pack(Samples(60, make), tmp_path / "store", processes=2)
    assert (checked_id(tmp_path / "store"), hidden(tmp_path)) == (None, [])
    leftovers()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (iter([1]), {"processes": 2}, "not an iterable"),
        ([1], {"processes": 2, "workers": 2}, "not both"),
        ([1], {"processes": True}, "whole number"),
        ([1], {"processes": -1}, "whole number"),
    ],
)
def test_mistakes_are_named(tmp_path, data, options, message):
    with pytest.raises(ValueError, match=message):
        pack(data, tmp_path / "store", **options)


def test_processes_need_no_shared_memory(tmp_path):
    need("strace")
    script = """
        import torch, zmqloader
        zmqloader.pack(torch.utils.data.TensorDataset(torch.ones(50, 9999)), "store", processes=2)
    """
    calls = "?open,openat,?creat,linkat,?link,mknodat,connect,sendmsg,sendmmsg,%ipc,memfd_create"
    strace = ["strace", "--follow-forks", "--seccomp-bpf", f"--trace={calls}", "-o", "trace"]
    run(in_container([*strace, *write_script(tmp_path, script)]), cwd=tmp_path)
    trace = (tmp_path / "trace").read_text()
    assert re.search(r'connect\(.*@"zmqloader-', trace), "the workers were not traced"
    assert not re.search("/dev/shm|SCM_RIGHTS|shmget|memfd_create", trace)
    assert len(StoreDataset(tmp_path / "store")) == 50
