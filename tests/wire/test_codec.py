"""Batches through the encoder and decoder, and collation, without a socket in between."""

import collections
import dataclasses
import pathlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import assert_same
from torch.utils.data import default_collate, default_convert
from torch.utils.data._utils.collate import default_collate_fn_map

from zmqloader._codec.buffers import BufferPool
from zmqloader._codec.encoder import encode_batch
from zmqloader._fetch.collate import Collator
from zmqloader._trainer.engine.decoder import decode_batch

Pair = collections.namedtuple("Pair", "left right")
# Inline, in a buffer that pyzmq copies, in a pooled one, and in several chunks.
SIZES = [0, 1, 30, 20_000, 70_000, 2_200_000]
TORCH_DTYPES = [
    getattr(torch, name)
    for name in "bool uint8 int16 int64 uint16 float16 bfloat16 float32 complex64".split()
]
UNQUANTIZED_DTYPES = sorted(
    {str(t)[6:] for t in vars(torch).values() if isinstance(t, torch.dtype) and str(t)[6] != "q"}
)
NUMPY_DTYPES = ["?", "u1", ">i4", "f2", "f8", "c8", "M8[s]", "U2", "S3"]


def round_trip(batch):
    description, payloads = encode_batch(batch, BufferPool())
    buffers = [np.concatenate(list(payload.pieces)) for payload in payloads]
    assert [len(buffer) for buffer in buffers] == [payload.size for payload in payloads]
    return decode_batch(description, buffers, pinned=None)


@st.composite
def arrays(draw):
    size = draw(st.sampled_from(SIZES[:-1]))
    grid = (np.arange(2 * size) % 251).reshape(2, size)
    if draw(st.booleans()):
        grid = torch.from_numpy(grid).to(draw(st.sampled_from(TORCH_DTYPES)))
        views = []
    else:
        grid = grid.astype(draw(st.sampled_from(NUMPY_DTYPES)))
        views = [grid[::-1], grid[:1][::-1], grid[:, ::-1]]
    views += [grid, grid.T, grid[:, ::2], grid[1], *([grid[0, 0, ...]] if size else [])]
    return views[draw(st.integers(0, len(views) - 1))]


scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.just(bytearray(b"a")),
    st.floats(allow_nan=False), st.just(np.float64(1.5)), st.just("\udcff"),
)  # fmt: skip
batches = st.recursive(
    scalars | arrays(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.text() | st.integers() | st.tuples(st.integers()), inner, max_size=3),
    ),
    max_leaves=6,
)


@given(batches)
def test_any_batch_comes_back_equal_and_of_the_same_type(batch):
    assert_same(round_trip(batch), batch)


def test_arrays_inside_other_objects_travel_as_raw_buffers():
    @dataclasses.dataclass
    class Local:
        tensor: torch.Tensor

    batch = Local(torch.arange(100_000))
    description, payloads = encode_batch([batch, batch.tensor], BufferPool())
    assert len(description) < 1000
    assert [payload.size for payload in payloads] == [800_000]
    restored, tensor = round_trip([batch, batch.tensor])
    assert type(restored) is Local
    assert restored.tensor is tensor
    assert_same(tensor, batch.tensor)


class Labelled(torch.Tensor):
    pass


@pytest.mark.parametrize("name", UNQUANTIZED_DTYPES)
@pytest.mark.parametrize("size", [16, 160_000])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_dtype(name, size):
    raw = (torch.arange(size) % 2).to(torch.uint8)
    restored = round_trip(raw.view(getattr(torch, name)))
    assert restored.dtype == getattr(torch, name)
    assert torch.equal(restored.view(torch.uint8), raw)


