"""Appending and merging keep every sample, and what each label means."""

import gc
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from format1 import pack_format1
from stores import files_in, merge, verified, write
from support import DEADLINE, TESTS, assert_same, cli, cli_error

from zmqloader import StoreDataset, StoreError, pack
from zmqloader._store.manifest import Slice
from zmqloader._store.values import EncodedImage
from zmqloader._store.writing.writer import Writer


def rows(start, stop):
    return [{"x": np.full(3, i), "label": i % 2} for i in range(start, stop)]


def test_appends_and_merges_give_the_store_of_one_pack(tmp_path):
    whole = write(tmp_path / "whole", rows(0, 30), "ab")
    for start in 0, 10, 20:
        write(tmp_path / "grown", rows(start, start + 10), "ab", "append", start)
        write(tmp_path / f"{start}", rows(start, start + 10), "ab", first=start, compress=start > 0)
    merge([tmp_path / "0", tmp_path / "10"], tmp_path / "two")
    merge([tmp_path / "two", tmp_path / "20"], tmp_path / "merged")
    merge([tmp_path / "10", tmp_path / "20"], tmp_path / "0", "append")
    shutil.rmtree(tmp_path / "20")
    for name in "grown", "merged", "0":
        assert verified(tmp_path / name) == whole
        assert_same(list(StoreDataset(tmp_path / name)), rows(0, 30))
        assert len(files_in(tmp_path / name)) == 4
    assert not list(tmp_path.glob(".*"))


def test_readers_and_pickles_keep_their_snapshot(tmp_path):
    write(store := tmp_path / "store", rows(0, 5))
    datasets = []
    for start in 5, 10:
        datasets.append(StoreDataset(store))
        write(store, rows(start, start + 5), mode="append")
    for dataset, count in zip(datasets, (5, 10), strict=True):
        assert_same(list(pickle.loads(pickle.dumps(dataset))), rows(0, count))
    write(store, rows(50, 53), mode="overwrite")
    assert files_in(store) == ["data.mdb"]
    assert_same([list(dataset) for dataset in datasets], [rows(0, 5), rows(0, 10)])


def test_format_1_becomes_a_part_without_being_rewritten(tmp_path):
    store = shutil.copytree(TESTS / "fixtures/store-v1", tmp_path / "store")
    old, before = StoreDataset(store), (store / "data.mdb").stat()
    write(store, [{"label": 0}], ["dög"], "append")
    assert before.st_ino in [part.stat().st_ino for part in store.glob("parts/*")]
    merge([store, TESTS / "fixtures/store-v1"], tmp_path / "merged")
    merged = StoreDataset(tmp_path / "merged")
    assert (verified(tmp_path / "merged").count, merged[100]) == (201, {"label": 1})
    assert_same([merged[1], merged[102], merged[200]], [old[1], old[1], 99])
    assert merged.source(101) == "cat/0.png"
    assert merge([TESTS / "fixtures/store-v1"], tmp_path / "copy") == old._manifest


def test_appends_at_once_are_all_kept(tmp_path):
    start = threading.Barrier(6, timeout=DEADLINE)

    def append(number):
        start.wait()
        for turn in range(4):
            write(
                tmp_path / "store",
                [{"label": 0, "n": f"{number}", "turn": f"{turn}"}],
                [f"{number}"],
                "append",
            )

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(append, range(6)))
    dataset = StoreDataset(tmp_path / "store")
    assert verified(tmp_path / "store").count == len({(s["n"], s["turn"]) for s in dataset}) == 24
    assert all(dataset.classes[sample["label"]] == str(sample["n"]) for sample in dataset)


def test_of_two_packs_to_a_new_path_the_later_is_refused(tmp_path):
    late = Writer(tmp_path / "store", slice=Slice(0, 1, ""))
    write(tmp_path / "store", rows(0, 2))
    with pytest.raises(StoreError, match="already exists"):
        late.finish()
    assert (len(StoreDataset(tmp_path / "store")), files_in(tmp_path)) == (2, ["store/data.mdb"])


def test_the_same_samples_are_appended_once(tmp_path):
    write(store := tmp_path / "store", rows(0, 2))
    counts = [
        write(store, rows(start, start + 2), mode="append", once=True).count
        for start in (0, 2, 2, 4, 0, 2)
    ]
    assert (counts, len(files_in(store))) == ([2, 4, 4, 6, 6, 6], 4)
    assert write(store, rows(0, 2), mode="append").count == 8
    assert_same(list(StoreDataset(store))[6:], rows(0, 2))


