"""Why a loss is NaN only with workers: shared state, and bad values with no name."""

import collections
import dataclasses
import functools
import random
from random import random as imported_function

import numpy as np
import pytest
import samples
import torch
from samples import Computed
from support import assert_same
from torch.utils.data import ConcatDataset, default_collate

from zmqloader import ZmqLoader
from zmqloader._fetch.object_graph import find_objects

MODULES_OWN = np.random.default_rng(0)


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self):
        return self.rng.random()


def owning_dataset():
    enclosed = np.random.RandomState(0)
    transforms = {
        "slots": Slotted(),
        "bound": np.random.Generator(np.random.Philox(0)).random,
        "legacy": np.random.RandomState(np.random.PCG64(0)).standard_normal,
        "partial": functools.partial(
            torch.rand, (), generator=torch.Generator(), dtype=torch.float64
        ),
        "closure": lambda: enclosed.standard_normal(),
        "global": lambda: MODULES_OWN.random(),
        "attribute": lambda: samples.GENERATOR.random(),
        "imported": lambda: imported_function(),
        "rounding": lambda: torch.rand(500_001).mul(1e3).sub(500).sum().double(),
    }
    return Computed(6, lambda _: {name: draw() for name, draw in transforms.items()})


def two_epochs(dataset, **arguments):
    loader = ZmqLoader(dataset, 1, generator=torch.Generator().manual_seed(0), **arguments)
    return [*loader, *loader]


def test_generators_that_the_dataset_owns_are_seeded_for_each_batch(any_copy):
    dataset = owning_dataset()
    batches = two_epochs(dataset, **any_copy)
    assert_same(batches, two_epochs(dataset, num_workers=3))
    drawn = [value.item() for batch in batches for value in batch.values()]
    assert len(set(drawn)) == len(drawn)


def test_loading_in_process_leaves_them_and_the_thread_count_as_they_were():
    before = MODULES_OWN.bit_generator.state, torch.get_num_threads()
    two_epochs(owning_dataset())
    assert (MODULES_OWN.bit_generator.state, torch.get_num_threads()) == before


def test_the_search_reads_many_datasets_but_not_many_samples():
    def is_generator(value):
        looked_at.append(value)
        return isinstance(value, random.Random)

    looked_at = []
    parts = [Computed(1, Slotted()) for _ in range(200)]
    parts[0].annotations = [{"box": [i]} for i in range(100_000)]
    assert len(find_objects({"dataset": ConcatDataset(parts)}, is_generator)) == 200
    assert len(looked_at) < 2000


@pytest.mark.parametrize("seeding", ["batch", "worker"])
def test_files_opened_before_the_fork_are_read_at_private_offsets(tmp_path, seeding):
    arrays = {f"a{i}": np.full(5000, i) for i in range(200)}
    np.savez(tmp_path / "all.npz", **arrays)
    (tmp_path / "raw").write_bytes(bytes(range(256)))
    with np.load(tmp_path / "all.npz") as archive, open(tmp_path / "raw", "rb", buffering=0) as raw:
        raw.seek(7)
        (tmp_path / "raw").unlink()
        loader = ZmqLoader(
            Computed(200, lambda i: archive[f"a{i}"]), None, num_workers=3, seeding=seeding
        )
        assert_same([batch.numpy() for batch in loader], list(arrays.values()))
        onward = ZmqLoader(
            Computed(4, lambda _: raw.read(1)[0]), None, num_workers=2, seeding="worker"
        )
        assert list(onward) == [7, 7, 8, 8]
        assert raw.tell() == 7


def test_a_shared_flag_works_in_forks_and_is_pointed_out_for_copies(pool):
    flag = torch.zeros(()).share_memory_()
    dataset = Computed(20, lambda _: flag.item())
    batches = iter(ZmqLoader(dataset, None, num_workers=1))
    flag.fill_(1)
    assert list(batches)[-1] == 1
    batches = iter(ZmqLoader(dataset, None, pools=pool.address))
    flag.fill_(2)
    with pytest.warns(UserWarning, match="flag is in shared memory and has changed during"):
        assert list(batches) == [1] * 20


Box = collections.namedtuple("Box", "left width")


@dataclasses.dataclass
class Target:
    scale: float


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: {"image": np.array([1, x], "f2")}, r"sample\['image'\] .* 1 NaN and 0 Inf"),
        (lambda x: ("name", [Box(1, torch.tensor(x))]), r"sample\[1\]\[0\].width is not finite"),
        (lambda x: Target(-np.inf if x else 0.0), r"sample.scale .* 0 NaN and 1 Inf"),
        (lambda x: torch.tensor([x]).bfloat16().to_sparse(), "sample is not finite"),
    ],
)
@pytest.mark.parametrize("num_workers", [0, 1])
def test_check_finite_names_the_sample_and_the_field(make, message, num_workers):
    dataset = Computed(8, lambda index: make(np.nan if index == 5 else 0.0))
    assert len(list(ZmqLoader(dataset, 2, collate_fn=list, num_workers=num_workers))) == 4
    with pytest.raises(ValueError, match=f"(?s){message}.*the sample at index 5"):
        list(ZmqLoader(dataset, 2, collate_fn=list, num_workers=num_workers, check_finite=True))


def test_check_finite_covers_getitems_and_collate_fn():
    class Batched(Computed):
        def __getitems__(self, indices):
            return [np.nan if index == 3 else 0.0 for index in indices]

    with pytest.raises(ValueError, match="the sample at index 3"):
        list(ZmqLoader(Batched(4, None), 2, check_finite=True))
    with pytest.raises(ValueError, match=r"(?s)batch is not finite.*collating .* \[0, 1\]"):
        list(ZmqLoader([0, 1], 2, collate_fn=lambda s: default_collate(s) / 0, check_finite=True))
