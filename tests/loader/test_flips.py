import collections

import numpy as np
import pytest
import torch
from samples import Computed
from support import assert_same
from torch.utils.data import DataLoader, default_collate

from zmqloader import ZmqLoader


def views(index, side, copy=lambda view: view):
    frames = (np.arange(2 * side * side, dtype=np.float32) + index).reshape(2, side, side)
    flipped = [frames[::-1], frames[:, :, ::-1], frames[:1][::-1], frames.T, np.rot90(frames)]
    return [copy(view) for view in flipped]


@pytest.mark.parametrize("side", [3, 200])
@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 2},
        {"batch_size": None},
        {"batch_size": 2, "collate_fn": lambda samples: default_collate(samples)},
    ],
)
def test_flipped_and_transposed_views_just_work(anywhere, side, arguments):
    expected = list(DataLoader(Computed(4, lambda i: views(i, side, np.ndarray.copy)), **arguments))
    assert_same(
        list(ZmqLoader(Computed(4, lambda i: views(i, side)), **arguments, **anywhere)), expected
    )


@pytest.mark.parametrize("batch_size", [None, 1])
def test_also_inside_other_containers(workers, batch_size):
    dataset = Computed(1, lambda _: collections.UserDict(x=np.arange(3)[::-1]))
    (batch,) = ZmqLoader(dataset, batch_size, **workers)
    assert (type(batch), batch["x"].flatten().tolist()) == (collections.UserDict, [2, 1, 0])


def test_a_negative_step_on_a_tensor_shows_the_line_and_the_remedy(workers):
    def flip(_):
        return torch.ones(3)[::-1]

    with pytest.raises(ValueError, match=r"(?s)index 0.*torch\.flip.*torch.ones\(3\)\[::-1\]"):
        list(ZmqLoader(Computed(1, flip), **workers))


def test_a_tensor_made_from_a_flipped_array_shows_the_remedy():
    with pytest.raises(ValueError, match="Return the flipped numpy array as it is"):
        list(ZmqLoader(Computed(1, lambda _: torch.from_numpy(np.ones(3)[::-1]))))
