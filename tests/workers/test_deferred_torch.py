"""A spawned worker imports torch only if its job uses it, and its batches are the same."""

import importlib
import sys
import textwrap

import pytest
import torch
from support import assert_same, run, write_script

from zmqloader import ZmqLoader
from zmqloader._ship.modules import deferred_torch

MODULE = """
import sys

import numpy as np
{imports}

class Numbers({base}):
    def __init__(self):
        super().__init__()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {sample}, "torch._C" in sys.modules

def make_loader():
    return DataLoader(Numbers(), generator=torch.Generator())
"""
USUAL = """
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch import optim
from torch.utils.data import DataLoader, Dataset, random_split
"""
NOISE = "np.random.rand(3)"
# The search for the globals that a job uses cannot follow this.
HIDDEN = "getattr(sys._getframe(), 'f_glo' + 'bals')['TORCH'.lower()]"


@pytest.fixture
def batches_of(tmp_path, monkeypatch):
    """Returns the batches of a spawned worker, and checks them against those made in-process."""

    def make(imports, base, sample):
        name = tmp_path.name
        source = MODULE.format(imports=textwrap.dedent(imports), base=base, sample=sample)
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        dataset, runs = importlib.import_module(name).Numbers(), []
        for workers in {}, {"num_workers": 1, "multiprocessing_context": "spawn"}:
            seeded = torch.Generator().manual_seed(0)
            runs.append(list(ZmqLoader(dataset, 2, generator=seeded, **workers)))
        assert_same([batch[0] for batch in runs[1]], [batch[0] for batch in runs[0]])
        return runs[1]

    yield make
    sys.modules.pop(tmp_path.name, None)


@pytest.mark.parametrize(
    ("imports", "base"),
    [
        (USUAL, "Dataset"),
        ("import torch", "torch.utils.data.Dataset[tuple[np.ndarray, bool]]"),
        ("import abc, torch.utils.data as data", "data.Dataset, abc.ABC"),
        ("from torch.utils import data", "data.dataset.Dataset"),
    ],
)
def test_a_module_that_only_derives_from_dataset_does_without_torch(batches_of, imports, base):
    assert not any(has_torch.any() for _, has_torch in batches_of(imports, base, NOISE))


def test_a_script_that_only_derives_from_dataset_does_without_torch(tmp_path):
    script = MODULE.format(imports=USUAL, base="Dataset[int]", sample="index") + textwrap.dedent("""
        from zmqloader import ZmqLoader
        print(list(ZmqLoader(Numbers(), None, num_workers=1, multiprocessing_context="spawn")))
    """)
    expected = [[index, False] for index in range(4)]
    assert run(write_script(tmp_path, script)).stdout == f"{expected}\n"


def test_a_job_that_uses_torch_gets_the_real_one(batches_of):
    sample = "(F.relu(torch.randn(3)), Numbers.__base__ is Dataset, type(torch).__name__)"
    assert all(has_torch.all() for _, has_torch in batches_of(USUAL, "Dataset", sample))


def test_a_use_that_was_not_foreseen_imports_torch_and_seeds_it(batches_of):
    real = f"{HIDDEN}.utils.data.Dataset"
    sample = f"({HIDDEN}.rand(3), {NOISE}, isinstance(self, {real}), len(self + self))"
    assert all(has_torch.all() for _, has_torch in batches_of(USUAL, "Dataset", sample))


def test_stand_ins_that_a_module_uses_as_it_is_imported(batches_of):
    imports = """
        from torch.utils.data import Dataset, Sampler, Subset

        Dataset.factor = 3
        BASE, NAMES = Dataset, {Subset: "subset"}

        class Every(Sampler):
            pass

        def name_of(data: Subset | None = None):
            return NAMES[type(data)]
    """
    sample = "(self.factor * index, name_of(Subset(self, [])), isinstance(self, BASE))"
    try:
        assert batches_of(imports, "BASE", sample)[1][0][0].tolist() == [6, 9]
    finally:
        del torch.utils.data.Dataset.factor


def test_a_module_that_keeps_stand_ins_and_imports_torch_later(batches_of):
    imports = """
        import functools
        from torch.utils.data import Dataset, Subset

        KINDS = (Dataset, list)

        @functools.singledispatch
        def kind_of(value):
            return 0

        kind_of.register(Dataset, lambda value: 1)
        kind_of.register(Subset, lambda value: 2)
    """
    sample = (
        "(isinstance(self, KINDS), kind_of(self), kind_of(Subset(self, [])), kind_of(self + self))"
    )
    first, *_ = batches_of(imports, "Dataset", sample)[0]
    assert [field.tolist() for field in first] == [[True] * 2, [1] * 2, [2] * 2, [1] * 2]


def test_dataset_is_the_same_class_after_torch_is_imported_in_mid_epoch(tmp_path):
    late = f"index < 2 or {HIDDEN}.utils.data.Subset.__base__ is KINDS[0]"
    imports, sample = USUAL + "KINDS = (Dataset, list)", f"{late}, isinstance(self, KINDS)"
    (tmp_path / "own.py").write_text(MODULE.format(imports=imports, base="Dataset", sample=sample))
    script = """
        from own import Numbers
        from zmqloader import ZmqLoader
        print(list(ZmqLoader(Numbers(), None, num_workers=1, multiprocessing_context="spawn")))
    """
    expected = [[True, True, index >= 2] for index in range(4)]
    assert run(write_script(tmp_path, script)).stdout == f"{expected}\n"


def test_code_that_looks_for_torch_among_the_modules_finds_it(batches_of):
    batches = batches_of("", "object", "sys.modules.get('torch') is not None")
    assert all(found.all() for found, _ in batches)


def test_the_stand_ins_match_this_torch():
    def methods(kind):
        return {name for name, value in vars(kind).items() if type(value) is type(methods)}

    assert methods(deferred_torch.Dataset) == methods(torch.utils.data.Dataset)
    assert all(deferred_torch._real(name) is sys.modules[name] for name in deferred_torch._MODULES)
    assert all(callable(deferred_torch._real(name)) for name in deferred_torch._CALLABLES)