def test_a_repeat_is_noticed_however_its_classes_are_given(tmp_path):
    write(store := tmp_path / "store", rows(0, 2), "abc")
    for classes, count in (None, 4), ("ab", 4), ("abc", 4), ("ba", 6), ("ba", 6), (None, 6):
        assert write(store, rows(2, 4), classes, "append", once=True, resume_key=b"").count == count


def test_a_repeat_is_noticed_across_formats(tmp_path):
    pack_format1(rows(0, 3), old := tmp_path / "old")
    write(new := tmp_path / "new", rows(0, 3))
    assert merge([old], new, "append", once=True).count == 3
    assert merge([new], old, "append", once=True).count == 3
    counts = [write(old, rows(n, n + 3), mode="append", once=True).count for n in (0, 1, 0)]
    assert counts == [3, 6, 6]


@pytest.mark.parametrize(
    "kind", [int, np.int8, np.array, lambda n: np.array([n], ">i2"), torch.tensor]
)
@pytest.mark.parametrize("write_second", [pack, pack_format1])
def test_labels_keep_their_class_through_two_merges(tmp_path, kind, write_second):
    write(tmp_path / "a", [{"label": kind(n)} for n in (0, 1)], ["cat", "dog"])
    write_second([{"label": kind(n)} for n in (0, 1, -1)], tmp_path / "b", classes=["ant", "cat"])
    write(tmp_path / "c", [{"label": kind(0)}], ["dog", "eel"])
    merge([tmp_path / "a", tmp_path / "b"], tmp_path / "ab")
    merge([tmp_path / "c", tmp_path / "ab"], tmp_path / "cab")
    dataset = StoreDataset(tmp_path / "cab", fields=["label"])
    assert dataset.classes == ["dog", "eel", "cat", "ant"]
    assert_same(list(dataset), [(kind(n),) for n in (0, 2, 0, 3, 2, -1)])
    assert verified(tmp_path / "cab").labels == [(-1, 1), (0, 2), (2, 2), (3, 1)]


def test_the_labels_of_boxes_are_converted(tmp_path):
    def boxed(*labels):
        return {"boxes": np.zeros((len(labels), 4)), "labels": np.array(labels, np.int64)}

    write(store := tmp_path / "store", [boxed(0)], ["cat"])
    write(store, [boxed(1, 0, 1), boxed()], ["ant", "cat"], "append")
    assert_same(list(StoreDataset(store)), [boxed(0), boxed(0, 1, 0), boxed()])


MANY = [str(number) for number in range(300)]


@pytest.mark.parametrize(
    ("old", "old_classes", "new", "classes", "message"),
    [
        ({"label": 0}, "ab", {"label": 0}, "", "has classes and the input has none"),
        ({"label": 0}, "", {"label": 0}, "ab", "the input has classes and"),
        ({"label": 0}, "aab", {"label": 0}, "ba", "a class name occurs twice"),
        ({"label": 2}, "ab", {"label": 0}, "abc", "label 2, .* would come to mean 'c'"),
        ({"label": 0}, "abc", {"label": 2}, "ab", "label 2, .* would come to mean 'c'"),
        ({"label": [0]}, "ab", {"label": [0]}, "ba", "does not always hold an integer"),
        ({"label": 0.0}, "ab", {"label": 0.0}, "ba", "does not always hold an integer"),
        ({"label": 0, "y": 0}, "ab", {"label": 0, "y": 0}, "ba", "'y' may hold labels"),
        ({"label": 0, "y": {}}, "ab", {"label": 0, "y": {}}, "ba", "'y' may hold labels"),
        ({"label": 0, "p": np.ones(2)}, "ab", {"label": 0, "p": np.ones(2)}, "ba", "'p' may"),
        ({"1": 0}, "ab", {"1": 0}, "ba", "'1' may hold labels"),
        (
            *[{"label": 0, "targets": [0]}, "ab"],
            {"label": 0, "targets": [0]},
            "ba",
            "'targets' may",
        ),
        ({"m": EncodedImage(b"", "mask")}, "ab", {"m": EncodedImage(b"", "mask")}, "ba", "'m' may"),
        (
            {"label": np.uint8(0)},
            MANY,
            {"label": np.uint8(0)},
            ["299"],
            "299 does not fit in uint8",
        ),
        ({"a": 0, "b": 0}, "", {"a": 0}, "", "has the field 'b', and none of the input does"),
        ({"a": 0}, "", {"a": 0, "b": 0}, "", "every sample of the input has the field 'b'"),
        ({"a": 0}, "", {"a": "0"}, "", "holds numbers in .*, and text in the input"),
        ({"a": np.zeros(1)}, "", {"a": np.zeros(1, "u1")}, "", "arrays of float64 .* of uint8"),
        ({"a": EncodedImage(b"")}, "", {"a": b""}, "", "holds images in .*, and bytes"),
    ],
)
def test_samples_that_do_not_fit_are_refused(tmp_path, old, old_classes, new, classes, message):
    before = write(tmp_path / "store", [old], list(old_classes))
    with pytest.raises(StoreError, match=message):
        write(tmp_path / "store", [new], list(classes), "append")
    assert (verified(tmp_path / "store"), files_in(tmp_path)) == (before, ["store/data.mdb"])


