"""A state is refused on a dataset that is put together from other data."""

import itertools
import json

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
)

from zmqloader import StoreDataset, ZmqLoader, ZmqLoaderError, pack

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    pack(range(8), folder / "a")
    pack(range(100, 108), folder / "b")
    return StoreDataset(folder / "a"), StoreDataset(folder / "b")


class Wrapper:
    def __init__(self, *parts):
        self.parts, self.itself = parts, self

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.parts[0][index]


class Streamed(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


def resume(before, after):
    first, second = ZmqLoader(before, 2), ZmqLoader(after, 2)
    taken = list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    return taken + list(second)


# Each gives other data, of the same length, when its arguments are swapped.
DATASETS = {
    "concat": lambda a, b: ConcatDataset([a, b]),
    "subset": lambda a, b: Subset(a, range(6)),
    "indices": lambda a, b: Subset(range(200), [0, 1, 2, 3, 4, a[0]]),
    "nested": lambda a, b: Subset(ConcatDataset([range(3), Subset(a, [1, 2, 3])]), range(6)),
    "stack": lambda a, b: StackDataset(a, b),
    "stack-by-name": lambda a, b: StackDataset(x=a, y=b),
    "chain": lambda a, b: ChainDataset([Streamed(a), Streamed(b)]),
    "wrapper": lambda a, b: Wrapper(Wrapper(a)),
    "wrapper-of-two": lambda a, b: Wrapper(a, b),
    "wrapped-parts": lambda a, b: ConcatDataset([Wrapper(a), Wrapper(b)]),
    "lengths": lambda a, b: ConcatDataset([range(x[0] + 1) for x in (a, b)]),
    "tensors": lambda a, b: ConcatDataset([TensorDataset(torch.full([4], x[0])) for x in (a, b)]),
    "bare-tensors": lambda a, b: TensorDataset(torch.arange(8) + a[0]),
    "split-tensors": lambda a, b: Subset(TensorDataset(torch.full([8, 2], a[0] / 7)), range(6)),
    "many": lambda a, b: ConcatDataset([range(2)] * 500 + [a, b]),
}


@pytest.mark.parametrize("name", DATASETS)
def test_other_data_is_refused_and_the_same_is_not(stores, name):
    make = DATASETS[name]
    assert len(resume(make(*stores), make(*stores))) == len(list(ZmqLoader(make(*stores), 2)))
    with pytest.raises(ZmqLoaderError, match=r"where the dataset had .*, it now has"):
        resume(make(*stores), make(*stores[::-1]))


def test_the_same_data_in_another_form_resumes(stores):
    for indices in [0, 1, 2, 3, 4, 5], np.arange(6, dtype=np.int32), torch.arange(6):
        assert len(resume(Subset(stores[0], range(6)), Subset(stores[0], indices))) == 3
    assert len(resume(Wrapper(stores[0]), Wrapper(Wrapper(stores[0])))) == 4
    floats = torch.linspace(0, 1, 8)
    assert len(resume(TensorDataset(floats), TensorDataset(floats.double() + 1e-8))) == 4
    assert len(resume(TensorDataset(floats), Wrapper(TensorDataset(floats)))) == 4
    # A wrapper may open a store only when it first needs it.
    assert len(resume(Wrapper(*stores), Wrapper(stores[0]))) == 4


def test_the_parts_are_looked_at_once_in_an_epoch_and_take_little_room():
    class Indices(list):
        conversions = 0

        def __array__(self, *_, **__):
            self.conversions += 1
            return np.arange(len(self))

    indices = Indices(range(40))
    loader = ZmqLoader(Subset(ConcatDataset([range(2)] * 2000), indices), 2)
    assert max(len(json.dumps(loader.state_dict())) for _ in loader) < 16_000
    assert indices.conversions == 1
