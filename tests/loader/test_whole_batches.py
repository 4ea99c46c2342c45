"""A store's batches are made at once where that is possible, with the bytes of the usual way."""

import random

import numpy as np
import pytest
import torch
from format1 import pack_format1
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import write
from support import assert_same
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torch.utils.data._utils.collate import default_collate_fn_map

from zmqloader import StoreDataset, StoreError, ZmqLoader, pack, vision
from zmqloader._fetch.whole_batch import WholeBatches
from zmqloader._store.parts import batches
from zmqloader._store.writing import writer


def compare(dataset, batch_size=8, is_whole=True, **options):
    """Check a loader against one that loads each sample, and return its batches."""
    made, make, results = [], WholeBatches.make, []
    for replacement in (
        lambda *arguments: made.append(make(*arguments)) or made[-1],
        lambda *_: None,
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(WholeBatches, "make", replacement)
            torch.manual_seed(0)
            random.seed(0)
            results.append((list(ZmqLoader(dataset, batch_size, **options)), random.random()))
    assert_same(*results)
    assert is_whole is None or {batch is not None for batch in made} == {is_whole}
    return results[0][0]


def row(n, rng=None):
    rng = rng or np.random.default_rng(n)
    return {
        "image": rng.integers(1, 256, (6, 7, 3), np.uint8),
        "depth": rng.integers(1, 9, (6, 7), np.int16),
        "label": n % 2,
        "weight": n / 3,
        "even": n % 2 == 0,
        "scalar": np.float16(n),
        "bare": np.array(n, np.uint32),
        "tensor": torch.full((2, 3), n / 7),
    }


ROWS = [row(n) for n in range(30)]
CROP = {("image", "depth"): vision.RandomCrop(5, padding=2, hflip=0.5)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    pack(ROWS, path := tmp_path_factory.mktemp("whole") / "store")
    return path


@pytest.mark.parametrize("fields", [None, ["tensor", "label"], ["depth"]])
def test_the_batches_are_those_of_dataloader(store, fields, anywhere):
    dataset = StoreDataset(store, fields=fields)
    compare(dataset)
    assert_same(list(ZmqLoader(dataset, 8, **anywhere)), list(DataLoader(dataset, 8)))


@pytest.mark.parametrize("seeding", ["batch", "sample", "worker"])
@pytest.mark.parametrize("fields", [None, ["depth", "label"]])
def test_crops_take_the_same_random_numbers(store, seeding, fields):
    apart = {"depth": vision.RandomCrop((2, 7)), "image": vision.RandomCrop(6, hflip=0.3)}
    for decoders in CROP, apart:
        compare(
            StoreDataset(store, fields=fields, decoders=decoders), shuffle=True, seeding=seeding
        )


sides = st.tuples(st.integers(1, 9), st.integers(1, 9))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(5, 8), st.integers(1, 8)),
    st.sampled_from([(), (1,), (3,), (6,)]),
    st.sampled_from(["u1", "f4", "?"]),
    st.builds(vision.CenterCrop, sides)
    | st.builds(
        vision.RandomCrop,
        sides,
        st.integers(0, 9),
        st.just(True),
        hflip=st.sampled_from([0, 0.5, 1]),
    ),
)
def test_any_crop_of_any_picture(tmp_path_factory, size, channels, dtype, crop):
    pictures = np.random.default_rng(0).integers(0, 9, (6, *size, *channels)).astype(dtype)
    pack(pictures, path := tmp_path_factory.mktemp("crops") / "store")
    compare(StoreDataset(path, decoders={"0": crop}), 6, seeding="batch")


def test_subsets_and_concatenations(store):
    plain = StoreDataset(store, decoders={("image", "depth"): vision.CenterCrop(5)})
    cropped = StoreDataset(store, decoders=CROP)
    pieces = [Subset(cropped, torch.arange(20, 30)), plain, Subset(cropped, range(-5, 5))]
    dataset = Subset(Subset(ConcatDataset(pieces), np.arange(-50, 0)), list(range(3, 47)))
    compare(dataset, shuffle=True, seeding="batch")
    compare(ConcatDataset([plain, [plain[0]] * 9]), shuffle=True, is_whole=None)


