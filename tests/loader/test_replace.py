import random

import pytest
import torch
from faults import seeded
from packing import jpeg
from resuming import plain
from samples import Computed
from torch.utils.data import ChainDataset, SubsetRandomSampler

from zmqloader import StoreDataset, ZmqLoader, ZmqLoaderError, pack, vision
from zmqloader._base.errors import StoreUnavailable


def spoiled(length, bad):
    def read(index):
        if index in bad:
            raise OSError(f"cannot read {index}")
        return index, random.random()

    return Computed(length, read)


def test_replacements_are_the_same_everywhere_and_logged_once(anywhere, caplog):
    expected = seeded(spoiled(30, {3, 4, 17}), 4, on_error="replace")
    expected = [list(map(plain, expected)) for _ in range(2)]
    caplog.clear()
    loader = seeded(spoiled(30, {3, 4, 17}), 4, on_error="replace", **anywhere)
    assert [list(map(plain, loader)) for _ in range(2)] == expected
    assert [len(indices) for indices, _ in expected[0]] == [4] * 7 + [2]
    assert {i for indices, _ in expected[0] for i in indices} == set(range(30)) - {3, 4, 17}
    assert loader.stats().replaced == 6
    assert len(caplog.messages) == 3
    assert "the sample at index 17, which raised OSError: cannot read 17 (at " in caplog.text


def test_one_sample_at_a_time():
    for size in 1, None:
        loader = ZmqLoader(spoiled(5, {0}), size, on_error="replace")
        assert [int(index) for index, _ in loader][1:] == [1, 2, 3, 4]


def test_nothing_comes_from_outside_the_samplers_subset():
    sampler = SubsetRandomSampler(range(8))
    loader = ZmqLoader(spoiled(1000, {2, 5}), 4, sampler=sampler, on_error="replace")
    assert {int(i) for _ in range(9) for indices, _ in loader for i in indices} == {
        0,
        1,
        3,
        4,
        6,
        7,
    }
    with pytest.raises(
        OSError, match=r"(?s)cannot read 2.*trying without success to replace the sample at index 2"
    ):
        list(ZmqLoader(spoiled(1000, {2}), 1, sampler=sampler, on_error="replace"))


def test_too_many_still_raise(workers):
    half_bad = spoiled(600, range(0, 600, 2))
    with pytest.raises(ZmqLoaderError, match=r"25 of this epoch's 50 .*max_replaced=0.05.*read 48"):
        list(ZmqLoader(half_bad, 10, on_error="replace", **workers))
    assert len(list(ZmqLoader(half_bad, 100, on_error="replace", max_replaced=0.6, **workers))) == 6
    with pytest.raises(OSError, match="cannot read 0"):
        list(ZmqLoader(spoiled(9, range(9)), 3, on_error="replace", **workers))


def test_a_dataset_that_loads_whole_batches():
    class Together(Computed):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    loader = ZmqLoader(Together(8, spoiled(8, {1}).function), 4, on_error="replace")
    indices = torch.cat([indices for indices, _ in loader]).tolist()
    assert indices[:1] + indices[2:] == [0, 2, 3, 4, 5, 6, 7]
    assert (indices[1] != 1, loader.stats().replaced) == (True, 1)


def test_a_sample_that_is_not_finite_counts_as_failing():
    dataset = Computed(6, lambda index: float("nan") if index == 2 else float(index))
    (batch,) = ZmqLoader(dataset, 6, on_error="replace", check_finite=True)
    assert batch.isfinite().all()


def test_a_replaced_crop_fills_its_own_row(tmp_path):
    files = [jpeg(20 if n == 1 else 64, 64, n) for n in range(5)]
    pack(
        [{"image": file, "n": n} for n, file in enumerate(files)], tmp_path / "s", images=["image"]
    )
    dataset = StoreDataset(tmp_path / "s", decoders={"image": vision.RandomCrop(64)})
    (batch,) = ZmqLoader(dataset, 5, on_error="replace", num_workers=1)
    for image, n in zip(batch["image"], batch["n"], strict=True):
        assert (image.numpy() == vision.Decode()(files[n])).all()


def test_bad_arguments():
    with pytest.raises(ValueError, match="'raise' or 'replace'"):
        ZmqLoader(range(3), on_error="skip")
    with pytest.raises(ValueError, match="from 0 to 1"):
        ZmqLoader(range(3), max_replaced=10)
    with pytest.raises(ValueError, match="needs a map-style dataset"):
        ZmqLoader(ChainDataset([]), on_error="replace")


class Unreachable:
    """Sample 1 is on a server that is down, and sample 0 is bad if `also_bad`."""

    def __init__(self, wraps, also_bad):
        self.wraps, self.also_bad = wraps, also_bad

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 0 and self.also_bad:
            raise ValueError("bad")
        try:
            if index == 1:
                raise StoreUnavailable("the server is down")
        except StoreUnavailable as error:
            raise OSError(str(error)) if self.wraps else error  # noqa: B904
        return index


class UnreachableTogether(Unreachable):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("kind", [Unreachable, UnreachableTogether])
@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("as_substitute", [False, True])
def test_an_unreachable_store_is_no_bad_sample(kind, wraps, as_substitute):
    options = {"sampler": range(4), "on_error": "replace", "max_replaced": 1}
    loader = ZmqLoader(kind(wraps, as_substitute), 4, **options)
    with pytest.raises(OSError if wraps else StoreUnavailable, match="the server is down"):
        list(loader)
    assert not loader.stats().replaced
