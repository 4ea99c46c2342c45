"""A trainer on Windows gets the same batches from a pool on Linux as it makes itself.

.ci/test-windows starts that pool, in a folder that holds a copy of fixtures/store-v2.
"""

import os
import sys

import pytest
import torch
from packing import write_files
from samples import Computed, noisy
from support import TESTS, assert_same, environment, run

from zmqloader import StoreDataset, ZmqLoader

pytestmark = pytest.mark.skipif("LINUX_POOL" not in os.environ, reason="needs .ci/test-windows")
POOL = {"pools": os.environ.get("LINUX_POOL"), "key_file": os.environ.get("LINUX_POOL_KEY")}


def shuffled(dataset, batch_size=4, **arguments):
    generator = torch.Generator().manual_seed(0)
    return ZmqLoader(dataset, batch_size, shuffle=True, generator=generator, **arguments)


def test_the_pool_is_on_linux():
    platforms = ZmqLoader(Computed(1, lambda _: sys.platform), None, **POOL)
    assert (sys.platform, *platforms) == ("win32", "linux")


@pytest.mark.parametrize("local_workers", [0, 1])
def test_random_samples(local_workers):
    here, there = shuffled(noisy(200)), shuffled(noisy(200), num_workers=local_workers, **POOL)
    assert_same([*there, *there], [*here, *here])


def test_a_store_that_has_another_path_there():
    dataset = StoreDataset(TESTS / "fixtures/store-v2")
    there, here = (list(shuffled(dataset, collate_fn=list, **where)) for where in (POOL, {}))
    assert_same(there, here)


def test_a_state_from_local_workers_goes_on_there():
    first, second = shuffled(noisy(40), num_workers=2), shuffled(noisy(40), **POOL)
    batches = iter(first)
    before = [next(batches) for _ in range(3)]
    second.load_state_dict(first.state_dict())
    first.close()
    assert_same([*before, *second], list(shuffled(noisy(40))))


MODULE = """
import random
import numpy as np, torch

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return "é", random.random(), np.random.random(3), torch.rand(3), torch.randint(99, [3])

class Probe:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return self.read()
"""
SCRIPT = """
import os, sys
os.environ["SET_EARLY"] = "trainer"
os.environ["small_letters"] = "trainer"
os.environ["PATH"] += r";C:\\more"
from pathlib import Path
import torch
from support import assert_same
from zmqloader import ZmqLoader
from data.sets import Noise, Probe

def compare(name, dataset):
    results = []
    for where in {}, {"pools": os.environ["LINUX_POOL"]}:
        torch.manual_seed(0)
        try:
            results.append(list(ZmqLoader(dataset, 2, **where)))
        except Exception as error:
            results.append(error)
    try:
        assert_same(*results)
        print(name, "same")
    except AssertionError:
        print(name, ascii(results))

files = sorted(Path("store-v2", "parts").iterdir())
compare("module", Noise())
compare("early", Probe(lambda: os.environ.get("set_early".upper(), "")))
compare("letters", Probe(lambda: os.environ.get("small_letters", "")))
compare("PATH", Probe(lambda: (sys.platform == "win32") == (";" in os.environ["PATH"])))
compare("paths", Probe(lambda: [(f.parent.name, f.stat().st_size) for f in files]))
opened = open(files[0], "rb")
compare("file", Probe(lambda: (opened.seek(0), opened.read(999))))
"""


def test_a_script_with_a_module_variables_and_relative_paths(tmp_path):
    files = {"data/__init__.py": "", "data/sets.py": MODULE, "train.py": SCRIPT}
    write_files(tmp_path, {name: text.replace("\n", "\r\n") for name, text in files.items()})
    variables = environment(ZMQLOADER_KEY_FILE=POOL["key_file"])
    done = run([sys.executable, tmp_path / "train.py"], env=variables, cwd=TESTS / "fixtures")
    names = "module", "early", "letters", "PATH", "paths", "file"
    assert done.stdout.splitlines() == [f"{name} same" for name in names]