def test_values_that_differ_only_in_size_fit(tmp_path):
    samples = [
        {"a": np.zeros(n), "b": np.str_("x" * n), "c": 1 / n if n > 1 else 1} for n in (1, 2)
    ]
    for sample in samples:
        write(tmp_path / "store", [sample], mode="append")
    assert_same(list(StoreDataset(tmp_path / "store")), samples)


def test_slices_are_put_in_order_and_must_all_be_there(tmp_path):
    spans = [(0, 4), (4, 4), (4, 9)]
    for number, (start, stop) in enumerate(spans):
        write(tmp_path / f"{number}", rows(start, stop), first=start, slice=Slice(number, 3, "id"))
    write(tmp_path / "other", [], slice=Slice(1, 3, "other input"))
    shutil.copytree(tmp_path / "0", tmp_path / "copy")
    for names, message in [
        (["0", "2"], r"one of 3 slices, and these are missing: 1\.$"),
        (["0", "other", "2"], "missing: 1. .*other is slice 1/3 of other input"),
        (["0", "copy", "1", "2"], "are both slice 0"),
        (["0", "1", "2", "0"], "is named twice"),
        (["0", "out"], "both an input and the output"),
    ]:
        with pytest.raises(StoreError, match=message):
            merge([tmp_path / name for name in names], tmp_path / "out")
    with pytest.raises(StoreError, match="is slice 0/3 of a store"):
        write(tmp_path / "0", rows(0, 1), mode="append")
    merge([tmp_path / name for name in "201"], tmp_path / "out")
    assert verified(tmp_path / "out") == write(tmp_path / "whole", rows(0, 9))


def test_a_url_that_has_lost_a_slash_is_not_taken_for_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in lambda path: pack([1], path), StoreDataset:
        with pytest.raises(StoreError, match=r"s3:.bucket.x looks like a URL"):
            use(Path("s3://bucket/x"))
    for folder in "", "s3://bucket/cache":
        with pytest.raises(ValueError, match="cache_dir must be a folder on this machine"):
            StoreDataset("x", cache_dir=folder)
    assert not os.listdir(tmp_path)


def test_the_merge_command(tmp_path):
    a, b, c, out = (tmp_path / name for name in ("a", "b", "c", "out"))
    for start, path in enumerate([a, b, c]):
        write(path, rows(start, start + 1))
    assert "has 2 samples" in cli("merge", a, b, out).stdout
    assert "nothing was changed" in cli("merge", a, b, out).stdout
    assert "already exists" in cli_error("merge", a, c, out)
    assert "Added 1 sample" in cli("merge", c, out, "--append").stdout
    assert "parts       3" in cli("info", out).stdout
    cli("merge", c, a, out, "--overwrite")
    assert_same(list(StoreDataset(out)), rows(2, 3) + rows(0, 1))
    assert len(files_in(out)) == 3


def test_a_part_that_is_missing_short_or_another_is_refused(tmp_path):
    for start in 0, 1:
        write(store := tmp_path / "store", rows(start, start + 1), mode="append")
    one, other = store.glob("parts/*")
    shutil.copyfile(other, one)
    with pytest.raises(StoreError, match=f"damaged or another one, parts/{one.name}"):
        list(StoreDataset(store))
    with pytest.raises(StoreError, match=f"parts/{one.name} of .* is missing or damaged"):
        merge([store], tmp_path / "out")
    assert not files_in(tmp_path / "out")
    os.truncate(one, 9000)
    with pytest.raises(StoreError, match=f"{one.name} has 9,000 of its"):
        StoreDataset(store)
    gc.collect()  # Windows may keep the name while a reader has the file open.
    one.unlink()
    with pytest.raises(StoreError, match=f"lacks its part parts/{one.name}"):
        StoreDataset(store)


def test_many_parts_are_read_with_few_descriptors(tmp_path):
    for number in range(100):
        write(tmp_path / f"{number}", rows(number, number + 1))
    merge([tmp_path / f"{number}" for number in range(100)], tmp_path / "store")
    before = len(os.listdir("/dev/fd"))
    dataset = StoreDataset(tmp_path / "store")
    for index in np.random.default_rng(0).integers(0, 100, 400):
        assert dataset[index]["x"][0] == index
        assert len(os.listdir("/dev/fd")) <= before + 40
