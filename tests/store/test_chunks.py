"""Samples share a chunk and its layout, and must come back as they were, in little space."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from stores import verified, write
from support import assert_same

from zmqloader import StoreDataset, StoreError, pack
from zmqloader._store.writing import writer

shapes = npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
values = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=4),
    st.binary(max_size=4),
    st.lists(st.integers(0, 9), max_size=2),
    npst.arrays(st.sampled_from(["<i2", ">i2", "u1", "?"]), shapes),
    npst.arrays("<i2", shapes).map(torch.tensor),
    st.integers(0, 9).map(np.uint8),
)
samples = st.dictionaries(st.sampled_from("abc"), values) | st.fixed_dictionaries(
    {"a": st.binary(), "b": st.integers(0, 9), "c": st.text(), "d": values}
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(samples, min_size=1, max_size=8), st.booleans(), st.integers(1, 8))
def test_any_samples_come_back_with_one_content_id(tmp_path_factory, samples, compress, per_chunk):
    folder = tmp_path_factory.mktemp("chunks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "CHUNK_SAMPLES", per_chunk)
        write(folder / "small", samples, compress=compress)
    assert verified(folder / "small") == write(folder / "plain", samples)
    dataset = StoreDataset(folder / "small")
    assert_same(list(dataset), samples)
    assert list(map(dataset.source, range(len(samples)))) == list(map(str, range(len(samples))))


def test_the_content_id_covers_order_values_types_sources_and_classes(tmp_path):
    ids = [
        write(tmp_path / str(number), [{name: value} for value in column], classes, first=first)
        for number, (name, column, classes, first) in enumerate([
            ("a", [1, 2], (), 0), ("a", [2, 1], (), 0), ("a", [1, 2, 0], (), 0),
            ("a", [1, np.int64(2)], (), 0), ("b", [1, 2], (), 0), ("a", [1, 2], ["x"], 0),
            ("a", [1, 2], (), 1),
        ])
    ]  # fmt: skip
    assert len({manifest.content_id for manifest in ids}) == 7


@pytest.mark.parametrize("size", [100, 1000, 2048, 4096])
@pytest.mark.parametrize("spread", [0, 50])
def test_small_rows_take_their_own_size(tmp_path, size, spread):
    rng = np.random.default_rng(0)
    sizes = rng.integers(size - spread, size + spread + 1, 3_000_000 // size)
    pack((np.frombuffer(rng.bytes(n), np.uint8) for n in sizes), tmp_path / "store")
    assert (tmp_path / "store/data.mdb").stat().st_size <= 1.1 * sizes.sum()


def test_compression_shrinks_what_it_can_and_detects_damage(tmp_path):
    rng = np.random.default_rng(0)
    rows = [{"ids": rng.integers(0, 16, 256)} for _ in range(1000)]
    noise = [{"ids": np.frombuffer(rng.bytes(2048), np.int64)} for _ in range(1000)]
    sizes = {}
    for name, samples in ("rows", rows), ("noise", noise):
        for compress in False, True:
            write(path := tmp_path / f"{name}{compress}", samples, compress=compress)
            sizes[name, compress] = (path / "data.mdb").stat().st_size
    assert sizes["rows", True] < sizes["rows", False] / 5
    assert sizes["noise", True] == sizes["noise", False]
    dataset, order = StoreDataset(tmp_path / "rowsTrue"), rng.permutation(1000)
    assert_same([dataset[i] for i in order], [rows[i] for i in order])
    with open(tmp_path / "rowsTrue/data.mdb", "r+b") as file:
        file.seek(sizes["rows", True] // 3)
        file.write(b"damage")
    with pytest.raises(StoreError, match="fails its checksum"):
        list(dataset)
