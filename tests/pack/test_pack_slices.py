"""These tests cover `pack --part`, and with it every layout's way to start in the middle."""

import io
import json
import pickle
import shutil

import cloudpickle
import numpy as np
import pytest
from killing import Command, checked_id, fail, kill, succeed
from packing import coco, hdf5, npy, parquet, png, tar, write_files, zipped
from recordings import sound

from zmqloader import StoreDataset, StoreError
from zmqloader._pack.detect import LAYOUTS, detect_source
from zmqloader._pack.files import arrays
from zmqloader._pack.source import BadFile, PackOptions
from zmqloader._pack.sources import webdataset
from zmqloader._store.records import encode_sample

NUMBERS = range(11)
ROWS = np.arange(11 * 6).reshape(11, 2, 3)
IMAGES = {f"images/{n:02}.png": png(n) for n in NUMBERS}


def npz(save=np.savez, **named):
    output = io.BytesIO()
    save(output, **named)
    return output.getvalue()


def shard(numbers, compression=""):
    files = {f"{n}.png": png(n) for n in numbers} | {f"{n}.cls": b"%d" % n for n in numbers}
    return tar(files, compression)


# Each has the layout, the files, and the one to pack if it is not the folder. All have 11 samples.
INPUTS = {
    "classes": ("class-folders", {f"{'abc'[n // 4]}/{n}.png": png(n) for n in NUMBERS}, ""),
    "flat": ("flat", IMAGES, ""),
    "masks": ("masks", IMAGES | {f"masks/{n:02}.png": png(2 * n) for n in NUMBERS}, ""),
    "yolo": (
        "yolo",
        IMAGES
        | {f"labels/{n:02}.txt": f"{n % 2} .5 .5 .2 .2\n" * n for n in NUMBERS[:8]}
        | {"labels/09.txt": "1 .1 .1 .2 .2 .3 .1", "classes.txt": "cat\ndog"},
        "",
    ),
    "pairs": ("pairs", {f"{top}/{n}.png": png(n) for n in NUMBERS for top in ("LR", "HR")}, ""),
    "clips": ("clips", {f"{n}/{frame}.png": png(n) for n in NUMBERS for frame in (1, 2)}, ""),
    "coco": ("coco", IMAGES | {"a.json": coco(list(IMAGES), [], size=(6, 4))}, ""),
    "transcripts": (
        "transcripts",
        {f"{n}.wav": sound(seed=n) for n in NUMBERS} | {f"{n}.txt": str(n) for n in NUMBERS},
        "",
    ),
    "zip": ("flat", {"a.zip": zipped(IMAGES)}, "a.zip"),
    "hdf5 files": ("hdf5-files", {f"{n}.h5": hdf5({"x": ROWS[n]}) for n in NUMBERS}, ""),
    "hdf5 rows": ("hdf5-rows", {f"{n}.h5": hdf5({"x": ROWS[n : n + 6]}) for n in (0, 6)}, ""),
    "parquet": (
        "parquet",
        {f"{n}.parquet": parquet({"n": NUMBERS[n : n + 6]}, row_group_size=4) for n in (0, 6)},
        "",
    ),
    "array files": ("array-files", {f"{n}.npy": npy(ROWS[n]) for n in NUMBERS}, ""),
    "npy fields": ("array-rows", {"x.npy": npy(ROWS), "y.npy": npy(ROWS[:, 0, 0])}, ""),
    "npy series": ("array-rows", {f"{n}.npy": npy(ROWS[n : n + 5]) for n in (0, 5, 10, 15)}, ""),
    "npz": ("array-rows", {"a.npz": npz(x=ROWS, y=np.asfortranarray(ROWS))}, "a.npz"),
    "compressed npz": (
        "array-rows",
        {"a.npz": npz(np.savez_compressed, x=ROWS, y=np.asfortranarray(ROWS))},
        "a.npz",
    ),
    "csv": (
        "manifest",
        IMAGES
        | {
            # Only the last row shows that `weight` holds floats, and that there is a class "a".
            "t.csv": "file,label,weight\n"
            + "".join(f"images/{n:02}.png,{'bc'[n % 2]},{n}\n" for n in NUMBERS[:-1])
            + "images/10.png,a,0.5\n"
        },
        "t.csv",
    ),
    "json lines": (
        "manifest",
        {"t.jsonl": "".join(json.dumps({"n": n} if n < 6 else {"m": n}) + "\n" for n in NUMBERS)},
        "t.jsonl",
    ),
    "shards": (
        "webdataset",
        {"0.tar": shard(range(7)), "1.tar": tar({}), "2.tar.gz": shard(range(7, 11), "gz")},
        "",
    ),
    "one shard": ("webdataset", {"0.tar": shard(NUMBERS)}, "0.tar"),
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(arrays, "_LARGEST_HELD", 100)


def pack_slices(source, total, *options):
    for number in range(total):
        succeed("pack", source, f"slice{number}", f"--part={number}/{total}", *options)
    return [f"slice{number}" for number in range(total)]


def test_every_layout_is_among_the_inputs():
    assert {layout for layout, *_ in INPUTS.values()} == {layout.name for layout in LAYOUTS}


@pytest.mark.parametrize("name", INPUTS)
def test_merged_slices_and_a_resumed_pack_equal_the_whole_pack(tmp_path, name):
    layout, files, file = INPUTS[name]
    write_files(tmp_path / "in", files)
    source, option = f"in/{file}", f"--layout={layout}"
    succeed("pack", source, "whole", option)
    assert len(StoreDataset("whole")) == 11

    slices = pack_slices(source, 3, option)
    assert all(len(StoreDataset(path)) for path in slices)
    succeed("merge", *reversed(slices), "merged")
    assert checked_id("merged") == checked_id("whole")

    kill("pack", source, "resumed", option, at_sample=7)
    assert "had written 6 samples" in succeed("pack", source, "resumed", option).output
    assert checked_id("resumed") == checked_id("whole")


@pytest.mark.parametrize("name", INPUTS)
def test_an_opened_input_can_be_sent_to_another_node(tmp_path, name):
    layout, files, file = INPUTS[name]
    write_files(tmp_path / "in", files)
    _, source = detect_source(tmp_path / "in" / file, PackOptions(layout))
    here, there = (
        [encode_sample(s.source, s.load()) for s in copy.samples(range(copy.length), tmp_path)]
        for copy in (source, pickle.loads(cloudpickle.dumps(source)))
    )
    assert len(here) == 11
    assert there == here


def test_slices_may_be_empty_or_all_bad(tmp_path):
    write_files(tmp_path / "in", {"0.png": png(0), "1.png": b"bad", "2.png": png(2)})
    succeed("pack", "in", "whole", "--skip-bad")
    succeed("merge", *pack_slices("in", 5, "--skip-bad"), "merged")
    assert checked_id("merged") == checked_id("whole")


def test_slices_may_come_from_copies_of_the_input(tmp_path):
    write_files(tmp_path / "in", INPUTS["csv"][1])
    shutil.copytree("in", "elsewhere", copy_function=shutil.copyfile)
    succeed("pack", "in/t.csv", "a", "--part=0/2")
    succeed("pack", tmp_path / "elsewhere/t.csv", "b", "--part=1/2", "--compress", "--workers=3")
    succeed("merge", "a", "b", "merged")
    succeed("pack", "in/t.csv", "whole")
    assert checked_id("merged") == checked_id("whole")


@pytest.mark.parametrize(
    ("files", "options"),
    [({"images/11.png": png(11)}, []), ({"images/03.png": png(99)}, []), ({}, ["--native"])],
    ids=["one more file", "a changed file", "another option"],
)
def test_slices_of_different_input_are_not_merged(tmp_path, files, options):
    write_files(tmp_path / "in", IMAGES)
    succeed("pack", "in", "a", "--part=0/2")
    write_files(tmp_path / "in", files)
    succeed("pack", "in", "b", "--part=1/2", *options)
    assert "of other input" in fail("merge", "a", "b", "merged")


def test_a_slice_reports_a_shard_that_only_it_cannot_read(tmp_path):
    def break_the_disk():
        def refuse(*_):
            raise BadFile("Input/output error")

        webdataset.open_shard = refuse

    write_files(tmp_path, {"0.tar": shard(NUMBERS)})
    message = fail("pack", "0.tar", "b", "--part=1/2", prepare=break_the_disk)
    assert "0.tar: Input/output error" in message


def test_the_last_slice_notices_damage_anywhere_in_an_npz_file(tmp_path):
    rows = np.arange(9000).reshape(9, 1000)
    write_files(tmp_path, {"a.npz": npz(x=rows).replace(rows[0, 1:4].tobytes(), bytes(24))})
    assert "CRC" in fail("pack", "a.npz", "b", "--part=2/3")


def test_slices_that_are_given_one_path_do_not_replace_each_other(tmp_path):
    write_files(tmp_path / "in", IMAGES)
    commands = [Command("pack", "in", "store", f"--part={n}/3", "--overwrite") for n in range(3)]
    endings = sorted(command.wait() for command in commands)
    assert [ending.status for ending in endings] == [0, 1, 1]
    assert all("Give each slice a path of its own" in ending.output for ending in endings[1:])


def test_a_slice_replaces_itself_only_if_asked(tmp_path):
    write_files(tmp_path / "in", IMAGES)
    succeed("pack", "in", "store", "--part=1/3")
    assert "--overwrite" in fail("pack", "in", "store", "--part=1/2")
    assert "as slice 1/2" in succeed("pack", "in", "store", "--part=1/2", "--overwrite").output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--part=8/8"], "from 0 to N-1"),
        (["--part=/8"], "from 0 to N-1"),
        (["--part=0/2", "--append"], "merge --append"),
        (["--part=0/2", "--ray"], "takes no --part"),
        (["--append", "--overwrite"], "not both"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    write_files(tmp_path / "in", IMAGES)
    assert message in fail("pack", "in", "store", *options)
    with pytest.raises(StoreError, match="does not exist"):
        StoreDataset("store")
