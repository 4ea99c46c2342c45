"""These tests cover `zmqloader.pack` and `StoreWriter`."""

import collections
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from packing import encoded, png
from PIL import Image
from samples import Computed
from support import assert_same

from zmqloader import StoreDataset, StoreError, StoreWriter, pack
from zmqloader._store import payloads, records


def round_trip(value):
    sample = records.encode_sample("", {"a": value})
    return payloads.reader_of(sample.kinds["a"])(memoryview(sample.payloads[0]))


@given(
    npst.arrays(
        st.one_of(
            npst.scalar_dtypes(),
            npst.unicode_string_dtypes(),
            npst.array_dtypes(allow_subarrays=True),
        ),
        npst.array_shapes(min_dims=0, min_side=0),
    )
)
def test_any_plain_array_comes_back_as_it_went_in(array):
    restored = round_trip(array.T)
    assert (restored.dtype, restored.shape) == (array.dtype, array.T.shape)
    assert restored.tobytes() == array.T.tobytes()


scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.just(-(2**200)), st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False), st.text(), st.just("\udcff"), st.binary(),
    npst.scalar_dtypes().flatmap(npst.from_dtype).filter(lambda x: x == x),
    st.sampled_from([np.str_(""), np.bytes_(b"a"), np.float64(1), np.array(1.0)]),
)  # fmt: skip


@given(
    st.recursive(
        scalars,
        lambda inner: (
            st.lists(inner)
            | st.tuples(inner, inner)
            | st.dictionaries(st.text() | st.integers() | st.tuples(st.integers()), inner)
        ),
        max_leaves=8,
    )
)
def test_any_scalar_or_nest_of_them_comes_back_as_it_went_in(value):
    assert_same(round_trip(value), value)


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "complex64"])
def test_tensors_come_back_as_tensors(dtype):
    grid = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype))
    for tensor in grid, grid.T, grid[0, 1], grid[:0], grid.conj():
        assert_same(round_trip(tensor), tensor.resolve_conj())


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "F"])
def test_pil_images_come_back_as_such(mode):
    image = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3) * 50).convert(mode)
    restored = round_trip(image)
    assert (restored.mode, restored.tobytes()) == (mode, image.tobytes())


def test_indices_beyond_a_short_palette_are_kept():
    image = Image.frombytes("P", (4, 1), bytes([0, 1, 2, 255]))
    image.putpalette([9] * 9)
    assert round_trip(image).tobytes() == bytes([0, 1, 2, 255])


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "make", [lambda i: (torch.ones(i), i), lambda i: {"x": i}, lambda i: [i, i], np.ones, str]
)
def test_a_dataset_comes_back_sample_for_sample(tmp_path, make, workers):
    dataset = Computed(9, make)  # this dataset never raises IndexError
    dataset.classes = ["a", "b"]
    pack(dataset, tmp_path / "store", workers=workers)
    store = StoreDataset(tmp_path / "store")
    assert_same(list(store), list(map(make, range(9))))
    assert (store.classes, store.source(3)) == (["a", "b"], "3")


def test_iterables_and_named_fields(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 99

        def __iter__(self):
            yield [1, 2]

    pack(Stream(), tmp_path / "a", fields=["x", "y"])
    assert list(StoreDataset(tmp_path / "a")) == [{"x": 1, "y": 2}]
    pack(iter([collections.namedtuple("Pair", "x y")(1, 2)]), tmp_path / "b")
    assert (StoreDataset(tmp_path / "b")[0], StoreDataset(tmp_path / "b", fields=["y"])[0]) == (
        (1, 2),
        (2,),
    )


def test_a_writer_takes_image_files_and_survives_a_refused_sample(tmp_path):
    (tmp_path / "a.png").write_bytes(png(7))
    ids, path = np.array([[0, 3]], np.uint8), tmp_path / "store"
    with StoreWriter(path, images=["image"], masks=["mask"]) as writer:
        with pytest.raises(StoreError, match="sample 0: the field 'image': not an image"):
            writer.write({"image": b"junk", "mask": encoded(ids)})
        writer.write({"image": tmp_path / "a.png", "mask": encoded(ids)}, source="a")
        assert not path.exists()
    (sample,) = dataset = StoreDataset(path)
    assert (sample["image"][0, 0].tolist(), dataset.source(0)) == ([7, 0, 255], "a")
    assert_same(sample["mask"], ids)
    with pytest.raises(StoreError, match="is closed"):
        writer.write({})


def nested(depth):
    return [nested(depth - 1), "x"] if depth else 0


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1}, "holds a set"),
        (np.array([None]), "Python objects"),
        (np.ma.masked_array([1], [True]), "masked array"),
        (torch.eye(2).to_sparse(), "sparse"),
        (nested(33), "deeper than the limit of 32"),
        (np.broadcast_to(0, 2**40), "limit is 1,073,741,824"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_stored_is_named(tmp_path, value, message):
    with pytest.raises(StoreError, match=f"sample 1: the field 'x' .*{message}"):
        pack([{"x": nested(32)}, {"x": value}], tmp_path / "store")
    assert not os.listdir(tmp_path)


def test_mistakes_are_named_and_leave_nothing(tmp_path):
    path = tmp_path / "store"
    with pytest.raises(TypeError, match="run `zmqloader pack"):
        pack("photos", path)
    with pytest.raises(TypeError, match="classes must be a list"):
        pack([0], path, classes={"dog": 1, "cat": 0})
    with pytest.raises(StoreError, match="no samples"):
        pack([], path)
    with pytest.raises(StoreError, match="2 items for 1 fields"):
        pack([(1, 2)], path, fields=["x"])
    with pytest.raises(StoreError, match="over 4,096 different field names"):
        pack(({str(i): i} for i in range(5000)), path)
    StoreWriter(path).write(1)  # the writer is dropped without being closed
    assert not os.listdir(tmp_path)
