import os
import pickle
import struct

import lmdb
import msgpack
import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from support import assert_same
from torch.utils.data import DataLoader

from zmqloader import StoreDataset, StoreError, ZmqLoader
from zmqloader._store import manifest, records, writer
from zmqloader._store.writer import write_store


def numbered(count, size=8):
    for i in range(count):
        yield f"{i}.npz", {"x": np.full(size, i, np.int64), "y": i}


@pytest.fixture
def store(tmp_path):
    write_store(tmp_path / "store", numbered(20), classes=["a", "b"])
    return tmp_path / "store"


def test_samples_are_dicts_or_tuples(store):
    dataset = StoreDataset(store)
    assert (len(dataset), dataset.classes, dataset.source(3)) == (20, ["a", "b"], "3.npz")
    assert_same(dataset[np.int64(3)], {"x": np.full(8, 3), "y": 3})
    assert_same(StoreDataset(store, fields=("y", "x"))[-1], (19, np.full(8, 19)))
    assert [sample["y"] for sample in dataset] == list(range(20))


def test_decoders_run_before_the_transform(store):
    dataset = StoreDataset(store, fields=["x", "y"], decoders={"x": np.sum}, transform=sum)
    assert dataset[2] == 18


def test_a_sample_is_writable_and_outlives_its_store(store):
    sample = StoreDataset(store)[5]["x"]
    sample += 1
    assert sample.tolist() == [6] * 8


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
    header, blobs = records.unseal(0, memoryview(records.encode_sample(0, "", {"a": array.T})))
    restored = records.decode_field(header["fields"]["a"], blobs)
    assert (restored.dtype, restored.shape) == (array.dtype, array.T.shape)
    assert restored.tobytes() == array.T.tobytes()


def test_the_bytes_are_those_of_the_specification(store):
    with lmdb.open(str(store), readonly=True, lock=False) as env, env.begin() as transaction:
        record, summary = transaction.get(struct.pack(">Q", 3)), transaction.get(b"\xffmanifest")
    checksum, size = struct.unpack_from(">QI", record)
    assert checksum == xxhash.xxh3_64_intdigest(record[8:], seed=3)
    assert msgpack.unpackb(record[12 : 12 + size]) == {
        "source": "3.npz",
        "fields": {"x": ["array", "<i8", [8], 0, 64], "y": ["value", 3]},
    }
    assert record[12 + size :] == struct.pack("<8q", *[3] * 8)
    assert summary[:8] == xxhash.xxh3_64_digest(summary[8:], seed=2**64 - 1)
    assert msgpack.unpackb(summary[12:])["version"] == 1


def test_one_store_serves_datasets_copies_and_forks(store, anywhere):
    first, second = StoreDataset(store), StoreDataset(store, fields=["y"])
    assert pickle.loads(pickle.dumps(first))[1]["y"] == second[1][0] == 1
    expected = list(DataLoader(first, 8, num_workers=1))
    assert_same(list(ZmqLoader(first, 8, **anywhere)), expected)


def test_the_map_grows_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_FIRST_MAP_SIZE", 1 << 16)
    monkeypatch.setattr(writer, "_TRANSACTION_BYTES", 1 << 16)
    write_store(tmp_path / "store", numbered(200, size=1000))
    assert [s["x"][-1] for s in StoreDataset(tmp_path / "store")] == list(range(200))


def test_mistakes_are_named(store, tmp_path):
    with pytest.raises(StoreError, match="nowhere does not exist"):
        StoreDataset(tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()
    with pytest.raises(StoreError, match="is not a store"):
        StoreDataset(tmp_path)
    with pytest.raises(StoreError, match="no field 'z'; it has x, y"):
        StoreDataset(store, fields=["z"])
    with pytest.raises(StoreError, match="no field 'z'"):
        StoreDataset(store, decoders={"z": str})
    with pytest.raises(TypeError, match="sequence of names"):
        StoreDataset(store, fields="x")
    with pytest.raises(IndexError, match="index 20 is out of range"):
        StoreDataset(store)[20]


def test_a_flipped_byte_is_reported_with_its_record(store):
    data = bytearray((store / "data.mdb").read_bytes())
    pattern = np.full(8, 7).tobytes()
    (store / "data.mdb").write_bytes(data.replace(pattern, b"\x08" + pattern[1:]))
    dataset = StoreDataset(store)
    assert dataset[6]["y"] == 6
    with pytest.raises(StoreError, match=f"{store} is damaged: record 7 fails its checksum"):
        dataset[7]


@pytest.mark.parametrize("keep", [0, 100, 4096, 8192, -4096, -1])
def test_a_truncated_store_does_not_open(store, keep):
    os.truncate(store / "data.mdb", keep % (store / "data.mdb").stat().st_size)
    with pytest.raises(StoreError, match=str(store)):
        StoreDataset(store)


def test_records_without_a_manifest_are_not_a_store(store):
    with lmdb.open(str(store), lock=False) as env, env.begin(write=True) as transaction:
        assert transaction.delete(manifest.MANIFEST_KEY)
    with pytest.raises(StoreError, match="did not finish"):
        StoreDataset(store)


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", 99)
        write_store(tmp_path / "store", numbered(1))
    with pytest.raises(StoreError, match=r"format version 99.*Upgrade"):
        StoreDataset(tmp_path / "store")


def test_a_failed_write_leaves_the_old_store_and_nothing_else(store):
    def failing():
        yield from numbered(3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_store(store, failing(), overwrite=True)
    assert len(StoreDataset(store)) == 20
    assert os.listdir(store.parent) == ["store"]


def test_a_copy_of_a_dataset_refuses_other_data_at_its_path(store):
    dataset = StoreDataset(store)
    write_store(store, numbered(21), overwrite=True)
    assert dataset[19]["y"] == 19
    with pytest.raises(StoreError, match="holds other data"):
        pickle.loads(pickle.dumps(dataset))[0]