@pytest.mark.parametrize("side", [3, 300])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unusual_tensors(side):
    grid = torch.arange(side * side, dtype=torch.float32).reshape(side, side)
    labelled = grid[1:].as_subclass(Labelled)
    labelled.canvas = (1, 2)
    alike = [
        grid.to_sparse(),
        grid.to_sparse_csr(),
        torch.quantize_per_tensor(grid, 0.5, 1, torch.quint8),
        torch.complex(grid, grid).conj(),
        grid[0].expand(side, side),
        torch.nn.Parameter(grid),
        grid.clone().requires_grad_(),
        labelled,
    ]
    restored = round_trip(alike)
    assert_same(restored, alike)
    assert restored[-1].canvas == (1, 2)
    for layout in torch.strided, torch.jagged:
        nested = round_trip(torch.nested.nested_tensor([grid, grid[1:]], layout=layout))
        assert (nested.is_nested, nested.layout) == (True, layout)
        assert_same(nested.unbind(), (grid, grid[1:]))
    images = grid.expand(2, 3, side, side).contiguous(memory_format=torch.channels_last)
    assert_same(round_trip(images), images)
    assert round_trip(images).stride() == images.stride()


def test_other_values():
    image = Image.new("P", (300, 300), 7)
    values = [
        image,
        collections.OrderedDict({(1, 2): None, frozenset("a"): {3}}),
        collections.defaultdict(list, a=[2**80]),
        np.array([[1], "x"], object),
        np.ones(3, [("a", "i2"), ("b", "f4")]),
        np.ma.masked_array([1, 2], [True, False]),
        pathlib.Path("a"),
        torch.Size([1, 2]),
    ]
    assert_same(round_trip(values), values)


def test_conversion_matches_torch():
    sample = {
        "arrays": (np.arange(3), np.float32(1), np.array(2), np.array(["a"]), torch.ones(1)),
        "others": Pair([1, 2.0, None, "a", np.str_("b")], collections.OrderedDict(a=np.ones(1))),
    }
    assert_same(round_trip(Collator().convert(sample)), default_convert(sample))


def test_a_subclass_travels_as_a_raw_buffer():
    description, payloads = encode_batch(
        torch.zeros(9, 9_000)[2].as_subclass(Labelled), BufferPool()
    )
    assert len(description) < 1000
    assert [payload.size for payload in payloads] == [36_000]


def test_a_view_does_not_send_its_whole_storage():
    description, payloads = encode_batch(torch.zeros(100_000)[:2], BufferPool())
    assert len(description) < 1000
    assert not payloads


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("count", [1, 3])
def test_collation_matches_torch(size, count):
    samples = [
        {
            "array": np.arange(size, dtype=np.float32).reshape(1, size) + i,
            "tensor": (torch.arange(size) + i).to(torch.bfloat16),
            "numbers": (i, float(i), i > 0, np.uint8(i), np.float32(i), np.array(i)),
            "nested": [Pair(str(i), b"x"), collections.OrderedDict(a=i)],
            "promoted": (torch.ones(size, dtype=torch.int32 if i else torch.uint8), i or 0.5),
        }
        for i in range(count)
    ]
    assert_same(round_trip(Collator()(samples)), default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [
        [np.zeros(2), np.zeros(3)],
        [np.zeros(100_000), np.zeros(1)],
        [torch.zeros(100_000), torch.zeros(1)],
        [(1, 2), (1,)],
        [np.array(["a"])],
        [None],
        [2**70],
    ],
)
def test_collation_fails_as_torch_does(samples):
    with pytest.raises(Exception) as theirs:
        default_collate(samples)
    with pytest.raises(theirs.type) as ours:
        Collator()(samples)
    assert str(ours.value) == str(theirs.value)


def test_collation_obeys_a_rule_given_to_torch(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, collate_fn_map: sum(batch))
    assert Collator()([(1,), (2,)]) == [3]


def test_plain_containers_of_tensors_need_no_pickle():
    small, large = torch.arange(3), torch.rand(20_000)
    for batch in small, [small, large], {"b": large, "a": small}, [], {}:
        assert b"array_at" not in encode_batch(batch, BufferPool())[0]
        assert_same(round_trip(batch), batch)
    for batch in {1: small}, {"\udcff": small}, [small, None], [small, small.to_sparse()]:
        assert b"array_at" in encode_batch(batch, BufferPool())[0]
    first, second = round_trip([large, large])
    assert first is second
