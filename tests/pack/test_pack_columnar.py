"""These tests pack parquet, Arrow and HDF5 files."""

import datetime
import decimal

import h5py
import numpy as np
import pyarrow as pa
import pytest
from packing import column, hdf5, parquet, png, shades, sources
from recordings import movie, plain_sound, sound
from support import assert_same

from zmqloader._pack.sources import hdf5 as hdf5_layouts


def test_each_arrow_type_becomes_a_value_of_its_own_kind(packer):
    columns = {
        "tokens": pa.array([[1, 2], [], None], pa.list_(pa.int16())),
        "grid": pa.array(
            [[[1, 2], [3, 4]], [[1], [2, 3]], [[None]]], pa.list_(pa.list_(pa.uint8()))
        ),
        "when": [datetime.date(2020, 1, 2)] * 3,
        "price": [decimal.Decimal("1.10")] * 3,
        "meta": [{"tags": ["a"], "n": 1}] * 3,
        "blob": [b"raw"] * 3,
    }
    dataset = packer({"t.parquet": parquet(columns, row_group_size=2)})
    assert sources(dataset) == [f"t.parquet[{n}]" for n in range(3)]
    assert_same(column(dataset, "tokens"), [np.int16([1, 2]), np.int16([]), None])
    assert_same(column(dataset, "grid"), [np.uint8([[1, 2], [3, 4]]), [[1], [2, 3]], [[None]]])
    rest = {"when": "2020-01-02", "price": "1.10", "meta": {"tags": ["a"], "n": 1}, "blob": b"raw"}
    assert {name: dataset[2][name] for name in rest} == rest


def test_files_in_cells_are_decoded(packer):
    columns = {
        "photo": [{"bytes": png(1), "path": "a.png"}, {"bytes": None, "path": "b.png"}],
        "speech": [{"bytes": sound(), "path": "a.wav"}] * 2,
        "film": [{"bytes": movie(5), "path": "a.mp4"}] * 2,
        "label": ["dog", "cat"],
    }
    files = {"t.parquet": parquet(columns, {"photo": {"_type": "Image"}}), "b.png": png(2)}
    dataset = packer(files, source="t.parquet")
    assert (shades(dataset), dataset.classes, column(dataset, "label")) == (
        [1, 2],
        ["cat", "dog"],
        [1, 0],
    )
    assert_same(dataset[1]["audio"], plain_sound(sound()).copy())
    assert dataset[0]["video"].shape == (5, 32, 48, 3)


@pytest.mark.parametrize("open_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files_are_joined_without_hugging_faces_caches(packer, open_writer):
    for name, values in ("data-0", [1, 2, 3]), ("data-1", [4]), ("cache-9f", [9]):
        table = pa.table({"n": values})
        with open_writer(packer.source / f"{name}.arrow", table.schema) as writer:
            writer.write_table(table, 2)
    assert column(packer({"state.json": "{}"}), "n") == [1, 2, 3, 4]


@pytest.mark.parametrize("source", [".", "t.parquet"])
def test_a_split_column_chooses_rows(packer, source):
    data = parquet({"label": ["a", "b", "b"], "split": ["train", "test", "Test"]})
    dataset = packer({"t.parquet": data}, "--split=test", "--keys=label", source=source)
    assert (sources(dataset), column(dataset, "label")) == (
        ["t.parquet[1]", "t.parquet[2]"],
        [1, 1],
    )


def test_a_partitions_value_is_kept(packer):
    dataset = packer({f"label={name}/0.parquet": parquet({"n": [1]}) for name in ("cat", "dog")})
    assert (dataset.classes, column(dataset, "label")) == (["cat", "dog"], [0, 1])


def test_declared_classes_can_be_numbered_anew(packer, tmp_path):
    (tmp_path / "names").write_text("b\na\n")
    data = parquet({"kind": [0, 1, -1]}, {"kind": {"_type": "ClassLabel", "names": ["a", "b"]}})
    assert column(packer({"t.parquet": data}, "--classes", tmp_path / "names"), "label") == [
        1,
        0,
        -1,
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"0.parquet": parquet({"a": [1]}), "1.parquet": parquet({"b": [1]})}, "other columns"),
        ({"0.parquet": parquet({"a": [1]})[:-9]}, "not a readable parquet"),
        ({"0.parquet": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"0.parquet": parquet({"image": [png(), None]})}, "[1]: its image: it is missing"),
        ({"0.h5": b"not so"}, "not a readable HDF5"),
        ({"0.h5": hdf5({"x": [1, 2], "names": [1]})}, "--keys x"),
        ({"0.h5": hdf5({"train/x": [1], "test/x": [2]})}, "holds splits (test, train)"),
        ({"0.h5": hdf5({f"demo_{n}/obs": [1, 2] for n in range(3)})}, "one for each sample"),
    ],
)
def test_what_cannot_be_read_is_named(packer, files, message):
    assert message in packer.error(files)


@pytest.mark.parametrize("held", [1 << 30, 0])
def test_hdf5_rows_keep_their_types(packer, monkeypatch, held):
    monkeypatch.setattr(hdf5_layouts, "_LARGEST_HELD", held)
    monkeypatch.setattr(hdf5_layouts, "_BLOCK_BYTES", 1 << 20 if held else 1)
    x = np.random.default_rng(0).normal(size=(700, 40, 50)).astype(np.float32)
    with h5py.File(packer.source / "a.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(33, 8, 50), compression="lzf")
        file.create_dataset("meta/y", data=np.arange(700), chunks=(64,))
        file["name"] = [f"é{n}" for n in range(700)]
        ragged = file.create_dataset("ragged", (700,), h5py.vlen_dtype(np.int16))
        ragged[699] = [1, 2]
    dataset = packer(source="a.h5")
    assert_same(np.stack(column(dataset, "x")), x)
    last = {"meta/y": np.int64(699), "name": "é699", "ragged": np.int16([1, 2]), "x": x[699]}
    assert_same(dataset[699], last)


@pytest.mark.parametrize("pattern", ["{split}/{name}", "{split}_set_{name}", "{name}_{split}"])
def test_a_split_within_an_hdf5_file(packer, pattern):
    splits = {"train": [1, 2], "test": [3]}
    data = {pattern.format(split=s, name=name): splits[s] for s in splits for name in "xy"}
    dataset = packer({"a.h5": hdf5(data)}, "--split=test", source="a.h5")
    assert list(dataset) == [{"x": 3, "y": 3}]
    assert "Leaving out 2 dataset(s)" in packer.output
