"""These tests cover --append and --compress, and their keywords in Python."""

import os
import unicodedata

import numpy as np
import pytest
from killing import Command, checked_id, fail, hidden, succeed
from packing import column, png, shades, tar, write_files

from zmqloader import StoreDataset, StoreError, StoreWriter, pack


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pets(tmp_path):
    write_files(tmp_path / "old", {"cat/0.png": png(0), "dog/1.png": png(1)})
    succeed("pack", "old", "store")
    return StoreDataset("store")


def class_names():
    dataset = StoreDataset("store")
    return [dataset.classes[label] for label in column(dataset, "label")]


def test_old_indices_and_labels_keep_their_meaning(tmp_path, pets):
    write_files(tmp_path / "new", {"ant/2.png": png(2), "dog/3.png": png(3)})
    output = succeed("pack", "new", "store", "--append").output
    assert "Added 1 class(es), from label 2 on: ant\n" in output
    assert "Added 2 samples to store. It now has 4\n" in output
    grown = StoreDataset("store")
    assert (shades(grown), column(grown, "label")) == ([0, 1, 2, 3], [0, 1, 2, 1])
    assert (grown.classes, pets.classes, shades(pets)) == (
        ["cat", "dog", "ant"],
        ["cat", "dog"],
        [0, 1],
    )


def test_the_same_input_is_added_only_once(tmp_path):
    write_files(tmp_path, {"a/cat/0.png": png(0), "b/ant/1.png": png(1), "c/bee/2.png": png(2)})
    for name in "abc":
        assert "Added nothing" not in succeed("pack", name, "store", "--append").output
    for name in "abc":
        assert "Added nothing" in succeed("pack", name, "store", "--append").output
    assert (class_names(), hidden(".")) == (["cat", "ant", "bee"], [])


def test_appends_at_once_are_all_kept(tmp_path, pets):
    names = "ant", "bee", "cow", "dog"
    for number, name in enumerate(names):
        write_files(tmp_path / name, {f"{name}/{n}.png": png(10 + number) for n in range(5)})
    commands = [Command("pack", name, "store", "--append") for name in names]
    assert [command.wait().status for command in commands] == [0] * 4
    assert checked_id("store")
    found = list(zip(shades(StoreDataset("store")), class_names(), strict=True))
    assert found[:2] == [(0, "cat"), (1, "dog")]
    assert sorted(found[2:]) == sorted(5 * list(enumerate(names, 10)))


@pytest.mark.parametrize(
    "files",
    [
        {"t.csv": "file,label\n2.png,dog\n", "2.png": png(2)},
        {"t.csv": "file,label\n2.png,1\n", "2.png": png(2)},
        {"0.tar": tar({"2.png": png(2), "2.cls": b"dog"})},
        {"0.tar": tar({"2.png": png(2), "2.cls": b"1"})},
    ],
    ids=["a name in a table", "a number in a table", "a name in a shard", "a number in a shard"],
)
def test_other_layouts_use_the_stores_classes(tmp_path, pets, files):
    write_files(tmp_path / "new", files)
    succeed("pack", "new", "store", "--append")
    assert class_names() == ["cat", "dog", "dog"]


def test_numbers_that_may_be_names_or_labels_are_refused(tmp_path):
    write_files(tmp_path / "old", ["1/a.png", "10/b.png", "2/c.png"])
    write_files(tmp_path, {"t.csv": "file,label\nd.png,2\n", "d.png": png(), "names": "2"})
    succeed("pack", "old", "store")
    assert "may be names or labels" in fail("pack", "t.csv", "store", "--append")
    write_files(tmp_path, {"t.csv": "file,label\nd.png,10\n"})
    succeed("pack", "t.csv", "store", "--append", "--classes=store")
    assert class_names() == ["1", "10", "2", "10"]


def test_a_class_is_the_same_in_either_unicode_form(tmp_path):
    for form in "NFC", "NFD":
        write_files(tmp_path / form, [f"{unicodedata.normalize(form, 'café')}/{form}.png"])
        succeed("pack", form, "store", "--append")
    assert (StoreDataset("store").classes, class_names()) == (["café"], ["café"] * 2)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"Dog/2.png": png()}, [], "the store has the class 'dog', and the new samples have 'Dog'"),
        ({"2.png": png()}, [], "has the field 'label'"),
        ({"dog/2.png": png()}, ["--native"], "holds images in"),
        ({"dog/2.png": png(), "dog/3.png": b"bad"}, [], "1 of 2 samples are bad"),
    ],
)
def test_a_refused_append_changes_nothing(tmp_path, pets, files, options, message):
    write_files(tmp_path / "new", files)
    before = checked_id("store")
    assert message in fail("pack", "new", "store", "--append", *options)
    assert (checked_id("store"), os.listdir("store"), hidden(".")) == (before, ["data.mdb"], [])


def test_a_label_without_a_class_gets_a_warning(tmp_path, pets):
    write_files(tmp_path, {"0.tar": tar({"2.png": png(), "2.cls": b"2"})})
    output = succeed("pack", "0.tar", "store", "--append").output
    assert "Warning: the label 2 is none of the 2 classes" in output


def test_a_shape_that_starts_to_vary_gets_a_warning():
    for width in 3, 4:
        np.save("x.npy", np.zeros((2, width), np.uint8))
        output = succeed("pack", "x.npy", "store", "--append").output
    assert "Warning: the field 'x' was always uint8 [3], and now it varies" in output


def test_appending_from_python_equals_packing_at_once():
    samples = [{"x": np.full(3, n), "label": n % 2} for n in range(9)]
    pack(samples, "whole", classes=["even", "odd"])
    pack(samples[:3], "store", classes=["even", "odd"], append=True)
    pack(samples[3:6], "store", append=True)
    with StoreWriter("store", append=True) as writer:
        for sample in samples[6:]:
            writer.write(sample)
        assert len(StoreDataset("store")) == 6
    assert checked_id("store") == checked_id("whole")


def test_python_matches_classes_by_name():
    pack([{"label": 0}, {"label": 1}], "store", classes=["cat", "dog"])
    pack([{"label": 0}, {"label": 1}], "store", classes=["dog", "ant"], append=True)
    assert class_names() == ["cat", "dog", "dog", "ant"]


def test_an_exception_or_a_contradiction_appends_nothing():
    pack([1], "store")
    with pytest.raises(ZeroDivisionError):
        pack((1 // n for n in (1, 0)), "store", append=True)
    with pytest.raises(StoreError, match="no samples"):
        pack([], "store", append=True)
    with pytest.raises(ValueError, match="not both"):
        pack([2], "store", append=True, overwrite=True)
    assert (list(StoreDataset("store")), hidden(".")) == ([1], [])


def test_compression_changes_the_size_and_not_the_content():
    rows = np.random.default_rng(0).integers(0, 9, (200, 500))
    np.save("x.npy", rows)
    succeed("pack", "x.npy", "command")
    succeed("pack", "x.npy", "command.zstd", "--compress")
    pack(rows, "python")
    pack(rows, "python.zstd", compress=True)
    for name in "command", "python":
        assert checked_id(f"{name}.zstd") == checked_id(name)
        assert os.path.getsize(f"{name}.zstd/data.mdb") < os.path.getsize(f"{name}/data.mdb") / 3