def test_parts_of_every_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_SAMPLES", 4)
    monkeypatch.setattr(batches, "_BYTES_AT_ONCE", 2000)
    same = np.random.default_rng
    pack_format1(
        [{**sample, "text": ""} for sample in ROWS], path := tmp_path / "store", ["a", "b"]
    )
    write(path, [{**one, "text": "x"} for one in ROWS], ["b", "c"], "append", resume_key=b"")
    write(path, [{**row(n), "text": "x" * (n // 8)} for n in range(30)], None, "append")
    write(path, [{**row(n), "text": "x" * n} for n in range(30)], None, "append")
    write(path, [{**row(n, same(0)), "text": ""} for n in range(30)], None, "append", compress=True)
    dataset = StoreDataset(path, fields=["label", "image", "tensor", "even"])
    assert_same(compare(dataset, 16), list(DataLoader(dataset, 16)))
    compare(dataset, 64, shuffle=True)


class Negated(StoreDataset):
    def __getitem__(self, index):
        return -super().__getitem__(index)["weight"]


@pytest.mark.parametrize("collate_fn", [None, torch.tensor])
def test_a_patched_class_is_obeyed(store, monkeypatch, collate_fn):
    monkeypatch.setattr(StoreDataset, "__getitem__", lambda self, index: index + 100)
    first = next(iter(ZmqLoader(StoreDataset(store), 2, collate_fn=collate_fn)))
    assert first.tolist() == [100, 101]


def test_nothing_of_the_users_is_skipped(store, monkeypatch):
    class Louder(vision.RandomCrop):
        def __call__(self, image):
            return super().__call__(image) + 1

    for dataset in (
        Negated(store),
        StoreDataset(store, transform=len),
        StoreDataset(store, decoders={"label": str}),
        StoreDataset(store, decoders={"image": Louder(3)}),
        StoreDataset(store, decoders={"image": vision.CenterCrop(3, resize=4)}),
        StoreDataset(store, fields=["label", "label"]),
    ):
        compare(dataset, is_whole=False, seeding="batch")
    monkeypatch.setitem(default_collate_fn_map, float, lambda batch, collate_fn_map: sum(batch))
    compare(StoreDataset(store), is_whole=False)


@pytest.mark.parametrize(
    "samples",
    [
        [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
        [{"a": 1}, {"a": 2.5}],
        [{"a": np.zeros(2, ">i2")}] * 2,
        [{"a": np.zeros((0, 2))}] * 2,
        [{"a": torch.ones(2, dtype=torch.bfloat16)}] * 2,
        [{"a": [1, 2]}] * 2,
        [{"a": 1}, {"a": 2, "b": 3}],
    ],
)
def test_other_samples_are_collated_as_usual(tmp_path, samples):
    pack(samples, tmp_path / "store")
    compare(StoreDataset(tmp_path / "store"), is_whole=False)


def test_errors_name_their_sample_and_may_be_replaced(tmp_path, store):
    pack([(np.full(9, n), n or np.nan) for n in np.arange(8.0).tolist()], path := tmp_path / "s")
    with pytest.raises(ValueError, match=r"(?s)not finite.*sample at index 0"):
        list(ZmqLoader(StoreDataset(path), 4, check_finite=True))
    with pytest.raises(IndexError, match="index 30 is out of range"):
        list(ZmqLoader(StoreDataset(store), 2, sampler=[0, 30]))
    with pytest.raises(ValueError, match="too small for"):
        list(ZmqLoader(StoreDataset(store, decoders={"image": vision.RandomCrop(9)}), 2))
    file = path / "data.mdb"
    file.write_bytes(file.read_bytes().replace(np.full(9, 5.0).tobytes(), bytes(72)))
    dataset = StoreDataset(path, fields=["0"])
    with pytest.raises(StoreError, match=r"(?s)record 5 fails.*sample at index 5"):
        list(ZmqLoader(dataset, 4))
    assert 5 not in compare(dataset, 4, None, on_error="replace", seeding="batch")[1][0]
