import os
import pickle
import random
import re
import struct

import lmdb
import msgpack
import numpy as np
import pytest
import xxhash
from format1 import pack_format1
from support import assert_same, run, write_script
from torch.utils.data import DataLoader

from zmqloader import StoreDataset, StoreError, StoreWriter, ZmqLoader, pack
from zmqloader._store import manifest
from zmqloader._store.byte_sources import LocalFile
from zmqloader._store.parts.pages import Pages
from zmqloader._store.payloads import zstd
from zmqloader._store.writing import part_file, writer


def numbered(count, size=8):
    for i in range(count):
        yield f"{i}.npz", {"x": np.full(size, i, np.int64), "y": i}


def write_store(path, samples, **options):
    with StoreWriter(path, **options) as store:
        for source, sample in samples:
            store.write(sample, source)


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


def test_the_bytes_are_those_of_the_specification(store):
    with lmdb.open(str(store), readonly=True, lock=False) as env, env.begin() as transaction:
        chunk, summary = transaction.get(bytes(8)), transaction.get(b"\xffmanifest")
    file = (store / "data.mdb").read_bytes()
    mark, start, size = struct.unpack_from("<8sQQ", file, 256)
    assert (mark, file[start : start + size]) == (b"manifest", summary)
    checksum, size = struct.unpack_from(">QI", summary)
    assert checksum == xxhash.xxh3_64_intdigest(summary[8:], seed=2**64 - 1)
    header = msgpack.unpackb(summary[12 : 12 + size])
    assert (header["version"], header["chunks"], header["count"]) == (2, 1, 20)
    start, salt, size, sources, *rest = struct.unpack_from("<QQIIIIHH", summary, 12 + size)
    assert (size, rest) == (20 * 76, [76, 0, 20, 0])
    assert file[start : start + len(chunk)] == chunk
    form, columns = msgpack.unpackb(header["layouts"][0])
    assert (form, [(name, msgpack.unpackb(kind), size) for name, kind, size in columns]) == (
        "dict",
        [("x", ["array", "<i8", [-1]], 64), ("y", ["int"], 8)],
    )
    record = struct.pack("<9q", *[3] * 9)
    assert chunk[3 * 76 : 4 * 76] == xxhash.xxh3_64_digest(record, salt + 3)[:4] + record
    assert msgpack.unpackb(zstd.decompress(chunk[size + 4 : size + sources]))[3] == "3.npz"


def test_one_store_serves_datasets_copies_and_forks(store, anywhere):
    first, second = StoreDataset(store), StoreDataset(store, fields=["y"])
    assert pickle.loads(pickle.dumps(first))[1]["y"] == second[1][0] == 1
    expected = list(DataLoader(first, 8, num_workers=1))
    assert_same(list(ZmqLoader(first, 8, **anywhere)), expected)


def test_the_map_grows_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(part_file, "_FIRST_MAP_SIZE", 1 << 16)
    monkeypatch.setattr(writer, "_TRANSACTION_BYTES", 1 << 16)
    write_store(tmp_path / "store", numbered(400, size=1000))
    assert [s["x"][-1] for s in StoreDataset(tmp_path / "store")] == list(range(400))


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
    with pytest.raises(StoreError, match=re.escape(f"{store} is damaged: record 7 fails its")):
        dataset[7]


@pytest.mark.parametrize("keep", [0, 100, 4096, 8192, -4096, -1])
def test_a_truncated_store_does_not_open(store, keep):
    os.truncate(store / "data.mdb", keep % (store / "data.mdb").stat().st_size)
    with pytest.raises(StoreError, match=re.escape(str(store))):
        StoreDataset(store)


def test_records_without_a_manifest_are_not_a_store(tmp_path):
    pack_format1([{"a": 1}], store := tmp_path / "store")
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


@pytest.mark.parametrize("write", [pack, pack_format1])
def test_no_damage_gives_wrong_data_or_a_crash(tmp_path, write):
    """LMDB's own reader dies of SIGBUS on about one in fifty of these."""
    sizes = [9000 if i % 50 == 49 else 200 for i in range(100)]
    samples = [{"a": bytes([i]) * size} for i, size in enumerate(sizes)]
    write(samples, tmp_path / "store")
    file, rng, refused = tmp_path / "store/data.mdb", random.Random(0), 0
    whole = file.read_bytes()
    for _ in range(400):
        data = bytearray(whole)
        page = 4096 * rng.randrange(len(whole) // 4096)
        offset = rng.choice([rng.randrange(24), rng.randrange(160), 4095 - rng.randrange(200)])
        data[page + offset] = rng.choice([0, 255, rng.randrange(256)])
        file.write_bytes(data)
        try:
            assert list(StoreDataset(file.parent)) == samples
        except StoreError as error:
            assert str(file.parent) in str(error)
            refused += 1
    assert refused > 60


def test_a_store_that_changes_under_a_reader(store, tmp_path):
    dataset, file = StoreDataset(store), store / "data.mdb"
    os.utime(file, (0, 0))
    assert dataset[3]["y"] == 3
    write_store(tmp_path / "other", numbered(20, size=9))
    file.write_bytes((tmp_path / "other/data.mdb").read_bytes())
    with pytest.raises(StoreError, match=r"record 3 .* overwritten with other data"):
        dataset[3]
    os.truncate(file, 8192)
    with pytest.raises(
        StoreError, match=re.escape(str(store)) + " is damaged: record 3 .* truncated"
    ):
        dataset[3]


def test_pages_are_read_as_lmdb_reads_them(tmp_path):
    rng = random.Random(0)
    samples = ({"a": rng.randbytes(rng.choice([1, 1900, 2100, 9000]))} for _ in range(3000))
    written = pack_format1(samples, tmp_path / "s")
    with lmdb.open(str(tmp_path / "s"), readonly=True, lock=False) as env:
        assert env.stat()["depth"] == 3
    pages = Pages(LocalFile(str(tmp_path / "s/data.mdb")))
    assert list(map(pages.get, range(3001))) == [*written, None]


def test_hundreds_of_processes_read_at_once(store, tmp_path):
    script = f"""
        import os, zmqloader

        inherited, (read_end, write_end) = zmqloader.StoreDataset("{store}"), os.pipe()
        for _ in range(200):
            if os.fork() == 0:
                own = zmqloader.StoreDataset("{store}")
                os.close(write_end)
                os.read(read_end, 1)
                os._exit(own[5]["y"] + inherited[2]["y"])
        os.close(write_end)
        print({{os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(200)}})
    """
    assert run(write_script(tmp_path, script)).stdout == "{7}\n"
