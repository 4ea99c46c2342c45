"""Windows does not let an open file be replaced or deleted. These tests run on Linux too."""

import gc
import os

import numpy as np
import pytest
from stores import files_in, merge, verified, write
from support import WINDOWS, run, write_script

from zmqloader import StoreDataset, StoreError


def numbered(*numbers):
    return [{"n": number} for number in numbers]


def numbers_in(dataset):
    return [sample["n"] for sample in dataset]


def hidden(folder):
    return sorted(path.name for path in folder.rglob(".*"))


def change(how, store, samples):
    if how.startswith("merge"):
        write(store.with_name("input"), samples)
        merge([store.with_name("input")], store, how.removeprefix("merge and "))
    else:
        write(store, samples, mode=how)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("how", ["overwrite", "append", "merge and overwrite", "merge and append"])
def test_a_store_is_changed_while_a_reader_has_it_open(tmp_path, how, parts):
    store, old = tmp_path / "störe 数", list(range(parts))
    for number in old:
        write(store, numbered(number), mode="append" if number else "new")
    reader = StoreDataset(store)
    assert numbers_in(reader) == old
    change(how, store, numbered(7, 8))
    assert numbers_in(reader) == old
    assert numbers_in(StoreDataset(store)) == old * how.endswith("append") + [7, 8]
    verified(store)
    del reader
    gc.collect()
    assert len(files_in(store)) == {"overwrite": 1, "merge and overwrite": 2}.get(how, parts + 2)
    assert hidden(tmp_path) == []


@pytest.fixture
def no_replacing(monkeypatch):
    """Makes Linux refuse to rename a file onto another, as Windows does if that one is open."""

    def refuse(source, target, replace=os.replace):
        if os.path.exists(target):
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse)


@pytest.mark.parametrize("how", ["overwrite", "append"])
def test_the_store_can_be_read_at_each_step_of_a_change(tmp_path, monkeypatch, no_replacing, how):
    write(store := tmp_path / "store", numbered(0))
    seen = []

    def look(source, target, replace=os.replace):
        replace(source, target)
        seen.append(numbers_in(StoreDataset(store)))

    monkeypatch.setattr(os, "replace", look)
    change(how, store, numbered(7))
    new = [0, 7] if how == "append" else [7]
    assert seen == [[0]] * seen.count([0]) + [new] * seen.count(new)
    assert (seen[0], seen[-1]) == ([0], new)


@pytest.mark.parametrize("how", ["overwrite", "append"])
def test_a_writer_dies_between_its_two_renames(tmp_path, monkeypatch, no_replacing, how):
    write(store := tmp_path / "store", numbered(0))

    def die(source, target, replace=os.replace):
        replace(source, target)
        if not (store / "data.mdb").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", die)
        write(store, numbered(5), mode="overwrite")
    assert numbers_in(StoreDataset(store)) == [0]
    merge([store], tmp_path / "copy")
    assert numbers_in(StoreDataset(tmp_path / "copy")) == [0]
    change(how, store, numbered(7))
    assert numbers_in(StoreDataset(store)) == [0] * (how == "append") + [7]
    gc.collect()
    assert hidden(tmp_path) == []


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_part_that_is_there_already_is_added_again(tmp_path, no_replacing, is_damaged):
    write(store := tmp_path / "store", numbered(3), mode="append")
    (part,) = store.glob("parts/*")
    if is_damaged:
        with part.open("r+b") as file:
            file.seek(2 * 4096)
            file.write(bytes(part.stat().st_size - 2 * 4096))
    write(store, numbered(3), mode="append")
    assert numbers_in(StoreDataset(store)) == [3, 3]


@pytest.mark.skipif(not WINDOWS, reason="only Windows lets a reader forbid a rename")
def test_a_pack_keeps_its_work_if_another_program_holds_the_store(tmp_path):
    write(store := tmp_path / "store", numbered(0))
    with open(store / "data.mdb", "rb"), pytest.raises(StoreError, match="close that program"):
        write(store, numbered(7), mode="overwrite", resume_key=b"key")
    assert numbers_in(StoreDataset(store)) == [0]
    write(store, [], mode="overwrite", resume_key=b"key")
    assert numbers_in(StoreDataset(store)) == [7]


def test_a_part_comes_back_while_a_reader_has_the_one_that_was_removed(tmp_path):
    store, readers = tmp_path / "store", []
    for number in 1, 2, 1, 2:
        write(store, numbered(0), mode="overwrite")
        write(store, numbered(number), mode="append")
        write(store, numbered(number), mode="append")
        readers.append(StoreDataset(store))
        assert numbers_in(readers[-1]) == [0, number, number]
    assert [numbers_in(reader)[1] for reader in readers] == [1, 2, 1, 2]


def test_a_merge_of_stores_that_are_open_leaves_no_hidden_files(tmp_path):
    inputs = [tmp_path / "a", tmp_path / "b"]
    for number, path in enumerate(inputs):
        write(path, numbered(number))
    readers = list(map(StoreDataset, inputs))
    assert list(map(numbers_in, readers)) == [[0], [1]]
    merge(inputs, tmp_path / "both")
    assert numbers_in(StoreDataset(tmp_path / "both")) == [0, 1]
    assert hidden(tmp_path) == []


@pytest.mark.parametrize("resume_key", [None, b"key"])
def test_a_pack_leaves_only_a_file_of_the_size_of_its_data(tmp_path, resume_key):
    write(tmp_path / "store", numbered(1), resume_key=resume_key)
    assert os.listdir(tmp_path) == ["store"]
    assert files_in(tmp_path / "store") == ["data.mdb"]
    assert (tmp_path / "store/data.mdb").stat().st_size < 100_000


def test_a_program_that_ends_with_an_open_writer_leaves_nothing(tmp_path):
    script = """
        from zmqloader import StoreWriter

        writer = StoreWriter("store")
        for _ in range(20):
            writer.write(bytes(10**6))
    """
    run(write_script(tmp_path, script), cwd=tmp_path)
    assert os.listdir(tmp_path) == ["script.py"]


def test_a_store_that_outgrows_the_first_map_has_the_size_of_its_data(tmp_path):
    rng = np.random.default_rng(0)
    write(tmp_path / "store", ({"x": rng.bytes(10**6)} for _ in range(70)))
    assert verified(tmp_path / "store").count == 70
    assert 70e6 < (tmp_path / "store/data.mdb").stat().st_size < 72e6
