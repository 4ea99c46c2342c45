"""Stores that lie elsewhere on the pools, or only there."""

import shutil

import numpy as np
import pytest
from support import cli, cli_error

from zmqloader import PoolError, StoreDataset, StoreError, ZmqLoader, pack
from zmqloader._store.store import open_store


def make_store(path, first=0):
    pack(({"x": np.int64(first + i)} for i in range(6)), path, classes=["cat", "dog"])
    return open_store(str(path)).manifest


def read(dataset, **arguments):
    return [int(x) for (x,) in ZmqLoader(dataset, None, **arguments)]


def test_each_pool_may_have_the_store_at_its_own_path(start_pool, tmp_path):
    for name, first in ("here", 0), ("node1/a", 0), ("node1/b", 50), ("node2/c", 0):
        make_store(tmp_path / name, first)
    dataset = StoreDataset(tmp_path / "here", fields=["x"])
    shutil.rmtree(tmp_path / "here")
    for names in ["node1/b", "node1/a"], ["node2/c"]:
        pool = start_pool(*(f"--store={tmp_path / name}" for name in names), workers=1)
        assert read(dataset, pools=pool.address) == list(range(6))


def test_a_different_store_is_refused(start_pool, tmp_path):
    wanted = make_store(tmp_path / "here").content_id[:12]
    make_store(tmp_path / "other", 50)
    dataset, pool = StoreDataset(tmp_path / "here"), start_pool("--store", tmp_path / "other")
    shutil.rmtree(tmp_path / "here")
    with pytest.raises(StoreError, match=f"--store .* id is {wanted}.*/other is a different one"):
        list(ZmqLoader(dataset, pools=pool.address))
    make_store(tmp_path / "here", 7)
    with pytest.raises(StoreError, match=f"holds other data.* id is {wanted}"):
        list(ZmqLoader(dataset, pools=pool.address))


def test_the_trainer_needs_no_copy(start_pool, tmp_path):
    content_id = make_store(tmp_path / "node/train.lmdb").content_id
    make_store(tmp_path / "node/old/train.lmdb", 50)
    options = [f"--store={tmp_path}/node/{name}" for name in ("train.lmdb", "old/train.lmdb")]
    pool = start_pool(*options, "--announce", tmp_path / "pools")
    for name, pools in ("node/train.lmdb", pool.address), (content_id[:12], tmp_path / "pools"):
        dataset = StoreDataset(name, fields=["x"], pools=pools)
        assert (len(dataset), dataset.classes) == (6, ["cat", "dog"])
        assert read(dataset, pools=pools) == list(range(6))
    with pytest.raises(StoreError, match="only on the pools"):
        dataset[0]
    with pytest.raises(StoreError, match="several stores of that name"):
        StoreDataset("train.lmdb", pools=pool.address)
    with pytest.raises(StoreError, match=r"was not given it with --store \(it has .*train.lmdb"):
        StoreDataset("val.lmdb", pools=pool.address)


def test_pools_that_disagree_on_a_store_are_named(start_pool, tmp_path):
    for name, first in ("a", 0), ("b", 50):
        make_store(tmp_path / name / "train", first)
    pools = [start_pool("--store", tmp_path / name / "train", workers=1).address for name in "ab"]
    with pytest.raises(StoreError, match="different stores named train"):
        StoreDataset("train", pools=pools)


def test_a_pool_that_refuses_is_named(pool, tmp_path):
    (tmp_path / "key").write_text("k" * 32)
    with pytest.raises(PoolError, match="refused the key"):
        StoreDataset("train.lmdb", pools=pool.address, key_file=tmp_path / "key")


def test_serve_checks_its_stores_at_once(tmp_path):
    assert "does not exist" in cli_error("serve", "--bind=127.0.0.1:0", "--store", tmp_path / "x")


def replace_store(path, first, how):
    new = path.with_name(f"new{first}")
    make_store(new, first)
    if how == "overwrite":
        pack(({"x": np.int64(first + i)} for i in range(6)), path, overwrite=True)
    elif how == "rename":
        shutil.rmtree(path)
        new.rename(path)
    else:
        shutil.copyfile(new / "data.mdb", path / "data.mdb")
    return open_store(str(path)).manifest.content_id


def test_a_store_that_is_replaced_under_a_pool_is_noticed(start_pool, tmp_path):
    path = tmp_path / "node/train"
    make_store(path)
    pool = start_pool("--store", path, workers=1)
    dataset, values = StoreDataset("train", fields=["x"], pools=pool.address), list(range(6))
    for first, how in (10, "overwrite"), (20, "rename"), (30, "copy over"):
        running = ZmqLoader(dataset, None, pools=pool.address, persistent_workers=True)
        assert [int(x) for (x,) in running] == values
        content_id = replace_store(path, first, how)
        if how == "copy over":  # The file that the worker has open no longer holds the old data.
            with pytest.raises(StoreError, match="overwritten with other data"):
                list(running)
        else:
            assert [int(x) for (x,) in running] == values
        running.close()
        with pytest.raises(StoreError, match=f"different one .{content_id[:12]}.*new StoreDataset"):
            read(dataset, pools=pool.address, collate_fn=tuple)

        described = [{"path": str(path), "content_id": content_id, "samples": 6}]
        assert pool.status()["stores"] == described
        dataset = StoreDataset("train", fields=["x"], pools=pool.address)
        values = list(range(first, first + 6))
        assert read(dataset, pools=pool.address) == values


def test_a_store_that_is_deleted_under_a_pool_is_noticed(start_pool, tmp_path):
    for name, first in ("a/train", 0), ("b/train", 50), ("here", 0):
        make_store(tmp_path / name, first)
    pool = start_pool(*(f"--store={tmp_path}/{name}/train" for name in "ab"), workers=1)
    dataset = StoreDataset("a/train", fields=["x"], pools=pool.address)
    shutil.rmtree(tmp_path / "a")
    shown = cli("status", pool.address).stdout
    assert "b/train" in shown and "a/train" not in shown
    with pytest.raises(StoreError, match=r"can no longer open it: .*a/train does not exist"):
        StoreDataset("train", pools=pool.address)
    with pytest.raises(StoreError, match="a/train can no longer be opened"):
        read(dataset, pools=pool.address)
    with_own_copy = StoreDataset(tmp_path / "here", fields=["x"])
    assert read(with_own_copy, pools=pool.address) == list(range(6))
    make_store(tmp_path / "a/train")
    assert read(dataset, pools=pool.address) == list(range(6))
