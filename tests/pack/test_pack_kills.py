"""These tests kill and interrupt `pack` and `merge`, and run them again."""

import os
import re
import shutil
import signal

import numpy as np
import pytest
from killing import KILL, Command, checked_id, fail, hidden, kill, kill_at_random, stop_at, succeed
from packing import npy, png, write_files
from support import TESTS

from zmqloader import StoreDataset, pack

IMAGES = {f"in/{'ab'[n % 2]}/{n:02}.png": png(n) for n in range(20)}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_rows(name, seed, count=30):
    np.save(name, np.random.default_rng(seed).integers(0, 256, (count, 3000), np.uint8))


def putting_back(old):
    def reset():
        for path in "store", *hidden("."):
            shutil.rmtree(path, ignore_errors=True)
        if old:
            shutil.copytree(old, "store")

    return reset


@pytest.mark.parametrize("flag", [None, "--overwrite", "--append"])
def test_pack_is_killed_at_random_moments(flag):
    write_rows("x.npy", 0)
    succeed("pack", "x.npy", "old")
    write_rows("x.npy", 1)
    arguments = ["pack", "x.npy", "store", *filter(None, [flag])]
    seen = kill_at_random(arguments, "store", putting_back(flag and "old"), trials=15, seed=1)
    assert min(seen["old"], seen["new"], seen["resumed"]) > 0, seen


def test_an_append_to_a_store_of_format_1_is_killed_at_random_moments():
    sample = {"image": png(), "mask": png(), "edges": png(), "label": 0}
    pack([sample], "new", images=["image"], masks=["mask", "edges"], classes=["even", "odd"])
    old = TESTS / "fixtures/release-0.1.0/store"
    seen = kill_at_random(["merge", "new", "store", "--append"], "store", putting_back(old), 9, 2)
    assert min(seen["old"], seen["new"]) > 0, seen


@pytest.mark.parametrize("flag", [None, "--overwrite", "--append"])
def test_merge_is_killed_at_random_moments(flag):
    for seed, name in enumerate(["old", "a", "b", "c"]):
        write_rows("x.npy", seed)
        succeed("pack", "x.npy", name)
    inputs = list(map(checked_id, "abc"))
    arguments = ["merge", *"abc", "store", *filter(None, [flag])]
    seen = kill_at_random(arguments, "store", putting_back(flag and "old"), trials=15, seed=3)
    assert min(seen["old"], seen["new"]) > 0, seen
    assert list(map(checked_id, "abc")) == inputs


@pytest.mark.parametrize("ending", sorted({KILL, signal.SIGTERM, signal.SIGINT}))
def test_a_rerun_reads_only_the_rest_and_reports_on_the_whole(tmp_path, ending):
    write_files(tmp_path, IMAGES | {"in/a/03.png": b"bad", "in/b/18.png": b"bad"})
    options = "--skip-bad", "--quality=80"
    quiet = succeed("pack", "in", "store", *options)
    expected = checked_id("store")
    shutil.rmtree("store")
    assert Command("pack", "in", "store", *options, prepare=stop_at(10, ending)).wait().status
    assert checked_id("store") is None

    def forbid_the_first_file():
        from zmqloader._pack.sources import class_folders

        read = class_folders.read_file
        class_folders.read_file = lambda path: None if "00" in path[-6:] else read(path)

    rerun = succeed("pack", "in", "store", *options, "--workers=3", prepare=forbid_the_first_file)
    going_on = "Going on with an earlier pack, which had written 9 samples\n"
    assert going_on in rerun.output
    assert rerun.output.replace(going_on, "") == quiet.output
    assert (checked_id("store"), hidden(".")) == (expected, [])


def rewrite_with_the_same_size_and_date(path, data):
    before = os.stat(path)
    assert len(data) == before.st_size
    with open(path, "r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


ARRAYS = {f"in/{'ab'[n % 2]}/{n:02}.npy": npy(np.full(3, n)) for n in range(20)}
CHANGES = {
    "a file": lambda: rewrite_with_the_same_size_and_date("in/a/00.npy", npy(np.full(3, 77))),
    "a name": lambda: os.rename("in/a/00.npy", "in/a/01.npy"),
    "a class": lambda: os.mkdir("in/0"),
    "one file less": lambda: os.remove("in/b/19.npy"),
    "--keys": lambda: ["--keys", "x=data"],
    "--classes": lambda: ["--classes", "classes.txt"],
    "--compress": lambda: ["--compress"],
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_it_starts_again(tmp_path, change):
    write_files(tmp_path, ARRAYS | {"classes.txt": "b\na\n"})
    kill("pack", "in", "store", "--layout=class-folders", at_sample=10)
    options = "--layout=class-folders", *(CHANGES[change]() or ())
    assert "Going on" not in succeed("pack", "in", "store", *options).output
    succeed("pack", "in", "quiet", *options)
    assert checked_id("store") == checked_id("quiet")


@pytest.mark.parametrize(
    ("source", "files", "changed"),
    [
        ("in", {"in/labels/{}.txt": "0 .5 .5 .2 .2"}, {"in/labels/00.txt": "1 .5 .5 .2 .2"}),
        ("in", {"in/masks/{}.png": png(1)}, {"in/masks/00.png": png(2)}),
        (
            "in/t.csv",
            {"in/t.csv": "file\n" + "".join(f"images/{n:02}.png\n" for n in range(12))},
            {"in/images/00.png": png(99)},
        ),
    ],
    ids=["a label file", "a mask", "a file that a table names"],
)
def test_a_change_in_a_file_beside_the_main_one_counts(tmp_path, source, files, changed):
    for number in range(12):
        own = {"in/images/{}.png": png(number), **files}
        write_files(tmp_path, {name.format(f"{number:02}"): data for name, data in own.items()})
    kill("pack", source, "store", at_sample=10)
    write_files(tmp_path, changed)
    assert "Going on" not in succeed("pack", source, "store").output
    succeed("pack", source, "quiet")
    assert checked_id("store") == checked_id("quiet")


def test_a_bad_sample_before_the_kill_is_not_forgotten(tmp_path):
    write_files(tmp_path, IMAGES | {"in/b/04.png": b"bad"})
    kill("pack", "in", "store", "--skip-bad", at_sample=16)
    assert re.search("1 of 21 samples are bad:\n  b/04.png", fail("pack", "in", "store"))
    assert checked_id("store") is None


def test_a_killed_append_is_run_again_after_another_has_grown_the_store():
    for seed, name in enumerate("abc"):
        write_rows(f"{name}.npy", seed)
    succeed("pack", "a.npy", "store", "--keys=x=a")
    kill("pack", "b.npy", "store", "--keys=x=b", "--append", at_sample=10)
    succeed("pack", "c.npy", "store", "--keys=x=c", "--append")
    succeed("pack", "b.npy", "store", "--keys=x=b", "--append")
    expected = np.concatenate([np.load(f"{name}.npy") for name in "acb"])
    np.testing.assert_array_equal([sample["x"] for sample in StoreDataset("store")], expected)
