import os

import numpy as np
import pytest

from zmqloader import ShardSampler, StoreDataset, StoreError, ZmqLoader, pack


@pytest.fixture
def store(tmp_path):
    sizes = [300_000 if n % 50 == 0 else 100 for n in range(400)]
    pack(
        [{"n": n, "x": np.full(size, n, np.uint16)} for n, size in enumerate(sizes)], tmp_path / "s"
    )
    return tmp_path / "s"


def test_a_whole_batch_is_asked_for_before_any_large_record_is_read(store, monkeypatch):
    dataset, calls = StoreDataset(store, fields=["n"]), []
    dataset[0]
    read = os.pread
    monkeypatch.setattr(
        os, "pread", lambda f, n, at: calls.append(("read", at, n)) or read(f, n, at)
    )
    monkeypatch.setattr(os, "posix_fadvise", lambda _, at, n, __: calls.append(("hint", at, n)))
    order = [350, 3, 100, 3, 299]
    assert next(iter(ZmqLoader(dataset, 5, sampler=order)))[0].tolist() == order
    large = [position for position, (_, _, size) in enumerate(calls) if size > 600_000]
    assert len(large) == 2
    hinted = np.zeros((store / "data.mdb").stat().st_size, bool)
    for position, (kind, offset, size) in enumerate(calls):
        if kind == "hint":
            assert position < large[0]
            hinted[offset : offset + size] = True
        else:
            assert hinted[offset : offset + size].all()


def test_damage_is_blamed_on_its_own_record(store):
    data = bytearray((store / "data.mdb").read_bytes())
    data[data.index(np.full(9000, 100, np.uint16).tobytes())] ^= 1
    (store / "data.mdb").write_bytes(data)
    with pytest.raises(StoreError, match=r"(?s)record 100 fails.*sample at index 100"):
        list(ZmqLoader(StoreDataset(store, fields=["n"]), 64))


def test_under_block_shuffle_each_block_is_asked_for_once(tmp_path, monkeypatch):
    pack([np.full(3000, n, np.uint8) for n in range(64)], tmp_path / "store")
    dataset, sizes = StoreDataset(tmp_path / "store"), []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, __, size, ___: sizes.append(size))
    sampler = ShardSampler(dataset, block_size=16, open_blocks=2)
    assert sorted(
        int(row[0]) for batch in ZmqLoader(dataset, 4, sampler=sampler) for row in batch
    ) == list(range(64))
    assert len([size for size in sizes if size > 15 * 3000]) == 4


def test_a_system_without_pread_or_fadvise_reads_the_same(store, monkeypatch):
    monkeypatch.delattr(os, "pread", raising=False)
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
    dataset = StoreDataset(store, fields=["n"])
    loader = ZmqLoader(dataset, 64, sampler=ShardSampler(dataset, block_size=16))
    assert sorted(n for (batch,) in loader for n in batch.tolist()) == list(range(400))
