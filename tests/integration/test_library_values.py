"""Other libraries' batches and random generators."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for news

import albumentations
import numpy as np
import pandas as pd
import pytest
import torch
from samples import Computed
from support import assert_same
from tensordict import TensorDict
from tokenizers import Tokenizer, models
from torch_geometric.data import Batch, Data
from torchvision import tv_tensors
from transformers import BatchEncoding

from zmqloader import ZmqLoader


def delivered(make, **arguments):
    (batch,) = ZmqLoader([0], collate_fn=lambda _: make(), **arguments)
    return batch


@pytest.mark.parametrize("side", [4, 300])
def test_tv_tensors(workers, side):
    def make():
        boxes = tv_tensors.BoundingBoxes(
            torch.ones(side * 50, 4), format="XYWH", canvas_size=(5, 6)
        )
        return tv_tensors.Image(torch.ones(3, side, side)), tv_tensors.Mask(torch.eye(side)), boxes

    batch = delivered(make, **workers)
    assert_same(batch, make())
    assert (batch[2].format, batch[2].canvas_size) == (tv_tensors.BoundingBoxFormat.XYWH, (5, 6))


@pytest.mark.parametrize("length", [4, 30_000])
def test_batch_encoding(workers, length):
    def make():
        return BatchEncoding({"input_ids": torch.arange(length)[None]})

    batch = delivered(make, **workers)
    assert type(batch) is BatchEncoding
    assert_same(batch.data, make().data)
    on_device = delivered(make, device="meta", **workers)
    assert (type(on_device), on_device["input_ids"].is_meta) == (BatchEncoding, True)


@pytest.mark.parametrize("own_device", [None, "cpu"])
def test_a_tensordict_reaches_the_device(workers, own_device):
    def make():
        return TensorDict({"x": torch.ones(2, 3), "inner": {"y": torch.ones(2)}}, [2], own_device)

    target = "cuda" if torch.cuda.is_available() else "meta"
    batch = delivered(make, device=target, **workers)
    assert (type(batch), batch.batch_size) == (TensorDict, (2,))
    assert {part.device.type for part in (batch, batch["x"], batch["inner", "y"])} == {target}


@pytest.mark.parametrize("nodes", [4, 30_000])
def test_pyg_batch(workers, nodes):
    def make():
        graph = Data(x=torch.arange(nodes * 1.0)[:, None], edge_index=torch.tensor([[0], [1]]))
        return Batch.from_data_list([graph, graph])

    batch = delivered(make, check_finite=True, **workers)
    assert type(batch) is type(make())
    assert_same(batch.to_dict(), make().to_dict())
    assert_same(batch.get_example(1).to_dict(), make().get_example(1).to_dict())
    assert not batch.x.is_shared()
    assert delivered(make, device="meta", **workers).x.is_meta


def test_albumentations_is_seeded_for_each_batch(any_copy):
    augment = albumentations.Compose(
        [albumentations.RandomCrop(8, 8), albumentations.OneOf([albumentations.GaussNoise()], p=1)]
    )
    image = np.arange(32 * 32 * 3, dtype=np.uint8).reshape(32, 32, 3)

    def two_epochs(**arguments):
        dataset = Computed(6, lambda _: augment(image=image)["image"])
        loader = ZmqLoader(dataset, generator=torch.Generator().manual_seed(0), **arguments)
        return [*loader, *loader]

    batches = two_epochs(**any_copy)
    assert_same(batches, two_epochs(num_workers=3))
    assert len({batch.numpy().tobytes() for batch in batches}) == 12


def test_state_that_libraries_leave_out_of_their_pickles(pool):
    table = pd.DataFrame({"tags": [[1], np.nan], "name": ["a", "b"]})
    table.split = "train"
    names = table["name"].copy()
    names.unit = names.str.upper()[0]
    tokenizer = Tokenizer(models.WordLevel({"[MASK]": 0, "[UNK]": 1}, "[UNK]"))
    tokenizer.add_special_tokens(["[MASK]"])
    tokenizer.encode_special_tokens = True

    def read():
        is_kept = tokenizer.encode_special_tokens
        return table.split, table.tags[1] is np.nan, names.unit, names.name, is_kept

    assert delivered(read, pools=pool.address) == ("train", True, "A", "name", True)
