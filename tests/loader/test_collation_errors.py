"""A collation error keeps its type, and names the field and the samples that differ."""

import collections

import numpy as np
import pytest
import torch
from samples import Computed
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from zmqloader import ZmqLoader

Box = collections.namedtuple("Box", "corners label")
ODD = "in the sample at index 12"
CASES = [
    (
        {"a": np.zeros(2)},
        {"a": np.zeros(3)},
        f"['a'] has shape (3,) {ODD}, but has shape (2,) in 3",
    ),
    ([0, Box(torch.ones(2), 0)], [0, Box(torch.ones(1), 0)], f"[1].corners has shape (1,) {ODD}"),
    (np.zeros(2), np.zeros(3), f"The sample itself has shape (3,) {ODD}"),
    ({"a": np.zeros(1)}, {"a": np.array(["x"])}, f"['a'] has dtype <U1 {ODD}"),
    ({"a": {"b": 1}}, {"a": {"b": "1"}}, f"sample['a']['b'] is of type str {ODD}"),
    ({"a": torch.ones(1)}, {"a": None}, f"['a'] is None {ODD}, but is of type Tensor"),
    ({"a": 1}, None, f"The sample itself is None {ODD}"),
    ({"a": 1, "b": 2}, {"a": 1}, f"['b'] is missing {ODD}"),
    ({"a": [1, 2]}, {"a": [1, 2, 3]}, f"['a'] has length 3 {ODD}"),
    ({"a": 1, "b": None}, {"a": 1, "b": None}, "['b'] is None in every sample"),
]


def error_of(loader):
    with pytest.raises(Exception) as caught:
        list(loader)
    return caught.value


@pytest.mark.parametrize(("usual", "odd", "words"), CASES)
@pytest.mark.parametrize("collate_fn", [None, lambda samples: default_collate(samples)])
def test_each_kind_of_difference(usual, odd, words, collate_fn):
    dataset = Computed(20, lambda index: odd if index == 12 else usual)
    for indices in [10, 11, 12, 13], [12, 10, 11, 13]:
        options = {"batch_sampler": [indices], "collate_fn": collate_fn}
        try:
            list(DataLoader(dataset, **options))
        except Exception as expected:
            error = error_of(ZmqLoader(dataset, **options))
            assert type(error) is type(expected)
            assert words in str(error)
        else:
            assert indices[0] == 12


def test_an_extra_key_is_blamed_on_the_sample_that_has_it(anywhere):
    dataset = Computed(4, lambda index: {"a": 1} | ({} if index else {"b": 2}))
    with pytest.raises(KeyError, match=r"\['b'\] is present in the sample at index 0, but is miss"):
        list(ZmqLoader(dataset, 4, **anywhere))


def test_a_field_that_collate_fn_pads_is_not_blamed():
    def read(index):
        return {"tokens": torch.ones(index + 1), "image": torch.ones(3, 5 if index == 2 else 4)}

    loader = ZmqLoader(
        Computed(4, read), 4, collate_fn=lambda b: torch.stack([s["image"] for s in b])
    )
    text = str(error_of(loader))
    assert "['image'] has shape (3, 5) in the sample at index 2" in text
    assert "tokens" not in text


def test_the_sample_is_named_however_it_was_loaded():
    def read(index):
        return np.zeros(2 if index == 2 else 1 // (index != 7))

    class Batched(Computed):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    class Stream(IterableDataset):
        def __iter__(self):
            return map(read, [0, 0, 0, 0, 0, 2, 0])

    replacing = {"batch_sampler": [[0, 1, 3, 7, 2]], "on_error": "replace"}
    for loader, words in [
        (ZmqLoader(Batched(4, read), 4), "(2,) in the sample at index 2,"),
        (ZmqLoader(Subset(Computed(4, read), [0, 2, 1]), 3), "Subset (index 2 of its Computed)"),
        (ZmqLoader(Stream(), 4), "(2,) in sample 5 of the IterableDataset,"),
        (
            ZmqLoader(Computed(8, read), **replacing),
            "index 2, and has shape (2,) in the sample at index 2",
        ),
    ]:
        assert words in str(error_of(loader))
